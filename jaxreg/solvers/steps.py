"""The default ways downhill: a Newton step, or a run of L-BFGS steps, each with a line search."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.backend.control import NO, any_member, count, select, while_loop
from jaxreg.backend.xp import matmul
from jaxreg.precision import epsilon
from jaxreg.solvers.objective import Objective, Point, dot
from jaxreg.solvers.preconditioner import Curvature

_MAX_TRIALS = 30
_STEPS_PER_PRECONDITIONER, _REMEMBERED_STEPS = 100, 10


class Progress(NamedTuple):
    """Where a solver stands, and what it remembers."""

    point: Point
    steps: Int[Array, ""]
    stalled: Bool[Array, ""]
    memory: Any = None


IsClose = Callable[[Point], Bool[Array, ""]]
Advance = Callable[[Objective, Progress, Curvature, IsClose, Array], Progress]


def before_start(theta: Array) -> Progress:
    """Progress whose first step has length zero and only evaluates the objective at theta.

    The pass over the rows then appears once in a compiled program, not twice.
    """
    zero = xp.zeros((), theta)
    return Progress(Point(theta, zero + xp.inf, xp.zeros_like(theta), zero), count(-1), NO)


def at_start(point: Point) -> Progress:
    """The same for L-BFGS, given the objective at the start."""
    return Progress(point, count(-1), NO)


def line_search(objective: Objective, progress: Progress, direction: Array) -> Progress:
    """Take the whole step if it lowers the loss, and otherwise a shorter one that does."""
    start = progress.point
    slope = dot(start.gradient, direction)
    # Beyond a wall, the loss does not say how far back it lies.
    blind = 0.5 if objective.family.has_bounds else 1e-4

    def attempt(state: tuple[Point, Array, Array, Array]) -> tuple[Point, Array, Array, Array]:
        _, size, _, trials = state
        trial = objective.evaluate(start.theta + size * direction)
        rise, end_slope = trial.loss - start.loss, dot(trial.gradient, direction)
        # Near the optimum, rounding hides the change in the loss but not that in the slope.
        hidden = rise <= 1000 * epsilon(rise) * abs(start.loss)
        accepted = (rise <= 1e-4 * size * slope) | (hidden & (end_slope <= -0.8 * slope))
        # Try where the tangents at the two ends cross, which finds a kink. On a parabola they
        # cross half-way, and then the point where the slope would vanish is better.
        crossing = (end_slope - rise / size) / (end_slope - slope)
        guess = xp.where(abs(crossing - 0.5) < 0.1, -slope / (end_slope - slope), crossing)
        shrink = xp.where(guess > 1e-4, xp.minimum(guess, 0.5), blind)
        # Against an exponential wall, halving would use up the trials.
        shrink = xp.where(trials < 10, shrink, xp.minimum(shrink, 0.05))
        return trial, size * shrink, accepted, trials + 1

    def unfinished(state: tuple[Point, Array, Array, Array]) -> Array:
        return ~state[2] & ((state[3] == 0) | ((slope < 0) & (state[3] < _MAX_TRIALS)))

    trial, _, accepted, _ = while_loop(
        unfinished, attempt, (start, xp.ones_like(slope), NO, count(0))
    )
    return Progress(select(accepted, trial, start), progress.steps + 1, ~accepted)


def newton(
    objective: Objective, progress: Progress, curvature: Curvature, is_close: IsClose, limit: Array
) -> Progress:
    """One Newton step, after which the Hessian is measured again."""
    step = curvature.preconditioner.newton_step(progress.point.gradient)
    return line_search(objective, progress, step)


class _Secants(NamedTuple):
    """L-BFGS's last few steps s, and the changes y that they made to the gradient, oldest first."""

    s: Float[Array, "m size"]
    y: Float[Array, "m size"]
    # The inverse of the upper triangle of s @ y.T. It turns the two-loop recursion into products.
    inverse: Float[Array, "m m"]
    # Each s @ y.
    bends: Float[Array, " m"]
    # The inverse Hessian's size along the last step, and 1 before any, as it is preconditioned.
    scale: Float[Array, ""]

    @staticmethod
    def none(theta: Array) -> "_Secants":
        m = _REMEMBERED_STEPS
        empty = xp.zeros((m, theta.size), theta)
        return _Secants(
            empty, empty, xp.zeros((m, m), theta), xp.zeros(m, theta), xp.ones((), theta)
        )

    def with_step(self, s: Array, y: Array) -> "_Secants":
        """Forget the oldest. A step along which the loss is not convex teaches nothing."""
        s, y, bend = s.ravel(), y.ravel(), dot(s, y)
        is_convex = xp.isfinite(1 / bend) & (bend > 0)
        kept, rho = self.inverse[1:, 1:], xp.where(is_convex, 1 / bend, 0)
        column = xp.append(-rho * matmul(kept, matmul(self.s[1:], y)), rho)
        above = xp.concatenate([kept, xp.zeros_like(kept[:1])])
        return _Secants(
            xp.concatenate([self.s[1:], s[None]]),
            xp.concatenate([self.y[1:], y[None]]),
            xp.concatenate([above, column[:, None]], axis=1),
            xp.append(self.bends[1:], bend),
            xp.where(is_convex, bend / dot(y, y), self.scale),
        )

    def inverse_hessian_times(self, gradient: Array) -> Array:
        alpha = matmul(self.inverse, matmul(self.s, gradient.ravel()))
        rest = self.scale * (gradient.ravel() - matmul(alpha, self.y))
        beta = matmul(self.bends * alpha - matmul(self.y, rest), self.inverse)
        return (rest + matmul(beta, self.s)).reshape(gradient.shape)


