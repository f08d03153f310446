"""The part of the curvature that couples several logits, as softmax has."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxreg.design.block import Block, upper_triangle
from jaxreg.design.sums import gram
from jaxreg.precision import einsum, epsilon, matmul
from jaxreg.solvers.factorise import one_at_a_time
from jaxreg.solvers.metric import Metric, multiply
from jaxreg.solvers.objective import Objective
from jaxreg.solvers.whitening import (
    RowWeights,
    inverse_root,
)


def with_classes(objective: Objective, theta: Array, features: Array) -> Metric:
    """Approximate the Hessian as if each row's curvature were a multiple of the average one."""
    family = objective.family

    def visit(block: Block) -> Array:
        z = objective.logits(block, theta)
        diagonal = matmul(block.weights, family.curvature(z))
        return _with_diagonal(-gram(family.mean(z), block.weights), diagonal)

    average = objective.rows.reduce(visit).astype(theta.dtype)
    values, classes = one_at_a_time(jnp.linalg.eigh, family.contract(family.contract(average).T))
    relative = jnp.maximum(values / values.mean(), epsilon(theta))
    ridge_share = jnp.minimum(multiply(features.T**2, objective.ridge[:, None]), 1)
    return Metric(features, classes, lax.rsqrt((1 - ridge_share) * relative[None] + ridge_share))


def exact_along_signal(
    objective: Objective, theta: Array, metric: Metric, weigh: RowWeights
) -> Metric:
    """Make the metric exact for the few combinations of features that the logits follow.

    Rows differ in curvature only through their logits, so that is where the Kronecker
    approximation errs. For normally distributed features it errs nowhere else.
    """
    assert metric.scale is not None

    def visit(block: Block) -> Array:
        followed = jnp.pad(block.times(theta), ((0, 0), (1, 0)), constant_values=1)
        return block.transposed_times(weigh(block)[:, None] * followed)

    directions = matmul(metric.features.T, objective.rows.reduce(visit).astype(theta.dtype))
    # Damping shrinks a direction that is zero, or repeats others, and so leaves it uncorrected.
    subspace = matmul(directions, inverse_root(matmul(directions.T, directions), 1e-4)[0])
    missing = jnp.eye(subspace.shape[1], dtype=theta.dtype) - matmul(subspace.T, subspace)
    mean_square = matmul(subspace.T**2, metric.scale**2) / (1 - jnp.diag(missing)[:, None])
    scale = jnp.sqrt(jnp.where(jnp.isfinite(mean_square), mean_square, 1))
    inner = Metric(matmul(metric.features, subspace), metric.classes, scale)
    hessian = joint_hessian(objective, theta, inner, whiten_rows=True).astype(theta.dtype)
    hessian += jnp.kron(missing, jnp.eye(theta.shape[1], dtype=theta.dtype))
    joint = inverse_root(hessian, 1e-4)[0]
    joint = jnp.where(jnp.isfinite(joint).all(), joint, jnp.eye(len(joint), dtype=joint.dtype))
    return metric._replace(joint=joint, subspace=subspace)


def joint_hessian(
    objective: Objective, theta: Array, metric: Metric, whiten_rows: bool
) -> Float[Array, "dk dk"]:
    """The exact Hessian, in the coordinates of the Kronecker approximation.

    Whitening the rows first keeps more digits. Whitening the sums lets a batch share the rows.
    """
    classes = metric.classes
    assert classes is not None
    assert metric.scale is not None
    family, (d, k) = objective.family, metric.scale.shape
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
