import jax
import numpy as np
from statsmodels.datasets import spector

import jaxreg


def tangents(penalty, rows):
    study = spector.load_pandas()
    X, y, everyone = study.exog.to_numpy(), study.endog.to_numpy(), np.ones(32)

    def coef(weights, l2):
        return jaxreg.fit_logistic(X, y, weights=weights, l2=l2).coef

    derivatives = jax.jacrev(coef, (0, 1))
    grid, reach = np.linspace(0, 0.15, 40), np.array([-0.025, 0.025])
    penalty.plot(grid, [coef(everyone, l2)[2] for l2 in grid])
    for l2 in 0.025, 0.09:
        value, slope = coef(everyone, l2)[2], derivatives(everyone, l2)[1][2]
        penalty.plot(l2 + reach, value + slope * reach, color="C1", linewidth=1.2)
        penalty.plot(l2, value, "o", color="C1")
    penalty.set(xlabel="penalty l2", ylabel="coefficient", xticks=[0, 0.05, 0.1, 0.15])

    forecast = -derivatives(everyone, 0.0)[0][2]
    actual = [coef(weights, 0.0)[2] - coef(everyone, 0.0)[2] for weights in 1 - np.eye(32)]
    rows.axline((0, 0), slope=1, color="0.6", linewidth=1)
    rows.plot(forecast, actual, "o", color="C2")
    rows.set(xlabel="forecast change", ylabel="change on refitting")
