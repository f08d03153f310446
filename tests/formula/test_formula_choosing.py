"""Coefficients are picked by their own names, or by their terms'."""

import pytest

from jaxreg import InputError
from jaxreg.formula.choosing import chosen_terms

NAMES = [
    *("Intercept", "x", "x2", "g[T.(0, 5]]", "g[T.9:30]", "g[T.9:30]:x", "g[T.9:30]:h[T.b]"),
    *("C(id, Sum)[S.1]", "poly(z, 2)[1]", "poly(z, 2)[2]", "low|high"),
]


@pytest.mark.parametrize(
    ("keep", "drop", "expected"),
    [
        (None, None, list(range(11))),
        ("x", None, [1]),
        ("g", None, [3, 4]),
        (["g:h", "g:x", "x", "x"], None, [6, 5, 1]),
        ("g", "g[T.9:30]", [3]),
        (["id", "poly(z, 2)", "low|high"], None, [7, 8, 9, 10]),
        (None, ["Intercept", "C(id, Sum)", "poly(z, 2)", "g"], [1, 2, 5, 6, 10]),
        ([], None, []),
    ],
)
def test_a_term_picks_its_own_columns(keep, drop, expected):
    assert chosen_terms(NAMES, keep, drop) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": "intercept"}, "keep has 'intercept'.*Did you mean 'Intercept'"),
        ({"drop": ["x", "poly(z)"]}, r"drop has.*Did you mean 'poly\(z, 2\)'"),
        ({"drop": "g[9:30]"}, r"Did you mean 'g\[T.9:30\]'"),
        ({"keep": ".*"}, "The choices are"),
        ({"keep": 1}, "names of terms"),
    ],
)
def test_a_name_that_matches_nothing_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        chosen_terms(NAMES, **options)
