"""What resampling, screening and tuning need of a call, beyond what a fitter reads."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxreg.backend import xp
from jaxreg.design.mesh import gathered, mesh_of
from jaxreg.errors import InputError, Status
from jaxreg.models.arrays import cast
from jaxreg.models.call import Call
from jaxreg.models.fitters import fit_call
from jaxreg.models.inputs import read_per_row
from jaxreg.models.result import Fit
from jaxreg.models.values import are_copies, require, signs_of_trials


def one_key(key: Any) -> PRNGKeyArray:
    """A typed key, from one typed or raw key."""
    if hasattr(key, "dtype") and key.dtype == np.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(jnp.asarray(key))
    if not (isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)):
        raise InputError(
            "The first argument must be a random key, such as jax.random.key(0), but its type is "
            f"{type(key).__name__}."
        )
    if key.ndim:
        raise InputError(f"key must be one key, but has shape {key.shape}. Use jax.vmap.")
    return key


def with_precisions(call: Call, var_weights: Any) -> tuple[Call, Any]:
    """The call with the product of both kinds of weight, and the frequencies alone."""
    frequencies, dtype = _inspectable(call.inputs.weights), call.spec.dtype
    if frequencies is not None:
        frequencies = frequencies.astype(dtype)
    if var_weights is None:
        return call, frequencies
    given = read_per_row("var_weights", var_weights, (call.spec.family.count(len(call.inputs.y)),))
    precisions = _inspectable(cast("var_weights", given, dtype)).astype(dtype)
    frequencies = xp.where(precisions == 0, 0, 1 if frequencies is None else frequencies)
    frequencies, precisions = frequencies.astype(dtype), xp.where(frequencies == 0, 1, precisions)
    if isinstance(precisions, np.ndarray):
        good = np.isfinite(precisions) & (precisions > 0)
        require("var_weights", precisions, good, "weights must be finite and not negative.")
    weights = xp.where(frequencies < 0, frequencies, frequencies * precisions)
    return call._replace(inputs=call.inputs._replace(weights=weights)), frequencies


def has_copies(call: Call, traced: bool) -> Any:
    """Whether the call's weights can be drawn as copies of its rows. Concrete ones must be."""
    y, weights = call.inputs.y, call.inputs.weights
    return are_copies(*signs_of_trials(y, weights, call.spec.scheme, traced), traced)


def _inspectable(values: Any) -> Any:
    """Values as NumPy holds them, unless they are traced or absent."""
    return values if values is None or isinstance(values, jax.core.Tracer) else np.asarray(values)


def fit_null(call: Call, traced: bool) -> Fit:
    """The fit that the tested columns are added to. Its aliased columns do no harm."""
    fit = fit_call(call._replace(check=False))
    if not traced and np.asarray(fit.status) != Status.OK:
        fit_call(call._replace(check=True))  # Only a checked call says what went wrong.
    return fit


def unsharded(x: Any) -> Any:
    """A whole copy of a sharded array, since every one of many fits reads every row."""
    return gathered(x) if isinstance(x, jax.Array) and not mesh_of(x).empty else x
