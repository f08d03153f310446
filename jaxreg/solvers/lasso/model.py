"""The Hessian on a working set: the entries of theta that are, or may become, nonzero."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.design.block import Block
from jaxreg.design.sums import HESSIAN_RUN, sum_over_rows
from jaxreg.solvers.metric import Geometry, Metric
from jaxreg.solvers.objective import Objective
from jaxreg.solvers.problem import Theta

# A pivot takes the square of this many operations, and a fit about this many pivots.
MAX_WORKING_SET = 1024


class Model(NamedTuple):
    """The curvature at `origin`, without the ridge."""

    origin: Theta
    # Positions in the flattened theta, in order.
    entries: Int[Array, " m"]
    hessian: Float[Array, "m m"]
    moments: Float[Array, "2 d"]
    total: Float[Array, ""]

    @staticmethod
    def blank(theta: Theta, size: int) -> "Model":
        hessian, moments = jnp.eye(size, dtype=theta.dtype), jnp.ones((2, len(theta)), theta.dtype)
        return Model(theta, jnp.arange(size, dtype=jnp.int32), hessian, moments, hessian[0, 0])

    @property
    def is_complete(self) -> bool:
        return len(self.entries) == self.origin.size

    def take(self, values: Array) -> Array:
        """The working set's part of an array like theta, or of one value for each of its rows."""
        flat = jnp.broadcast_to(values.reshape(len(values), -1), self.origin.shape).ravel()
        return flat if self.is_complete else flat[self.entries]

    def put(self, part: Array, whole: Array) -> Array:
        flat = part if self.is_complete else whole.ravel().at[self.entries].set(part)
        return flat.reshape(whole.shape)

    def geometry(self, variances: Float[Array, " m"]) -> Geometry:
        """What the convergence test needs, given the diagonal of the inverse Hessian."""
        deviations = jnp.sqrt(self.put(variances, jnp.zeros_like(self.origin)).sum(1))
        mean, mean_square = self.moments / self.total
        return Geometry(
            Metric(deviations), jnp.array(True), self.total, mean, mean_square, deviations
        )


def choose(priority: Float[Array, "d k"], size: int) -> Int[Array, " m"]:
    if size == priority.size:
        return jnp.arange(size, dtype=jnp.int32)
    # XLA's CPU kernel for this is fast in float32 only.
    return jnp.sort(lax.top_k(priority.ravel().astype(jnp.float32), size)[1])


def measure(objective: Objective, theta: Theta, entries: Int[Array, " m"]) -> Model:
    family, k = objective.family, theta.shape[1]
    columns, classes = jnp.divmod(entries, k)

    def visit(block: Block) -> tuple[Array, Array, Array]:
        z = objective.logits(block, theta)
        curvature = block.weights[:, None] * family.curvature(z)
        chosen = block if k == 1 and len(entries) == theta.size else block.columns(columns)
        if k == 1:
            hessian = chosen.gram(curvature[:, 0])
        else:
            # A row's Hessian has p(1 - p) within a class, and -p_j p_k between two.
            within = sum_over_rows(chosen.Z.T, chosen.Z * curvature[:, classes], HESSIAN_RUN)
            between = chosen._replace(Z=chosen.Z * family.mean(z)[:, classes]).gram(block.weights)
            hessian = jnp.where(classes[:, None] == classes[None], within, -between)
        if chosen is block:
            return hessian, jnp.stack([hessian[0], jnp.diagonal(hessian)]), curvature.sum()
        return hessian, block.moments(curvature.mean(1)), curvature.sum() / k

    hessian, moments, total = (x.astype(theta.dtype) for x in objective.rows.reduce(visit))
    return Model(theta, entries, (hessian + hessian.T) / 2, moments, total)


def is_outside(model: Model) -> Bool[Array, "d k"]:
    return model.put(jnp.zeros(len(model.entries), bool), jnp.ones(model.origin.shape, bool))
