"""Sampling weights, against the formulas written out."""

import jax
import numpy as np
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import jaxreg
from jaxreg import formula

WEIGHTED = {"sampling_weights": "precision"}
MODELS = [
    (formula.linear, "minutes ~ age + region"),
    (formula.logistic, "drives ~ age + region"),
    (formula.logistic, "mode ~ age + region"),
]


def written_out(model, frame, units):
    """The covariance, and the weighted sum of the scores."""
    X, w = smf.ols("minutes ~ age + region", frame).exog[:, [0, 3, 1, 2]], frame.precision.values
    y, mean, _, classes = model.outcomes()
    if classes:
        p = mean[:, 1:]
        residual = np.eye(len(classes))[y][:, 1:] - p
        curvature = p[:, :, None] * (np.eye(p.shape[1]) - p[:, None])
    else:
        residual, curvature = (y - mean)[:, None], np.ones((len(y), 1, 1))
    scores = np.einsum("n,nk,np->nkp", w, residual, X).reshape(len(y), -1)
    hessian = np.einsum("n,nkl,np,nq->kplq", w, curvature, X, X).reshape(scores.shape[1], -1)
    totals = np.array([scores[units == unit].sum(0) for unit in np.unique(units)])
    half = np.linalg.solve(hessian, totals.T)
    return len(totals) / (len(totals) - 1) * half @ half.T, half.sum(1)


@pytest.mark.parametrize("clusters", [None, "street"])
@pytest.mark.parametrize(("fit", "text"), MODELS)
def test_errors_and_tests_are_design_based(survey, fit, text, clusters):
    model = fit(text, survey, clusters=clusters, **WEIGHTED)
    units = survey[clusters].values if clusters else np.arange(300)
    covariance, newton_step = written_out(model, survey, units)
    table, se = model.coefficients(), np.sqrt(np.diag(covariance))
    df = len(set(units)) - len(table)
    assert_allclose(newton_step, 0, atol=1e-6)
    assert_allclose(table.std_error, se, rtol=1e-6)
    assert_allclose(table.p_value, 2 * stats.t.sf(abs(table.estimate / se), df), rtol=1e-5)
    assert_allclose(table.conf_high, table.estimate + stats.t.isf(0.025, df) * se, rtol=1e-5)

    own = table.term.str.startswith("region").values
    b = table.estimate.values[own]
    f = b @ np.linalg.solve(covariance[np.ix_(own, own)], b) / len(b)
    found = model.term_tests().iloc[1]
    assert_allclose([found.statistic, found.p_value], [f, stats.f.sf(f, len(b), df)], rtol=1e-5)
    figures = model.statistics()
    assert (figures["nobs"], figures["df_residual"]) == (300, df)
    assert_allclose(figures["f_p_value"], stats.f.sf(figures["f"], figures["df_model"], df))
    assert not figures.keys() & {"loglik", "aic", "bic", "lr", "adj_r2"}
    assert f"Tests have {df} degrees of freedom" in " ".join(model.summary().notes)


@pytest.mark.parametrize(
    ("fit", "text", "options"),
    [
        (formula.linear, "minutes ~ bs(age, df=4) + scale(income)", {"var_weights": "count"}),
        (formula.logistic, "drives ~ age + offset(income)", {"clusters": "street"}),
        (formula.logistic, "mode ~ age", {"scheme": "one_vs_rest"}),
        (formula.logistic, "mode ~ age", {"scheme": "baseline", "clusters": "street"}),
        (formula.logistic, "mode ~ age", {"l2": 0.1}),
    ],
)
def test_the_unit_of_the_weights_changes_nothing(survey, fit, text, options):
    small, large = (
        fit(text, survey.assign(precision=survey.precision * c), **WEIGHTED, **options)
        for c in (1e-6, 1e6)
    )
    assert str(small) == str(large)
    assert_allclose(*(m.marginal_effects().std_error for m in (small, large)), rtol=1e-6)


