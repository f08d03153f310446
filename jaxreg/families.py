"""The families that :func:`~jaxreg.fit_glm` takes, as does any array function's ``model``."""

from jaxreg.maths.families import Binomial, Custom, Poisson

__all__ = ["Binomial", "Custom", "Poisson"]
