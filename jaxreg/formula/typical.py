"""The values at which a variable is shown, and at which the others are held meanwhile."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxreg.errors import CollinearityWarning, InputError
from jaxreg.formula.aliasing import undetermined
from jaxreg.formula.columns import Columns, Level, as_categories, as_level, recode
from jaxreg.formula.effects import RELATIVE, intervals, levels_of, require_variable, unchecked
from jaxreg.formula.expressions import Call, Expression, columns_of, evaluate
from jaxreg.formula.fitted import Fitted
from jaxreg.formula.messages import suggestion, warn
from jaxreg.formula.rows import CompleteRows
from jaxreg.formula.transforms import STEPS


def typical_rows(
    model: Fitted, varying: Mapping[str, Sequence[Any]], at: Mapping[str, Any]
) -> dict[str, Any]:
    """Columns in which some variables vary, and the others are given or else typical."""
    model.specification.refuse_groups("prediction for a typical row", RELATIVE)
    if not varying or any(np.ndim(values) != 1 for values in varying.values()):
        raise InputError("varying must map variables to lists of values, as in {'age': [20, 40]}.")
    specification, length = model.specification, len(next(iter(varying.values())))
    for name in (*varying, *at):
        require_variable(specification, name)
    fixed = (name for name in specification.levels if name not in varying)
    return {**varying, **{n: [at[n] if n in at else _typical(model, n)] * length for n in fixed}}


def _typical(model: Fitted, name: str) -> Any:
    specification, rows = model.specification, model.training_rows(f"a typical value of {name!r}")
    counts, values = specification.counts(rows), rows.columns[name]
    if levels := levels_of(model, name):
        return levels[np.bincount(recode(values, levels, name).codes, counts).argmax()]
    x = np.asarray(values, dtype=float)
    mean = np.average(x, weights=counts)
    factors = (*specification.encoding.factors, *(factor for _, factor in specification.offsets))
    steps = [step for f in factors for step in _steps(f.expression, name, f.levels is not None)]
    if not steps:
        return mean

    def sides(columns: Columns) -> np.ndarray:
        return np.column_stack([np.asarray(evaluate(step, columns, name)) for step in steps])

    # The mean may lie where few rows do, so it serves only if it is on the commonest side.
    found, side = sides(rows.columns), np.zeros(len(x), np.intp)
    for column in found.T:
        side = as_categories(side * len(x) + as_categories(column).codes).codes
    common = np.flatnonzero(side == np.bincount(side, counts).argmax())
    if np.array_equal(sides(rows.columns | {name: np.full_like(x, mean)})[common], found[common]):
        return mean
    return float(np.quantile(x[common], 0.5, weights=counts[common], method="inverted_cdf"))


def _steps(expression: Expression, name: str, is_categorical: bool = False) -> Iterator[Expression]:
    """The parts of an expression that jump as this variable changes."""
    if isinstance(expression, Call) and name in columns_of(expression):
        if is_categorical or expression.function in STEPS:
            yield expression
        else:
            for argument in expression.arguments:
                yield from _steps(argument, name)


def grid_of(model: Fitted, name: str, points: int) -> Sequence[Any]:
    """A variable's levels, or evenly spaced values across its training range."""
    if levels := levels_of(model, name):
        return list(levels)
    values = np.asarray(model.training_rows(f"the range of {name!r}").columns[name])
    return list(np.linspace(values.min(), values.max(), points))


def values_of(
    model: Fitted, name: str, at: Mapping[str, Any], rows: CompleteRows | None = None
) -> list[Level]:
    """The values that ``at`` gives a variable, or else its levels, or else its quartiles."""
    levels = levels_of(model, name)
    if name not in at:
        if levels:
            return list(levels)
        rows = model.training_rows(f"the quartiles of {name!r}") if rows is None else rows
        x, counts = np.asarray(rows.columns[name]), model.specification.counts(rows)
        quartiles = np.quantile(x, [0.25, 0.5, 0.75], weights=counts, method="inverted_cdf")
        return list(dict.fromkeys(map(as_level, quartiles)))
    is_several = isinstance(at[name], Iterable) and not isinstance(at[name], str)
    values = list(dict.fromkeys(map(as_level, at[name] if is_several else [at[name]])))
    if not values:
        raise InputError(f"at gives {name!r} no values.")
    # A column of 0 and 1 may be set to a share between them.
    levels = () if name in model.indicators else levels
    for value in values:
        if levels and value not in levels:
            raise InputError(f"{value!r} is not a level of {name!r}. {suggestion(value, levels)}")
        if not levels and (isinstance(value, str) or not np.isfinite(float(value))):
            raise InputError(f"{name!r} can be set only to finite numbers, not {value!r}.")
    return [levels[levels.index(value)] for value in values] if levels else values


def profile_of(model: Fitted, rows: CompleteRows) -> dict[str, np.ndarray]:
    """Made-up rows' predictions and intervals, missing where the data do not determine them."""
    specification, lenient = model.specification, unchecked(model)
    if model.inference is not None:
        figures = intervals(lenient, rows, None)
    else:
        estimate = lenient.predictions(rows).reshape(len(rows), -1)
        estimate = estimate if specification.is_multiclass else estimate[:, -1:]
        missing = estimate * np.nan
        figures = {"estimate": estimate, "conf_low": missing, "conf_high": missing}
    lost = undetermined(specification.encoding.matrix(rows.columns, len(rows)), model.dependences)
    if lost.any():
        warn(
            f"The data cannot determine {lost.sum()} of these {len(rows)} predictions, so they are "
            "left missing. They rest on an aliased coefficient, as when a combination of levels "
            "has no rows.",
            CollinearityWarning,
        )
    return {name: np.where(lost[:, None], np.nan, values) for name, values in figures.items()}
