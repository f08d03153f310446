"""Telling a true tie between columns from a contest that rounding has decided.

A column that the nonzero ones nearly reproduce takes a long step for a slight pull. If its pull is
within rounding of the penalty, the optimum may lie far along that step. That is harmless only if
they reproduce it exactly, as with a repeated column: every point of the step is then a minimiser.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg.design.batching import when
from jaxreg.design.block import Block
from jaxreg.precision import epsilon, matmul
from jaxreg.solvers.lasso.model import Model
from jaxreg.solvers.lasso.tableau import Quadratic, Tableau, Vector
from jaxreg.solvers.objective import Objective, dot
from jaxreg.solvers.problem import Theta


def doubtful_entries(
    quadratic: Quadratic, tableau: Tableau, x: Vector, gradient: Vector, tol: Array
) -> Bool[Array, " m"]:
    """The unswept entries that an error in their gradient could move by more than `tol`."""
    diagonal, lasso, movable, noise = quadratic
    exists = movable & ~tableau.swept & (diagonal > 0)
    norms = jnp.sqrt(jnp.where(diagonal > 0, diagonal, 1))
    own = jnp.diagonal(tableau.matrix) / norms**2
    pull = jnp.where(x == 0, jnp.abs(gradient) - lasso, 0) / norms + noise / 2
    largest = jnp.where(lasso > 0, norms * jnp.abs(x), 0).max()
    return jnp.logical_and(exists & (own < 0.01), pull > tol * largest * jnp.maximum(own, 0))


def are_ties(
    objective: Objective, model: Model, tableau: Tableau, doubtful: Bool[Array, " m"]
) -> Bool[Array, ""]:
    """Whether the loss is flat along a random blend of these entries' steps.

    The rows can show a curvature that is far below the rounding of their Gram matrix.
    """

    def is_flat() -> Array:
        diagonal = jnp.diagonal(model.hessian) + model.take(objective.ridge)
        blend = np.random.default_rng(0).uniform(1, 2, len(diagonal)).astype(diagonal.dtype)
        given = jnp.where(doubtful, blend / jnp.sqrt(jnp.where(doubtful, diagonal, 1)), 0)
        part = jnp.where(tableau.swept, -matmul(tableau.matrix, given), given)
        curvature = _curvature_along(
            objective, model, model.put(part, jnp.zeros_like(model.origin))
        )
        rounding = 1000 * epsilon(part) ** 2 * (100 + tableau.inflation)
        return curvature <= rounding * matmul(diagonal, part**2)

    return when(doubtful.any(), is_flat, jnp.array(True))


def _curvature_along(objective: Objective, model: Model, step: Theta) -> Float[Array, ""]:
    family = objective.family

    def visit(block: Block) -> Array:
        z, moves = objective.logits(block, model.origin), block.times(step)
        shares = family.curvature(z)
        if step.shape[1] > 1:
            shares = family.mean(z)
            moves -= (shares * moves).sum(1, keepdims=True)
        return block.total((shares * moves**2).sum(1))

    return objective.rows.reduce(visit) + dot(objective.ridge[:, None] * step, step)
