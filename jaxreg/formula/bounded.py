"""Tests and intervals for average probabilities and counts, made on a scale without bounds.

A probability's error shrinks to nothing as it nears 0 or 1, however few rows put it there.
"""

from collections.abc import Callable
from typing import Literal

import numpy as np
from jaxtyping import Float
from scipy import special

from jaxreg import contrast_se
from jaxreg.formula import response
from jaxreg.formula.fitted import Fitted
from jaxreg.formula.likelihood import FAILED_REFITS
from jaxreg.formula.messages import warn
from jaxreg.formula.multiplicity import UNADJUSTED, Tails
from jaxreg.inference.profile import profile_equations
from jaxreg.inference.result import Inference, uncentred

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


def slopes(
    model: Fitted,
    averages: Float[np.ndarray, "K q1"],
    held: Float[np.ndarray, "K q"],
    slopes_after: Callable[[Float[np.ndarray, "r q"]], Float[np.ndarray, "r K"]],
) -> Figures:
    """The test and interval of an average slope, or of each class's.

    A steeper curve has fewer rows on its steep part, so the average can seem certain when the
    coefficients are not. `held` is its gradient in them if each row's steepness is held fixed.
    """
    inference, average = model.joint_inference("errors of slopes"), averages[:, 0]
    se, held_se = _errors(inference, averages), _errors(inference, linear := np.c_[average, held])
    statistic, _, *ends = _tested(model, inference, linear, None, UNADJUSTED)
    root = np.asarray(uncentred(inference.root, inference.centre)).reshape(held.shape[1], -1)
    df, level = float(inference.df_test), float(inference.level)
    critical, own = UNADJUSTED(statistic, df, level)[1], np.arange(len(held))
    with np.errstate(all="ignore"):
        has_path = se * held_se > 0
        direction = np.where(has_path, root @ ((held @ root).T / held_se) / held_se, 0).T
        moves = np.where(has_path, ends - average, 0)[..., None] * direction
        after = slopes_after(np.vstack(list(moves))).reshape(2, len(own), -1)[:, own, own]
        changes = np.vstack([0 * average, after - average])
        along = np.sum(averages[:, 1:] * direction, axis=1) * held_se
        rest = critical * np.sqrt(np.maximum(se**2 - along**2, 0))
        reach = np.hypot([changes.min(axis=0), changes.max(axis=0)], rest)
        if model.specification.has_outcomes:
            # No one coefficient vanishes with a class's slope, so the test follows the interval.
            statistic = critical * average / np.where(average > 0, *reach)
        statistic = np.where(has_path, np.minimum(abs(statistic), abs(average) / se), average / se)
    statistic, reach = np.copysign(statistic, average), np.where(has_path, reach, critical * se)
    figures = statistic, UNADJUSTED(statistic, df, level)[0], average - reach[0], average + reach[1]
    return dict(zip(("statistic", "p_value", "conf_low", "conf_high"), figures, strict=True))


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
            warn(FAILED_REFITS)
        p_value = tails(table[0], df, level)[0]
    return table[0], p_value, table[1], table[2]


def _greatest(function: Callable[[np.ndarray], np.ndarray]) -> Float[np.ndarray, " r"]:
    """The maximum over an angle for each row, on finer and finer grids."""
    best, grid = np.zeros(1), np.linspace(-np.pi, np.pi, 65)[:, None]
    for _ in range(4):
        values = function(best + grid)
        best, grid = best + grid[values.argmax(axis=0), 0], grid / 32
    return np.asarray(values.max(axis=0))
