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
    theta, features = point.theta, slice(int(intercept and len(step) > 1), None)
    spread = spreads(geometry, intercept)
    deviation = (spread * geometry.deviations)[features].max()
    # Below 1 only where a ridge, and not the data, holds every coefficient.
    data_share = jnp.minimum(deviation**2 * geometry.curvature, 1)

    def size(x: Array, spread: Array) -> Array:
        return (spread[:, None] * jnp.abs(x))[features].max()

    # Coefficients that are exactly zero cannot be matched relatively. So a tenth of a standard
    # error, as the ridge shrinks it, is the least that counts as the largest.
    least = jnp.minimum(0.1 * point.scatter / geometry.curvature, 0.1)
    largest = jnp.maximum(size(theta, spread), least * data_share) + np.finfo(step.dtype).tiny
    distance = size(step, spread) / largest
    if plain is not None:
        distance = jnp.maximum(
            distance, size(step, plain) / jnp.maximum(size(theta, plain), largest)
        )
    if intercept:
        level, shift = (jnp.abs(matmul(geometry.mean, x)).max() for x in (theta, step))
        distance = jnp.maximum(distance, shift / jnp.maximum(jnp.maximum(largest, least), level))
    amplification = deviation * jnp.sqrt(data_share)
    return Error(distance, amplification * _rounding(geometry, point) / largest)


def _rounding(geometry: Geometry, point: Point) -> Float[Array, ""]:
    """The rounding in the gradient's sums and in the logits, in whitened coordinates."""
    magnitude = jnp.sqrt(geometry.mean_square)
    in_sums = 4 * point.scatter * jnp.linalg.norm(magnitude * geometry.deviations)
    in_logits = jnp.sqrt(geometry.curvature) * (magnitude[:, None] * jnp.abs(point.theta)).max()
    return jnp.add(in_sums, in_logits) * epsilon(magnitude)


def rounding_share(inflation: Float[Array, ""], gram: Array) -> Float[Array, ""]:
    """The relative error of a solve with this Gram matrix, given its total variance inflation."""
    return 100 * epsilon(gram) * inflation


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
