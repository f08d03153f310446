import dataclasses
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from data import MODELS, SCHEMES, K, N, fitter, simulate
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax
from scipy.stats import norm
from ways import both_ways, both_ways_with

import jaxreg


def fitted(model):
    X, y = simulate(model)
    return fitter(model)(X, y, weights=np.ones(N)), X


@pytest.mark.parametrize("model", MODELS)
@both_ways
def test_predictions_follow_the_formulas(way, model):
    fit, X = fitted(model)
    offset = np.random.default_rng(0).normal(size=(N, K) if model in SCHEMES else N)
    z = X @ fit.coef + fit.intercept + offset
    if model == "linear":
        assert_allclose(jaxreg.predict(fit, way(X), offset), z)
        return
    p = expit(z) if model in ("logistic", "one_vs_rest") else softmax(z, 1)
    p = p / p.sum(1, keepdims=True) if model == "one_vs_rest" else p
    assert_allclose(jaxreg.predict_proba(fit, way(X), offset), p)
    assert_array_equal(jaxreg.predict(fit, way(X), offset), p > 0.5 if p.ndim == 1 else p.argmax(1))


@pytest.mark.parametrize("threshold", [0.2, 0.9])
@both_ways
def test_threshold(way, threshold):
    fit, X = fitted("logistic")
    expected = jaxreg.predict_proba(fit, X) > threshold
    assert_array_equal(jaxreg.predict(fit, way(X), threshold=threshold), expected)


@both_ways
def test_one_vs_rest_survives_probabilities_that_all_underflow(way):
    fit, X = fitted("one_vs_rest")
    p = jaxreg.predict_proba(fit, way(X), offset=np.full((N, K), -2000.0))
    assert_allclose(p, softmax(X @ fit.coef + fit.intercept, 1))


@pytest.mark.parametrize("model", ["logistic", "softmax"])
@both_ways
def test_nan_never_becomes_a_class(way, model):
    fit, X = fitted(model)
    failed = dataclasses.replace(fit, params=jax.tree.map(lambda x: x * np.nan, fit.params))
    assert (jaxreg.predict(failed, way(X)) == -1).all()
    X[3, 1], X[5, 0] = np.nan, np.inf
    with pytest.raises(jaxreg.InputError, match=r"X\[3, 1\]"):
        jaxreg.predict(fit, way(X))
    assert np.flatnonzero(jax.jit(jaxreg.predict)(fit, X) == -1).tolist() == [3, 5]


@pytest.mark.parametrize("model", ["linear", "softmax"])
def test_a_large_numpy_array_is_treated_like_a_small_one(model):
    fit, X = fitted(model)
    copies = 2**24 // X.nbytes + 1
    large = np.asfortranarray(np.tile(X, (copies, 1)))
    assert_allclose(jaxreg.predict(fit, large), np.tile(jaxreg.predict(fit, X), copies))
    large[N + 3, 1] = np.inf
    with pytest.raises(jaxreg.InputError, match=rf"X\[{N + 3}, 1\]"):
        jaxreg.predict(fit, large)


def test_misuse():
    (linear, X), (binary, _) = fitted("linear"), fitted("logistic")
    for call, message in [
        (lambda: jaxreg.predict(binary, X[:, :2]), "X has 2 columns, but the fit was made with 3"),
        (lambda: jaxreg.predict(binary, X, threshold=50), "threshold is 50"),
        (lambda: jaxreg.predict(linear, X, threshold=0.5), "binary fits"),
        (lambda: jaxreg.predict(linear, X, offset=[1.0]), "offset has shape"),
        (lambda: jaxreg.predict_proba(linear, X), "no probabilities"),
        (lambda: jaxreg.predict(X, linear), "fit must be a Fit"),
    ]:
        with pytest.raises(jaxreg.InputError, match=message):
            call()


@both_ways_with("model", list(MODELS), quick=["softmax"])
def test_one_row_any_leading_axes_and_bare_params(way, model):
    fit, X = fitted(model)
    offset = np.random.default_rng(0).normal(size=(N, K) if model in SCHEMES else N)
    for function in [jaxreg.predict, jaxreg.predict_proba][: 1 + (model != "linear")]:
        expected = function(fit, X, offset)
        one = function(fit, way(X[7]), offset[7])
        assert np.shape(one) == expected.shape[1:]
        assert_allclose(one, expected[7])
        cube, offsets, wanted = (x.reshape(4, 15, *x.shape[1:]) for x in (X, offset, expected))
        assert_allclose(function(fit.params, way(cube), offsets, model=model), wanted, strict=True)


@pytest.mark.usefixtures("x64")
def test_one_row_under_transformations_and_for_a_batch():
    fit, X = fitted("logistic")
    probability = partial(jaxreg.predict_proba, model=jaxreg.families.Binomial("probit"))
    params = jaxreg.Params(fit.coef, 0.5)
    slopes = jax.jit(jax.vmap(jax.grad(probability), (None, 0)))(params, X)
    assert_allclose(slopes.coef, norm.pdf(X @ fit.coef + 0.5)[:, None] * X)
    path = jaxreg.fit_path(*simulate("linear"), l2=[1.0, 0.1])
    expected = np.asarray(jaxreg.predict(path, X))
    assert_allclose(jaxreg.predict(path, X[7]), expected[:, 7])
    assert_allclose(jaxreg.predict(path, X.reshape(4, 15, 3)), expected.reshape(2, 4, 15))


def test_a_pandas_row_is_checked_by_name():
    X, y = simulate("linear")
    frame = pd.DataFrame(X, columns=list("abc"))
    fit = jaxreg.fit_linear(frame, y)
    assert_allclose(jaxreg.predict(fit, frame.iloc[7]), jaxreg.predict(fit, X)[7], strict=True)
    with pytest.raises(jaxreg.InputError, match="same order"):
        jaxreg.predict(fit, frame.iloc[7, ::-1])


def test_misuse_of_rows_and_params():
    fit, X = fitted("logistic")
    for call, message in [
        (lambda: jaxreg.predict(fit, X[:, 0]), r"shape \(60,\), as one row.*X\[:, None\]"),
        (lambda: jaxreg.predict(fit, 1.0), r"shape \(\)"),
        (lambda: jaxreg.predict(fit, [0, np.nan, 1]), r"X\[1\] is nan"),
        (lambda: jaxreg.predict(fit, X.reshape(4, 15, 3), X[:, 0]), r"needs shape \(4, 15\)"),
        (lambda: jaxreg.predict_proba(fit.params, X), "do not say which model"),
        (lambda: jaxreg.predict(fit.params, X, model="softmax"), r"coef of shape \(p, K\)"),
        (lambda: jaxreg.predict(fit, X, model="probit"), "this is a logistic fit"),
    ]:
        with pytest.raises(jaxreg.InputError, match=message):
            call()
