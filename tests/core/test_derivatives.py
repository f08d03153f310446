"""Derivatives through a fit, against finite differences of an independent solver."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from data import MODELS, SCHEMES, K, N, P, fitter, reference, simulate
from numpy.testing import assert_allclose
from ways import slow

import jaxreg

pytestmark = pytest.mark.usefixtures("x64")


def arguments(model):
    """Everything that a fit can be differentiated by, with some weights and a penalty at zero."""
    rng = np.random.default_rng(3)
    X, y = simulate(model)
    data = {
        "X": X + np.array([0, 50, 0]),
        "weights": rng.uniform(0.5, 2, N) * (np.arange(N) > 3),
        "offset": rng.normal(size=(N, K) if model in SCHEMES else N) / 2,
        "l2": np.array([0, 0.1, 0.3]),
    }
    return (data | {"y": y}, {}) if model == "linear" else (data, {"y": y})


def theta(fit):
    return jnp.concatenate([fit.intercept[None], fit.coef])


def difference(function, data, direction, h=1e-4):
    """A central difference of fourth order."""

    def at(t):
        return function(**{name: data[name] + t * h * direction.get(name, 0) for name in data})

    return (8 * (at(1) - at(-1)) - (at(2) - at(-2))) / (12 * h)


def assert_close(actual, expected, tol=1e-6):
    assert_allclose(actual, expected, rtol=0, atol=tol * np.abs(expected).max())


@pytest.mark.slow
@pytest.mark.parametrize("model", [*MODELS[:3], *slow(*MODELS[3:])])
def test_gradient_with_respect_to_everything(model):
    (data, fixed), rng = arguments(model), np.random.default_rng(0)
    exact = partial(reference, model, **fixed)
    mix = rng.normal(size=exact(**data).shape)
    gradient = jax.jit(jax.grad(lambda d: (mix * theta(fitter(model)(**d, **fixed))).sum()))(data)
    for name, value in data.items():
        direction = rng.normal(size=value.shape)
        expected = (mix * difference(exact, data, {name: direction})).sum()
        assert_allclose((gradient[name] * direction).sum(), expected, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("linear", {}),
        ("softmax", {}),
        ("logistic", {}),
        ("logistic", {"optimizer": optax.sgd(1.0), "tol": 1e-9}),
    ],
)
def test_forward_mode(model, options):
    (data, fixed), rng = arguments(model), np.random.default_rng(0)
    direction = {name: rng.normal(size=value.shape) for name, value in data.items()}
    _, tangent = jax.jvp(
        lambda d: theta(fitter(model)(**d, **fixed, **options)), (data,), (direction,)
    )
    assert_close(tangent, difference(partial(reference, model, **fixed), data, direction))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["logistic", *slow("linear", "softmax")])
def test_second_derivatives_in_a_batch(model):
    X, y = simulate(model)

    def size(l2):
        return (fitter(model)(X, y, l2=l2).coef ** 2).sum()

    def exact(l2):
        return (reference(model, X, y, l2=l2)[1:] ** 2).sum()

    penalties, direction = np.array([[0, 0, 0], [0.1, 0.2, 0.3]]), {"l2": np.array([1.0, -2, 0.5])}
    for l2, hessian in zip(penalties, jax.jit(jax.vmap(jax.hessian(size)))(penalties), strict=True):
        slope = partial(difference, exact, direction=direction)
        expected = difference(lambda slope=slope, **data: slope(data), {"l2": l2}, direction)
        assert_allclose(direction["l2"] @ hessian @ direction["l2"], expected, rtol=1e-6)


def test_the_loss_has_first_and_second_derivatives():
    X, y = simulate("logistic")

    def loss(l2):
        return jaxreg.fit_logistic(X, y, l2=l2).loss

    def half_square(l2):
        return (reference("logistic", X, y, l2=l2)[1:] ** 2).sum() / 2

    first, second = jax.jit(jax.value_and_grad(jax.grad(loss)))(0.1)
    assert_allclose(first, half_square(0.1), rtol=1e-7)
    assert_allclose(second, difference(half_square, {"l2": 0.1}, {"l2": 1}), rtol=1e-6)


def test_firth():
    (data, _), rng = arguments("logistic"), np.random.default_rng(0)
    data["weights"], data["l2"] = data["weights"] + 0.1, data["l2"] + 0.01
    fit = partial(jaxreg.fit_logistic, y=data["X"][:, 0] > 0, firth=True, tol=1e-10)

    def value(**data):
        result = fit(**data)
        return result.coef[0] + result.loss

    gradient = jax.grad(lambda d: value(**d))(data)
    direction = {name: rng.normal(size=value.shape) for name, value in data.items()}
    expected = difference(value, data, direction)
    assert_allclose(sum((gradient[k] * direction[k]).sum() for k in data), expected, rtol=1e-6)


@jax.jit
def first_coefficient(X, y, weights):
    def value(X, weights):
        return jaxreg.fit_logistic(X, y, weights=weights).coef[0]

    return jax.grad(value, (0, 1))(X, weights)


def test_aliased_columns_and_deleted_rows_have_no_influence():
    X, y = simulate("logistic")
    weights = 1.0 * (np.arange(N) > 1)
    X[:, 1] = 2 * X[:, 0]
    direction = np.random.default_rng(0).normal(size=N - 2)
    data = {"X": X[2:, [0, 2]], "y": y[2:], "weights": weights[2:]}
    expected = difference(partial(reference, "logistic"), data, {"weights": direction})[1]
    X[0], X[1], y[0] = np.nan, 1e308, np.nan
    by_x, by_weight = first_coefficient(X, y, weights)
    assert_allclose(by_weight[2:] @ direction, expected, rtol=1e-6)
    assert np.isfinite(by_weight).all()
    assert not np.any(by_x[:2])
    assert not np.any(by_x[:, 1])


@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_units_do_not_matter(scale):
    X, y = simulate("logistic")
    plain = first_coefficient(X, y, np.ones(N))[1]
    assert_close(first_coefficient(X * scale, y, np.ones(N))[1] * scale, plain)


def test_a_failed_fit_has_nan_derivatives():
    X, _ = simulate("logistic")
    y = 1.0 * (X[:, 0] > 0)
    assert all(np.isnan(part).all() for part in first_coefficient(X, y, np.ones(N)))
    assert np.isnan(jax.jacfwd(lambda l2: jaxreg.fit_logistic(X, y, l2=l2).coef)(0.0)).all()


@pytest.mark.slow
@pytest.mark.parametrize("model", ["logistic", *slow("one_vs_rest")])
def test_a_bad_member_leaves_the_others_values_and_gradients(model):
    X, y = simulate(model)

    @jax.jit
    @partial(jax.value_and_grad, argnums=(0, 1, 2))
    def total_of_others(X, l2, weights):
        fits = jax.vmap(lambda w: fitter(model)(X, y, weights=w, l2=l2))(weights)
        return (fits.coef[1:] ** 2).sum()

    weights = np.random.default_rng(0).uniform(0.5, 2, (3, N))
    expected = jax.tree.leaves(total_of_others(X, np.zeros(P), weights))
    for bad in (y == 0, np.nan, -1, 0, np.arange(N) < 4):
        weights[0] = bad
        actual = jax.tree.leaves(total_of_others(X, np.zeros(P), weights))
        for a, b in zip(actual, expected, strict=True):
            assert_close(a, b, 1e-12)


@pytest.mark.optimised
@pytest.mark.parametrize(("model", "p"), [("logistic", 12), ("softmax", 70)])
def test_gradient_on_the_route_for_large_problems(model, p):
    X, y = simulate(model, n=50_000 if p < 20 else 9000, p=p)
    gradient = jax.grad(lambda l2, X: fitter(model)(X, y, l2=l2).coef.ravel()[0], (0, 1))(0.01, X)
    direction = {"l2": 0.01, "X": np.random.default_rng(0).normal(size=X.shape)}
    expected = difference(partial(reference, model, y=y), {"X": X, "l2": 0.01}, direction, h=1e-3)
    actual = gradient[0] * 0.01 + (gradient[1] * direction["X"]).sum()
    assert_allclose(actual, expected[1:].ravel()[0], rtol=1e-6)
