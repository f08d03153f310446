"""Each row's pull on its own fitted value, and its residual with that pull undone."""

import math
from typing import NamedTuple

from jaxtyping import Array, Bool, Float

from jaxreg.backend import xp
from jaxreg.backend.control import vectorised
from jaxreg.backend.linalg import cholesky_inverse
from jaxreg.backend.xp import matmul
from jaxreg.inference.factors import gain, remainder
from jaxreg.inference.terms import Terms
from jaxreg.maths.families import Family
from jaxreg.precision import epsilon


class Leverage(NamedTuple):
    """For one copy of each row: with curvature D and `reach` a = x' M⁻¹ x, the matrix D a."""

    reach: Float[Array, "b k k"]
    trace: Float[Array, " b"]
    # (I - D a) to the power -1 or -1/2, times the residuals, unless that `is_singular`.
    restored: Float[Array, "b k"]
    is_singular: Bool[Array, " b"]


def leverage(terms: Terms, root: Float[Array, "d k dk"], family: Family, halfway: bool) -> Leverage:
    """Restore each residual to what it would be without its row, or `halfway` there."""
    white = terms.whitened(root)
    if family.num_logits == 1:
        reach = terms.share[:, None] * xp.matmul(white[:, 0] ** 2, xp.ones((len(root), 1), root))
        h = family.curvature(terms.logits, terms.y) * reach
        rest, is_singular = remainder(h, halfway)
        return Leverage(reach[:, None], h[:, 0], terms.residuals / rest, is_singular[:, 0])

    reach = terms.share[:, None, None] * xp.einsum("bkr,blr->bkl", white, white, optimize=False)
    curvature = family.contract(family.contract(family.hessians(terms.logits, terms.y)).mT)
    # With a = C C', powers of D a are D C (C' D C)ⁿ C', and C' D C is symmetric.
    jitter = epsilon(reach) * xp.trace(reach, axis1=1, axis2=2) + epsilon(reach) ** 3
    definite = reach + jitter[:, None, None] * xp.eye(family.num_free, reach)[None]
    factor = matmul(definite, vectorised(cholesky_inverse)(definite))
    h = matmul(factor.mT, matmul(curvature, factor))
    gains, is_singular = gain(h, halfway)
    along = matmul(gains, matmul(factor.mT, terms.residuals[..., None]))
    restored = terms.residuals + matmul(curvature, matmul(factor, along))[..., 0]
    return Leverage(reach, xp.trace(h, axis1=1, axis2=2), restored, is_singular)


def is_alone(of_one: Float[Array, " b"], copies: Float[Array, " b"]) -> Bool[Array, " b"]:
    """Whether a row's copies share a leverage of 1, and so have a residual of 0 whatever y is.

    It must be 1 to rounding, as a table of rare events has rows that come close.
    """
    return abs(1 - copies * of_one) < min(math.sqrt(epsilon(of_one)), 1e-5)