class _Run(NamedTuple):
    progress: Progress
    # These are whitened. The position is measured from where the run began.
    gradient: Array
    position: Array
    secants: _Secants
    finished: Bool[Array, ""]


def lbfgs(
    objective: Objective,
    progress: Progress,
    curvature: Curvature,
    is_close: IsClose,
    limit: Array,
    least: int = 0,
    together: bool = False,
) -> Progress:
    """L-BFGS in whitened coordinates, until the point is close or the curvature is out of date.

    A curvature serves for `least` steps before it counts as out of date. A batch may renew its
    own `together`, as otherwise some members sit out the passes that the others go on to make.
    """
    root, limit = (
        curvature.preconditioner,
        xp.minimum(limit, progress.steps + _STEPS_PER_PRECONDITIONER),
    )

    def step(run: _Run) -> _Run:
        update = run.secants.inverse_hessian_times(run.gradient)
        white = -xp.where(dot(update, run.gradient) > 0, update, run.gradient)
        direction = root.unwhiten(white)
        after = line_search(objective, run.progress, direction)
        length = dot(after.point.theta - run.progress.point.theta, direction)
        length = length / dot(direction, direction)
        taken = xp.where(xp.isfinite(length), length, 0) * white
        gradient, position = root.whiten(after.point.gradient), run.position + taken

        finished = after.stalled | (after.steps >= limit) | (after.steps == 0)
        if not objective.family.has_constant_curvature:
            # Measure again once the logits have moved far, and have mostly stopped moving.
            moved, remaining = dot(position, position), dot(gradient, gradient)
            is_outdated = (moved > 0.3**2 * curvature.total) & (remaining < 0.1**2 * moved)
            is_outdated &= after.steps >= progress.steps + least
            finished |= any_member(is_outdated) if together else is_outdated
        secants = run.secants.with_step(taken, gradient - run.gradient)
        return _Run(after, gradient, position, secants, finished | is_close(after.point))

    theta, loss, gradient, _ = progress.point
    # At the start, the curvature is measured before any step is taken.
    is_ready = (progress.steps < 0) & (loss != xp.inf)
    first = progress._replace(steps=progress.steps + is_ready.astype(progress.steps.dtype))
    start = _Run(first, root.whiten(gradient), xp.zeros_like(theta), _Secants.none(theta), is_ready)
    return while_loop(lambda run: ~run.finished, step, start).progress
