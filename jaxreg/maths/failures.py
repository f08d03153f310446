"""NaN for a result that has no meaning, without harm to the results beside it."""

from jax import lax
from jaxtyping import Array

from jaxreg.backend import xp
from jaxreg.backend.control import NO


def nan_if_failed(x: Array, ok: Array, keep: Array = NO) -> Array:
    """NaN in place of a failed result, unless `keep`, and in place of its derivatives."""
    return _nan_if_failed(x, ok, keep)


@xp.custom_jvp
def _nan_if_failed(x: Array, ok: Array, keep: Array) -> Array:
    return xp.where(ok | keep, x, xp.nan)


@_nan_if_failed.defjvp
def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    ok = primals[1]
    # In reverse mode a result that nothing depends on must send back zeros, or it would spoil
    # the gradient of whatever its batch shares. A "solve" is a linear map with a chosen transpose.
    tangent = lax.custom_linear_solve(
        lambda v: v,
        tangents[0],
        solve=lambda _, v: xp.where(ok, v, xp.nan),
        transpose_solve=lambda _, v: xp.where(ok | (v == 0), v, xp.nan),
    )
    return _nan_if_failed(*primals), tangent
