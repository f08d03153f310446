"""Reading a call's arguments: their shapes, their types and the precision to work in."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxreg.design.borrowed import ALIGNMENT, can_borrow
from jaxreg.design.compressed import Compressed, stored
from jaxreg.design.mesh import is_sharded
from jaxreg.errors import InputError
from jaxreg.maths.losses import Params
from jaxreg.precision import holds_tracer

Numbers = Array | np.ndarray
Features = Numbers | Compressed

LARGE_BYTES = 2**22
DEFAULT_TOL = {np.dtype(np.float32): 1e-3, np.dtype(np.float64): 1e-6}


class Inputs(NamedTuple):
    """The numeric arguments of a fit, with checked shapes and unchecked values."""

    X: Any
    y: Any
    weights: Any
    offset: Any
    l1: Any
    l2: Any
    init: Params | None
    tol: Any
    max_steps: Any


def is_sparse(value: Any) -> bool:
    return hasattr(value, "tocsr") or hasattr(value, "todense") or isinstance(value, Compressed)


def as_numbers(name: str, value: Any) -> Numbers:
    """An array of real numbers, on the host or the device as it was given."""
    if isinstance(value, jax.Array):
        array: Numbers = value
    elif isinstance(value, np.ma.MaskedArray):
        array = np.ma.filled(value.astype(np.result_type(value, np.float32)), np.nan)
    elif is_sparse(value):
        hint = " Only fitting and prediction take a sparse X." if name == "X" else ""
        raise InputError(f"{name} is sparse, but must be a dense array.{hint}")
    elif isinstance(value, list | tuple) and holds_tracer(value):
        array = jnp.asarray(value)
    else:
        array = _as_numpy(name, value)
    if not (array.dtype.kind in "biuf" or jnp.issubdtype(array.dtype, jnp.floating)):
        raise InputError(
            f"{name} must hold real numbers, but has type {array.dtype}. Encode text, categories "
            "and dates as numbers, or let jaxreg.formula do it."
        )
    return array


def _as_numpy(name: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
        if array.dtype == object and not any(isinstance(x, str | bytes) for x in array.flat):
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not a rectangular array of numbers: {error}") from error
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def working_dtype(traced: bool, X: Features, *others: Numbers) -> np.dtype[Any]:
    """float64 for integer features or any float64 array, else float32. A trace follows JAX."""
    is_wide = X.dtype.kind in "iu" or (X.dtype.kind == "b" and isinstance(stored(X), np.ndarray))
    is_wide |= X.dtype.kind == "b" and jax.enable_x64.value
    is_wide |= any(a.dtype.kind == "f" and a.dtype.itemsize >= 8 for a in (X, *others))
    return np.dtype(np.float64 if is_wide and (jax.enable_x64.value or not traced) else np.float32)


def exact_responses(y: Numbers) -> Numbers:
    """y, as float64 if it holds integers that float32 would round, such as timestamps.

    Only its type is of use, so the extremes of a sharded y stand in for it.
    """
    if y.dtype.kind not in "iu" or isinstance(y, jax.core.Tracer):
        return y
    if is_sharded(y):
        with jax.ensure_compile_time_eval(), jax.enable_x64(True):
            y = np.array([y.min(), y.max()])
    wide = np.asarray(y, np.float64)
    return wide if np.abs(wide).max(initial=0) > 2**24 else y


def cast(name: str, array: Numbers, dtype: np.dtype[Any]) -> Numbers:
    """Convert a host array now, as JAX would narrow it first. Device arrays convert in the fit."""
    if isinstance(array, jax.Array):
        return array
    is_large = array.nbytes > LARGE_BYTES
    if array.dtype == dtype and not is_large:
        return array
    try:
        with np.errstate(over="raise", under="raise" if name == "weights" else "ignore"):
            return _aligned(array, dtype) if is_large else np.asarray(array, dtype)
    except FloatingPointError:
        raise InputError(
            f"{name} has values outside the range of {dtype}. Rescale it, or work in float64."
        ) from None


def cast_features(X: Features, dtype: np.dtype[Any]) -> Features:
    values: Any = cast("X", stored(X), dtype)
    return replace(X, values=values) if isinstance(X, Compressed) else values


def _aligned(array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """The array as JAX can use it in place. JAX's own copy would take several times as long."""
    if array.dtype == dtype and array.flags.c_contiguous and array.ctypes.data % ALIGNMENT == 0:
        return array
    copy = aligned_zeros(array.shape, dtype)
    copy[...] = array
    return copy


