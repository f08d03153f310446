"""Factorising matrices. A factor that does not exist is NaN, and raises nothing.

Compiled code must not wake LAPACK's threads on a CPU. They spin on after a call, which halves the
speed of the passes over the data that follow. And in JAX 0.10 a batched call blocks one of XLA's
threads, so that as many at once as there are cores never return. So there LAPACK gets one matrix at
a time, and only inverts small or very large ones.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap, sequential_vmap
from jaxtyping import Array, Float

from jaxreg.backend import xp
from jaxreg.backend.xp import matmul

Square = Float[Array, "d d"]

# OpenBLAS solves with up to 31 columns on one thread.
_MAX_SMALL, _MAX_IN_PANELS = 31, 600
# NumPy has no triangular routines. Its general ones take blocks this wide, and products the rest.
_MAX_BLOCK = 48


def one_at_a_time(routine: Callable[..., Any], matrices: Any, *operands: Any) -> Any:
    """Apply a LAPACK routine to each matrix of a stack, or of a `vmap`, in turn."""
    if isinstance(matrices, np.ndarray):
        return routine(matrices, *operands)
    if matrices.ndim > 2:
        return jax.vmap(partial(one_at_a_time, routine))(matrices, *operands)
    # The lambda hides the routine's default arguments, which would be traced.
    return sequential_vmap(lambda *arrays: routine(*arrays))(matrices, *operands)


def cholesky(matrix: Float[Array, "*batch d d"]) -> Float[Array, "*batch d d"]:
    """The lower-triangular factor. It is a third of the work of its inverse."""
    if xp.is_jax(matrix):
        factorise = partial(lax.linalg.cholesky, symmetrize_input=False)
        return cast(Array, one_at_a_time(factorise, matrix.mT))
    try:
        return cast(Array, np.linalg.cholesky(matrix.mT))
    except np.linalg.LinAlgError:
        return xp.stack([*map(cholesky, matrix)]) if matrix.ndim > 2 else matrix * xp.nan


def eigh(matrix: Float[Array, "*batch d d"]) -> tuple[Array, Array]:
    """A symmetric matrix's eigenvalues, in rising order, and its eigenvectors."""
    if xp.is_jax(matrix):
        return cast(tuple[Array, Array], one_at_a_time(jnp.linalg.eigh, matrix))
    is_finite = xp.isfinite(matrix).all((-2, -1), keepdims=True)
    values, vectors = np.linalg.eigh(np.where(is_finite, matrix, 0))
    return xp.where(is_finite[..., 0], values, xp.nan), xp.where(is_finite, vectors, xp.nan)


def qr_triangle(matrix: Float[Array, "*batch n d"]) -> Float[Array, "*batch d d"]:
    """The R of a QR factorisation."""
    qr = jnp.linalg.qr if xp.is_jax(matrix) else np.linalg.qr
    return cast(Array, one_at_a_time(partial(qr, mode="r"), matrix))


def solve_lower(
    factor: Square, values: Float[Array, "d k"], transposed: bool = False
) -> Float[Array, "d k"]:
    if xp.is_jax(factor):
        solve = partial(lax.linalg.triangular_solve, left_side=True, lower=True)
        return cast(Array, one_at_a_time(partial(solve, transpose_a=transposed), factor, values))
    if len(factor) <= _MAX_BLOCK:
        return cast(Array, np.linalg.solve(factor.T if transposed else factor, values))
    h = len(factor) // 2
    if transposed:
        last = solve_lower(factor[h:, h:], values[h:], True)
        first = solve_lower(factor[:h, :h], values[:h] - factor[h:, :h].T @ last, True)
    else:
        first = solve_lower(factor[:h, :h], values[:h])
        last = solve_lower(factor[h:, h:], values[h:] - factor[h:, :h] @ first)
    return xp.concatenate([first, last])


@xp.custom_jvp
def cholesky_inverse(matrix: Square) -> Square:
    """The upper-triangular T with `T.T @ matrix @ T = I`. NumPy also takes a stack of them."""
    if not xp.is_jax(matrix):
        is_small = matrix.shape[-1] <= _MAX_BLOCK
        return cast(
            Array, _by_bordering(matrix) if is_small else _invert_upper(cholesky(matrix).mT)
        )
    if len(matrix) > _MAX_IN_PANELS:
        return cast(Array, one_at_a_time(_by_lapack, matrix))
    return cast(Array, lax.platform_dependent(matrix, cpu=_in_panels, default=_by_lapack))


def _by_bordering(matrix: Any) -> Any:
    """The factor of [[A, I], [I, inf I]] has T in its corner, which spares NumPy a second call."""
    d = matrix.shape[-1]
    bordered: Any = np.empty((*matrix.shape[:-2], 2 * d, 2 * d), matrix.dtype)
    bordered[...], bordered[..., :d, :d] = _border(d), matrix
    return cholesky(bordered)[..., d:, :d]


@cache
def _border(d: int) -> np.ndarray:
    border = np.zeros((2 * d, 2 * d))
    border.flat[d : 2 * d * d : 2 * d + 1], border.flat[:: 2 * d + 1] = 1, np.inf
    return border


def _invert_upper(triangle: Any) -> Any:
    if triangle.shape[-1] <= _MAX_BLOCK:
        return np.linalg.inv(triangle)  # There is nothing below the diagonal to pivot on.
    h, inverse = triangle.shape[-1] // 2, np.zeros(triangle.shape, triangle.dtype)
    first = inverse[..., :h, :h] = _invert_upper(triangle[..., :h, :h])
    last = inverse[..., h:, h:] = _invert_upper(triangle[..., h:, h:])
    inverse[..., :h, h:] = -(first @ triangle[..., :h, h:]) @ last
    return inverse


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
