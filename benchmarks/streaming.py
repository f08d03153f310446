"""Fits of more rows than memory need hold, which are generated afresh on every pass.

The peer sums the gradient and Hessian batch by batch, and checks nothing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import special

import jaxreg
from benchmarks.contest import Call, Contest, Peer, Place, Solve
from benchmarks.data import DataOptions

BATCH_ROWS = 50_000


@dataclass
class Generated:
    """Correlated features in batches."""

    model: Literal["linear", "logistic"]
    rows: int
    features: int
    options: DataOptions

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        rng = np.random.default_rng(self.options.seed)
        coef = rng.normal(size=self.features)
        coef *= self.options.signal / np.sqrt((coef @ coef + coef.sum() ** 2) / 12)
        for start in range(0, self.rows, BATCH_ROWS):
            n = min(BATCH_ROWS, self.rows - start)
            X = rng.random((n, self.features))
            X -= rng.random((n, 1))
            z = X @ coef
            yield X, z + rng.normal(size=n) if self.model == "linear" else z > rng.logistic(size=n)


def newton(batches: Generated) -> np.ndarray:
    """The coefficients, by the loop that one would write by hand."""
    theta, is_linear = np.zeros(batches.features + 1), batches.model == "linear"
    for _ in range(50):
        gradient, hessian = np.zeros_like(theta), np.zeros((len(theta),) * 2)
        for X, y in batches:
            Z = np.column_stack([np.ones(len(X)), X])
            mean = Z @ theta if is_linear else special.expit(Z @ theta)
            gradient += (mean - y) @ Z
            if not is_linear:
                Z *= np.sqrt(mean * (1 - mean))[:, None]
            hessian += Z.T @ Z
        step = np.linalg.solve(hessian, gradient)
        theta -= step
        # What a step leaves undone is about its square.
        if is_linear or np.abs(step).max() <= 1e-3 * np.abs(theta).max():
            return theta[1:]
    raise RuntimeError("Newton's method did not converge.")


def _by_hand(batches: Generated) -> Solve:
    return lambda _: newton(batches)


@dataclass(frozen=True)
class Streaming(Contest):
    model: Literal["linear", "logistic"]
    rows: int = 20_000_000
    features: int = 50

    shown = "difference"

    def draw(self, options: DataOptions) -> Generated:
        rows = max(round(self.rows * options.scale), 20 * self.features)
        return Generated(self.model, rows, self.features, options)

    def describe(self, options: DataOptions) -> str:
        return f"Streamed {self.model}, {self.draw(options).rows:,} x {self.features}"

    def ours(self, batches: Generated, place: Place) -> Call:
        return lambda: jaxreg.fit_batches(batches, batches.model).coef

    def peers(self, batches: Generated) -> Sequence[Peer]:
        return [Peer("Newton in NumPy", _by_hand, False, ["all threads"])]
