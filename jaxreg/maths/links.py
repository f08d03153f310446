"""From logits to probabilities and back.

Autodiff would compute 1 - p by subtraction, which is 0 once p rounds to 1. The derivative rules
here never subtract nearly equal numbers, so derivatives of every order hold far into the tails.
"""

from functools import partial, reduce

from jaxtyping import Array, ArrayLike, Float

from jaxreg.backend import xp
from jaxreg.errors import InputError
from jaxreg.precision import as_float, keeps_precision

_FEW_CLASSES = 5


@keeps_precision
def sigmoid(z: ArrayLike) -> Float[Array, "..."]:
    r"""The probability whose log-odds is ``z``: :math:`\sigma(z) = 1 / (1 + e^{-z})`.

    Examples
    --------
    >>> import jax, jaxreg
    >>> float(jaxreg.sigmoid(0.0)), float(jax.grad(jaxreg.sigmoid)(0.0))
    (0.5, 0.25)
    """
    return plain_sigmoid(as_float(z))


@keeps_precision
def log_sigmoid(z: ArrayLike) -> Float[Array, "..."]:
    r""":math:`\ln \sigma(z)`, without forming a probability that could round to 0 or 1.

    Examples
    --------
    >>> import jaxreg
    >>> float(jaxreg.log_sigmoid(-1000.0))
    -1000.0
    """
    return plain_log_sigmoid(as_float(z))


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
    central = xp.abs(p - 0.5) < 0.25
    near_half = 2 * xp.arctanh(xp.where(central, 2 * p - 1, 0))
    z = xp.where(central, near_half, xp.log(p) - xp.log1p(-p))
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
    return plain_softmax(as_class_logits(z, axis), axis)


@keeps_precision
def log_softmax(z: ArrayLike, axis: int = -1) -> Float[Array, "..."]:
    r""":math:`z_k - \ln \sum_j e^{z_j}` along ``axis``: the logarithm of :func:`softmax`.

    Examples
    --------
    >>> import jax.numpy as jnp, jaxreg
    >>> float(jaxreg.log_softmax(jnp.array([0.0, 1000.0]))[0])
    -1000.0
    """
    return plain_log_softmax(as_class_logits(z, axis), axis)


def as_class_logits(z: ArrayLike, axis: int) -> Float[Array, "..."]:
    """Convert to floating point, and refuse an array with no classes along the axis."""
    z = as_float(z)
    if not -z.ndim <= axis < z.ndim or z.shape[axis] == 0:
        raise InputError(f"z has shape {z.shape}, but needs one logit per class on axis {axis}.")
    return z


def class_sum(x: Array, axis: int) -> Array:
    """The sum along the class axis, which is kept. A few terms fuse with the work around them."""
    if x.shape[axis] > _FEW_CLASSES:
        return x.sum(axis, keepdims=True)
    return reduce(xp.add, _classes(x, axis))


def class_max(x: Array, axis: int) -> Array:
    if x.shape[axis] > _FEW_CLASSES:
        return x.max(axis, keepdims=True)
    return reduce(xp.maximum, _classes(x, axis))


def _classes(x: Array, axis: int) -> list[Array]:
    before = (slice(None),) * (axis % x.ndim)
    return [x[(*before, slice(k, k + 1))] for k in range(x.shape[axis])]


def nan_unless(valid: Array, like: Array) -> Array:
    """A factor of 1 or NaN, so that bad input spoils the derivatives as well as the value."""
    return xp.where(valid, xp.ones((), like), xp.nan)


@xp.custom_jvp
def plain_sigmoid(z: Array) -> Array:
    return xp.exp(xp.minimum(z, 0)) / (1 + exp_of_minus_abs(z))


@xp.custom_jvp
def plain_log_sigmoid(z: Array) -> Array:
    return xp.minimum(z, 0) - xp.log1p_up_to_one(exp_of_minus_abs(z))


@partial(xp.custom_jvp, nondiff_argnums=(1,))
def plain_softmax(z: Array, axis: int) -> Array:
    powers = xp.exp(z - class_max(z, axis))
    return powers / class_sum(powers, axis)


@partial(xp.custom_jvp, nondiff_argnums=(1,))
def plain_log_softmax(z: Array, axis: int) -> Array:
    gap = z - class_max(z, axis)
    # The leader's term is exactly 1. Leaving it to log1p keeps the digits of the others.
    ties = class_sum((gap == 0).astype(z.dtype), axis) - 1
    return gap - xp.log1p(ties + class_sum(xp.where(gap == 0, 0, xp.exp(gap)), axis))


def exp_of_minus_abs(z: Array) -> Array:
    """Written alike for z and -z, so that the compiler computes it once for both."""
    return xp.exp(xp.minimum(z, -z))


@plain_log_softmax.defjvp
def _(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return plain_log_softmax(*primals, axis), less_mean(
        *tangents, plain_softmax(*primals, axis), axis
    )


@plain_softmax.defjvp
def _(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    p = plain_softmax(*primals, axis)
    return p, p * less_mean(*tangents, p, axis)


def less_mean(dz: Array, p: Array, axis: int) -> Array:
    """dz minus its mean under p. Measuring from a clear leader avoids computing 1 - p for it."""
    dz = dz - class_sum(xp.where(p > 0.75, dz, 0), axis)
    return dz - class_sum(p * dz, axis)


plain_sigmoid.defjvps(lambda dz, p, z: p * plain_sigmoid(-z) * dz)
plain_log_sigmoid.defjvps(lambda dz, _, z: plain_sigmoid(-z) * dz)
