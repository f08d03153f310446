"""The information at a fit's estimate, from sums that one pass can gather. All of it is float64."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxreg.backend.xp import einsum, matmul
from jaxreg.design.block import Block, add
from jaxreg.design.dense import Dense, safe_centre
from jaxreg.inference.information import (
    MAX_SQUARED_GAP,
    Checks,
    Information,
    Sample,
    keeps_digits,
    slack,
)
from jaxreg.inference.result import UNCORRECTED, Covariance
from jaxreg.inference.sandwich import robust_root
from jaxreg.inference.saturation import missed_variance
from jaxreg.models.program import Spec, as_problem
from jaxreg.precision import epsilon
from jaxreg.solvers.kronecker import joint_hessian
from jaxreg.solvers.objective import Objective
from jaxreg.solvers.preconditioner import Preconditioner
from jaxreg.solvers.standardisation import Standardisation, power_of_two
from jaxreg.solvers.whitening import inverse_root
from jaxreg.streaming.source import Batch, fit_numbers, own_column


class Setting(NamedTuple):
    """The coordinates of each separate fit's sums."""

    k: Array
    centre: Float[Array, "*g p"] | None
    unit: Float[Array, "*g"]
    theta: Float[Array, "*g d k"]
    aliased: Bool[Array, "*g d"]
    # The columns are multiplied by this before the Hessian squares their condition number.
    basis: Float[Array, "*g d d"]
    # The fit's `slack`.
    tol: Float[Array, "*g"]
    rounding: Float[Array, "*g"]


class Sums(NamedTuple):
    hessian: Float[Array, "*g dk dk"]
    gradient: Float[Array, "*g d k"]
    loss: Float[Array, "*g"]
    weight: Float[Array, "*g"]
    rows: Float[Array, "*g"]
    curvature: Float[Array, "*g"]
    # The squares of what the features add to the logits, weighted by curvature.
    signal: Float[Array, "*g"]


@partial(jax.jit, static_argnums=1)
def first_setting(first: Sample, spec: Spec) -> Setting:
    """Coordinates that centre and scale the first block."""
    problem, coarse = as_problem(first.inputs, spec), first.fit.coef
    X, init, in_use = problem.X, problem.init, first.inputs.weights > 0
    assert init is not None
    # A centre in the fit's own precision can be reported without rounding.
    centre = safe_centre(X.astype(coarse.dtype), in_use).astype(X.dtype)
    factor = problem.per_row_of_theta(1 / power_of_two(jnp.abs(X).max(0)), 1)

    def setting(k: Array) -> Setting:
        theta = own_column(init, k, spec) if spec.has_separate_fits else init
        y = Batch(X, problem.y, problem.weights, None).for_output(k, spec).y
        unit = (
            power_of_two(jnp.abs(y).max())
            if spec.family.has_constant_curvature
            else jnp.ones((), X.dtype)
        )
        # In a baseline fit, a column may be aliased for some pairs of classes only.
        aliased = problem.per_row_of_theta(first.fit.aliased, False) & (theta == 0).all(1)
        size = matmul(problem.per_row_of_theta(jnp.abs(centre), 1), jnp.abs(theta)).max()
        scaling = Standardisation.centred_on(centre if spec.intercept else None, theta)._replace(
            unit=unit
        )
        theta, basis = scaling.from_user(theta), jnp.diag(jnp.where(aliased, 0, factor))
        return Setting(k, scaling.centre, unit, theta, aliased, basis, *slack(coarse, size, unit))

    return jax.vmap(setting)(fit_numbers(spec))


def _rows(block: Batch, setting: Setting, spec: Spec) -> Dense:
    X, y, weights, offset = block.map(lambda x: x.astype(spec.dtype)).for_output(setting.k, spec)
    y, workspace = y / setting.unit, spec.family.num_free**2
    return Dense(
        X, y, weights, offset, weights > 0, setting.centre, None, spec.intercept, workspace
    )


@partial(jax.jit, static_argnums=3)
def add_block(sums: Sums | None, block: Batch, settings: Setting, spec: Spec) -> Sums:
    def of_one_fit(setting: Setting) -> Sums:
        return _rows(block, setting, spec).reduce(partial(_sums, setting=setting, spec=spec))

    own: Sums = jax.lax.map(of_one_fit, settings)
    return own if sums is None else add(sums, own)


