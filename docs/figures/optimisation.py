import jax
import jax.numpy as jnp
import optax
from statsmodels.datasets import spector

import jaxreg


def problem(columns):
    """The students' cost, its whitening matrix, and the iterates of Newton's method."""
    study = spector.load_pandas()
    X1 = jnp.column_stack([jnp.ones(32), study.exog[columns].to_numpy()])

    def cost(theta):
        return jaxreg.logistic_loss(X1 @ theta, study.endog.to_numpy()).mean()

    g, H = jax.jit(jax.grad(cost)), jax.jit(jax.hessian(cost))
    newton = [jnp.zeros(X1.shape[1])]
    for _ in range(8):
        newton.append(newton[-1] - jnp.linalg.solve(H(newton[-1]), g(newton[-1])))
    return cost, jnp.linalg.inv(jnp.linalg.cholesky(H(newton[0])).T), jnp.array(newton)


def paths(raw, white):
    cost, T, newton = problem(["GPA"])

    def draw(ax, f, start, rate, goal, x_range, y_range):
        grid = jnp.stack(jnp.meshgrid(jnp.linspace(*x_range, 150), jnp.linspace(*y_range, 150)), -1)
        levels = f(goal) + jnp.array([0.01, 0.05, 0.15, 0.4, 1, 2.5])
        ax.contour(*grid.T, jax.vmap(jax.vmap(f))(grid).T, levels, colors="0.7", linewidths=0.8)
        step = jax.jit(lambda theta: jaxreg.descend(f, theta, optax.sgd(rate), 1)[0])
        path = [start]
        for _ in range(200):
            path.append(step(path[-1]))
        ax.plot(*jnp.array(path).T, ".-", linewidth=1, label="200 steps of descent")
        ax.plot(*goal, "*", markersize=12, label="minimum")

    start = jnp.array([-1.0, 2.0])
    draw(raw, cost, start, 0.6, newton[-1], (-12, 1), (-1, 4.5))
    raw.set(title="Raw", xlabel="intercept", ylabel="slope")
    raw.legend(loc="upper right", frameon=True, framealpha=1)
    start, goal = jnp.linalg.solve(T, start), jnp.linalg.solve(T, newton[-1])
    draw(white, lambda u: cost(T @ u), start, 1.0, goal, (-2.3, 3), (-1.6, 2.8))
    white.set(title="Whitened", xlabel="$u_0$", ylabel="$u_1$")


def race(ax):
    cost, T, newton = problem(["GPA", "TUCE", "PSI"])
    start, least = newton[0], cost(newton[-1])
    rate = 1 / jnp.linalg.eigvalsh(jax.hessian(cost)(start)).max()
    histories = {
        "descent": jaxreg.descend(cost, start, optax.sgd(rate), 40)[1],
        "whitened descent": jaxreg.descend(lambda u: cost(T @ u), start, optax.sgd(1.0), 40)[1],
        "whitened L-BFGS": jaxreg.descend(lambda u: cost(T @ u), start, optax.lbfgs(), 14)[1],
        "Newton": jax.vmap(cost)(newton),
    }
    for name, history in histories.items():
        ax.semilogy(jnp.maximum(history - least, 1e-16), ".-", label=name)
    ax.set(xlabel="step", ylabel="cost above the minimum", ylim=(1e-13, 3))
    ax.legend(loc="upper right", bbox_to_anchor=(1, 0.9))
