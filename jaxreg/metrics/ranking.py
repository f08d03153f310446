"""Metrics of a score that ranks the rows: the ROC curve, its area and the choice of threshold."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg.backend import xp
from jaxreg.backend.control import vmap
from jaxreg.errors import InputError
from jaxreg.metrics.rows import ScoredRows
from jaxreg.models.host import Values, nan_unless, on_host


class RocCurve(NamedTuple):
    """The rates reached by calling a row positive when its score is at least ``threshold``.

    Each field has ``n + 1`` values, so that its shape does not depend on the data. The points run
    from (0, 0) to (1, 1), and tied rows and rows of zero weight repeat a point.

    Examples
    --------
    >>> from jaxreg import metrics
    >>> metrics.roc_curve([0, 1, 1], [0.2, 0.7, 0.7]).threshold.tolist()
    [inf, 0.7, 0.7, 0.2]
    """

    false_positive_rate: Float[Values, "*batch points"]
    true_positive_rate: Float[Values, "*batch points"]
    threshold: Float[Values, "*batch points"]


class Threshold(NamedTuple):
    """A ``threshold`` above which a row is called positive, and its mean ``cost`` per row.

    Examples
    --------
    >>> from jaxreg import metrics
    >>> float(metrics.best_threshold([0, 1, 0, 1], [0.1, 0.4, 0.6, 0.9]).cost)
    0.25
    """

    threshold: Float[Values, "*batch"]
    cost: Float[Values, "*batch"]


class Sweep(NamedTuple):
    """The weight of each class at or above each score, from above the highest to the lowest."""

    false_positives: Float[Values, " points"]
    true_positives: Float[Values, " points"]
    threshold: Float[Values, " points"]


@on_host
def roc_curve(y: Values, score: Values, *, weights: Values | None = None) -> RocCurve:
    """The true and false positive rates at every threshold, for binary labels.

    Examples
    --------
    >>> from jaxreg import metrics
    >>> curve = metrics.roc_curve([0, 1, 0, 1], [0.1, 0.4, 0.6, 0.9])
    >>> curve.false_positive_rate.tolist(), curve.true_positive_rate.tolist()
    ([0.0, 0.0, 0.5, 0.5, 1.0], [0.0, 0.5, 0.5, 1.0, 1.0])
    """
    false, true, threshold = _binary_sweep(y, score, weights)
    return RocCurve(false / false[-1], true / true[-1], threshold)


@on_host
def roc_auc(y: Values, score: Values, *, weights: Values | None = None) -> Float[Values, "..."]:
    """The area under the ROC curve: the chance that a positive row outscores a negative one.

    A tie counts half. Scores of shape ``(n, K)`` give each class's area against the rest, or
    each label's if ``y`` has a column for each.

    Examples
    --------
    >>> from jaxreg import metrics
    >>> float(metrics.roc_auc([0, 1, 0, 1], [0.1, 0.6, 0.6, 0.9]))
    0.875
    """
    if score.ndim < 2:
        return area(_binary_sweep(y, score, weights))
    rows = ScoredRows(y, score, weights)
    score = rows.numbers("score", score, rows.per_row("score", score))
    y = rows.share_of_ones(y, score.shape) if y.ndim > 1 else rows.share_of_each(y, score.shape[1])

    def against_rest(share: Values, column: Values) -> Values:
        return area(sweep(share, column, rows))

    return vmap(against_rest)(xp.row_major(y.T), xp.row_major(score.T))


@on_host
def best_threshold(
    y: Values,
    score: Values,
    *,
    false_positive_cost: Values = 1.0,
    false_negative_cost: Values = 1.0,
    weights: Values | None = None,
) -> Threshold:
    """The threshold on ``score`` at which the errors on these rows cost least.

    As in :func:`~jaxreg.predict`, a row is positive if its score is above the threshold, which
    lies midway between the scores that it parts. If no row or every row should be positive, it is
    1 or 0 for probabilities, and otherwise infinite. Among equally good ones the highest wins.

    Examples
    --------
    >>> from jaxreg import metrics
    >>> y, score = [0, 1, 0, 1], [0.1, 0.4, 0.6, 0.9]
    >>> float(metrics.best_threshold(y, score, false_negative_cost=5).threshold)
    0.25
    """
    if false_positive_cost.ndim or false_negative_cost.ndim:
        raise InputError("false_positive_cost and false_negative_cost must be single numbers.")
    false, true, threshold = _binary_sweep(y, score, weights)
    cost = false_positive_cost * false + false_negative_cost * (true[-1] - true)
    cost = cost / (false[-1] + true[-1]) * _check_costs(false_positive_cost, false_negative_cost)
    best = cost.argmin()
    lowest_in = threshold[best]
    highest_out = xp.where(threshold < lowest_in, threshold, -xp.inf).max()
    middle = lowest_in / 2 + highest_out / 2
    # Between neighbouring single-precision numbers, the middle would round to one of them.
    parts_them = middle.astype(np.float32) < lowest_in.astype(np.float32)
    middle = xp.where(parts_them | xp.isinf(middle), middle, highest_out)
    are_probabilities = (threshold[1] <= 1) & (threshold[-1] >= 0) & (lowest_in > 0)
    middle = xp.where(are_probabilities, xp.clip(middle, 0, 1), middle)
    return Threshold(middle + 0 * cost[best], cost[best])


@on_host
def cost_threshold(
    false_positive_cost: Values, false_negative_cost: Values
) -> Float[Values, "..."]:
    """The threshold that minimises the expected cost, if the probabilities are right.

    Examples
    --------
    >>> from jaxreg import metrics
    >>> float(metrics.cost_threshold(false_positive_cost=1, false_negative_cost=9))
    0.1
    """
    share = false_positive_cost / (false_positive_cost + false_negative_cost)
    return share * _check_costs(false_positive_cost, false_negative_cost)


def sweep(y: Float[Values, " n"], score: Float[Values, " n"], rows: ScoredRows) -> Sweep:
    """Lower a threshold through the scores, taking in tied rows all at once."""
    # Rows of zero weight tie with the lowest score, and so add no threshold of their own.
    score = xp.where(rows.counted, score, xp.where(rows.counted, score, xp.inf).min())
    order = xp.argsort(-score, stable=False)
    threshold = xp.prepend(xp.inf, score[order])
    false, true = (xp.prepend(0, (rows.weights * share)[order].cumsum()) for share in (1 - y, y))

    ends_a_tie = xp.append(threshold[1:] != threshold[:-1], True)
    ends = xp.where(ends_a_tie, xp.arange(len(threshold), score, int), len(threshold))
    end = xp.cummin(ends[::-1])[::-1]
    return Sweep(false[end], true[end], threshold)


def _binary_sweep(y: Values, score: Values, weights: Values | None) -> Sweep:
    rows = ScoredRows(y, score, weights)
    return sweep(rows.share_of_ones(y, y.shape[:1]), rows.numbers("score", score, y.shape), rows)


def area(counts: Sweep) -> Float[Values, ""]:
    false, true = (count / count[-1] for count in counts[:2])
    return ((false[1:] - false[:-1]) * (true[1:] + true[:-1])).sum() / 2


def _check_costs(false_positive: Values, false_negative: Values) -> Values:
    total = false_positive + false_negative
    return nan_unless(
        (false_positive >= 0) & (false_negative >= 0) & (total > 0) & (total < np.inf),
        lambda: (
            f"false_positive_cost is {false_positive} and false_negative_cost {false_negative}, "
            "but they must be finite, not negative and not both 0."
        ),
    )
