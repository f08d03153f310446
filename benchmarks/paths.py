"""Lasso paths and cross-validation, beside scikit-learn, glum, skglm and R's glmnet.

An answer is a path, of shape (penalties, p + 1) with the intercepts last.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from scipy import special
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, lasso_path
from sklearn.model_selection import PredefinedSplit

import jaxreg
from benchmarks import r
from benchmarks.contest import Call, Contest, Judge, Peer, Place, Solve
from benchmarks.data import DataOptions, Simulation
from benchmarks.problem import Accuracy, NoOptimumError, Problem

FOLDS, RIDGES = 5, np.geomspace(1, 1e-5, 10)


def _grid(problem: Problem) -> np.ndarray:
    """100 penalties, falling by 1,000 from the first coefficient's entry."""
    top = np.abs((problem.y - problem.y.mean()) @ problem.X).max() / problem.rows
    return top * np.geomspace(1, 1e-3, 100)


def _sklearn(problem: Problem) -> Solve:
    X, y, grid = problem.X, problem.y, _grid(problem)
    by_columns = np.asfortranarray(X)

    def linear(tol: float) -> np.ndarray:
        # The simulated columns are centred already.
        coef = lasso_path(by_columns, y - y.mean(), alphas=grid, tol=tol, max_iter=10**5)[1]
        return np.column_stack([coef.T, np.full(len(grid), y.mean())])

    def logistic(tol: float) -> np.ndarray:
        model = LogisticRegression(l1_ratio=1, solver="saga", tol=tol, warm_start=True)
        model.set_params(random_state=0)
        # While no coefficient moves, saga stops before its intercept has settled.
        rows = [np.append(np.zeros(X.shape[1]), special.logit(y.mean()))]
        for l1 in grid[1:]:
            model.set_params(alpha=l1 * len(y)).fit(X, y)
            rows.append(np.append(model.coef_, model.intercept_))
        return np.array(rows)

    return linear if problem.model == "linear" else logistic


def _glum(problem: Problem) -> Solve:
    from glum import GeneralizedLinearRegressor

    X, family = np.asfortranarray(problem.X), "normal" if problem.model == "linear" else "binomial"
    grid = _grid(problem)

    def solve(tol: float) -> np.ndarray:
        options = {"alpha": list(grid), "alpha_search": True, "l1_ratio": 1, "gradient_tol": tol}
        model = GeneralizedLinearRegressor(family=family, **options).fit(X, problem.y)
        return np.column_stack([model.coef_path_, model.intercept_path_])

    return solve


def _skglm(problem: Problem) -> Solve:
    from skglm import Lasso, SparseLogisticRegression

    X, grid, estimator = np.asfortranarray(problem.X), _grid(problem), Lasso
    if problem.model == "logistic":
        estimator = SparseLogisticRegression

    def solve(tol: float) -> np.ndarray:
        model, rows = estimator(tol=tol, warm_start=True), []
        for l1 in grid:
            model.set_params(alpha=l1).fit(X, problem.y)
            rows.append(np.append(model.coef_, model.intercept_))
        return np.array(rows)

    return solve


def _for_glmnet(problem: Problem) -> dict[str, np.ndarray]:
    return {"X": problem.X, "y": problem.y, "grid": _grid(problem)}


def _glmnet(model: str) -> Peer:
    family = "gaussian" if model == "linear" else "binomial"
    # Its threshold is on the square of a step.
    options = "lambda = grid, standardize = FALSE, thresh = tol^2, maxit = 1e8"
    call = f"with(glmnet(X, y, '{family}', {options}), rbind(as.matrix(beta), a0))"
    return r.peer("glmnet", _for_glmnet, call)


def _objectives(problem: Problem, l1: np.ndarray, l2: np.ndarray, path: np.ndarray) -> np.ndarray:
    coef, y = path[:, :-1], problem.y[:, None]
    z = problem.X @ coef.T + path[:, -1]
    losses = (z - y) ** 2 / 2 if problem.model == "linear" else np.logaddexp(0, (1 - 2 * y) * z)
    return losses.mean(0) + l1 * np.abs(coef).sum(1) + l2 / 2 * (coef**2).sum(1)


