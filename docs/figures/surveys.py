import numpy as np

import jaxreg


def weighted_line(ax):
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 4, (10_000, 1))
    y = X[:, 0] + rng.normal(size=10_000)
    chance = np.where(y > 3, 0.06, 0.015)
    drawn, ends = rng.random(10_000) < chance, np.array([[0.0], [4.0]])
    ax.scatter(X[drawn], y[drawn], s=0.3 / chance[drawn], color="0.5", alpha=0.5, linewidths=0)
    lines = [
        ("population", "k--", jaxreg.fit_linear(X, y)),
        ("weighted sample", "C0", jaxreg.fit_linear(X[drawn], y[drawn], weights=1 / chance[drawn])),
        ("unweighted sample", "C1", jaxreg.fit_linear(X[drawn], y[drawn])),
    ]
    for label, style, fit in lines:
        ax.plot(ends, jaxreg.predict(fit, ends), style, label=label)
    ax.legend()
    ax.set(xlabel="x", ylabel="y")
