"""The information in the data at a fit's estimate, in the solvers' centred and scaled coordinates.

Separate fits (responses, one-vs-rest, baseline) lie along a leading axis of length g. Within one
fit, k logits are coupled: K - 1 for softmax, and otherwise 1.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxreg.backend.xp import matmul
from jaxreg.design.dense import Dense
from jaxreg.models.inputs import DEFAULT_TOL, Inputs
from jaxreg.models.program import Spec, as_problem, for_each_fit
from jaxreg.models.result import Fit
from jaxreg.precision import epsilon
from jaxreg.solvers.convergence import estimate_error
from jaxreg.solvers.hessian import HessianApproximation
from jaxreg.solvers.objective import Firth, Objective, Point
from jaxreg.solvers.preconditioner import Curvature
from jaxreg.solvers.problem import Problem
from jaxreg.solvers.standardisation import (
    Standardisation,
    aliased_columns,
    column_extents,
    power_of_two,
    rescale,
    standardise_rows,
)

# In squared standard errors. A fit that is further from the optimum, and by more than its `slack`,
# was made from other data.
MAX_SQUARED_GAP = 0.01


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


def measure(sample: Sample, spec: Spec, thorough: bool) -> Information:
    """Unless `thorough`, one Gram matrix is taken, and `checks.accurate` says if that sufficed."""
    problem = as_problem(sample.inputs, spec)

    def one_fit(problem: Problem) -> Information:
        return _measure_one(problem, sample, spec, thorough)

    if spec.has_separate_fits:
        stacked = for_each_fit(one_fit, problem, spec)
    else:
        stacked = jax.tree.map(lambda x: x[None], one_fit(problem))
    return Information(*stacked)


def _measure_one(problem: Problem, sample: Sample, spec: Spec, thorough: bool) -> Information:
    assert problem.init is not None
    (d, k), dtype = problem.shape, spec.dtype
    weights = jnp.ones_like(problem.y) if problem.weights is None else problem.weights
    frequencies = 1 if sample.frequencies is None else sample.frequencies
    total, nobs = weights.sum(), jnp.where(weights > 0, frequencies, 0).astype(dtype).sum()

    scaling, rows, aliased, finite = _coordinates(problem, sample.fit, spec, thorough)
    # An aliased column reads as zeros, and a ridge keeps the Hessian invertible.
    objective = Objective(rows.cached(), aliased.astype(dtype), problem.family)
    theta = scaling.from_user(problem.init)
    hessian = HessianApproximation("fully" if thorough else "once", is_joint=True)
    curvature = hessian.measure(objective, theta, hessian.blank(theta))
    if problem.firth:
        objective = replace(
            objective, firth=Firth(0.5 / total, curvature.preconditioner.features, scaling.factor)
        )
    point = objective.evaluate(theta)
    white = curvature.preconditioner.whiten(point.gradient)
    step, decrement = -curvature.preconditioner.unwhiten(white), (white**2).sum()

    df_residual = nobs - k * (~aliased).sum(dtype=dtype)
    variance, evidence = 1 / total, jnp.maximum(total, (weights > 0).sum(dtype=dtype))
    if problem.family.has_constant_curvature:
        # Rounding the intercept of a timestamp shifts every residual. One more step undoes that.
        theta, squares = theta + step, jnp.maximum(2 * point.loss - decrement, 0)
        variance = squares / jnp.where(df_residual > 0, df_residual, jnp.nan)
        evidence = jnp.maximum(nobs, (weights > 0).sum(dtype=dtype)) / squares

    is_near = decrement * evidence <= MAX_SQUARED_GAP
    is_near |= _within_tolerance(problem, sample.fit, scaling, curvature, point, step)
    accurate = curvature.trusted
    if not thorough:
        accurate &= keeps_digits(curvature.inflation)

    axes = jnp.eye(d * k, dtype=dtype).reshape(d, k, d * k)
    root = jax.vmap(curvature.preconditioner.unwhiten, 2, 2)(axes) * scaling.factor[:, None, None]
    enough = nobs >= (~aliased).sum(dtype=dtype)
    checks = Checks(problem.is_valid() & finite, enough, accurate, is_near)
    return Information(
        theta=theta * scaling.factor[:, None],
        root=root,
        variance=variance,
        unit=scaling.unit,
        total_weight=total,
        nobs=nobs,
        df_residual=df_residual,
        estimated=~aliased,
        centre=scaling.centre,
        y=rows.y,
        shares=rows.weights,
        offset=rows.offset,
        checks=checks,
    )


def _coordinates(
    problem: Problem, fit: Fit, spec: Spec, thorough: bool
) -> tuple[Standardisation, Dense, Bool[Array, " d"], Bool[Array, ""]]:
    """The rows with aliased columns zeroed, which columns those are, and whether X is finite."""
    scaling, rows = standardise_rows(problem)
    rows = replace(rows, workspace=problem.shape[1] ** 2)
    aliased, finite = problem.per_row_of_theta(fit.aliased, False), jnp.array(True)
    factor = scaling.factor
    if thorough:
        extents = column_extents(rows)
        factor, finite = 1 / power_of_two(extents), jnp.isfinite(extents).all()
    if thorough and rows.in_use is not None:
        # A batch shares its rows, so one member's bad row must not reach the others.
        rows = replace(rows, in_use=rows.in_use & jnp.isfinite(problem.X).all(1))
    if thorough and spec.model == "baseline":
        # Each fit has rows of its own, on which a column may or may not be aliased.
        aliased &= aliased_columns(scaling, rows, factor)[0]
    return *rescale(scaling, rows, jnp.where(aliased, 0, factor)), aliased, finite


def _within_tolerance(
    problem: Problem,
    fit: Fit,
    scaling: Standardisation,
    curvature: Curvature,
    point: Point,
    step: Array,
) -> Bool[Array, ""]:
    """Whether the step to the optimum is one that a converged, then rounded, fit could leave."""
    assert problem.init is not None
    coarse = min(fit.coef, step, key=lambda x: x.dtype.itemsize)
    size = jnp.abs(problem.init[0]).max() if problem.intercept else 0
    if scaling.centre is not None:
        size += matmul(jnp.abs(scaling.centre), jnp.abs(problem.init[1:])).max()
    move = jnp.sqrt(jnp.abs((step * point.gradient).sum()) / curvature.total)
    tol, rounding = slack(coarse, size, scaling.unit)
    error = estimate_error(curvature, point, step, problem.intercept)
    return error.is_settled(tol) | (move <= rounding)


def slack(coef: Array, size: Array | int, unit: Array) -> tuple[Array, Array]:
    """What a fit in the precision of `coef` may be off by: relatively, and in its logits.

    The second is the rounding of a logit whose terms have this `size`.
    """
    return jnp.asarray(10 * DEFAULT_TOL[coef.dtype], unit.dtype), 16 * epsilon(coef) * size / unit


def keeps_digits(inflation: Float[Array, "..."]) -> Bool[Array, ""]:
    """Whether one Gram matrix with these variance inflations gives an accurate inverse."""
    return jnp.less(inflation.max(), epsilon(inflation) ** (-1 / 3))
