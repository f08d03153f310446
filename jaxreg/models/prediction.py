"""Predictions from a fit."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxreg.design.compressed import Compressed
from jaxreg.errors import InputError
from jaxreg.labels import check_columns, check_offset, check_rows
from jaxreg.maths.links import log_sigmoid, sigmoid, softmax
from jaxreg.maths.losses import Params, linear_predictor
from jaxreg.models.arrays import LARGE_BYTES, Features, cast, cast_features, working_dtype
from jaxreg.models.inputs import read_offset, read_scalar
from jaxreg.models.result import Fit, Model
from jaxreg.models.sparse import Matrix, read_any_features
from jaxreg.models.values import require, require_finite
from jaxreg.precision import as_result, is_traced, run_in

NO_CLASS = -1


class _Logits(NamedTuple):
    """The linear predictor before any offset, in place of X."""

    values: Any


def predict(
    fit: Fit, X: Matrix, offset: ArrayLike | None = None, threshold: ArrayLike | None = None
) -> Array:
    """Predict the response of a linear fit, or the class of a logistic or multiclass one.

    Parameters
    ----------
    fit
        One fit, or a batch of them, whose leading axes then lead the result.
    X
        Features, of shape ``(n, p)``, dense or sparse. NaN or infinity raises :class:`InputError`.
        Under a trace, or from a failed fit, such a row gets the response NaN or the class -1.
    offset
        Added to the linear predictor, and of its shape, or one number. A fit that was made with
        an offset needs one: 0 says that none is meant.
    threshold
        For a binary fit: predict 1 where its probability is above this. The default is 0.5.

    Examples
    --------
    >>> import jaxreg
    >>> X = [[1.0], [2.0], [3.0], [4.0]]
    >>> fit = jaxreg.fit_logistic(X, [0, 1, 0, 1])
    >>> jaxreg.predict(fit, X).tolist(), jaxreg.predict(fit, X, threshold=0.7).tolist()
    ([0, 0, 1, 1], [0, 0, 0, 1])
    """
    _check_fit(fit)
    if threshold is not None and fit.model != "logistic":
        raise InputError(f"threshold applies to binary fits, but this one is {fit.model}.")
    cut = read_scalar("threshold", 0.5 if threshold is None else threshold)
    if not isinstance(cut, jax.core.Tracer):
        value = np.asarray(cut)
        require("threshold", value, 0 <= value <= 1, "it must be a probability.")
    return _apply(fit, X, offset, None if fit.model == "linear" else cut)


def predict_proba(fit: Fit, X: Matrix, offset: ArrayLike | None = None) -> Float[Array, "..."]:
    """The probability of class 1, of shape ``(n,)``, or of every class, of shape ``(n, K)``.

    One-vs-rest probabilities are normalised to sum to 1. The arguments are as in :func:`predict`.

    Examples
    --------
    >>> import jaxreg
    >>> fit = jaxreg.fit_logistic([[1.0], [2.0], [3.0], [4.0]], [0, 1, 0, 1])
    >>> jaxreg.predict_proba(fit, [[2.5], [4.0]]).round(3).tolist()
    [0.5, 0.796]
    """
    _check_fit(fit)
    if fit.model == "linear":
        raise InputError("fit is a linear fit, which has no probabilities. Use predict.")
    return _apply(fit, X, offset, None)


def inverse_link(model: Model, z: Array) -> Array:
    """The expected response, or the probabilities, for a model's logits."""
    if model == "linear":
        return z
    if model == "logistic":
        return sigmoid(z)
    return softmax(log_sigmoid(z) if model == "one_vs_rest" else z)


def _check_fit(fit: object) -> None:
    if not isinstance(fit, Fit):
        raise InputError(f"fit must be a Fit, and come before X, but is a {type(fit).__name__}.")


def _apply(fit: Fit, X: Any, offset: Any, threshold: Any) -> Array:
    check_rows(X=X, offset=offset)
    applies = check_columns(fit, X) & check_offset(fit, offset)
    X, batch = read_any_features(X), np.ndim(fit.status)
    p, *outputs = fit.coef.shape[batch:]
    if X.shape[1] != p:
        raise InputError(f"X has {X.shape[1]} columns, but the fit was made with {p}.")
    offset = read_offset(offset, (len(X), *outputs))
    traced = is_traced(fit, X, offset, threshold)
    dtype = working_dtype(traced, X, fit.coef)
    params, shift, cut = jax.tree.map(
        lambda x: cast("offset", x, dtype), (fit.params, offset, threshold)
    )
    if applies is not True:
        applies = applies.reshape(applies.shape + (1,) * len(outputs))
        params = params._replace(intercept=jnp.where(applies, params.intercept, jnp.nan))
    features: _Logits | Features
    is_on_host = isinstance(X, np.ndarray) and not (traced or batch)
    if is_on_host and (fit.model == "linear" or X.nbytes > LARGE_BYTES):
        # NumPy takes the product in less time than handing X over to JAX would take.
        with np.errstate(all="ignore"):
            coef, intercept = (np.asarray(part, dtype) for part in params)
            z = np.asarray(X, dtype) @ coef + intercept
        if fit.model == "linear" and offset is None and np.isfinite(z).all():
            return as_result(z)
        features = _Logits(z)
    else:
        features = cast_features(X, dtype)
    compute = partial(_predict, features, params, shift, cut, fit.model, batch, dtype)
    result, finite = compute() if traced else run_in(dtype, compute)
    if not traced and not finite:
        for name, values in (("X", X), ("offset", offset)):
            if values is not None:
                require_finite(name, values, np.ones(len(X), bool))
    prediction: Array = result
    return prediction


@partial(jax.jit, static_argnames=("model", "batch", "dtype"))
def _predict(
    X: Any, params: Params, offset: Any, threshold: Any, model: Model, batch: int, dtype: Any
) -> tuple[Array, Array]:
    """Classes if there is a threshold, else expected responses; and whether all were finite."""
    params, offset, threshold = jax.tree.map(lambda x: x.astype(dtype), (params, offset, threshold))

    def for_one_fit(params: Params) -> tuple[Array, Array]:
        if isinstance(X, _Logits):
            z = X.values
        elif isinstance(X, Compressed):
            pieces = X.astype(dtype).in_pieces(reversible=True)
            z = pieces.times(params.coef) + params.intercept[None]
        else:
            z = linear_predictor(params, X.astype(dtype))
        z = z if offset is None else z + offset
        finite = jnp.isfinite(z)
        if threshold is None:
            return inverse_link(model, jnp.where(finite, z, jnp.nan)), finite
        if model == "logistic":
            # Compare logits, as probabilities near 0 and 1 round to ties.
            cut = jnp.log(threshold) - jnp.log(1 - threshold)
            classes, known = z > cut, finite & ~jnp.isnan(cut)
        else:
            classes, known = z.argmax(1), finite.all(1)
        return jnp.where(known, classes.astype(jnp.int32), NO_CLASS), finite

    mapped = for_one_fit
    for _ in range(batch):
        mapped = jax.vmap(mapped)
    result, finite = mapped(params)
    return result, finite.all()
