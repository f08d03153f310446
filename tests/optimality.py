"""An independent judge of L1 fits: the optimality conditions, in NumPy."""

import numpy as np
from data import stacked
from scipy import special


def _slopes(model, X, y, theta, weights, offset, l2):
    """The smooth part's gradient, and a function for its Hessian on some entries."""
    Z, w = np.column_stack([np.ones(len(y)), X]), weights / weights.sum()
    z, width = Z @ theta + offset, theta.shape[1]
    if model == "softmax":
        mean, target = special.softmax(z, 1), y[:, None] == np.arange(width)
    else:
        mean, target = z if model == "linear" else special.expit(z), y[:, None]
    gradient = Z.T @ (w[:, None] * (mean - target)) + l2[:, None] * theta

    def hessian(entries):
        rows, classes = np.nonzero(entries)
        A, P = Z[:, rows], mean[:, classes]
        if model == "linear":
            return A.T @ (w[:, None] * A) + np.diag(l2[rows])
        same = (A.T @ (w[:, None] * A * P)) * (classes[:, None] == classes)
        return same - (A * P).T @ (w[:, None] * A * P) + np.diag(l2[rows])

    return gradient, hessian


def distance_to_optimum(model, fit, X, y, l1, l2=0.0, weights=None, offset=None):
    """The standardised error of a fit, relative to its largest coefficient.

    Newton's method on the fit's own nonzero entries finds a point at which every optimality
    condition must hold. By convexity, that is the optimum.
    """
    X, y = np.asarray(X, float), np.asarray(y, float)
    n, p = X.shape
    weights = np.ones(n) if weights is None else np.asarray(weights, float)
    start = stacked(fit).reshape(p + 1, -1).astype(float)
    offset = np.zeros((n, start.shape[1])) if offset is None else np.reshape(offset, (n, -1))
    l1, l2 = (np.append(0, np.broadcast_to(x, p)) for x in (l1, l2))
    centre = np.average(X, 0, weights) * fit.has_intercept
    spread = np.sqrt(np.average((X - centre) ** 2, 0, weights))
    spread = np.where(spread > 1e-12 * np.abs(centre), spread, 1)
    # Standardised columns, with the penalties to match.
    X, scale = (X - centre) / spread, np.append(1, spread)
    start[0] += centre @ start[1:]
    start, l1, l2 = start * scale[:, None], l1 / scale, l2 / scale**2

    def judge(y, theta, weights, offset, kind):
        exists = np.append(fit.has_intercept, np.ones(p, bool))[:, None]
        sign, theta = np.sign(theta), theta.copy()
        free = ((theta != 0) | (l1 == 0)[:, None]) & exists
        for _ in range(100):
            gradient, hessian = _slopes(kind, X, y, theta, weights, offset, l2)
            slope = gradient + l1[:, None] * sign
            step = np.linalg.lstsq(hessian(free), slope[free], rcond=1e-13)[0]
            theta[free] -= step
            if np.abs(step).max(initial=0) > 1e-11 * max(np.abs(theta).max(), 1e-3):
                continue
            crossed = free & (theta * sign < 0) & (l1 > 0)[:, None]
            entering = ~free & exists & (np.abs(gradient) > l1[:, None] * (1 + 1e-9) + 1e-13)
            if not (crossed | entering).any():
                assert np.abs(slope[free]).max(initial=0) < 1e-9 * max(np.abs(theta).max(), 1)
                return theta
            # An entry within the tolerance of zero may lie on either side.
            theta[crossed], sign[entering] = 0, -np.sign(gradient[entering])
            free = (free & ~crossed) | entering
        raise AssertionError("the fit is not near an optimum")

    def binary(k, weights, offset):
        return judge(1.0 * (y == k), start[:, k, None], weights, offset[:, None], "logistic")

    classes = range(start.shape[1])
    if model == "one_vs_rest":
        best = np.hstack([binary(k, weights, offset[:, k]) for k in classes])
    elif model == "baseline":
        pairs = [
            binary(k, weights * np.isin(y, (0, k)), offset[:, k] - offset[:, 0])
            for k in classes[1:]
        ]
        best = np.hstack([0 * pairs[0], *pairs])
    else:
        best = judge(y, start, weights, offset, model)
    if not best[1:].any():
        return np.abs(start - best).max() / max(np.abs(best).max(), 1)
    return np.abs(start - best)[1:].max() / np.abs(best[1:]).max()
