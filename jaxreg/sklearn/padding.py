"""Fitting at one of a few shapes, so that folds and similar data reuse a compiled program.

The added rows have weight 0. The added columns are zero, and a ridge holds them at zero.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from scipy import sparse

from jaxreg.maths.losses import Params
from jaxreg.models.arrays import aligned_zeros, round_up
from jaxreg.models.inputs import read_penalty
from jaxreg.models.result import Fit
from jaxreg.solvers.plan import MAX_HESSIAN_SIZE

# A fit with up to this many cells takes milliseconds, so it can be padded generously.
_SMALL_CELLS = 2**17


def fit_padded(
    fitter: Callable[..., Fit], X: Any, y: Any, weights: Any, l1: Any, l2: Any, **options: Any
) -> Fit:
    """The float64 fit to the data as given, with NumPy leaves. A sparse X is in CSR format."""
    p, features = X.shape[1], _padded_features(X)
    rows, columns = features.shape
    l1, l2 = read_penalty("l1", l1, p), read_penalty("l2", l2, p)
    lasso, ridge = np.full(columns, np.max(l1), float), np.ones(columns)
    lasso[:p], ridge[:p] = l1, l2
    y, weights = _padded(y, (rows, *y.shape[1:])), _padded(weights, (rows,))
    padded = fitter(features, y, weights=weights, l1=lasso, l2=ridge, **options)
    fit: Fit = jax.tree.map(np.asarray, padded)
    return replace(
        fit,
        params=Params(fit.coef[:p], fit.intercept),
        aliased=fit.aliased[:p],
        column_hashes=np.zeros(p, np.int32),  # type: ignore[arg-type]
        penalised=(l1 + l2).any(),
    )


def _padded_features(X: Any) -> Any:
    n, p = X.shape
    # A power of 4 rows and, with the intercept's, a power of 2 columns.
    rows, columns = 4 ** max(((n - 1).bit_length() + 1) // 2, 4), 2 ** max(p.bit_length(), 4) - 1
    if rows * columns <= _SMALL_CELLS:
        return _padded(X.toarray() if sparse.issparse(X) else X, (rows, columns))
    if not sparse.issparse(X):
        return _padded(X, (round_up(n, 16), p))
    # A vocabulary differs from fold to fold. Padding must not cost a matrix its exact route.
    rows, columns = round_up(n, 8), round_up(p, 4)
    columns = min(columns, MAX_HESSIAN_SIZE - 1) if p < MAX_HESSIAN_SIZE else columns
    arrays = X.data.astype(float, copy=False), X.indices, np.pad(X.indptr, (0, rows - n), "edge")
    return sparse.csr_array(arrays, (rows, columns))


def _padded(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    padded = aligned_zeros(shape)
    padded[tuple(map(slice, values.shape))] = values
    return padded
