"""Factorising matrices without waking LAPACK's threads on a CPU.

They spin on after a call, which halves the speed of the passes over the data that follow. And in
JAX 0.10 a batched call blocks one of XLA's threads, so that as many at once as there are cores
never return. So LAPACK gets one matrix at a time, and only inverts small or very large ones.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap, sequential_vmap
from jaxtyping import Array, Float

from jaxreg.precision import matmul

Square = Float[Array, "d d"]

# OpenBLAS solves with up to 31 columns on one thread.
_MAX_SMALL, _MAX_IN_PANELS = 31, 600


def one_at_a_time(routine: Callable[..., Any], matrices: Any, *operands: Any) -> Any:
    """Apply a LAPACK routine to each matrix of a stack, or of a `vmap`, in turn."""
    if isinstance(matrices, np.ndarray):
        return routine(matrices, *operands)
    if matrices.ndim > 2:
        return jax.vmap(partial(one_at_a_time, routine))(matrices, *operands)
    # The lambda hides the routine's default arguments, which would be traced.
    return sequential_vmap(lambda *arrays: routine(*arrays))(matrices, *operands)


def cholesky(matrix: Square) -> Square:
    """The lower-triangular factor, by LAPACK. It is a third of the work of its inverse."""
    factor: Array = one_at_a_time(partial(lax.linalg.cholesky, symmetrize_input=False), matrix.T)
    return factor


def solve_lower(
    factor: Square, values: Float[Array, "d k"], transposed: bool = False
) -> Float[Array, "d k"]:
    solve = partial(lax.linalg.triangular_solve, left_side=True, lower=True, transpose_a=transposed)
    return cast(Array, one_at_a_time(solve, factor, values))


@jax.custom_jvp
def cholesky_inverse(matrix: Square) -> Square:
    """The upper-triangular T with `T.T @ matrix @ T = I`. It is not finite if there is none."""
    if len(matrix) > _MAX_IN_PANELS:
        root: Array = one_at_a_time(_by_lapack, matrix)
    else:
        root = lax.platform_dependent(matrix, cpu=_in_panels, default=_by_lapack)
    return root


@cholesky_inverse.defjvp
def _(primals: tuple[Square], tangents: tuple[Square]) -> tuple[Square, Square]:
    root = cholesky_inverse(*primals)
    change = matmul(matmul(root.T, *tangents), root)
    return root, -matmul(root, (jnp.triu(change) + jnp.triu(change, 1)) / 2)


def _by_lapack(matrix: Square) -> Square:
    # LAPACK stores by columns, so with these transposes no matrix has to change its order.
    factor = lax.linalg.cholesky(matrix.T, symmetrize_input=False)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return lax.linalg.triangular_solve(factor, identity, left_side=False, lower=True).T


def _in_panels(matrix: Square) -> Square:
    d = len(matrix)
    count = -(-d // _MAX_SMALL)
    if count == 1:
        return cast(Array, _small(matrix))
    width = -(-d // count)
    padded = jnp.eye(count * width, dtype=matrix.dtype).at[:d, :d].set(matrix)
    return _eliminate(padded, width, _small, matmul)[:d, :d]


@custom_vmap
def _small(matrices: Float[Array, "d d *batch"]) -> Float[Array, "d d *batch"]:
    """A batch lies along the last axes, where the compiler vectorises it."""
    if matrices.ndim == 2:
        return _by_lapack(matrices)
    return _eliminate(matrices, 1, lax.rsqrt, jnp.multiply)


@_small.def_vmap
def _(size: int, batched: list[bool], matrices: Array) -> tuple[Array, bool]:
    return jnp.moveaxis(_small(jnp.moveaxis(matrices, 0, -1)), -1, 0), True


def _eliminate(
    matrix: Array, width: int, invert: Callable[[Array], Array], times: Callable[..., Array]
) -> Array:
    """Whiten `width` columns at a time, and remove them from the rest."""
    d, _, *batch = matrix.shape
    rows, columns = (lax.broadcasted_iota(jnp.int32, matrix.shape, axis) for axis in (0, 1))

    def step(state: tuple[Array, Array], first: Array) -> tuple[tuple[Array, Array], Array]:
        # Removing the last step's columns here keeps them out of this loop, which then vectorises.
        stacked, white = state
        stacked -= times(white, white[:d].swapaxes(0, 1))
        panel = lax.dynamic_slice_in_dim(stacked, first, width, axis=1)
        white = times(panel, invert(lax.dynamic_slice_in_dim(panel, first, width)))
        return (stacked, white), white[d:]

    # The same column operations turn the matrix into its factor, and the identity below it into T.
    stacked = jnp.concatenate([matrix, (rows == columns).astype(matrix.dtype)])
    start = stacked, jnp.zeros_like(stacked[:, :width])
    panels = lax.scan(step, start, jnp.arange(0, d, width, dtype=jnp.int32))[1]
    return panels.swapaxes(0, 1).reshape(d, d, *batch)
