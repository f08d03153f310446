"""A trace with x64 off works in float32. Data that this would ruin are refused, and no others."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from data import N, fitter, simulate
from numpy.testing import assert_allclose
from scipy import sparse
from ways import both_ways, both_ways_with

import jaxreg
from jaxreg import Params, Status, metrics

KEY = jax.random.key(0)
STEPS = np.arange(N, dtype=float)
SECONDS = 1.7e9 + STEPS
NOISE, LABELS = simulate("logistic")[0][:, 0], STEPS % 2


def features(column):
    return np.column_stack([NOISE, column])


FITS = {model: fitter(model)(*simulate(model, p=2)) for model in ("linear", "logistic")}

ERRORS = jaxreg.infer(FITS["linear"], *simulate("linear", p=2))


def with_slopes(model, X, t):
    """A fit whose coefficients are traced, as they would be from an earlier step."""
    fit = FITS[model]
    return replace(fit, params=Params(fit.coef + t, fit.intercept + t)), X


def line(t, *classes):
    return Params(t + jnp.ones((2, *classes)), t + jnp.zeros(classes))


# Each closes over X, and is traced by way of t.
CALLS = {
    "fit_linear": lambda X, t: jaxreg.fit_linear(X, STEPS, l2=t),
    "fit_logistic": lambda X, t: jaxreg.fit_logistic(X, LABELS, l2=t),
    "fit_multiclass": lambda X, t: jaxreg.fit_multiclass(X, STEPS % 3, l2=t),
    "fit_path": lambda X, t: jaxreg.fit_path(X, STEPS, l2=t + jnp.ones(2)),
    "cross_validate": lambda X, t: jaxreg.cross_validate(KEY, X, STEPS, l2=t + jnp.ones(2)),
    "predict": lambda X, t: jaxreg.predict(*with_slopes("linear", X, t)),
    "predict_proba": lambda X, t: jaxreg.predict_proba(*with_slopes("logistic", X, t)),
    "infer": lambda X, t: jaxreg.infer(*with_slopes("linear", X, t), STEPS),
    "influence": lambda X, t: jaxreg.influence(*with_slopes("linear", X, t), STEPS),
    "linear_predictor": lambda X, t: jaxreg.linear_predictor(line(t), X),
    "ols_loss": lambda X, t: jaxreg.ols_loss(line(t), X, STEPS),
    "likelihood": lambda X, t: jaxreg.likelihood(line(t), X, LABELS),
    "log_likelihood": lambda X, t: jaxreg.log_likelihood(line(t), X, LABELS),
    "negative_log_likelihood": lambda X, t: jaxreg.negative_log_likelihood(line(t), X, LABELS),
    "softmax_negative_log_likelihood": lambda X, t: jaxreg.softmax_negative_log_likelihood(
        line(t, 3), X, STEPS % 3
    ),
    "fit_line": lambda X, t: jaxreg.fit_line(X[:, 1], t + jnp.asarray(STEPS)),
    "prediction_se": lambda X, t: jaxreg.prediction_se(replace(ERRORS, root=ERRORS.root + t), X),
}
TRANSFORMS = {
    "jit": lambda f: jax.jit(f)(0.0),
    "vmap": lambda f: jax.vmap(f)(jnp.zeros(2)),
    "grad": lambda f: jax.grad(lambda t: (t, f(t)), has_aux=True)(0.0),
    "scan": lambda f: jax.lax.scan(lambda t, _: (t, f(t)), 0.0, length=2),
}


def refused(match="float64"):
    return pytest.raises(jaxreg.InputError, match=match)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", CALLS)
def test_timestamps_that_are_closed_over_are_refused(name, transform):
    with refused("(Column 1 of X|x) varies too little.*float64"):
        TRANSFORMS[transform](lambda t: CALLS[name](features(SECONDS), t))


@pytest.mark.parametrize(
    "form",
    [
        lambda X: X.astype(np.int64),
        lambda X: X.astype(np.int32),
        np.ndarray.tolist,
        pd.DataFrame,
        sparse.csr_array,
        lambda X: np.where(STEPS[:, None] == 3, np.nan, X),
    ],
    ids=["int64", "int32", "list", "frame", "sparse", "with a NaN"],
)
@pytest.mark.parametrize("name", ["fit_linear", "fit_path", "predict"])
def test_timestamps_in_any_form_are_refused(name, form):
    with refused():
        jax.eval_shape(lambda t: CALLS[name](form(features(SECONDS)), t), 0.0)


@pytest.mark.parametrize(
    "call",
    [
        lambda t: jaxreg.fit_linear(features(STEPS), SECONDS, l2=t),
        lambda t: jaxreg.fit_linear(features(STEPS), STEPS, offset=SECONDS, l2=t),
        lambda t: jaxreg.fit_path(features(STEPS), SECONDS, l2=t + jnp.ones(2)),
        lambda t: jaxreg.ols_loss(line(t), features(STEPS), SECONDS),
        lambda t: jaxreg.squared_loss(t + jnp.zeros(N), SECONDS),
        lambda t: jaxreg.fit_line(t + jnp.asarray(STEPS), SECONDS),
    ],
    ids=["fit", "offset", "path", "ols_loss", "squared_loss", "fit_line"],
)
def test_timestamps_as_the_response_are_refused(call):
    with refused("(y|offset) varies too little"):
        jax.eval_shape(call, 0.0)


@pytest.mark.parametrize(
    "call",
    [
        lambda t: metrics.rmse(SECONDS, t + jnp.zeros(N)),
        lambda t: metrics.r2(t + jnp.zeros(N), SECONDS),
        lambda t: metrics.roc_auc(t + jnp.asarray(LABELS), SECONDS),
        lambda t: jaxreg.screen(features(SECONDS), None, t + jnp.asarray(STEPS), "linear"),
        lambda t: jaxreg.screen(NOISE[:, None], SECONDS[:, None], t + jnp.asarray(STEPS), "linear"),
    ],
    ids=["rmse", "r2", "roc_auc", "candidates", "covariates"],
)
def test_timestamps_are_refused_by_metrics_and_screening(call):
    with refused("varies too little"):
        jax.eval_shape(call, 0.0)


def test_a_prediction_that_is_wholly_closed_over_is_right():
    fit = jaxreg.fit_linear(SECONDS[:, None], 0.02 * STEPS)
    predicted = jax.jit(lambda row: jaxreg.predict(fit, SECONDS[:, None])[row])
    assert_allclose(predicted(7), 0.14, rtol=1e-6)


@pytest.mark.parametrize("name", CALLS)
def test_ordinary_float64_is_not_refused(name):
    jax.eval_shape(lambda t: CALLS[name](features(1990 + STEPS / 7), t), 0.0)


HARMLESS = {
    "timestamps over a year": 1.7e9 + STEPS * 5e5 + 0.1,
    "timestamps less their origin": SECONDS - 1.7e9,
    "a constant": np.full(N, 0.1),
    "a constant but for its last digit": np.where(LABELS, 0.1 + 0.2, 0.3),
    "whole numbers that float32 holds": 2**24 - STEPS,
    "a dummy": LABELS,
    "zeros": np.zeros(N),
    "tiny units": 1e-30 * NOISE,
    "huge units": 1e30 * NOISE,
    "missing values": np.where(LABELS, np.nan, NOISE),
    "nothing but missing values": np.full(N, np.nan),
}


@pytest.mark.parametrize("column", HARMLESS)
@pytest.mark.parametrize("name", ["predict", "ols_loss"])
def test_harmless_rounding_is_not_refused(name, column):
    X = features(HARMLESS[column])
    for rows in (X, X[:1]) if name == "predict" else (X,):
        jax.eval_shape(lambda t, rows=rows: CALLS[name](rows, t), 0.0)


@pytest.mark.usefixtures("x64")
def test_with_x64_on_timestamps_are_fitted():
    slope = jax.jit(lambda l2: jaxreg.fit_linear(SECONDS[:, None], 0.02 * STEPS, l2=l2).coef)
    assert_allclose(slope(0.0), 0.02, rtol=1e-12)


@both_ways_with("model", ["linear", "logistic"], quick=["linear"])
def test_a_float32_column_that_is_lost_in_its_own_rounding_is_never_ok(way, model):
    for spacing in (2, 5):
        X = features(1.7e9 + spacing * STEPS).astype(np.float32)
        assert len(set(X[:, 1])) > 1
        y = (0.02 * STEPS if model == "linear" else STEPS + 30 * NOISE > 30).astype(np.float32)
        fit = fitter(model)(way(X), y, check=False)
        exact = fitter(model)(X.astype(float), y.astype(float))
        is_right = np.allclose(fit.coef, exact.coef, rtol=1e-2, atol=0)
        assert fit.status != Status.OK or is_right


def test_timestamps_that_jit_rounds_on_the_way_in_are_never_ok_with_no_slope():
    X, y = 1.7e9 + np.arange(300.0)[:, None], 0.02 * np.arange(300)
    fit = jax.jit(jaxreg.fit_linear)(X, y)
    assert fit.status != Status.OK or abs(fit.coef[0] - 0.02) < 0.005


@both_ways
def test_a_float32_constant_is_only_aliased(way):
    X = features(np.full(N, 1.7e9)).astype(np.float32)
    with pytest.warns(jaxreg.CollinearityWarning, match="column 1 "):
        assert jaxreg.fit_linear(way(X), STEPS.astype(np.float32)).status == Status.OK
