"""Reading a fit with its data, running a program on them, and refusing where no formula applies."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.control import YES
from jaxreg.backend.platform import for_platform
from jaxreg.backend.programs import is_traced
from jaxreg.design.batching import across_devices, in_chunks
from jaxreg.design.mesh import gathered, is_sharded, partitioned
from jaxreg.errors import InputError, Status
from jaxreg.inference.derivatives import differentiable
from jaxreg.inference.grouped import in_long_rows
from jaxreg.inference.information import Checks, Estimate, Information, Penalty, measure
from jaxreg.inference.sample import Differentiated, Sample
from jaxreg.labels import check_columns, check_offset, check_rows
from jaxreg.maths.families import Grouped
from jaxreg.maths.losses import Params
from jaxreg.models.arrays import Numbers, cast, cast_features, runs_at_once, working_dtype
from jaxreg.models.grouped import read_data, refuse_available
from jaxreg.models.inputs import Inputs, read_offset, read_per_row, read_responses
from jaxreg.models.program import Spec
from jaxreg.models.result import Fit
from jaxreg.models.schemes import MODELS, is_grouped
from jaxreg.models.sparse import read_any_features
from jaxreg.models.values import (
    are_copies,
    are_proportions,
    check_values,
    failed_unless,
    require,
    signs_of_trials,
)
from jaxreg.solvers.plan import MAX_HESSIAN_SIZE

_ELEMENTS_PER_CHUNK, _SMALL = 2**22, 2**16


class Given(NamedTuple):
    """A call's arguments, with checked shapes."""

    fit: Fit
    sample: Sample
    spec: Spec
    weights: dict[str, Numbers]
    traced: bool
    # For `laplace`, even if it is 0.
    l2: Any = None


def read(
    fit: Fit,
    X: Any,
    y: Any,
    weights: Any,
    offset: Any,
    var_weights: Any,
    *others: Any,
    takes_groups: bool = False,
    available: Any = None,
) -> Given:
    """Check the shapes against the fit's. `others` only count towards whether a call is traced."""
    if not isinstance(fit, Fit):
        raise InputError(f"fit must be a Fit, and come before X, but is a {type(fit).__name__}.")
    if getattr(fit.status, "ndim", 0):
        raise InputError("fit is a batch of fits: map over it with jax.vmap.")
    check_rows(X=X, y=y, weights=weights, offset=offset, var_weights=var_weights)
    check_columns(fit, X)
    model = fit.model
    refuse_available(model, available)
    if takes_groups and is_grouped(model):
        classes = len(fit.intercept) + 1 if fit.intercept.ndim else None
        idle = weights if var_weights is None else var_weights
        model, X, y, offset = read_data(str(model), X, y, offset, idle, classes, available)
    X, (p, *rest) = read_any_features(X), fit.coef.shape
    n, outputs = len(X), tuple(rest)
    if n == 0:
        raise InputError("X has no rows, so there is nothing to fit.")
    if X.shape[1] != p:
        raise InputError(f"X has {X.shape[1]} columns, but the fit was made with {p}.")
    scheme = MODELS[model]
    y = read_responses(y, scheme, n) if scheme.is_multiclass else y
    y = read_per_row("y", y, (n,) if scheme.is_multiclass and y.ndim == 1 else (n, *outputs))
    offset = read_offset(offset, (n, *outputs))
    named = ("weights", weights), ("var_weights", var_weights)
    kinds: Any = {
        name: read_per_row(name, w, (scheme.family.count(n),)) for name, w in named if w is not None
    }

    traced = is_traced(fit, X, y, offset, kinds, others)
    dtype, at_once = working_dtype(traced, X, fit.coef), runs_at_once(X, traced)
    product = None
    if kinds:
        kinds = {name: cast(name, w, dtype, at_once) for name, w in kinds.items()}
        product = _product(list(kinds.values()), traced)
    offset = None if offset is None else cast("offset", offset, dtype, at_once)
    # A large X is widened a block at a time, as a copy could be eight times its size.
    is_large = at_once and isinstance(X, np.ndarray) and X.size > _SMALL
    is_large &= not scheme.family.is_grouped
    X = (
        X
        if is_large and np.can_cast(X.dtype, dtype) and dtype == np.float64
        else cast_features(X, dtype)
    )
    y = cast("y", y, dtype, at_once)
    sample = Sample(X, y, product, offset, kinds.get("weights"))
    spec = Spec(model, outputs, dtype, fit.has_intercept, fit.firth, None, at_once)
    return Given(fit, sample, spec.for_inference(), kinds, traced)


