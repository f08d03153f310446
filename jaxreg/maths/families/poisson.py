"""Poisson regression."""

from dataclasses import dataclass

import jax
from jaxtyping import Array, Bool, Float

from jaxreg.backend import xp
from jaxreg.maths.families.family import Logits, OneLogit, PerRow
from jaxreg.maths.special import finite_exp, special


@jax.tree_util.register_static
@dataclass(frozen=True)
class Poisson(OneLogit):
    """Counts whose mean is :math:`e^z`. The loss is half the deviance.

    Give the logarithm of each row's exposure as the ``offset``. Amounts that are not whole are
    fitted too, but their errors then need a robust ``cov``, as those of overdispersed counts do.

    Examples
    --------
    >>> import jaxreg
    >>> fit = jaxreg.fit_glm([[0.0], [0.0], [1.0], [1.0]], [1, 3, 4, 8], jaxreg.families.Poisson())
    >>> jaxreg.predict(fit, [[0.0], [1.0]]).round(4).tolist()
    [2.0, 6.0]
    """

    has_counts = True

    @property
    def rule(self) -> str:
        return "counts must not be negative."

    def accepts(self, y: PerRow) -> Bool[Array, " n"]:
        return xp.isfinite(y) & (y >= 0)

    def mean(self, z: Logits) -> Logits:
        return xp.exp(z)

    def best_constant(self, y: PerRow, weights: PerRow) -> Float[Array, " K"]:
        return xp.log((weights * y).sum())[None]

    def loss(self, z: Array, y: Array) -> Array:
        gap = z - xp.log(xp.where(y > 0, y, 1))
        # Near a large count, subtracting it from the mean would leave only rounding.
        is_near = (y > 0) & (abs(gap) < 1)
        surplus = xp.where(is_near, y * xp.expm1(xp.where(is_near, gap, 0)), finite_exp(z) - y)
        return surplus - y * gap

    def derivatives(self, z: Array, y: Array) -> tuple[Array, Array]:
        mean = finite_exp(z)
        return mean - y, mean

    def margins(self, change: Logits, y: PerRow) -> Logits:
        """Only a count of 0 gains for ever, as its mean falls. Any move harms the others."""
        return xp.where(y[:, None] == 0, -change, -abs(change))

    def saturated_log_likelihood(self, y: PerRow) -> PerRow:
        return y * xp.log(xp.where(y > 0, y, 1)) - y - special("gammaln")(y + 1)
