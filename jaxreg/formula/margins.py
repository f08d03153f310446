"""Average predictions as variables are set to chosen values, and comparisons between them."""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, get_args

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.errors import CollinearityWarning, InputError
from jaxreg.formula import bounded, effects, likelihood
from jaxreg.formula.aliasing import undetermined
from jaxreg.formula.bounded import Comparison as Comparison
from jaxreg.formula.columns import Level, as_categories, take
from jaxreg.formula.fitted import Fitted
from jaxreg.formula.frames import DataFrame, Frame
from jaxreg.formula.messages import IncompleteRowsWarning, listing, suggestion, warn
from jaxreg.formula.multiplicity import Adjustment, adjusted
from jaxreg.formula.rows import CompleteRows
from jaxreg.formula.transforms import NoSlopeError
from jaxreg.formula.typical import values_of

type Names = str | Sequence[str] | None
type Groups = dict[tuple[tuple[str, Level], ...], np.ndarray]
"""The rows of each group, by its variables and their values."""

_OWN_COLUMNS = ("outcome", "contrast", "estimate", *effects.WALD_COLUMNS)


class _Averages(NamedTuple):
    labels: list[dict[str, Level]]
    """What each cell's variables were set to, and its group. The first variable varies slowest."""
    values: Float[np.ndarray, "K cells q"]
    """Each average prediction, followed by its gradient in the parameters."""
    is_known: Bool[np.ndarray, " cells"]


def heading(name: str) -> str:
    """A variable's column, which must not take the place of one of the table's own."""
    return f"{name}_" if name in _OWN_COLUMNS else name


def as_names(names: Names, role: str) -> list[str]:
    listed: Any = [] if names is None else [names] if isinstance(names, str) else names
    if not isinstance(listed, list | tuple) or not all(isinstance(n, str) for n in listed):
        raise InputError(
            f"{role} must be a name or a list of names, not {type(names).__name__}. Values go in "
            "at, as in at={'age': [20, 40]}."
        )
    return list(dict.fromkeys(listed))


def groups_of(rows: CompleteRows, by: Names, frame: DataFrame) -> Groups:
    """Split the rows by the values that they hold. A frame may split them by any of its columns."""
    groups: Groups = {(): np.arange(len(rows))}
    for name in as_names(by, "by"):
        if name not in rows.columns and frame is None:
            raise InputError(
                f"The model has no variable {name!r}. {suggestion(name, rows.columns)} To group by "
                "another column, pass the frame."
            )
        found = as_categories(
            rows.columns[name] if name in rows.columns else Frame(frame).read(name)[rows.positions]
        )
        if missing := int((found.codes < 0).sum()):
            message = f"Left out {missing:,} of {len(rows):,} rows, where {name!r} is missing."
            warn(message, IncompleteRowsWarning)
        groups = {
            (*key, (name, found.levels[code])): own[found.codes[own] == code]
            for key, own in groups.items()
            for code in np.unique(found.codes[own])
            if code >= 0
        }
    if not groups:
        raise InputError(f"No row has a value for {listing(as_names(by, 'by'))}.")
    return groups


def _averages(
    model: Fitted, rows: CompleteRows, groups: Groups, names: list[str], at: Mapping[str, Any]
) -> _Averages:
    if not isinstance(at, Mapping):
        raise InputError("at must map variables to values, as in at={'age': [20, 40]}.")
    specification = model.specification
    specification.refuse_groups("margins or contrasts of them", effects.RELATIVE)
    grid = {name: values_of(model, name, at, rows) for name in dict.fromkeys([*names, *at])}
    if both := [name for name, _ in next(iter(groups)) if name in grid]:
        raise InputError(
            f"{both[0]!r} cannot both be set and define the groups. To do that, copy it to another "
            "column, and pass the frame."
        )
    likelihood.warn_of_overdispersion(model, "so these errors are too small.")
    counts = specification.counts(rows)
    parts = {
        key: (take(rows.columns, own), counts[own] / counts[own].sum())
        for key, own in groups.items()
    }
    labels, cells, known = [], [], []
    for values, (key, (columns, shares)) in itertools.product(
        itertools.product(*grid.values()), parts.items()
    ):
        setting = dict(zip(grid, values, strict=True))
        labels.append(setting | dict(key))
        columns = effects.set_to(model, columns, setting, len(shares))
        try:
            cells.append(effects.average_prediction(model, columns, shares))
            known.append(True)
        except NoSlopeError:
            cells.append(effects.average_prediction(effects.unchecked(model), columns, shares))
            known.append(False)
    stacked, is_known = np.stack(cells, axis=1), np.array(known)
    # A linear average is the prediction for the average row, which is also its gradient.
    if specification.scheme.family.has_identity_link:
        is_known |= ~undetermined(stacked[0, :, 2:], model.dependences)
    return _Averages(labels, stacked, is_known)


