"""Screening: one regression for each of many candidate columns, beside shared covariates."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.backend.control import NO, count, one_by_one
from jaxreg.backend.platform import for_platform
from jaxreg.backend.programs import is_traced, run_at_once, with_wide_vectors
from jaxreg.distributions.functions import two_sided_log_p
from jaxreg.errors import InputError, Status
from jaxreg.inference.clusters import Clusters, read_clusters
from jaxreg.inference.infer import check_options, infer
from jaxreg.inference.information import Estimate, measure
from jaxreg.inference.result import Covariance, has_error, norm, uncentred
from jaxreg.inference.sample import Sample
from jaxreg.inference.spread import spread_of
from jaxreg.labels import check_rows
from jaxreg.models.arrays import Numbers, as_numbers, cast, working_dtype
from jaxreg.models.call import Options, read_call
from jaxreg.models.host import on_host
from jaxreg.models.inputs import Inputs, read_features
from jaxreg.models.program import Spec, as_problem, fit_by
from jaxreg.models.result import Fit
from jaxreg.models.schemes import ModelLike
from jaxreg.models.values import are_proportions, failed_unless
from jaxreg.precision import as_result
from jaxreg.resampling.calls import (
    fit_null,
    has_copies,
    unsharded,
    with_precisions,
)
from jaxreg.resampling.chunks import chunk_size, each, for_warm_starts, for_whole_fits, over_chunks
from jaxreg.solvers.fallback import solve_fast, solve_safeguarded, with_failures_redone
from jaxreg.solvers.plan import can_warm_start
from jaxreg.solvers.warm_start.added_column import Coefficients, NullFit, add_each_column, null_fit

Chunk = Float[Array, "b n"]

# Compiled code fits the candidates in groups whose arrays stay in the cache of one core.
_GROUP_ELEMENTS = 3 * 2**14
_LEAST_PLAIN_LOG_P = -500


class Screen(NamedTuple):
    """The result of :func:`screen`, with a row for each candidate. A failed one holds NaN.

    With several responses or classes, the first three have a column for each outcome, as in
    :class:`Inference`.

    Attributes
    ----------
    estimate
        The candidate's coefficient.
    se
        Its standard error.
    log_p_value
        The natural logarithm of the two-sided p-value, which is not adjusted for the many tests.
    status
        A :class:`Status` code. A NaN, infinite or aliased column has ``INVALID_INPUT``, as does
        one whose robust error would rest on a single row or cluster.
    aliased
        Whether the column is constant, or repeats the covariates.

    Examples
    --------
    >>> import jaxreg
    >>> candidates = [[1.0, 7.0], [2.0, 7.0], [3.0, 7.0], [4.0, 7.0]]
    >>> found = jaxreg.screen(candidates, None, [1.0, 3.0, 2.0, 4.0], "linear")
    >>> found.p_value.round(4).tolist(), found.aliased.tolist()
    ([0.2, nan], [False, True])
    """

    estimate: Float[Array, "m ..."]
    se: Float[Array, "m ..."]
    log_p_value: Float[Array, "m ..."]
    status: Int[Array, " m"]
    aliased: Bool[Array, " m"]

    @property
    def p_value(self) -> Float[Array, "m ..."]:
        """The p-value itself, which can underflow to 0."""
        return xp.exp(self.log_p_value)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Study:
    """What every candidate shares."""

    inputs: Inputs
    null: Fit
    frequencies: Any
    clusters: Clusters | None
    cov: Covariance = field(metadata={"static": True})


def screen(
    candidates: ArrayLike,
    X: ArrayLike | None,
    y: ArrayLike,
    model: ModelLike | None = None,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    intercept: bool = True,
    num_classes: int | None = None,
    firth: bool = False,
    cov: Covariance = "classical",
    var_weights: ArrayLike | None = None,
    clusters: Any = None,
) -> Screen:
    """Regress ``y`` on ``X`` and one candidate column, for each candidate in turn.

    Each result is what a fitter and :func:`infer` give for the last of those columns. A candidate
    that is constant, holds NaN or separates the classes fails alone, with a status. Linear and
    logistic models with classical errors and no ``firth`` have a faster route of their own, if
    the covariates are few.

    Parameters
    ----------
    candidates
        Of shape ``(n, m)``. It is read a few columns at a time and never copied whole, so it may
        hold small integers, or be mapped from a file.
    X
        The covariates of every regression, of shape ``(n, p)``, or None.
    y
        The responses or labels.
    model
        ``"linear"``, ``"logistic"``, a multiclass scheme, or one of :mod:`jaxreg.families`.
        The default is as in :func:`fit_path`.
    weights, offset, intercept, num_classes, firth
        As in the fitters.
    cov, var_weights, clusters
        As in :func:`infer`.

    Raises
    ------
    InputError, SeparationError, ConvergenceError
        If the fit of ``y`` on ``X`` fails. Under a trace, every candidate has that fit's status.

    Examples
    --------
    >>> import numpy as np, jaxreg
    >>> rng = np.random.default_rng(0)
    >>> X, candidates = rng.normal(size=(200, 2)), rng.normal(size=(200, 5000))
    >>> y = X @ [1.0, -2.0] + candidates[:, 1234] + rng.normal(size=200)
    >>> found = jaxreg.screen(candidates, X, y, "linear")
    >>> np.flatnonzero(found.p_value < 0.05 / 5000).tolist()
    [1234]
    """
    given = tuple(map(unsharded, (candidates, X, y, weights, offset, var_weights, clusters)))
    candidates, X, y, weights, offset, var_weights, clusters = given
    others = {"offset": offset, "var_weights": var_weights, "clusters": clusters}
    check_rows(candidates=candidates, X=X, y=y, weights=weights, **others)
    traced = is_traced([x for x in given if isinstance(x, jax.Array)])
    at_once = not (traced or xp.holds_jax((candidates, X)))
    candidates, X = _read_columns(candidates, X, intercept, traced)
    options = Options(weights=weights, offset=offset, intercept=intercept)
    call = read_call(model, X, y, options, num_classes, firth)
    call, frequencies = with_precisions(call.compiled(True) if traced else call, var_weights)
    null = fit_null(call, traced)
    if not traced and (cov != "classical" or clusters is not None or frequencies is not None):
        data = X, call.inputs.y, frequencies, call.inputs.offset
        infer(null, *data, cov, var_weights=var_weights, clusters=clusters)  # It may refuse.
    check_options(call.spec, cov, clusters, 0.95, joint=False)
    if cov == "classical":
        holds = are_proportions(call.inputs.y, call.inputs.weights, call.spec.scheme, traced)
        null = failed_unless(holds, null)
    elif clusters is None and var_weights is None:
        null = failed_unless(has_copies(call, traced), null)
    ordered = None if clusters is None else read_clusters(clusters, len(X))
    study = _Study(call.inputs, null, frequencies, ordered, cov)
    spec = call.spec._replace(at_once=at_once)
    if traced:
        return spec.run(_screen, study, candidates, has_aliased=False)
    found = run_at_once(_screen, study, candidates, spec, bool(null.aliased.any()))
    return as_result(found, spec.dtype)


def _read_columns(
    candidates: Any, X: Any, intercept: bool, traced: bool
) -> tuple[Numbers, Numbers]:
    """The candidates as they are, and covariates whose precision is at least theirs."""
    candidates = as_numbers("candidates", candidates)
    if candidates.ndim != 2 or not candidates.shape[1]:
        raise InputError(
            f"candidates must have shape (rows, columns), but has shape {candidates.shape}."
        )
    n = len(candidates)
    X = np.zeros((n, 0), np.float32) if X is None else read_features(X)
    if len(X) != n:
        raise InputError(f"candidates has {n} rows, but X has {len(X)}.")
    if not X.shape[1] and intercept is False:
        X = np.zeros((n, 1), np.float32)  # A fit needs a column, and this one stands for none.
    dtype = np.promote_types(working_dtype(traced, candidates), working_dtype(traced, X))
    if not traced:
        return candidates, np.asarray(X, dtype)
    return cast("candidates", candidates, dtype), cast("X", X, dtype).astype(dtype)


def _screen(study: _Study, candidates: Numbers, spec: Spec, has_aliased: bool) -> Screen:
    """A fast method for all, and the safeguarded one only for the candidates that need it."""
    (n, m), p = candidates.shape, study.inputs.X.shape[1]

    def redo(shared: tuple[_Study, Numbers], numbers: Int[Array, " b"]) -> Coefficients:
        way = for_whole_fits(spec, len(numbers))
        return over_chunks(_safeguarded, way, 1, "Hard candidates", shared[0], numbers, shared[1])

    program: Callable[..., Coefficients] = _safeguarded if has_aliased or spec.firth else _fast
    shared: Any = study
    if _can_warm_start(study, spec):
        way = for_warm_starts(spec, m, n)
        program, size, shared = _from_warm_start, _warm_size(n, m, way), spec.run(_null_fit, study)
    else:
        way = for_whole_fits(spec, m)
        size = chunk_size(m, n * (p + 2) * math.prod(spec.outputs), way)
    everyone = np.arange(m, dtype=np.int32)
    found = over_chunks(program, way, size, "Screening", shared, everyone, candidates)

    null_is_ok = study.null.status == Status.OK.value
    if program is not _safeguarded:
        failed = (found.status == Status.NOT_CONVERGED.value) & null_is_ok
        found = with_failures_redone(found, failed, redo, (study, candidates))
    return _tabulate(found._replace(status=xp.where(null_is_ok, found.status, study.null.status)))


def _can_warm_start(study: _Study, spec: Spec) -> bool:
    (n, p), family = study.inputs.X.shape, spec.family
    is_plain = not (spec.outputs or spec.firth) and study.cov == "classical"
    is_plain &= family.has_constant_curvature or not family.has_dispersion
    return is_plain and study.clusters is None and can_warm_start(n, p + spec.intercept, family)


def _null_fit(study: _Study, spec: Spec) -> NullFit:
    problem = as_problem(study.inputs._replace(init=study.null.params), spec)
    nobs = problem.total_weight if study.frequencies is None else study.frequencies.sum()
    return null_fit(problem, study.null.aliased, nobs)


@with_wide_vectors
def _from_warm_start(null: NullFit, columns: Chunk, spec: Spec) -> Coefficients:
    (size, n), add = columns.shape, partial(add_each_column, null, intercept=spec.intercept)
    group = size if spec.at_once else min(_group_size(n), size)
    found = one_by_one(add, xp.astype(columns, spec.dtype).reshape(-1, group, n))
    return Coefficients(*map(xp.ravel, found))


def _group_size(n: int) -> int:
    return max(for_platform(_GROUP_ELEMENTS) // n, 1)


def _warm_size(n: int, total: int, spec: Spec) -> int:
    """Whole groups, and enough of them that each row of the candidates is read in long pieces."""
    if spec.at_once:
        return chunk_size(total, n, spec)
    group = min(_group_size(n), total)
    return group * chunk_size(-(-total // group), max(group * n // 2, 1), spec)


def _fast(study: _Study, columns: Chunk, spec: Spec) -> Coefficients:
    return each(partial(_by_fitting, study, spec, False), columns)


def _safeguarded(study: _Study, columns: Chunk, spec: Spec) -> Coefficients:
    return each(partial(_by_fitting, study, spec, True), columns)


def _by_fitting(study: _Study, spec: Spec, thorough: bool, x: Float[Array, " n"]) -> Coefficients:
    """What a fitter and `infer` give, but with a status where they would raise."""
    X = xp.column_stack([xp.astype(part, spec.dtype) for part in (study.inputs.X, x)])
    inputs = study.inputs._replace(X=X)
    fit, _ = fit_by(inputs, NO, solve_safeguarded if thorough else solve_fast, spec)
    is_ok = fit.status == Status.OK.value

    estimate = Estimate(fit.params, fit.aliased, is_ok)
    sample = Sample(*inputs[:4], study.frequencies).map(partial(xp.astype, dtype=spec.dtype))
    spec = spec.for_inference()
    information = measure(estimate, sample, spec, thorough)
    applies = reduce(xp.logical_and, information.checks, is_ok)
    spread, _ = spread_of(
        estimate, sample, information, applies, study.clusters, spec, study.cov, joint=False
    )
    known = has_error(spread.estimated, spread.centre, spread.bread)
    se = xp.where(known, norm(uncentred(spread.root, spread.centre)), xp.nan)[:, -1]

    failure = xp.where(applies, count(Status.INVALID_INPUT), count(Status.NOT_CONVERGED))
    status = xp.where(xp.isnan(se).any(), failure, count(Status.OK))
    status = xp.where(is_ok, status, fit.status)
    status = xp.where(fit.aliased[-1], count(Status.INVALID_INPUT), status)
    coef = spread.estimate.coef[-1]
    return Coefficients(coef, se.reshape(coef.shape), spread.df_test, status, fit.aliased[-1])


def _tabulate(found: Coefficients) -> Screen:
    is_ok = (found.status == Status.OK.value).reshape(-1, *[1] * (found.se.ndim - 1))
    estimate, se = (xp.where(is_ok, figure, xp.nan) for figure in (found.estimate, found.se))
    log_p = _log_p(estimate / se, found.df[is_ok.argmax()])
    return Screen(estimate, se, xp.astype(log_p, se.dtype), found.status, found.aliased)


def _log_p(t: Any, df: Any) -> Any:
    """The tail's quadrature costs more than a fit, so SciPy takes the values that it can."""
    if xp.is_jax(t):
        return on_host(two_sided_log_p)(t, df)
    import scipy.special

    t, df = t.astype(np.float64), np.asarray(df, np.float64)
    log_p = np.log(2 * scipy.special.stdtr(df, -abs(t)))
    if (is_far := log_p < _LEAST_PLAIN_LOG_P).any():
        log_p[is_far] = two_sided_log_p(t[is_far], df)
    return log_p
