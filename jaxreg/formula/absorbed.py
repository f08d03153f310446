"""The effects after a formula's ``|``: their levels, and what they add to a prediction."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxreg.formula.columns import Columns, Level, as_categories, numbered
from jaxreg.formula.messages import warn
from jaxreg.formula.rows import CompleteRows
from jaxreg.solvers.redundancy import NEGLIGIBLE


@dataclass(frozen=True, eq=False)
class Effect:
    """An intercept for each combination of some columns' levels that occurred in training."""

    columns: tuple[str, ...]
    levels: tuple[tuple[Level, ...], ...]
    cells: Int[np.ndarray, "L columns"]
    estimates: Float[np.ndarray, " L"]
    null: Float[np.ndarray, "L probes"]
    """Summed over the effects, these are 0 just where the training rows determine the sum."""
    aliased: Float[np.ndarray, "L a"]
    """Summed over the effects, the value of each of the model's dependences in training."""

    @property
    def name(self) -> str:
        return ":".join(self.columns)

    def find(self, columns: Columns) -> Int[np.ndarray, " n"]:
        """Each row's cell, or -1 if training did not have it."""
        codes = []
        for name, levels in zip(self.columns, self.levels, strict=True):
            found, position = as_categories(columns[name]), {k: i for i, k in enumerate(levels)}
            codes.append(np.array([position.get(k, -1) for k in found.levels], int)[found.codes])
        if len(codes) == 1:
            return np.asarray(codes[0])
        known = pd.MultiIndex.from_arrays(list(self.cells.T))
        return np.asarray(known.get_indexer(pd.MultiIndex.from_arrays(codes)))


@dataclass(frozen=True, eq=False)
class Absorbed:
    """A model's absorbed effects."""

    effects: tuple[Effect, ...]
    rank: int
    """How many parameters they amount to."""
    singletons: int

    def total(
        self, rows: CompleteRows, X: Float[np.ndarray, "n p"], dependences: np.ndarray | None
    ) -> Float[np.ndarray, " n"]:
        """The sum of each row's effects, or NaN with a warning if training did not determine it."""
        found = [(effect, effect.find(rows.columns)) for effect in self.effects]
        total = np.sum([effect.estimates[cell] for effect, cell in found], axis=0)
        if dependences is None:
            return np.asarray(total)
        null = np.sum([effect.null[cell] for effect, cell in found], axis=0)
        gap, size = X @ dependences[1:], np.abs(X) @ np.abs(dependences[1:])
        for effect, cell in found:
            gap -= effect.aliased[cell]
            size += np.abs(effect.aliased).mean(axis=0)
        reasons = {f"have a level of {e.name!r} that it did not": cell < 0 for e, cell in found}
        reasons["combine levels that it does not link"] = (np.abs(null) > NEGLIGIBLE).any(axis=1)
        reasons["change an aliased term"] = (np.abs(gap) > NEGLIGIBLE * size).any(axis=1)
        for reason, applies in reasons.items():
            if (lost := applies & ~np.isnan(total)).any():
                total[lost] = np.nan
                warn(
                    f"The training data cannot determine the prediction for {lost.sum():,} of "
                    f"these rows (the first is row {rows.positions[lost][0]}, counting from 0), "
                    f"which {reason}. It is left missing."
                )
        return np.asarray(total)


def cells_of(
    columns: Columns, names: Sequence[str]
) -> tuple[Int[np.ndarray, " n"], tuple[tuple[Level, ...], ...], Int[np.ndarray, "L columns"]]:
    """Each row's cell, each column's levels, and those of each cell."""
    found = [as_categories(columns[name]) for name in names]
    codes, cells = found[0].codes, np.arange(len(found[0].levels))[:, None]
    for column in found[1:]:
        codes, pairs = numbered(codes * len(column.levels) + column.codes)
        cells = np.column_stack([cells[pairs // len(column.levels)], pairs % len(column.levels)])
    return codes, tuple(column.levels for column in found), cells
