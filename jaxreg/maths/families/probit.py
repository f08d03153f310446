"""Probit regression: the probability of a 1 is the normal distribution function of the logit."""

import math

import numpy as np
from jaxtyping import Array, Float

from jaxreg.backend import xp
from jaxreg.maths.families.binomial import Link, Terms
from jaxreg.maths.families.family import Logits, PerRow
from jaxreg.maths.special import special

_ROOT_HALF, _LOG_ROOT_TWO_PI = math.sqrt(0.5), math.log(2 * math.pi) / 2
_erfc, _ndtri = special("erfc"), special("ndtri")


class Probit(Link):
    def mean(self, z: Logits) -> Logits:
        return _erfc(-_ROOT_HALF * z) / 2

    def best_constant(self, y: PerRow, weights: PerRow) -> Float[Array, " K"]:
        ones, zeros = (weights * y).sum(), (weights * (1 - y)).sum()
        rarer = _ndtri(xp.minimum(ones, zeros) / (ones + zeros))
        return xp.where(ones < zeros, rarer, -rarer)[None]

    def outcomes(self, z: Array) -> tuple[Terms, Terms]:
        is_positive = z > 0
        likelier, rarer = _by_side(xp.where(is_positive, z, -z))
        pairs = list(zip(likelier, rarer, strict=True))
        zero = Terms(*(xp.where(is_positive, b, a) for a, b in pairs))
        one = Terms(*(xp.where(is_positive, a, b) for a, b in pairs))
        return zero, one._replace(slope=-one.slope)

    def steepness(self, z: Array, y: Array, reach: Array) -> Array:
        return 1 + xp.maximum(xp.where(y == 1, z, xp.where(y == 0, -z, abs(z))) + reach, 0)


def _by_side(a: Array) -> tuple[Terms, Terms]:
    """The terms of the likelier outcome and of the rarer at |z| = a, with unsigned slopes."""
    tail, log_density = _erfc(_ROOT_HALF * a) / 2, -a * a / 2 - _LOG_ROOT_TWO_PI
    density = xp.exp(log_density)
    slope = density / (1 - tail)

    # The rarer one's slope exceeds a by about 1 / a. Far out, a subtraction would lose that, and
    # Laplace's continued fraction has converged.
    is_far = a > (20 if a.dtype == np.float64 else 5)
    fraction = far = xp.where(is_far, a, 1)
    for k in range(7, 1, -1):
        fraction = far + k / fraction
    excess = xp.where(is_far, 1 / fraction, density / xp.where(is_far, 1, tail) - a)
    hazard = a + excess
    return (
        Terms(-xp.log1p(-tail), slope, slope * (a + slope)),
        Terms(xp.log(hazard) - log_density, hazard, hazard * excess),
    )
