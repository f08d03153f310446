"""Ridge fits with more columns than rows. The data is simulated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data import K, fit_without_fallback, fitter, reference, simulate, stacked, standardised_error
from numpy.testing import assert_allclose
from ways import both_ways_in_full, both_ways_with

import jaxreg
from jaxreg.solvers.conjugate import least_curvature
from jaxreg.solvers.preconditioner import Preconditioner

ROWS, COLUMNS = 70, 300


def awkward(model):
    """Columns in raw units, two free of the ridge, and a row of NaN without weight."""
    (X, y), rng = simulate(model, n=ROWS, p=COLUMNS), np.random.default_rng(1)
    X = (X + rng.uniform(0, 20, COLUMNS)) * np.exp(rng.normal(size=COLUMNS))
    weights, l2 = rng.uniform(0.5, 2, ROWS), rng.uniform(0.5, 2, COLUMNS)
    weights[0], l2[:2] = 0, 0
    return X, y, weights, l2


@pytest.mark.parametrize("model", ["linear", "logistic"])
@both_ways_with("intercept", [True, False], quick=[True])
def test_the_fast_method_finds_the_optimum(way, model, intercept):
    X, y, weights, factors = awkward(model)
    spoilt = np.where(weights[:, None] > 0, X, np.nan)
    for l2 in (100 * factors, 0.01 * factors):
        options = {"weights": weights, "l2": l2, "intercept": intercept}
        fit = fit_without_fallback(model, way(spoilt), y, **options)
        assert fit.status == jaxreg.Status.OK
        expected = reference(model, X, y, **options)
        assert standardised_error(fit, expected, X) <= 1e-6
        assert_allclose(stacked(fit), expected, atol=1e-6 * np.abs(expected).max())


@both_ways_in_full
def test_softmax_of_two_classes(way):
    X, y = simulate("softmax", n=ROWS, p=COLUMNS, num_classes=2)
    fit = fit_without_fallback("softmax", way(X), y, l2=0.1)
    assert fit.status == jaxreg.Status.OK
    assert_allclose(stacked(fit), reference("softmax", X, y, l2=0.1, num_classes=2), atol=1e-6)


@pytest.mark.parametrize("model", ["linear", "logistic", "softmax"])
@both_ways_in_full
def test_float32(way, model):
    X, y = (a.astype(np.float32) for a in simulate(model, n=ROWS, p=COLUMNS))
    for l2 in (1, 0.01):
        fit = fitter(model)(way(X), y, l2=l2)
        assert standardised_error(fit, reference(model, X, y, l2=l2), X) <= 1e-3


@both_ways_in_full
def test_unpenalised_columns_can_still_be_collinear_or_separate(way):
    X, y, weights, l2 = awkward("logistic")
    X[:, 1] = 2 * X[:, 0]
    with pytest.warns(jaxreg.CollinearityWarning, match="column 1 "):
        jaxreg.fit_logistic(way(X), y, weights=weights, l2=l2)
    X[:, 1] = 1e9 + 1e-6 * (np.arange(ROWS) % 3)
    with pytest.warns(jaxreg.CollinearityWarning, match="column 1 "):
        jaxreg.fit_logistic(way(X), y, weights=weights, l2=l2)
    X[:, 1] = y * (np.arange(ROWS) % 3 == 0)
    with pytest.raises(jaxreg.SeparationError, match="column 1 "):
        jaxreg.fit_logistic(way(X), y, weights=weights, l2=l2)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("columns", [COLUMNS, pytest.param(5000, marks=pytest.mark.slow)])
def test_a_batch_of_derivatives_by_the_ridge(columns):
    X, y = simulate("linear", n=ROWS, p=columns)
    centred, penalties = X - X.mean(0), np.array([1, 1e-3])

    def expected(l2):
        kernel = centred @ centred.T + ROWS * l2 * np.eye(ROWS)
        return (
            -ROWS * centred[:, 0] @ np.linalg.solve(kernel, np.linalg.solve(kernel, y - y.mean()))
        )

    slopes = jax.vmap(jax.grad(lambda l2: jaxreg.fit_linear(X, y, l2=l2).coef[0]))
    assert_allclose(slopes(jnp.asarray(penalties)), [*map(expected, penalties)], rtol=1e-5)


@both_ways_with("intercept", [True, False])
def test_the_fast_method_finds_the_softmax_optimum(way, intercept):
    X, y, weights, factors = awkward("softmax")
    spoilt = np.where(weights[:, None] > 0, X, np.nan)
    for l2 in (100 * (factors + 1), 0.01 * (factors + 1)):
        options = {"weights": weights, "l2": l2, "intercept": intercept}
        fit = fit_without_fallback("softmax", way(spoilt), y, **options)
        assert fit.status == jaxreg.Status.OK
        expected = reference("softmax", X, y, **options)
        assert standardised_error(fit, expected, X) <= 1e-6
        assert_allclose(fit.intercept, expected[0], atol=1e-6 * np.abs(expected).max())


@both_ways_in_full
def test_softmax_with_unpenalised_columns(way):
    X, y, weights, l2 = awkward("softmax")
    fit = fitter("softmax")(way(X), y, weights=weights, l2=l2)
    assert standardised_error(fit, reference("softmax", X, y, weights, l2=l2), X) <= 1e-6


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_softmax_with_offsets_repeated_rows_and_its_derivative():
    X, y, weights, factors = awkward("softmax")
    X[10:20] = X[20:30]
    offset, factors = 5 + np.random.default_rng(2).normal(size=(ROWS, K)) / 3, factors + 1

    def fit(l2):
        return fitter("softmax")(X, y, weights=weights, offset=offset, l2=l2 * factors).coef

    def expected(l2):
        return reference("softmax", X, y, weights, offset, l2 * factors)[1:]

    coef, slope = jax.jvp(fit, (0.1,), (1.0,))
    assert_allclose(coef, expected(0.1), atol=1e-6 * np.abs(coef).max())
    difference = (expected(0.1001) - expected(0.0999)) / 0.0002
    assert_allclose(slope, difference, atol=1e-4 * np.abs(difference).max())


@both_ways_with(
    "rows columns penalty dtype",
    [(ROWS, COLUMNS, "l2", float), (50, 4100, "l2", float), (50, 4100, "l1", np.float32)],
)
def test_a_separating_dummy_is_never_taken_for_converged(way, rows, columns, penalty, dtype):
    """Once some rows are predicted perfectly, the column looks constant."""
    rng, strength = np.random.default_rng(0), 100 if penalty == "l2" else 0.1
    options = {penalty: strength * (np.arange(columns) > 2), "max_steps": 200, "check": False}
    for _ in range(20):
        X, y = 1.0 * (rng.normal(size=(rows, columns)) > 1), np.arange(rows) % 2
        X[:, 1], weights = np.arange(rows) % 8 != 1, np.exp(3 * rng.normal(size=rows))
        X = (X + 1000 if penalty == "l2" else 1 - X).astype(dtype)
        assert jaxreg.fit_logistic(way(X), y, weights=weights, **options).status != jaxreg.Status.OK


@pytest.mark.usefixtures("x64")
@both_ways_in_full
@pytest.mark.parametrize("seed", range(5))
def test_a_probe_finds_the_least_curvature(way, seed):
    """If it overstated that, a fit with no Hessian would stop short of its tolerance."""
    X, _ = simulate("linear", seed, n=ROWS, p=COLUMNS)
    X *= np.exp(np.random.default_rng(seed).normal(size=COLUMNS))
    hessian = X.T @ X / ROWS + 0.1 * np.eye(COLUMNS)
    scale = hessian.diagonal() ** -0.5
    least = np.linalg.eigvalsh(scale[:, None] * hessian * scale)[0]
    found = least_curvature(
        way(hessian).dot, Preconditioner(way(scale)), way(np.zeros((COLUMNS, 1)))
    )
    assert least / 10 <= found <= least


def test_a_matrix_of_several_blocks_keeps_its_first_and_last_rows():
    X, y = simulate("linear", n=1024, p=2100)
    centred = X - X.mean(0)
    expected = centred.T @ np.linalg.solve(centred @ centred.T + 1024 * np.eye(1024), y - y.mean())
    assert_allclose(jaxreg.fit_linear(X, y, l2=1.0).coef, expected, atol=1e-10)


@pytest.mark.parametrize("seed", range(4))
@both_ways_in_full
def test_a_ridge_that_is_negligible_beside_one_column(way, seed):
    X, y = simulate("linear", seed, n=ROWS, p=5000)
    X[:, 7] *= 1e3
    X *= 1e2
    left, values, right = np.linalg.svd(X - X.mean(0), full_matrices=False)
    # Centring leaves a last singular value that is only rounding.
    factors = np.append(values[:-1] / (values[:-1] ** 2 + ROWS * 1e-7), 0)
    expected = np.append(0, right.T @ (factors * (left.T @ y)))
    assert standardised_error(jaxreg.fit_linear(way(X), y, l2=1e-7), expected, X) <= 1e-6
