"""The data: correlated features with responses drawn from the model, and a few real sets."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from jaxtyping import Float
from scipy import optimize, special
from sklearn import datasets
from statsmodels.datasets import fair, randhie

from benchmarks.problem import Model, Problem

LEVELS = 20


@dataclass(frozen=True)
class DataOptions:
    """The ways to vary every workload's data."""

    seed: int = 0
    scale: float = 1.0
    """Multiplies the number of rows or, for a batch, the number of fits. Small data stay."""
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
    columns: Literal["standardised", "unscaled", "one-hot", "float32"] = "standardised"
    balance: float | None = field(default=None, kw_only=True)
    factors: int = field(default=5, kw_only=True)
    """How many the features share. The fewer, the more correlated the features are."""
    support: int | None = field(default=None, kw_only=True)
    """How many features have an effect, if not all."""

    def shape(self, options: DataOptions) -> tuple[int, ...]:
        if self.fits is None:
            # Fewer rows than this could be separated.
            fewest = min(self.rows, max(1000, 20 * self.features))
            return max(round(self.rows * options.scale), fewest), self.features
        return max(round(self.fits * options.scale), 1), self.rows, self.features

    def describe(self, options: DataOptions) -> str:
        *fits, n, p = self.shape(options)
        parts = ["".join(f"{count:,} fits of " for count in fits) + f"{n:,} x {p:,}"]
        parts += [f"{self.classes} classes"] if self.classes > 2 else []
        parts += [self.columns] if self.columns != "standardised" else []
        parts += [f"{self.balance:.1%} positive"] if self.balance else []
        parts += [f"{self.support} effects"] if self.support else []
        parts += [f"l2 {self.l2:g}"] if self.l2 else []
        return ", ".join(parts)

    def draw(self, options: DataOptions) -> Problem:
        rng = np.random.default_rng(options.seed)
        *fits, n, p = shape = self.shape(options)
        X = rng.normal(size=(*fits, n, self.factors)) @ rng.normal(size=(*fits, self.factors, p))
        X += rng.normal(size=shape)
        X -= X.mean(-2, keepdims=True)
        X /= X.std(-2, keepdims=True)
        if self.columns == "one-hot":
            X = _dummies(rng, n, p)

        columns = self.classes if self.classes > 2 else 1
        coef = rng.normal(size=(*fits, p, columns))
        coef[..., self.support or p :, :] = 0
        z = X @ coef
        z = options.signal * (z - z.mean(-2, keepdims=True)) / z.std(-2, keepdims=True)
        if self.model == "linear":
            y = z[..., 0] + rng.normal(size=(*fits, n))
        else:
            y = draw_labels(rng, z, options.balance or self.balance)
        if options.sort:
            order = y.argsort(-1, kind="stable")
            X, y = np.take_along_axis(X, order[..., None], -2), np.take_along_axis(y, order, -1)
        if self.columns == "unscaled":
            X = (X + rng.uniform(0, 20, p)) * 10 ** rng.uniform(-2, 4, p)
        if self.columns == "float32":
            X, y = X.astype(np.float32), y.astype(np.float32) if columns == 1 else y
        return Problem(self.model, X, y, self.l2, columns)


def _dummies(rng: np.random.Generator, n: int, p: int) -> np.ndarray:
    """Factors with `LEVELS` dummies each, whose levels grow rarer as words do."""
    shares = 1 / np.arange(1, LEVELS + 2)
    codes = rng.choice(LEVELS + 1, (n, -(-p // LEVELS)), p=shares / shares.sum())
    return (codes[..., None] == np.arange(1, LEVELS + 1)).reshape(n, -1)[:, :p].astype(float)


@dataclass(frozen=True)
class Real:
    """A data set that ships with scikit-learn or statsmodels, with its columns as they come."""

    model: Model
    name: Literal["breast cancer", "digits", "diabetes", "Fair's affairs", "RAND health"]
    l2: float = 0.0

    def describe(self, options: DataOptions) -> str:
        n, p = self.draw(options).X.shape
        return f"{self.name}, {n:,} x {p}" + (f", l2 {self.l2:g}" if self.l2 else "")

    def draw(self, options: DataOptions) -> Problem:
        X, y = (np.ascontiguousarray(part, float) for part in self._load())
        if self.model == "softmax":
            return Problem(self.model, X, y.astype(int), self.l2, int(y.max()) + 1)
        return Problem(self.model, X, y if self.model == "linear" else 1.0 * (y > 0), self.l2)

    def _load(self) -> tuple[np.ndarray, np.ndarray]:
        if module := {"Fair's affairs": fair, "RAND health": randhie}.get(self.name):
            data = module.load_pandas()
            return data.exog, data.endog
        options = {"scaled": False} if self.name == "diabetes" else {}
        load = getattr(datasets, "load_" + self.name.replace(" ", "_"))
        return load(return_X_y=True, **options)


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
