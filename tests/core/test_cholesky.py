import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxreg.solvers.cholesky import cholesky_inverse


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("size", [5, 48, 77])
def test_agrees_with_numpy_and_is_nan_if_indefinite(size):
    X = np.random.default_rng(0).normal(size=(200, size)) * np.logspace(-8, 8, size)
    matrix, root = X.T @ X, jax.jit(cholesky_inverse)
    assert_allclose(np.linalg.cholesky(matrix).T @ root(matrix), np.eye(size), atol=1e-12)
    assert not np.tril(root(matrix), -1).any()
    matrix[-2, -2] = 0
    assert np.isnan(root(matrix)).any()
