"""Least squares."""

from dataclasses import dataclass

from jaxtyping import Array, Bool, Float

from jaxreg.backend import xp
from jaxreg.maths.families.family import Logits, OneLogit, PerRow


@dataclass(frozen=True)
class Gaussian(OneLogit):
    has_constant_curvature = has_identity_link = has_dispersion = True
    can_separate = False

    def accepts(self, y: PerRow) -> Bool[Array, " n"]:
        return xp.isfinite(y)

    def mean(self, z: Logits) -> Logits:
        return z

    def best_constant(self, y: PerRow, weights: PerRow) -> Float[Array, " K"]:
        return (weights * y).sum()[None]

    def loss(self, z: Array, y: Array) -> Array:
        return (z - y) ** 2 / 2

    def derivatives(self, z: Array, y: Array) -> tuple[Array, Array]:
        return z - y, xp.ones(z.shape, z)
