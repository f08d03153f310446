"""Rows in groups that a block must not part, and the rows that give their Hessian."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float

from jaxreg.backend import xp
from jaxreg.design.block import Block, Rows, add
from jaxreg.design.dense import Dense, _spread_rows
from jaxreg.design.sparse import reader
from jaxreg.design.sums import GRADIENT_RUN
from jaxreg.maths.families import Family, Grouped


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class InGroups(Dense):
    # The rows in each group. If they differ it is 0, and all rows are one block.
    size: int = field(default=0, kw_only=True, metadata={"static": True})

    @property
    def num_blocks(self) -> int:
        # Rows for derivatives stay whole too, as reverse mode would cut them anywhere.
        return super().num_blocks if self.size and not self.lenient else 1

    @property
    def num_shards(self) -> int:
        return 1

    def _block_length(self) -> int:
        groups = -(-len(self.X) // (self.size * self.num_blocks))
        groups += -groups % GRADIENT_RUN if groups > GRADIENT_RUN else 0
        return min(groups * self.size, len(self.X))

    def sample(self, size: int) -> Block:
        """Whole groups, with at most `size` rows."""
        groups = _spread_rows(self.y[:: self.size], size // self.size)
        rows = groups[:, None] * self.size + xp.arange(self.size, groups)[None]
        return self._take(itemgetter(rows.ravel()))


def reader_for(family: Family, X: Any, matrix_free: bool) -> Callable[..., Dense]:
    """The class that reads this X for this family."""
    if family.is_grouped:
        return functools.partial(InGroups, size=family.group_size)
    return reader(X, matrix_free)


class Curved(NamedTuple):
    """Rows whose weighted Gram matrix is the Hessian of grouped rows at theta."""

    rows: Rows
    family: Grouped
    theta: Float[Array, "d 1"]

    def reduce[T](self, visit: Callable[[Block], T], combine: Callable[[T, T], T] = add) -> T:
        def of_block(block: Block) -> T:
            return functools.reduce(combine, map(visit, self.of(block)))

        return self.rows.reduce(of_block, combine)

    def of(self, block: Block) -> list[Block]:
        """A block for each of the family's runs, in which each group has as many rows."""
        z, kind = block.logits(self.theta)[:, 0], type(block := block.written_out())
        curved = self.family.curved_rows(block.Z, z, block.y)
        blocks = []
        for (Z, curvatures), weights in zip(curved, self.family.split(block.weights), strict=True):
            weights = (curvatures * (weights[:, :1] * weights.shape[1])).ravel()
            blocks.append(kind(Z.reshape(len(weights), -1), xp.zeros_like(weights), weights, None))
        return blocks
