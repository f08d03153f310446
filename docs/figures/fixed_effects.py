import numpy as np


def within(pooled, centred):
    rng = np.random.default_rng(0)
    group = np.arange(3)[:, None]
    x = 2.5 * group + rng.normal(size=(3, 25))
    y = 0.8 * x - 5 * group + rng.normal(0, 0.6, (3, 25))
    less_means = [v - v.mean(axis=1, keepdims=True) for v in (x, y)]
    for ax, (a, b), suffix in ((pooled, (x, y), ""), (centred, less_means, " less its mean")):
        for k in range(3):
            ax.scatter(a[k], b[k], s=12, color=f"C{k}", linewidths=0)
        ends = np.array([a.min(), a.max()])
        ax.plot(ends, np.polyval(np.polyfit(a.ravel(), b.ravel(), 1), ends), color="0.4")
        ax.set(xlabel=f"x{suffix}", ylabel=f"y{suffix}")
