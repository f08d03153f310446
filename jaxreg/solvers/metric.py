"""The Hessian, or a stand-in for it, held as a square root of its inverse."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxreg.design.block import Block, upper_triangle
from jaxreg.design.sums import gram
from jaxreg.precision import einsum, epsilon, matmul
from jaxreg.solvers.factorise import one_at_a_time
from jaxreg.solvers.objective import Objective
from jaxreg.solvers.whitening import (
    inverse_root,
    is_well_conditioned,
    whiten_diagonally,
    whiten_fully,
    whiten_once,
)

# Past this many parameters no Hessian is formed: one would take 128 MB, and seconds to factorise.
MAX_HESSIAN_SIZE = 4096


class Metric(NamedTuple):
    """A matrix T for which `T.T @ H @ T` is near the identity, in up to four factors.

    With one logit, `features` is all of T. With several, `classes` rotates them and `scale`
    balances each pair of directions: a Kronecker approximation, which `joint` makes exact.
    """

    features: Float[Array, "d d"] | Float[Array, " d"]
    classes: Float[Array, "k k"] | None = None
    scale: Float[Array, "d k"] | None = None
    joint: Float[Array, "dk dk"] | None = None

    def whiten(self, gradient: Float[Array, "d k"]) -> Float[Array, "d k"]:
        """T.T @ gradient."""
        white = _apply(self.features.T, gradient)
        if self.classes is not None and self.scale is not None:
            white = matmul(white, self.classes) * self.scale
        if self.joint is not None:
            white = matmul(white.ravel(), self.joint).reshape(white.shape)
        return white

    def colour(self, white: Float[Array, "d k"]) -> Float[Array, "d k"]:
        """T @ white."""
        if self.joint is not None:
            white = matmul(self.joint, white.ravel()).reshape(white.shape)
        if self.classes is not None and self.scale is not None:
            white = matmul(white * self.scale, self.classes.T)
        return _apply(self.features, white)

    def newton_step(self, gradient: Float[Array, "d k"]) -> Float[Array, "d k"]:
        return -self.colour(self.whiten(gradient))

    def deviations(self) -> Float[Array, " d"]:
        """For each row of theta, the root of the inverse Hessian's diagonal summed over logits."""
        if self.scale is None:
            return jnp.sqrt((self.features.reshape(len(self.features), -1) ** 2).sum(1))
        if self.joint is None:
            return jnp.sqrt(_apply(self.features**2, self.scale**2).sum(1))
        root = self.joint.reshape(*self.scale.shape, -1) * self.scale[..., None]
        return jnp.sqrt((matmul(self.features, root.reshape(len(root), -1)) ** 2).sum(1))


class Geometry(NamedTuple):
    """The objective's shape near a point. Rows count in proportion to their curvature."""

    metric: Metric
    trusted: Bool[Array, ""]
    curvature: Float[Array, ""]
    mean: Float[Array, " d"]
    mean_square: Float[Array, " d"]
    deviations: Float[Array, " d"]


