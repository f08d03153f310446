"""From a data frame to a report: formulas, for pandas and polars."""

from jaxreg.extras import requiring

with requiring("formula"):
    from jaxreg.formula.evaluation import Evaluation
    from jaxreg.formula.fitters import conditional, linear, logistic, ordinal, poisson
    from jaxreg.formula.likelihood import OverdispersionWarning
    from jaxreg.formula.messages import IncompleteRowsWarning
    from jaxreg.formula.model import Model, compare
    from jaxreg.formula.scores import Outcomes
    from jaxreg.formula.selection import Selection, select
    from jaxreg.formula.side_by_side import table
    from jaxreg.formula.tables import Report
    from jaxreg.formula.tuning import Tuning, cross_validate

__all__ = [
    "Evaluation",
    "IncompleteRowsWarning",
    "Model",
    "Outcomes",
    "OverdispersionWarning",
    "Report",
    "Selection",
    "Tuning",
    "compare",
    "conditional",
    "cross_validate",
    "linear",
    "logistic",
    "ordinal",
    "poisson",
    "select",
    "table",
]
