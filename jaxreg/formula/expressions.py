"""Expressions such as ``log(income / 1000)`` as plain trees, and their values on columns."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxreg.errors import InputError
from jaxreg.formula.columns import Categories, Columns, Level, Values, as_categories
from jaxreg.formula.messages import listing, suggestion, warn
from jaxreg.formula.transforms import SMOOTH, STEPS, TRANSFORMS, NoSlopeError, Numbers
from jaxreg.formula.vetting import as_numbers, vet_groups
from jaxreg.models.values import is_whole


@dataclass(frozen=True)
class Column:
    """A column of the frame."""

    name: str


@dataclass(frozen=True)
class Call:
    """One of the functions in :mod:`jaxreg.formula.transforms`, applied to expressions."""

    function: str
    arguments: tuple["Expression", ...]
    options: dict[str, Any] = field(default_factory=dict)
    """A transform's arguments as written; after :func:`learn`, what it learnt."""


type Expression = Column | Call | Level


def columns_of(expression: Expression) -> list[str]:
    if isinstance(expression, Call):
        return list(dict.fromkeys(name for a in expression.arguments for name in columns_of(a)))
    return [expression.name] if isinstance(expression, Column) else []


def learn(expression: Expression, columns: Columns, counts: Numbers, name: str) -> Expression:
    """Fix each transform's means, knots and so on from the training rows and their frequencies."""
    if not isinstance(expression, Call):
        return expression
    arguments = tuple(learn(argument, columns, counts, name) for argument in expression.arguments)
    if any(isinstance(argument, str) for argument in arguments):
        for column in columns_of(expression):
            if isinstance(labels := columns[column], Categories):
                vet_groups(labels, column, cure="make the comparison a column of the frame")
    if expression.function not in TRANSFORMS:
        return replace(expression, arguments=arguments)
    x = numbers(arguments[0], columns, name)
    try:
        # Frequencies below 1 cannot be counts of rows, so only their proportions are used.
        counts = counts / min(1, counts.min())
        state = TRANSFORMS[expression.function].learn(x, counts, **expression.options)
    except (ValueError, TypeError) as error:
        raise InputError(f"Cannot compute {name}: {error}.") from None
    return Call(expression.function, arguments, state)


def evaluate(expression: Expression, columns: Columns, name: str) -> Values:
    """The value on complete rows. ``name`` is how the user wrote the expression."""
    if isinstance(expression, Column):
        return columns[expression.name]
    if isinstance(expression, str):
        raise InputError(f"{name} uses the text {expression!r} as a number.")
    if not isinstance(expression, Call):
        return np.asarray(float(expression))
    if any(isinstance(argument, str) for argument in expression.arguments):
        return _compare_labels(expression, columns, name)
    arguments = [numbers(argument, columns, name) for argument in expression.arguments]
    if any(argument.ndim > 1 for argument in arguments):
        raise InputError(f"In {name}, a polynomial or spline must be the outermost function.")
    with np.errstate(all="ignore"):
        result = np.asarray(_call(expression, arguments, name))
    if not np.isfinite(result).all():
        raise InputError(_undefined(expression, columns, result, name))
    return result


def numbers(expression: Expression, columns: Columns, name: str) -> Numbers:
    label = expression.name if isinstance(expression, Column) else name
    return as_numbers(evaluate(expression, columns, name), label)


def read_counts(expression: Expression, columns: Columns, name: str, whole: bool = True) -> Numbers:
    values = numbers(expression, columns, name)
    if (negative := values[values < 0]).size:
        raise InputError(f"{name!r} counts events, so it cannot be {negative[0]:g}.")
    if whole and (fractions := values[~is_whole(values)]).size:
        raise InputError(
            f"{name!r} counts events, so it cannot be {fractions[0]:g}. From a proportion and its "
            "trials, make columns of whole successes and failures."
        )
    return values.round() if whole else values


def _call(call: Call, arguments: list[Numbers], name: str) -> Any:
    if call.function in SMOOTH:
        return SMOOTH[call.function][1](*arguments)
    if call.function in STEPS:
        if any(map(np.iscomplexobj, arguments)):
            raise NoSlopeError(f"{name}, which jumps")
        return STEPS[call.function][1](*arguments)
    if call.function == "bs":
        lower, *_, upper = call.options["knots"]
        if np.any((arguments[0].real < lower) | (arguments[0].real > upper)):
            warn(f"{name} was fitted between {lower:g} and {upper:g}, and is extrapolated.")
    return TRANSFORMS[call.function].apply(*arguments, **call.options)


def _compare_labels(call: Call, columns: Columns, name: str) -> Numbers:
    subject, label = call.arguments[0], call.arguments[-1]
    column = columns[subject.name] if isinstance(subject, Column) else None
    if call.function not in ("==", "!=") or not isinstance(column, Categories):
        raise InputError(f"In {name}, text can only be compared with a factor, as in g == 'a'.")
    if label not in column.levels:
        raise InputError(f"In {name}, {label!r} is no level. {suggestion(label, column.levels)}")
    return np.asarray(STEPS[call.function][1](column.codes, column.levels.index(label)))


def _undefined(call: Call, columns: Columns, result: Numbers, name: str) -> str:
    if result.ndim == 0:
        return f"A constant in {name} is infinite or undefined."
    bad = np.asarray(~np.isfinite(result).reshape(len(result), -1).all(axis=1))
    culprits = " and ".join(
        f"{column!r} is {listing(as_categories(columns[column][bad]).levels, 3)}"
        for column in columns_of(call)
    )
    return (
        f"{name} is infinite or undefined in {bad.sum()} of {len(bad)} rows, where {culprits}. "
        "Leave those rows out, or use a transform that is defined there."
    )
