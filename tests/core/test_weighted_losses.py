"""A loss with weights, against the same loss of repeated rows."""

import jax
import numpy as np
import pytest
from data import K, N, P, simulate
from numpy.testing import assert_allclose

import jaxreg

WEIGHTS = np.arange(N) % 3
CASES = [
    (jaxreg.ols_loss, "linear", ()),
    (jaxreg.ols_loss, "linear", (K,)),
    (jaxreg.likelihood, "logistic", ()),
    (jaxreg.negative_log_likelihood, "logistic", ()),
    (jaxreg.softmax_negative_log_likelihood, "softmax", (K,)),
]


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("loss", "model", "outputs"), CASES)
def test_weights_are_frequencies(loss, model, outputs):
    (X, y), rng = simulate(model), np.random.default_rng(0)
    y = y[:, None] * np.arange(K) if model == "linear" and outputs else y
    params = jaxreg.Params(rng.normal(size=(P, *outputs)), rng.normal(size=outputs))
    both = jax.jit(jax.value_and_grad(loss))
    value, slopes = both(params, X.repeat(WEIGHTS, 0), y.repeat(WEIGHTS, 0))
    X[0], X[3], X[6], y[9], y[12], y[15] = np.nan, np.inf, 1e308, np.nan, np.inf, -1
    assert_allclose(loss(params, X, y, WEIGHTS), value)
    found = both(params, X, y, WEIGHTS)
    assert_allclose(found[0], value)
    assert_allclose(found[1].coef, slopes.coef)
    assert np.isnan(loss(params, X, y, np.where(WEIGHTS == 2, -1, WEIGHTS)))
    with pytest.raises(jaxreg.InputError, match=r"weights has shape \(60, 1\)"):
        loss(params, X, y, WEIGHTS[:, None])


def test_the_derivative_by_a_weight_is_its_rows_loss():
    X, y = (x.astype(np.float32) for x in simulate("linear"))
    params = jaxreg.Params(np.ones(P, np.float32), 0.0)
    slopes = jax.jit(jax.grad(jaxreg.ols_loss, 3))(params, X, y, WEIGHTS.astype(np.float32))
    assert_allclose(slopes, (X.sum(1) - y) ** 2 / 2, rtol=1e-4)
    assert jaxreg.ols_loss(params, X, y, WEIGHTS).dtype == np.float32
