"""Numbers held as the sum of two floats, which doubles the precision of sums and products."""

from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jaxtyping import Array

from jaxreg.backend import xp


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
        if xp.is_jax(self.high):
            zero = exactly(xp.zeros((), self.high))
            total: DoubleWord = lax.reduce(self, zero, DoubleWord.plus, (axis,))
            return total
        # Adding and removing a large number rounds the terms to a grid, on which they sum exactly.
        terms = xp.astype(self.high, np.float64)
        large = 4 * abs(terms).sum(axis, keepdims=True)
        on_grid = (terms + large) - large
        exact, rest = on_grid.sum(axis), (terms - on_grid + self.low).sum(axis)
        high = xp.astype(exact, self.high.dtype)
        return DoubleWord(high, xp.astype(exact - high + rest, high.dtype))

    def normalised(self) -> "DoubleWord":
        """The same number, with `high` as near to it as one float can be."""
        return exactly(self.high).plus(exactly(self.low))


def exactly(x: Array) -> DoubleWord:
    return DoubleWord(x, xp.zeros(x.shape, x))


def add_double_words(a: tuple[DoubleWord, ...], b: tuple[DoubleWord, ...]) -> Any:
    return tuple(map(DoubleWord.plus, a, b, strict=False))


def _halves(x: Array) -> tuple[Array, Array]:
    info = np.finfo(x.dtype)
    kept = (info.nmant + 1) // 2 - 1
    if xp.is_jax(x):
        high = lax.reduce_precision(x, info.nexp, kept)
    else:
        # Veltkamp's split, which a compiler could spoil by fusing the product with the difference.
        stretched = x * (2.0 ** (info.nmant - kept) + 1)
        high = stretched - (stretched - x)
    return high, x - high
