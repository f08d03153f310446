"""The conditional logit: which rows of a group were chosen, given how many."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg.backend import xp
from jaxreg.backend.control import scan, when
from jaxreg.maths.families.family import Logits, PerRow, Transposed
from jaxreg.maths.families.grouped import Grouped, Run
from jaxreg.maths.links import class_max, plain_log_sigmoid, plain_sigmoid, plain_softmax
from jaxreg.precision import epsilon

# A column for each group, as both libraries are fast along the last axis.
Groups = Float[Array, "size groups"]

UNAVAILABLE = -1
# The logit of what cannot happen. Minus infinity would leave NaN in derivatives.
_NEVER = -1e30


@dataclass(frozen=True)
class Conditional(Grouped):
    """y is 1 for a chosen row, 0 for another, and `UNAVAILABLE` for one that was not on offer."""

    runs: tuple[Run, ...]

    name = "conditional"

    def count(self, length: int) -> int:
        return sum(length // size if groups is None else groups for size, groups, _ in self.runs)

    def accepts(self, y: PerRow) -> Bool[Array, " n"]:
        return (y == 1) | (y == 0) | (y == UNAVAILABLE)

    def long_rows(
        self, X: Array, y: PerRow, offset: PerRow | None, weights: Array | None
    ) -> tuple[Any, PerRow, Any]:
        """Each row less an origin from its group, so that what is constant there is exactly 0.

        A group that had no choice to make says nothing, and reads as zeros too.
        """
        if offset is not None:
            is_masked = offset == -xp.inf
            y = xp.where(
                is_masked & (y == 0), UNAVAILABLE, xp.where(is_masked & (y == 1), xp.nan, y)
            )

        def of_run(run: Run, y: Array, X: Array, *offsets: Array) -> list[Array]:
            is_chosen = y == 1
            is_idle = ~(class_max(is_chosen, 1) & class_max(y == 0, 1))
            y = xp.where(is_idle & self.accepts(y), UNAVAILABLE, y)
            is_open = (y != UNAVAILABLE)[..., None]

            def less(x: Array, origin: Array) -> Array:
                x = x - origin
                x = x if not xp.is_jax(is_open) and is_open.all() else xp.where(is_open, x, 0)
                return x.reshape(y.size, x.shape[2])

            # An origin that is far from the rows in doubt would round their differences away.
            row = is_chosen.argmax(1) if run.events == 1 else _central(X, is_open)
            row = row.astype("int32") + run.size * xp.arange(len(y), y, "int32")
            origin = X.reshape(y.size, X.shape[2]).take(row, 0)[:, None]
            shifts = [less(x, _largest(x, is_open, is_chosen.sum(1) - 1)) for x in offsets]
            return [y.ravel(), less(X, origin), *shifts]

        y, Z, *rest = self.by_run(of_run, y, X, *([] if offset is None else [offset[:, None]]))
        counts = y != UNAVAILABLE
        counts = counts if weights is None else counts & self.repeated(weights > 0)
        return _without_rounding(Z, X, counts), y, rest[0][:, 0] if rest else None

    def best_constant(self, y: PerRow, weights: PerRow) -> Float[Array, " K"]:
        raise NotImplementedError("An intercept would cancel.")

    def loss_and_gradient(self, z: Transposed, y: PerRow) -> tuple[PerRow, Transposed]:
        def of_run(run: Run, z: Array, y: Array) -> tuple[Array, Array]:
            z, y = _by_columns(z, y)
            loss, slopes = _one_event(z, y) if run.events == 1 else _several(z, y, run.events)
            return xp.repeat(loss, run.size), (run.size * slopes).T.ravel()

        losses, slopes = self.by_run(of_run, z[0], y)
        return losses, slopes[None]

    def gradient_and_hessians(self, z: Transposed, y: PerRow) -> tuple[Transposed, Transposed]:
        """A slope is the row's chance less y, so it gives the variance of being chosen."""
        slopes = self.loss_and_gradient(z, y)[1]
        variances = self.by_run(lambda run, s: (s * (1 - s / run.size)).ravel(), abs(slopes[0]))
        return slopes, variances[None]

    def curved_rows(self, Z: Array, z: PerRow, y: PerRow) -> list[tuple[Array, Array]]:
        """The Hessian is the covariance of the chosen rows' sum."""

        def of_run(run: Run, Z: Array, z: Array, y: Array) -> tuple[Array, Array]:
            z, y = _by_columns(z, y)
            if run.events > 1:
                return _innovations(Z, z, y, run.events)
            # Far on the wrong side, a row's curvature underflows while it still pulls.
            p = plain_softmax(z, 0)
            weights = xp.where(y == 1, xp.maximum(p, epsilon(p)), xp.where(y == 0, p, 0))
            return Z - xp.matmul(xp.row_major(p.T)[:, None], Z), weights.T

        return list(map(of_run, self.runs, *map(self.split, (Z, z, y)), strict=True))

    def curvature_change(self, z: Logits, y: PerRow, change: Logits) -> Logits:
        """The most that the log-odds of two choices move, among the rows that are in doubt."""
        counts = self.curvature(z, y)[:, 0] > 0

        def of_run(run: Run, change: Array, counts: Array) -> Array:
            change = xp.row_major(xp.where(counts, change, 0).T)
            return xp.repeat(run.events * (change.max(0) - change.min(0)), run.size)

        return self.by_run(of_run, change[:, 0], counts)[:, None]  # type: ignore[no-any-return]

    def margins(self, change: Logits, y: PerRow) -> Logits:
        """How far a chosen row gains on all the others, and all the chosen ones on another."""

        def of_run(run: Run, change: Array, y: Array) -> Array:
            least = xp.where(y == 1, change, xp.inf).min(1, keepdims=True)
            most = xp.where(y == 0, change, -xp.inf).max(1, keepdims=True)
            margins = xp.where(y == 1, change - most, least - change)
            return xp.where((y == UNAVAILABLE) | xp.isinf(margins), 0, margins).ravel()

        return self.by_run(of_run, change[:, 0], y)[:, None]  # type: ignore[no-any-return]


