"""The Hessian of a fit's loss, and a root of its inverse.

A sum of outer products squares the columns' condition number. Where that would cost digits, the
sum is taken again in a basis that whitens the last one, which is as accurate as QR.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg.backend import xp
from jaxreg.backend.control import NO, YES
from jaxreg.backend.linalg import cholesky_inverse
from jaxreg.design.block import Block
from jaxreg.design.grouped import Curved
from jaxreg.maths.families import Family, Grouped
from jaxreg.precision import epsilon
from jaxreg.solvers.kronecker import joint_hessian
from jaxreg.solvers.objective import Objective
from jaxreg.solvers.preconditioner import Preconditioner
from jaxreg.solvers.whitening import inverse_root, is_well_conditioned

Hessian = Float[Array, "dk dk"]

# The variance inflation below which another change of basis would gain nothing.
_WHITE = 30


class Basis(NamedTuple):
    """Directions for the columns, and for the logits."""

    features: Float[Array, "d d"]
    classes: Float[Array, "k k"]
    # What the next step adds to the diagonal, which rounding may have left too small.
    damping: Float[Array, ""]
    is_final: Bool[Array, ""]

    @staticmethod
    def plain(root: Float[Array, "d k dk"]) -> "Basis":
        d, k, _ = root.shape
        return Basis(
            xp.eye(d, root), xp.eye(k, root), xp.full((), 16 * d * epsilon(root), root), NO
        )


def hessian_of(
    rows: Block,
    theta: Float[Array, "d k"],
    family: Family,
    basis: Basis | None,
    curvatures: Float[Array, "1 m"] | None = None,
) -> Hessian:
    """The Hessian of these rows' summed loss. With one logit, their `curvatures` may be known."""
    d, k = theta.shape
    if isinstance(family, Grouped):
        return Curved(rows, family, theta).reduce(
            lambda own: (own if basis is None else own.in_basis(basis.features)).gram(own.weights)
        )
    if family.num_logits == 1:
        if curvatures is None:
            curvatures = family.gradient_and_hessians(rows.transposed_logits(theta), rows.y)[1]
        rows = rows if basis is None else rows.in_basis(basis.features)
        return rows.gram(rows.weights * curvatures[0])
    objective = Objective(rows, xp.zeros(d, theta), family)
    features, classes = (xp.eye(d, theta), xp.eye(k, theta)) if basis is None else basis[:2]
    directions = Preconditioner(features, classes, xp.ones_like(theta))
    return joint_hessian(objective, theta, directions, basis is not None)


def with_ridge(hessian: Hessian, ridge: Float[Array, " d"], basis: Basis | None = None) -> Hessian:
    """Add the curvature of a penalty, which is the same for each logit."""
    if basis is None:
        return hessian + xp.diag(ridge.repeat(len(hessian) // len(ridge)))
    of_features = xp.matmul(basis.features.T * ridge[None], basis.features)
    return hessian + xp.kron(of_features, xp.matmul(basis.classes.T, basis.classes))


def invert(
    hessian: Hessian, estimated: Bool[Array, " d"], basis: Basis | None = None
) -> tuple[Float[Array, "d k dk"], Bool[Array, ""]]:
    """A root of the inverse, with zeros for the columns not estimated; and if it is accurate."""
    d, k = len(estimated), len(hessian) // len(estimated)
    kept = None if is_all(estimated) else xp.repeat(estimated, k)
    hessian = hessian if kept is None else _among(kept, hessian)
    root, diagonal = cholesky_inverse(hessian), hessian.diagonal()
    inflation, eps = (root * root).sum(1) * diagonal, epsilon(root)
    accurate = inflation.max() < eps ** (-1 / 3)
    root = (root if kept is None else root * kept[:, None].astype(root.dtype)).reshape(d, k, -1)
    if basis is not None:
        # Softmax's Hessian is no Kronecker product, so no such basis may whiten all of it.
        accurate |= basis.is_final & is_well_conditioned(inflation)
        root = xp.einsum("ij,kl,jlr->ikr", basis.features, basis.classes, root)
    # A smaller sum of squares may have lost terms to underflow.
    return root, accurate & (diagonal.min() > float(np.finfo(root.dtype).tiny) / eps**2)


def whiter(hessian: Hessian, estimated: Bool[Array, " d"], basis: Basis) -> Basis:
    """The basis that whitens a Hessian which was summed in this one."""
    d, k = len(basis.features), len(basis.classes)
    blocks = hessian.reshape(d, k, d, k)
    of_features = _among(estimated, xp.trace(blocks, axis1=1, axis2=3))
    features, inflation = inverse_root(of_features, basis.damping)
    classes, is_white = basis.classes, YES
    if k > 1:
        of_classes = xp.where(estimated[None, None], blocks.diagonal(0, 0, 2), 0).sum(2)
        change, of_logits = inverse_root(of_classes / xp.trace(of_classes), basis.damping)
        classes, is_white = xp.matmul(classes, change), of_logits.max() < _WHITE
    factored = xp.isfinite(inflation).all() & xp.isfinite(classes).all()
    return Basis(
        features=xp.where(factored, xp.matmul(basis.features, features), basis.features),
        classes=xp.where(factored, classes, basis.classes),
        damping=xp.where(factored, basis.damping, 10 * basis.damping),
        is_final=is_white & (inflation.max() < _WHITE),
    )


def is_all(flags: Bool[Array, "..."]) -> bool:
    """Whether they are plainly all true, so that a mask can be skipped."""
    return not xp.is_jax(flags) and np.count_nonzero(flags) == flags.size


def _among(kept: Bool[Array, " d"], matrix: Float[Array, "d d"]) -> Float[Array, "d d"]:
    """With the identity in the other rows and columns."""
    return xp.where(kept[:, None] & kept[None], matrix, xp.eye(len(kept), matrix))
