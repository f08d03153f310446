"""The factorisations behind robust covariances, leverages and tests, with their derivatives.

JAX's own rules fail where a matrix is singular or eigenvalues repeat, as they do here for aliased
columns, few clusters and balanced designs. Nor can reverse mode pass through `one_at_a_time`.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxreg.backend import xp
from jaxreg.backend.linalg import cholesky_inverse, eigh, one_at_a_time, qr_triangle, solve_lower
from jaxreg.backend.xp import matmul
from jaxreg.errors import InputError
from jaxreg.precision import epsilon

# Up to this variance inflation, a Gram matrix in float64 has 13 digits in every direction.
_MAX_INFLATION = 1e3


@jax.custom_jvp
def _to_first_order(x: Array) -> Array:
    return x


@_to_first_order.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise InputError(
        "Robust covariances, and softmax's influence and prediction_se, have first derivatives "
        "only. Take a finite difference of the gradient."
    )


@xp.custom_jvp
def gram_root(rows: Float[Array, "g n r"]) -> Float[Array, "g r r"]:
    """A T for which T' T is rows' rows.

    QR keeps a small variance beside a large one, and a singular product exactly singular. Where
    there is neither, NumPy is several times quicker with the product itself.
    """
    if not xp.is_jax(rows) and rows.dtype == np.float64:
        gram = matmul(rows.mT, rows)
        whitening = cholesky_inverse(gram)
        if ((whitening * whitening).sum(2) * gram.diagonal(0, 1, 2)).max() < _MAX_INFLATION:
            return matmul(whitening.mT, gram)
    return qr_triangle(rows)


@gram_root.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """With rows = Q T, this change of T is not triangular, but changes T' T as it should."""
    basis, triangle = one_at_a_time(jnp.linalg.qr, _to_first_order(*primals))
    return triangle, matmul(basis.mT, *tangents)


def whitened(
    values: Float[Array, "s c"], root: Float[Array, "s r"], triangle: Float[Array, "s s"]
) -> Float[Array, "s c"]:
    """`values` in coordinates where root root' is the identity, given its constant factor."""
    if not xp.is_jax(values):
        return solve_lower(triangle.T, values)
    inverse = solve_lower(triangle.T, xp.eye(len(root), root))
    # What is left to whiten is the identity, and carries the derivatives.
    white = matmul(inverse, root)
    return matmul(cholesky_inverse(matmul(white, white.T)).T, matmul(inverse, values))


def remainder(h: Array, halfway: bool) -> tuple[Array, Array]:
    """1 - h, or `halfway` its root; and where that is too near 0, for which it is 1 instead."""
    is_singular = 1 - h <= epsilon(h) ** 0.5
    rest = xp.where(is_singular, 1, 1 - h)
    return xp.sqrt(rest) if halfway else rest, is_singular


def _spectrum(matrices: Array, halfway: bool) -> tuple[Array, ...]:
    h, axes = eigh(matrices)
    rest, is_singular = remainder(h, halfway)
    gains = 1 / (rest * (1 + rest) if halfway else rest)
    return matmul(axes * gains[:, None], axes.mT), is_singular.any(1), axes, gains, rest


@partial(xp.custom_jvp, nondiff_argnums=(1,))
def gain(matrices: Float[Array, "b k k"], halfway: bool) -> tuple[Array, ...]:
    """(1 / `remainder` - 1) / h as a function of symmetric matrices h, and which are singular."""
    return _spectrum(matrices, halfway)[:2]


@gain.defjvp
def _(halfway: bool, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    """Along the axes, entry ij changes at the slope of the chord between eigenvalues i and j."""
    result, is_singular, axes, gains, rest = _spectrum(_to_first_order(*primals), halfway)
    chords = gains[:, :, None] * gains[:, None]
    chords = chords * (1 + 1 / (rest[:, :, None] + rest[:, None])) if halfway else chords
    change = chords * matmul(axes.mT, matmul(*tangents, axes))
    slope = matmul(axes, matmul(change, axes.mT))
    return (result, is_singular), (slope, np.zeros(is_singular.shape, jax.dtypes.float0))
