"""Binary logistic regression."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg.backend import xp
from jaxreg.maths.families.family import Logits, OneLogit, PerRow
from jaxreg.maths.links import exp_of_minus_abs, plain_sigmoid


@dataclass(frozen=True)
class Bernoulli(OneLogit):
    allows_firth = True

    @property
    def num_classes(self) -> int:
        return 2

    @property
    def rule(self) -> str:
        return "labels must be 0 or 1. Pass y == positive_label, or use fit_multiclass."

    def accepts(self, y: PerRow) -> Bool[Array, " n"]:
        return (y == 0) | (y == 1)

    def mean(self, z: Logits) -> Logits:
        return plain_sigmoid(z)

    def best_constant(self, y: PerRow, weights: PerRow) -> Float[Array, " K"]:
        """The log-odds of the events, which is infinite if a class is absent."""
        return (xp.log((weights * y).sum()) - xp.log((weights * (1 - y)).sum()))[None]

    def loss(self, z: Array, y: Array) -> Array:
        # Ending in a choice makes the compiler work out the whole loss in one loop.
        return xp.where(self.accepts(y), _loss(z, y), xp.nan) if xp.is_jax(z) else _loss(z, y)

    def derivatives(self, z: Array, y: Array) -> tuple[Array, Array]:
        return _derivatives(z, y)

    def margins(self, change: Logits, y: PerRow) -> Logits:
        return (2 * y[:, None] - 1) * change

    def curvature_slopes(self, z: Logits) -> tuple[Logits, Logits]:
        p, q = plain_sigmoid(z), plain_sigmoid(-z)
        return p * q * (q - p), p * q * (1 - 6 * p * q)


@xp.custom_jvp
def _loss(z: Array, y: Array) -> Array:
    """`logistic_loss` for finite logits, from one exponential."""
    return xp.log1p_up_to_one(exp_of_minus_abs(z)) + (xp.maximum(z, 0) - y * z)


@xp.custom_jvp
def _derivatives(z: Array, y: Array) -> tuple[Array, Array]:
    """p - y and p(1 - p), through the smaller of p and 1 - p, which has all of its digits."""
    # The compiler would store an exponential that is used twice. One that overflows does no harm.
    with np.errstate(over="ignore"):
        smaller, likelier = 1 / (1 + xp.exp(abs(z))), (z > 0).astype(z.dtype)
    return (likelier - y) + (1 - 2 * likelier) * smaller, smaller * (1 - smaller)


@_loss.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (z, y), (dz, dy) = primals, tangents
    return _loss(z, y), _derivatives(z, y)[0] * dz - z * dy


@_derivatives.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Any, Any]:
    (z, y), (dz, dy) = primals, tangents
    gradient, curvature = _derivatives(z, y)
    return (gradient, curvature), (curvature * dz - dy, Bernoulli().curvature_slopes(z)[0] * dz)
