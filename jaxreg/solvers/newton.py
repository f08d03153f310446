"""Bare Newton's method for a classifier with few parameters, on rows that fit in one block.

On a small problem the safeguards of `iterate` would cost more than the arithmetic. This loop has
no line search, and is judged once, at its end. If it went astray, the caller takes a safer route.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxreg.design.block import Block, Columns, upper_triangle
from jaxreg.maths.families import Bernoulli, Categorical, Gaussian, Transposed
from jaxreg.precision import matmul
from jaxreg.solvers.accuracy import MAX_MOVE, estimate_error, rounding_share
from jaxreg.solvers.factorise import cholesky_inverse
from jaxreg.solvers.metric import Geometry
from jaxreg.solvers.objective import Objective, Point, dot
from jaxreg.solvers.problem import Outcome, Theta
from jaxreg.solvers.whitening import is_well_conditioned, vetted

_MAX_ROWS_BY_COLUMNS = 2**13
# A softmax step may double the largest logit, and add this much. Longer ones often overshoot.
_MAX_GROWTH = 3


class _State(NamedTuple):
    theta: Theta
    step: Theta
    # The data's part of the Hessian, and the root of the inverse of all of it.
    gram: Float[Array, "dk dk"]
    root: Float[Array, "dk dk"]
    # The mean square of the last step's change in the logits; infinite if it was shortened.
    moved: Float[Array, ""]
    steps: Array


class _Terms(NamedTuple):
    """The objective's rows, in the layout that is fastest for their number."""

    Z: Block | Columns
    block: Block
    family: Bernoulli | Categorical

    def times(self, theta: Theta) -> Transposed:
        return _each(self.Z.times, self.family.expand(theta).T)

    def logits(self, theta: Theta) -> Transposed:
        z, offset = self.times(theta), self.block.offset
        return z if offset is None else z + offset.T

    def at(self, z: Transposed) -> tuple[Array, Array, Array]:
        """Each row's weighted loss, gradient and Hessian."""
        losses, slopes = self.family.loss_and_gradient(z, self.block.y)
        weights = self.block.weights
        return weights * losses, weights[None] * slopes, weights[None] * self.family.hessians(z)

    def gram(self, hessians: Array) -> Float[Array, "dk dk"]:
        grams = _each(self.Z.gram, hessians)[upper_triangle(self.family.num_free)[2]]
        k, _, d, _ = grams.shape
        return grams.transpose(2, 0, 3, 1).reshape(d * k, d * k)

    def curvatures(self, hessians: Array) -> Float[Array, " m"]:
        """The mean of each row's diagonal."""
        diagonal = upper_triangle(self.family.num_free)[2].diagonal()
        return jnp.asarray(sum(hessians[at] for at in diagonal) / len(diagonal))

    def largest(self, values: Transposed, hessians: Array) -> Float[Array, ""]:
        """The largest magnitude among the rows that add to the Hessian."""
        return jnp.where(self.curvatures(hessians)[None] > 0, jnp.abs(values), 0).max()


def _each(function: Callable[[Array], Array], stacked: Array) -> Array:
    return function(stacked[0])[None] if len(stacked) == 1 else jax.vmap(function)(stacked)


