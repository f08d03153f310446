"""Screening the columns that need a fit of their own: factors, and any under Firth's method."""

import contextlib
import itertools
from typing import Any

import numpy as np

import jaxreg
from jaxreg import distributions
from jaxreg.errors import InputError, Status
from jaxreg.formula import likelihood
from jaxreg.formula.columns import as_categories, is_missing, take
from jaxreg.formula.encoding import learn_levels
from jaxreg.formula.expressions import Column
from jaxreg.formula.fitted import Fitted, fit_arrays, infer_rows
from jaxreg.formula.frames import Frame
from jaxreg.formula.rows import CompleteRows
from jaxreg.formula.specification import Arrays
from jaxreg.formula.syntax import Factor
from jaxreg.formula.vetting import vet_factor
from jaxreg.inference.result import stacked

_FIGURES = ("estimate", "std_error", "p_value", "log_p_value")


def split(model: Fitted, frame: Frame, names: list[str]) -> tuple[np.ndarray, list[int]]:
    """The candidates for one batch, with zeros in place of those to `refit`; and their places."""
    numeric = set(() if model.fit.firth else frame.numeric_names())
    joins = np.array([name in numeric or frame.resolve(name) in numeric for name in names])
    if joins.all():
        return frame.matrix(names), []
    candidates = np.zeros((len(frame), len(names)))
    if joins.any():
        candidates[:, joins] = frame.matrix(list(itertools.compress(names, joins)))
    return candidates, np.flatnonzero(~joins).tolist()


def refit(
    table: dict[str, Any],
    model: Fitted,
    frame: Frame,
    places: list[int],
    rows: CompleteRows,
    arrays: Arrays,
) -> dict[str, Any]:
    """The batch's table, with the rows of the other candidates filled in."""
    table = {name: values.copy() for name, values in table.items()}
    size = len(model.specification.outcomes) or 1
    for first in (place * size for place in places):
        for figure, values in _figures(model, frame, table["column"][first], rows, arrays).items():
            table[figure][first : first + size] = values
    return table


def one_by_one(
    model: Fitted, frame: Frame, names: list[str], rows: CompleteRows, arrays: Arrays
) -> dict[str, Any]:
    """The table for a model of one outcome, for which there is no batch."""
    each = [_figures(model, frame, name, rows, arrays) for name in names]
    return {"column": names} | {figure: [own[figure][0] for own in each] for figure in each[0]}


def _figures(
    model: Fitted, frame: Frame, name: str, rows: CompleteRows, arrays: Arrays
) -> dict[str, Any]:
    """A column's figures for each outcome. Several coefficients get one test, and no estimate."""
    specification, cov = model.specification, model.require_inference("tests").cov
    outcomes = len(specification.outcomes) or 1
    table: dict[str, Any] = {figure: np.full(outcomes, np.nan) for figure in _FIGURES}

    def with_status(status: str) -> dict[str, Any]:
        return table | {"status": [status] * outcomes}

    added = _design(frame, name, rows)
    if not np.isfinite(added).all():
        return with_status("INVALID_INPUT")
    arrays, p = arrays._replace(X=np.hstack([arrays.X, added])), arrays.X.shape[1]
    fit = fit_arrays(
        specification, specification.laid_out(rows, arrays), model.fit.firth, check=False
    )
    if fit.status != Status.OK:
        return with_status(Status(int(fit.status)).name)
    if fit.aliased[p:].all():
        return with_status("ALIASED")
    with contextlib.suppress(InputError):  # A robust error may rest on one row.
        inference = infer_rows(specification, fit, rows, arrays, cov=cov)
        for k, estimated in enumerate(inference.estimated):
            first = len(estimated) - added.shape[1]
            own = np.flatnonzero(estimated[first:]) + first
            matrix = np.eye(inference.estimated.size)[k * len(estimated) + own]
            if fit.firth:
                ratio = likelihood.ratios(fit, arrays, [matrix])[0]
                table["log_p_value"][k] = distributions.chi2_logsf(ratio, len(own))
            elif len(own):
                table["log_p_value"][k] = jaxreg.wald_test(inference, matrix).log_p_value
            if len(own) == 1 and added.shape[1] <= 2:
                table["estimate"][k] = stacked(inference.estimate)[k, own[0]]
                table["std_error"][k] = stacked(inference.se)[k, own[0]]
    table["p_value"] = np.exp(table["log_p_value"])
    return with_status("INVALID_INPUT" if np.isnan(table["p_value"]).any() else "OK")


def _design(frame: Frame, name: str, rows: CompleteRows) -> np.ndarray:
    """The column, or an indicator for each level, with the first last, to be aliased if any is."""
    if frame.resolve(name) in frame.numeric_names():
        return np.asarray(frame.matrix([name])[rows.positions])
    values = take({name: frame.read(name)}, rows.positions)[name]
    if isinstance(values, np.ndarray):
        return values[:, None]
    if is_missing(values).any():
        return np.full((len(rows), 1), np.nan)
    labels = as_categories(values)
    if len(labels.levels) > 1:
        vet_factor(labels, name)
        learn_levels(Factor(name, Column(name)), labels, None)  # It may refuse.
    return np.asarray(labels.codes[:, None] == np.roll(np.arange(len(labels.levels)), -1), float)
