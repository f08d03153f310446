"""Each row's pull on its own fitted value, and its residual with that pull undone."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxreg.backend.linalg import one_at_a_time
from jaxreg.backend.xp import einsum, matmul
from jaxreg.inference.terms import Terms
from jaxreg.maths.families import Family
from jaxreg.precision import epsilon


class Leverage(NamedTuple):
    """For one copy of each row: with curvature D and `reach` a = x' M⁻¹ x, the matrix D a."""

    reach: Float[Array, "b k k"]
    trace: Float[Array, " b"]
    # (I - D a) to the power -1 or -1/2, times the residuals. NaN where that is singular.
    restored: Float[Array, "b k"]


def leverage(terms: Terms, root: Float[Array, "d k dk"], family: Family, halfway: bool) -> Leverage:
    """Restore each residual to what it would be without its row, or `halfway` there."""
    white = einsum("bd,dkr->bkr", terms.Z, root)
    reach = terms.share[:, None, None] * einsum("bkr,blr->bkl", white, white)
    if family.num_free == 1:
        h = family.curvature(terms.logits, terms.y) * reach[:, 0]
        return Leverage(reach, h[:, 0], terms.residuals / _remainder(h, halfway))

    p, identity = family.mean(terms.logits), jnp.eye(family.num_logits, dtype=bool)
    diagonal = family.curvature(terms.logits, terms.y)[..., None]
    curvature = jnp.where(identity[None], diagonal, -p[:, :, None] * p[:, None])
    curvature = family.contract(family.contract(curvature).mT)
    # With a = C C', powers of D a are D C (C' D C)ⁿ C', and C' D C is symmetric.
    jitter = epsilon(p) * jnp.trace(reach, axis1=1, axis2=2) + epsilon(p) ** 3
    regular = reach + jitter[:, None, None] * identity[None, 1:, 1:].astype(p.dtype)
    factor = one_at_a_time(jnp.linalg.cholesky, regular)
    h, axes = one_at_a_time(jnp.linalg.eigh, matmul(factor.mT, matmul(curvature, factor)))
    axes, remainder = matmul(factor, axes), _remainder(h, halfway)
    gain = 1 / (remainder * (1 + remainder) if halfway else remainder)  # (1 / remainder - 1) / h
    along = gain * einsum("bka,bk->ba", axes, terms.residuals)
    restored = terms.residuals + einsum("bkl,bla,ba->bk", curvature, axes, along)
    return Leverage(reach, h.sum(1), restored)


def _remainder(h: Array, halfway: bool) -> Array:
    remainder = jnp.where(1 - h > epsilon(h) ** 0.5, 1 - h, jnp.nan)
    return jnp.sqrt(remainder) if halfway else remainder
