"""From logits to probabilities and back.

Autodiff would compute 1 - p by subtraction, which is 0 once p rounds to 1. The derivative rules
here never subtract nearly equal numbers, so derivatives of every order hold far into the tails.
"""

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
def softmax(z: ArrayLike) -> Float[Array, "... K"]:
    r"""Class probabilities from logits on the last axis: :math:`e^{z_k} / \sum_j e^{z_j}`.

    Examples
    --------
    >>> import jax.numpy as jnp, jaxreg
    >>> jaxreg.softmax(jnp.array([1000.0, 1000.0])).tolist()
    [0.5, 0.5]
    """
    return _softmax(as_class_logits(z))


@keeps_precision
def log_softmax(z: ArrayLike) -> Float[Array, "... K"]:
    r""":math:`z_k - \ln \sum_j e^{z_j}` on the last axis: the logarithm of :func:`softmax`.

    Examples
    --------
    >>> import jax.numpy as jnp, jaxreg
    >>> float(jaxreg.log_softmax(jnp.array([0.0, 1000.0]))[0])
    -1000.0
    """
    return _log_softmax(as_class_logits(z))


def as_class_logits(z: ArrayLike) -> Float[Array, "... K"]:
    """Convert to floating point, and refuse an array with no classes on its last axis."""
    z = as_float(z)
    if z.shape[-1:] in ((), (0,)):
        raise InputError(f"z has shape {z.shape}, but needs one logit per class on its last axis.")
    return z


def nan_unless(valid: Array, like: Array) -> Array:
    """A factor of 1 or NaN, so that bad input spoils the derivatives as well as the value."""
    return jnp.where(valid, jnp.ones((), like.dtype), jnp.nan)


@jax.custom_jvp
def _sigmoid(z: Array) -> Array:
    return 1 / (1 + jnp.exp(-z))


@jax.custom_jvp
def _log_sigmoid(z: Array) -> Array:
    return jnp.minimum(z, 0) - jnp.log1p(jnp.exp(-jnp.abs(z)))


@jax.custom_jvp
def _softmax(z: Array) -> Array:
    powers = jnp.exp(z - z.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


@jax.custom_jvp
def _log_softmax(z: Array) -> Array:
    gap = z - z.max(-1, keepdims=True)
    # The leader's term is exactly 1. Leaving it to log1p keeps the digits of the others.
    ties = (gap == 0).sum(-1, keepdims=True, dtype=z.dtype) - 1
    return gap - jnp.log1p(ties + jnp.where(gap == 0, 0, jnp.exp(gap)).sum(-1, keepdims=True))


def _log_softmax_tangent(dz: Array, _: Array, z: Array) -> Array:
    # Softmax ignores a common shift. Measuring from the leader avoids computing 1 - p for it.
    leader = jax.nn.one_hot(z.argmax(-1), z.shape[-1], dtype=z.dtype)
    dz = dz - (leader * dz).sum(-1, keepdims=True)
    return dz - (_softmax(z) * dz).sum(-1, keepdims=True)


_sigmoid.defjvps(lambda dz, p, z: p * _sigmoid(-z) * dz)
_log_sigmoid.defjvps(lambda dz, _, z: _sigmoid(-z) * dz)
_softmax.defjvps(lambda dz, p, z: p * _log_softmax_tangent(dz, p, z))
_log_softmax.defjvps(_log_softmax_tangent)
