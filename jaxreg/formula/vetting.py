"""Refusing columns that would fit without complaint, but not mean what their owner intends."""

import itertools
import re
import unicodedata
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxreg.errors import InputError
from jaxreg.formula.columns import Categories, Values, as_categories
from jaxreg.formula.messages import listing

MAX_LEVELS = 100
"""The most levels that a factor may have without ``C()``, and the most classes."""
FEW_LEVELS = 20
"""Above this, a factor needs ``C()`` if it has fewer than two rows for each level."""

_DIGITS = r"[-+\u2212]?\s*[$€£¥]?\s*[-\u2212]?[.,]?\d[\d.,'\u2019\s]*(e[-+]?\d+)?"
_NUMBER = re.compile(rf"['(]?{_DIGITS}\s*[-%$€£¥)]?|[-+]?inf(inity)?")
_CURRENCY = "usd|eur|gbp|cny|rmb|jpy|chf|cad|aud|nzd|hkd|sgd|inr|krw|brl|mxn|zar|sek|nok|dkk|pln"
# Ordinals and the names of months, such as 3rd and 3月, are levels.
_MEASUREMENT = re.compile(rf"(({_CURRENCY}) ?)?{_DIGITS}\s*(?!(st|nd|rd|th|月)$)[^\d\s]{{0,8}}")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
# With no year beside it, a word must be a month's whole name: "market 3" is no date.
_MONTH_ALONE = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?"
    r"|(sept?|nov|dec)(ember)?|oct(ober)?)\.?"
)
_DAY, _YEAR = r"\d\d?(st|nd|rd|th|\.)?", r"(\d{4}|\d\d)"
_CALENDAR = (
    r"\d{4}(?P<a>[-/.])\d\d?(?P=a)\d\d?",
    rf"\d\d?(?P<b>[-/.])\d\d?(?P=b){_YEAR}",
    r"(\d{4}年)?\d\d?月\d\d?日",
    rf"\d{{4}}[-/ ]{_MONTH}[-/ ]{_DAY}",
    rf"([a-z]+,? )?({_DAY}[-/ ]?{_MONTH},?[-/ ]?|{_MONTH}[-/ ]{_DAY},?[-/ ]){_YEAR}",
    rf"{_DAY}[-/ ]{_MONTH_ALONE}|{_MONTH_ALONE}[-/ ]{_DAY}",
)
_DATE = re.compile(
    rf"({'|'.join(_CALENDAR)})([ t,:].*)?|(\d+ days?,? )?\d\d?:\d\d(:[\d.]+)?( ?[ap]m)?"
)
_NO_VALUE = {
    *("na", "n/a", "n.a.", "<na>", "nan", "null", "\\n", "-", "--", "—", "?", "."),
    *("#n/a", "#ref!", "#value!", "#div/0!", "#name?", "#num!", "#null!"),  # A spreadsheet's errors
}


def _plain(level: object) -> str:
    """A spelling that ignores case, spacing, invisible marks and how accents are encoded."""
    text = unicodedata.normalize("NFKC", str(level)).casefold()
    return " ".join(re.sub("[\x00\u200b\ufeff]", "", text).split())


def _quoted(name: str) -> str:
    return name if name.isidentifier() else f"`{name}`"


def as_numbers(values: Values, name: str) -> NDArray[Any]:
    """The values as floating-point numbers. Booleans count as 0 and 1, and text is refused."""
    if not isinstance(values, Categories):
        return values if values.dtype.kind == "c" else values.astype(float, copy=False)
    found = as_categories(values)
    if not any(isinstance(level, str) for level in found.levels):
        return np.array([*found.levels, np.nan], dtype=float)[found.codes]
    _refuse_dates(found, name, cure="")
    _refuse_numbers_as_text(found, name, cure="")
    raise InputError(
        f"{name!r} is used as a number, but holds text: {listing(found.levels)}. "
        "Convert it to numbers, or choose another column."
    )


def require_finite(values: NDArray[Any], name: str, rows: NDArray[np.intp]) -> None:
    infinite = np.flatnonzero(np.isinf(values))
    if infinite.size:
        raise InputError(
            f"Column {name!r} holds {values[infinite[0]]} in row {rows[infinite[0]]} (counting "
            f"from 0), and is infinite in {infinite.size} of {len(values)} rows. Correct these "
            "values, or make them missing to leave their rows out."
        )


def vet_factor(column: Categories, name: str) -> None:
    """Check that text which was not marked with ``C()`` looks like a factor."""
    cure = f" If each value is meant as a level, write C({_quoted(name)})."
    _refuse_dates(column, name, cure)
    if not column.declared:
        _refuse_numbers_as_text(column, name, cure)
    _refuse_identifier(column, name, f"{cure} For matched sets, use formula.conditional.")
    _refuse_placeholders(column, name, cure)


def vet_labels(column: Categories, name: str) -> None:
    """Check that a response which was not marked with ``C()`` looks like class labels."""
    cure = f" If each value is meant as a class, write C({_quoted(name)})."
    if fractions := [level for level in column.levels if isinstance(level, float)]:
        raise InputError(
            f"The response {name!r} holds {listing(fractions)}, which are not class labels. Use "
            "formula.linear for a measurement; for proportions, give the counts, as "
            f"cbind(successes, failures).{cure}"
        )
    _refuse_identifier(column, name, f" For a measurement, use formula.linear.{cure}")
    _refuse_placeholders(column, name, cure)


