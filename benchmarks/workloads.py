"""What is timed, and its targets. To add a workload, add an entry to ``WORKLOADS``."""

from dataclasses import replace

from benchmarks import interfaces, many, probes, streaming
from benchmarks.contest import Contest, Peer
from benchmarks.data import Real, Simulation
from benchmarks.designs import Absorbed, Conditional, Ordinal
from benchmarks.fits import Fit, Groups
from benchmarks.frames import Formulas, Script
from benchmarks.growth import Growth
from benchmarks.paths import CrossValidation, LassoPath
from benchmarks.peers import (
    glum,
    looped,
    optax_lbfgs,
    sklearn_linear,
    sklearn_logistic,
    statsmodels,
)
from benchmarks.sparse import SparseFit

# Left out: liblinear and statsmodels' penalised fits, which have another objective or no
# tolerance, and scikit-learn's stochastic solvers, which need far longer to reach this accuracy.
# glum's L-BFGS does not run on SciPy 1.18.
_NEWTON = [sklearn_logistic("newton-cholesky"), sklearn_logistic("newton-cg"), glum("irls-ls")]
_PENALISED = [*_NEWTON, sklearn_logistic("lbfgs")]
_UNPENALISED = [*_PENALISED, statsmodels("newton"), statsmodels("lbfgs")]
_LEAST_SQUARES = [
    *map(sklearn_linear, ["cholesky", "sparse_cg", "lstsq"]),
    glum("closed-form"),
    statsmodels("qr"),
]

_HEADLINES: dict[str, Contest] = {
    "tall": Fit(
        Simulation("logistic", 1_000_000, 50),
        [*_UNPENALISED, optax_lbfgs()],
        required=4,
        goal=6,
        compiled_goal=8,
    ),
    "wide": Fit(
        Simulation("logistic", 50_000, 500, l2=1e-4),
        [*_PENALISED, optax_lbfgs()],
        required=3,
        goal=5,
        compiled_goal=8,
    ),
    "softmax": Fit(
        Simulation("softmax", 50_000, 256, l2=1e-4, classes=10),
        # Each step of newton-cholesky would form a Hessian of 2,570 rows.
        [sklearn_logistic("newton-cg"), sklearn_logistic("lbfgs"), optax_lbfgs()],
        required=3,
        goal=5,
        compiled_goal=8,
    ),
    "one_vs_rest": Fit(
        Simulation("one_vs_rest", 50_000, 256, l2=1e-4, classes=10),
        # The libraries' L-BFGS solvers trail on every large binary fit, and would add minutes here.
        [*map(looped, _NEWTON), optax_lbfgs()],
        required=5,
        goal=10,
        compiled_goal=20,
    ),
    "ols": Fit(
        Simulation("linear", 1_000_000, 50),
        [*_LEAST_SQUARES, optax_lbfgs()],
        required=1.2,
        compiled_goal=2,
    ),
    "small": Fit(
        Simulation("logistic", 1_000, 10), [*_UNPENALISED, optax_lbfgs()], compiled_goal=5
    ),
    "groups": Groups(200, Simulation("logistic", 100, 5)),
    "formulas": Formulas("logistic", 1_000, widths=range(1, 9), required=2, goal=3),
    "bootstrap": many.Bootstrap(
        Simulation("logistic", 5_000, 20), 1_000, required=5, goal=20, compiled_goal=50
    ),
    "lasso": LassoPath(Simulation("linear", 20_000, 300), compiled_goal=3),
    # Coordinate descent converges quickly on these data.
    "lasso_quick": LassoPath(
        Simulation("linear", 24_000, 260, factors=32, support=40), compiled_goal=3
    ),
    "script": Script("logistic", 500, required=0.9, goal=1.2),
    "ordinal": Ordinal(200_000, 20, 5, required=8, goal=20),
    "conditional": Conditional(100_000, 15, 5, required=8, goal=20),
    "absorbed": Absorbed(1_000_000, 10, (100_000, 10_000, 20)),
}

# Other shapes and kinds of data. First-order solvers sit out where the columns are unscaled, as
# they need thousands of steps there.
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

WORKLOADS: dict[str, Contest] = {
    **{name: replace(contest, is_headline=True) for name, contest in _HEADLINES.items()},
    "vmap": Fit(
        Simulation("logistic", 200, 8, fits=10_000),
        # The "small" workload shows that a loop of scikit-learn or glum would be slower still.
        [looped(statsmodels("newton")), optax_lbfgs()],
        goal=None,
        compiled_goal=10,
    ),
    "logistic_lasso": LassoPath(Simulation("logistic", 20_000, 300), compiled_goal=3),
    "cv": CrossValidation(Simulation("logistic", 20_000, 100), compiled_goal=3),
    **{name: Fit(data, peers, compiled_goal=2) for name, (data, peers) in _OTHERS.items()},
    **interfaces.WORKLOADS,
    **probes.WORKLOADS,
    "formula": Formulas("logistic", 500),
    "formula_ols": Formulas("linear", 500),
    "formula_tall": Formulas("logistic", 1_000_000),
    "formula_ols_tall": Formulas("linear", 1_000_000),
    "conditional_alone": Conditional(100_000, 15, 5, with_errors=False),
    "formula_ordinal": Ordinal(200_000, 20, 5, by_formula=True),
    "formula_conditional": Conditional(100_000, 15, 5, by_formula=True),
    "script_ols": Script("linear", 500, required=0.9, goal=1.2),
    "sparse": SparseFit(zipf=False),
    "sparse_zipf": SparseFit(zipf=True),
    "screening": many.Screening(2_000, 5, 100_000, "logistic", compiled_goal=50),
    "screening_ols": many.Screening(2_000, 5, 100_000, "linear", compiled_goal=50),
    "stream": streaming.Streaming("logistic", 4_000_000),
    "stream_ols": streaming.Streaming("linear", 4_000_000),
    **{f"{name}_growth": Growth(_HEADLINES[name], goal=1) for name in ("tall", "softmax", "ols")},
}
