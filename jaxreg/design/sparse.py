"""The rows of a sparse X, read either through sparse products or a dense block at a time."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxreg.design.batching import when
from jaxreg.design.block import Block, Rows, add
from jaxreg.design.borrowed import Borrowed, InPlace
from jaxreg.design.compressed import Compressed, Pieces
from jaxreg.design.dense import Dense, harmless, safe_centre
from jaxreg.design.sums import GRADIENT_RUN, sum_over_rows

T = TypeVar("T")

_CENTRE_ROWS = 16


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Densified(Dense):
    """Rows made dense one bounded block at a time, so that every dense method applies."""

    X: Compressed  # type: ignore[assignment]

    def reduce(self, visit: Callable[[Block], T], combine: Callable[[T, T], T] = add) -> T:
        def fill_and_visit(block: Block) -> T:
            return visit(self._fill(block))

        # A backward pass makes each block again, and stores none.
        each = jax.checkpoint(fill_and_visit) if self.lenient else fill_and_visit
        return self._numbered().reduce(each, combine)

    def whole(self) -> Block:
        return self._fill(self._numbered().whole())

    def sample(self, size: int) -> Block:
        return self._fill(self._numbered().sample(size))

    def _numbered(self) -> Dense:
        """The same blocks, with each row's number in place of its features."""
        n, p = self.X.shape
        numbers = jnp.arange(n, dtype=jnp.int32)[:, None]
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

    def reduce(self, visit: Callable[[Block], T], combine: Callable[[T, T], T] = add) -> T:
        return visit(self.whole())

    def cached(self) -> Rows:
        return self.whole()

    def whole(self) -> Block:
        pieces = self.X.in_pieces(reversible=self.lenient)
        values = pieces.values
        in_use = True if self.in_use is None else pieces.of_rows(self.in_use)
        values = harmless(values, in_use) if self.lenient else values
        if self.centre is not None:
            values = values - pieces.of_columns(self.centre)
        if self.factor is not None:
            values = values * pieces.of_columns(self.factor)
        values = values if self.lenient else jnp.where(in_use, values, 0)
        ones = jnp.ones((len(self.y), int(self.intercept)), values.dtype)
        Z: Any = _Features(ones, replace(pieces, values=values))
        return _SparseBlock(Z, self.y, jnp.broadcast_to(self.weights, self.y.shape), self.offset)


class _Features(NamedTuple):
    ones: Float[Array, "n intercept"]
    pieces: Pieces


class _SparseBlock(Block):
    """A block whose Z is `_Features`. It has no Gram matrix, but some of its `columns` do."""

    def times(self, coef: Float[Array, "d K"]) -> Float[Array, "m K"]:
        front, pieces = self._parts()
        first, coef = front.Z.shape[1], coef.astype(front.Z.dtype)
        return front.times(coef[:first]) + pieces.times(coef[first:])

    def transposed_times(
        self, values: Float[Array, "m K"], run: int = GRADIENT_RUN
    ) -> Float[Array, "d K"]:
        front, pieces = self._parts()
        of_front = [front.transposed_times(values, run)] if front.Z.size else []
        return jnp.concatenate([*of_front, pieces.transposed_times(values)])

    def total(self, values: Float[Array, " m"]) -> Float[Array, ""]:
        # This block has every row, too many for one float32 sum that a line search can trust.
        return sum_over_rows(self.weights[None], values[:, None], GRADIENT_RUN)[0, 0]

    def columns(self, chosen: Int[Array, " c"]) -> Block:
        front, pieces = self._parts()
        numbers = jnp.arange(front.Z.shape[1] + pieces.shape[1], dtype=chosen.dtype)
        return front._replace(Z=self.times(numbers[:, None] == chosen[None]))

    def absolute(self) -> Block:
        front, pieces = self._parts()
        Z: Any = _Features(front.Z, replace(pieces, values=jnp.abs(pieces.values)))
        return self._replace(Z=Z)

    def moments(self, weights: Float[Array, " m"]) -> Float[Array, "2 d"]:
        front, pieces = self._parts()
        sums = [pieces.transposed_times(weights, power) for power in (1, 2)]
        return jnp.concatenate([front.moments(weights), jnp.stack(sums)], axis=1)

    def extents_among(self, counts: Bool[Array, " m"]) -> Float[Array, " d"]:
        front, pieces = self._parts()
        return jnp.pad(pieces.extents(counts), (front.Z.shape[1], 0), constant_values=1)

    def _parts(self) -> tuple[Block, Pieces]:
        """The dense block of the intercept's column, and the rest."""
        ones, pieces = cast(_Features, self.Z)
        return Block(ones, self.y, self.weights, self.offset), pieces


def reader(X: Array | Borrowed | Compressed, matrix_free: bool) -> Callable[..., Dense]:
    """The class that reads this X."""
    if isinstance(X, Compressed):
        return Sparse if matrix_free else Densified
    return InPlace if isinstance(X, Borrowed) else Dense


def centre_for(X: Array | Compressed, in_use: Array | None, matrix_free: bool) -> Array:
    """A centre that X's `reader` can subtract."""
    if not isinstance(X, Compressed):
        return safe_centre(X, in_use)
    return _stored_centre(X, in_use) if matrix_free else safe_centre(_sample(X, in_use), None)


def _stored_centre(X: Compressed, in_use: Bool[Array, " n"] | None) -> Float[Array, " p"]:
    """The centre of columns such as years, which are far from zero in every row in use, else 0."""
    sample = _sample(X, in_use)
    centre = safe_centre(sample, None)
    is_far = jnp.abs(centre) > sample.max(0) - sample.min(0)

    def is_always_stored() -> Array:
        pieces = X.in_pieces()
        counts = jnp.ones(len(X), jnp.int32) if in_use is None else in_use.astype(jnp.int32)
        is_stored = replace(pieces, values=(pieces.values != 0).astype(jnp.int32))
        return is_far & (is_stored.transposed_times(counts) == counts.sum(dtype=jnp.int32))

    return jnp.where(when(is_far.any(), is_always_stored, is_far), centre, 0)


def _sample(X: Compressed, in_use: Bool[Array, " n"] | None) -> Float[Array, "rows p"]:
    """Rows evenly spread among those in use."""
    seen = jnp.arange(1, len(X) + 1) if in_use is None else in_use.cumsum()
    places = jnp.arange(_CENTRE_ROWS, dtype=seen.dtype)
    ranks = places * (seen[-1] // _CENTRE_ROWS) + places * (seen[-1] % _CENTRE_ROWS) // _CENTRE_ROWS
    return X.take(jnp.minimum(jnp.searchsorted(seen, ranks, side="right"), len(X) - 1))
