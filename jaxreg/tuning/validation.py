"""Choosing a penalty by how well it predicts rows that the fit did not see."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Unpack, cast, get_args

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxreg.backend import xp
from jaxreg.backend.programs import holds_tracer, is_traced
from jaxreg.errors import ConvergenceError, InputError, Status
from jaxreg.labels import check_per_column, check_rows, column_names
from jaxreg.models.call import Options, read_call
from jaxreg.models.result import Fit, labelled
from jaxreg.models.schemes import ModelLike
from jaxreg.models.sparse import Matrix
from jaxreg.models.values import require
from jaxreg.progress import track
from jaxreg.resampling.calls import unsharded
from jaxreg.solvers.plan import MAX_HESSIAN_SIZE
from jaxreg.tuning.folds import read_folds
from jaxreg.tuning.grid import read_grid
from jaxreg.tuning.leave_one_out import leave_one_out
from jaxreg.tuning.paths import Path, PathOptions, fits_at
from jaxreg.tuning.scores import Score, held_out_scores
from jaxreg.tuning.sweep import NO_FOLD, Holdout, Sweep

# Rows times folds, and coefficients times fits, to hold at once.
_CHUNK_ELEMENTS = 2**25


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CrossValidation:
    """The held-out score of each penalty, where lower is better, and the fits to all rows.

    Attributes
    ----------
    path
        The fits to all rows, with their penalties in ``path.l1`` and ``path.l2``.
    mean
        Each penalty's score over all held-out rows. NaN, and never chosen, if any of its fits
        failed.
    se
        The standard error of that score, between the folds.
    best
        The index of the lowest score. Of equal ones, that of the strongest penalty.
    one_se
        The index of the strongest penalty that scores within one standard error of the best.
    scores
        The score of each fold and penalty, of shape ``(F, L)``. None for ``folds="loo"``.
    folds
        Each row's fold. None for ``folds="loo"``.

    Examples
    --------
    >>> import jaxreg
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [0.0, 2.0, 1.0, 3.0]
    >>> result = jaxreg.cross_validate(None, X, y, l2=[10.0, 0.1], folds="loo")
    >>> result.mean.round(2).tolist(), int(result.best), result.fit.coef.round(2).tolist()
    ([2.16, 1.42], 1, [0.74])
    """

    path: Path
    mean: Float[Array, " L"]
    se: Float[Array, " L"]
    best: Int[Array, ""]
    one_se: Int[Array, ""]
    scores: Float[Array, "F L"] | None
    folds: Int[Array, " n"] | None

    @property
    def fit(self) -> Fit:
        """The fit to all rows at the best penalty."""
        return self._chosen(self.best)

    @property
    def fit_one_se(self) -> Fit:
        """The fit to all rows at the ``one_se`` penalty."""
        return self._chosen(self.one_se)

    def _chosen(self, index: Int[Array, "*batch"]) -> Fit:
        position = (*np.indices(np.shape(index), sparse=True), index)
        fit, is_scored = fits_at(self.path, position), ~xp.isnan(self.mean[position])

        def unless_arbitrary(x: Any, otherwise: Any = np.nan) -> Any:
            keep = is_scored.reshape(is_scored.shape + (1,) * (x.ndim - is_scored.ndim))
            return xp.where(keep, x, otherwise)[()]

        params, loss = jax.tree.map(unless_arbitrary, (fit.params, fit.loss))
        failure = xp.where(fit.status == Status.OK, np.int32(Status.NOT_CONVERGED), fit.status)
        return replace(fit, params=params, loss=loss, status=unless_arbitrary(fit.status, failure))


def cross_validate(
    key: PRNGKeyArray | None,
    X: Matrix,
    y: ArrayLike,
    model: ModelLike | None = None,
    l1: ArrayLike | None = None,
    l2: ArrayLike | None = None,
    *,
    folds: int | ArrayLike | Literal["loo"] = 5,
    groups: Any = None,
    score: Score = "loss",
    factors: ArrayLike | None = None,
    standardise: bool = False,
    length: int = 100,
    ratio: ArrayLike | None = None,
    num_classes: int | None = None,
    **options: Unpack[PathOptions],
) -> CrossValidation:
    """Score each penalty of a path on held-out rows, and choose among them.

    Each fold's fit, its standardisation included, sees only the other folds. All folds share one
    grid, so an automatic one takes its range from all rows. Other arguments are as in
    :func:`fit_path`.

    Parameters
    ----------
    key
        A JAX key to deal the folds with. It may be None if they are not random.
    folds
        Their number, or a fold label for each row. A classifier's folds are stratified. ``"loo"``
        leaves out one observation at a time, exactly, for ridge regression.
    groups
        A label for each row. Rows with one label, such as a patient's, stay in one fold. So do the
        copies that a weight stands for, except under ``"loo"``.
    score
        ``"loss"`` is the mean squared error or the log loss, and ``"error"`` the share of rows
        that are misclassified. Several responses or labels are averaged.

    Examples
    --------
    >>> import jaxreg
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [0.0, 1.0, 2.0, 3.0]
    >>> result = jaxreg.cross_validate(None, X, y, l1=[2.0, 0.5], folds=[0, 1, 0, 1])
    >>> result.mean.round(3).tolist(), result.fit.coef.round(3).tolist()
    ([2.0, 0.5], [0.6])
    """
    X, y, folds, groups = map(unsharded, (X, y, folds, groups))
    given = {name: unsharded(value) for name, value in options.items()}
    weights, offset = given.get("weights"), given.get("offset")
    check_rows(X=X, y=y, weights=weights, offset=offset, folds=folds, groups=groups)
    check_per_column(column_names(X), factors=factors)
    call = read_call(model, X, y, cast(Options, given), num_classes)
    call = call.compiled(traced=True) if is_traced(key, l1, l2, factors, ratio, groups) else call
    if (
        not isinstance(score, str)
        or score not in get_args(Score)[: 1 + bool(call.spec.scheme.num_classes)]
    ):
        raise InputError(f"score must be 'loss', or 'error' for a classifier, but is {score!r}.")
    request = read_grid(call, l1, l2, factors, length, ratio)
    if isinstance(folds, str) and folds == "loo":
        _check_leave_one_out(Sweep(call, request.grid, standardise), groups)
        result = _by_leaving_one_out(Sweep.of(call, request, standardise))
    else:
        assigned, count = read_folds(key, call, folds, groups)
        result = _by_folds(Sweep.of(call, request, standardise), assigned, count, score)
    path = labelled(result.path, column_names(X), call.inputs.offset)
    return call.spec.returned(replace(result, path=path))


def _by_folds(sweep: Sweep, assigned: Array, count: int, score: Score) -> CrossValidation:
    (inputs, spec, _), length = sweep.call, len(sweep.grid.l2)
    (n, p), width = inputs.X.shape, int(np.prod(spec.outputs))
    traced = is_traced(inputs, sweep.grid, assigned)
    stages = 1 if traced else -(-(count + 1) * (n + length * p) * width // _CHUNK_ELEMENTS)
    size = 1 if spec.at_once else -(-(count + 1) // stages)
    # The fit to all rows comes first, so that its failure is the one to be reported.
    held = np.pad(np.arange(NO_FOLD, count, dtype=np.int32), (0, -(count + 1) % size), "edge")

    parts: list[tuple[Any, Any]] = []
    for chunk in track(held.reshape(-1, size), "Folds"):
        holdout = Holdout(assigned, chunk)
        fits = sweep.fit(holdout)
        if not parts:
            path = Path.of(jax.tree.map(lambda x: x[0], fits), sweep.grid)
        parts.append(spec.run(held_out_scores, fits, inputs, holdout, score=score))

    scores, weights = (xp.concatenate(x)[1 : count + 1] for x in zip(*parts, strict=True))
    shares = (weights / weights.sum())[:, None]
    mean = (shares * scores).sum(0)
    filled = (weights > 0).sum(dtype=mean.dtype)
    se = xp.sqrt((shares * (scores - mean[None]) ** 2).sum(0) / (filled - 1))
    return _choose(path, mean, se, xp.where(shares > 0, scores, xp.nan), assigned)


def _by_leaving_one_out(sweep: Sweep) -> CrossValidation:
    (inputs, spec, check), path = sweep.call, Path.of(sweep.fit(), sweep.grid)
    aliased = path.aliased.all(0)
    mean, se = spec.run(leave_one_out, inputs, sweep.grid, aliased)
    if inputs.weights is not None:
        is_whole = ((inputs.weights == 0) | (inputs.weights >= 1)).all()
        mean = xp.where(is_whole, mean, xp.nan)
    if check and not holds_tracer(mean) and np.isnan(mean).any():
        l2 = path.l2[np.isnan(mean).argmax()]
        raise ConvergenceError(
            f"At l2={l2:.3g}, the leave-one-out errors are lost to rounding in {spec.dtype}: the "
            "grid is too wide, or some row is fitted almost exactly. Narrow the grid, work in "
            "float64, or pass a number of folds."
        )
    return _choose(path, mean, se, None, None)


def _check_leave_one_out(sweep: Sweep, groups: Any) -> None:
    inputs, spec, _ = sweep.call
    instead = "Otherwise pass folds=numpy.arange(len(y)), which fits once for each row."
    if not spec.family.has_identity_link or sweep.grid.l1 is not None:
        raise InputError(f"folds='loo' is for a linear model with l1=0. {instead}")
    if inputs.intercept_l2 is not None:
        raise InputError(f"folds='loo' takes no intercept_l2. {instead}")
    if sweep.standardise or groups is not None or inputs.X.shape[1] >= MAX_HESSIAN_SIZE:
        raise InputError(
            "folds='loo' takes neither standardise nor groups, and fewer than "
            f"{MAX_HESSIAN_SIZE:,} columns. {instead}"
        )
    if inputs.weights is not None and not holds_tracer(inputs.weights):
        weights = np.asarray(inputs.weights)
        rule = f"folds='loo' leaves out one copy of a row, and so needs 0 or at least 1. {instead}"
        require("weights", weights, ~((weights > 0) & (weights < 1)), rule)


def _choose(path: Path, mean: Any, se: Any, scores: Any, folds: Any) -> CrossValidation:
    mean = xp.where(path.status == Status.OK, mean, xp.nan)
    by_strength = xp.lexsort((-path.l2, -path.l1))
    ranked = xp.where(xp.isnan(mean), xp.inf, mean)[by_strength]
    best = by_strength[ranked.argmin()]
    one_se = by_strength[(ranked <= ranked.min() + se[best]).argmax()]
    return CrossValidation(
        path, mean, xp.where(xp.isnan(mean), xp.nan, se), best, one_se, scores, folds
    )