def _product(weights: list[Numbers], traced: bool) -> Any:
    """0 if either weight is, whatever the other holds, and otherwise negative if either is."""
    if len(weights) < 2:
        return weights[0]
    stay = traced or all(map(is_sharded, weights))
    a, b = (jnp.asarray(x) if stay else gathered(x) for x in weights)
    dropped = (a == 0) | (b == 0)
    return xp.where(dropped, 0, a) * xp.where(dropped, 0, xp.where(a < 0, abs(b), b))


def needing_proportions(given: Given) -> Given:
    """The same call, for formulas that take y's variance from the model. A trace fails its fit."""
    fit, (_, y, weights, *_) = given.fit, given.sample
    holds = are_proportions(y, weights, given.spec.scheme, given.traced)
    return given._replace(fit=failed_unless(holds, fit))


def needing_copies(given: Given) -> Given:
    """The same call, for formulas that take each copy of a row as an observation."""
    fit, (_, y, weights, *_) = given.fit, given.sample
    signs = signs_of_trials(y, weights, given.spec.scheme, given.traced)
    return given._replace(fit=failed_unless(are_copies(*signs, given.traced), fit))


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
    fit, has_offset, l2 = given.fit, check_offset(given.fit, given.sample.offset), given.l2
    arrays: Any = fit.coef, fit.intercept, fit.aliased
    coef, intercept, aliased = map(gathered, arrays) if given.spec.at_once else arrays
    penalty = None
    if l2 is not None:
        objective = gathered(fit.loss) if given.spec.at_once else xp.stop_gradient(fit.loss)
        penalty = Penalty(xp.full(len(coef), l2, l2, given.spec.dtype), objective)
    if given.traced:
        has_ridge = False if l2 is None else (l2 > 0).any()
        is_sound = (fit.status == Status.OK.value) & (fit.penalised == has_ridge) & has_offset
        is_sound = is_sound if l2 is None else is_sound & (l2 >= 0).all()
        return Estimate(fit.params, aliased, is_sound, penalty)
    if (status := int(fit.status)) != Status.OK:
        name = Status(status).name
        raise InputError(f"The fit failed with status {name}, so there is no estimate.")
    if l2 is None and fit.penalised:
        raise InputError(
            "The fit is penalised, so its estimates are biased and the usual formulas do not "
            "apply. Fit without a penalty, or for separated data with firth=True. For a ridge, "
            "laplace gives a posterior covariance."
        )
    return Estimate(Params(coef, intercept), aliased, YES, penalty)


def run[T](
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
        refuse_data(checks, given.l2 is not None and bool(given.fit.penalised))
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
    search = partial(_one, _as_measured, spec, (), True)
    smooth = differentiable(spread, lambda arguments: search(arguments)[0], one)
    return partitioned(smooth, arguments, per_row=(per_row, False))


def _as_measured(
    _: Estimate, sample: Sample, information: Information, applies: Any, *rest: Any
) -> Any:
    return information, applies


def _one(
    task: Callable[..., Any],
    spec: Spec,
    options: tuple[tuple[str, Any], ...],
    thorough: bool,
    arguments: tuple[Estimate, Sample, Any],
    known: Information | None = None,
) -> tuple[Any, Checks]:
    estimate, sample, extra = arguments
    if not spec.at_once:
        sample = sample.map(partial(xp.astype, dtype=spec.dtype))
        sample = sample if known is None else Differentiated(*sample)
    if isinstance(spec.model, Grouped):
        estimate, sample = in_long_rows(estimate, sample, spec.model)
    # Small data seldom need a centre in float64, and cost little to measure again if they do.
    is_small = spec.at_once and spec.dtype == np.float64 and math.prod(sample.X.shape) <= _SMALL
    information = measure(estimate, sample, spec, thorough, thorough or not is_small, known)
    valid, enough, accurate, at_optimum = checks = information.checks
    applies = estimate.is_usable & valid & enough & accurate & at_optimum
    return task(estimate, sample, information, applies, extra, spec, **dict(options)), checks


def refuse_data(checks: Checks, is_penalised: bool = False) -> None:
    if checks.accurate and not checks.at_optimum and is_penalised:
        raise InputError(
            "The fit was not made from these data with this l2. Pass the same X, y, weights, "
            "offset, intercept_l2 and l2, which is on the mean loss. A fit with l1 has no Laplace "
            "approximation, as its penalty has a kink at 0. If the fit had a loose tol, tighten it."
        )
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
