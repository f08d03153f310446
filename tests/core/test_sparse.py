"""Sparse X, against dense references. The data is simulated."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data import fitter, reference, simulate, stacked, standardised_error
from jax.experimental.sparse import BCOO, BCSR, COO
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from ways import both_ways, both_ways_in_full, both_ways_optimised, both_ways_with

import jaxreg
from jaxreg import Status

ROWS, COLUMNS = 120, 4200


def narrow(model="logistic", seed=0):
    X, y = simulate(model, seed)
    X[np.random.default_rng(seed).permutation(X.size).reshape(X.shape) < 80] = 0
    return X, y


@cache
def text(n=ROWS, p=COLUMNS, length=12):
    """Counts of words whose frequencies follow Zipf's law, in rows of uneven length."""
    rng = np.random.default_rng(0)
    lengths = rng.geometric(1 / length, n) - 1
    lengths[3], shares = 30 * length, 1 / np.arange(1, p + 1)
    words = rng.choice(p, lengths.sum(), p=shares / shares.sum())
    X = sparse.coo_array((np.ones(len(words)), (np.repeat(np.arange(n), lengths), words)), (n, p))
    return X.tocsr()


def responses(model, X):
    rng = np.random.default_rng(1)
    z = X @ rng.normal(size=(X.shape[1], 3)) / 4 + rng.gumbel(size=(X.shape[0], 3))
    return z[:, 0] if model == "linear" else 1.0 * z[:, : 2 + (model != "logistic")].argmax(1)


def ridge_reference(model, X, y, weights=None, **options):
    """A ridge fit lies in the span of the rows, where there are few enough coefficients."""
    basis = np.linalg.qr(X.T)[0]
    theta = reference(model, X @ basis, y, weights, **options)
    return np.concatenate([theta[:1], basis @ theta[1:]])


def untidy(X):
    """Entries of the matrix: each in two halves, with stored zeros, in no order."""
    rows, columns = np.nonzero(X)
    halves = X[rows, columns] / 2
    values = np.r_[halves, halves, 0, 0, 5, -5]
    indices = np.c_[np.r_[rows, rows, 0, 1, 2, 2], np.r_[columns, columns, 0, 1, 2, 2]]
    order = np.random.default_rng(0).permutation(len(values))
    return values[order], indices[order]


def untidy_csr(X):
    values, indices = untidy(X)
    order = np.argsort(indices[:, 0], kind="stable")
    starts = np.searchsorted(indices[order, 0], np.arange(len(X) + 1))
    return values[order], indices[order, 1], starts


def padded_bcoo(X):
    values, indices = untidy(X)
    indices = np.r_[np.where(indices == 2, indices - X.shape, indices), [X.shape, (0, X.shape[1])]]
    return BCOO((np.r_[values, np.nan, 1], indices), shape=X.shape)


