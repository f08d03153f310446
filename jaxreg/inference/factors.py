"""The factorisations that robust covariances and leverages rest on."""

import numpy as np
from jaxtyping import Array, Float

from jaxreg.backend import xp
from jaxreg.backend.linalg import cholesky_inverse, qr_triangle

# Up to this variance inflation, a Gram matrix in float64 has 13 digits in every direction.
_MAX_INFLATION = 1e3


def gram_root(rows: Float[Array, "g n r"]) -> Float[Array, "g r r"]:
    """A T for which T' T is rows' rows.

    QR keeps a small variance beside a large one, and a singular product exactly singular. Where
    there is neither, NumPy is several times quicker with the product itself.
    """
    if not xp.is_jax(rows) and rows.dtype == np.float64:
        gram = xp.matmul(rows.mT, rows)
        whitening = cholesky_inverse(gram)
        if ((whitening * whitening).sum(2) * gram.diagonal(0, 1, 2)).max() < _MAX_INFLATION:
            return xp.matmul(whitening.mT, gram)
    return qr_triangle(rows)
