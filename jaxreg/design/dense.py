"""A dense X in memory, read in blocks that are centred and scaled on the way into the cache."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxreg.backend import xp
from jaxreg.backend.platform import for_platform
from jaxreg.design.block import Block, Bordered, Rows, add
from jaxreg.design.shards import ShardedBlock, combined, count_shards, joined, map_shards
from jaxreg.design.sums import GRADIENT_RUN, HESSIAN_RUN

CENTRE_ROWS = 16
_BLOCK_ELEMENTS = 2**19
# NumPy stores each step of a row's arithmetic, which should all stay in the cache. It seldom copies
# a block's features, so those can be more.
_NUMPY_WORKSPACE, _NUMPY_BLOCK_ELEMENTS = 2**18, 2**20
# Up to this many entries, copying NumPy's rows once costs less than keeping the ones apart.
_COPIED_ENTRIES = 2**16


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dense:
    """The rows `(X - centre) * factor`, after a column of ones if there is an intercept.

    Rows that are not `in_use` read as zeros, whatever they hold. No copy of X is made.
    """

    X: Float[Array, "n p"]
    y: Float[Array, " n"]
    weights: Float[Array, " n"] | Float[Array, ""]
    offset: Float[Array, "n K"] | None
    in_use: Bool[Array, " n"] | None
    centre: Float[Array, " p"] | None
    factor: Float[Array, " p"] | None
    intercept: bool = field(metadata={"static": True})
    # The numbers that a pass computes for each row, beside Z. Blocks shrink to make room.
    workspace: int = field(default=0, metadata={"static": True})
    # Whether to round each block to float32 once it is centred, which makes products faster.
    single: bool = field(default=False, metadata={"static": True})
    # Whether rows not in use keep their harmless values, which derivatives by a weight depend on.
    lenient: bool = field(default=False, metadata={"static": True})
    # Whether these are one device's rows out of several devices'.
    is_shard: bool = field(default=False, kw_only=True, metadata={"static": True})

    def reduce[T](self, visit: Callable[[Block], T], combine: Callable[[T, T], T] = add) -> T:
        if self.num_shards > 1:
            return combined(self.each_shard(lambda rows: rows.reduce(visit, combine)), combine)
        if self.num_blocks == 1:
            return visit(self.in_one_block())
        n, length = len(self.X), self._block_length()
        if not xp.is_jax(self.X):
            runs = (itemgetter(slice(first, first + length)) for first in range(0, n, length))
            return functools.reduce(combine, (visit(self._take(run)) for run in runs))
        count = -(-n // length)

        @jax.jit
        def visit_from(first: Array) -> T:
            # The last block slides back to fit. The rows that it repeats get no weight.
            start = jnp.minimum(first, n - length)
            block = self._take(lambda x: lax.dynamic_slice_in_dim(x, start, length))
            is_new = start + jnp.arange(length, dtype=start.dtype) >= first
            return visit(block._replace(weights=jnp.where(is_new, block.weights, 0)))

        def accumulate(index: Array, total: T) -> T:
            return combine(total, visit_from(index * length))

        zeros = jax.tree.map(jnp.zeros_like, visit_from.eval_shape(0))
        return cast(T, lax.fori_loop(0, count, accumulate, zeros))

    def _block_length(self) -> int:
        """A length near the usual one that repeats few rows in the last block.

        It holds whole runs for float32 sums, which would otherwise copy it to cut off the rest.
        """
        n, usual = len(self.X), len(self.X) / self.num_blocks
        in_runs = (self.single or self.y.dtype == np.float32) and usual > HESSIAN_RUN
        run = HESSIAN_RUN if in_runs else GRADIENT_RUN
        lengths = [min(rounded(usual / run) * run, n) for rounded in (math.ceil, math.floor)]
        return min(lengths, key=lambda length: -n % length)

    def whole(self) -> Block:
        """All rows as one array, which does copy X."""
        block = self._take(lambda x: x).written_out()
        return ShardedBlock(*block) if self.num_shards > 1 else block

    def in_one_block(self) -> Block:
        """All rows. NumPy copies many only to centre, scale or mask them."""
        is_copied = xp.is_jax(self.X) or self.X.size <= _COPIED_ENTRIES
        return self.whole() if is_copied else self._take(lambda x: x)

    def cached(self) -> Rows:
        """The same rows, prepared once and for all if they fit in one block."""
        return self.in_one_block() if self.num_blocks == 1 else self

    def sample(self, size: int) -> Block:
        """`size` rows spread over the data, rounded up to as many from each shard."""
        if (count := self.num_shards) > 1:
            samples = self.each_shard(lambda rows: rows.sample(-(-size // count)))
            return ShardedBlock(*joined(samples))
        rows = spread_rows(self.X, size)
        if xp.is_jax(self.X) or not self.single:
            return self._take(itemgetter(rows))
        # A piece at a time, as NumPy would otherwise first copy the rows in float64.
        Z = np.empty((size, self.X.shape[1]), np.float32)
        features, length = replace(self, intercept=False), _COPIED_ENTRIES // (Z.shape[1] + 1) + 1
        for first in range(0, size, length):
            Z[first : first + length] = features._take(itemgetter(rows[first : first + length])).Z
        rest = replace(features, X=self.X[:, :0], centre=None, factor=None)._take(itemgetter(rows))
        block = rest._replace(Z=cast(Array, Z))
        return Bordered.around(block) if self.intercept else block

    @property
    def num_blocks(self) -> int:
        n, p = self.X.shape
        width = p + self.workspace + 1
        if isinstance(self.y, np.ndarray):
            length = min(_NUMPY_BLOCK_ELEMENTS // width, _NUMPY_WORKSPACE // (self.workspace + 16))
            return -(-n // max(length, 256))
        return -(-n // max(for_platform(_BLOCK_ELEMENTS) // width, 256))

    @property
    def each_weight(self) -> Float[Array, " n"]:
        return self.weights if self.weights.ndim else xp.full(len(self.y), self.weights, self.y)

    @property
    def is_centred(self) -> bool:
        """Whether there is a centre to subtract, as far as can be seen."""
        return self.centre is not None and (xp.is_jax(self.centre) or bool(self.centre.any()))

    @property
    def num_shards(self) -> int:
        return 1 if self.is_shard else count_shards(self.X)

    def each_shard[T](self, function: Callable[["Dense"], T]) -> T:
        """`function` of each device's rows, stacked."""
        per_row = {"X": self.X, "y": self.y, "offset": self.offset, "in_use": self.in_use}
        if self.weights.ndim:
            per_row["weights"] = self.weights
        return map_shards(
            lambda shard: function(replace(self, **shard, is_shard=True)), per_row, self.num_shards
        )

    def _take(self, rows_of: Callable[[Array], Array]) -> Block:
        Z, y = rows_of(self.X), rows_of(self.y)
        in_use = True if self.in_use is None else rows_of(self.in_use)[:, None]
        if self.lenient:
            Z = harmless(Z, in_use)
        if self.is_centred:
            Z = Z - cast(Array, self.centre)[None]
        if self.factor is not None:
            Z = Z * self.factor[None]
        if self.in_use is not None and not self.lenient:
            Z = xp.where(in_use, Z, 0)
        weights = rows_of(self.weights) if self.weights.ndim else xp.full(len(y), self.weights, y)
        block = Block(Z, y, weights, None if self.offset is None else rows_of(self.offset))
        if self.single:
            block = jax.tree.map(lambda x: xp.astype(x, np.float32), block)
        if not self.intercept:
            return block
        block = Bordered.around(block)
        return block.written_out() if xp.is_jax(Z) else block


