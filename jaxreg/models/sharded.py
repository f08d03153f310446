"""Checks of sharded input, made on the devices: no process may have room for all of it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg.backend.programs import run_compiled
from jaxreg.design.mesh import gathered, partitioned
from jaxreg.models.arrays import Numbers
from jaxreg.models.inputs import Inputs
from jaxreg.models.schemes import Scheme


def rows_are_valid(inputs: Inputs, scheme: Scheme) -> bool:
    """Whether the weights, and every value in the rows that have any, are in range."""
    arrays = inputs.X, inputs.y, inputs.offset, inputs.weights
    return bool(_evaluate(_rows_are_valid, *arrays, scheme=scheme))


def first_not_finite(values: Array, counts: np.ndarray) -> tuple[tuple[int, ...], float] | None:
    """The position and value of the first NaN or infinity in the rows that count."""
    found, index, row = _evaluate(_first_bad_row, values, counts)
    place = np.unravel_index(np.argmin(np.isfinite(row)), row.shape)
    return ((int(index), *map(int, place)), float(row[place])) if found else None


def largest_label(y: Numbers, weights: Numbers | None) -> int:
    return int(_evaluate(_largest_label, y, weights))


def column(X: Array, index: int) -> np.ndarray:
    values: np.ndarray = _evaluate(_column, X, index)
    return values


def _evaluate(function: Callable[..., Any], *arrays: Any, **static: Any) -> Any:
    """The results on the host, even inside a trace, and with no input rounded."""
    with jax.ensure_compile_time_eval(), jax.enable_x64(True):
        return jax.tree.map(gathered, run_compiled(_split, *arrays, function=function, **static))


def _split(*arrays: Any, function: Callable[..., Any], **static: Any) -> Any:
    return partitioned(partial(function, **static), *arrays)


def _rows_are_valid(
    X: Array, y: Array, offset: Array | None, weights: Array | None, scheme: Scheme
) -> Bool[Array, ""]:
    good, y = _is_finite(X) & _is_finite(y), y.astype(float)
    if offset is not None:
        good &= scheme.family.accepts_offset(offset.reshape(len(y), -1), y)
    accepted = scheme.responses.accepts(y)
    good &= accepted.all(tuple(range(1, accepted.ndim)))
    if weights is None:
        return good.all()
    counts = jnp.isfinite(weights) & (weights > 0)
    return ((weights == 0) | (good & counts)).all() & counts.any()


def _first_bad_row(values: Array, counts: Bool[Array, " n"]) -> tuple[Array, Array, Array]:
    bad = counts & ~_is_finite(values)
    index = bad.argmax()
    # Indexing the row would gather them all.
    return bad.any(), index, jnp.where(jnp.arange(len(bad)) == index, values.T, 0).sum(-1)


def _largest_label(y: Array, weights: Array | None) -> Float[Array, ""]:
    counts = jnp.isfinite(y) & (True if weights is None else weights > 0)
    return jnp.where(counts, y, 0).max(initial=0)


def _column(X: Array, index: Array) -> Float[Array, " n"]:
    return X[:, index]


def _is_finite(values: Array) -> Bool[Array, " n"]:
    return jnp.isfinite(values).all(tuple(range(1, values.ndim)))
