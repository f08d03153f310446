"""Turning what a user passes into arrays of one precision."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxreg.backend import xp
from jaxreg.backend.programs import holds_tracer
from jaxreg.backend.xp import is_jax
from jaxreg.design.compressed import Compressed, stored
from jaxreg.design.mesh import gathered, is_sharded
from jaxreg.errors import InputError
from jaxreg.precision import as_numpy, refuse_rounding

Numbers = Array | np.ndarray
Features = Numbers | Compressed
_MEASUREMENTS = ("X", "y", "offset", "candidates")


def is_sparse(value: Any) -> bool:
    return hasattr(value, "tocsr") or hasattr(value, "todense") or isinstance(value, Compressed)


def as_numbers(name: str, value: Any) -> Numbers:
    """An array of real numbers, on the host or the device as it was given."""
    if is_jax(value) or (
        type(value) is np.ndarray and value.dtype.kind in "biuf" and value.dtype.isnative
    ):
        array: Numbers = value
    elif isinstance(value, np.ma.MaskedArray):
        array = np.ma.filled(value.astype(np.result_type(value, np.float32)), np.nan)
    elif is_sparse(value):
        raise InputError(f"{name} is sparse, but must be a dense array.")
    elif isinstance(value, list | tuple) and holds_tracer(value):
        array = jnp.asarray(value)
    else:
        array = as_numpy(name, value)
    if not (array.dtype.kind in "biuf" or jnp.issubdtype(array.dtype, jnp.floating)):
        raise InputError(
            f"{name} must hold real numbers, but has type {array.dtype}. Encode text, categories "
            "and dates as numbers, or let jaxreg.formula do it."
        )
    return array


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


def cast(name: str, array: Numbers, dtype: np.dtype[Any], to_host: bool = False) -> Numbers:
    """Convert a host array now, as JAX would narrow it first. Device arrays convert in the fit."""
    if is_jax(array):
        if not to_host:
            return array
        array = gathered(array)
    if array.dtype == dtype:
        return array
    try:
        with np.errstate(over="raise", under="raise" if name == "weights" else "ignore"):
            result = np.asarray(array, dtype)
    except FloatingPointError:
        raise InputError(
            f"{name} has values outside the range of {dtype}. Rescale it, or work in float64."
        ) from None
    if name in _MEASUREMENTS and dtype == np.float32:
        refuse_rounding(name, array)
    return result


def cast_features(X: Features, dtype: np.dtype[Any]) -> Features:
    if not isinstance(X, Compressed):
        return cast("X", X, dtype)
    values: Any = cast("X's entries", X.values, dtype)
    if values.itemsize < X.values.itemsize and not is_jax(values):
        refuse_rounding("X", X.take(xp.arange(min(len(X), 2**22 // X.shape[1] + 1), values, int)))
    return X if values is X.values else replace(X, values=values)


def runs_at_once(X: Features, traced: bool) -> bool:
    return not (traced or is_jax(stored(X)))
