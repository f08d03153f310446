"""Weighted measures of how well predictions match the truth.

The truth comes first, and classes are numbered from 0. ``weights`` are frequencies: 3 equals three
copies of the row, and 0 equals deleting it, whatever it holds. A bad value raises
:class:`~jaxreg.InputError`, or gives NaN under a trace. A ratio of 0 to 0 is NaN.

The true classes may be given as probabilities: of class 1 of two, or in a column for each class. A
row then counts as one row of each class, with those shares of its weight.
"""

from jaxreg.metrics.delong import AucInterval, auc_interval
from jaxreg.metrics.labels import (
    ClassScores,
    accuracy,
    classification_scores,
    confusion_matrix,
    f1,
    precision,
    recall,
    specificity,
)
from jaxreg.metrics.probabilities import (
    Calibration,
    brier_score,
    calibration_curve,
    log_loss,
)
from jaxreg.metrics.ranking import (
    RocCurve,
    Threshold,
    best_threshold,
    cost_threshold,
    roc_auc,
    roc_curve,
)
from jaxreg.metrics.regression import r2, rmse

__all__ = [
    "AucInterval",
    "Calibration",
    "ClassScores",
    "RocCurve",
    "Threshold",
    "accuracy",
    "auc_interval",
    "best_threshold",
    "brier_score",
    "calibration_curve",
    "classification_scores",
    "confusion_matrix",
    "cost_threshold",
    "f1",
    "log_loss",
    "precision",
    "r2",
    "recall",
    "rmse",
    "roc_auc",
    "roc_curve",
    "specificity",
]
