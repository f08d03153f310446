"""Everything around a fit: prediction, inference, metrics, derivatives and the estimators."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import statsmodels.api as sm
from sklearn import linear_model
from sklearn import metrics as their_metrics

import jaxreg
import jaxreg.sklearn
from benchmarks import timing
from benchmarks.contest import Cells, Suite, cells, race
from benchmarks.data import DataOptions, Simulation
from benchmarks.newton import bare_newton
from benchmarks.problem import Problem
from jaxreg import metrics

SIZES = [(700, 9), (250_000, 30)]
LEGEND = """\
Both sides get NumPy arrays. statsmodels, like `infer`, gives standard errors, p-values and
intervals. Derivatives take JAX arrays, and are of a validation loss by `l2`, beside
Newton's method written by hand and differentiated through `lax.custom_root`. The accuracy is the
largest difference between the two answers, relative to the largest of the peer's."""

# jaxreg's call and its peers' by name, each of which returns the answer that they should share.
Calls = dict[str, Callable[[], Any]]
Case = Callable[[Problem], Calls]


def _predict(problem: Problem) -> Calls:
    X, y = problem.X, problem.y
    fit, model = jaxreg.fit_linear(X, y), linear_model.Ridge(0).fit(X, y)
    return {"jaxreg": partial(jaxreg.predict, fit, X), "scikit-learn": partial(model.predict, X)}


def _probabilities(problem: Problem) -> Calls:
    X, y = problem.X, problem.y
    fit, model = jaxreg.fit_logistic(X, y), _their_classifier(C=np.inf).fit(X, y)
    return {
        "jaxreg": partial(jaxreg.predict_proba, fit, X),
        "scikit-learn": lambda: model.predict_proba(X)[:, 1],
    }


def _standard_errors(cov: str, problem: Problem, jitted: bool = False) -> Calls:
    X, y, is_linear = problem.X, problem.y, problem.model == "linear"
    Z = np.asfortranarray(sm.add_constant(X))
    fitter = jaxreg.fit_linear if is_linear else jaxreg.fit_logistic
    model, options = (sm.OLS, {"method": "qr"}) if is_linear else (sm.Logit, {"disp": 0})
    options |= {"cov_type": "nonrobust" if cov == "classical" else cov}

    def theirs() -> Any:
        result = model(y, Z, hasconst=True).fit(**options)
        return (result.bse, result.pvalues, result.conf_int())[0][1:]

    def ours(X: Any, y: Any) -> jaxreg.Inference:
        return jaxreg.infer(fitter(X, y), X, y, cov=cov)

    call = jax.jit(ours) if jitted else ours
    return {"jaxreg": lambda: call(X, y).se.coef, "statsmodels": theirs}


def _metric(ours: Callable[..., Any], theirs: Callable[..., Any], problem: Problem) -> Calls:
    predicted = 1 / (1 + np.exp(-problem.X[:, 0]))
    if ours in (metrics.accuracy, metrics.f1):
        predicted = predicted.round()
    return {
        "jaxreg": partial(ours, problem.y, predicted),
        "scikit-learn": partial(theirs, problem.y, predicted),
    }


def _their_classifier(**options: Any) -> Any:
    return linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-5, **options)


def _estimator(problem: Problem) -> Calls:
    models = {"jaxreg": jaxreg.sklearn.LogisticRegression(), "scikit-learn": _their_classifier()}
    if problem.model == "linear":
        models = {
            "jaxreg": jaxreg.sklearn.LinearRegression(),
            "scikit-learn": linear_model.Ridge(0),
        }
    return {name: lambda m=m: m.fit(problem.X, problem.y).coef_ for name, m in models.items()}


def _derivative(problem: Problem) -> Calls:
    X, y = jnp.asarray(problem.X), jnp.asarray(problem.y)

    def ours(X: Any, y: Any, l2: Any) -> Any:
        return jaxreg.fit_logistic(X, y, l2=l2).params

    def slope(fit: Callable[..., Any]) -> Callable[[], Any]:
        def validation_loss(l2: Any, X: Any, y: Any) -> Any:
            coef, intercept = fit(X, y, l2)
            return optax.sigmoid_binary_cross_entropy(X[:100] @ coef + intercept, y[:100]).mean()

        return partial(jax.jit(jax.grad(validation_loss)), 0.01, X, y)

    return {"jaxreg": slope(ours), "Newton in JAX": slope(bare_newton)}


@dataclass(frozen=True)
class Interface:
    title: str
    cases: dict[str, tuple[str, Case]]
    """For each label, the model that the data follow and the calls to time on them."""
    goal: float = 2

    def describe(self, options: DataOptions) -> str:
        return self.title

    def run(self, options: DataOptions, rounds: int) -> Iterator[Cells]:
        for label, (model, case) in self.cases.items():
            for size in SIZES:
                data = Simulation(model, *size)
                with jax.enable_x64(True):
                    yield self._row(
                        f"{label}, {data.describe(options)}", case, data, options, rounds
                    )

    def _row(
        self, label: str, case: Case, data: Simulation, options: DataOptions, rounds: int
    ) -> Cells:
        calls = {
            name: lambda call=call: np.asarray(call())
            for name, call in case(data.draw(options)).items()
        }
        first_call = timing.once(calls["jaxreg"])
        ours, theirs = (call() for call in calls.values())
        difference = np.abs(ours - theirs).max() / np.abs(theirs).max()
        return cells(label, race(calls, rounds), self.goal, first_call, f"{difference:.0e}")


SUITE = Suite(
    "Around a fit",
    {
        "predict": Interface(
            "Prediction",
            {"`predict`": ("linear", _predict), "`predict_proba`": ("logistic", _probabilities)},
        ),
        "infer": Interface(
            "Standard errors",
            {
                "OLS and `infer`": ("linear", partial(_standard_errors, "classical")),
                "OLS and `infer`, HC3": ("linear", partial(_standard_errors, "HC3")),
                "Logistic and `infer`": ("logistic", partial(_standard_errors, "classical")),
                "Logistic and `infer` under `jit`": (
                    "logistic",
                    partial(_standard_errors, "classical", jitted=True),
                ),
            },
        ),
        "metrics": Interface(
            "Metrics",
            {
                f"`{ours.__name__}`": (model, partial(_metric, ours, theirs))
                for model, ours, theirs in [
                    ("linear", metrics.r2, their_metrics.r2_score),
                    ("logistic", metrics.accuracy, their_metrics.accuracy_score),
                    ("logistic", metrics.f1, their_metrics.f1_score),
                    ("logistic", metrics.log_loss, their_metrics.log_loss),
                    ("logistic", metrics.roc_auc, their_metrics.roc_auc_score),
                ]
            },
        ),
        "estimators": Interface(
            "scikit-learn estimators",
            {
                "`LinearRegression.fit`": ("linear", _estimator),
                "`LogisticRegression.fit`": ("logistic", _estimator),
            },
        ),
        "grad": Interface("Derivatives", {"`grad` of a logistic fit": ("logistic", _derivative)}),
    },
    LEGEND,
)
