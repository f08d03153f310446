"""Several models in one table, as a paper prints them."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from jaxreg.errors import InputError
from jaxreg.formula import report, response
from jaxreg.formula.choosing import Names, chosen_terms, hidden_note
from jaxreg.formula.encoding import subject
from jaxreg.formula.messages import suggestion
from jaxreg.formula.model import Model
from jaxreg.formula.plugin import absorbed_effects, cluster_counts, kind_of_errors, response_name
from jaxreg.formula.tables import Gloss, Report, Row, Table

type Cells = dict[str, tuple[str, str]]
"""For each coefficient, its estimate and what goes below that."""

_STATISTICS = ("nobs", "r2", "within_r2", "pseudo_r2", "loglik", "aic")


def table(
    models: Model | Iterable[Model] | Mapping[str, Model],
    *,
    names: Sequence[str] | None = None,
    keep: Names = None,
    drop: Names = None,
    rename: Mapping[str, str] | None = None,
    below: Literal["std_error", "interval"] | None = None,
    ratios: bool = False,
    stars: Sequence[float] = (0.05, 0.01, 0.001),
    statistics: Sequence[str] | None = None,
    digits: int = 3,
    title: str = "",
) -> Report:
    """Set models side by side, with a column for each, or for each outcome of a multiclass model.

    Parameters
    ----------
    models
        Fitted formulas, or a mapping from their names to them.
    names
        The models' names. The default is (1), (2) and so on.
    keep, drop
        The terms to show, in order, and those to hide. A term's name picks all of its columns.
    rename
        Labels for coefficients, variables, responses, absorbed effects and clusters. Coefficients
        of different models that get one label share a row.
    below
        What goes under an estimate. The default is its standard error, or a ratio's interval.
    ratios
        Whether to show odds ratios or rate ratios, and no intercept.
    stars
        An estimate gets a star for each of these that its p-value is below.
    statistics
        The keys of :meth:`Model.statistics` to show.
    digits
        The least number of decimals. A small estimate gets more.
    title
        A line above the table.

    Examples
    --------
    >>> from jaxreg import formula
    >>> frame = {"x": [1, 2, 3, 4, 5, 6, 7], "y": [3, 5, 7, 8, 11, 14, 14]}
    >>> models = [formula.linear("y ~ x", frame), formula.linear("y ~ x", frame, cov="HC3")]
    >>> print(formula.table(models, keep="x").to_markdown().splitlines()[6])
    |  | (0.142) | (0.193) |
    """
    named = _named(models, names)
    below = below or ("interval" if ratios else "std_error")
    if below not in ("std_error", "interval") or (ratios and below != "interval"):
        raise InputError(
            f"below is {below!r}, but must be 'interval' or, without ratios, 'std_error'."
        )
    stars = stars or ()
    if not isinstance(stars, Sequence) or not all(
        isinstance(p, float) and 0 < p < 1 for p in stars
    ):
        raise InputError(f"stars is {stars!r}, but must be p-values, such as (0.1, 0.05), or ().")
    if not isinstance(digits, int) or not 0 <= digits <= 7:
        raise InputError(f"digits is {digits!r}, but must be a whole number from 0 to 7.")
    labels = _labels(list(named.values()), rename or {})
    columns = [
        (name, model, outcome, cells)
        for name, model in named.items()
        for outcome, cells in _cells(model, below, ratios, stars, digits).items()
    ]
    header, owners, outcomes, cells = zip(*columns, strict=True)
    terms = list(dict.fromkeys(itertools.chain(*cells)))
    shown = [terms[index] for index in chosen_terms(terms, keep, drop)]

    summaries = {name: model.summary() for name, model in named.items()}
    kinds = [summaries[name].title for name in header]
    top = [("Response", *(labels[response_name(model)] for model in owners))]
    top += [("Outcome", *outcomes)] if any(outcomes) else []
    top += [("Model", *(k.removesuffix(" regression") for k in kinds))] if len({*kinds}) > 1 else []
    body = list(_coefficient_rows(shown, labels, cells))
    rows = (*top, *body, *_design_rows(owners, labels), *_fit_rows(owners, statistics))

    notes = {name: [*_legend(model, below, ratios, stars)] for name, model in named.items()}
    for name, _, _, own in columns:
        notes[name] += hidden_note(list(own), shown)
        notes[name] += (note for note in summaries[name].notes if not isinstance(note, Gloss))
    whole = Table("", ("", *header), rows, (len(top), len(top) + len(body)))
    return Report(str(title), kinds[0] * (len({*kinds}) == 1), (whole,), _merged(notes))


def _named(models: Any, names: Sequence[str] | None) -> dict[str, Model]:
    if isinstance(models, Mapping):
        models, names = models.values(), list(models) if names is None else names
    models = list(models) if isinstance(models, Iterable) else [models]
    if not models or not all(isinstance(model, Model) for model in models):
        raise InputError("table takes formula models, as in table([first, second]).")
    if names is None:
        names = [f"({k + 1})" for k in range(len(models))]
    names = [names] if isinstance(names, str) else list(map(str, names))
    if not len(names) == len(set(names)) == len(models):
        raise InputError(f"names must hold {len(models)} different names, but is {names!r}.")
    return dict(zip(names, models, strict=True))


def _cells(
    model: Model, below: str, ratios: bool, stars: Sequence[float], digits: int
) -> dict[str, Cells]:
    """The model's columns, by outcome."""
    specification = model.specification
    if ratios and not report.logarithm_of(model):
        raise InputError(f"A {model.fit.model} model has no odds ratios or rate ratios.")
    figures = (
        report.ratio_columns(model, "estimate") if ratios else report.coefficient_columns(model)
    )
    outcomes = list(map(str, specification.outcomes)) if specification.has_outcomes else [""]
    names, size = specification.encoding.names, len(figures["term"]) // len(outcomes)
    columns: dict[str, Cells] = {}
    marks = zip(outcomes, response.dropped(model.fit), report.is_arbitrary(model), strict=True)
    for k, (outcome, dropped, marked) in enumerate(marks):
        aliased = set(itertools.compress(names, dropped))
        arbitrary = set(itertools.compress(specification.parameters, marked))
        columns[outcome] = cells = {}
        for index in range(k * size, (k + 1) * size):
            row = {name: values[index] for name, values in figures.items()}
            term, (estimate, under) = row["term"], _figures(row, below, ratios, digits)
            estimate += "*" * sum(bool(row["p_value"] < p) for p in stars)
            estimate += report.ARBITRARY * (term in arbitrary)
            under = "" if model.inference is None else under
            cells[term] = ("aliased", "") if term in aliased else (estimate, under)
    return columns


