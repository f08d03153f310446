"""The information in the data at a fit's estimate, from sums that one pass over any rows gathers.

Separate fits (responses, one-vs-rest, baseline) lie along a leading axis of length g. Within one
fit, k logits are coupled: K - 1 for softmax, and otherwise 1.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.backend.control import YES, count, vmap, while_loop
from jaxreg.design.block import Block
from jaxreg.inference.hessian import Basis, Hessian, hessian_of, invert, whiter
from jaxreg.inference.sample import (
    Coordinates,
    Sample,
    Samples,
    choose_coordinates,
    own_rows,
    standardised,
)
from jaxreg.maths.losses import Params
from jaxreg.models.inputs import DEFAULT_TOL
from jaxreg.models.program import Spec
from jaxreg.models.schemes import Targets
from jaxreg.precision import epsilon
from jaxreg.solvers.convergence import estimate_error
from jaxreg.solvers.objective import Point, dot
from jaxreg.solvers.preconditioner import Curvature, Preconditioner
from jaxreg.solvers.whitening import find_aliased

T = TypeVar("T")

# In squared standard errors. A fit that is further from the optimum, and by more than its
# tolerance, was made from other data.
_MAX_SQUARED_GAP = 0.01
_MAX_ROUNDS = 16


class Estimate(NamedTuple):
    """What inference needs of a `Fit`, in the fit's own precision."""

    params: Params
    aliased: Bool[Array, " p"]
    # Whether it succeeded, has no penalty, and has been given its offset.
    is_usable: Bool[Array, ""]


class Checks(NamedTuple):
    """What must hold for the formulas to apply."""

    valid: Bool[Array, ""]
    # Whether there are as many observations as columns, which only fractional weights can upset.
    enough: Bool[Array, ""]
    accurate: Bool[Array, ""]
    at_optimum: Bool[Array, ""]


class Fits(NamedTuple):
    """Each of the separate fits, or one of them."""

    number: Int[Array, "*g"]
    theta: Float[Array, "*g d k"]
    estimated: Bool[Array, "*g d"]
    # Flattened to a matrix, this times its transpose is the inverse of the Hessian.
    root: Float[Array, "*g d k dk"]
    # The classical covariance is `variance` times that inverse, and `unit` squared in y's units.
    variance: Float[Array, "*g"]
    nobs: Float[Array, "*g"]
    df_residual: Float[Array, "*g"]


class Information(NamedTuple):
    """The fits, in coordinates whose columns are centred but not scaled."""

    coordinates: Coordinates
    fits: Fits
    nobs: Float[Array, ""]
    checks: Checks


class _Start(NamedTuple):
    """One fit, in the coordinates."""

    number: Int[Array, ""]
    theta: Float[Array, "d k"]
    estimated: Bool[Array, " d"]
    unit: Float[Array, ""]


class _Scores(NamedTuple):
    """Sums over one fit's rows."""

    gradient: Float[Array, "d k"]
    # Of the weighted residuals.
    squares: Float[Array, ""]
    loss: Float[Array, ""] | None


class _Counts(NamedTuple):
    nobs: Float[Array, ""]
    rows: Float[Array, ""]
    weight: Float[Array, ""]


class _Inverse(NamedTuple):
    root: Float[Array, "d k dk"]
    accurate: Bool[Array, ""]
    # The Hessian and the total curvature, before any change of basis.
    plain: tuple[Hessian, Float[Array, ""]]


