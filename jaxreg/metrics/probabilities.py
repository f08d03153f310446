"""Metrics of predicted probabilities."""

from typing import Literal, NamedTuple, get_args

import numpy as np
from jaxtyping import Float

from jaxreg.backend import xp
from jaxreg.errors import InputError
from jaxreg.metrics.ranking import sweep
from jaxreg.metrics.rows import ScoredRows, totals
from jaxreg.models.host import Values, on_host

Strategy = Literal["uniform", "quantile"]


class Calibration(NamedTuple):
    """Predicted against observed frequencies, bin by bin. An empty bin has NaN, NaN and 0.

    Attributes
    ----------
    predicted
        The mean predicted probability.
    observed
        The share of rows that are positive.
    weight
        The total weight of the rows.

    Examples
    --------
    >>> from jaxreg import metrics
    >>> metrics.calibration_curve([0, 1, 1], [0.1, 0.3, 0.9], bins=2).weight.tolist()
    [2.0, 1.0]
    """

    predicted: Float[Values, "*batch bins"]
    observed: Float[Values, "*batch bins"]
    weight: Float[Values, "*batch bins"]


@on_host
def log_loss(y: Values, probability: Values, *, weights: Values | None = None) -> Float[Values, ""]:
    """The mean of minus the logarithm of the probability given to the true class.

    ``probability`` is that of class 1, shape ``(n,)``, or of every class, ``(n, K)``. Nothing is
    clipped: ruling out a class that then occurs costs infinitely much.

    Examples
    --------
    >>> from jaxreg import metrics
    >>> round(float(metrics.log_loss([0, 1], [0.5, 0.5])), 4)  # ln 2
    0.6931
    """
    rows = ScoredRows(y, probability, weights)
    if probability.ndim == 1:
        y, probability = _binary(rows, y, probability)
        # An outcome that was ruled out and did not happen is free.
        hit = xp.where((y == 0) & (probability == 0), 1, probability)
        miss = xp.where((y == 1) & (probability == 1), 0, probability)
        return -rows.mean(y * xp.log(hit) + (1 - y) * xp.log1p(-miss))
    probability = rows.probabilities("probability", probability)
    classes, shares = rows.truth(y, probability.shape[1])
    hits = xp.take_along_axis(probability, classes.astype(int), axis=1)
    is_free = (hits == 0) & ((shares == 0) | ~rows.counted[:, None])
    return -rows.mean((shares * xp.log(xp.where(is_free, 1, hits))).sum(1))


@on_host
def brier_score(
    y: Values, probability: Values, *, weights: Values | None = None
) -> Float[Values, ""]:
    """The mean squared difference between the probability and what happened.

    For ``probability`` of shape ``(n, K)`` the squares are summed over the classes, so two columns
    give twice what the one column of class 1 does.

    Examples
    --------
    >>> from jaxreg import metrics
    >>> float(metrics.brier_score([0, 1], [0.5, 1.0]))
    0.125
    """
    rows = ScoredRows(y, probability, weights)
    if probability.ndim == 1:
        y, probability = _binary(rows, y, probability)
        return rows.mean((probability - y) ** 2 + y * (1 - y))
    probability = rows.probabilities("probability", probability)
    happened = rows.share_of_each(y, probability.shape[1])
    errors = probability - happened
    return rows.mean((errors**2 + happened * (1 - happened)).sum(1))


@on_host
def calibration_curve(
    y: Values,
    probability: Values,
    bins: int = 10,
    *,
    strategy: Strategy = "uniform",
    weights: Values | None = None,
) -> Calibration:
    """How often binary labels are 1, among rows with a similar predicted probability.

    Parameters
    ----------
    y, probability
        The labels, and the probabilities of class 1, shape ``(n,)``.
    bins
        How many groups to form.
    strategy
        ``"uniform"`` bins are equally wide and hold their upper edge. ``"quantile"`` bins hold
        equal weight, as nearly as they can without parting equal probabilities.
    weights
        Frequencies, shape ``(n,)``.

    Examples
    --------
    >>> from jaxreg import metrics
    >>> curve = metrics.calibration_curve([0, 1, 1, 1], [0.25, 0.25, 0.75, 1.0], bins=2)
    >>> curve.predicted.tolist(), curve.observed.tolist()
    ([0.25, 0.875], [0.5, 1.0])
    """
    if strategy not in get_args(Strategy):
        raise InputError(f"strategy is {strategy!r}, but must be one of {get_args(Strategy)}.")
    if not isinstance(bins, int | np.integer) or bins < 1:
        raise InputError(f"bins is {bins!r}, but must be a positive integer.")
    if probability.ndim != 1:
        raise InputError(f"probability has shape {probability.shape}, but needs one value per row.")
    rows = ScoredRows(y, probability, weights)
    y, probability = _binary(rows, y, probability)
    if strategy == "uniform":
        weight, positive = rows.weights, rows.weights * y
        # In single precision, so that 0.3 lies on the same side of an edge in both precisions.
        edges = xp.asarray(np.arange(1, bins) / bins, np.float32)
        index = xp.searchsorted(edges, probability.astype(np.float32))
    else:
        # A tie's weight all arrives at one of its rows, which is binned by its middle rank.
        false, true, threshold = sweep(y, probability, rows)
        above = (false + true)[::-1]
        weight, positive, probability = -xp.diff(above), -xp.diff(true[::-1]), threshold[:0:-1]
        rank = above[0] - (above[1:] + above[:-1]) / 2
        index = xp.minimum(rank * bins // above[0], bins - 1)
    total = totals(index, weight, bins)
    predicted = totals(index, weight * probability, bins) / total
    return Calibration(predicted, totals(index, positive, bins) / total, total)


def _binary(rows: ScoredRows, y: Values, probability: Values) -> tuple[Values, Values]:
    probability = rows.probabilities("probability", probability)
    return rows.share_of_ones(y, probability.shape), probability
