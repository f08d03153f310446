"""Lasso paths and cross-validation, beside scikit-learn, glum, skglm and R's glmnet."""

import shutil
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import jaxreg
from benchmarks import report, timing
from benchmarks.contest import Cells, Suite, cells, race
from benchmarks.data import DataOptions, Simulation
from benchmarks.measure import say
from benchmarks.problem import Problem
from benchmarks.tuning import REQUIRED_GAP

# From a tolerance to the path, of shape (penalties, p + 1) with the intercepts last.
Solve = Callable[[float], np.ndarray]

FOLDS = 5
# A peer is given up once a run that is still too inaccurate takes this many times jaxreg's.
PATIENCE = 4

LEGEND = f"""\
A path has 100 penalties, falling by 1,000 from the first coefficient's entry. Accuracy is the worst
relative gap in the objective along it, against a tightly solved path that meets the optimality
conditions. Each peer has the loosest power of ten as its tolerance that leaves a gap of
{REQUIRED_GAP:.0e}. ">" marks one that was still short of that after {PATIENCE} times jaxreg's time;
a peer that slow shows one run.
Cross-validation scores 10 values of `l2` on the same {FOLDS} folds and refits; its gap is that of
the fits to the first fold's complement."""

_GLMNET = """
suppressMessages(library(glmnet))
shape <- as.integer(commandArgs(TRUE)[1:3]); family <- commandArgs(TRUE)[4]
X <- matrix(readBin("X", "double", prod(shape[1:2])), shape[1])
y <- readBin("y", "double", shape[1]); grid <- readBin("grid", "double", shape[3])
input <- file("stdin", "r")
while (length(line <- readLines(input, 1))) {
  fit <- glmnet(X, y, family, lambda = grid, standardize = FALSE,
                thresh = as.numeric(line), maxit = 1e8)
  writeBin(as.vector(rbind(as.matrix(fit$beta), fit$a0)), "path")
  cat("done\\n"); flush(stdout())
}
"""


def _sklearn(problem: Problem, grid: np.ndarray) -> Solve:
    from sklearn.linear_model import LogisticRegression, lasso_path

    X, y = problem.X, problem.y
    by_columns = np.asfortranarray(X)

    def linear(tol: float) -> np.ndarray:
        # The simulated columns are centred already.
        coef = lasso_path(by_columns, y - y.mean(), alphas=grid, tol=tol, max_iter=10**5)[1]
        return np.column_stack([coef.T, np.full(len(grid), y.mean())])

    def logistic(tol: float) -> np.ndarray:
        model, rows = LogisticRegression(l1_ratio=1, solver="saga", tol=tol, warm_start=True), []
        for l1 in grid:
            model.set_params(C=1 / (l1 * len(y))).fit(X, y)
            rows.append(np.append(model.coef_, model.intercept_))
        return np.array(rows)

    return linear if problem.model == "linear" else logistic


def _glum(problem: Problem, grid: np.ndarray) -> Solve:
    from glum import GeneralizedLinearRegressor

    X, family = np.asfortranarray(problem.X), "normal" if problem.model == "linear" else "binomial"

    def solve(tol: float) -> np.ndarray:
        options = {"alpha": list(grid), "alpha_search": True, "l1_ratio": 1, "gradient_tol": tol}
        model = GeneralizedLinearRegressor(family=family, **options).fit(X, problem.y)
        return np.column_stack([model.coef_path_, model.intercept_path_])

    return solve


def _skglm(problem: Problem, grid: np.ndarray) -> Solve:
    from skglm import Lasso, SparseLogisticRegression

    X, estimator = np.asfortranarray(problem.X), Lasso
    if problem.model == "logistic":
        estimator = SparseLogisticRegression

    def solve(tol: float, grid: np.ndarray = grid) -> np.ndarray:
        model, rows = estimator(tol=tol, warm_start=True), []
        for l1 in grid:
            model.set_params(alpha=l1).fit(X, problem.y)
            rows.append(np.append(model.coef_, model.intercept_))
        return np.array(rows)

    solve(1e-2, grid[:3])  # It compiles on first use.
    return solve


