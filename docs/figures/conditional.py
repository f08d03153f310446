import numpy as np

import jaxreg


def pairs(ax):
    rng, sizes = np.random.default_rng(0), [2, 3, 4, 6, 10]
    conditional, dummies = [], []
    for size in sizes:
        x = rng.normal(size=(1200 // size, size, 1))
        y = x[..., 0] + rng.normal(size=(len(x), 1)) + rng.logistic(size=x.shape[:2]) > 0
        is_mixed = y.any(1) & ~y.all(1)
        x, y = x[is_mixed], y[is_mixed]
        conditional.append(jaxreg.fit_conditional(x, y).coef[0])
        X = np.column_stack([x.ravel(), np.eye(len(x)).repeat(size, 0)])
        dummies.append(jaxreg.fit_logistic(X, y.ravel(), intercept=False).coef[0])
    ax.axhline(1, color="grey", linestyle=":")
    ax.plot(sizes, conditional, "o-", label="conditional")
    ax.plot(sizes, dummies, "o-", label="an intercept for each group")
    ax.set(xlabel="rows in a group", ylabel=r"$\hat\beta$", ylim=(0, None))
    ax.legend()
