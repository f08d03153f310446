"""What a model says in the units of the response: marginal effects and intervals."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Float, Inexact
from scipy import special

from jaxreg import contrast_se, distributions, prediction_se
from jaxreg.errors import InputError
from jaxreg.formula import bounded, likelihood, response
from jaxreg.formula.aliasing import undetermined
from jaxreg.formula.columns import Categories, Columns, Level, take
from jaxreg.formula.expressions import Column
from jaxreg.formula.fitted import Fitted, require_level
from jaxreg.formula.messages import suggestion, warn
from jaxreg.formula.multiplicity import UNADJUSTED, Tails
from jaxreg.formula.rows import CompleteRows
from jaxreg.formula.specification import Specification
from jaxreg.formula.transforms import NoSlopeError
from jaxreg.inference.result import Inference
from jaxreg.maths.links import plain_sigmoid

WALD_COLUMNS = ("std_error", "statistic", "p_value", "conf_low", "conf_high")
RELATIVE = (
    "a row's chance depends on the others in its group, so a value that all are given cancels. "
    "Use odds_ratios(), or predict() for a frame in which you have changed some rows."
)
_BLOCK_ENTRIES = 1 << 20


def require_variable(specification: Specification, name: str) -> None:
    if name not in specification.levels:
        advice = suggestion(name, specification.levels)
        raise InputError(f"The model has no variable {name!r}. {advice}")


def levels_of(model: Fitted, name: str) -> tuple[Level, ...]:
    """A variable's levels, with the reference first. Empty if it is continuous."""
    specification = model.specification
    require_variable(specification, name)
    for factor in specification.encoding.factors:
        if factor.expression == Column(name) and factor.levels:
            return factor.levels_from_reference
    return (0, 1) if name in model.indicators else specification.levels[name] or ()


