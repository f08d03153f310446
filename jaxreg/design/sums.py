"""Products that sum over many rows, made safe for float32.

A running sum rounds each term to the precision of the total so far. When rows repeat a few values,
as sorted labels and dummy columns do, those errors share a sign and grow with the number of rows.
In float64 that never matters. In float32 the rows are summed in short runs.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxreg.design.platform import is_accelerator
from jaxreg.maths.double_word import exactly
from jaxreg.precision import einsum, matmul

# A gradient decides the answer. A Hessian only steers, so its runs can be long enough to be fast.
GRADIENT_RUN, HESSIAN_RUN = 32, 2048
_PLAIN_TERMS = 64


def gram(Z: Float[Array, "m d"], weights: Float[Array, " m"]) -> Float[Array, "d d"]:
    """Z' diag(weights) Z."""
    count = len(Z) // HESSIAN_RUN
    if Z.dtype == jnp.float64 or count < 2:
        return matmul(Z.T, Z * weights[:, None])
    if is_accelerator():
        # One batched product, as a loop would launch a small kernel for each run.
        return sum_over_rows(Z.T, Z * weights[:, None], HESSIAN_RUN)
    whole = count * HESSIAN_RUN
    runs = Z[:whole].reshape(count, HESSIAN_RUN, -1), weights[:whole].reshape(count, -1)
    rest = gram(Z[whole:], weights[whole:])
    return lax.scan(lambda total, run: (total + gram(*run), None), rest, runs)[0]


def sum_over_rows(
    left: Float[Array, "a m"], right: Float[Array, "m b"], run: int
) -> Float[Array, "a b"]:
    """`left @ right`, with no float32 running sum much longer than `run`."""
    if right.dtype == jnp.float64 or len(right) < 2 * run:
        return matmul(left, right)
    count = len(right) // run
    whole = count * run
    runs = einsum(
        "agi,gib->gab",
        left[:, :whole].reshape(-1, count, run),
        right[:whole].reshape(count, run, -1),
    )
    total = runs.sum(0) if count <= _PLAIN_TERMS else _exact_sum(runs)
    return total + matmul(left[:, whole:], right[whole:])


@jax.custom_jvp
def _exact_sum(terms: Array) -> Array:
    return exactly(terms).sum(0).normalised().high


_exact_sum.defjvps(lambda tangent, *_: tangent.sum(0))
