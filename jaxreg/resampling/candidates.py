"""Adding one column to a known fit with one logit, and finding its coefficient and error."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend.control import when
from jaxreg.backend.xp import matmul
from jaxreg.design.sums import GRADIENT_RUN, sum_over_rows
from jaxreg.errors import Status
from jaxreg.maths.families import Family
from jaxreg.precision import epsilon, in_precision
from jaxreg.resampling.nearby import (
    Member,
    PerRow,
    Progress,
    Shared,
    newton_step,
    newton_steps,
    plain_steps,
)
from jaxreg.solvers.problem import Problem
from jaxreg.solvers.standardisation import standardise_rows
from jaxreg.solvers.whitening import rank_cutoff, whiten_fully, whiten_once

_PLAIN_STEPS, _EXACT_STEPS = 4, 4
# A Newton step that moves no logit by more than this leaves the next one below float32's rounding.
_ROUGH_MOVE = 0.01


class Finding(NamedTuple):
    """One candidate's result."""

    estimate: Float[Array, "..."]
    se: Float[Array, "..."]
    df: Float[Array, ""]
    status: Int[Array, ""]
    aliased: Bool[Array, ""]


class Covariates(NamedTuple):
    """The fit without a candidate, in coordinates that make its Hessian the identity."""

    shared: Shared
    rough: Shared
    weights: PerRow
    curvatures: PerRow
    # Of least squares, with the last trace of the covariates removed.
    residuals: PerRow
    aliased: Bool[Array, " d"]
    # The most that a step of length 1 can move a logit.
    reach: Float[Array, ""]
    trusted: Bool[Array, ""]
    total_weight: Float[Array, ""]
    df: Float[Array, ""]
    unit: Float[Array, ""]
    tol: Float[Array, ""]


def survey_covariates(problem: Problem, aliased: Bool[Array, " p"], nobs: Array) -> Covariates:
    """Whiten a problem whose `init` is its optimum."""
    assert problem.init is not None
    scaling, rows = standardise_rows(problem)
    block, theta = rows.whole(), scaling.from_user(problem.init)
    z, aliased = block.logits(theta), problem.per_row_of_theta(aliased, False)
    curvatures = block.weights * problem.family.curvature(z)[:, 0]
    # An aliased column reads as zeros, and a ridge holds its coefficient at zero.
    kept, ridge = block._replace(Z=jnp.where(aliased[None], 0, block.Z)), aliased.astype(z.dtype)
    first = whiten_once(kept, lambda _: curvatures, ridge)
    basis = whiten_fully(kept, lambda _: curvatures, ridge, first.basis).basis
    shared = Shared.around(kept, z[:, 0], basis)
    return Covariates(
        shared=shared,
        rough=in_precision(jnp.float32, shared),
        weights=block.weights,
        curvatures=curvatures,
        residuals=_unexplained(block.y - z[:, 0], shared, curvatures)[0],
        aliased=aliased,
        reach=jnp.linalg.norm(shared.columns, axis=0).max(),
        trusted=first.trusted,
        total_weight=problem.total_weight,
        df=nobs - (1 - ridge).sum() - 1
        if problem.family.has_constant_curvature
        else nobs * jnp.inf,
        unit=scaling.unit,
        tol=problem.tol,
    )


def _unexplained(x: PerRow, shared: Shared, curvatures: PerRow) -> tuple[PerRow, Array]:
    """The residuals of x on the covariates, and the mean square that those explain."""
    along = sum_over_rows(x[None], shared.rows * curvatures[:, None], GRADIENT_RUN)[0]
    return x - matmul(along, shared.columns), (along**2).sum()


def add_candidate(base: Covariates, x: PerRow, family: Family, intercept: bool) -> Finding:
    """Fit with one more column. `NOT_CONVERGED` means only that this route cannot tell."""
    in_use = base.weights > 0
    level = x[in_use.argmax()] * intercept
    x = jnp.where(in_use, x - level, 0)
    own, explained = _unexplained(x, base.shared, base.curvatures)
    square = matmul(own**2, base.curvatures)
    rounding = (100 * rank_cutoff(x) * level) ** 2 * base.curvatures.sum()
    is_clear = square > jnp.maximum(epsilon(x) ** 0.5 * explained, rounding)
    is_clear &= base.trusted & jnp.isfinite(square) & (square > np.finfo(x.dtype).tiny ** 0.5)

    if family.has_constant_curvature:
        estimate, variance, converged = _least_squares(base, own, square)
    else:
        scale = jnp.where(is_clear, lax.rsqrt(square), 0)
        estimate, variance, converged = _likelihood(base, own * scale, family)
        estimate, variance = estimate * scale, variance * scale**2
    size = when(~is_clear, lambda: jnp.abs(x).sum(), square)
    # A sum that overflows is infinite, so only NaN is plainly invalid.
    is_invalid = jnp.isnan(size) | (size == 0)
    status = jnp.where(is_clear & converged, Status.OK, Status.NOT_CONVERGED)
    status = jnp.where(is_invalid, Status.INVALID_INPUT, status).astype(jnp.int32)
    return Finding(estimate * base.unit, jnp.sqrt(variance) * base.unit, base.df, status, size == 0)


def _least_squares(base: Covariates, own: PerRow, square: Array) -> tuple[Array, Array, Array]:
    pull = base.weights * base.residuals
    estimate = sum_over_rows(own[None], pull[:, None], GRADIENT_RUN)[0, 0] / square
    before = (pull * base.residuals).sum()
    after = before - estimate**2 * square
    keeps_digits = after > 100 * epsilon(own) / base.tol * before
    return estimate, after / (base.df * square), keeps_digits & (base.df > 0)


def _likelihood(base: Covariates, own: PerRow, family: Family) -> tuple[Array, Array, Array]:
    """Newton's method until the Hessian, which gives the error, has settled too."""
    ridge = jnp.diag(jnp.append(base.aliased, False).astype(own.dtype))
    member = Member(base.shared, own, base.weights, ridge, jnp.zeros(len(ridge), own.dtype))
    rough = in_precision(jnp.float32, member._replace(shared=base.rough))
    reach = jnp.hypot(base.reach, jnp.abs(own.astype(jnp.float32)).max())
    # A logit's move bounds the relative change in the variance.
    longest = jnp.minimum(10 * base.tol, 2e-3) / reach
    near, has_arrived = plain_steps(rough, family, _PLAIN_STEPS, longest)
    near = newton_steps(rough, family, near, ~has_arrived, _ROUGH_MOVE / reach)
    near = in_precision(own.dtype, near)

    def has_settled(state: Progress) -> Array:
        return (state.travelled <= longest) & (state.steps > near.steps)

    def unfinished(state: Progress) -> Array:
        return ~has_settled(state) & state.is_firm & (state.steps < near.steps + _EXACT_STEPS)

    end = lax.while_loop(unfinished, partial(newton_step, member, family), near)
    return end.shift[-1], end.inverse[-1, -1] / base.total_weight, has_settled(end) & end.is_firm
