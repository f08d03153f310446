"""The rows that a metric is given: their checks, their weights and sums over them."""

import math

import numpy as np
from jaxtyping import Float

from jaxreg.backend import xp
from jaxreg.errors import InputError
from jaxreg.models.host import Values, nan_unless


class ScoredRows:
    """Checks columns of values, and hands them back with 0 in the rows of zero weight.

    Under a trace a failed check turns ``weights`` to NaN, and with them every result.
    """

    def __init__(self, y: Values, predictions: Values, weights: Values | None) -> None:
        if y.ndim == 0 or y.shape[0] == 0:
            raise InputError(f"y has shape {y.shape}, but needs at least one row.")
        given = [x for x in (y, predictions, weights) if x is not None]
        self.dtype = xp.result_type(*given, 1.0)
        self._is_unweighted = not xp.is_jax(y) and weights is None
        self.weights = xp.ones(len(y), y, self.dtype) if weights is None else weights
        _require_shape("weights", self.weights, y.shape[:1])
        self.weights = self.weights.astype(self.dtype, copy=False)
        self.counted = self.weights != 0
        if self._is_unweighted:
            return
        self.weights = self.weights * nan_unless(
            self.counted.any(), lambda: "weights are all 0, so there is nothing to measure."
        )
        usable = (self.weights >= 0) & (self.weights < xp.inf)
        self._require("weights", self.weights, usable, "finite and not negative")

    def numbers(self, name: str, values: Values, shape: tuple[int, ...]) -> Float[Values, "n ..."]:
        values = self._read(name, values, shape)
        self._require(name, values, xp.isfinite(values), "finite")
        return values

    def labels(self, name: str, values: Values, num_classes: float) -> Float[Values, " n"]:
        values = self._read(name, values, self.weights.shape)
        valid = (values >= 0) & (values < num_classes) & (values == xp.floor(values))
        last = "" if num_classes == math.inf else f" to {num_classes - 1}"
        self._require(name, values, valid, f"a class, numbered from 0{last}")
        return values

    def probabilities(self, name: str, values: Values) -> Float[Values, "n ..."]:
        """One column for class 1 of two, or one column for each class."""
        values = self._read(name, values, self.per_row(name, values))
        self._require(name, values, (values >= 0) & (values <= 1), "between 0 and 1")
        if values.ndim == 2:
            sums = values @ xp.ones(values.shape[1], values)
            # Loose enough for probabilities that were saved to a few decimals.
            whole = (abs(sums - 1) <= 0.01) | ~self.counted
            self._require(f"The sum of {name}", sums, whole, "1")
        return values

    def per_row(self, name: str, values: Values) -> tuple[int, ...]:
        """The shape that predictions should have: (n,), or (n, K) for at least two classes."""
        if values.ndim > 2 or values.shape[1:] < (2,) * (values.ndim - 1):
            raise InputError(
                f"{name} has shape {values.shape}, but needs one value per row, "
                "or one column for each of at least two classes."
            )
        return (len(self.weights), *values.shape[1:])

    def mean(self, values: Float[Values, "n ..."]) -> Float[Values, "..."]:
        """The weighted mean of values that are finite in the rows of zero weight."""
        if self._is_unweighted:
            return values.mean(0, self.dtype)
        return (_per_row(self.weights, values) * values).sum(0) / self.weights.sum()

    def _read(self, name: str, values: Values, shape: tuple[int, ...]) -> Values:
        _require_shape(name, values, shape)
        values = values.astype(self.dtype, copy=False)
        if not xp.is_jax(values) and self.counted.all():
            return values
        return xp.where(_per_row(self.counted, values), values, 0)

    def _require(self, name: str, values: Values, valid: Values, rule: str) -> None:
        def complaint() -> str:
            index = tuple(np.argwhere(~valid)[0])
            return f"{name}[{', '.join(map(str, index))}] is {values[index]:g}, but must be {rule}."

        factor = nan_unless(valid.all(), complaint)
        if xp.is_jax(factor):
            self.weights = self.weights * factor


def totals(index: Values, values: Float[Values, " n"], length: int) -> Float[Values, " length"]:
    """Sum ``values`` by ``index``, which runs from 0 to ``length`` - 1. One NaN spoils them all."""
    index = index.astype(int)
    if not xp.is_jax(values):
        return np.bincount(index, values, length)
    # Adding a million terms one by one would lose half of float32's digits.
    lanes = max(1, min(math.isqrt(len(values)), len(values) // length))
    index = index * lanes + xp.arange(len(values), index) % lanes
    sums = xp.segment_sum(values, index, length * lanes).reshape(length, lanes).sum(1)
    return sums + 0 * values.sum()


def _per_row(column: Values, values: Values) -> Values:
    return column.reshape(-1, *[1] * (values.ndim - 1))


def _require_shape(name: str, values: Values, shape: tuple[int, ...]) -> None:
    if values.shape != shape:
        raise InputError(f"{name} has shape {values.shape}, but needs shape {shape}.")
