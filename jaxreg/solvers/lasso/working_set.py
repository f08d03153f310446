"""The Hessian on a working set: the entries of theta that are, or may become, nonzero."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.backend.control import YES
from jaxreg.design.block import Block
from jaxreg.design.sums import HESSIAN_RUN, sum_over_rows
from jaxreg.solvers.objective import Objective
from jaxreg.solvers.preconditioner import Curvature, Preconditioner
from jaxreg.solvers.problem import Theta


class WorkingSet(NamedTuple):
    """The curvature at `origin`, without the ridge."""

    origin: Theta
    # Positions in the flattened theta, in order.
    entries: Int[Array, " m"]
    hessian: Float[Array, "m m"]
    moments: Float[Array, "2 d"]
    total: Float[Array, ""]

    @staticmethod
    def blank(theta: Theta, size: int) -> "WorkingSet":
        hessian, moments = xp.eye(size, theta), xp.ones((2, len(theta)), theta)
        return WorkingSet(theta, xp.arange(size, theta, np.int32), hessian, moments, hessian[0, 0])

    @property
    def is_complete(self) -> bool:
        return len(self.entries) == self.origin.size

    def take(self, values: Array) -> Array:
        """The working set's part of an array like theta, or of one value for each of its rows."""
        k = self.origin.shape[1]
        flat = values.repeat(k) if values.size < self.origin.size else values.ravel()
        return flat if self.is_complete else flat[self.entries]

    def put(self, part: Array, whole: Array) -> Array:
        flat = part if self.is_complete else xp.set_at(whole.ravel(), self.entries, part)
        return flat.reshape(whole.shape)

    def curvature(self, variances: Float[Array, " m"]) -> Curvature:
        """What the convergence test needs, given the diagonal of the inverse Hessian."""
        deviations = xp.sqrt(self.put(variances, xp.zeros(self.origin.shape, variances)).sum(1))
        mean, mean_square = self.moments / self.total
        return Curvature(Preconditioner(deviations), YES, self.total, mean, mean_square, deviations)


def choose(priority: Float[Array, "d k"], size: int) -> Int[Array, " m"]:
    if size == priority.size:
        return xp.arange(size, priority, np.int32)
    return xp.sort(xp.largest(priority.ravel(), size))


def measure(objective: Objective, theta: Theta, entries: Int[Array, " m"]) -> WorkingSet:
    given, objective = objective, objective.for_curvature(theta)
    family, k = objective.family, theta.shape[1]
    columns, classes = xp.divmod(entries, k)

    def visit(block: Block) -> tuple[Array, Array, Array]:
        curvature = objective.row_curvatures(block, theta)
        chosen = block if k == 1 and len(entries) == theta.size else block.columns(columns)
        if k == 1:
            hessian = chosen.gram(curvature[:, 0])
        else:
            coupling = family.coupling(objective.logits(block, theta))
            within = sum_over_rows(chosen.Z.T, chosen.Z * curvature[:, classes], HESSIAN_RUN)
            between = chosen._replace(Z=chosen.Z * coupling[:, classes]).gram(block.weights)
            hessian = xp.where(classes[:, None] == classes[None], within, -between)
        if chosen is block:
            return hessian, xp.stack([hessian[0], xp.diagonal(hessian)]), curvature.sum()
        return hessian, block.moments(curvature.mean(1)), curvature.sum() / k

    hessian, moments, total = (x.astype(theta.dtype) for x in objective.rows.reduce(visit))
    if (raised := given.moments_for_rounding(theta, moments)) is not None:
        moments = raised
    return WorkingSet(theta, entries, (hessian + hessian.T) / 2, moments, total)


def is_outside(model: WorkingSet) -> Bool[Array, "d k"]:
    return model.put(xp.zeros_like(model.entries, bool), xp.ones_like(model.origin, bool))
