"""Factorising small matrices, with as little of LAPACK on a CPU as possible.

LAPACK's threads spin on after a call, which halves the speed of the passes over the data that
follow. And in JAX 0.10 a batched call blocks one of XLA's threads, so that as many at once as there
are cores never return.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float

from jaxreg.precision import matmul

Square = Float[Array, "d d"]

_PANEL, _MAX_WITHOUT_LAPACK = 24, 1024


def one_at_a_time(routine: Callable[..., Any], matrices: Any, *operands: Any) -> Any:
    """Apply a LAPACK routine to each matrix of a stack, or of a `vmap`, in turn."""
    if isinstance(matrices, np.ndarray):
        return routine(matrices, *operands)
    if matrices.ndim > 2:
        return jax.vmap(partial(one_at_a_time, routine))(matrices, *operands)
    # The lambda hides the routine's default arguments, which would be traced.
    return sequential_vmap(lambda *arrays: routine(*arrays))(matrices, *operands)


@jax.custom_jvp
def cholesky_inverse(matrix: Square) -> Square:
    """The upper-triangular T with `T.T @ matrix @ T = I`. It is not finite if there is none."""
    if len(matrix) > _MAX_WITHOUT_LAPACK:
        root: Array = one_at_a_time(_by_lapack, matrix)
    else:
        root = lax.platform_dependent(matrix, cpu=_by_elimination, default=_by_lapack)
    return root


@cholesky_inverse.defjvp
def _(primals: tuple[Square], tangents: tuple[Square]) -> tuple[Square, Square]:
    root = cholesky_inverse(*primals)
    change = matmul(matmul(root.T, *tangents), root)
    return root, -matmul(root, (jnp.triu(change) + jnp.triu(change, 1)) / 2)


def _by_lapack(matrix: Square) -> Square:
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return lax.linalg.triangular_solve(factor, identity, lower=True, transpose_a=True)


def _by_elimination(matrix: Square) -> Square:
    """Whiten a column, or a panel of them, and remove it from the columns that follow."""
    d = len(matrix)
    width = _PANEL if d > 2 * _PANEL else 1
    size = d + -d % width
    identity = jnp.eye(size, dtype=matrix.dtype)

    def eliminate(stacked: Array, first: Array) -> tuple[Array, None]:
        columns = lax.dynamic_slice_in_dim(stacked, first, width, axis=1)
        pivot = lax.dynamic_slice_in_dim(columns, first, width)
        follows = jnp.arange(size, dtype=first.dtype)[:, None] >= first + width
        if width == 1:
            white = columns / jnp.sqrt(pivot)
            stacked -= white * jnp.where(follows, white[:size], 0).T
        else:
            white = matmul(columns, _by_elimination(pivot))
            stacked -= matmul(white, jnp.where(follows, white[:size], 0).T)
        return lax.dynamic_update_slice_in_dim(stacked, white, first, axis=1), None

    # The same column operations turn the matrix into its factor, and the identity below it into T.
    stacked = jnp.concatenate([identity.at[:d, :d].set(matrix), identity])
    stacked, _ = lax.scan(eliminate, stacked, jnp.arange(0, size, width))
    return stacked[size : size + d, :d]