@dataclass(frozen=True)
class Survey:
    """How to measure the geometry: how to whiten the features, and whether to couple the logits."""

    features: Literal["once", "fully", "diagonally"]
    joint: bool

    def blank(self, theta: Float[Array, "d k"]) -> Geometry:
        """The geometry of a round bowl, to start a loop with."""
        (d, k), dtype = theta.shape, theta.dtype
        ones = jnp.ones(d, dtype)
        metric = Metric(ones if self.features == "diagonally" else jnp.diag(ones))
        if k > 1:
            joint = jnp.eye(d * k, dtype=dtype) if self.joint else None
            metric = Metric(metric.features, jnp.eye(k, dtype=dtype), jnp.ones_like(theta), joint)
        return Geometry(metric, jnp.array(True), ones[0], jnp.zeros_like(ones), ones, ones)

    def measure(self, objective: Objective, theta: Array, previous: Geometry) -> Geometry:
        """The geometry at theta, from the objective's rows and in their precision."""
        family, k = objective.family, theta.shape[1]

        def weigh(block: Block) -> Array:
            z = objective.logits(block, theta)
            curvature = family.curvature(z)
            if self.features == "fully" and not family.quadratic:
                # Far on the wrong side, a row's curvature underflows while it still pulls.
                least = epsilon(z) * jnp.abs(family.gradient(z, block.y))
                curvature = jnp.maximum(curvature, least)
            return block.weights * curvature.sum(1) / k

        if self.features == "once":
            whitening = whiten_once(objective.rows, weigh, objective.ridge)
        elif self.features == "fully":
            whitening = whiten_fully(
                objective.rows, weigh, objective.ridge, previous.metric.features
            )
        else:
            whitening = whiten_diagonally(objective.rows, weigh, objective.ridge)
        basis, moments, total = (
            x.astype(theta.dtype) for x in (whitening.basis, whitening.moments, whitening.total)
        )
        mean, mean_square = moments / total

        metric, trusted = Metric(basis), whitening.trusted
        if k > 1:
            metric = _with_classes(objective, theta, basis)
        if k > 1 and self.joint:
            hessian = _joint_hessian(objective, theta, metric, self.features == "fully")
            joint, inflation = inverse_root(hessian)
            metric = metric._replace(joint=joint.astype(theta.dtype))
            if self.features == "once":
                inflation = (metric.deviations() ** 2 * moments[1]).astype(hessian.dtype)
            trusted &= is_well_conditioned(inflation)
        return Geometry(metric, trusted, total, mean, mean_square, metric.deviations())


def _apply(matrix: Array, values: Float[Array, "d k"]) -> Float[Array, "d k"]:
    """A matrix product, where a vector stands for a diagonal matrix."""
    return matrix[:, None] * values if matrix.ndim == 1 else matmul(matrix, values)


def _with_classes(objective: Objective, theta: Array, features: Array) -> Metric:
    """Approximate the Hessian as if each row's curvature were a multiple of the average one."""
    family = objective.family

    def visit(block: Block) -> Array:
        z = objective.logits(block, theta)
        diagonal = matmul(block.weights, family.curvature(z))
        return _with_diagonal(-gram(family.mean(z), block.weights), diagonal)

    average = objective.rows.reduce(visit).astype(theta.dtype)
    values, classes = one_at_a_time(jnp.linalg.eigh, family.contract(family.contract(average).T))
    relative = jnp.maximum(values / values.mean(), epsilon(theta))
    ridge_share = jnp.minimum(_apply(features.T**2, objective.ridge[:, None]), 1)
    return Metric(features, classes, lax.rsqrt((1 - ridge_share) * relative[None] + ridge_share))


def _joint_hessian(
    objective: Objective, theta: Array, metric: Metric, whiten_rows: bool
) -> Float[Array, "dk dk"]:
    """The exact Hessian, in the coordinates of the Kronecker approximation.

    Whitening the rows first keeps more digits. Whitening the sums lets a batch share the rows.
    """
    classes = metric.classes
    assert classes is not None
    assert metric.scale is not None
    family, (d, k) = objective.family, theta.shape
    left, right, position = upper_triangle(k)

    def visit(block: Block) -> Array:
        z = objective.logits(block, theta)
        p, rotation = family.mean(z), family.expand(classes.T).astype(z.dtype)
        per_row = _with_diagonal(-p[:, :, None] * p[:, None], family.curvature(z))
        pairs = einsum("aj,ijl,bl->abi", rotation, per_row, rotation)[left, right]
        block = block.in_basis(metric.features) if whiten_rows else block
        return jax.vmap(block.gram)(pairs * block.weights[None])

    grams = objective.rows.reduce(visit)
    if not whiten_rows:
        basis = metric.features.astype(grams.dtype)
        grams = einsum("ia,pij,jb->pab", basis, grams, basis)
    grams = grams[position]
    ridge = gram(metric.features, objective.ridge).astype(grams.dtype)
    grams = grams + jnp.eye(k, dtype=grams.dtype)[:, :, None, None] * ridge[None, None]
    scale = metric.scale.ravel().astype(grams.dtype)
    return grams.transpose(2, 0, 3, 1).reshape(d * k, d * k) * scale[:, None] * scale[None]


def _with_diagonal(matrices: Array, diagonals: Array) -> Array:
    on_diagonal = jnp.broadcast_to(jnp.eye(diagonals.shape[-1], dtype=bool), matrices.shape)
    return jnp.where(on_diagonal, diagonals[..., None], matrices)
