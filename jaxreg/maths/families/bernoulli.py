"""Binary logistic regression."""

from dataclasses import dataclass
from typing import Any

from jaxtyping import Array, Bool, Float

from jaxreg.backend import xp
from jaxreg.maths.families.family import Logits, OneLogit, PerRow, Transposed
from jaxreg.maths.links import plain_sigmoid


@dataclass(frozen=True)
class Bernoulli(OneLogit):
    allows_firth = True

    @property
    def num_classes(self) -> int:
        return 2

    @property
    def rule(self) -> str:
        return (
            "labels must be 0 or 1, or probabilities between them. Pass y == positive_label, or "
            "use fit_multiclass."
        )

    def accepts(self, y: PerRow) -> Bool[Array, " n"]:
        return (y >= 0) & (y <= 1)

    def mean(self, z: Logits) -> Logits:
        return plain_sigmoid(z)

    def best_constant(self, y: PerRow, weights: PerRow) -> Float[Array, " K"]:
        """The log-odds of the events, which is infinite if a class is absent."""
        return xp.log((weights * y).sum() / (weights * (1 - y)).sum())[None]

    def loss(self, z: Array, y: Array) -> Array:
        # Ending in a choice makes the compiler work out the whole loss in one loop.
        loss = _loss_and_gradient(z, y)[0]
        return xp.where(self.accepts(y), loss, xp.nan) if xp.is_jax(z) else loss

    def loss_and_gradient(self, z: Transposed, y: PerRow) -> tuple[PerRow, Transposed]:
        loss, gradient = _loss_and_gradient(z[0], y)
        return loss, gradient[None]

    def derivatives(self, z: Array, y: Array) -> tuple[Array, Array]:
        return _derivatives(z, y)

    def margins(self, change: Logits, y: PerRow) -> Logits:
        """A row that holds some of each class is harmed by any move."""
        y = y[:, None]
        return xp.where(y == 1, change, xp.where(y == 0, -change, -abs(change)))

    def curvature_slopes(self, z: Logits) -> tuple[Logits, Logits]:
        p, q = plain_sigmoid(z), plain_sigmoid(-z)
        return p * q * (q - p), p * q * (1 - 6 * p * q)


def _split(z: Array, y: Array) -> tuple[Array, Array, Array]:
    """The smaller of p and 1 - p, which has all its digits; the likelier label less y; p - y."""
    # The compiler would store an exponential that is used twice. One that overflows does no harm.
    smaller, excess = 1 / (1 + xp.exp(abs(z))), (0.5 + xp.copysign(0.5, z)) - y
    return smaller, excess, excess - xp.copysign(smaller, z)


@xp.custom_jvp
def _loss_and_gradient(z: Array, y: Array) -> tuple[Array, Array]:
    """`logistic_loss` for finite logits, and p - y."""
    smaller, excess, gradient = _split(z, y)
    return xp.log1p_up_to_one(smaller / (1 - smaller)) + excess * z, gradient


@xp.custom_jvp
def _derivatives(z: Array, y: Array) -> tuple[Array, Array]:
    """p - y and p(1 - p)."""
    smaller, _, gradient = _split(z, y)
    return gradient, smaller * (1 - smaller)


@_loss_and_gradient.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Any, Any]:
    (z, y), (dz, dy) = primals, tangents
    gradient, curvature = _derivatives(z, y)
    return _loss_and_gradient(z, y), (gradient * dz - z * dy, curvature * dz - dy)


@_derivatives.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Any, Any]:
    (z, y), (dz, dy) = primals, tangents
    gradient, curvature = _derivatives(z, y)
    return (gradient, curvature), (curvature * dz - dy, Bernoulli().curvature_slopes(z)[0] * dz)
