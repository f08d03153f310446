"""Newton steps within an orthant, by conjugate gradients: for too many nonzeros to pivot on."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.backend.control import NO, YES, count, when, while_loop
from jaxreg.design.block import Block
from jaxreg.precision import epsilon
from jaxreg.solvers.conjugate import solve_whitened, standard_normal
from jaxreg.solvers.convergence import Error, estimate_error, move_if, spreads, verdict
from jaxreg.solvers.lasso.penalty import Penalised, Trial, least_penalised, least_slope
from jaxreg.solvers.lasso.ties import curvature_along
from jaxreg.solvers.objective import Objective, Point
from jaxreg.solvers.preconditioner import Curvature, Preconditioner
from jaxreg.solvers.problem import Outcome, Theta
from jaxreg.solvers.whitening import rank_cutoff, whiten_diagonally

Flag = Bool[Array, ""]

_MAX_CORRECTIONS = 8


class _State(NamedTuple):
    point: Point
    curvature: Curvature
    # A multiple of the Hessian's diagonal to add to it, since the free columns may be dependent.
    damping: Float[Array, ""]
    steps: Int[Array, ""]
    converged: Flag
    finished: Flag


class OrthantNewton(NamedTuple):
    penalised: Penalised
    intercept: bool
    spreads: Float[Array, " d"] | None
    tol: Array
    limit: Array

    def run(self, start: Point) -> tuple[Outcome, Point]:
        """The outcome, whose loss includes the L1 penalty, and the smooth part at its theta."""
        ones = xp.ones_like(start.theta[:, 0])
        blank = Curvature(Preconditioner(ones), YES, ones[0], ones, ones, ones)
        cannot_start = ~xp.isfinite(start.loss) | (self.limit <= 0)
        first = _State(start, blank, ones[0] / 10, count(0), NO, cannot_start)
        end = while_loop(lambda state: ~state.finished, self._one_round, first)
        theta = end.point.theta
        loss = end.point.loss + self.penalised.penalty(theta)
        return Outcome(theta, loss, end.steps, end.converged, end.curvature), end.point

    def _one_round(self, state: _State) -> _State:
        (objective, lasso), point, tol = self.penalised, state.point, self.tol
        theta, lasso, eps = point.theta, lasso[:, None], epsilon(tol)
        is_shiftable = (objective.ridge == 0)[:, None] & (theta.shape[1] > 1)
        curvature = diagonal_curvature(objective, theta)
        slope = least_slope(theta, point.gradient, lasso)
        residual = _relative_size(slope, point, curvature)
        negligible = xp.maximum(1e-4 * tol, 4 * eps)
        is_stationary = residual <= negligible

        # The penalty is linear as long as no entry leaves its side of zero.
        side = xp.where(lasso > 0, xp.sign(xp.where(theta == 0, -slope, theta)), 0)
        damping = xp.maximum(xp.minimum(state.damping, 1e3 * residual), 16 * eps)
        model = _Model(
            partial(objective.hessian_times, theta), curvature.preconditioner, damping, slope
        )
        free = _free_entries(theta, slope, lasso, is_shiftable)
        rtol = xp.where(is_stationary, 0.01, 0.1).astype(tol.dtype)
        step, solved = model.descend(theta, side, free, rtol)

        error = estimate_error(curvature, point, 3 * step, self.intercept, self.spreads)
        is_near = is_stationary & solved & error.is_settled(tol)
        # The diagonal hides flat directions, along which a slight slope or rounding goes far.
        scale = curvature.deviations[:, None]
        margin = (abs(point.gradient) - lasso) * scale / _size(point, curvature)
        may_move = ((theta != 0) | (margin > -2 * negligible)) & (scale > 0)
        pull = lasso * xp.sign(xp.where(theta == 0, -point.gradient, theta))
        probe = partial(model.inflation, may_move, objective, theta, pull)
        inflation = when(is_near, probe, xp.ones_like(tol))
        # One probe can miss a column that is nearly constant on the rows that have curvature.
        with_intercept = curvature.mean_square / spreads(curvature, self.intercept) ** 2
        inflation = xp.maximum(inflation, xp.where((theta != 0).any(1), with_intercept, 1).max())
        error = Error(xp.maximum(error.distance, inflation * residual), inflation * error.rounding)
        at_rest, converged = verdict(error, tol, is_near, move_if(is_near, objective, theta, step))

        def along(length: Array) -> Theta:
            return least_penalised(
                theta + length * step,
                (lasso * is_shiftable.astype(lasso.dtype))[:, 0],
                objective.ridge,
            )

        here = Trial(point, xp.zeros_like(tol))
        after, moved = when(~at_rest, partial(self.penalised.search, here, along), (here, at_rest))
        # A shortened step means that the model reached too far.
        is_whole = moved & (after.point.theta == along(xp.ones_like(tol))).all()
        steps, stalled = state.steps + 1, ~moved & (damping >= 1e3 * residual)
        damping = xp.where(is_whole, damping / 4, damping * 8)
        finished = at_rest | stalled | (steps >= self.limit)
        return _State(after.point, curvature, damping, steps, converged, finished)


class _Model(NamedTuple):
    """The objective's damped quadratic approximation within an orthant."""

    hessian_times: Callable[[Theta], Theta]
    preconditioner: Preconditioner
    damping: Float[Array, ""]
    slope: Theta

    def inflation(
        self, free: Array, objective: Objective, theta: Theta, pull: Theta
    ) -> Float[Array, ""]:
        """About how many times the free columns' ties magnify rounding.

        An exact tie does no harm, if the penalty, whose slopes are `pull`, is flat along it too.

        For a random r and x = (H + damping)⁻¹ r, x'Hx estimates the trace of H's pseudo-inverse. A
        second solve brings out any direction that is flatter than the damping.
        """
        root, damping = self.preconditioner, 16 * epsilon(self.slope)
        probe = xp.where(free, xp.constant(standard_normal(free.shape), self.slope), 0)

        def product(vector: Theta) -> Theta:
            return xp.where(free, self.hessian_times(vector) + self._extra(damping) * vector, 0)

        def solve(white: Theta) -> Theta:
            return solve_whitened(product, root, white, 0.03 / (xp.norm(white) + 1))[0]

        def of_flattest() -> Array:
            flattest = solve(x / xp.norm(x))
            flattest = root.unwhiten(flattest / xp.norm(flattest))
            curvature = curvature_along(objective, theta, flattest)
            least, rise = rank_cutoff(x) ** 2, abs((pull * flattest).sum())
            is_level = rise <= epsilon(x) ** 0.5 * abs(root.whiten(xp.where(free, pull, 0))).max()
            return xp.where((curvature <= least) & is_level, 0, 1 / xp.maximum(curvature, least))

        x = solve(probe)
        trace = curvature_along(objective, theta, root.unwhiten(x))
        trace = trace + when(damping * xp.norm(x) > 0.01, of_flattest, xp.zeros_like(trace))
        return xp.maximum(trace / (xp.norm(probe) + 1), 1)

    def _extra(self, damping: Array | float) -> Array:
        scale = self.preconditioner.features[:, None]
        return damping / xp.where(scale > 0, scale, 1) ** 2

    def descend(self, theta: Theta, side: Theta, free: Array, rtol: Array) -> tuple[Theta, Flag]:
        """Solve for the free entries, stop at zero those that cross it, and solve for the rest."""
        scale, extra = self.preconditioner.features[:, None], self._extra(self.damping)
        goal = rtol * xp.norm(xp.where(free, self.slope * scale, 0))

        def correct(state: tuple[Theta, Array, Flag, Flag, Array]) -> Any:
            step, free, _, _, rounds = state

            def product(vector: Theta) -> Theta:
                return xp.where(free, self.hessian_times(vector) + extra * vector, 0)

            slope = xp.where(free, self.slope, 0) + when(
                rounds > 0, partial(product, step), 0 * step
            )
            white = -self.preconditioner.whiten(slope)
            share = xp.minimum(goal / (xp.norm(white) + np.finfo(goal.dtype).tiny), 0.5)
            change, solved, _ = solve_whitened(product, self.preconditioner, white, share)
            step = step + self.preconditioner.unwhiten(change)
            crossed = (theta + step) * side < 0
            return (
                xp.where(crossed, -theta, step),
                free & ~crossed,
                solved,
                crossed.any(),
                rounds + 1,
            )

        start = xp.zeros_like(theta), free, NO, YES, count(0)
        step, _, solved, _, _ = while_loop(
            lambda s: s[3] & (s[4] < _MAX_CORRECTIONS), correct, start
        )
        return step, solved


