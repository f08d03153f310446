import jax
import jax.numpy as jnp

import jaxreg


def runaway(curves, costs):
    x, y = jnp.array([1.0, 2, 3, 4]), jnp.array([0, 0, 1, 1])
    grid = jnp.linspace(0.5, 4.5, 241)
    for slope in 1, 3, 10:
        curves.plot(grid, jaxreg.sigmoid(slope * (grid - 2.5)), label=f"slope {slope}")
    curves.plot(x, y, "o", color="0.2")
    curves.set(xlabel="hours", ylabel="probability of passing")
    curves.legend()

    def summed(theta):
        return jaxreg.logistic_loss(theta[0] + theta[1] * x, y).sum()

    slopes = jnp.linspace(0, 8, 241)
    thetas = jnp.column_stack([-2.5 * slopes, slopes])
    plain = jax.vmap(summed)(thetas) / 4
    log_det = jnp.linalg.slogdet(jax.jit(jax.vmap(jax.hessian(summed)))(thetas))[1]
    costs.plot(slopes, plain, color="0.4", label="no penalty")
    costs.plot(slopes, plain + 0.02 / 2 * slopes**2, color="C3", label="ridge, l2 = 0.02")
    costs.plot(slopes, plain - log_det / 2 / 4, color="C4", label="Firth")
    costs.set(xlabel="slope", ylabel="cost per row", ylim=(0, 1.1))
    costs.legend(loc="upper left")