def _sums(block: Block, setting: Setting, spec: Spec) -> Sums:
    family, theta, weights = spec.family, setting.theta, block.weights
    objective = Objective(block, jnp.zeros_like(theta[:, 0]), family)
    point, z = objective.evaluate(theta), objective.logits(block, theta)
    preconditioner = Preconditioner(
        setting.basis, jnp.eye(theta.shape[1], dtype=z.dtype), jnp.ones_like(theta)
    )
    gradient, curvature = point.gradient, weights * family.curvature(z).mean(1)
    if spec.firth:
        # This is right once the basis whitens the Hessian, and so gives the leverages.
        slope = jax.jvp(family.curvature, (z,), (jnp.ones_like(z),))[1]
        leverage = (block.times(setting.basis) ** 2).sum(1, keepdims=True) * weights[:, None]
        gradient -= block.transposed_times(leverage * slope) / 2
    signal = block.times(theta.at[: int(spec.intercept)].set(0))
    return Sums(
        hessian=joint_hessian(objective, theta, preconditioner, whiten_rows=True),
        gradient=gradient,
        loss=point.loss,
        weight=weights.sum(),
        rows=(weights > 0).sum(dtype=z.dtype),
        curvature=curvature.sum(),
        signal=matmul(curvature, (signal**2).sum(1)),
    )


@partial(jax.jit, static_argnums=2)
def conclude(sums: Sums, settings: Setting, spec: Spec) -> tuple[Information, Setting]:
    """The information, without its rows; and a better setting, should it not be accurate."""
    information, better = jax.lax.map(lambda one: _conclude(one[0], one[1], spec), (sums, settings))
    return information, better


def _conclude(sums: Sums, setting: Setting, spec: Spec) -> tuple[Information, Setting]:
    (d, k), theta, total = setting.theta.shape, setting.theta, sums.weight
    hessian = sums.hessian + jnp.diag(jnp.repeat(setting.aliased, k).astype(theta.dtype))
    inner, inflation = inverse_root(hessian)
    root = einsum("ij,jkr->ikr", setting.basis, inner.reshape(d, k, d * k))
    white = einsum("dkr,dk->r", root, sums.gradient)
    decrement, rank = matmul(white, white), (~setting.aliased).sum(dtype=theta.dtype)

    variance, evidence, df_residual = 1 / total, jnp.maximum(1, sums.rows / total), total - k * rank
    if spec.family.has_constant_curvature:
        theta, squares = theta - matmul(root, white), jnp.maximum(2 * sums.loss - decrement, 0)
        variance = squares / total / jnp.where(df_residual > 0, df_residual, jnp.nan)
        evidence *= total / squares
    allowed = setting.tol**2 * sums.signal + setting.rounding**2 * sums.curvature
    is_near = (decrement * evidence <= MAX_SQUARED_GAP) | (decrement <= allowed)
    no_rows = jnp.zeros(0, theta.dtype)
    information = Information(
        theta=theta,
        root=root * jnp.sqrt(total),
        variance=variance,
        unit=setting.unit,
        total_weight=total,
        nobs=total,
        df_residual=df_residual,
        estimated=~setting.aliased,
        centre=setting.centre,
        y=no_rows,
        shares=no_rows,
        offset=None,
        checks=Checks(jnp.array(True), total >= rank, keeps_digits(inflation), is_near),
    )
    features = jnp.trace(hessian.reshape(d, k, d, k), axis1=1, axis2=3)
    correction = inverse_root(features, d * 16 * epsilon(theta))[0]
    return information, setting._replace(basis=matmul(setting.basis, correction))


@partial(jax.jit, static_argnums=(4, 5, 6))
def robust_root_of_block(
    block: Batch,
    first: Sample,
    information: Information,
    settings: Setting,
    spec: Spec,
    cov: Covariance,
    joint: bool,
) -> tuple[Float[Array, "g d k r"], Float[Array, "..."], Bool[Array, ""]]:
    """This block's root of the sandwich, what that misses, and whether HC2 or HC3 is undefined."""

    def with_rows(one: Information, setting: Setting) -> Information:
        rows = _rows(block, setting, spec)
        return one._replace(y=rows.y, shares=rows.weights / one.total_weight, offset=rows.offset)

    sample = Sample(first.fit, first.inputs._replace(X=block.X), block.weights)
    information = jax.vmap(with_rows)(information, settings)
    root, saturated = robust_root(sample, information, spec, cov, None, joint)
    missed = missed_variance(sample, information, spec, None) if cov in UNCORRECTED else 0.0
    return root, jnp.asarray(missed), saturated < len(block.X)
