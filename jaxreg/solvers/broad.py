"""The Hessian of a ridge fit with far more columns than rows, through a matrix of the rows' size.

Scaled by the ridge it is I + A'A, where A holds the weighted rows. If U whitens I + AA', and
B = U'A, then I - B'(I + U')⁻¹B whitens it. That takes n²d operations in place of d³.
"""

from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxreg.design.block import Block, row_major
from jaxreg.precision import matmul
from jaxreg.solvers.factorise import cholesky_inverse, one_at_a_time
from jaxreg.solvers.metric import Geometry, Metric


def by_rows(
    diagonal: Geometry, block: Block, curvatures: Float[Array, " n"], ridge: Float[Array, " d"]
) -> Geometry:
    """Add the ties between the columns to a geometry that only scales and centres them."""
    plain, mean = diagonal.metric.features, diagonal.metric.mean
    # For an unpenalised column this overstates the curvature, which a probe then finds.
    scale, Z = jnp.where(ridge > 0, lax.rsqrt(ridge), plain), block.Z
    if mean is not None:
        # Centred columns have no tie to the intercept's.
        Z -= mean.at[0].set(1)[None]
    A = jnp.sqrt(curvatures)[:, None] * Z * scale[None]
    identity = jnp.eye(len(A), dtype=A.dtype)
    lower = row_major(cholesky_inverse(identity + matmul(A, A.T)).T)
    solve = partial(lax.linalg.triangular_solve, left_side=True, lower=True)
    ties = matmul(lower, A), one_at_a_time(solve, identity + lower, identity)
    metric = Metric(scale, ties=ties, mean=mean)
    deviations = metric.deviations()
    trusted = diagonal.trusted & jnp.isfinite(deviations).all()
    return diagonal._replace(metric=metric, trusted=trusted, deviations=deviations)
