"""The objective in the solver's coordinates: its value and gradient from one pass over the rows."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxreg.design.block import Block, Rows
from jaxreg.design.sums import gram
from jaxreg.maths.families import Family
from jaxreg.precision import matmul
from jaxreg.solvers.factorise import cholesky_inverse


class Point(NamedTuple):
    """The objective evaluated at theta."""

    theta: Float[Array, "d k"]
    loss: Float[Array, ""]
    gradient: Float[Array, "d k"]
    # The norm of the weighted residuals, to which the gradient's rounding error is proportional.
    scatter: Float[Array, ""]


class Firth(NamedTuple):
    """Firth's term, minus `strength` times the log-determinant of the information."""

    # Half the reciprocal of the total weight.
    strength: Float[Array, ""]
    # A triangular basis to take the determinant in. One that whitens the rows keeps most digits.
    basis: Float[Array, "d d"]
    # What the user's columns were multiplied by, and 0 for those that are left out.
    factor: Float[Array, " d"]

    def change_of_units(self) -> Float[Array, ""]:
        """From the mean information in `basis` to the total in the user's units, as a log-det."""
        kept = self.factor != 0
        scale = jnp.log(jnp.abs(jnp.diag(self.basis))) + jnp.log(jnp.where(kept, self.factor, 1))
        return -2 * scale.sum() - kept.sum(dtype=scale.dtype) * jnp.log(2 * self.strength)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Objective:
    """The weighted mean loss of the rows, plus `ridge * theta**2 / 2`."""

    rows: Rows
    ridge: Float[Array, " d"]
    family: Family = field(metadata={"static": True})
    firth: Firth | None = None

    def logits(self, block: Block, theta: Float[Array, "d k"]) -> Float[Array, "m K"]:
        return block.logits(self.family.expand(theta))

    def evaluate(self, theta: Float[Array, "d k"]) -> Point:
        return self.point(theta, self.rows.reduce(partial(self.sums, theta)))

    def sums(self, theta: Float[Array, "d k"], block: Block) -> tuple[Array, Array, Array]:
        """A block's loss, gradient and squared residuals."""
        z = block.transposed_logits(self.family.expand(theta))
        losses, slopes = self.family.loss_and_gradient(z, block.y)
        residuals = (block.weights[None] * slopes).ravel()
        gradient = block.transposed_times(residuals.reshape(slopes.shape).T)
        return block.total(losses), gradient, dot(residuals, residuals)

    def point(self, theta: Float[Array, "d k"], sums: tuple[Array, Array, Array]) -> Point:
        """The objective, from the `sums` over all blocks."""
        loss, gradient, squares = sums
        pull = self.ridge[:, None] * theta
        loss, gradient = loss + (pull * theta).sum() / 2, self.family.contract(gradient) + pull
        if self.firth is not None:
            extra_loss, extra_gradient = self._firth_term(self.firth, theta)
            loss, gradient = loss + extra_loss, gradient + extra_gradient
        return Point(theta, loss, gradient, jnp.sqrt(jax.lax.stop_gradient(squares)))

    def hessian_times(self, theta: Array, vector: Array) -> Float[Array, "d k"]:
        product: Array = jax.jvp(lambda at: self.evaluate(at).gradient, (theta,), (vector,))[1]
        return product

    def _firth_term(self, firth: Firth, theta: Array) -> tuple[Array, Array]:
        def information(block: Block) -> Array:
            curvature = self.family.curvature(self.logits(block, theta))[:, 0]
            return gram(block.times(firth.basis), block.weights * curvature)

        correction = cholesky_inverse(self.rows.reduce(information) + gram(firth.basis, self.ridge))
        root = matmul(firth.basis, correction)

        def gradient(block: Block) -> Array:
            z = self.logits(block, theta)
            slope = jax.jvp(self.family.curvature, (z,), (jnp.ones_like(z),))[1]
            leverage = (block.times(root) ** 2).sum(1, keepdims=True) * block.weights[:, None]
            return block.transposed_times(leverage * slope)

        log_determinant = firth.change_of_units() - 2 * jnp.log(jnp.diag(correction)).sum()
        return -firth.strength * log_determinant, -firth.strength * self.rows.reduce(gradient)


def dot(a: Array, b: Array) -> Float[Array, ""]:
    return matmul(a.ravel(), b.ravel())
