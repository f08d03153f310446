"""Plots of how well a classifier predicts.

Each takes a formula model and, optionally, a frame; or the true labels and their probabilities.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from jaxreg import metrics
from jaxreg.errors import InputError
from jaxreg.labels import check_rows
from jaxreg.plot import canvas


class _Predictions(NamedTuple):
    observed: np.ndarray
    predicted: np.ndarray
    weights: Any
    classes: Sequence[object]
    caption: str


def _read(source: Any, data: Any, weights: Any) -> _Predictions:
    """Labels and a column of probabilities for each class, from either form of call."""
    if hasattr(source, "outcomes"):
        if not source.classes or weights is not None:
            raise InputError("This plot needs a classifier, which takes weights from the frame.")
        return _Predictions._make([*source.outcomes(data), " (in-sample)" if data is None else ""])
    if data is None or np.ndim(data) not in (1, 2):
        raise InputError("Pass a formula model, or the labels and then their probabilities.")
    check_rows(y=source, probability=data, weights=weights)
    predicted = np.asarray(data, dtype=float)
    if predicted.ndim == 1:
        predicted = np.column_stack([1 - predicted, predicted])
    observed, count = np.asarray(source), predicted.shape[1]
    # This refuses labels that have no column of probabilities.
    metrics.confusion_matrix(observed, np.zeros(len(predicted)), count, weights=weights)
    return _Predictions(observed, predicted, weights, range(count), "")


def _against_rest(rows: _Predictions, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's share of class k, and its predicted probability."""
    y = rows.observed.astype(float)
    share = y[:, k] if y.ndim > 1 else np.maximum(1 - abs(y - k), 0)
    return share, rows.predicted[:, k]


def _events(rows: _Predictions) -> range:
    """The classes that get a curve: both of two would say the same."""
    return range(len(rows.classes) == 2, len(rows.classes))


def _unit_square(ax: Axes, x: str, y: str) -> None:
    ax.plot([0, 1], [0, 1], **canvas.GUIDE)
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    canvas.name_axes(ax, x, y)


def roc(
    source: Any, data: Any = None, *, weights: ArrayLike | None = None, ax: Axes | None = None
) -> Axes:
    """The ROC curve and its area. With more than two classes, each against the rest.

    Parameters
    ----------
    source, data
        A formula model and a frame, by default its training rows. Or labels from 0 and their
        probabilities, as :func:`jaxreg.predict_proba` gives them.
    weights
        Frequencies, for labels given as an array.

    Examples
    --------
    >>> from jaxreg import plot
    >>> plot.roc([0, 0, 1, 1], [0.1, 0.6, 0.4, 0.9]).get_legend().get_texts()[0].get_text()
    '1: AUC 0.750'
    """
    rows, ax = _read(source, data, weights), canvas.axes(ax, (4.2, 4.0))
    lines: list[Artist] = []
    labels = []
    for k in _events(rows):
        pair = _against_rest(rows, k)
        curve = metrics.roc_curve(*pair, weights=rows.weights)
        lines += ax.plot(curve.false_positive_rate, curve.true_positive_rate, color=f"C{k}")
        labels.append(f"{rows.classes[k]}: AUC {metrics.roc_auc(*pair, weights=rows.weights):.3f}")
    _unit_square(ax, f"false positive rate{rows.caption}", "true positive rate")
    canvas.legend(ax, lines, labels, loc="lower right")
    return ax


def calibration(
    source: Any,
    data: Any = None,
    *,
    bins: int = 10,
    weights: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """How often each class occurred, against its predicted probability, in bins of equal weight.

    The arguments are those of :func:`roc`.

    Examples
    --------
    >>> from jaxreg import plot
    >>> ax = plot.calibration([0, 1, 1, 1], [0.4, 0.4, 0.9, 0.9], bins=2)
    >>> ax.lines[0].get_xydata().tolist()
    [[0.4, 0.5], [0.9, 1.0]]
    """
    rows, ax = _read(source, data, weights), canvas.axes(ax, (4.2, 4.0))
    lines: list[Artist] = []
    for k in _events(rows):
        pair = _against_rest(rows, k)
        curve = metrics.calibration_curve(*pair, bins, strategy="quantile", weights=rows.weights)
        filled = np.asarray(curve.weight) > 0
        lines += ax.plot(
            curve.predicted[filled], curve.observed[filled], "o-", color=f"C{k}", markersize=4
        )
    _unit_square(ax, f"predicted probability{rows.caption}", "observed frequency")
    canvas.legend(ax, lines, [rows.classes[k] for k in _events(rows)], loc="upper left")
    return ax


def confusion_matrix(
    source: Any, data: Any = None, *, weights: ArrayLike | None = None, ax: Axes | None = None
) -> Axes:
    """Counts of observed against likeliest class, shaded by their share of the observed class.

    The arguments are those of :func:`roc`.

    Examples
    --------
    >>> from jaxreg import plot
    >>> ax = plot.confusion_matrix([0, 0, 1, 1], [0.1, 0.6, 0.7, 0.9])
    >>> [text.get_text() for text in ax.texts]
    ['1', '1', '0', '2']
    """
    rows = _read(source, data, weights)
    if not np.all((rows.predicted >= 0) & (rows.predicted <= 1)):
        raise InputError("Pass probabilities from 0 to 1, as predict_proba gives them, not labels.")
    size, likeliest = len(rows.classes), rows.predicted.argmax(axis=1)
    counts = np.asarray(
        metrics.confusion_matrix(rows.observed, likeliest, size, weights=rows.weights)
    )
    totals = counts.sum(axis=1, keepdims=True)
    shares = counts / np.where(totals > 0, totals, 1)
    ax = canvas.axes(ax, (4.4, 4.0))
    edges = np.arange(size + 1) - 0.5
    ax.pcolormesh(edges, edges, shares, cmap="Blues", vmin=0, vmax=1)
    ax.set(aspect="equal", ylim=(size - 0.5, -0.5))
    for (i, j), count in np.ndenumerate(counts if size <= 20 else np.empty((0, 0))):
        label = f"{count:,.1f}".removesuffix(".0")
        ink = "white" if shares[i, j] > 0.55 else "black"
        ax.text(
            j, i, label, ha="center", va="center", color=ink, size="small" if size > 5 else None
        )
    canvas.name_ticks(ax.xaxis, rows.classes)
    canvas.name_ticks(ax.yaxis, rows.classes)
    if sum(len(str(label)) + 2 for label in rows.classes) > 36:
        ax.tick_params(axis="x", labelrotation=90)
    canvas.name_axes(ax, f"predicted{rows.caption}", "observed")
    return ax
