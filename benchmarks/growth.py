"""Time and memory at ten times the usual rows, where they should be at most ten times as much."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks import report
from benchmarks.contest import Call, Contest, Judge, Peer, Place, Solve
from benchmarks.data import DataOptions, draw_labels
from benchmarks.fits import Fit, public_fitter
from benchmarks.problem import Accuracy, Problem

FACTOR = 10

Data = tuple[Problem, DataOptions]


@dataclass(frozen=True)
class Growth(Contest):
    """The larger data repeat the usual features with random signs, and have their own responses."""

    usual: Fit

    table, shown, max_rounds = report.GROWTH, "", 1

    def describe(self, options: DataOptions) -> str:
        return f"{self.usual.describe(options)}, with {FACTOR} times the rows"

    def draw(self, options: DataOptions) -> Data:
        return self.usual.draw(options), options

    def ours(self, data: Data, place: Place) -> Call:
        return partial(_repeated(FACTOR, data), 1.0)

    def peers(self, data: Any) -> Sequence[Peer]:
        name = f"jaxreg on the usual rows, times {FACTOR}"
        return [Peer(name, partial(_repeated, 1), False, ["all threads"], scale=FACTOR)]

    def judge(self, data: Data, ours: Any) -> Judge:
        return lambda _: Accuracy(0, 0)  # A fit that jaxreg cannot certify raises an error.


def _repeated(times: int, data: Data) -> Solve:
    problem, options = data
    (n, p), rng = problem.X.shape, np.random.default_rng(options.seed)
    coef, X = rng.normal(size=(p, problem.columns)), np.empty((times * n, p))
    for part in np.split(X, times):
        np.multiply(problem.X, rng.choice([-1.0, 1.0], (n, 1)), out=part)
    z = X @ coef
    z *= options.signal / z.std(0)
    is_linear = problem.model == "linear"
    y = z[:, 0] + rng.normal(size=len(z)) if is_linear else draw_labels(rng, z, options.balance)
    return lambda _: public_fitter(problem)(X, y).coef
