"""The fast methods, which assume well-behaved data.

They certify an optimum or give up. Saying what is wrong is left to the safeguarded method.
"""

from dataclasses import replace

from jaxtyping import Array

from jaxreg.backend import xp
from jaxreg.backend.programs import traced_once
from jaxreg.design.dense import Dense
from jaxreg.solvers.convergence import spreads
from jaxreg.solvers.dual import solve_dual
from jaxreg.solvers.lasso.solve import solve_lasso
from jaxreg.solvers.least_squares import least_squares
from jaxreg.solvers.newton import solve_by_newton
from jaxreg.solvers.problem import Outcome, Problem, Solution, Theta
from jaxreg.solvers.quasi_newton import solve_by_lbfgs, solve_matrix_free
from jaxreg.solvers.row_space import solve_in_row_space
from jaxreg.solvers.standardisation import (
    Standardisation,
    as_solution,
    null_model,
    standardise_rows,
)
from jaxreg.solvers.whitening import keeps_curvature, rank_cutoff


@traced_once
def fast(problem: Problem) -> Solution:
    """Run the method that the plan names, and certify its outcome."""
    scaling, rows, start = set_out(problem)
    match problem.plan.method:
        case "lasso":
            return certify(problem, scaling, solve_lasso(problem, scaling, rows.cached(), start))
        case "least_squares":
            return certify(problem, scaling, least_squares(problem, scaling, rows))
        case "newton":
            outcome = solve_by_newton(problem, rows, start)
        case "lbfgs":
            outcome = solve_by_lbfgs(problem, rows, start)
        case "matrix_free":
            outcome = solve_matrix_free(problem, rows, start)
        case "dual":
            scaling, outcome = solve_dual(problem, scaling, rows, start)
        case "row_space":
            outcome = solve_in_row_space(fast, problem, rows, start)
    return certify(problem, scaling, outcome._replace(theta=scaling.to_user(outcome.theta)))


def set_out(problem: Problem) -> tuple[Standardisation, Dense, Theta]:
    """The solver's coordinates, the rows in them, and the point to start from."""
    scaling, rows = standardise_rows(problem, problem.plan.is_matrix_free)
    if problem.shape[1] > 1:
        rows = replace(rows, workspace=4 * (problem.shape[1] - 1))
    return scaling, rows, scaling.start(problem.init, null_model(problem, rows))


def certify(problem: Problem, scaling: Standardisation, outcome: Outcome) -> Solution:
    """The solution for an outcome in the user's units, which is OK only if nothing is in doubt."""
    certain = outcome.converged & problem.is_valid()
    certain &= _is_clear_of_rounding(problem, scaling, outcome)
    if problem.l1 is not None and problem.family.can_separate:
        spread = spreads(outcome.curvature, problem.intercept)
        is_penalised = problem.per_row_of_theta(problem.is_penalised, True)
        certain &= (is_penalised | keeps_curvature(spread**2, outcome.curvature.mean_square)).all()
    return as_solution(problem, scaling, outcome._replace(converged=certain))


def _is_clear_of_rounding(
    problem: Problem, scaling: Standardisation, outcome: Outcome
) -> Array | bool:
    """Centring hides a column that varies only in its last digits, which counts as aliased."""
    if scaling.centre is None:
        return True
    deviations = (outcome.curvature.deviations * scaling.factor)[1:]
    rounding = rank_cutoff(scaling.centre) * scaling.centre * deviations
    return outcome.curvature.total * xp.where(problem.is_penalised, 0, rounding**2).sum() < 0.01
