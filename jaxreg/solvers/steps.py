"""The default ways downhill: a Newton step, or a run of L-BFGS steps, each with a line search."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxreg.design.batching import any_member, select
from jaxreg.precision import epsilon
from jaxreg.solvers.metric import Geometry
from jaxreg.solvers.objective import Objective, Point, dot

_MAX_TRIALS = 30
_STEPS_PER_METRIC = 100


class Progress(NamedTuple):
    """Where a solver stands, and what it remembers."""

    point: Point
    steps: Int[Array, ""]
    stalled: Bool[Array, ""]
    memory: Any = None


IsClose = Callable[[Point], Bool[Array, ""]]
Advance = Callable[[Objective, Progress, Geometry, IsClose, Array], Progress]


def before_start(theta: Array) -> Progress:
    """Progress whose first step has length zero and only evaluates the objective at theta.

    The pass over the rows then appears once in the compiled program, not twice.
    """
    zero = jnp.zeros((), theta.dtype)
    point = Point(theta, zero + jnp.inf, jnp.zeros_like(theta), zero)
    return Progress(point, jnp.int32(-1), jnp.array(False))


def line_search(objective: Objective, progress: Progress, direction: Array) -> Progress:
    """Take the whole step if it lowers the loss, and otherwise a shorter one that does."""
    start = progress.point
    slope = dot(start.gradient, direction)

    def attempt(state: tuple[Point, Array, Array, Array]) -> tuple[Point, Array, Array, Array]:
        _, size, _, trials = state
        trial = objective.evaluate(start.theta + size * direction)
        rise, end_slope = trial.loss - start.loss, dot(trial.gradient, direction)
        # Near the optimum, rounding hides the change in the loss but not that in the slope.
        hidden = rise <= 1000 * epsilon(rise) * jnp.abs(start.loss)
        accepted = (rise <= 1e-4 * size * slope) | (hidden & (end_slope <= -0.8 * slope))
        # Try where the tangents at the two ends cross, which finds a kink. On a parabola they
        # cross half-way, and then the point where the slope would vanish is better.
        crossing = (end_slope - rise / size) / (end_slope - slope)
        guess = jnp.where(jnp.abs(crossing - 0.5) < 0.1, -slope / (end_slope - slope), crossing)
        shrink = jnp.where(guess > 1e-4, jnp.minimum(guess, 0.5), 1e-4)
        return trial, size * shrink, accepted, trials + 1

    def unfinished(state: tuple[Point, Array, Array, Array]) -> Array:
        return ~state[2] & (state[3] < jnp.where(slope < 0, _MAX_TRIALS, 1))

    first = start, jnp.ones_like(slope), jnp.array(False), jnp.int32(0)
    trial, _, accepted, _ = lax.while_loop(unfinished, attempt, first)
    return Progress(select(accepted, trial, start), progress.steps + 1, ~accepted)


def newton(
    objective: Objective, progress: Progress, geometry: Geometry, is_close: IsClose, limit: Array
) -> Progress:
    """One Newton step, after which the Hessian is measured again."""
    return line_search(objective, progress, geometry.metric.newton_step(progress.point.gradient))


def lbfgs(
    objective: Objective,
    progress: Progress,
    geometry: Geometry,
    is_close: IsClose,
    limit: Array,
    least: int = 0,
    together: bool = False,
) -> Progress:
    """L-BFGS in whitened coordinates, until the point is close or the metric is out of date.

    A metric serves for `least` steps before it counts as out of date. A batch may renew its
    metrics `together`, as otherwise some members sit out the passes that the others go on to make.
    """
    metric, rule = geometry.metric, optax.scale_by_lbfgs()
    limit = jnp.minimum(limit, progress.steps + _STEPS_PER_METRIC)

    def step(state: tuple[Progress, Array, Any, Array]) -> tuple[Progress, Array, Any, Array]:
        before, position, memory, _ = state
        gradient = metric.whiten(before.point.gradient)
        with jax.numpy_dtype_promotion("standard"):  # optax mixes int32 with the default integers.
            update, new_memory = rule.update(gradient, memory, position)
        # The metric already has the right scale, so with nothing learnt its own step is best.
        white = -jnp.where((memory.count > 0) & (dot(update, gradient) > 0), update, gradient)
        direction = metric.colour(white)
        after = line_search(objective, before, direction)
        taken = dot(after.point.theta - before.point.theta, direction) / dot(direction, direction)
        position = position + jnp.where(jnp.isfinite(taken), taken, 0) * white

        finished = after.stalled | (after.steps >= limit) | (after.steps == 0)
        if not objective.family.quadratic:
            # Measure again once the logits have moved far, and have mostly stopped moving.
            moved = dot(position, position)
            remaining = (metric.whiten(after.point.gradient) ** 2).sum()
            is_outdated = (moved > 0.3**2 * geometry.curvature) & (remaining < 0.1**2 * moved)
            is_outdated &= after.steps >= progress.steps + least
            finished |= any_member(is_outdated) if together else is_outdated
        return after, position, new_memory, finished | is_close(after.point)

    origin = jnp.zeros_like(progress.point.theta)
    memory = rule.init(origin)
    memory = memory._replace(weights_memory=memory.weights_memory.astype(origin.dtype))
    start = progress, origin, memory, jnp.array(False)
    return lax.while_loop(lambda state: ~state[3], step, start)[0]
