"""A triangular factor of all the rows, which is everything that least squares needs of them."""

import functools
import itertools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # which loads scipy.linalg on first use, and so keeps importing quick
from jaxtyping import Array, Bool, Float

from jaxreg.design.block import Block
from jaxreg.solvers.whitening import find_aliased

Matrix = Float[np.ndarray, "rows columns"]

# Short runs stay in the cache, and keep LAPACK from starting threads that cost more than they save.
_RUN, _PANEL, _FAN_IN = 1024, 8, 32
# A generous bound on each column's relative error in the factor.
_ROUNDING = 32 * np.finfo(float).eps
# A Gram matrix is several times quicker to factorise than many rows, but squares their condition.
_MIN_ROWS_PER_COLUMN, _MAX_INFLATION = 4, 1e4
_SMALLEST_SQUARE = np.finfo(float).tiny / np.finfo(float).eps ** 2


class Triangle:
    """R, for which R'R is the weighted Gram matrix of `[1, columns - origin]`, in float64.

    With an intercept the origin follows the running mean, so no digits go to a column's level.
    """

    def __init__(self, num_columns: int, intercept: bool) -> None:
        self.origin, self.intercept, self._weight = np.zeros(num_columns), intercept, 0.0
        # Factors of ever larger runs of rows, by level. One running factor would gather rounding.
        self._parts: dict[int, Matrix] = {}
        self._num_runs = 0
        # By how much the Gram matrices that were used can magnify their rounding.
        self.inflation = 0.0

    def absorb(self, columns: Matrix, weights: Float[np.ndarray, " rows"]) -> None:
        columns, weights = columns.astype(float, copy=False), weights.astype(float)
        if self.intercept:
            self._weight += weights.sum()
            mean = np.einsum("i,ij->j", weights / weights.sum(), columns)
            # A constant must centre to exact zeros, or its rounding would be fitted.
            mean = np.where((columns == columns[0]).all(0), columns[0], mean)
            origin = self.origin + (mean - self.origin) * (weights.sum() / self._weight)
            for R in self._parts.values():
                R[0, 1:] -= R[0, 0] * (origin - self.origin)
            self.origin = origin
        runs = [slice(start, start + _RUN) for start in range(0, len(columns), _RUN)]

        def prepared(run: slice) -> Matrix:
            rows = np.ones((len(weights[run]), len(self.origin) + 1))
            np.subtract(columns[run], self.origin, out=rows[:, 1:])
            rows *= np.sqrt(weights[run, None])
            return rows

        if len(columns) >= _MIN_ROWS_PER_COLUMN * len(self.origin):
            factor, inflation = _gram_factor(map(prepared, runs))
            if inflation < _MAX_INFLATION:
                self.inflation = max(self.inflation, inflation)
                self._push(factor)
                return
        for run in runs:
            self._push(prepared(run))

    def _push(self, rows: Matrix) -> None:
        """Add a run to the lowest level, and carry full levels upwards as a counter does."""
        self._num_runs += 1
        for level in itertools.count():
            rows = _update(self._parts.pop(level, None), rows)
            if self._num_runs % _FAN_IN ** (level + 1):
                self._parts[level] = rows
                return

    def equivalent_rows(self) -> Matrix:
        """A few rows with the same means and covariances as `columns - origin`."""
        R = functools.reduce(_update, self._parts.values())
        mean, spread = R[0, 1:] / R[0, 0], R[1:, 1:] / R[0, 0]
        rows: Matrix = mean + np.sqrt(len(spread)) * np.concatenate([spread, -spread])
        return rows

    def aliased(self, is_free: Bool[np.ndarray, " p"], dtype: np.dtype, is_linear: bool) -> Array:
        """Which of the first p columns repeat earlier free ones, to within `dtype`'s rounding."""
        rows, centre = self.equivalent_rows()[:, : len(is_free)], self.origin[: len(is_free)]
        factor = np.ldexp(is_free, -np.frexp(np.abs(rows).max(0) + np.abs(centre))[1], dtype=float)
        first = int(self.intercept)
        Z = np.pad(rows * factor, ((0, 0), (first, 0)), constant_values=1).astype(dtype)
        centre = np.pad(centre * factor, (first, 0)).astype(dtype)
        return _find_aliased(Z, centre, is_linear)[first:] & is_free  # type: ignore[no-any-return]


def _gram_factor(runs: Iterable[Matrix]) -> tuple[Matrix, float]:
    """The Cholesky factor of the rows' Gram matrix, and the columns' total variance inflation."""
    with np.errstate(all="ignore"):
        gram = sum(rows.T @ rows for rows in runs)
        factor, failed = scipy.linalg.lapack.dpotrf(gram)
        squares = np.diagonal(gram)
        if failed or squares.min() < _SMALLEST_SQUARE:
            return factor, np.inf
        return factor, squares @ (scipy.linalg.lapack.dtrtri(factor)[0] ** 2).sum(1)


def _update(R: Matrix | None, rows: Matrix) -> Matrix:
    """The triangular factor of R on top of the rows."""
    R = np.zeros((rows.shape[1],) * 2) if R is None else R
    factor: Matrix = scipy.linalg.lapack.dtpqrt(0, min(_PANEL, len(R)), R, rows)[0]
    return factor


@functools.partial(jax.jit, static_argnums=2)
def _find_aliased(Z: Array, centre: Array, is_refined: bool) -> Bool[Array, " d"]:
    ones = jnp.ones(len(Z), Z.dtype)
    aliased, certain = find_aliased(Block(Z, ones, ones, None), centre, is_refined)
    return aliased & certain


def is_accurate(
    X: Matrix, residuals: Matrix, coef: Matrix, l2: np.ndarray, tol: float, inflation: float
) -> bool:
    """Whether the rounding in equivalent rows is too small to move their solution by `tol`."""
    active = (coef != 0).any(1)
    if not active.any():
        return True
    stacked = np.concatenate([X / np.sqrt(len(X)), np.diag(np.sqrt(l2))])[:, active]
    scale = np.abs(stacked).max(0)
    inverse, singular = scipy.linalg.lapack.dtrtri(np.linalg.qr(stacked / scale, mode="r"))
    size, reach = np.abs(coef[active] * scale[:, None]).max(0), np.linalg.norm(inverse)
    noise = np.abs(residuals).max(0) / np.sqrt(len(X))
    error = _ROUNDING * reach * (size + max(reach, inflation) * noise)
    return not singular and bool(np.all(error <= tol * size))