def _largest(x: Array, is_open: Array, place: Array) -> Float[Array, "groups 1 p"]:
    """Each group's open value that has `place` others above it."""
    ordered = xp.sort(xp.where(is_open, -xp.stop_gradient(x), xp.inf), axis=1)
    return -xp.take_along_axis(ordered, xp.maximum(place, 0)[:, None, None], axis=1)


def _central(X: Array, is_open: Array) -> Array:
    """Each group's row nearest the medians, which themselves would hide a collinear column."""
    gaps = abs(xp.stop_gradient(X) - _largest(X, is_open, is_open.sum((1, 2)) // 2))
    unit = xp.where(is_open & (gaps > 0), gaps, xp.inf).min(1, keepdims=True)
    distance = xp.minimum((gaps / unit).max(2, initial=0), -_NEVER)
    return xp.where(is_open[..., 0], distance, xp.inf).argmin(1)


def _without_rounding(Z: Array, X: Array, counts: Bool[Array, " n"]) -> Array:
    """Zeros for a column whose differences Z are all within float64's rounding of X."""
    if X.dtype != np.float64:
        return Z

    def is_rounding(rows: slice, share: float) -> Array:
        among: dict[str, Any] = {"where": counts[rows, None], "initial": 0}
        change, size = (
            xp.maximum(x.max(0, **among), -x.min(0, **among))
            for x in xp.stop_gradient((Z[rows], X[rows]))
        )
        return change < share * size

    # A few rows clear most columns.
    in_doubt = is_rounding(slice(None, None, len(X) // 256 | 1), 1e-6)
    is_lost = when(in_doubt.any(), lambda: is_rounding(slice(None), 5e-14), in_doubt)
    if not xp.is_jax(is_lost) and not is_lost.any():
        return Z
    return Z - xp.stop_gradient(xp.where(is_lost[None], Z, 0))


def _by_columns(z: Array, y: Array) -> tuple[Groups, Groups]:
    return xp.row_major(xp.where(y == UNAVAILABLE, _NEVER, z).T), xp.row_major(y.T)


def _one_event(z: Groups, y: Groups) -> tuple[Array, Groups]:
    """Softmax's loss and slopes. Summing the others apart keeps the digits of the chosen 1 - p."""
    chosen, gap = (y == 1).astype(z.dtype), z - xp.stop_gradient(z).max(0, keepdims=True)
    powers = xp.exp(gap) * (1 - chosen)
    others, own, events = powers.sum(0), (gap * chosen).sum(0), chosen.sum(0)
    own_power = xp.exp(own)
    loss = events * (xp.log1p(others + (own_power - 1)) - own)
    return loss, (powers - chosen * others[None]) * (events / (others + own_power))[None]


def _decisions(z: Groups, y: Groups, most: int) -> tuple[Array, Array]:
    """Draw the chosen rows one at a time, from the last row to the first.

    For row j and r rows still to draw: the log-odds of taking it, and the chance of being there.
    Each has the shape (size, most + 1, groups).
    """
    left = xp.arange(most + 1, z)[:, None]

    def forward(bars: Array, z: Array) -> tuple[Array, Array]:
        # A bar is log B(r) - log B(r - 1). Unlike log B, it keeps its digits beside a far row.
        odds = z[None] - bars
        is_over = odds > 0
        excess = xp.log1p(xp.exp(xp.where(is_over, -odds, odds)))
        clipped = xp.where(is_over[:-1], bars[:-1], xp.where(is_over[1:], z[None], bars[1:]))
        return xp.concatenate([bars[:1], clipped + (excess[1:] - excess[:-1])]), odds

    def backward(chance: Array, odds: Array) -> tuple[Array, Array]:
        taken = chance * plain_sigmoid(odds)
        moved = xp.concatenate([taken[1:], xp.zeros_like(taken[:1])])
        return chance * plain_sigmoid(-odds) + moved, chance

    odds = scan(forward, xp.where(left == 0, xp.full_like(z[:1], -_NEVER), _NEVER), z)[1]
    start = (left == (y == 1).sum(0, keepdims=True, dtype=z.dtype)).astype(z.dtype)
    return odds, scan(backward, start, odds[::-1])[1][::-1]


def _on_path(y: Groups, most: int) -> Bool[Array, "size most groups"]:
    """Where the observed draw went."""
    left = (y == 1).cumsum(0, dtype=y.dtype)[:, None] == xp.arange(most + 1, y)[None, :, None]
    return left & (y != UNAVAILABLE)[:, None]


def _several(z: Groups, y: Groups, most: int) -> tuple[Array, Groups]:
    """The exact likelihood is a product of binary decisions."""
    odds, chance = _decisions(z, y, most)
    right = xp.where((y == 1)[:, None], odds, -odds)
    loss = -plain_log_sigmoid(xp.where(_on_path(y, most), right, 0).sum(1))
    wrong = (chance * plain_sigmoid(-right)).sum(1)
    return xp.where(y == UNAVAILABLE, 0, loss).sum(0), xp.where(y == 1, -wrong, wrong)


def _innovations(Z: Array, z: Groups, y: Groups, most: int) -> tuple[Array, Array]:
    """How far each decision moves the expected sum. These are uncorrelated, so variances add."""
    odds, chance = _decisions(z, y, most)
    take, leave = plain_sigmoid(odds), plain_sigmoid(-odds)

    def forward(means: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        x, take, leave = row
        if_taken = xp.prepend(0, means[:-1]) + x[None]
        return leave[..., None] * means + take[..., None] * if_taken, (if_taken - means)[1:]

    (groups, size, d), weights = Z.shape, chance * take * leave
    moves = scan(forward, xp.zeros((most + 1, groups, d), Z), (Z.swapaxes(0, 1), take, leave))[1]
    wrong = xp.where(_on_path(y, most), xp.where((y == 1)[:, None], leave, take), 0)
    weights = xp.maximum(weights, epsilon(z) * wrong)[:, 1:].reshape(size * most, groups)
    return moves.reshape(size * most, groups, d).swapaxes(0, 1), weights.T
