"""Reading a sparse X, from SciPy or from JAX, into compressed rows."""

from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Int

from jaxreg.backend.programs import run_compiled
from jaxreg.design.compressed import MAX_SIZE, Compressed
from jaxreg.errors import InputError
from jaxreg.models.arrays import Features, as_numbers, is_sparse
from jaxreg.models.inputs import read_features


class SparseMatrix(Protocol):
    """One of SciPy's sparse arrays or matrices, or JAX's BCOO or BCSR."""

    def todense(self) -> Any: ...


Matrix = ArrayLike | SparseMatrix


def read_any_features(X: Any) -> Features:
    """X, dense or sparse as it was given. A sparse X is never changed."""
    if isinstance(X, Compressed):
        return X
    if not is_sparse(X):
        return read_features(X)
    if len(X.shape) != 2:
        raise InputError(f"X must have shape (rows, columns), but has shape {X.shape}.")
    if 0 in X.shape:
        return read_features(np.zeros(X.shape, X.dtype))
    _check_size(X.shape, 0)
    return _from_scipy(X.tocsr()) if hasattr(X, "tocsr") else _from_jax(X)


def _check_size(shape: tuple[int, ...], entries: int) -> None:
    if max(*shape, entries) > MAX_SIZE:
        raise InputError(
            f"X is too large: a sparse X may have {MAX_SIZE:,} rows, columns and stored values "
            "at most."
        )


def _from_scipy(X: Any) -> Compressed:
    from scipy.sparse import csr_array  # Slow to import, and whoever made X has done so.

    _check_size(X.shape, X.nnz)
    try:
        # A new object on the same arrays believes no stale flag about their order.
        X = csr_array((as_numbers("X", X.data), X.indices, X.indptr), shape=X.shape)
        X.check_format()
    except ValueError as error:
        raise InputError(f"X is not a valid sparse matrix of numbers: {error}") from error

    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return Compressed.of(X)


def _from_jax(X: Any) -> Compressed:
    from jax.experimental import sparse

    if not isinstance(X, sparse.BCOO | sparse.BCSR):
        raise InputError(
            f"A sparse X must be SciPy's, or JAX's BCOO or BCSR, but is a {type(X).__name__}."
        )
    X = X.to_bcoo() if isinstance(X, sparse.BCSR) else X
    X = X.update_layout(n_batch=0, n_dense=0)
    _check_size(X.shape, X.nse)
    return run_compiled(_compress, as_numbers("X", X.data), X.indices, shape=X.shape)


def _compress(
    values: Array, indices: Int[Array, "entries 2"], shape: tuple[int, int]
) -> Compressed:
    """Sort the entries and add up repeated ones. Those outside the matrix are JAX's padding."""
    sizes = jnp.array([shape], jnp.int32)
    indices = jnp.concatenate([indices.astype(jnp.int32), sizes])  # so that there is an entry
    indices = jnp.where(indices < 0, indices + sizes, indices)
    is_inside = ((indices >= 0) & (indices < sizes)).all(1, keepdims=True)
    rows, columns = jnp.where(is_inside, indices, sizes).T

    in_order = jnp.where(jnp.diff(rows) == 0, jnp.diff(columns), jnp.diff(rows)) >= 0
    keys = rows, columns, jnp.arange(len(rows), dtype=jnp.int32)
    rows, columns, order = lax.cond(
        in_order.all(), lambda: keys, lambda: tuple(lax.sort(keys, num_keys=2))
    )
    is_new = (jnp.diff(rows, prepend=-1) != 0) | (jnp.diff(columns, prepend=-1) != 0)
    places, values = is_new.cumsum(dtype=jnp.int32) - 1, jnp.pad(values, (0, 1))[order]
    lengths = jnp.zeros(shape[0], jnp.int32).at[rows].add(is_new.astype(jnp.int32), mode="drop")
    return Compressed(
        jnp.zeros_like(values).at[places].add(values),
        jnp.zeros_like(columns).at[places].max(columns),
        jnp.cumulative_sum(lengths, dtype=jnp.int32, include_initial=True),
        shape,
    )
