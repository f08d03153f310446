"""The information in the data at a fit's estimate, from sums that one pass over any rows gathers.

Separate fits (responses, one-vs-rest, baseline) lie along a leading axis of length g. Within one
fit, k logits are coupled: K - 1 for softmax, and otherwise 1.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.backend.control import YES, count, select, vmap, while_loop
from jaxreg.design.block import Block
from jaxreg.inference.hessian import Basis, Hessian, hessian_of, invert, whiter, with_ridge
from jaxreg.inference.sample import (
    Coordinates,
    Sample,
    Samples,
    choose_coordinates,
    has_valid_values,
    over_blocks,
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

# In squared standard errors. A fit that is further from the optimum, and by more than its
# tolerance, was made from other data.
_MAX_SQUARED_GAP = 0.01
_RIDGE_RTOL = 1e-3
_MAX_ROUNDS = 16
_ONLY = count(0)


class Penalty(NamedTuple):
    """The ridge that a fit is said to have, and the objective that the fit recorded."""

    l2: Float[Array, " p"]
    objective: Float[Array, ""]


class Estimate(NamedTuple):
    """What inference needs of a `Fit`, in the fit's own precision."""

    params: Params
    aliased: Bool[Array, " p"]
    # Whether it succeeded, has a penalty only if one is given, and has been given its offset.
    is_usable: Bool[Array, ""]
    # For `laplace`, which also takes the loss as it is, with no dispersion.
    penalty: Penalty | None = None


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
    # The coordinates and bases in which the Hessians were summed, if that was `thorough`.
    setting: tuple[Coordinates, Basis] | None


class _Start(NamedTuple):
    """One fit, in the coordinates."""

    number: Int[Array, ""]
    theta: Float[Array, "d k"]
    estimated: Bool[Array, " d"]
    unit: Float[Array, ""]
    # The penalty's curvature, on the summed loss.
    ridge: Float[Array, " d"] | None = None


class _Sums(NamedTuple):
    """Sums over one fit's rows."""

    hessian: Hessian | None
    gradient: Float[Array, "d k"]
    # The rows' weighted curvatures, for one logit on average.
    curvature: Float[Array, ""]
    # Of the weighted residuals.
    squares: Float[Array, ""]
    loss: Any  # If it is needed.


class _Counts(NamedTuple):
    nobs: Float[Array, ""]
    rows: Float[Array, ""]
    weight: Float[Array, ""]


def measure(
    estimate: Estimate,
    samples: Samples,
    spec: Spec,
    thorough: bool,
    centred: bool = True,
    known: Information | None = None,
) -> Information:
    """Unless `thorough`, the Hessian is summed once, and its `checks` say if that sufficed.

    If the information is `known`, it is only measured again in the same setting.
    """
    if known is not None and known.setting is not None:
        coordinates, bases = known.setting
    else:
        coordinates, bases = _coordinates(estimate, samples.first, spec, thorough, centred), None
    starts = _starts(estimate, samples.first, coordinates, spec, thorough and known is None)
    starts = starts if known is None else starts._replace(estimated=known.fits.estimated)
    passes = _Passes(estimate, samples, coordinates, starts, spec)
    sums, counts, nobs, num_invalid = samples.reduce(passes.first)
    if estimate.penalty is not None:
        starts = starts._replace(ridge=_ridge(estimate.penalty, coordinates, counts, starts, spec))
        passes, sums = (
            _Passes(estimate, samples, coordinates, starts, spec),
            _penalised(sums, starts),
        )

    if bases is not None:
        root, accurate = passes.invert(passes.hessians(bases), bases)
    else:
        hessian = passes.with_ridge(sums.hessian)
        root, accurate = passes.invert(hessian)
        if thorough:
            bases, (root, accurate) = passes.whiten(hessian, root, accurate)
    if spec.firth:
        scores: Any = partial(_firth_scores, spec)
        scores = vmap(scores, (0, 0, None)) if passes.is_separate else scores
        bias = passes.reduce(partial(scores, starts, root))
        sums = sums._replace(gradient=sums.gradient - bias / coordinates.weight_unit)

    conclude: Any = partial(_conclude, estimate, coordinates, spec)
    if passes.is_separate:
        own, shared = 0 if spec.scheme.has_own_rows else None, None if passes.is_shared else 0
        conclude = vmap(conclude, (0, 0, own, shared, shared))
    fits, enough, is_near, audit = conclude(
        starts, _Sums(None, *sums[1:]), counts, sums.hessian, root
    )
    if passes.is_separate:
        enough, accurate, is_near = enough.all(), accurate.all(), is_near.all()
    if estimate.penalty is not None:
        (l2, recorded), (objective, slack) = estimate.penalty, (x.sum() for x in audit)
        is_near &= (abs(objective - xp.astype(recorded, spec.dtype)) <= slack) | ~(l2 != 0).any()
    checks = Checks(num_invalid == 0, enough, accurate, is_near) if known is None else known.checks
    if bases is None:
        return Information(coordinates, fits, nobs, checks, None)
    return Information(coordinates._replace(factor=None), fits, nobs, checks, (coordinates, bases))


