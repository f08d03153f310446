"""Plots of fitted models. Each draws on matplotlib axes, new unless given, and returns them."""

from jaxreg.extras import requiring

with requiring("plot"):
    from jaxreg.plot.classification import calibration, confusion_matrix, roc
    from jaxreg.plot.diagnostics import residuals
    from jaxreg.plot.estimates import coefficients
    from jaxreg.plot.penalties import cross_validation, path
    from jaxreg.plot.predictions import margins, prediction
    from jaxreg.plot.regions import decision_regions

__all__ = [
    "calibration",
    "coefficients",
    "confusion_matrix",
    "cross_validation",
    "decision_regions",
    "margins",
    "path",
    "prediction",
    "residuals",
    "roc",
]
