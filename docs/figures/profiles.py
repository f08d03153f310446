import numpy as np

import jaxreg


def rise(ax):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 2))
    y = 1.0 * (2 * X[:, 0] + rng.logistic(size=40) > 0)
    fit = jaxreg.fit_logistic(X, y)
    estimate, se = float(fit.coef[0]), float(jaxreg.infer(fit, X, y).se.coef[0])
    b = estimate + se * np.linspace(-2.6, 3.4, 61)
    losses = [jaxreg.fit_logistic(X[:, 1:], y, offset=value * X[:, 0]).loss for value in b]
    ax.plot(b, 80 * (np.array(losses) - float(fit.loss)), color="C0", label="profile")
    ax.plot(b, ((b - estimate) / se) ** 2, color="C1", label="Wald")
    ax.axhline(3.84, color="0.6", linewidth=0.8)
    ax.set(xlabel="coefficient", ylabel="twice the rise in the loss", ylim=(0, 8))
    ax.legend()
