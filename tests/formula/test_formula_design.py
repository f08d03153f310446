"""Design matrices and their names, against formulaic's own."""

import formulaic
import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jaxreg import InputError, formula
from jaxreg.formula.arguments import specify


def design(text, frame, new=None, **roles):
    specification, rows = specify(text, frame, "linear", None, None, **roles)
    rows = rows if new is None else specification.read(new)
    encoding = specification.encoding
    return pd.DataFrame(encoding.matrix(rows.columns, len(rows)), columns=encoding.names)


def assert_as_formulaic(text, frame):
    expected = formulaic.model_matrix(text, frame, context={"sqrt": np.sqrt}).rhs
    new = frame.iloc[:9]
    for wanted, got in [
        (expected, design(text, frame)),
        (
            expected.model_spec.get_model_matrix(new, context={"sqrt": np.sqrt}),
            design(text, frame, new),
        ),
    ]:
        wanted = wanted.drop(columns="Intercept", errors="ignore")
        assert list(got) == list(wanted)
        np.testing.assert_allclose(got, wanted.to_numpy(float), rtol=1e-10, atol=1e-12)


FACTORS = [
    *("age", "gender", "region", "C(household)", "log(income)", "poly(age, 2)", "I(age > 40)"),
    *("bs(income, df=5)", "scale(income)", "C(mode, contr.sum)", "{income ** 2 / 3}"),
]


@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    factors=st.lists(st.sampled_from(FACTORS), min_size=1, max_size=4, unique=True),
    operators=st.lists(st.sampled_from("+*:/"), min_size=3, max_size=3),
    start=st.sampled_from(["", "0 + "]),
)
def test_random_formulas(survey, factors, operators, start):
    rest = "".join(f" {o} {f}" for o, f in zip(operators, factors[1:], strict=False))
    assert_as_formulaic(f"minutes ~ {start}{factors[0]}{rest}", survey)


@pytest.mark.parametrize(
    "terms",
    [
        "(age + gender + region)**2 - gender:region",
        "(age + gender + region + mode)**3",
        "0 + gender:region:mode + age:gender:region + gender:C(household)",
        "(age + gender) / (region + income) + gender*gender",
        "C(region, contr.treatment('west')) + C(mode, Treatment(reference='car'))",
        "C(region, contr.helmert) + C(mode, contr.poly) + C(household, contr.diff)",
        "C(gender, Sum)",
        "C(region, levels=['west', 'east', 'north'])",
        "np.log(income) + sqrt(age) + center(age) + np.maximum(age - 40, 0) + I(-income * 1e-3)",
        "bs(age, knots=[30, 50], degree=2) + scale(log(income), ddof=0)",
        "0 + cr(age, df=4)",
        "0 + cc(age, df=4)",
        "I(region == 'west') + I((age > 30) & (gender != 'male')) + np.sin(2 * np.pi * age / 12)",
    ],
)
def test_listed_formulas(survey, terms):
    assert_as_formulaic(f"minutes ~ {terms}", survey)


@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    terms=st.lists(
        st.lists(st.sampled_from([*FACTORS[:4], "mode"]), min_size=1, unique=True), min_size=1
    ),
    start=st.sampled_from(["", "0 + "]),
)
def test_terms_without_their_margins(survey, terms, start):
    assert_as_formulaic(f"minutes ~ {start}{' + '.join(map(':'.join, terms))}", survey)


@pytest.mark.parametrize(
    ("terms", "meaning"),
    [
        ("age %in% gender", "age:gender"),
        ("(age + income) %in% (gender + region)", "age:gender:region + income:gender:region"),
        ("age * income %in% gender", "age + income:gender + age:income:gender"),
        ("age:gender - gender", "age:gender"),
        ("(age + income)**12", "age * income"),
        ("(age + income)**1", "age + income"),
        ("gender * (age + gender)", "gender * age"),
        ("age * . - gender - region - age:(gender + region)", "age * income"),
        (".**2 - (gender + region):.", "age * income"),
        (". - minutes", "age + income + gender + region"),
        ("-1 + gender + 0", "0 + gender"),
        ("gender - 1 + 1", "gender"),
    ],
)
def test_operators_mean_what_they_do_in_r(survey, terms, meaning):
    frame = survey[["minutes", "age", "income", "gender", "region"]]
    pd.testing.assert_frame_equal(*(design(f"minutes ~ {t}", frame) for t in (terms, meaning)))


