"""The bootstrap: one fit for each resample of the rows or clusters."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Unpack, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxreg.backend.control import retry
from jaxreg.backend.programs import is_traced
from jaxreg.errors import Status
from jaxreg.labels import check_rows, column_names
from jaxreg.models.call import Options, read_call
from jaxreg.models.fitters import fit_call
from jaxreg.models.inputs import Inputs
from jaxreg.models.program import Spec, as_fit, as_problem, fit_by, for_each_fit, nan_unless_ok
from jaxreg.models.result import Fit, labelled
from jaxreg.models.schemes import ModelName
from jaxreg.precision import run_in
from jaxreg.resampling.calls import unsharded, with_precisions
from jaxreg.resampling.chunks import amended, chunk_size, over_chunks, read_count
from jaxreg.resampling.draws import Urn, draws_per_resample, fill_urn, read_key
from jaxreg.resampling.estimable import solve_estimable
from jaxreg.resampling.nearby import has_room
from jaxreg.resampling.reweighted import Base, refit, survey_base
from jaxreg.solvers.fallback import has_fast_method, solve_fast

_CAUSES = {
    Status.SEPARATED: "separated or lacking a class",
    Status.NOT_CONVERGED: "not converged",
    Status.INVALID_INPUT: "with a column that became constant or collinear",
}


class ReplicateWarning(UserWarning):
    """Some bootstrap replicates lack an estimate. The message counts them by cause.

    Examples
    --------
    >>> import warnings, jax, jaxreg
    >>> X, y = [[1.0], [2.0], [3.0], [4.0]], [1.0, 3.0, 2.0, 4.0]
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     fits = jaxreg.bootstrap(jax.random.key(0), X, y, "linear")
    >>> str(caught[0].message)
    '... of 1,000 replicates failed: ... with a column that became constant or collinear. ...'
    """


class _Population(NamedTuple):
    """What every replicate starts from."""

    key: PRNGKeyArray
    urn: Urn
    # These start from the full fit.
    inputs: Inputs
    full: Fit


class _Resample(NamedTuple):
    inputs: Inputs
    # What the weights in `inputs` were multiplied by.
    factors: Float[Array, " n"]
    was_aliased: Bool[Array, " p"]
    base: Base | None


_Fitter = Callable[[Spec, _Resample], Fit]


def bootstrap(
    key: PRNGKeyArray,
    X: ArrayLike,
    y: ArrayLike,
    model: ModelName | None = None,
    replicates: int = 1000,
    clusters: Any = None,
    *,
    var_weights: ArrayLike | None = None,
    num_classes: int | None = None,
    firth: bool = False,
    **options: Unpack[Options],
) -> Fit:
    """Fit the model to resamples of the rows, drawn with replacement.

    The result is a :class:`Fit` with a leading axis, for :func:`bootstrap_interval` or
    :func:`predict`. A replicate fails if it is separated, or as ``INVALID_INPUT`` if a column
    becomes constant or collinear. It then holds its status, and NaN for each parameter that it does
    not determine. The others keep their estimates. A direct call counts the failures in a
    :class:`ReplicateWarning`, unless ``check`` is False.

    Parameters
    ----------
    key
        A JAX random key. More replicates with the same key extend the same sequence.
    X, y
        The data, as for the model's fitter.
    model
        ``"linear"``, ``"logistic"`` or a multiclass scheme. The default is as in :func:`fit_path`.
    replicates
        The number of resamples.
    clusters
        A label for each row. Whole clusters are then drawn, in place of rows.
    var_weights
        Precisions or survey weights, which stay with their rows and add no observations.
    num_classes, firth
        As in :func:`fit_multiclass` and :func:`fit_logistic`.
    **options
        See :class:`Options`. A row with ``weights`` of 3 is three observations, drawn separately,
        so without ``clusters`` the weights must be whole numbers.

    Raises
    ------
    InputError, SeparationError, ConvergenceError
        If the fit to all the rows fails. Under a trace, every replicate has that fit's status.

    Examples
    --------
    >>> import jax, numpy as np, jaxreg
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(200, 2))
    >>> y = X @ [1.0, -2.0] + rng.normal(size=200)
    >>> fits = jaxreg.bootstrap(jax.random.key(0), X, y, "linear")
    >>> fits.coef.shape, fits.coef.std(0).round(2).tolist()
    ((1000, 2), [0.07, 0.07])
    """
    key, replicates = read_key(key), read_count("replicates", replicates)
    X, y, clusters, var_weights = map(unsharded, (X, y, clusters, var_weights))
    given = cast(Options, {name: unsharded(value) for name, value in options.items()})
    weights, offset = given.get("weights"), given.get("offset")
    check_rows(X=X, y=y, weights=weights, offset=offset, var_weights=var_weights, clusters=clusters)
    call = read_call(model, X, y, given, num_classes, firth)
    traced = is_traced(key, call.inputs, var_weights, clusters if _is_array(clusters) else None)
    call, frequencies = with_precisions(call.compiled(traced), var_weights)
    full = fit_call(call)
    urn = fill_urn(len(call.inputs.y), frequencies, clusters)
    population = _Population(key, urn, call.inputs._replace(init=full.params), full)
    if is_traced(population):
        fits: Fit = _within_trace(population, call.spec, replicates)
    else:
        fits = run_in(call.spec.dtype, partial(_directly, population, call.spec, replicates))
    if call.check and not traced and (message := describe_failures(fits)):
        warnings.warn(message, ReplicateWarning, stacklevel=2)
    return labelled(fits, column_names(X), call.inputs.offset)


def describe_failures(fits: Fit) -> str:
    counts = np.bincount(np.asarray(fits.status), minlength=len(Status))
    causes = [f"{counts[status]:,} {cause}" for status, cause in _CAUSES.items() if counts[status]]
    if not causes:
        return ""
    return (
        f"{counts[1:].sum():,} of {counts.sum():,} replicates failed: {', '.join(causes)}. They "
        "hold NaN for the coefficients that they do not determine, which widens those intervals. "
        "A penalty, firth=True or merging rare levels may help."
    )


def _directly(population: _Population, spec: Spec, replicates: int) -> Fit:
    """A fast method for all, and the safeguarded one only for the replicates that need it."""
    inputs, full, everyone = population.inputs, population.full, np.arange(replicates)
    size, population = _chunk_size(population, spec, replicates), jax.device_put(population)
    is_regular = has_fast_method(spec.firth, spec.optimizer) and not np.any(full.aliased)
    base = _survey(population.inputs, spec) if is_regular and _can_refit(inputs, spec) else None
    first = partial(_chunk, _quickly if is_regular else _carefully, spec, population, base)
    fits = over_chunks(first, everyone, size, "Bootstrap")

    failed = everyone[fits.status != Status.OK]
    if is_regular and len(failed) and full.status == Status.OK:
        careful = partial(_chunk, _carefully, spec, population, None)
        fits = amended(fits, failed, over_chunks(careful, failed, 1, "Hard replicates"))
    result: Fit = jax.device_put(fits)
    return result


@partial(jax.jit, static_argnums=(1, 2))
def _within_trace(population: _Population, spec: Spec, replicates: int) -> Fit:
    urn, full = lax.stop_gradient((population.urn, population.full))
    inputs = population.inputs._replace(init=full.params)
    population = _Population(population.key, urn, inputs, full)
    has_base = has_fast_method(spec.firth, spec.optimizer) and _can_refit(inputs, spec)
    base = _survey(lax.stop_gradient(inputs), spec) if has_base else None
    compute = partial(_chunk, _either_way, spec, population, base)
    size = _chunk_size(population, spec, replicates)
    fits: Fit = over_chunks(compute, np.arange(replicates), size, None)
    return fits


def _chunk_size(population: _Population, spec: Spec, replicates: int) -> int:
    (n, p), width = population.inputs.X.shape, int(np.prod(spec.outputs))
    per_fit = (n + min(p, n) * p) * width
    return chunk_size(replicates, max(per_fit, draws_per_resample(population.urn, n)))


def _can_refit(inputs: Inputs, spec: Spec) -> bool:
    """Whether the solver for reweighted problems takes this one."""
    (n, p), width = inputs.X.shape, int(np.prod(spec.outputs))
    is_plain = _is_array(inputs.X) and inputs.l1 is None and inputs.max_steps is None
    return is_plain and spec.model != "softmax" and has_room(n * width, p + spec.intercept)


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


@partial(jax.jit, static_argnums=1)
def _survey(inputs: Inputs, spec: Spec) -> Any:
    problem = as_problem(inputs, spec)
    return for_each_fit(survey_base, problem, spec) if spec.outputs else survey_base(problem)


@partial(jax.jit, static_argnums=(0, 1))
def _chunk(
    fitter: _Fitter, spec: Spec, population: _Population, base: Base | None, members: Array
) -> Fit:
    """A fit for each member, whose resample depends on its number alone."""
    key, urn, inputs, full = population

    def replicate(number: Array) -> Fit:
        factors = urn.draw(jax.random.fold_in(key, number), len(inputs.y), spec.dtype)
        weights = factors if inputs.weights is None else factors * inputs.weights.astype(spec.dtype)
        fit = fitter(spec, _Resample(inputs._replace(weights=weights), factors, full.aliased, base))
        shared = jnp.where(urn.is_valid, full.status, jnp.int32(Status.INVALID_INPUT))
        spoilt = nan_unless_ok(replace(fit, status=shared), jnp.array(False))
        return replace(spoilt, status=jnp.where(shared == Status.OK, fit.status, shared))

    return jax.vmap(replicate)(members)


def _quickly(spec: Spec, resample: _Resample) -> Fit:
    """Only the status `OK` means anything."""
    inputs, factors, _, base = resample
    if base is None:
        return fit_by(inputs, np.False_, solve_fast, spec)[0]
    solve = partial(refit, factors=factors, family=spec.family, intercept=spec.intercept)
    solution = jax.vmap(solve)(base) if spec.outputs else solve(base)
    return as_fit(solution, as_problem(inputs, spec), spec)[0]


def _carefully(spec: Spec, resample: _Resample, differentiably: bool = False) -> Fit:
    problem = as_problem(resample.inputs, spec)
    solve = partial(solve_estimable, resample.was_aliased, differentiably)
    separate = spec.has_separate_fits
    solution = for_each_fit(solve, problem, spec) if separate else solve(problem)
    return as_fit(solution, problem, spec)[0]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _either_way(spec: Spec, resample: _Resample) -> Fit:
    if not has_fast_method(spec.firth, spec.optimizer):
        return _carefully(spec, resample)
    fit = _quickly(spec, resample)
    carefully: Callable[[_Resample], Fit] = partial(_carefully, spec)
    return retry(carefully, resample, fit.status != Status.OK, fit)


@_either_way.defjvp
def _(spec: Spec, primals: Any, tangents: Any) -> Any:
    tangent = jax.jvp(partial(_carefully, spec, differentiably=True), primals, tangents)[1]
    return _either_way(spec, *primals), tangent
