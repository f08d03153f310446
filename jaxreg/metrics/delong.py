"""The sampling error of the area under the ROC curve, by DeLong's method."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg.backend import xp
from jaxreg.distributions.functions import normal_isf
from jaxreg.errors import InputError
from jaxreg.metrics.ranking import area, sweep
from jaxreg.metrics.rows import ScoredRows
from jaxreg.models.host import Values, nan_unless, on_host


class AucInterval(NamedTuple):
    """An ``auc``, its standard error ``se``, and the ends of its confidence interval.

    Examples
    --------
    >>> from jaxreg import metrics
    >>> round(float(metrics.auc_interval([0, 1, 0, 1], [0.1, 0.4, 0.6, 0.9]).se), 4)
    0.3536
    """

    auc: Float[Values, "*batch"]
    se: Float[Values, "*batch"]
    conf_low: Float[Values, "*batch"]
    conf_high: Float[Values, "*batch"]


@on_host
def auc_interval(
    y: Values, score: Values, *, level: Values = 0.95, weights: Values | None = None
) -> AucInterval:
    """:func:`roc_auc` for binary labels, with DeLong's standard error and interval.

    The rows are taken as independent, and ``weights`` as whole frequencies. The interval is cut to
    lie between 0 and 1. It is NaN if a class has one row, or if the scores part the classes
    perfectly, as the rows then show nothing of the error.

    Examples
    --------
    >>> from jaxreg import metrics
    >>> result = metrics.auc_interval([0, 1, 0, 1], [0.1, 0.4, 0.6, 0.9], weights=[9, 5, 5, 9])
    >>> [round(float(x), 3) for x in (result.auc, result.conf_low, result.conf_high)]
    [0.872, 0.741, 1.0]
    """
    if level.ndim:
        raise InputError("level must be a single number.")
    level = level * nan_unless(
        (level > 0) & (level < 1), lambda: f"level is {level}, but must be between 0 and 1."
    )
    rows = ScoredRows(y, score, weights)
    y, score = rows.share_of_ones(y, y.shape[:1]), rows.numbers("score", score, y.shape)
    auc, *placed = placements(y, score, rows)
    variance: Values = 0.0
    for share, placement in zip((1 - y, y), placed, strict=True):
        count = (rows.weights * share).sum()
        squares = (rows.weights * share * (placement - auc) ** 2).sum()
        variance += xp.where(count > 1, squares / (count * (count - 1)), xp.nan)
    return interval_about(auc, variance, normal_isf((1 - level) / 2))


def placements(
    y: Float[Values, " n"], score: Float[Values, " n"], rows: ScoredRows
) -> tuple[Float[Values, ""], Float[Values, " n"], Float[Values, " n"]]:
    """The AUC; and the share of positives above each score, and of negatives below it."""
    counts = false, true, threshold = sweep(y, score, rows)
    at = xp.minimum(xp.searchsorted(-threshold, -score), len(score))
    # Midway between the count above a score and that at or above it, so a tie counts half.
    false, true = ((count[at - 1] + count[at]) / (2 * count[-1]) for count in (false, true))
    return area(counts), true, 1 - false


def interval_about(auc: Values, variance: Values, critical_value: Values) -> AucInterval:
    is_perfect = xp.minimum(auc, 1 - auc) < 4 * np.finfo(auc.dtype).eps
    se = xp.where(is_perfect, xp.nan, xp.sqrt(variance))
    return AucInterval(auc, se, *(xp.clip(auc + k * critical_value * se, 0, 1) for k in (-1, 1)))
