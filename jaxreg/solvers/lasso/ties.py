"""Telling a true tie between columns from a contest that rounding has decided.

A column that the nonzero ones nearly reproduce takes a long step for a slight slope. If that is
within rounding of the penalty, the optimum may lie far along that step. That is harmless only if
they reproduce it exactly and for the same penalty, as with a repeated column: every point of the
step is then a minimiser.
"""

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg.backend import xp
from jaxreg.backend.control import when
from jaxreg.backend.xp import matmul
from jaxreg.design.block import Block
from jaxreg.precision import epsilon
from jaxreg.solvers.lasso.tableau import Quadratic, Tableau, Vector
from jaxreg.solvers.lasso.working_set import WorkingSet
from jaxreg.solvers.objective import Objective, dot
from jaxreg.solvers.problem import Theta
from jaxreg.solvers.whitening import rank_cutoff


def doubtful_entries(
    quadratic: Quadratic, tableau: Tableau, x: Vector, gradient: Vector, tol: Array
) -> Bool[Array, " m"]:
    """The unswept entries that an error in their gradient could move by more than `tol`."""
    diagonal, lasso, movable, noise = quadratic
    own = tableau.matrix.diagonal() / xp.where(diagonal > 0, diagonal, 1)
    is_reproduced = movable & ~tableau.swept & (diagonal > 0) & (own < 0.01)

    def could_move() -> Array:
        norms = xp.sqrt(xp.where(diagonal > 0, diagonal, 1))
        excess = xp.where(x == 0, abs(gradient) - lasso, 0) / norms + 2 * noise
        largest = xp.where(lasso > 0, norms * abs(x), 0).max()
        return xp.logical_and(is_reproduced, excess > tol * largest * xp.maximum(own, 0))

    return when(is_reproduced.any(), could_move, is_reproduced)


def are_ties(
    objective: Objective,
    model: WorkingSet,
    tableau: Tableau,
    doubtful: Bool[Array, " m"],
    pull: Vector,
) -> Bool[Array, ""]:
    """Whether the loss and the penalty are flat along a random blend of these entries' steps.

    `pull` is the penalty's slope for each entry, on the side of zero that it lies or would go.

    The rows can show a curvature that is far below the rounding of their Gram matrix. It is taken
    at zero, where no row has lost its own by being well predicted.
    """
    diagonal = xp.diagonal(model.hessian) + model.take(objective.ridge)
    blend = np.random.default_rng(0).uniform(1, 2, len(diagonal)).astype(diagonal.dtype)
    blend = blend * xp.where(pull < 0, -1, 1).astype(pull.dtype)
    given = xp.where(doubtful, blend / xp.sqrt(xp.where(doubtful, diagonal, 1)), 0)
    part = xp.where(tableau.swept, -matmul(tableau.matrix, given), given)
    zeros = xp.zeros_like(model.origin)
    # The tableau's own rounding would pass for curvature, until the rows correct it.
    slope = model.take(objective.hessian_times(model.origin, model.put(part, zeros)))
    slope = matmul(tableau.matrix, xp.where(tableau.swept, slope, 0))
    part = part + xp.where(tableau.swept, slope, 0)
    curvature = curvature_along(objective, zeros, model.put(part, zeros))
    # With a nonzero entry for each row every step is flat, and only the penalty can decide.
    rounding = max(4 * epsilon(part), 1e-11)
    rise, least = matmul(pull, part), rounding * matmul(abs(pull), abs(part))
    is_no_better = (abs(rise) <= least) | ((rise > 0) & (doubtful.sum() == 1))
    return is_no_better & (curvature <= rank_cutoff(part) ** 2 * matmul(diagonal, part**2))


def curvature_along(objective: Objective, theta: Theta, step: Theta) -> Float[Array, ""]:
    objective = objective.for_curvature(theta)
    family = objective.family

    def visit(block: Block) -> Array:
        z = block.transposed_logits(theta)
        moves = block.times_by_logit(step)
        if len(z) > 1:
            # A shift of all the logits changes nothing, and would add to the sum's rounding.
            moves = moves - (family.coupling(z.T).T * moves).sum(0, keepdims=True)
        return block.total((moves * family.hessian_times(z, block.y, moves)).sum(0))

    return objective.rows.reduce(visit) + dot(objective.ridge[:, None] * step, step)
