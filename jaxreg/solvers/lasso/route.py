"""The way into the L1 solvers, for one penalty or for each of a path in turn."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxreg.design.batching import when
from jaxreg.design.block import Block, Rows
from jaxreg.solvers.frame import Frame
from jaxreg.solvers.lasso.matrix_free import OrthantNewton
from jaxreg.solvers.lasso.model import MAX_WORKING_SET
from jaxreg.solvers.lasso.newton import Memory, ProximalNewton
from jaxreg.solvers.lasso.penalty import Penalised, centred
from jaxreg.solvers.objective import Objective
from jaxreg.solvers.problem import Outcome, Problem, Theta

_NEWTON_STEPS, _ORTHANT_STEPS = 100, 1000


def working_set_size(problem: Problem) -> int:
    """How many entries of theta to form a Hessian for. With 1, the matrix-free method is used."""
    n, (d, k) = problem.num_rows, problem.shape
    # A lasso needs no more nonzero entries than there are logits.
    enough = max(3 * n * max(k - 1, 1) // 2, 64)
    if d * k <= MAX_WORKING_SET:
        return min(d * k, enough)
    return min(enough, MAX_WORKING_SET) if n <= 5 * MAX_WORKING_SET else 1


class Warm(NamedTuple):
    """Where one run ended, and the ridge that it had."""

    ridge: Float[Array, " d"]
    memory: Memory


class Lasso(NamedTuple):
    """A problem's rows in the solver's frame, which serve for any penalty."""

    frame: Frame
    rows: Rows
    extents: Float[Array, " d"] | None

    @staticmethod
    def of(problem: Problem, frame: Frame, rows: Rows) -> "Lasso":
        extents = None if problem.family.quadratic else rows.reduce(Block.extents, jnp.maximum)
        return Lasso(frame, rows, extents)

    def warm_at(self, problem: Problem, theta: Theta) -> Warm:
        ridge = _ridge(problem, self.frame)
        point = Objective(self.rows, ridge, problem.family).evaluate(theta)
        return Warm(ridge, Memory.at(point, working_set_size(problem)))

    def solve(
        self, problem: Problem, warm: Warm, vetted: Array | None = None
    ) -> tuple[Outcome, Warm]:
        """The outcome at the problem's penalties, in the user's units; and the next start.

        `vetted` says whether the unpenalised columns have a fit of their own, if that is known.
        """
        can_run = True if vetted is None else vetted
        frame, ridge = self.frame, _ridge(problem, self.frame)
        lasso = problem.lasso * frame.factor / frame.unit
        penalised = Penalised(Objective(self.rows, ridge, problem.family), lasso)
        memory = warm.memory.with_more_ridge(ridge - warm.ridge)

        def by_orthants() -> tuple[Outcome, Memory]:
            # This method cannot tell when unpenalised columns separate the classes.
            is_safe = problem.is_penalised.all() | problem.family.quadratic
            limit = problem.limit(_ORTHANT_STEPS, is_safe if vetted is None else vetted)
            method = OrthantNewton(penalised, problem.intercept, problem.tol, limit)
            outcome, point = method.run(memory.anchor.point)
            return outcome, Memory.at(point, len(memory.x))

        if len(memory.x) == 1 and not memory.model.is_complete:
            outcome, memory = by_orthants()
        else:
            limit = problem.limit(_NEWTON_STEPS, can_run)
            newton = ProximalNewton(penalised, problem.intercept, self.extents, problem.tol, limit)
            outcome, memory = newton.run(memory)
            if not memory.model.is_complete:
                is_full = ~outcome.converged & ((memory.x != 0).sum() > int(0.9 * len(memory.x)))
                outcome, memory = when(is_full, by_orthants, (outcome, memory))

        theta = centred(frame.outward(outcome.theta), problem.lasso, problem.ridge)
        return outcome._replace(theta=theta), Warm(ridge, memory)


def solve_lasso(
    problem: Problem, frame: Frame, rows: Rows, start: Theta, vetted: Array | None = None
) -> Outcome:
    """The outcome for a single penalty, in the user's units."""
    lasso = Lasso.of(problem, frame, rows)
    return lasso.solve(problem, lasso.warm_at(problem, start), vetted)[0]


def _ridge(problem: Problem, frame: Frame) -> Float[Array, " d"]:
    """An aliased column reads as zeros, and a ridge holds its coefficient at zero."""
    return jnp.where(frame.factor == 0, 1, problem.ridge * frame.factor * frame.factor)
