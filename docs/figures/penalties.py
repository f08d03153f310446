import jax
import numpy as np
from sklearn.datasets import load_diabetes

import jaxreg
from jaxreg import formula, plot


def _diabetes():
    X, y = load_diabetes(return_X_y=True)
    return X, y, load_diabetes().feature_names


def ridge(coefficients, errors):
    X, y, names = _diabetes()
    grid = np.geomspace(100, 1e-3, 60)
    result = jaxreg.cross_validate(None, (X / X.std(0))[:40], y[:40], l2=grid, folds="loo")
    plot.path(result, names, ax=coefficients)
    plot.cross_validation(result, ax=errors)


def lasso(one, many):
    b = np.linspace(-3, 3, 61)
    one.plot(b, b, color="0.6", linewidth=1)
    one.plot(b, b / 2, color="C1", label="ridge")
    one.plot(b, np.sign(b) * np.maximum(abs(b) - 1, 0), color="C0", label="lasso")
    one.set(xlabel="unpenalised coefficient", ylabel="penalised coefficient")
    one.legend()
    X, y, names = _diabetes()
    plot.path(jaxreg.fit_path(X, y), names, ax=many)


def plots(path, scores):
    frame = load_diabetes(as_frame=True, scaled=False).frame
    tuning = formula.cross_validate(jax.random.key(0), "target ~ .", frame)
    plot.path(tuning, ax=path)
    plot.cross_validation(tuning, ax=scores)
