"""Tests and intervals for average probabilities and counts, made on a scale without bounds.

A probability's error shrinks to nothing as it nears 0 or 1, however few rows put it there.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import numpy as np
from jaxtyping import Float
from scipy import special

from jaxreg import contrast_se
from jaxreg.formula import response
from jaxreg.formula.fitted import Fitted
from jaxreg.formula.messages import warn
from jaxreg.formula.multiplicity import UNADJUSTED, Tails
from jaxreg.inference.profile import profile_equations
from jaxreg.inference.result import Inference, uncentred
from jaxreg.maths.losses import Params

Comparison = Literal["difference", "ratio", "odds_ratio"]
type Averages = Float[np.ndarray, "... q"]
"""Each average, followed by its gradient in the parameters."""
type Figures = dict[str, Float[np.ndarray, " r"]]


def applies(model: Fitted) -> bool:
    family = model.specification.scheme.family
    return model.inference is not None and not family.has_identity_link


def interval(model: Fitted, averages: Averages, level: float | None) -> Figures:
    """The ends for each average. NaN for one that has been rounded to its bound."""
    inference = model.joint_inference("errors of margins")
    _, _, *ends = _tested(model, inference, _linked(model, averages), level, UNADJUSTED)
    inverse = special.expit if model.specification.classes else np.exp
    with np.errstate(over="ignore"):
        return {"conf_low": inverse(ends[0]), "conf_high": inverse(ends[1])}


def comparison(
    model: Fitted,
    first: Averages,
    second: Averages,
    kind: Comparison = "difference",
    level: float | None = None,
    tails: Tails = UNADJUSTED,
) -> Figures:
    """One test that two averages are equal, and the interval of this kind that agrees with it."""
    inference = model.joint_inference("errors of contrasts")
    base, other = _linked(model, first), _linked(model, second)
    change = difference(base, other)
    statistic, p_value, low, high = _tested(model, inference, change, level, tails)
    critical = tails(statistic, float(inference.df_test), _level(inference, level))[1]
    se, base_se = _errors(inference, change), _errors(inference, base)
    with np.errstate(all="ignore"):
        both = change / se[:, None] + base / base_se[:, None]
        correlation = np.where(se * base_se == 0, 0, _errors(inference, both) ** 2 / 2 - 1)
        slope = np.where(se == 0, 0, correlation * base_se / se)
    apart = critical * base_se * np.sqrt(np.maximum(1 - correlation**2, 0))

    def on_ellipse(angle: np.ndarray) -> np.ndarray:
        reach = np.where(np.cos(angle) > 0, high - change[:, 0], change[:, 0] - low)
        shift = reach * np.cos(angle)
        a = base[:, 0] + slope * shift + apart * np.sin(angle)
        b = a + change[:, 0] + shift
        if kind == "odds_ratio" or (kind == "ratio" and not model.specification.classes):
            return np.asarray(np.exp(change[:, 0] + shift))
        if kind == "ratio":
            return np.asarray(np.exp(special.log_expit(b) - special.log_expit(a)))
        inverse = special.expit if model.specification.classes else np.exp
        return np.asarray(inverse(b) - inverse(a))

    with np.errstate(all="ignore"):
        low, high = -_greatest(lambda angle: -on_ellipse(angle)), _greatest(on_ellipse)
    return {"statistic": statistic, "p_value": p_value, "conf_low": low, "conf_high": high}


def slope(
    model: Fitted,
    average: Float[np.ndarray, " q"],
    held: Float[np.ndarray, " p"],
    slope_of: Callable[[Fitted], float],
) -> dict[str, float]:
    """The test and interval of an average slope, in a model with one logit.

    A steeper curve has fewer rows on its steep part, so the average can seem certain when the
    coefficients are not. `held` is its gradient in them if each row's steepness is held fixed.
    """
    inference = model.require_inference("errors of slopes")
    both = np.array([average, [average[0], 0, *held]])
    se, held_se = _errors(inference, both)
    if not se * held_se > 0:
        return {}
    (statistic,), _, *ends = _tested(model, inference, both[1:], None, UNADJUSTED)
    root = np.asarray(uncentred(inference.root, inference.centre))[0]
    direction = root @ (held @ root[1:] / held_se) / held_se

    def change_at(end: np.ndarray) -> float:
        step, fit = (end - average[0]) * direction, model.fit
        moved = replace(fit, params=Params(fit.coef + step[1:], fit.intercept + step[0]))
        return slope_of(replace(model, fit=moved)) - float(average[0])

    with np.errstate(all="ignore"):
        changes = np.array([0, *map(change_at, ends)])
    statistic = np.copysign(np.minimum(abs(statistic), abs(average[0]) / se), average[0])
    (p_value,), critical = UNADJUSTED(
        statistic[None], float(inference.df_test), float(inference.level)
    )
    rest = critical * np.sqrt(max(se**2 - (average[1:] @ direction * held_se) ** 2, 0))
    low, high = average[0] + np.hypot([changes.min(), changes.max()], rest) * [-1, 1]
    return {"statistic": statistic, "p_value": p_value, "conf_low": low, "conf_high": high}


def difference(first: Averages, second: Averages) -> Averages:
    """What cancels but for rounding is 0, or rounding over rounding would pass for a statistic."""
    return np.where(np.abs(second - first) <= 1e-14 * np.abs(first), 0, second - first)


def _linked(model: Fitted, averages: Averages) -> Float[np.ndarray, "r q"]:
    """The logits of probabilities or the logarithms of counts, with their gradients."""
    mean, gradient = np.split(averages.reshape(-1, averages.shape[-1]), [1], axis=1)
    rest = 1 - mean * bool(model.specification.classes)
    mean = np.where((mean > 0) & (rest > 0), mean, np.nan)
    return np.column_stack([np.log(mean / rest), gradient / (mean * rest)])


def _errors(inference: Inference, values: Float[np.ndarray, "r q"]) -> Float[np.ndarray, " r"]:
    se, known = np.full(len(values), np.nan), np.isfinite(values).all(axis=1)
    se[known] = contrast_se(inference, values[known, 1:])
    return se


def _level(inference: Inference, level: float | None) -> float:
    return float(inference.level) if level is None else level


def _tested(
    model: Fitted, inference: Inference, values: np.ndarray, level: float | None, tails: Tails
) -> tuple[np.ndarray, ...]:
    """The statistics, p-values and ends: Wald's, or those of Firth's likelihood."""
    estimate, se = values[:, 0], _errors(inference, values)
    df, level = float(inference.df_test), _level(inference, level)
    with np.errstate(all="ignore"):
        statistic = estimate / se
    p_value, critical = tails(statistic, df, level)
    table = np.array([statistic, estimate - critical * se, estimate + critical * se])
    if model.fit.firth and model.training is None:
        warn("Without its rows, a Firth model has only Wald's intervals here, which can mislead.")
    elif model.fit.firth and model.training is not None and (own := se > 0).any():
        matrix, data = values[own, 1:], model.specification.arrays(model.training)._asdict()
        value = matrix @ response.estimates(model.fit).ravel() - estimate[own]
        wider = float(special.erf(critical / 2**0.5))
        table[:, own] = profile_equations(model.fit, matrix, value, wider, **data)
        if np.isnan(table[:, own]).any():
            warn("Some refits did not converge, so their intervals or tests are missing.")
        p_value = tails(table[0], df, level)[0]
    return table[0], p_value, table[1], table[2]


def _greatest(function: Callable[[np.ndarray], np.ndarray]) -> Float[np.ndarray, " r"]:
    """The maximum over an angle for each row, on finer and finer grids."""
    best, grid = np.zeros(1), np.linspace(-np.pi, np.pi, 65)[:, None]
    for _ in range(4):
        values = function(best + grid)
        best, grid = best + grid[values.argmax(axis=0), 0], grid / 32
    return np.asarray(values.max(axis=0))
