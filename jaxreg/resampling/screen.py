"""Screening: one regression for each of many candidate columns, beside shared covariates."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxreg.backend.control import retry
from jaxreg.backend.platform import for_platform, is_accelerator
from jaxreg.backend.programs import is_traced
from jaxreg.distributions.functions import two_sided_log_p
from jaxreg.errors import InputError, Status
from jaxreg.inference.clusters import read_clusters
from jaxreg.inference.infer import infer
from jaxreg.inference.result import Covariance
from jaxreg.labels import check_rows
from jaxreg.models.arrays import Numbers, as_numbers, working_dtype
from jaxreg.models.call import Options, read_call
from jaxreg.models.host import Values, namespace, on_host
from jaxreg.models.inputs import Inputs, read_features
from jaxreg.models.program import Spec, as_problem, fit_by
from jaxreg.models.result import Fit
from jaxreg.models.schemes import ModelName
from jaxreg.precision import run_in
from jaxreg.resampling.calls import fit_null, unsharded, with_precisions
from jaxreg.resampling.candidates import Covariates, Finding, add_candidate, survey_covariates
from jaxreg.resampling.chunks import amended, chunk_size, over_chunks
from jaxreg.resampling.nearby import has_room
from jaxreg.solvers.fallback import solve, solve_fast, solve_safeguarded
from jaxreg.solvers.problem import Solver

# Candidates are fitted in groups whose arrays stay in the cache of one core.
_GROUP_ELEMENTS = 2**15
# NumPy transposes this many rows at a time within the cache, and faster than XLA does.
_TRANSPOSED_ROWS = 256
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
        A :class:`Status` code. A NaN, infinite or aliased column has ``INVALID_INPUT``.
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

    estimate: Float[Values, "m ..."]
    se: Float[Values, "m ..."]
    log_p_value: Float[Values, "m ..."]
    status: Int[Values, " m"]
    aliased: Bool[Values, " m"]

    @property
    def p_value(self) -> Float[Values, "m ..."]:
        """The p-value itself, which can underflow to 0."""
        return namespace(self.log_p_value).exp(self.log_p_value)


class _Study(NamedTuple):
    """What every candidate shares."""

    inputs: Inputs
    null: Fit
    frequencies: Any
    var_weights: Any
    clusters: Any


def screen(
    candidates: ArrayLike,
    X: ArrayLike | None,
    y: ArrayLike,
    model: ModelName | None = None,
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
        ``"linear"``, ``"logistic"`` or a multiclass scheme. The default is as in :func:`fit_path`.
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
    candidates, X = _read_columns(candidates, X, intercept, traced)
    options = Options(weights=weights, offset=offset, intercept=intercept)
    call = read_call(model, X, y, options, num_classes, firth)
    call, frequencies = with_precisions(call.compiled(traced), var_weights)
    if var_weights is not None:
        var_weights = as_numbers("var_weights", var_weights).reshape(-1)
    study = _Study(call.inputs, fit_null(call, traced), frequencies, var_weights, None)
    if not traced and (cov != "classical" or clusters is not None or frequencies is not None):
        _infer(study._replace(clusters=clusters), study.null, call.inputs.X, cov)  # It may refuse.
    if clusters is not None:
        study = study._replace(clusters=_as_codes(clusters, len(candidates)))
    if traced:
        return _tabulate(_within_trace(study, candidates, call.spec, cov))
    return _tabulate(run_in(call.spec.dtype, partial(_directly, study, candidates, call.spec, cov)))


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
    return candidates, X.astype(dtype) if traced else np.asarray(X, dtype)


def _as_codes(labels: Any, n: int) -> Any:
    """Cluster labels as numbers that can be traced, with NaN for the missing ones."""
    if isinstance(labels, jax.core.Tracer):
        return labels
    clusters = read_clusters(labels, n)
    codes, labelled = clusters.codes(), clusters.labelled
    return codes if labelled.all() else np.where(labelled, codes, np.nan)


def _has_own_route(study: _Study, spec: Spec, cov: Covariance) -> bool:
    n, p = study.inputs.X.shape
    is_plain = not (spec.outputs or spec.firth) and cov == "classical" and study.clusters is None
    return is_plain and has_room(n, p + spec.intercept)


def _directly(study: _Study, candidates: Numbers, spec: Spec, cov: Covariance) -> Finding:
    """The quickest route for all, and the safeguarded one only for the candidates that need it."""
    (n, m), study = candidates.shape, jax.device_put(study)
    # On a CPU this is a view, whose columns are quicker to cut than those of a JAX array.
    columns = candidates if is_accelerator() else np.asarray(candidates)

    local = threading.local()

    def cut(members: np.ndarray) -> Any:
        is_run = np.all(np.diff(members) == 1)
        chunk = columns[:, members[0] : members[-1] + 1] if is_run else columns[:, members]
        if isinstance(chunk, jax.Array):
            return chunk.T.astype(spec.dtype)
        # JAX reads this memory in place, and each thread fills it again once it has its result.
        if not hasattr(local, "buffer") or len(local.buffer) != len(members):
            local.buffer = np.zeros((len(members), n), spec.dtype)
        for first in range(0, n, _TRANSPOSED_ROWS):
            rows = slice(first, first + _TRANSPOSED_ROWS)
            local.buffer[:, rows] = chunk[rows].T
        return local.buffer

    def each(compute: Callable[[Any], Finding], members: np.ndarray, size: int) -> Finding:
        return over_chunks(lambda chunk: compute(cut(chunk)), members, size, "Screening")

    carefully, everyone = partial(_fitted_chunk, study, solve_safeguarded, spec, cov), np.arange(m)
    is_regular = not (spec.firth or np.any(study.null.aliased))
    if has_own_route := _has_own_route(study, spec, cov):
        found = each(
            partial(_nearby_chunk, _survey(study, spec), spec), everyone, _nearby_size(n, m)
        )
    else:
        first = partial(_fitted_chunk, study, solve_fast, spec, cov) if is_regular else carefully
        found = each(first, everyone, _fitted_size(study, spec, m))
    unsettled = everyone[found.status == Status.NOT_CONVERGED]
    if len(unsettled) and (has_own_route or is_regular):
        found = amended(found, unsettled, each(carefully, unsettled, 1))
    result: Finding = jax.device_put(found)
    return result


@partial(jax.jit, static_argnums=(2, 3))
def _within_trace(study: _Study, candidates: Array, spec: Spec, cov: Covariance) -> Finding:
    n, m = candidates.shape
    base = _survey(study, spec) if _has_own_route(study, spec, cov) else None

    def one(x: Array) -> Finding:
        if base is None:
            return _by_fitting(solve, spec, cov, study, x)
        found = add_candidate(base, x, spec.family, spec.intercept)
        is_unsettled = (found.status == Status.NOT_CONVERGED) & (study.null.status == Status.OK)
        carefully = partial(_by_fitting, solve_safeguarded, spec, cov)
        return retry(lambda pair: carefully(*pair), (study, x), is_unsettled, found)

    def compute(members: Array) -> Finding:
        return jax.vmap(one, 1)(candidates[:, members].astype(spec.dtype))

    size = _fitted_size(study, spec, m) if base is None else chunk_size(m, n)
    found, status = over_chunks(compute, np.arange(m), size, None), study.null.status
    return found._replace(status=jnp.where(status == Status.OK, found.status, status))


def _fitted_size(study: _Study, spec: Spec, total: int) -> int:
    n, p = study.inputs.X.shape
    return chunk_size(total, n * (p + 2) * int(np.prod(spec.outputs)))


@partial(jax.jit, static_argnums=1)
def _survey(study: _Study, spec: Spec) -> Covariates:
    problem = as_problem(study.inputs._replace(init=study.null.params), spec)
    nobs = problem.total_weight if study.frequencies is None else study.frequencies.sum()
    return survey_covariates(problem, study.null.aliased, nobs)


# This is bound by exponentials, and XLA by default uses only half of a 512-bit register.
@partial(jax.jit, static_argnums=1, compiler_options={"xla_cpu_prefer_vector_width": 512})
def _nearby_chunk(base: Covariates, spec: Spec, columns: Float[Array, "size n"]) -> Finding:
    size, n = columns.shape
    add = partial(add_candidate, base, family=spec.family, intercept=spec.intercept)
    found = lax.map(jax.vmap(add), columns.reshape(-1, min(_group_size(n), size), n))
    flat: Finding = jax.tree.map(jnp.ravel, found)
    return flat


def _group_size(n: int) -> int:
    return max(for_platform(_GROUP_ELEMENTS) // n, 1)


def _nearby_size(n: int, total: int) -> int:
    """Whole groups, and enough of them that each row of the candidates is read in long pieces."""
    group = min(_group_size(n), total)
    return group * chunk_size(-(-total // group), max(group * n // 2, 1))


@partial(jax.jit, static_argnums=(1, 2, 3))
def _fitted_chunk(
    study: _Study, solver: Solver, spec: Spec, cov: Covariance, columns: Float[Array, "size n"]
) -> Finding:
    return jax.vmap(partial(_by_fitting, solver, spec, cov, study))(columns)


def _by_fitting(
    solver: Solver, spec: Spec, cov: Covariance, study: _Study, x: Float[Array, " n"]
) -> Finding:
    X = jnp.column_stack([study.inputs.X.astype(spec.dtype), x])
    fit, _ = fit_by(study.inputs._replace(X=X), np.False_, solver, spec)
    inference = _infer(study, fit, X, cov)
    estimate, se = inference.estimate.coef[-1], inference.se.coef[-1]
    status = jnp.where(jnp.isnan(se).any(), Status.NOT_CONVERGED, Status.OK).astype(jnp.int32)
    status = jnp.where(fit.status == Status.OK, status, fit.status)
    status = jnp.where(fit.aliased[-1], jnp.int32(Status.INVALID_INPUT), status)
    return Finding(estimate, se, inference.df_test, status, fit.aliased[-1])


def _infer(study: _Study, fit: Fit, X: Any, cov: Covariance) -> Any:
    inputs, _, frequencies, var_weights, clusters = study
    data = X, inputs.y, frequencies, inputs.offset
    return infer(fit, *data, cov, var_weights=var_weights, clusters=clusters)


def _tabulate(found: Finding) -> Screen:
    is_ok = (found.status == Status.OK).reshape(-1, *[1] * (found.se.ndim - 1))
    return Screen(*_figures(found.estimate, found.se, found.df[is_ok.argmax()], is_ok), *found[3:])  # type: ignore[call-arg]


@on_host
def _figures(estimate: Values, se: Values, df: Values, is_ok: Values) -> tuple[Values, ...]:
    xp = namespace(estimate)
    estimate, se = (xp.where(is_ok, figure, xp.nan) for figure in (estimate, se))
    return estimate, se, _log_p(estimate / se, df)


def _log_p(t: Values, df: Values) -> Values:
    """The tail's quadrature costs more than a fit, so SciPy takes the values that it can."""
    if namespace(t) is not np:
        return two_sided_log_p(t, df)
    import scipy.special

    log_p = np.log(2 * scipy.special.stdtr(df, -abs(t)))
    is_far = log_p < _LEAST_PLAIN_LOG_P
    log_p[is_far] = two_sided_log_p(t[is_far], df)
    return log_p
