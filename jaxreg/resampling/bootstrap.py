"""The bootstrap: one fit for each resample of the rows or clusters."""

import math
import warnings
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Unpack, cast

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, UInt32

from jaxreg.backend import xp
from jaxreg.backend.control import count, vmap
from jaxreg.backend.programs import is_traced, with_wide_vectors
from jaxreg.backend.random import fold_in
from jaxreg.errors import InputError, Status
from jaxreg.labels import check_rows, column_names
from jaxreg.maths.failures import nan_if_failed
from jaxreg.maths.losses import Params
from jaxreg.models.call import Options, read_call
from jaxreg.models.fitters import fit_call
from jaxreg.models.grouped import read_grouped_call, refuse_available
from jaxreg.models.inputs import Inputs
from jaxreg.models.program import Spec, as_fit, as_problem, fit_fast, for_each_fit
from jaxreg.models.result import Fit, labelled
from jaxreg.models.schemes import GroupedName, ModelLike, is_grouped
from jaxreg.models.values import failed_unless, has_free_intercept
from jaxreg.resampling.calls import has_copies, unsharded, with_precisions
from jaxreg.resampling.chunks import (
    chunk_size,
    each,
    for_warm_starts,
    for_whole_fits,
    over_chunks,
    read_count,
)
from jaxreg.resampling.draws import Sampler, draws_per_resample, read_key, sampler_for
from jaxreg.resampling.estimable import solve_estimable
from jaxreg.solvers.fallback import has_fast_method, with_failures_redone
from jaxreg.solvers.optimizers import check_settings
from jaxreg.solvers.plan import can_warm_start
from jaxreg.solvers.warm_start.reweighted import WarmStart, refit, warm_start

Numbers = Int[Array, " b"]