def require_order(column: Categories, name: str) -> None:
    """Numbers and Booleans have an order of their own. That of text must be stated."""
    levels: Any = column.levels
    if column.ordered or (not isinstance(levels[0], str) and list(levels) == sorted(levels)):
        return
    raise InputError(
        f"The response {name!r} holds {listing(levels)}, with no stated order. List them from low "
        f"to high, as C({_quoted(name)}, levels=[...]) in the formula. Or make the column an "
        "ordered type: pd.Categorical(values, levels, ordered=True), or pl.Enum(levels)."
    )


def require_event(column: Categories, name: str) -> None:
    """Which of two labels is the event must be plain, as the alphabet would choose 'control'."""
    levels = column.levels
    if len(levels) != 2 or not isinstance(levels[1], str) or column.ordered:
        return
    if levels[1].strip().lower() not in ("yes", "y", "true", "t", "1"):
        raise InputError(
            f"The response {name!r} holds {listing(levels)}, and a conditional model must know "
            f"which marks a case or a choice. Name the other one: reference={levels[1]!r} if "
            f"{levels[0]!r} does, and reference={levels[0]!r} if {levels[1]!r} does."
        )


def vet_groups(column: Categories, name: str, cure: str) -> None:
    """Check text that sorts the rows into groups without being a factor."""
    refuse_twins(column, name, cure)
    _refuse_placeholders(column, name, f" If not, {cure}.")


def refuse_twins(column: Categories, name: str, cure: str = "") -> None:
    """Refuse levels that a reader would take for the same."""
    spellings: dict[str, list[object]] = {}
    for level in column.levels:
        spellings.setdefault(_plain(level), []).append(level)
    if twins := [level for same in spellings.values() if len(same) > 1 for level in same]:
        cure = cure or f"list all the levels: C({_quoted(name)}, levels=[...])"
        raise InputError(
            f"{name!r} has levels that differ only in case, spaces or encoding: {listing(twins)}. "
            f"Give each one spelling, as with frame[{name!r}].str.strip().str.lower() in pandas. "
            f"If they do differ, {cure}."
        )


def _matching(column: Categories, pattern: re.Pattern[str]) -> list[object]:
    """The levels that match, if they cover half of the rows that hold a value; else none."""
    # A sample of the levels settles the question for an identifier with a million of them.
    step = max(1, len(column.levels) // 2000)
    levels = column.levels[::step]
    texts = [_plain(level) if isinstance(level, str) else "" for level in levels]
    matches = np.array([len(text) < 60 and bool(pattern.fullmatch(text)) for text in texts], bool)
    if not matches.any():
        return []
    counts = np.bincount(column.codes + 1, minlength=len(column.levels) + 1)[1::step]
    has_value = np.array([text not in _NO_VALUE for text in texts])
    is_most = 2 * counts[matches].sum() >= counts[has_value].sum()
    # Many distinct matches are no accident, even where "unknown" fills most rows.
    is_many = matches.sum() > max(5, len(levels) / 2)
    return list(itertools.compress(levels, matches)) if is_most or is_many else []


def _refuse_dates(column: Categories, name: str, cure: str) -> None:
    if dates := _matching(column, _DATE):
        raise InputError(
            f"Column {name!r} holds dates or times ({listing(dates, 3)}). Make a column of what "
            f"matters about them, such as the days since a start, the month or the weekday.{cure}"
        )


def _refuse_numbers_as_text(column: Categories, name: str, cure: str) -> None:
    pattern = _NUMBER
    if not (numbers := _matching(column, pattern)) and len(column.levels) > FEW_LEVELS // 2:
        numbers = _matching(column, pattern := _MEASUREMENT)
    if not numbers:
        return
    odd = [level for level in column.levels if not re.fullmatch(r"-?\d*\.?\d+", str(level))]
    odd.sort(key=lambda level: bool(pattern.fullmatch(_plain(level))))
    hint = "" if odd else " A row that is otherwise incomplete may hold text, such as units."
    raise InputError(
        f"Column {name!r} holds numbers stored as text, such as {listing(odd or numbers)}. Read "
        "the file with its decimal mark, thousands separator and missing-value markers (in "
        f"pandas: decimal=, thousands=, na_values=), or convert the column to numbers."
        f"{hint}{cure}"
    )


def _refuse_identifier(column: Categories, name: str, cure: str) -> None:
    count = len(column.levels)
    if count > MAX_LEVELS or count > max(FEW_LEVELS, len(column) / 2):
        raise InputError(
            f"Column {name!r} has {count:,} different values in {len(column):,} rows "
            f"({listing(column.levels, 3)}), like an identifier. A factor may have {MAX_LEVELS} "
            f"levels, or {FEW_LEVELS} with fewer than two rows for each. Leave the column out or "
            f"group its values.{cure}"
        )


def _refuse_placeholders(column: Categories, name: str, cure: str) -> None:
    spellings = {_plain(level) for level in column.levels}
    markers = _NO_VALUE - {"-", "--"} if "+" in spellings else _NO_VALUE
    if found := [level for level in column.levels if _plain(level) in markers]:
        raise InputError(
            f"Column {name!r} holds {listing(found)}, which may stand for a missing value. If so, "
            f"say so when reading the file (pandas: na_values=; polars: null_values=).{cure}"
        )
    if name in column.levels and (column.codes == column.levels.index(name)).mean() < 0.02:
        raise InputError(
            f"Column {name!r} holds its own name, as if the header were repeated among the rows. "
            f"Leave those rows out.{cure}"
        )
