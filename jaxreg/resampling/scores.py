"""The score statistic for adding columns to a fit, in a form that is cheap to repeat."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.backend.control import vectorised
from jaxreg.backend.linalg import cholesky_inverse
from jaxreg.backend.xp import matmul
from jaxreg.design.dense import Dense
from jaxreg.errors import Status
from jaxreg.maths.families.family import with_diagonal
from jaxreg.models.inputs import Inputs
from jaxreg.models.program import Spec, as_problem
from jaxreg.models.result import Fit
from jaxreg.precision import epsilon
from jaxreg.solvers.standardisation import (
    Standardisation,
    aliased_columns,
    column_extents,
    power_of_two,
    rescale,
    standardise_rows,
)
from jaxreg.solvers.whitening import whiten_fully


class Null(NamedTuple):
    """The model without the tested columns, along the observations and then padding."""

    # Orthonormal columns. The tested ones are what the others leave unexplained.
    others: Float[Array, "d n"]
    tested: Float[Array, "q n"]
    # The derivatives of the negative log-likelihood in the free logits.
    slopes: Float[Array, "k n"]
    curvatures: Float[Array, "k k n"]
    # A square root of the inverse information of the other columns' coefficients.
    root: Float[Array, "dk dk"]
    # Their gradient times that root, which is 0 only to within the fit's tolerance.
    leftover: Float[Array, " dk"]
    used: Bool[Array, " n"]
    rank: Int[Array, ""]
    df: Int[Array, ""]
    is_valid: Bool[Array, ""]


def score_statistic(null: Null, tested: Float[Array, "b q n"]) -> Float[Array, " b"]:
    """The tested coefficients' gradient, squared in the information that the others leave them."""
    b, size = len(tested), tested.shape[1] * len(null.slopes)
    own = _information(tested, null.curvatures, tested)
    shared = matmul(_information(tested, null.curvatures, null.others[None]), null.root)
    gradient = matmul(tested, null.slopes.T).reshape(b, size) - matmul(shared, null.leftover)
    root = vectorised(cholesky_inverse)(_damped(own) - matmul(shared, shared.mT))
    return (matmul(gradient[:, None], root) ** 2).sum((1, 2))


def _information(
    left: Float[Array, "b q n"], curvatures: Float[Array, "k k n"], right: Float[Array, "#b r n"]
) -> Float[Array, "b qk rk"]:
    """The block of the Hessian between two sets of columns."""
    (b, q, n), r, k = left.shape, right.shape[1], len(curvatures)
    weighted = (left[:, :, None] * curvatures.reshape(1, 1, k * k, n)).reshape(b, q * k * k, n)
    if len(right) == 1:
        products = matmul(weighted.reshape(-1, n), right[0].T)
    else:
        products = matmul(weighted, right.mT)
    return products.reshape(b, q, k, k, r).swapaxes(3, 4).reshape(b, q * k, r * k)


def _damped(information: Float[Array, "b m m"]) -> Float[Array, "b m m"]:
    """A direction with no information then adds nothing, as its gradient is 0 too."""
    diagonal = information.diagonal(axis1=1, axis2=2)
    damping = xp.where(diagonal > 0, epsilon(diagonal) ** 0.7 * diagonal, 1)
    return with_diagonal(information, diagonal + damping)


def without_tested(
    inputs: Inputs,
    fit: Fit,
    observations: Int[Array, " length"],
    is_valid: Bool[Array, ""],
    tested: tuple[bool, ...],
    spec: Spec,
) -> Null:
    """`fit` is that of the other columns, and `observations` lists the rows by frequency."""
    order, q = np.argsort(tested, kind="stable"), sum(tested)
    coef = xp.concatenate([fit.coef[: len(order) - q], xp.zeros((q, *spec.outputs), fit.coef)])
    init = fit.params._replace(coef=coef)
    problem = as_problem(inputs._replace(X=inputs.X[:, order], init=init), spec)
    assert problem.init is not None
    scaling, rows = standardise_rows(problem)
    family, block = problem.family.for_inference(), rows.whole()
    z = block.logits(family.expand(scaling.from_user(problem.init)))[observations]
    y, used = block.y[observations], xp.arange(len(z), z) < problem.total_weight - 0.5

    slopes = xp.where(used[:, None], family.contract(family.gradient(z, y)), 0)
    curvatures = family.contract(family.contract(family.hessians(z, y)).mT)
    if family.has_dispersion:
        variance = (slopes**2 / curvatures[:, 0]).sum() / problem.total_weight
        slopes /= xp.sqrt(xp.where(variance > 0, variance, 1))
    curvatures = xp.where(used[:, None, None], curvatures, 0)

    columns, aliased, is_certain = _orthonormal(scaling, rows)
    columns = xp.where(used[:, None], columns[observations], 0)
    columns, slopes, curvatures = (xp.asarray(x.T).copy() for x in (columns, slopes, curvatures))
    d, rank = len(aliased) - q, (~aliased).sum(dtype=np.int32)
    others, own = columns[:d], columns[d:]
    information = _damped(_information(others[None], curvatures, others[None]))[0]
    root = cholesky_inverse(information) if d else information
    leftover = matmul(matmul(others, slopes.T).ravel(), root)
    df = (~aliased[d:]).sum(dtype=np.int32) * family.num_free
    is_valid &= (fit.status == Status.OK.value) & is_certain & (df > 0) & (rank < used.sum())
    return Null(others, own, slopes, curvatures, root, leftover, used, rank, df, is_valid)


def _orthonormal(scaling: Standardisation, rows: Dense) -> tuple[Float[Array, "n d"], Array, Array]:
    """What each column adds to those before it; which add nothing; and whether that is certain."""
    extents = column_extents(rows)
    factor = 1 / power_of_two(extents)
    aliased, is_certain = aliased_columns(scaling, rows, factor)
    block = rescale(scaling, rows, xp.where(aliased, 0, factor))[1].whole()
    ridge = aliased.astype(factor.dtype)
    basis, trusted, *_ = whiten_fully(block, lambda b: b.weights, ridge, xp.eye(len(ridge), ridge))
    return block.times(basis), aliased, is_certain & trusted & xp.isfinite(extents).all()
