import re
from functools import partial

import jax
import numpy as np
import pytest
from data import N, P, fitter
from jax.test_util import check_grads
from numpy.testing import assert_allclose

import jaxreg
from jaxreg.backend.linalg import cholesky_inverse
from jaxreg.backend.programs import run_at_once, run_compiled


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("size", [5, 31, 32, 77, 601])
@pytest.mark.parametrize("run", [run_at_once, run_compiled])
def test_agrees_with_numpy_and_is_nan_if_indefinite(run, size):
    X = np.random.default_rng(0).normal(size=(3 * size, size)) * np.logspace(-8, 8, size)
    matrix, root = X.T @ X, partial(run, cholesky_inverse)
    assert_allclose(np.linalg.cholesky(matrix).T @ root(matrix), np.eye(size), atol=1e-12)
    assert not np.tril(root(matrix), -1).any()
    matrix[-2, -2] = 0
    assert np.isnan(root(matrix)).any()


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("size", [1, 6, 40])
def test_nested_batches_agree_with_numpy_and_keep_a_failure_to_itself(size):
    X = np.random.default_rng(0).normal(size=(2, 3, 100, size))
    matrices = X.mT @ X
    expected = np.linalg.inv(np.linalg.cholesky(matrices).mT)
    matrices[1, 2] *= -1
    roots = np.array(jax.jit(jax.vmap(jax.vmap(cholesky_inverse)))(matrices))
    assert np.isnan(roots[1, 2]).any()
    roots[1, 2] = expected[1, 2]
    assert_allclose(roots, expected, atol=1e-14)


@pytest.mark.usefixtures("x64")
def test_derivative():
    X, V = np.random.default_rng(0).normal(size=(2, 20, 5))
    check_grads(jax.jit(lambda X: cholesky_inverse(X.T @ X)), (X + V,), order=2)


@pytest.mark.parametrize("model", ["logistic", "softmax"])
def test_a_batch_of_fits_makes_no_batched_lapack_call(model):
    """Two of those at once can deadlock."""

    def errors(X, y):
        return jaxreg.infer(fitter(model)(X, y), X, y, cov="HC3").se

    traced = jax.jit(jax.vmap(errors)).trace(np.ones((7, N, P)), np.ones((7, N)))
    text = traced.lower(lowering_platforms=("cpu",)).as_text()
    calls = re.findall(r"@lapack_.*num_batch_dims = \"(\d+)", text)
    assert set(calls) == {"0"}