def aligned_zeros(shape: tuple[int, ...], dtype: Any = float) -> np.ndarray:
    """Zeros in memory that JAX can use without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, offset=-memory.ctypes.data % ALIGNMENT)


def round_up(size: int, steps: int) -> int:
    """The next of `steps` sizes per doubling. Arrays padded to it share compiled programs."""
    step = max(2 ** (size - 1).bit_length() // (2 * steps), 1)
    return -(-size // step) * step


def read_features(X: Any) -> Numbers:
    array = as_numbers("X", X)
    if array.ndim != 2:
        hint = " For one feature, pass X[:, None]." if array.ndim == 1 else ""
        raise InputError(f"X must have shape (rows, columns), but has shape {array.shape}.{hint}")
    return array


def read_per_row(name: str, value: Any, shape: tuple[int, ...]) -> Numbers:
    """An array of this shape. A single column may stand for a vector, and nothing is broadcast."""
    array = as_numbers(name, value)
    if array.shape == (*shape, 1) and len(shape) == 1:
        return array.squeeze(1)
    if array.shape != shape:
        raise InputError(
            f"{name} has shape {array.shape}, but needs shape {shape}, as X has {shape[0]} rows."
        )
    return array


def read_scalar(name: str, value: Any) -> Numbers:
    array = as_numbers(name, value)
    if array.shape:
        raise InputError(f"{name} must be one number, but has shape {array.shape}.")
    return array


def read_penalty(name: str, value: Any, p: int) -> Numbers:
    penalty = as_numbers(name, value)
    if penalty.shape not in ((), (p,)):
        raise InputError(
            f"{name} must be one number, or one for each of the {p} columns, but has shape "
            f"{penalty.shape}. To try several penalties, use fit_path or jax.vmap."
        )
    return penalty


def read_options(
    X: Features,
    y: Numbers,
    outputs: tuple[int, ...],
    dtype: np.dtype[Any],
    may_borrow: bool = False,
    **options: Any,
) -> Inputs:
    """Check the options' shapes, for a model whose logits have shape `(n, *outputs)`.

    If the caller `may_borrow`, an X that allows it is left as it is.
    """
    (n, p), tol, init = X.shape, options["tol"], options["init"]
    if n == 0:
        raise InputError("X has no rows, so there is nothing to fit.")

    def per_row(name: str, shape: tuple[int, ...]) -> Numbers | None:
        value = options[name]
        return None if value is None else cast(name, read_per_row(name, value, shape), dtype)

    def per_column(name: str) -> Numbers | None:
        value = options.get(name)
        return None if value is None else cast(name, read_penalty(name, value, p), dtype)

    return Inputs(
        X=X if may_borrow and can_borrow(X, dtype) else cast_features(X, dtype),
        y=cast("y", y, dtype),
        weights=per_row("weights", (n,)),
        offset=per_row("offset", (n, *outputs)),
        l1=_unless_zero(per_column("l1")),
        l2=per_column("l2"),
        init=None if init is None else _read_init(init, (p, *outputs), dtype),
        tol=None if tol is None else cast("tol", read_scalar("tol", tol), dtype),
        max_steps=None if options["max_steps"] is None else _read_steps(options["max_steps"]),
    )


def _unless_zero(l1: Numbers | None) -> Numbers | None:
    """None for an L1 penalty that is known to be zero, which leaves the objective smooth."""
    return l1 if holds_tracer(l1) or (l1 is not None and np.any(np.asarray(l1))) else None


def _read_init(init: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Params:
    if not (hasattr(init, "coef") and hasattr(init, "intercept")):
        raise InputError(f"init must be a Params or a Fit, but is a {type(init).__name__}.")
    coef, intercept = as_numbers("init", init.coef), as_numbers("init", init.intercept)
    if coef.shape != shape or intercept.shape not in ((), shape[1:]):
        raise InputError(
            f"init has coef of shape {coef.shape} and intercept of shape {intercept.shape}, "
            f"but they need shapes {shape} and {shape[1:]}."
        )
    return Params(*(cast("init", part, dtype) for part in (coef, intercept)))  # type: ignore[arg-type]


def _read_steps(max_steps: Any) -> Numbers:
    steps = read_scalar("max_steps", max_steps)
    if steps.dtype.kind not in "iu":
        raise InputError(f"max_steps must be an int, but is {max_steps!r}.")
    return steps if isinstance(steps, jax.Array) else np.asarray(min(steps, 2**30), np.int32)
