"""From logits to probabilities and back.

Autodiff would compute 1 - p by subtraction, which is 0 once p rounds to 1. The derivative rules
here never subtract nearly equal numbers, so derivatives of every order hold far into the tails.
"""

import math
from functools import partial, reduce
from typing import Any, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxreg.errors import InputError
from jaxreg.precision import as_float, keeps_precision


@keeps_precision
def sigmoid(z: ArrayLike) -> Float[Array, "..."]:
    r"""The probability whose log-odds is ``z``: :math:`\sigma(z) = 1 / (1 + e^{-z})`.

    Examples
    --------
    >>> import jax, jaxreg
    >>> float(jaxreg.sigmoid(0.0)), float(jax.grad(jaxreg.sigmoid)(0.0))
    (0.5, 0.25)
    """
    return _sigmoid(as_float(z))


@keeps_precision
def log_sigmoid(z: ArrayLike) -> Float[Array, "..."]:
    r""":math:`\ln \sigma(z)`, without forming a probability that could round to 0 or 1.

    Examples
    --------
    >>> import jaxreg
    >>> float(jaxreg.log_sigmoid(-1000.0))
    -1000.0
    """
    return _log_sigmoid(as_float(z))


@keeps_precision
def odds(p: ArrayLike) -> Float[Array, "..."]:
    """The odds of an event of probability ``p``: :math:`p / (1 - p)`. NaN outside [0, 1].

    Examples
    --------
    >>> import jaxreg
    >>> float(jaxreg.odds(0.75))
    3.0
    """
    p = as_float(p)
    return p / (1 - p) * nan_unless((p >= 0) & (p <= 1), p)


@keeps_precision
def logit(p: ArrayLike) -> Float[Array, "..."]:
    r"""The log-odds :math:`\ln (p / (1 - p))`, the inverse of :func:`sigmoid`.

    Examples
    --------
    >>> import jaxreg
    >>> round(float(jaxreg.logit(jaxreg.sigmoid(2.0))), 4)
    2.0
    """
    p = as_float(p)
    # Near a half the two logarithms cancel, while 2p - 1 is exact.
    central = jnp.abs(p - 0.5) < 0.25
    near_half = 2 * jnp.arctanh(jnp.where(central, 2 * p - 1, 0))
    z = jnp.where(central, near_half, jnp.log(p) - jnp.log1p(-p))
    return z * nan_unless((p >= 0) & (p <= 1), p)


@keeps_precision
def softmax(z: ArrayLike, axis: int = -1) -> Float[Array, "..."]:
    r"""Class probabilities from logits along ``axis``: :math:`e^{z_k} / \sum_j e^{z_j}`.

    Examples
    --------
    >>> import jax.numpy as jnp, jaxreg
    >>> jaxreg.softmax(jnp.array([1000.0, 1000.0])).tolist()
    [0.5, 0.5]
    """
    return _softmax(as_class_logits(z, axis), axis)


@keeps_precision
def log_softmax(z: ArrayLike, axis: int = -1) -> Float[Array, "..."]:
    r""":math:`z_k - \ln \sum_j e^{z_j}` along ``axis``: the logarithm of :func:`softmax`.

    Examples
    --------
    >>> import jax.numpy as jnp, jaxreg
    >>> float(jaxreg.log_softmax(jnp.array([0.0, 1000.0]))[0])
    -1000.0
    """
    return _log_softmax(as_class_logits(z, axis), axis)


def as_class_logits(z: ArrayLike, axis: int) -> Float[Array, "..."]:
    """Convert to floating point, and refuse an array with no classes along the axis."""
    z = as_float(z)
    if not -z.ndim <= axis < z.ndim or z.shape[axis] == 0:
        raise InputError(f"z has shape {z.shape}, but needs one logit per class on axis {axis}.")
    return z


def over_classes(operation: Any, x: Array, axis: int) -> Array:
    """Reduce by a ufunc along the class axis, and keep that axis.

    A few classes are combined one by one, which fuses with the arithmetic around it.
    """
    if x.shape[axis] > 5:
        return cast(Array, operation.reduce(x, axis, keepdims=True))
    return reduce(operation, [jax.lax.index_in_dim(x, k, axis) for k in range(x.shape[axis])])


def nan_unless(valid: Array, like: Array) -> Array:
    """A factor of 1 or NaN, so that bad input spoils the derivatives as well as the value."""
    return jnp.where(valid, jnp.ones((), like.dtype), jnp.nan)


@jax.custom_jvp
def _sigmoid(z: Array) -> Array:
    small = _exp_of_minus_abs(z)
    return jnp.where(z > 0, 1, small) * (1 / (1 + small))


@jax.custom_jvp
def _log_sigmoid(z: Array) -> Array:
    return jnp.minimum(z, 0) - _log1p_up_to_one(_exp_of_minus_abs(z))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _softmax(z: Array, axis: int) -> Array:
    powers = jnp.exp(z - over_classes(jnp.maximum, z, axis))
    return powers / over_classes(jnp.add, powers, axis)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _log_softmax(z: Array, axis: int) -> Array:
    gap = z - over_classes(jnp.maximum, z, axis)
    # The leader's term is exactly 1. Leaving it to log1p keeps the digits of the others.
    ties = over_classes(jnp.add, (gap == 0).astype(z.dtype), axis) - 1
    return gap - jnp.log1p(ties + over_classes(jnp.add, jnp.where(gap == 0, 0, jnp.exp(gap)), axis))


def _exp_of_minus_abs(z: Array) -> Array:
    """Written alike for z and -z, so that the compiler computes it once for both."""
    return jnp.exp(jnp.minimum(z, -z))


def _log1p_up_to_one(x: Array) -> Array:
    """ln(1 + x) from the series of artanh, which the compiler vectorises as it does not `log1p`."""
    # Halving 1 + x when it is above the root of 2 keeps s small, and the series short.
    halved = x > 0.414
    s, series = jnp.where(halved, x - 1, x) / (x + jnp.where(halved, 3, 2).astype(x.dtype)), 0 * x
    for power in range(19 if x.dtype == jnp.float64 else 9, 1, -2):
        series = (series + 1 / power) * (s * s)
    return 2 * (s + s * series) + halved.astype(x.dtype) * math.log(2)


@_log_softmax.defjvp
def _(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _log_softmax(*primals, axis), _less_mean(*tangents, _softmax(*primals, axis), axis)


@_softmax.defjvp
def _(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    p = _softmax(*primals, axis)
    return p, p * _less_mean(*tangents, p, axis)


def _less_mean(dz: Array, p: Array, axis: int) -> Array:
    """dz minus its mean under p. Measuring from a clear leader avoids computing 1 - p for it."""
    dz = dz - over_classes(jnp.add, jnp.where(p > 0.75, dz, 0), axis)
    return dz - over_classes(jnp.add, p * dz, axis)


_sigmoid.defjvps(lambda dz, p, z: p * _sigmoid(-z) * dz)
_log_sigmoid.defjvps(lambda dz, _, z: _sigmoid(-z) * dz)
