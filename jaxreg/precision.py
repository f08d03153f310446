"""The precision rule: results keep the input's precision, and NumPy float64 is never rounded."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from itertools import zip_longest
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxreg.backend.programs import holds_tracer, is_traced, run_at_once
from jaxreg.backend.xp import astype, holds_jax
from jaxreg.errors import InputError
from jaxreg.labels import check_columns, check_rows, to_numpy

_EPSILON = {np.dtype(kind): float(np.finfo(kind).eps) for kind in (np.float32, np.float64)}
_TINY = {np.dtype(kind): float(np.finfo(kind).tiny) for kind in (np.float32, np.float64)}
# Rounding may move a measurement by this share of its column's range.
_HARMLESS_ROUNDING = 1e-3
# Within a call that runs at once, whose later steps would be compiled if they got JAX's arrays.
_is_nested = ContextVar("is_nested", default=False)


def captured_tracers(function: Callable[[], Any]) -> list[Any]:
    """The tracers in a function's closure. An eager `vmap` or `grad` shows in no other way."""
    return [x for x in jax.make_jaxpr(function)().consts if holds_tracer(x)]


def epsilon(x: Array | np.ndarray | np.floating) -> float:
    """The relative spacing of numbers in the precision of `x`."""
    return _EPSILON[x.dtype]


def tiny(x: Array | np.ndarray | np.floating) -> float:
    """The smallest number that has all of its digits in the precision of `x`."""
    return _TINY[x.dtype]


def as_float(x: ArrayLike) -> Float[Array, "..."]:
    """Convert to a floating-point array of at least single precision. NumPy's stay NumPy's."""
    array = cast(Array, x) if isinstance(x, np.ndarray | np.generic) else jnp.asarray(x)
    if array.dtype.kind in "biu":
        return array.astype(jax.dtypes.canonicalize_dtype(float))
    return array.astype(np.float32) if array.dtype.itemsize < 4 else array


def as_numpy(name: str, value: Any) -> np.ndarray:
    try:
        array = to_numpy(value)
        if array.dtype == object and not any(isinstance(x, str | bytes) for x in array.flat):
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not a rectangular array of numbers: {error}") from error
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def refuse_rounding(name: str, values: Any) -> None:
    """Refuse host values whose differences float32 would lose, as it does those of timestamps."""
    if values.dtype.itemsize < 4 or values.dtype == np.float32 or not values.ndim:
        return
    with np.errstate(all="ignore"):
        columns = np.asarray(values, float).reshape(len(values), -1)
        known: dict[str, Any] = {"axis": 0, "where": np.abs(columns) < np.finfo(np.float32).max}
        error = np.abs(columns - columns.astype(np.float32)).max(initial=0, **known)
        spread = columns.max(initial=-np.inf, **known) - columns.min(initial=np.inf, **known)
    # A spread far below even float32's rounding is the rounding of a constant.
    if (is_lost := (error > _HARMLESS_ROUNDING * spread) & (spread > 1e-6 * error)).any():
        part = f"Column {is_lost.argmax()} of {name}" if values.ndim > 1 else name
        raise InputError(
            f"{part} varies too little beside its size for float32, which this call works in. "
            "Subtract an origin first, or turn on float64 with jax.enable_x64."
        )


def in_precision[T](dtype: Any, tree: T) -> T:
    """The same pytree, with its floating-point arrays in this type."""
    return cast(T, jax.tree.map(lambda x: astype(x, dtype) if x.dtype.kind == "f" else x, tree))


def in_float64[T](compute: Callable[[], T]) -> T:
    """Run a concrete computation with float64 available, whatever JAX's setting.

    With x64 off the results are NumPy arrays, as float64 JAX arrays would warn at every use.
    """
    if jax.enable_x64.value:
        return compute()
    with jax.enable_x64(True):
        return cast(T, jax.tree.map(_to_numpy, compute()))


def run_in[T](dtype: np.dtype[Any], compute: Callable[[], T]) -> T:
    """Run a concrete computation whose working precision is `dtype`."""
    return in_float64(compute) if dtype == np.float64 else compute()


def as_result[T](values: T, dtype: Any) -> T:
    """A pytree of NumPy arrays, as the kind of array that `run_in` would return."""
    if stays_numpy(dtype):
        return cast(T, jax.tree.map(lambda x: x[()], values))
    return cast(T, jax.device_put(values))


def stays_numpy(dtype: Any) -> bool:
    """Whether results in this precision are NumPy's arrays, as JAX's would be rounded."""
    return bool(dtype == np.float64 and not jax.enable_x64.value)


def _to_numpy(leaf: Any) -> Any:
    # No process can hold the whole of a result whose rows are split among several.
    is_here = isinstance(leaf, jax.Array) and (
        leaf.is_fully_addressable or leaf.is_fully_replicated
    )
    return np.asarray(leaf)[()] if is_here else leaf


def _to_numpy_as(dtype: np.dtype[Any], leaf: Any) -> Any:
    return np.asarray(leaf, dtype) if type(leaf) is float else leaf


def _to_jax(leaf: Any) -> Any:
    is_numeric = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSUmM"
    return jnp.asarray(leaf) if is_numeric else leaf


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
    if hasattr(value, "todense"):
        raise InputError(f"{name} is sparse, but only fitting and prediction take a sparse array.")
    return as_numpy(name, value) if is_foreign else value


def keeps_precision[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Run a concrete call in float64 if it has float64 input or integer features (`X`, `x`)."""
    names = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        named = dict(zip(names, args, strict=False), **kwargs)
        check_rows(**named)
        check_columns(named.get("params"), named.get("X"))
        has_offset = getattr(named.get("params"), "has_offset", False)
        if not holds_tracer(has_offset) and np.any(has_offset):
            raise InputError(
                f"The fit was made with an offset, which {function.__name__} does not take. Add "
                "it to linear_predictor(fit.params, X), or pass fit.params to do without."
            )
        positional = [
            _as_array(name, value) for name, value in zip_longest(names[: len(args)], args)
        ]
        keywords = {name: _as_array(name, value) for name, value in kwargs.items()}
        leaves = [
            (name, leaf)
            for name, value in [*zip(names, positional, strict=False), *keywords.items()]
            for leaf in jax.tree.leaves(value)
        ]
        arguments, traced = (positional, keywords), is_traced(positional, keywords)
        wide = any(_needs_float64(name, leaf) for name, leaf in leaves)
        on_host = [(name, x) for name, x in leaves if isinstance(x, np.ndarray | np.generic)]
        if traced and not jax.enable_x64.value:
            for name, values in on_host:
                if name in ("X", "x", "y") and values.dtype.kind in "iuf":
                    refuse_rounding(name, values)
        dtype = np.dtype(np.float64 if wide and not traced else np.float32)

        def call(convert: Callable[[Any], Any]) -> T:
            positional, keywords = jax.tree.map(convert, arguments)
            return function(*positional, **keywords)

        if traced or not on_host or holds_jax(arguments):
            return run_in(dtype, functools.partial(call, _to_jax))
        at_once = functools.partial(run_at_once, call, functools.partial(_to_numpy_as, dtype))
        outer = _is_nested.set(True)
        try:
            result = run_in(dtype, at_once)
        finally:
            _is_nested.reset(outer)
        return result if _is_nested.get() else as_result(result, dtype)

    return wrapper
