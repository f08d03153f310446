"""Problems large enough to be sampled, built so that a sample misleads. The data is simulated."""

from functools import cache, lru_cache

import jax
import numpy as np
import pytest
from data import fitter, reference, simulate, standardised_error
from numpy.testing import assert_allclose
from ways import both_ways_optimised

import jaxreg

both_precisions = pytest.mark.parametrize(
    ("dtype", "tol"), [(np.float64, 1e-6), (np.float32, 1e-3)]
)
ROWS, COLUMNS = 1_000_000, 5
RARE = np.array([17, 250_001, 250_002, 700_003, 999_998])


def base(model):
    return tuple(np.copy(a) for a in _base(model))


@cache
def _base(model):
    return simulate(model, n=ROWS, p=COLUMNS)


def ordinary(X, y, w):
    return X, y, w


def rare_dummy(X, y, w):
    X[:, 2] = 0
    X[RARE, 2], y[RARE] = 1, np.array([0, 1, 1, 0, 2]) % (2 + (y.max() > 1))
    return X, y, w


def sorted_by_label(X, y, w):
    return X[np.argsort(y)], np.sort(y), w


def sorted_by_feature(X, y, w):
    order = np.argsort(X[:, 0])
    return X[order], y[order], w


def class_of_twenty(X, y, w):
    top = y.max()
    y[np.flatnonzero(y == top)[20:]] = 0
    return X, y, w


def collinear_but_for_five_rows(X, y, w):
    X, y, w = rare_dummy(X, y, w)
    X[:, 1] = (8 * X[:, 1]).round() / 8
    X[:, 2] = X[:, 1] + 100 * X[:, 2]
    return X, y, w


def heavy_tails(X, y, w):
    X[:, 3:] = np.random.default_rng(0).standard_cauchy((ROWS, 2))
    return X, y, w


def extreme_weights(X, y, w):
    return X, y, np.exp(4 * np.random.default_rng(0).normal(size=ROWS))


def raw_units(X, y, w):
    return X * [10, 3e4, 1e-9, 1e6, 1] + [2000, 5e4, 0, 1.7e9, 0], y, w


def no_signal(X, y, w):
    return X, np.random.default_rng(0).permutation(y), w


TWISTS = [
    *(ordinary, rare_dummy, sorted_by_label, sorted_by_feature, collinear_but_for_five_rows),
    *(heavy_tails, extreme_weights, raw_units, no_signal),
]


@lru_cache(1)
def twisted(model, twist):
    X, y, w = (a.astype(np.float32) for a in twist(*base(model), np.ones(ROWS)))
    return X, y, w, reference(model, X, y, w)


@pytest.mark.parametrize(
    ("model", "twist"),
    [(model, twist) for model in ("linear", "logistic") for twist in TWISTS]
    + [("logistic", class_of_twenty)]
    + [("softmax", twist) for twist in (sorted_by_label, rare_dummy, class_of_twenty)],
)
@pytest.mark.slow
@both_ways_optimised
def test_a_million_awkward_rows(way, model, twist):
    X, y, w, expected = twisted(model, twist)
    for dtype, tol in [(np.float64, 1e-6), (np.float32, 1e-3)]:
        fit = fitter(model)(way(X.astype(dtype)), y.astype(dtype), weights=w)
        assert standardised_error(fit, expected, X) <= tol, dtype
        if twist is rare_dummy:
            assert_allclose(fit.coef[2], expected[3], atol=10 * tol)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("kind", ["dummy", "reference level", "tie", "complete"])
@pytest.mark.slow
@both_ways_optimised
def test_separation_among_a_million_rows(way, kind, dtype):
    X, y = base("logistic")
    is_rare = np.isin(np.arange(ROWS), RARE)
    if kind == "complete":
        y = 1.0 * (X[:, 2].astype(np.float32) > 0.3)
    elif kind == "tie":
        X[:, 2] = np.random.default_rng(0).integers(0, 8, ROWS)
        y = np.where(X[:, 2] == 3, y, X[:, 2] > 3)
    else:
        X[:, 2], y[RARE] = is_rare if kind == "dummy" else ~is_rare, 1
    with pytest.raises(jaxreg.SeparationError) as caught:
        jaxreg.fit_logistic(way(X.astype(dtype)), y, weights=np.ones(ROWS))
    assert caught.value.columns == (2,)


@both_precisions
@pytest.mark.parametrize("model", ["linear", "logistic"])
@pytest.mark.slow
@both_ways_optimised
def test_the_dummy_trap_among_a_million_rows(way, model, dtype, tol):
    X, y = base(model)
    X[:, 1:4] = np.eye(3)[np.digitize(X[:, 1], [-1, 0.5])]
    with pytest.warns(jaxreg.CollinearityWarning, match="column 3 "):
        fit = fitter(model)(way(X.astype(dtype)), y.astype(dtype), weights=np.ones(ROWS))
    expected = np.insert(reference(model, np.delete(X, 3, 1), y), 4, 0)
    assert standardised_error(fit, expected, X) <= tol


