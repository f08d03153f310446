"""Wording that the errors and warnings share."""

import difflib
import inspect
import itertools
import warnings
from collections.abc import Iterable


class IncompleteRowsWarning(UserWarning):
    """Rows with a missing value were left out. The message counts them by column.

    Examples
    --------
    >>> import warnings
    >>> from jaxreg import formula
    >>> frame = {"x": [1, 2, 3, None, 5], "y": [2, 4, 5, 9, 11]}
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     model = formula.linear("y ~ x", frame)
    >>> print(caught[0].message)
    Left out 1 of 5 rows with missing values: x (1).
    """


def listing(values: Iterable[object], limit: int = 6) -> str:
    """Quote the first few values, so that stray spaces show."""
    first = [repr(value) for value in itertools.islice(values, limit + 1)]
    shown = [text if len(text) <= 60 else f"{text[:57]}..." for text in first[:limit]]
    return ", ".join(shown) + (", ..." if len(first) > limit else "")


def suggestion(word: object, choices: Iterable[object]) -> str:
    """Offer the choice that is nearest in spelling, or else list the choices."""
    choices = list(choices)
    spellings = {str(choice).strip().casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(word).strip().casefold(), spellings, n=1)
    if nearest:
        return f"Did you mean {spellings[nearest[0]]!r}?"
    return f"The choices are {listing(choices, 30)}."


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line that called into this library, however deep the call has gone."""
    level, frame = 1, inspect.currentframe()
    for depth in itertools.count(2):
        if frame is None:
            break
        if frame.f_globals.get("__name__", "").startswith("jaxreg."):
            level = depth
        frame = frame.f_back
    warnings.warn(message, category, stacklevel=level)
