"""Least squares by the normal equations, and steps that remove their rounding.

A Gram matrix in float32 takes half the time. Its errors then shrink by a factor of thousands with
each step on an exact gradient, so well-conditioned columns need one such step.
"""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.design.batching import when
from jaxreg.design.block import Block, Rows
from jaxreg.design.dense import Dense
from jaxreg.design.sums import HESSIAN_RUN
from jaxreg.solvers.accuracy import estimate_error, rounding_share
from jaxreg.solvers.frame import Frame
from jaxreg.solvers.metric import Geometry
from jaxreg.solvers.objective import Objective, dot
from jaxreg.solvers.problem import Outcome, Problem, Theta
from jaxreg.solvers.refinement import refine
from jaxreg.solvers.whitening import whiten_gram

# Up to this many entries of X, refining to the last digit costs less than calling JAX does.
_REFINED_ENTRIES = 2_500
# From this many, a float32 Gram matrix saves more than a further step costs.
_ROUGH_ENTRIES = 200_000
_MAX_STEPS = 10


class _Guess(NamedTuple):
    theta: Theta
    geometry: Geometry
    # The most of a step that the Gram matrix's rounding can leave undone.
    undone: Float[Array, ""]


class _State(NamedTuple):
    theta: Theta
    loss: Float[Array, ""]
    distance: Float[Array, ""]
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    finished: Bool[Array, ""]


def least_squares(problem: Problem, frame: Frame, rows: Dense) -> Outcome:
    """The outcome's theta is in the user's units."""
    ridge, limit = problem.ridge, jnp.maximum(problem.limit(_MAX_STEPS), 1)
    entries, exact = problem.num_rows * len(ridge), rows.cached()
    if entries > _ROUGH_ENTRIES and ridge.dtype == jnp.float64:
        guess = _normal_equations(replace(rows, single=True), ridge)
        guess = when(~guess.geometry.trusted, lambda: _normal_equations(exact, ridge), guess)
    else:
        guess = _normal_equations(exact, ridge)
    if entries <= _REFINED_ENTRIES:
        return refine(problem, frame, rows, ridge, guess.geometry, limit, guess.theta)
    end = _correct(problem, Objective(exact, ridge, problem.family), guess, limit)
    theta, zeros = frame.outward(end.theta), jnp.zeros_like(end.theta)
    return Outcome(theta, end.loss, end.steps, end.converged, zeros, guess.geometry)


def _normal_equations(rows: Rows, ridge: Float[Array, " d"]) -> _Guess:
    """One pass over the rows, in their own precision."""

    def visit(block: Block) -> tuple[Array, Array, Array]:
        pull = block.transposed_times((block.weights * block.y)[:, None], HESSIAN_RUN)
        return block.gram(block.weights), block.weights.sum(), pull

    gram, total, pull = rows.reduce(visit)
    whitening = whiten_gram(rows, lambda block: block.weights, ridge, gram, total)
    geometry = whitening.geometry(ridge.dtype)
    theta = geometry.metric.newton_step(-pull.astype(ridge.dtype))
    return _Guess(theta, geometry, rounding_share(geometry.inflation.sum(), gram))


def _correct(problem: Problem, objective: Objective, guess: _Guess, limit: Array) -> _State:
    geometry, tol = guess.geometry, problem.tol

    def improve(state: _State) -> _State:
        point = objective.evaluate(state.theta)
        step = geometry.metric.newton_step(point.gradient)
        error = estimate_error(geometry, point, step, problem.intercept)
        rate = error.distance / state.distance
        # What the step leaves, by the bound or by the last step's record, with room to spare.
        share = jnp.minimum(jnp.maximum(10 * guess.undone, 100 * rate), 1)
        left = error._replace(distance=share * error.distance)
        loss = jnp.maximum(point.loss + dot(point.gradient, step) / 2, 0)
        # A nearly exact fit needs more digits than `tol`, or its residuals would be mostly error.
        is_slight = (point.loss <= 1.01 * loss) | (error.distance <= error.rounding)
        finished = (left.is_settled(tol) & is_slight) | ~(rate < 0.7)
        return _State(
            point.theta + step, loss, error.distance, state.steps + 1, left.is_within(tol), finished
        )

    def unfinished(state: _State) -> Array:
        return geometry.trusted & ~state.finished & (state.steps < limit)

    # The guess was a step from zero, and so of relative length 1.
    one, no = jnp.ones_like(tol), jnp.array(False)
    return lax.while_loop(unfinished, improve, _State(guess.theta, one, one, jnp.int32(0), no, no))
