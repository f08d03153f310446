"""What a cross-validation found, as a report."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxreg.formula import report
from jaxreg.formula.fitted import NO_ERRORS, Fitted
from jaxreg.formula.tables import Report, Row, Table
from jaxreg.tuning.scores import Score
from jaxreg.tuning.validation import CrossValidation

_HEADER = ("Best", "Within one SE")


def summary(best: Fitted, one_se: Fitted, validation: CrossValidation, score: Score) -> Report:
    """The two chosen penalties side by side, and their fits' coefficients."""
    path, chosen = validation.path, [int(validation.best), int(validation.one_se)]
    mean, se = np.asarray(validation.mean)[chosen], np.asarray(validation.se)[chosen]
    rows: list[Row] = [
        (f"Penalty {name}", *(f"{value:.4g}" for value in np.asarray(values)[chosen]))
        for name, values in (("l1", path.l1), ("l2", path.l2))
        if np.any(values)
    ]
    rows += [
        (f"Held-out {_score_name(best, score)}", *(report.number(v, se.min()) for v in mean)),
        ("Its standard error", *(report.number(value, se.min()) for value in se)),
        ("Nonzero coefficients", *(f"{np.count_nonzero(m.fit.coef):,}" for m in (best, one_se))),
    ]
    coefficients, hidden = _coefficients(best, one_se)
    notes = [*_notes(validation), NO_ERRORS]
    if hidden:
        notes.insert(1, f"Coefficients that are 0 in both fits are not shown ({hidden:,}).")
    if best.dropped.rows:
        notes.append(str(best.dropped))
    tables = Table("Choices", ("", *_HEADER), tuple(rows)), coefficients
    title = f"Cross-validation of a {best.specification.kind.replace('_', '-')} model"
    return Report(title, best.specification.formula, tables, tuple(notes))


def _score_name(model: Fitted, score: Score) -> str:
    if model.specification.classes:
        return "error rate" if score == "error" else "log loss"
    return "mean squared error" if model.specification.scheme.family.has_dispersion else "loss"


def _coefficients(best: Fitted, one_se: Fitted) -> tuple[Table, int]:
    first, second = map(report.coefficient_columns, (best, one_se))
    estimates = np.column_stack([first["estimate"], second["estimate"]])
    specification, shown = best.specification, np.flatnonzero(estimates.any(axis=1))
    rows: list[Row] = []
    last: Any = None
    for index in shown:
        if "outcome" in first and (outcome := first["outcome"][index]) != last:
            rows.append((f"{outcome} against {specification.against}",))
            last = outcome
        cells = (report.number(value) if value else "0" for value in estimates[index])
        rows.append((first["term"][index], *cells))
    return Table("Coefficients", ("Term", *_HEADER), tuple(rows)), len(estimates) - len(shown)


def _notes(validation: CrossValidation) -> Iterator[str]:
    path, mean = validation.path, np.asarray(validation.mean)
    how = "leaving out each row" if validation.scores is None else f"{len(validation.scores)} folds"
    yield (
        f"Penalties tried: {len(mean):,}, by {how}. The best score flatters the model, as it was "
        "chosen for being lowest."
    )
    if failed := np.isnan(mean).sum():
        yield f"Penalties without a score, as one of their fits failed: {failed:,}."
    strength = np.asarray(path.l1 + path.l2)
    scored, best = strength[~np.isnan(mean)], strength[validation.best]
    if 0 < best == scored.min() < scored.max():
        yield "The best penalty is the weakest that was scored, so a weaker one may do better."
    elif best == scored.max() > scored.min() and np.any(path.coef[validation.best]):
        yield "The best penalty is the strongest that was scored, so a stronger one may do better."
