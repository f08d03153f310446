"""Every model and option against an independent solver, and the identities that fits obey."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data import MODELS, SCHEMES, K, N, P, fitter, reference, simulate, stacked, standardised_error
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression, Ridge
from ways import both_ways, both_ways_in_full, both_ways_with

import jaxreg

ONES = np.ones(N)
seeds = st.integers(0, 10_000)
every_model = both_ways_with("model", MODELS, quick=["linear", "logistic", "softmax"])


def assert_same(actual, expected, tol=1e-7):
    assert_allclose(actual, expected, rtol=0, atol=tol * np.abs(expected).max())


@both_ways_with(
    "model intercept",
    list(itertools.product(MODELS, [True, False])),
    quick=[("softmax", False), ("baseline", True)],
)
def test_all_options_together(way, model, intercept):
    X, y = simulate(model)
    rng = np.random.default_rng(1)
    options = {
        "weights": rng.uniform(0, 3, N),
        "offset": rng.normal(size=(N, K) if model in SCHEMES else N),
        "l2": np.array([0.0, 0.1, 2.0]),
        "intercept": intercept,
    }
    fit = fitter(model)(way(X), y, **options)
    assert_same(stacked(fit), reference(model, X, y, **options))
    assert fit.penalised
    assert fit.has_intercept == intercept


@pytest.mark.parametrize("model", ["linear", "logistic", "softmax"])
def test_penalty_is_scikit_learns_up_to_the_number_of_rows(model):
    X, y = simulate(model)
    peer = Ridge(0.1 * N) if model == "linear" else LogisticRegression(alpha=0.1 * N, tol=1e-12)
    fit = fitter(model)(X, y, weights=ONES, l2=0.1)
    assert_same(fit.coef, np.squeeze(peer.fit(X, y).coef_.T), 1e-6)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("model", "loss"),
    [
        ("linear", jaxreg.ols_loss),
        ("logistic", jaxreg.negative_log_likelihood),
        ("softmax", jaxreg.softmax_negative_log_likelihood),
    ],
)
def test_fitters_minimise_the_public_losses(model, loss):
    X, y = simulate(model)
    fit = fitter(model)(X, y, weights=ONES, l2=0.1)
    value, gradient = jax.jit(
        jax.value_and_grad(lambda p: loss(p, X, y) / N + 0.05 * (p.coef**2).sum())
    )(fit.params)
    assert_allclose(fit.loss, value, rtol=1e-12)
    assert max(np.abs(part).max() for part in gradient) < 1e-9


@both_ways_in_full
def test_several_responses_are_separate_fits(way):
    X, y = simulate("linear")
    Y = np.column_stack([y, 1e9 * X[:, 0] - y, np.full(N, 0.1)])
    fit = jaxreg.fit_linear(way(X), Y)
    for k in range(2):
        assert_same(stacked(fit)[:, k], reference("linear", X, Y[:, k]), 1e-12)
    assert stacked(fit)[:, 2].tolist() == [0.1, 0, 0, 0]
    assert jaxreg.predict(fit, X).shape == (N, 3)


@pytest.mark.parametrize("model", ["linear", "logistic", "softmax"])
@both_ways_in_full
def test_no_features_gives_the_mean(way, model):
    _, y = simulate(model)
    fit = fitter(model)(way(np.empty((N, 0))), y)
    predict = jaxreg.predict if model == "linear" else jaxreg.predict_proba
    expected = np.bincount(y.astype(int)) / N if model == "softmax" else y.mean()
    assert_allclose(predict(fit, np.empty((1, 0)))[0], expected, rtol=1e-12)


@every_model
@given(seed=seeds, exponents=st.lists(st.integers(-150, 150), min_size=P, max_size=P))
def test_rescaling_and_shifting_columns(way, model, seed, exponents):
    X, y = simulate(model, seed)
    scale, shift = 10.0 ** np.array(exponents), np.array([0, 1e3, -1e6])
    plain = fitter(model)(way(X), y, weights=ONES)
    moved = fitter(model)(way((X + shift) * scale), y, weights=ONES)
    assert_same((moved.coef.T * scale).T, plain.coef)
    assert_same(moved.intercept + (shift * scale) @ moved.coef, plain.intercept, 1e-6)


@given(seed=seeds, exponent=st.integers(-250, 250))
@both_ways
def test_rescaling_and_shifting_the_response(way, seed, exponent):
    X, y = simulate("linear", seed)
    moved = jaxreg.fit_linear(way(X), (y + 1e4) * 10.0**exponent, weights=ONES)
    assert_same(moved.coef / 10.0**exponent, reference("linear", X, y)[1:], 1e-11)


@pytest.mark.parametrize("model", MODELS)
@given(seed=seeds)
def test_permuting_rows_and_labels(model, seed):
    X, y = simulate(model, seed)
    order = np.random.default_rng(seed).permutation(N)
    plain = stacked(fitter(model)(X, y, weights=ONES))
    if model in SCHEMES:
        y, plain = np.array([0.0, 2, 1])[y.astype(int)], plain[:, [0, 2, 1]]
    elif model == "logistic":
        y, plain = 1 - y, -plain
    assert_same(stacked(fitter(model)(X[order], y[order], weights=ONES)), plain)


@every_model
@given(
    seed=seeds, filler=st.sampled_from([np.nan, np.inf, 1e300, -7.5]), scale=st.integers(-300, 300)
)
def test_weights_are_repeated_rows_and_zero_deletes(way, model, seed, filler, scale):
    X, y = simulate(model, seed)
    counts = np.random.default_rng(seed).choice([0, 1, 2, 5], N, p=[0.1, 0.5, 0.3, 0.1])
    expected = reference(model, X.repeat(counts, 0), y.repeat(counts), l2=0.01)
    X[counts == 0], y[counts == 0] = filler, filler
    assert_same(stacked(fitter(model)(way(X), y, weights=counts * 10.0**scale, l2=0.01)), expected)


@every_model
def test_collinear_columns_are_dropped_as_in_r(way, model):
    X, y = simulate(model)
    expected = reference(model, X[:, [0, 2]], y)
    X[:, 1] = 1.8 * X[:, 0] + 32
    with pytest.warns(jaxreg.CollinearityWarning, match="column 1 added nothing") as caught:
        fit = fitter(model)(way(X), y, weights=ONES)
    assert caught[0].filename == __file__
    assert fit.aliased.tolist() == [False, True, False]
    assert_same(stacked(fit), np.insert(expected, 2, 0, axis=0))


@every_model
def test_a_penalty_shares_collinear_columns(way, model):
    X, y = simulate(model)
    X[:, 1] = X[:, 0]
    fit = fitter(model)(way(X), y, weights=ONES, l2=1e-6)
    assert not fit.aliased.any()
    assert_same(stacked(fit), reference(model, X, y, l2=1e-6), 1e-6)


@pytest.mark.parametrize("model", ["linear", "logistic", "softmax"])
@pytest.mark.parametrize("l2", [1e3, 1e6, 1e12])
@pytest.mark.parametrize(("dtype", "tol"), [(np.float64, 1e-6), (np.float32, 1e-3)])
@both_ways_in_full
def test_a_ridge_that_dwarfs_the_data(way, model, l2, dtype, tol):
    X, y = (a.astype(dtype) for a in simulate(model))
    fit = fitter(model)(way(X), y, weights=ONES, l2=l2)
    assert standardised_error(fit, reference(model, X, y, l2=l2), X) <= tol


@both_ways
def test_a_derived_column_saved_with_twelve_digits_is_collinear(way):
    X, y = simulate("logistic")
    X[:, 2] = (X[:, 0] / 3 + X[:, 1] / 7).round(12)
    fit = jaxreg.fit_logistic(way(X), y, weights=ONES, check=False)
    assert_same(stacked(fit), [*reference("logistic", X[:, :2], y), 0])


@pytest.mark.parametrize("fold", [0, 1, 2])
@both_ways_in_full
def test_interleaved_folds_of_float32_timestamps(way, fold):
    X, y = simulate("logistic")
    X, weights = (
        (X * [1e5, 1, 1] + [1.7e9, 0, 0]).astype(np.float32),
        1.0 * (np.arange(N) % 3 == fold),
    )
    fit = jaxreg.fit_logistic(way(X), y, weights=weights, l2=0.1)
    assert standardised_error(fit, reference("logistic", X, y, weights, l2=0.1), X) < 1e-5


@both_ways
def test_a_column_that_varies_in_its_last_digit_is_constant(way):
    X, y = simulate("logistic")
    X[:, 2] = np.where(X[:, 2] > 0, 0.1 + 0.2, 0.3)
    fit = jaxreg.fit_logistic(way(X), y, weights=ONES, check=False)
    assert fit.aliased.tolist() == [False, False, True]


@pytest.mark.parametrize("model", ["logistic", "softmax"])
@pytest.mark.parametrize("distance", [0, 1, 1e6])
@both_ways_in_full
def test_init_changes_only_the_route(way, model, distance):
    X, y = simulate(model)
    cold = fitter(model)(way(X), y, weights=ONES)
    warm = fitter(model)(way(X), y, init=jaxreg.Params(cold.coef * (1 + distance), cold.intercept))
    assert_same(stacked(warm), stacked(cold))
    assert distance or warm.steps <= 1


@both_ways_in_full
def test_offsets_that_saturate_every_row(way):
    X, y = simulate("logistic")
    shift = 500 * X[:, 0] - 3000
    fit = jaxreg.fit_logistic(way(X), y, weights=ONES, offset=shift)
    assert_same(stacked(fit), reference("logistic", X, y) + np.array([3000, -500, 0, 0]), 1e-10)


@pytest.mark.parametrize("model", ["linear", "logistic"])
@both_ways
def test_weights_of_very_different_sizes(way, model):
    X, y = simulate(model)
    X[:, 2] = np.arange(N) < 20
    # The light rows alone decide the last coefficient, and have no say in the others.
    fit = fitter(model)(way(X), y, weights=np.where(X[:, 2], 1e-18, 1))
    heavy = reference(model, X[20:, :2], y[20:])
    light = reference(model, X[:20, :0], y[:20], offset=heavy[0] + X[:20, :2] @ heavy[1:])
    assert_same(stacked(fit), np.append(heavy, light))


def test_a_fit_is_frozen_and_holds_no_data():
    fit = jaxreg.fit_logistic(*simulate("logistic"), weights=ONES)
    assert max(np.size(leaf) for leaf in jax.tree.leaves(fit)) == P
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.loss = jnp.zeros(())


@pytest.mark.parametrize("seed", range(8))
@both_ways_in_full
def test_small_softmax_on_heavy_tails_and_rare_dummies(way, seed):
    rng = np.random.default_rng(seed)
    X, _ = simulate("softmax", seed)
    X[:, 0], X[:, 1] = rng.standard_t(2, len(X)), rng.random(len(X)) < 0.1
    z = X @ rng.normal(size=(X.shape[1], 3))
    y = (z + rng.gumbel(size=z.shape)).argmax(1).astype(float)
    fit = fitter("softmax", 3)(way(X), y, l2=1e-3)
    assert standardised_error(fit, reference("softmax", X, y, l2=1e-3, num_classes=3), X) <= 1e-8
