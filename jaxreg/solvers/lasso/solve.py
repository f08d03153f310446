"""The way into the L1 solvers, for one penalty or for each of a path in turn."""

from typing import NamedTuple

from jaxtyping import Array, Float

from jaxreg.backend import xp
from jaxreg.backend.control import when
from jaxreg.design.block import Rows
from jaxreg.solvers.lasso.matrix_free import OrthantNewton
from jaxreg.solvers.lasso.newton import Memory, ProximalNewton
from jaxreg.solvers.lasso.penalty import Penalised, centred, least_penalised
from jaxreg.solvers.objective import Objective
from jaxreg.solvers.problem import Outcome, Problem, Theta
from jaxreg.solvers.standardisation import Standardisation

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

        theta = least_penalised(outcome.theta, lasso, ridge)
        if problem.shape[1] > 1:
            saved = penalised.both_penalties(outcome.theta) - penalised.both_penalties(theta)
            outcome = outcome._replace(loss=outcome.loss - saved)
        theta = centred(scaling.to_user(theta), problem.lasso, problem.ridge)
        return outcome._replace(theta=theta), Warm(ridge, memory)


def solve_lasso(
    problem: Problem,
    scaling: Standardisation,
    rows: Rows,
    start: Theta,
    vetted: Array | None = None,
) -> Outcome:
    """The outcome for a single penalty, in the user's units."""
    lasso = Lasso.of(problem, scaling, rows)
    return lasso.solve(problem, lasso.warm_at(problem, start), vetted)[0]


def _ridge(problem: Problem, scaling: Standardisation) -> Float[Array, " d"]:
    """An aliased column reads as zeros, and a ridge holds its coefficient at zero."""
    return xp.where(scaling.factor == 0, 1, problem.ridge * scaling.factor * scaling.factor)
