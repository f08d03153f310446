"""A large NumPy X, read where it lies.

JAX copies an array that does not start on a 64-byte boundary, as NumPy's seldom do, and the copy
can take longer than the fit. But the values from the first such boundary on need no copy.
"""

from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.design.block import Block
from jaxreg.design.dense import Dense
from jaxreg.design.platform import is_accelerator

ALIGNMENT = 64
# The first and last blocks are slower to read, so there must be many more.
MIN_BORROWED_BYTES, _MIN_ROWS = 2**24, 1024
# The most values that can lie before a boundary, and so the most rows that are cut.
_EDGE = ALIGNMENT // 4


def can_borrow(X: Any, dtype: np.dtype[Any]) -> bool:
    if not isinstance(X, np.ndarray) or X.dtype != dtype or is_accelerator():
        return False
    is_plain = X.flags.c_contiguous and X.flags.aligned
    return is_plain and X.nbytes >= MIN_BORROWED_BYTES and X.size < 2**31 and len(X) >= _MIN_ROWS


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Borrowed:
    """A matrix as a view of nearly all its values, and a copy of its first and last few rows."""

    values: Float[Array, " size"]
    # How many values come before the view. It is traced, so a new address compiles nothing.
    skipped: Int[Array, ""]
    edges: Float[Array, "rows p"]
    shape: tuple[int, int] = field(metadata={"static": True})

    @staticmethod
    def of(X: Any) -> "Borrowed":
        skipped: Any = np.int32(-X.ctypes.data % ALIGNMENT // X.itemsize)
        edges: Any = np.concatenate([X[:_EDGE], X[-_EDGE:]])
        return Borrowed(X.ravel()[skipped:][: X.size - _EDGE], skipped, edges, X.shape)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    def astype(self, dtype: np.dtype[Any]) -> "Borrowed":
        return replace(self, values=self.values.astype(dtype), edges=self.edges.astype(dtype))

    def __getitem__(self, rows: Int[Array, " m"] | slice) -> Float[Array, "m p"]:
        if isinstance(rows, slice):
            rows = jnp.arange(*rows.indices(len(self)))
        rows = jnp.minimum(rows.astype(jnp.int32), len(self) - 1)
        at_edge = self.edges[jnp.where(rows < _EDGE, rows, rows - len(self) + 2 * _EDGE)]
        inside = jax.vmap(lambda row: self.rows_inside(row, 1)[0])(rows)
        return jnp.where(self.are_inside(rows, 1)[:, None], inside, at_edge)

    def are_inside(self, start: Array, length: int) -> Bool[Array, "..."]:
        return (start >= _EDGE) & (start + length <= len(self) - _EDGE)

    def rows_inside(self, start: Array, length: int) -> Float[Array, "length p"]:
        p = self.shape[1]
        first = start.astype(jnp.int32) * p - self.skipped
        return lax.dynamic_slice_in_dim(self.values, first, length * p).reshape(length, p)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class InPlace(Dense):
    """The rows of a `Borrowed` X."""

    X: Borrowed  # type: ignore[assignment]

    def whole(self) -> Block:
        """The edges are written over a copy of the rest, as joining them would copy it twice."""
        n = len(self.X)
        inside = self._take(lambda x: _inside(x, jnp.int32(_EDGE), n - 2 * _EDGE)).Z
        first, last = (self._take(itemgetter(slice(at, at + _EDGE))).Z for at in (0, n - _EDGE))
        Z = jnp.pad(inside, ((_EDGE, _EDGE), (0, 0))).at[:_EDGE].set(first).at[-_EDGE:].set(last)
        return self._take(lambda x: x[:])._replace(Z=Z)  # The unused Z is never computed.

    def run_of_rows(self, start: Array, length: int) -> Block:
        rows = start + jnp.arange(length, dtype=start.dtype)
        block: Block = lax.cond(
            self.X.are_inside(start, length),
            lambda: self._take(lambda x: _inside(x, start, length)),
            lambda: self._take(lambda x: x[rows]),
        )
        return block


def _inside(x: Array | Borrowed, start: Array, length: int) -> Array:
    if isinstance(x, Borrowed):
        return x.rows_inside(start, length)
    return lax.dynamic_slice_in_dim(x, start, length)
