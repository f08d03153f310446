import numpy as np
from scipy.special import expit


def passes(axes):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100_000, 10))
    y = X.sum(1) / 3 > rng.logistic(size=len(X))

    def step(theta, rows, sample):
        gradient = (expit(X[:rows] @ theta) - y[:rows]) @ X[:rows] / rows
        p = expit(X[:sample] @ theta)
        hessian = X[:sample].T * (p * (1 - p)) @ X[:sample] / sample
        return theta - np.linalg.solve(hessian, gradient)

    def optimum(rows):
        theta = np.zeros(10)
        for _ in range(8):
            theta = step(theta, rows, rows)
        return theta

    best = optimum(len(X))
    for sample in 300, 3_000, 30_000:
        path = [optimum(sample)]
        for _ in range(6):
            path.append(step(path[-1], len(X), sample))
        errors = np.abs(path - best).max(1) / np.abs(best).max()
        axes.semilogy(errors, "o-", label=f"sample of {sample:,}")
    axes.set(xlabel="passes", ylabel="relative error")
    axes.legend()
