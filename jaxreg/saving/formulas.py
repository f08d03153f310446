"""Formula models as records. The training rows are never among them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np

from jaxreg.formula.absorbed import Absorbed, Effect
from jaxreg.formula.columns import Level
from jaxreg.formula.likelihood import Refits, refits_to_keep
from jaxreg.formula.model import Model
from jaxreg.formula.rows import Dropped
from jaxreg.formula.schemes import Kind, WithinGroups, scheme_named
from jaxreg.formula.scores import Scores
from jaxreg.formula.specification import Specification
from jaxreg.models.result import Fit
from jaxreg.models.schemes import is_grouped
from jaxreg.saving.encodings import (
    read_encoding,
    read_factor,
    read_levels,
    write_encoding,
    write_factor,
)
from jaxreg.saving.fits import read_fit, read_inference, write_fit, write_inference
from jaxreg.saving.records import Document, Record
from jaxreg.solvers.redundancy import NUM_PROBES

# narwhals imports the library that is named, so a file may name only these.
_FRAMES = ("pandas", "polars", "pyarrow", "modin", "cudf")
_BY_CLASS = ("precision", "recall", "f1", "auc")


def write_model(model: Model) -> Document:
    dropped = model.dropped
    added = _write_additions(model.specification)
    latest = _write_analysis(model)
    is_new = latest or model.absorbed or is_grouped(model.fit.model)
    version = 3 if is_new or "second_clusters" in added else 2
    return {
        **({"version": version} if added or version > 2 else {}),
        **latest,
        "fit": write_fit(model.fit),
        "formula": _write_specification(model.specification) | added,
        "inference": model.inference and write_inference(model.inference),
        "dependences": model.dependences,
        "penalty": model.penalty,
        "statistics": _write_named(model.figures),
        "classification": model.scores and _write_scores(model.scores),
        "incomplete": {
            "rows": dropped.rows,
            "out_of": dropped.out_of,
            "by_column": _write_named(dropped.by_column),
        },
        "frames": model.backend,
        **({"indicators": list(model.indicators)} if model.indicators else {}),
        **({"absorbed": _write_absorbed(model.absorbed)} if model.absorbed else {}),
    }


def read_model(record: Record) -> Model:
    fit = read_fit(record["fit"])
    record["fit"]["status"].array("int", ())
    specification = _read_specification(record["formula"], fit)
    classes, p = specification.classes, len(fit.aliased)
    outputs = (len(classes) - specification.is_ordered,) if specification.is_multiclass else ()
    record["fit"]["intercept"].array("float", outputs)
    dropped = Dropped(
        rows=record["incomplete"]["rows"].whole(),
        out_of=record["incomplete"]["out_of"].whole(),
        by_column=_read_named(record["incomplete"]["by_column"], Record.whole),
    )
    indicators = record["indicators"].items() if record.has("indicators") else []
    absorbed = record.get("absorbed").optional(_read_absorbed, fit)
    if absorbed:
        specification = replace(specification, effects=tuple(e.columns for e in absorbed.effects))
    model = Model(
        specification=specification,
        fit=fit,
        inference=record["inference"].optional(read_inference, fit),
        penalty=record["penalty"].text(),
        dependences=record["dependences"].array("float", (p + 1, int(fit.aliased.sum()))),
        figures=_read_named(record["statistics"], Record.number),
        scores=record["classification"].optional(_read_scores, classes, dropped),
        dropped=dropped,
        backend=record["frames"].one_of(_FRAMES),
        training=None,
        indicators=tuple(name.one_of(specification.levels) for name in indicators),
        absorbed=absorbed,
        refits=record.get("refits").optional(_read_refits, p, len(specification.encoding.terms)),
        selection=record.get("selection").optional(Record.text) or "",
    )
    try:
        # Which statistics a model needs is the report's to know.
        model.summary()
    except (ArithmeticError, KeyError, ValueError) as error:
        record["statistics"].refuse(f"do not make a report ({error!r})")
    return model


def _write_analysis(model: Model) -> Document:
    """Without these, an older reader would show tests that mislead."""
    refits = refits_to_keep(model)
    added = {"refits": refits and refits._asdict(), "selection": model.selection}
    return {key: value for key, value in added.items() if value}


def _read_refits(record: Record, p: int, terms: int) -> Refits:
    profile = record["profile"].array("float", (3, 1, p + 1))
    return Refits(profile, record["terms"].array("float", (2, terms)))


def _write_specification(specification: Specification) -> Document:
    return {
        "text": specification.formula,
        "variables": _write_named(specification.levels),
        "response": write_factor(specification.response),
        **write_encoding(specification.encoding),
        "offsets": [{"class": k, **write_factor(factor)} for k, factor in specification.offsets],
        "freq_weights": specification.freq_weights,
        "var_weights": specification.var_weights,
        "clusters": specification.clusters,
        **({"ignores_order": True} if specification.ignores_order else {}),
    }


def _write_additions(specification: Specification) -> Document:
    """What later versions added, and a reader of version 1 would overlook."""
    failures = specification.failures and write_factor(specification.failures)
    added: Document = {"sampling_weights": specification.sampling_weights, "failures": failures}
    added["second_clusters"] = specification.second_clusters
    groups = specification.groups
    added["groups"] = groups[0] if len(groups) == 1 else list(groups) or None
    added["uninformative"] = specification.num_uninformative or None
    return {key: value for key, value in added.items() if value is not None}


def _read_specification(record: Record, fit: Fit) -> Specification:
    variables = _read_named(record["variables"], lambda levels: levels.optional(read_levels))
    response = read_factor(record["response"])
    kind, logits = cast(Kind, fit.model), fit.coef.shape[1] if fit.coef.ndim > 1 else 1
    size = fit.intercept.size + 1 if is_grouped(kind) else max(logits, 3)
    classes = (scheme := scheme_named(kind, size)).num_classes or 0
    groups = _read_groups(record["groups"]) if isinstance(scheme, WithinGroups) else ()
    if len(response.levels or ()) != classes:
        record["response"].refuse(f"must have {classes} levels, as its {fit.model} fit has")
    failures = record.get("failures").optional(read_factor)
    if failures and (classes != 2 or is_grouped(kind)):
        record["failures"].refuse(f"cannot be part of a {fit.model} fit")
    return Specification(
        formula=record["text"].text(),
        kind=kind,
        response=response,
        encoding=read_encoding(record, variables, len(fit.aliased), fit.has_intercept),
        offsets=tuple(
            (offset["class"].whole(most=logits - 1), read_factor(offset, variables))
            for offset in record["offsets"].items()
        ),
        levels=variables,
        freq_weights=record["freq_weights"].optional(Record.text),
        var_weights=record["var_weights"].optional(Record.text),
        clusters=record["clusters"].optional(Record.text),
        sampling_weights=record.get("sampling_weights").optional(Record.text),
        failures=failures,
        second_clusters=record.get("second_clusters").optional(Record.text),
        groups=groups,
        ignores_order=bool(record.get("ignores_order").optional(Record.flag)),
        num_uninformative=record.get("uninformative").optional(Record.whole) or 0,
    )


def _read_groups(record: Record) -> tuple[str, ...]:
    names = record.items(1) if isinstance(record.value, list) else [record]
    return tuple(name.text() for name in names)


def _write_absorbed(absorbed: Absorbed) -> Document:
    effects = [
        {
            "columns": _write_named(dict(zip(effect.columns, effect.levels, strict=True))),
            "cells": effect.cells,
            "estimates": effect.estimates,
            "null": effect.null,
            "aliased": effect.aliased,
        }
        for effect in absorbed.effects
    ]
    return {"effects": effects, "rank": absorbed.rank, "singletons": absorbed.singletons}


def _read_absorbed(record: Record, fit: Fit) -> Absorbed:
    if fit.model != "linear" or fit.has_intercept:
        record.refuse("needs a linear fit without an intercept")
    effects = (_read_effect(item, int(fit.aliased.sum())) for item in record["effects"].items(1))
    return Absorbed(tuple(effects), record["rank"].whole(1), record["singletons"].whole())


def _read_effect(record: Record, aliased: int) -> Effect:
    record["columns"].items(1)
    levels = _read_named(record["columns"], read_levels)
    cells, sizes = record["cells"].array("int", (None, len(levels))), [*map(len, levels.values())]
    if len(levels) == 1:
        is_sound = np.array_equal(cells[:, 0], np.arange(sizes[0]))
    else:
        is_sound = 0 < len(np.unique(cells, axis=0)) == len(cells)
    if not is_sound or np.any((cells < 0) | (cells >= sizes)):
        record["cells"].refuse("must be different combinations of the columns' levels")
    return Effect(
        columns=tuple(levels),
        levels=tuple(levels.values()),
        cells=cells,
        estimates=record["estimates"].array("float", (len(cells),)),
        null=record["null"].array("float", (len(cells), NUM_PROBES)),
        aliased=record["aliased"].array("float", (len(cells), aliased)),
    )


def _write_scores(scores: Scores) -> Document:
    return {
        "statistics": _write_named(scores.overall),
        "confusion": scores.confusion,
        **{name: scores.by_class[name] for name in _BY_CLASS},
    }


def _read_scores(record: Record, classes: tuple[Level, ...], dropped: Dropped) -> Scores:
    return Scores(
        overall=_read_named(record["statistics"], Record.number),
        classes=classes,
        confusion=record["confusion"].array("float", (len(classes), len(classes))),
        by_class={name: record[name].array("float", (len(classes),)) for name in _BY_CLASS},
        threshold=None,
        in_sample=True,
        dropped=dropped,
    )


def _write_named(values: Mapping[str, Any]) -> list[Document]:
    return [{"name": name, "value": value} for name, value in values.items()]


def _read_named[T](record: Record, read: Callable[[Record], T]) -> dict[str, T]:
    return {item["name"].text(): read(item["value"]) for item in record.items()}
