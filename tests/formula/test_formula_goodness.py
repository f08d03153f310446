"""Residuals, tests of fit and the AUC's interval, against statsmodels and R."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.stats.diagnostic import het_breuschpagan, linear_reset

import jaxreg
from jaxreg import InputError, formula, metrics

DRIVES, MINUTES = "drives ~ age + income + region", "minutes ~ age + income"


@pytest.fixture
def frame(survey):
    rng = np.random.default_rng(1)
    survey["trips"] = rng.poisson(np.exp(2.5 + 0.05 * survey.income))
    survey["yes"] = rng.binomial(40, 1 / (1 + np.exp(-0.03 * (survey.age - 40))))
    return survey.assign(no=40 - survey.yes)


def checks(model, *frame, **options):
    return model.goodness_of_fit(*frame, **options).set_index("test")


def figures(table, name):
    return table.loc[name, ["statistic", "p_value"]].astype(float)


def clustered(frame):
    return {"cov_type": "cluster", "cov_kwds": {"groups": frame.street}}


def test_linear_tests(frame):
    theirs, ours = smf.ols(MINUTES, frame).fit(), checks(formula.linear(MINUTES, frame))
    wanted = het_breuschpagan(theirs.resid, theirs.model.exog)[:2]
    assert_allclose(figures(ours, "breusch_pagan"), wanted)
    for cov, options in ("classical", {}), ("HC3", {"cov_type": "HC3"}):
        reset = linear_reset(theirs, use_f=True, **options)
        ours = checks(formula.linear(MINUTES, frame, cov=cov))
        assert_allclose(figures(ours, "reset"), [reset.fvalue, reset.pvalue], rtol=1e-6)


def test_unequal_variance_follows_weights_and_clusters(frame):
    frame["precision"] = frame.income**-2.0
    theirs = smf.wls(MINUTES, frame, weights=frame.precision).fit()
    ours = checks(formula.linear(MINUTES, frame, var_weights="precision"))
    wanted = het_breuschpagan(theirs.wresid, theirs.model.exog)[:2]
    assert_allclose(figures(ours, "breusch_pagan"), wanted)
    frame["square"] = smf.ols(MINUTES, frame).fit().resid ** 2
    theirs = smf.ols("square ~ age + income", frame).fit(**clustered(frame))
    ours = checks(formula.linear(MINUTES, frame, clusters="street"))
    assert_allclose(figures(ours, "breusch_pagan"), [theirs.fvalue, theirs.f_pvalue])


@pytest.mark.parametrize(
    ("fitter", "ours", "theirs", "family"),
    [
        (formula.poisson, "trips ~ income", "trips ~ income", sm.families.Poisson()),
        (formula.logistic, "cbind(yes, no) ~ age", "yes + no ~ age", sm.families.Binomial()),
    ],
)
def test_grouped_data(frame, fitter, ours, theirs, family):
    model, theirs = fitter(ours, frame), smf.glm(theirs, frame, family=family).fit()
    for name, statistic in ("deviance", theirs.deviance), ("pearson", theirs.pearson_chi2):
        wanted = [statistic, stats.chi2.sf(statistic, theirs.df_resid)]
        assert_allclose(figures(checks(model), name), wanted, rtol=1e-6)
        assert_allclose(model.residuals(kind=name), getattr(theirs, f"resid_{name}"), atol=1e-5)


def test_small_counts_get_a_test_that_holds_for_them(frame):
    frame["trips"] = np.random.default_rng(2).negative_binomial(2, 0.7, len(frame))
    ours = checks(formula.poisson("trips ~ age", frame))
    assert ours.p_value[["deviance", "pearson"]].isna().all()
    assert "below 5" in ours.note["deviance"]
    y, mean = frame.trips, smf.glm("trips ~ age", frame, family=sm.families.Poisson()).fit().mu
    wanted = stats.ttest_1samp(((y - mean) ** 2 - y) / mean, 0, alternative="greater")
    assert_allclose(figures(ours, "overdispersion"), wanted, rtol=1e-5)


def test_binary_rows(frame):
    ours = checks(formula.logistic(DRIVES, frame))
    # R, with the fitted values cut at their deciles.
    assert_allclose(ours.loc["hosmer_lemeshow", ["statistic", "df"]].tolist(), [6.405905304, 8])
    assert np.isnan(ours.statistic["calibration_slope"])
    assert "held-out" in ours.note["calibration_slope"]
    frame["z"] = smf.logit(DRIVES, frame).fit(disp=0).fittedvalues
    theirs = smf.logit(f"{DRIVES} + I(z**2) + I(z**3)", frame).fit(disp=0)
    wanted = theirs.wald_test(np.eye(7)[5:], scalar=True)
    assert_allclose(figures(ours, "reset"), [wanted.statistic, wanted.pvalue], rtol=1e-5)


@pytest.mark.parametrize("response", ["drives", "mode"])
def test_rows_of_a_few_kinds_are_tested_against_the_saturated_model(frame, response):
    small, full = (formula.logistic(f"{response} ~ region {op} gender", frame) for op in "+*")
    wanted = formula.compare(small, full).loc[1, ["statistic", "p_value"]].astype(float)
    assert_allclose(figures(checks(small), "deviance"), wanted, rtol=1e-6)
    assert "hosmer_lemeshow" not in checks(small).index
    assert checks(full).p_value.isna().all()


def test_one_surprise_in_a_nearly_certain_group_is_not_a_misfit():
    rng = np.random.default_rng(3)
    x = rng.normal(size=4300)
    rows = pd.DataFrame({"x": x, "y": 4 * x + rng.logistic(size=4300) > 0})
    model, new = formula.logistic("y ~ x", rows[300:]), rows[:300].copy()
    new.loc[new.x.idxmin(), "y"] = True
    result = checks(model, new).loc["hosmer_lemeshow"]
    assert result.df < 10
    assert result.p_value > 0.05


def test_small_groups_are_pooled_as_their_trials_would_be(frame):
    copies = frame.loc[frame.index.repeat(frame["count"])]
    wanted = figures(checks(formula.logistic(DRIVES, copies)), "hosmer_lemeshow")
    groups = frame.assign(yes=frame.drives * frame["count"], no=(1 - frame.drives) * frame["count"])
    ours = checks(formula.logistic(DRIVES.replace("drives", "cbind(yes, no)"), groups))
    assert_allclose(figures(ours, "hosmer_lemeshow"), wanted, rtol=1e-5)
    assert np.isnan(ours.p_value["deviance"])


def test_hosmer_lemeshow_for_three_classes(frame):
    model = formula.logistic("mode ~ age + income", frame)
    chances = model.predict_proba()
    group = pd.qcut(1 - chances.bicycle, 5)
    observed, expected = (
        x.groupby(group, observed=True).sum() for x in (pd.get_dummies(frame["mode"]), chances)
    )
    statistic = ((observed - expected) ** 2 / expected).to_numpy().sum()
    wanted = [statistic, stats.chi2.sf(statistic, 6)]
    assert_allclose(figures(checks(model, groups=5), "hosmer_lemeshow"), wanted)


@pytest.mark.parametrize("options", [{}, {"l2": 0.1}, {"clusters": "street"}])
def test_calibration_on_held_out_rows(frame, options):
    model, new = formula.logistic(DRIVES, frame[:150], **options), frame[150:].copy()
    new["z"] = stats.logistic.ppf(model.predict_proba(new)[1])
    ours = checks(model.without_data(), new)
    for name, text, offset, k in ("intercept", "1", new.z, 0), ("slope", "z", None, 1):
        theirs = smf.glm(f"drives ~ {text}", new, family=sm.families.Binomial(), offset=offset)
        theirs = theirs.fit(**clustered(new) if "clusters" in options else {})
        estimate, se = theirs.params.iloc[k], theirs.bse.iloc[k]
        # statsmodels allows for the coefficients, and R and we do not.
        se *= np.sqrt((149 - k) / 149) if "clusters" in options else 1
        got = ours.loc[f"calibration_{name}", ["estimate", "statistic", "conf_high"]].tolist()
        wanted = [estimate, ((estimate - k) / se) ** 2, estimate + stats.norm.isf(0.025) * se]
        assert_allclose(got, wanted, rtol=1e-4)
    if "clusters" in options:
        assert "independent rows" in ours.note["hosmer_lemeshow"]
    else:
        assert ours.df["hosmer_lemeshow"] == 10


@pytest.mark.parametrize(
    ("fitter", "text"),
    [(formula.linear, MINUTES), (formula.logistic, DRIVES), (formula.poisson, "trips ~ age")],
)
def test_frequencies_equal_repeated_rows_which_are_known_as_the_training_rows(frame, fitter, text):
    copies = frame.loc[frame.index.repeat(frame["count"])]
    weighted, repeated = fitter(text, frame, freq_weights="count"), fitter(text, copies)
    pd.testing.assert_frame_equal(checks(weighted), checks(repeated.without_data(), copies[::-1]))
    squares = weighted.residuals(kind="deviance") ** 2
    assert_allclose(frame["count"] @ squares, weighted.statistics()["deviance"])


@pytest.mark.parametrize("cov", ["classical", "HC1"])
def test_absorbed_effects_are_tested_as_their_dummies_are(frame, cov):
    model = formula.linear(f"{MINUTES} | street", frame, cov=cov)
    theirs = smf.ols(f"{MINUTES} + C(street)", frame).fit()
    assert_allclose(model.residuals(kind="deviance"), theirs.resid, atol=1e-6)
    frame["z"] = frame[["age", "income"]] @ theirs.params[["age", "income"]]
    larger = smf.ols(f"{MINUTES} + C(street) + I(z**2) + I(z**3)", frame)
    wanted = larger.fit(cov_type=cov.replace("classical", "nonrobust")).f_test(np.eye(34)[32:])
    assert_allclose(figures(checks(model), "reset"), [wanted.fvalue, wanted.pvalue], rtol=1e-6)
    assert np.isnan(checks(model).p_value["breusch_pagan"])
    ours = checks(model, frame[:100])
    slope = np.polyfit(theirs.fittedvalues[:100], frame.minutes[:100], 1)[0]
    assert_allclose(ours.estimate["calibration_slope"], slope, rtol=1e-6)


def test_a_second_kind_of_cluster_that_nests_in_the_first_changes_nothing(frame):
    frame["house"] = frame.street * 10 + frame.household
    one, two = (
        formula.logistic(DRIVES, frame, clusters=c) for c in ("street", ["street", "house"])
    )
    assert_allclose(auc_ends(two, frame[:200]), auc_ends(one, frame[:200]))
    pd.testing.assert_frame_equal(checks(two, frame[:200]), checks(one, frame[:200]))


def test_a_survey_is_tested_with_its_own_errors(frame):
    model = formula.logistic(DRIVES, frame, sampling_weights="precision")
    frame["z"] = stats.logistic.ppf(model.predict_proba()[1])
    larger = formula.logistic(f"{DRIVES} + I(z**2) + I(z**3)", frame, sampling_weights="precision")
    wanted = jaxreg.wald_test(larger.inference, np.arange(7) > 4)
    assert_allclose(figures(checks(model), "reset"), [wanted.statistic, wanted.p_value], rtol=1e-5)
    assert np.isnan(checks(model).p_value["hosmer_lemeshow"])


def test_residuals_follow_the_frames_rows(frame):
    frame.loc[3, "age"] = None
    with pytest.warns(formula.IncompleteRowsWarning):
        model = formula.linear(MINUTES, frame, var_weights="precision")
    theirs = smf.wls(MINUTES, frame, weights=frame.precision).fit()
    assert_allclose(model.residuals(), theirs.resid.reindex(frame.index))
    assert_allclose(model.residuals(kind="pearson").dropna(), theirs.wresid)
    assert model.residuals(pl.from_pandas(frame[:5]), kind="deviance").null_count() == 1


def test_refusals(frame):
    exact = formula.linear(MINUTES, frame.assign(minutes=frame.age / 3))
    modes = formula.logistic("mode ~ age", frame, scheme="one_vs_rest")
    streets = formula.linear(MINUTES, frame, clusters="street")
    for call, message in [
        (exact.goodness_of_fit, "fit is exact"),
        (formula.linear(MINUTES, frame, l2=1).goodness_of_fit, "penalised.*held-out"),
        (modes.goodness_of_fit, "no joint likelihood"),
        (modes.residuals, "three or more classes"),
        (lambda: streets.goodness_of_fit(frame.drop(columns="street")), "clustered by 'street'"),
        (lambda: streets.goodness_of_fit(groups=2), "at least 3"),
        (lambda: streets.residuals(kind="working"), "the choices are"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def auc_ends(model, *frame):
    return model.evaluate(*frame).by_class()[["auc_low", "auc_high"]].to_numpy()


def test_evaluation_has_delongs_interval_and_specificity(frame):
    model = formula.logistic(DRIVES, frame)
    # R's pROC.
    assert_allclose(auc_ends(model), [[0.6695486334, 0.7841120809]] * 2)
    table = model.evaluate().by_class()
    assert_allclose(table.specificity, table.recall[::-1])
    assert "AUC high" in str(model.evaluate())


def test_the_aucs_interval_allows_for_clusters_and_sampling_weights(frame):
    model = formula.logistic(DRIVES, frame, clusters="street", sampling_weights="precision")
    y, chances, weights, _ = model.outcomes()

    def auc(street, step):
        return metrics.roc_auc(
            y, chances[:, 1], weights=weights * (1 + step * (frame.street == street).to_numpy())
        )

    shifts = np.array([auc(g, 1e-5) - auc(g, -1e-5) for g in range(30)]) / 2e-5
    margin = stats.t.isf(0.025, 29) * np.sqrt(30 / 29 * shifts @ shifts)
    assert_allclose(auc_ends(model)[1], [auc(0, 0) - margin, auc(0, 0) + margin])
    unclustered = frame.drop(columns="street")
    assert np.isnan(auc_ends(model, unclustered)).all()
    assert "clustered by 'street'" in str(model.evaluate(unclustered))
