"""Screening, against one statsmodels fit for each candidate; and the memory of batches."""

import tracemalloc

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from data import N, fitter, simulate
from numpy.testing import assert_allclose, assert_array_equal
from ways import both_ways_in_full

import jaxreg
from jaxreg import InputError, Status
from jaxreg.resampling import chunks

M = 12


def study(model):
    """Candidates of all kinds: with an effect, far from zero, tiny, discrete and confounded."""
    (X, y), rng = simulate(model), np.random.default_rng(5)
    candidates = rng.normal(size=(N, M))
    candidates[:, 0] += 1.5 * y
    candidates[:, 1] += 2000
    candidates[:, 2] *= 1e-9
    candidates[:, 3] = candidates[:, 3] > 0
    candidates[:, 4] = X[:, 0] + 0.05 * candidates[:, 4]
    return candidates, X, y


def by_statsmodels(model, candidates, X, y, **options):
    """The estimate, the error and the log p-value, each with a row for each candidate."""
    kind = {"linear": sm.OLS, "logistic": sm.Logit, "softmax": sm.MNLogit}[model]
    options |= {} if model == "linear" else {"disp": False, "tol": 1e-11}
    rows = []
    for x in candidates.T.astype(float):
        fit = kind(y, np.column_stack([np.ones(len(y)), X, (x - x.mean()) / x.std()])).fit(
            **options
        )
        rows.append([fit.params[-1] / x.std(), fit.bse[-1] / x.std(), np.log(fit.pvalues[-1])])
    return np.moveaxis(rows, 1, 0)


@pytest.mark.parametrize("model", ["linear", "logistic", "softmax"])
def test_each_candidate_agrees_with_statsmodels(model):
    data = study(model)
    found = jaxreg.screen(*data, model)
    assert_array_equal(found.status, Status.OK)
    assert_allclose(found[:3], by_statsmodels(model, *data), rtol=1e-5)


@pytest.mark.parametrize("model", ["linear", "logistic"])
def test_float32(model):
    data = [x.astype(np.float32) for x in study(model)]
    data[0] = data[0][:, [0, 1, 3, 5]]
    found, expected = jaxreg.screen(*data, model), by_statsmodels(model, *data)
    assert found.se.dtype == np.float32
    assert_allclose(found.se, expected[1], rtol=1e-3)
    assert_allclose(found.estimate / found.se, expected[0] / expected[1], atol=1e-3)


def spoiled():
    candidates, X, y = study("logistic")
    candidates[:, 5], candidates[7, 6], candidates[0, 7] = 0.1, np.nan, -np.inf
    candidates[:, 8], candidates[:, 9] = X[:, 0] - X[:, 2], y + 0.01 * candidates[:, 9]
    candidates[:, 10] = np.arange(N) == 3
    return candidates, X, y


@pytest.mark.slow
@pytest.mark.parametrize("traced", [False, True])
def test_bad_candidates_fail_alone(traced, x64):
    candidates, X, y = spoiled()
    screen = jax.jit(jaxreg.screen, static_argnums=3) if traced else jaxreg.screen
    found, good = screen(candidates, X, y, "logistic"), np.array([0, 1, 2, 3, 4, 11])
    assert_array_equal(found.status[5:11], [Status.INVALID_INPUT] * 4 + [Status.SEPARATED] * 2)
    assert np.flatnonzero(found.aliased).tolist() == [5, 8]
    figures = np.array(found[:3])
    assert np.isnan(figures[:, 5:11]).all()
    assert_allclose(figures[:, good], by_statsmodels("logistic", candidates[:, good], X, y), 1e-5)
    if traced:
        assert_array_equal(screen(candidates, X, 0 * y, "logistic").status, Status.SEPARATED)


@both_ways_in_full
def test_results_do_not_depend_on_the_chunks(way, monkeypatch):
    whole = jaxreg.screen(*study("logistic"), "logistic")
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 2 * N)
    monkeypatch.setattr("jaxreg.resampling.screen._GROUP_ELEMENTS", 2 * N)
    candidates, X, y = study("logistic")
    found = jaxreg.screen(way(candidates[:, 1:]), X, y, "logistic")
    assert_allclose(found[:3], np.array(whole[:3])[:, 1:], 1e-6)


