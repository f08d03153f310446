"""Metrics of predicted classes."""

import math
from typing import Literal, NamedTuple, get_args

import numpy as np
from jaxtyping import Float

from jaxreg.backend import xp
from jaxreg.errors import InputError
from jaxreg.metrics.rows import ScoredRows, totals
from jaxreg.models.host import Values, on_host

Average = Literal["binary", "macro", "weighted", None]

# A confusion matrix grows with the square of this, and labels so large are usually identifiers.
_MOST_INFERRED_CLASSES = 4096


class ClassScores(NamedTuple):
    """What a confusion matrix says about each class, and about all of them.

    Attributes
    ----------
    precision
        For each class, the share of the rows predicted to be in it that are.
    recall
        For each class, the share of its rows that were predicted to be in it: the sensitivity.
    f1
        The harmonic mean of the two.
    support
        The weight of the rows that are truly in each class.
    accuracy
        The share of all rows that were classified rightly.

    Examples
    --------
    >>> from jaxreg import metrics
    >>> metrics.classification_scores([[3, 1], [2, 4]]).support.tolist()
    [4.0, 6.0]
    """

    precision: Float[Values, "*batch K"]
    recall: Float[Values, "*batch K"]
    f1: Float[Values, "*batch K"]
    support: Float[Values, "*batch K"]
    accuracy: Float[Values, "*batch"]


@on_host
def confusion_matrix(
    y: Values, predicted: Values, num_classes: int | None = None, *, weights: Values | None = None
) -> Float[Values, "K K"]:
    """The weight of the rows with each true class (row) and predicted class (column).

    ``num_classes`` is needed under a trace, and above 4,096 classes.

    Examples
    --------
    >>> from jaxreg import metrics
    >>> metrics.confusion_matrix([0, 0, 1, 1], [0, 1, 1, 1]).tolist()
    [[1.0, 1.0], [0.0, 2.0]]
    """
    rows = ScoredRows(y, predicted, weights)
    if num_classes is None and y.ndim > 1:
        num_classes = y.shape[1]
    if num_classes is None and xp.is_jax(y):
        raise InputError("num_classes is needed when the labels are traced.")
    if num_classes is not None and not (
        isinstance(num_classes, int | np.integer) and num_classes >= 2
    ):
        raise InputError(f"num_classes is {num_classes!r}, but must be an integer, at least 2.")
    bound = num_classes or _MOST_INFERRED_CLASSES
    predicted = rows.labels("predicted", predicted, bound)
    y, shares = rows.truth(y, bound, None if num_classes else predicted)
    size = int(num_classes or max(y.max(), predicted.max(), 1) + 1)
    cell = y.astype(int) * size + predicted.astype(int)[:, None]
    parts = rows.weights[:, None] * shares
    return totals(cell.ravel(), parts.ravel(), size**2).reshape(size, size)


@on_host
def classification_scores(confusion: Values) -> ClassScores:
    """Precision, recall, F1, support and accuracy, from a :func:`confusion_matrix`.

    Examples
    --------
    >>> from jaxreg import metrics
    >>> scores = metrics.classification_scores([[3, 1], [2, 4]])
    >>> scores.precision.tolist(), float(scores.accuracy)
    ([0.6, 0.8], 0.7)
    """
    if confusion.ndim != 2 or confusion.shape[0] != confusion.shape[1]:
        raise InputError(f"confusion has shape {confusion.shape}, but must be square.")
    right = xp.diagonal(confusion)
    support, called = confusion.sum(1), confusion.sum(0)
    return ClassScores(
        precision=right / called,
        recall=right / support,
        f1=2 * right / (support + called),
        support=support,
        accuracy=right.sum() / support.sum(),
    )


@on_host
def accuracy(y: Values, predicted: Values, *, weights: Values | None = None) -> Float[Values, ""]:
    """The share of rows whose predicted class is the true one.

    Examples
    --------
    >>> from jaxreg import metrics
    >>> float(metrics.accuracy([0, 1, 2], [0, 1, 1], weights=[2, 1, 1]))
    0.75
    """
    rows = ScoredRows(y, predicted, weights)
    predicted = rows.labels("predicted", predicted, math.inf)
    y, shares = rows.truth(y, math.inf, predicted)
    return rows.mean(xp.where(y == predicted[:, None], shares, 0).sum(1))


