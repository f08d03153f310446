"""Fits by the user's optax optimizer, and `descend`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from data import MODELS, N, fitter, reference, simulate, standardised_error
from numpy.testing import assert_allclose

import jaxreg

OPTIMIZERS = {
    "sgd": optax.sgd(0.5),
    "adam": optax.adam(0.05),
    "lbfgs": optax.lbfgs(),
    "chain": optax.chain(
        optax.clip_by_global_norm(0.1),
        optax.sgd(optax.cosine_decay_schedule(0.5, 200, alpha=0.2), momentum=0.8),
    ),
}


def badly_scaled(model):
    X, y = simulate(model)
    return (X + np.array([2000, 0, 0])) * [1, 1e5, 1e-5], 1e8 * y if model == "linear" else y


@pytest.mark.parametrize(
    ("model", "name"),
    sorted({(m, "adam") for m in MODELS} | {(m, n) for m in MODELS[:3] for n in OPTIMIZERS}),
)
def test_any_optimizer_fits_any_model_in_any_units(model, name):
    X, y = badly_scaled(model)
    fit = fitter(model)(X, y, optimizer=OPTIMIZERS[name])
    assert standardised_error(fit, reference(model, X, y), X) <= 1e-6


@pytest.mark.parametrize("name", ["adam", "lbfgs"])
def test_in_float32_under_jit_and_vmap(name):
    X, y = (a.astype(np.float32) for a in simulate("logistic"))
    fit = jax.jit(jax.vmap(lambda l2: jaxreg.fit_logistic(X, y, l2=l2, optimizer=OPTIMIZERS[name])))
    fits = fit(jnp.array([0, 0.1]))
    for index, l2 in enumerate([0, 0.1]):
        one = jax.tree.map(lambda x, index=index: x[index], fits)
        assert standardised_error(one, reference("logistic", X, y, l2=l2), X) <= 1e-3


@pytest.mark.parametrize("seed", [1, 2])
def test_a_heavy_tailed_column_is_as_accurate_as_promised(seed):
    X, rng = simulate("logistic", seed, n=1000)[0], np.random.default_rng(seed)
    X[:, 0] = np.exp(3 * rng.normal(size=1000))
    X, y = X.astype(np.float32), X[:, 0] / 100 + 3 * X[:, 1] + rng.logistic(size=1000) > 0
    fit = jaxreg.fit_logistic(X, y, optimizer=OPTIMIZERS["adam"])
    assert standardised_error(fit, reference("logistic", X, y), X) <= 1e-3


def test_the_steps_are_the_optimizers_own():
    X, y = simulate("linear")
    # In whitened coordinates each step at rate 0.5 halves the distance to the optimum.
    fit = jaxreg.fit_linear(X, y, optimizer=OPTIMIZERS["sgd"], max_steps=3, check=False)
    assert (fit.status, fit.steps) == (jaxreg.Status.NOT_CONVERGED, 3)
    assert_allclose(fit.coef, reference("linear", X, y)[1:] * 7 / 8)


def test_failures_are_named():
    X, y = simulate("logistic")
    with pytest.raises(jaxreg.SeparationError, match="column 0"):
        jaxreg.fit_logistic(X, X[:, 0] > 0, optimizer=OPTIMIZERS["sgd"])
    # Weight decay moves the resting point away from the optimum.
    with pytest.raises(jaxreg.ConvergenceError, match="learning rate"):
        jaxreg.fit_logistic(X, y, optimizer=optax.adamw(0.01, weight_decay=0.1))


def test_collinear_columns():
    X, y = simulate("logistic")
    X[:, 2] = X[:, 0] - X[:, 1]
    with pytest.warns(jaxreg.CollinearityWarning):
        fit = jaxreg.fit_logistic(X, y, optimizer=OPTIMIZERS["sgd"])
    assert_allclose(fit.coef, [*reference("logistic", X[:, :2], y)[1:], 0], atol=1e-6)


def test_descend_follows_the_textbook_rule_on_any_pytree():
    def loss(params):
        return (params["a"] ** 2).sum() / 2 + params["b"][0] ** 2

    params, history = jaxreg.descend(loss, {"a": jnp.ones(2), "b": [1]}, optax.sgd(0.1), 5)
    steps = np.arange(5)
    assert_allclose(history, 0.81**steps + 0.64**steps, rtol=1e-6)
    assert_allclose([*params["a"], params["b"][0]], [0.9**5, 0.9**5, 0.8**5], rtol=1e-6)


def test_descend_returns_a_list_for_a_list():
    params, _ = jaxreg.descend(lambda p: p[0] * p[1], [1.0, 2.0], optax.sgd(0.25), 1)
    assert isinstance(params, list)
    assert params == [0.5, 1.75]


def test_descend_with_a_line_search_in_float64():
    X, y = simulate("logistic")
    params, history = jaxreg.descend(
        lambda p: jaxreg.negative_log_likelihood(p, X, y) / N,
        jaxreg.Params(np.zeros(3), 0.0),
        optax.lbfgs(),
        steps=20,
    )
    assert_allclose(params.coef, reference("logistic", X, y)[1:], atol=1e-8)
    assert history[0] == pytest.approx(np.log(2))


@pytest.mark.parametrize(
    ("optimizer", "steps", "name"),
    [(optax.adam, 1, "optimizer"), (optax.sgd(1), -1, "steps"), (optax.sgd(1), 2.5, "steps")],
)
def test_descend_refuses_bad_options(optimizer, steps, name):
    with pytest.raises(jaxreg.InputError, match=name):
        jaxreg.descend(jnp.square, 1.0, optimizer, steps)
