"""Metrics of predicted numbers."""

from jaxtyping import Float

from jaxreg.backend import xp
from jaxreg.metrics.rows import ScoredRows
from jaxreg.models.host import Values, on_host


@on_host
def r2(y: Values, predicted: Values, *, weights: Values | None = None) -> Float[Values, "..."]:
    """One minus the mean squared error's ratio to the variance of ``y``.

    Several responses, of shape ``(n, m)``, give ``m`` values. A constant response gives NaN.

    Examples
    --------
    >>> from jaxreg import metrics
    >>> float(metrics.r2([1.0, 2.0, 3.0], [1.0, 2.0, 4.0]))
    0.5
    """
    rows = ScoredRows(y, predicted, weights)
    y, predicted = rows.numbers("y", y, y.shape), rows.numbers("predicted", predicted, y.shape)
    # Measured from one of its own values, a constant response has a variance of exactly 0.
    shifted = y - y[rows.counted.argmax()]
    variance = rows.mean((shifted - rows.mean(shifted)) ** 2)
    return 1 - rows.mean((y - predicted) ** 2) / xp.where(variance > 0, variance, xp.nan)


@on_host
def rmse(y: Values, predicted: Values, *, weights: Values | None = None) -> Float[Values, "..."]:
    """The root of the mean squared error. Several responses, ``(n, m)``, give ``m`` values.

    Examples
    --------
    >>> from jaxreg import metrics
    >>> float(metrics.rmse([0.0, 0.0], [1.0, 7.0]))
    5.0
    """
    rows = ScoredRows(y, predicted, weights)
    errors = rows.numbers("y", y, y.shape) - rows.numbers("predicted", predicted, y.shape)
    return xp.sqrt(rows.mean(errors**2))
