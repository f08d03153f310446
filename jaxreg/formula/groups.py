"""A conditional model's groups of rows, which may be of any sizes and in any order."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.errors import InputError
from jaxreg.formula.absorbed import cells_of
from jaxreg.formula.columns import Categories, Columns, Level, Values
from jaxreg.formula.rows import CompleteRows
from jaxreg.maths.families import Conditional
from jaxreg.models.grouped import Layout, lay_out

type PerRow = Float[np.ndarray, " n"]


class Groups:
    """Which group each row is in."""

    def __init__(self, columns: Columns, names: Sequence[str]) -> None:
        self.codes, self._levels, self._cells = cells_of(columns, names)
        self.sizes = np.bincount(self.codes)
        # One row of each group, which stands for it.
        self.leaders = np.empty_like(self.sizes)
        self.leaders[self.codes] = np.arange(len(self.codes))
        self._layout: Layout | None = None

    def label(self, group: int) -> Level:
        parts = [own[k] for own, k in zip(self._levels, self._cells[group], strict=True)]
        return parts[0] if len(parts) == 1 else ":".join(map(str, parts))

    def layout(self, y: np.ndarray) -> Layout:
        """These rows have only one response, so it is worked out once."""
        self._layout = self._layout or lay_out(self.codes, y)
        return self._layout

    def totals(self, values: Any) -> PerRow:
        """The sum over each row's group."""
        return np.asarray(np.bincount(self.codes, values)[self.codes])

    def is_informative(self, y: np.ndarray) -> Bool[np.ndarray, " groups"]:
        events = np.bincount(self.codes, y)
        return np.asarray((events > 0) & (events < self.sizes))

    def require_constant(self, values: Values, name: str, role: str) -> None:
        x = values.codes if isinstance(values, Categories) else values
        if (odd := np.flatnonzero(x != x[self.leaders][self.codes])).size:
            raise InputError(
                f"In a conditional model, {role} apply to whole groups, but column {name!r} varies "
                f"within the group {self.label(self.codes[odd[0]])!r}. Give all of a group's rows "
                "one value."
            )

    def centred(self, X: Float[np.ndarray, "n p"]) -> Float[np.ndarray, "n p"]:
        """Each row less its group's mean. What is constant in a group becomes exactly 0."""
        X = X - X[self.leaders][self.codes]
        for x in X.T:
            x -= self.totals(x) / self.sizes[self.codes]
        return np.asarray(X)

    def given_events(self, z: PerRow, y: np.ndarray) -> tuple[PerRow, PerRow]:
        """Each row's share of its group's loss, and its chance given how many events that has."""
        layout = self.layout(y)
        family: Any = Conditional(layout.runs)
        with np.errstate(all="ignore"):
            losses, slopes = family.loss_and_gradient(z[layout.rows][None], layout.marks(y))
        slopes = family.by_run(lambda run, own: own.ravel() / run.size, slopes[0])
        by_row, is_real = np.empty((2, len(z))), ~layout.is_padding
        by_row[:, layout.rows[is_real]] = losses[is_real], slopes[is_real]
        return by_row[0] / self.sizes[self.codes], (by_row[1] + y).clip(0, 1)

    def _powers(self, z: PerRow) -> tuple[np.ndarray, PerRow, PerRow]:
        """Each group's likeliest row; exp(z) in units of that one's; and the others' total."""
        best = np.empty_like(self.sizes)
        order = np.argsort(z)
        best[self.codes[order]] = order
        powers = np.exp(z - z[best][self.codes])
        powers[best] = 0
        # The likeliest is summed apart, which keeps the digits of its small 1 - p.
        others = self.totals(powers) - powers + 1
        others[best], powers[best] = np.bincount(self.codes, powers), 1
        return best, powers, others

    def choices(self, z: PerRow) -> Float[np.ndarray, "n 2"]:
        """Each row's chance of not being, and of being, the one that its group chooses."""
        _, powers, others = self._powers(z)
        return np.asarray(np.column_stack([others, powers]) / (others + powers)[:, None])

    def log_odds(self, z: PerRow, X: Float[np.ndarray, "n p"]) -> tuple[PerRow, np.ndarray]:
        """The log-odds of those chances, and their gradient in the coefficients."""
        best, powers, others = self._powers(z)
        gradient = X - X[best][self.codes]
        for x in gradient.T:
            x -= (self.totals(powers * x) - powers * x) / np.where(others > 0, others, 1)
        with np.errstate(divide="ignore"):
            return z - z[best][self.codes] - np.log(others), gradient

    def hits(self, z: PerRow, y: np.ndarray) -> PerRow:
        """Each event's chance of ranking among the first, if as many are picked as occurred."""
        order = np.lexsort((-z, self.codes))
        codes, ranked = self.codes[order], z[order]
        ranks = np.arange(len(z)) - (self.sizes.cumsum() - self.sizes)[codes]
        is_picked = ranks < self.totals(y)[order]
        ties = np.r_[0, np.cumsum((np.diff(codes) != 0) | (np.diff(ranked) != 0))]
        hits = np.empty(len(z))
        hits[order] = (np.bincount(ties, is_picked) / np.bincount(ties))[ties]
        return np.asarray(hits * y)


_found: weakref.WeakKeyDictionary[CompleteRows, Groups] = weakref.WeakKeyDictionary()


def groups_in(rows: CompleteRows, names: Sequence[str]) -> Groups:
    if rows not in _found:
        _found[rows] = Groups(rows.columns, names)
    return _found[rows]
