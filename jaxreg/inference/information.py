"""The information in the data at a fit's estimate, from sums that one pass over any rows gathers.

Separate fits (responses, one-vs-rest, baseline) lie along a leading axis of length g. Within one
fit, k logits are coupled: K - 1 for softmax, and otherwise 1.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.backend.control import YES, count, select, vmap, while_loop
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
_ONLY = count(0)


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
    """One fit, or each of the separate fits along a leading axis."""

    number: Int[Array, "*g"]
    theta: Float[Array, "*g d k"]
    estimated: Bool[Array, "*g d"]
    # Flattened to a matrix, this times its transpose is the inverse of the Hessian.
    root: Float[Array, "*g d k dk"]
    # The classical covariance is `variance` times that inverse, and `unit` squared in y's units.
    variance: Float[Array, "*g"]
    nobs: Float[Array, "*g"]
    rank: Float[Array, "*g"]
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


class _Sums(NamedTuple):
    """Sums over one fit's rows."""

    hessian: Hessian | None
    gradient: Float[Array, "d k"]
    # The rows' weighted curvatures, for one logit on average.
    curvature: Float[Array, ""]
    # Of the weighted residuals.
    squares: Float[Array, ""]
    loss: Float[Array, ""] | None


class _Counts(NamedTuple):
    nobs: Float[Array, ""]
    rows: Float[Array, ""]
    weight: Float[Array, ""]


def measure(
    estimate: Estimate, samples: Samples, spec: Spec, thorough: bool, centred: bool = True
) -> Information:
    """Unless `thorough`, the Hessian is summed once, and its `checks` say if that sufficed."""
    coordinates = choose_coordinates(samples.first, spec, thorough, centred)
    if coordinates.centre is not None and estimate.params.coef.dtype != spec.dtype:
        # A centre in the fit's own precision can be reported without rounding.
        centre = coordinates.centre.astype(estimate.params.coef.dtype).astype(spec.dtype)
        coordinates = coordinates._replace(centre=centre)
    starts = _starts(estimate, samples.first, coordinates, spec, thorough)
    passes = _Passes(samples, coordinates, starts, spec)
    sums, counts, nobs, num_invalid = samples.reduce(passes.first)
    root, accurate = passes.each_hessian(invert)(sums.hessian, passes.owners.estimated)
    if thorough:
        root, accurate = passes.whiten(sums.hessian, root, accurate)
    if spec.firth:
        bias = passes.reduce(partial(_firth_scores, starts, root, spec))
        sums = sums._replace(gradient=sums.gradient - bias / coordinates.weight_unit)

    conclude = partial(_conclude, estimate, coordinates, spec)
    if passes.is_separate:
        own, shared = 0 if spec.scheme.has_own_rows else None, None if passes.is_shared else 0
        conclude = vmap(conclude, (0, 0, own, shared, shared))  # type: ignore[assignment]
    fits, enough, is_near = conclude(starts, _Sums(None, *sums[1:]), counts, sums.hessian, root)
    if passes.is_separate:
        enough, accurate, is_near = enough.all(), accurate.all(), is_near.all()
    checks = Checks(num_invalid == 0, enough, accurate, is_near)
    coordinates = coordinates._replace(factor=None) if thorough else coordinates
    return Information(coordinates, fits, nobs, checks)


