"""Newton steps within an orthant, by conjugate gradients: for too many nonzeros to pivot on."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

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

_MAX_CORRECTIONS = 8


class _State(NamedTuple):
    point: Point
    geometry: Geometry
    # A multiple of the Hessian's diagonal to add to it, since the free columns may be dependent.
    damping: Float[Array, ""]
    steps: Int[Array, ""]
    converged: Flag
    finished: Flag


class OrthantNewton(NamedTuple):
    penalised: Penalised
    intercept: bool
    tol: Array
    limit: Array

    def run(self, start: Point) -> tuple[Outcome, Point]:
        """The outcome, whose loss includes the L1 penalty, and the smooth part at its theta."""
        ones = jnp.ones_like(start.theta[:, 0])
        blank = Geometry(Metric(ones), jnp.array(True), ones[0], ones, ones, ones)
        cannot_start = ~jnp.isfinite(start.loss) | (self.limit <= 0)
        first = _State(start, blank, ones[0] / 10, jnp.int32(0), jnp.array(False), cannot_start)
        end = lax.while_loop(lambda state: ~state.finished, self._one_round, first)
        theta, zeros = end.point.theta, jnp.zeros_like(start.theta)
        loss = end.point.loss + self.penalised.penalty(theta)
        return Outcome(theta, loss, end.steps, end.converged, zeros, end.geometry), end.point

    def _one_round(self, state: _State) -> _State:
        (objective, lasso), point, tol = self.penalised, state.point, self.tol
        theta, lasso, eps = point.theta, lasso[:, None], epsilon(tol)
        is_shiftable = (objective.ridge == 0)[:, None] & (theta.shape[1] > 1)
        geometry = diagonal_geometry(objective, theta)
        slope = least_slope(theta, point.gradient, lasso)
        residual = _relative_size(slope, point, geometry)
        is_stationary = residual <= jnp.maximum(1e-4 * tol, 4 * eps)

        # The penalty is linear as long as no entry leaves its side of zero.
        side = jnp.where(lasso > 0, jnp.sign(jnp.where(theta == 0, -slope, theta)), 0)
        damping = jnp.maximum(jnp.minimum(state.damping, 1e3 * residual), 16 * eps)
        model = _Model(partial(objective.hessian_times, theta), geometry.metric, damping, slope)
        free = _free_entries(theta, slope, lasso, is_shiftable)
        rtol = jnp.where(is_stationary, 0.01, 0.1).astype(tol.dtype)
        step, solved = model.descend(theta, side, free, rtol)

        error = estimate_error(geometry, point, 3 * step, self.intercept)
        at_rest = is_stationary & solved & error.is_settled(tol)
        if not objective.family.quadratic:
            move = when(at_rest, partial(largest_move, objective, theta, step), jnp.ones_like(tol))
            at_rest &= move <= MAX_MOVE

        def along(length: Array) -> Theta:
            return _least_penalised(theta + length * step, is_shiftable & (lasso > 0))

        here = Trial(point, jnp.zeros_like(tol))
        after, moved = when(~at_rest, partial(self.penalised.search, here, along), (here, at_rest))
        # A shortened step means that the model reached too far.
        is_whole = moved & (after.point.theta == along(jnp.ones_like(tol))).all()
        steps, stalled = state.steps + 1, ~moved & (damping >= 1e3 * residual)
        damping = jnp.where(is_whole, damping / 4, damping * 8)
        finished = at_rest | stalled | (steps >= self.limit)
        return _State(
            after.point, geometry, damping, steps, at_rest & error.is_within(tol), finished
        )


class _Model(NamedTuple):
    """The objective's damped quadratic approximation within an orthant."""

    hessian_times: Callable[[Theta], Theta]
    metric: Metric
    damping: Float[Array, ""]
    slope: Theta

    def descend(self, theta: Theta, side: Theta, free: Array, rtol: Array) -> tuple[Theta, Flag]:
        """Solve for the free entries, stop at zero those that cross it, and solve for the rest."""
        scale = self.metric.features[:, None]
        extra = self.damping / jnp.where(scale > 0, scale, 1) ** 2
        goal = rtol * jnp.linalg.norm(jnp.where(free, self.slope * scale, 0))

        def correct(state: tuple[Theta, Array, Flag, Flag, Array]) -> Any:
            step, free, _, _, rounds = state

            def product(vector: Theta) -> Theta:
                return jnp.where(free, self.hessian_times(vector) + extra * vector, 0)

            slope = jnp.where(free, self.slope, 0) + when(
                rounds > 0, partial(product, step), 0 * step
            )
            white = -self.metric.whiten(slope)
            share = jnp.minimum(goal / (jnp.linalg.norm(white) + np.finfo(goal.dtype).tiny), 0.5)
            change, solved, _ = solve_whitened(product, self.metric, white, share)
            step += self.metric.colour(change)
            crossed = (theta + step) * side < 0
            return (
                jnp.where(crossed, -theta, step),
                free & ~crossed,
                solved,
                crossed.any(),
                rounds + 1,
            )

        start = jnp.zeros_like(theta), free, jnp.array(False), jnp.array(True), jnp.int32(0)
        step, _, solved, _, _ = lax.while_loop(
            lambda s: s[3] & (s[4] < _MAX_CORRECTIONS), correct, start
        )
        return step, solved


def diagonal_geometry(objective: Objective, theta: Theta) -> Geometry:
    """The Hessian's diagonal, averaged over the logits. An empty column gets a scale of 0."""

    def weigh(block: Block) -> Array:
        return block.weights * objective.family.curvature(objective.logits(block, theta)).mean(1)

    scale, _, moments, total = whiten_diagonally(objective.rows, weigh, objective.ridge)
    scale = jnp.where(jnp.isfinite(scale), scale, 0)
    mean, mean_square = moments / total
    return Geometry(Metric(scale), jnp.array(True), total, mean, mean_square, scale)


def _relative_size(slope: Theta, point: Point, geometry: Geometry) -> Float[Array, ""]:
    """The largest step that one entry would take alone, beside the size of theta."""
    scale = geometry.deviations[:, None]
    size = jnp.linalg.norm(point.theta / jnp.where(scale > 0, scale, 1))
    size += point.scatter / jnp.sqrt(geometry.curvature) + np.finfo(slope.dtype).tiny
    # A column whose squares underflow may still pull.
    return jnp.divide(
        jnp.where((scale == 0) & (slope != 0), jnp.inf, jnp.abs(slope * scale)).max(), size
    )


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