def measure(estimate: Estimate, samples: Samples, spec: Spec, thorough: bool) -> Information:
    """Unless `thorough`, the Hessian is summed once, and its `checks` say if that sufficed."""
    family, scheme = spec.family, spec.scheme
    coordinates = choose_coordinates(samples.first, spec, scaled=thorough)
    if coordinates.centre is not None and estimate.params.coef.dtype != spec.dtype:
        # A centre in the fit's own precision can be reported without rounding.
        centre = coordinates.centre.astype(estimate.params.coef.dtype).astype(spec.dtype)
        coordinates = coordinates._replace(centre=centre)
    starts = _starts(estimate, samples.first, coordinates, spec, thorough)
    each_fit: Any = vmap if spec.has_separate_fits else _as_it_is
    # Several responses of a linear model have one Hessian between them.
    is_shared = spec.has_separate_fits and family.has_constant_curvature and not scheme.has_own_rows
    each_hessian: Any = _as_it_is if is_shared else each_fit
    owners = _Start(*(x[0] for x in starts)) if is_shared else starts

    def of_blocks(visit: Callable[[Block], T], sample: Sample) -> T:
        return standardised(sample, coordinates, spec).reduce(visit)

    def hessians(bases: Basis | None, block: Block) -> Any:
        def of_fit(start: _Start, basis: Basis | None = None) -> Any:
            return hessian_of(own_rows(block, start.number, spec), start.theta, family, basis)

        return each_hessian(of_fit)(owners, *([] if bases is None else [bases]))

    def sums(block: Block) -> Any:
        return hessians(None, block), each_fit(partial(_scores, block, spec))(starts)

    def first_pass(sample: Sample) -> Any:
        counts = own = _counts(sample, coordinates)
        if scheme.has_own_rows:
            own = vmap(partial(_own_counts, sample, coordinates, spec))(starts.number)
        return *of_blocks(sums, sample), own, counts.nobs, _num_invalid(sample, spec)

    plain, scores, counts, nobs, num_invalid = samples.reduce(first_pass)
    root, accurate = each_hessian(invert)(plain[0], owners.estimated)

    def needs_whitening(state: Any) -> Any:
        hessian, bases, (_, accurate), rounds = state
        is_open = ~(accurate | bases.is_final)
        return is_open.any() & xp.isfinite(hessian).all() & (rounds < _MAX_ROUNDS)

    def whiten(state: Any) -> Any:
        bases = each_hessian(whiter)(state[0], owners.estimated, state[1])
        hessian, _ = samples.reduce(partial(of_blocks, partial(hessians, bases)))
        return hessian, bases, each_hessian(invert)(hessian, owners.estimated, bases), state[3] + 1

    if thorough:
        state = plain[0], each_hessian(Basis.plain)(root), (root, accurate), count(0)
        root, accurate = while_loop(needs_whitening, whiten, state)[2]
    if spec.firth:
        bias = samples.reduce(partial(of_blocks, partial(_firth_scores, starts, root, spec)))
        scores = scores._replace(gradient=scores.gradient - bias / coordinates.weight_unit)

    conclude = partial(_conclude, estimate, coordinates, spec)
    arguments = starts, scores, counts, _Inverse(root, accurate, plain)
    if spec.has_separate_fits:
        axes = 0, 0, 0 if scheme.has_own_rows else None, None if is_shared else 0
        fits, (enough, is_near) = vmap(conclude, axes)(*arguments)
        enough, accurate, is_near = enough.all(), accurate.all(), is_near.all()
    else:
        one, (enough, is_near) = conclude(*arguments)
        fits = Fits(*(x[None] for x in one))
    checks = Checks(num_invalid == 0, enough, accurate, is_near)
    return Information(coordinates._replace(factor=None), fits, nobs, checks)


def _as_it_is(function: T) -> T:
    return function


def _starts(
    estimate: Estimate, first: Sample, coordinates: Coordinates, spec: Spec, thorough: bool
) -> _Start:
    centre, factor, level, unit, _ = coordinates
    coef, intercept = (xp.astype(x, spec.dtype) for x in estimate.params)
    theta, estimated = coef.reshape(len(coef), intercept.size), ~estimate.aliased
    scaled = theta if factor is None else theta / factor[:, None]
    if centre is not None:
        intercept = (intercept if level is None else intercept - level) + xp.matmul(centre, coef)
        scaled = xp.concatenate([intercept.reshape(1, -1), scaled])
        estimated = xp.prepend(True, estimated)
    theta = spec.family.contract(scaled / unit.reshape(1, -1))
    if not spec.has_separate_fits:
        return _Start(count(0), theta, estimated, unit.reshape(()))

    def start(number: Array) -> _Start:
        own, kept = spec.scheme.column(number, theta), estimated
        if thorough and spec.scheme.has_own_rows:
            # A column may be aliased on the rows of some fits only.
            kept = kept | (own != 0).any(1) | ~_aliased_in(first, coordinates, number, spec)
        return _Start(number, own, kept, unit[number] if unit.ndim else unit)

    return vmap(start)(xp.constant(spec.scheme.fit_numbers, theta, "int32"))


def _aliased_in(sample: Sample, coordinates: Coordinates, number: Array, spec: Spec) -> Array:
    rows, (centre, factor, *_) = standardised(sample, coordinates, spec), coordinates
    assert factor is not None
    weights = spec.scheme.targets(number, Targets(rows.y, rows.each_weight, None)).weights
    assert weights is not None
    origin = xp.zeros_like(factor) if centre is None else xp.prepend(0, centre * factor)
    return find_aliased(replace(rows, weights=weights).cached(), origin)[0]


def _scores(block: Block, spec: Spec, start: _Start) -> _Scores:
    family, rows = spec.family, own_rows(block, start.number, spec)
    z = rows.logits(family.expand(start.theta))
    residuals = rows.weights[:, None] * family.gradient(z, rows.y)
    loss = dot(rows.weights, family.row_losses(z.T, rows.y)) if family.has_dispersion else None
    return _Scores(
        family.contract(rows.transposed_times(residuals)), dot(residuals, residuals), loss
    )


def _firth_scores(start: _Start, root: Array, spec: Spec, rows: Block) -> Float[Array, "d 1"]:
    """The gradient of half the log-determinant of the information."""
    slope, _ = spec.family.curvature_slopes(rows.logits(start.theta))
    reach = (rows.times(root[:, 0]) ** 2).sum(1) * rows.weights
    return rows.transposed_times(reach[:, None] * slope) / 2


