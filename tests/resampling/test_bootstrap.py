"""The bootstrap: its resamples, its fits, its failures and its intervals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data import MODELS, N, P, is_separated, reference, simulate
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from ways import both_ways_in_full

import jaxreg
from jaxreg import InputError, Status
from jaxreg.backend.random import fold_in
from jaxreg.resampling import chunks
from jaxreg.resampling.draws import read_key, sampler_for

KEY, B = jax.random.key(0), 40


def resamples(n=N, weights=None, clusters=None, count=B, dtype=np.float64):
    """The weights of the replicates that `bootstrap` makes from KEY."""
    keys = fold_in(read_key(KEY), np.arange(count))
    factors = sampler_for(n, weights, clusters).draw(keys, n, dtype)
    return factors * (1 if weights is None else weights)


def stacked(fits):
    return np.concatenate([np.asarray(fits.intercept)[:, None], fits.coef], axis=1)


@pytest.mark.parametrize("model", MODELS)
def test_each_replicate_is_the_fit_to_its_resample(model):
    X, y = simulate(model)
    fits = jaxreg.bootstrap(KEY, X, y, model, B)
    assert (fits.model, fits.coef.dtype) == (model, np.float64)
    assert_allclose(stacked(fits), [reference(model, X, y, w) for w in resamples()], atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_many_rows_with_every_option_that_changes_the_objective(dtype):
    X, y = simulate("logistic", n=600)
    X, rng = (X + np.array([2000, 0, 0])).astype(dtype), np.random.default_rng(0)
    offset, precisions = rng.uniform(0.2, 2, (2, 600)).astype(dtype)
    l2 = np.array([0.01, 0, 0.1])
    fits = jaxreg.bootstrap(KEY, X, y, "logistic", B, offset=offset, l2=l2, var_weights=precisions)
    weights = resamples(600) * precisions
    expected = np.array([reference("logistic", X, y, w, offset, l2) for w in weights])
    assert fits.coef.dtype == dtype
    assert_allclose(fits.coef, expected[:, 1:], atol=1e-7 if dtype == np.float64 else 1e-4)
    z = X @ expected[0, 1:] + expected[0, 0] + offset
    loss = np.average(np.logaddexp(0, z) - y * z, weights=weights[0])
    assert_allclose(
        fits.loss[0],
        loss + l2 @ expected[0, 1:] ** 2 / 2,
        rtol=1e-12 if dtype == np.float64 else 1e-5,
    )


def test_l1_reaches_the_replicates():
    X, y = simulate("linear")
    fits = jaxreg.bootstrap(KEY, X, y, "linear", B, l1=0.2)
    for w, coef, intercept in zip(resamples() / N, *fits.params, strict=True):
        slope = X.T @ (w * (y - X @ coef - intercept))
        assert_allclose(slope[coef != 0], 0.2 * np.sign(coef[coef != 0]), atol=1e-6)
        assert np.all(np.abs(slope[coef == 0]) <= 0.2 + 1e-6)
    assert 0 < (fits.coef == 0).mean() < 1


@pytest.mark.parametrize(
    ("weights", "dtype"),
    [
        (None, np.float64),
        (np.array([3.0, 0, 1, 2, 6]), np.float64),
        (np.array([3.0, 0, 1, 2, 6]) * 4e3, np.float32),
        (np.array([3.0, 0, 1, 2, 6]) * 1e8, np.float32),
    ],
)
def test_resamples_are_multinomial(weights, dtype):
    drawn = resamples(5, weights, count=20_000, dtype=dtype).astype(float)
    expected = np.ones(5) if weights is None else weights
    total, share = expected.sum(), expected / expected.sum()
    assert_allclose(drawn.sum(1), total, rtol=1e-6)
    assert_allclose((drawn.mean(0) - expected) / total**0.5, 0, atol=0.015)
    assert_allclose(np.cov(drawn.T) / total, np.diag(share) - np.outer(share, share), atol=0.008)


def test_a_weight_of_three_is_three_rows_and_zero_is_none():
    X, y = simulate("linear")
    weights = np.tile([3, 0, 0, 1, 2, 0], N // 6)
    rows = np.repeat(np.arange(N), weights)
    expected = jaxreg.bootstrap(KEY, X[rows], y[rows], "linear", B)
    X[1], y[2] = np.nan, np.inf
    fits = jaxreg.bootstrap(KEY, X, y, "linear", B, weights=weights)
    assert_allclose(stacked(fits), stacked(expected), atol=1e-9)


def test_clusters_are_drawn_whole_and_those_without_weight_do_not_exist():
    X, y = simulate("linear")
    cluster, weights = np.arange(N) % 20, np.where(np.arange(N) % 20 == 7, 0, 0.5)
    labels = [None if c == 7 else f"school {c}" for c in cluster]
    drawn = resamples(N, weights, labels) / 0.5
    assert_array_equal(drawn, drawn[:, cluster])
    assert_array_equal(drawn[:, :20].sum(1), 19)
    fits = jaxreg.bootstrap(KEY, X, y, "linear", B, labels, weights=weights)
    assert_allclose(stacked(fits), [reference("linear", X, y, w) for w in drawn], atol=1e-8)


@both_ways_in_full
def test_results_depend_on_neither_the_chunks_nor_the_number_of_replicates(way, monkeypatch):
    X, y = simulate("logistic")
    whole = jaxreg.bootstrap(KEY, X, y, "logistic", B)
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 7 * (N + P * P))
    fits = jaxreg.bootstrap(jax.random.PRNGKey(0), way(X), y, "logistic", B + 1)
    assert_allclose(stacked(fits)[:B], stacked(whole), atol=1e-8)
    other = jaxreg.bootstrap(jax.random.key(1), X, y, "logistic", B + 1)
    assert np.all(other.coef != fits.coef)


def with_rare_column():
    X, y = simulate("logistic")
    X[:, 2], y[:2] = np.arange(N) < 2, [0, 1]
    return X, y


def test_failures_are_counted_by_cause_and_hold_nan():
    (X, y), weights = with_rare_column(), resamples()
    lost = weights[:, :2].sum(1) == 0
    separated = np.array([is_separated(X[w > 0], y[w > 0]) for w in weights])
    assert lost.any()
    assert separated.any()
    ok = ~lost & ~separated
    counts = (
        f"{(~ok).sum()} of 40 replicates failed: {separated.sum()} separated.*{lost.sum()} with"
    )
    with pytest.warns(jaxreg.ReplicateWarning, match=counts):
        fits = jaxreg.bootstrap(KEY, X, y, "logistic", B)
    assert_array_equal(fits.status, Status.SEPARATED * separated + Status.INVALID_INPUT * lost)
    assert np.isnan(fits.coef[~ok, 2]).all()
    # With the rare column's coefficient at infinity, its rows say nothing of the others.
    rest = [reference("logistic", X[2:, :2], y[2:], w[2:]) for w in weights[~ok]]
    assert_allclose(stacked(fits)[~ok, :3], rest, atol=1e-6)
    expected = [reference("logistic", X, y, w) for w in weights[ok]]
    assert_allclose(stacked(fits)[ok], expected, atol=1e-6)
    interval = jaxreg.bootstrap_interval(fits)
    assert interval.failed == (~ok).sum()
    assert_array_equal(np.isinf(interval.conf_high.coef), [False, False, True])
    unchecked = jaxreg.bootstrap(KEY, X, y, "logistic", B, check=False)
    assert_array_equal(unchecked.coef, fits.coef)


def test_a_sparse_matrix_loses_the_same_coefficients():
    X, y = with_rare_column()
    fits = [jaxreg.bootstrap(KEY, x, y, "logistic", B, check=False) for x in (X, csr_array(X))]
    assert np.isnan(fits[0].coef[:, 2]).any()
    assert_allclose(*map(stacked, fits), atol=1e-6)


def with_rare_reference(model):
    """Two dummies, which add up to 1 in all but the first few rows."""
    X, y = simulate(model)
    rare = 2 if model in ("linear", "logistic") else 3
    X[:, 1:], y[:rare] = np.eye(2)[np.arange(N) % 2], np.arange(rare)
    X[:rare, 1:] = 0
    return X, y, rare


@pytest.mark.parametrize(
    ("model", "dtype", "l2"),
    [
        ("linear", np.float64, 0),
        ("logistic", np.float32, 0),
        ("logistic", np.float64, 0.1),
        ("softmax", np.float64, 0),
    ],
)
def test_losing_the_reference_level_spares_the_slope_alone(model, dtype, l2):
    X, y, rare = with_rare_reference(model)
    X, options = (X + np.array([2000, 0, 0])).astype(dtype), {"l2": [l2, 0, 0]} if l2 else {}
    fits = jaxreg.bootstrap(KEY, X, y, model, B, check=False, **options)
    present = resamples()[:, :rare] > 0
    failed = ~present.any(1) if model == "linear" else ~present.all(1)
    assert failed.any()
    assert_array_equal(fits.status != Status.OK, failed)
    assert np.isnan(stacked(fits)[failed][:, [0, 2, 3]]).all()
    for w, slope in zip(resamples()[failed, rare:], fits.coef[failed, 0], strict=True):
        penalty = np.array([l2 * N / w.sum(), 0])
        wanted = reference(model, X[rare:, :2] - np.array([2000.0, 0]), y[rare:], w, None, penalty)
        assert_allclose(slope, wanted[1], atol=1e-6 if dtype == np.float64 else 1e-3)


def test_a_completely_separated_replicate_determines_nothing():
    X, _ = simulate("logistic")
    y = (X[:, 0] > np.median(X[:, 0])) ^ (np.arange(N) == X[:, 0].argmax())
    fits = jaxreg.bootstrap(KEY, X, y * 1.0, "logistic", B, check=False)
    separated = np.array([is_separated(X[w > 0], y[w > 0]) for w in resamples()])
    assert separated.any()
    assert_array_equal(np.isnan(stacked(fits)), np.tile(separated[:, None], P + 1))


def test_a_separate_fit_fails_alone():
    X, y = simulate("one_vs_rest")
    y = np.where(np.arange(N) < 2, 2, y % 2)
    X[:2] = np.median(X, axis=0)
    fits = jaxreg.bootstrap(KEY, X, y, "one_vs_rest", B, check=False)
    absent = resamples()[:, :2].sum(1) == 0
    assert absent.any()
    assert np.isnan(fits.coef[absent, :, 2]).all()
    wanted = [reference("logistic", X, 1.0 * (y == 0), w) for w in resamples()]
    assert_allclose(stacked(fits)[..., 0], wanted, atol=1e-6)


def test_a_column_that_is_aliased_in_all_the_rows_fails_no_replicate():
    X, y = simulate("logistic")
    X[:, 2] = X[:, 0] - X[:, 1]
    with pytest.warns(jaxreg.CollinearityWarning):
        fits = jaxreg.bootstrap(KEY, X, y, "logistic", B)
    expected = [reference("logistic", X[:, :2], y, w) for w in resamples()]
    assert_allclose(stacked(fits)[:, :3], expected, atol=1e-6)
    assert np.isnan(jaxreg.bootstrap_interval(fits).se.coef).tolist() == [False, False, True]


@pytest.mark.slow
def test_under_jit_failures_and_bad_input_become_statuses(x64):
    (X, y), ones = with_rare_column(), np.ones(N)
    compiled = jax.jit(lambda key, y, w: jaxreg.bootstrap(key, X, y, "logistic", B, weights=w))
    fits, direct = compiled(KEY, y, ones), jaxreg.bootstrap(KEY, X, y, "logistic", B, check=False)
    assert_array_equal(fits.status, direct.status)
    assert_allclose(fits.coef, direct.coef, atol=1e-6)
    assert_array_equal(compiled(KEY, y, ones / 2).status, Status.INVALID_INPUT)
    assert_array_equal(compiled(KEY, 0 * y, ones).status, Status.SEPARATED)
    spread = compiled(KEY, y, 400 * ones).coef.std(0)
    se = jaxreg.infer(jaxreg.fit_logistic(X, y), X, y, cov="HC0").se.coef / 20
    assert_allclose(spread, se, rtol=0.35)


@pytest.mark.slow
def test_a_replicate_has_the_derivative_of_its_fit(x64):
    (X, y), w = simulate("linear"), resamples()[3]
    slope = jax.grad(lambda y: jaxreg.bootstrap(KEY, X, y, "linear", B).coef[3, 0])(y)
    Z = np.column_stack([np.ones(N), X])
    assert_allclose(slope, np.linalg.solve(Z.T * w @ Z, Z.T * w)[1], atol=1e-8)


def test_a_replicate_that_lost_a_column_has_the_derivative_of_the_rest(x64):
    X, y, rare = with_rare_reference("linear")
    index = resamples()[:, :rare].sum(1).argmin()
    slope = jax.grad(lambda y: jaxreg.bootstrap(KEY, X, y, "linear", B).coef[index, 0])(y)
    Z = X.T * resamples()[index]
    assert_allclose(slope, np.linalg.solve(Z @ X, Z)[0], atol=1e-8)


@given(st.integers(2, 300), st.integers(0, 8), st.sampled_from([50, 80, 90, 95, 99]))
def test_an_interval_is_the_widest_that_the_failed_replicates_could_give(count, failed, percent):
    values = np.random.default_rng(count).normal(size=count + failed)
    known, rank = values[failed:].copy(), (len(values) + 1) * (100 - percent) // 200
    values[:failed] = np.nan
    interval = jaxreg.bootstrap_interval(values, percent / 100)
    assert interval.conf_low == np.sort([*[-np.inf] * (failed + 1), *known])[rank]
    assert interval.conf_high == np.sort([*[np.inf] * (failed + 1), *known])[-1 - rank]
    assert (interval.se, interval.failed) == (pytest.approx(known.std(ddof=1)), failed)


def test_intervals_under_jit():
    values = jnp.arange(1.0, 1000.0)[:, None] * jnp.array([1, -1])
    _, low, high, failed = jax.jit(jaxreg.bootstrap_interval)(values.at[500, 0].set(jnp.nan), 0.9)
    assert (low.tolist(), high.tolist(), failed) == ([49, -950], [951, -50], 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": 0}, "must be a random key"),
        ({"key": jax.random.split(KEY)}, "one key"),
        ({"replicates": 0}, "replicates must be a fixed whole number"),
        ({"replicates": 10**9}, "from 1 to 100,000,000"),
        ({"model": "ridge"}, "model must be one of"),
        ({"weights": np.full(N, 0.5)}, r"weights\[0\] is 0.5, but they count observations"),
        ({"weights": -np.ones(N), "var_weights": -np.ones(N)}, "not negative"),
        ({"var_weights": np.full(N, np.nan)}, r"var_weights\[0\] is nan"),
        ({"clusters": np.zeros(N)}, "one cluster"),
        ({"clusters": [None, *range(N - 1)]}, r"clusters\[0\] is missing"),
        ({"clusters": [1, 2]}, "one label for each"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    X, y = simulate("linear")
    with pytest.raises(InputError, match=message):
        jaxreg.bootstrap(**{"key": KEY, "X": X, "y": y} | changes)


def test_intervals_refuse_one_fit_and_a_percentage():
    with pytest.raises(InputError, match="one leading axis"):
        jaxreg.bootstrap_interval(jaxreg.fit_linear(*simulate("linear")))
    with pytest.raises(InputError, match="level is 95"):
        jaxreg.bootstrap_interval(np.arange(9.0), 95)
