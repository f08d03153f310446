"""The score statistic for adding columns to a fit, in a form that is cheap to repeat."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend.linalg import cholesky_inverse
from jaxreg.backend.xp import einsum, matmul
from jaxreg.design.dense import Dense
from jaxreg.errors import Status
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
    """The model without the tested columns, with a row for each observation and then padding."""

    # Orthonormal columns. The tested ones are what the others leave unexplained.
    others: Float[Array, "n d"]
    tested: Float[Array, "n q"]
    # The derivatives of the negative log-likelihood in the free logits.
    slopes: Float[Array, "n k"]
    curvatures: Float[Array, "n k k"]
    # A square root of the inverse information of the other columns' coefficients.
    root: Float[Array, "dk dk"]
    used: Bool[Array, " n"]
    rank: Int[Array, ""]
    df: Int[Array, ""]
    is_valid: Bool[Array, ""]


def score_statistic(null: Null, tested: Float[Array, "n q"]) -> Float[Array, ""]:
    """The tested coefficients' gradient, squared in the information that the others leave them."""
    size = tested.shape[1] * null.slopes.shape[1]
    pulled = tested[:, :, None, None] * null.curvatures[:, None]
    own = einsum("ijab,il->jalb", pulled, tested).reshape(size, size)
    shared = einsum("ijab,il->jalb", pulled, null.others).reshape(size, len(null.root))
    shared = matmul(shared, null.root)
    # The others' gradient is 0 only to within the fit's tolerance.
    leftover = matmul(matmul(null.others.T, null.slopes).ravel(), null.root)
    gradient = matmul(tested.T, null.slopes).ravel() - matmul(shared, leftover)
    white = matmul(gradient, cholesky_inverse(_damped(own) - matmul(shared, shared.T)))
    return matmul(white, white)


def _damped(information: Float[Array, "m m"]) -> Float[Array, "m m"]:
    """A direction with no information then adds nothing, as its gradient is 0 too."""
    diagonal = jnp.diag(information)
    return information + jnp.diag(jnp.where(diagonal > 0, epsilon(diagonal) ** 0.7 * diagonal, 1))


@partial(jax.jit, static_argnums=(4, 5))
def survey_null(
    inputs: Inputs,
    fit: Fit,
    observations: Int[Array, " length"],
    is_valid: Bool[Array, ""],
    tested: tuple[bool, ...],
    spec: Spec,
) -> Null:
    """`fit` has zeros for the tested columns, and `observations` lists the rows by frequency."""
    order = np.argsort(tested, kind="stable")
    init = fit.params._replace(coef=fit.coef[order])
    problem = as_problem(inputs._replace(X=inputs.X[:, order], init=init), spec)
    assert problem.init is not None
    scaling, rows = standardise_rows(problem)
    family, block = problem.family, rows.whole()
    z = block.logits(family.expand(scaling.from_user(problem.init)))[observations]
    used = jnp.arange(len(z), dtype=z.dtype) < problem.total_weight - 0.5

    def slopes_at(shift: Float[Array, " k"]) -> Float[Array, "n k"]:
        slopes = family.gradient(z + family.expand(shift)[None], block.y[observations])
        return jnp.where(used[:, None], family.contract(slopes), 0)

    zeros = jnp.zeros(family.num_free, z.dtype)
    slopes, curvatures = slopes_at(zeros), jax.jacfwd(slopes_at)(zeros)
    if family.has_constant_curvature:
        variance = (slopes**2).sum() / problem.total_weight
        slopes /= jnp.sqrt(jnp.where(variance > 0, variance, 1))

    columns, aliased, is_certain = _orthonormal(scaling, rows)
    d, rank = len(aliased) - sum(tested), (~aliased).sum(dtype=jnp.int32)
    others, own = jnp.split(jnp.where(used[:, None], columns[observations], 0), [d], axis=1)
    size = d * family.num_free
    information = einsum("ij,iab,il->jalb", others, curvatures, others).reshape(size, size)
    root = cholesky_inverse(_damped(information)) if size else information
    df = (~aliased[d:]).sum(dtype=jnp.int32) * family.num_free
    is_valid &= (fit.status == Status.OK) & is_certain & (df > 0) & (rank < used.sum())
    return Null(others, own, slopes, curvatures, root, used, rank, df, is_valid)


def _orthonormal(scaling: Standardisation, rows: Dense) -> tuple[Float[Array, "n d"], Array, Array]:
    """What each column adds to those before it; which add nothing; and whether that is certain."""
    extents = column_extents(rows)
    factor = 1 / power_of_two(extents)
    aliased, is_certain = aliased_columns(scaling, rows, factor)
    block = rescale(scaling, rows, jnp.where(aliased, 0, factor))[1].whole()
    ridge = aliased.astype(factor.dtype)
    basis, trusted, *_ = whiten_fully(block, lambda b: b.weights, ridge, jnp.diag(0 * ridge + 1))
    return block.times(basis), aliased, is_certain & trusted & jnp.isfinite(extents).all()
