"""Picking coefficients by name, for a summary, a table or a plot."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from jaxreg.errors import InputError
from jaxreg.formula.messages import listing, suggestion
from jaxreg.formula.report import ARBITRARY
from jaxreg.formula.tables import Report, Row

type Names = str | Iterable[str] | None

# What a column's name adds to its factor's, as in region[T.west] or poly(x, 2)[1].
_LEVEL = r"\[(?:(?!\]:).)*\]"


def chosen_terms(names: Sequence[str], keep: Names = None, drop: Names = None) -> list[int]:
    """The positions of the coefficients to show: those in `keep`, in its order, less `drop`.

    A term's name picks all of its columns, but not its interactions. ``g`` also picks ``C(g)``.
    """
    kept = range(len(names)) if keep is None else _picked(names, keep, "keep")
    dropped = set() if drop is None else set(_picked(names, drop, "drop"))
    return [index for index in dict.fromkeys(kept) if index not in dropped]


def hidden_note(names: Sequence[str], shown: Iterable[str]) -> tuple[str, ...]:
    """A note of the coefficients that are not shown, by their term's name if none of it is."""
    shown = set(shown)
    in_view = set(map(_term, shown))
    hidden = [n if _term(n) in in_view else _term(n) for n in names if n not in shown]
    return (f"Not shown: {listing(dict.fromkeys(hidden), 30)}.",) if hidden else ()


def shortened(summary: Report, keep: Names, drop: Names) -> Report:
    """A model's summary with only the chosen coefficients, which are in its first table."""
    if keep is None and drop is None:
        return summary
    coefficients, *others = summary.tables
    if not coefficients.header:
        raise InputError("The model has no coefficients to keep or drop.")
    rows: list[Row] = []
    keep, drop = (None if words is None else _words(words) for words in (keep, drop))
    note: tuple[str, ...] = ()
    for is_heading, group in itertools.groupby(coefficients.rows, lambda row: len(row) == 1):
        block = list(group)
        if not is_heading:
            names = [row[0].removesuffix(f" {ARBITRARY}") for row in block]
            chosen = chosen_terms(names, keep, drop)
            block, note = [block[i] for i in chosen], hidden_note(names, (names[i] for i in chosen))
        rows += block
    tables = (replace(coefficients, rows=tuple(rows)), *others)
    return replace(summary, tables=tables, notes=(*note, *summary.notes))


def _term(name: str) -> str:
    return re.sub(rf"{_LEVEL}(?=:|$)", "", name)


def _words(words: str | Iterable[str]) -> list[str]:
    return [words] if isinstance(words, str) or not isinstance(words, Iterable) else list(words)


def _columns_named(names: Sequence[str], word: str, option: str) -> list[int]:
    """The positions of one coefficient or term. `option` is the argument that named it."""
    if not isinstance(word, str):
        raise InputError(f"{option} takes the names of terms, but has {word!r}.")
    factors = (re.escape(factor) for factor in word.split(":"))
    pattern = ":".join(rf"(?:{f}|C\({f}(?:,[^:]*)?\))(?:{_LEVEL})?" for f in factors)
    if found := [i for i, name in enumerate(names) if re.fullmatch(pattern, name, re.DOTALL)]:
        return found
    choices = dict.fromkeys(names if "[" in word else map(_term, names))
    raise InputError(f"{option} has {word!r}, which is not a term. {suggestion(word, choices)}")


def _picked(names: Sequence[str], words: str | Iterable[str], option: str) -> list[int]:
    return [index for word in _words(words) for index in _columns_named(names, word, option)]
