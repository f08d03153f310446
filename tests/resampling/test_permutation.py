"""Permutation tests, against textbook statistics and exact distributions."""

import jax
import numpy as np
import pytest
from data import N, P, reference, simulate
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxreg
from jaxreg import InputError, permutation_test
from jaxreg.resampling import chunks

KEY = jax.random.key(0)


def rao(model, X, y, others, offset):
    """The score statistic of the whole model, at the optimum of the other columns alone."""
    theta = reference(model, X[:, others], y, offset=offset).reshape(len(others) + 1, -1)
    Z, z = np.column_stack([np.ones(N), X]), theta[0] + X[:, others] @ theta[1:]
    z = z + offset.reshape(N, -1)
    if model == "linear":
        residuals = y[:, None] - z
        curvatures = np.full((N, 1, 1), np.mean(residuals**2))
    else:
        p = special.softmax(z, 1)[:, 1:] if model == "softmax" else special.expit(z)
        residuals = (y[:, None] == np.arange(1, p.shape[1] + 1)) - p
        curvatures = p[:, :, None] * (np.eye(p.shape[1]) - p[:, None])
    gradient = (Z.T @ residuals).ravel()
    information = sum(np.kron(np.outer(row, row), D) for row, D in zip(Z, curvatures, strict=True))
    return gradient @ np.linalg.solve(information, gradient)


@pytest.mark.parametrize("model", ["linear", "logistic", "softmax"])
def test_the_statistic_is_raos_on_shuffled_residuals(model):
    X, y = simulate(model)
    offset = np.random.default_rng(1).normal(0, 0.3, (N, 3) if model == "softmax" else N)
    test = permutation_test(KEY, X, y, model, [0, -1], offset=offset)
    assert_allclose(test.statistic, rao(model, X, y, [1], offset), rtol=1e-6)
    assert test.df == (4 if model == "softmax" else 2)
    others = np.column_stack([np.ones(N), X[:, 1]])
    residuals = X[:, ::2] - others @ np.linalg.lstsq(others, X[:, ::2])[0]
    key = jax.random.wrap_key_data(jax.random.bits(KEY, (2,), np.uint32))
    X[:, ::2] = residuals[jax.random.permutation(jax.random.fold_in(key, 7), N)]
    assert_allclose(test.null[7], rao(model, X, y, [1], offset), rtol=1e-6)
    assert test.p_value == pytest.approx((1 + np.sum(test.null >= test.statistic)) / 10_000)


@pytest.mark.parametrize("counts", [[12, 8, 6, 14], [5, 0, 0, 5], [7, 2, 3, 9]])
def test_a_two_by_two_table_gets_its_exact_p_value_with_ties_and_separation(counts):
    X, y = np.array([[0.0], [0], [1], [1]]), [0, 1, 0, 1]
    test = permutation_test(KEY, X, y, "logistic", permutations=40_000, weights=counts)
    cell = stats.hypergeom(sum(counts), counts[1] + counts[3], counts[2] + counts[3])
    values = np.arange(sum(counts))
    exact = cell.pmf(values)[abs(values - cell.mean()) >= abs(counts[3] - cell.mean()) - 1e-9].sum()
    assert test.p_value == pytest.approx(exact, abs=3 * np.sqrt(exact / 40_000))


def test_a_weight_of_three_is_three_rows_and_zero_is_none():
    X, y = simulate("linear")
    weights = np.tile([3, 0, 0, 1, 2, 0], N // 6)
    rows = np.repeat(np.arange(N), weights)
    expected = permutation_test(KEY, X[rows], y[rows], "linear", [0, 2], offset=0 * y)
    X[1] = np.nan
    test = permutation_test(KEY, X, y, "linear", np.array([True, False, True]), weights=weights)
    assert_allclose(test.null, expected.null, atol=1e-8)
    assert_allclose(test[:3], expected[:3])


def test_a_true_hypothesis_is_rejected_at_the_stated_rate_despite_a_confounder(x64):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, N, 2))
    X[..., 1] = X[..., 0] + 0.3 * rng.exponential(size=(600, N))
    y = X[..., 0] + rng.logistic(size=(600, N)) > 0
    test = jax.vmap(lambda *given: permutation_test(*given, "logistic", 1, permutations=199))
    p_values = test(jax.random.split(KEY, 600), X, y).p_value
    assert stats.kstest(p_values, "uniform").pvalue > 0.01
    assert 0.03 < np.mean(p_values <= 0.05) < 0.075
    y[0] = True
    failed = np.isnan(test(jax.random.split(KEY, 600), X, y).p_value)
    assert np.flatnonzero(failed).tolist() == [0]


def test_chunks_and_redundant_columns_change_nothing(monkeypatch):
    X, y = simulate("linear")
    X[:, 2] = 5 + X[:, 0] - 2 * X[:, 1]
    whole = permutation_test(KEY, X[:, :2], y)
    assert_allclose(
        whole.statistic,
        N * np.corrcoef(y, X[:, :2] @ reference("linear", X[:, :2], y)[1:])[0, 1] ** 2,
    )
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 700 * N * P)
    test = permutation_test(KEY, X, y)
    assert_allclose(test.null, whole.null, atol=1e-8)
    assert (test.df, test.p_value) == (2, whole.p_value)
    assert_array_equal(permutation_test(KEY, X, 0 * y).p_value, 1)


def test_separation_by_the_other_columns_names_them():
    X, _ = simulate("logistic")
    with pytest.raises(jaxreg.SeparationError, match="separated by column 2 of X"):
        permutation_test(KEY, X, X[:, 2] > 0, "logistic", [0, 1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"columns": 3}, "numbers from 0 to 2"),
        ({"columns": "age"}, "numbers from 0 to 2"),
        ({"columns": []}, "no column to test"),
        ({"permutations": 1e3}, "permutations must be a fixed whole number"),
        ({"weights": np.full(N, 1.5)}, "count observations"),
        ({"weights": np.full(N, 1e9)}, "is limited to"),
        ({"weights": np.arange(N) < 4, "columns": [0, 2]}, "more observations than parameters"),
        ({"X": np.ones((N, P))}, "constant or repeat"),
        ({"X": np.full((N, P), np.nan)}, r"X\[0, 0\]"),
        ({"y": np.ones((N, 2))}, "one response"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    X, y = simulate("linear")
    with pytest.raises(InputError, match=message):
        permutation_test(**{"key": KEY, "X": X, "y": y} | changes)
