"""The one loop of every safeguarded fit: advance, measure the curvature, judge."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg.backend import xp
from jaxreg.backend.control import NO, YES, count, when, while_loop
from jaxreg.design.block import Rows
from jaxreg.precision import epsilon
from jaxreg.solvers.conjugate import least_curvature, standard_normal
from jaxreg.solvers.convergence import (
    MAX_MOVE,
    Error,
    estimate_error,
    gradient_rounding,
    largest_move,
    move_if,
    reach_of_rows,
    spreads,
    verdict,
)
from jaxreg.solvers.hessian import HessianApproximation
from jaxreg.solvers.objective import Objective, Point, dot
from jaxreg.solvers.preconditioner import Curvature
from jaxreg.solvers.problem import Outcome
from jaxreg.solvers.separation import find_separating
from jaxreg.solvers.steps import Advance, Progress

Flag = Bool[Array, ""]

_FLOOR_BEFORE_PROBING = 0.1
# With a sample's exact Hessian a fit needs a dozen steps, unless the sample misleads.
_PATIENCE = 25


@dataclass(frozen=True)
class Method:
    """The structural choices of a run."""

    advance: Advance
    hessian: HessianApproximation
    intercept: bool
    # Whether `hessian` measures the objective's true Hessian. If not, the result is probed.
    is_exact: bool
    # The objective's `plain_spreads`.
    spreads: Float[Array, " d"] | None
    seeks_separation: bool = False
    # Whether to add the last Newton step, which is already computed and sharpens the result.
    finishes: bool = True


class Subsample(NamedTuple):
    """Rows that are cheaper to measure than the objective's own, for as long as they serve.

    `share` times their Hessian is a lower bound on the whole one. So they can certify an optimum,
    but only ever with the gradient of all the rows.
    """

    rows: Rows
    share: float


class _State(NamedTuple):
    progress: Progress
    curvature: Curvature
    measured_at: Float[Array, "d k"]
    is_sampled: Flag
    # A lower bound on the true curvature, as a share of the curvature's.
    floor: Float[Array, ""]
    by_ridge: Flag
    # The curvature's `reach_of_rows`, if the gradient is an accurate one.
    reach: Float[Array, ""] | None
    separating: Float[Array, "d K"]
    # Whether the optimum is so near that the curvature, and so a probed floor, will still hold.
    is_near: Flag
    converged: Flag
    finished: Flag


def iterate(
    method: Method,
    objective: Objective,
    start: Progress,
    tol: Array,
    limit: Array,
    subsample: Subsample | None = None,
) -> Outcome:
    """Minimise until the optimum is established, separation is proved, or hope runs out."""
    run, theta = _Run(method, objective, subsample, tol, limit), start.point.theta
    floor = xp.full((), _FLOOR_BEFORE_PROBING, theta)
    separating = xp.zeros((len(theta), objective.family.num_logits), theta)
    is_sampled = NO if subsample is None else YES
    blank, nowhere = method.hessian.blank(theta), xp.full_like(theta, xp.nan)
    reach = None if objective.uncentred is None else xp.ones((), theta)
    first = _State(start, blank, nowhere, is_sampled, floor, NO, reach, separating, NO, NO, NO)
    end = while_loop(lambda state: ~state.finished, run.one_round, first)

    theta, loss, gradient, _ = end.progress.point
    if method.finishes:
        step = xp.where(end.converged, end.curvature.preconditioner.newton_step(gradient), 0)
        theta, loss = theta + step, loss + xp.where(end.converged, dot(gradient, step) / 2, 0)
    return Outcome(theta, loss, end.progress.steps, end.converged, end.curvature, end.separating)


class _Run(NamedTuple):
    method: Method
    objective: Objective
    subsample: Subsample | None
    tol: Array
    limit: Array

    @property
    def patience(self) -> Array:
        """The step at which to give up on the subsample."""
        can_mislead = (
            self.subsample is not None and self.method.is_exact and self.subsample.share < 1
        )
        return count(_PATIENCE if can_mislead else 2**31 - 1)

    def one_round(self, state: _State) -> _State:
        def is_close(point: Point) -> Flag:
            # Aim past the goal, so that the next, fresher Hessian agrees.
            return self.error(state._replace(floor=state.floor / 2), point).is_settled(self.tol)

        limit = xp.where(state.is_sampled, xp.minimum(self.limit, self.patience), self.limit)
        progress = self.method.advance(
            self.objective, state.progress, state.curvature, is_close, limit
        )
        return self.judge(self.measure(state._replace(progress=progress)))

    def measure(self, state: _State) -> _State:
        """Bring the curvature and its floor up to date, unless the last ones still serve."""
        is_stale, kept = ~state.finished, xp.ones_like(state.floor)
        if self.objective.family.has_constant_curvature:
            is_stale &= xp.isnan(state.measured_at).any()  # as the curvature never changes
        elif self.subsample is not None and self.method.is_exact:
            kept = self.curvature_kept(state, self.subsample)
            is_stale &= kept == 0
        return self.set_floor(self.renew(state, is_stale), xp.where(is_stale, 1, kept))

    def renew(self, state: _State, is_stale: Flag) -> _State:
        """Measure at the new point, by the subsample until it fails, and then by all rows."""
        objective, theta, curvature = self.objective, state.progress.point.theta, state.curvature
        is_sampled = state.is_sampled & (state.progress.steps < self.patience)

        def by(rows: Rows) -> Callable[[], Curvature]:
            own = replace(objective, rows=rows)
            return partial(self.method.hessian.measure, own, theta, state.curvature)

        if self.subsample is not None:
            curvature = when(is_stale & is_sampled, by(self.subsample.rows), curvature)
            is_sampled = is_sampled & curvature.trusted
            curvature = when(
                ~is_sampled & (is_stale | state.is_sampled), by(objective.rows), curvature
            )
        elif objective.family.has_constant_curvature:
            curvature = when(is_stale, by(objective.rows), curvature)
        else:
            curvature = by(objective.rows)()
        if state.reach is not None:
            state = state._replace(reach=reach_of_rows(curvature, objective.ridge))
        measured_at = xp.where(is_stale, theta, state.measured_at)
        return state._replace(curvature=curvature, measured_at=measured_at, is_sampled=is_sampled)

    def set_floor(self, state: _State, kept: Float[Array, ""]) -> _State:
        """The floor that an exact Hessian or the ridge guarantees. Any other must be probed for."""
        if self.method.is_exact:
            share = self.subsample.share if self.subsample else 1
            return state._replace(
                floor=xp.where(state.is_sampled, share * kept, 1).astype(kept.dtype)
            )
        if self.method.hessian.features != "diagonally":
            return state
        by_ridge = self.can_use_ridge(state.curvature, state.progress.point.theta)
        probed = xp.where(state.by_ridge, _FLOOR_BEFORE_PROBING, state.floor)
        floor = xp.where(by_ridge, self.ridge_floor(state.curvature), probed)
        is_near = state.is_near & ~state.by_ridge
        return state._replace(floor=floor, by_ridge=by_ridge, is_near=is_near)

    def curvature_kept(self, state: _State, subsample: Subsample) -> Float[Array, ""]:
        """The share of the subsample's Hessian that still holds, if that is enough to settle; or 0.

        A row's curvature falls at most by a factor of e for each unit that its log-odds move.
        """
        point, origin = state.progress.point, state.measured_at
        sampled = replace(self.objective, rows=subsample.rows)

        def settles(kept: Array) -> Flag:
            return self.error(state._replace(floor=subsample.share * kept), point).is_within(
                self.tol
            )

        def bound() -> Array:
            move = largest_move(sampled, origin, point.theta - origin)
            # Softmax's log-odds are differences of two logits.
            kept = xp.exp(-min(sampled.family.num_logits, 2) * move)
            return xp.where(settles(kept), kept, 0)

        one = xp.ones_like(state.floor)
        # A fresh Hessian of all the rows earns its cost, by making the last step an exact one.
        is_sampled = state.is_sampled & (subsample.share < 1) & xp.isfinite(origin).all()
        return when(is_sampled & settles(one), bound, 0 * one)

    def judge(self, state: _State) -> _State:
        objective, point, curvature = self.objective, state.progress.point, state.curvature
        step = curvature.preconditioner.newton_step(point.gradient)
        is_close = self.error(state, point).is_settled(self.tol)
        settled = curvature.trusted & is_close & ~state.finished
        if not self.method.is_exact:
            needs_probe = settled & ~state.is_near & ~state.by_ridge
            state = state._replace(floor=when(needs_probe, partial(self.probe, state), state.floor))

        move = self.move(state, step / state.floor, settled)
        if self.method.seeks_separation:
            # Where a few rows' slopes are below the gradient's rounding, a step is short by luck.
            noise = xp.constant(np.sign(standard_normal(step.shape)), step)
            noise = curvature.preconditioner.unwhiten(noise)
            noise = noise * gradient_rounding(curvature, point, state.reach)
            move = move + self.move(state, noise, settled & (move <= MAX_MOVE))
        at_rest, converged = verdict(self.error(state, point), self.tol, settled, move)
        separating = state.separating
        if self.method.seeks_separation:
            separating = find_separating(
                objective, point.theta, step, curvature.mean, self.method.intercept
            )
        separated = (separating != 0).any()
        # A damped Hessian can steer to where the columns are better conditioned, but not certify.
        can_steer = self.method.hessian.can_steer(objective, curvature) & ~is_close
        hopeless = state.progress.stalled | ~(curvature.trusted | can_steer) | (state.floor == 0)
        return state._replace(
            separating=separating,
            is_near=settled & (move <= MAX_MOVE),
            converged=converged & ~separated,
            finished=at_rest | separated | hopeless | (state.progress.steps >= self.limit),
        )

    def error(self, state: _State, point: Point) -> Error:
        step = state.curvature.preconditioner.newton_step(point.gradient) / state.floor
        return estimate_error(
            state.curvature, point, step, self.method.intercept, self.method.spreads, state.reach
        )

    def ridge_floor(self, curvature: Curvature) -> Float[Array, ""]:
        """The floor that the ridge guarantees. Even a loose one costs fewer passes than a probe."""
        shares = curvature.preconditioner.ridge_shares(self.objective.ridge)
        return shares[int(self.method.intercept) :].min() / 2

    def can_use_ridge(self, curvature: Curvature, theta: Array) -> Flag:
        """Whether the steps that the ridge's floor asks for are well above their rounding."""
        intercept = self.method.intercept
        sizes = (spreads(curvature, intercept)[:, None] * abs(theta))[int(intercept) :]
        step = self.ridge_floor(curvature) * self.tol * xp.minimum(sizes.max(), 1)
        return step > 50 * epsilon(step)

    def probe(self, state: _State) -> Float[Array, ""]:
        theta = state.progress.point.theta
        return least_curvature(
            partial(self.objective.hessian_times, theta), state.curvature.preconditioner, theta
        )

    def move(self, state: _State, step: Array, needed: Flag) -> Float[Array, ""]:
        """The step's largest move of a logit, among the rows that were measured."""
        theta = state.progress.point.theta
        move = move_if(needed & ~state.is_sampled, self.objective, theta, step)
        if self.subsample is None:
            return move
        sampled = replace(self.objective, rows=self.subsample.rows)
        return xp.minimum(move, move_if(needed & state.is_sampled, sampled, theta, step))
