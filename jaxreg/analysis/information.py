"""The information in the data at a fit's estimate, in the solvers' centred and scaled coordinates.

Separate fits (responses, one-vs-rest, baseline) lie along a leading axis of length g. Within one
fit, k logits are coupled: K - 1 for softmax, and otherwise 1.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.design.block import Block
from jaxreg.design.dense import Dense
from jaxreg.design.mesh import Axes, auto_axes, mesh_of, on_each_device
from jaxreg.design.platform import for_platform
from jaxreg.maths.families import Family
from jaxreg.models.inputs import DEFAULT_TOL, Inputs
from jaxreg.models.program import Spec, as_problem, one_fit_per_output
from jaxreg.models.result import Fit
from jaxreg.precision import epsilon, matmul
from jaxreg.solvers.accuracy import estimate_error
from jaxreg.solvers.frame import Frame, enter, power_of_two, rescale
from jaxreg.solvers.metric import Geometry
from jaxreg.solvers.objective import Firth, Objective, Point
from jaxreg.solvers.problem import Problem
from jaxreg.solvers.survey import Survey
from jaxreg.solvers.whitening import find_aliased

C = TypeVar("C")

_BLOCK_ELEMENTS = 2**16


class Sample(NamedTuple):
    """A fit and its data. The weights in `inputs` are the products that it was fitted with."""

    fit: Fit
    inputs: Inputs
    frequencies: Float[Array, " n"] | None


class Checks(NamedTuple):
    """What must hold for the formulas to apply."""

    valid: Bool[Array, "*g"]
    # Whether there are as many observations as columns, which only fractional weights can upset.
    enough: Bool[Array, "*g"]
    accurate: Bool[Array, "*g"]
    at_optimum: Bool[Array, "*g"]


class Information(NamedTuple):
    """One or more fits, on the columns `[1, X - centre]` and with weights that sum to 1."""

    theta: Float[Array, "*g d k"]
    # Flattened to a matrix, this times its transpose is the inverse of the Hessian.
    root: Float[Array, "*g d k dk"]
    # The classical covariance is `variance` times that inverse, and `unit` squared in y's units.
    variance: Float[Array, "*g"]
    unit: Float[Array, "*g"]
    total_weight: Float[Array, "*g"]
    nobs: Float[Array, "*g"]
    df_residual: Float[Array, "*g"]
    estimated: Bool[Array, "*g d"]
    centre: Float[Array, "*g p"] | None
    y: Float[Array, "*g n"]
    shares: Float[Array, "*g n"] | Float[Array, "*g"]
    offset: Float[Array, "*g n K"] | None
    checks: Checks


class Terms(NamedTuple):
    """A block of rows as one fit sees it. Rows without weight are zero throughout."""

    Z: Float[Array, "b d"]
    y: Float[Array, " b"]
    logits: Float[Array, "b K"]
    residuals: Float[Array, "b k"]
    frequencies: Float[Array, " b"]
    # The share of the total weight that one copy of the row has.
    share: Float[Array, " b"]


def measure(sample: Sample, spec: Spec, thorough: bool) -> Information:
    """Unless `thorough`, one Gram matrix is taken, and `checks.accurate` says if that sufficed."""
    problem = as_problem(sample.inputs, spec)

    def one_fit(problem: Problem) -> Information:
        return _measure_one(problem, sample, spec, thorough)

    stacked: Any
    if spec.model == "softmax" or not spec.outputs:
        stacked = jax.tree.map(lambda x: x[None], one_fit(problem))
    else:
        stacked = one_fit_per_output(one_fit, problem, spec)
    return Information(*stacked)


def _measure_one(problem: Problem, sample: Sample, spec: Spec, thorough: bool) -> Information:
    assert problem.init is not None
    (d, k), dtype = problem.shape, spec.dtype
    weights = jnp.ones_like(problem.y) if problem.weights is None else problem.weights
    frequencies = 1 if sample.frequencies is None else sample.frequencies
    total, nobs = weights.sum(), jnp.where(weights > 0, frequencies, 0).astype(dtype).sum()

    frame, rows, aliased, finite = _coordinates(problem, sample.fit, spec, thorough)
    # An aliased column reads as zeros, and a ridge keeps the Hessian invertible.
    objective = Objective(rows.cached(), aliased.astype(dtype), problem.family)
    theta = frame.inward(problem.init)
    survey = Survey("fully" if thorough else "once", joint=True)
    geometry = survey.measure(objective, theta, survey.blank(theta))
    if problem.firth:
        objective = replace(
            objective, firth=Firth(0.5 / total, geometry.metric.features, frame.factor)
        )
    point = objective.evaluate(theta)
    white = geometry.metric.whiten(point.gradient)
    step, decrement = -geometry.metric.colour(white), (white**2).sum()

    df_residual = nobs - k * (~aliased).sum(dtype=dtype)
    variance, evidence = 1 / total, jnp.maximum(total, (weights > 0).sum(dtype=dtype))
    if problem.family.quadratic:
        # Rounding the intercept of a timestamp shifts every residual. One more step undoes that.
        theta, squares = theta + step, jnp.maximum(2 * point.loss - decrement, 0)
        variance = squares / jnp.where(df_residual > 0, df_residual, jnp.nan)
        evidence = jnp.maximum(nobs, (weights > 0).sum(dtype=dtype)) / squares

    # A tenth of a standard error from the optimum is plain, unless the fit's accuracy allows it.
    is_near = decrement * evidence <= 0.01
    is_near |= _within_tolerance(problem, sample.fit, frame, geometry, point, step)
    accurate = geometry.trusted
    if not thorough:
        inflation = geometry.deviations**2 * geometry.mean_square * geometry.curvature
        accurate &= inflation.max() < epsilon(theta) ** (-1 / 3)

    axes = jnp.eye(d * k, dtype=dtype).reshape(d, k, d * k)
    root = jax.vmap(geometry.metric.colour, 2, 2)(axes) * frame.factor[:, None, None]
    enough = nobs >= (~aliased).sum(dtype=dtype)
    checks = Checks(problem.is_valid() & finite, enough, accurate, is_near)
    return Information(
        theta=theta * frame.factor[:, None],
        root=root,
        variance=variance,
        unit=frame.unit,
        total_weight=total,
        nobs=nobs,
        df_residual=df_residual,
        estimated=~aliased,
        centre=frame.centre,
        y=rows.y,
        shares=rows.weights,
        offset=rows.offset,
        checks=checks,
    )


def _coordinates(
    problem: Problem, fit: Fit, spec: Spec, thorough: bool
) -> tuple[Frame, Dense, Bool[Array, " d"], Bool[Array, ""]]:
    """The rows with aliased columns zeroed, which columns those are, and whether X is finite."""
    frame, rows = enter(problem)
    rows = replace(rows, workspace=problem.shape[1] ** 2)
    aliased, finite = problem.per_row_of_theta(fit.aliased, False), jnp.array(True)
    factor = frame.factor
    if thorough:
        extents = replace(rows, centre=None).reduce(Block.extents, jnp.maximum)
        factor, finite = 1 / power_of_two(extents), jnp.isfinite(extents).all()
    if thorough and rows.in_use is not None:
        # A batch shares its rows, so one member's bad row must not reach the others.
        rows = replace(rows, in_use=rows.in_use & jnp.isfinite(problem.X).all(1))
    if thorough and spec.model == "baseline":
        # Each fit has rows of its own, on which a column may or may not be aliased.
        centre = jnp.zeros_like(factor) if frame.centre is None else jnp.pad(frame.centre, (1, 0))
        aliased &= find_aliased(rescale(frame, rows, factor)[1].cached(), centre * factor)[0]
    return *rescale(frame, rows, jnp.where(aliased, 0, factor)), aliased, finite


def _within_tolerance(
    problem: Problem, fit: Fit, frame: Frame, geometry: Geometry, point: Point, step: Array
) -> Bool[Array, ""]:
    """Whether the step to the optimum is one that a converged, then rounded, fit could leave."""
    assert problem.init is not None
    coarse = min(fit.coef, step, key=lambda x: x.dtype.itemsize)
    tol = jnp.asarray(10 * DEFAULT_TOL[coarse.dtype], step.dtype)
    size = jnp.abs(problem.init[0]).max() if problem.intercept else 0
    if frame.centre is not None:
        size += matmul(jnp.abs(frame.centre), jnp.abs(problem.init[1:])).max()
    move = jnp.sqrt(jnp.abs((step * point.gradient).sum()) / geometry.curvature)
    is_rounding = move <= 16 * epsilon(coarse) * size / frame.unit
    return estimate_error(geometry, point, step, problem.intercept).is_settled(tol) | is_rounding


def row_axes(sample: Sample) -> Axes:
    """The axes of the mesh that `on_shards` splits the rows along. None on one device."""
    return auto_axes(mesh_of(sample.inputs.X), len(sample.inputs.X))


def on_shards(
    function: Callable[..., C], sample: Sample, information: Information, *per_row: Array
) -> C:
    """`function(sample, information, *per_row)` of each device's rows, joined on the first axis."""
    arguments = sample, information, *per_row
    if not (axes := row_axes(sample)):
        return function(*arguments)
    of_sample, of_fits = jax.tree.map(lambda _: None, (sample, information))
    inputs = of_sample.inputs._replace(X=0, y=0, weights=0, offset=0)
    dimensions = (
        of_sample._replace(fit=None, inputs=inputs, frequencies=0),
        of_fits._replace(y=1, offset=1, shares=1 if information.shares.ndim > 1 else None),
        *[0] * len(per_row),
    )
    return on_each_device(function, arguments, dimensions, axes)


