import numpy as np
from statsmodels.datasets import spector

from jaxreg import formula, plot


def slopes(curve, students):
    study = spector.load_pandas().data
    model = formula.logistic("GRADE ~ GPA + TUCE + C(PSI)", study)
    plot.prediction(model, "GPA", at={"PSI": 1}, ax=curve)
    curve.set_ylabel("probability of improving")

    beta = model.coefficients().estimate[1]
    p, grid = model.predict_proba()[1], np.linspace(0, 1, 101)
    average = model.marginal_effects(variables="GPA").estimate[0]
    students.plot(grid, beta * grid * (1 - grid), color="0.6", linewidth=1)
    students.plot(p, beta * p * (1 - p), "o", label="each student")
    students.axhline(average, color="C1", label="their average")
    students.set(xlabel="probability of improving", ylabel="slope per point of GPA")
    students.legend(loc="lower center")