@contextmanager
def _glmnet(problem: Problem, grid: np.ndarray) -> Iterator[Solve | None]:
    """An R process that holds the data and fits on request, or None without R and glmnet."""
    check = ["Rscript", "-e", "library(glmnet)"]
    if not shutil.which("Rscript") or subprocess.run(check, capture_output=True).returncode:
        yield None
        return
    with tempfile.TemporaryDirectory() as name:
        folder, family = Path(name), "gaussian" if problem.model == "linear" else "binomial"
        for file, values in {"X": problem.X.T, "y": problem.y, "grid": grid}.items():
            values.astype(float).tofile(folder / file)
        (folder / "serve.R").write_text(_GLMNET)
        command = ["Rscript", "serve.R", *map(str, (*problem.X.shape, len(grid))), family]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=folder, text=True, **pipes) as process:

            def solve(tol: float) -> np.ndarray:
                # Its threshold is on the square of a step.
                print(tol**2, file=process.stdin, flush=True)
                process.stdout.readline()
                return np.fromfile(folder / "path").reshape(len(grid), -1)

            solve(1.0)  # It loads on first use.
            yield solve


def _objectives(problem: Problem, l1: np.ndarray, l2: np.ndarray, path: np.ndarray) -> np.ndarray:
    coef, y = path[:, :-1], problem.y[:, None]
    z = problem.X @ coef.T + path[:, -1]
    losses = (z - y) ** 2 / 2 if problem.model == "linear" else np.logaddexp(0, (1 - 2 * y) * z)
    return losses.mean(0) + l1 * np.abs(coef).sum(1) + l2 / 2 * (coef**2).sum(1)


def _judge(problem: Problem, l1: np.ndarray, l2: np.ndarray) -> Callable[[np.ndarray], float]:
    """A path's worst gap. The optimum is jaxreg's, but NumPy confirms that it is one."""
    best = _stacked(jaxreg.fit_path(problem.X, problem.y, problem.model, l1, l2, tol=1e-10))
    coef, z = best[:, :-1], problem.X @ best[:, :-1].T + best[:, -1]
    residuals = (z if problem.model == "linear" else special.expit(z)) - problem.y[:, None]
    slopes = residuals.T @ problem.X / problem.rows + l2[:, None] * coef
    excess = np.where(
        coef, np.abs(slopes + l1[:, None] * np.sign(coef)), np.abs(slopes) - l1[:, None]
    )
    if max(excess.max(), np.abs(residuals.mean(0)).max()) > 1e-8:
        raise AssertionError("The reference path is not optimal.")
    least = _objectives(problem, l1, l2, best)
    return lambda path: float(np.abs(_objectives(problem, l1, l2, path) / least - 1).max())


def _stacked(path: jaxreg.Fit) -> np.ndarray:
    return np.column_stack([path.coef, path.intercept])


def _contest(
    label: str,
    goal: float,
    ours: Callable[[], np.ndarray],
    peers: dict[str, Solve | None],
    gap: Callable[[np.ndarray], float],
    rounds: int,
) -> Cells:
    """Tighten each peer's tolerance until it is accurate, then race the fastest of them."""
    first_call, gap_of_ours = timing.once(ours), gap(ours())
    patience = max(PATIENCE * timing.sample(ours), 2)
    trials = {name: _tighten(name, solve, gap, patience) for name, solve in peers.items() if solve}
    peer = min(trials, key=lambda name: trials[name].seconds)
    best = trials[peer]
    rival = {peer: best.call} if best.is_accurate and best.seconds <= patience else {}
    seconds = {peer: best.seconds} | race({"jaxreg": ours, **rival}, rounds)
    row = cells(label, seconds, goal, first_call, f"{gap_of_ours:.0e}, {best.gap:.0e}")
    if not best.is_accurate:
        row |= {column: f">{row[column]}" for column in ("Its time", "Ratio")}
    others = [f"{name} {trials.get(name, 'not installed')}" for name in peers if name != peer]
    return row | {"Other peers": "; ".join(others)}


