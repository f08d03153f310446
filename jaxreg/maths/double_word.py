"""Numbers held as the sum of two floats, which doubles the precision of sums and products."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array


class DoubleWord(NamedTuple):
    """The number `high + low`, where `low` holds what `high` has no room for."""

    high: Array
    low: Array

    def plus(self, other: "DoubleWord") -> "DoubleWord":
        # Knuth's two-sum recovers the rounding error of an addition exactly.
        high = self.high + other.high
        part = high - self.high
        error = (self.high - (high - part)) + (other.high - part)
        return DoubleWord(high, error + (self.low + other.low))

    def times(self, factor: Array) -> "DoubleWord":
        # Products of halves are exact, so a compiler may fuse them with additions and do no harm.
        (a, b), (c, d) = _halves(self.high), _halves(factor)
        product = exactly(a * c).plus(exactly(a * d + b * c))
        return DoubleWord(product.high, product.low + (b * d + self.low * factor))

    def sum(self, axis: int) -> "DoubleWord":
        zero = exactly(jnp.zeros((), self.high.dtype))
        total: DoubleWord = lax.reduce(self, zero, DoubleWord.plus, (axis,))
        return total

    def normalised(self) -> "DoubleWord":
        """The same number, with `high` as near to it as one float can be."""
        return exactly(self.high).plus(exactly(self.low))


def exactly(x: Array) -> DoubleWord:
    return DoubleWord(x, jnp.zeros_like(x))


def _halves(x: Array) -> tuple[Array, Array]:
    info = np.finfo(x.dtype)
    high = lax.reduce_precision(x, info.nexp, (info.nmant + 1) // 2 - 1)
    return high, x - high
