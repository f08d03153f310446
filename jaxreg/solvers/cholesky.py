"""The inverse of a Cholesky factor."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxreg.precision import matmul

_PANEL = 24


def cholesky_inverse(matrix: Float[Array, "d d"]) -> Float[Array, "d d"]:
    """The upper-triangular T with `T.T @ matrix @ T = I`. It holds NaN if there is none."""
    if not 32 <= len(matrix) <= 1024:
        return _directly(matrix)
    # From this size LAPACK starts threads of its own. They spin on after the call, and halve the
    # speed of the passes over the data that follow it.
    root: Array = lax.platform_dependent(matrix, cpu=_by_panels, default=_directly)
    return root


def _directly(matrix: Float[Array, "d d"]) -> Float[Array, "d d"]:
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return lax.linalg.triangular_solve(factor, identity, lower=True, transpose_a=True)


def _by_panels(matrix: Float[Array, "d d"]) -> Float[Array, "d d"]:
    """Whiten a few columns at a time, and remove them from the columns that follow."""
    d = len(matrix)
    size = d + -d % _PANEL
    identity = jnp.eye(size, dtype=matrix.dtype)

    def eliminate(stacked: Array, first: Array) -> tuple[Array, None]:
        columns = lax.dynamic_slice_in_dim(stacked, first, _PANEL, axis=1)
        white = matmul(columns, _directly(lax.dynamic_slice_in_dim(columns, first, _PANEL)))
        follows = jnp.arange(size, dtype=first.dtype)[:, None] >= first + _PANEL
        stacked = stacked - matmul(white, jnp.where(follows, white[:size], 0).T)
        return lax.dynamic_update_slice_in_dim(stacked, white, first, axis=1), None

    # The same column operations turn the matrix into its factor, and the identity below it into T.
    stacked = jnp.concatenate([identity.at[:d, :d].set(matrix), identity])
    stacked, _ = lax.scan(eliminate, stacked, jnp.arange(0, size, _PANEL))
    return stacked[size : size + d, :d]
