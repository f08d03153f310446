"""Functions that run on NumPy whenever they are concrete, even if their arrays are JAX's.

Metrics and tail probabilities are little arithmetic on arrays of ever-changing length. Compiling
them would take a thousand times as long as running them, and XLA sorts slowly on a CPU.
"""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend.programs import is_traced, run_at_once, run_compiled
from jaxreg.backend.xp import is_jax
from jaxreg.errors import InputError
from jaxreg.labels import check_columns, check_rows
from jaxreg.models.arrays import as_numbers
from jaxreg.precision import refuse_rounding

type Values = Any
"""A NumPy array or a JAX one."""

_STATIC = ("average", "bins", "num_classes", "strategy")
_MEASUREMENTS = {"X", "y", "predicted", "score", "values"}


def on_host[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Pass ``function`` arrays of one library and, Booleans aside, of one floating-point type.

    A concrete call computes in NumPy's float64, and answers in the caller's precision and library.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        check_rows(**bound.arguments)
        check_columns(bound.arguments.get("inference"), bound.arguments.get("X"))
        given = {k: _read(k, v) for k, v in bound.arguments.items() if k not in _STATIC}
        options = tuple((k, v) for k, v in bound.arguments.items() if k in _STATIC)
        leaves, structure = jax.tree.flatten(given)
        if not is_traced(leaves):
            wide = jax.tree.unflatten(structure, [_convert(np, x, np.float64) for x in leaves])
            return _as_given(run_at_once(function, **wide, **dict(options)), leaves)
        dtype = jax.dtypes.canonicalize_dtype(_precision(leaves))
        for name in _MEASUREMENTS & given.keys():
            if dtype == np.float32 and isinstance(given[name], np.ndarray):
                refuse_rounding(name, given[name])
        # JAX would narrow the host's integers before they were converted.
        given = jax.tree.map(lambda x: x if is_jax(x) else _convert(np, x, dtype), given)
        # An option that cannot be static is for the function to refuse.
        if not all(isinstance(v, Hashable) and not is_jax(v) for _, v in options):
            return _in_jax(given, function, options, dtype)
        return cast(T, run_compiled(_in_jax, given, body=function, options=options, dtype=dtype))

    return wrapper


def _in_jax[T](given: dict[str, Any], body: Callable[..., T], options: Any, dtype: Any) -> T:
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        return body(**jax.tree.map(lambda x: _convert(jnp, x, dtype), given), **dict(options))


def _read(name: str, value: Any) -> Any:
    """Read lists and data frames as arrays of numbers, and leave pytrees alone."""
    is_sequence = type(value) in (list, tuple, range, str)
    if is_jax(value) or not (is_sequence or hasattr(value, "__array__")):
        return value
    return as_numbers(name, value)


def _convert(library: Any, x: Any, dtype: Any) -> Values:
    is_boolean = getattr(x, "dtype", None) == np.bool_
    return library.asarray(x, dtype=None if is_boolean else dtype)


def _precision(leaves: list[Any]) -> Any:
    """The widest floating-point type given, at least single. Python's numbers have no say."""
    sizes = [
        x.dtype.itemsize
        for x in leaves
        if hasattr(x, "dtype")
        and (x.dtype.kind == "f" or jnp.issubdtype(x.dtype, jnp.floating))
        and not getattr(x, "weak_type", False)
    ]
    if sizes:
        return np.float64 if max(sizes) >= 8 else np.float32
    from_jax = any(map(is_jax, leaves))
    return jax.dtypes.canonicalize_dtype(np.float64) if from_jax else np.float64


def _as_given[T](result: T, leaves: list[Any]) -> T:
    dtype = _precision(leaves)
    from_jax = any(map(is_jax, leaves))
    to_jax = from_jax and jax.dtypes.canonicalize_dtype(dtype) == dtype

    result = jax.tree.map(lambda x: _convert(np, x, dtype)[()], result)
    return cast(T, jax.device_put(result)) if to_jax else result


def nan_unless(holds: Values, complaint: Callable[[], str]) -> Values:
    """Refuse a concrete failure. Under a trace, give a factor of NaN for it, and otherwise 1."""
    if is_jax(holds):
        return jnp.where(holds, 1.0, jnp.nan)
    if not np.all(holds):
        raise InputError(complaint())
    return 1.0
