import jax
import jax.numpy as jnp

import jaxreg


def step_and_sigmoid(values, slopes):
    z = jnp.linspace(-6, 6, 241)
    values.plot([-6, 0, 0, 6], [0, 0, 1, 1], color="C1", label="step")
    values.plot(z, jaxreg.sigmoid(z), color="C0", label=r"$\sigma(z)$")
    values.plot(z, jaxreg.sigmoid(4 * z), ":", color="C0", label=r"$\sigma(4z)$")
    values.set(xlabel="z", ylabel="value")
    values.legend()

    slopes.plot(z, 0 * z, color="C1", label="step")
    slopes.plot(0, 0, "o", color="C1", markerfacecolor="white")
    slopes.plot(z, jax.vmap(jax.grad(jaxreg.sigmoid))(z), color="C0", label=r"$\sigma(z)$")
    slopes.set(xlabel="z", ylabel="derivative")
    slopes.legend()
