"""jaxreg's fitters as scikit-learn estimators, for pipelines, searches and cross-validation."""

from jaxreg.extras import requiring

with requiring("sklearn"):
    from jaxreg.sklearn.estimators import LinearRegression, LogisticRegression

__all__ = ["LinearRegression", "LogisticRegression"]
