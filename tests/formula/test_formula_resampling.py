"""A formula's bootstrap, permutation test and screen, against other routes to the same answer."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import InputError, formula

KEY, TERMS = jax.random.key(0), "age + income + region"


@pytest.mark.parametrize("options", [{"freq_weights": "count"}, {"var_weights": "precision"}])
def test_bootstrap_errors_are_near_the_robust_ones(survey, options):
    model = formula.linear(f"minutes ~ {TERMS}", survey, cov="HC1", **options)
    table, expected = model.bootstrap(KEY, 2000), model.coefficients()
    assert table[["term", "estimate"]].equals(expected[["term", "estimate"]])
    assert_allclose(table.std_error, expected.std_error, rtol=0.08)
    for end in ("conf_low", "conf_high"):
        assert_allclose((table[end] - expected[end]) / expected.std_error, 0, atol=0.4)


def test_bootstrap_draws_the_models_clusters(survey):
    copies = pd.concat([survey.assign(person=range(300))] * 3)
    table = formula.linear(f"minutes ~ {TERMS}", copies, clusters="person").bootstrap(KEY, 2000)
    once = formula.linear(f"minutes ~ {TERMS}", survey).bootstrap(KEY, 2000)
    assert_allclose(table.iloc[:, 1:], once.iloc[:, 1:], rtol=1e-7)


def test_a_multiclass_bootstrap_is_of_contrasts_with_the_reference(survey):
    model = formula.logistic(f"mode ~ {TERMS}", survey)
    table, expected = model.bootstrap(KEY, 300), model.coefficients()
    assert table[["outcome", "term"]].equals(expected[["outcome", "term"]])
    assert_allclose(table.std_error, expected.std_error, rtol=0.25)
    assert np.all((table.conf_low < table.estimate) & (table.estimate < table.conf_high))


def test_a_level_that_resamples_lose_is_reported(survey):
    survey["region"] = ["west"] * 2 + ["east", "north"] * 149
    model = formula.linear(f"minutes ~ {TERMS}", survey)
    with pytest.warns(jaxreg.ReplicateWarning, match="constant or collinear"):
        table = model.bootstrap(KEY, 2000)
    assert table.failed.tolist() == [0, 0, 0, 0, pytest.approx(2000 * (298 / 300) ** 300, abs=45)]
    assert np.isinf(table.conf_high).tolist() == [False, False, False, False, True]
    robust = formula.linear(f"minutes ~ {TERMS}", survey, cov="HC1").coefficients().std_error
    assert_allclose(table.std_error[:4], robust[:4], rtol=0.08)


def test_a_level_of_one_row_has_no_bootstrap_error(survey):
    survey["region"] = ["alone", "east"] + ["east", "north"] * 149
    with pytest.warns(jaxreg.ReplicateWarning):
        table = formula.linear(f"minutes ~ {TERMS}", survey).bootstrap(KEY, 2000)
    assert table.std_error.isna().tolist() == [True, False, False, True, True]


def test_a_term_is_tested_with_its_interactions(survey):
    test = formula.linear("minutes ~ income + age * gender", survey).permutation_test(KEY, "gender")
    small, large = (smf.ols(f"minutes ~ income + age {x}", survey).fit() for x in ("", "* gender"))
    statistic, (_, p_value, df) = 300 * (1 - large.ssr / small.ssr), large.compare_f_test(small)
    assert (test.statistic, test.df) == (pytest.approx(statistic), df)
    assert test.p_value == pytest.approx(p_value, abs=0.02)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame])
def test_screening_a_frame(survey, convert):
    survey = survey[["minutes", "age", "region", "gender", "income", "household"]].copy()
    survey = survey.assign(male=survey.gender == "male", wave=1, gappy=survey.income.shift())
    frame = convert(survey.to_dict("list"))
    table = formula.linear("minutes ~ age + household + region", frame).screen(frame)
    assert type(table) is type(frame)
    assert list(table["column"]) == ["income", "male", "wave", "gappy"]
    assert list(table["status"]) == ["OK", "OK", "ALIASED", "INVALID_INPUT"]
    for row, name in enumerate(["income", "male"]):
        fit = smf.ols(f"minutes ~ age + household + region + I(1.0 * {name})", survey).fit()
        expected = fit.params.iloc[-1], fit.bse.iloc[-1], fit.pvalues.iloc[-1]
        assert_allclose([table[x][row] for x in ("estimate", "std_error", "p_value")], expected)


def test_refusals(survey):
    model = formula.linear(f"minutes ~ {TERMS}", survey)
    with pytest.raises(InputError, match="Did you mean 'region'"):
        model.permutation_test(KEY, "regoin")
    with pytest.raises(InputError, match=r"'text'.*numbers"):
        model.screen(survey.assign(text=survey.income.astype(str)), ["street", "text"])
    with pytest.raises(InputError, match="Did you mean 'street'"):
        model.screen(survey, "stret")
    with pytest.raises(InputError, match="no training rows"):
        model.without_data().bootstrap(KEY)
    with pytest.raises(InputError, match="not alike"):
        formula.linear(f"minutes ~ {TERMS}", survey, cov="HC1").permutation_test(KEY)
    with pytest.raises(InputError, match="penalised model has no bootstrap"):
        formula.linear(f"minutes ~ {TERMS}", survey, l2=0.1).bootstrap(KEY)
