"""Habits from other packages: what is accepted, and what is said of the rest."""

import pytest

from jaxreg import InputError, formula


@pytest.mark.parametrize(
    ("terms", "options", "message"),
    [
        ("age + strata(street)", {}, "use formula.conditional"),
        ("age + cluster(street)", {}, "clusters option"),
        ("ns(age, df=3)", {}, "only if both are given the same knots"),
        ("i(street, age)", {}, r"as C\(g\):x"),
        ("s(age)", {}, "no penalised smooths"),
        ("age + (1 | street)", {}, "no random effects"),
        ("log(age) + (1 + log(age) || street)", {}, "no random effects"),
        ("age | street", {}, r"Only formula.linear.*add C\(g\). There are no instrumental"),
        ("age | street | income ~ count", {}, "no instrumental"),
        ("age + [income ~ count]", {}, "no instrumental"),
        ("age", {"cov": "HAC"}, "serial"),
        ("age", {"cov": "Newey-West", "sampling_weights": "count"}, "serial"),
        ("age", {"re_formula": "~age"}, "no random effects"),
        ("age", {"instruments": "count"}, "no instrumental"),
        ("age", {"family": "poisson"}, "formula.poisson"),
    ],
)
def test_what_is_absent_is_said_to_be(survey, terms, options, message):
    with pytest.raises(InputError, match=message) as caught:
        formula.logistic(f"drives ~ {terms}", survey, **options)
    assert "Did you mean" not in str(caught.value)


def test_bars_and_tildes_in_names_labels_and_conditions_are_no_syntax(survey):
    frame = survey.assign(**{"a|b~c": survey.age, "region": survey.region + "|~"})
    text = "minutes ~ `a|b~c` + I(((income > 4) | (count > 2)) * (region == 'west|~'))"
    assert len(formula.linear(text, frame).coefficients()) == 3


@pytest.mark.parametrize("fit", [formula.linear, formula.logistic, formula.poisson])
def test_the_frame_may_be_given_as_data(survey, fit):
    assert str(fit("drives ~ age", data=survey)) == str(fit("drives ~ age", survey))
    for frames in ({}, {"frame": survey, "data": survey}):
        with pytest.raises(InputError, match="one data frame"):
            fit("drives ~ age", **frames)


def test_cross_validation_takes_data(survey):
    options = {"l2": [1.0], "folds": "region"}
    wanted = formula.cross_validate(None, "minutes ~ age", survey, **options).scores()
    assert (
        formula.cross_validate(None, "minutes ~ age", data=survey, **options)
        .scores()
        .equals(wanted)
    )
