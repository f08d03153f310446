"""Least squares to the last digit, by iterative refinement.

Each step solves the normal equations for the residual's gradient. Computing that gradient in
twice the working precision, on the uncentred data, removes the errors of the steps before.
"""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxreg.design.block import Block
from jaxreg.design.dense import Dense
from jaxreg.maths.double_word import DoubleWord, exactly
from jaxreg.precision import epsilon
from jaxreg.solvers.accuracy import estimate_error
from jaxreg.solvers.frame import Frame, power_of_two
from jaxreg.solvers.metric import Geometry
from jaxreg.solvers.objective import Point, dot
from jaxreg.solvers.problem import Outcome, Problem


class _State(NamedTuple):
    theta: Array
    loss: Array
    distance: Array
    steps: Array
    finished: Array


def refine(
    problem: Problem, frame: Frame, rows: Dense, ridge: Array, geometry: Geometry, limit: Array
) -> Outcome:
    """Solve a least-squares problem. The outcome's theta is in the user's units."""
    dtype, eps = ridge.dtype, epsilon(ridge)
    y, weights = problem.y, jnp.ones((), dtype)
    if problem.weights is not None:
        y, weights = jnp.where(problem.weights > 0, y, 0), problem.weights
    # Only powers of two may scale the data here, as anything else would round it.
    weights = weights / power_of_two(weights.max())
    total = jnp.broadcast_to(weights, y.shape).sum()
    raw = replace(rows, y=y / frame.unit, weights=weights, centre=None).cached()
    centre = None if frame.centre is None else frame.centre * frame.factor[1:]
    uncentre = Frame(centre, jnp.ones_like(ridge), jnp.zeros(1, dtype), jnp.ones((), dtype))

    def evaluate(theta: Array) -> Point:
        def visit(block: Block) -> DoubleWord:
            fitted = exactly(block.Z).times(theta.T).sum(1)
            residuals = exactly(fitted.high).plus(exactly(-block.y))
            residuals = exactly(residuals.high).plus(exactly(residuals.low + fitted.low))
            high, low = residuals.times(block.weights)
            gradient = DoubleWord(high[:, None], low[:, None]).times(block.Z).sum(0)
            extras = jnp.stack([dot(high, residuals.high), dot(high, high)])
            return DoubleWord(*map(jnp.concatenate, zip(gradient, exactly(extras), strict=True)))

        stacked = raw.reduce(lambda block: jnp.stack(visit(block)), _add_stacked)
        gradient, (squares, scatter) = DoubleWord(*stacked[:, :-2]), stacked.sum(0)[-2:]
        if centre is not None:
            shift = DoubleWord(*stacked[:, :1]).times(-jnp.pad(centre, (1, 0)))
            gradient = gradient.plus(shift)
        pull = ridge[:, None] * theta
        loss = (squares / total + dot(pull, theta)) / 2
        slope = gradient.rounded()[:, None] / total + pull
        return Point(uncentre.step_inward(theta), loss, slope, jnp.sqrt(scatter) / total)

    def improve(state: _State) -> _State:
        point = evaluate(state.theta)
        step = geometry.metric.newton_step(point.gradient)
        theta = state.theta + uncentre.step_outward(step)
        after = point._replace(theta=point.theta + step)
        # The intercept's last digit may be coarse beside the slopes, and is then no measure.
        slopes = step.at[0].add(-dot(geometry.mean, step)) if problem.intercept else step
        distance = estimate_error(geometry, after, slopes, problem.intercept).distance
        distance = jnp.where(state.steps == 0, jnp.maximum(distance, 1), distance)
        # Steps shrink geometrically, which foretells the next one.
        rate = distance / state.distance
        is_exact = (state.steps > 0) & (distance * rate < eps**1.3)
        finished = is_exact | (distance == 0) | ((state.steps > 3) & ~(rate < 0.7))
        loss = jnp.maximum(point.loss + dot(point.gradient, step) / 2, 0)
        return _State(theta, loss, distance, state.steps + 1, finished)

    def unfinished(state: _State) -> Array:
        return geometry.trusted & ~state.finished & (state.steps < limit)

    zeros, infinity = jnp.zeros((len(ridge), 1), dtype), jnp.asarray(jnp.inf, dtype)
    theta = zeros.at[0].set(frame.level / frame.unit) if problem.intercept else zeros
    first = _State(theta, infinity, infinity, jnp.int32(0), jnp.array(False))
    theta, loss, distance, steps, _ = lax.while_loop(unfinished, improve, first)
    theta = theta * frame.factor[:, None] * frame.unit
    return Outcome(theta, loss, steps, distance <= problem.tol, zeros, geometry)


def _add_stacked(a: Array, b: Array) -> Array:
    return jnp.stack(DoubleWord(*a).plus(DoubleWord(*b)))
