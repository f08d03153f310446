"""Fits along a sequence of penalties."""

from dataclasses import dataclass, fields
from typing import Any, TypedDict, Unpack, cast

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxreg.backend import xp
from jaxreg.backend.programs import is_traced
from jaxreg.labels import check_per_column, column_names
from jaxreg.models.call import Options, read_call
from jaxreg.models.result import Fit, labelled
from jaxreg.models.schemes import ModelLike
from jaxreg.models.sparse import Matrix
from jaxreg.tuning.grid import Grid, read_grid
from jaxreg.tuning.sweep import Sweep


class PathOptions(TypedDict, total=False):
    """The fitters' options that a path takes too."""

    weights: ArrayLike | None
    offset: ArrayLike | None
    intercept: bool
    intercept_l2: ArrayLike | None
    tol: ArrayLike | None
    max_steps: ArrayLike | None
    check: bool


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Path(Fit):
    """A :class:`Fit` with a leading axis over the penalties. ``path[i]`` is one of its fits.

    Under ``vmap`` the batch's axes come first, and ``path[i]`` is the batch's fits at one penalty.

    Attributes
    ----------
    l1
        Each fit's lasso penalty, before ``factors`` and ``standardise`` apply.
    l2
        Likewise its ridge penalty.

    Examples
    --------
    >>> import jaxreg
    >>> path = jaxreg.fit_path([[-1.0], [1.0]], [0.0, 4.0], l1=[3.0, 1.5, 0.5])
    >>> path.l1.tolist(), path[1].coef.round(6).tolist()
    ([3.0, 1.5, 0.5], [0.5])
    """

    l1: Float[Array, "*batch L"]
    l2: Float[Array, "*batch L"]

    @staticmethod
    def of(fits: Fit, grid: Grid) -> "Path":
        l2 = xp.constant(grid.l2, fits.loss)
        l1 = xp.zeros_like(l2) if grid.l1 is None else xp.constant(grid.l1, l2)
        return Path(**_fields_of_fit(fits), l1=l1, l2=l2)

    def __len__(self) -> int:
        return self.l2.shape[-1]

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Fit:
        if isinstance(index, int | np.integer) and not -len(self) <= index < len(self):
            raise IndexError(f"The path has {len(self)} fits, and so no fit {index}.")
        return fits_at(self, (*[slice(None)] * (self.l2.ndim - 1), index))


def fits_at(path: Path, position: tuple[Any, ...]) -> Fit:
    """Index the axes of a path's batch and penalties."""
    fit: Fit = jax.tree.map(lambda x: x[position], Fit(**_fields_of_fit(path)))
    return fit


def _fields_of_fit(fit: Fit) -> dict[str, Any]:
    return {field.name: getattr(fit, field.name) for field in fields(Fit)}


def fit_path(
    X: Matrix,
    y: ArrayLike,
    model: ModelLike | None = None,
    l1: ArrayLike | None = None,
    l2: ArrayLike | None = None,
    *,
    factors: ArrayLike | None = None,
    standardise: bool = False,
    length: int = 100,
    ratio: ArrayLike | None = None,
    num_classes: int | None = None,
    **options: Unpack[PathOptions],
) -> Path:
    """Fit a model for each of a sequence of penalties, starting each fit from the one before.

    Parameters
    ----------
    X, y
        As for the model's fitter.
    model
        ``"linear"``, ``"logistic"``, a multiclass scheme, or one of :mod:`jaxreg.families`.
        The default is linear, unless ``y`` is
        all 0 and 1, which is refused.
    l1, l2
        A list is a grid, and a number stays fixed. If neither is a list, the one left out gets an
        automatic grid: the default is a lasso path, ``l2=0.1`` an elastic net, and ``l1=0`` a ridge
        path. Derivatives treat an automatic grid as constant.
    factors
        For each column, a multiplier of both penalties. 0 leaves the column unpenalised.
    standardise
        Whether to penalise as if each column had a standard deviation of 1 (without an intercept,
        a root mean square of 1). The coefficients are in the columns' own units either way.
    length, ratio
        The size of an automatic grid, and its last penalty over its first. An ``l1`` grid starts
        where the first coefficient is about to enter, and by default falls by 1,000, or by 100 if
        there are no more rows than columns.
    num_classes, **options
        See :func:`fit_multiclass` and :class:`Options`. A path takes no ``init`` or ``optimizer``,
        and keeps ``intercept_l2`` as it is given.

    Examples
    --------
    >>> import jaxreg
    >>> path = jaxreg.fit_path([[-1.0], [1.0]], [0.0, 4.0], length=3, ratio=0.25)
    >>> path.l1.round(6).tolist(), path.coef.round(6).tolist()
    ([2.0, 1.0, 0.5], [[0.0], [1.0], [1.5]])
    """
    check_per_column(column_names(X), factors=factors)
    call = read_call(model, X, y, cast(Options, options), num_classes)
    call = call.compiled(traced=True) if is_traced(l1, l2, factors, ratio) else call
    sweep = Sweep.of(call, read_grid(call, l1, l2, factors, length, ratio), standardise)
    path = labelled(Path.of(sweep.fit(), sweep.grid), column_names(X), call.inputs.offset)
    return call.spec.returned(path)
