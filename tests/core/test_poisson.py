"""Poisson regression has all that the core offers."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from data import N, P, fit_without_fallback, stacked
from glm import simulate_counts
from numpy.testing import assert_allclose
from scipy import sparse, special
from ways import both_ways, both_ways_in_full, planned

import jaxreg
from jaxreg import Status

GRID = np.array([0.5, 0.1, 0.01])


def fit_counts(X, y, **options):
    return jaxreg.fit_glm(X, y, jaxreg.families.Poisson(), **options)


def glm(X, y, weights=None, offset=None):
    Z = np.column_stack([np.ones(len(y)), X])
    return sm.GLM(y, Z, sm.families.Poisson(), offset=offset, freq_weights=weights)


def penalised(X, y, l1=0.0, l2=0.0):
    """statsmodels says which coefficients are zero, and its score and Hessian give the digits."""
    model, slopes = glm(X, y), np.arange(X.shape[1] + 1) > 0
    theta = np.array(model.fit_regularized(alpha=(l1 + l2) * slopes, L1_wt=l1 / (l1 + l2)).params)
    free = theta != 0
    for _ in range(10):
        gradient = slopes * (l1 * np.sign(theta) + l2 * theta) - model.score(theta) / len(y)
        hessian = np.diag(l2 * slopes) - model.hessian(theta) / len(y)
        theta[free] -= np.linalg.solve(hessian[np.ix_(free, free)], gradient[free])
    assert (np.abs(gradient[~free]) <= l1).all()
    return theta


@both_ways
def test_a_fit_and_its_predictions(way):
    (X, y), rng = simulate_counts(), np.random.default_rng(1)
    weights, offset = rng.integers(1, 4, N), rng.normal(size=N) / 3
    expected = glm(X, y, weights, offset).fit(tol=1e-13)
    for fitter in (
        fit_counts,
        lambda *data, **given: fit_without_fallback("poisson", *data, **given),
    ):
        fit = fitter(way(X), y, weights=weights, offset=offset)
        assert fit.status == Status.OK
        assert_allclose(stacked(fit), expected.params, rtol=1e-6)
    assert_allclose(fit.loss, expected.deviance / 2 / weights.sum(), rtol=1e-9)
    assert_allclose(jaxreg.predict(fit, way(X), offset), expected.mu, rtol=1e-6)
    with pytest.raises(jaxreg.InputError, match="no probabilities"):
        jaxreg.predict_proba(fit, X, offset)


@both_ways_in_full
@pytest.mark.parametrize("method", ["lbfgs", "matrix_free", "dual"])
def test_every_smooth_method(way, method):
    X, y = simulate_counts(p=20)
    with planned(method=method):
        fit = fit_without_fallback("poisson", way(X), y, l2=0.1)
    assert fit.status == Status.OK
    assert_allclose(stacked(fit), penalised(X, y, l2=0.1), atol=1e-6 * np.abs(fit.coef).max())


@both_ways_in_full
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("penalties", [{"l2": 0.3}, {"l1": 0.3}, {"l1": 0.3, "l2": 0.1}], ids=str)
def test_penalties(way, form, penalties):
    X, y = simulate_counts()
    fit, expected = fit_counts(way(form(X)), y, **penalties), penalised(X, y, **penalties)
    assert expected.all() == ("l1" not in penalties)
    assert_allclose(stacked(fit), expected, rtol=1e-6)


@both_ways_in_full
def test_a_path_and_cross_validation(way):
    (X, y), folds = simulate_counts(), np.arange(N) % 3
    result = jaxreg.cross_validate(None, way(X), y, "poisson", l1=GRID, folds=folds)
    for index, l1 in enumerate(GRID):
        assert_allclose(stacked(result.path[index]), penalised(X, y, l1), rtol=1e-6)
        for fold in range(3):
            held = folds == fold
            theta = penalised(X[~held], y[~held], l1)
            half_deviance = special.kl_div(y[held], np.exp(theta[0] + X[held] @ theta[1:]))
            assert_allclose(result.scores[fold, index], half_deviance.mean(), rtol=1e-6)


@both_ways_in_full
def test_an_automatic_path_starts_at_the_first_entry(way):
    path = jaxreg.fit_path(way(simulate_counts()[0]), simulate_counts()[1], "poisson", ratio=0.9)
    assert np.count_nonzero(path.coef[:2], axis=1).tolist() == [0, 1]


@both_ways
def test_separation_and_bad_counts_are_reported(way):
    X, y = simulate_counts()
    X[:, 1], y[:5] = np.arange(N) < 5, 0
    with pytest.raises(jaxreg.SeparationError, match="column 1 of X"):
        fit_counts(way(X), y)
    assert fit_counts(way(X), 0 * y, check=False).status == Status.SEPARATED
    y[0] = 1
    assert_allclose(stacked(fit_counts(way(X), y)), glm(X, y).fit(tol=1e-13).params, rtol=1e-6)
    y[7] = -1
    with pytest.raises(jaxreg.InputError, match=r"y\[7\] is -1, but counts must not be negative"):
        fit_counts(way(X), y)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_the_derivative_by_a_ridge():
    X, y = simulate_counts()
    slope = jax.jit(jax.jacrev(lambda l2: fit_counts(X, y, l2=l2).coef))(0.1)
    difference = (penalised(X, y, l2=0.1 + 1e-5) - penalised(X, y, l2=0.1 - 1e-5)) / 2e-5
    assert_allclose(slope, difference[-P:], rtol=1e-5)


def test_classical_errors_need_counts_or_rates_with_their_exposures():
    rng = np.random.default_rng(0)
    X, years = rng.normal(size=(60, 2)), rng.uniform(1, 3, 60)
    counts, poisson = rng.poisson(years * np.exp(X[:, 0] / 2)), jaxreg.families.Poisson()
    with pytest.raises(jaxreg.InputError, match="sandwich"):
        jaxreg.infer(jaxreg.fit_glm(X, counts / 100, poisson), X, counts / 100)
    errors = [
        jaxreg.infer(jaxreg.fit_glm(X, y, poisson, **how), X, y, **how).se.coef
        for y, how in [(counts, {"offset": np.log(years)}), (counts / years, {"weights": years})]
    ]
    np.testing.assert_allclose(*errors, rtol=1e-6)
