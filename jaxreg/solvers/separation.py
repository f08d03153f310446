"""Proof of separation: a direction that harms no row and helps some."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxreg.design.block import Block
from jaxreg.maths.families import Gaussian
from jaxreg.solvers.objective import Objective

# A margin this small beside its terms is a tie: the computed direction is no more accurate.
_TIE = {"float32": 5e-6, "float64": 5e-14}


def find_runaway(objective: Objective, theta: Array, step: Array) -> Float[Array, "d K"]:
    """A direction along which the loss falls for ever, or zeros if none of a few guesses is one."""
    family, guesses = objective.family, _guesses(objective, theta, step)
    assert not isinstance(family, Gaussian)

    def judge(block: Block, direction: Array) -> Bool[Array, "2"]:
        margins = family.margins(block.times(direction), block.y)
        terms = block.absolute().times(jnp.abs(direction)).max(1, keepdims=True)
        counts, rounding = block.weights[:, None] > 0, _TIE[theta.dtype.name] * terms
        harmed, helped = ~(margins >= -rounding), margins > 100 * rounding
        return jnp.stack([(counts & harmed).any(), (counts & helped).any()])

    def visit(block: Block) -> Bool[Array, "guesses 2"]:
        return jax.vmap(judge, (None, 0))(block, guesses)

    harms, helps = objective.rows.reduce(visit, jnp.logical_or).T
    proves = helps & ~harms
    return jnp.where(proves.any(), guesses[proves.argmax()], 0)


def _guesses(objective: Objective, theta: Array, step: Array) -> Float[Array, "guesses d K"]:
    """Directions in the unpenalised coefficients, the simplest first.

    Under complete separation theta itself comes to separate. Under quasi-complete separation the
    Newton step tends to a separating direction, and rounding it to a grid often lands there early.
    """
    guesses = objective.family.expand(jnp.stack([step, theta]))
    guesses = jnp.where(objective.ridge[None, :, None] > 0, 0, guesses)
    if guesses.shape[-1] > 1:
        guesses = guesses - guesses[..., :1]
    step, theta = guesses / jnp.abs(guesses).max((1, 2), keepdims=True)
    return jnp.stack([jnp.round(8 * step) / 8, jnp.round(1024 * step) / 1024, step, theta])
