import numpy as np

from jaxreg.maths.families import Bernoulli, Cloglog, Probit


def links(means, curvatures):
    z = np.linspace(-5, 5, 201)
    for name, family in [("logit", Bernoulli()), ("probit", Probit()), ("cloglog", Cloglog())]:
        means.plot(z, family.mean(z), label=name)
        curvatures.semilogy(z, family.derivatives(z, np.ones_like(z))[1])
    means.set(xlabel="$z$", ylabel="$F(z)$")
    means.legend()
    curvatures.set(xlabel="$z$", ylabel=r"$\ell''(z, 1)$", ylim=(1e-6, 2))
