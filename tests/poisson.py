"""A family that jaxreg does not ship, to show that one class is all that a new model needs."""

from dataclasses import dataclass

import numpy as np

from jaxreg.backend import xp
from jaxreg.maths.families import OneLogit


@dataclass(frozen=True)
class Poisson(OneLogit):
    rule = "counts must not be negative."

    def accepts(self, y):
        return xp.isfinite(y) & (y >= 0)

    def mean(self, z):
        return xp.exp(z)

    def best_constant(self, y, weights):
        return xp.log((weights * y).sum())[None]

    def loss(self, z, y):
        """Half the deviance."""
        return xp.exp(z) - y - y * (z - xp.log(xp.where(y > 0, y, 1)))

    def derivatives(self, z, y):
        return xp.exp(z) - y, xp.exp(z)

    def margins(self, change, y):
        return xp.where(y[:, None] == 0, -change, -abs(change))


def simulate_counts(seed=0, n=60, p=3):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    return X, rng.poisson(np.exp(1 + X @ rng.normal(size=p) / (2 * np.sqrt(p)))).astype(float)
