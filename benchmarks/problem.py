"""A fitting problem, and the judge of its solutions: NumPy and SciPy only, never jaxreg."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special
from scipy.sparse.linalg import LinearOperator, cg

Model = Literal["linear", "logistic", "softmax", "one_vs_rest"]
# The intercepts are the last row. K is 1 for the linear and logistic models.
Theta = Float[np.ndarray, "*fits p+1 K"]
Logits = Float[np.ndarray, "*fits n K"]


class Accuracy(NamedTuple):
    """How far a solution is from the optimum. For a batch, how far its worst fit is."""

    gap: float
    """The objective's excess, relative to the optimal objective."""
    error: float
    """The largest error of a standardised coefficient, relative to the largest of them."""


class NoOptimumError(RuntimeError):
    """The simulated data cannot be benchmarked."""


@dataclass(frozen=True)
class Problem:
    """Minimise the mean loss plus ``l2 / 2 * |coef|^2``. Leading axes are separate fits."""

    model: Model
    X: Float[np.ndarray, "*fits n p"]
    y: Float[np.ndarray, "*fits n"]
    l2: float = 0.0
    columns: int = 1
    """K: the number of classes of a multiclass model, and otherwise 1."""

    @property
    def rows(self) -> int:
        return int(self.X.shape[-2])

    @property
    def targets(self) -> Logits:
        y = self.y[..., None]
        return y if self.columns == 1 else (y == np.arange(self.columns)).astype(float)

    def pack(self, coef: Any, intercept: Any) -> Theta:
        *fits, _, p = self.X.shape
        blocks = np.reshape(coef, (*fits, p, -1)), np.reshape(intercept, (*fits, 1, -1))
        return np.concatenate(blocks, axis=-2, dtype=float)

    def objective(self, theta: Theta) -> Float[np.ndarray, "*fits"]:
        z, targets = self._logits(theta), self.targets
        if self.model == "linear":
            loss = (z - targets) ** 2 / 2
        elif self.model == "softmax":
            loss = -targets * special.log_softmax(z, axis=-1)
        else:
            loss = np.logaddexp(0, (1 - 2 * targets) * z)
        penalty = self.l2 / 2 * (theta[..., :-1, :] ** 2).sum((-2, -1))
        return np.asarray(loss.sum((-2, -1)) / self.rows + penalty)

    def accuracy(self, theta: Theta, optimum: Theta) -> Accuracy:
        best = self.objective(optimum)
        gap = np.abs(self.objective(theta) - best) / best
        coef, exact = self._spread * theta[..., :-1, :], self._spread * optimum[..., :-1, :]
        error = np.abs(coef - exact).max((-2, -1)) / np.abs(exact).max((-2, -1))
        return Accuracy(float(gap.max()), float(error.max()))

    def solve(self, start: Theta | None = None) -> Theta:
        """The optimum, by damped Newton steps until one is below 1e-10. A start only saves time."""
        *fits, _, p = self.X.shape
        theta = np.zeros((*fits, p + 1, self.columns)) if start is None else np.nan_to_num(start)
        gram = self.X.mT.astype(float, copy=False) @ self.X / self.rows + self.l2 * np.eye(p)
        mean, one = self.X.mean(-2, float, keepdims=True), np.ones((*fits, 1, 1))
        whiten = np.linalg.inv(np.block([[gram, mean.mT], [mean, one]]))
        # On separated data the steps keep their size until, after about 30, the gradient is lost.
        for _ in range(22):
            step = self._newton_step(theta, whiten)
            if np.abs(step).max() < 1e-10:
                return np.asarray(theta - step)
            ceiling = self.objective(theta).sum() * (1 + 1e-12)
            while self.objective(theta - step).sum() > ceiling:
                step /= 2
            theta = theta - step
        raise NoOptimumError(
            "These data have no finite optimum: use more rows, more even classes or less signal."
        )

    @cached_property
    def _spread(self) -> Float[np.ndarray, "*fits p 1"]:
        return np.asarray(self.X.std(-2)[..., None])

    def _newton_step(self, theta: Theta, whiten: Float[np.ndarray, "*fits p+1 p+1"]) -> Theta:
        """Conjugate gradients, as the softmax Hessian is too large to form."""
        z = self._logits(theta)
        if self.model == "linear":
            mean = z
        else:
            mean = special.softmax(z, axis=-1) if self.model == "softmax" else special.expit(z)

        def curvature(v: Theta) -> Theta:
            dz = self._logits(v)
            if self.model == "softmax":
                dz = mean * (dz - (mean * dz).sum(-1, keepdims=True))
            elif self.model != "linear":
                dz = mean * (1 - mean) * dz
            return self._pull_back(dz, v)

        def operator(apply: Any) -> LinearOperator:
            shape = theta.size, theta.size
            return LinearOperator(shape, lambda v: apply(v.reshape(theta.shape)), dtype=float)

        gradient = self._pull_back(mean - self.targets, theta).ravel()
        hessian, inverse = operator(curvature), operator(whiten.__matmul__)
        step, _ = cg(hessian, gradient, M=inverse, rtol=1e-3, atol=1e-14, maxiter=200)
        return np.reshape(step, theta.shape)

    def _logits(self, theta: Theta) -> Logits:
        return np.asarray(self.X @ theta[..., :-1, :] + theta[..., -1:, :])

    def _pull_back(self, residual: Logits, theta: Theta) -> Theta:
        coef = (residual.mT @ self.X).mT / self.rows + self.l2 * theta[..., :-1, :]
        return self.pack(coef, residual.mean(-2))
