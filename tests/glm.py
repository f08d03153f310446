"""Generalised linear models: simulated data, and optima in 60-digit arithmetic."""

from functools import partial

import jax.numpy as jnp
import mpmath as mp
import numpy as np
from scipy import optimize, special

from jaxreg.families import Binomial, Custom, Poisson

FAMILIES = {
    "probit": Binomial("probit"),
    "cloglog": Binomial("cloglog"),
    "poisson": Poisson(),
    "softplus": Custom(lambda z, y: jnp.logaddexp(z, 0) - y * z, is_likelihood=True),
    "gamma": Custom(lambda z, y: y * jnp.exp(-z) + z - jnp.log(y)),
    "hyperbola": Custom(lambda z, y: jnp.sqrt(1 + (z - y) ** 2) - 5),
}
BINARY = ("probit", "cloglog", "softplus")


def _probit(z, y):
    sign = 2 * y - 1
    rarer = mp.ncdf(-abs(z))
    p, loss = (1 - rarer, -mp.log1p(-rarer)) if sign * z > 0 else (rarer, -mp.log(rarer))
    hazard = mp.npdf(z) / p
    return loss, -sign * hazard, hazard * (hazard + sign * z)


def _cloglog(z, y):
    rate = mp.exp(z)
    if y == 0:
        return rate, rate, rate
    rate = min(rate, mp.mpf(10) ** 6)
    p, q = -mp.expm1(-rate), mp.exp(-rate)
    excess = rate / p - 1 if z > -60 else rate / 2
    return -mp.log(p) if z < 0 else -mp.log1p(-q), -rate * q / p, rate * q / p * excess


def _softplus(z, y):
    sign = 2 * y - 1
    miss = 1 / (1 + mp.exp(sign * z))
    return mp.log1p(mp.exp(-sign * z)), -sign * miss, miss / (1 + mp.exp(-sign * z))


def _poisson(z, y):
    return mp.exp(z) - y - (y and y * (z - mp.log(y))), mp.exp(z) - y, mp.exp(z)


def _gamma(z, y):
    return y * mp.exp(-z) + z - mp.log(y), 1 - y * mp.exp(-z), y * mp.exp(-z)


def _hyperbola(z, y):
    root = mp.sqrt(1 + (z - y) ** 2)
    return root - 5, (z - y) / root, root**-3


def exact_terms(name, z, y):
    """A row's loss and its two derivatives."""
    with mp.workdps(60):
        return globals()[f"_{name}"](mp.mpf(z), mp.mpf(y))


def draw(name, z, rng):
    if name == "poisson":
        return rng.poisson(np.exp(np.minimum(z, 25))).astype(float)
    if name == "gamma":
        return rng.gamma(3, np.exp(np.clip(z, -25, 25)) / 3)
    if name == "hyperbola":
        return z + rng.standard_t(2, len(z))
    cloglog = -np.expm1(-np.exp(np.minimum(z, 9)))
    p = {"probit": special.ndtr(z), "cloglog": cloglog, "softplus": special.expit(z)}[name]
    return (rng.random(len(z)) < p).astype(float)


def simulate(name, seed=0, n=60, p=3):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    return X, draw(name, (name == "poisson") + X @ rng.normal(size=p) / (2 * np.sqrt(p)), rng)


simulate_counts = partial(simulate, "poisson")


def polished(name, X, y, start, weights=None, offset=None, l1=0.0, l2=0.0):
    """The optimum that Newton's method finds from a nearby start, whose zeros it must keep."""
    exact = np.vectorize(lambda x: mp.mpf(float(x)), [object])
    n, slopes = len(y), np.arange(len(start)) > 0
    with mp.workdps(60):
        Z, w = (
            exact(np.column_stack([np.ones(n), X])),
            exact(np.ones(n) if weights is None else weights),
        )
        w, theta, shift = w / w.sum(), exact(start), 0 if offset is None else exact(offset)
        free, pull = (start != 0) | ~slopes | (l1 == 0), l1 * slopes * np.sign(start.astype(float))
        for _ in range(100):
            rows = zip(Z @ theta + shift, y.tolist(), strict=True)
            _, g, h = np.array([exact_terms(name, *row) for row in rows]).T
            gradient = Z.T @ (w * g) + l2 * slopes * theta + pull
            hessian = (Z.T @ (Z * (w * h)[:, None]) + np.diag(l2 * slopes))[np.ix_(free, free)]
            step = np.array(list(mp.lu_solve(mp.matrix(hessian), mp.matrix(gradient[free]))))
            theta[free] -= step
            if abs(step).max() < 1e-12 * abs(theta).max():
                assert (abs(gradient[~free]) <= l1 * (1 + 1e-3)).all()
                return theta.astype(float)
    raise AssertionError("the reference did not converge")


def has_no_optimum(name, X, y):
    """Whether some direction harms no row and helps one, by a linear program."""
    if name in ("gamma", "hyperbola"):
        return False
    Z = np.column_stack([np.ones(len(y)), (X - X.mean(0)) / X.std(0)])
    gains, fixed = (
        (-Z[y == 0], Z[y > 0]) if name == "poisson" else (Z * (2 * y - 1)[:, None], Z[:0])
    )
    bounds = -gains, np.zeros(len(gains)), fixed, np.zeros(len(fixed)), (-1, 1)
    return -optimize.linprog(-gains.sum(0), *bounds).fun > 1e-7


def awkward(name, seed):
    """Strong signals, outliers, rare dummies and separation; and options to go with them."""
    rng = np.random.default_rng(seed)
    n, p = rng.choice([12, 30, 60]), rng.integers(1, 5)
    X = rng.standard_t(rng.choice([2, 30]), (n, p))
    if rng.random() < 0.4:
        X[:, -1] = np.arange(n) < rng.integers(1, 5)
    z = rng.normal() * rng.choice([0.3, 3]) + X @ rng.normal(size=p) * rng.choice([0.1, 1, 3, 10])
    y = draw(name, z, rng)
    if rng.random() < 0.3:
        X[-1, 0] *= rng.choice([-30, 30, 1000])
    options = {"weights": rng.lognormal(0, 2, n), "offset": rng.normal(0, rng.choice([0.3, 3]), n)}
    options = {key: value for key, value in options.items() if rng.random() < 0.3}
    if rng.random() < 0.4:
        options[rng.choice(["l1", "l2"]).item()] = 10 ** rng.uniform(-7, -1)
    return (X + rng.choice([0, 0, 10], p)) * 10.0 ** rng.integers(-2, 3, p), y, options
