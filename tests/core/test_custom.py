"""What `Custom` makes of the function that it is given."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg.families import Custom

X, Y = np.array([[0.0], [1.0], [3.0]]), np.array([1.0, 2.0, 2.0])


@pytest.mark.parametrize("holder", [float, lambda x: np.full(2000, x)])
def test_a_variable_is_read_when_the_family_is_made(holder):
    def loss(z, y):
        return (z - jnp.mean(scale) * y) ** 2

    families = []
    for value in (1.0, 1.000001, 1.0):
        scale = holder(value)
        families.append(Custom(loss))
    assert families[0] == families[2] != families[1]
    slopes = [jaxreg.fit_glm(X, Y, family).coef[0] for family in families]
    assert_allclose(slopes, np.polyfit(X[:, 0], Y, 1)[0] * np.array([1, 1.000001, 1]), rtol=1e-10)


def test_a_family_survives_pickling():
    family = Custom(optax.huber_loss, is_likelihood=True)
    assert pickle.loads(pickle.dumps(family)) == family


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y: ((z - y) ** 2).mean(0),
        optax.softmax_cross_entropy,
        lambda z, y: jax.lax.while_loop(lambda s: s < y, lambda s: s + 1, z),
        lambda z, y: jax.pure_callback(np.square, z, z - y),
    ],
)
def test_a_loss_that_cannot_be_used_is_refused_at_once(loss):
    with pytest.raises(jaxreg.InputError, match=r"of two scalars.*differentiate twice"):
        Custom(loss)