def block_length(n: int, information: Information) -> int:
    """How many of n rows to take at a time, in blocks of equal length."""
    g, d, k = information.theta.shape
    longest = max(for_platform(_BLOCK_ELEMENTS) // (g * d * k * k), 4 * d * k)
    return math.ceil(n / math.ceil(n / longest))


def scan_rows(
    visit: Callable[[C, Terms, Int[Array, " b"]], tuple[C, Any]],
    start: C,
    sample: Sample,
    information: Information,
    spec: Spec,
    order: Int[Array, " n"] | None = None,
) -> tuple[C, Any]:
    """`lax.scan` over blocks of rows, taken in `order`. `visit` also gets their positions.

    The terms have a leading axis over the fits. What `visit` emits for each row is joined up.
    """
    n = len(sample.inputs.X)
    length = block_length(n, information)
    count = math.ceil(n / length)

    def step(carry: C, first: Array) -> tuple[C, Any]:
        position = first + jnp.arange(length, dtype=first.dtype)
        rows = jnp.minimum(position, n - 1)
        rows = rows if order is None else order[rows]
        return visit(carry, terms_of(rows, position < n, sample, information, spec), position)

    carry, emitted = lax.scan(step, start, length * jnp.arange(count, dtype=jnp.int32))
    return carry, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:n], emitted)


