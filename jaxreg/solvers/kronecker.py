"""The part of the curvature that couples several logits, as softmax has."""

from jaxtyping import Array, Float

from jaxreg.backend import xp
from jaxreg.backend.control import vmap
from jaxreg.backend.linalg import eigh
from jaxreg.backend.xp import einsum, matmul
from jaxreg.design.block import Block, upper_triangle
from jaxreg.design.sums import gram
from jaxreg.maths.families.family import with_diagonal
from jaxreg.precision import epsilon
from jaxreg.solvers.objective import Objective
from jaxreg.solvers.preconditioner import Preconditioner, multiply
from jaxreg.solvers.whitening import (
    RowWeights,
    inverse_root,
)


def with_classes(objective: Objective, theta: Array, features: Array) -> Preconditioner:
    """Approximate the Hessian as if each row's curvature were a multiple of the average one."""
    family = objective.family

    def visit(block: Block) -> Array:
        z = objective.logits(block, theta)
        diagonal = matmul(block.weights, family.curvature(z, block.y))
        return with_diagonal(-gram(family.coupling(z), block.weights), diagonal)

    average = objective.rows.reduce(visit).astype(theta.dtype)
    values, classes = eigh(family.contract(family.contract(average).T))
    relative = xp.maximum(values / values.mean(), epsilon(theta))
    ridge_share = xp.minimum(multiply(features.T**2, objective.ridge[:, None]), 1)
    return Preconditioner(
        features, classes, xp.rsqrt((1 - ridge_share) * relative[None] + ridge_share)
    )


def exact_along_signal(
    objective: Objective, theta: Array, preconditioner: Preconditioner, weigh: RowWeights
) -> Preconditioner:
    """Make the preconditioner exact for the few combinations of features that the logits follow.

    Rows differ in curvature only through their logits, so that is where the Kronecker
    approximation errs. For normally distributed features it errs nowhere else.
    """
    assert preconditioner.scale is not None

    def visit(block: Block) -> Array:
        followed = xp.prepend(1, block.times(theta), axis=1)
        return block.transposed_times(weigh(block)[:, None] * followed)

    directions = matmul(preconditioner.features.T, objective.rows.reduce(visit).astype(theta.dtype))
    # Damping shrinks a direction that is zero, or repeats others, and so leaves it uncorrected.
    subspace = matmul(directions, inverse_root(matmul(directions.T, directions), 1e-4)[0])
    missing = xp.eye(subspace.shape[1], theta) - matmul(subspace.T, subspace)
    mean_square = matmul(subspace.T**2, preconditioner.scale**2) / (1 - xp.diag(missing)[:, None])
    scale = xp.sqrt(xp.where(xp.isfinite(mean_square), mean_square, 1))
    inner = Preconditioner(matmul(preconditioner.features, subspace), preconditioner.classes, scale)
    hessian = joint_hessian(objective, theta, inner, whiten_rows=True).astype(theta.dtype)
    hessian = hessian + xp.kron(missing, xp.eye(theta.shape[1], theta))
    joint = inverse_root(hessian, 1e-4)[0]
    joint = xp.where(xp.isfinite(joint).all(), joint, xp.eye(len(joint), joint))
    return preconditioner._replace(joint=joint, subspace=subspace)


def joint_hessian(
    objective: Objective, theta: Array, preconditioner: Preconditioner, whiten_rows: bool
) -> Float[Array, "dk dk"]:
    """The exact Hessian, in the coordinates of the Kronecker approximation.

    Whitening the rows first keeps more digits. Whitening the sums lets a batch share the rows.
    """
    classes = preconditioner.classes
    assert classes is not None
    assert preconditioner.scale is not None
    family, (d, k) = objective.family, preconditioner.scale.shape
    left, right, position = upper_triangle(k)

    def visit(block: Block) -> Array:
        z = objective.logits(block, theta)
        per_row, rotation = family.hessians(z, block.y), family.expand(classes.T).astype(z.dtype)
        pairs = einsum("aj,ijl,bl->abi", rotation, per_row, rotation)[left, right]
        block = block.in_basis(preconditioner.features) if whiten_rows else block
        return vmap(block.gram)(pairs * block.weights[None])

    grams = objective.rows.reduce(visit)
    if not whiten_rows:
        basis = preconditioner.features.astype(grams.dtype)
        grams = einsum("ia,pij,jb->pab", basis, grams, basis)
    grams = grams[position]
    ridge = gram(preconditioner.features, objective.ridge).astype(grams.dtype)
    grams = grams + xp.eye(k, grams)[:, :, None, None] * ridge[None, None]
    scale = preconditioner.scale.ravel().astype(grams.dtype)
    return grams.transpose(2, 0, 3, 1).reshape(d * k, d * k) * scale[:, None] * scale[None]
