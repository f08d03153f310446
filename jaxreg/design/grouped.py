"""Rows in groups that a block must not part, and the rows that give their Hessian."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple, cast, override

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxreg.backend import xp
from jaxreg.design.block import Block, Bordered, Rows, add
from jaxreg.design.dense import Dense, spread_rows
from jaxreg.design.sparse import reader
from jaxreg.design.sums import GRADIENT_RUN, HESSIAN_RUN
from jaxreg.maths.families import Family, Grouped
from jaxreg.maths.families.grouped import Pairs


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
        groups = spread_rows(self.y[:: self.size], size // self.size)
        rows = groups[:, None] * self.size + xp.arange(self.size, groups)[None]
        return self._take(itemgetter(rows.ravel()))


class _Paired(Block):
    """A block that holds `Pairs`, and writes them out only for what is not a product below."""

    __slots__ = ()

    @property
    @override
    def Z(self) -> Array:
        return self._pairs.written_out()

    @property
    def _pairs(self) -> Pairs:
        return cast(Pairs, self[0])

    def _replace(self, **changes: Any) -> Block:  # type: ignore[override]
        return Block(self.Z, *self[1:])._replace(**changes)

    def _parts(self) -> tuple[Block, Block]:
        return Block(self._pairs.table, *self[1:]), Block(self._pairs.features, *self[1:])

    def _gathered(self, values: Float[Array, " m"]) -> tuple[Array, Array]:
        """Sums for each row of the table, and of the features."""
        sums = xp.bincount(self._pairs.cuts, values, len(self._pairs.table))
        return sums.astype(values.dtype), values[::2] + values[1::2]

    def times(self, coef: Float[Array, "d K"]) -> Float[Array, "m K"]:
        (table, features), c = self._parts(), self._pairs.table.shape[1]
        of_cuts = table.times(coef[:c]).take(self._pairs.cuts, 0)
        return of_cuts + features.times(coef[c:]).repeat(2, 0)

    def times_by_logit(self, coef: Float[Array, "d K"]) -> Float[Array, "K m"]:
        return self.times(coef).T

    def transposed_times(self, values: Float[Array, "m K"], run: int = GRADIENT_RUN) -> Array:
        if values.size > len(values):
            return super().transposed_times(values, run)
        parts = zip(self._parts(), self._gathered(values.ravel()), strict=True)
        product = xp.concatenate([block.transposed_times(sums, run) for block, sums in parts])
        return product.reshape(-1, *values.shape[1:])

    def gram(self, weights: Float[Array, " m"]) -> Float[Array, "d d"]:
        (table, features), (of_cuts, of_features) = self._parts(), self._gathered(weights)
        n = len(of_features)
        cells = self._pairs.cuts * n + np.arange(n).repeat(2)
        by_cut = xp.bincount(cells, weights, len(of_cuts) * n).astype(weights.dtype).reshape(-1, n)
        across = table.Z.T @ features.transposed_times(by_cut.T, HESSIAN_RUN).T
        return xp.block([[table.gram(of_cuts), across], [across.T, features.gram(of_features)]])

    def moments(self, weights: Float[Array, " m"]) -> Float[Array, "2 d"]:
        parts = zip(self._parts(), self._gathered(weights), strict=True)
        return xp.concatenate([block.moments(sums) for block, sums in parts], axis=1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class InPairs(InGroups):
    """NumPy's `Pairs`. A pass reads each row of the features once, and copies none."""

    X: Pairs  # type: ignore[assignment]

    def reduce[T](self, visit: Callable[[Block], T], combine: Callable[[T, T], T] = add) -> T:
        if self.single or self.lenient or self.num_blocks == 1:
            return super().reduce(visit, combine)
        pairs, length, c = self.X, self._block_length(), self.X.table.shape[1]

        def part(X: Array, columns: slice, in_use: Array | None) -> Dense:
            centre, factor = jax.tree.map(itemgetter(columns), (self.centre, self.factor))
            return Dense(X, self.y, self.weights, self.offset, in_use, centre, factor, False)

        table = part(pairs.table, slice(c), None)._take(itemgetter(slice(len(pairs.table)))).Z
        features = part(pairs.features, slice(c, None), jax.tree.map(lambda x: x[::2], self.in_use))
        rest = part(cast(Array, np.empty((len(pairs), 0))), slice(0), None)

        def block_from(first: int) -> Block:
            rows, halves = slice(first, first + length), slice(first // 2, (first + length) // 2)
            Z = Pairs(table, pairs.cuts[rows], features._take(itemgetter(halves)).Z)
            block = _Paired(cast(Array, Z), *rest._take(itemgetter(rows))[1:])
            return Bordered.around(block) if self.intercept else block

        return functools.reduce(combine, map(visit, map(block_from, range(0, len(pairs), length))))

    def _take(self, rows_of: Callable[[Array], Array]) -> Block:
        return super()._take(lambda x: rows_of(x)[:])


def reader_for(family: Family, X: Any, matrix_free: bool) -> Callable[..., Dense]:
    """The class that reads this X for this family."""
    if family.is_grouped:
        return functools.partial(
            InPairs if isinstance(X, Pairs) else InGroups, size=family.group_size
        )
    return reader(X, matrix_free)


class Curved(NamedTuple):
    """Rows whose weighted Gram matrix is the Hessian of grouped rows at theta."""

    rows: Rows
    family: Grouped
    theta: Float[Array, "d 1"]

    def reduce[T](self, visit: Callable[[Block], T], combine: Callable[[T, T], T] = add) -> T:
        def of_block(block: Block) -> T:
            if isinstance(block, Bordered) and isinstance(block.features, _Paired):
                blocks = self._of_pairs(block, block.features._pairs)
            else:
                blocks = self.of(block)
            return functools.reduce(combine, map(visit, blocks))

        return self.rows.reduce(of_block, combine)

    def _of_pairs(self, block: Block, pairs: Pairs) -> list[Block]:
        z = block.logits(self.theta)[:, 0]
        own, gaps, weights = self.family.curved_pairs(pairs, z, block.y, block.weights)
        gaps = xp.pad(gaps, [(0, 0), (1, pairs.shape[1] - gaps.shape[1])])
        paired = _Paired(cast(Array, pairs), xp.zeros_like(own), own, None)
        return [Bordered.around(paired), Block(gaps, xp.zeros_like(weights), weights, None)]

    def of(self, block: Block) -> list[Block]:
        """A block for each of the family's runs, in which each group has as many rows."""
        z, kind = block.logits(self.theta)[:, 0], type(block := block.written_out())
        curved = self.family.curved_rows(block.Z, z, block.y)
        blocks = []
        for (Z, curvatures), weights in zip(curved, self.family.split(block.weights), strict=True):
            weights = (curvatures * (weights[:, :1] * weights.shape[1])).ravel()
            blocks.append(kind(Z.reshape(len(weights), -1), xp.zeros_like(weights), weights, None))
        return blocks
