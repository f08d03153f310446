"""The arrays' namespace. `xp.exp(z)` is JAX's function if `z` is a JAX array, and else NumPy's.

Code that serves both must allow for NumPy: `+=` writes in place, `.astype` copies, an index must be
in range, and float32 widens beside integer arrays and NumPy's float64 scalars.
"""

import builtins  # The functions below take the names of some.
import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

Function = Callable[..., Array]

inf, nan = math.inf, math.nan

# Asking whether something is a JAX array takes as long as a small sum, so these are not asked.
_PLAIN = frozenset(
    {np.ndarray, np.float64, np.float32, np.bool_, np.int32, np.int64, float, int, bool, type(None)}
)


def is_jax(x: Any) -> bool:
    return type(x) not in _PLAIN and isinstance(x, jax.Array)


def holds_jax(tree: Any) -> bool:
    for x in tree if isinstance(tree, tuple | list) else (tree,):
        if type(x) not in _PLAIN and builtins.any(map(is_jax, jax.tree.leaves(x))):
            return True
    return False


def either(for_numpy: Callable[..., Any], for_jax: Callable[..., Any]) -> Function:
    """One function from two. The arrays among its positional arguments choose."""

    def call(*arguments: Any, **options: Any) -> Any:
        for x in arguments:
            if type(x) not in _PLAIN and holds_jax(x):
                return for_jax(*arguments, **options)
        return for_numpy(*arguments, **options)

    return call


def __getattr__(name: str) -> Function:
    """Any function that the two libraries share."""
    if name.startswith("_"):
        raise AttributeError(name)
    function = globals()[name] = either(getattr(np, name), getattr(jnp, name))
    return function


def _library(like: Any) -> Any:
    return jnp if is_jax(like) else np


def full(shape: Any, value: Any, like: Any, dtype: Any = None) -> Array:
    """A new array in the library of `like`, and by default of its type.

    One number is a NumPy scalar, whose arithmetic is ten times as fast as an array's.
    """
    if is_jax(like):
        return jnp.full(shape, value, dtype or like.dtype)
    array: Any = np.empty(shape, dtype or like.dtype)
    array[...] = value
    return cast(Array, array[()])


def zeros(shape: Any, like: Any, dtype: Any = None) -> Array:
    if is_jax(like):
        return jnp.zeros(shape, dtype or like.dtype)
    return cast(Array, np.zeros(shape, dtype or like.dtype)[()])


def ones(shape: Any, like: Any, dtype: Any = None) -> Array:
    return full(shape, 1, like, dtype)


def eye(size: int, like: Any, dtype: Any = None) -> Array:
    return cast(Array, _library(like).eye(size, dtype=dtype or like.dtype))


def arange(size: int, like: Any, dtype: Any = None) -> Array:
    return cast(Array, _library(like).arange(size, dtype=dtype or like.dtype))


def constant(values: Any, like: Any, dtype: Any = None) -> Array:
    if is_jax(like):
        return jnp.asarray(values, dtype or like.dtype)
    return cast(Array, np.asarray(values, dtype or like.dtype)[()])


def astype(x: Any, dtype: Any) -> Array:
    """`x.astype(dtype)`, which copies nothing that already has the type."""
    return cast(Array, x.astype(dtype) if x.dtype != dtype or is_jax(x) else x)


def stop_gradient[T](tree: T) -> T:
    return lax.stop_gradient(tree) if holds_jax(tree) else tree


class custom_jvp[T](jax.custom_jvp[T]):  # noqa: N801
    """`jax.custom_jvp`, which NumPy arrays go straight through."""

    def __call__(self, *arguments: Any, **options: Any) -> T:
        plain: Callable[..., T] = self.__wrapped__  # type: ignore[attr-defined]
        return (super().__call__ if builtins.any(map(is_jax, arguments)) else plain)(
            *arguments, **options
        )


def _set_at(x: np.ndarray, index: Any, values: Any) -> np.ndarray:
    x = x.copy()
    x[index] = values
    return x


def _apply_at(operation: np.ufunc, x: np.ndarray, index: Any, values: Any) -> np.ndarray:
    x = x.copy()
    operation.at(x, index, values)
    return x


