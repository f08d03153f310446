"""Many fits of one data set, beside a loop of the fastest library for one fit.

A peer's loop is timed on the first few fits, and scaled to them all. It runs on one thread, which
suits fits this small.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn.linear_model import LogisticRegression
from statsmodels.discrete.discrete_model import Logit
from statsmodels.regression.linear_model import OLS

import jaxreg
from benchmarks.contest import Call, Contest, Judge, Peer, Place, Solve
from benchmarks.data import DataOptions, Simulation
from benchmarks.peers import MAX_STEPS
from benchmarks.problem import Accuracy, Model, Problem

RESAMPLES_TIMED, CANDIDATES_TIMED = 50, 300


class Resampled(NamedTuple):
    problem: Problem
    seed: int
    counts: np.ndarray
    """How often each row is in each of the resamples that the peer fits."""


@dataclass(frozen=True)
class Bootstrap(Contest):
    """jaxreg draws the resamples. scikit-learn is given them, as distinct rows with weights."""

    data: Simulation
    replicates: int

    def describe(self, options: DataOptions) -> str:
        return f"Logistic bootstrap, {self.replicates:,} fits of {self.data.describe(options)}"

    def draw(self, options: DataOptions) -> Resampled:
        # Not at the top, as another checkout may lack these.
        from jaxreg.backend.random import fold_in
        from jaxreg.resampling.draws import RowSampler, read_key

        problem, key = self.data.draw(options), jax.random.key(options.seed)
        timed = min(RESAMPLES_TIMED, self.replicates)
        counts = RowSampler().draw(fold_in(read_key(key), np.arange(timed)), problem.rows, np.int32)
        return Resampled(problem, options.seed, counts)

    def ours(self, data: Resampled, place: Place) -> Call:
        (X, y), timed = place((data.problem.X, data.problem.y)), len(data.counts)

        def bootstrap() -> Call:
            fits = jaxreg.bootstrap(jax.random.key(data.seed), X, y, "logistic", self.replicates)
            jax.block_until_ready(fits)
            return lambda: np.column_stack([fits.coef, fits.intercept])[:timed]

        return bootstrap

    def peers(self, data: Resampled) -> Sequence[Peer]:
        loop = partial(Peer, threads=["1 thread"], scale=self.replicates / len(data.counts))
        solvers = ("newton-cholesky", "lbfgs")
        return [loop(f"scikit-learn {name}", partial(_fit_resamples, name)) for name in solvers]

    def judge(self, data: Resampled, ours: Any) -> Judge:
        X, y = data.problem.X, data.problem.y
        rows = np.array([np.repeat(np.arange(len(y)), times) for times in data.counts])
        resamples = Problem("logistic", X[rows], y[rows])
        optimum = resamples.solve()
        return lambda answer: resamples.accuracy(answer[..., None], optimum)


def _fit_resamples(solver: str, data: Resampled) -> Solve:
    X, y = data.problem.X, data.problem.y

    def loop(tol: float) -> np.ndarray:
        model, fits = LogisticRegression(alpha=0, solver=solver, tol=tol, max_iter=MAX_STEPS), []
        for times in data.counts:
            drawn = np.flatnonzero(times)
            model.fit(X[drawn], y[drawn], sample_weight=times[drawn])
            fits.append(np.append(model.coef_, model.intercept_))
        return np.array(fits)

    return loop


class Screened(NamedTuple):
    problem: Problem
    """Its first column has the candidates' effect, and the rest are the covariates."""
    seed: int
    count: int

    def candidates(self, only_timed: bool = False) -> np.ndarray:
        """One in a hundred has an effect. They are too many to pass through a file."""
        first, rest = np.random.default_rng(self.seed + 1).spawn(2)
        n, timed = self.problem.rows, min(self.count, CANDIDATES_TIMED)
        candidates = rest.standard_normal((n, timed if only_timed else self.count))
        candidates[:, :timed] = first.standard_normal((n, timed))
        candidates[:, ::100] += self.problem.X[:, :1]
        return candidates


@dataclass(frozen=True)
class Screening(Contest):
    """Estimates, errors and p-values. The error of an estimate is judged in standard errors."""

    rows: int
    covariates: int
    candidates: int
    model: Model = "logistic"

    shown = "error"

    def describe(self, options: DataOptions) -> str:
        fits = f"{self._count(options):,} {self.model} fits"
        return f"Screening, {fits} of {self.rows:,} rows and {self.covariates} covariates"

    def _count(self, options: DataOptions) -> int:
        return max(round(self.candidates * options.scale), 1)

    def draw(self, options: DataOptions) -> Screened:
        data = Simulation(self.model, self.rows, self.covariates + 1)
        return Screened(data.draw(replace(options, scale=1.0)), options.seed, self._count(options))

    def ours(self, data: Screened, place: Place) -> Call:
        arrays = place((data.candidates(), data.problem.X[:, 1:], data.problem.y))

        def screen() -> Call:
            found = jax.block_until_ready(jaxreg.screen(*arrays, self.model))
            return lambda: np.array([found.estimate, found.se])[:, :CANDIDATES_TIMED]

        return screen

    def peers(self, data: Screened) -> Sequence[Peer]:
        scale = max(data.count / CANDIDATES_TIMED, 1)
        return [Peer("statsmodels", _fit_each, self.model != "linear", ["1 thread"], scale=scale)]

    def judge(self, data: Screened, ours: Any) -> Judge:
        X, y, sample = data.problem.X[:, 1:], data.problem.y, data.candidates(only_timed=True).T
        designs = np.array([np.column_stack([x, X]) for x in sample])
        each = Problem(self.model, designs, np.broadcast_to(y, sample.shape))
        optimum = each.solve()

        def accuracy(answer: np.ndarray) -> Accuracy:
            # jaxreg returns no covariate's coefficient, so its gap is inferred from the error.
            is_ours = answer.ndim == 2
            estimate = answer[0] if is_ours else answer[:, 0, 0]
            error = np.abs((estimate - optimum[:, 0, 0]) / ours[1]).max()
            if is_ours:
                return Accuracy(error**2 / len(y), error)
            return Accuracy(each.accuracy(answer[:, 0, :, None], optimum).gap, error)

        return accuracy


def _fit_each(data: Screened) -> Solve:
    X, y, sample = data.problem.X[:, 1:], data.problem.y, data.candidates(only_timed=True).T

    def loop(tol: float) -> np.ndarray:
        design, fits = np.asfortranarray(np.column_stack([y, X, np.ones(len(y))])), []
        for x in sample:
            design[:, 0] = x
            if data.problem.model == "linear":
                result = OLS(y, design, hasconst=True).fit()
            else:
                result = Logit(y, design, hasconst=True, check_rank=False).fit(tol=tol, disp=False)
            fits.append((result.params, result.bse, result.pvalues))
        return np.array(fits)

    return loop
