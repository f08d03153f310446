"""The rows that were fitted, and the centred and scaled coordinates that they are read in."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.design.batching import rows_in_use
from jaxreg.design.block import Block, Rows, add
from jaxreg.design.compressed import Compressed, stored
from jaxreg.design.dense import CENTRE_ROWS, Dense, Reversible, harmless
from jaxreg.design.grouped import reader_for
from jaxreg.design.sparse import centre_for
from jaxreg.design.sums import gram
from jaxreg.models.program import Spec
from jaxreg.models.schemes import Targets
from jaxreg.solvers.standardisation import (
    column_extents,
    harmless_offset,
    masked,
    nearest_zero,
    offset_level,
    power_of_two,
    value_range,
)


class Sample(NamedTuple):
    """Rows in memory. The weights are those that were fitted: frequencies times precisions."""

    X: Any  # Dense or `Compressed`.
    y: Float[Array, "n ..."]
    weights: Float[Array, " n"] | None
    offset: Float[Array, "n ..."] | None
    frequencies: Float[Array, " n"] | None

    def map(self, function: Callable[[Any], Any]) -> "Sample":
        return type(self)._make([None if part is None else function(part) for part in self])

    @property
    def first(self) -> "Sample":
        return self

    def reduce[T](self, visit: Callable[["Sample"], T], combine: Callable[[T, T], T] = add) -> T:
        return visit(self)

    @property
    def is_differentiated(self) -> bool:
        return isinstance(self, Differentiated)


class Differentiated(Sample):
    """Rows that every pass must read in a way that reverse mode can follow."""

    __slots__ = ()


class _PlainBlock(Block):
    """Its Gram matrix has no rule of its own for `vmap`."""

    __slots__ = ()

    def gram(self, weights: Float[Array, " m"]) -> Float[Array, "d d"]:
        return gram(self.Z, weights)


class Samples(Protocol):
    """The seam between inference and the data: one sample, or a stream of them."""

    @property
    def first(self) -> Sample:
        """Some of the rows, to choose coordinates by."""

    def reduce[T](self, visit: Callable[[Sample], T], combine: Callable[[T, T], T] = add) -> T:
        """One pass over all of the rows."""


class Coordinates(NamedTuple):
    """What is taken out of the data, so that sums over rows neither overflow nor lose digits."""

    # The columns are `(X - centre) * factor`.
    centre: Float[Array, " p"] | None
    factor: Float[Array, " p"] | None
    # Moves from y, or from the offset, into the intercept.
    level: Float[Array, "..."] | None
    # Those of y, if it is in the logits' units, and of the weights.
    unit: Float[Array, "..."]
    weight_unit: Float[Array, ""]


def choose_coordinates(
    sample: Sample, spec: Spec, scaled: bool, centred: bool, l2: Array | None
) -> Coordinates:
    """It takes a pass over X to have the columns `scaled`."""
    _, y, weights, offset, _ = sample
    level, unit, counts = None, xp.constant(1, y)[()], None if weights is None else weights > 0
    weight_unit = unit if weights is None else power_of_two(xp.stop_gradient(weights).max())
    if spec.family.has_identity_link:
        low, high = value_range(y if offset is None else y - offset, counts)
        level, unit = nearest_zero(low, high), power_of_two(xp.maximum(high, -low))
    elif offset is not None:
        level = -offset_level(offset, counts)
    centre = _centre(sample) if spec.intercept and centred else None
    coordinates = Coordinates(centre, None, level if spec.intercept else None, unit, weight_unit)
    if not scaled:
        return coordinates
    rows = standardised(sample, coordinates._replace(centre=None), spec)
    extents = column_extents(rows)[int(spec.intercept) :]
    extents = extents if l2 is None else xp.maximum(extents, xp.sqrt(l2))
    # A value that is not finite leaves NaN here.
    return coordinates._replace(factor=1 / power_of_two(extents))


def _centre(sample: Sample) -> Float[Array, " p"]:
    X, in_use = sample.X, rows_in_use(stored(sample.X), sample.weights)
    if X.dtype != sample.y.dtype:
        rows = np.arange(len(X)) if in_use is None else np.flatnonzero(in_use)
        X, in_use = X[rows[:: len(rows) // CENTRE_ROWS + 1] if len(rows) else [0]], None
        X = X.astype(sample.y.dtype)
    return centre_for(X, in_use, matrix_free=False)


def standardised(
    sample: Sample, coordinates: Coordinates, spec: Spec, is_shared: bool = True
) -> Dense:
    """The rows of all the separate fits. Those without weight read as zeros.

    Under `vmap`, a batch with one X reads each block once if it `is_shared`.
    """
    (X, y, weights, offset, _), (centre, factor, level, unit, weight_unit) = sample, coordinates
    if (family := spec.family).has_identity_link:
        y, offset = y if offset is None else y - offset, None
        y = (y if level is None else y - level[None]) / unit[None]
    elif offset is not None:
        offset = (offset if level is None else offset + level[None]).reshape(len(y), -1)
    if X.dtype != y.dtype and factor is None and (centre is None or not centre.any()):
        factor = xp.ones(X.shape[1], y)  # Some arithmetic must widen each block as it is read.
    # A derivative by a weight of 0 needs the values in its row.
    lenient = is_shared and sample.is_differentiated
    rows = reader_for(family, X, False)
    layout = (centre, factor, spec.intercept, family.num_free**2)
    if weights is None:
        return rows(X, y, weight_unit, offset, None, *layout, lenient=lenient)

    read = weights > 0
    in_use: Any = read
    if not xp.is_jax(y) or (is_shared and not isinstance(X, Compressed)):
        in_use = rows_in_use(*xp.stop_gradient((stored(X), weights)))
    if factor is not None and xp.is_jax(X) and is_shared:
        # One member's bad row must not reach the others.
        in_use = in_use & xp.isfinite(X).all(1)
    if lenient:
        read = read | has_valid_values(sample, spec)
    y, offset = masked(read, y, 0), None if offset is None else masked(read, offset, 0)
    if lenient:
        y = harmless(y, False)
        offset = None if offset is None else harmless_offset(family, offset, y, False)
    return rows(X, y, weights / weight_unit, offset, in_use, *layout, lenient=lenient)


def over_blocks[T](
    coordinates: Coordinates, spec: Spec, visit: Callable[[Block], T], sample: Sample
) -> T:
    """The sum of `visit` over blocks of the standardised rows."""
    rows = standardised(sample, coordinates, spec)
    if not sample.is_differentiated:
        return rows.reduce(visit)
    reversible: Rows = rows if isinstance(sample.X, Compressed) else Reversible(rows)
    return reversible.reduce(lambda block: visit(_PlainBlock(*block)))


def has_valid_values(sample: Sample, spec: Spec) -> Bool[Array, " n"]:
    """Whether each row's response and offset are in range."""
    good = spec.scheme.responses.accepts(sample.y)
    good = good if good.ndim == 1 else good.all(1)
    if sample.offset is None:
        return good
    return good & spec.family.accepts_offset(sample.offset.reshape(len(good), -1), sample.y)


def own_rows(block: Block, number: Int[Array, ""], spec: Spec) -> Block:
    """The rows as one of the separate fits sees them."""
    if not spec.has_separate_fits:
        return block
    targets = spec.scheme.targets(number, Targets(*block[1:]))
    return block._replace(**targets._asdict())