@pytest.mark.parametrize("model", ["linear", "logistic"])
def test_weights_offsets_and_aliased_covariates(model):
    candidates, X, y = study(model)
    weights, X[:, 2] = np.arange(N) % 4, 2 * X[:, 1]
    rows, offset = np.repeat(np.arange(N), weights), X[:, 0] + 0.5 * candidates[:, 11]
    expected = by_statsmodels(model, candidates[rows], X[rows, :2], y[rows])
    candidates[0], X[4] = np.nan, np.inf
    found = jaxreg.screen(candidates, X, y, model, weights=weights, offset=offset)
    assert_allclose(found.estimate[11], expected[0, 11] - 0.5, rtol=1e-5)
    found = jaxreg.screen(candidates, X, y, model, weights=weights, offset=0 * offset)
    assert_allclose(found[:3], expected, rtol=1e-5)


def test_clustered_errors():
    data, cluster = study("linear"), np.arange(N) % 15
    found = jaxreg.screen(*data, cov="cluster", clusters=[f"site {c}" for c in cluster])
    options = {"cov_type": "cluster", "cov_kwds": {"groups": cluster}, "use_t": True}
    assert_allclose(found[:3], by_statsmodels("linear", *data, **options), rtol=1e-6)


def test_a_log_p_value_survives_where_the_p_value_underflows():
    candidates, X, y = study("linear")
    candidates[:, 0] = y + 1e-8 * candidates[:, 5]
    found = jaxreg.screen(candidates, X, y)
    design = np.column_stack([X, candidates[:, 0]])
    expected = jaxreg.infer(jaxreg.fit_linear(design, y), design, y).log_p_value.coef[-1]
    assert found.p_value[0] == 0
    assert found.log_p_value[0] == pytest.approx(expected)


def test_small_integers_are_read_in_chunks_and_never_converted_whole():
    rng = np.random.default_rng(0)
    genes, y = rng.integers(0, 3, (1000, 20_000), np.int8), rng.normal(size=1000)
    jaxreg.screen(genes, None, y)
    tracemalloc.start()
    found = jaxreg.screen(genes, None, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * genes.size / 4
    expected = by_statsmodels("linear", genes[:, -3:], np.zeros((1000, 0)), y)
    assert_allclose(np.array(found[:3])[:, -3:], expected, rtol=1e-8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"candidates": np.ones(N)}, "candidates must have shape"),
        ({"candidates": np.ones((N + 1, 2))}, "61 rows, but X has 60"),
        ({"candidates": np.full((N, 2), "a")}, "candidates must hold real numbers"),
        ({"y": np.full(N, np.nan)}, r"y\[0\] is nan"),
        ({"cov": "robust"}, "cov must be one of"),
        ({"clusters": np.arange(N)}, "go together"),
        ({"weights": np.full(N, 1 / N)}, "var_weights"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    arguments = dict(zip(("candidates", "X", "y"), study("linear"), strict=True))
    with pytest.raises(InputError, match=message):
        jaxreg.screen(**arguments | changes)


@pytest.mark.slow
@pytest.mark.parametrize("varying", ["l2", "l1"])
def test_a_users_vmap_over_penalties_needs_no_copy_of_x_for_each_fit(varying):
    n, p, fits = 3000, 40, 2000
    values = np.ones(fits, np.float32)
    batch = jax.vmap(lambda X, y, v: fitter("logistic")(X, y, **{varying: v}).coef, (None, None, 0))
    program = jax.jit(batch).lower(np.ones((n, p), np.float32), np.ones(n), values).compile()
    assert program.memory_analysis().temp_size_in_bytes < fits * (4 * n * p) / 10


@pytest.mark.parametrize("model", ["linear", "logistic"])
def test_precisions_add_no_observations(model):
    (candidates, X, y), precisions = study(model), np.linspace(0.5, 3, N)
    found = jaxreg.screen(candidates, X, y, model, var_weights=precisions)
    design = np.column_stack([np.ones(N), X, candidates[:, 0]])
    if model == "linear":
        fit = sm.WLS(y, design, precisions).fit()
    else:
        fit = sm.GLM(y, design, sm.families.Binomial(), var_weights=precisions).fit(tol=1e-13)
    expected = fit.params[-1], fit.bse[-1], fit.pvalues[-1]
    assert_allclose([found.estimate[0], found.se[0], found.p_value[0]], expected, rtol=1e-5)


def test_a_robust_error_that_rests_on_one_row_is_invalid():
    rng = np.random.default_rng(0)
    candidates, y = np.column_stack([rng.normal(size=30), np.arange(30) == 0]), rng.normal(size=30)
    found = jaxreg.screen(candidates, None, y, "linear", cov="HC1")
    assert found.status.tolist() == [jaxreg.Status.OK, jaxreg.Status.INVALID_INPUT]
    assert np.isnan(found.p_value).tolist() == [False, True]
