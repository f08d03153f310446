"""A block of rows, and the products that the solvers take with it."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from jaxreg.precision import matmul

T = TypeVar("T")

_MAX_PAIRWISE_PRODUCTS = 2**24


class Rows(Protocol):
    """The seam between the solvers and the data: a pass over all rows, a block at a time.

    The solvers hold nothing whose size grows with the number of rows.
    """

    def reduce(
        self, visit: Callable[["Block"], T], combine: Callable[[Any, Any], Any] = operator.add
    ) -> T:
        """Combine `visit(block)` over the blocks, leaf by leaf, starting from zeros."""


class Block(NamedTuple):
    """Rows ready for arithmetic. `Z` has the intercept's column of ones first, if there is one."""

    Z: Float[Array, "m d"]
    y: Float[Array, " m"]
    weights: Float[Array, " m"]
    offset: Float[Array, "m K"] | None

    def reduce(
        self, visit: Callable[["Block"], T], combine: Callable[[Any, Any], Any] = operator.add
    ) -> T:
        return visit(self)

    def times(self, coef: Float[Array, "d K"]) -> Float[Array, "m K"]:
        return matmul(self.Z, coef.astype(self.Z.dtype))

    def logits(self, coef: Float[Array, "d K"]) -> Float[Array, "m K"]:
        return self.times(coef) if self.offset is None else self.times(coef) + self.offset

    def transposed_times(self, values: Float[Array, "m K"]) -> Float[Array, "d K"]:
        return matmul(values.T, self.Z).T

    def gram(self, weights: Float[Array, " m"]) -> Float[Array, "d d"]:
        """Z' diag(weights) Z."""
        result: Array = _batched_gram(self.Z, weights)
        return result

    def in_basis(self, basis: Float[Array, "d d"]) -> "Block":
        return self._replace(Z=self.times(basis))

    def absolute(self) -> "Block":
        return self._replace(Z=jnp.abs(self.Z))

    def moments(self, weights: Float[Array, " m"]) -> Float[Array, "2 d"]:
        """The weighted sums of the columns, and of their squares."""
        return jnp.stack([matmul(weights, self.Z), matmul(weights, self.Z**2)])

    def extents(self) -> Float[Array, " d"]:
        """Each column's largest magnitude over the weighted rows; infinite if any is NaN."""
        magnitudes = jnp.where(jnp.isnan(self.Z), jnp.inf, jnp.abs(self.Z))
        return jnp.where(self.weights[:, None] > 0, magnitudes, 0).max(0)


def gram(Z: Float[Array, "m d"], weights: Float[Array, " m"]) -> Float[Array, "d d"]:
    """Z' diag(weights) Z, in a form that reverse-mode autodiff can go through."""
    return matmul(Z.T, Z * weights[:, None])


_batched_gram = custom_vmap(gram)


@_batched_gram.def_vmap
def _(size: int, batched: list[bool], Z: Array, weights: Array) -> tuple[Array, bool]:
    if batched[0]:
        return jax.vmap(gram, (0, 0 if batched[1] else None))(Z, weights), True
    rows, columns = Z.shape
    if size < columns or rows * columns**2 > _MAX_PAIRWISE_PRODUCTS:
        return lax.map(lambda member: _batched_gram(Z, member), weights), True
    # Many weightings of one Z: a single product with its pairwise column products gives them all.
    left, right = np.triu_indices(columns)
    position = np.empty((columns, columns), np.int32)
    position[left, right] = position[right, left] = np.arange(len(left))
    return matmul(weights, (Z.T[left] * Z.T[right]).T)[:, position], True
