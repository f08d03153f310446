"""The result of a fit."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.design.mesh import gathered
from jaxreg.labels import hash_names
from jaxreg.maths.losses import Params
from jaxreg.models.schemes import ModelKey, Scheme, scheme_for


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fit:
    """A fitted model: a frozen pytree that holds none of the training data.

    Under ``vmap`` every array gains the batch's leading axes.

    Attributes
    ----------
    params
        The estimates. NaN in a traced fit that failed.
    status
        A :class:`Status` code.
    aliased
        For each column, whether it repeats earlier columns and was given a coefficient of 0.
        For baseline, whether it does so on the rows of at least one pair of classes.
    steps
        How many steps the solver tried.
    loss
        The objective at ``params``: the weighted mean loss plus the penalty. For several
        responses, one-vs-rest and baseline, the sum of the separate fits' objectives. Firth's
        method subtracts half the log-determinant of the information, over the total weight.
    penalised
        Whether the estimates were shrunk by a positive penalty.
    model
        ``"linear"``, ``"logistic"``, ``"probit"``, ``"cloglog"``, ``"poisson"``, ``"ordinal"``,
        ``"conditional"``, the multiclass scheme, or the :class:`~jaxreg.families.Custom` family.
    has_intercept
        Whether an intercept was fitted. If not, ``intercept`` is 0.
    firth
        Whether Firth's bias reduction was applied.
    has_offset
        Whether it was made with an offset other than 0, which its predictions then need too.
    column_hashes
        A hash of each column's name, to check later frames against. 0 if ``X`` had no names.

    Examples
    --------
    >>> import jaxreg
    >>> fit = jaxreg.fit_linear([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0])
    >>> fit.coef.round(6).tolist(), float(fit.intercept.round(6)), fit.model
    ([2.0], 1.0, 'linear')
    """

    params: Params
    status: Int[Array, "*batch"]
    aliased: Bool[Array, "*batch p"]
    steps: Int[Array, "*batch"]
    loss: Float[Array, "*batch"]
    penalised: Bool[Array, "*batch"]
    model: ModelKey = field(metadata={"static": True})
    has_intercept: bool = field(metadata={"static": True})
    firth: bool = field(metadata={"static": True})
    # Leaves, so that fits with other labels have one structure. None until `labelled` sets them.
    has_offset: Bool[Array, "*batch"] | None = field(default=None, kw_only=True)
    column_hashes: Int[Array, "*batch p"] | None = field(default=None, kw_only=True)

    @property
    def coef(self) -> Array:
        """Shape ``(p,)``, or ``(p, K)`` for K classes or responses."""
        return self.params.coef

    @property
    def intercept(self) -> Array:
        """Shape ``()``, or ``(K,)`` for K classes or responses. An ordinal fit's cut points."""
        return self.params.intercept


def scheme_of(fit: Fit) -> Scheme:
    return scheme_for(fit.model, fit.coef.shape[np.ndim(fit.status) + 1 :])


def labelled[F: "Fit"](fit: F, names: list[Any], offset: Any) -> F:
    """The fit or batch, with what later data are checked against."""
    hashes, has_offset = np.zeros(fit.aliased.shape, np.int32), np.zeros(fit.status.shape, bool)
    if names:
        hashes[...] = hash_names(names)
    if isinstance(offset, jax.core.Tracer):
        has_offset = jax.numpy.broadcast_to(offset.any(), has_offset.shape)  # type: ignore[assignment]
    elif offset is not None:
        has_offset[...] = gathered(offset).any()
    labels: Any = has_offset[()], hashes
    if isinstance(fit.status, jax.Array):
        with jax.ensure_compile_time_eval():  # So that a mistake within a trace can still raise.
            labels = jax.device_put(labels)
    return type(fit)(**vars(fit) | {"has_offset": labels[0], "column_hashes": labels[1]})