def _judge(problem: Problem, l1: np.ndarray, l2: np.ndarray) -> Judge:
    """A path's worst gap. The optimum is jaxreg's, but NumPy confirms that it is one."""
    best = _stacked(jaxreg.fit_path(problem.X, problem.y, problem.model, l1, l2, tol=1e-10))
    coef, z = best[:, :-1], problem.X @ best[:, :-1].T + best[:, -1]
    residuals = (z if problem.model == "linear" else special.expit(z)) - problem.y[:, None]
    slopes = residuals.T @ problem.X / problem.rows + l2[:, None] * coef
    excess = np.where(
        coef, np.abs(slopes + l1[:, None] * np.sign(coef)), np.abs(slopes) - l1[:, None]
    )
    if max(excess.max(), np.abs(residuals.mean(0)).max()) > 1e-8:
        raise NoOptimumError("The reference path is not optimal.")
    least = _objectives(problem, l1, l2, best)

    def accuracy(path: np.ndarray) -> Accuracy:
        gap = np.abs(_objectives(problem, l1, l2, path) / least - 1).max()
        return Accuracy(gap, np.abs(path - best).max() / np.abs(best).max())

    return accuracy


def _stacked(path: jaxreg.Fit) -> np.ndarray:
    return np.column_stack([path.coef, path.intercept])


@dataclass(frozen=True)
class LassoPath(Contest):
    data: Simulation

    patience = 10

    def describe(self, options: DataOptions) -> str:
        title = "Lasso path" if self.data.model == "linear" else "Logistic lasso path"
        return f"{title}, {self.data.describe(options)}"

    def draw(self, options: DataOptions) -> Problem:
        return self.data.draw(options)

    def ours(self, problem: Problem, place: Place) -> Call:
        (X, y), grid = place((problem.X, problem.y)), _grid(problem)
        return lambda: _stacked(jaxreg.fit_path(X, y, problem.model, grid))

    def peers(self, data: Any) -> Sequence[Peer]:
        peers = [Peer("scikit-learn", _sklearn), Peer("glum", _glum), _glmnet(self.data.model)]
        return [*peers, Peer("skglm", _skglm, compiles=True)]

    def judge(self, problem: Problem, ours: Any) -> Judge:
        grid = _grid(problem)
        judge = _judge(problem, grid, 0 * grid)
        return lambda path: judge(path.reshape(len(grid), -1))


@dataclass(frozen=True)
class CrossValidation(Contest):
    """Scores the ridges and refits. An answer is the path without the first fold."""

    data: Simulation

    def describe(self, options: DataOptions) -> str:
        return f"Logistic cross-validation, {self.data.describe(options)}"

    def draw(self, options: DataOptions) -> Problem:
        return self.data.draw(options)

    def ours(self, problem: Problem, place: Place) -> Call:
        (X, y), folds = place((problem.X, problem.y)), _folds(problem)

        def validate() -> Call:
            found = jaxreg.cross_validate(None, X, y, "logistic", l2=RIDGES, folds=folds)
            jax.block_until_ready(found)
            # It keeps no fold's fits, so one path is made again to be judged.
            path = partial(jaxreg.fit_path, X, y, "logistic", l2=RIDGES, weights=folds != 0)
            return lambda: _stacked(path())

        return validate

    def peers(self, data: Any) -> Sequence[Peer]:
        solvers = ("newton-cholesky", "newton-cg", "lbfgs")
        return [Peer(f"scikit-learn {name}", partial(_sklearn_cv, name)) for name in solvers]

    def judge(self, problem: Problem, ours: Any) -> Judge:
        kept = _folds(problem) != 0
        return _judge(Problem("logistic", problem.X[kept], problem.y[kept]), 0 * RIDGES, RIDGES)


def _folds(problem: Problem) -> np.ndarray:
    return np.arange(problem.rows) % FOLDS


def _sklearn_cv(solver: str, problem: Problem) -> Solve:
    folds = _folds(problem)
    alphas = RIDGES * np.count_nonzero(folds)
    settings = {"cv": PredefinedSplit(folds), "scoring": "neg_log_loss", "max_iter": 5000}

    def solve(tol: float) -> np.ndarray:
        model = LogisticRegressionCV(alphas=alphas, solver=solver, tol=tol, **settings)
        return model.fit(problem.X, problem.y).coefs_paths_[0, 0, :, 0]

    return solve
