"""The rows of a sparse X, read either through sparse products or a dense block at a time."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.backend.control import when
from jaxreg.design.block import Block, Bordered, Rows, add
from jaxreg.design.compressed import Compressed, Entries, Pieces
from jaxreg.design.dense import CENTRE_ROWS, Dense, harmless, safe_centre
from jaxreg.design.sums import GRADIENT_RUN, sum_over_rows


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Densified(Dense):
    """Rows made dense one bounded block at a time, so that every dense method applies."""

    X: Compressed  # type: ignore[assignment]

    def reduce[T](self, visit: Callable[[Block], T], combine: Callable[[T, T], T] = add) -> T:
        def fill_and_visit(block: Block) -> T:
            return visit(self._fill(block))

        # A backward pass makes each block again, and stores none.
        is_recomputed = self.lenient and xp.is_jax(self.y)
        each = jax.checkpoint(fill_and_visit) if is_recomputed else fill_and_visit
        return self._numbered().reduce(each, combine)

    def in_one_block(self) -> Block:
        return self.whole()

    def whole(self) -> Block:
        return self._fill(self._numbered().whole())

    def sample(self, size: int) -> Block:
        return self._fill(self._numbered().sample(size))

    def _numbered(self) -> Dense:
        """The same blocks, with each row's number in place of its features."""
        n, p = self.X.shape
        numbers = xp.arange(n, self.y, np.int32)[:, None]
        return Dense(
            numbers, self.y, self.weights, self.offset, None, None, None, False, p + self.workspace
        )

    def _fill(self, numbered: Block) -> Block:
        rows = numbered.Z[:, 0]
        settings = {field.name: getattr(self, field.name) for field in fields(self)}
        taken: dict[str, Any] = {
            "X": self.X.take(rows),
            "y": numbered.y,
            "weights": numbered.weights,
            "offset": numbered.offset,
            "in_use": None if self.in_use is None else self.in_use[rows],
        }
        return Dense(**settings | taken).whole()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sparse(Dense):
    """All rows as one sparse block, for the methods that form no Gram matrix.

    Only stored values are centred, so the centre must come from `centre_for`.
    """

    X: Compressed  # type: ignore[assignment]

    def reduce[T](self, visit: Callable[[Block], T], combine: Callable[[T, T], T] = add) -> T:
        return visit(self.whole())

    def cached(self) -> Rows:
        return self.whole()

    def whole(self) -> Block:
        stored = self.X.for_products(reversible=self.lenient)
        values = stored.values
        in_use = True if self.in_use is None else stored.of_rows(self.in_use)
        values = harmless(values, in_use) if self.lenient else values
        if self.is_centred:
            values = values - stored.of_columns(cast(Array, self.centre))
        if self.factor is not None:
            values = values * stored.of_columns(self.factor)
        if self.in_use is not None and not self.lenient:
            values = xp.where(in_use, values, 0)
        Z: Any = replace(stored, values=values)
        block = _SparseBlock(Z, self.y, xp.broadcast_to(self.weights, len(self.y)), self.offset)
        return Bordered.around(block) if self.intercept else block


class _SparseBlock(Block):
    """A block whose Z is sparse. It has no Gram matrix, but some of its `columns` do."""

    __slots__ = ()

    @property
    def stored(self) -> Pieces | Entries:
        return cast(Pieces | Entries, self.Z)

    def times(self, coef: Float[Array, "d K"]) -> Float[Array, "m K"]:
        return self.stored.times(xp.astype(coef, self.y.dtype))

    def transposed_times(
        self, values: Float[Array, "m K"], run: int = GRADIENT_RUN
    ) -> Float[Array, "d K"]:
        return self.stored.transposed_times(values)

    def total(self, values: Float[Array, " m"]) -> Float[Array, ""]:
        # This block has every row, too many for one float32 sum that a line search can trust.
        return sum_over_rows(self.weights[None], values[:, None], GRADIENT_RUN)[0, 0]

    def columns(self, chosen: Int[Array, " c"]) -> Block:
        if isinstance(self.stored, Entries):
            return Block(self.stored.columns(chosen), *self[1:])
        numbers = xp.arange(self.stored.shape[1], chosen)
        return Block(self.times(numbers[:, None] == chosen[None]), *self[1:])

    def absolute(self) -> Block:
        Z: Any = replace(self.stored, values=abs(self.stored.values))
        return self._replace(Z=Z)

    def moments(self, weights: Float[Array, " m"]) -> Float[Array, "2 d"]:
        return xp.stack([self.stored.transposed_times(weights, power) for power in (1, 2)])

    def extents(self) -> Float[Array, " d"]:
        return self.stored.extents(self.weights > 0)


def reader(X: Array | Compressed, matrix_free: bool) -> Callable[..., Dense]:
    """The class that reads this X."""
    if isinstance(X, Compressed):
        return Sparse if matrix_free else Densified
    return Dense


def centre_for(X: Array | Compressed, in_use: Array | None, matrix_free: bool) -> Array:
    """A centre that X's `reader` can subtract."""
    if not isinstance(X, Compressed):
        return safe_centre(X, in_use)
    return _stored_centre(X, in_use) if matrix_free else safe_centre(_sample(X, in_use), None)


def _stored_centre(X: Compressed, in_use: Bool[Array, " n"] | None) -> Float[Array, " p"]:
    """The centre of columns such as years, which are far from zero in every row in use, else 0."""
    sample = _sample(X, in_use)
    centre = safe_centre(sample, None)
    is_far = abs(centre) > sample.max(0) - sample.min(0)

    def is_always_stored() -> Array:
        stored = X.for_products()
        counts = xp.ones(len(X), centre, np.int32) if in_use is None else in_use.astype(np.int32)
        is_stored = replace(stored, values=(stored.values != 0).astype(np.int32))
        return is_far & (is_stored.transposed_times(counts) == counts.sum(dtype=np.int32))

    return xp.where(when(is_far.any(), is_always_stored, is_far), centre, 0)


def _sample(X: Compressed, in_use: Bool[Array, " n"] | None) -> Float[Array, "rows p"]:
    """Rows evenly spread among those in use."""
    seen = xp.arange(len(X), X.values, np.int32) + 1 if in_use is None else in_use.cumsum()
    places = xp.arange(CENTRE_ROWS, seen)
    ranks = places * (seen[-1] // CENTRE_ROWS) + places * (seen[-1] % CENTRE_ROWS) // CENTRE_ROWS
    return X.take(xp.minimum(xp.searchsorted(seen, ranks, side="right"), len(X) - 1))