class _Passes:
    """The passes over the rows, each of which serves all of the separate fits."""

    def __init__(
        self, samples: Samples, coordinates: Coordinates, starts: _Start, spec: Spec
    ) -> None:
        self.samples, self.coordinates, self.starts, self.spec = samples, coordinates, starts, spec
        scheme = spec.scheme
        self.is_separate = scheme.has_separate_fits
        # Several responses of a linear model have one Hessian between them.
        self.is_shared = (
            self.is_separate and scheme.family.has_constant_curvature and not scheme.has_own_rows
        )
        self.owners = _Start(*(x[0] for x in starts)) if self.is_shared else starts

    def each_hessian(self, function: Callable[..., T]) -> Callable[..., T]:
        return vmap(function) if self.is_separate and not self.is_shared else function

    def reduce(self, visit: Callable[[Block], T]) -> T:
        return self.samples.reduce(
            lambda sample: standardised(sample, self.coordinates, self.spec).reduce(visit)
        )

    def first(self, sample: Sample) -> tuple[_Sums, _Counts, Array, Array]:
        """A sample's sums and counts for each fit, its observations, and its invalid rows."""
        coordinates, spec = self.coordinates, self.spec
        counts = own = _counts(sample, coordinates)
        if self.is_separate and spec.scheme.has_own_rows:
            own = vmap(partial(_own_counts, sample, coordinates, spec))(self.starts.number)
        sums = standardised(sample, coordinates, spec).reduce(self._sums)
        return sums, own, counts.nobs, _num_invalid(sample, spec)

    def _sums(self, block: Block) -> _Sums:
        of_fit = partial(_sums, block, self.spec, not self.is_shared)
        sums = vmap(of_fit)(self.starts) if self.is_separate else of_fit(self.starts)
        return sums._replace(hessian=self._hessians(None, block)) if self.is_shared else sums

    def _hessians(self, bases: Basis | None, block: Block) -> Hessian:
        def of_fit(start: _Start, basis: Basis | None = None) -> Hessian:
            rows = own_rows(block, start.number, self.spec)
            return hessian_of(rows, start.theta, self.spec.family, basis)

        return self.each_hessian(of_fit)(self.owners, *([] if bases is None else [bases]))

    def whiten(self, hessian: Any, root: Array, accurate: Array) -> tuple[Array, Array]:
        """Sum the Hessians again in whiter bases, until their inverses are accurate."""
        each, estimated = self.each_hessian, self.owners.estimated

        def goes_on(state: Any) -> Any:
            hessian, bases, (_, accurate), rounds = state
            is_open = ~(accurate | bases.is_final)
            return is_open.any() & xp.isfinite(hessian).all() & (rounds < _MAX_ROUNDS)

        def step(state: Any) -> Any:
            bases = each(whiter)(state[0], estimated, state[1])
            hessian = self.reduce(partial(self._hessians, bases))
            return hessian, bases, each(invert)(hessian, estimated, bases), state[3] + 1

        state = hessian, each(Basis.plain)(root), (root, accurate), count(0)
        return while_loop(goes_on, step, state)[2]


def _starts(
    estimate: Estimate, first: Sample, coordinates: Coordinates, spec: Spec, thorough: bool
) -> _Start:
    (centre, factor, level, unit, _), scheme = coordinates, spec.scheme
    coef = xp.astype(estimate.params.coef, spec.dtype)
    theta, estimated = coef.reshape(len(coef), math.prod(spec.outputs)), ~estimate.aliased
    theta = theta if factor is None else theta / factor[:, None]
    if spec.intercept:
        intercept = xp.astype(estimate.params.intercept, spec.dtype)
        intercept = intercept if level is None else intercept - level
        intercept = intercept if centre is None else intercept + xp.matmul(centre, coef)
        theta = xp.concatenate([intercept.reshape(1, -1), theta])
        estimated = xp.prepend(True, estimated)
    theta = scheme.family.contract(theta / (unit[None] if unit.ndim else unit))
    if not scheme.has_separate_fits:
        return _Start(_ONLY, theta, estimated, unit)

    def start(number: Array) -> _Start:
        own, kept = scheme.column(number, theta), estimated
        if thorough and scheme.has_own_rows:
            # A column may be aliased on the rows of some fits only.
            kept = kept | (own != 0).any(1) | ~_aliased_in(first, coordinates, number, spec)
        return _Start(number, own, kept, unit[number] if unit.ndim else unit)

    return vmap(start)(xp.constant(scheme.fit_numbers, theta, "int32"))


def _aliased_in(sample: Sample, coordinates: Coordinates, number: Array, spec: Spec) -> Array:
    rows, (centre, factor, *_) = standardised(sample, coordinates, spec), coordinates
    assert factor is not None
    weights = spec.scheme.targets(number, Targets(rows.y, rows.each_weight, None)).weights
    assert weights is not None
    origin = xp.zeros_like(factor) if centre is None else xp.prepend(0, centre * factor)
    return find_aliased(replace(rows, weights=weights).cached(), origin)[0]


def _sums(block: Block, spec: Spec, with_hessian: bool, start: _Start) -> _Sums:
    family, rows, theta = spec.family, own_rows(block, start.number, spec), start.theta
    z = rows.transposed_logits(family.expand(theta))
    if family.num_logits == 1:
        slopes, curvatures = family.gradient_and_hessians(z, rows.y)
    else:
        slopes = family.loss_and_gradient(z, rows.y)[1]
        curvatures = family.curvature(z.T, rows.y).sum(1)[None] / family.num_free
    residuals = rows.weights[None] * slopes
    return _Sums(
        hessian_of(rows, theta, family, None, curvatures) if with_hessian else None,
        family.contract(rows.transposed_times(residuals.T)),
        rows.total(curvatures[0]),
        dot(residuals, residuals),
        rows.total(family.row_losses(z, rows.y)) if family.has_dispersion else None,
    )


