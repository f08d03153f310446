"""The closed-form line, against exact rational arithmetic."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxreg

X = [1, 2, 3, 4, 5, 6, 7]
Y = [3, 5, 7, 8, 11, 14, 14]


def exact_line(x, y):
    """Cramer's rule on the uncentred normal equations, without rounding."""
    x, y = (np.array([Fraction(float(value)) for value in values]) for values in (x, y))
    slope = (len(x) * (x * y).sum() - x.sum() * y.sum()) / (len(x) * (x * x).sum() - x.sum() ** 2)
    return float(slope), float((y.sum() - slope * x.sum()) / len(x))


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("container", [list, np.array, pd.Series])
def test_worked_example_is_in_float64_whatever_the_setting(container, x64):
    with jax.enable_x64(x64):
        line = jaxreg.fit_line(container(X), container(Y))
        fitted = jaxreg.linear_predictor(line, np.array([[28.0]]))
    assert line.coef.dtype == line.intercept.dtype == np.float64
    np.testing.assert_allclose([*line.coef, line.intercept, *fitted], [55 / 28, 1, 56], rtol=1e-14)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-5), (np.float64, 1e-13)])
@settings(max_examples=40, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**31), shift=st.sampled_from([0, 2e3, 1e7]), power=st.integers(-28, 28))
def test_agrees_with_exact_arithmetic_at_any_origin_and_scale(dtype, rtol, seed, shift, power):
    steps = np.random.default_rng(seed).permutation(7) * 2.0
    x = ((shift + steps) * 10.0**power).astype(dtype)
    y = (50 - 3 * steps + np.random.default_rng(seed).normal(size=7)).astype(dtype)
    line = jaxreg.fit_line(x, y)
    assert line.coef.dtype == dtype
    np.testing.assert_allclose([*line.coef, line.intercept], exact_line(x, y), rtol=rtol)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_integer_responses_follow_the_precision_of_x(dtype):
    with jax.enable_x64(True):
        assert jaxreg.fit_line(jnp.array(X, dtype), jnp.array(Y)).coef.dtype == np.float32


def test_slope_derivative_is_each_points_share_of_the_spread():
    x, y = jnp.array(X, jnp.float32), jnp.array(Y, jnp.float32)
    gradient = jax.grad(lambda y: jaxreg.fit_line(x, y).coef[0])(y)
    np.testing.assert_allclose(gradient, (np.array(X) - 4) / 28, atol=1e-7)


def test_traced_failures_are_nan_and_leave_the_batch_alone():
    xs = jnp.array([X, [0.1] * 7, [*X[:6], np.inf], X], jnp.float32)
    ys = jnp.array([Y, Y, Y, [*Y[:6], np.inf]], jnp.float32)
    lines = jax.jit(jax.vmap(jaxreg.fit_line))(xs, ys)
    np.testing.assert_allclose(lines.coef[0], 55 / 28, rtol=1e-6)
    assert np.isnan(lines.coef[1:]).all()
    assert np.isnan(lines.intercept[1:]).all()


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ([0.1] * 7, Y, "x is 0.1 at every point"),
        (X, Y[:6], "x has 7 values and y has 6"),
        ([1.0], [2.0], "at least 2 points"),
        ([], [], "at least 2 points"),
        (np.ones((7, 1)), Y, r"x has shape \(7, 1\)"),
        (X, np.ones((7, 1)), r"y has shape \(7, 1\)"),
        ([1, np.nan, np.nan], [1, 2, 3], r"x\[1\] is nan"),
        ([1, 2, 3], [1, 2, -np.inf], r"y\[2\] is -inf"),
        (["1", "2"], [1, 2], "x must hold numbers"),
        ([1, 2], np.array([1j, 2]), "y is complex"),
    ],
)
def test_bad_input_is_named(x, y, message):
    with pytest.raises(jaxreg.InputError, match=message):
        jaxreg.fit_line(x, y)