@pytest.mark.parametrize(
    "text",
    [
        *("y ~ x + (x - 5)**2", "y ~ (x - 1)^2", "y ~ (1 + x)**2", "y ~ (x - u)**2", "y ~ x**0.5"),
        *("y ~ x*x", "y ~ x:x", "y ~ x/x", "y ~ x*u*x", "y ~ x*(x + u)", "y ~ log(x)*log(x)"),
        *("y ~ x*(1 - x)", "y ~ (x*u)**2", "y ~ (x:u)**2", "y ~ (x + x)**2", "y ~ u/x**2"),
        *("y ~ x - u", "y ~ u + (x - u)", "y ~ -x + u", "y ~ u*-x", "y ~ x - offset(u)"),
        *("y ~ x - 5", "y ~ 2*x", "y ~ 2:x", "y ~ x/2", "y ~ 1/x", "y ~ 2**x", "y ~ x**-1"),
        *("y ~ . - log(x)", "y - u ~ x", "y*y ~ x", "y - 1 ~ x", "-y ~ x"),
        *("y ~ x %/% u", "y ~ x %*% u", "y ~ x %+% u", "y ~ x %% u", "y ~ I(x %/% u)"),
    ],
)
def test_arithmetic_that_would_vanish_is_refused(text):
    with pytest.raises(InputError, match=r"I\("):
        design(text, {"y": [1, 3, 2], "x": [1, 2, 4], "u": [3, 5, 9]})


def test_many_factors_are_crossed_up_to_the_limit():
    frame = pd.DataFrame(np.arange(1024)[:, None] >> np.arange(40) % 10 & 1).add_prefix("f")
    frame = frame.map("ab".__getitem__).assign(y=1.0)
    ten = frame.columns[:10]
    for terms in (":".join(ten), "*".join(ten), f"({'+'.join(ten)})**10"):
        # One row for each cell, so a full-rank coding is square with the intercept.
        assert np.linalg.matrix_rank(design(f"y ~ {terms}", frame).assign(one=1)) == 1024
    for operator, count in [(":", 11), ("*", 11), (":", 40), ("*", 40)]:
        with pytest.raises(InputError, match=r"over the limit|expands to over"):
            design(f"y ~ {operator.join(frame.columns[:count])}", frame)


@pytest.mark.parametrize("sign", [1, -1])
def test_spline_knot_on_the_boundary_moves_in_as_in_r(survey, sign):
    survey["x"] = sign * survey.income.where(survey.index >= 150, 0)
    inner = sign * float(np.quantile(sign * survey.x, 2 / 3))
    expected = design(f"minutes ~ bs(x, knots=[{inner / 8}, {inner}])", survey)
    np.testing.assert_allclose(design("minutes ~ bs(x, df=5)", survey), expected, atol=1e-12)


@pytest.mark.parametrize(("heap", "df"), [(0, 4), (0, 5), (0, 9), (3, 6), (99, 5)])
def test_spline_of_heaped_values_has_all_its_columns(survey, heap, df):
    survey["x"] = survey.income.where(survey.index >= 240, heap)
    basis = design(f"minutes ~ bs(x, df={df})", survey)
    assert np.linalg.matrix_rank(basis.assign(one=1)) == df + 1


def test_cubic_spline_gives_up_a_column_to_the_intercept(survey):
    full = design("minutes ~ 0 + cr(age, df=4)", survey)
    pd.testing.assert_frame_equal(design("minutes ~ cr(age, df=4)", survey), full.iloc[:, 1:])


def test_raw_polynomial_and_caret_are_powers(survey):
    powers = design("minutes ~ poly(age, 2, raw=True) + I(1 + age^2)", survey)
    np.testing.assert_array_equal(powers.T, [survey.age, survey.age**2, 1 + survey.age**2])


def test_transforms_learn_from_frequencies_as_from_repeated_rows(survey):
    text = "minutes ~ scale(age) + poly(income, 3) + bs(precision, df=6) + cr(street, df=4)"
    repeated = survey.loc[survey.index.repeat(survey["count"])]
    pd.testing.assert_frame_equal(
        design(text, survey, freq_weights="count"), design(text, repeated, survey), rtol=1e-9
    )


def test_dot_leaves_out_the_response_and_the_weights(survey):
    columns = design(
        "log(income) ~ .", survey[["age", "income", "gender", "count"]], freq_weights="count"
    )
    assert list(columns) == ["age", "gender[T.male]"]


