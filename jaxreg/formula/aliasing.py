"""What a fit with collinear columns can still estimate.

An aliased coefficient is set to 0 by convention. That harms no prediction for a row that obeys
the same dependence as the training rows, but for any other row the answer would be arbitrary.
"""

import numpy as np
from jaxtyping import Bool, Float


def dependences(
    X: Float[np.ndarray, "n p"], aliased: Bool[np.ndarray, " p"], intercept: bool
) -> Float[np.ndarray, "p1 a"]:
    """For each aliased column, a combination of a constant and the columns that is always 0."""
    combinations = np.zeros((X.shape[1] + 1, aliased.sum()))
    if not aliased.any():
        return combinations
    centre = X.mean(axis=0) * intercept
    centred = np.where(intercept & (np.ptp(X, axis=0) == 0), 0, X - centre)
    size = np.linalg.norm(centred, axis=0)
    size[size == 0] = 1
    standard = centred / size
    solution = np.linalg.lstsq(standard[:, ~aliased], standard[:, aliased])[0]
    solution[np.abs(solution) < 1e-9] = 0
    combinations[1:][~aliased] = solution / size[~aliased, None] * size[aliased]
    combinations[1:][aliased] = -np.eye(aliased.sum())
    combinations[0] = _net(-centre[None], combinations[1:], tolerance=1e-10)[0]
    return combinations


def dependences_by_pair(
    X: Float[np.ndarray, "n p"], y: np.ndarray, dropped: Bool[np.ndarray, "m p"], intercept: bool
) -> Float[np.ndarray, "p1 a"]:
    """For baseline fits: each column's dependence on the rows of a pair that `dropped` it."""
    combinations = np.zeros((X.shape[1] + 1, X.shape[1]))
    for k, own in enumerate(dropped, start=1):
        combinations[:, own] = dependences(X[(y == 0) | (y == k)], own, intercept)
    return combinations[:, dropped.any(axis=0)]


def _net(X: np.ndarray, combinations: np.ndarray, tolerance: float) -> np.ndarray:
    """The products, with 0 wherever their terms cancel."""
    total = X @ combinations
    return np.where(np.abs(total) <= tolerance * (np.abs(X) @ np.abs(combinations)), 0, total)


def undetermined(
    X: Float[np.ndarray, "n p"], combinations: Float[np.ndarray, "p1 a"], constant: float = 1
) -> Bool[np.ndarray, " n"]:
    """The rows that break a dependence. ``constant`` is 0 for the slope of a row."""
    if not combinations.size:
        return np.zeros(len(X), dtype=bool)
    rows = np.column_stack([np.full(len(X), constant), X])
    return np.asarray(_net(rows, combinations, tolerance=1e-6).any(axis=1))


def restrictions(
    tested: Bool[np.ndarray, " p"],
    aliased: Bool[np.ndarray, " p"],
    combinations: Float[np.ndarray, "p1 a"],
) -> Float[np.ndarray, "r p1"]:
    """The combinations of the parameters that are 0 if the tested columns can be dropped.

    Without those columns, an aliased one that depended on them would take over part of their
    work. Only what it could not take over is tested.
    """
    own = np.r_[False, tested & ~aliased]
    taken_over = combinations[own][:, ~tested[aliased]]
    matrix = np.eye(len(own))[own]
    if not taken_over.any():
        return matrix
    # Columns and then rows are scaled to 1, so that the rank does not depend on units.
    taken_over = taken_over / _largest(taken_over, axis=0)
    size = _largest(taken_over, axis=1)
    axes, singular, _ = np.linalg.svd(taken_over / size)
    return np.asarray(axes[:, np.sum(singular > 1e-8) :].T @ (matrix / size))


def _largest(matrix: np.ndarray, axis: int) -> np.ndarray:
    largest = np.abs(matrix).max(axis=axis, keepdims=True)
    return np.where(largest > 0, largest, 1)