def bare_newton(
    objective: Objective, start: Theta, tol: Array, limit: Array, intercept: bool, from_null: bool
) -> Outcome:
    """Newton's steps from `start`, which is the fit with no features if `from_null`."""
    block, family, k = objective.rows, objective.family, start.shape[1]
    assert isinstance(block, Block)
    assert not isinstance(family, Gaussian)
    Z = block.by_columns() if len(block.Z) <= _MAX_ROWS_BY_COLUMNS else block
    terms, ridge = _Terms(Z, block, family), jnp.repeat(objective.ridge, k)

    def improve(state: _State) -> _State:
        z = terms.logits(state.theta)
        _, residuals, hessians = terms.at(z)
        gram = terms.gram(hessians)
        root = cholesky_inverse(gram + jnp.diag(ridge))
        gradient = family.contract(_each(Z.transposed_times, residuals).T).ravel()
        white = matmul(gradient + ridge * state.theta.ravel(), root)
        decrement, step = matmul(white, white), -matmul(root, white).reshape(start.shape)
        moved = decrement / (gram[0, 0] if intercept else hessians[0].sum())
        if k > 1:
            size, move = (terms.largest(x, hessians) for x in (z, terms.times(step)))
            share = jnp.minimum((_MAX_GROWTH + size) / move, 1)
            step, moved = share * step, jnp.where(share < 1, jnp.inf, moved)
        elif from_null:
            # The first decrement is the R² of the labels. Dividing the step by 1 - R² gives linear
            # discriminant analysis, which is much nearer the optimum.
            step /= jnp.where(state.steps == 0, jnp.maximum(1 - decrement, 0.4), 1)
        return _State(state.theta + step, step, gram, root, moved, state.steps + 1)

    def unfinished(state: _State) -> Array:
        # A step leaves an error of about its own square, which this keeps far below the tolerance.
        # Softmax's rarer classes count for little in the mean, and need a wider margin.
        return (state.moved >= tol / (1e3 if k == 1 else 1e5)) & (state.steps < limit)

    square, infinity = jnp.zeros((start.size,) * 2, start.dtype), jnp.full_like(tol, jnp.inf)
    first = _State(start, jnp.zeros_like(start), square, square, infinity, jnp.int32(0))
    return _judge(
        terms, objective.ridge, lax.while_loop(unfinished, improve, first), tol, intercept
    )


def _judge(terms: _Terms, ridge: Array, end: _State, tol: Array, intercept: bool) -> Outcome:
    """Apply the convergence test to what the last step can have left undone."""
    theta, (losses, residuals, hessians) = end.theta, terms.at(terms.logits(end.theta))
    curvatures = terms.curvatures(hessians)
    geometry = _geometry(terms, ridge, end, curvatures, intercept)

    move = terms.largest(terms.times(end.step), hessians)
    # The step was exact but for the curvature's change along it, and the Gram matrix's rounding.
    rounding = rounding_share(geometry.inflation.sum(), end.gram)
    undone = (min(len(residuals), 2) * move + rounding) * end.step

    loss = losses.sum() + dot(ridge[:, None] * theta, theta) / 2
    point = Point(theta, loss, jnp.zeros_like(theta), jnp.sqrt((residuals**2).sum()))
    error = estimate_error(geometry, point, undone, intercept)
    is_near = jnp.isfinite(end.moved) & (move <= MAX_MOVE)
    converged = geometry.trusted & is_near & error.is_within(tol)
    runaway = jnp.zeros((len(theta), len(residuals)), theta.dtype)
    return Outcome(theta, loss, end.steps, converged, runaway, geometry)


def _geometry(
    terms: _Terms, ridge: Array, end: _State, curvatures: Array, intercept: bool
) -> Geometry:
    """The geometry where the last step began."""
    d, k = end.theta.shape
    blocks = end.gram.reshape(d, k, d, k)
    gram = end.gram if k == 1 else blocks.trace(axis1=1, axis2=3) / k
    basis = end.root if k == 1 else cholesky_inverse(gram + jnp.diag(ridge))
    total = gram[0, 0] if intercept else curvatures.sum()
    whitening = vetted(
        gram, total, ridge, basis, lambda v: matmul(curvatures, terms.Z.times(v) ** 2)
    )
    geometry = whitening.geometry(ridge.dtype)
    if k == 1:
        return geometry

    # Derivatives are preconditioned by one factor for the features and one for the classes.
    inverse = matmul(basis, basis.T)
    average = (blocks * inverse[:, None, :, None]).sum((0, 2))
    average += matmul(ridge, inverse.diagonal()) * jnp.eye(k, dtype=ridge.dtype)
    metric = geometry.metric._replace(
        classes=cholesky_inverse(average / d), scale=jnp.ones_like(end.theta)
    )
    deviations = jnp.linalg.norm(end.root.reshape(d, -1), axis=1)
    geometry = geometry._replace(metric=metric, deviations=deviations)
    return geometry._replace(trusted=geometry.trusted & is_well_conditioned(geometry.inflation))
