import re

import jax
import numpy as np
import pytest
from data import N, P, fitter
from jax.test_util import check_grads
from numpy.testing import assert_allclose

import jaxreg
from jaxreg.solvers.factorise import cholesky_inverse


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("size", [5, 48, 72, 77])
def test_agrees_with_numpy_and_is_nan_if_indefinite(size):
    X = np.random.default_rng(0).normal(size=(200, size)) * np.logspace(-8, 8, size)
    matrix, root = X.T @ X, jax.jit(cholesky_inverse)
    assert_allclose(np.linalg.cholesky(matrix).T @ root(matrix), np.eye(size), atol=1e-12)
    assert not np.tril(root(matrix), -1).any()
    matrix[-2, -2] = 0
    assert np.isnan(root(matrix)).any()


@pytest.mark.usefixtures("x64")
def test_derivative():
    X, V = np.random.default_rng(0).normal(size=(2, 20, 5))
    check_grads(lambda X: cholesky_inverse(X.T @ X), (X + V,), order=2)


@pytest.mark.parametrize("model", ["logistic", "softmax"])
def test_a_batch_of_fits_makes_no_batched_lapack_call(model):
    """Two of those at once can deadlock."""

    def errors(X, y):
        return jaxreg.infer(fitter(model)(X, y), X, y, cov="HC3").se

    text = jax.jit(jax.vmap(errors)).lower(np.ones((7, N, P)), np.ones((7, N))).as_text()
    calls = re.findall(r"@lapack_.*num_batch_dims = \"(\d+)", text)
    assert set(calls) == {"0"}