def _counts(sample: Sample, coordinates: Coordinates) -> _Counts:
    _, y, weights, _, frequencies = sample
    if weights is None:
        return _Counts(*[xp.constant(len(y), y)] * 3)
    rows = (weights > 0).sum(dtype=y.dtype)
    nobs = rows if frequencies is None else xp.where(weights > 0, frequencies, 0).sum()
    return _Counts(nobs, rows, (weights / coordinates.weight_unit).sum())


def _own_counts(sample: Sample, coordinates: Coordinates, spec: Spec, number: Array) -> _Counts:
    weights = spec.scheme.targets(number, Targets(sample.y, sample.weights, None)).weights
    return _counts(sample._replace(weights=weights), coordinates)


def _num_invalid(sample: Sample, spec: Spec) -> Int[Array, ""]:
    """How many rows have a bad value, other than in X, where it shows in the sums."""
    _, y, weights, offset, _ = sample
    good = spec.scheme.responses.accepts(y)
    good = good if y.ndim == 1 else good.all(1)
    if offset is not None:
        good = good & xp.isfinite(offset).reshape(len(y), -1).all(1)
    if weights is None:
        return xp.count_nonzero(~good)
    return xp.count_nonzero((weights != 0) & ~(good & xp.isfinite(weights) & (weights > 0)))


def _conclude(
    estimate: Estimate,
    coordinates: Coordinates,
    spec: Spec,
    start: _Start,
    scores: _Scores,
    counts: _Counts,
    inverse: _Inverse,
) -> tuple[Fits, tuple[Bool[Array, ""], Bool[Array, ""]]]:
    """The fit, whether it has enough observations, and whether it is at their optimum."""
    (d, k), theta, root = start.theta.shape, start.theta, inverse.root
    white = xp.matmul(scores.gradient.ravel(), root.reshape(d * k, -1))
    step, decrement = -xp.matmul(root, white), xp.matmul(white, white)
    rank = start.estimated.sum(dtype=theta.dtype)
    df_residual = counts.nobs - k * rank

    if spec.family.has_constant_curvature:
        # Rounding the intercept of a timestamp shifts every residual. One more step undoes that.
        theta = theta + step
    if scores.loss is None:
        variance = 1 / coordinates.weight_unit
        evidence = xp.maximum(coordinates.weight_unit, counts.rows / counts.weight)
    else:
        squares = xp.maximum(2 * scores.loss - decrement, 0)
        variance = squares / xp.where(df_residual > 0, df_residual, xp.nan)
        evidence = xp.maximum(counts.nobs, counts.rows) / squares

    def is_within_tolerance() -> Array:
        """Whether the step is one that a converged, then rounded, fit could leave."""
        point = Point(start.theta, decrement, scores.gradient, xp.sqrt(scores.squares))
        curvature = _curvature(inverse, start.estimated)
        coarse = min(estimate.params.coef, step, key=lambda x: x.dtype.itemsize)
        tol = xp.constant(10 * DEFAULT_TOL[coarse.dtype], step)
        rounding = 16 * epsilon(coarse) * _size(estimate, coordinates, start, spec) / start.unit
        error = estimate_error(curvature, point, step, spec.intercept)
        return error.is_settled(tol) | (xp.sqrt(decrement / curvature.total) <= rounding)

    is_near = decrement * evidence <= _MAX_SQUARED_GAP
    is_near = is_near | is_within_tolerance() if xp.is_jax(step) or not is_near else is_near
    if (factor := coordinates.factor) is not None:
        factor = xp.prepend(1, factor) if spec.intercept else factor
        theta, root = theta * factor[:, None], root * factor[:, None, None]
    fit = Fits(start.number, theta, start.estimated, root, variance, counts.nobs, df_residual)
    return fit, (counts.nobs >= rank, is_near)


def _curvature(inverse: _Inverse, estimated: Bool[Array, " d"]) -> Curvature:
    """The same information, as the solvers' convergence test takes it."""
    (hessian, total), (d, k, _) = inverse.plain, inverse.root.shape
    gram = xp.trace(hessian.reshape(d, k, d, k), axis1=1, axis2=3) / (k * total)
    mean, mean_square = (xp.where(estimated, x, 0) for x in (gram[0], gram.diagonal()))
    deviations = xp.sqrt((inverse.root**2).sum((1, 2)))
    return Curvature(Preconditioner(deviations), YES, total, mean, mean_square, deviations)


def _size(estimate: Estimate, coordinates: Coordinates, start: _Start, spec: Spec) -> Array | float:
    """The size of the terms that a logit adds up at the centre, which sets its rounding."""
    if coordinates.centre is None:
        return 0.0
    coef, intercept = (abs(xp.astype(x, spec.dtype)) for x in estimate.params)
    sizes = intercept + xp.matmul(abs(coordinates.centre), coef)
    return sizes[start.number] if spec.has_separate_fits else sizes.max()
