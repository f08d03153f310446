"""A fit inside someone else's program: a network's training step, and an exported predictor."""

import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from data import MODELS, N, P, fitter, reference, simulate
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import jaxreg
from jaxreg import Status

L2 = 0.01
OPTIMIZER = optax.apply_if_finite(optax.adam(0.02), max_consecutive_errors=10)
# Simulated. No line separates the points outside a circle from those inside.
POINTS = np.random.default_rng(0).normal(size=(2 * N, 2))
OUTSIDE = (POINTS**2).sum(1) > 1.4


def held_out_loss(network, labels):
    features = jax.vmap(network)(POINTS)
    head = jaxreg.fit_logistic(features[:N], labels[:N], l2=L2)
    logits = jaxreg.linear_predictor(head.params, features[N:])
    return jaxreg.logistic_loss(logits, labels[N:]).mean(), head


@eqx.filter_jit
def step(network, state, labels):
    (loss, head), gradient = eqx.filter_value_and_grad(held_out_loss, has_aux=True)(network, labels)
    updates, state = OPTIMIZER.update(gradient, state)
    return eqx.apply_updates(network, updates), state, loss, head, gradient


@pytest.fixture
def start(x64):
    network = eqx.nn.MLP(2, P, 16, depth=1, activation=jnp.tanh, key=jax.random.key(1))
    return network, OPTIMIZER.init(eqx.filter(network, eqx.is_array))


def test_the_gradient_reaches_the_features_through_the_head(start):
    first, last = jax.tree.map(np.asarray, start[0].layers)

    def loss(weight, refit=True):
        features, original = (
            np.tanh(POINTS @ w.T + first.bias) @ last.weight.T + last.bias
            for w in (weight, first.weight)
        )
        theta = reference("logistic", (features if refit else original)[:N], OUTSIDE[:N], l2=L2)
        logits = theta[0] + features[N:] @ theta[1:]
        return -special.log_expit(np.where(OUTSIDE[N:], logits, -logits)).mean()

    gradient = step(*start, OUTSIDE)[-1].layers[0].weight
    for move in 1e-5 * np.random.default_rng(1).normal(size=(3, *first.weight.shape)):
        whole, with_a_fixed_head = (
            (loss(first.weight + move, refit) - loss(first.weight - move, refit)) / 2
            for refit in (True, False)
        )
        assert_allclose(np.vdot(gradient, move), whole, rtol=1e-5)
        assert not np.isclose(with_a_fixed_head, whole, rtol=0.01, atol=0)


def test_a_network_learns_through_its_head(start):
    (network, state), losses = start, []
    for _ in range(200):
        network, state, loss, head, _ = step(network, state, OUTSIDE)
        assert head.status == Status.OK
        losses.append(loss)
    assert losses[0] > 0.5
    assert losses[-1] < 0.1


def test_a_batch_of_one_class_can_be_skipped(start):
    network, state, _, head, _ = step(*start, np.zeros_like(OUTSIDE))
    assert head.status == Status.SEPARATED
    assert state.total_notfinite == 1
    assert eqx.tree_equal(network, start[0])


def exported(predict, fit):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"n, {P}"), fit.coef.dtype)
    return jax.export.export(jax.jit(lambda X: predict(fit, X)))(rows).serialize()


@pytest.mark.parametrize("model", MODELS)
def test_an_exported_predictor_takes_any_number_of_rows(model, x64):
    X, y = simulate(model)
    fit = fitter(model)(X, y)
    for predict in [jaxreg.predict, *[jaxreg.predict_proba] * (model != "linear")]:
        restored = jax.export.deserialize(exported(predict, fit))
        for n in (1, N):
            assert_allclose(restored.call(X[:n]), predict(fit, X)[:n], rtol=1e-12)
        is_class = predict is jaxreg.predict and model != "linear"
        assert_array_equal(restored.call(np.nan * X[:1]), -1 if is_class else np.nan)


def test_an_exported_predictor_runs_without_jaxreg(tmp_path):
    X, y = (a.astype(np.float32) for a in simulate("logistic"))
    fit = jaxreg.fit_logistic(X, y)
    script = (
        "import sys; sys.modules['jaxreg'] = None; import jax, numpy as np;"
        "predictor = jax.export.deserialize(bytearray(sys.stdin.buffer.read()));"
        "np.save('p', predictor.call(np.load('X.npy')))"
    )
    np.save(tmp_path / "X", X)
    stored = bytes(exported(jaxreg.predict_proba, fit))
    subprocess.run([sys.executable, "-c", script], input=stored, cwd=tmp_path, check=True)
    expected = special.expit(X @ np.asarray(fit.coef) + np.asarray(fit.intercept))
    assert_allclose(np.load(tmp_path / "p.npy"), expected, rtol=1e-5)
