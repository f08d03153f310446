"""Least squares by the normal equations, and steps that remove their rounding.

A Gram matrix in float32 takes half the time. Its errors then shrink by a factor of thousands with
each step on an exact gradient, so well-conditioned columns need one such step.
"""

from dataclasses import replace
from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.backend.control import NO, count, when, while_loop
from jaxreg.design.block import Block, Rows
from jaxreg.design.dense import Dense
from jaxreg.design.sums import HESSIAN_RUN
from jaxreg.solvers.convergence import estimate_error, rounding_share, verdict
from jaxreg.solvers.objective import Objective, dot
from jaxreg.solvers.preconditioner import Curvature
from jaxreg.solvers.problem import Outcome, Problem, Theta
from jaxreg.solvers.refinement import refine
from jaxreg.solvers.standardisation import Standardisation
from jaxreg.solvers.whitening import whiten_gram

_MAX_STEPS = 10


class _Guess(NamedTuple):
    theta: Theta
    curvature: Curvature
    # The most of a step that the Gram matrix's rounding can leave undone.
    undone: Float[Array, ""]


class _State(NamedTuple):
    theta: Theta
    loss: Float[Array, ""]
    distance: Float[Array, ""]
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    finished: Bool[Array, ""]


def least_squares(problem: Problem, scaling: Standardisation, rows: Dense) -> Outcome:
    """The outcome's theta is in the user's units."""
    ridge, limit = problem.ridge, xp.maximum(problem.limit(_MAX_STEPS), 1)
    exact = rows.cached()
    if problem.plan.is_rough:
        guess = _normal_equations(replace(rows, single=True), ridge)
        guess = when(~guess.curvature.trusted, lambda: _normal_equations(exact, ridge), guess)
    else:
        guess = _normal_equations(exact, ridge)
    if problem.plan.is_refined:
        return refine(problem, scaling, rows, ridge, guess.curvature, limit, guess.theta)
    end = _correct(problem, Objective(exact, ridge, problem.family), guess, limit)
    return Outcome(scaling.to_user(end.theta), end.loss, end.steps, end.converged, guess.curvature)


def cross_products(block: Block) -> tuple[Float[Array, "d d"], Array, Float[Array, "d K"]]:
    """Z'WZ, the total weight, and Z'Wy, where y may have a column for each of several fits."""
    weighted = block.weights[:, None] * block.y.reshape(len(block.y), -1)
    moment = block.transposed_times(weighted, HESSIAN_RUN)
    return block.gram(block.weights), block.weights.sum(), moment


def _normal_equations(rows: Rows, ridge: Float[Array, " d"]) -> _Guess:
    """One pass over the rows, in their own precision."""
    gram, total, moment = rows.reduce(cross_products)
    whitening = whiten_gram(rows, lambda block: block.weights, ridge, gram, total)
    curvature = whitening.curvature(ridge.dtype)
    theta = curvature.preconditioner.newton_step(-moment.astype(ridge.dtype))
    return _Guess(theta, curvature, rounding_share(curvature.inflation.sum(), gram))


def _correct(problem: Problem, objective: Objective, guess: _Guess, limit: Array) -> _State:
    curvature, tol = guess.curvature, problem.tol

    def improve(state: _State) -> _State:
        point = objective.evaluate(state.theta)
        step = curvature.preconditioner.newton_step(point.gradient)
        error = estimate_error(curvature, point, step, problem.intercept)
        rate = error.distance / state.distance
        # What the step leaves, by the bound or by the last step's record, with room to spare.
        share = xp.minimum(xp.maximum(10 * guess.undone, 100 * rate), 1)
        left = error._replace(distance=share * error.distance)
        loss = xp.maximum(point.loss + dot(point.gradient, step) / 2, 0)
        # A nearly exact fit needs more digits than `tol`, or its residuals would be mostly error.
        is_slight = (point.loss <= 1.01 * loss) | (error.distance <= error.rounding)
        at_rest, converged = verdict(left, tol, curvature.trusted, move=0)
        finished = (at_rest & is_slight) | ~(rate < 0.7)
        return _State(
            point.theta + step, loss, error.distance, state.steps + 1, converged, finished
        )

    def unfinished(state: _State) -> Array:
        return curvature.trusted & ~state.finished & (state.steps < limit)

    # The guess was a step from zero, and so of relative length 1.
    one = xp.ones_like(tol)
    return while_loop(unfinished, improve, _State(guess.theta, one, one, count(0), NO, NO))
