import jax
import jax.numpy as jnp
from statsmodels.datasets import spector

import jaxreg


def peak_and_valley(peak, valley):
    study = spector.load_pandas()
    X, y = study.exog.to_numpy(), study.endog.to_numpy()
    fit = jaxreg.fit_logistic(X, y)
    values = jnp.linspace(-1, 6, 241)
    trials = jax.vmap(lambda b: fit.params._replace(coef=fit.coef.at[2].set(b)))(values)
    for ax, function in (peak, jaxreg.likelihood), (valley, jaxreg.negative_log_likelihood):
        ax.plot(values, jax.vmap(function, (0, None, None))(trials, X, y))
        ax.axvline(fit.coef[2], color="C1", linestyle=":")
        ax.set(xlabel="coefficient of the teaching method", ylabel=function.__name__)
