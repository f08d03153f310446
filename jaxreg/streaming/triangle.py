"""A triangular factor of all the rows, which is everything that least squares needs of them."""

import itertools
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.backend import linalg, xp
from jaxreg.design.block import Block
from jaxreg.design.sums import gram
from jaxreg.solvers.whitening import find_aliased, rank_cutoff

Matrix = Float[np.ndarray, "rows columns"]

# Short runs stay in the cache, and keep LAPACK from starting threads that cost more than they save.
_RUN, _FAN_IN = 1024, 32
# A generous bound on each column's relative error in the factor.
_ROUNDING = 32 * np.finfo(float).eps
# A Gram matrix is several times quicker to factorise than many rows, but squares their condition.
_MIN_ROWS_PER_COLUMN, _MAX_INFLATION = 4, 1e4
# Rows wait until there are this many, as each factorisation must also redo the earlier factor.
_MAX_ROWS_PER_COLUMN = 3
_SMALLEST_SQUARE = np.finfo(float).tiny / np.finfo(float).eps ** 2


class Triangle:
    """R, for which R'R is the weighted Gram matrix of `[1, columns - origin]`, in float64.

    With an intercept the origin follows the running mean, so no digits go to a column's level.
    """

    def __init__(self, num_columns: int, intercept: bool) -> None:
        self.origin, self.intercept, self._weight = np.zeros(num_columns), intercept, 0.0
        # Factors of ever larger runs of rows, by level. One running factor would gather rounding.
        self._parts: dict[int, Matrix] = {}
        self._num_runs, self._needs_centring = 0, False
        # By how much the Gram matrices that were used can magnify their rounding.
        self.inflation = 0.0
        # Whether every value so far is shown to be finite, by the means.
        self.is_finite = True

    def absorb(self, X: Matrix, y: np.ndarray, weights: Float[np.ndarray, " rows"]) -> None:
        """Add rows, whose columns are those of X and then of y."""
        X, y, weights = (part.astype(float, copy=False) for part in (X, y, weights))
        y, is_tall = (
            y if y.ndim == 2 else y[:, None],
            len(X) >= _MIN_ROWS_PER_COLUMN * len(self.origin),
        )
        if is_tall and not self._needs_centring:
            # Columns near zero need no copy.
            products = _bordered_gram(X, y, weights)
            if (factor := self._factorise(products)) is not None:
                self._follow(products[0, 1:] / products[0, 0], products[0, 0])
                factor[0, 1:] -= factor[0, 0] * self.origin
                self._push(factor)
                return
            self._needs_centring = True

        shares = weights / weights.sum()
        self._follow(np.concatenate([_mean(X, shares), _mean(y, shares)]), weights.sum())
        runs, p = [slice(start, start + _RUN) for start in range(0, len(X), _RUN)], X.shape[1]

        def centred(run: slice) -> Matrix:
            rows = np.empty((len(weights[run]), len(self.origin) + 1))
            rows[:, 0] = 1
            np.subtract(X[run], self.origin[:p], out=rows[:, 1 : p + 1])
            np.subtract(y[run], self.origin[p:], out=rows[:, p + 1 :])
            rows *= np.sqrt(weights[run, None])
            return rows

        factor = self._factorise(sum(A.T @ A for A in map(centred, runs))) if is_tall else None
        for rows in map(centred, runs) if factor is None else [factor]:
            self._push(rows)

    def _follow(self, mean: np.ndarray, weight: float) -> None:
        """Move the origin to the running mean, given that of some new rows."""
        self.is_finite &= bool(np.isfinite(mean).all())
        if self.intercept:
            self._weight += weight
            origin = self.origin + (mean - self.origin) * (weight / self._weight)
            for part in self._parts.values():
                part[:, 1:] -= part[:, :1] * (origin - self.origin)
            self.origin = origin

    def _factorise(self, products: Any) -> Matrix | None:
        """The Cholesky factor of a Gram matrix, if the columns' variance inflation is slight."""
        squares = products.diagonal()
        inflation = float(squares @ (linalg.cholesky_inverse(products) ** 2).sum(1))
        if not (inflation < _MAX_INFLATION and squares.min() >= _SMALLEST_SQUARE):
            return None
        self.inflation = max(self.inflation, inflation)
        return np.array(linalg.cholesky(products).T)

    def _push(self, rows: Matrix) -> None:
        """Add a run to the lowest level, and carry full levels upwards as a counter does."""
        self._num_runs += 1
        for level in itertools.count():
            rows = np.concatenate([self._parts.pop(level, rows[:0]), rows])
            if len(rows) > _MAX_ROWS_PER_COLUMN * rows.shape[1]:
                rows = _triangle(rows)
            if self._num_runs % _FAN_IN ** (level + 1):
                self._parts[level] = rows
                return

    def equivalent_rows(self) -> Matrix:
        """A few rows with the same means and covariances as `columns - origin`."""
        R = _triangle(np.concatenate([*self._parts.values()]))
        mean, spread = R[0, 1:] / R[0, 0], R[1:, 1:] / R[0, 0]
        rows: Matrix = mean + np.sqrt(len(spread)) * np.concatenate([spread, -spread])
        return rows

    def aliased(self, is_free: Bool[np.ndarray, " p"], dtype: np.dtype, is_refined: bool) -> Any:
        """Which of the first p columns repeat earlier free ones, to within `dtype`'s rounding."""
        rows, centre = self.equivalent_rows()[:, : len(is_free)], self.origin[: len(is_free)]
        factor = np.ldexp(is_free, -np.frexp(np.abs(rows).max(0) + np.abs(centre))[1], dtype=float)
        first = int(self.intercept)
        Z = xp.pad(rows * factor, ((0, 0), (first, 0)), constant_values=1).astype(dtype)
        origin, ones = xp.pad(centre * factor, (first, 0)).astype(dtype), xp.ones(len(Z), Z)
        aliased, certain = find_aliased(Block(Z, ones, ones, None), origin, is_refined)
        return (aliased & certain)[first:] & is_free

    def is_lost_in_float32(self, p: int) -> Any:
        """Which of the first p columns vary, but in their last digits alone, as timestamps do."""
        spread = self.equivalent_rows()[:, :p].std(0)
        rounding = 2 * rank_cutoff(xp.zeros((), spread, np.float32)) * abs(self.origin[:p])
        return (spread > 1e-6 * rounding) & (spread < rounding)


