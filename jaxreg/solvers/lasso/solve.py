"""The way into the L1 solvers, for one penalty or for each of a path in turn."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from jaxreg.backend import xp
from jaxreg.backend.control import when
from jaxreg.design.block import Rows
from jaxreg.precision import epsilon, in_precision
from jaxreg.solvers.lasso.matrix_free import OrthantNewton
from jaxreg.solvers.lasso.newton import Memory, ProximalNewton
from jaxreg.solvers.lasso.penalty import Penalised, centred, least_penalised
from jaxreg.solvers.objective import Objective
from jaxreg.solvers.problem import Outcome, Problem, Theta
from jaxreg.solvers.standardisation import Standardisation, rescale, standardise_rows

_NEWTON_STEPS, _ORTHANT_STEPS = 100, 1000


class Warm(NamedTuple):
    """Where one run ended, and the ridge that it had."""

    ridge: Float[Array, " d"]
    memory: Memory


class Lasso(NamedTuple):
    """A problem's rows in the solver's scaling, which serve for any penalty."""

    scaling: Standardisation
    rows: Rows
    extents: Float[Array, " d"] | None
    spreads: Float[Array, " d"] | None

    @staticmethod
    def of(problem: Problem, scaling: Standardisation, rows: Rows) -> "Lasso":
        extents = (
            None
            if problem.family.has_constant_curvature
            else rows.reduce(lambda block: block.extents(), xp.maximum)
        )
        return Lasso(
            scaling, rows, extents, Objective(rows, problem.ridge, problem.family).plain_spreads()
        )

    def warm_at(self, problem: Problem, theta: Theta) -> Warm:
        ridge = _ridge(problem, self.scaling)
        point = Objective(self.rows, ridge, problem.family).evaluate(theta)
        return Warm(ridge, Memory.at(point, problem.plan.working_set))

    def solve(
        self, problem: Problem, warm: Warm, vetted: Array | None = None
    ) -> tuple[Outcome, Warm]:
        """The outcome at the problem's penalties, in the user's units; and the next start.

        `vetted` says whether the unpenalised columns have a fit of their own, if that is known.
        """
        can_run = True if vetted is None else vetted
        scaling, ridge = self.scaling, _ridge(problem, self.scaling)
        lasso = problem.lasso * scaling.factor / scaling.unit
        penalised = Penalised(Objective(self.rows, ridge, problem.family), lasso)
        memory = warm.memory.with_more_ridge(ridge - warm.ridge)

        def by_orthants() -> tuple[Outcome, Memory]:
            # This method cannot tell when unpenalised columns separate the classes.
            is_safe = problem.is_penalised.all() | (not problem.family.can_separate)
            limit = problem.limit(_ORTHANT_STEPS, is_safe if vetted is None else vetted)
            method = OrthantNewton(penalised, problem.intercept, self.spreads, problem.tol, limit)
            outcome, point = method.run(memory.anchor.point)
            return outcome, Memory.at(point, len(memory.x))

        if len(memory.x) == 1 and not memory.model.is_complete:
            outcome, memory = by_orthants()
        else:
            limit = problem.limit(_NEWTON_STEPS, can_run)
            newton = ProximalNewton(
                penalised, problem.intercept, self.spreads, self.extents, problem.tol, limit
            )
            outcome, memory = newton.run(memory)
            if vetted is not None and problem.family.can_separate:
                # After a step that overshoots, only a damped one can bring the curvature back.
                outcome, memory = when(vetted & ~outcome.converged, by_orthants, (outcome, memory))
            elif not memory.model.is_complete:
                is_full = ~outcome.converged & ((memory.x != 0).sum() > int(0.9 * len(memory.x)))
                outcome, memory = when(is_full, by_orthants, (outcome, memory))

        if problem.shape[1] == 1:
            return outcome._replace(theta=scaling.to_user(outcome.theta)), Warm(ridge, memory)
        theta = least_penalised(outcome.theta, lasso, ridge)
        saved = penalised.both_penalties(outcome.theta) - penalised.both_penalties(theta)
        theta = centred(scaling.to_user(theta), problem.lasso, problem.ridge)
        return outcome._replace(theta=theta, loss=outcome.loss - saved), Warm(ridge, memory)


def solve_lasso(
    problem: Problem,
    scaling: Standardisation,
    rows: Rows,
    start: Theta,
    vetted: Array | None = None,
) -> Outcome:
    """The outcome for a single penalty, in the user's units.

    A problem is `vetted` by the safeguarded method, and so has defeated the fast one.
    """
    # A compiled program may have no float64, and a user's own loss may not be able to change to it.
    can_widen = not (xp.is_jax(start) or problem.family.is_opaque)
    if vetted is not None and start.dtype == np.float32 and can_widen:
        return _in_float64(problem, scaling, start, vetted)
    lasso = Lasso.of(problem, scaling, rows)
    return lasso.solve(problem, lasso.warm_at(problem, start), vetted)[0]


def _in_float64(problem: Problem, scaling: Standardisation, start: Theta, vetted: Array) -> Outcome:
    """Settle what float32's rounding hid. X widens a block at a time, as it is scaled."""
    wide, scaling, start = in_precision(np.float64, (replace(problem, X=None), scaling, start))
    wide = replace(wide, X=problem.X)
    # The columns keep their centre, and in float64 the responses need none.
    own, rows = standardise_rows(replace(wide, intercept=False), problem.plan.is_matrix_free)
    room = 4 * (problem.shape[1] - 1)
    rows = replace(rows, centre=scaling.centre, intercept=problem.intercept, workspace=room)
    own, rows = rescale(own._replace(centre=scaling.centre), rows, scaling.factor)
    start = own.from_user(scaling.to_user(start))
    outcome = solve_lasso(wide, own, rows.cached(), start, vetted)
    can_hold = problem.tol >= epsilon(problem.tol)
    outcome = outcome._replace(converged=outcome.converged & can_hold)
    return in_precision(np.float32, outcome)


def _ridge(problem: Problem, scaling: Standardisation) -> Float[Array, " d"]:
    """An aliased column reads as zeros, and a ridge holds its coefficient at zero."""
    return xp.where(scaling.factor == 0, 1, problem.ridge * scaling.factor * scaling.factor)
