"""Least squares to the last digit, by iterative refinement.

Each step solves the normal equations for the residual's gradient. Computing that gradient in
twice the working precision, on the uncentred data, removes the errors of the steps before.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.design.block import Block, Rows
from jaxreg.design.dense import Dense
from jaxreg.maths.double_word import DoubleWord, exactly
from jaxreg.precision import epsilon
from jaxreg.solvers.accuracy import estimate_error
from jaxreg.solvers.frame import Frame, power_of_two
from jaxreg.solvers.metric import Geometry
from jaxreg.solvers.objective import Point, dot
from jaxreg.solvers.problem import Outcome, Problem, Theta


class _State(NamedTuple):
    theta: DoubleWord
    loss: Float[Array, ""]
    distance: Float[Array, ""]
    steps: Int[Array, ""]
    finished: Bool[Array, ""]


def refine(
    problem: Problem,
    frame: Frame,
    rows: Dense,
    ridge: Array,
    geometry: Geometry,
    limit: Array,
    guess: Theta | None = None,
) -> Outcome:
    """Solve a least-squares problem. The outcome's theta is in the user's units.

    A `guess` from the normal equations stands for the first step, of relative length 1.
    """
    zeros = jnp.zeros((len(ridge), 1), ridge.dtype)
    centre = None if frame.centre is None else frame.centre * frame.factor[1:]
    centring = Frame.centred_on(centre, zeros)
    raw, total = _unrounded_rows(problem, rows, frame.unit)

    def improve(state: _State) -> _State:
        point = _evaluate(raw, total, ridge, centring, state.theta)
        step = geometry.metric.newton_step(point.gradient)
        after = point._replace(theta=point.theta + step)
        distance = estimate_error(geometry, after, step, problem.intercept).distance
        # Steps shrink geometrically, which foretells the next one. The first few may be erratic.
        rate = distance / state.distance
        is_exact = jnp.isfinite(state.distance) & (distance * rate < epsilon(ridge) ** 1.3)
        finished = is_exact | (distance == 0) | ((state.steps > 3) & ~(rate < 0.7))
        theta = state.theta.plus(exactly(centring.step_outward(step))).normalised()
        loss = jnp.maximum(point.loss + dot(point.gradient, step) / 2, 0)
        return _State(theta, loss, distance, state.steps + 1, finished)

    def unfinished(state: _State) -> Array:
        return geometry.trusted & ~state.finished & (state.steps < limit)

    start = zeros.at[0].set(frame.level / frame.unit) if problem.intercept else zeros
    infinity = jnp.asarray(jnp.inf, ridge.dtype)
    first = _State(exactly(start), infinity, infinity, jnp.int32(0), jnp.array(False))
    if guess is not None:
        start, distance = start + centring.step_outward(guess), jnp.ones_like(infinity)
        first = first._replace(theta=exactly(start), distance=distance)
    end = lax.while_loop(unfinished, improve, first)
    theta = end.theta.high * frame.factor[:, None] * frame.unit
    return Outcome(theta, end.loss, end.steps, end.distance <= problem.tol, zeros, geometry)


def _unrounded_rows(problem: Problem, rows: Dense, unit: Array) -> tuple[Rows, Float[Array, ""]]:
    """The rows, uncentred and scaled by powers of two alone; and their total weight."""
    y, weights = problem.y, jnp.ones_like(unit)
    if problem.weights is not None:
        y, weights = jnp.where(problem.weights > 0, y, 0), problem.weights
    weights = weights / power_of_two(weights.max())
    raw = replace(rows, y=y / unit, weights=weights, centre=None)
    return raw.cached(), jnp.broadcast_to(weights, y.shape).sum()


def _evaluate(raw: Rows, total: Array, ridge: Array, centring: Frame, theta: DoubleWord) -> Point:
    """The objective at an uncentred theta, as a point in the centred coordinates."""

    def visit(block: Block) -> tuple[DoubleWord, DoubleWord]:
        fitted = DoubleWord(theta.high.T, theta.low.T).times(block.Z).sum(1)
        residuals = fitted.plus(exactly(-block.y)).normalised()
        high, low = residuals.times(block.weights)
        gradient = DoubleWord(high[:, None], low[:, None]).times(block.Z).sum(0)
        return gradient, exactly(jnp.stack([dot(high, residuals.high), dot(high, high)]))

    def add(a: tuple[DoubleWord, DoubleWord], b: tuple[DoubleWord, DoubleWord]) -> Any:
        return tuple(map(DoubleWord.plus, a, b))

    gradient, sums = raw.reduce(visit, add)
    if centring.centre is not None:
        of_intercept = DoubleWord(gradient.high[:1], gradient.low[:1])
        gradient = gradient.plus(of_intercept.times(-jnp.pad(centring.centre, (1, 0))))
    pull = ridge[:, None] * theta.high
    return Point(
        theta=centring.step_inward(theta.high),
        loss=(sums.high[0] / total + dot(pull, theta.high)) / 2,
        gradient=gradient.normalised().high[:, None] / total + pull,
        scatter=jnp.sqrt(sums.high[1]) / total,
    )
