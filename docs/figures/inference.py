import jax
import numpy as np

import jaxreg
from jaxreg import distributions


def repeated_samples(slopes, band):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 1))
    labels = rng.random((2000, 400)) < jaxreg.sigmoid(X[:, 0])
    fits = jax.vmap(lambda y: jaxreg.fit_logistic(X, y))(labels)
    se = jaxreg.infer(jax.tree.map(lambda leaf: leaf[0], fits), X, labels[0]).se.coef[0]
    grid = np.linspace(0.5, 1.6, 200)
    slopes.hist(fits.coef[:, 0], 40, density=True, alpha=0.5)
    slopes.plot(grid, jax.scipy.stats.norm.pdf(grid, 1, se), color="C1")
    slopes.set(xlabel="estimated slope", ylabel="density")

    X, grid = X[:30], np.linspace(-4, 4, 100)[:, None]
    y = X[:, 0] + rng.normal(size=30)
    fit = jaxreg.fit_linear(X, y)
    line, se = jaxreg.predict(fit, grid), jaxreg.prediction_se(jaxreg.infer(fit, X, y), grid)
    band.fill_between(grid[:, 0], line - 2 * se, line + 2 * se, alpha=0.25)
    band.plot(grid, line)
    band.plot(X, y, "o", color="0.3", markersize=3)
    band.set(xlabel="x", ylabel="y")


def coverage(data, covered):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 160, 1))
    y = X[..., 0] * (1 + rng.normal(size=(2000, 160)))
    data.plot(X[0], y[0], "o", markersize=3)
    data.set(xlabel="x", ylabel="y")

    kinds, sizes = ["classical", "HC0", "HC3"], [10, 20, 40, 80, 160]

    def covers(X, y, weights):
        fit = jaxreg.fit_linear(X, y, weights=weights)
        tables = [jaxreg.infer(fit, X, y, weights, cov=cov) for cov in kinds]
        return [(t.conf_low.coef[0] < 1) & (t.conf_high.coef[0] > 1) for t in tables]

    simulate = jax.jit(jax.vmap(covers, (0, 0, None)))
    shares = [np.mean(simulate(X, y, np.arange(160) < n), axis=1) for n in sizes]
    covered.plot(sizes, shares, "o-", label=kinds)
    covered.axhline(0.95, color="0.5", linestyle=":")
    covered.set(xscale="log", xlabel="rows", ylabel="coverage", ylim=(0.55, 1))
    covered.set_xticks(sizes, sizes)
    covered.minorticks_off()
    covered.legend(ncols=3, loc="lower center", columnspacing=1)


def intervals(ax):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(30, 1))
    responses = X + rng.normal(size=(30, 40))
    table = jaxreg.infer(jaxreg.fit_linear(X, responses), X, responses)
    low, high = table.conf_low.coef[0], table.conf_high.coef[0]
    colours = np.where((low < 1) & (high > 1), "C0", "C1").tolist()
    ax.vlines(range(1, 41), low, high, colours)
    ax.scatter(range(1, 41), table.estimate.coef[0], 12, colours)
    ax.axhline(1, color="0.5", linestyle=":")
    ax.set(xlabel="sample", ylabel="slope")


def tails(ax):
    x = np.linspace(0, 70, 200)
    for df, label in [(30, "30"), (300, "300"), (3000, "3,000"), (np.inf, "∞ (normal)")]:
        ax.plot(x, distributions.t_logsf(x, df) / np.log(10), label=label)
    ax.axhline(np.log10(np.finfo(float).smallest_subnormal), color="0.5", linestyle=":")
    ax.set(xlabel="t", ylabel="log₁₀ of the tail's probability")
    ax.legend(title="degrees of freedom")


def influential_row(lines, distances):
    rng = np.random.default_rng(0)
    x = np.append(rng.uniform(0, 4, 18), [2.5, 9])
    y = x + np.append(rng.normal(0, 0.4, 18), [4, -4.5])
    X, ends = x[:, None], np.array([[0.0], [9.0]])
    fit = jaxreg.fit_linear(X, y)
    without = jaxreg.fit_linear(X, y, weights=x < 9)
    lines.plot(ends, jaxreg.predict(fit, ends), label="all points")
    lines.plot(ends, jaxreg.predict(without, ends), "--", label="without the last")
    lines.plot(x, y, "o", color="0.3", markersize=4)
    lines.set(xlabel="x", ylabel="y")
    lines.legend()
    distances.stem(x, jaxreg.influence(fit, X, y).cooks_distance, basefmt=" ")
    distances.set(xlabel="x", ylabel="Cook's distance")
