"""What is timed. To add a workload, add an entry to ``WORKLOADS``."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax

import jaxreg
from benchmarks.data import Real, Simulation
from benchmarks.peers import (
    Peer,
    glum,
    looped,
    optax_lbfgs,
    sklearn_linear,
    sklearn_logistic,
    statsmodels,
)
from benchmarks.problem import Problem

Fitter = Callable[[Any, Any], jaxreg.Fit]


def public_fitter(problem: Problem) -> Fitter:
    """jaxreg as a user calls it: default options, input checks included."""
    penalty: dict[str, Any] = {"l2": problem.l2} if problem.l2 else {}
    if problem.model in ("softmax", "one_vs_rest"):
        return partial(jaxreg.fit_multiclass, scheme=problem.model, **penalty)
    fit = partial(
        jaxreg.fit_linear if problem.model == "linear" else jaxreg.fit_logistic, **penalty
    )
    return jax.jit(jax.vmap(fit)) if problem.X.ndim == 3 else fit


@dataclass(frozen=True)
class Workload:
    title: str
    data: Simulation | Real
    goal: float
    """The target for the fastest peer's time divided by jaxreg's."""
    peers: Sequence[Peer]


# Left out: liblinear and statsmodels' penalised fits, which have another objective or no
# tolerance, and scikit-learn's stochastic solvers, which need far longer to reach this accuracy.
_NEWTON = [sklearn_logistic("newton-cholesky"), sklearn_logistic("newton-cg"), glum("irls-ls")]
_PENALISED = [*_NEWTON, sklearn_logistic("lbfgs"), glum("lbfgs")]
_UNPENALISED = [*_PENALISED, statsmodels("newton"), statsmodels("lbfgs")]
_LEAST_SQUARES = [
    *map(sklearn_linear, ["cholesky", "sparse_cg", "lstsq"]),
    glum("closed-form"),
    statsmodels("qr"),
]

WORKLOADS = {
    "tall": Workload(
        "Logistic",
        Simulation("logistic", 1_000_000, 50),
        goal=8,
        peers=[*_UNPENALISED, optax_lbfgs()],
    ),
    "wide": Workload(
        "Logistic",
        Simulation("logistic", 50_000, 500, l2=1e-4),
        goal=5,
        peers=[*_PENALISED, optax_lbfgs()],
    ),
    "softmax": Workload(
        "Softmax",
        Simulation("softmax", 50_000, 256, l2=1e-4, classes=10),
        goal=5,
        # Each step of newton-cholesky would form a Hessian of 2,570 rows.
        peers=[sklearn_logistic("newton-cg"), sklearn_logistic("lbfgs"), optax_lbfgs()],
    ),
    "one_vs_rest": Workload(
        "One-vs-rest",
        Simulation("one_vs_rest", 50_000, 256, l2=1e-4, classes=10),
        goal=10,
        # The libraries' L-BFGS solvers trail on every large binary fit, and would add minutes here.
        peers=[*map(looped, _NEWTON), optax_lbfgs()],
    ),
    "ols": Workload(
        "OLS",
        Simulation("linear", 1_000_000, 50),
        goal=2,
        peers=[*_LEAST_SQUARES, optax_lbfgs()],
    ),
    "small": Workload(
        "Logistic",
        Simulation("logistic", 1_000, 10),
        goal=10,
        peers=[*_UNPENALISED, optax_lbfgs()],
    ),
    "vmap": Workload(
        "Logistic under `vmap`",
        Simulation("logistic", 200, 8, fits=10_000),
        goal=10,
        # The "small" workload shows that a loop of scikit-learn or glum would be slower still.
        peers=[looped(statsmodels("newton")), optax_lbfgs()],
    ),
}

# Other shapes and kinds of data, on which the goal is twice the fastest peer. First-order solvers
# sit out where the columns are unscaled, as they need thousands of steps there.
_EXACT = [sklearn_logistic("newton-cholesky"), glum("irls-ls")]
_LBFGS = [sklearn_logistic("lbfgs"), optax_lbfgs()]
_SOFTMAX = [sklearn_logistic("newton-cg"), *_LBFGS]
_DIRECT = [sklearn_linear("cholesky"), sklearn_linear("lstsq"), statsmodels("qr")]
_OTHERS: dict[str, tuple[Simulation | Real, list[Peer]]] = {
    "cancer": (Real("logistic", "breast cancer", l2=1e-3), _EXACT),
    "affairs": (Real("logistic", "Fair's affairs"), [*_EXACT, statsmodels("newton")]),
    "health": (Real("logistic", "RAND health"), [*_EXACT, statsmodels("newton")]),
    "digits": (Real("softmax", "digits", l2=1e-2), [_EXACT[0], _SOFTMAX[0], optax_lbfgs()]),
    "diabetes": (Real("linear", "diabetes"), _DIRECT),
    "ols_small": (Simulation("linear", 1_500, 12), _DIRECT),
    "ols_wide": (Simulation("linear", 20_000, 400, l2=1e-3), _DIRECT[:1]),
    "ols_float32": (Simulation("linear", 300_000, 40, columns="float32"), _DIRECT),
    "medium": (Simulation("logistic", 12_000, 35), [*_EXACT, *_LBFGS, statsmodels("newton")]),
    "float32": (Simulation("logistic", 300_000, 40, columns="float32"), [*_NEWTON, *_LBFGS]),
    "unscaled": (Simulation("logistic", 200_000, 30, columns="unscaled"), _EXACT),
    "one_hot": (Simulation("logistic", 100_000, 120, columns="one-hot"), [*_NEWTON, *_LBFGS]),
    "rare": (Simulation("logistic", 300_000, 25, balance=0.001), [*_NEWTON, *_LBFGS]),
    "weak": (Simulation("logistic", 2_000, 1_000, l2=1e-5), [*_NEWTON, *_LBFGS]),
    "broad": (Simulation("logistic", 500, 2_000, l2=1e-3), _SOFTMAX),
    "ols_broad": (Simulation("linear", 500, 2_000, l2=1e-3), _DIRECT[:1]),
    "ols_square": (Simulation("linear", 1_000, 900, l2=1e-3), _DIRECT[:1]),
    "softmax_broad": (Simulation("softmax", 200, 3_000, l2=1e-3, classes=3), _SOFTMAX),
    "softmax_square": (Simulation("softmax", 800, 1_200, l2=1e-3, classes=4), _SOFTMAX),
    "three_classes": (Simulation("softmax", 3_000, 8, classes=3), [_EXACT[0], *_SOFTMAX]),
    "many_classes": (Simulation("softmax", 20_000, 40, l2=1e-4, classes=100), _SOFTMAX),
}
_TITLES = {"linear": "Least squares", "logistic": "Logistic", "softmax": "Softmax"}
WORKLOADS |= {
    name: Workload(_TITLES[data.model], data, 2, peers) for name, (data, peers) in _OTHERS.items()
}