class _Trial(NamedTuple):
    call: timing.Call
    seconds: float
    gap: float

    @property
    def is_accurate(self) -> bool:
        return self.gap <= REQUIRED_GAP

    def __str__(self) -> str:
        return ("" if self.is_accurate else ">") + report.duration(self.seconds)


def _tighten(
    name: str, solve: Solve, gap: Callable[[np.ndarray], float], patience: float
) -> _Trial:
    for tol in 10.0 ** -np.arange(2, 13):
        start = time.perf_counter()
        path = solve(tol)
        trial = _Trial(partial(solve, tol), time.perf_counter() - start, gap(path))
        say(f"  {name}: tolerance {tol:g} leaves a gap of {trial.gap:.1e} in {trial}")
        if trial.is_accurate or trial.seconds > patience:
            break
    return trial


@dataclass(frozen=True)
class LassoPath:
    title: str
    data: Simulation
    goal: float = 3

    def describe(self, options: DataOptions) -> str:
        return f"{self.title}, {self.data.describe(options)}"

    def run(self, options: DataOptions, rounds: int) -> Iterator[Cells]:
        problem = self.data.draw(options)
        top = np.abs((problem.y - problem.y.mean()) @ problem.X).max() / problem.rows
        grid = top * np.geomspace(1, 1e-3, 100)
        with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
            X, y = jnp.asarray(problem.X), jnp.asarray(problem.y)
            first_call = timing.once(lambda: jaxreg.fit_path(X, y, problem.model, grid))
            with _glmnet(problem, grid) as glmnet:
                peers = {"skglm": _skglm(problem, grid), "scikit-learn": _sklearn(problem, grid)}
                peers |= {"glmnet": glmnet, "glum": _glum(problem, grid)}
                row = _contest(
                    self.describe(options),
                    self.goal,
                    lambda: _stacked(jaxreg.fit_path(X, y, problem.model, grid)),
                    peers,
                    _judge(problem, grid, 0 * grid),
                    rounds,
                )
        yield row | {"First call": report.duration(first_call)}


@dataclass(frozen=True)
class CrossValidation:
    data: Simulation
    goal: float = 3

    def describe(self, options: DataOptions) -> str:
        return f"Logistic cross-validation, {self.data.describe(options)}"

    def run(self, options: DataOptions, rounds: int) -> Iterator[Cells]:
        from sklearn.linear_model import LogisticRegressionCV
        from sklearn.model_selection import PredefinedSplit

        problem, grid = self.data.draw(options), np.geomspace(1, 1e-5, 10)
        folds = np.arange(problem.rows) % FOLDS
        training = Problem("logistic", problem.X[folds != 0], problem.y[folds != 0])

        def sklearn(solver: str, tol: float) -> np.ndarray:
            settings = {"cv": PredefinedSplit(folds), "scoring": "neg_log_loss", "max_iter": 5000}
            model = LogisticRegressionCV(
                Cs=1 / (grid * training.rows), solver=solver, tol=tol, **settings
            )
            return model.fit(problem.X, problem.y).coefs_paths_[1][0]

        with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
            X, y = jnp.asarray(problem.X), jnp.asarray(problem.y)
            gap = _judge(training, 0 * grid, grid)
            # Cross-validation keeps no fold's fits, so one path is made again to be judged.
            judged = _stacked(jaxreg.fit_path(X, y, "logistic", l2=grid, weights=folds != 0))

            def ours() -> np.ndarray:
                timing.wait_for(jaxreg.cross_validate(None, X, y, "logistic", l2=grid, folds=folds))
                return judged

            solvers = ("newton-cholesky", "lbfgs", "newton-cg")
            peers = {f"scikit-learn {solver}": partial(sklearn, solver) for solver in solvers}
            row = _contest(self.describe(options), self.goal, ours, peers, gap, rounds)
        yield row


SUITE = Suite(
    "Paths and cross-validation",
    {
        "lasso": LassoPath("Lasso path", Simulation("linear", 20_000, 300)),
        "logistic_lasso": LassoPath("Logistic lasso path", Simulation("logistic", 20_000, 300)),
        "cv": CrossValidation(Simulation("logistic", 20_000, 100)),
    },
    LEGEND,
)
