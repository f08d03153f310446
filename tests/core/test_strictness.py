"""The core under the settings that users turn on to debug their own programs."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from data import SCHEMES, K, N, P, fitter, reference, simulate, stacked
from numpy.testing import assert_allclose

import jaxreg


@pytest.fixture(autouse=True)
def strict_settings():
    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.debug_nans(True),
    ):
        yield


@pytest.fixture
def checking_leaks():
    gc.freeze()  # The check collects garbage after every trace, which is slow on a large heap.
    with jax.checking_leaks():
        yield
    gc.unfreeze()


def like(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def floats(result):
    return {leaf.dtype.name for leaf in jax.tree.leaves(result) if leaf.dtype.kind == "f"}


# With x64 on, a stray float64 or int64 meets the float32 data. Tracing is enough to find it.
@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("model", "n", "p", "options"),
    [
        ("one_vs_rest", N, P, {"intercept": False, "tol": 1e-2, "max_steps": 20}),
        ("linear", 300_000, 200, {}),
        ("softmax", 500, 5000, {"l2": 0.1}),
        ("logistic", N, P, {"firth": True}),
        ("logistic", N, P, {"optimizer": optax.adam(0.1)}),
        ("logistic", N, P, {"optimizer": optax.lbfgs()}),
        ("softmax", N, P, {"l1": 0.1}),
        ("logistic", 200, 20_000, {"l1": 0.1}),
    ],
)
def test_every_solver_and_its_derivative_traces(model, n, p, options):
    def total(X, y, weights, offset):
        fit = fitter(model)(X, y, weights=weights, offset=offset, **options)
        return fit.coef.sum() + fit.loss, jaxreg.predict(fit, X, offset)

    counts, offset = like(n, dtype=jnp.int32), like(n, K) if model in SCHEMES else like(n)
    result = jax.eval_shape(jax.grad(total, has_aux=True), like(n, p), counts, counts, offset)
    assert floats(result) == {"float32"}


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("model", ["linear", "softmax"])
def test_inference_traces(model):
    def analyse(fit, X, y):
        clustered = jaxreg.infer(fit, X, y, cov="cluster", clusters=np.arange(N) // 5)
        return clustered, jaxreg.infer(fit, X, y, cov="HC3"), jaxreg.influence(fit, X, y)

    data = like(N, P), like(N, dtype=jnp.int32)
    fit = jax.eval_shape(fitter(model), *data)
    assert floats(jax.eval_shape(analyse, fit, *data)) == {"float32"}


@pytest.mark.slow
@pytest.mark.usefixtures("checking_leaks")
def test_no_tracer_leaks_from_an_optimizer_a_batch_or_inference():
    def errors(X, y):
        fit = jaxreg.fit_logistic(X, y, optimizer=optax.sgd(0.5))
        return jaxreg.infer(fit, X, y).se.coef

    assert jax.eval_shape(jax.vmap(errors, (None, 0)), like(N, P), like(2, N)).shape == (2, P)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["linear", "logistic", "softmax"])
def test_a_direct_call_makes_no_nan(model):
    X, y = (jnp.asarray(a, jnp.float32) for a in simulate(model))
    fit = fitter(model)(X, y)
    assert_allclose(stacked(fit), reference(model, X, y), atol=2e-3)
    assert np.isfinite(jaxreg.predict(fit, X)).all()
    assert (np.asarray(jaxreg.infer(fit, X, y).se.coef) > 0).all()


@pytest.mark.slow
def test_a_gradient_makes_no_nan_even_at_a_weight_of_zero():
    X, y = (jnp.asarray(a, jnp.float32) for a in simulate("logistic"))

    def spread(X, weights):
        return jaxreg.predict_proba(jaxreg.fit_logistic(X, y, weights=weights), X).var()

    gradients = jax.grad(spread, (0, 1))(X, np.arange(N, dtype=np.float32) % 4)
    assert all(np.isfinite(gradient).all() and np.any(gradient) for gradient in gradients)
