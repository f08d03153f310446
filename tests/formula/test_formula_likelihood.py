"""Profile intervals, likelihood-ratio tests, and screens of factors."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import optimize, special, stats

import jaxreg
from jaxreg import InputError, formula, plot

TERMS = "age + gender * region"
MODELS = {
    "linear": (formula.linear, "minutes", {"var_weights": "precision"}),
    "logit": (formula.logistic, "drives", {"freq_weights": "count"}),
    "probit": (formula.logistic, "drives", {"link": "probit"}),
    "cloglog": (formula.logistic, "drives", {"link": "cloglog"}),
    "groups": (formula.logistic, "cbind(drives, household)", {}),
    "poisson": (formula.poisson, "count", {"offset": "log(household)"}),
    "softmax": (formula.logistic, "mode", {}),
}


@pytest.fixture
def separated(survey):
    frame = survey.head(90).copy()
    frame["rare"] = np.arange(90) < 7
    frame.loc[frame.rare, "drives"] = 1
    return frame


@pytest.mark.parametrize("name", MODELS)
def test_each_ratio_is_that_of_two_fits(survey, name):
    fitter, response, options = MODELS[name]

    def fit(terms):
        return fitter(f"{response} ~ {terms}", survey, **options)

    pairs = [("gender * region", TERMS), ("age + gender + region", TERMS)]
    pairs[1:1] = [(f"age + {other}", "age + gender + region") for other in ("region", "gender")]
    model = fit(TERMS)
    found = model.term_tests(test="lr")
    drops = [fit(a).figures["deviance"] - fit(b).figures["deviance"] for a, b in pairs]
    df = np.array([1, 1, 2, 2]) * (2 if name == "softmax" else 1)
    scale = df * model.figures["residual_sd"] ** 2 if name == "linear" else 1
    np.testing.assert_allclose(found.statistic, np.divide(drops, scale), 1e-6)
    np.testing.assert_array_equal(found.df, df)
    if name != "softmax":
        age = model.coefficients(interval="profile").set_index("term").loc["age"]
        assert age.p_value == pytest.approx(found.p_value[0], 1e-6)


def test_ratios_have_the_ends_at_which_an_offset_costs_the_quantile(survey):
    for fitter, text, call in [
        (formula.logistic, "drives ~ region", "odds_ratios"),
        (formula.poisson, "count ~ region", "rate_ratios"),
    ]:
        model = fitter(f"{text} + age", survey, level=0.8)
        row = getattr(model, call)(interval="profile").iloc[-1]
        for end in np.log([row.conf_low, row.conf_high]):
            fixed = fitter(text, survey.assign(known=end * survey.age), offset="known")
            rise = fixed.figures["deviance"] - model.figures["deviance"]
            assert rise == pytest.approx(stats.chi2.isf(0.2, 1), 1e-5)


def test_collinear_terms_are_tested_for_what_the_others_cannot_supply(survey):
    with pytest.warns(jaxreg.CollinearityWarning):
        model = formula.logistic(
            "drives ~ west + region", survey.assign(west=survey.region == "west")
        )
    found = model.term_tests(test="lr")
    pair = (formula.logistic(f"drives ~ {t}", survey) for t in ("I(region == 'west')", "region"))
    assert found.df.tolist() == [0, 1]
    np.testing.assert_allclose(found.statistic, formula.compare(*pair).statistic, 1e-6)


def test_firth_tests_keep_the_larger_models_penalty(separated):
    model = formula.logistic("drives ~ rare + region", separated, firth=True)
    X = np.column_stack(
        [np.ones(90), separated.rare, separated.region == "north", separated.region == "west"]
    )

    def least(basis):
        def loss(u):
            z = X @ basis @ u
            information = X.T * (special.expit(z) * special.expit(-z)) @ X
            total = np.logaddexp(0, z).sum() - separated.drives.to_numpy() @ z
            return 2 * total - np.linalg.slogdet(information)[1]

        return optimize.minimize(loss, np.zeros(basis.shape[1])).fun

    def ratio(*kept):
        return least(np.eye(4)[:, kept]) - least(np.eye(4))

    np.testing.assert_allclose(model.term_tests().statistic, [ratio(0, 2, 3), ratio(0, 1)], 1e-5)
    assert model.statistics()["lr"] == pytest.approx(ratio(0), 1e-5)
    assert model.odds_ratios().p_value[0] == pytest.approx(stats.chi2.sf(ratio(0, 2, 3), 1), 1e-5)
    merged = least(np.eye(4)[:, :3] + np.eye(4, 3, -1) * [0, 0, 1]) - least(np.eye(4))
    for terms, wanted in [
        ("rare", ratio(0, 1)),
        ("0 + I(1 * rare)", ratio(1)),
        ("rare + I(region == 'east')", merged),
    ]:
        smaller = formula.logistic(f"drives ~ {terms}", separated, firth=True)
        assert formula.compare(model, smaller).statistic[1] == pytest.approx(wanted, 1e-5)
    screened = formula.logistic("drives ~ region", separated, firth=True).screen(separated, "rare")
    assert screened.p_value[0] == pytest.approx(model.odds_ratios().p_value[0], 1e-5)
    with pytest.raises(InputError, match="Only one of"):
        formula.compare(formula.logistic("drives ~ region", separated), model)


def test_firth_shows_its_profile_everywhere(separated, tmp_path):
    model = formula.logistic("drives ~ rare + age", separated, firth=True)
    profile, wald = (model.odds_ratios(interval=kind) for kind in ("profile", "wald"))
    assert wald.conf_low[0] < 1 < profile.conf_low[0]
    jaxreg.save(tmp_path / "model", model)
    jaxreg.save(tmp_path / "again", jaxreg.load(tmp_path / "model"))
    for copy in model, model.without_data(), jaxreg.load(tmp_path / "again"):
        pd.testing.assert_frame_equal(copy.odds_ratios(), profile)
        pd.testing.assert_frame_equal(copy.odds_ratios(interval="wald"), wald)
        pd.testing.assert_frame_equal(copy.term_tests(), model.term_tests(test="lr"))
        assert f"{profile.conf_high[0]:.3f}" in repr(copy)
        assert "Wald" not in repr(copy)
    ends = plot.coefficients(copy, odds_ratios=True).collections[0].get_segments()[0][:, 0]
    np.testing.assert_allclose(ends, [profile.conf_low[0], profile.conf_high[0]])

    older = dataclasses.replace(copy, refits=None)  # As files of formats 1 and 2 are.
    pd.testing.assert_frame_equal(older.odds_ratios(), wald)
    assert "can mislead" in " ".join(older.summary().notes)
    with pytest.raises(InputError, match="no training rows"):
        older.coefficients(interval="profile")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"cov": "HC1"}, "robust errors"),
        ({"clusters": "street"}, "clustered errors"),
        ({"sampling_weights": "precision"}, "no simple sample"),
        ({"l2": 0.1}, "penalised"),
    ],
)
def test_refusals_give_the_reason(survey, options, reason):
    for model in (f("drives ~ age", survey, **options) for f in (formula.logistic, formula.linear)):
        with pytest.raises(InputError, match=reason):
            model.coefficients(interval="profile")
        with pytest.raises(InputError, match=reason):
            model.term_tests(test="lr")


def test_other_refusals(survey):
    model = formula.logistic("mode ~ age", survey, scheme="one_vs_rest")
    assert model.coefficients(interval="profile").conf_low.notna().all()
    with pytest.raises(InputError, match="separate fits"):
        model.term_tests(test="lr")
    with pytest.raises(InputError, match="test must be"):
        model.term_tests(test="LRT")
    with pytest.raises(InputError, match="interval must be"):
        model.coefficients(interval="score")


def test_overdispersed_counts_get_quasi_likelihood_tests(survey):
    survey["trips"] = np.random.default_rng(0).negative_binomial(0.5, 0.05, len(survey))
    texts = "trips ~ age", "trips ~ age + region"
    small, large = (formula.poisson(text, survey) for text in texts)
    less, more = (smf.glm(text, survey, family=sm.families.Poisson()).fit() for text in texts)
    dispersion = more.pearson_chi2 / more.df_resid
    ratio = (less.deviance - more.deviance) / 2 / dispersion
    wald = more.wald_test(np.eye(4)[1:3], scalar=True).statistic / 2 / dispersion
    for call, wanted in [
        (lambda: formula.compare(small, large), ratio),
        (lambda: large.term_tests(test="lr"), ratio),
        (large.term_tests, wald),
    ]:
        with pytest.warns(formula.OverdispersionWarning, match="F tests"):
            found = call().iloc[1]
        assert found.statistic == pytest.approx(wanted, 1e-5)
        assert found.p_value == pytest.approx(stats.f.sf(wanted, 2, more.df_resid), 1e-5)
    with pytest.warns(formula.OverdispersionWarning, match="too narrow"):
        large.rate_ratios(interval="profile")


@pytest.mark.parametrize(
    ("fitter", "text", "options"),
    [
        (formula.linear, "minutes ~ age", {"clusters": "street"}),
        (formula.logistic, "drives ~ age", {"freq_weights": "count"}),
        (formula.poisson, "count ~ age", {"cov": "HC3"}),
    ],
)
def test_a_screened_factor_has_the_test_of_its_term(survey, fitter, text, options):
    found = fitter(text, survey, **options).screen(survey, ["region", "income", "gender"])
    larger = [fitter(f"{text} + {name}", survey, **options) for name in found.column]
    np.testing.assert_allclose(found.p_value, [m.term_tests().p_value[1] for m in larger], 1e-5)
    wanted = [np.nan, *(m.coefficients().estimate[2] for m in larger[1:])]
    np.testing.assert_allclose(found.estimate, wanted, 1e-5)
    assert found.status.tolist() == ["OK"] * 3


def test_a_screened_factor_fails_alone(survey):
    survey["gaps"], survey["copy"], survey["same"] = survey.region.shift(), survey.gender, "a"
    survey["leak"] = np.where(survey["mode"] == "car", "yes", "no")
    found = formula.logistic("mode ~ gender", survey).screen(
        survey, ["gaps", "copy", "same", "leak", "region"]
    )
    assert found.status[::2].tolist() == ["INVALID_INPUT", "ALIASED", "ALIASED", "SEPARATED", "OK"]
    assert found.p_value.notna().tolist() == [False] * 8 + [True] * 2