def terms_of(
    rows: Int[Array, " b"],
    exists: Bool[Array, " b"],
    sample: Sample,
    information: Information,
    spec: Spec,
) -> Terms:
    """These rows as each fit sees them, along a leading axis."""
    return jax.vmap(lambda one: _terms(sample, one, spec, rows, exists))(information)


def _terms(sample: Sample, one: Information, spec: Spec, rows: Array, exists: Array) -> Terms:
    family: Family = spec.family
    shares = jnp.where(exists, one.shares[rows] if one.shares.ndim else one.shares, 0)
    counts = shares > 0
    X = sample.inputs.X[rows].astype(spec.dtype)
    offset = None if one.offset is None else one.offset[rows]
    block = Dense(X, one.y[rows], shares, offset, counts, one.centre, None, spec.intercept).whole()
    logits = block.logits(family.expand(one.theta))
    residuals = jnp.where(counts[:, None], -family.contract(family.gradient(logits, block.y)), 0)
    frequencies = jnp.ones_like(shares) if sample.frequencies is None else sample.frequencies[rows]
    frequencies = jnp.where(counts, frequencies, 0).astype(spec.dtype)
    share = shares / jnp.where(counts, frequencies, 1)
    return Terms(block.Z, block.y, logits, residuals, frequencies, share)
