"""Adding one column to a known fit, and finding that column's coefficient and standard error."""

from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.backend.control import count, in_lockstep, when
from jaxreg.backend.xp import matmul
from jaxreg.design.sums import GRADIENT_RUN, sum_over_rows
from jaxreg.errors import Status
from jaxreg.precision import epsilon, in_precision
from jaxreg.solvers.convergence import Error, Verdict, rounding_share, verdict
from jaxreg.solvers.problem import Problem
from jaxreg.solvers.standardisation import standardise_rows
from jaxreg.solvers.warm_start.batch import (
    Flags,
    Members,
    Numbers,
    PerRow,
    Progress,
    WhitenedRows,
    gradient_steps,
    lengths,
    newton_step,
    newton_steps,
)
from jaxreg.solvers.whitening import rank_cutoff, whiten_fully, whiten_once

_GRADIENT_STEPS, _EXACT_STEPS = 4, 4
# A Newton step that moves no logit by more than this leaves the next one below float32's rounding.
_ROUGH_MOVE = 0.01


class Coefficients(NamedTuple):
    """Those of the added columns. Only where the status is `OK` do the numbers mean anything."""

    estimate: Float[Array, "b ..."]
    se: Float[Array, "b ..."]
    df: Numbers
    status: Int[Array, " b"]
    aliased: Flags


class NullFit(NamedTuple):
    """The fit without an added column, in coordinates that make its Hessian the identity."""

    exact: WhitenedRows
    rough: WhitenedRows
    weights: Float[Array, " n"]
    # Each row's weighted curvature.
    curvatures: Float[Array, " n"]
    # The working residuals, with the last trace of the shared columns removed.
    residuals: Float[Array, " n"]
    aliased: Bool[Array, " q"]
    # The most that a step of length 1 can move a logit.
    reach: Float[Array, ""]
    trusted: Bool[Array, ""]
    total_weight: Float[Array, ""]
    df: Float[Array, ""]
    unit: Float[Array, ""]
    tol: Float[Array, ""]


def null_fit(problem: Problem, aliased: Bool[Array, " p"], nobs: Array) -> NullFit:
    """Whiten a problem whose `init` is its optimum."""
    assert problem.init is not None
    (scaling, rows), family = standardise_rows(problem), problem.family
    block, theta = rows.whole(), scaling.from_user(problem.init)
    z, aliased = block.logits(theta), problem.per_row_of_theta(aliased, False)
    slopes, curvatures = family.gradient(z, block.y).T, family.curvature(z, block.y).T
    weighted = block.weights * curvatures[0]
    # An aliased column reads as zeros, and a ridge holds its coefficient at zero.
    kept, ridge = block._replace(Z=xp.where(aliased[None], 0, block.Z)), aliased.astype(z.dtype)
    first = whiten_once(kept, lambda _: weighted, ridge)
    basis = whiten_fully(kept, lambda _: weighted, ridge, first.basis).basis
    exact = WhitenedRows.of(kept, z[:, 0], basis, family).with_pairs(z.dtype)
    return NullFit(
        exact=exact,
        rough=in_precision(np.float32, exact),
        weights=block.weights,
        curvatures=weighted,
        residuals=_unexplained(-slopes / curvatures, exact, weighted)[0][0],
        aliased=aliased,
        reach=lengths(exact.rows).max(),
        trusted=first.trusted,
        total_weight=problem.total_weight,
        df=nobs - (1 - ridge).sum() - 1 if family.has_dispersion else nobs * xp.inf,
        unit=scaling.unit,
        tol=problem.tol,
    )


def _unexplained(x: PerRow, shared: WhitenedRows, curvatures: Array) -> tuple[PerRow, Numbers]:
    """The residuals of x on the shared columns, and the mean square that those explain."""
    along = sum_over_rows(x, shared.rows * curvatures[:, None], GRADIENT_RUN)
    return x - matmul(along, shared.columns), (along**2).sum(1)


