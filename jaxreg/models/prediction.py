"""Predictions from a fit."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxreg.backend import xp
from jaxreg.backend.control import vmap
from jaxreg.backend.programs import holds_tracer, is_traced
from jaxreg.design.compressed import Compressed
from jaxreg.errors import InputError
from jaxreg.labels import check_columns, check_offset, check_rows
from jaxreg.maths.families.ordinal import Ordinal, class_probabilities
from jaxreg.maths.links import plain_softmax
from jaxreg.maths.losses import Params
from jaxreg.models.arrays import (
    as_numbers,
    cast,
    cast_features,
    is_sparse,
    runs_at_once,
    working_dtype,
)
from jaxreg.models.grouped import read_available, refuse_available
from jaxreg.models.host import Values, nan_unless, on_host
from jaxreg.models.inputs import read_offset, read_scalar
from jaxreg.models.program import Spec
from jaxreg.models.result import Fit, scheme_of
from jaxreg.models.schemes import MODELS, GroupedName, ModelLike, is_grouped, read_model
from jaxreg.models.sparse import Matrix, read_any_features
from jaxreg.models.values import require, require_finite, require_offset

NO_CLASS = -1


def predict(
    fit: Fit | Params,
    X: Matrix,
    offset: ArrayLike | None = None,
    threshold: ArrayLike | None = None,
    *,
    model: ModelLike | GroupedName | None = None,
    available: ArrayLike | None = None,
) -> Array:
    """Predict the mean response, or a classifier's class.

    Parameters
    ----------
    fit
        One fit, or a batch of them, whose leading axes then lead the result. Or bare
        :class:`Params`, with a ``model``.
    X
        Features, of shape ``(n, p)``, dense or sparse; one row ``(p,)``; or rows along any leading
        axes, which the result keeps. NaN or infinity raises :class:`InputError`. Under a trace, or
        from a failed fit, such a row gets the response NaN or the class -1.
    offset
        Added to the linear predictor, and of its shape, or one number. A fit that was made with
        an offset needs one: 0 says that none is meant. For softmax, minus infinity masks a class.
    threshold
        For a binary fit: predict 1 where its probability is above this. The default is 0.5.
    model
        What bare ``Params`` are the parameters of: a name such as ``"logistic"``, or a family.
    available
        For a conditional fit, which alternatives are on offer. Its ``X`` has the shape
        ``(..., alternatives, p)``, with any number of them, and it predicts the likeliest.

    Examples
    --------
    >>> import jaxreg
    >>> X = [[1.0], [2.0], [3.0], [4.0]]
    >>> fit = jaxreg.fit_logistic(X, [0, 1, 0, 1])
    >>> jaxreg.predict(fit, X).tolist(), jaxreg.predict(fit, X, threshold=0.7).tolist()
    ([0, 0, 1, 1], [0, 0, 0, 1])
    """
    fit = _read_fit(fit, model)
    refuse_available(fit.model, available)
    scheme = None if is_grouped(fit.model) else scheme_of(fit)
    if threshold is not None and (not scheme or scheme.is_multiclass or not scheme.num_classes):
        raise InputError(f"threshold applies to binary fits, but this one is {fit.model}.")
    if scheme is None:
        p = _in_groups(fit, X, offset, available)
        return xp.where(xp.isnan(p).any(-1), NO_CLASS, p.argmax(-1).astype(np.int32))[()]
    if not scheme.num_classes:
        return _apply(fit, X, offset, None)
    cut = read_scalar("threshold", 0.5 if threshold is None else threshold)
    if not isinstance(cut, jax.core.Tracer):
        value = np.asarray(cut)
        require("threshold", value, 0 <= value <= 1, "it must be a probability.")
    return _apply(fit, X, offset, cut)


def predict_proba(
    fit: Fit | Params,
    X: Matrix,
    offset: ArrayLike | None = None,
    *,
    model: ModelLike | GroupedName | None = None,
    available: ArrayLike | None = None,
) -> Float[Array, "..."]:
    """The probability of class 1, of shape ``(n,)``, or of every class, of shape ``(n, K)``.

    One-vs-rest probabilities are normalised to sum to 1. A fit of several labels gives each its
    own probability, and a conditional fit each alternative's of being the one chosen. The
    arguments are as in :func:`predict`.

    Examples
    --------
    >>> import jaxreg
    >>> fit = jaxreg.fit_logistic([[1.0], [2.0], [3.0], [4.0]], [0, 1, 0, 1])
    >>> jaxreg.predict_proba(fit, [[2.5], [4.0]]).round(3).tolist()
    [0.5, 0.796]
    >>> round(float(jaxreg.predict_proba(fit.params, [4.0], model="logistic")), 3)
    0.796
    """
    fit = _read_fit(fit, model)
    refuse_available(fit.model, available)
    if is_grouped(fit.model):
        return _in_groups(fit, X, offset, available)
    if not scheme_of(fit).num_classes:
        raise InputError(f"fit is a {fit.model} fit, which has no probabilities. Use predict.")
    return _apply(fit, X, offset, None)


def _in_groups(fit: Fit, X: Any, offset: Any, available: Any) -> Array:
    """The probabilities of an ordinal or a conditional fit, from its linear predictor."""
    zeros = xp.zeros(np.shape(fit.status), fit.coef)
    linear = replace(fit, params=Params(fit.coef, zeros), model="linear")
    if fit.model == Ordinal.name:
        return _class_probabilities(_apply(linear, X, offset, None), fit.intercept)
    X = as_numbers("X", X)
    if X.ndim < 2:
        raise InputError(f"X has shape {X.shape}, but needs shape (..., alternatives, columns).")
    shape = X.shape[:-1]
    is_open = np.ones(shape, bool) if available is None else read_available(available, shape)
    if offset is not None and not isinstance(offset, int | float):
        offset = as_numbers("offset", offset)
        if offset.shape not in ((), shape):
            raise InputError(f"offset has shape {offset.shape}, but needs shape {shape}.")
        is_open = is_open & (offset != -xp.inf)
        offset = xp.where(is_open, offset, 0)
    if not (holds_tracer(is_open) or np.asarray(is_open).any(-1).all()):
        raise InputError("Some choice has no available alternative.")
    if holds_tracer(is_open) or not np.asarray(is_open).all():
        X = xp.where(is_open[..., None], X, 0)
    return _choice_probabilities(_apply(linear, X, offset, None), is_open)


@on_host
def _class_probabilities(z: Values, cuts: Values) -> Array:
    shape = *cuts.shape[:-1], *[1] * (z.ndim - cuts.ndim + 1), cuts.shape[-1]
    is_ordered = nan_unless(
        ~(cuts[..., 1:] < cuts[..., :-1]).any(-1), lambda: "The cut points must be in order."
    )
    return class_probabilities(z, (cuts * xp.asarray(is_ordered)[..., None]).reshape(shape))


@on_host
def _choice_probabilities(z: Values, is_open: Values) -> Array:
    return plain_softmax(xp.where(is_open, z, -xp.inf), -1)


def _read_fit(fit: object, model: Any) -> Fit:
    if isinstance(fit, Params):
        return _from_params(fit, model)
    if not isinstance(fit, Fit):
        raise InputError(
            f"fit must be a Fit or Params, and come before X, but is a {type(fit).__name__}."
        )
    if model is not None and (model if is_grouped(model) else read_model(model)) != fit.model:
        raise InputError(f"model is {model!r}, but this is a {fit.model} fit. Leave model out.")
    return fit


def _from_params(params: Params, model: Any) -> Fit:
    """A fit that holds only what a prediction reads."""
    coef, intercept = as_numbers("coef", params.coef), as_numbers("intercept", params.intercept)
    if model is None:
        example = "softmax" if coef.ndim > 1 else "logistic"
        raise InputError(
            f"Params do not say which model they belong to. Pass it, as in model={example!r}, or "
            "pass the Fit. linear_predictor(params, X) needs none."
        )
    unused: Any = 0
    if is_grouped(model):
        if coef.ndim != 1 or intercept.ndim != (model == Ordinal.name):
            raise InputError(
                f"coef has shape {coef.shape} and intercept {intercept.shape}, which are not those "
                f"of one {model} fit. For a batch of Params, use jax.vmap."
            )
        return Fit(Params(coef, intercept), *[unused] * 5, model, True, False)  # type: ignore[arg-type,call-arg]
    scheme, outputs = MODELS[key := read_model(model)], coef.shape[1:]
    shapes = ["(p,)"] * (not scheme.is_multiclass)
    shapes += ["(p, K)"] * (scheme.is_multiclass or scheme.takes_columns)
    if {1: "(p,)", 2: "(p, K)"}.get(coef.ndim) not in shapes or intercept.shape not in (
        (),
        outputs,
    ):
        raise InputError(
            f"coef has shape {coef.shape} and intercept {intercept.shape}, but a {key} model needs "
            f"a coef of shape {' or '.join(shapes)}, and an intercept for each column or one for "
            "all. For a batch of Params, use jax.vmap."
        )
    params = Params(xp.asarray(coef), xp.broadcast_to(intercept, outputs))
    return Fit(params, unused, unused, unused, unused, unused, key, True, False)


def _apply(fit: Fit, X: Any, offset: Any, threshold: Any) -> Array:
    # A pandas row has its columns' names in its index.
    is_series = hasattr(X, "iloc") and X.ndim == 1
    X = X.to_frame().T if is_series else X
    check_rows(X=X, offset=offset)
    applies = check_columns(fit, X) & check_offset(fit, offset)
    given: Any = read_any_features(X) if is_sparse(X) else as_numbers("X", X)
    given, batch = given[0] if is_series else given, np.ndim(fit.status)
    rows, (p, *outputs) = given.shape[:-1], fit.coef.shape[batch:]
    if given.shape[-1:] != (p,):
        found = f"{given.shape[-1]} columns" if rows else f"shape {given.shape}, as one row"
        hint = "" if rows else " For many rows of one feature, pass X[:, None]."
        raise InputError(f"X has {found}, but the fit was made with {p} columns.{hint}")
    X = given if len(rows) == 1 else given.reshape(math.prod(rows), p)
    if offset is not None and len(rows) != 1:
        offset = as_numbers("offset", offset)
        if offset.shape not in ((), shape := (*rows, *outputs)):
            raise InputError(f"offset has shape {offset.shape}, but needs shape {shape}.")
        offset = offset.reshape(X.shape[0], *outputs) if offset.ndim else offset
    offset = read_offset(offset, (X.shape[0], *outputs))
    traced = is_traced(fit, X, offset, threshold)
    # What a trace closes over can be computed now, before any of it is rounded.
    is_compiled = traced and xp.holds_jax((fit, X, offset, threshold))
    dtype, at_once = working_dtype(is_compiled, X, fit.coef), runs_at_once(X, is_compiled)
    spec = Spec(fit.model, tuple(outputs), dtype, fit.has_intercept, fit.firth, None, at_once)
    coef, intercept, shift, cut = (
        None if x is None else cast(name, x, dtype, at_once)
        for name, x in zip(
            ("coef", "intercept", "offset", "threshold"),
            (*fit.params, offset, threshold),
            strict=True,
        )
    )
    if applies is not True:
        applies = applies.reshape(applies.shape + (1,) * len(outputs))
        intercept = xp.where(applies, intercept, xp.nan)
    result, finite = spec.run(_predict, cast_features(X, dtype), coef, intercept, shift, cut)
    if not traced and not finite:
        require_finite("X", given, np.ones(len(given), bool))
        require_offset(offset, np.ones(X.shape[0], bool), spec.scheme)
    if len(rows) != 1:
        result = result.reshape((*result.shape[:batch], *rows, *result.shape[batch + 1 :]))[()]
    return jax.numpy.asarray(result) if traced else spec.returned(result)


def _predict(
    X: Any, coef: Array, intercept: Array, offset: Any, threshold: Any, spec: Spec
) -> tuple[Array, Array]:
    """Classes if there is a threshold, else expected responses; and whether all were finite."""
    X, coef, intercept = (xp.astype(x, spec.dtype) for x in (X, coef, intercept))
    offset, threshold = (x if x is None else xp.astype(x, spec.dtype) for x in (offset, threshold))
    times = (
        X.for_products(reversible=True).times
        if isinstance(X, Compressed)
        else partial(xp.matmul, X)
    )

    def for_one_fit(coef: Array, intercept: Array) -> tuple[Array, Array]:
        z = times(coef) + intercept[None]
        z = z if offset is None else z + offset
        finite = xp.isfinite(z)
        if offset is not None and spec.family.can_mask:
            finite |= (offset == -xp.inf) & ~xp.isnan(z) & finite.any(1, keepdims=True)
        if threshold is None:
            return spec.scheme.mean(xp.where(finite, z, xp.nan)), finite.all()
        if spec.scheme.is_multiclass:
            classes, known = z.argmax(1), finite.all(1)
        else:
            # Compare logits, as probabilities near 0 and 1 round to ties.
            cut = spec.family.best_constant(
                xp.constant([1, 0], z), xp.stack([threshold, 1 - threshold])
            )
            classes, known = z > cut[0], finite & ~xp.isnan(cut[0])
        return xp.where(known, classes.astype(np.int32), NO_CLASS), finite.all()

    mapped = for_one_fit
    for _ in range(intercept.ndim - len(spec.outputs)):
        mapped = vmap(mapped)
    result, finite = mapped(coef, intercept)
    return result, finite.all()
