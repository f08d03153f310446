"""Text classification: a ridge logistic regression on simulated tf-idf features."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

import jaxreg
from benchmarks import timing
from benchmarks.contest import Cells, Suite, cells, race
from benchmarks.data import DataOptions, draw_labels
from benchmarks.measure import say
from benchmarks.peers import MAX_STEPS
from benchmarks.problem import Accuracy
from benchmarks.tuning import REQUIRED_GAP, Tuned, loosest_tolerance

ROWS, COLUMNS, STORED_PER_ROW = 200_000, 50_000, 50
# The likeliest winner comes first, so that the search can give up early on the others.
SOLVERS: dict[str, dict[str, Any]] = {
    "newton-cg": {"solver": "newton-cg"},
    "liblinear": {"solver": "liblinear"},
    "liblinear dual": {"solver": "liblinear", "dual": True},
    "lbfgs": {"solver": "lbfgs"},
    "sag": {"solver": "sag"},
}
LEGEND = (
    "Both libraries get a SciPy CSR matrix, and scikit-learn's default penalty. The peer is the "
    f"fastest of its {', '.join(SOLVERS)}, with one BLAS thread, at the loosest tolerance that "
    f"brings the objective within {REQUIRED_GAP:g}. jaxreg runs at its default tolerance, and "
    "again at the loosest one by the same rule. Accuracy is the largest error of a standardised "
    "coefficient, relative to the largest of them."
)

Solution = tuple[np.ndarray, Any]
Solve = Callable[[Any], Solution]


def simulate_text(n: int, p: int, zipf: bool, options: DataOptions) -> tuple[Any, np.ndarray]:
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


def _ours(X: Any, y: np.ndarray, tol: float | None) -> Solution:
    fit = jaxreg.fit_logistic(X, y, l2=1 / len(y), tol=tol)
    return np.asarray(fit.coef), fit.intercept


def _theirs(X: Any, y: np.ndarray, solver: str, tol: float) -> Solution:
    model = LogisticRegression(tol=tol, max_iter=MAX_STEPS, random_state=0, **SOLVERS[solver])
    with threadpool_limits(1, "blas"), warnings.catch_warnings(action="ignore"):
        model.fit(X, y)
    return model.coef_[0], model.intercept_[0]


def _judge(X: Any, y: np.ndarray) -> Callable[[Solution], Accuracy]:
    def objective(coef: np.ndarray, intercept: Any) -> float:
        losses = np.logaddexp(0, (1 - 2 * y) * (X @ coef + intercept))
        return float(losses.sum() + coef @ coef / 2)

    optimum = _theirs(X, y, "newton-cg", 1e-13)
    best, spread = objective(*optimum), np.sqrt(X.power(2).mean(0) - X.mean(0) ** 2)

    def accuracy(solution: Solution) -> Accuracy:
        error, largest = (np.abs(spread * x).max() for x in (solution[0] - optimum[0], optimum[0]))
        return Accuracy(abs(objective(*solution) / best - 1), error / largest)

    return accuracy


def _tune(solve: Solve, judge: Callable[[Solution], Accuracy], to_beat: float) -> Tuned | None:
    """None for a solver that never arrives, or has not arrived by the time to beat."""
    seconds: dict[float, float] = {}

    def accuracy_at(tol: float) -> Accuracy:
        solutions: list[Solution] = []
        seconds[tol] = timing.once(lambda: solutions.append(solve(tol)))
        accuracy = judge(solutions[0])
        if accuracy.gap > REQUIRED_GAP and seconds[tol] > to_beat:
            raise TimeoutError
        return accuracy

    try:
        tuned = loosest_tolerance(accuracy_at)
    except TimeoutError:
        return None
    tuned.seconds = seconds[tuned.tol or 1.0]
    return tuned if tuned.accurate else None


@dataclass(frozen=True)
class TextWorkload:
    zipf: bool
    goal: float = 2

    def shape(self, options: DataOptions) -> tuple[int, int]:
        return max(round(ROWS * options.scale), 100), COLUMNS

    def describe(self, options: DataOptions) -> str:
        n, p = self.shape(options)
        return f"Sparse logistic, {n:,} x {p:,}, {'Zipf' if self.zipf else 'uniform'} words"

    def run(self, options: DataOptions, rounds: int) -> Iterator[Cells]:
        X, y = simulate_text(*self.shape(options), self.zipf, options)
        ours, judge = partial(_ours, X, y), _judge(X, y)
        first_call = timing.once(partial(ours, None))
        peers: dict[str, partial[Solution]] = {}
        to_beat = np.inf
        for solver in SOLVERS:
            tuned = _tune(partial(_theirs, X, y, solver), judge, to_beat)
            say(f"  {solver}: {tuned or 'too slow'}")
            if tuned and tuned.seconds and tuned.seconds < to_beat:
                peers[f"scikit-learn {solver}"] = partial(_theirs, X, y, solver, tuned.tol)
                to_beat = min(to_beat, 1.5 * tuned.seconds)

        matched = loosest_tolerance(lambda tol: judge(ours(tol))).tol
        tolerances = {"default tolerance": None, "matched tolerance": matched}
        seconds = race({k: partial(ours, tol) for k, tol in tolerances.items()} | peers, rounds)
        fastest = min(peers, key=seconds.__getitem__)
        for name, tol in tolerances.items():
            errors = ", ".join(f"{judge(s).error:.0e}" for s in (ours(tol), peers[fastest]()))
            times = {"jaxreg": seconds[name], fastest: seconds[fastest]}
            yield cells(f"{self.describe(options)}, {name}", times, self.goal, first_call, errors)


SUITE = Suite(
    "Sparse features",
    {"sparse": TextWorkload(zipf=False), "sparse_zipf": TextWorkload(zipf=True)},
    LEGEND,
)
