"""Proof of separation: a direction that harms no row and helps some."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxreg.design.block import Block
from jaxreg.maths.families import Gaussian
from jaxreg.precision import epsilon
from jaxreg.solvers.objective import Objective


def find_runaway(objective: Objective, theta: Array, step: Array) -> Float[Array, "d K"]:
    """A direction along which the loss falls for ever, or zeros if none of a few guesses is one.

    Under complete separation theta itself becomes one. Under quasi-complete separation the Newton
    step tends to one, and rounding it to a coarse grid often lands there early.
    """
    family = objective.family
    assert not isinstance(family, Gaussian)
    guesses = jnp.where(
        objective.ridge[None, :, None] > 0, 0, family.expand(jnp.stack([step, theta]))
    )
    if family.num_logits > 1:
        guesses = guesses - guesses[..., :1]
    guesses = guesses / jnp.abs(guesses).max((1, 2), keepdims=True)
    guesses = jnp.concatenate(
        [jnp.round(8 * guesses[:1]) / 8, jnp.round(1024 * guesses[:1]) / 1024, guesses]
    )

    def visit(block: Block) -> tuple[Array, Array]:
        def judge(direction: Array) -> tuple[Array, Array]:
            margins = family.margins(block.times(direction), block.y)
            terms = block.absolute().times(jnp.abs(direction)).max(1, keepdims=True)
            counts, rounding = block.weights[:, None] > 0, 8 * epsilon(theta) * terms
            return (counts & ~(margins >= -rounding)).any(), (
                counts & (margins > 100 * rounding)
            ).any()

        return jax.vmap(judge)(guesses)

    harms, helps = objective.rows.reduce(visit, jnp.logical_or)
    proves = helps & ~harms
    return jnp.where(proves.any(), guesses[proves.argmax()], 0)
