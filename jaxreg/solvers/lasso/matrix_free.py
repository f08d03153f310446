"""Newton steps within an orthant, by conjugate gradients: for too many nonzeros to pivot on."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.design.batching import when
from jaxreg.design.block import Block
from jaxreg.precision import epsilon
from jaxreg.solvers.accuracy import MAX_MOVE, estimate_error, largest_move
from jaxreg.solvers.conjugate import solve_whitened
from jaxreg.solvers.lasso.penalty import Penalised, Trial, least_slope
from jaxreg.solvers.metric import Geometry, Metric
from jaxreg.solvers.objective import Objective, Point
from jaxreg.solvers.problem import Outcome, Theta
from jaxreg.solvers.whitening import whiten_diagonally

Flag = Bool[Array, ""]


class _State(NamedTuple):
    point: Point
    geometry: Geometry
    # A multiple of the Hessian's diagonal to add to it, since the free columns may be dependent.
    damping: Float[Array, ""]
    steps: Int[Array, ""]
    converged: Flag
    finished: Flag


def orthant_newton(
    penalised: Penalised, start: Point, intercept: bool, tol: Array, limit: Array
) -> tuple[Outcome, Point]:
    """The outcome, whose loss includes the L1 penalty, and the smooth part at its theta."""
    objective, lasso = penalised.objective, penalised.lasso[:, None]
    is_shiftable = (objective.ridge == 0)[:, None] & (start.theta.shape[1] > 1)
    eps = epsilon(start.theta)

    def one_round(state: _State) -> _State:
        point = state.point
        geometry = diagonal_geometry(objective, point.theta)
        scale = geometry.deviations[:, None]
        slope = least_slope(point.theta, point.gradient, lasso)
        size = jnp.linalg.norm(point.theta / jnp.where(scale > 0, scale, 1))
        size += point.scatter / jnp.sqrt(geometry.curvature) + np.finfo(slope.dtype).tiny
        # How far the optimality conditions are from holding, in the units of the coefficients.
        residual = jnp.abs(slope * scale).max() / size
        is_stationary = residual <= jnp.maximum(1e-4 * tol, 4 * eps)

        sign = jnp.sign(jnp.where(point.theta == 0, -slope, point.theta))
        free = _free_entries(point.theta, slope, lasso, is_shiftable)
        # An entry about to cross zero goes straight there, or the others would count on its move.
        doomed = (lasso > 0) & (point.theta != 0) & (sign * slope * scale**2 > jnp.abs(point.theta))
        free &= ~doomed
        damping = jnp.maximum(jnp.minimum(state.damping, 1e3 * residual), 16 * eps)

        def hessian_times(vector: Theta) -> Theta:
            product = objective.hessian_times(point.theta, vector)
            return jnp.where(free, product + damping * vector / jnp.where(free, scale, 1) ** 2, 0)

        white = jnp.where(free, -slope * scale, 0)
        rtol = jnp.where(is_stationary, 0.01, 0.1).astype(tol.dtype)
        step, solved, _ = solve_whitened(hessian_times, geometry.metric, white, rtol)
        step = jnp.where(doomed, -point.theta, step * scale)

        def along(length: Array) -> Theta:
            theta = point.theta + length * step
            theta = jnp.where((lasso > 0) & (theta * sign < 0), 0, theta)
            return _least_penalised(theta, is_shiftable & (lasso > 0))

        error = estimate_error(geometry, point, 3 * step, intercept)
        at_rest = is_stationary & solved & error.is_settled(tol)
        if not objective.family.quadratic:
            move = when(at_rest, lambda: largest_move(objective, point.theta, step), tol + 1)
            at_rest &= move <= MAX_MOVE
        here = Trial(point, jnp.zeros_like(tol))
        after, moved = when(~at_rest, lambda: penalised.search(here, along), (here, at_rest))
        # A shortened step means that the model reached too far.
        is_whole = (after.point.theta == along(jnp.ones_like(tol))).all()
        steps, stalled = state.steps + 1, ~moved & (damping >= 1e3 * residual)
        return _State(
            after.point,
            geometry,
            damping * jnp.where(is_whole & moved, 0.25, 8).astype(tol.dtype),
            steps,
            at_rest & error.is_within(tol),
            at_rest | stalled | (steps >= limit),
        )

    ones = jnp.ones_like(start.theta[:, 0])
    blank = Geometry(Metric(ones), jnp.array(True), ones[0], ones, ones, ones)
    cannot_start = ~jnp.isfinite(start.loss) | (limit <= 0)
    first = _State(start, blank, ones[0] / 10, jnp.int32(0), jnp.array(False), cannot_start)
    end = lax.while_loop(lambda state: ~state.finished, one_round, first)
    theta = end.point.theta
    loss = end.point.loss + penalised.penalty(theta)
    outcome = Outcome(theta, loss, end.steps, end.converged, jnp.zeros_like(theta), end.geometry)
    return outcome, end.point


def diagonal_geometry(objective: Objective, theta: Theta) -> Geometry:
    """The Hessian's diagonal, averaged over the logits. An empty column gets a scale of 0."""

    def weigh(block: Block) -> Array:
        return block.weights * objective.family.curvature(objective.logits(block, theta)).mean(1)

    scale, _, moments, total = whiten_diagonally(objective.rows, weigh, objective.ridge)
    scale = jnp.where(jnp.isfinite(scale), scale, 0)
    mean, mean_square = moments / total
    return Geometry(Metric(scale), jnp.array(True), total, mean, mean_square, scale)


def _free_entries(theta: Theta, slope: Theta, lasso: Array, is_shiftable: Array) -> Array:
    """Those that may move. A softmax row that could move as a whole holds its idlest one still."""
    free = (theta != 0) | (slope != 0) | (lasso == 0)
    urgency = jnp.where((theta == 0) | (lasso == 0), jnp.abs(slope), jnp.inf)
    is_idlest = jnp.arange(theta.shape[1])[None] == urgency.argmin(1, keepdims=True)
    return free & ~(is_shiftable & free.all(1, keepdims=True) & is_idlest)


def _least_penalised(theta: Theta, is_shiftable: Array) -> Theta:
    """Shift softmax rows to put a median at zero, which changes the penalty alone."""
    k = theta.shape[1]
    if k == 1:
        return theta
    ordered = jnp.sort(theta, axis=1)
    low, high = ordered[:, (k - 1) // 2, None], ordered[:, k // 2, None]
    return theta - jnp.where(is_shiftable, jnp.where(jnp.abs(low) <= jnp.abs(high), low, high), 0)
