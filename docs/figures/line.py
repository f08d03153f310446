import jax
import jax.numpy as jnp

import jaxreg


def residuals(points, bowl):
    x, y = jnp.arange(1.0, 8.0), jnp.array([3.0, 5, 7, 8, 11, 14, 14])
    line = jaxreg.fit_line(x, y)
    fitted = jaxreg.linear_predictor(line, x[:, None])
    points.plot(x, fitted, label=f"y = {line.coef[0]:.4f} x + {line.intercept:.0f}")
    points.vlines(x, fitted, y, color="C1", linewidth=2.5, label="residuals")
    points.plot(x, y, "o", color="0.2", markersize=4)
    points.set(xlabel="x", ylabel="y")
    points.legend()

    def total(a, b):
        return 2 * jaxreg.ols_loss(jaxreg.Params(b[None], a), x[:, None], y)

    a, b = jnp.meshgrid(jnp.linspace(-4, 6, 80), jnp.linspace(0.7, 3.2, 80))
    contours = bowl.contour(
        a, b, jax.vmap(jax.vmap(total))(a, b), [5, 15, 40, 100, 250], colors="C0"
    )
    bowl.clabel(contours, fontsize=8)
    bowl.plot(line.intercept, line.coef[0], "o", color="C1")
    bowl.set(xlabel="intercept a", ylabel="slope b")
