"""Stepwise selection, held to a search that fits each formula from its text."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxreg
from jaxreg import InputError, formula

TERMS = ["age", "income", "gender", "region", "age:region", "gender:region"]


def search(fit, criterion, direction):
    def is_whole(terms):
        return all(part in terms for term in terms for part in term.split(":"))

    def value(terms):
        return fit(" + ".join(["1", *(term for term in TERMS if term in terms)])).figures[criterion]

    terms = set() if direction == "forward" else set(TERMS)
    path = [("", value(terms))]
    while True:
        allowed = {"forward": set(TERMS) - terms, "backward": terms, "both": TERMS}[direction]
        moves = [(term, value(terms ^ {term})) for term in allowed if is_whole(terms ^ {term})]
        best = min([path[-1], *moves], key=lambda move: move[1])
        if best is path[-1]:
            return path
        terms ^= {best[0]}
        path.append(best)


@pytest.mark.parametrize(
    ("model", "response", "criterion", "direction", "options"),
    [
        ("linear", "minutes", "aic", "backward", {"var_weights": "precision"}),
        ("linear", "minutes", "bic", "forward", {"freq_weights": "count"}),
        ("logistic", "drives", "bic", "both", {}),
        ("logistic", "mode", "aic", "forward", {"reference": "car"}),
        ("probit", "cbind(drives, household)", "bic", "backward", {}),
        ("poisson", "count", "aic", "backward", {"offset": "log(household)"}),
    ],
)
def test_steps(survey, model, response, criterion, direction, options):
    def fit(terms):
        link = {"link": model} if model == "probit" else {}
        fitter = getattr(formula, "logistic" if link else model)
        return fitter(f"{response} ~ {terms}", survey, **link, **options)

    how = {"model": model, "criterion": criterion, "direction": direction}
    found = formula.select(f"{response} ~ {' + '.join(TERMS)}", survey, **how, **options)
    terms, values = zip(*search(fit, criterion, direction), strict=True)
    assert tuple(found.steps.term) == terms
    np.testing.assert_allclose(found.steps[criterion], values, 1e-9)
    refitted = fit(found.model.specification.formula.partition("~")[2])
    pd.testing.assert_frame_equal(found.model.coefficients(), refitted.coefficients())


def test_both_adds_a_term_again():
    rng = np.random.default_rng(22)
    X = rng.normal(size=(30, 8)) @ rng.normal(size=(8, 8))
    frame = pd.DataFrame(X, columns=list("abcdefgh")).assign(y=X[:, 0] + 4 * rng.normal(size=30))
    backward, both = (
        formula.select("y ~ .", frame, direction=d).steps for d in ("backward", "both")
    )
    assert "add" in both.action.tolist()
    assert both.aic.iloc[-1] < backward.aic.iloc[-1]


def test_rows_stay_fixed_and_the_report_owns_up(survey, tmp_path):
    survey["odd name"] = survey.precision.where(survey.index >= 20)
    text = "minutes ~ poly(age, 2) + `odd name` + street + offset(log(income))"
    with pytest.warns(formula.IncompleteRowsWarning) as caught:
        found = formula.select(text, survey, criterion="bic", keep="poly(age, 2)")
    assert len(caught) == 1
    assert found.model.specification.formula == "minutes ~ poly(age, 2) + offset(log(income))"
    wanted = formula.linear(found.model.specification.formula, survey[20:])
    assert found.model.statistics() == pytest.approx(wanted.statistics())
    jaxreg.save(tmp_path / "model", found.model)
    loaded = jaxreg.load(tmp_path / "model")
    np.testing.assert_allclose(loaded.predict(survey[["age", "income"]]), wanted.predict(survey))
    for shown in found, found.model, loaded:
        assert "ignore the selection" in " ".join(shown.summary().notes)
    assert "drop odd name" in repr(found)
    kept = formula.select(
        "minutes ~ `odd name` * gender",
        pl.from_dict(survey[20:].to_dict("list")),
        keep="odd name:gender",
    )
    assert kept.model.specification.formula == "minutes ~ `odd name` + gender + `odd name`:gender"
    assert "start" in repr(kept)


def test_without_an_intercept_the_next_factor_takes_every_level(survey):
    found = formula.select("minutes ~ 0 + gender + region", survey, criterion="bic", keep="region")
    wanted = formula.linear("minutes ~ 0 + region", survey)
    pd.testing.assert_frame_equal(found.model.coefficients(), wanted.coefficients())
    assert found.steps.df.tolist() == [0, 1]


@pytest.mark.parametrize("terms", ["income + age * gender", "precision + age:gender", "precision"])
def test_absorbed_effects_stay_as_their_indicators_would(survey, terms):
    found = formula.select(f"minutes ~ {terms} | street", survey)
    wanted = formula.select(f"minutes ~ {terms} + C(street)", survey, keep="C(street)")
    pd.testing.assert_frame_equal(found.steps, wanted.steps)
    refitted = formula.linear(found.model.specification.formula, survey)
    np.testing.assert_allclose(refitted.predict(), wanted.model.predict())


def test_a_repeated_term_goes(survey):
    found = formula.select("minutes ~ income + I(2 * income)", survey)
    assert found.steps.df.tolist() == [0, 0]


def test_forward_needs_no_estimate_of_the_whole(survey):
    survey["leak"] = survey.drives
    with pytest.raises(jaxreg.SeparationError, match="leak"):
        formula.select("drives ~ income + leak", survey, model="logistic")
    with pytest.warns(UserWarning, match="Passed over 'leak'"):
        found = formula.select(
            "drives ~ income + leak", survey, model="logistic", direction="forward"
        )
    assert found.steps.term.tolist() == ["", "income"]
    with pytest.raises(InputError, match="exactly"):
        formula.select("minutes ~ age + income", survey.head(3))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"clusters": "street"}, "trust the likelihood"),
        ({"sampling_weights": "precision"}, "no likelihood"),
        ({"l1": 0.1}, "penalised"),
        ({"firth": True}, "penalty differs"),
        ({"model": "baseline"}, "no model"),
        ({"criterion": "AIC"}, "Did you mean 'aic'"),
        ({"direction": "up"}, "no direction"),
        ({"keep": "agee"}, "Did you mean 'age'"),
        ({"weights": "count"}, "freq_weights"),
    ],
)
def test_refusals(survey, options, reason):
    with pytest.raises(InputError, match=reason):
        formula.select("drives ~ age", survey, **options)
