"""The losses: per row on logits, and summed over a data set for a linear predictor."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxreg.backend import xp
from jaxreg.errors import InputError
from jaxreg.maths.failures import nan_if_failed
from jaxreg.maths.links import (
    as_class_logits,
    class_sum,
    log_sigmoid,
    log_softmax,
    sigmoid,
)
from jaxreg.maths.special import huge
from jaxreg.precision import as_float, keeps_precision

# How far from 1 probabilities may sum: enough for those that were rounded to bfloat16, or printed.
SUM_TOLERANCE = 0.01


class Params(NamedTuple):
    """The parameters of a linear predictor.

    Attributes
    ----------
    coef
        Shape ``(p,)``, or ``(p, K)`` for K classes or responses.
    intercept
        Shape ``()``, or ``(K,)``.

    Examples
    --------
    >>> import jax.numpy as jnp, jaxreg
    >>> jaxreg.Params(coef=jnp.zeros(3), intercept=0.0).coef.shape
    (3,)
    """

    coef: Array
    intercept: Array


@keeps_precision
def linear_predictor(params: Params, X: ArrayLike) -> Float[Array, "..."]:
    r""":math:`z = X \beta + \beta_0`, for ``X`` of shape ``(n, p)`` or one row ``(p,)``.

    Examples
    --------
    >>> import jax.numpy as jnp, jaxreg
    >>> line = jaxreg.Params(coef=jnp.array([2.0]), intercept=1.0)
    >>> jaxreg.linear_predictor(line, jnp.array([[0.0], [3.0]])).tolist()
    [1.0, 7.0]
    """
    X, coef, intercept = as_float(X), as_float(params.coef), params.intercept
    intercept = as_float(intercept) if hasattr(intercept, "dtype") else xp.constant(intercept, coef)
    if coef.ndim not in (1, 2) or X.shape[-1:] != coef.shape[:1]:
        raise InputError(
            f"X has shape {X.shape} and coef {coef.shape}, but X needs one column per row of coef."
        )
    if intercept.shape not in ((), coef.shape[1:]):
        raise InputError(f"intercept has shape {intercept.shape}, but needs {coef.shape[1:]}.")
    z = xp.matmul(X, coef)
    return z + xp.broadcast_to(intercept, z.shape)


@keeps_precision
def squared_loss(z: ArrayLike, y: ArrayLike) -> Float[Array, "..."]:
    r"""Half the squared error of each prediction: :math:`(z - y)^2 / 2`.

    Examples
    --------
    >>> import jaxreg
    >>> float(jaxreg.squared_loss(5.0, 2.0))
    4.5
    """
    z = as_float(z)
    y = _responses(y, z.shape, z)
    is_known = ~xp.isnan(y)  # A missing response that is masked out must leave no NaN gradient.
    return nan_if_failed((z - xp.where(is_known, y, 0)) ** 2 / 2, is_known)


@keeps_precision
def logistic_loss(z: ArrayLike, y: ArrayLike) -> Float[Array, "..."]:
    r"""Each row's negative log-likelihood, :math:`-y \ln \sigma(z) - (1 - y) \ln \sigma(-z)`.

    The logits ``z`` may come from any predictor, and ``y`` may be a label or a probability. A
    ``y`` outside [0, 1] gives NaN, and if that loss is masked out, a gradient of 0.

    Examples
    --------
    >>> import jaxreg
    >>> float(jaxreg.logistic_loss(-1000.0, 1))
    1000.0
    """
    z = as_float(z)
    y = _responses(y, z.shape, z)
    is_label = (y >= 0) & (y <= 1)
    y = xp.where(is_label, y, 0)
    loss = -weighted_log(y, log_sigmoid(z)) - weighted_log(1 - y, log_sigmoid(-z))
    return nan_if_failed(loss, is_label)


@keeps_precision
def softmax_loss(z: ArrayLike, y: ArrayLike, axis: int = -1) -> Float[Array, "..."]:
    r"""Each row's negative log-likelihood, :math:`-\ln \operatorname{softmax}(z)_y`.

    The K logits lie along ``axis``. A ``y`` of their shape holds probabilities, and the loss is
    the cross-entropy :math:`-\sum_k y_k \ln \operatorname{softmax}(z)_k`. A label that is not one
    of 0 to K - 1 gives NaN, and so do probabilities that are negative or do not sum to 1 within
    0.01. If that loss is masked out, its gradient is 0. A logit of minus infinity rules its class
    out, at no cost unless ``y`` holds that class.

    Examples
    --------
    >>> import jax.numpy as jnp, jaxreg
    >>> round(float(jaxreg.softmax_loss(jnp.zeros(3), 2)), 4)  # ln 3
    1.0986
    >>> round(float(jaxreg.softmax_loss(jnp.log(jnp.array([1.0, 4.0])), [0.5, 0.5])), 4)  # ln 2.5
    0.9163
    """
    z = as_class_logits(z, axis)
    if np.shape(y) == z.shape:
        shares = _responses(y, z.shape, z)
    else:
        shares = is_class(_responses(y, z.max(axis).shape, z), z.shape[axis], axis).astype(z.dtype)
    is_valid = is_distribution(shares, axis)
    shares = xp.where(xp.expand_dims(is_valid, axis), shares, 0)
    loss = -class_sum(weighted_log(shares, log_softmax(z, axis)), axis)
    return nan_if_failed(loss.squeeze(axis), is_valid)


@keeps_precision
def ols_loss(
    params: Params, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None
) -> Float[Array, ""]:
    r"""Half the sum of squared residuals: :math:`\frac12 \sum_i (z_i - y_i)^2`.

    Here and in the likelihoods, ``weights`` are frequencies, one for each row: 3 equals three
    copies of it, and 0 equals deleting it, whatever it holds. A negative weight gives NaN.

    Examples
    --------
    >>> import jax.numpy as jnp, jaxreg
    >>> line = jaxreg.Params(jnp.array([2.0]), 1.0)
    >>> float(jaxreg.ols_loss(line, jnp.array([[0.0], [3.0]]), jnp.array([1.0, 4.0])))
    4.5
    """
    return _total(squared_loss, params, X, y, weights)


@keeps_precision
def likelihood(
    params: Params, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None
) -> Float[Array, ""]:
    r"""The probability of binary labels: :math:`\prod_i p_i^{y_i} (1 - p_i)^{1 - y_i}`.

    The product underflows to 0 on a few hundred rows: compute with :func:`log_likelihood`.

    Examples
    --------
    >>> import jax.numpy as jnp, jaxreg
    >>> coin = jaxreg.Params(jnp.zeros(1), 0.0)
    >>> float(jaxreg.likelihood(coin, jnp.ones((3, 1)), jnp.array([0, 1, 1])))
    0.125
    """
    if weights is not None:
        return xp.exp(log_likelihood(params, X, y, weights))
    z = linear_predictor(params, X)
    y = _responses(y, z.shape, z)
    is_label = (y >= 0) & (y <= 1)
    y = xp.where(is_label, y, 0)
    # One label's probability, times a power of the odds, has derivatives that survive p = 0.
    is_one = (y == 1) | ((y > 0) & (z > 0))
    log_odds, other = xp.where(is_one, z, -z), xp.where(is_one, 1 - y, y)
    probability = sigmoid(log_odds) * xp.exp(-weighted_log(other, log_odds))
    return nan_if_failed(xp.prod(probability), is_label.all())


@keeps_precision
def log_likelihood(
    params: Params, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None
) -> Float[Array, ""]:
    r"""The logarithm of :func:`likelihood`: :math:`\sum_i y_i \ln p_i + (1 - y_i) \ln (1 - p_i)`.

    Examples
    --------
    >>> import jax.numpy as jnp, jaxreg
    >>> coin = jaxreg.Params(jnp.zeros(1), 0.0)
    >>> round(float(jaxreg.log_likelihood(coin, jnp.ones((3, 1)), jnp.array([0, 1, 1]))), 4)
    -2.0794
    """
    return -_total(logistic_loss, params, X, y, weights)


@keeps_precision
def negative_log_likelihood(
    params: Params, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None
) -> Float[Array, ""]:
    """Minus :func:`log_likelihood`. :func:`fit_logistic` minimises it, divided by n.

    Examples
    --------
    >>> import jax, jax.numpy as jnp, jaxreg
    >>> coin = jaxreg.Params(jnp.zeros(1), 0.0)
    >>> X, y = jnp.ones((3, 1)), jnp.array([0, 1, 1])
    >>> float(jax.grad(jaxreg.negative_log_likelihood)(coin, X, y).intercept)
    -0.5
    """
    return -log_likelihood(params, X, y, weights)


@keeps_precision
def softmax_negative_log_likelihood(
    params: Params, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None
) -> Float[Array, ""]:
    r""":math:`-\sum_i \ln \operatorname{softmax}(z_i)_{y_i}`, for ``coef`` of shape ``(p, K)``.

    Examples
    --------
    >>> import jax.numpy as jnp, jaxreg
    >>> die = jaxreg.Params(jnp.zeros((1, 6)), jnp.zeros(6))
    >>> loss = jaxreg.softmax_negative_log_likelihood(die, jnp.ones((2, 1)), jnp.array([0, 5]))
    >>> round(float(jnp.exp(loss)))
    36
    """
    if (coef := as_float(params.coef)).ndim != 2:
        raise InputError(f"coef has shape {coef.shape}, but needs one column per class.")
    return _total(softmax_loss, params, X, y, weights)


def _total(
    loss: Callable[[Array, ArrayLike], Array],
    params: Params,
    X: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None,
) -> Float[Array, ""]:
    """The weighted sum of the rows' losses."""
    if weights is None:
        return loss(linear_predictor(params, X), y).sum()
    X = as_float(X)
    weights = _responses(weights, X.shape[:-1], X, "weights")

    def of_rows(per_row: Array, like: Array) -> Array:
        return per_row.reshape(per_row.shape + (1,) * (like.ndim - per_row.ndim))

    def tame_if_idle(x: Array) -> Array:
        """Moderate values stay, as the derivative by a weight of 0 is still that row's loss."""
        return xp.where(of_rows(weights == 0, x) & ~(abs(x) < huge(x)), 0, x)

    z = tame_if_idle(linear_predictor(params, tame_if_idle(X)))
    y = tame_if_idle(_responses(y, np.shape(y), z))
    losses, is_valid = tame_if_idle(loss(z, y)), (xp.isfinite(weights) & (weights >= 0)).all()
    return nan_if_failed((of_rows(weights, losses) * losses).sum(), is_valid)


