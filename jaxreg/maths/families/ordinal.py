"""The ordinal logit, or proportional odds model."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg.backend import xp
from jaxreg.maths.families.bernoulli import Bernoulli
from jaxreg.maths.families.categorical import Categorical
from jaxreg.maths.families.family import Logits, PerRow, Transposed
from jaxreg.maths.families.grouped import Grouped, Pairs, Run
from jaxreg.maths.links import plain_sigmoid
from jaxreg.precision import epsilon, tiny

# The loss of cut points that are out of order. Infinity would spoil a weight of 0.
_WALL = 1e25
_WIDE = 40
# A gap's row is this much longer and its weight less, to keep it out of the columns' means.
_STRETCH = 2.0**12
# NumPy writes out a design of up to this many entries.
_WRITTEN_ENTRIES = 2**18


@dataclass(frozen=True)
class Ordinal(Grouped):
    """An observation's rows are the log-odds of lying above the cut below y, and the cut above.

    Its loss is a logistic loss of each, less log(1 - exp(-gap)) for the gap between them. The
    first and last classes have one cut, and hold it twice. The intercept is minus the first cut,
    and a column for each of the others gives its distance from that.
    """

    size: int

    name = "ordinal"
    runs = (Run(2),)
    has_bounds = True

    @property
    def num_cuts(self) -> int:
        return self.size - 1

    @property
    def rule(self) -> str:
        return f"labels must be whole numbers from 0 to {self.size - 1}, in the classes' order."

    def accepts(self, y: PerRow) -> Bool[Array, " n"]:
        return Categorical(self.size).accepts(y)

    def long_rows(
        self, X: Array, y: PerRow, offset: PerRow | None, weights: Array | None
    ) -> tuple[Any, PerRow, Any]:
        known = xp.where(self.accepts(y), y, 0).astype(np.int32)
        cuts = xp.stack([xp.maximum(known - 1, 0), xp.minimum(known, self.size - 2)], axis=1)
        pairs = Pairs(xp.eye(self.num_cuts, X)[:, 1:], cuts.ravel(), X)
        is_kept = not xp.holds_jax((X, y)) and pairs.size > _WRITTEN_ENTRIES
        offset = None if offset is None else xp.repeat(offset, 2)
        return pairs if is_kept else pairs.written_out(), xp.repeat(y, 2), offset

    def to_user(self, theta: Array) -> Array:
        first, cuts = theta[:1], self.num_cuts
        return xp.concatenate([-first, -(first + theta[1:cuts]), theta[cuts:]])

    def from_user(self, flat: Array) -> Array:
        first, cuts = flat[:1], self.num_cuts
        return xp.concatenate([-first, first - flat[1:cuts], flat[cuts:]])

    def best_constant(self, y: PerRow, weights: PerRow) -> Float[Array, " cuts"]:
        """The first rows of theta, from the cumulative shares. NaN if a class is absent."""
        shares = xp.exp(Categorical(self.size).best_constant(y[::2], weights[::2]))
        cuts = xp.log(shares.cumsum()[:-1] / shares[::-1].cumsum()[::-1][1:])
        return xp.where((shares > 0).all(), self.from_user(cuts), xp.nan)

    def _parts(self, z: PerRow, y: PerRow) -> tuple[Array, Array, Array, Array]:
        """The logits and their binary labels, each (2, n); which have a gap; and the gap."""
        z, y = xp.stack([z[::2], z[1::2]]), y[::2]
        labels = xp.stack([y > 0, y == self.size - 1]).astype(z.dtype)
        return z, labels, labels[0] > labels[1], z[0] - z[1]

    def loss_and_gradient(self, z: Transposed, y: PerRow) -> tuple[PerRow, Transposed]:
        both, labels, is_inner, gap = self._parts(z[0], y)
        losses, slopes = Bernoulli().loss_and_gradient(both[None], labels)
        # NumPy is slow to choose at random. So the end classes get a gap too wide to matter.
        inner = is_inner.astype(z.dtype)
        gap, copies = gap * inner + _WIDE * (1 - inner), 1 + inner
        kept = -xp.expm1(-xp.where(gap > 0, gap, 1))
        loss = xp.where(gap > 0, (losses[0] + losses[1]) * (copies / 2) - xp.log(kept), _WALL)
        push = 2 * inner * xp.exp(-abs(gap)) / kept
        slopes = xp.stack([copies * slopes[0, 0] - push, copies * slopes[0, 1] + push], axis=1)
        return xp.repeat(loss, 2), slopes.reshape(1, -1)

    def _curvatures(self, z: PerRow, y: PerRow) -> tuple[Array, Array]:
        """Those of the two logistic losses, (n, 2), and the root of the gap's."""
        both, labels, is_inner, gap = self._parts(z, y)
        slopes, curvatures = Bernoulli().derivatives(both, labels)
        # Far on the wrong side, a row's curvature underflows while it still pulls.
        curvatures = xp.maximum(curvatures, epsilon(z) * abs(slopes))
        gap = xp.where(is_inner & (gap > 0), gap, 1)
        of_gap = xp.where(is_inner, xp.exp(-gap / 2) / -xp.expm1(-gap), 0)
        return xp.where(is_inner[None], curvatures, curvatures / 2).T, of_gap

    def gradient_and_hessians(self, z: Transposed, y: PerRow) -> tuple[Transposed, Transposed]:
        """The second leaves out the gap, which a shift of both logits does not change."""
        return self.loss_and_gradient(z, y)[1], 2 * self._curvatures(z[0], y)[0].reshape(1, -1)

    def curved_rows(self, Z: Array, z: PerRow, y: PerRow) -> list[tuple[Array, Array]]:
        (pairs,), (curvatures, of_gap) = self.split(Z), self._curvatures(z, y)
        gaps = (pairs[:, :1] - pairs[:, 1:]) * (_STRETCH * of_gap)[:, None, None]
        slight = xp.full((len(pairs), 1), _STRETCH**-2, z)
        return [(xp.concatenate([pairs, gaps], 1), xp.concatenate([curvatures, slight], 1))]

    def curved_pairs(
        self, pairs: Pairs, z: PerRow, y: PerRow, weights: PerRow
    ) -> tuple[PerRow, Array, Array]:
        """The observations of a class share their gap's row."""
        (curvatures, of_gap), table, weights = self._curvatures(z, y), pairs.table, 2 * weights
        totals = xp.bincount(pairs.cuts[::2], weights[::2] * of_gap**2, len(table)).astype(z.dtype)
        slight = xp.full(len(table), _STRETCH**-2 * weights.mean() + tiny(z), z)
        gaps = (table - xp.roll(table, -1, 0)) * xp.sqrt(totals / slight)[:, None]
        return weights * curvatures.ravel(), gaps, slight

    def curvature_change(self, z: Logits, y: PerRow, change: Logits) -> Logits:
        """The logarithm of the gap's curvature has the slope coth(gap / 2) < 1 + 2 / gap."""
        both, _, is_inner, gap = self._parts(z[:, 0], y)
        moves, _, _, widening = self._parts(change[:, 0], y)
        least = xp.minimum(gap, gap + widening)
        of_gap = xp.where(
            least > 0, abs(widening) * (1 + 2 / xp.where(least > 0, least, 1)), xp.inf
        )
        # A row that is fitted to the last digit has no curvature left to change.
        moves = xp.where(plain_sigmoid(-abs(both)) > 0, abs(moves), 0).max(0)
        return xp.repeat(xp.maximum(moves, xp.where(is_inner, of_gap, 0)), 2)[:, None]

    def margins(self, change: Logits, y: PerRow) -> Logits:
        moves, labels, _, _ = self._parts(change[:, 0], y)
        return xp.where(labels > 0, moves, -moves).T.reshape(-1, 1)


def class_probabilities(z: Float[Array, "..."], cuts: Float[Array, "... cuts"]) -> Array:
    """Differences of sigmoids, as products that keep their digits in both tails."""
    one = xp.ones((*z.shape, 1), z)
    above = xp.concatenate([one, plain_sigmoid(z[..., None] - cuts)], -1)
    below = xp.concatenate([plain_sigmoid(cuts - z[..., None]), one], -1)
    ends = xp.ones((*cuts.shape[:-1], 1), cuts)
    kept = xp.concatenate([ends, -xp.expm1(cuts[..., :-1] - cuts[..., 1:]), ends], -1)
    return above * below * kept
