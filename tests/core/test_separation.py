"""Separation against a linear program, and Firth's finite answer to it."""

from functools import cache, partial

import jax
import numpy as np
import pytest
from data import N, P, fitter, is_separated, simulate, stacked
from numpy.testing import assert_allclose
from scipy import optimize, special
from ways import both_ways

import jaxreg
from jaxreg import Status


def borderline(seed, num_classes):
    """Few rows and a strong signal. Coarse features make ties, and so quasi-separation."""
    rng = np.random.default_rng(seed)
    X = [
        rng.normal(size=(N, P)).round(2),
        rng.integers(0, 3, (N, P)),
        np.eye(P + 1)[rng.integers(0, P + 1, N), 1:],
        np.column_stack([rng.integers(1990, 2000, N), rng.random((N, P - 1)) < 0.2]),
        rng.standard_t(2, (N, P)).round(1) * [1, 100, 0.01],
    ][seed % 5].astype(np.float32)
    z = (X - X.mean(0)) / X.std(0) @ rng.normal(size=(P, num_classes)) * rng.choice([0.3, 1, 3])
    y = (z + rng.gumbel(size=z.shape)).argmax(1)
    return X, y, np.arange(N) < rng.integers(8, N)


@cache
def verdicts(num_classes):
    sets = [borderline(seed, num_classes) for seed in range(300)]
    scaled = [(X[used] - X[0]) / X.std(0).astype(float) for X, _, used in sets]
    labels = [y[used] for _, y, used in sets]
    return sets, np.array([is_separated(*s, num_classes) for s in zip(scaled, labels, strict=True)])


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("model", "num_classes"), [("logistic", 2), ("softmax", 3)])
@both_ways
def test_agrees_with_a_linear_program(way, model, num_classes, dtype):
    sets, separated = verdicts(num_classes)
    fit = partial(fitter(model), check=False)
    status = np.array(
        [fit(way(X.astype(dtype)), 1.0 * y, weights=1.0 * w).status for X, y, w in sets]
    )
    assert 50 < separated.sum() < 250
    wrong = status != np.where(separated, Status.SEPARATED, Status.OK)
    assert not wrong.any(), [(i, separated[i], status[i]) for i in np.flatnonzero(wrong)]


@pytest.mark.parametrize(("dtype", "overlap"), [(np.float64, 1e-9), (np.float32, 1e-3)])
@both_ways
def test_a_slight_overlap_is_not_separation(way, dtype, overlap):
    X, _ = simulate("logistic")
    X[:8] = [[side * overlap, a, b] for side in (1, -1) for a in (1, -1) for b in (1, -1)]
    y = (X[:, 0] > 0) != (np.arange(N) < 8)
    X[8:16], y[8:16] = X[:8] * [3, 1, 1], ~y[:8]
    fit = jaxreg.fit_logistic(way(X.astype(dtype)), 1.0 * y, weights=np.ones(N))
    # The other rows are too far away to count, so the slope solves 3 expit(-3t) = expit(t).
    slope = optimize.brentq(lambda t: 3 * special.expit(-3 * t) - special.expit(t), 0, 5) / overlap
    assert_allclose(fit.coef[0], slope, rtol=1e-3)


def firth_by_scipy(X, y, weights):
    """The root of the adjusted score, as Firth (1993) defines it."""
    Z = np.column_stack([np.ones(len(y)), X])

    def score(theta):
        p = special.expit(Z @ theta)
        v = weights * p * (1 - p)
        leverage = v * np.einsum("ij,ji->i", Z, np.linalg.solve(Z.T @ (Z * v[:, None]), Z.T))
        return np.linalg.solve(
            Z.T @ (Z * v[:, None]), Z.T @ (weights * (y - p) + leverage * (0.5 - p))
        )

    theta = np.zeros(Z.shape[1])
    for _ in range(2000):
        theta += score(theta) / 2
    return optimize.root(score, theta, tol=1e-13).x


@pytest.mark.parametrize("labels", ["overlapping", "separated", "quasi", "absent"])
@pytest.mark.parametrize(("dtype", "tol"), [(np.float64, 1e-6), (np.float32, 1e-3)])
@both_ways
def test_firth_solves_the_adjusted_score(way, labels, dtype, tol):
    X, y = simulate("logistic")
    X[:, 2] = np.arange(N) < 8
    y = {"overlapping": y, "separated": X[:, 0] > 0, "quasi": y * (1 - X[:, 2]), "absent": 0 * y}[
        labels
    ]
    weights = np.random.default_rng(0).integers(0, 4, N)
    fit = jaxreg.fit_logistic(way(X.astype(dtype)), y, weights=weights, firth=True)
    expected = firth_by_scipy(X, y, weights)
    assert_allclose(stacked(fit), expected, atol=tol * np.abs(expected[1:]).max())

    Z = np.column_stack([np.ones(N), X])
    z = Z @ expected
    information = Z.T @ (Z * (weights * special.expit(z) * special.expit(-z))[:, None])
    total = weights @ (np.logaddexp(0, z) - y * z) - np.linalg.slogdet(information)[1] / 2
    assert_allclose(fit.loss, total / weights.sum(), atol=tol / 10)


def test_firth_adds_a_half_to_each_cell_of_a_table():
    X, y, counts = [[0, 0], [0, 0], [1, 2], [1, 2]], [0, 1, 0, 1], [10, 3, 0, 7]
    with jax.enable_x64(True):
        fit = jax.jit(partial(jaxreg.fit_logistic, firth=True))(
            *map(np.array, (X, y)), weights=np.array(counts)
        )
    assert np.asarray(fit.aliased).tolist() == [False, True]
    base = np.log(3.5 / 10.5)
    assert_allclose(stacked(fit), [base, np.log(7.5 / 0.5) - base, 0], rtol=1e-7)
