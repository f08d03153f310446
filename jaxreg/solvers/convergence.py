"""The convergence test that every method answers to.

The Newton step estimates the distance to the optimum. It is measured on standardised columns,
against the largest standardised coefficient, so that no choice of units can fool it.
"""

import math
from typing import NamedTuple

from jaxtyping import Array, Bool, Float

from jaxreg.backend import xp
from jaxreg.backend.control import when
from jaxreg.design.block import Block
from jaxreg.design.sums import SLICE_BITS
from jaxreg.precision import epsilon, tiny
from jaxreg.solvers.objective import Objective, Point
from jaxreg.solvers.preconditioner import Curvature

Flag = Bool[Array, ""]

# The optimum is finite if an exact Newton step moves no logit by as much as 1. The margin is for
# rounding, and for the differences of two logits that matter to softmax.
MAX_MOVE = 0.1


class Error(NamedTuple):
    """Errors in the standardised coefficients, relative to the largest of them."""

    distance: Float[Array, ""]
    rounding: Float[Array, ""]

    def is_settled(self, tol: Array) -> Flag:
        """Close enough, or as close as this precision can tell."""
        return self.distance <= xp.maximum(tol, self.rounding)

    def is_within(self, tol: Array) -> Flag:
        return (self.distance <= tol) & (self.rounding <= tol)


class Verdict(NamedTuple):
    # Whether more steps would be of no use.
    at_rest: Flag
    converged: Flag


def verdict(error: Error, tol: Array, is_sound: Flag, move: Array | float) -> Verdict:
    """Judge a point, if what its `error` rests on `is_sound`, given the step's largest `move`."""
    at_rest = is_sound & (move <= MAX_MOVE) & error.is_settled(tol)
    return Verdict(at_rest, at_rest & error.is_within(tol))


def estimate_error(
    curvature: Curvature,
    point: Point,
    step: Array,
    intercept: bool,
    plain: Array | None = None,
    reach: Array | None = None,
) -> Error:
    """How far `point` is from the optimum, given the step that would reach it.

    Columns are standardised with the rows weighted by curvature, so that a far, well-predicted
    row cannot loosen the test. But a dummy whose rows are all well predicted then counts for
    little, so the test must also pass by the `plain` standard deviations, where those differ.
    On NumPy arrays, the point, the step and the curvature's deviations may share batch axes.
    """
    theta, first = point.theta, int(intercept and step.shape[-2] > 1)
    spread = spreads(curvature, intercept)
    both = (spread[None] if plain is None else xp.stack([spread, plain]))[:, first:]
    extents = _extents(theta)
    per_column = xp.stack([curvature.deviations, extents, _extents(step)])
    deviation, size, move = (both[None] * per_column[..., None, first:]).max(-1)

    # Below 1 only where a ridge, and not the data, holds every coefficient.
    data_share = xp.minimum(deviation[..., 0] ** 2 * curvature.total, 1)
    # Coefficients that are exactly zero cannot be matched relatively. So a tenth of a standard
    # error, as the ridge shrinks it, is the least that counts as the largest.
    least = xp.minimum(0.1 * point.residual_norm / curvature.total, 0.1)
    largest = xp.maximum(size, (least * data_share + tiny(step))[..., None])
    distance = (move / largest).max(-1)
    if intercept:
        level, shift = (_extents(xp.matmul(curvature.mean, x)) for x in (theta, step))
        level = xp.maximum(xp.maximum(largest[..., 0], least), level)
        distance = xp.maximum(distance, shift / level)
    amplification = (deviation / largest).max(-1) * xp.sqrt(data_share)
    return Error(distance, amplification * gradient_rounding(curvature, point, reach))


def _extents(values: Float[Array, "... k"]) -> Float[Array, "..."]:
    """The largest magnitude over the logits."""
    return abs(values[..., 0]) if values.shape[-1] == 1 else abs(values).max(-1)


def gradient_rounding(
    curvature: Curvature, point: Point, reach: Array | None = None
) -> Float[Array, ""]:
    """The rounding in the gradient's sums and in the logits, in whitened coordinates.

    With the `reach_of_rows`, the sums are taken to be accurate ones.
    """
    magnitude = xp.sqrt(curvature.mean_square)
    in_sums = 4 * point.residual_norm * xp.norm(magnitude * curvature.deviations, axis=-1)
    in_logits = xp.sqrt(curvature.total) * (magnitude * _extents(point.theta)).max(-1)
    if reach is None:
        return (in_sums + in_logits) * epsilon(magnitude)
    # What accurate sums leave is independent from column to column, and does not add up.
    in_sums /= math.sqrt(len(magnitude)) * 2.0 ** (2 * SLICE_BITS)
    in_residuals = 4 * point.residual_norm / xp.sqrt(curvature.total)
    return (in_sums + (in_logits + in_residuals) * reach) * epsilon(magnitude)


def reach_of_rows(curvature: Curvature, ridge: Float[Array, " d"]) -> Float[Array, ""]:
    """How far an error in the rows' residuals moves a coefficient, as a share of its deviation.

    It cannot move one along a direction that the rows do not span, and that only the ridge holds.
    """
    root = curvature.preconditioner.features
    inverse = xp.matmul(root, root.T)
    # The difference is mostly rounding when it is small.
    share = xp.maximum(1 - xp.matmul(inverse**2, ridge) / inverse.diagonal(), 1e-4)
    largest = xp.maximum(curvature.inflation.max(), tiny(share))  # Every column may be aliased.
    return xp.sqrt((share * curvature.inflation).max() / largest)


def rounding_share(inflation: Float[Array, ""], gram: Array) -> Float[Array, ""]:
    """The relative error of a solve with this Gram matrix, given its total variance inflation."""
    return 100 * epsilon(gram) * inflation


def spreads(curvature: Curvature, intercept: bool) -> Float[Array, " d"]:
    """Each column's standard deviation, or without an intercept its root mean square."""
    if not intercept:
        return xp.sqrt(curvature.mean_square)
    variance = curvature.mean_square - curvature.mean**2
    variance = xp.maximum(variance, epsilon(variance) * curvature.mean_square)
    return xp.sqrt(xp.prepend(1, variance[1:]))


def largest_move(objective: Objective, theta: Array, step: Array) -> Float[Array, ""]:
    """How far a step moves any logit, among the rows that add to the Hessian.

    A family without steady curvature counts the move in its own units.
    """

    def visit(block: Block) -> Array:
        if not objective.family.has_steady_curvature:
            return objective.curvature_change(block, theta, step)
        curvature = objective.family.curvature(objective.logits(block, theta), block.y)
        counts = block.weights * curvature.sum(1) > 0
        moves = abs(block.times(objective.family.expand(step)))
        return xp.where(counts[:, None], moves, 0).max()

    return xp.astype(objective.rows.reduce(visit, xp.maximum), theta.dtype)


def move_if(needed: Flag, objective: Objective, theta: Array, step: Array) -> Float[Array, ""]:
    """`largest_move`, which takes a pass: 0 if no move can change the curvature, and else 1."""
    if objective.family.has_constant_curvature:
        return xp.zeros((), theta)
    return when(needed, lambda: largest_move(objective, theta, step), xp.ones((), theta))
