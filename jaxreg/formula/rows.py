"""Choosing the rows of a frame that a model can use, and accounting for the others."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int

from jaxreg.errors import InputError
from jaxreg.formula.columns import Categories, Columns, Level, is_missing, recode, take
from jaxreg.formula.frames import Frame
from jaxreg.formula.layout import refuse_shifted_columns, refuse_totals
from jaxreg.formula.messages import IncompleteRowsWarning, warn
from jaxreg.formula.vetting import as_numbers, require_finite


@dataclass(frozen=True)
class Dropped:
    """The incomplete rows. Empty rows and rows of zero weight count nowhere."""

    rows: int = 0
    out_of: int = 0
    by_column: dict[str, int] = field(default_factory=dict)

    def __str__(self) -> str:
        counts = ", ".join(f"{name} ({count:,})" for name, count in self.by_column.items())
        return f"Left out {self.rows:,} of {self.out_of:,} rows with missing values: {counts}."


@dataclass(frozen=True, eq=False)
class CompleteRows:
    """Copies of the columns that a model uses, on the rows that have all of them."""

    columns: Columns
    positions: Int[np.ndarray, " n"]
    """Where these rows are in the frame."""
    frame_length: int
    index: Any
    backend: str
    dropped: Dropped

    def __len__(self) -> int:
        return len(self.positions)

    def weights(self, name: str | None) -> Float[np.ndarray, " n"]:
        return np.ones(len(self)) if name is None else as_numbers(self.columns[name], name)

    def only(self, chosen: Int[np.ndarray, " m"]) -> Self:
        return replace(self, columns=take(self.columns, chosen), positions=self.positions[chosen])

    def spread(self, values: np.ndarray, fill: float = np.nan) -> np.ndarray:
        """Values for these rows, placed among all the frame's rows."""
        if len(self) == self.frame_length:
            return values
        everywhere = np.full((self.frame_length, *values.shape[1:]), fill, dtype=values.dtype)
        everywhere[self.positions] = values
        return everywhere


def select_rows(
    frame: Frame,
    names: Iterable[str],
    weights: Iterable[str] = (),
    levels: Mapping[str, tuple[Level, ...] | None] | None = None,
    pooled: bool = False,
    trials: Callable[[Columns], np.ndarray | None] = lambda _: None,
) -> CompleteRows:
    """Read the named columns and the weights, and keep the complete rows of positive weight.

    ``levels`` gives what a fitted model expects of a column: its levels, or None for numbers.
    Rows that are ``pooled`` into one answer must not include their totals. A row without
    ``trials`` is left out, as one of zero weight is.
    """
    columns: Columns = {name: frame.read(name) for name in dict.fromkeys(names)}
    if columns:
        refuse_shifted_columns(frame)
    counted = np.ones(len(frame), dtype=bool)
    for name in weights:
        columns[name] = _read_weights(frame, name)
        counted &= columns[name] != 0
    gaps = {name: is_missing(values) for name, values in columns.items()}
    complete = counted.copy()
    for missing in gaps.values():
        complete &= ~missing
    positions, dropped = np.flatnonzero(complete), Dropped()
    if pooled and len(positions):
        refuse_totals(frame, columns, positions)
    if len(positions) < len(frame):
        dropped = _count_dropped(frame, gaps, counted, len(positions))
        columns = take(columns, positions)
    if len(positions) and (sizes := trials(columns)) is not None:
        columns, positions = take(columns, np.flatnonzero(sizes)), positions[sizes > 0]
    for name, values in columns.items():
        if not isinstance(values, Categories):
            require_finite(values, name, positions)
        if levels is not None and name in levels:
            expected = levels[name]
            if expected is not None:
                columns[name] = recode(values, expected, name)
            elif isinstance(values, Categories):
                columns[name] = as_numbers(values, name)
    return CompleteRows(columns, positions, len(frame), frame.index, frame.backend, dropped)


def account_for(rows: CompleteRows) -> None:
    """Warn of incomplete rows, or refuse if no others remain."""
    if not len(rows):
        reason = "The frame is empty, or all weights are 0, or no group has any trials."
        reason = str(rows.dropped) if rows.dropped.rows else reason
        raise InputError(f"There are no rows to use. {reason}")
    if rows.dropped.rows:
        warn(str(rows.dropped), IncompleteRowsWarning)


def _read_weights(frame: Frame, name: str) -> np.ndarray:
    weights = as_numbers(frame.read(name), name)
    if (negative := np.flatnonzero(weights < 0)).size:
        raise InputError(
            f"Weights cannot be negative, but column {name!r} holds {weights[negative[0]]:g} in "
            f"row {negative[0]} (counting from 0)."
        )
    return weights


def _count_dropped(
    frame: Frame, gaps: Mapping[str, np.ndarray], counted: np.ndarray, kept: int
) -> Dropped:
    blank = np.flatnonzero(np.logical_and.reduce([counted, *gaps.values()]))
    counted = counted.copy()
    counted[blank[frame.is_empty(blank)]] = False
    total = int(counted.sum())
    counts = {name: int((missing & counted).sum()) for name, missing in gaps.items()}
    by_column = {name: count for name, count in counts.items() if count}
    return Dropped(total - kept, total, by_column) if by_column else Dropped()
