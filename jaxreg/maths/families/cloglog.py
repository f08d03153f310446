"""The complementary log-log link: a 1 means that a Poisson count of mean exp(z) is not 0."""

from jaxtyping import Array, Float

from jaxreg.backend import xp
from jaxreg.maths.families.binomial import Link, Terms
from jaxreg.maths.families.family import Logits, PerRow
from jaxreg.maths.special import finite_exp


class Cloglog(Link):
    def mean(self, z: Logits) -> Logits:
        return -xp.expm1(-finite_exp(z))

    def best_constant(self, y: PerRow, weights: PerRow) -> Float[Array, " K"]:
        return xp.log(xp.log1p((weights * y).sum() / (weights * (1 - y)).sum()))[None]

    def outcomes(self, z: Array) -> tuple[Terms, Terms]:
        rate = finite_exp(z)
        is_low, survival = rate < 0.1, xp.exp(-rate)
        # rate / p - 1, by its series where the subtraction would lose it.
        low, high = xp.where(is_low, rate, 0), xp.where(is_low, 1, rate)
        square = low * low
        series = low / 2 + square / 12 * (1 - square / 60 * (1 - square / 42 * (1 - square / 40)))
        excess = xp.where(is_low, series, high / -xp.expm1(-high) - 1)
        loss = xp.where(is_low, xp.log1p(excess) - z, -xp.log1p(-xp.where(is_low, 0, survival)))
        slope = (1 + excess) * survival
        return Terms(rate, rate, rate), Terms(loss, -slope, slope * excess)

    def steepness(self, z: Array, y: Array, reach: Array) -> Array:
        return xp.maximum(xp.ceil(y) * finite_exp(z + reach), 1)
