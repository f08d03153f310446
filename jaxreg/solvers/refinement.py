"""Least squares to the last digit, by iterative refinement.

Each step solves the normal equations for the residual's gradient. Computing that gradient in
twice the working precision, on the uncentred data, removes the errors of the steps before.
"""

from dataclasses import replace
from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.backend.control import NO, count, while_loop
from jaxreg.design.block import Block, Rows
from jaxreg.design.dense import Dense
from jaxreg.maths.double_word import DoubleWord, add_double_words, exactly
from jaxreg.precision import epsilon
from jaxreg.solvers.convergence import estimate_error
from jaxreg.solvers.objective import Point, dot
from jaxreg.solvers.preconditioner import Curvature
from jaxreg.solvers.problem import Outcome, Problem, Theta
from jaxreg.solvers.standardisation import Standardisation, power_of_two


class _State(NamedTuple):
    theta: DoubleWord
    loss: Float[Array, ""]
    distance: Float[Array, ""]
    steps: Int[Array, ""]
    finished: Bool[Array, ""]


def refine(
    problem: Problem,
    scaling: Standardisation,
    rows: Dense,
    ridge: Array,
    curvature: Curvature,
    limit: Array,
    guess: Theta | None = None,
) -> Outcome:
    """Solve a least-squares problem. The outcome's theta is in the user's units.

    A `guess` from the normal equations stands for the first step, of relative length 1.
    """
    zeros = xp.zeros((len(ridge), 1), ridge)
    centre = None if scaling.centre is None else scaling.centre * scaling.factor[1:]
    centring = Standardisation.centred_on(centre, zeros)
    raw, total = _unrounded_rows(problem, rows, scaling.unit)

    def improve(state: _State) -> _State:
        point = _evaluate(raw, total, ridge, centring, state.theta)
        step = curvature.preconditioner.newton_step(point.gradient)
        after = point._replace(theta=point.theta + step)
        distance = estimate_error(curvature, after, step, problem.intercept).distance
        # Steps shrink geometrically, which foretells the next one. The first few may be erratic.
        rate = distance / state.distance
        is_exact = xp.isfinite(state.distance) & (distance * rate < epsilon(ridge) ** 1.3)
        finished = is_exact | (distance == 0) | ((state.steps > 3) & ~(rate < 0.7))
        theta = state.theta.plus(exactly(centring.step_to_user(step))).normalised()
        loss = xp.maximum(point.loss + dot(point.gradient, step) / 2, 0)
        return _State(theta, loss, distance, state.steps + 1, finished)

    def unfinished(state: _State) -> Array:
        return curvature.trusted & ~state.finished & (state.steps < limit)

    start = xp.set_at(zeros, 0, scaling.level / scaling.unit) if problem.intercept else zeros
    infinity = xp.full((), xp.inf, ridge)
    first = _State(exactly(start), infinity, infinity, count(0), NO)
    if guess is not None:
        start, distance = start + centring.step_to_user(guess), xp.ones_like(infinity)
        first = first._replace(theta=exactly(start), distance=distance)
    end = while_loop(unfinished, improve, first)
    theta = end.theta.high * scaling.factor[:, None] * scaling.unit
    return Outcome(theta, end.loss, end.steps, end.distance <= problem.tol, curvature)


def _unrounded_rows(problem: Problem, rows: Dense, unit: Array) -> tuple[Rows, Float[Array, ""]]:
    """The rows, uncentred and scaled by powers of two alone; and their total weight."""
    y, offset, weights = problem.y, problem.offset, xp.ones_like(unit)
    if problem.weights is not None:
        y, weights = xp.where(problem.weights > 0, y, 0), problem.weights
    if offset is not None:
        offset = xp.where(y[:, None] == 0, 0, offset) / unit  # It is only y's last digits.
    weights = weights / power_of_two(weights.max())
    raw = replace(rows, y=y / unit, offset=offset, weights=weights, centre=None)
    return raw.cached(), raw.each_weight.sum()


def _evaluate(
    raw: Rows, total: Array, ridge: Array, centring: Standardisation, theta: DoubleWord
) -> Point:
    """The objective at an uncentred theta, as a point in the centred coordinates."""

    def visit(block: Block) -> tuple[DoubleWord, DoubleWord]:
        block = block.written_out()
        fitted = DoubleWord(theta.high.T, theta.low.T).times(block.Z).sum(1)
        y = exactly(-block.y) if block.offset is None else DoubleWord(-block.y, block.offset[:, 0])
        residuals = fitted.plus(y).normalised()
        high, low = residuals.times(block.weights)
        gradient = DoubleWord(high[:, None], low[:, None]).times(block.Z).sum(0)
        return gradient, exactly(xp.stack([dot(high, residuals.high), dot(high, high)]))

    gradient, sums = raw.reduce(visit, add_double_words)
    if centring.centre is not None:
        of_intercept = DoubleWord(gradient.high[:1], gradient.low[:1])
        gradient = gradient.plus(of_intercept.times(-xp.prepend(0, centring.centre)))
    of_ridge = ridge[:, None] * theta.high
    return Point(
        theta=centring.step_from_user(theta.high),
        loss=(sums.high[0] / total + dot(of_ridge, theta.high)) / 2,
        gradient=gradient.normalised().high[:, None] / total + of_ridge,
        residual_norm=xp.sqrt(sums.high[1]) / total,
    )
