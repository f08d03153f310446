"""Passes over the rows of a measured fit, a block at a time and on each device."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.backend.control import scan, vmap
from jaxreg.backend.platform import for_platform
from jaxreg.design.compressed import Compressed
from jaxreg.design.mesh import Axes, auto_axes, mesh_of, on_each_device
from jaxreg.inference.hessian import is_all
from jaxreg.inference.information import Fits, Information
from jaxreg.inference.sample import Sample, own_rows, standardised
from jaxreg.models.program import Spec

_BLOCK_ELEMENTS = 2**16


class Terms(NamedTuple):
    """A block of rows as one fit sees it. Rows without weight have no residuals and no share."""

    Z: Float[Array, "b d"]
    y: Float[Array, " b"]
    logits: Float[Array, "b K"]
    residuals: Float[Array, "b k"]
    frequencies: Float[Array, " b"]
    # The weight of one copy of the row, in the coordinates' unit.
    share: Float[Array, " b"]

    def whitened(self, root: Float[Array, "d k r"]) -> Float[Array, "b k r"]:
        """The rows in coordinates where the information is the identity."""
        return xp.matmul(self.Z, root.reshape(len(root), -1)).reshape(-1, *root.shape[1:])


def row_axes(sample: Sample) -> Axes:
    """The axes of the mesh that `on_shards` splits the rows along. None on one device."""
    return auto_axes(mesh_of(sample.X), len(sample.X)) if xp.is_jax(sample.X) else ()


def on_shards[C](
    function: Callable[..., C], sample: Sample, information: Information, *per_row: Array
) -> C:
    """`function(sample, information, *per_row)` of each device's rows, joined on the first axis."""
    arguments = sample, information, *per_row
    if not (axes := row_axes(sample)):
        return function(*arguments)
    return on_each_device(function, arguments, (0, None, *[0] * len(per_row)), axes)


def block_length(n: int, information: Information) -> int:
    """How many of n rows to take at a time, in blocks of equal length."""
    g, (d, k) = information.fits.number.size, information.fits.theta.shape[-2:]
    # NumPy takes the fits in turn, and the compiler all at once.
    elements = (
        for_platform(_BLOCK_ELEMENTS) // g if xp.is_jax(information.nobs) else _BLOCK_ELEMENTS
    )
    longest = max(elements // (d * k * k), 4 * d * k)
    return math.ceil(n / math.ceil(n / longest))


def scan_rows[T, C](
    of_fit: Callable[[Terms, Fits], T],
    visit: Callable[[C, T, Int[Array, " b"]], tuple[C, Any]],
    start: C,
    sample: Sample,
    information: Information,
    spec: Spec,
    order: Int[Array, " n"] | None = None,
) -> tuple[C, Any]:
    """Scan blocks of rows, taken in `order`. `visit` gets their `for_each_fit`, and positions.

    What it emits for each row is joined up.
    """
    n = len(sample.X)
    length = block_length(n, information)
    within = xp.arange(length, sample.y, np.int32)
    is_plain = order is None and not isinstance(sample.X, Compressed)

    def step(carry: C, first: Any) -> tuple[C, Any]:
        rows: Any
        position = within if length == n else first + within
        if is_plain and (length == n or (not xp.is_jax(first) and first + length <= n)):
            rows, exists = slice(None) if length == n else slice(first, first + length), None
        else:
            rows, exists = xp.minimum(position, n - 1), position < n
            rows = rows if order is None else order[rows]
        values = for_each_fit(of_fit, rows, exists, sample, information, spec)
        return visit(carry, values, position)

    if length == n:
        return step(start, 0)
    carry, emitted = scan(step, start, length * xp.arange(-(-n // length), within))
    return carry, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:n], emitted)


def for_each_fit[T](
    function: Callable[[Terms, Fits], T],
    rows: Int[Array, " b"] | slice,
    exists: Bool[Array, " b"] | None,
    sample: Sample,
    information: Information,
    spec: Spec,
) -> T:
    """`function` of these rows as each fit sees them, stacked along a leading axis."""
    family = spec.family
    part = sample.map(lambda x: x.take(cast(Array, rows)) if isinstance(x, Compressed) else x[rows])
    if exists is not None:
        weights = exists.astype(spec.dtype) if part.weights is None else part.weights
        part = part._replace(weights=xp.where(exists, weights, 0))
    block = standardised(part, information.coordinates, spec, False).whole()

    def of_fit(fit: Fits) -> T:
        own = own_rows(block, fit.number, spec)
        logits, counts = own.logits(family.expand(fit.theta)), own.weights > 0
        residuals = -family.contract(family.gradient(logits, own.y))
        residuals = residuals if is_all(counts) else xp.where(counts[:, None], residuals, 0)
        frequencies, share = counts.astype(spec.dtype), own.weights
        if part.frequencies is not None:
            frequencies = xp.where(counts, part.frequencies, 0)
            share = share / xp.where(counts, frequencies, 1)
        return function(Terms(own.Z, own.y, logits, residuals, frequencies, share), fit)

    if spec.has_separate_fits:
        return vmap(of_fit)(information.fits)
    values: Any = of_fit(information.fits)
    return cast(T, [x[None] for x in values] if isinstance(values, tuple) else values[None])
