"""Upper tails of the normal, t, chi-squared and F distributions, their logarithms and inverses.

Arguments broadcast. Degrees of freedom may be fractional, and those of t and of F's denominator
may be infinite; any that are not positive give NaN. The relative error stays small far into the
tail, and the logarithms stay accurate after the probabilities have underflowed.
"""

from jaxreg.distributions.functions import (
    chi2_isf,
    chi2_logsf,
    chi2_sf,
    f_isf,
    f_logsf,
    f_sf,
    normal_isf,
    normal_logsf,
    normal_sf,
    t_isf,
    t_logsf,
    t_sf,
)

__all__ = [
    "chi2_isf",
    "chi2_logsf",
    "chi2_sf",
    "f_isf",
    "f_logsf",
    "f_sf",
    "normal_isf",
    "normal_logsf",
    "normal_sf",
    "t_isf",
    "t_logsf",
    "t_sf",
]
