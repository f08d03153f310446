"""The one loop of every safeguarded fit: advance, measure the curvature, judge."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxreg.design.batching import when
from jaxreg.design.block import Rows
from jaxreg.precision import epsilon
from jaxreg.solvers.accuracy import MAX_MOVE, Error, estimate_error, largest_move, spreads
from jaxreg.solvers.conjugate import least_curvature
from jaxreg.solvers.metric import Geometry
from jaxreg.solvers.objective import Objective, Point, dot
from jaxreg.solvers.problem import Outcome
from jaxreg.solvers.separation import find_runaway
from jaxreg.solvers.steps import Advance, Progress
from jaxreg.solvers.survey import Survey

Flag = Bool[Array, ""]

_FLOOR_BEFORE_PROBING = 0.1
# With a sample's exact Hessian a fit needs a dozen steps, unless the sample misleads.
_PATIENCE = 25


@dataclass(frozen=True)
class Method:
    """The structural choices of a run."""

    advance: Advance
    survey: Survey
    intercept: bool
    # Whether the survey measures the objective's true Hessian. If not, the result is probed.
    is_exact: bool
    # The columns' plain standard deviations, if accuracy is to be judged by those as well.
    spreads: Float[Array, " d"] | None = None
    seeks_separation: bool = False
    # Whether to add the last Newton step, which is already computed and sharpens the result.
    finishes: bool = True


class Guide(NamedTuple):
    """Rows that are cheaper to survey than the objective's own, for as long as they serve.

    `share` times their Hessian is a lower bound on the whole one. So they can certify an optimum,
    but only ever with the gradient of all the rows.
    """

    rows: Rows
    share: float


class _State(NamedTuple):
    progress: Progress
    geometry: Geometry
    measured_at: Float[Array, "d k"]
    guided: Flag
    # A lower bound on the true curvature, as a share of the geometry's.
    floor: Float[Array, ""]
    by_ridge: Flag
    runaway: Float[Array, "d K"]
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
    guide: Guide | None = None,
) -> Outcome:
    """Minimise until the optimum is established, separation is proved, or hope runs out."""
    run, theta = _Run(method, objective, guide, tol, limit), start.point.theta
    no, floor = jnp.array(False), jnp.asarray(_FLOOR_BEFORE_PROBING, theta.dtype)
    runaway = jnp.zeros((len(theta), objective.family.num_logits), theta.dtype)
    guided = jnp.array(guide is not None)
    blank, nowhere = method.survey.blank(theta), jnp.full_like(theta, jnp.nan)
    first = _State(start, blank, nowhere, guided, floor, no, runaway, no, no, no)
    end = lax.while_loop(lambda state: ~state.finished, run.one_round, first)

    theta, loss, gradient, _ = end.progress.point
    if method.finishes:
        step = jnp.where(end.converged, end.geometry.metric.newton_step(gradient), 0)
        theta, loss = theta + step, loss + jnp.where(end.converged, dot(gradient, step) / 2, 0)
    return Outcome(theta, loss, end.progress.steps, end.converged, end.runaway, end.geometry)


class _Run(NamedTuple):
    method: Method
    objective: Objective
    guide: Guide | None
    tol: Array
    limit: Array

    @property
    def patience(self) -> Array:
        """The step at which to give up on the guide."""
        can_mislead = self.guide is not None and self.method.is_exact and self.guide.share < 1
        return jnp.where(can_mislead, _PATIENCE, np.iinfo(np.int32).max).astype(jnp.int32)

    def one_round(self, state: _State) -> _State:
        def is_close(point: Point) -> Flag:
            # Aim past the goal, so that the next, fresher Hessian agrees.
            return self.error(state._replace(floor=state.floor / 2), point).is_settled(self.tol)

        limit = jnp.where(state.guided, jnp.minimum(self.limit, self.patience), self.limit)
        progress = self.method.advance(
            self.objective, state.progress, state.geometry, is_close, limit
        )
        return self.judge(self.measure(state._replace(progress=progress)))

    def measure(self, state: _State) -> _State:
        """Bring the geometry and its floor up to date, unless the last ones still serve."""
        is_stale, kept = ~state.finished, jnp.ones_like(state.floor)
        if self.objective.family.quadratic:
            is_stale &= jnp.isnan(state.measured_at).any()  # as the curvature never changes
        elif self.guide is not None and self.method.is_exact:
            kept = self.curvature_kept(state, self.guide)
            is_stale &= kept == 0
        return self.set_floor(self.survey(state, is_stale), jnp.where(is_stale, 1, kept))

    def survey(self, state: _State, is_stale: Flag) -> _State:
        """Survey the new point, by the guide's rows until they fail and by all rows after that."""
        objective, theta, geometry = self.objective, state.progress.point.theta, state.geometry
        guided = state.guided & (state.progress.steps < self.patience)

        def by(rows: Rows) -> Callable[[], Geometry]:
            own = replace(objective, rows=rows)
            return partial(self.method.survey.measure, own, theta, state.geometry)

        if self.guide is not None:
            geometry = when(is_stale & guided, by(self.guide.rows), geometry)
            guided &= geometry.trusted
            geometry = when(~guided & (is_stale | state.guided), by(objective.rows), geometry)
        elif objective.family.quadratic:
            geometry = when(is_stale, by(objective.rows), geometry)
        else:
            geometry = by(objective.rows)()
        measured_at = jnp.where(is_stale, theta, state.measured_at)
        return state._replace(geometry=geometry, measured_at=measured_at, guided=guided)

    def set_floor(self, state: _State, kept: Float[Array, ""]) -> _State:
        """The floor that an exact Hessian or the ridge guarantees. Any other must be probed for."""
        if self.method.is_exact:
            share = self.guide.share if self.guide else 1
            return state._replace(floor=jnp.where(state.guided, share * kept, 1).astype(kept.dtype))
        if self.method.survey.features != "diagonally":
            return state
        by_ridge = self.can_use_ridge(state.geometry, state.progress.point.theta)
        probed = jnp.where(state.by_ridge, _FLOOR_BEFORE_PROBING, state.floor)
        floor = jnp.where(by_ridge, self.ridge_floor(state.geometry), probed)
        is_near = state.is_near & ~state.by_ridge
        return state._replace(floor=floor, by_ridge=by_ridge, is_near=is_near)

    def curvature_kept(self, state: _State, guide: Guide) -> Float[Array, ""]:
        """The share of the guide's Hessian that still holds, if that is enough to settle; or 0.

        A row's curvature falls at most by a factor of e for each unit that its log-odds move.
        """
        point, origin = state.progress.point, state.measured_at
        guided = replace(self.objective, rows=guide.rows)

        def settles(kept: Array) -> Flag:
            return self.error(state._replace(floor=guide.share * kept), point).is_within(self.tol)

        def bound() -> Array:
            move = largest_move(guided, origin, point.theta - origin)
            # Softmax's log-odds are differences of two logits.
            kept = jnp.exp(-min(guided.family.num_logits, 2) * move)
            return jnp.where(settles(kept), kept, 0)

        one = jnp.ones_like(state.floor)
        # A fresh Hessian of all the rows earns its cost, by making the last step an exact one.
        is_sampled = state.guided & (guide.share < 1) & jnp.isfinite(origin).all()
        return when(is_sampled & settles(one), bound, 0 * one)

    def judge(self, state: _State) -> _State:
        objective, point, geometry = self.objective, state.progress.point, state.geometry
        step = geometry.metric.newton_step(point.gradient)
        settled = geometry.trusted & self.error(state, point).is_settled(self.tol) & ~state.finished
        if not self.method.is_exact:
            needs_probe = settled & ~state.is_near & ~state.by_ridge
            state = state._replace(floor=when(needs_probe, partial(self.probe, state), state.floor))

        is_near, error = settled, self.error(state, point)
        if not objective.family.quadratic:
            is_near &= self.move(state, step / state.floor, settled) <= MAX_MOVE
        at_rest = is_near & error.is_settled(self.tol)
        runaway = state.runaway
        if self.method.seeks_separation:
            runaway = find_runaway(objective, point.theta, step)
        separated = (runaway != 0).any()
        hopeless = state.progress.stalled | ~geometry.trusted | (state.floor == 0)
        return state._replace(
            runaway=runaway,
            is_near=is_near,
            converged=at_rest & error.is_within(self.tol) & ~separated,
            finished=at_rest | separated | hopeless | (state.progress.steps >= self.limit),
        )

    def error(self, state: _State, point: Point) -> Error:
        step = state.geometry.metric.newton_step(point.gradient) / state.floor
        return estimate_error(
            state.geometry, point, step, self.method.intercept, self.method.spreads
        )

    def ridge_floor(self, geometry: Geometry) -> Float[Array, ""]:
        """The floor that the ridge guarantees. Even a loose one costs fewer passes than a probe."""
        shares = geometry.metric.ridge_shares(self.objective.ridge)
        return shares[int(self.method.intercept) :].min() / 2

    def can_use_ridge(self, geometry: Geometry, theta: Array) -> Flag:
        """Whether the steps that the ridge's floor asks for are well above their rounding."""
        intercept = self.method.intercept
        sizes = (spreads(geometry, intercept)[:, None] * jnp.abs(theta))[int(intercept) :]
        step = self.ridge_floor(geometry) * self.tol * jnp.minimum(sizes.max(), 1)
        return step > 50 * epsilon(step)

    def probe(self, state: _State) -> Float[Array, ""]:
        theta = state.progress.point.theta
        return least_curvature(
            partial(self.objective.hessian_times, theta), state.geometry.metric, theta
        )

    def move(self, state: _State, step: Array, needed: Flag) -> Float[Array, ""]:
        """The step's largest move of a logit, among the rows that were surveyed."""
        of = partial(largest_move, theta=state.progress.point.theta, step=step)
        move = when(needed & ~state.guided, partial(of, self.objective), jnp.ones_like(self.tol))
        if self.guide is not None:
            guided = replace(self.objective, rows=self.guide.rows)
            move = when(needed & state.guided, partial(of, guided), move)
        return move