class Reversible(NamedTuple):
    """Dense rows for reverse-mode autodiff, which needs the blocks to be the slices of a scan.

    If no block length near the usual one divides the rows, this makes one padded copy of X.
    """

    rows: Dense

    def reduce[T](self, visit: Callable[[Block], T], combine: Callable[[T, T], T] = add) -> T:
        rows, n, count = self.rows, len(self.rows.X), self.rows.num_blocks
        if rows.num_shards > 1:
            totals = rows.each_shard(lambda shard: Reversible(shard).reduce(visit, combine))
            return combined(totals, combine)
        if count == 1:
            return visit(rows.whole())
        count = next((c for c in range(count, 8 * count) if n % c == 0), count)

        def split(x: Array) -> Array:
            padded = jnp.pad(x, [(0, -n % count)] + [(0, 0)] * (x.ndim - 1))
            return padded.reshape(count, -1, *x.shape[1:])

        @jax.checkpoint  # The backward pass reads each block again, and stores none.
        def visit_slice(arrays: dict[str, Any]) -> T:
            return visit(replace(rows, **arrays).whole())

        arrays = {"X": rows.X, "y": rows.y, "offset": rows.offset, "in_use": rows.in_use}
        slices = jax.tree.map(split, arrays | {"weights": jnp.broadcast_to(rows.weights, n)})
        shapes = jax.eval_shape(visit_slice, jax.tree.map(lambda x: x[0], slices))
        zeros = jax.tree.map(jnp.zeros_like, shapes)
        total, _ = lax.scan(lambda total, x: (combine(total, visit_slice(x)), None), zeros, slices)
        return cast(T, total)


