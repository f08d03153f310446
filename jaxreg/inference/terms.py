"""Passes over the rows of a measured fit, a block at a time and on each device."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend.platform import for_platform
from jaxreg.design.dense import Dense
from jaxreg.design.mesh import Axes, auto_axes, mesh_of, on_each_device
from jaxreg.inference.information import Information, Sample
from jaxreg.maths.families import Family
from jaxreg.models.program import Spec

C = TypeVar("C")

_BLOCK_ELEMENTS = 2**16


class Terms(NamedTuple):
    """A block of rows as one fit sees it. Rows without weight are zero throughout."""

    Z: Float[Array, "b d"]
    y: Float[Array, " b"]
    logits: Float[Array, "b K"]
    residuals: Float[Array, "b k"]
    frequencies: Float[Array, " b"]
    # The share of the total weight that one copy of the row has.
    share: Float[Array, " b"]


def row_axes(sample: Sample) -> Axes:
    """The axes of the mesh that `on_shards` splits the rows along. None on one device."""
    return auto_axes(mesh_of(sample.inputs.X), len(sample.inputs.X))


def on_shards(
    function: Callable[..., C], sample: Sample, information: Information, *per_row: Array
) -> C:
    """`function(sample, information, *per_row)` of each device's rows, joined on the first axis."""
    arguments = sample, information, *per_row
    if not (axes := row_axes(sample)):
        return function(*arguments)
    of_sample, of_fits = jax.tree.map(lambda _: None, (sample, information))
    inputs = of_sample.inputs._replace(X=0, y=0, weights=0, offset=0)
    dimensions = (
        of_sample._replace(fit=None, inputs=inputs, frequencies=0),
        of_fits._replace(y=1, offset=1, shares=1 if information.shares.ndim > 1 else None),
        *[0] * len(per_row),
    )
    return on_each_device(function, arguments, dimensions, axes)


def block_length(n: int, information: Information) -> int:
    """How many of n rows to take at a time, in blocks of equal length."""
    g, d, k = information.theta.shape
    longest = max(for_platform(_BLOCK_ELEMENTS) // (g * d * k * k), 4 * d * k)
    return math.ceil(n / math.ceil(n / longest))


def scan_rows(
    visit: Callable[[C, Terms, Int[Array, " b"]], tuple[C, Any]],
    start: C,
    sample: Sample,
    information: Information,
    spec: Spec,
    order: Int[Array, " n"] | None = None,
) -> tuple[C, Any]:
    """`lax.scan` over blocks of rows, taken in `order`. `visit` also gets their positions.

    The terms have a leading axis over the fits. What `visit` emits for each row is joined up.
    """
    n = len(sample.inputs.X)
    length = block_length(n, information)
    count = math.ceil(n / length)

    def step(carry: C, first: Array) -> tuple[C, Any]:
        position = first + jnp.arange(length, dtype=first.dtype)
        rows = jnp.minimum(position, n - 1)
        rows = rows if order is None else order[rows]
        return visit(carry, terms_of(rows, position < n, sample, information, spec), position)

    carry, emitted = lax.scan(step, start, length * jnp.arange(count, dtype=jnp.int32))
    return carry, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:n], emitted)


def terms_of(
    rows: Int[Array, " b"],
    exists: Bool[Array, " b"],
    sample: Sample,
    information: Information,
    spec: Spec,
) -> Terms:
    """These rows as each fit sees them, along a leading axis."""
    return jax.vmap(lambda one: _terms(sample, one, spec, rows, exists))(information)


def _terms(sample: Sample, one: Information, spec: Spec, rows: Array, exists: Array) -> Terms:
    family: Family = spec.family
    shares = jnp.where(exists, one.shares[rows] if one.shares.ndim else one.shares, 0)
    counts = shares > 0
    X = sample.inputs.X[rows].astype(spec.dtype)
    offset = None if one.offset is None else one.offset[rows]
    block = Dense(X, one.y[rows], shares, offset, counts, one.centre, None, spec.intercept).whole()
    logits = block.logits(family.expand(one.theta))
    residuals = jnp.where(counts[:, None], -family.contract(family.gradient(logits, block.y)), 0)
    frequencies = jnp.ones_like(shares) if sample.frequencies is None else sample.frequencies[rows]
    frequencies = jnp.where(counts, frequencies, 0).astype(spec.dtype)
    share = shares / jnp.where(counts, frequencies, 1)
    return Terms(block.Z, block.y, logits, residuals, frequencies, share)
