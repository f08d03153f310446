"""Single fits, and fits with their errors for each of many groups."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from statsmodels.discrete.discrete_model import Logit

import jaxreg
from benchmarks.contest import Call, Contest, Judge, Peer, Place, Solve
from benchmarks.data import DataOptions, Real, Simulation
from benchmarks.problem import Accuracy, Problem

_TITLES = {
    "linear": "Least squares",
    "logistic": "Logistic",
    "softmax": "Softmax",
    "one_vs_rest": "One-vs-rest",
}


def public_fitter(problem: Problem) -> Any:
    penalty: dict[str, Any] = {"l2": problem.l2} if problem.l2 else {}
    if problem.model in ("softmax", "one_vs_rest"):
        return partial(jaxreg.fit_multiclass, scheme=problem.model, **penalty)
    fit = partial(
        jaxreg.fit_linear if problem.model == "linear" else jaxreg.fit_logistic, **penalty
    )
    return jax.jit(jax.vmap(fit)) if problem.X.ndim == 3 else fit


@dataclass(frozen=True)
class Fit(Contest):
    data: Simulation | Real
    rivals: Sequence[Peer]

    def describe(self, options: DataOptions) -> str:
        how = " under `vmap`" if getattr(self.data, "fits", None) else ""
        return f"{_TITLES[self.data.model]}{how}, {self.data.describe(options)}"

    def draw(self, options: DataOptions) -> Problem:
        return self.data.draw(options)

    def ours(self, problem: Problem, place: Place) -> Call:
        fit, (X, y) = public_fitter(problem), place((problem.X, problem.y))
        return lambda: tuple(fit(X, y).params)

    def peers(self, data: Any) -> Sequence[Peer]:
        return self.rivals

    def judge(self, problem: Problem, ours: Any) -> Judge:
        optimum = problem.solve(problem.pack(*ours))
        return lambda answer: problem.accuracy(problem.pack(*answer), optimum)


@dataclass(frozen=True)
class Groups(Contest):
    """No two groups have the same number of rows. An answer is their estimates and errors."""

    count: int
    smallest: Simulation

    def sizes(self, options: DataOptions) -> range:
        count = max(round(self.count * options.scale), 2)
        return range(self.smallest.rows, self.smallest.rows + 3 * count, 3)

    def describe(self, options: DataOptions) -> str:
        sizes = self.sizes(options)
        shape = f"{sizes[0]}-{sizes[-1]} x {self.smallest.features}"
        return f"A logistic fit and its errors for each of {len(sizes)} groups, {shape}"

    def draw(self, options: DataOptions) -> list[Problem]:
        return [
            replace(self.smallest, rows=n).draw(replace(options, seed=options.seed + n, scale=1))
            for n in self.sizes(options)
        ]

    def ours(self, groups: list[Problem], place: Place) -> Call:
        def fit_and_errors(X: Any, y: Any) -> tuple[Any, Any, Any]:
            fit = jaxreg.fit_logistic(X, y)
            return fit.coef, fit.intercept, jaxreg.infer(fit, X, y).se.coef

        return lambda: [fit_and_errors(group.X, group.y) for group in groups]

    def peers(self, data: Any) -> Sequence[Peer]:
        return [Peer("statsmodels newton", _statsmodels_by_group, threads=["1 thread"])]

    def judge(self, groups: list[Problem], ours: Any) -> Judge:
        optima = [group.solve() for group in groups]

        def worst(answers: Any) -> Accuracy:
            each = zip(groups, answers, optima, strict=True)
            return Accuracy(*np.max([g.accuracy(g.pack(*a[:2]), best) for g, a, best in each], 0))

        return worst


def _statsmodels_by_group(groups: list[Problem]) -> Solve:
    data = [(group.y, np.column_stack([group.X, np.ones(group.rows)])) for group in groups]

    def fit_and_errors(y: Any, Z: Any, tol: float) -> tuple[Any, Any, Any]:
        result = Logit(y, Z, hasconst=True, check_rank=False).fit(tol=tol, disp=False)
        return result.params[:-1], result.params[-1], result.bse[:-1]

    return lambda tol: [fit_and_errors(y, Z, tol) for y, Z in data]