class _Passes:
    """The passes over the rows, each of which serves all of the separate fits."""

    def __init__(
        self,
        estimate: Estimate,
        samples: Samples,
        coordinates: Coordinates,
        starts: _Start,
        spec: Spec,
    ) -> None:
        self.samples, self.coordinates, self.starts, self.spec = samples, coordinates, starts, spec
        scheme = spec.scheme
        self.with_loss = scheme.family.has_dispersion or estimate.penalty is not None
        self.is_separate = scheme.has_separate_fits
        # Several responses of a linear model have one Hessian between them.
        self.is_shared = (
            self.is_separate and scheme.family.has_constant_curvature and not scheme.has_own_rows
        )
        self.owners = jax.tree.map(lambda x: x[0], starts) if self.is_shared else starts

    def _each_hessian[T](self, function: Callable[..., T]) -> Callable[..., T]:
        return vmap(function) if self.is_separate and not self.is_shared else function

    def reduce[T](self, visit: Callable[[Block], T]) -> T:
        return self.samples.reduce(partial(over_blocks, self.coordinates, self.spec, visit))

    def first(self, sample: Sample) -> tuple[_Sums, _Counts, Array, Array]:
        """A sample's sums and counts for each fit, its observations, and its invalid rows."""
        coordinates, spec = self.coordinates, self.spec
        counts = own = _counts(sample, coordinates)
        if self.is_separate and spec.scheme.has_own_rows:
            own = vmap(partial(_own_counts, sample, coordinates, spec))(self.starts.number)
        sums = over_blocks(coordinates, spec, self._sums, sample)
        return sums, own, counts.nobs, _num_invalid(sample, spec)

    def _sums(self, block: Block) -> _Sums:
        of_fit = partial(_sums, block, self.spec, not self.is_shared, self.with_loss)
        sums = vmap(of_fit)(self.starts) if self.is_separate else of_fit(self.starts)
        return sums._replace(hessian=self._hessians(None, block)) if self.is_shared else sums

    def _hessians(self, bases: Basis | None, block: Block) -> Hessian:
        def of_fit(start: _Start, basis: Basis | None = None) -> Hessian:
            rows = own_rows(block, start.number, self.spec)
            return hessian_of(rows, start.theta, self.spec.family, basis)

        return self._each_hessian(of_fit)(self.owners, *([] if bases is None else [bases]))

    def hessians(self, bases: Basis) -> Any:
        return self.with_ridge(self.reduce(partial(self._hessians, bases)), bases)

    def with_ridge(self, hessian: Any, *bases: Basis) -> Any:
        ridge = self.owners.ridge
        return hessian if ridge is None else self._each_hessian(with_ridge)(hessian, ridge, *bases)

    def invert(self, hessian: Hessian, *bases: Basis) -> tuple[Array, Array]:
        return self._each_hessian(invert)(hessian, self.owners.estimated, *bases)

    def whiten(self, hessian: Hessian, root: Array, accurate: Array) -> tuple[Basis, Any]:
        """Sum the Hessians again in whiter bases, until their inverses are accurate."""

        def goes_on(state: Any) -> Any:
            hessian, bases, (_, accurate), rounds = state
            is_open = ~(accurate | bases.is_final)
            return is_open.any() & xp.isfinite(hessian).all() & (rounds < _MAX_ROUNDS)

        def step(state: Any) -> Any:
            bases = self._each_hessian(whiter)(state[0], self.owners.estimated, state[1])
            hessian = self.hessians(bases)
            return hessian, bases, self.invert(hessian, bases), state[3] + 1

        state = hessian, self._each_hessian(Basis.plain)(root), (root, accurate), count(0)
        return while_loop(goes_on, step, state)[1:3]


def _coordinates(
    estimate: Estimate, first: Sample, spec: Spec, scaled: bool, centred: bool
) -> Coordinates:
    l2 = None if estimate.penalty is None else estimate.penalty.l2
    coordinates = choose_coordinates(first, spec, scaled, centred, l2)
    if coordinates.centre is None or estimate.params.coef.dtype == spec.dtype:
        return coordinates
    # A centre in the fit's own precision can be reported without rounding.
    centre = coordinates.centre.astype(estimate.params.coef.dtype).astype(spec.dtype)
    return coordinates._replace(centre=centre)


