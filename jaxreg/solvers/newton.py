"""Bare Newton's method for one logit, on rows that fit in one block.

On a small problem the safeguards of `iterate` would cost more than the arithmetic. This loop has
none, and is judged once, at its end. If it went astray, the caller falls back on a safer route.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxreg.design.block import Block
from jaxreg.maths.families import Family
from jaxreg.precision import epsilon, matmul
from jaxreg.solvers.accuracy import MAX_MOVE, estimate_error
from jaxreg.solvers.metric import Geometry, Metric
from jaxreg.solvers.objective import Point
from jaxreg.solvers.problem import Outcome
from jaxreg.solvers.whitening import cholesky_inverse, vetted

_MAX_ROWS_BY_COLUMNS = 2**13


class _State(NamedTuple):
    theta: Float[Array, " d"]
    step: Float[Array, " d"]
    gram: Float[Array, "d d"]
    root: Float[Array, "d d"]
    # The mean square of the last step's change in the logits.
    moved: Float[Array, ""]
    steps: Array


def bare_newton(
    block: Block,
    ridge: Float[Array, " d"],
    family: Family,
    start: Float[Array, "d 1"],
    tol: Array,
    limit: Array,
    *,
    intercept: bool,
    from_null: bool,
) -> Outcome:
    """Full Newton steps from `start`, which is the fit with no features if `from_null`."""
    Z = block.by_columns() if len(block.Z) <= _MAX_ROWS_BY_COLUMNS else block
    y, weights = block.y, block.weights

    def logits(theta: Array) -> Array:
        return Z.times(theta) if block.offset is None else Z.times(theta) + block.offset[:, 0]

    def curvatures(z: Array) -> Array:
        return weights * family.curvature(z[:, None])[:, 0]

    def improve(state: _State) -> _State:
        z = logits(state.theta)
        gradient = Z.transposed_times(weights * family.loss_and_gradient(z[None], y)[1][0])
        curvature = curvatures(z)
        gram = Z.gram(curvature)
        root = cholesky_inverse(gram + jnp.diag(ridge))
        white = matmul(gradient + ridge * state.theta, root)
        decrement, step = matmul(white, white), -matmul(root, white)
        moved = decrement / (gram[0, 0] if intercept else curvature.sum())
        if from_null and not family.quadratic:
            # The first decrement is the R² of the labels. Dividing the step by 1 - R² gives linear
            # discriminant analysis, which is much nearer the optimum.
            step /= jnp.where(state.steps == 0, jnp.maximum(1 - decrement, 0.4), 1)
        return _State(state.theta + step, step, gram, root, moved, state.steps + 1)

    # A step leaves an error of about its own square, which this keeps far below the tolerance.
    # Least squares needs one step, and a second to remove the rounding of the first.
    goal, fewest = (jnp.inf, 2) if family.quadratic else (tol / 1000, 1)

    def unfinished(state: _State) -> Array:
        is_far = (state.moved >= goal) | (state.steps < fewest)
        return is_far & (state.steps < limit)

    zeros, square = jnp.zeros_like(ridge), jnp.zeros((len(ridge),) * 2, ridge.dtype)
    first = _State(start[:, 0], zeros, square, square, jnp.full_like(tol, jnp.inf), jnp.int32(0))
    end = lax.while_loop(unfinished, improve, first)

    z = logits(end.theta)
    losses, slopes = family.loss_and_gradient(z[None], y)
    residuals, curvature = weights * slopes[0], curvatures(z)
    loss = matmul(weights, losses) + matmul(ridge, end.theta**2) / 2
    total, metric = end.gram[0, 0] if intercept else curvature.sum(), Metric(end.root)
    _, trusted, moments, _ = vetted(
        end.gram, total, ridge, end.root, lambda along: matmul(curvature, Z.times(along) ** 2)
    )
    mean, mean_square = moments / total
    geometry = Geometry(metric, trusted, total, mean, mean_square, metric.deviations())

    move = jnp.where(curvature > 0, jnp.abs(Z.times(end.step)), 0).max()
    move = jnp.zeros_like(move) if family.quadratic else move
    # The step was exact but for the curvature's change along it, and the Gram matrix's rounding.
    inflation = total * matmul(geometry.mean_square, geometry.deviations**2)
    left = (move + 100 * epsilon(move) * inflation) * end.step
    theta = end.theta[:, None]
    point = Point(theta, loss, jnp.zeros_like(theta), jnp.sqrt(matmul(residuals, residuals)))
    error = estimate_error(geometry, point, left[:, None], intercept)
    converged = trusted & (move <= MAX_MOVE) & error.is_within(tol)
    return Outcome(theta, loss, end.steps, converged, jnp.zeros_like(theta), geometry)
