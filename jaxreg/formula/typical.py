"""The values at which a variable is shown, and at which the others are held meanwhile."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxreg.errors import InputError
from jaxreg.formula.columns import Columns, as_categories, recode
from jaxreg.formula.effects import levels_of, require_variable
from jaxreg.formula.expressions import Call, Expression, columns_of, evaluate
from jaxreg.formula.fitted import Fitted
from jaxreg.formula.transforms import STEPS


def typical_rows(
    model: Fitted, varying: Mapping[str, Sequence[Any]], at: Mapping[str, Any]
) -> dict[str, Any]:
    """Columns in which some variables vary, and the others are given or else typical."""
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
