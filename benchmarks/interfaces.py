"""Everything around a fit: prediction, inference, metrics, derivatives and the estimators.

A case maps the data to the timed call. A prediction's fit is made beforehand, in the same process.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
import statsmodels.api as sm
from sklearn import linear_model
from sklearn import metrics as their_metrics

import jaxreg
from benchmarks.contest import Call, Contest, Peer, Place, Solve
from benchmarks.data import DataOptions, Simulation
from benchmarks.newton import bare_newton
from benchmarks.problem import Model, Problem
from jaxreg import metrics

SIZES = {"small": (700, 9), "tall": (250_000, 30)}
NEWTON = "Newton in JAX"

Case = Callable[[Model, Any, Any], Call]


def _fitter(model: Model) -> Any:
    return jaxreg.fit_linear if model == "linear" else jaxreg.fit_logistic


def _their_estimator(model: Model, alpha: float = 1) -> Any:
    classifier = linear_model.LogisticRegression(alpha=alpha, solver="newton-cholesky", tol=1e-5)
    return linear_model.Ridge(0) if model == "linear" else classifier


def _our_prediction(model: Model, X: Any, y: Any) -> Call:
    predict = jaxreg.predict if model == "linear" else jaxreg.predict_proba
    return partial(predict, _fitter(model)(X, y), X)


def _their_prediction(model: Model, X: Any, y: Any) -> Call:
    fit = _their_estimator(model, 0).fit(X, y)
    return partial(fit.predict, X) if model == "linear" else lambda: fit.predict_proba(X)[:, 1]


def _our_errors(cov: str, model: Model, X: Any, y: Any, jitted: bool = False) -> Call:
    def infer(X: Any, y: Any) -> jaxreg.Inference:
        return jaxreg.infer(_fitter(model)(X, y), X, y, cov=cov)

    call = jax.jit(infer) if jitted else infer
    return lambda: call(X, y).se.coef


def _their_errors(cov: str, model: Model, X: Any, y: Any) -> Call:
    """With p-values and intervals, which `infer` gives too."""
    Z = np.asfortranarray(sm.add_constant(X))
    kind, options = (sm.OLS, {"method": "qr"}) if model == "linear" else (sm.Logit, {"disp": 0})
    options |= {"cov_type": "nonrobust" if cov == "classical" else cov}

    def infer() -> Any:
        result = kind(y, Z, hasconst=True).fit(**options)
        return (result.bse, result.pvalues, result.conf_int())[0][1:]

    return infer


def _metric(library: str, name: str, model: Model, X: Any, y: Any) -> Call:
    predicted = 1 / (1 + np.exp(-X[:, 0]))
    predicted = predicted.round() if name in ("accuracy", "f1") else predicted
    theirs = getattr(their_metrics, name if name == "log_loss" else f"{name}_score")
    return partial(getattr(metrics, name) if library == "jaxreg" else theirs, y, predicted)


def _our_fit(model: Model, X: Any, y: Any) -> Call:
    from jaxreg.sklearn import LinearRegression, LogisticRegression

    estimator = LinearRegression() if model == "linear" else LogisticRegression()
    return lambda: estimator.fit(X, y).coef_


def _their_fit(model: Model, X: Any, y: Any) -> Call:
    estimator = _their_estimator(model)
    return lambda: estimator.fit(X, y).coef_


def _our_params(X: Any, y: Any, l2: Any) -> Any:
    return jaxreg.fit_logistic(X, y, l2=l2).params


def _slope(fit: Callable[..., Any], model: Model, X: Any, y: Any) -> Call:
    """Of a validation loss, by `l2`."""

    def validation_loss(l2: Any, X: Any, y: Any) -> Any:
        coef, intercept = fit(X, y, l2)
        return optax.sigmoid_binary_cross_entropy(X[:100] @ coef + intercept, y[:100]).mean()

    return partial(jax.jit(jax.grad(validation_loss)), 0.01, X, y)


def _compilation(fit: Callable[..., Any], model: Model, X: Any, y: Any) -> Call:
    def compile_and_run() -> Any:
        jax.clear_caches()
        return jax.jit(fit)(X, y, 0.01)[0]

    return compile_and_run


@dataclass(frozen=True)
class Interface(Contest):
    title: str
    data: Simulation
    our_case: Case
    peer: str
    their_case: Case

    shown = "difference"

    def describe(self, options: DataOptions) -> str:
        return f"{self.title}, {self.data.describe(options)}"

    def draw(self, options: DataOptions) -> Problem:
        return self.data.draw(options)

    def ours(self, problem: Problem, place: Place) -> Call:
        return self.our_case(problem.model, *place((problem.X, problem.y)))

    def peers(self, data: Any) -> Sequence[Peer]:
        return [Peer(self.peer, self._theirs, False, ["all threads"], self.peer == NEWTON)]

    def _theirs(self, problem: Problem) -> Solve:
        arrays = problem.X, problem.y
        arrays = jax.device_put(arrays) if self.peer == NEWTON else arrays
        call = self.their_case(problem.model, *arrays)
        return lambda _: call()


def _errors(cov: str, jitted: bool = False) -> tuple[Case, str, Case]:
    return partial(_our_errors, cov, jitted=jitted), "statsmodels", partial(_their_errors, cov)


def _by_hand(case: Callable[..., Call]) -> tuple[Case, str, Case]:
    return partial(case, _our_params), NEWTON, partial(case, bare_newton)


_PREDICT = _our_prediction, "scikit-learn", _their_prediction
_FIT = _our_fit, "scikit-learn", _their_fit
_FIRST: dict[str, Any] = {}
_BOTH, _COMPILED = {"compiled_goal": 2}, {"goal": None, "compiled_goal": 2}
_CASES = {
    "predict": ("`predict`", "linear", _PREDICT, _BOTH),
    "predict_proba": ("`predict_proba`", "logistic", _PREDICT, _BOTH),
    "infer": ("Logistic and `infer`", "logistic", _errors("classical"), _BOTH),
    "infer_ols": ("OLS and `infer`", "linear", _errors("classical"), _BOTH),
    "infer_hc3": ("OLS and `infer`, HC3", "linear", _errors("HC3"), _BOTH),
    "infer_jit": (
        "Logistic and `infer` under `jit`",
        "logistic",
        _errors("classical", True),
        _COMPILED,
    ),
    "grad": ("`grad` of a logistic fit", "logistic", _by_hand(_slope), _COMPILED),
    "estimator": ("`LogisticRegression.fit`", "logistic", _FIT, _FIRST),
    "estimator_ols": ("`LinearRegression.fit`", "linear", _FIT, _FIRST),
    **{
        name: (
            f"`{name}`",
            "linear" if name == "r2" else "logistic",
            (partial(_metric, "jaxreg", name), "scikit-learn", partial(_metric, "sklearn", name)),
            _FIRST,
        )
        for name in ("r2", "accuracy", "f1", "log_loss", "roc_auc")
    },
}
WORKLOADS = {
    f"{name}_{size}": Interface(title, Simulation(model, *shape), *sides, **targets)
    for name, (title, model, sides, targets) in _CASES.items()
    for size, shape in SIZES.items()
}
WORKLOADS["compile"] = Interface(
    "Tracing and compiling a logistic fit",
    Simulation("logistic", *SIZES["small"]),
    *_by_hand(_compilation),
    goal=None,
    compiled_goal=0.33,
)