_CAUSES = {
    Status.SEPARATED: "separated or lacking a class",
    Status.NOT_CONVERGED: "not converged",
    Status.INVALID_INPUT: "with a column that became constant or collinear",
    Status.NOT_CONVEX: "with a loss that is not convex",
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


class _Sample(NamedTuple):
    """What every replicate starts from."""

    key: UInt32[Array, " 2"]
    sampler: Sampler
    inputs: Inputs
    # The fit to all the rows.
    full: Fit

    def factors(self, numbers: Numbers, spec: Spec) -> Float[Array, "b n"]:
        """Each replicate's resample depends on its number alone."""
        return self.sampler.draw(
            fold_in(self.key, numbers), spec.family.count(len(self.inputs.y)), spec.dtype
        )

    def resample(self, factors: Float[Array, " n"]) -> Inputs:
        given = self.inputs.weights
        weights = factors if given is None else factors * xp.astype(given, factors.dtype)
        return self.inputs._replace(weights=weights, init=self.full.params)


def bootstrap(
    key: PRNGKeyArray,
    X: ArrayLike,
    y: ArrayLike,
    model: ModelLike | GroupedName | None = None,
    replicates: int = 1000,
    clusters: Any = None,
    *,
    var_weights: ArrayLike | None = None,
    num_classes: int | None = None,
    firth: bool = False,
    available: ArrayLike | None = None,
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
        ``"linear"``, ``"logistic"``, ``"ordinal"``, ``"conditional"``, a multiclass scheme, or
        one of :mod:`jaxreg.families`. The default is as in :func:`fit_path`.
    replicates
        The number of resamples.
    clusters
        A label for each row. Whole clusters are then drawn, in place of rows.
    var_weights
        Precisions or survey weights, which stay with their rows and add no observations.
    num_classes, firth, available
        As in :func:`fit_multiclass`, :func:`fit_logistic` and :func:`fit_conditional`.
    **options
        See :class:`Options`. A row with ``weights`` of 3 is three observations, drawn separately,
        so without ``clusters`` the weights must be whole numbers. The trials behind a proportion
        go in ``var_weights``.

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
    refuse_available(model, available)
    if not is_grouped(model):
        call = read_call(model, X, y, given, num_classes, firth)
    elif firth:
        raise InputError(f"firth applies to binary logistic models, but this one is {model}.")
    else:
        call = read_grouped_call(str(model), X, y, given, num_classes, available)
    traced = is_traced(key, call.inputs, var_weights, clusters if xp.is_jax(clusters) else None)
    call, frequencies = with_precisions(call.compiled(True) if traced else call, var_weights)
    if traced and call.spec.optimizer is not None:
        # The replicates are a `vmap`, which a traced learning rate cannot pass through.
        jax.vmap(partial(check_settings, call.spec.optimizer))(jax.numpy.zeros(1))
    full, spec = fit_call(call), call.spec
    if clusters is None and var_weights is None:
        full = failed_unless(has_copies(call, is_traced(call.inputs.y, call.inputs.weights)), full)
    sampler = sampler_for(spec.family.count(len(call.inputs.y)), frequencies, clusters)
    sample = _Sample(key, sampler, call.inputs, full)
    if is_traced(sample):
        fits = spec.run(_differentiable_replicates, sample, total=replicates)
    else:
        fits = _replicates(spec, replicates, bool(np.asarray(full.aliased).any()), sample)
        fits = spec.run(_unless_sample_failed, sample, fits)
    if call.check and not traced and (message := describe_failures(fits)):
        warnings.warn(message, ReplicateWarning, stacklevel=2)
    return spec.returned(labelled(fits, column_names(X), call.inputs.offset))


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


def _replicates(spec: Spec, total: int, has_aliased: bool, sample: _Sample) -> Fit:
    """A fast method for all, and the safeguarded one only for the replicates that need it."""
    run, n = partial(_in_chunks, total, sample), len(sample.inputs.y) * math.prod(spec.outputs)
    if has_aliased or not has_fast_method(spec.firth, spec.optimizer):
        return run(_safeguarded, for_whole_fits(spec, total), sample)
    if _can_warm_start(sample.inputs, spec):
        shared = sample, spec.run(_warm_start, sample)
        fits = run(_from_warm_start, for_warm_starts(spec, total, n), shared)
    else:
        fits = run(_fast, for_whole_fits(spec, total), sample)

    def redo(sample: _Sample, numbers: Numbers) -> Fit:
        way = for_whole_fits(spec, len(numbers))
        return over_chunks(_safeguarded, way, 1, "Hard replicates", sample, numbers)

    status = sample.full.status if xp.is_jax(fits.status) else np.asarray(sample.full.status)
    failed = (fits.status != Status.OK.value) & (status == Status.OK.value)
    return with_failures_redone(fits, failed, redo, sample)


def _differentiable_replicates(sample: _Sample, spec: Spec, total: int) -> Fit:
    replicates = jax.custom_jvp(partial(_replicates, spec, total, False))

    def implicit(sample: _Sample) -> Fit:
        sampler, full = xp.stop_gradient((sample.sampler, sample.full))
        sample = sample._replace(sampler=sampler, full=full)
        return _in_chunks(total, sample, partial(_safeguarded, differentiably=True), spec, sample)

    replicates.defjvp(lambda at, change: (replicates(*at), jax.jvp(implicit, at, change)[1]))
    return _unless_sample_failed(sample, replicates(sample), spec)


def _in_chunks(total: int, sample: _Sample, program: Any, spec: Spec, shared: Any) -> Fit:
    (n, p), width = sample.inputs.X.shape, math.prod(spec.outputs)
    per_fit = max((n + min(p, n) * p) * width, draws_per_resample(sample.sampler, n))
    size, numbers = chunk_size(total, per_fit, spec), np.arange(total, dtype=np.int32)
    fits: Fit = over_chunks(program, spec, size, "Bootstrap", shared, numbers)
    return fits


def _unless_sample_failed(sample: _Sample, fits: Fit, spec: Spec) -> Fit:
    status = xp.where(sample.sampler.is_valid, sample.full.status, count(Status.INVALID_INPUT))
    is_ok = status == Status.OK.value
    params, loss = jax.tree.map(partial(nan_if_failed, ok=is_ok), (fits.params, fits.loss))
    return replace(fits, params=params, loss=loss, status=xp.where(is_ok, fits.status, status))


def _can_warm_start(inputs: Inputs, spec: Spec) -> bool:
    (n, p), width = inputs.X.shape, math.prod(spec.outputs)
    is_plain = isinstance(inputs.X, jax.Array | np.ndarray)
    is_plain &= inputs.l1 is None and inputs.max_steps is None
    return is_plain and can_warm_start(n * width, p + spec.intercept, spec.family)


def _warm_start(sample: _Sample, spec: Spec) -> WarmStart:
    problem = as_problem(sample.inputs._replace(init=sample.full.params), spec)
    return for_each_fit(warm_start, problem, spec)


@with_wide_vectors
def _from_warm_start(shared: tuple[_Sample, WarmStart], numbers: Numbers, spec: Spec) -> Fit:
    """Only the status `OK` means anything."""
    (sample, start), b, first = shared, len(numbers), int(spec.intercept)
    intercept = has_free_intercept(sample.inputs, spec)
    solve = partial(refit, factors=sample.factors(numbers, spec), intercept=intercept)
    theta, loss, steps, converged = (vmap(solve) if spec.has_separate_fits else solve)(start)
    if spec.has_separate_fits:
        theta = spec.scheme.join(theta.reshape(len(theta), -1).T).reshape(b, -1, *spec.outputs)
        loss, steps, converged = loss.sum(0), steps.max(0), converged.all(0)
    params = Params(theta[:, first:], theta[:, 0] if first else xp.zeros_like(theta[:, 0]))
    status = xp.where(converged, count(Status.OK), count(Status.NOT_CONVERGED))
    alike = jax.tree.map(lambda x: xp.broadcast_to(x, (b, *x.shape)), sample.full)
    aliased = xp.zeros_like(alike.aliased)
    fits: Fit = replace(
        alike, params=params, status=status, aliased=aliased, steps=steps, loss=loss
    )
    return fits


def _fast(sample: _Sample, numbers: Numbers, spec: Spec) -> Fit:
    """Only the status `OK` means anything."""
    return each(lambda f: fit_fast(sample.resample(f), spec), sample.factors(numbers, spec))


def _safeguarded(
    sample: _Sample, numbers: Numbers, spec: Spec, differentiably: bool = False
) -> Fit:
    def fit(factors: Float[Array, " n"]) -> Fit:
        problem = as_problem(sample.resample(factors), spec)
        was_aliased = sample.full.aliased
        was_aliased = xp.pad(was_aliased, (problem.shape[0] - len(was_aliased), 0))
        solve = partial(solve_estimable, was_aliased, differentiably)
        return as_fit(for_each_fit(solve, problem, spec), problem, spec)[0]

    return each(fit, sample.factors(numbers, spec))