def margins(
    model: Fitted,
    rows: CompleteRows,
    groups: Groups,
    variables: Names,
    at: Mapping[str, Any],
    level: float | None,
) -> dict[str, Any]:
    model.refuse_absorbed("margins", "their errors would need the effects'. Use contrasts.")
    labels, values, is_known = _averages(model, rows, groups, as_names(variables, "variables"), at)
    values = _where_known(values, is_known, labels)
    table = effects.wald_columns(model, values, level, "margins")
    if bounded.applies(model):
        for name, end in bounded.interval(model, values, level).items():
            is_rounded = np.isin(table["estimate"], (0, 1)) & np.isnan(end)
            table[name] = np.where(is_rounded, table[name].clip(0, 1), end)
    return _label_columns(model, labels) | table


def contrasts(
    model: Fitted,
    rows: CompleteRows,
    groups: Groups,
    variable: str,
    at: Mapping[str, Any],
    kind: Comparison,
    adjust: Adjustment | None,
    level: float | None,
) -> dict[str, Any]:
    if not isinstance(variable, str):
        raise InputError("contrasts compares the values of one variable. Put others in by or at.")
    for name, given, choices in (
        ("kind", kind, get_args(Comparison)),
        ("adjust", adjust, (None, *get_args(Adjustment))),
    ):
        if given not in choices:
            raise InputError(f"{name} cannot be {given!r}. {suggestion(given, choices)}")
    if kind == "odds_ratio" and not model.specification.classes:
        raise InputError(f"A {model.fit.model} model predicts no odds. Use kind='ratio'.")
    if kind != "difference":
        model.refuse_absorbed("ratios of margins", "the effects cancel only from a difference.")
    model = model.for_differences([variable])
    labels, values, is_known = _averages(model, rows, groups, [variable], at)
    cells = np.arange(len(labels)).reshape(len({label[variable] for label in labels}), -1)
    if len(cells) < 2:
        raise InputError(f"A contrast needs two values of {variable!r}. Give them in at.")
    first, second = (cells[side].ravel() for side in np.triu_indices(len(cells), 1))
    pairs = [
        {None: f"{labels[b][variable]} vs {labels[a][variable]}"}
        | {name: value for name, value in labels[a].items() if name != variable}
        for a, b in zip(first, second, strict=True)
    ]
    known = np.where(is_known[:, None], values, np.nan)
    scaled = values if kind == "difference" else _logarithms(known, kind)
    change = bounded.difference(scaled[:, first], scaled[:, second])
    both_known = is_known[first] & is_known[second]
    if kind == "difference" and model.specification.scheme.family.has_identity_link:
        both_known |= ~undetermined(change[0, :, 2:], model.dependences, constant=0)
    sizes = np.isin(cells, [first[both_known], second[both_known]]).sum(axis=0).tolist()
    tails = partial(adjusted, adjust, sizes=sizes * len(values))
    change = _where_known(change, both_known, pairs)
    table = effects.wald_columns(model, change, level, "contrasts", tails)
    if kind != "difference":
        with np.errstate(over="ignore"):
            table |= {name: np.exp(table[name]) for name in ("estimate", "conf_low", "conf_high")}
        table["std_error"] = table["std_error"] * table["estimate"]
    if bounded.applies(model):
        table |= bounded.comparison(model, known[:, first], known[:, second], kind, level, tails)
    return _label_columns(model, pairs) | table


def _logarithms(values: Float[np.ndarray, "K cells q"], kind: Comparison) -> np.ndarray:
    """The logarithms of the averages, or of their odds, with their gradients."""
    mean = values[..., :1]
    rest = 1 - mean * (kind == "odds_ratio")
    if (bad := mean[(mean <= 0) | (rest <= 0)]).size:
        raise InputError(
            f"One of the average predictions is {bad[0]:.4g}, so there is no "
            f"{kind.replace('_', ' ')} on a logarithmic scale. Use kind='difference'."
        )
    return np.concatenate([np.log(mean / rest), values[..., 1:] / (mean * rest)], axis=-1)


def _where_known(values: np.ndarray, is_known: np.ndarray, labels: Sequence[Any]) -> np.ndarray:
    if lost := [", ".join(map(str, own.values())) for own in itertools.compress(labels, ~is_known)]:
        warn(
            f"The data cannot determine the answer for {listing(lost)}, so it is left missing. It "
            "rests on an aliased coefficient, as when a combination of levels has no rows.",
            CollinearityWarning,
        )
    return np.where(is_known[:, None], values, np.nan)


def _label_columns(model: Fitted, labels: Sequence[Mapping[Any, Level]]) -> dict[str, Any]:
    outcomes = model.specification.classes if model.specification.is_multiclass else ()
    columns = {"outcome": [k for k in outcomes for _ in labels]} if outcomes else {}
    for name in labels[0]:
        values = [label[name] for label in labels] * (len(outcomes) or 1)
        # 2.0 is the level 2, but a column has one type.
        if any(isinstance(value, float) for value in values):
            values = [*map(float, values)]
        columns["contrast" if name is None else heading(name)] = values
    return columns
