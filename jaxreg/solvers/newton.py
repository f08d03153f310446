"""Bare Newton's method for a binary model, on rows that fit in one block.

On a small problem the safeguards of `iterate` would cost more than the arithmetic. This loop has
none, and is judged once, at its end. If it went astray, the caller falls back on a safer route.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxreg.design.block import Block, Columns
from jaxreg.maths.families import Family
from jaxreg.precision import matmul
from jaxreg.solvers.accuracy import MAX_MOVE, estimate_error, rounding_share
from jaxreg.solvers.factorise import cholesky_inverse
from jaxreg.solvers.objective import Objective, Point
from jaxreg.solvers.problem import Outcome, Theta
from jaxreg.solvers.whitening import vetted

_MAX_ROWS_BY_COLUMNS = 2**13


class _State(NamedTuple):
    theta: Float[Array, " d"]
    step: Float[Array, " d"]
    gram: Float[Array, "d d"]
    root: Float[Array, "d d"]
    # The mean square of the last step's change in the logits.
    moved: Float[Array, ""]
    steps: Array


class _Terms(NamedTuple):
    """The objective's rows with one logit each, in the layout that is fastest for their number."""

    Z: Block | Columns
    block: Block
    family: Family

    def logits(self, theta: Float[Array, " d"]) -> Float[Array, " m"]:
        z, offset = self.Z.times(theta), self.block.offset
        return z if offset is None else z + offset[:, 0]

    def at(self, theta: Float[Array, " d"]) -> tuple[Array, Array, Array]:
        """Each row's weighted loss, gradient and curvature."""
        z, weights = self.logits(theta), self.block.weights
        losses, slopes = self.family.loss_and_gradient(z[None], self.block.y)
        curvatures = self.family.curvature(z[:, None])[:, 0]
        return weights * losses, weights * slopes[0], weights * curvatures


def bare_newton(
    objective: Objective, start: Theta, tol: Array, limit: Array, intercept: bool, from_null: bool
) -> Outcome:
    """Full Newton steps from `start`, which is the fit with no features if `from_null`."""
    block, ridge, family = objective.rows, objective.ridge, objective.family
    assert isinstance(block, Block)
    Z = block.by_columns() if len(block.Z) <= _MAX_ROWS_BY_COLUMNS else block
    terms = _Terms(Z, block, family)

    def improve(state: _State) -> _State:
        _, residuals, curvatures = terms.at(state.theta)
        gram = Z.gram(curvatures)
        root = cholesky_inverse(gram + jnp.diag(ridge))
        white = matmul(Z.transposed_times(residuals) + ridge * state.theta, root)
        decrement, step = matmul(white, white), -matmul(root, white)
        moved = decrement / (gram[0, 0] if intercept else curvatures.sum())
        if from_null:
            # The first decrement is the R² of the labels. Dividing the step by 1 - R² gives linear
            # discriminant analysis, which is much nearer the optimum.
            step /= jnp.where(state.steps == 0, jnp.maximum(1 - decrement, 0.4), 1)
        return _State(state.theta + step, step, gram, root, moved, state.steps + 1)

    def unfinished(state: _State) -> Array:
        # A step leaves an error of about its own square, which this keeps far below the tolerance.
        return (state.moved >= tol / 1000) & (state.steps < limit)

    zeros, square = jnp.zeros_like(ridge), jnp.zeros((len(ridge),) * 2, ridge.dtype)
    first = _State(start[:, 0], zeros, square, square, jnp.full_like(tol, jnp.inf), jnp.int32(0))
    return _judge(terms, ridge, lax.while_loop(unfinished, improve, first), tol, intercept)


def _judge(terms: _Terms, ridge: Array, end: _State, tol: Array, intercept: bool) -> Outcome:
    """Apply the convergence test to what the last step can have left undone."""
    losses, residuals, curvatures = terms.at(end.theta)
    total = end.gram[0, 0] if intercept else curvatures.sum()
    geometry = vetted(
        end.gram, total, ridge, end.root, lambda v: matmul(curvatures, terms.Z.times(v) ** 2)
    ).geometry(ridge.dtype)

    move = jnp.where(curvatures > 0, jnp.abs(terms.Z.times(end.step)), 0).max()
    # The step was exact but for the curvature's change along it, and the Gram matrix's rounding.
    undone = (move + rounding_share(geometry, end.gram)) * end.step

    theta, loss = end.theta[:, None], losses.sum() + matmul(ridge, end.theta**2) / 2
    point = Point(theta, loss, jnp.zeros_like(theta), jnp.sqrt(matmul(residuals, residuals)))
    error = estimate_error(geometry, point, undone[:, None], intercept)
    converged = geometry.trusted & (move <= MAX_MOVE) & error.is_within(tol)
    return Outcome(theta, loss, end.steps, converged, jnp.zeros_like(theta), geometry)
