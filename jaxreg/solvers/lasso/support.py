"""A preconditioner for the Hessian of an L1 fit's nonzero entries, for its derivatives."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxreg.precision import epsilon, matmul
from jaxreg.solvers.lasso.matrix_free import diagonal_geometry
from jaxreg.solvers.lasso.model import Model, choose, measure
from jaxreg.solvers.objective import Objective
from jaxreg.solvers.problem import Theta
from jaxreg.solvers.whitening import inverse_root


class SupportMetric(NamedTuple):
    """A `Root` that is exact on a working set, and diagonal elsewhere."""

    model: Model
    root: Float[Array, "m m"]
    scale: Float[Array, "d k"]

    def whiten(self, gradient: Theta) -> Theta:
        return self.model.put(matmul(self.model.take(gradient), self.root), gradient * self.scale)

    def colour(self, white: Theta) -> Theta:
        return self.model.put(matmul(self.root, self.model.take(white)), white * self.scale)


def support_metric(
    objective: Objective, theta: Theta, free: Bool[Array, "d k"], size: int
) -> SupportMetric:
    """For the matrix that is the Hessian on the free entries, and the identity on the others."""
    model = measure(objective, theta, choose(free.astype(theta.dtype), size))
    chosen, scale = model.take(free), jnp.ones_like(theta)
    hessian = model.hessian + jnp.diag(model.take(objective.ridge))
    hessian = jnp.where(chosen[:, None] & chosen[None], hessian, jnp.eye(size, dtype=theta.dtype))
    if not model.is_complete:
        scale = jnp.where(free, diagonal_geometry(objective, theta).deviations[:, None], 1)
    return SupportMetric(model, inverse_root(hessian, 100 * epsilon(theta))[0], scale)
