import numpy as np

import jaxreg


def first_fits(linear, logistic):
    hours, grid = np.arange(1.0, 9.0)[:, None], np.linspace(0, 9, 100)[:, None]
    marks = np.array([35.0, 42.0, 53.0, 47.0, 58.0, 49.0, 66.0, 74.0])
    linear.plot(grid, jaxreg.predict(jaxreg.fit_linear(hours, marks), grid))
    linear.plot(hours, marks, "o")
    linear.set(xlabel="hours", ylabel="mark")
    logistic.plot(grid, jaxreg.predict_proba(jaxreg.fit_logistic(hours, marks >= 50), grid))
    logistic.plot(hours, marks >= 50, "o")
    logistic.set(xlabel="hours", ylabel="probability of passing")
