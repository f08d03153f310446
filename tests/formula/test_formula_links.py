"""A formula's tables for counts, and for links other than the logit."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from statsmodels.genmod.families import Binomial, links

import jaxreg
from jaxreg import formula
from jaxreg.formula.arguments import specify
from jaxreg.formula.fitting import fit_model

TEXT = "trips ~ age + income"


@pytest.fixture
def trips(survey):
    rate = survey.household * np.exp(0.02 * survey.age - 0.2 * survey.income)
    return survey.assign(trips=np.random.default_rng(0).poisson(rate))


def fit(kind, text, frame, offset=None):
    return fit_model(*specify(text, frame, kind, offset, None), "classical", 0.95, {})


def test_tables_match_statsmodels(trips):
    model, theirs = fit("poisson", TEXT, trips), smf.poisson(TEXT, trips).fit(disp=0, tol=1e-12)
    table = model.coefficients()
    assert_allclose(table.estimate, theirs.params, rtol=1e-6)
    assert_allclose(table.std_error, theirs.bse, rtol=1e-6)
    assert_allclose(model.predict(), theirs.predict(), rtol=1e-6)
    ends = theirs.get_prediction(which="linear").conf_int()
    assert_allclose(model.intervals()[["conf_low", "conf_high"]], np.exp(ends), rtol=1e-6)
    effects, margins = model.marginal_effects(), theirs.get_margeff()
    assert_allclose(effects.estimate, margins.margeff, rtol=1e-6)
    assert_allclose(effects.std_error, margins.margeff_se, rtol=1e-6)
    assert_allclose(model.statistics()["lr"], theirs.llr, rtol=1e-6)
    figures = [model.statistics()[name] for name in ("loglik", "aic", "pseudo_r2")]
    assert_allclose(figures, [theirs.llf, theirs.aic, theirs.prsquared], rtol=1e-6)
    compared = formula.compare(fit("poisson", "trips ~ 1", trips), model)
    assert_allclose(compared.statistic[1], theirs.llr, rtol=1e-6)
    assert "Poisson regression" in str(model)
    assert "Odds ratio" not in str(model)


@pytest.mark.parametrize(
    ("name", "link"), [("probit", links.Probit()), ("cloglog", links.CLogLog())]
)
def test_no_table_stays_logistic(trips, name, link):
    trips = trips.assign(trips=1 * (trips.trips > trips.trips.median()))
    model, theirs = (
        fit(name, TEXT, trips),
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
    model = fit("poisson", TEXT, trips, "log(household)")
    theirs = smf.poisson(TEXT, trips, exposure=trips.household).fit(disp=0, tol=1e-12)
    jaxreg.save(tmp_path / "model", model)
    assert_allclose(jaxreg.load(tmp_path / "model").predict(trips), theirs.predict(), rtol=1e-6)
    options = {"l2": [1e-12], "folds": "region", "offset": "log(household)"}
    tuning = formula.cross_validate(None, TEXT, trips, "poisson", **options)
    assert_allclose(tuning.model.coefficients().estimate, theirs.params, rtol=1e-5)
