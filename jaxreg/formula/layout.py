"""What a saved table holds besides its data: totals, row numbers and stray separators."""

import re

import numpy as np
from numpy.typing import NDArray

from jaxreg.errors import InputError
from jaxreg.formula.columns import Categories, Columns, is_missing
from jaxreg.formula.frames import Frame, is_nameless

_TOTAL = re.compile(
    r"\b((sub|zwischen)?(total[es]?|sum(me|a)?)|totaal|gesamt\w*|all|overall|итого|всего)\b"
    r"|[合总總小][计計]|[합소]계",
    re.IGNORECASE,
)
_INDEX = re.compile(r"index|level_\d|id|row[ _.]?(id|nr|names?|number)?|X(\.\d)?", re.IGNORECASE)


def is_filler(frame: Frame, name: str) -> bool:
    """Whether a column is only the space after a separator that ends each line."""
    is_candidate = is_nameless(name) and frame.names.count(name) == 1
    return is_candidate and bool(is_missing(frame.read(name)).all())


def refuse_shifted_columns(frame: Frame) -> None:
    """Where only the header lacks a last separator, pandas takes the first column for an index."""
    index = frame.index
    if index is None or index.name is not None or index.nlevels > 1 or not len(index):
        return
    # Distinct labels, or whole numbers, are what any frame with an empty column may have.
    is_data = index.dtype.kind == "f" or (index.inferred_type == "string" and not index.is_unique)
    if is_data and frame.is_empty(np.arange(len(frame)), start=len(frame.names) - 1).all():
        raise InputError(
            f"The frame's last column, {frame.names[-1]!r}, is empty, and its index looks like "
            "data, as if each column had its neighbour's name. If the file's rows end with a "
            "separator, read it with index_col=False. Otherwise drop the empty column."
        )


def refuse_saved_index(frame: Frame, name: str) -> None:
    """Keep row numbers out of ``.``. In a sorted table, they predict whatever it was sorted by."""
    if is_nameless(name):
        cause = "has no name of its own, like a saved index"
    elif _INDEX.fullmatch(name) and _counts_rows(frame, name):
        cause = "numbers the rows, like a saved index"
    else:
        return
    raise InputError(
        f"The . in the formula takes in column {name!r}, which {cause}. Write . - `{name}` to "
        f"leave it out, or . + `{name}` if it is a predictor."
    )


def _counts_rows(frame: Frame, name: str) -> bool:
    values = frame.read(name)
    if isinstance(values, Categories):
        return False
    values = values[~is_missing(values)]
    # X is R's name for a saved index, but also anyone's for a predictor.
    if name[0] in "Xx":
        is_first = name[0] == "X" and name == frame.names[0] and len(frame.names) > 2
        return is_first and np.array_equal(values, np.arange(1, len(values) + 1))
    return np.array_equal(np.unique(np.floor(values)), np.sort(values))


def refuse_totals(frame: Frame, columns: Columns, used: NDArray[np.intp]) -> None:
    """Refuse a row of totals or subtotals among the rows in use, as it would swamp the fit.

    A value can equal a sum by chance, so a second sign is needed: its label, its place at an end,
    or a sum in another column. The columns are whole, as totals include the incomplete rows.
    """
    labels = [values.codes for values in columns.values() if isinstance(values, Categories)]
    largest: dict[int, list[str]] = {}
    numbers = {name: v for name, v in columns.items() if not isinstance(v, Categories)}
    for name, values in numbers.items():
        in_use = values if len(used) == len(values) else values[used]
        extremes = used[[in_use.argmax(), in_use.argmin()]]
        largest.setdefault(int(max(extremes, key=lambda i: abs(float(values[i])))), []).append(name)
    for (row, names), texts in zip(largest.items(), frame.texts(list(largest)), strict=True):
        sums = [name for name in names if _dwarfs_as_sum(numbers[name], row)]
        # Unlabelled totals belong to none of the groups.
        if sums and all(np.count_nonzero(codes == codes[row]) == 1 for codes in labels):
            total = float(numbers[sums[0]][row])
            # A count of n equals a sum by chance about once in n, and sorting puts it at an end.
            at_end = row in (used[0], used[-1]) and (abs(total) > 1000 or not total.is_integer())
            others = (n for n in frame.numeric_names() if n != sums[0] and frame.names.count(n) < 2)
            if at_end or any(_dwarfs_as_sum(frame.read(name), row) for name in others):
                raise _totals_error(sums[0], row, numbers)
        if any(map(_TOTAL.search, texts)):
            for name in names:
                if _is_any_sum(numbers[name], row):
                    raise _totals_error(name, row, numbers)


def _dwarfs_as_sum(values: NDArray[np.number] | Categories, row: int) -> bool:
    if isinstance(values, Categories) or len(values) < 6:
        return False
    total, sides = float(values[row]), (values[:row], values[row + 1 :])
    extremes = (f.reduce(side, initial=0) for f in (np.fmin, np.fmax) for side in sides)
    if not np.inf > abs(total) > 3 * max(abs(float(extreme)) for extreme in extremes):
        return False
    return abs(total - sum(float(np.nansum(side, dtype=float)) for side in sides)) <= 1e-4 * abs(
        total
    )


def _is_any_sum(values: NDArray[np.number], row: int) -> bool:
    """Whether a value sums a run of rows next to it, or all the others, subtotals or not."""
    values = np.where(np.isfinite(values), values, 0.0)
    total, rest = values[row], values.sum() - values[row]
    runs = [side.cumsum()[1:] for side in (values[:row][::-1], values[row + 1 :])]
    # A grand total is half of the rest, when subtotals count each row again.
    sums = np.concatenate([*runs, [rest, rest / 2] if len(values) > 2 else []])
    return bool(np.any(np.abs(sums - total) < 1e-4 * abs(total)))


def _totals_error(name: str, row: int, numbers: dict[str, NDArray[np.number]]) -> InputError:
    return InputError(
        f"In column {name!r}, row {row} (counting from 0) holds {numbers[name][row]:g}, the sum of "
        "other rows. Leave out every row of totals or subtotals. If it is an observation, move it "
        "among the others, with no label such as 'Total'."
    )
