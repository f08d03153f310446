"""Proximal Newton: minimise the penalised quadratic model exactly, then search along the step.

The model is kept for as long as it holds, also from one penalty of a path to the next. For least
squares it holds for ever, so a whole path can come from one Gram matrix.
"""

from functools import partial
from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.backend.control import NO, YES, count, select, when, while_loop
from jaxreg.backend.xp import matmul
from jaxreg.precision import epsilon
from jaxreg.solvers.convergence import (
    MAX_MOVE,
    Verdict,
    estimate_error,
    largest_move,
    rounding_share,
    verdict,
)
from jaxreg.solvers.lasso.penalty import Penalised, Trial, pinned
from jaxreg.solvers.lasso.tableau import Quadratic, Tableau, minimise, sweep_all
from jaxreg.solvers.lasso.ties import are_ties, doubtful_entries
from jaxreg.solvers.lasso.working_set import WorkingSet, choose, is_outside, measure
from jaxreg.solvers.objective import Point, dot
from jaxreg.solvers.problem import Outcome, Theta

Flag = Bool[Array, ""]

# A logit that moves by this much changes its row's curvature by a factor of at most 1.65.
_MAX_DRIFT = 0.5


class Memory(NamedTuple):
    """What one run leaves for the next."""

    anchor: Trial
    model: WorkingSet
    tableau: Tableau
    # The working set's values at the model's last minimum.
    x: Float[Array, " m"]
    is_factorised: Flag

    @staticmethod
    def at(point: Point, size: int) -> "Memory":
        model, infinity = WorkingSet.blank(point.theta, size), xp.full_like(point.loss, xp.inf)
        tableau = Tableau(model.hessian, xp.zeros(size, infinity, bool), infinity)
        x = model.take(point.theta)
        return Memory(Trial(point, infinity), model, tableau, x, NO)

    def with_more_ridge(self, change: Float[Array, " d"]) -> "Memory":
        ((theta, loss, gradient, residual_norm), drift), model, tableau, x, is_factorised = self
        slope = change[:, None] * theta
        point = Point(theta, loss + dot(slope, theta) / 2, gradient + slope, residual_norm)
        return Memory(Trial(point, drift), model, tableau, x, is_factorised & ~change.any())


class _State(NamedTuple):
    memory: Memory
    # The smooth part of the objective at the model's minimum, by the model.
    loss: Float[Array, ""]
    steps: Int[Array, ""]
    converged: Flag
    finished: Flag


