"""What has no derivative says so."""

import jax
import numpy as np
import pytest

import jaxreg

X = np.random.default_rng(0).normal(size=(20, 2)).astype(np.float32)
Y = X.sum(1) ** 2


@pytest.mark.parametrize(
    "figure",
    [
        lambda X: jaxreg.screen(X, None, Y).se.sum(),
        lambda X: jaxreg.permutation_test(jax.random.key(0), X, Y).statistic,
    ],
)
def test_a_derivative_is_refused(figure):
    with pytest.raises(jaxreg.InputError, match="have no derivatives"):
        jax.grad(figure)(X)
