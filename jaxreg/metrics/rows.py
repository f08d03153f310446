"""The rows that a metric is given: their checks, their weights and sums over them."""

import math

import numpy as np
from jaxtyping import Float

from jaxreg.backend import xp
from jaxreg.errors import InputError
from jaxreg.maths.losses import SUM_TOLERANCE, is_class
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

    def truth(
        self, y: Values, num_classes: float, predicted: Values | None = None
    ) -> tuple[Values, Values]:
        """Classes, and the shares of the rows that they hold: a column for each part of a row.

        Pass the `predicted` classes if `num_classes` is only a bound.
        """
        if y.ndim > 1:
            shares = self.probabilities("y", y)
            if num_classes not in (shares.shape[1], math.inf):
                raise InputError(
                    f"y has {y.shape[1]} columns, but there are {num_classes} classes."
                )
            return xp.arange(shares.shape[1], shares)[None], shares
        y = self._read("y", y, self.weights.shape)
        # A fraction among the labels of three classes is a mistake.
        is_binary = num_classes == 2 if predicted is None else predicted.max() <= 1
        is_share = (y > 0) & (y < 1) & (y.max() <= 1) & is_binary
        labels = self.labels("y", xp.where(is_share, 0, y), num_classes)[:, None]
        if not (xp.is_jax(y) or is_share.any()):
            return labels, xp.ones_like(labels)
        classes = xp.concatenate([xp.zeros_like(labels), xp.maximum(labels, 1)], axis=1)
        share = xp.where(y > 1, 1, y)
        return classes, xp.stack([1 - share, share], axis=1)

    def share_of_each(self, y: Values, num_classes: int) -> Float[Values, "n K"]:
        """The truth, with a column for each class."""
        classes, shares = self.truth(y, num_classes)
        if y.ndim > 1:
            return shares
        parts = range(shares.shape[1])
        return sum(
            xp.where(is_class(classes[:, j], num_classes), shares[:, j, None], 0) for j in parts
        )

    def share_of_ones(self, y: Values, shape: tuple[int, ...]) -> Float[Values, "n ..."]:
        """Binary labels, or probabilities of class 1."""
        y = self._read("y", y, shape)
        self._require("y", y, (y >= 0) & (y <= 1), "a class or a probability, from 0 to 1")
        return y

    def probabilities(self, name: str, values: Values) -> Float[Values, "n ..."]:
        """One column for class 1 of two, or one column for each class."""
        values = self._read(name, values, self.per_row(name, values))
        self._require(name, values, (values >= 0) & (values <= 1), "between 0 and 1")
        if values.ndim == 2:
            sums = values @ xp.ones(values.shape[1], values)
            whole = (abs(sums - 1) <= SUM_TOLERANCE) | ~self.counted
            rule = "1. Labels that are not exclusive are scored one column at a time"
            self._require(f"The sum of {name}", sums, whole, rule)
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
