"""Each model as a small description on logits, which is all that the solvers know of it.

Logits have shape (n, K), where K is 1 except for softmax. `loss_and_gradient`, which runs on every
pass over the data, takes them transposed: the compiler vectorises along the last axis only.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg.maths.links import nan_unless, over_classes, sigmoid, softmax
from jaxreg.maths.losses import is_class, logistic_loss, squared_loss
from jaxreg.precision import matmul

Logits = Float[Array, "n K"]
Transposed = Float[Array, "K n"]
PerRow = Float[Array, " n"]


class _Family(ABC):
    @abstractmethod
    def loss_and_gradient(self, z: Transposed, y: PerRow) -> tuple[PerRow, Transposed]: ...

    def gradient(self, z: Logits, y: PerRow) -> Logits:
        return self.loss_and_gradient(z.T, y)[1].T


class _OneLogit(_Family):
    num_logits: ClassVar[int] = 1
    num_free: ClassVar[int] = 1

    def expand(self, free: Array) -> Array:
        return free

    def contract(self, full: Array) -> Array:
        return full


@dataclass(frozen=True)
class Gaussian(_OneLogit):
    """Least squares."""

    quadratic: ClassVar[bool] = True

    def mean(self, z: Logits) -> Logits:
        return z

    def loss_and_gradient(self, z: Transposed, y: PerRow) -> tuple[PerRow, Transposed]:
        return squared_loss(z[0], y), (z[0] - y)[None]

    def curvature(self, z: Logits) -> Logits:
        return jnp.ones(z.shape, z.dtype)

    def accepts(self, y: PerRow) -> Bool[Array, " n"]:
        return jnp.isfinite(y)

    def best_constant(self, y: PerRow, weights: PerRow) -> Float[Array, " K"]:
        """The logits that fit best with no features, for weights that sum to 1."""
        return (weights * y).sum()[None]


@dataclass(frozen=True)
class Bernoulli(_OneLogit):
    """Binary logistic regression."""

    quadratic: ClassVar[bool] = False

    def mean(self, z: Logits) -> Logits:
        return sigmoid(z)

    def loss_and_gradient(self, z: Transposed, y: PerRow) -> tuple[PerRow, Transposed]:
        """The gradient is p - y, in a form that keeps its digits when p is nearly y."""
        # Ending in a choice also makes the compiler work out the whole loss in one loop.
        losses = jnp.where(self.accepts(y), logistic_loss(z[0], y), jnp.nan)
        return losses, ((1 - y) * sigmoid(z[0]) - y * sigmoid(-z[0]))[None]

    def curvature(self, z: Logits) -> Logits:
        return (sigmoid(z[:, 0]) * sigmoid(-z[:, 0]))[:, None]

    def hessians(self, z: Transposed) -> Float[Array, "1 n"]:
        return self.curvature(z.T).T

    def accepts(self, y: PerRow) -> Bool[Array, " n"]:
        return (y == 0) | (y == 1)

    def best_constant(self, y: PerRow, weights: PerRow) -> Float[Array, " K"]:
        """The log-odds of the events, which is infinite if a class is absent."""
        return (jnp.log((weights * y).sum()) - jnp.log((weights * (1 - y)).sum()))[None]

    def margins(self, z: Logits, y: PerRow) -> Logits:
        """How far each row's logit favours its own label."""
        return (2 * y[:, None] - 1) * z


@dataclass(frozen=True)
class Categorical(_Family):
    """Softmax regression.

    Adding a constant to all K logits changes nothing, so there are K - 1 free directions. An L1
    penalty tells such shifts apart, and takes all K: `reduced` is then False.
    """

    num_logits: int
    reduced: bool = True
    quadratic: ClassVar[bool] = False

    @property
    def num_free(self) -> int:
        return self.num_logits - self.reduced

    def expand(self, free: Array) -> Array:
        """From K - 1 free values on the last axis to K that sum to zero, keeping their norm."""
        return matmul(free, self._contrasts(free).T) if self.reduced else free

    def contract(self, full: Array) -> Array:
        """The transpose of `expand`, and its inverse up to a common shift."""
        return matmul(full, self._contrasts(full)) if self.reduced else full

    def mean(self, z: Logits) -> Logits:
        return softmax(z)

    def loss_and_gradient(self, z: Transposed, y: PerRow) -> tuple[PerRow, Transposed]:
        """`softmax_loss` and p - onehot(y), from one set of exponentials.

        Summing the other classes apart from the observed one keeps the digits of its 1 - p.
        """
        observed, gap = is_class(y, self.num_logits, axis=0), z - over_classes(jnp.maximum, z, 0)
        powers = jnp.where(observed, 0, jnp.exp(gap))
        others = over_classes(jnp.add, powers, 0)
        own = over_classes(jnp.add, jnp.where(observed, gap, 0), 0)
        loss = (jnp.log1p(others + (jnp.exp(own) - 1)) - own)[0] * nan_unless(self.accepts(y), z)
        return loss, jnp.where(observed, -others, powers) * (1 / (others + jnp.exp(own)))

    def curvature(self, z: Logits) -> Logits:
        """The Hessian's diagonal, p(1 - p). Off the diagonal it is -p_j p_k."""
        p = softmax(z)
        leads = p > 0.75
        return p * jnp.where(leads, over_classes(jnp.add, jnp.where(leads, 0, p), -1), 1 - p)

    def hessians(self, z: Transposed) -> Float[Array, "entries n"]:
        """The upper triangle of each row's Hessian in the free directions, for a few classes.

        It is the sum over pairs of classes of p_j p_k times the square of their difference.
        """
        p, classes = softmax(z, axis=0), np.triu_indices(self.num_logits, 1)
        differences = jnp.subtract(*(self._contrasts(z)[each] for each in classes)).T
        left, right = np.triu_indices(self.num_free)
        products = jnp.stack([p[j] * p[k] for j, k in zip(*classes, strict=True)])
        return matmul(differences[left] * differences[right], products)

    def accepts(self, y: PerRow) -> Bool[Array, " n"]:
        return (y >= 0) & (y < self.num_logits) & (y == jnp.floor(y))

    def best_constant(self, y: PerRow, weights: PerRow) -> Float[Array, " K"]:
        """The logarithms of the class shares, which are infinite for absent classes."""
        return jnp.log(jnp.where(is_class(y, self.num_logits), weights[:, None], 0).sum(0))

    def margins(self, z: Logits, y: PerRow) -> Logits:
        """How far each row's own class leads each class."""
        return jnp.where(is_class(y, self.num_logits), z, 0).sum(-1, keepdims=True) - z

    def _contrasts(self, like: Array) -> Float[Array, "K K-1"]:
        """Helmert's orthonormal basis: column k compares class k with the classes before it."""
        k = np.arange(1, self.num_logits)
        classes = np.arange(self.num_logits)[:, None]
        return jnp.asarray(((classes < k) - k * (classes == k)) / np.sqrt(k * (k + 1)), like.dtype)


Family = Gaussian | Bernoulli | Categorical
