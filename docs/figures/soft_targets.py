import numpy as np

import jaxreg


def losses(ax):
    z = np.linspace(-6, 6, 201)
    for y in (1.0, 0.9, 0.5):
        (line,) = ax.plot(z, jaxreg.logistic_loss(z, np.full_like(z, y)), label=f"$y = {y:g}$")
        if y < 1:
            best = jaxreg.logit(np.float64(y))
            ax.plot(best, jaxreg.logistic_loss(best, y), "o", color=line.get_color())
    ax.set(xlabel="$z$", ylabel=r"$\ell(z, y)$", ylim=(0, 3))
    ax.legend()
