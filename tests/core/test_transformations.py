"""Fits under jit and vmap."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data import MODELS, N, P, fitter, reference, simulate, stacked
from numpy.testing import assert_allclose
from ways import compiled, slow

import jaxreg
from jaxreg import Status
from jaxreg.backend.programs import forget_programs

pytestmark = pytest.mark.usefixtures("x64")
BATCH = 5


def member(tree, index):
    return jax.tree.map(lambda x: x[index], tree)


def batch_of_problems(model):
    X, y = map(np.array, zip(*(simulate(model, seed) for seed in range(BATCH)), strict=True))
    weights = np.random.default_rng(0).integers(0, 8, (BATCH, N)).astype(float)
    return X, y, weights, np.linspace(0, 1, BATCH)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "axes"),
    [
        *((model, (0, 0, 0, 0)) for model in MODELS[:3]),
        *slow(*((model, (0, 0, 0, 0)) for model in MODELS[3:])),
        *((model, (None, None, 0, None)) for model in ("linear", "logistic", "softmax")),
        *slow(("logistic", (None, 0, None, None)), ("logistic", (None, None, None, 0))),
        ("one_vs_rest", (None, None, 0, 0)),
    ],
)
def test_a_batch_equals_a_loop(model, axes):
    def fit(X, y, weights, l2):
        return fitter(model)(X, y, weights=weights, l2=l2)

    problems = batch_of_problems(model)
    pick = [
        (lambda i, a=a, axis=axis: a[0 if axis is None else i])
        for a, axis in zip(problems, axes, strict=True)
    ]
    fits = jax.jit(jax.vmap(fit, axes))(*(get(slice(None)) for get in pick))
    for index in range(BATCH):
        X, y, weights, l2 = (get(index) for get in pick)
        expected = reference(model, X, y, weights, l2=l2)
        assert_allclose(stacked(member(fits, index)), expected, atol=1e-8)
        assert_allclose(jaxreg.predict(fits, X)[index], jaxreg.predict(member(fits, index), X))


@pytest.mark.slow
def test_a_batch_larger_than_a_chunk_with_failures_in_it():
    X, y = simulate("logistic", n=1501 * N)
    X, y = X.reshape(-1, N, P), y.reshape(-1, N)
    X[7, 3, 1], y[800], X[1500, :, 2] = np.nan, X[800, :, 0] > 0, X[1500, :, 0]
    fits = jax.vmap(jaxreg.fit_logistic)(X, y)
    assert {i: int(fits.status[i]) for i in np.flatnonzero(fits.status)} == {
        7: Status.INVALID_INPUT,
        800: Status.SEPARATED,
    }
    assert np.flatnonzero(np.isnan(fits.coef).all(1)).tolist() == [7, 800]
    assert np.argwhere(np.asarray(fits.aliased)).tolist() == [[1500, 2]]
    for index in (0, 8, 500, 501, 799, 1001, 1499):
        expected = reference("logistic", X[index], y[index])
        assert_allclose(stacked(member(fits, index)), expected, atol=1e-8)


def test_a_row_of_nan_fails_only_the_members_that_use_it():
    X, y = simulate("logistic")
    X[0], weights = np.nan, np.ones((BATCH, N))
    weights[1:, 0] = 0
    fits = jax.vmap(lambda w: jaxreg.fit_logistic(X, y, weights=w))(weights)
    assert fits.status.tolist() == [Status.INVALID_INPUT] + [Status.OK] * (BATCH - 1)
    assert_allclose(stacked(member(fits, 1)), reference("logistic", X[1:], y[1:]), atol=1e-8)


@pytest.mark.parametrize("model", ["logistic", *slow("linear", "softmax")])
def test_a_shared_x_is_not_copied_for_each_member(model):
    n, p, replicates = 3000, 20, 200
    fits = jax.vmap(lambda X, y, w: fitter(model)(X, y, weights=w).coef, (None, None, 0))
    program = jax.jit(fits).lower(np.ones((n, p)), np.ones(n), np.ones((replicates, n))).compile()
    assert program.memory_analysis().temp_size_in_bytes < 8 * n * p * replicates / 2


def test_new_values_do_not_compile_again(caplog):
    forget_programs()  # Or earlier tests' programs could reach the bound during this one.
    X, y = simulate("logistic")
    jaxreg.fit_logistic(compiled(X), y, weights=np.ones(N), l2=0.1)
    with jax.log_compiles():
        jaxreg.fit_logistic(compiled(X + 1), 1 - y, weights=np.arange(N), l2=0)
        assert not caplog.records
        jax.jit(lambda x: x + 1)(X)
        assert caplog.records


def test_constants_under_jit_give_a_status_and_no_error():
    X, _ = simulate("logistic")
    fit = jax.jit(lambda: jaxreg.fit_logistic(X, X[:, 0] > 0))()
    assert fit.status == Status.SEPARATED
    assert np.isnan(stacked(fit)).all()
    assert np.isnan(fit.loss)


@pytest.fixture
def frozen_heap():
    """JAX's leak check collects garbage after every trace, which is slow on a large heap."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.usefixtures("frozen_heap")
@pytest.mark.parametrize("model", ["linear", "logistic", "softmax", "baseline"])
def test_traces_cleanly_under_jaxs_strictest_settings(model):
    X, y = (jnp.asarray(a, jnp.float32) for a in simulate(model))

    def total(X, weights):
        fit = fitter(model)(X, y.astype(jnp.int32), weights=weights, l2=0.1)
        predict = jaxreg.predict if model == "linear" else jaxreg.predict_proba
        return (predict(fit, X) ** 2).sum()

    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.checking_leaks(),
    ):
        jaxpr = jax.make_jaxpr(jax.grad(total))(X, jnp.ones(N, jnp.float32))
    assert jaxpr.out_avals[0].dtype == jnp.float32
    text = str(jaxpr)
    # A product without full precision would be rounded to ten bits on a GPU.
    assert text.count("dot_general[") == text.count("precision=(Precision.HIGHEST") > 0


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("model", ["logistic", *slow("linear", "softmax")])
def test_a_huge_row_that_only_another_member_uses_is_still_deleted(model):
    X, y = simulate(model)
    expected, weights = reference(model, X[1:], y[1:], l2=0.01), np.ones((2, len(y)))
    X[0, 0], weights[0, 0] = 1e13, 0
    fits = jax.vmap(lambda w: fitter(model)(X, y, weights=w, l2=0.01))(weights)
    assert_allclose(fits.coef[0], expected[1:], atol=1e-7)