def _figures(row: Mapping[str, Any], below: str, ratios: bool, digits: int) -> tuple[str, str]:
    ends = row["conf_low"], row["conf_high"]

    def text(value: float) -> str:
        # A ratio's interval may span many powers of ten, or hug 1.
        scale = np.fmin(value, (ends[1] - ends[0]) / 4) if ratios else row["std_error"]
        is_extreme = ratios and not (1e-3 <= value < 1e5 or math.isnan(value))
        return f"{value:.1e}" if is_extreme else report.number(value, scale, digits)

    if below == "interval":
        return text(row["estimate"]), f"[{text(ends[0])}, {text(ends[1])}]"
    return text(row["estimate"]), f"({text(row['std_error'])})"


def _labels(models: Sequence[Model], rename: Mapping[str, str]) -> dict[str, str]:
    """What to print for each name in the models."""
    if not isinstance(rename, Mapping) or not all(isinstance(x, str) for x in rename.values()):
        raise InputError("rename maps names to their labels, as in {'age': 'Age in years'}.")
    labels: dict[str, str] = {}
    known: dict[str, None] = {}
    for model in models:
        others = (response_name(model), *absorbed_effects(model), *cluster_counts(model))
        labels |= {name: name for name in (*report.coefficient_columns(model)["term"], *others)}
        for parts in (p for term in model.specification.encoding.terms for p in term.products):
            for pieces in itertools.product(*(part.names for part in parts)):
                texts = []
                for part, piece in zip(parts, pieces, strict=True):
                    whole, short = part.factor.name, subject(part.factor)
                    known |= dict.fromkeys((whole, short, piece))
                    level = piece[len(whole) + 1 : -1]
                    level = level[2:] if level[:2] == "T." else level
                    label = rename.get(whole, rename.get(short))
                    label = piece if label is None else f"{label}: {level}" if level else label
                    texts.append(rename.get(piece, label))
                if tuple(texts) != pieces:
                    labels[":".join(pieces)] = " \u00d7 ".join(texts)
    for name in rename:
        if name not in labels and name not in known:
            advice = suggestion(name, labels | known)
            raise InputError(f"rename has {name!r}, which is in none of the models. {advice}")
    return labels | dict(rename)


