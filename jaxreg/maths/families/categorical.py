"""Softmax regression."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg.backend import xp
from jaxreg.maths.families.family import Family, Logits, PerRow, Transposed
from jaxreg.maths.links import class_max, class_sum, less_mean, plain_log_softmax, plain_softmax
from jaxreg.maths.losses import is_class, is_distribution, weighted_log


@dataclass(frozen=True)
class Categorical(Family):
    """Adding a constant to all K logits changes nothing, so there are K - 1 free directions.

    An L1 penalty tells such shifts apart, and takes all K: `reduced` is then False.

    y is a label for each row, or K probabilities. Their total, which is 1 but for rounding, scales
    the row's loss. The gradient and Newton's steps allow for it, and `hessians` does not.
    """

    size: int
    reduced: bool = True

    can_mask = True

    @property
    def num_logits(self) -> int:
        return self.size

    @property
    def num_free(self) -> int:
        return self.size - self.reduced

    @property
    def num_classes(self) -> int:
        return self.size

    @property
    def rule(self) -> str:
        return (
            f"labels must be whole numbers from 0 to {self.size - 1}. "
            "numpy.unique(y, return_inverse=True) gives such codes. Probabilities need a column "
            "for each class."
        )

    def accepts(self, y: PerRow) -> Bool[Array, " n"]:
        if y.ndim > 1:
            return is_distribution(y, 1)
        return (y >= 0) & (y < self.size) & (y == xp.floor(y))

    def accepts_offset(self, offset: Logits, y: PerRow) -> Bool[Array, " n"]:
        is_open, is_masked = xp.isfinite(offset), offset == -xp.inf
        return (is_open | (is_masked & ~_is_own(y, offset.shape[1]))).all(1) & is_open.any(1)

    def mean(self, z: Logits) -> Logits:
        return plain_softmax(z, -1)

    def best_constant(self, y: PerRow, weights: PerRow) -> Float[Array, " K"]:
        """The logarithms of the class shares, which are infinite for absent classes."""
        if y.ndim > 1:
            return xp.log(xp.matmul(weights, y))
        return xp.log(xp.where(is_class(y, self.size, axis=0), weights[None], 0).sum(1))

    def loss_and_gradient(self, z: Transposed, y: PerRow) -> tuple[PerRow, Transposed]:
        """`softmax_loss` and p - onehot(y), from one set of exponentials.

        Summing the other classes apart from the observed one keeps the digits of its 1 - p.
        """
        if y.ndim > 1:
            return _cross_entropy_and_gradient(z, xp.row_major(y.T))
        observed, gap = is_class(y, self.size, axis=0), z - class_max(z, 0)
        powers = xp.where(observed, 0, xp.exp(gap))
        others, own = class_sum(powers, 0), class_sum(xp.where(observed, gap, 0), 0)
        own_power = xp.exp(own)
        loss = xp.log1p(others + (own_power - 1)) - own
        return loss[0], xp.where(observed, -others, powers) * (1 / (others + own_power))

    def gradient_and_hessians(
        self, z: Transposed, y: PerRow
    ) -> tuple[Transposed, Float[Array, "entries n"]]:
        """A Hessian is the sum over pairs of classes of p_j p_k times their difference squared."""
        p, (first, second, squares) = plain_softmax(z, 0), _pairs_of_classes(self.size)
        products = xp.stack([p[j] * p[k] for j, k in zip(first, second, strict=True)])
        hessians = xp.matmul(xp.constant(squares, z), products)
        return self.loss_and_gradient(z, y)[1], _times_totals(hessians, y)

    def hessian_times(self, z: Transposed, y: PerRow, change: Transposed) -> Transposed:
        p = plain_softmax(z, 0)
        return _times_totals(p * less_mean(change, p, 0), y)

    def curvature(self, z: Logits, y: PerRow) -> Logits:
        """p(1 - p), where a clear leader's 1 - p is the sum of the others."""
        p = self.mean(z)
        leads = p > 0.75
        return p * xp.where(leads, class_sum(xp.where(leads, 0, p), -1), 1 - p)

    def coupling(self, z: Logits) -> Logits:
        return self.mean(z)

    def margins(self, change: Logits, y: PerRow) -> Logits:
        """How far the least favoured of each row's own classes gains on each class."""
        return xp.where(_is_own(y, self.size), change, xp.inf).min(-1, keepdims=True) - change

    def expand(self, free: Array) -> Array:
        """From K - 1 free values on the last axis to K that sum to zero, keeping their norm."""
        return xp.matmul(free, xp.constant(_helmert(self.size).T, free)) if self.reduced else free

    def contract(self, full: Array) -> Array:
        """The transpose of `expand`, and its inverse up to a common shift."""
        return xp.matmul(full, xp.constant(_helmert(self.size), full)) if self.reduced else full

    def in_directions(self, reduced: bool) -> Self:
        return replace(self, reduced=reduced)


def _is_own(y: Array, size: int) -> Bool[Array, "n K"]:
    return y > 0 if y.ndim > 1 else is_class(y, size)


def _cross_entropy_and_gradient(z: Transposed, y: Transposed) -> tuple[PerRow, Transposed]:
    """A clear leader's residual is minus the sum of the others', which keeps its digits."""
    p = plain_softmax(z, 0)
    residuals, leads = class_sum(y, 0) * p - y, p > 0.75
    gradient = xp.where(leads, -class_sum(xp.where(leads, 0, residuals), 0), residuals)
    return -class_sum(weighted_log(y, plain_log_softmax(z, 0)), 0)[0], gradient


def _times_totals(values: Float[Array, "m n"], y: Array) -> Float[Array, "m n"]:
    return values * y.sum(1)[None] if y.ndim > 1 else values


@lru_cache(8)
def _helmert(size: int) -> Float[np.ndarray, "K K-1"]:
    """Helmert's orthonormal basis: column k compares class k with the classes before it."""
    k, classes = np.arange(1, size), np.arange(size)[:, None]
    return np.asarray(((classes < k) - k * (classes == k)) / np.sqrt(k * (k + 1)))


@lru_cache(8)
def _pairs_of_classes(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each pair, and the upper triangle of the outer square of its difference."""
    (first, second), (left, right) = np.triu_indices(size, 1), np.triu_indices(size - 1)
    differences = (_helmert(size)[first] - _helmert(size)[second]).T
    return first, second, differences[left] * differences[right]
