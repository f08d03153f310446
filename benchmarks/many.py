"""Many fits of one data set, beside a loop of the fastest library for one fit."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from sklearn.linear_model import LogisticRegression
from statsmodels.discrete.discrete_model import Logit
from statsmodels.regression.linear_model import OLS
from threadpoolctl import ThreadpoolController

import jaxreg
from benchmarks import timing
from benchmarks.contest import Cells, Suite, cells, race
from benchmarks.data import DataOptions, Simulation
from benchmarks.peers import MAX_STEPS
from benchmarks.problem import Model, Problem
from benchmarks.tuning import REQUIRED_GAP, loosest_tolerance
from jaxreg.backend.random import fold_in
from jaxreg.resampling.draws import RowSampler, read_key

RESAMPLES_TIMED, CANDIDATES_TIMED = 50, 300
STATSMODELS_TOL = 1e-8

LEGEND = f"""\
The data are simulated and float64. A peer's loop is timed on the first {RESAMPLES_TIMED} resamples
or {CANDIDATES_TIMED} candidates, and scaled to them all. It runs on one thread, which suits fits
this small, at the loosest tolerance that leaves a gap of at most {REQUIRED_GAP:.0e}.
jaxreg's bootstrap includes drawing the resamples. scikit-learn is given them, and fits each one's
distinct rows with weights. Its accuracy is the worst gap among those fits.
A screen gives estimates, errors and p-values from a NumPy array. Its accuracy is the worst error
of an estimate, in standard errors. For equal accuracy, statsmodels keeps its default tolerance.
Peak memory is the growth of the resident set during a call."""


def _contend(
    ours: timing.Call, loops: dict[str, timing.Call], scale: float, rounds: int
) -> dict[str, float]:
    """The times of jaxreg and of the loops, which make one in `scale` of the fits."""
    pools = ThreadpoolController()

    def on_one_thread(loop: timing.Call) -> object:
        with pools.limit(limits=1):
            return loop()

    seconds = race(
        {"jaxreg": ours} | {k: partial(on_one_thread, v) for k, v in loops.items()}, rounds
    )
    return {name: time * (scale if name in loops else 1) for name, time in seconds.items()}


def _tolerance(loop: Callable[[float], Any], problem: Problem, optimum: np.ndarray) -> float:
    """The loosest at which the coefficients and intercepts that `loop` returns are right."""
    with ThreadpoolController().limit(limits=1), warnings.catch_warnings(action="ignore"):
        tuned = loosest_tolerance(lambda tol: problem.accuracy(loop(tol)[..., None], optimum))
    return tuned.tol or 1.0


def _memory(call: timing.Call) -> Cells:
    return {"Peak memory": f"{timing.peak_memory(call) / 1e6:.0f} MB"}


@dataclass(frozen=True)
class Bootstrap:
    data: Simulation
    replicates: int
    goal: float

    def describe(self, options: DataOptions) -> str:
        return f"Logistic bootstrap, {self.replicates:,} fits of {self.data.describe(options)}"

    def run(self, options: DataOptions, rounds: int) -> Iterator[Cells]:
        problem, key = self.data.draw(options), jax.random.key(options.seed)
        X, y, timed = problem.X, problem.y, min(RESAMPLES_TIMED, self.replicates)
        counts = RowSampler().draw(fold_in(read_key(key), np.arange(timed)), len(y), np.int32)
        rows = np.array([np.repeat(np.arange(len(y)), times) for times in counts])
        resamples = Problem("logistic", X[rows], y[rows])
        optimum = resamples.solve()

        def loop(solver: str, tol: float) -> np.ndarray:
            model, fits = (
                LogisticRegression(C=np.inf, solver=solver, tol=tol, max_iter=MAX_STEPS),
                [],
            )
            for times in counts:
                drawn = np.flatnonzero(times)
                model.fit(X[drawn], y[drawn], sample_weight=times[drawn])
                fits.append(np.append(model.coef_, model.intercept_))
            return np.array(fits)

        loops: dict[str, Any] = {}
        for solver in ("newton-cholesky", "lbfgs"):
            tol = _tolerance(partial(loop, solver), resamples, optimum)
            loops[f"scikit-learn {solver}"] = partial(loop, solver, tol)

        def ours() -> Any:
            return timing.wait_for(jaxreg.bootstrap(key, X, y, "logistic", self.replicates))

        first_call, fits = timing.once(ours), ours()
        seconds = _contend(ours, loops, self.replicates / timed, rounds)
        own = resamples.pack(fits.coef[:timed], fits.intercept[:timed])
        theirs = loops[min(loops, key=seconds.__getitem__)]()[..., None]
        gaps = ", ".join(f"{resamples.accuracy(theta, optimum).gap:.0e}" for theta in (own, theirs))
        yield cells(self.describe(options), seconds, self.goal, first_call, gaps) | _memory(ours)


@dataclass(frozen=True)
class Screening:
    rows: int
    covariates: int
    candidates: int
    goal: float

    def describe(self, options: DataOptions) -> str:
        fits = self._count(options)
        return f"Screening, {fits:,} fits of {self.rows:,} rows and {self.covariates} covariates"

    def run(self, options: DataOptions, rounds: int) -> Iterator[Cells]:
        for model in ("linear", "logistic"):
            yield from self._run(model, options, rounds)

    def _count(self, options: DataOptions) -> int:
        return max(round(self.candidates * options.scale), 1)

    def _run(self, model: Model, options: DataOptions, rounds: int) -> Iterator[Cells]:
        data = Simulation(model, self.rows, self.covariates + 1)
        problem = data.draw(replace(options, scale=1.0))
        X, y = problem.X[:, 1:], problem.y
        rng = np.random.default_rng(options.seed + 1)
        candidates = rng.standard_normal((self.rows, self._count(options)))
        # One candidate in a hundred has an effect, and is correlated with the covariates.
        candidates[:, ::100] += problem.X[:, :1]
        sample = candidates[:, :CANDIDATES_TIMED].T
        designs = np.array([np.column_stack([x, X]) for x in sample])
        each = Problem(model, designs, np.broadcast_to(y, sample.shape))
        optimum = each.solve()

        def loop(tol: float) -> np.ndarray:
            design, fits = np.asfortranarray(np.column_stack([y, X, np.ones(len(y))])), []
            for x in sample:
                design[:, 0] = x
                if model == "linear":
                    result = OLS(y, design, hasconst=True).fit()
                else:
                    logit = Logit(y, design, hasconst=True, check_rank=False)
                    result = logit.fit(tol=tol, disp=False)
                fits.append((result.params, result.bse, result.pvalues))
            return np.array(fits)

        def ours() -> Any:
            return jaxreg.screen(candidates, X, y, model)

        tolerances = {"": 1.0}
        if model == "logistic":
            loosest = _tolerance(lambda tol: loop(tol)[:, 0], each, optimum)
            tolerances = {", loosest peer": loosest, ", equal accuracy": STATSMODELS_TOL}
        first_call, found = timing.once(ours), ours()
        loops = {f"statsmodels{name}": partial(loop, tol) for name, tol in tolerances.items()}
        seconds = _contend(ours, loops, candidates.shape[1] / len(sample), rounds)
        se, memory = found.se[: len(sample)], _memory(ours)
        for name, theirs in loops.items():
            estimates = found.estimate[: len(sample)], theirs()[:, 0, 0]
            errors = (f"{np.abs((x - optimum[:, 0, 0]) / se).max():.0e}" for x in estimates)
            times = {"jaxreg": seconds["jaxreg"], "statsmodels": seconds[name]}
            label = f"{self.describe(options)}, {model}{name.removeprefix('statsmodels')}"
            yield cells(label, times, self.goal, first_call, ", ".join(errors)) | memory


SUITE = Suite(
    "Resampling and screening",
    {
        "bootstrap": Bootstrap(Simulation("logistic", 5_000, 20), replicates=1_000, goal=40),
        "screening": Screening(rows=2_000, covariates=5, candidates=100_000, goal=50),
    },
    LEGEND,
)