def _coefficient_rows(
    shown: Sequence[str], labels: Mapping[str, str], columns: Sequence[Cells]
) -> Iterator[Row]:
    sharing: dict[str, list[str]] = {}
    for term in shown:
        sharing.setdefault(labels[term], []).append(term)
    for label, terms in sharing.items():
        found = [[cells[term] for term in terms if term in cells] for cells in columns]
        if max(map(len, found)) > 1:
            raise InputError(f"rename gives several coefficients of one model the label {label!r}.")
        estimates, under = zip(*(own[0] if own else ("", "") for own in found), strict=True)
        yield label, *estimates
        if any(under):
            yield "", *under


def _design_rows(models: Sequence[Model], labels: Mapping[str, str]) -> Iterator[Row]:
    effects, clusters = list(map(absorbed_effects, models)), list(map(cluster_counts, models))
    for name in dict.fromkeys(itertools.chain(*effects)):
        yield f"Effects of {labels[name]}", *("yes" if name in own else "no" for own in effects)
    yield "Standard errors", *map(kind_of_errors, models)
    for name in dict.fromkeys(itertools.chain(*clusters)):
        yield f"Clusters of {labels[name]}", *(own.get(name, "") for own in clusters)


def _fit_rows(models: Sequence[Model], keys: Sequence[str] | None) -> Iterator[Row]:
    figures = [model.statistics() for model in models]
    known = dict.fromkeys(itertools.chain(*figures))
    if keys is None:
        # A paper rarely wants the likelihood of a linear model.
        unwanted = ("loglik", "aic") * all("r2" in own for own in figures)
        keys = [key for key in _STATISTICS if key in known and key not in unwanted]
    for key in [keys] if isinstance(keys, str) else keys:
        if key not in known:
            raise InputError(f"No model has the statistic {key!r}. {suggestion(key, known)}")
        pairs = [report.statistic_row(key, own) if key in own else ("", "") for own in figures]
        yield max(label for label, _ in pairs), *(text for _, text in pairs)


def _legend(model: Model, below: str, ratios: bool, stars: Sequence[float]) -> Iterator[str]:
    specification, scale = model.specification, report.logarithm_of(model)
    if scale:
        yield f"Estimates are {f'{scale} ratios' if ratios else f'log-{scale.removesuffix("s")}s'}."
    if specification.is_ordered:
        yield "Higher classes are modelled against lower ones."
    elif specification.classes and not specification.failures:
        own = "Each outcome" if specification.is_multiclass else specification.classes[1]
        yield f"{own} is modelled against {specification.against}."
    if model.inference is None:
        return
    intervals = f"{100 * float(model.inference.level):.6g}% intervals are in brackets."
    marks = [f"{'*' * k} p < {p:g}" for k, p in enumerate(sorted(stars, reverse=True), 1)]
    under = intervals if below == "interval" else "Standard errors are in parentheses."
    yield under + f" {', '.join(marks)}." * bool(marks)


def _merged(notes: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    """Each note once, after the names of its models unless it is true of them all."""
    merged = []
    for note in dict.fromkeys(itertools.chain(*notes.values())):
        names = [name for name, own in notes.items() if note in own]
        merged.append(note if len(names) == len(notes) else f"{', '.join(names)}: {note}")
    return tuple(merged)