FORMATS = {
    **{name: getattr(sparse, f"{name}_array") for name in ("csr", "csc", "bsr", "dok", "lil")},
    "dia": sparse.dia_array,
    "matrix": sparse.csr_matrix,
    "untidy coo": lambda X: sparse.coo_array((untidy(X)[0], untidy(X)[1].T), X.shape),
    "untidy csr": lambda X: sparse.csr_array(untidy_csr(X), X.shape),
    "untidy BCOO": padded_bcoo,
    "untidy BCSR": lambda X: BCSR(untidy_csr(X), shape=X.shape),
    "BCOO by rows": lambda X: BCOO.fromdense(X, n_batch=1),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_dense_answer(name, x64):
    X, y = narrow()
    given = FORMATS[name](X)
    if "BC" in name:
        fit = jaxreg.fit_logistic(sparse.csr_array(X), y)
    else:
        fit = jaxreg.fit_logistic(given, y)
    assert_allclose(stacked(fit), reference("logistic", X, y), rtol=1e-6)
    expected = special.expit(X @ fit.coef + fit.intercept)
    assert_allclose(jaxreg.predict_proba(fit, given), expected, rtol=1e-12)


def test_the_given_matrix_is_left_as_it_was(x64):
    X, y = narrow()
    given = sparse.csr_array(untidy_csr(X), X.shape)
    given.has_canonical_format = True  # as is left behind by editing `indices` in place
    assert_allclose(stacked(jaxreg.fit_logistic(given, y)), reference("logistic", X, y), rtol=1e-6)
    for now, before in zip((given.data, given.indices, given.indptr), untidy_csr(X), strict=True):
        assert_array_equal(now, before)


@pytest.mark.parametrize("dtype", [np.int8, np.int64, bool])
def test_whole_numbers_are_fitted_in_float64(dtype):
    X, y = narrow()
    X = (3 * np.sign(X)).astype(dtype)
    fit = jaxreg.fit_logistic(sparse.csr_array(X), y)
    assert fit.coef.dtype == np.float64
    assert_allclose(stacked(fit), reference("logistic", X, y), rtol=1e-6)


@pytest.mark.parametrize("model", ["linear", "baseline"])
@both_ways_in_full
def test_other_models_with_weights_and_an_idle_nan(way, model):
    X, y = narrow(model)
    weights = np.arange(len(y)) % 3.0
    expected = reference(model, X, y, weights)
    X[3, 1] = np.nan
    fit = fitter(model)(way(sparse.csr_array(X)), y, weights=weights)
    assert_allclose(stacked(fit), expected, rtol=1e-6, atol=1e-12)


@both_ways_in_full
def test_aliasing_and_separation_are_found(way):
    X, y = narrow()
    X[:, 2] = 2 * X[:, 0]
    with pytest.warns(jaxreg.CollinearityWarning, match="column 2 "):
        fit = jaxreg.fit_logistic(way(sparse.csr_array(X)), y)
    assert_allclose(stacked(fit), [*reference("logistic", X[:, :2], y), 0], rtol=1e-6)
    X[:, 2] = y
    with pytest.raises(jaxreg.SeparationError, match="column 2 of X"):
        jaxreg.fit_logistic(way(sparse.csr_array(X)), y)


@both_ways
def test_a_bad_value_is_named_by_row_and_column(way):
    X, y = narrow()
    fit = jaxreg.fit_logistic(way(sparse.csr_array(X)), y)
    X[6], X[7], X[9, 0] = 0, [0, 0, np.inf], np.nan
    with pytest.raises(jaxreg.InputError, match=r"X\[7, 2\] \(row 7, column 2\) is inf"):
        jaxreg.fit_logistic(way(sparse.csc_array(X)), y)
    with pytest.raises(jaxreg.InputError, match=r"row 7, column 2"):
        jaxreg.predict_proba(fit, way(sparse.csc_array(X)))


def test_what_cannot_be_read_is_refused():
    X, y = narrow()
    broken = sparse.csr_array(X)
    broken.indices[5] = 3
    for given, message in [
        (broken, "not a valid sparse matrix"),
        (sparse.csr_array(X * 1j), "real numbers"),
        (sparse.coo_array(y), r"must have shape \(rows, columns\)"),
        (sparse.csr_array((0, 3)), "X has 0 rows"),
        (sparse.coo_array((2 * 10**9, 3)), "too large"),
        (COO((y, y, y), shape=X.shape), "BCOO or BCSR"),
    ]:
        with pytest.raises(jaxreg.InputError, match=message):
            jaxreg.fit_logistic(given, y)
    with pytest.raises(jaxreg.InputError, match="y is sparse"):
        jaxreg.fit_logistic(X, sparse.csr_array(y[:, None]))


@both_ways_with(
    "model dtype tol",
    [(model, np.float64, 1e-6) for model in ("linear", "logistic", "softmax", "one_vs_rest")]
    + [("logistic", np.float32, 1e-3)],
)
def test_wide_ridge(way, model, dtype, tol):
    """Also with a column of years, and a deleted row that holds NaN."""
    X, y, weights = text().toarray(), responses(model, text()), np.arange(ROWS) % 4.0
    for years, l2 in [(0, 1.0), (0, 1e-2), (2000 + np.arange(ROWS) % 7, 0.1)]:
        X[:, 9] = years * (weights > 0)
        expected = ridge_reference(model, X, y, weights, l2=l2)
        given = X.astype(dtype)
        given[4, 2] = np.nan
        fit = fitter(model)(way(sparse.csr_array(given)), y.astype(dtype), weights=weights, l2=l2)
        assert fit.coef.dtype == dtype
        assert standardised_error(fit, expected, X[weights > 0]) <= tol
        assert_allclose(fit.intercept, expected[0], rtol=100 * tol, atol=10 * tol)


@both_ways_in_full
def test_wide_fits_with_unpenalised_columns(way):
    X, y, weights = text().toarray(), responses("logistic", text()), np.ones(ROWS)
    l2 = np.where(np.isin(np.arange(COLUMNS), [0, 9]), 0, 0.1)
    X[:, 9] = 0
    with pytest.warns(jaxreg.CollinearityWarning, match="column 9 "):
        fit = jaxreg.fit_logistic(way(sparse.csr_array(X)), y, weights=weights, l2=l2)
    residuals = special.expit(X @ fit.coef + fit.intercept) - y
    assert_allclose(X.T @ residuals / ROWS + l2 * fit.coef, 0, atol=1e-7)
    X[np.flatnonzero(y)[:3], 9] = 1
    with pytest.raises(jaxreg.SeparationError, match="column 9 of X"):
        jaxreg.fit_logistic(way(sparse.csr_array(X)), y, weights=weights, l2=l2)
    with pytest.raises(jaxreg.InputError, match="more unpenalised columns"):
        jaxreg.fit_logistic(way(text()), y)


@pytest.mark.parametrize("shape", [(ROWS, COLUMNS), (9000, 1100)], ids=["few rows", "many rows"])
@both_ways_in_full
def test_lasso_meets_its_optimality_conditions(way, shape):
    X, l1 = text(*shape), 0.3 / shape[0] ** 0.5 / 4
    y = responses("logistic", X)
    fit = jaxreg.fit_logistic(way(X), y, l1=l1)
    residuals = special.expit(X @ fit.coef + fit.intercept) - y
    gradient, is_zero = X.T @ residuals / len(y), fit.coef == 0
    assert 5 < (~is_zero).sum() < 200
    assert_allclose(gradient[~is_zero], -l1 * np.sign(fit.coef[~is_zero]), rtol=1e-4)
    assert np.abs(gradient[is_zero]).max() <= l1 * (1 + 1e-6)
    assert abs(residuals.mean()) < 1e-7


@both_ways_optimised
def test_a_tall_matrix_is_fitted_without_a_hessian_unless_it_needs_one(way):
    X = text(70_000, 128, 4).toarray()
    y = responses("logistic", X)
    expected = reference("logistic", X, y)
    assert standardised_error(jaxreg.fit_logistic(way(sparse.csr_array(X)), y), expected, X) <= 1e-6
    X[:, 127] = X[:, 100] - X[:, 110]
    with pytest.warns(jaxreg.CollinearityWarning, match="column 127 "):
        fit = jaxreg.fit_logistic(way(sparse.csr_array(X)), y)
    assert standardised_error(fit, np.r_[reference("logistic", X[:, :127], y), 0], X) <= 1e-6


@both_ways_optimised
def test_float32_sums_over_sorted_labels(way):
    """Few distinct terms in long runs, and no signal: rounding errors add up and show."""
    rng, n = np.random.default_rng(1), 300_000
    X, y = 1.0 * (rng.random((n, 2)) < 0.4), rng.choice(2, n)
    expected = np.r_[reference("logistic", X, y, l2=0.01), np.zeros(COLUMNS - 2)]
    for order in (np.argsort(y, kind="stable"), np.lexsort((*X.T, y))):
        given = sparse.csr_array(X[order].astype(np.float32))
        given.resize(n, COLUMNS)
        fit = jaxreg.fit_logistic(way(given), y[order], l2=0.01, max_steps=50)
        assert_allclose(fit.coef, expected[1:], atol=1e-3 * np.abs(expected[1:]).max())


@pytest.mark.slow
@pytest.mark.parametrize(
    "is_wide", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["narrow", "wide"]
)
def test_jit_vmap_and_grad(is_wide, x64):
    X = text().toarray() if is_wide else narrow()[0]
    y, rng = responses("logistic", X), np.random.default_rng(2)
    given = BCOO.from_scipy_sparse(sparse.coo_array(X))
    weights, l2 = rng.integers(0, 3, (3, len(y))).astype(float), np.array([0.1, 1.0, -1.0])
    offset, probe = rng.normal(size=len(y)), rng.normal(size=X.shape[1] + 1)

    def score(values, weights, offset, l2):
        features = BCOO((values, given.indices), shape=X.shape)
        fit = jaxreg.fit_logistic(features, y, weights=weights, offset=offset, l2=l2)
        return jnp.append(fit.intercept, fit.coef) @ probe, fit.status

    def exactly(values, weights, offset, l2):
        features = sparse.coo_array((values, np.asarray(given.indices).T), X.shape).toarray()
        return ridge_reference("logistic", features, y, weights, offset=offset, l2=l2) @ probe

    differentiated = jax.value_and_grad(score, (0, 1, 2, 3), has_aux=True)
    batch = jax.jit(jax.vmap(differentiated, (None, 0, None, 0)))
    (scores, statuses), gradients = batch(given.data, weights, offset, l2)
    assert statuses.tolist() == [Status.OK, Status.OK, Status.INVALID_INPUT]
    assert np.isnan(scores[2])
    for member in range(2):
        point = [np.asarray(given.data), weights[member], offset, l2[member]]
        assert_allclose(scores[member], exactly(*point), rtol=1e-5)
        for index, gradient in enumerate(gradients):
            step = 1e-5 * rng.normal(size=point[index].shape)
            ends = [
                [x + s * step if i == index else x for i, x in enumerate(point)] for s in (1, -1)
            ]
            change = (exactly(*ends[0]) - exactly(*ends[1])) / 2
            assert_allclose((gradient[member] * step).sum(), change, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("columns", [1000, 50_000])
def test_working_memory_is_far_below_a_dense_copy(columns):
    rows, entries = 200_000, 10**7
    arrays = [((entries,), np.float32), ((entries, 2), np.int32), ((rows,), np.float32)]

    def fit(values, indices, y):
        return jaxreg.fit_logistic(BCOO((values, indices), shape=(rows, columns)), y, l2=1e-4)

    program = jax.jit(fit).lower(*(jax.ShapeDtypeStruct(*array) for array in arrays)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 50 * entries