def _prepend(value: float, x: np.ndarray, axis: int = 0) -> np.ndarray:
    if axis:
        border = np.full((len(x), 1, *x.shape[2:]), value, x.dtype)
        return np.concatenate([border, x], axis)
    longer = np.empty((len(x) + 1, *x.shape[1:]), x.dtype)
    longer[0], longer[1:] = value, x
    return longer


def _stack(arrays: Any, axis: int = 0) -> np.ndarray:
    return np.stack(arrays, axis) if axis else np.array(arrays)


def _diag(x: np.ndarray) -> np.ndarray:
    if x.ndim > 1:
        return x.diagonal()
    matrix = np.zeros((len(x), len(x)), x.dtype)
    matrix.flat[:: len(x) + 1] = x
    return matrix


def _norm(x: np.ndarray, axis: int | None = None) -> Any:
    return np.sqrt(np.add.reduce(x * x, axis))


def _prepend_in_jax(value: float, x: Array, axis: int = 0) -> Array:
    widths = [(int(each == axis), 0, 0) for each in range(x.ndim)]
    return lax.pad(x, jnp.asarray(value, x.dtype), widths)


def _row_major_in_jax(matrix: Array) -> Array:
    """The compiler would fold a transpose into the product beside it, which halves its speed.

    Only a flat array pins the order.
    """
    if 1 in matrix.shape:
        return matrix
    return cast(Array, lax.optimization_barrier(matrix.ravel())).reshape(matrix.shape)


def _log1p_by_series(x: Array) -> Array:
    """ln(1 + x) from the series of artanh, which the compiler vectorises as it does not `log1p`."""
    # Halving 1 + x when it is above the root of 2 keeps s small, and the series short.
    halved = x > 0.414
    s, series = jnp.where(halved, x - 1, x) / (x + jnp.where(halved, 3, 2).astype(x.dtype)), 0 * x
    for power in range(19 if x.dtype == jnp.float64 else 9, 1, -2):
        series = (series + 1 / power) * (s * s)
    return 2 * (s + s * series) + halved.astype(x.dtype) * math.log(2)


def _largest(x: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(-x, kind="stable")[:count].astype(np.int32)


def _segment_sum(values: np.ndarray, segments: np.ndarray, count: int) -> np.ndarray:
    """Each run of rows in one segment is summed first, as `add.at` is slow."""
    starts = np.flatnonzero(_prepend(True, segments[1:] != segments[:-1]))
    totals = np.zeros((count, *values.shape[1:]), values.dtype)
    np.add.at(totals, segments[starts], np.add.reduceat(values, starts))
    return totals


# GPUs would otherwise round float32 operands to TF32's ten bits.
matmul = either(np.matmul, partial(jnp.matmul, precision=lax.Precision.HIGHEST))
einsum = either(
    partial(np.einsum, optimize=True), partial(jnp.einsum, precision=lax.Precision.HIGHEST)
)
# NumPy's own versions of these take longer to read their arguments than to do a small job.
stack, diag = either(_stack, jnp.stack), either(_diag, jnp.diag)
norm = either(_norm, jnp.linalg.norm)
rsqrt = either(lambda x: 1 / np.sqrt(x), lax.rsqrt)
log1p_up_to_one = either(np.log1p, _log1p_by_series)
# A copy of an array, with some entries set, raised or added to.
set_at = either(_set_at, lambda x, index, values: jnp.asarray(x).at[index].set(values))
max_at = either(
    partial(_apply_at, np.maximum), lambda x, index, values: jnp.asarray(x).at[index].max(values)
)
add_at = either(
    partial(_apply_at, np.add), lambda x, index, values: jnp.asarray(x).at[index].add(values)
)
# An array with one more entry, row or column in front.
prepend = either(_prepend, _prepend_in_jax)
row_major = either(np.ascontiguousarray, _row_major_in_jax)
# The positions of the largest few. XLA's CPU kernel for this is fast in float32 only.
largest = either(_largest, lambda x, count: lax.top_k(x.astype(jnp.float32), count)[1])
cummin = either(np.minimum.accumulate, lax.cummin)
segment_sum = either(_segment_sum, jax.ops.segment_sum)
# The positions of at most so many true flags. JAX pads them with zeros.
first_true = either(
    lambda flags, count: np.flatnonzero(flags)[:count],
    lambda flags, count: jnp.flatnonzero(flags, size=count),
)
