"""Simulated data and independent answers. Tests share these shapes, and so compiled programs."""

from functools import partial

import numpy as np
from scipy import optimize, special

import jaxreg
from jaxreg.models.call import read_call
from jaxreg.models.program import fit_fast

N, P, K = 60, 3, 3
SCHEMES = ("softmax", "one_vs_rest", "baseline")
MODELS = ("linear", "logistic", *SCHEMES)


def fitter(model, num_classes=K):
    if model in SCHEMES:
        return partial(jaxreg.fit_multiclass, num_classes=num_classes, scheme=model)
    return jaxreg.fit_linear if model == "linear" else jaxreg.fit_logistic


def fit_without_fallback(model, X, y, **options):
    """The fast method alone."""
    inputs, spec, _ = read_call(model, X, y, options)
    return spec.run(fit_fast, inputs)


def simulate(model, seed=0, n=N, p=P, num_classes=K, signal=1.0):
    """Correlated features, and responses drawn from the model."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)) + 0.5 * rng.normal(size=(n, 1))
    if model in SCHEMES:
        z = X @ rng.normal(size=(p, num_classes)) * signal / (2 * np.sqrt(p))
        return X, (z + rng.gumbel(size=z.shape)).argmax(1).astype(float)
    z = X @ rng.normal(size=p) * signal / np.sqrt(p)
    if model == "linear":
        return X, z + rng.normal(size=n)
    return X, (z + rng.logistic(size=n) > 0).astype(float)


def stacked(fit):
    """The intercept above the coefficients."""
    return np.concatenate([np.asarray(fit.intercept)[None], np.asarray(fit.coef)])


def reference(model, X, y, weights=None, offset=None, l2=0.0, intercept=True, num_classes=K):
    """The optimum, stacked, by textbook Newton steps in NumPy."""
    X, y = np.asarray(X, float), np.asarray(y, float)
    w = np.ones(len(y)) if weights is None else np.asarray(weights, float)
    width = num_classes if model in SCHEMES else 1
    offset = np.zeros((len(y), width)) if offset is None else np.reshape(offset, (len(y), width))
    binary = partial(reference, "logistic", X, l2=l2, intercept=intercept)
    if model == "one_vs_rest":
        return np.stack([binary(y == k, w, offset[:, k]) for k in range(width)], 1)
    if model == "baseline":
        pairs = [
            binary(y == k, w * np.isin(y, (0, k)), offset[:, k] - offset[:, 0])
            for k in range(1, width)
        ]
        return np.stack([0 * pairs[0], *pairs], 1)

    w, centre = w / w.sum(), np.average(X, 0, w) * intercept
    Z = np.column_stack([np.full(len(y), float(intercept)), X - centre])
    ridge = np.concatenate([[1 - intercept], np.broadcast_to(l2, X.shape[1])])
    theta = np.zeros((Z.shape[1], width))
    for _ in range(100):
        step = _newton_step(model, Z, y, w, Z @ theta + offset, ridge, theta)
        theta -= step
        if np.abs(step).max() <= 1e-11 * np.abs(theta).max():
            theta[0] -= centre @ theta[1:]
            return theta - theta.mean(1, keepdims=True) if width > 1 else theta[:, 0]
    raise AssertionError("the reference did not converge")


def _newton_step(model, Z, y, w, z, ridge, theta):
    width = z.shape[1]
    if model == "softmax":
        mean, target = special.softmax(z, 1), y[:, None] == np.arange(width)
    else:
        mean, target = z if model == "linear" else special.expit(z), y[:, None]

    def block(j, k):
        h = w if model == "linear" else w * mean[:, j] * ((j == k) - mean[:, k])
        # A common shift of the softmax logits is free; any curvature along it pins it.
        pin = np.diag(w @ Z**2) / width if width > 1 else 0
        return Z.T @ (Z * h[:, None]) + (j == k) * np.diag(ridge) + pin

    hessian = np.block([[block(j, k) for k in range(width)] for j in range(width)])
    gradient = Z.T @ (w[:, None] * (mean - target)) + ridge[:, None] * theta
    return np.linalg.solve(hessian, gradient.T.ravel()).reshape(width, -1).T


def standardised_error(fit, expected, X):
    """The measure of the accuracy promise: relative to the largest standardised coefficient."""
    spread = np.std(np.asarray(X, float), 0).reshape(-1, *[1] * (expected.ndim - 1))
    return np.abs((fit.coef - expected[1:]) * spread).max() / np.abs(expected[1:] * spread).max()


def is_separated(X, y, num_classes=2):
    """Whether some direction lowers no row's margin and raises one, by a linear program."""
    Z, classes = np.column_stack([np.ones(len(y)), X]), np.eye(num_classes)
    margins = np.array(
        [
            np.outer(classes[int(label)] - classes[other], row).ravel()
            for row, label in zip(Z, y, strict=True)
            for other in range(num_classes)
            if other != label
        ]
    )
    best = optimize.linprog(-margins.sum(0), -margins, np.zeros(len(margins)), bounds=(-1, 1))
    return -best.fun > 1e-7
