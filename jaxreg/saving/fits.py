"""Fits and their inference as records.

Each key is spelt out, so that the classes can change while the format stays as it is.
"""

from typing import Any, get_args

import numpy as np

from jaxreg.errors import FormatError, Status
from jaxreg.inference.result import Covariance, Inference
from jaxreg.maths.families import Ordinal
from jaxreg.maths.losses import Params
from jaxreg.models.result import Fit, scheme_of
from jaxreg.models.schemes import GROUPED, MODELS, is_grouped
from jaxreg.saving.records import Document, Record, Shape
from jaxreg.tuning.paths import Path

_TABLES = ("estimate", "se", "statistic", "p_value", "log_p_value", "conf_low", "conf_high")
_NUMBERS = ("level", "nobs", "df_test", "num_clusters")
_NUMBERS_BY_OUTCOME = ("rank", "df_residual", "dispersion")


def write_fit(fit: Fit) -> Document:
    if not isinstance(fit.model, str):
        raise FormatError(
            "a Custom loss is code, which these files never hold. Keep the arrays of fit.params"
        )
    labels = {"has_offset": fit.has_offset, "column_hashes": fit.column_hashes}
    return {
        "model": fit.model,
        "has_intercept": fit.has_intercept,
        "firth": fit.firth,
        **_write_params(fit.params),
        "status": np.asarray(fit.status),
        "aliased": np.asarray(fit.aliased),
        "steps": np.asarray(fit.steps),
        "loss": np.asarray(fit.loss),
        "penalised": np.asarray(fit.penalised),
        **{name: np.asarray(x) for name, x in labels.items() if np.asarray(x).any()},
    }


def read_fit(record: Record) -> Fit:
    """A fit or a batch of them, of NumPy arrays."""
    model, status = record["model"].one_of([*MODELS, *GROUPED]), record["status"].array("int")
    if not np.isin(status, list(Status)).all():
        record["status"].refuse("holds an unknown code")
    batch = status.shape
    shapes: list[Shape] = [(*batch, None) if model == Ordinal.name else batch]
    if not is_grouped(model):
        scheme = MODELS[model]
        shapes = [batch] * (not scheme.is_multiclass)
        shapes += [(*batch, None)] * (scheme.is_multiclass or scheme.takes_columns)
    intercept = record["intercept"].array("float", *shapes)
    outputs = () if is_grouped(model) else intercept.shape[len(batch) :]
    aliased = record["aliased"].array("bool", (*batch, None))
    has_offset: Any = np.zeros(batch, bool)
    hashes: Any = np.zeros(aliased.shape, np.int32)
    if record.has("has_offset"):
        has_offset = record["has_offset"].array("bool", batch)
    if record.has("column_hashes"):
        hashes = record["column_hashes"].array("int", aliased.shape)
    return Fit(
        params=Params(record["coef"].array("float", (*aliased.shape, *outputs)), intercept),
        status=status,
        aliased=aliased,
        steps=record["steps"].array("int", batch),
        loss=record["loss"].array("float", batch),
        penalised=record["penalised"].array("bool", batch),
        model=model,
        has_intercept=record["has_intercept"].flag(),
        firth=record["firth"].flag(),
        has_offset=has_offset,
        column_hashes=hashes,
    )


def write_path(path: Path) -> Document:
    return {"fit": write_fit(path), "l1": np.asarray(path.l1), "l2": np.asarray(path.l2)}


def read_path(record: Record) -> Path:
    fits = read_fit(record["fit"])
    l1, l2 = (record[name].array("float", fits.status.shape) for name in ("l1", "l2"))
    return Path(**vars(fits), l1=l1, l2=l2)


def write_inference(inference: Inference) -> Document:
    arrays = (*_NUMBERS, *_NUMBERS_BY_OUTCOME, "estimated", "centre", "root")
    bread = {} if inference.bread is None else {"bread": np.asarray(inference.bread)}
    return {
        "cov": inference.cov,
        "joint": inference.joint,
        **{name: _write_params(getattr(inference, name)) for name in _TABLES},
        **{name: np.asarray(getattr(inference, name)) for name in arrays},
        **bread,
    }


def read_inference(record: Record, fit: Fit) -> Inference:
    """The inference that belongs to one fit."""
    p, *outputs = fit.coef.shape
    is_relative = bool(outputs) and scheme_of(fit).is_relative
    m = outputs[0] - is_relative if outputs else 1
    shapes = ((p, m), (m,)) if outputs else ((p,), fit.intercept.shape)
    q = p + (1 if outputs else fit.intercept.size)
    return Inference(
        **{name: _read_params(record[name], *shapes) for name in _TABLES},
        **{name: record[name].array("float", ()) for name in _NUMBERS},
        **{name: record[name].array("float", (), (m,)) for name in _NUMBERS_BY_OUTCOME},
        estimated=record["estimated"].array("bool", (m, q)),
        centre=record["centre"].array("float", (q - 1,)),
        root=record["root"].array("float", (m, q, None)),
        cov=record["cov"].one_of(get_args(Covariance)),
        joint=record["joint"].flag(),
        bread=record["bread"].array("float", (2, m, q, None)) if record.has("bread") else None,
        column_hashes=fit.column_hashes,
        is_relative=is_relative,
    )


def _write_params(params: Params) -> Document:
    return {"coef": np.asarray(params.coef), "intercept": np.asarray(params.intercept)}


def _read_params(record: Record, coef: Shape, intercept: Shape) -> Params:
    return Params(
        record["coef"].array("float", coef), record["intercept"].array("float", intercept)
    )
