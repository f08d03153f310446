"""The precision rule: results keep the input's precision, and NumPy float64 is never rounded."""

import functools
import inspect
from collections.abc import Callable
from itertools import zip_longest
from typing import Any, ParamSpec, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxreg.labels import check_columns, check_rows

P = ParamSpec("P")
T = TypeVar("T")

# GPUs would otherwise round float32 operands to TF32's ten bits.
matmul = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)
einsum = functools.partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)

_staged_under_jit = jax.jit(lambda: False)


def holds_tracer(values: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def is_traced(*values: Any) -> bool:
    """Whether a computation on these pytrees would be traced, and so cannot be inspected."""
    return holds_tracer(values) or holds_tracer(_staged_under_jit())


def captured_tracers(function: Callable[[], Any]) -> list[Any]:
    """The tracers in a function's closure. An eager `vmap` or `grad` shows in no other way."""
    return [x for x in jax.make_jaxpr(function)().consts if holds_tracer(x)]


def epsilon(x: Array) -> float:
    """The relative spacing of numbers in the precision of `x`."""
    return float(np.finfo(x.dtype).eps)


def as_float(x: ArrayLike) -> Float[Array, "..."]:
    """Convert to a floating-point array of at least single precision."""
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x.astype(float)
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def in_precision(dtype: Any, tree: T) -> T:
    """The same pytree, with its floating-point arrays in this type."""
    return cast(T, jax.tree.map(lambda x: x.astype(dtype) if x.dtype.kind == "f" else x, tree))


def in_float64(compute: Callable[[], T]) -> T:
    """Run a concrete computation with float64 available, whatever JAX's setting.

    With x64 off the results are NumPy arrays, as float64 JAX arrays would warn at every use.
    """
    if jax.enable_x64.value:
        return compute()
    with jax.enable_x64(True):
        return cast(T, jax.tree.map(_to_numpy, compute()))


def run_in(dtype: np.dtype[Any], compute: Callable[[], T]) -> T:
    """Run a concrete computation whose working precision is `dtype`."""
    return in_float64(compute) if dtype == np.float64 else compute()


def as_result(values: np.ndarray) -> Array:
    """Values from NumPy, as the kind of array that `run_in` would return."""
    is_held = values.dtype != np.float64 or jax.enable_x64.value
    return cast(Array, jax.device_put(values) if is_held else values)


def _to_numpy(leaf: Any) -> Any:
    # No process can hold the whole of a result whose rows are split among several.
    is_here = isinstance(leaf, jax.Array) and (
        leaf.is_fully_addressable or leaf.is_fully_replicated
    )
    return np.asarray(leaf)[()] if is_here else leaf


def _needs_float64(name: str, leaf: Any) -> bool:
    dtype = getattr(leaf, "dtype", None)
    if not isinstance(dtype, np.dtype):
        return False
    return dtype == np.float64 or (dtype.kind in "iu" and name in ("X", "x"))


def _as_array(name: str, value: Any) -> Any:
    """Read lists and data frames as NumPy does, and leave arrays and pytrees alone."""
    if isinstance(value, list) and name != "params":
        leaves = jax.tree.leaves(value)
        return np.asarray(value) if all(isinstance(v, int | float) for v in leaves) else value
    is_foreign = hasattr(value, "__array__") and not isinstance(value, jax.Array | np.generic)
    return np.asarray(value) if is_foreign else value


def keeps_precision(function: Callable[P, T]) -> Callable[P, T]:
    """Run a concrete call in float64 if it has float64 input or integer features (`X`, `x`)."""
    names = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        named = dict(zip(names, args, strict=False), **kwargs)
        check_rows(**named)
        check_columns(named.get("params"), named.get("X"))
        positional = [
            _as_array(name, value) for name, value in zip_longest(names[: len(args)], args)
        ]
        keywords = {name: _as_array(name, value) for name, value in kwargs.items()}
        call = functools.partial(function, *positional, **keywords)
        wide = any(
            _needs_float64(name, leaf)
            for name, value in [*zip(names, positional, strict=False), *keywords.items()]
            for leaf in jax.tree.leaves(value)
        )
        return in_float64(call) if wide and not is_traced(positional, keywords) else call()

    return wrapper
