"""Proof of separation: a direction that harms no row and helps some."""

from functools import partial

import numpy as np
from jaxtyping import Array, Float

from jaxreg.backend import xp
from jaxreg.backend.control import vmap
from jaxreg.design.block import Block
from jaxreg.maths.families import Family, Grouped
from jaxreg.solvers.objective import Objective

# A margin this small beside its terms is a tie: the computed direction is no more accurate.
_TIE = {np.dtype(np.float32): 5e-6, np.dtype(np.float64): 5e-14}


def find_separating(
    objective: Objective, theta: Array, step: Array, mean: Array, intercept: bool
) -> Float[Array, "d K"]:
    """A direction along which the loss falls for ever, or zeros if none of a few guesses is one."""
    guesses = _guesses(objective, theta, step, mean if intercept else None)

    def judge(block: Block, absolute: Block, direction: Array) -> Array:
        margins = margins_along(direction, objective.family, block)
        terms = absolute.times(abs(direction)).max(1, keepdims=True)
        if isinstance(objective.family, Grouped):
            terms = objective.family.largest_in_group(terms)
        counts, rounding = block.weights[:, None] > 0, _TIE[theta.dtype] * terms
        harmed, helped = ~(margins >= -rounding), margins > 100 * rounding
        return xp.stack([(counts & harmed).any(), (counts & helped).any()])

    def visit(block: Block) -> Array:
        return vmap(partial(judge, block, block.absolute()))(guesses)

    harms, helps = objective.rows.reduce(visit, xp.logical_or).T
    proves = helps & ~harms
    return xp.where(proves.any(), guesses[proves.argmax()], 0)


def margins_along(direction: Float[Array, "d K"], family: Family, block: Block) -> Array:
    """The family's `margins`. No move of a masked class helps or harms its row."""
    margins = family.margins(block.times(direction), block.y)
    return margins if block.offset is None else xp.where(block.offset == -xp.inf, 0, margins)


def _guesses(
    objective: Objective, theta: Array, step: Array, mean: Array | None
) -> Float[Array, "guesses d K"]:
    """Directions in the unpenalised coefficients, the simplest first.

    Under complete separation theta itself comes to separate. Under quasi-complete separation the
    Newton step tends to a separating direction, and rounding it to a grid often lands there early.
    Its few large entries are exact sooner than its intercept. That follows from the columns' `mean`
    under the curvature, which comes to lie on the tied rows alone. Once the other rows have no
    curvature at all, rounding decides the step's sign.
    """
    guesses = objective.family.expand(xp.stack([step, theta]))
    guesses = xp.where(objective.ridge[None, :, None] > 0, 0, guesses)
    if guesses.shape[-1] > 1:
        guesses = guesses - guesses[..., :1]
    step, theta = guesses / abs(guesses).max((1, 2), keepdims=True)
    few = xp.where(abs(step) > 1e-3, step, 0)
    if mean is not None:
        few = xp.set_at(few, 0, -xp.matmul(mean[1:], few[1:]))
    return xp.stack([xp.round(8 * step) / 8, xp.round(1024 * step) / 1024, few, -few, step, theta])
