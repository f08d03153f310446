"""A model's scores on some rows, as the caller gets them."""

from dataclasses import dataclass

import numpy as np

from jaxreg.formula import report
from jaxreg.formula.frames import DataFrame, new_frame
from jaxreg.formula.scores import Scores
from jaxreg.formula.tables import Report


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """How well a model predicts some rows. It prints as a report.

    Examples
    --------
    >>> from jaxreg import formula
    >>> model = formula.logistic("y ~ x", {"x": [1, 2, 3, 4], "y": ["no", "yes", "no", "yes"]})
    >>> held_out = {"x": [0, 1, 5, 6], "y": ["no", "yes", "yes", "yes"]}
    >>> model.evaluate(held_out).statistics()["accuracy"]
    0.75
    """

    formula: str
    scores: Scores
    backend: str

    def statistics(self) -> dict[str, float]:
        """``nobs``, with ``r2`` and ``rmse`` or the scores of a classifier.

        Those are ``accuracy``, ``majority_accuracy``, ``auc`` (the mean over classes),
        ``log_loss`` and ``brier_score``. A conditional model has ``accuracy`` and ``log_loss``.
        """
        return dict(self.scores.overall)

    def by_class(self) -> DataFrame:
        """Each ``outcome`` with its ``precision``, ``recall``, ``f1``, ``auc`` and ``specificity``.

        ``auc_low`` and ``auc_high`` are DeLong's interval, at the model's level. They allow for
        its clusters or sampling weights, so a clustered model needs that column in the frame.
        """
        return new_frame(
            {"outcome": list(self.scores.classes), **self.scores.by_class}, self.backend
        )

    @property
    def confusion(self) -> np.ndarray | None:
        """Counts, with a row for each observed class and a column for each predicted one."""
        return self.scores.confusion

    def summary(self) -> Report:
        """The report, which can be exported."""
        return report.evaluation(self.formula, self.scores)

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary().to_html()
