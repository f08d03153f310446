"""Tests and intervals that allow for how many pairs were compared."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np
from jaxtyping import Float
from scipy import special

from jaxreg import distributions

Adjustment = Literal["tukey", "holm", "bonferroni"]
type Tails = Callable[[np.ndarray, float, float], tuple[np.ndarray, float]]
"""From statistics, their degrees of freedom and a level, to p-values and a critical value."""


def adjusted(
    method: Adjustment | None, t: Float[np.ndarray, " r"], df: float, level: float, sizes: list[int]
) -> tuple[Float[np.ndarray, " r"], float]:
    """The p-values, and the critical value. `sizes` counts the means in each set of pairs."""
    p, known = np.array(2 * distributions.t_sf(np.abs(t), df)), np.flatnonzero(~np.isnan(t))
    count = max(1, len(known)) if method else 1
    critical = float(distributions.t_isf((1 - level) / 2 / count, df))
    if method == "holm":
        order = known[np.argsort(p[known])]
        p[order] = np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1))
    elif method == "tukey" and count > 1:
        # Tukey's method within each set, and Bonferroni's between them.
        kinds = np.unique([size for size in sizes if size > 1], return_counts=True)

        def chance(t: float) -> float:
            return float(sum(n * largest_pair_sf(t, k, df) for k, n in zip(*kinds, strict=True)))

        p[known] = [min(chance(abs(t[i])), count * p[i]) for i in known]
        low = 0.0
        for _ in range(36):
            middle = (low + critical) / 2
            low, critical = (middle, critical) if chance(middle) > 1 - level else (low, middle)
    else:
        p *= count
    return np.minimum(p, 1), critical


UNADJUSTED: Tails = partial(adjusted, None, sizes=[])


def largest_pair_sf(t: float, means: int, df: float) -> float:
    """The chance that some pair of equal means has a statistic over t: the studentised range.

    The trapezoid rule, about each integrand's peak, spares the slow import of `scipy.stats`.
    """
    if t == math.inf:
        return 0.0
    scale, weights = np.ones(1), np.ones(1)
    if df < math.inf:
        # The logarithm of the estimated standard deviation. Small ones make up the tail.
        reach = 6 / math.sqrt(df)
        u = np.arange(-reach - 25 / df - math.log1p(t * t / df) / 2, reach, min(0.08, reach / 14))
        scale, weights = np.exp(u), np.exp(df * (u - np.expm1(2 * u) / 2))
    width, step = math.sqrt(2) * t * scale[:, None], 0.2
    largest = width / 2 + np.arange(-8, 8, step)
    below = special.ndtr(largest)
    with np.errstate(divide="ignore"):
        some_far = -np.expm1((means - 1) * np.log1p(-special.ndtr(largest - width) / below))
    density = means * below ** (means - 1) * np.exp(-(largest**2) / 2) / math.sqrt(2 * math.pi)
    return float(np.average((density * some_far).sum(axis=1) * step, weights=weights))