def diagonal_curvature(objective: Objective, theta: Theta) -> Curvature:
    """The Hessian's diagonal, averaged over the logits. An empty column gets a scale of 0."""
    objective = objective.for_curvature(theta)

    def weigh(block: Block) -> Array:
        return objective.row_curvatures(block, theta).mean(1)

    scale, _, moments, total = whiten_diagonally(objective.rows, weigh, objective.ridge)
    scale = xp.where(xp.isfinite(scale), scale, 0)
    mean, mean_square = moments / total
    return Curvature(Preconditioner(scale), YES, total, mean, mean_square, scale)


def _relative_size(slope: Theta, point: Point, curvature: Curvature) -> Float[Array, ""]:
    """The largest step that one entry would take alone, beside the size of theta."""
    scale = curvature.deviations[:, None]
    # A column whose squares underflow may still pull.
    steps = xp.where((scale == 0) & (slope != 0), xp.inf, abs(slope * scale))
    return steps.max() / _size(point, curvature)


def _size(point: Point, curvature: Curvature) -> Float[Array, ""]:
    """That of the whitened theta and residuals, which the gradient's rounding follows."""
    scale = curvature.deviations[:, None]
    size: Array = xp.norm(point.theta / xp.where(scale > 0, scale, 1)) + np.finfo(scale.dtype).tiny
    return size + point.residual_norm / xp.sqrt(curvature.total)


def _free_entries(theta: Theta, slope: Theta, lasso: Array, is_shiftable: Array) -> Array:
    """Those that may move. A softmax row that could move as a whole holds its idlest one still."""
    free = (theta != 0) | (slope != 0) | (lasso == 0)
    urgency = xp.where((theta == 0) | (lasso == 0), abs(slope), xp.inf)
    is_idlest: Array = np.arange(theta.shape[1])[None] == urgency.argmin(1, keepdims=True)
    return free & ~(is_shiftable & free.all(1, keepdims=True) & is_idlest)
