"""Reading a fit with its data, running a program on them, and refusing where no formula applies."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap

from jaxreg.backend import xp
from jaxreg.backend.control import YES
from jaxreg.backend.platform import for_platform
from jaxreg.backend.programs import is_traced
from jaxreg.design.batching import across_devices, in_chunks
from jaxreg.design.mesh import gathered, is_sharded, partitioned
from jaxreg.errors import InputError, Status
from jaxreg.inference.information import Checks, Estimate, measure
from jaxreg.inference.sample import Sample
from jaxreg.labels import check_columns, check_offset, check_rows
from jaxreg.maths.losses import Params
from jaxreg.models.arrays import Numbers, cast, runs_at_once, working_dtype
from jaxreg.models.inputs import Inputs, read_features, read_offset, read_per_row
from jaxreg.models.program import Spec
from jaxreg.models.result import Fit
from jaxreg.models.schemes import MODELS
from jaxreg.models.values import check_values, require
from jaxreg.solvers.plan import MAX_HESSIAN_SIZE

T = TypeVar("T")

_ELEMENTS_PER_CHUNK, _SMALL = 2**22, 2**16


class Given(NamedTuple):
    """A call's arguments, with checked shapes."""

    fit: Fit
    sample: Sample
    spec: Spec
    weights: dict[str, Numbers]
    traced: bool


def read(
    fit: Fit, X: Any, y: Any, weights: Any, offset: Any, var_weights: Any, *others: Any
) -> Given:
    """Check the shapes against the fit's. `others` only count towards whether a call is traced."""
    if not isinstance(fit, Fit):
        raise InputError(f"fit must be a Fit, and come before X, but is a {type(fit).__name__}.")
    if getattr(fit.status, "ndim", 0):
        raise InputError("fit is a batch of fits: map over it with jax.vmap.")
    check_rows(X=X, y=y, weights=weights, offset=offset, var_weights=var_weights)
    check_columns(fit, X)
    X, (p, *rest) = read_features(X), fit.coef.shape
    n, outputs = len(X), tuple(rest)
    if n == 0:
        raise InputError("X has no rows, so there is nothing to fit.")
    if X.shape[1] != p:
        raise InputError(f"X has {X.shape[1]} columns, but the fit was made with {p}.")
    y = read_per_row("y", y, (n, *outputs) if MODELS[fit.model].takes_columns else (n,))
    offset = read_offset(offset, (n, *outputs))
    named = ("weights", weights), ("var_weights", var_weights)
    kinds: Any = {name: read_per_row(name, w, (n,)) for name, w in named if w is not None}

    traced = is_traced(fit, X, y, offset, kinds, others)
    dtype, at_once = working_dtype(traced, X, fit.coef), runs_at_once(X, traced)
    product = None
    if kinds:
        kinds = {name: cast(name, w, dtype, at_once) for name, w in kinds.items()}
        product = _product(list(kinds.values()), traced)
    offset = None if offset is None else cast("offset", offset, dtype, at_once)
    X, y = cast("X", X, dtype, at_once), cast("y", y, dtype, at_once)
    sample = Sample(X, y, product, offset, kinds.get("weights"))
    spec = Spec(fit.model, outputs, dtype, fit.has_intercept, fit.firth, None, at_once)
    return Given(fit, sample, spec.for_inference(), kinds, traced)


def _product(weights: list[Numbers], traced: bool) -> Any:
    """0 if either weight is, whatever the other holds, and otherwise negative if either is."""
    if len(weights) < 2:
        return weights[0]
    stay = traced or all(map(is_sharded, weights))
    a, b = (jnp.asarray(x) if stay else gathered(x) for x in weights)
    dropped = (a == 0) | (b == 0)
    return xp.where(dropped, 0, a) * xp.where(dropped, 0, xp.where(a < 0, abs(b), b))


def require_room(given: Given, joint: bool = False) -> None:
    """Refuse at once a covariance that would take minutes and gigabytes."""
    spec, p = given.spec, given.sample.X.shape[1]
    coupled = spec.family.num_free * (len(spec.scheme.fit_numbers) if joint and spec.outputs else 1)
    if (size := coupled * (p + spec.intercept)) > MAX_HESSIAN_SIZE:
        raise InputError(
            f"This needs the covariance of {size:,} parameters, and the limit is "
            f"{MAX_HESSIAN_SIZE:,}."
        )


