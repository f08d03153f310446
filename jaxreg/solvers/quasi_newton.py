"""L-BFGS for a large problem, whitened by as cheap a Hessian as will serve."""

from dataclasses import replace
from functools import partial

import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.control import count
from jaxreg.design.block import Block, Rows
from jaxreg.design.dense import Dense
from jaxreg.solvers.hessian import HessianApproximation
from jaxreg.solvers.iterate import Method, Subsample, iterate
from jaxreg.solvers.newton import Terms, bare_newton
from jaxreg.solvers.objective import Objective, dot
from jaxreg.solvers.preconditioner import Preconditioner
from jaxreg.solvers.problem import Outcome, Problem, Theta
from jaxreg.solvers.steps import at_start, before_start, lbfgs, newton
from jaxreg.solvers.whitening import is_well_conditioned

# Separated data use up every step, so the safeguarded method should not be kept waiting.
_INEXACT_STEPS = 400
# After a step that moves no logit by more, a sample's fit is as near as its own noise allows.
_WARM_MOVE = 0.5


def solve_by_lbfgs(problem: Problem, rows: Dense, start: Theta) -> Outcome:
    n, (d, k), plan = problem.num_rows, problem.shape, problem.plan
    # These rows only steer, so fast float32 is enough.
    subsample = Subsample(replace(rows, single=True), 1.0) if plan.is_rough else None
    if size := plan.hessian_rows:
        subsample = Subsample(_sample(problem, rows, size), size / n)
    if plan.warm_start_rows and subsample is not None and problem.init is None:
        few = _sample(problem, rows, plan.warm_start_rows)
        start = _warm_start(problem, few, subsample.rows, start)

    is_exact = k == 1 or plan.is_joint
    # About how many steps cost as much as a Hessian that is taken from all the rows.
    least = 0 if size else d * (n + d) // (50 * n * k) + (0 if is_exact else 5)
    advance = partial(lbfgs, least=least, together=is_exact and size > 0)
    hessian = HessianApproximation("once", plan.is_joint, problem.intercept)
    if problem.family.is_grouped and size and subsample is not None and problem.init is None:
        start = _optimum_of_sample(problem, hessian, subsample.rows, start)
    objective = Objective(rows.cached(), problem.ridge, problem.family)
    # A subsample would miss the outlier that makes one of the spreads wide.
    point, spreads = objective.evaluate_with_spreads(start)
    method = Method(advance, hessian, problem.intercept, is_exact, spreads)
    limit = problem.limit((plan.max_exact_steps if is_exact else _INEXACT_STEPS) + 4 * least)
    return iterate(method, objective, at_start(point), problem.tol, limit, subsample)


def solve_matrix_free(problem: Problem, rows: Dense, start: Theta) -> Outcome:
    """The same with no Hessian at all, but for its diagonal."""
    hessian = HessianApproximation("diagonally", False, problem.intercept)
    objective = Objective(rows.cached(), problem.ridge, problem.family)
    method = Method(lbfgs, hessian, problem.intercept, False, objective.plain_spreads())
    limit = problem.limit(_INEXACT_STEPS)
    outcome = iterate(method, objective, before_start(start), problem.tol, limit)
    return outcome.for_derivatives(outcome.curvature.preconditioner.as_matrix)


def _sample(problem: Problem, rows: Dense, size: int) -> Block:
    scaled = replace(rows, single=True, weights=rows.weights * (problem.num_rows / size))
    return scaled.sample(size)


def _optimum_of_sample(
    problem: Problem, hessian: HessianApproximation, rows: Rows, null: Theta
) -> Theta:
    """The warm start for groups, which bare Newton's method cannot read."""
    objective = Objective(rows, problem.ridge.astype(np.float32), problem.family)
    method, start = Method(newton, hessian, problem.intercept, True, None), null.astype(np.float32)
    end = iterate(method, objective, before_start(start), xp.full((), 0.05, start), count(8))
    return xp.where(end.converged, end.theta.astype(null.dtype), null)


def _warm_start(problem: Problem, few: Block, more: Rows, null: Theta) -> Theta:
    """The optimum of a few rows and a step on more, if those find it better than the null model."""
    start, limit, ridge = null.astype(np.float32), count(10), problem.ridge.astype(np.float32)
    terms = Terms.of(Objective(few.written_out(), ridge, problem.family))
    end = bare_newton(terms, start, _WARM_MOVE**3, limit, from_null=True)
    before, after = map(Objective(more, ridge, problem.family).evaluate, (start, end.theta))
    is_sound = is_well_conditioned((end.root**2).sum(1) * (end.gram.diagonal() + ridge))
    step = Preconditioner(end.root).newton_step(after.gradient)
    # Along a rare column, the few rows' Hessian is a poor guide to the step.
    is_short = dot(step, -after.gradient) * len(few.y) < 3 * null.size
    theta = (end.theta + xp.where(is_short, step, 0)).astype(null.dtype)
    return xp.where(is_sound & (end.steps < limit) & (after.loss < before.loss), theta, null)
