"""Text classification: a ridge logistic regression on simulated tf-idf features.

Both libraries get a SciPy CSR matrix, and scikit-learn's default penalty.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression

import jaxreg
from benchmarks.contest import Call, Contest, Judge, Peer, Place, Solve
from benchmarks.data import DataOptions, draw_labels
from benchmarks.peers import MAX_STEPS
from benchmarks.problem import Accuracy

ROWS, COLUMNS, STORED_PER_ROW = 200_000, 50_000, 50
SOLVERS: dict[str, dict[str, Any]] = {
    "newton-cg": {"solver": "newton-cg"},
    "liblinear": {"solver": "liblinear"},
    "liblinear dual": {"solver": "liblinear", "dual": True},
    "lbfgs": {"solver": "lbfgs"},
    "sag": {"solver": "sag"},
}

Text = tuple[Any, np.ndarray]


def simulate_text(n: int, p: int, zipf: bool, options: DataOptions) -> Text:
    """Documents of about 50 distinct words: all alike, or as uneven as real text."""
    rng = np.random.default_rng(options.seed)
    if zipf:
        lengths = np.ceil(rng.lognormal(np.log(0.9 * STORED_PER_ROW), 0.8, n)).astype(int)
        shares = rng.permutation(1 / np.arange(1, p + 1))
        words = rng.choice(p, lengths.sum(), p=shares / shares.sum())
    else:
        lengths = rng.poisson(STORED_PER_ROW, n)
        words = rng.integers(0, p, lengths.sum())
    starts = np.r_[0, lengths.cumsum()].astype(np.int32)
    counts = sparse.csr_array((np.ones(len(words)), words.astype(np.int32), starts), (n, p))
    counts.sum_duplicates()
    X = sparse.csr_array(TfidfTransformer().fit_transform(counts)).sorted_indices()
    z = X @ rng.normal(size=(p, 1))
    y = draw_labels(rng, options.signal * (z - z.mean()) / z.std(), options.balance)
    order = y.argsort(kind="stable") if options.sort else np.arange(n)
    return X[order], y[order]


def _sklearn(solver: str, text: Text) -> Solve:
    def solve(tol: float) -> tuple[np.ndarray, float]:
        model = LogisticRegression(tol=tol, max_iter=MAX_STEPS, random_state=0, **SOLVERS[solver])
        model.fit(*text)
        return model.coef_[0], model.intercept_[0]

    return solve


@dataclass(frozen=True)
class SparseFit(Contest):
    zipf: bool

    def shape(self, options: DataOptions) -> tuple[int, int]:
        return max(round(ROWS * options.scale), 100), COLUMNS

    def describe(self, options: DataOptions) -> str:
        n, p = self.shape(options)
        return f"Sparse logistic, {n:,} x {p:,}, {'Zipf' if self.zipf else 'uniform'} words"

    def draw(self, options: DataOptions) -> Text:
        return simulate_text(*self.shape(options), self.zipf, options)

    def ours(self, text: Text, place: Place) -> Call:
        return lambda: tuple(jaxreg.fit_logistic(*text, l2=1 / len(text[1])).params)

    def peers(self, data: Any) -> Sequence[Peer]:
        return [
            Peer(f"scikit-learn {solver}", partial(_sklearn, solver), threads=["1 BLAS thread"])
            for solver in SOLVERS
        ]

    def judge(self, text: Text, ours: Any) -> Judge:
        X, y = text

        def objective(coef: np.ndarray, intercept: Any) -> float:
            losses = np.logaddexp(0, (1 - 2 * y) * (X @ coef + intercept))
            return float(losses.sum() + coef @ coef / 2)

        with warnings.catch_warnings(action="ignore"):
            optimum = _sklearn("newton-cg", text)(1e-13)
        best, spread = objective(*optimum), np.sqrt(X.power(2).mean(0) - X.mean(0) ** 2)

        def accuracy(answer: Any) -> Accuracy:
            error, size = (np.abs(spread * x).max() for x in (answer[0] - optimum[0], optimum[0]))
            return Accuracy(abs(objective(*answer) / best - 1), error / size)

        return accuracy