def harmless(x: Array, matters: Array | bool) -> Array:
    """Zero what would turn a zero derivative into NaN: values not finite, or huge and idle."""
    largest = float(np.finfo(x.dtype).max)
    limit = xp.where(matters, xp.constant(largest, x), largest**0.45)
    return xp.where(abs(x) <= limit, x, 0)


def safe_centre(X: Float[Array, "n p"], in_use: Bool[Array, " n"] | None) -> Float[Array, " p"]:
    """The middle of each column in a sample of rows, limited to twice its smallest magnitude.

    A column far from zero, such as a timestamp, is centred. The limit stops an outlier from
    dragging the centre so far that subtracting it would round the other values away.
    """
    if (count := count_shards(X)) > 1:
        sample, counts = joined(map_shards(lambda shard: _few_rows(*shard), (X, in_use), count))
    else:
        sample, counts = _few_rows(X, in_use)
    # NumPy takes longer to centre rows than to multiply by them, so it does so only at need.
    if not xp.is_jax(X) and (X.dtype == np.float64 or X.size > _COPIED_ENTRIES):
        rows = sample if counts is None else sample[counts]
        if (rows.sum(0) ** 2 <= 0.93 * len(rows) * (rows**2).sum(0)).all():
            return xp.zeros(X.shape[1], X)
    usable = xp.isfinite(sample) if counts is None else xp.isfinite(sample) & counts[:, None]
    low, high = (
        sample.min(0, initial=xp.inf, where=usable),
        sample.max(0, initial=-xp.inf, where=usable),
    )
    nearest = xp.where(low <= high, xp.minimum(xp.maximum(low, 0), high), 0)
    return nearest + xp.copysign(xp.minimum(abs(high - low) / 2, abs(nearest)), nearest)


def _few_rows(X: Array, in_use: Array | None) -> tuple[Float[Array, "m p"], Array | None]:
    """A row from each of a few strata, one in use if it has any; and whether it has."""
    stride = max(len(X) // CENTRE_ROWS, 1)
    if in_use is None:
        return X[::stride], None
    strata = xp.pad(in_use, (0, -len(X) % stride)).reshape(-1, stride)
    return X[stride * np.arange(len(strata)) + strata.argmax(1)], strata.any(1)


def spread_rows(X: Array, size: int) -> Array:
    """One row from each of `size` strata, at offsets that no sorting or period lines up with."""
    stride, longer = divmod(len(X), size)
    strata = xp.arange(size, X, np.uint32)
    scrambled = (strata * np.uint32(2654435761)) >> 8  # Knuth's multiplicative hash
    return xp.minimum(strata, longer) + xp.add(strata * stride, scrambled % stride)
