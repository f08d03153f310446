import numpy as np

import jaxreg


def classes(cumulative, each):
    z, cuts = np.linspace(-7, 7, 201), np.array([-2.0, -0.5, 2.5])
    p = jaxreg.predict_proba(jaxreg.Params(np.ones(1), cuts), z[:, None], model="ordinal")
    for k in range(4):
        each.plot(z, p[:, k], label=f"$k = {k}$")
    cumulative.plot(z, np.cumsum(p, 1)[:, :3])
    cumulative.plot(cuts, [0.5] * 3, "o", color="grey")
    cumulative.set(xlabel="$z$", ylabel=r"$P(y \leq k)$")
    each.set(xlabel="$z$", ylabel="$P(y = k)$")
    each.legend()