class ProximalNewton(NamedTuple):
    penalised: Penalised
    intercept: bool
    spreads: Float[Array, " d"] | None
    # Each column's largest magnitude, which bounds a step's move of the logits without a pass.
    extents: Float[Array, " d"] | None
    tol: Array
    limit: Array

    def run(self, memory: Memory) -> tuple[Outcome, Memory]:
        """The outcome's loss includes the L1 penalty."""
        loss = memory.anchor.point.loss
        cannot_start = ~xp.isfinite(loss) | (self.limit <= 0)
        first = _State(memory, loss, count(0), NO, cannot_start)
        end = while_loop(lambda state: ~state.finished, self._one_round, first)

        (point, _), model, tableau, x, _ = end.memory
        theta = select(end.converged, model.put(x, point.theta), point.theta)
        loss = select(end.converged, end.loss, point.loss) + self.penalised.penalty(theta)
        curvature = model.curvature(tableau.variances())
        outcome = Outcome(theta, loss, end.steps, end.converged, curvature)
        return outcome, end.memory

    def _one_round(self, state: _State) -> _State:
        memory, is_fresh = self._refresh(state.memory)
        (point, _), model, tableau, x, _ = memory
        ridge, lasso = model.take(self.penalised.objective.ridge), model.take(self.penalised.lasso)
        origin, slope = model.take(point.theta), model.take(point.gradient)

        def gradient_at(x: Array) -> Array:
            return slope + matmul(model.hessian, x - origin) + ridge * (x - origin)

        diagonal = model.hessian.diagonal() + ridge
        movable = ~model.take(self._pinned(point.theta))
        quadratic = Quadratic(diagonal, lasso, movable, self._noise(memory))
        x, tableau, solved = minimise(quadratic, tableau, x, gradient_at(x))
        memory, gradient = Memory(memory.anchor, model, tableau, x, YES), gradient_at(x)
        loss = point.loss + matmul(slope + gradient, x - origin) / 2
        loss = loss if self.penalised.objective.family.is_opaque else xp.maximum(loss, 0)

        step = model.put(x, point.theta) - point.theta
        is_accurate = rounding_share(tableau.inflation, model.hessian) < 0.5
        # If a set that was just chosen has no room for all that are in doubt, those in it decide.
        is_missing = self._is_missing_an_entry(memory, or_in_doubt=~is_fresh)
        at_rest, converged = self._judge(memory, step, solved & is_accurate & ~is_missing)
        doubtful = doubtful_entries(quadratic, tableau, x, gradient, self.tol)

        def are_harmless() -> Flag:
            pull = lasso * xp.sign(xp.where(x == 0, -gradient, x))
            return are_ties(self.penalised.objective, model, tableau, doubtful, pull)

        converged = when(converged & doubtful.any(), are_harmless, converged)

        def advance() -> tuple[Trial, Flag]:
            """The next anchor, and whether to give up."""

            def along(size: Array) -> Theta:
                return xp.where(size == 1, model.put(x, point.theta), point.theta + size * step)

            (after, drift), moved = self.penalised.search(memory.anchor, along, model.origin)
            # A step that failed, or a tableau that lost its digits, calls for a new model.
            anchor = Trial(after, xp.where(moved & is_accurate, drift, xp.inf))
            # The nonzero columns may be too nearly collinear, or too many for the working set.
            can_solve = rounding_share(matmul(tableau.variances(), diagonal), model.hessian) < 0.5
            is_full = is_missing & ((x != 0).sum() > int(0.9 * len(x)))
            return anchor, is_full | (is_fresh & ~(moved & can_solve))

        anchor, finished = when(~at_rest, advance, (memory.anchor, YES))
        memory, steps = Memory(anchor, model, tableau, x, YES), state.steps + 1
        return _State(memory, loss, steps, converged, finished | (steps >= self.limit))

    def _refresh(self, memory: Memory) -> tuple[Memory, Flag]:
        """Measure the curvature again if it has drifted, or if the working set lacks an entry."""
        (point, drift), model, tableau, x, is_factorised = memory
        objective, lasso = self.penalised.objective, self.penalised.lasso[:, None]
        is_stale = ~(drift <= _MAX_DRIFT) | self._is_missing_an_entry(memory, or_in_doubt=YES)
        is_pinned = self._pinned(point.theta)

        def is_needed() -> Array:
            return ((point.theta != 0) | (lasso == 0)) & ~is_pinned

        def remeasure() -> WorkingSet:
            urgency = xp.minimum(abs(point.gradient) / xp.where(lasso > 0, lasso, 1), 1e30)
            priority = xp.where(is_needed(), xp.inf, xp.where(is_pinned, -1, urgency))
            return measure(objective, point.theta, choose(priority, len(x)))

        def factorise() -> tuple[Tableau, Array]:
            hessian = model.hessian + xp.diag(model.take(objective.ridge))
            return sweep_all(hessian, model.take(is_needed())), model.take(point.theta)

        model = when(is_stale, remeasure, model)
        tableau, x = when(is_stale | ~is_factorised, factorise, (tableau, x))
        anchor = Trial(point, select(is_stale, drift.dtype.type(0), drift))
        return Memory(anchor, model, tableau, x, YES), is_stale

    def _judge(self, memory: Memory, step: Theta, is_minimum: Flag) -> Verdict:
        """The verdict on the model's minimum."""
        (point, drift), model, tableau, _, _ = memory
        objective = self.penalised.objective
        # The step is exact but for the model's errors, each a share of the step.
        mismatch = rounding_share(tableau.inflation, model.hessian) + float(not model.is_complete)
        if not objective.family.has_constant_curvature:
            # This bounds e^drift - 1. Softmax's log-odds can drift twice as far as its logits.
            growth = 1.5 if objective.family.num_logits == 1 else 3.5
            mismatch = mismatch + MAX_MOVE + growth * drift
        after = Point(point.theta + step, *point[1:])
        curvature = model.curvature(tableau.variances())
        error = estimate_error(curvature, after, mismatch * step, self.intercept, self.spreads)
        move: Array | float = 0.0
        if self.extents is not None:
            is_near = is_minimum & error.is_settled(self.tol)
            bound = matmul(self.extents, abs(step)).max()
            is_loose = (bound > MAX_MOVE) | (not objective.family.has_steady_curvature)
            exactly = partial(largest_move, objective, point.theta, step)
            move = when(is_near & is_loose, exactly, bound)
        return verdict(error, self.tol, is_minimum, move)

    def _is_missing_an_entry(self, memory: Memory, or_in_doubt: Flag) -> Flag:
        """Whether an entry outside the working set fails its optimality condition, or may."""
        point, model = memory.anchor.point, memory.model
        if model.is_complete:
            return NO
        lasso, rounding = self.penalised.lasso[:, None], xp.sqrt(model.moments[1])[:, None]
        margin = 2 * self._noise(memory) * xp.where(or_in_doubt, -rounding, rounding)
        is_violated = (abs(point.gradient) - lasso > margin) | (lasso == 0) | (point.theta != 0)
        return (is_violated & is_outside(model) & ~self._pinned(point.theta)).any()

    def _noise(self, memory: Memory) -> Float[Array, ""]:
        """The rounding in a gradient's sums and logits, for a column of unit curvature."""
        point, model = memory.anchor.point, memory.model
        norms = xp.sqrt(model.moments[1])[:, None]
        in_sums = point.residual_norm / xp.sqrt(model.total)
        in_logits = xp.norm(norms * point.theta)
        in_model = abs(point.gradient) / xp.where(norms > 0, norms, xp.inf)
        return xp.multiply(8 * epsilon(norms), in_sums + in_logits + in_model.max())

    def _pinned(self, theta: Theta) -> Bool[Array, "d k"]:
        return pinned(self.penalised.lasso, self.penalised.objective.ridge, theta.shape[1])