def test_averages_are_over_the_population(survey):
    text, population = "drives ~ age + region", survey.loc[survey.index.repeat(survey["count"])]
    model = formula.logistic(text, survey, sampling_weights="count")
    census = formula.logistic(text, population)
    assert_allclose(model.marginal_effects().estimate, census.marginal_effects().estimate, 1e-6)
    assert_allclose(model.profile("region").estimate, census.profile("region").estimate, 1e-6)
    assert_allclose(model.vif().vif, census.vif().vif)
    assert_allclose(model.statistics()["pseudo_r2"], census.statistics()["pseudo_r2"])
    wanted = census.evaluate().statistics() | {"nobs": 300}
    assert model.evaluate(survey).statistics() == pytest.approx(wanted)


@pytest.mark.parametrize("clusters", [None, "street"])
def test_frequencies_are_copies_of_sampled_rows(survey, clusters):
    text, options = "minutes ~ age", {"clusters": clusters, **WEIGHTED}
    copies = formula.linear(text, survey.loc[survey.index.repeat(survey["count"])], **options)
    model = formula.linear(text, survey, freq_weights="count", **options)
    assert model.statistics() == pytest.approx(copies.statistics())


def test_too_few_clusters_leave_errors_but_no_tests(survey):
    model = formula.logistic("drives ~ age + income", survey, clusters="region", **WEIGHTED)
    table = model.coefficients()
    assert table.std_error.notna().all()
    assert table[["p_value", "conf_low"]].isna().all(axis=None)
    assert model.term_tests().p_value.isna().all()
    assert "need more clusters than coefficients" in " ".join(model.summary().notes)


def test_resampling_keeps_weights_with_their_rows(survey):
    survey["pw"], key = 1000 * survey["count"], jax.random.key(0)
    model = formula.linear("minutes ~ age", survey, sampling_weights="pw")
    assert_allclose(model.bootstrap(key).std_error, model.coefficients().std_error, rtol=0.1)

    options = {"l2": [1.0], "standardise": False, "sampling_weights": "pw"}
    tuning = formula.cross_validate(key, "minutes ~ age", survey, **options)
    folds, loss = tuning.validation.folds, 0
    for fold in range(5):
        rest = formula.linear("minutes ~ age", survey[folds != fold], sampling_weights="pw", l2=1.0)
        y, mean, _, _ = rest.outcomes(held := survey[folds == fold])
        loss += held.pw @ (y - mean) ** 2 / survey.pw.sum()
    assert_allclose(tuning.scores().score, loss, rtol=1e-6)
    assert tuning.model.statistics()["nobs"] == 300


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, f: formula.compare(m, m), "no likelihood to compare"),
        (lambda m, f: m.influence(), "weights for precisions"),
        (lambda m, f: m.permutation_test(jax.random.key(0)), "cannot be exchanged"),
        (lambda m, f: m.screen(f), "not a survey's"),
        (lambda m, f: m.intervals(kind="prediction"), "classical errors"),
        (lambda m, f: m.evaluate(f.drop(columns="precision")), "precision"),
        (lambda m, f: formula.linear("age ~ 1", f, cov="classical", **WEIGHTED), "leave out cov"),
        (lambda m, f: formula.logistic("drives ~ 1", f, firth=True, **WEIGHTED), "firth corrects"),
        (
            lambda m, f: formula.cross_validate(None, "age ~ 1", f, folds="loo", **WEIGHTED),
            "without sampling_weights",
        ),
        (
            lambda m, f: formula.linear("age ~ 1", f, freq_weights="precision", clusters="street"),
            "pass sampling_weights='precision' instead",
        ),
    ],
)
def test_what_has_no_meaning_is_refused(survey, call, message):
    with pytest.raises(jaxreg.InputError, match=message):
        call(formula.linear("minutes ~ age", survey, **WEIGHTED), survey)


def test_a_saved_model_is_still_a_survey(survey, tmp_path):
    model = formula.logistic("drives ~ age + region", survey, clusters="street", **WEIGHTED)
    jaxreg.save(tmp_path / "model", model)
    loaded = jaxreg.load(tmp_path / "model")
    assert str(loaded) == str(model)
    assert loaded.marginal_effects(survey).equals(model.marginal_effects())
