"""How well a model predicts some rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg import metrics
from jaxreg.errors import InputError
from jaxreg.formula.columns import Level
from jaxreg.formula.rows import Dropped
from jaxreg.formula.specification import Specification
from jaxreg.models.values import is_whole


class Outcomes(NamedTuple):
    """What happened and what a model predicts, as the arrays that :mod:`jaxreg.metrics` takes.

    Attributes
    ----------
    observed
        The response, or the position of each row's class in ``classes``.
    predicted
        Values ``(n,)``, or probabilities ``(n, K)``, also for two classes.
    weights
        The frequency of each row, times any sampling weight scaled to a mean of 1.
    classes
        The class labels. Empty if the response is a number.

    Examples
    --------
    >>> from jaxreg import formula, metrics
    >>> model = formula.logistic("y ~ x", {"x": [1, 2, 3, 4], "y": ["no", "yes", "no", "yes"]})
    >>> rows = model.outcomes()
    >>> print(metrics.roc_auc(rows.observed, rows.predicted[:, 1]))
    0.75
    """

    observed: np.ndarray
    predicted: np.ndarray
    weights: np.ndarray
    classes: tuple[Level, ...]


@dataclass(frozen=True, eq=False)
class Scores:
    """The plain numbers of an evaluation."""

    overall: dict[str, float]
    classes: tuple[Level, ...]
    confusion: Float[np.ndarray, "K K"] | None
    by_class: dict[str, np.ndarray]
    threshold: float | None
    in_sample: bool
    dropped: Dropped


def outcomes_of(
    specification: Specification, observed: np.ndarray, predicted: np.ndarray, counts: np.ndarray
) -> Outcomes:
    """A group of trials becomes two rows: its failures, and its successes."""
    if not specification.failures:
        return Outcomes(observed, predicted, counts, specification.classes)
    weights = np.column_stack([counts - counts * observed, counts * observed]).ravel()
    if not specification.sampling_weights:
        weights = np.where(is_whole(weights), weights.round(), weights)
    labels = np.tile([0, 1], len(observed))
    return Outcomes(labels, predicted.repeat(2, axis=0), weights, specification.classes)


def likeliest(probabilities: Float[np.ndarray, "n K"], threshold: float | None) -> np.ndarray:
    if threshold is None and probabilities.shape[1] > 2:
        return np.asarray(probabilities.argmax(axis=1))
    threshold = 0.5 if threshold is None else np.asarray(threshold).tolist()
    is_probability = isinstance(threshold, int | float) and 0 <= threshold <= 1
    if probabilities.shape[1] != 2 or not is_probability:
        raise InputError("threshold must be from 0 to 1, and applies only to two classes.")
    return (probabilities[:, 1] > threshold).astype(np.intp)


def score(outcomes: Outcomes, threshold: float | None, in_sample: bool, dropped: Dropped) -> Scores:
    y, predicted, weights, classes = outcomes
    # Scaled sampling weights add up to the number of rows, but for rounding.
    overall = {"nobs": float(f"{weights.sum():.14g}")}
    if not classes:
        if lost := np.isnan(predicted).sum():
            raise InputError(f"Leave out the {lost:,} rows whose prediction is missing.")
        overall["r2"] = float(metrics.r2(y, predicted, weights=weights))
        overall["rmse"] = float(metrics.rmse(y, predicted, weights=weights))
        return Scores(overall, classes, None, {}, None, in_sample, dropped)
    chosen = likeliest(predicted, threshold)
    confusion = np.asarray(metrics.confusion_matrix(y, chosen, len(classes), weights=weights))
    table = metrics.classification_scores(confusion)
    chance = predicted[:, 1] if len(classes) == 2 else predicted
    auc = np.broadcast_to(metrics.roc_auc(y, chance, weights=weights), len(classes)).copy()
    overall |= {
        "accuracy": float(table.accuracy),
        "majority_accuracy": float(confusion.sum(axis=1).max() / confusion.sum()),
        "auc": float(auc.mean()),
        # From both columns, as 1 - p would round a small chance of the first class to 0.
        "log_loss": float(metrics.log_loss(y, predicted, weights=weights)),
        "brier_score": float(metrics.brier_score(y, chance, weights=weights)),
    }
    by_class = {name: np.asarray(getattr(table, name)) for name in ("precision", "recall", "f1")}
    return Scores(
        overall, classes, confusion, by_class | {"auc": auc}, threshold, in_sample, dropped
    )
