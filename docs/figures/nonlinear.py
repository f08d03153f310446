import jax.numpy as jnp
import numpy as np
import optax

import jaxreg


def boundaries(squares, hidden_layer):
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, size=(342, 2))
    y = rng.random(342) < jaxreg.sigmoid(4 - 2 * (X**2).sum(axis=1))

    def network(theta, X):
        U, c, beta = theta[:8].reshape(2, 4), theta[8:12], theta[12:16]
        return jnp.tanh(X @ U + c) @ beta + theta[16]

    def cost(theta):
        return jaxreg.logistic_loss(network(theta, X), y).mean()

    theta, _ = jaxreg.descend(cost, rng.normal(size=17), optax.adam(0.03), 500)
    fit = jaxreg.fit_logistic(X**2, y)
    u, v = np.meshgrid(np.linspace(-2, 2, 80), np.linspace(-2, 2, 80))
    grid = np.column_stack([u.ravel(), v.ravel()])
    for ax, z, title in [
        (squares, jaxreg.linear_predictor(fit.params, grid**2), "Squared columns"),
        (hidden_layer, network(theta, grid), "Network"),
    ]:
        ax.plot(*X[y].T, ".", color="C1")
        ax.plot(*X[~y].T, "x", color="C0", markersize=3)
        ax.contour(u, v, z.reshape(u.shape), [0], colors="0.1")
        ax.contour(u, v, u**2 + v**2, [2], colors="0.4", linestyles=":")
        ax.set(title=title, xlabel="$x_1$", ylabel="$x_2$", aspect="equal")