def _bordered_gram(X: Any, y: Matrix, weights: Any) -> Matrix:
    """The weighted Gram matrix of `[1, X, y]`."""
    p, border = X.shape[1], np.concatenate([np.ones((1, len(X))), y.T])
    weighted, at = border * weights, np.r_[0, p + 1 : p + len(border)]
    products = np.empty((p + len(border),) * 2)
    # BLAS copies X for a matrix product, which a row or two do not repay.
    across = weighted @ X if len(border) > 2 else np.stack([row @ X for row in weighted])
    inner = slice(1, p + 1)
    products[inner, inner], products[np.ix_(at, at)] = gram(X, weights), weighted @ border.T
    products[at, inner], products[inner, at] = across, across.T
    return products


def _mean(columns: Matrix, shares: np.ndarray) -> np.ndarray:
    """A constant must centre to exact zeros, or its rounding would be fitted."""
    mean: np.ndarray = shares @ columns
    suspects = np.flatnonzero(abs(mean - columns[0]) <= 1e-9 * abs(mean))
    constant = suspects[(columns[:, suspects] == columns[0, suspects]).all(0)]
    mean[constant] = columns[0, constant]
    return mean


def _triangle(rows: Any) -> Matrix:
    """The square R of a QR factorisation."""
    R = linalg.qr_triangle(rows)
    return np.pad(R, ((0, R.shape[1] - len(R)), (0, 0)))


def is_accurate(
    X: Matrix, residuals: Matrix, coef: Matrix, l2: np.ndarray, tol: float, inflation: float
) -> bool:
    """Whether the rounding in equivalent rows is too small to move their solution by `tol`."""
    active = (coef != 0).any(1)
    if not active.any():
        return True
    stacked = np.concatenate([X / np.sqrt(len(X)), np.diag(np.sqrt(l2))])[:, active]
    scale = np.abs(stacked).max(0)
    R: Any = _triangle(stacked / scale)
    if not (abs(R.diagonal()) > 0).all():
        return False
    inverse = linalg.solve_lower(R.T, xp.eye(len(R), R))
    size, reach = np.abs(coef[active] * scale[:, None]).max(0), np.linalg.norm(inverse)
    noise = np.abs(residuals).max(0) / np.sqrt(len(X))
    error = _ROUNDING * reach * (size + max(reach, inflation) * noise)
    return bool(np.all(error <= tol * size))