def is_class(y: Array, num_classes: int, axis: int = -1) -> Array:
    """One Boolean per class, along a new axis. A NaN, fractional or stray label matches none."""
    y = xp.expand_dims(y, axis)
    shape = [1] * y.ndim
    shape[axis] = num_classes
    return y == xp.arange(num_classes, y).reshape(shape)


def is_distribution(shares: Array, axis: int) -> Array:
    """Whether these are probabilities along the axis."""
    return (shares >= 0).all(axis) & (abs(shares.sum(axis) - 1) <= SUM_TOLERANCE)


def _responses(y: ArrayLike, shape: tuple[int, ...], z: Array, name: str = "y") -> Array:
    """Refuse to broadcast: labels of shape (n, 1) against n logits would make n² losses."""
    y = xp.asarray(y) if hasattr(y, "dtype") else xp.constant(y, z)
    if y.shape != shape:
        raise InputError(f"{name} has shape {y.shape}, but the predictions need shape {shape}.")
    return y.astype(z.dtype) if y.dtype.kind in "biu" else as_float(y)


def weighted_log(share: Array, log_p: Array) -> Array:
    """``share * log_p``, where 0 ln 0 is 0: an impossible outcome that did not happen is free."""
    return share * xp.where((share == 0) & xp.isinf(log_p), 0, log_p)