@on_host
def precision(
    y: Values,
    predicted: Values,
    num_classes: int | None = None,
    *,
    average: Average = "binary",
    weights: Values | None = None,
) -> Float[Values, "..."]:
    """Of the rows predicted to be in a class, the share that are.

    Parameters
    ----------
    y, predicted
        True and predicted classes, shape ``(n,)``.
    num_classes
        Needed under a trace, unless ``average`` is ``"binary"``.
    average
        ``"binary"`` reports class 1 of two, ``None`` every class, ``"macro"`` their mean, and
        ``"weighted"`` their mean weighted by each class's true size.
    weights
        Frequencies, shape ``(n,)``.

    Examples
    --------
    >>> from jaxreg import metrics
    >>> float(metrics.precision([0, 0, 0, 1], [0, 0, 1, 1]))
    0.5
    """
    return _averaged("precision", y, predicted, num_classes, average, weights)


@on_host
def recall(
    y: Values,
    predicted: Values,
    num_classes: int | None = None,
    *,
    average: Average = "binary",
    weights: Values | None = None,
) -> Float[Values, "..."]:
    """Of the rows in a class, the share predicted to be. Arguments as for :func:`precision`.

    Examples
    --------
    >>> from jaxreg import metrics
    >>> metrics.recall([0, 1, 2, 2], [0, 1, 1, 2], average=None).tolist()
    [1.0, 1.0, 0.5]
    """
    return _averaged("recall", y, predicted, num_classes, average, weights)


@on_host
def specificity(
    y: Values,
    predicted: Values,
    num_classes: int | None = None,
    *,
    average: Average = "binary",
    weights: Values | None = None,
) -> Float[Values, "..."]:
    """Of the rows outside a class, the share predicted outside it. Arguments as for :func:`recall`.

    Examples
    --------
    >>> from jaxreg import metrics
    >>> float(metrics.specificity([0, 0, 0, 0, 1], [0, 0, 0, 1, 1]))
    0.75
    """
    return _averaged("specificity", y, predicted, num_classes, average, weights)


def specificities(confusion: Float[Values, "K K"]) -> Float[Values, " K"]:
    # Sums over the other classes, as subtracting a large class from the total would lose them.
    others = 1 - xp.eye(len(confusion), confusion)
    return 1 - (others * confusion).sum(0) / (others * confusion.sum(1)).sum(1)


@on_host
def f1(
    y: Values,
    predicted: Values,
    num_classes: int | None = None,
    *,
    average: Average = "binary",
    weights: Values | None = None,
) -> Float[Values, "..."]:
    """The harmonic mean of precision and recall. Arguments as for :func:`precision`.

    Examples
    --------
    >>> from jaxreg import metrics
    >>> float(metrics.f1([0, 1, 1, 1], [0, 0, 0, 1]))
    0.5
    """
    return _averaged("f1", y, predicted, num_classes, average, weights)


def _averaged(
    name: str,
    y: Values,
    predicted: Values,
    num_classes: int | None,
    average: Average,
    weights: Values | None,
) -> Float[Values, "..."]:
    if average not in get_args(Average):
        raise InputError(f"average is {average!r}, but must be one of {get_args(Average)}.")
    if average == "binary" and xp.is_jax(y):
        num_classes = num_classes or (2 if y.ndim == 1 else None)
    confusion = confusion_matrix(y, predicted, num_classes, weights=weights)
    scores = classification_scores(confusion)
    values = specificities(confusion) if name == "specificity" else getattr(scores, name)
    support = scores.support
    if average == "binary" and len(values) > 2:
        raise InputError(
            f"average='binary' needs classes 0 and 1, but these run to {len(values) - 1}. "
            "Pass average=None, 'macro' or 'weighted'."
        )
    if average == "weighted":
        return xp.where(support == 0, 0, support * values).sum() / support.sum()
    return {"binary": values[1], "macro": values.mean(), None: values}[average]