def _ridge(
    penalty: Penalty, coordinates: Coordinates, counts: _Counts, starts: _Start, spec: Spec
) -> Float[Array, "*g d"]:
    """l2 is on each fit's mean loss, so on its summed loss it is times the total weight."""
    l2, factor, shape = penalty.l2, coordinates.factor, starts.estimated.shape
    l2 = l2 if factor is None else l2 * factor * factor
    l2 = xp.broadcast_to(xp.prepend(0, l2) if spec.intercept else l2, shape)
    return l2 * xp.broadcast_to(counts.weight[..., None], shape)


def _penalised(sums: _Sums, starts: _Start) -> _Sums:
    assert starts.ridge is not None
    pull = starts.ridge[..., None] * starts.theta
    loss = sums.loss + (pull * starts.theta).sum((-2, -1)) / 2
    return sums._replace(gradient=sums.gradient + pull, loss=loss)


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


def _sums(block: Block, spec: Spec, with_hessian: bool, with_loss: bool, start: _Start) -> _Sums:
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
        xp.matmul(rows.weights, curvatures[0]),
        dot(residuals, residuals),
        xp.matmul(rows.weights, family.row_losses(z, rows.y)) if with_loss else None,
    )


def _firth_scores(spec: Spec, start: _Start, root: Array, rows: Block) -> Float[Array, "d 1"]:
    """The gradient of half the log-determinant of the information."""
    rows = own_rows(rows, start.number, spec)
    slope, _ = spec.family.curvature_slopes(rows.logits(start.theta))
    reach = (rows.times(root[:, 0]) ** 2).sum(1) * rows.weights
    return rows.transposed_times(reach[:, None] * slope) / 2


def _counts(sample: Sample, coordinates: Coordinates) -> _Counts:
    _, y, weights, _, frequencies = sample
    if weights is None:
        return _Counts(*[xp.constant(len(y), y)[()]] * 3)
    rows = (weights > 0).sum(dtype=y.dtype)
    nobs = (
        rows
        if frequencies is None
        else xp.where((weights > 0) | (frequencies == 0), frequencies, 0).sum()
    )
    return _Counts(nobs, rows, (weights / coordinates.weight_unit).sum())


def _own_counts(sample: Sample, coordinates: Coordinates, spec: Spec, number: Array) -> _Counts:
    weights = spec.scheme.targets(number, Targets(sample.y, sample.weights, None)).weights
    return _counts(sample._replace(weights=weights), coordinates)


def _num_invalid(sample: Sample, spec: Spec) -> Int[Array, ""]:
    """How many rows have a bad value, other than in X, where it shows in the sums."""
    good, weights = has_valid_values(sample, spec), sample.weights
    if weights is None:
        return len(good) - xp.count_nonzero(good)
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
) -> tuple[Fits, Bool[Array, ""], Bool[Array, ""], tuple[Array, Array] | None]:
    """The fit, whether it has enough observations and is at their optimum, and its `_audit`."""
    (d, k), theta = start.theta.shape, start.theta
    white = xp.matmul(sums.gradient.ravel(), root.reshape(d * k, -1))
    decrement = xp.matmul(white, white)
    rank = xp.astype(xp.count_nonzero(start.estimated), theta.dtype)
    df_residual = counts.nobs - k * rank

    if spec.family.has_constant_curvature:
        # Rounding the intercept of a timestamp shifts every residual. One more step undoes that.
        theta = theta - xp.matmul(root, white)
    variance = 1 / coordinates.weight_unit
    if spec.family.has_dispersion:
        squares = xp.maximum(2 * sums.loss - decrement, 0)
        evidence = xp.maximum(counts.nobs, counts.rows) / squares
        if estimate.penalty is None:
            variance = squares / select(df_residual > 0, df_residual, df_residual + xp.nan)
    else:
        evidence = xp.maximum(coordinates.weight_unit, counts.rows / counts.weight)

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
    if estimate.penalty is None:
        # One large group can determine many parameters.
        runs = getattr(spec.family, "runs", None)
        least = xp.minimum(rank, counts.rows // max(run.size for run in runs)) if runs else rank
        return fit, counts.nobs >= least, is_near, None
    return fit, counts.nobs > 0, is_near, _audit(estimate, start, sums, counts, hessian, decrement)


def _audit(
    estimate: Estimate, start: _Start, sums: _Sums, counts: _Counts, hessian: Any, decrement: Array
) -> tuple[Array, Array]:
    """The objective with the ridge that was given, and how far the fit's own may be from it.

    Where the data leave a direction open, the ridge alone sets its variance. A wrong one may yet
    hardly move the optimum, whereas it shows in the objective at once, and so does a lasso.
    """
    assert start.ridge is not None
    squares, eps = start.theta**2, max(epsilon(estimate.params.coef), epsilon(decrement))
    rounding = 100 * eps * (abs(sums.loss) + dot(hessian.diagonal(), squares))
    slack = rounding + decrement + _RIDGE_RTOL * dot(start.ridge, squares.sum(1)) / 2
    return sums.loss / counts.weight * start.unit**2, slack / counts.weight * start.unit**2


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
