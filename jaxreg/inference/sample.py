"""The rows that were fitted, and the centred and scaled coordinates that they are read in."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar

from jaxtyping import Array, Float, Int

from jaxreg.backend import xp
from jaxreg.design.batching import rows_in_use
from jaxreg.design.block import Block, add
from jaxreg.design.dense import Dense, safe_centre
from jaxreg.models.program import Spec
from jaxreg.models.schemes import Targets
from jaxreg.solvers.standardisation import (
    column_extents,
    masked,
    nearest_zero,
    power_of_two,
    value_range,
)

T = TypeVar("T")


class Sample(NamedTuple):
    """Rows in memory. The weights are those that were fitted: frequencies times precisions."""

    X: Float[Array, "n p"]
    y: Float[Array, "n ..."]
    weights: Float[Array, " n"] | None
    offset: Float[Array, "n ..."] | None
    frequencies: Float[Array, " n"] | None

    def map(self, function: Callable[[Any], Any]) -> "Sample":
        return type(self)._make([None if part is None else function(part) for part in self])

    @property
    def first(self) -> "Sample":
        return self

    def reduce(self, visit: Callable[["Sample"], T], combine: Callable[[T, T], T] = add) -> T:
        return visit(self)


class Samples(Protocol):
    """The seam between inference and the data: one sample, or a stream of them."""

    @property
    def first(self) -> Sample:
        """Some of the rows, to choose coordinates by."""

    def reduce(self, visit: Callable[[Sample], T], combine: Callable[[T, T], T] = add) -> T:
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


def choose_coordinates(sample: Sample, spec: Spec, scaled: bool, centred: bool) -> Coordinates:
    """It takes a pass over X to have the columns `scaled`."""
    X, y, weights, offset, _ = sample
    level, unit, counts = None, xp.constant(1, y)[()], None if weights is None else weights > 0
    weight_unit = unit if weights is None else power_of_two(xp.stop_gradient(weights).max())
    if spec.family.has_identity_link:
        low, high = value_range(y if offset is None else y - offset, counts)
        level, unit = nearest_zero(low, high), power_of_two(xp.maximum(high, -low))
    elif offset is not None:
        level = -nearest_zero(*value_range(offset, counts))
    centre = safe_centre(X, rows_in_use(X, weights)) if spec.intercept and centred else None
    coordinates = Coordinates(centre, None, level if spec.intercept else None, unit, weight_unit)
    if not scaled:
        return coordinates
    extents = column_extents(standardised(sample, coordinates, spec))[int(spec.intercept) :]
    # A value that is not finite leaves NaN here.
    return coordinates._replace(factor=1 / power_of_two(extents))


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
    workspace = family.num_free**2
    if weights is None:
        return Dense(X, y, weight_unit, offset, None, centre, factor, spec.intercept, workspace)
    counts = weights > 0
    in_use = rows_in_use(X, weights) if is_shared or not xp.is_jax(X) else counts
    y, offset = masked(counts, y, 0), None if offset is None else masked(counts, offset, 0)
    weights = weights / weight_unit
    rows = Dense(X, y, weights, offset, in_use, centre, factor, spec.intercept, workspace)
    if factor is None or in_use is None or not xp.is_jax(in_use):
        return rows
    # A batch shares its rows, so one member's bad row must not reach the others.
    return replace(rows, in_use=in_use & xp.isfinite(X).all(1))


def own_rows(block: Block, number: Int[Array, ""], spec: Spec) -> Block:
    """The rows as one of the separate fits sees them."""
    if not spec.has_separate_fits:
        return block
    targets = spec.scheme.targets(number, Targets(*block[1:]))
    return block._replace(**targets._asdict())
