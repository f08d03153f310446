import jax
import numpy as np
from scipy import special, stats

import jaxreg


def posterior(slope, curves):
    rng = np.random.default_rng(1)
    x = rng.normal(size=20)
    y = 1.0 * (1.5 * x + rng.logistic(size=20) > 0)
    tau = 2
    fit = jaxreg.fit_logistic(x[:, None], y, l2=1 / (20 * tau**2))
    normal = jaxreg.laplace(fit, x[:, None], y, l2=1 / (20 * tau**2))

    a, b = np.linspace(-5, 5, 201), np.linspace(-1.5, 5.5, 201)
    z = a[:, None, None] + b[:, None] * x
    exact = np.exp(-jaxreg.logistic_loss(z, y + 0 * z).sum(2) - b**2 / (2 * tau**2)).sum(0)
    slope.plot(b, exact / np.trapezoid(exact, b), color="C1", label="exact")
    slope.plot(b, stats.norm.pdf(b, fit.coef, normal.se.coef), color="C0", label="Laplace")
    slope.set(xlabel="slope", ylabel="posterior density")
    slope.legend()

    grid = np.linspace(-4, 4, 101)[:, None]
    draws = jax.vmap(normal.draw)(jax.random.split(jax.random.key(0), 30))
    logits = draws.intercept + grid @ draws.coef.T
    curves.plot(grid, special.expit(logits), color="0.6", linewidth=0.5)
    curves.plot(grid, jaxreg.predict_proba(fit, grid), color="C0")
    curves.scatter(x, y, color="C1", zorder=3)
    curves.set(xlabel="x", ylabel="probability")
