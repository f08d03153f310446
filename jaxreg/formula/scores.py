"""How well a model predicts some rows."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg import metrics
from jaxreg.distributions.functions import two_sided_critical_value
from jaxreg.errors import InputError
from jaxreg.formula.columns import Level, is_missing
from jaxreg.formula.frames import DataFrame, Frame
from jaxreg.formula.rows import CompleteRows, Dropped
from jaxreg.formula.specification import Specification
from jaxreg.inference.result import Inference
from jaxreg.metrics import delong
from jaxreg.metrics.labels import specificities
from jaxreg.metrics.rows import ScoredRows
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
    notes: tuple[str, ...] = ()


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


def score_groups(
    specification: Specification, rows: CompleteRows, z: np.ndarray, in_sample: bool
) -> Scores:
    """A conditional model's loss for each group, and the share of events that it ranks first."""
    y, counts = specification.observed(rows.columns), specification.counts(rows)
    groups, nobs = specification.groups_in(rows), float(specification.frequencies(rows).sum())
    overall = {"nobs": nobs, "accuracy": float(counts @ groups.hits(z, y) / (counts @ y))}
    overall["log_loss"] = float(counts @ groups.given_events(z, y)[0]) / nobs
    note = "Each observation is a group. Accuracy is the share of events that rank first in theirs."
    return Scores(overall, (), None, {}, None, in_sample, rows.dropped, (note,))


def with_clusters(
    specification: Specification, rows: CompleteRows, frame: DataFrame
) -> CompleteRows:
    """These rows of the frame with their clusters, which a prediction does not read."""
    for name in specification.clusters, specification.second_clusters:
        if name is None or name in rows.columns:
            continue
        table = Frame(frame)
        if name not in table.names or is_missing(values := table.read(name)[rows.positions]).any():
            raise InputError(f"The model is clustered by {name!r}, so each row needs that column.")
        rows = replace(rows, columns={**rows.columns, name: values})
    return rows


def evaluated(
    specification: Specification,
    inference: Inference | None,
    rows: CompleteRows,
    frame: DataFrame,
    outcomes: Outcomes,
    threshold: float | None,
) -> Scores:
    """The scores of a summary, and those that only an evaluation has time for."""
    scores = score(outcomes, threshold, frame is None, rows.dropped)
    if scores.confusion is None:
        return scores
    level = 0.95 if inference is None else float(inference.level)
    is_robust = inference is not None and inference.cov != "classical"
    is_grouped = is_robust and specification.failures
    has_units = specification.clusters or specification.sampling_weights or is_grouped
    y, predicted, weights, classes = outcomes
    # Of two classes, each has the other's area.
    each = [(1.0 * (y == k), predicted[:, k]) for k in range(len(classes) == 2, len(classes))]
    note = f"AUC low and high bound a {100 * level:.6g}% interval, by DeLong's method"
    note += " with the model's clusters or sampling units." if has_units else "."
    with np.errstate(all="ignore"):
        try:
            if has_units:
                rows = with_clusters(specification, rows, frame)
                ends = [_auc_by_units(specification, rows, *own, weights, level) for own in each]
            else:
                ends = [metrics.auc_interval(*own, level=level, weights=weights) for own in each]
            low, high = np.broadcast_to(np.array(ends)[:, 2:], (len(classes), 2)).T.copy()
        except InputError as error:
            low, high = np.full((2, len(classes)), np.nan)
            note = f"The AUC has no interval. {error}"
        added = {"auc_low": low, "auc_high": high, "specificity": specificities(scores.confusion)}
    return replace(scores, by_class=scores.by_class | added, notes=(note,))


def _auc_by_units(
    specification: Specification,
    rows: CompleteRows,
    y: np.ndarray,
    chance: np.ndarray,
    weights: np.ndarray,
    level: float,
) -> metrics.AucInterval:
    """The sandwich: the spread of what each independent unit adds to the AUC."""
    auc, above, below = delong.placements(y, chance, ScoredRows(y, chance, weights))
    shifts = y * (below - auc) / (weights @ y) + (1 - y) * (above - auc) / (weights @ (1 - y))
    # A group of trials has two outcomes.
    shifts = (weights * shifts).reshape(len(rows), -1).sum(axis=1)
    totals = [np.bincount(codes, shifts) for codes in specification.clusterings(rows)]
    copies = rows.weights(specification.freq_weights)
    spreads = [(own @ own, len(own)) for own in totals] or [
        (shifts**2 @ (1 / copies), copies.sum())
    ]
    variance, *others = (squares * units / (units - 1) for squares, units in spreads)
    if others:
        # Clusters of two kinds count twice the pairs of rows that share both.
        variance += others[0] - others[1] * (others[1] < variance + others[0])
    df = np.float64(min(units for _, units in spreads) - 1)
    return delong.interval_about(auc, variance, two_sided_critical_value(level, df))
