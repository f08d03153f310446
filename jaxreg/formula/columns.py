"""The two kinds of column, numbers and categories, and moving between them."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from jaxreg.errors import InputError
from jaxreg.formula.messages import listing, suggestion

type Level = str | bool | int | float


@dataclass(frozen=True, eq=False)
class Categories:
    """A column of labels: ``levels[codes[i]]`` for row i, or a code of -1 where it is missing."""

    codes: NDArray[np.intp]
    levels: tuple[Level, ...]
    declared: bool = False
    """Whether the frame's own type says that these are categories."""
    ordered: bool = False
    """Whether it also says that the levels run from low to high."""

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> "Categories":
        return Categories(self.codes[rows], self.levels, self.declared, self.ordered)

    @property
    def is_boolean(self) -> bool:
        return all(isinstance(level, bool) for level in self.levels)


type Values = NDArray[Any] | Categories
type Columns = dict[str, Values]


def is_missing(values: Values) -> NDArray[np.bool_]:
    return values.codes < 0 if isinstance(values, Categories) else np.asarray(np.isnan(values))


def as_level(value: Any) -> Level:
    """A plain label. 2.0 is 2, since one missing value turns a column of integers into floats."""
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if isinstance(value, datetime.date):
        return str(value).removesuffix(" 00:00:00")
    return value if isinstance(value, int) else str(value)


def numbered(values: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[Any]]:
    """Each value's place among the distinct ones, and those in order."""
    # Identifiers are mostly small whole numbers, which a table finds much faster than a hash.
    if values.dtype.kind == "i" and len(values) and 0 <= values.min() <= values.max() < len(values):
        occurs = np.bincount(values) > 0
        return (np.cumsum(occurs) - 1).take(values), np.flatnonzero(occurs)
    codes, levels = pd.factorize(values, sort=True)
    return codes, levels


def as_categories(values: Values) -> Categories:
    """The values as categories, with only the levels that occur."""
    if not isinstance(values, Categories):
        if values.ndim > 1:
            raise InputError(
                "A polynomial or spline has several columns, so it is not categorical."
            )
        codes, levels = numbered(values)
        plain = levels.tolist()
        return Categories(
            codes, tuple(plain if levels.dtype.kind in "iu" else map(as_level, plain))
        )
    occurs = np.bincount(values.codes + 1, minlength=len(values.levels) + 1)[1:] > 0
    if occurs.all():
        return values
    renumbered = np.append(np.cumsum(occurs) - 1, -1)
    kept = tuple(values.levels[i] for i in np.flatnonzero(occurs))
    return Categories(renumbered[values.codes], kept, values.declared, values.ordered)


def recode(values: Values, levels: Sequence[Level], name: str) -> Categories:
    """Number the values by the given levels, and refuse any other."""
    if isinstance(values, Categories) and repr(values.levels) == repr(tuple(levels)):
        return values
    found = as_categories(values)
    position = {level: code for code, level in enumerate(levels)}
    if unseen := [level for level in found.levels if level not in position]:
        raise InputError(
            f"{name!r} holds {listing(unseen)}, which the model has no level for. "
            f"{suggestion(unseen[0], levels)} Correct or leave out those rows, or fit the model "
            "again on data that has this level."
        )
    renumbered = np.array([*(position[level] for level in found.levels), -1], dtype=np.intp)
    return Categories(renumbered[found.codes], tuple(levels), found.declared)


def take(columns: Columns, rows: Any) -> Columns:
    return {name: values[rows] for name, values in columns.items()}
