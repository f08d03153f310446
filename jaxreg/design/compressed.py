"""A sparse matrix in compressed rows, and its products with dense arrays.

XLA's general sparse products are several times slower on a CPU than SciPy's. Cutting the rows into
pieces of one width turns them into regular gathers and scatters, which are not.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.design.block import magnitudes

# Positions are 32-bit numbers, and filling the pieces adds to them.
MAX_SIZE = 10**9
_MAX_WIDTH = 8
# So many entries at a time stay in the cache.
_CHUNK_ENTRIES = 2**17
_FLOAT32_PIECES = 2**12
_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Compressed:
    """Row i holds the entries from `starts[i]` up to `starts[i + 1]`, with no column twice.

    Entries past the last row are padding.
    """

    values: Float[Array, " entries"]
    columns: Int[Array, " entries"]
    starts: Int[Array, " n+1"]
    shape: tuple[int, int] = field(metadata={"static": True})

    @staticmethod
    def of(X: Any) -> "Compressed":
        """The arrays of a canonical CSR matrix from SciPy. The products need at least one entry."""
        values, columns = (x[: X.nnz] if X.nnz else xp.zeros(1, x) for x in (X.data, X.indices))
        starts = xp.astype(X.indptr, np.int32)
        return Compressed(values, xp.astype(columns, np.int32), starts, X.shape)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def width(self) -> int:
        """The width of a piece. Filling each row's last piece adds at most a quarter."""
        return min(max(len(self.values) // (4 * max(len(self), 1)), 1), _MAX_WIDTH)

    def astype(self, dtype: Any) -> "Compressed":
        return replace(self, values=xp.astype(self.values, dtype))

    def take(self, rows: Int[Array, " m"]) -> Float[Array, "m p"]:
        """Some rows, as a dense array."""
        if not xp.is_jax(self.values):
            return cast(Array, self.in_scipy[rows].toarray())
        first, end = self.starts[rows][:, None], self.starts[rows + 1][:, None]
        (_, p), size, width = self.shape, len(self.values), self.width
        numbers = jnp.arange(len(rows))[:, None]

        def place(index: Array, table: Array) -> Array:
            entries = first + index * width + jnp.arange(width, dtype=first.dtype)[None]
            columns = jnp.where(entries < end, self.columns.at[entries].get(mode="clip"), p)
            return table.at[numbers, columns].set(entries, mode="drop")

        # The loop finds only where the values are, so that it need not be differentiated.
        empty = jnp.full((len(rows), p), size, first.dtype)
        table = lax.fori_loop(jnp.int32(0), -(-(end - first).max() // width), place, empty)
        return self.values.at[table].get(mode="fill", fill_value=0)

    @cached_property
    def in_scipy(self) -> Any:
        from scipy.sparse import csr_array  # Slow to import, and whoever made X has done so.

        return csr_array((self.values, self.columns, self.starts), self.shape)

    def for_products(self, reversible: bool = False) -> "Pieces | Entries":
        """The form with fast products. Reverse-mode autodiff needs it to be `reversible`."""
        if not xp.is_jax(self.values):
            return Entries(self.values, self)
        (n, p), width = self.shape, self.width
        most = (len(self.values) + n * (width - 1)) // width
        size = _CHUNK_ENTRIES
        if self.dtype == jnp.float32:
            # Short chunks keep the sums accurate, but each costs a pass over all p totals.
            size = _FLOAT32_PIECES * width
            size = min(max(size, p // 4), 4 * size)
        count = -(-most * width // size)
        length = -(-most // count)

        firsts = jnp.pad((-(-jnp.diff(self.starts) // width)).cumsum(dtype=jnp.int32), (1, 0))
        rows = jnp.zeros(count * length, jnp.int32).at[firsts[1:-1]].add(1, mode="drop")
        rows = rows.cumsum(dtype=jnp.int32)
        pieces = jnp.arange(len(rows), dtype=jnp.int32)
        first = self.starts[rows] + (pieces - firsts[rows]) * width
        used = -(-firsts[-1] // length)
        if self.dtype == jnp.float32:
            # A float32 sum of sorted terms is biased. Dealt out among the chunks and shuffled,
            # the terms of a gradient cancel as they go, and their running sum stays small.
            slots = np.random.default_rng(0).permutation(length).astype(np.int32)
            order = (slots[None] * used + jnp.arange(count, dtype=jnp.int32)[:, None]).ravel()
            rows = rows[order]
            first = jnp.where(pieces < used * length, first[order], self.starts[-1])

        entries = first[:, None] + jnp.arange(width, dtype=jnp.int32)[None]
        is_stored = entries < _get(self.starts[1:], rows)[:, None]
        values = jnp.where(is_stored, self.values.at[entries].get(mode="clip"), 0)
        columns = jnp.where(is_stored, self.columns.at[entries].get(mode="clip"), self.shape[1])
        values, columns, rows = (
            x.reshape(count, length, *x.shape[1:]) for x in (values, columns, rows)
        )
        return Pieces(values, columns, rows, None if reversible else used, self.shape)


def stored(X: Any) -> Any:
    """The array of X's values, in whichever form it is held."""
    return X.values if isinstance(X, Compressed) else X


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pieces:
    """The rows cut into pieces of equal width, filled with zeros in a spare column, in chunks."""

    values: Float[Array, "chunks pieces width"]
    columns: Int[Array, "chunks pieces width"]
    rows: Int[Array, "chunks pieces"]
    # How many chunks hold entries. With None, all are read.
    used: Int[Array, ""] | None
    shape: tuple[int, int] = field(metadata={"static": True})

    def of_columns(self, per_column: Array) -> Array:
        """Each entry's value of `per_column`."""
        return _get(_with_spare(per_column), self.columns)

    def of_rows(self, per_row: Array) -> Array:
        """Each piece's value of `per_row`, in a shape that broadcasts with the entries."""
        return _get(per_row, self.rows)[..., None]

    def times(self, coef: Float[Array, "p ..."]) -> Float[Array, "n ..."]:
        coef, outputs = _with_spare(coef), (1,) * (coef.ndim - 1)

        def add(total: Array, values: Array, columns: Array, rows: Array) -> Array:
            # Written out, the sum fuses with the gathers. A reduction does not.
            terms = [
                values[:, j].reshape(-1, *outputs) * _get(coef, columns[:, j])
                for j in range(values.shape[1])
            ]
            return total.at[rows].add(sum(terms[1:], terms[0]), **_UNCHECKED)

        return self._fold(add, jnp.zeros((self.shape[0], *coef.shape[1:]), coef.dtype))

    def transposed_times(self, per_row: Float[Array, "n ..."], power: int = 1) -> Array:
        """`(X ** power).T @ per_row`."""
        zeros = jnp.zeros((self.shape[1] + 1, *per_row.shape[1:]), per_row.dtype)
        outputs = (1,) * (per_row.ndim - 1)
        apart = zeros.dtype == jnp.float32  # so that no running sum is longer than a chunk

        def add(total: Array, values: Array, columns: Array, rows: Array) -> Array:
            terms = values.reshape(*values.shape, *outputs) ** power * _get(per_row, rows)[:, None]
            part = (zeros if apart else total).at[columns].add(terms, **_UNCHECKED)
            return total + part if apart else part

        return self._fold(add, zeros)[:-1]

    def extents(self, counts: Bool[Array, " n"]) -> Float[Array, " p"]:
        """Each column's largest magnitude over the rows that count; infinite if any is NaN."""

        def raise_to(total: Array, values: Array, columns: Array, rows: Array) -> Array:
            return total.at[columns].max(magnitudes(values, _get(counts, rows)), **_UNCHECKED)

        return self._fold(raise_to, jnp.zeros(self.shape[1] + 1, self.values.dtype))[:-1]

    def _fold(self, update: Callable[[Array, Array, Array, Array], Array], start: Array) -> Array:
        arrays = self.values, self.columns, self.rows
        if self.used is None:
            return lax.scan(lambda total, chunk: (update(total, *chunk), None), start, arrays)[0]
        total: Array = lax.fori_loop(
            jnp.int32(0), self.used, lambda i, total: update(total, *(x[i] for x in arrays)), start
        )
        return total


@dataclass(frozen=True)
class Entries:
    """What `Pieces` does, by SciPy. Its products are in float64, as they are running sums."""

    values: Float[Array, " entries"]
    pattern: Compressed

    @property
    def shape(self) -> tuple[int, int]:
        return self.pattern.shape

    @cached_property
    def _matrix(self) -> Any:
        return replace(self.pattern, values=xp.astype(self.values, np.float64)).in_scipy

    @cached_property
    def _squares(self) -> Any:
        return replace(self.pattern, values=xp.square(self.values, dtype=np.float64)).in_scipy

    def of_columns(self, per_column: Array) -> Array:
        return per_column[self.pattern.columns]

    def of_rows(self, per_row: Array) -> Array:
        ends = np.append(self.pattern.starts[1:-1], np.int32(len(self.values)))
        return xp.repeat(per_row, ends - self.pattern.starts[:-1])

    def columns(self, chosen: Int[Array, " c"]) -> Float[Array, "n c"]:
        return xp.astype(self._matrix[:, chosen].toarray(), self.values.dtype)

    def times(self, coef: Float[Array, "p ..."]) -> Float[Array, "n ..."]:
        return xp.astype(self._matrix @ coef, coef.dtype)

    def transposed_times(self, per_row: Float[Array, "n ..."], power: int = 1) -> Array:
        return xp.astype((self._matrix if power == 1 else self._squares).T @ per_row, per_row.dtype)

    def extents(self, counts: Bool[Array, " n"]) -> Float[Array, " p"]:
        largest = xp.zeros(self.shape[1], self.values)
        sizes = magnitudes(self.values[:, None], self.of_rows(counts))[:, 0]
        np.maximum.at(cast(np.ndarray, largest), self.pattern.columns, sizes)
        return largest


def _get(array: Array, indices: Array) -> Array:
    return array.at[indices].get(**_UNCHECKED)


def _with_spare(per_column: Array) -> Array:
    return jnp.concatenate([per_column, jnp.zeros((1, *per_column.shape[1:]), per_column.dtype)])
