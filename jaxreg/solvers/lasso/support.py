"""A preconditioner for the Hessian of an L1 fit's nonzero entries, for its derivatives."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float

from jaxreg.backend import xp
from jaxreg.backend.xp import matmul
from jaxreg.precision import epsilon
from jaxreg.solvers.lasso.matrix_free import diagonal_curvature
from jaxreg.solvers.lasso.working_set import WorkingSet, choose, measure
from jaxreg.solvers.objective import Objective
from jaxreg.solvers.problem import Theta
from jaxreg.solvers.whitening import inverse_root


class SupportPreconditioner(NamedTuple):
    """A `Root` that is exact on a working set, and diagonal elsewhere."""

    model: WorkingSet
    root: Float[Array, "m m"]
    scale: Float[Array, "d k"]

    def whiten(self, gradient: Theta) -> Theta:
        return self.model.put(matmul(self.model.take(gradient), self.root), gradient * self.scale)

    def unwhiten(self, white: Theta) -> Theta:
        return self.model.put(matmul(self.root, self.model.take(white)), white * self.scale)


def support_preconditioner(
    objective: Objective, theta: Theta, free: Bool[Array, "d k"], size: int
) -> SupportPreconditioner:
    """For the matrix that is the Hessian on the free entries, and the identity on the others."""
    model = measure(objective, theta, choose(free.astype(theta.dtype), size))
    chosen, scale = model.take(free), xp.ones_like(theta)
    hessian = model.hessian + xp.diag(model.take(objective.ridge))
    hessian = xp.where(chosen[:, None] & chosen[None], hessian, xp.eye(size, theta))
    if not model.is_complete:
        scale = xp.where(free, diagonal_curvature(objective, theta).deviations[:, None], 1)
    return SupportPreconditioner(model, inverse_root(hessian, 100 * epsilon(theta))[0], scale)