def _blocks(model: Fitted, rows: int) -> Iterator[slice]:
    """Slices of rows, short enough that their derivatives take little memory."""
    width = (len(model.specification.classes) ** 2 + 1) * (len(model.fit.aliased) + 1)
    step = max(64, _BLOCK_ENTRIES // width)
    return (slice(start, start + step) for start in range(0, rows, step))


def average_prediction(
    model: Fitted, columns: Columns, shares: Float[np.ndarray, " n"]
) -> Inexact[np.ndarray, "K q"]:
    """The mean prediction, or each class's, followed by its gradient in the parameters."""
    specification, scheme, total = model.specification, model.specification.scheme, np.zeros(1)
    for block in _blocks(model, len(shares)):
        some, share = take(columns, block), shares[block]
        X = specification.encoding.matrix(some, len(share))
        z = response.logits(model.fit, X, specification.offset(some, len(share)))
        prediction, slopes = response.means(scheme, z), response.mean_slopes(scheme, z)
        gradient = (slopes * share) @ np.column_stack([np.ones(len(X)), X])
        total = total + np.column_stack(
            [prediction @ share, response.in_parameters(model.fit, gradient)]
        )
        _require_determined(model, X)
    return total


def _require_determined(model: Fitted, X: np.ndarray) -> None:
    if model.dependences.size and (
        undetermined(X.real, model.dependences).any()
        or undetermined(X.imag, model.dependences, constant=0).any()
    ):
        raise NoSlopeError("an aliased coefficient, which the data do not determine")


def unchecked(model: Fitted) -> Fitted:
    """The model with aliased coefficients taken as 0, for a caller that checks what that spoils."""
    return replace(model, dependences=model.dependences[:, :0])


def set_to(model: Fitted, columns: Columns, values: Mapping[str, Level], rows: int) -> Columns:
    """The same rows, with some variables set to one value in all of them."""
    columns = dict(columns)
    for name, value in values.items():
        if known := model.specification.levels[name]:
            columns[name] = Categories(np.full(rows, known.index(value)), known)
        else:
            columns[name] = np.full(rows, value)
    return columns


def average_slope(
    model: Fitted, columns: Columns, shares: Float[np.ndarray, " n"], name: str
) -> Float[np.ndarray, "K q"]:
    """The derivative of :func:`average_prediction` with respect to one variable."""
    x = np.asarray(columns[name], dtype=float)
    step = response.COMPLEX_STEP * (np.abs(x).max() or 1)
    stepped = average_prediction(model, columns | {name: x + step * 1j}, shares)
    return np.asarray(stepped.imag / step)


def _slope_figures(
    model: Fitted, columns: Columns, shares: np.ndarray, name: str, averages: np.ndarray
) -> bounded.Figures:
    specification, scheme = model.specification, model.specification.scheme
    x = np.asarray(columns[name], dtype=float)
    step = response.COMPLEX_STEP * (np.abs(x).max() or 1)
    stepped = columns | {name: x + step * 1j}

    def summed(of: Callable[[np.ndarray, Any, np.ndarray], Any]) -> np.ndarray:
        total = np.zeros(1)
        for block in _blocks(model, len(shares)):
            some, share = take(stepped, block), shares[block]
            X = specification.encoding.matrix(some, len(share))
            total = total + of(X, specification.offset(some, len(share)), share)
        return np.asarray(total / step)

    def held(X: np.ndarray, offset: Any, share: np.ndarray) -> np.ndarray:
        slopes = response.mean_slopes(scheme, response.logits(model.fit, X, offset).real)
        return response.in_parameters(model.fit, slopes * share @ np.insert(X.imag, 0, 0, axis=1))

    def slopes_after(moves: np.ndarray) -> np.ndarray:
        fits = [response.moved(model.fit, move) for move in moves]
        return summed(
            lambda X, offset, share: np.array(
                [response.means(scheme, response.logits(f, X, offset)).imag @ share for f in fits]
            )
        )

    return bounded.slopes(model, averages, summed(held), slopes_after)


def _effects_of(
    model: Fitted, columns: Columns, shares: np.ndarray, name: str
) -> dict[str, np.ndarray]:
    """Each change, above the average that it starts from. A slope starts from NaN."""
    # Absorbed effects take part in the dependences, so only a change can be held to them.
    predictor = unchecked(model.for_differences([name])) if model.absorbed else model

    def everyone_at(level: Level) -> np.ndarray:
        everyone = set_to(model, columns, {name: level}, len(shares))
        return average_prediction(predictor, everyone, shares)

    def effect(label: str, level: Level | None = None) -> np.ndarray:
        try:
            if level is None:
                change = average_slope(predictor, columns, shares, name)
                base = np.nan * change
            else:
                base = everyone_at(levels[0])
                change = everyone_at(level) - base
            if model.absorbed:
                _require_determined(model, 1j * change[:, 2:])
            return np.array([change, base])
        except NoSlopeError as reason:
            warn(
                f"The effect of {name!r} ({label}) is left missing, as it depends on {reason}. "
                "Recode the variable as a column of its own, or drop that term."
            )
            size = math.prod(model.specification.scheme.outputs)
            return np.full((2, size, 1 + response.estimates(model.fit).size), np.nan)

    levels = levels_of(model, name)
    contrasts = {f"{level} vs {levels[0]}": level for level in levels[1:]}
    if not contrasts:
        return {"slope": effect("slope")}
    return {label: effect(label, level) for label, level in contrasts.items()}


def marginal_effects(model: Fitted, rows: CompleteRows, variables: Sequence[str]) -> dict[str, Any]:
    specification = model.specification
    specification.refuse_groups("marginal effects", RELATIVE)
    likelihood.warn_of_overdispersion(model, "so these errors are too small.")
    counts = specification.counts(rows)
    effects = {
        (name, label): effect
        for name in variables
        for label, effect in _effects_of(model, rows.columns, counts / counts.sum(), name).items()
    }
    shown, base = np.stack(list(effects.values()), axis=2)
    table = wald_columns(model, shown, None, "marginal effects")
    if bounded.applies(model) and (is_pair := ~np.isnan(base[..., 0])).any():
        pairs = bounded.comparison(model, base[is_pair], (base + shown)[is_pair])
        for column, figures in pairs.items():
            table[column][is_pair.ravel()] = figures
    for k, (name, label) in enumerate(effects):
        is_slope = label == "slope" and not np.isnan(shown[0, k, 0])
        if is_slope and bounded.applies(model):
            own = _slope_figures(model, rows.columns, counts / counts.sum(), name, shown[:, k])
            for column, figure in own.items():
                table[column][k :: len(effects)] = figure
    outcomes = [label for label in specification.classes[-len(shown) :] for _ in effects]
    return ({"outcome": outcomes} if outcomes else {}) | {
        "term": [name for name, _ in effects] * len(shown),
        "contrast": [label for _, label in effects] * len(shown),
        **table,
    }


def wald_columns(
    model: Fitted,
    values: Float[np.ndarray, "... q"],
    level: float | None,
    what: str,
    tails: Tails = UNADJUSTED,
) -> dict[str, np.ndarray]:
    """A table of estimates, each followed by its gradient. A penalised model has no errors."""
    values = values.reshape(-1, values.shape[-1])
    if model.inference is None:
        return {"estimate": values[:, 0]} | {n: np.full(len(values), np.nan) for n in WALD_COLUMNS}
    return wald_table(model.joint_inference(f"errors of {what}"), values, level, tails)


def wald_table(
    inference: Inference,
    values: Float[np.ndarray, "r q"],
    level: float | None,
    tails: Tails = UNADJUSTED,
) -> dict[str, np.ndarray]:
    """The delta method."""
    level = float(inference.level) if level is None else level
    require_level(level)
    estimate, se = values[:, 0], np.full(len(values), np.nan)
    known = ~np.isnan(estimate)
    se[known] = contrast_se(inference, values[known, 1:])
    with np.errstate(all="ignore"):
        statistic = estimate / se
    p_value, critical = tails(statistic, float(inference.df_test), level)
    figures = se, statistic, p_value, estimate - critical * se, estimate + critical * se
    return {"estimate": estimate, **dict(zip(WALD_COLUMNS, figures, strict=True))}


def intervals(
    model: Fitted, rows: CompleteRows, level: float | None, for_new_row: bool = False
) -> dict[str, np.ndarray]:
    """Each row's prediction and the ends of its interval, with a column for each outcome."""
    inference = model.joint_inference("intervals")
    level = float(inference.level) if level is None else level
    require_level(level)
    quantile = distributions.t_isf((1 - level) / 2, inference.df_test)
    (X, z), scheme = model.design(rows), model.specification.scheme
    # The interval is symmetric in the logit, or each class's log-odds, which keeps it in range.
    inverse_link: Any = plain_sigmoid if scheme.is_multiclass else scheme.mean
    if scheme.is_multiclass:
        centre, se = np.empty((2, len(X), len(model.specification.classes)))
        for block in _blocks(model, len(X)):
            log_odds, slopes = response.log_odds(scheme, z[:, block])
            gradient = np.einsum("kmn,np->nkmp", slopes, np.insert(X[block], 0, 1, axis=1))
            centre[block] = log_odds.T
            se[block] = contrast_se(inference, response.in_parameters(model.fit, gradient))
    elif model.specification.groups:
        log_odds, gradient = model.specification.groups_in(rows).log_odds(z[0], X)
        se = np.asarray(contrast_se(inference, np.insert(gradient, 0, 0, axis=1)))[:, None]
        centre, inverse_link = log_odds[:, None], special.expit
    else:
        variance = np.asarray(prediction_se(inference, X)) ** 2
        if for_new_row:
            variance += inference.dispersion / rows.weights(model.specification.var_weights)
        centre, se = z.T, np.sqrt(variance)[:, None]
    margin = quantile * se
    ends = {"estimate": centre, "conf_low": centre - margin, "conf_high": centre + margin}
    return {name: inverse_link(end) for name, end in ends.items()}
