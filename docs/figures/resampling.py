import jax
import numpy as np
from scipy import stats

import jaxreg


def replicates(lines, slopes):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 1))
    y = X[:, 0] * (1 + rng.normal(size=200))
    fit, fits = jaxreg.fit_linear(X, y), jaxreg.bootstrap(jax.random.key(0), X, y, "linear")
    ends = np.array([[-3.0], [3.0]])
    lines.plot(X, y, "o", color="0.5", markersize=2)
    lines.plot(ends, (ends * fits.coef[:40, 0] + fits.intercept[:40]), "C0", alpha=0.25, lw=0.8)
    lines.set(xlabel="x", ylabel="y")

    interval, se = jaxreg.bootstrap_interval(fits), jaxreg.infer(fit, X, y).se.coef[0]
    grid = fit.coef[0] + np.linspace(-0.45, 0.45, 200)
    slopes.hist(fits.coef[:, 0], 30, density=True, alpha=0.5)
    slopes.plot(grid, stats.norm.pdf(grid, fit.coef[0], se), color="C1")
    for end in (interval.conf_low, interval.conf_high):
        slopes.axvline(end.coef[0], color="0.4", linestyle="--")
    slopes.set(xlabel="slope", ylabel="density")


def shuffles(null, p_values):
    rng, key = np.random.default_rng(0), jax.random.key(0)
    X, y = rng.normal(size=(20, 3)), np.arange(20) % 2
    grid = np.linspace(0, 14, 200)
    null.hist(jaxreg.permutation_test(key, X, y, "logistic").null, 40, density=True, alpha=0.5)
    null.plot(grid, stats.chi2.pdf(grid, 3), color="C1")
    null.set(xlabel="score statistic", ylabel="density")

    X = rng.normal(size=(1000, 60, 2)) @ [[1.0, 0.8], [0.0, 0.6]]
    y = X[..., 0] + rng.normal(size=(1000, 60))
    tests = jax.vmap(lambda *data: jaxreg.permutation_test(*data, "linear", 1, permutations=99))
    found = tests(jax.random.split(key, 1000), X, y).p_value
    p_values.hist(found, np.linspace(0.005, 1.005, 11), density=True, alpha=0.5)
    p_values.axhline(1, color="C1")
    p_values.set(xlabel="p-value", ylabel="density")


def screened(ax):
    rng = np.random.default_rng(0)
    X, candidates = rng.normal(size=(200, 2)), rng.normal(size=(200, 5000))
    y = X @ [1.0, -2.0] + candidates[:, :3] @ [0.5, 0.6, 0.7] + rng.normal(size=200)
    observed = -np.sort(jaxreg.screen(candidates, X, y, "linear").log_p_value) / np.log(10)
    expected = -np.log10(np.arange(1, 5001) / 5001)
    ax.plot([0, 4], [0, 4], color="0.5")
    ax.plot(expected, observed, "o", markersize=3)
    ax.set(xlabel="expected $-\\log_{10} p$", ylabel="observed $-\\log_{10} p$")
