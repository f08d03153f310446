"""Rows that lie on several devices: work on each device's rows, then combine the small results.

The rows are reshaped to (shards, rows of a shard) and mapped over. That moves nothing, and the
compiler gives each shard to the device that holds it. If they lie otherwise, only speed suffers.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import jax
from jax import lax
from jaxtyping import Array, Float

from jaxreg.backend.xp import is_jax
from jaxreg.design.block import Block, add
from jaxreg.design.mesh import gathered, mesh_of, size_of
from jaxreg.design.sums import GRADIENT_RUN


def count_shards(x: Array) -> int:
    """A multiple of the number of parts that the first axis is split into, whatever that is."""
    if not is_jax(x):
        return 1
    mesh = mesh_of(x)
    return math.gcd(len(x), size_of(mesh, mesh.auto_axes))


def map_shards[T](function: Callable[[Any], T], per_row: Any, count: int) -> T:
    """`function` of each shard of the arrays in `per_row`, stacked."""
    shards = jax.tree.map(lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), per_row)
    return jax.vmap(function)(shards)


def joined[T](stacked: T) -> T:
    """The shards' rows, one after another."""
    return cast(T, jax.tree.map(lambda x: lax.collapse(x, 0, 2), stacked))


def combined[T](stacked: T, combine: Callable[[T, T], T]) -> T:
    """The shards' results as one. Only a sum can be taken without gathering them all."""
    if combine is add:
        return cast(T, jax.tree.map(lambda x: x.sum(0, dtype=x.dtype), stacked))
    zeros = jax.tree.map(lambda x: lax.full(x.shape[1:], 0, x.dtype), stacked)
    parts = jax.tree.map(gathered, stacked)
    total: T = lax.scan(lambda total, part: (combine(total, part), None), zeros, parts)[0]
    return total


class ShardedBlock(Block):
    """A block with rows on several devices, whose sums over rows are taken shard by shard."""

    __slots__ = ()

    def reduce[T](self, visit: Callable[[Block], T], combine: Callable[[T, T], T] = add) -> T:
        return combined(map_shards(visit, Block(*self), count_shards(self.Z)), combine)

    def transposed_times(
        self, values: Float[Array, "m K"], run: int = GRADIENT_RUN
    ) -> Float[Array, "d K"]:
        return self._sum(partial(Block.transposed_times, run=run), values)

    def gram(self, weights: Float[Array, " m"]) -> Float[Array, "d d"]:
        return self._sum(Block.gram, weights)

    def by_columns(self) -> Any:
        """The block as it is, since flattening its transpose would gather it."""
        return self

    def _sum(self, product: Callable[[Block, Array], Array], values: Array) -> Array:
        per_row = Block(*self), values
        return map_shards(lambda shard: product(*shard), per_row, count_shards(self.Z)).sum(0)
