"""Formula models as records. The training rows are never among them."""

from collections.abc import Callable, Mapping
from typing import Any, cast

from jaxreg.formula.columns import Level
from jaxreg.formula.model import Model
from jaxreg.formula.rows import Dropped
from jaxreg.formula.scores import Scores
from jaxreg.formula.specification import Specification
from jaxreg.models.result import Fit, scheme_of
from jaxreg.models.schemes import ModelName
from jaxreg.saving.encodings import (
    read_encoding,
    read_factor,
    read_levels,
    write_encoding,
    write_factor,
)
from jaxreg.saving.fits import read_fit, read_inference, write_fit, write_inference
from jaxreg.saving.records import Document, Record

# narwhals imports the library that is named, so a file may name only these.
_FRAMES = ("pandas", "polars", "pyarrow", "modin", "cudf")
_BY_CLASS = ("precision", "recall", "f1", "auc")


def write_model(model: Model) -> Document:
    dropped = model.dropped
    added = _write_additions(model.specification)
    return {
        **({"version": 2} if added else {}),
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
    }


def read_model(record: Record) -> Model:
    fit = read_fit(record["fit"])
    record["fit"]["status"].array("int", ())
    specification = _read_specification(record["formula"], fit)
    classes, p = specification.classes, len(fit.aliased)
    outputs = (len(classes),) if specification.is_multiclass else ()
    record["fit"]["intercept"].array("float", outputs)
    dropped = Dropped(
        rows=record["incomplete"]["rows"].whole(),
        out_of=record["incomplete"]["out_of"].whole(),
        by_column=_read_named(record["incomplete"]["by_column"], Record.whole),
    )
    indicators = record["indicators"].items() if record.has("indicators") else []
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
    )
    try:
        # Which statistics a model needs is the report's to know.
        model.summary()
    except (ArithmeticError, KeyError, ValueError) as error:
        record["statistics"].refuse(f"do not make a report ({error!r})")
    return model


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
    }


def _write_additions(specification: Specification) -> Document:
    """What version 2 added, and a reader of version 1 would overlook."""
    failures = specification.failures and write_factor(specification.failures)
    added = {"sampling_weights": specification.sampling_weights, "failures": failures}
    return {key: value for key, value in added.items() if value is not None}


def _read_specification(record: Record, fit: Fit) -> Specification:
    variables = _read_named(record["variables"], lambda levels: levels.optional(read_levels))
    response = read_factor(record["response"])
    logits = fit.intercept.size
    scheme = scheme_of(fit)
    classes = max(logits, 3) if scheme.is_multiclass else scheme.num_classes or 0
    if len(response.levels or ()) != classes:
        record["response"].refuse(f"must have {classes} levels, as its {fit.model} fit has")
    failures = record.get("failures").optional(read_factor)
    if failures and classes != 2:
        record["failures"].refuse(f"cannot be part of a {fit.model} fit")
    return Specification(
        formula=record["text"].text(),
        kind=cast(ModelName, fit.model),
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