def _firth_scores(start: _Start, root: Array, spec: Spec, rows: Block) -> Float[Array, "d 1"]:
    """The gradient of half the log-determinant of the information."""
    slope, _ = spec.family.curvature_slopes(rows.logits(start.theta))
    reach = (rows.times(root[:, 0]) ** 2).sum(1) * rows.weights
    return rows.transposed_times(reach[:, None] * slope) / 2


def _counts(sample: Sample, coordinates: Coordinates) -> _Counts:
    _, y, weights, _, frequencies = sample
    if weights is None:
        return _Counts(*[xp.constant(len(y), y)[()]] * 3)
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
        return len(y) - xp.count_nonzero(good)
    return xp.count_nonzero((weights != 0) & ~(good & xp.isfinite(weights) & (weights > 0)))


def _conclude(
    estimate: Estimate,
    coordinates: Coordinates,
    spec: Spec,
    start: _Start,
    sums: _Sums,
    counts: _Counts,
    hessian: Any,
    root: Float[Array, "d k dk"],
) -> tuple[Fits, Bool[Array, ""], Bool[Array, ""]]:
    """The fit, whether it has enough observations, and whether it is at their optimum."""
    (d, k), theta = start.theta.shape, start.theta
    white = xp.matmul(sums.gradient.ravel(), root.reshape(d * k, -1))
    decrement = xp.matmul(white, white)
    rank = xp.astype(xp.count_nonzero(start.estimated), theta.dtype)
    df_residual = counts.nobs - k * rank

    if spec.family.has_constant_curvature:
        # Rounding the intercept of a timestamp shifts every residual. One more step undoes that.
        theta = theta - xp.matmul(root, white)
    if sums.loss is None:
        variance = 1 / coordinates.weight_unit
        evidence = xp.maximum(coordinates.weight_unit, counts.rows / counts.weight)
    else:
        squares = xp.maximum(2 * sums.loss - decrement, 0)
        variance = squares / select(df_residual > 0, df_residual, df_residual + xp.nan)
        evidence = xp.maximum(counts.nobs, counts.rows) / squares

    is_near = decrement * evidence <= _MAX_SQUARED_GAP
    if xp.is_jax(is_near) or not is_near:
        # The step may still be one that a converged, then rounded, fit could leave.
        point = Point(start.theta, decrement, sums.gradient, xp.sqrt(sums.squares))
        step = -xp.matmul(root, white)
        curvature = _curvature(hessian, sums.curvature, root, start.estimated)
        coarse = min(estimate.params.coef, step, key=lambda x: x.dtype.itemsize)
        tol = xp.constant(10 * DEFAULT_TOL[coarse.dtype], step)
        rounding = 16 * epsilon(coarse) * _size(estimate, coordinates, start, spec) / start.unit
        is_near |= estimate_error(curvature, point, step, spec.intercept).is_settled(tol)
        is_near |= xp.sqrt(decrement / curvature.total) <= rounding
    if (factor := coordinates.factor) is not None:
        factor = xp.prepend(1, factor) if spec.intercept else factor
        theta, root = theta * factor[:, None], root * factor[:, None, None]
    fit = Fits(start.number, theta, start.estimated, root, variance, counts.nobs, rank, df_residual)
    return fit, counts.nobs >= rank, is_near


def _curvature(
    hessian: Hessian, total: Array, root: Array, estimated: Bool[Array, " d"]
) -> Curvature:
    """The same information, as the solvers' convergence test takes it."""
    d, k, _ = root.shape
    gram = xp.trace(hessian.reshape(d, k, d, k), axis1=1, axis2=3) / (k * total)
    mean, mean_square = (xp.where(estimated, x, 0) for x in (gram[0], gram.diagonal()))
    deviations = xp.sqrt((root**2).sum((1, 2)))
    return Curvature(Preconditioner(deviations), YES, total, mean, mean_square, deviations)


def _size(estimate: Estimate, coordinates: Coordinates, start: _Start, spec: Spec) -> Array | float:
    """The size of the terms that a logit adds up at the centre, which sets its rounding."""
    if not spec.intercept:
        return 0.0
    coef, sizes = (abs(xp.astype(x, spec.dtype)) for x in estimate.params)
    if coordinates.centre is not None:
        sizes = sizes + xp.matmul(abs(coordinates.centre), coef)
    return sizes[start.number] if spec.has_separate_fits else sizes.max()
