"""Picking coefficients by name, for a summary, a table or a plot."""

import re
from collections.abc import Iterable, Sequence

from jaxreg.errors import InputError
from jaxreg.formula.messages import suggestion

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


def columns_named(names: Sequence[str], word: str, option: str) -> list[int]:
    """The positions of one coefficient or term. `option` is the argument that named it."""
    if not isinstance(word, str):
        raise InputError(f"{option} takes the names of terms, but has {word!r}.")
    factors = (re.escape(factor) for factor in word.split(":"))
    pattern = ":".join(rf"(?:{f}|C\({f}(?:,[^:]*)?\))(?:{_LEVEL})?" for f in factors)
    if found := [i for i, name in enumerate(names) if re.fullmatch(pattern, name, re.DOTALL)]:
        return found
    terms = (re.sub(rf"{_LEVEL}(?=:|$)", "", name) for name in names)
    choices = dict.fromkeys(names if "[" in word else terms)
    raise InputError(f"{option} has {word!r}, which is not a term. {suggestion(word, choices)}")


def _picked(names: Sequence[str], words: str | Iterable[str], option: str) -> list[int]:
    words = [words] if isinstance(words, str) or not isinstance(words, Iterable) else words
    return [index for word in words for index in columns_named(names, word, option)]
