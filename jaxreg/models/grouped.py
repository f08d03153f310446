"""Ordinal and conditional models: reading their data, and saying what is wrong with them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.programs import holds_tracer
from jaxreg.design.mesh import gathered, is_sharded
from jaxreg.errors import InputError
from jaxreg.labels import check_per_column, check_rows, column_names
from jaxreg.maths.families import Conditional, Grouped, Ordinal
from jaxreg.maths.families.conditional import UNAVAILABLE
from jaxreg.maths.families.grouped import Run
from jaxreg.maths.losses import Params
from jaxreg.models.arrays import Numbers, as_numbers, cast
from jaxreg.models.call import Call, Options, read_call, read_num_classes
from jaxreg.models.inputs import read_features, read_offset, read_per_row
from jaxreg.models.values import require


@dataclass(frozen=True)
class Ragged:
    """A conditional model's X with a row for each alternative, in groups of any sizes.

    y and the offset then have an entry for each row, and weights and clusters one for each group.
    """

    rows: Any
    runs: tuple[Run, ...]


class Layout(NamedTuple):
    """Where the rows of groups in any order go, to be `Ragged`."""

    # The row in each place, and whether that place only pads its group.
    rows: np.ndarray
    is_padding: np.ndarray
    # The groups, in the order that their weights and clusters take.
    groups: np.ndarray
    runs: tuple[Run, ...]

    def features(self, X: Any) -> Ragged:
        return Ragged(X[self.rows], self.runs)

    def marks(self, y: np.ndarray) -> np.ndarray:
        return np.where(self.is_padding, UNAVAILABLE, y[self.rows].astype(float))


def lay_out(codes: np.ndarray, y: np.ndarray) -> Layout:
    """For groups that are numbered from 0, with no gaps.

    Each run costs a loop, so similar sizes share one, and padding adds at most 42%. Groups with
    several events lie apart, as they cost more.
    """
    sizes, events = np.bincount(codes), np.bincount(codes, y == 1).astype(int)
    keys = 2 * np.ceil(2 * np.log2(sizes)) + (events > 1)
    groups = np.argsort(keys, kind="stable")
    _, firsts, lengths = np.unique(keys[groups], return_index=True, return_counts=True)
    widths, most = (np.maximum.reduceat(x[groups], firsts) for x in (sizes, events.clip(1)))
    runs = [Run(*map(int, run)) for run in zip(widths, lengths, most, strict=True)]
    runs = runs if len(runs) > 1 else [runs[0]._replace(length=None)]

    padded = widths.repeat(lengths)
    owners = groups.repeat(padded)
    within = np.arange(len(owners)) - (padded.cumsum() - padded).repeat(padded)
    is_padding = within >= sizes[owners]
    places = (sizes.cumsum() - sizes)[owners] + np.where(is_padding, 0, within)
    return Layout(np.argsort(codes, kind="stable")[places], is_padding, groups, tuple(runs))


class Data(NamedTuple):
    """What `Grouped.long_rows` takes."""

    family: Grouped
    X: Numbers
    y: Numbers
    offset: Numbers | None


def read_data(
    model: str, X: Any, y: Any, offset: Any, weights: Any, num_classes: Any, available: Any
) -> Data:
    refuse_available(model, available)
    X, y, offset = (gathered(x) if is_sharded(x) else x for x in (X, y, offset))
    if model == Ordinal.name:
        X = read_features(X)
        _refuse_other_order(getattr(y, "dtype", None))
        y = read_per_row("y", y, (len(X),))
        family: Grouped = Ordinal(read_num_classes(num_classes, y, weights))
        data = Data(family, X, y, read_offset(offset, (len(X),)))
    elif num_classes is not None:
        raise InputError(f"num_classes applies to multiclass models, but this one is {model}.")
    elif isinstance(X, Ragged):
        data = Data(Conditional(X.runs), X.rows, y, read_offset(offset, (len(y),)))
    else:
        data = _read_choices(as_numbers("X", X), as_numbers("y", y), offset, weights, available)
    if not len(data.y):
        raise InputError("X has no rows, so there is nothing to fit.")
    return data


def _refuse_other_order(dtype: Any) -> None:
    """An ordered pandas categorical is read by its values, which must then agree with its order."""
    if getattr(dtype, "ordered", False) and not dtype.categories.is_monotonic_increasing:
        raise InputError(
            "y is an ordered categorical, but labels must be whole numbers in the classes' order. "
            "Pass y.cat.codes."
        )


def refuse_available(model: Any, available: Any) -> None:
    if available is not None and model != Conditional.name:
        raise InputError(f"available applies to conditional models, but this one is {model}.")


def read_available(available: Any, shape: tuple[int, ...]) -> Any:
    flags = as_numbers("available", available)
    if flags.shape != shape:
        raise InputError(f"available has shape {flags.shape}, but needs shape {shape}.")
    if not holds_tracer(flags):
        flags = gathered(flags)
        require("available", flags, (flags == 0) | (flags == 1), "it must be True or False.")
    return flags != 0


def _read_choices(X: Numbers, y: Any, offset: Any, weights: Any, available: Any) -> Data:
    """A bad y becomes NaN, unless it is plain enough to be refused at once."""
    if X.ndim != 3 or X.shape[1] < 2:
        raise InputError(
            "X must have shape (choices, alternatives, columns), with 2 or more alternatives, but "
            f"has shape {X.shape}.{' For one feature, pass X[..., None].' * (X.ndim == 2)}"
        )
    n, size, p = X.shape
    if y.shape not in ((n,), (n, size)):
        raise InputError(
            f"y has shape {y.shape}, but needs shape {(n,)} for the number of the chosen "
            f"alternative, or {(n, size)} to mark the chosen ones."
        )
    is_open = (
        np.ones((n, size), bool) if available is None else read_available(available, (n, size))
    )
    y = y if (traced := holds_tracer(y)) else gathered(y)
    y = y if y.dtype == np.float64 else y.astype(np.float32)
    if y.ndim == 1:
        chosen, events = y[:, None] == xp.arange(size, y)[None], 1
        is_valid, is_offered = chosen.any(1), ~(chosen & ~is_open).any(1)
        rule = f"it must be the number of an alternative, from 0 to {size - 1}."
    else:
        chosen = y == 1
        is_valid, is_offered = chosen | (y == 0) | ~is_open, ~chosen | is_open
        events = size - 1 if traced else min(max(int(chosen.sum(1).max(initial=1)), 1), size - 1)
        rule = "it must be 1 for a chosen alternative, and otherwise 0."
    if not holds_tracer((y, is_open, weights)):
        is_idle = (
            np.zeros(n, bool) if weights is None else read_per_row("weights", weights, (n,)) == 0
        )
        is_idle = gathered(is_idle).reshape(n, *[1] * (y.ndim - 1))
        require("y", y, is_valid | is_idle, rule)
        require("y", y, is_offered | is_idle, "that chooses an alternative which is not available.")
    marks = xp.where(is_open, chosen.astype(np.float32), UNAVAILABLE)
    marks = xp.where((is_valid & is_offered).reshape(n, size if y.ndim > 1 else 1), marks, xp.nan)
    offset = read_offset(offset, (n, size))
    offset = None if offset is None else offset.ravel()
    return Data(
        Conditional((Run(size, None, events),)), X.reshape(n * size, p), marks.ravel(), offset
    )


def read_grouped_call(
    model: str, X: Any, y: Any, given: Options, num_classes: Any = None, available: Any = None
) -> Call:
    """`read_call`, whose weights are those of the groups."""
    weights, offset, init = given.get("weights"), given.get("offset"), given.get("init")
    check_rows(X=X, y=y, weights=weights, offset=offset, available=available)
    check_per_column(column_names(X), l1=given.get("l1"), l2=given.get("l2"))
    family, X, y, shift = read_data(model, X, y, offset, weights, num_classes, available)
    intercept = family.num_cuts > 0
    if given.get("intercept", intercept) != intercept or given.get("intercept_l2") is not None:
        raise InputError(
            f"intercept and intercept_l2 do not apply to {model} models: "
            + ("the cut points are always fitted, and free." if intercept else _CONSTANTS)
        )
    if X.shape[1] == 0 and not intercept:
        raise InputError("X has no columns, so there is nothing to fit.")
    # One number says nothing of the precision.
    offset = offset if isinstance(offset, int | float) else shift
    options = given | {"offset": offset, "intercept": intercept, "weights": None, "init": None}
    inputs, spec, check = call = read_call(family, X, y, options)

    def convert(name: str, value: Any, shape: tuple[int, ...]) -> Any:
        return cast(name, read_per_row(name, value, shape), spec.dtype, spec.at_once)

    if holds_tracer((weights, init)):
        inputs, spec, check = call.compiled(True)
    if weights is not None:
        inputs = inputs._replace(weights=convert("weights", weights, (family.count(len(y)),)))
    if init is not None:
        shapes = (X.shape[1],), (family.num_cuts,) * intercept
        parts: list[Any] = [getattr(init, name, None) for name in Params._fields]
        if any(x is None for x in parts) or tuple(map(np.shape, parts)) != shapes:
            raise InputError(
                f"init must be a Params or a Fit, with coef of shape {shapes[0]} and intercept of "
                f"shape {shapes[1]}."
            )
        inputs = inputs._replace(
            init=Params(*map(convert, ["init"] * 2, parts, shapes, strict=True))
        )
    return Call(inputs, spec, check)


_CONSTANTS = "an intercept would cancel. For each alternative's own constant, add dummy columns."