def test_category_order_is_kept_and_unused_categories_are_dropped(survey):
    survey["region"] = pd.Categorical(survey.region, ["south", "west", "north", "east"])
    assert list(design("minutes ~ region", survey)) == ["region[T.north]", "region[T.east]"]


@pytest.mark.parametrize(
    "name",
    [
        "月 收入",
        "收入\uff08元\uff09",
        "class",
        "a.b",
        "2020",
        "\uff58",
        "log",
        "v0_",
        "it's",
        "a~b",
    ],
)
def test_any_column_name_works_inside_a_transform(survey, name):
    frame = survey.rename(columns={"income": name})
    got = design(f"minutes ~ `{name}` + I(log(`{name}`) * age)", frame)
    assert got.columns[0] == name
    assert name in got.columns[1]
    np.testing.assert_array_equal(got.T, [survey.income, np.log(survey.income) * survey.age])


def test_names_match_despite_stray_spaces_and_decomposed_accents(survey):
    frame = survey.rename(columns={"age": " a\u0302ge ", "minutes": "\ufeffminutes"})
    assert list(design("minutes ~ âge + Q('income')", frame)) == ["âge", "income"]


@pytest.mark.parametrize(
    "payload",
    ["__import__('pathlib').Path({!r}).touch()", "I(open({!r}, 'w'))", "{{open({!r}, 'w')}}"],
)
def test_nothing_is_run(survey, tmp_path, payload):
    code = payload.format(str(tmp_path / "ran"))
    with pytest.raises(InputError):
        formula.linear(f"minutes ~ {code}", survey)
    frame = pd.DataFrame({"y": survey.minutes, code: survey.gender.replace("male", f"x{code}")})
    assert list(design("y ~ .", frame)) == [f"{code}[T.x{code}]"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("age + income", "needs a response"),
        ("minutes + age ~ income", "one response"),
        ("minutes ~ age**2", r"Write I\(age\*\*2\)"),
        ("minutes ~ log(age)^2", r"Write I\(log\(age\)\*\*2\)"),
        ("minutes ~ age +", "Cannot read the formula"),
        ("minutes ~ 0 + (age - age) / income", "nothing to estimate"),
        ("minutes ~ (age", "Cannot read the formula"),
        ("minutes ~ age | region | age", "Cannot read the formula"),
        ("minutes ~ age income", "Cannot read the formula"),
        ("minutes ~ lgo(age)", "Did you mean 'log'"),
        ("minutes ~ log(age, 2)", "log takes 1"),
        ("minutes ~ bs(age, dff=4)", "unexpected keyword argument 'dff'"),
        ("minutes ~ poly(household, 3)", "less than the number of different values"),
        ("minutes ~ poly(age, 1000000)", "from 1 to 100"),
        ("minutes ~ bs(household, df=8)", "lower df"),
        ("minutes ~ log(poly(age, 2))", "outermost"),
        ("minutes ~ log(household - 1)", "where 'household' is 1"),
        ("minutes ~ log(gender)", "'gender' is used as a number"),
        ("minutes ~ I(region == 'wets')", "Did you mean 'west'"),
        ("minutes ~ C(region, contr.treatment('West'))", "Did you mean 'west'"),
        ("minutes ~ I(drives | age > 30)", "each comparison in parentheses"),
        ("minutes ~ I(age > 30 & income > 2)", "each comparison in parentheses"),
        ("minutes ~ offset(income) * age", "cannot be part of an interaction"),
        ("minutes ~ factor(household)", r"with C\(\)"),
        ("minutes ~ I(2):age", "uses no column"),
        ("minutes ~ minutes", "also a predictor"),
        ("minutes ~ 0", "nothing to estimate"),
        ("minutes \uff5e age", "full-width"),
        ("minutes ~ .**9", "over the limit of 2,000"),
        ("minutes ~ C(age):C(income)", "over the limit of 2,000"),
    ],
)
def test_bad_formula_is_explained(survey, text, message):
    with pytest.raises(InputError, match=message):
        formula.linear(text, survey)


def test_a_sum_of_many_columns_does_not_exhaust_the_stack():
    frame = pd.DataFrame(np.eye(3, 1100)).add_prefix("x")
    assert design("x0 ~ " + " + ".join(frame.columns[1:]), frame).shape == (3, 1099)
