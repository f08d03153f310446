"""The one loop of every iterative fit: advance, measure the curvature, judge."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxreg.design.batching import when
from jaxreg.solvers.accuracy import MAX_MOVE, estimate_error, largest_move
from jaxreg.solvers.conjugate import least_curvature
from jaxreg.solvers.metric import Geometry, Survey
from jaxreg.solvers.objective import Objective, Point, dot
from jaxreg.solvers.problem import Outcome
from jaxreg.solvers.separation import find_runaway
from jaxreg.solvers.steps import Advance, Progress


@dataclass(frozen=True)
class Method:
    """The structural choices of a run."""

    advance: Advance
    survey: Survey
    intercept: bool
    # A lower bound on the true curvature as a share of the measured one, or None to probe for it.
    floor: float | None
    seeks_separation: bool = False
    # Whether to add the last Newton step, which is already computed and sharpens the result.
    finishes: bool = True


class _State(NamedTuple):
    progress: Progress
    geometry: Geometry
    floor: Float[Array, ""]
    runaway: Float[Array, "d K"]
    settled: Bool[Array, ""]
    converged: Bool[Array, ""]
    finished: Bool[Array, ""]


_FLOOR_BEFORE_PROBING = 0.01


def iterate(
    method: Method,
    objective: Objective,
    surveyed: Objective,
    start: Progress,
    tol: Array,
    limit: Array,
) -> Outcome:
    """Minimise `objective`, taking its curvature from `surveyed`, which may hold a sample of rows.

    A sample's Hessian, unscaled, is a lower bound on the whole one. So it can certify an optimum,
    but only ever with the gradient of all the rows.
    """
    family, theta = objective.family, start.point.theta

    def one_round(state: _State) -> _State:
        def is_close(point: Point) -> Array:
            step = state.geometry.metric.newton_step(point.gradient) / state.floor
            # Aim past the goal, so that the next, fresher Hessian agrees.
            error = estimate_error(state.geometry, point, 2 * step, method.intercept)
            return error.is_settled(tol)

        progress = method.advance(objective, state.progress, state.geometry, is_close, limit)
        point, geometry, floor = progress.point, state.geometry, state.floor
        if not family.quadratic:
            geometry = method.survey.measure(surveyed, point.theta, geometry)
        step = geometry.metric.newton_step(point.gradient)
        error = estimate_error(geometry, point, step / floor, method.intercept)
        settled = geometry.trusted & error.is_settled(tol)

        if method.floor is None:
            hessian_times = partial(objective.hessian_times, point.theta)
            probe = partial(least_curvature, hessian_times, geometry.metric, theta)
            floor = when(settled & ~state.settled & ~state.finished, probe, floor)
            error = estimate_error(geometry, point, step / floor, method.intercept)
        at_rest = settled & error.is_settled(tol)
        if not family.quadratic:
            move = partial(largest_move, surveyed, point.theta, step / floor)
            at_rest &= when(at_rest & ~state.finished, move, jnp.ones_like(floor)) <= MAX_MOVE

        runaway = state.runaway
        if method.seeks_separation:
            runaway = find_runaway(objective, point.theta, step)
        separated = (runaway != 0).any()
        hopeless = progress.stalled | ~geometry.trusted | (floor == 0) | (progress.steps >= limit)
        converged = at_rest & error.is_within(tol) & ~separated
        finished = at_rest | separated | hopeless
        return _State(progress, geometry, floor, runaway, settled, converged, finished)

    geometry = method.survey.blank(theta)
    if family.quadratic:
        geometry = method.survey.measure(surveyed, theta, geometry)
    floor = jnp.asarray(method.floor or _FLOOR_BEFORE_PROBING, theta.dtype)
    no, runaway = jnp.array(False), jnp.zeros((len(theta), family.num_logits), theta.dtype)
    first = _State(start, geometry, floor, runaway, no, no, no)
    end = lax.while_loop(lambda state: ~state.finished, one_round, first)

    theta, loss, gradient, _ = end.progress.point
    if method.finishes:
        step = jnp.where(end.converged, end.geometry.metric.newton_step(gradient), 0)
        theta, loss = theta + step, loss + jnp.where(end.converged, dot(gradient, step) / 2, 0)
    return Outcome(theta, loss, end.progress.steps, end.converged, end.runaway, end.geometry)
