"""Simulated data: standardised, correlated features, and responses drawn from the model."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy import optimize, special

from benchmarks.problem import Model, Problem

FACTORS = 5


@dataclass(frozen=True)
class DataOptions:
    """The ways to vary every workload's data."""

    seed: int = 0
    scale: float = 1.0
    """Multiplies the number of rows or, for a batch, the number of fits."""
    signal: float = 2.0
    """The standard deviation of the true linear predictor."""
    balance: float | None = None
    """The expected share of the last class. By default the true intercepts are 0."""
    sort: bool = False
    """Whether the rows are ordered by their response."""


@dataclass(frozen=True)
class Simulation:
    """The model and the size of one workload's data."""

    model: Model
    rows: int
    features: int
    l2: float = 0.0
    classes: int = 2
    fits: int | None = None

    def shape(self, options: DataOptions) -> tuple[int, ...]:
        if self.fits is None:
            return max(round(self.rows * options.scale), 2 * self.features), self.features
        return max(round(self.fits * options.scale), 1), self.rows, self.features

    def describe(self, options: DataOptions) -> str:
        *fits, n, p = self.shape(options)
        parts = ["".join(f"{count:,} fits of " for count in fits) + f"{n:,} x {p}"]
        parts += [f"{self.classes} classes"] if self.classes > 2 else []
        parts += [f"l2 {self.l2:g}"] if self.l2 else []
        return ", ".join(parts)

    def draw(self, options: DataOptions) -> Problem:
        rng = np.random.default_rng(options.seed)
        *fits, n, p = shape = self.shape(options)
        X = rng.normal(size=(*fits, n, FACTORS)) @ rng.normal(size=(*fits, FACTORS, p))
        X += rng.normal(size=shape)
        X -= X.mean(-2, keepdims=True)
        X /= X.std(-2, keepdims=True)

        columns = self.classes if self.classes > 2 else 1
        z = X @ rng.normal(size=(*fits, p, columns))
        z *= options.signal / z.std(-2, keepdims=True)
        if self.model == "linear":
            y = z[..., 0] + rng.normal(size=(*fits, n))
        else:
            y = draw_labels(rng, z, options.balance)
        if options.sort:
            order = y.argsort(-1, kind="stable")
            X, y = np.take_along_axis(X, order[..., None], -2), np.take_along_axis(y, order, -1)
        return Problem(self.model, X, y, self.l2, columns)


def draw_labels(
    rng: np.random.Generator, z: Float[np.ndarray, "*fits n K"], balance: float | None
) -> np.ndarray:
    binary = z.shape[-1] == 1
    if binary:
        z = np.concatenate([np.zeros_like(z), z], axis=-1)
    if balance is not None:
        odds = z[..., -1] - special.logsumexp(z[..., :-1], axis=-1)
        z[..., -1] += optimize.brentq(lambda b: special.expit(odds + b).mean() - balance, -1e3, 1e3)
    # The largest logit after adding Gumbel noise is a draw from the softmax.
    y = (z + rng.gumbel(size=z.shape)).argmax(-1)
    return np.asarray(y, dtype=float if binary else int)
