"""The convergence test that every solver answers to.

The Newton step estimates the distance to the optimum. It is measured on standardised columns,
against the largest standardised coefficient, so that no choice of units can fool it.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg.design.block import Block
from jaxreg.precision import epsilon, matmul
from jaxreg.solvers.metric import Geometry
from jaxreg.solvers.objective import Objective, Point

# The optimum is finite if an exact Newton step moves no logit by as much as 1. The margin is for
# rounding, and for the differences of two logits that matter to softmax.
MAX_MOVE = 0.1


class Error(NamedTuple):
    """Errors in the standardised coefficients, relative to the largest of them."""

    distance: Float[Array, ""]
    rounding: Float[Array, ""]

    def is_settled(self, tol: Array) -> Bool[Array, ""]:
        """Close enough, or as close as this precision can tell."""
        return self.distance <= jnp.maximum(tol, self.rounding)

    def is_within(self, tol: Array) -> Bool[Array, ""]:
        return (self.distance <= tol) & (self.rounding <= tol)


def estimate_error(
    geometry: Geometry, point: Point, step: Array, intercept: bool, plain: Array | None = None
) -> Error:
    """How far `point` is from the optimum, given the step that would reach it.

    Columns are standardised with the rows weighted by curvature, so that a far, well-predicted
    row cannot loosen the test. With `plain` standard deviations, it must pass by those too.
    """
    eps, theta = epsilon(step), point.theta
    magnitude, spread = jnp.sqrt(geometry.mean_square), spreads(geometry, intercept)
    distances, sizes = spread[:, None] * jnp.abs(step), spread[:, None] * jnp.abs(theta)

    # Coefficients that are exactly zero cannot be matched relatively. So a tenth of a standard
    # error, as the ridge shrinks it, is the least that counts as the largest.
    deviation = (spread * geometry.deviations)[int(intercept and len(theta) > 1) :].max()
    least = 0.1 * point.scatter * jnp.minimum(1 / geometry.curvature, deviation**2)
    least = jnp.clip(least, jnp.finfo(step.dtype).tiny, 0.1)
    largest = jnp.maximum(sizes[int(intercept) :].max(initial=0), least)
    if intercept and len(theta) == 1:
        largest = jnp.maximum(largest, sizes.max())
    distance = distances[int(intercept) :].max(initial=0) / largest
    if plain is not None:
        moved, size = ((plain[:, None] * jnp.abs(x))[int(intercept) :] for x in (step, theta))
        distance = jnp.maximum(distance, moved.max(initial=0) / size.max(initial=largest))
    if intercept:
        level, shift = (jnp.abs(matmul(geometry.mean, x)).max() for x in (theta, step))
        distance = jnp.maximum(distance, shift / jnp.maximum(largest, level))

    # Rounding in the gradient's sums, and in the logits, as the inverse Hessian amplifies it.
    in_gradient = 4 * eps * point.scatter * jnp.linalg.norm(magnitude * geometry.deviations)
    in_logits = eps * jnp.sqrt(geometry.curvature) * (magnitude[:, None] * jnp.abs(theta)).max()
    return Error(distance, deviation * (in_gradient + in_logits) / largest)


def spreads(geometry: Geometry, intercept: bool) -> Float[Array, " d"]:
    """Each column's standard deviation, or without an intercept its root mean square."""
    if not intercept:
        return jnp.sqrt(geometry.mean_square)
    variance = geometry.mean_square - geometry.mean**2
    variance = jnp.maximum(variance, epsilon(variance) * geometry.mean_square)
    return jnp.sqrt(jnp.where(np.arange(len(variance)) == 0, 1, variance))


def largest_move(objective: Objective, theta: Array, step: Array) -> Float[Array, ""]:
    """How far a step moves any logit, among the rows that add to the Hessian."""

    def visit(block: Block) -> Array:
        curvature = objective.family.curvature(objective.logits(block, theta))
        counts = block.weights * curvature.sum(1) > 0
        moves = jnp.abs(block.times(objective.family.expand(step)))
        return jnp.where(counts[:, None], moves, 0).max()

    return objective.rows.reduce(visit, jnp.maximum).astype(theta.dtype)
