"""Products that sum over many rows, made safe for float32.

A running sum rounds each term to the precision of the total so far. When rows repeat a few values,
as sorted labels and dummy columns do, those errors share a sign and grow with the number of rows.
In float64 that never matters. In float32 the rows are summed in short runs.
"""

from functools import partial, reduce

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxreg.backend import xp
from jaxreg.backend.control import scan
from jaxreg.backend.platform import is_accelerator
from jaxreg.maths.double_word import DoubleWord, exactly

# A gradient decides the answer. A Hessian only steers, so its runs can be long enough to be fast.
GRADIENT_RUN, HESSIAN_RUN = 32, 2048
_PLAIN_TERMS = 64
# So many products of numbers with so many bits add up in float32's 24 bits without rounding.
_EXACT_RUN, SLICE_BITS = 64, 9
# From this many entries, NumPy's symmetric product saves more than it costs to arrange.
_SYMMETRIC_ENTRIES = 2**14
# With fewer columns, OpenBLAS is fastest on products so small that it wakes no other thread.
_MAX_NARROW, _SMALL_PRODUCT = 40, 2**18


def gram(Z: Float[Array, "m d"], weights: Float[Array, " m"]) -> Float[Array, "d d"]:
    """Z' diag(weights) Z."""
    if not xp.is_jax(weights) and not xp.is_jax(Z) and Z.shape[1] <= _MAX_NARROW:
        return _narrow_gram(Z, weights)
    count = len(Z) // HESSIAN_RUN
    if Z.dtype == np.float64 or count < 2:
        return _one_product(Z, weights)
    if xp.is_jax(Z) and is_accelerator():
        # One batched product, as a loop would launch a small kernel for each run.
        return sum_over_rows(Z.T, Z * weights[:, None], HESSIAN_RUN)
    whole = count * HESSIAN_RUN
    stacked = Z[:whole].reshape(count, HESSIAN_RUN, -1), weights[:whole].reshape(count, -1)
    rest = gram(Z[whole:], weights[whole:])
    return scan(lambda total, run: (total + gram(*run), None), rest, stacked)[0]


def _narrow_gram(Z: Float[Array, "m d"], weights: Float[Array, " m"]) -> Float[Array, "d d"]:
    length = min(_SMALL_PRODUCT // (Z.shape[1] + 1) ** 2, HESSIAN_RUN)
    if len(Z) <= length:
        return Z.T @ (Z * weights[:, None])
    if weights.min() == weights.max():
        count, left_over = divmod(len(Z), length)
        stacked, rest = Z[left_over:].reshape(count, length, Z.shape[1]), Z[:left_over]
        return (exact_sum(stacked.mT @ stacked) + rest.T @ rest) * weights[0]
    runs = (slice(first, first + length) for first in range(0, len(Z), length))
    return reduce(xp.add, (Z[run].T @ (Z[run] * weights[run, None]) for run in runs))


def _one_product(Z: Float[Array, "m d"], weights: Float[Array, " m"]) -> Float[Array, "d d"]:
    if Z.size < _SYMMETRIC_ENTRIES or xp.holds_jax((Z, weights)) or not weights.min() >= 0:
        return xp.matmul(Z.T, Z * weights[:, None])
    if weights.min() == weights.max():
        return xp.matmul(Z.T, Z) * weights[0]
    Z = Z * xp.sqrt(weights)[:, None]
    return xp.matmul(Z.T, Z)


def sum_over_rows(
    left: Float[Array, "a m"], right: Float[Array, "m b"], run: int
) -> Float[Array, "a b"]:
    """`left @ right`, with no float32 running sum much longer than `run`."""
    if right.dtype == np.float64 or len(right) < 2 * run:
        return xp.matmul(left, right)
    count = len(right) // run
    whole = count * run
    runs = _products_of_runs(
        left[:, :whole].reshape(len(left), count, run), right[:whole].reshape(count, run, -1)
    )
    total = runs.sum(0) if count <= _PLAIN_TERMS else exact_sum(runs)
    return total + xp.matmul(left[:, whole:], right[whole:])


def _products_of_runs(left: Array, right: Array) -> Float[Array, "runs a b"]:
    if xp.holds_jax((left, right)):
        return xp.einsum("agi,gib->gab", left, right)
    return xp.matmul(left.swapaxes(0, 1), right)


def accurate_product(Z: Float[Array, "m d"], values: Float[Array, "m K"]) -> DoubleWord:
    """`Z.T @ values` for float32, with `2 * SLICE_BITS` more bits than a plain product has.

    A compiled program may have no float64. It cuts both into slices whose products are exact.
    """
    if not xp.holds_jax((Z, values)):
        product = xp.matmul(Z.T.astype(np.float64), values.astype(np.float64))
        high = product.astype(np.float32)
        return DoubleWord(high, (product - high).astype(np.float32))
    (a, b, c), (d, e, f) = _slices(Z), _slices(values)
    times = partial(xp.einsum, "gia,gik->gak")
    slight = times(a, f) + times(b, e + f) + times(c, d + e + f)
    return exactly(jnp.concatenate([times(a, d), times(a, e), times(b, d), slight])).sum(0)


def _slices(x: Float[Array, "m c"]) -> tuple[Array, Array, Array]:
    """Runs of rows, as three parts that add up to them. The first two lie on a run's own grids."""
    runs = jnp.pad(x, [(0, -len(x) % _EXACT_RUN), (0, 0)]).reshape(-1, _EXACT_RUN, x.shape[1])
    # With no bits left after the first, this is a power of two that no entry exceeds.
    size = lax.reduce_precision(1.5 * abs(runs).max(1, keepdims=True) + 1e-30, 8, 0)
    coarse, fine = size / 2**SLICE_BITS, size / 2 ** (2 * SLICE_BITS + 1)
    first = jnp.round(runs / coarse) * coarse
    second = jnp.round((runs - first) / fine) * fine
    return first, second, (runs - first) - second


@xp.custom_jvp
def exact_sum(terms: Array) -> Array:
    """The sum along the first axis, with no float32 rounding but the last."""
    if xp.is_jax(terms) and terms.dtype == np.float32:
        return exactly(terms).sum(0).normalised().high
    return xp.astype(terms.sum(0, dtype=np.float64), terms.dtype)


exact_sum.defjvps(lambda tangent, *_: tangent.sum(0))
