"""L-BFGS for a large problem, whitened by as cheap a Hessian as will serve."""

from dataclasses import replace
from functools import partial

import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.control import count
from jaxreg.design.block import Block
from jaxreg.design.dense import Dense
from jaxreg.solvers.hessian import HessianApproximation
from jaxreg.solvers.iterate import Method, Subsample, iterate
from jaxreg.solvers.newton import bare_newton
from jaxreg.solvers.objective import Objective
from jaxreg.solvers.problem import Outcome, Problem, Theta
from jaxreg.solvers.steps import before_start, lbfgs

# Separated data use up every step, so the safeguarded method should not be kept waiting.
_INEXACT_STEPS = 400


def solve_by_lbfgs(problem: Problem, rows: Dense, start: Theta) -> Outcome:
    n, (d, k), plan = problem.num_rows, problem.shape, problem.plan
    if plan.warm_start_rows and problem.init is None:
        start = _warm_start(problem, _sample(problem, rows, plan.warm_start_rows), start)

    # These rows only steer, so fast float32 is enough.
    subsample = Subsample(replace(rows, single=True), 1.0) if plan.is_rough else None
    if size := plan.hessian_rows:
        subsample = Subsample(_sample(problem, rows, size), size / n)

    is_exact = k == 1 or plan.is_joint
    # About how many steps cost as much as a Hessian that is taken from all the rows.
    least = 0 if size else d * (n + d) // (50 * n * k)
    advance = partial(lbfgs, least=least, together=is_exact and size > 0)
    hessian = HessianApproximation("once", plan.is_joint)
    objective = Objective(rows.cached(), problem.ridge, problem.family)
    # The spreads take a pass, as a subsample would miss the outlier that makes one of them wide.
    method = Method(advance, hessian, problem.intercept, is_exact, objective.plain_spreads())
    limit = problem.limit((plan.max_exact_steps if is_exact else _INEXACT_STEPS) + 4 * least)
    return iterate(method, objective, before_start(start), problem.tol, limit, subsample)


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


def _warm_start(problem: Problem, sample: Block, null: Theta) -> Theta:
    """The sample's own optimum, if it improves on the null model by more than chance would."""
    start, limit = null.astype(np.float32), count(10)
    objective = Objective(sample.written_out(), problem.ridge.astype(np.float32), problem.family)
    outcome = bare_newton(objective, start, xp.full((), 0.9, start), limit, problem.intercept, True)
    gain = objective.evaluate(start).loss - outcome.loss
    is_useful = (
        outcome.curvature.trusted & (outcome.steps < limit) & (gain * len(sample.y) > 2 * null.size)
    )
    return xp.where(is_useful, outcome.theta.astype(null.dtype), null)
