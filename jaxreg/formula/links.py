"""From a design matrix to predictions, in the parameters that the tables show.

This is NumPy, unlike :func:`jaxreg.predict`, so that no frame's length compiles anything and a
complex step can pass through. Logits have a column for each outcome: a class against the
reference, or, for one-vs-rest, against all the others.
"""

import numpy as np
from jaxtyping import Bool, Float, Inexact

from jaxreg.inference.result import stacked
from jaxreg.models.result import Fit


def by_outcome(fit: Fit, by_class: np.ndarray) -> np.ndarray:
    is_contrast = fit.model in ("softmax", "baseline")
    return by_class[1:] - by_class[0] if is_contrast else by_class


def estimates(fit: Fit) -> Float[np.ndarray, "m p1"]:
    """A row for each outcome: its intercept, then its coefficients."""
    return by_outcome(fit, stacked(fit.params))


def dropped(fit: Fit) -> Bool[np.ndarray, "m p"]:
    """Each outcome's aliased columns. In baseline fits they may differ."""
    return np.asarray((estimates(fit)[:, 1:] == 0) & np.asarray(fit.aliased))


def logits(
    fit: Fit, X: Inexact[np.ndarray, "n p"], offset: Inexact[np.ndarray, "n ..."] | None
) -> Inexact[np.ndarray, "m n"]:
    """The linear predictors. Rows come last, which makes sums over classes fast."""
    theta = estimates(fit)
    z = np.ascontiguousarray(theta[:, 1:]) @ X.T + theta[:, :1]
    return np.asarray(z if offset is None else z + by_outcome(fit, np.atleast_2d(offset.T)))


def log_probabilities(kind: str, z: Inexact[np.ndarray, "m n"]) -> Inexact[np.ndarray, "K n"]:
    scores = log_sigmoid(z) if kind == "one_vs_rest" else np.vstack([np.zeros_like(z[0]), z])
    gap = scores - scores.real.max(axis=0)
    return np.asarray(gap - np.log(np.exp(gap).sum(axis=0)))


def log_sigmoid(z: np.ndarray) -> np.ndarray:
    low = np.minimum(z.real, 0)
    return np.asarray(low - np.log(np.exp(low) + np.exp(low - z)))


def log_probability_slopes(
    kind: str, z: Inexact[np.ndarray, "m n"]
) -> Inexact[np.ndarray, "K m n"]:
    """The derivative of each class's log-probability with respect to each logit."""
    p = np.exp(log_probabilities(kind, z))
    same = np.eye(len(p))
    return _through_scores(kind, z, np.where(same[:, :, None], ((1 - same) @ p)[None], -p[None]))


def log_odds(
    kind: str, z: Float[np.ndarray, "m n"]
) -> tuple[Float[np.ndarray, "K n"], Float[np.ndarray, "K m n"]]:
    """Each class's log-odds against all the others, and its derivative in each logit."""
    log_p = log_probabilities(kind, z)
    same = np.eye(len(log_p))[:, :, None]
    others = np.where(same, -np.inf, log_p[None])
    rest = np.logaddexp.reduce(others, axis=1)
    return log_p - rest, _through_scores(kind, z, same - np.exp(others - rest[:, None]))


def _through_scores(kind: str, z: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """From derivatives in the scores that softmax takes to derivatives in the logits."""
    is_squashed = kind == "one_vs_rest"
    return np.asarray(slopes * np.exp(log_sigmoid(-z)) if is_squashed else slopes[:, 1:])