def add_each_column(null: NullFit, x: PerRow, intercept: bool) -> Coefficients:
    """A fit for each row of x. `NOT_CONVERGED` means only that this method cannot tell."""
    in_use = null.weights > 0
    level = x[:, in_use.argmax()] * int(intercept)
    x = xp.where(in_use[None], x - level[:, None], 0)
    column, explained = _unexplained(x, null.exact, null.curvatures)
    square = matmul(column**2, null.curvatures)
    rounding = (100 * rank_cutoff(x) * level) ** 2 * null.curvatures.sum()
    is_clear = square > xp.maximum(epsilon(x) ** 0.5 * explained, rounding)
    is_clear &= null.trusted & xp.isfinite(square) & (square > np.finfo(x.dtype).tiny ** 0.5)

    if null.exact.family.has_dispersion:
        estimate, variance, converged = _least_squares(null, column, square)
    else:
        scale = xp.where(is_clear, xp.rsqrt(square), 0)
        estimate, variance, converged = _likelihood(null, column * scale[:, None])
        estimate, variance = estimate * scale, variance * scale**2
    size = when(~is_clear.all(), lambda: abs(x).sum(1), square)
    # A sum that overflows is infinite, so only NaN is plainly invalid.
    is_invalid = xp.isnan(size) | (size == 0)
    status = xp.where(is_clear & converged, count(Status.OK), count(Status.NOT_CONVERGED))
    status = xp.where(is_invalid, count(Status.INVALID_INPUT), status)
    se, df = xp.sqrt(variance) * null.unit, xp.broadcast_to(null.df, square.shape)
    return Coefficients(estimate * null.unit, se, df, status, size == 0)


def _least_squares(null: NullFit, e: PerRow, square: Numbers) -> tuple[Numbers, Numbers, Flags]:
    """The estimates and their variances, for columns e whose weighted squares sum to `square`."""
    weighted = null.curvatures * null.residuals
    estimate = sum_over_rows(e, weighted[:, None], GRADIENT_RUN)[:, 0] / square
    before = (weighted * null.residuals).sum()
    after = before - estimate**2 * square
    # The fit is exact, but that subtraction can lose the digits of the variance.
    error = Error(0 * after, rounding_share(before / after, e))
    converged = verdict(error, null.tol, (after > 0) & (null.df > 0), move=0).converged
    return estimate, after / (null.df * square), converged


def _likelihood(null: NullFit, column: PerRow) -> tuple[Numbers, Numbers, Flags]:
    """Newton's method until the Hessian, which gives the variance, has settled too."""
    diagonal = xp.append(null.aliased, False).astype(column.dtype)
    members = Members(null.weights[None], column, xp.diag(diagonal)[None], 0 * diagonal[None])
    rough = in_precision(np.float32, members)
    reach = xp.hypot(xp.astype(null.reach, np.float32), xp.abs(rough.column).max(1))
    # A standard error needs fewer digits than an estimate, and each of them costs a Hessian.
    tol = xp.minimum(5 * null.tol, 1e-3)
    accuracy = xp.astype(2 * tol / reach, np.float32)
    near, has_arrived = gradient_steps(null.rough, rough, _GRADIENT_STEPS, accuracy)
    near = newton_steps(null.rough, rough, near, ~has_arrived, _ROUGH_MOVE / reach)
    near = in_precision(column.dtype, near)

    def judge(state: Progress) -> Verdict:
        # A logit's move bounds the variance's relative change. The estimate errs by far less.
        move = reach * state.travelled
        error = Error(move / 2, rounding_share(state.inflation, column))
        return verdict(error, tol, state.is_well_conditioned & (state.steps > near.steps), move)

    def unfinished(state: Progress) -> Flags:
        has_steps = state.steps < near.steps + _EXACT_STEPS
        return ~judge(state).at_rest & state.is_well_conditioned & has_steps

    end = in_lockstep(unfinished, partial(newton_step, null.exact), members, near)
    return end.shift[:, -1], end.inverse[:, -1, -1] / null.total_weight, judge(end).converged