@pytest.mark.parametrize("model", ["linear", "logistic", "softmax"])
@pytest.mark.parametrize("n", [8000, 60_000, ROWS])
@pytest.mark.slow
@both_ways_optimised
def test_float32_sums_over_a_sorted_table_of_dummies(way, model, n):
    """Few distinct terms in long runs, and no signal: rounding errors add up and show."""
    rng = np.random.default_rng(1)
    X, y = 1.0 * (rng.random((n, 2)) < 0.4), rng.choice(3 if model == "softmax" else 2, n)
    expected = reference(model, X, y)
    for order in (np.argsort(y, kind="stable"), np.lexsort((*X.T, y))):
        fit = fitter(model)(way(X[order].astype(np.float32)), y[order].astype(np.float32))
        assert standardised_error(fit, expected, X) <= 1e-3


@both_precisions
@pytest.mark.slow
@both_ways_optimised
def test_one_separating_column_among_500(way, dtype, tol):
    X, y = simulate("logistic", n=26_000, p=500)
    assert (
        standardised_error(
            jaxreg.fit_logistic(way(X.astype(dtype)), y), reference("logistic", X, y), X
        )
        <= tol
    )
    X[:, 321] = y * (np.arange(len(y)) % 100 == 0)
    with pytest.raises(jaxreg.SeparationError, match="column 321 of X"):
        jaxreg.fit_logistic(way(X.astype(dtype)), y)


@both_precisions
@both_ways_optimised
def test_softmax_without_a_whole_hessian(way, dtype, tol):
    X, y = simulate("softmax", n=8000, p=40, num_classes=6, signal=4)
    fit = fitter("softmax", 6)
    for l2 in (0.0, 1e-3):
        expected = reference("softmax", X, y, l2=l2, num_classes=6)
        assert standardised_error(fit(way(X.astype(dtype)), y, l2=l2), expected, X) <= tol
    X[:, 7] = (y != 4) & (np.arange(len(y)) % 20 == 0)
    with pytest.raises(jaxreg.SeparationError, match=r"class 4\) are separated by column 7"):
        fit(way(X.astype(dtype)), y, l2=0.0)


@pytest.mark.parametrize("scheme", ["one_vs_rest", "baseline"])
@both_ways_optimised
def test_batched_binary_fits_on_sampled_rows(way, scheme):
    X, y = simulate(scheme, n=60_000, p=12)
    assert standardised_error(fitter(scheme)(way(X), y), reference(scheme, X, y), X) <= 1e-6


@pytest.mark.parametrize("gap", [1, 0.1, 0.01, 1e-4])
@both_ways_optimised
def test_least_squares_keeps_no_trace_of_its_float32_gram_matrix(way, gap):
    X, y = simulate("linear", n=60_000, p=12)
    X[:, 1] = X[:, 0] + gap * X[:, 1]
    expected = np.linalg.lstsq(X - X.mean(0), y - y.mean())[0]
    assert_allclose(jaxreg.fit_linear(way(X), y).coef, expected, atol=1e-9 * np.abs(expected).max())


@pytest.mark.parametrize("noise", [1e-6, 1e-9])
@both_ways_optimised
def test_a_nearly_exact_fit_is_resolved_beside_its_noise(way, noise):
    X, _ = simulate("linear", n=60_000, p=12)
    X[:, 1] = X[:, 0] + 0.1 * X[:, 1]
    errors = noise * np.random.default_rng(1).normal(size=len(X))
    fit = jaxreg.fit_linear(way(X), X @ np.arange(12) + errors)
    shift, (squares,), *_ = np.linalg.lstsq(X - X.mean(0), errors - errors.mean())
    assert_allclose(fit.loss, squares / (2 * len(X)), rtol=1e-4)
    assert_allclose(fit.coef - np.arange(12), shift, atol=0.01 * np.abs(shift).max())


@pytest.mark.parametrize("error", [1e-4, 0.03, 0.3])
@both_ways_optimised
def test_a_start_so_near_that_the_first_hessian_may_be_the_last(way, error):
    X, y = simulate("logistic", n=60_000, p=12, signal=4)
    expected = reference("logistic", X, y)
    start = (1 + error) * expected.ravel()
    fit = jaxreg.fit_logistic(way(X), y, init=jaxreg.Params(start[1:], start[0]))
    assert standardised_error(fit, expected, X) <= 1e-6


@both_ways_optimised
def test_a_weak_ridge_on_nearly_as_many_columns_as_rows(way):
    X, y = simulate("logistic", n=600, p=400, signal=4)
    expected = reference("logistic", X, y, l2=1e-5)
    assert standardised_error(jaxreg.fit_logistic(way(X), y, l2=1e-5), expected, X) <= 1e-6


@both_ways_optimised
def test_more_columns_than_a_hessian_allows(way):
    X, y = simulate("linear", n=100, p=5000)
    centred = X - X.mean(0)
    coef = centred.T @ np.linalg.solve(centred @ centred.T + 100 * np.eye(100), y - y.mean())
    fit = jaxreg.fit_linear(way(X), y, l2=1.0)
    assert_allclose(fit.coef, coef, atol=1e-6 * np.abs(coef).max())


@pytest.mark.optimised
def test_working_memory_is_less_than_a_copy_of_x():
    X, y = jax.ShapeDtypeStruct((ROWS, 50), np.float32), jax.ShapeDtypeStruct((ROWS,), np.float32)
    program = jax.jit(jaxreg.fit_logistic).lower(X, y).compile()
    assert program.memory_analysis().temp_size_in_bytes < ROWS * 50 * 4 / 2
