"""Least squares against exact rational arithmetic on the very floats that it is given."""

from fractions import Fraction

import jax
import numpy as np
import pytest
from data import stacked
from numpy.testing import assert_allclose
from ways import both_ways_optimised

import jaxreg

ROWS, DEGREE = 30, 5


def exact(X, y, weights):
    rational = np.vectorize(lambda x: Fraction(float(x)))
    Z, w = rational(np.column_stack([np.ones(len(y)), X])), rational(weights)
    system = np.column_stack([(Z.T * w) @ Z, (Z.T * w) @ rational(y)])
    for j in range(len(system)):
        pivot = system[j] / system[j, j]
        system = system - np.outer(system[:, j], pivot)
        system[j] = pivot
    return system[:, -1].astype(float)


@pytest.mark.parametrize(
    ("low", "high", "noise", "rtol"),
    [
        (-1, 1, 1, 1e-15),
        (0, 20, 0, 1e-15),
        (0, 20, 1e7, 1e-15),
        (90, 110, 1, 1e-14),
        (990, 1020, 1, 1e-12),
    ],
)
@pytest.mark.parametrize("traced", [False, pytest.param(True, marks=pytest.mark.optimised)])
@pytest.mark.usefixtures("x64")
def test_polynomials_reach_the_last_digits(low, high, noise, rtol, traced):
    rng = np.random.default_rng(0)
    X = np.linspace(low, high, ROWS)[:, None] ** np.arange(1, DEGREE + 1)
    y, weights = 1 + X.sum(1) + noise * rng.normal(size=ROWS), rng.integers(1, 4, ROWS) / 10
    fit = (jax.jit(jaxreg.fit_linear) if traced else jaxreg.fit_linear)(X, y, weights=weights)
    assert_allclose(stacked(fit), exact(X, y, weights), rtol=rtol)


@pytest.mark.parametrize("level", [0, 1e6])
@both_ways_optimised
def test_float32_calendar_years_and_timestamps(way, level):
    rng = np.random.default_rng(0)
    year, seconds = rng.integers(1990, 2025, ROWS), 1.7e9 + rng.uniform(0, 3e6, ROWS)
    X = np.column_stack([year, year**2, seconds, rng.normal(size=(ROWS, 2))]).astype(np.float32)
    y = (level + X[:, 3] + rng.normal(size=ROWS)).astype(np.float32)
    fit = jaxreg.fit_linear(way(X), y)
    assert fit.coef.dtype == np.float32
    assert_allclose(stacked(fit), exact(X, y, np.ones(ROWS)), rtol=1e-4)
