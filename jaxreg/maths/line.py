"""The least-squares line in closed form."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxreg.backend import xp
from jaxreg.backend.programs import is_traced
from jaxreg.errors import InputError
from jaxreg.maths.losses import Params
from jaxreg.precision import as_float, keeps_precision


@keeps_precision
def fit_line(x: ArrayLike, y: ArrayLike) -> Params:
    r"""The line :math:`y = a + bx` with the least sum of squared residuals.

    Its slope is :math:`b = \sum_i (x_i - \bar x)(y_i - \bar y) / \sum_i (x_i - \bar x)^2` and its
    intercept :math:`a = \bar y - b \bar x`. For weights or more predictors use :func:`fit_linear`.

    Parameters
    ----------
    x, y
        The coordinates of at least two points, each of shape ``(n,)``.

    Returns
    -------
    Params
        ``coef``, of shape ``(1,)``, holds the slope.

    Raises
    ------
    InputError
        If a value is NaN or infinite, or ``x`` is constant. A traced call returns NaN instead.

    Examples
    --------
    >>> import jaxreg
    >>> line = jaxreg.fit_line([1, 2, 3, 4, 5, 6, 7], [3, 5, 7, 8, 11, 14, 14])
    >>> print(f"y = {line.coef[0]:.4f} x + {line.intercept:.4f}")
    y = 1.9643 x + 1.0000
    """
    x, y = _points(x, y)
    dx, dy = _deviations(x), _deviations(y)
    # The common factor cancels, and keeps the products from overflowing or underflowing.
    u = dx / xp.abs(dx).max()
    slope = xp.sum(u * dy) / xp.sum(u * dx)
    return Params(coef=slope[None], intercept=y.mean() - slope * x.mean())


def _deviations(values: Float[Array, " n"]) -> Float[Array, " n"]:
    # The mean of large, close values is rounded, while their differences are exact.
    shifted = values - values[0]
    return shifted - shifted.mean()


def _points(x: ArrayLike, y: ArrayLike) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
    """Check the coordinates and give them one floating-point type."""
    x, y = as_float(_vector("x", x)), _vector("y", y)
    if len(x) != len(y):
        raise InputError(f"x has {len(x)} values and y has {len(y)}, but each point needs both.")
    if len(x) < 2:
        raise InputError(f"A line needs at least 2 points, but x and y have {len(x)}.")
    if not is_traced(x) and x.min() == x.max():
        raise InputError(f"x is {x[0]:g} at every point, so every slope fits equally well.")
    dtype = (
        jnp.promote_types(x.dtype, y.dtype) if jnp.issubdtype(y.dtype, jnp.floating) else x.dtype
    )
    return x.astype(dtype), y.astype(dtype)


def _vector(name: str, values: ArrayLike) -> Array:
    try:
        vector = xp.asarray(values)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold numbers only.") from error
    if vector.dtype.kind == "c":
        raise InputError(f"{name} is complex, but must be real.")
    if vector.dtype.kind in "OSUmM":
        raise InputError(f"{name} must hold numbers only.")
    if vector.ndim != 1:
        raise InputError(
            f"{name} has shape {vector.shape}, but needs shape (n,). fit_linear takes matrices."
        )
    if not is_traced(vector) and not xp.isfinite(vector).all():
        row = int(xp.isfinite(vector).argmin())
        raise InputError(f"{name}[{row}] is {vector[row]}. Remove that point or fill it in.")
    return vector
