import jax
import jax.numpy as jnp
import optax

import jaxreg


def squared_error(z, y):
    return jaxreg.squared_loss(jaxreg.sigmoid(z), y)


def one_row(ax):
    z, y = jnp.linspace(-4, 5, 241), jnp.zeros(241)
    ax.plot(z, jaxreg.logistic_loss(z, y), label="negative log-likelihood")
    ax.plot(z, squared_error(z, y), label="half the squared error")
    ax.axvspan(jnp.log(2), 5, color="C1", alpha=0.1, linewidth=0)
    ax.set(xlabel="z", ylabel="loss", xlim=(-4, 5), ylim=(0, 2))
    ax.legend(loc="upper left")


def landscapes(squared, logistic):
    x = jnp.array([-8.0, -1, -1, -1, -1, -1, 1, 1, 1, 1, 1, 8])
    y = jnp.array([1, 0, 0, 0, 0, 1, 0, 1, 1, 1, 1, 0])
    slopes = jnp.linspace(-1.3, 3, 241)

    def draw(ax, loss, title):
        def cost(slope):
            return loss(slope * x, y).sum()

        ax.plot(slopes, jax.vmap(cost)(slopes), color="0.5")
        for start, colour, size in (-1.0, "C0", 11), (2.5, "C1", 7):
            end, _ = jaxreg.descend(cost, jnp.array(start), optax.sgd(0.02), 10_000)
            ax.plot(start, cost(start), "o", color=colour, markerfacecolor="white", markersize=7)
            ax.plot(end, cost(end), "o", color=colour, markersize=size)
        ax.set(title=title, xlabel="slope", ylabel="cost")

    draw(squared, squared_error, "Squared error")
    draw(logistic, jaxreg.logistic_loss, "Negative log-likelihood")
