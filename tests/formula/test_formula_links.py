"""A formula's tables for counts, for groups of trials, and for links other than the logit."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from statsmodels.genmod.families import Binomial, Poisson, links

import jaxreg
from jaxreg import formula

TEXT = "trips ~ age + income"


@pytest.fixture
def trips(survey):
    rate = survey.household * np.exp(0.02 * survey.age - 0.2 * survey.income)
    return survey.assign(trips=np.random.default_rng(0).poisson(rate))


def test_tables_match_statsmodels(trips):
    model, theirs = formula.poisson(TEXT, trips), smf.poisson(TEXT, trips).fit(disp=0, tol=1e-12)
    table = model.coefficients()
    assert_allclose(table.estimate, theirs.params, rtol=1e-6)
    assert_allclose(table.std_error, theirs.bse, rtol=1e-6)
    assert_allclose(model.predict(), theirs.predict(), rtol=1e-6)
    ends = theirs.get_prediction(which="linear").conf_int()
    assert_allclose(model.intervals()[["conf_low", "conf_high"]], np.exp(ends), rtol=1e-6)
    with pytest.warns(formula.OverdispersionWarning):
        effects, margins = model.marginal_effects(), theirs.get_margeff()
    assert_allclose(effects.estimate, margins.margeff, rtol=1e-6)
    assert_allclose(effects.std_error, margins.margeff_se, rtol=1e-6)
    assert_allclose(model.statistics()["lr"], theirs.llr, rtol=1e-6)
    figures = [model.statistics()[name] for name in ("loglik", "aic", "pseudo_r2")]
    assert_allclose(figures, [theirs.llf, theirs.aic, theirs.prsquared], rtol=1e-6)
    with pytest.warns(formula.OverdispersionWarning):  # The exposure is left out.
        compared = formula.compare(formula.poisson("trips ~ 1", trips), model)
    assert_allclose(compared.statistic[1], theirs.llr / 2 / model.figures["dispersion"], rtol=1e-6)
    ratios = model.rate_ratios()[["rate_ratio", "conf_low", "conf_high"]]
    assert_allclose(ratios, np.exp(np.c_[theirs.params, theirs.conf_int()][1:]), rtol=1e-6)
    assert_allclose(model.statistics()["dispersion"], (theirs.resid_pearson**2).sum() / 297, 1e-6)
    assert "Rate ratio" in str(model)
    assert "Poisson regression" in str(model)
    assert "Odds ratio" not in str(model)


@pytest.mark.parametrize(
    ("name", "link"), [("probit", links.Probit()), ("cloglog", links.CLogLog())]
)
def test_no_table_stays_logistic(trips, name, link):
    trips = trips.assign(trips=1 * (trips.trips > trips.trips.median()))
    model, theirs = (
        formula.logistic(TEXT, trips, link=name),
        smf.glm(TEXT, trips, family=Binomial(link)).fit(tol=1e-13),
    )
    assert_allclose(model.coefficients().std_error, theirs.bse, rtol=1e-6)
    assert_allclose(model.predict_proba(), np.c_[1 - theirs.mu, theirs.mu], rtol=1e-6)
    assert_allclose(model.statistics()["aic"], theirs.aic, rtol=1e-9)
    assert_allclose(model.marginal_effects().estimate, theirs.get_margeff().margeff, rtol=1e-6)
    assert "odds" not in str(model).lower()
    with pytest.raises(jaxreg.InputError, match=f"A {name} model has no odds ratios"):
        model.odds_ratios()


def test_a_model_with_an_offset_is_saved_and_tuned(trips, tmp_path):
    model = formula.poisson(TEXT, trips, offset="log(household)")
    theirs = smf.poisson(TEXT, trips, exposure=trips.household).fit(disp=0, tol=1e-12)
    jaxreg.save(tmp_path / "model", model)
    assert_allclose(jaxreg.load(tmp_path / "model").predict(trips), theirs.predict(), rtol=1e-6)
    options = {"l2": [1e-12], "folds": "region", "offset": "log(household)"}
    tuning = formula.cross_validate(None, TEXT, trips, "poisson", **options)
    assert_allclose(tuning.model.coefficients().estimate, theirs.params, rtol=1e-5)


def test_overdispersion_is_noted_until_the_errors_allow_for_it(trips):
    assert "Overdispersion" not in str(formula.poisson(TEXT, trips, offset="log(household)"))
    trips["trips"] *= 3
    assert "Overdispersion: the counts vary" in str(formula.poisson(TEXT, trips))
    robust = formula.poisson(TEXT, trips, cov="HC3")
    assert "Dispersion" in str(robust)
    assert "Overdispersion" not in str(robust)
    assert (
        "dispersion" not in formula.logistic("cbind(drives, 1 - drives) ~ age", trips).statistics()
    )


def test_amounts_and_surveys_have_robust_errors_and_no_likelihood(trips):
    amounts = formula.poisson("income ~ age", trips, cov="HC0")
    theirs = smf.glm("income ~ age", trips, family=Poisson()).fit(cov_type="HC0", tol=1e-13)
    assert_allclose(amounts.coefficients().std_error, theirs.bse, rtol=1e-6)
    weighted = formula.poisson(TEXT, trips, sampling_weights="precision")
    theirs = smf.glm(TEXT, trips, family=Poisson(), var_weights=trips.precision)
    se = theirs.fit(cov_type="HC0", tol=1e-13).bse * np.sqrt(300 / 299)
    assert_allclose(weighted.coefficients().std_error, se, rtol=1e-6)
    for model in (amounts, weighted):
        assert not model.statistics().keys() & {"loglik", "aic", "dispersion"}


GROUPED = "cbind(dead, alive) ~ dose + sex"


@pytest.fixture
def jars():
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"dose": rng.normal(size=40), "sex": rng.choice(["f", "m"], 40)})
    frame["n"], frame["copies"] = rng.integers(1, 30, 40), rng.integers(1, 4, 40)
    frame["dead"] = rng.binomial(frame.n, 1 / (1 + np.exp(-1.5 * frame.dose)))
    return frame.assign(alive=frame.n - frame.dead)


def one_row_each(jars):
    return pd.concat([jars.loc[jars.index.repeat(jars[k])].assign(y=k) for k in ("alive", "dead")])


@pytest.mark.parametrize("offset", [None, "I(copies / 5)"])
@pytest.mark.parametrize(
    ("name", "link"), [("logit", links.Logit), ("probit", links.Probit), ("cloglog", links.CLogLog)]
)
def test_groups_match_statsmodels(jars, name, link, offset):
    def theirs(terms):
        options = {"family": Binomial(link()), "offset": offset and jars.copies / 5}
        return smf.glm(f"dead + alive ~ {terms}", jars, **options).fit(tol=1e-13)

    model = formula.logistic(GROUPED, jars, link=name, offset=offset)
    full, null = theirs("sex + dose"), theirs("1")
    table = model.coefficients().set_index("term").loc[full.params.index]
    assert_allclose(table[["estimate", "std_error"]].T, [full.params, full.bse], rtol=1e-5)
    wanted = {"nobs": 40, "df_residual": 37, "loglik": full.llf, "aic": full.aic}
    wanted |= {"deviance": full.deviance, "null_deviance": null.deviance, "bic": full.bic_llf}
    wanted |= {"dispersion": full.pearson_chi2 / 37, "pseudo_r2": 1 - full.llf / null.llf}
    assert {key: model.statistics()[key] for key in wanted} == pytest.approx(wanted)
    assert_allclose(model.influence().residual, jars.dead / jars.n - full.mu, atol=1e-6)
    leverage = full.get_hat_matrix_diag(observed=False)
    residual = full.resid_pearson / np.sqrt(1 - leverage)
    assert_allclose(model.influence().standardised_residual, residual, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"firth": True}, {"l2": 0.1}, {"clusters": "jar"}])
def test_groups_say_what_their_trials_do(jars, options):
    jars["jar"] = jars.index // 2
    grouped = formula.logistic("cbind(dead, n - dead) ~ dose + sex", jars, **options)
    single = formula.logistic("y ~ dose + sex", one_row_each(jars), **options)
    assert grouped.classes == ("n - dead", "dead")
    for ask in (
        lambda m: m.coefficients(),
        lambda m: m.marginal_effects(),
        lambda m: m.profile("sex"),
    ):
        assert_allclose(*(ask(m).select_dtypes(float) for m in (grouped, single)), rtol=1e-5)
    assert grouped.marginal_effects(jars).equals(grouped.marginal_effects())
    assert grouped.evaluate(jars).statistics() == pytest.approx(single.evaluate().statistics())
    assert grouped.evaluate().confusion.tolist() == single.evaluate().confusion.tolist()


def test_groups_are_compared_screened_and_resampled(jars):
    small, large = (formula.logistic(t, jars) for t in ("cbind(dead, alive) ~ dose", GROUPED))
    pair = (formula.logistic(t, one_row_each(jars)) for t in ("y ~ dose", "y ~ dose + sex"))
    assert_allclose(formula.compare(small, large).p_value, formula.compare(*pair).p_value, 1e-6)
    found = small.screen(jars.assign(male=jars.sex == "m"), "male")
    assert_allclose(found.p_value, large.coefficients().p_value[2], rtol=1e-5)
    robust = formula.logistic(GROUPED, jars, cov="HC1").coefficients()
    assert_allclose(large.bootstrap(jax.random.key(0)).std_error, robust.std_error, rtol=0.2)
    options = {"model": "logistic", "l2": [1.0, 0.01], "folds": "copies"}
    grouped = formula.cross_validate(None, GROUPED, jars, **options)
    single = formula.cross_validate(None, "y ~ dose + sex", one_row_each(jars), **options)
    assert_allclose(grouped.scores(), single.scores(), rtol=1e-5)


def test_empty_groups_count_nowhere_and_frequencies_copy_groups(jars):
    empty = pd.concat([jars, jars[:1].assign(dead=0, alive=0, sex="x")], ignore_index=True)
    model = formula.logistic(GROUPED, empty, freq_weights="copies")
    copies = formula.logistic(GROUPED, jars.loc[jars.index.repeat(jars.copies)])
    assert model.statistics() == pytest.approx(copies.statistics())
    assert model.evaluate(empty.replace("x", "f")).statistics() == pytest.approx(
        copies.evaluate().statistics()
    )


def test_sampled_groups_are_clusters_of_trials(jars):
    jars["jar"], options = jars.index, {"sampling_weights": "copies"}
    single = formula.logistic("y ~ dose + sex", one_row_each(jars), clusters="jar", **options)
    grouped = formula.logistic(GROUPED, jars, **options)
    assert_allclose(grouped.coefficients().p_value, single.coefficients().p_value, rtol=1e-5)


def test_a_two_by_two_table_gives_woolfs_interval(tmp_path):
    table = {"arm": ["a", "b"], "yes": [10, 20], "no": [30, 25]}
    model = formula.logistic("cbind(yes, no) ~ .", table)
    se = np.sqrt(1 / 10 + 1 / 20 + 1 / 30 + 1 / 25)
    assert_allclose(model.coefficients().iloc[1, 1:3].tolist(), [np.log(2.4), se], rtol=1e-6)
    assert model.statistics()["deviance"] == pytest.approx(0, abs=1e-9)
    assert "dispersion" not in model.statistics()
    jaxreg.save(tmp_path / "model", model)
    loaded = jaxreg.load(tmp_path / "model")
    assert (str(loaded), str(loaded.evaluate(table))) == (str(model), str(model.evaluate(table)))


@pytest.mark.parametrize(
    ("fit", "text", "options", "message"),
    [
        (formula.logistic, "cbind(dead, 5 - dead) ~ dose", {}, "'5 - dead' .* cannot be -"),
        (formula.logistic, "cbind(dead / n, n) ~ dose", {}, "From a proportion"),
        (formula.logistic, "cbind(0 * dead, n) ~ dose", {}, "only one class"),
        (formula.logistic, "cbind(dead, alive, n) ~ dose", {}, "two counts"),
        (formula.logistic, "cbind(dead, dead) ~ dose", {}, "two different"),
        (formula.logistic, "cbind(scale(dead), alive) ~ dose", {}, "not a count"),
        (formula.logistic, "cbind(dead, alive) ~ alive", {}, "also a predictor"),
        (formula.logistic, "sex ~ cbind(dead, alive)", {}, "whole response"),
        (formula.logistic, GROUPED, {"reference": "dead"}, "exchange them"),
        (formula.logistic, GROUPED, {"link": "log"}, "no link 'log'. The choices"),
        (formula.logistic, GROUPED, {"link": "probit", "firth": True}, "needs link='logit'"),
        (formula.logistic, "copies ~ dose", {"link": "probit"}, "needs two classes"),
        (formula.linear, GROUPED, {}, "for logistic models"),
        (formula.poisson, "dose ~ sex", {}, "cannot be -"),
        (formula.poisson, "I(dead / 2) ~ sex", {}, "only for counts"),
    ],
)
def test_what_is_no_count_is_refused(jars, fit, text, options, message):
    with pytest.raises(jaxreg.InputError, match=message):
        fit(text, jars, **options)


def test_a_level_without_events_is_named(jars):
    jars.loc[jars.sex == "m", "dead"] = 0
    with pytest.raises(jaxreg.SeparationError, match=r"always 0 in .*sex\[T.m\]"):
        formula.poisson("dead ~ dose + sex", jars)
    with pytest.raises(jaxreg.SeparationError, match=r"sex\[T.m\].* Use a penalty"):
        formula.logistic(GROUPED, jars, link="probit")


def test_a_group_without_trials_is_left_out_of_any_frame():
    jars = {"g": list("aabbc"), "dead": [1, 3, 6, 8, 0], "alive": [9, 7, 4, 2, 0]}
    jars |= {"w": [1, 1, 1, 1, 9], "x": [0, 1, 0, 1, 5]}
    model = formula.logistic("cbind(dead, alive) ~ g", jars, sampling_weights="w")
    assert_allclose(model.evaluate(jars).confusion, [[16, 6], [4, 14]])
    assert_allclose(model.marginal_effects(jars)["estimate"], 0.7 - 0.2)
    found = formula.logistic("cbind(dead, alive) ~ g", jars).screen(jars, "x")
    refit = formula.logistic("cbind(dead, alive) ~ g + x", jars).coefficients()
    assert_allclose(found["estimate"], refit["estimate"].iloc[-1], rtol=1e-6)
    with pytest.raises(jaxreg.InputError, match="no group has any trials"):
        model.marginal_effects({name: values[-1:] for name, values in jars.items()})


def test_refusals_name_a_cure_that_a_formula_takes():
    frame = {"x": [0, 1, 2, 3], "y": [1, 0, 1, 1]}
    with pytest.raises(jaxreg.InputError, match="logarithm as the offset"):
        formula.poisson("y ~ x", frame, exposure="x")
    with pytest.raises(jaxreg.InputError, match="name a column that numbers the rows"):
        formula.cross_validate(None, "y ~ x", frame, "logistic", l2=[1.0], folds="loo")