def estimate_of(given: Given) -> Estimate:
    """A concrete call refuses a fit that is of no use."""
    fit, has_offset = given.fit, check_offset(given.fit, given.sample.offset)
    if given.traced:
        is_sound = (fit.status == Status.OK.value) & xp.logical_not(fit.penalised)
        return Estimate(fit.params, fit.aliased, is_sound & has_offset)
    if (status := int(fit.status)) != Status.OK:
        name = Status(status).name
        raise InputError(f"The fit failed with status {name}, so there is no estimate.")
    if fit.penalised:
        raise InputError(
            "The fit is penalised, so its estimates are biased and the usual formulas do not "
            "apply. Fit without a penalty, or for separated data with firth=True."
        )
    if not given.spec.at_once:
        return Estimate(fit.params, fit.aliased, YES)
    return Estimate(Params(gathered(fit.coef), gathered(fit.intercept)), gathered(fit.aliased), YES)


def run(
    program: Callable[..., T],
    given: Given,
    extra: Any = None,
    per_row: bool = False,
    **options: Any,
) -> T:
    """`program(estimate, sample, information, applies, extra, spec, **options)`.

    Under a trace, `applies` says whether its formulas do. A concrete call raises if they do not.
    Results that are `per_row` stay on the devices that hold their rows.
    """
    sample, spec = given.sample, given.spec
    static = {"task": program, "options": tuple(options.items()), "per_row": per_row}
    attempt = partial(spec.run, _run, (estimate_of(given), sample, extra), **static)
    if given.traced:
        result: T = attempt(thorough=True)[0]
        return result

    is_hard = spec.scheme.has_own_rows and np.asarray(given.fit.aliased).any()
    for thorough in [True] if is_hard else [False, True]:
        result, checks = attempt(thorough=thorough)
        if all(checks):
            return result
        if not checks.valid:
            _check_weights(given.weights)
        check_values(Inputs(*sample[:4], None, None, None, None, None), spec)
        refuse_data(checks)
    raise InputError(
        f"The information in these data is singular in {spec.dtype}. Check that they are the "
        "data that were fitted, and work in float64."
    )


def _run(
    arguments: tuple[Estimate, Sample, Any],
    task: Callable[..., Any],
    spec: Spec,
    options: tuple[tuple[str, Any], ...],
    per_row: bool,
    thorough: bool,
) -> tuple[Any, Checks]:
    one = partial(_one, task, spec, options, thorough)
    if spec.at_once:
        return one(arguments)
    n, p = arguments[1].X.shape
    elements = n * (p + 1) * math.prod(spec.outputs)
    chunked = in_chunks(one, lambda _: for_platform(_ELEMENTS_PER_CHUNK) // elements)
    spread = across_devices(chunked, lambda arguments: arguments[1].X)
    return partitioned(_one_tangent_at_a_time(spread), arguments, per_row=(per_row, False))


def _one(
    task: Callable[..., Any],
    spec: Spec,
    options: tuple[tuple[str, Any], ...],
    thorough: bool,
    arguments: tuple[Estimate, Sample, Any],
) -> tuple[Any, Checks]:
    estimate, sample, extra = arguments
    if not spec.at_once:
        sample = sample.map(partial(xp.astype, dtype=spec.dtype))
    # Small data seldom need a centre in float64, and cost little to measure again if they do.
    is_small = spec.at_once and spec.dtype == np.float64 and math.prod(sample.X.shape) <= _SMALL
    information = measure(estimate, sample, spec, thorough, centred=thorough or not is_small)
    valid, enough, accurate, at_optimum = checks = information.checks
    applies = estimate.is_usable & valid & enough & accurate & at_optimum
    return task(estimate, sample, information, applies, extra, spec, **dict(options)), checks


def _one_tangent_at_a_time(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """`jacfwd` batches the tangents alone, which a custom rule for `vmap` cannot follow."""
    wrapped = jax.custom_jvp(function)
    slope = sequential_vmap(lambda primals, tangents: jax.jvp(function, primals, tangents)[1])
    wrapped.defjvp(lambda primals, tangents: (wrapped(*primals), slope(primals, tangents)))
    return wrapped


def refuse_data(checks: Checks) -> None:
    if checks.accurate and not checks.at_optimum:
        raise InputError(
            "These are not the data that were fitted: the fit is not at their optimum. Pass the "
            "same X, y, weights and offset. With var_weights, fit with weights * var_weights. "
            "If the fit had a loose tol, tighten it."
        )
    if not checks.enough:
        raise InputError(
            "weights count observations, and these add up to fewer than the parameters. If they "
            "are relative weights, pass them as var_weights."
        )


def _check_weights(given: dict[str, Numbers]) -> None:
    weights = {name: gathered(w) for name, w in given.items()}
    dropped = np.any([w == 0 for w in weights.values()], axis=0)
    for name, w in weights.items():
        good = dropped | (np.isfinite(w) & (w > 0))
        require(name, w, good, "weights must be finite and not negative.")
