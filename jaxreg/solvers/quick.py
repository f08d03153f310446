"""The quick route, which assumes well-behaved data.

It certifies an optimum or gives up. Saying what is wrong is left to the careful route.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxreg.design.dense import Dense
from jaxreg.errors import Status
from jaxreg.solvers.accuracy import spreads
from jaxreg.solvers.broad import is_broad, solve_broad
from jaxreg.solvers.frame import Frame, enter, leave, null_model
from jaxreg.solvers.large import UNSAMPLED_ENTRIES, solve_large, solve_matrix_free
from jaxreg.solvers.lasso.route import solve_lasso
from jaxreg.solvers.least_squares import least_squares
from jaxreg.solvers.narrowing import solve_on_fewer_columns
from jaxreg.solvers.newton import bare_newton
from jaxreg.solvers.objective import Objective
from jaxreg.solvers.problem import Outcome, Problem, Solution, Theta
from jaxreg.solvers.whitening import keeps_curvature, rank_cutoff

# Up to this many parameters, a new Hessian at every step costs less than the steps that it saves.
_NEWTON_PARAMETERS, _NEWTON_LOGITS = 64, 5


@jax.jit
def quick(problem: Problem) -> Solution:
    """Choose a method by the problem's shape, and certify its outcome."""
    frame, rows, start = set_out(problem)
    if problem.l1 is not None:
        return certify(problem, frame, solve_lasso(problem, frame, rows.cached(), start))
    if is_broad(problem) and problem.family.num_free == 1:
        frame, outcome = solve_broad(problem, frame, rows, start)
    elif is_broad(problem):
        outcome = solve_on_fewer_columns(quick, problem, rows, start)
    elif problem.is_matrix_free:
        outcome = solve_matrix_free(problem, rows, start)
    elif problem.family.quadratic:
        return certify(problem, frame, least_squares(problem, frame, rows))
    else:
        outcome = (_solve_small if _is_small(problem) else solve_large)(problem, rows, start)
    return certify(problem, frame, outcome._replace(theta=frame.outward(outcome.theta)))


def set_out(problem: Problem) -> tuple[Frame, Dense, Theta]:
    """The solver's coordinates, the rows in them, and the point to start from."""
    frame, rows = enter(problem, problem.is_matrix_free)
    rows = replace(rows, workspace=4 * (problem.shape[1] - 1))
    start = null_model(problem, rows) if problem.init is None else frame.inward(problem.init)
    return frame, rows, start


def certify(problem: Problem, frame: Frame, outcome: Outcome) -> Solution:
    """The solution for an outcome in the user's units, which is OK only if nothing is in doubt."""
    certain = problem.is_valid() & jnp.isfinite(outcome.theta).all()
    certain &= _is_clear_of_rounding(problem, frame, outcome)
    if problem.l1 is not None and not problem.family.quadratic:
        spread, squares = spreads(outcome.geometry, problem.intercept), outcome.geometry.mean_square
        is_penalised = problem.per_row_of_theta(problem.is_penalised, True)
        certain &= (is_penalised | keeps_curvature(spread**2, squares)).all()
    status = jnp.where(outcome.converged & certain, Status.OK, Status.NOT_CONVERGED)
    return leave(frame, outcome, status, aliased=jnp.zeros(len(outcome.theta), bool))


def _is_small(problem: Problem) -> bool:
    n, (d, k) = problem.num_rows, problem.shape
    return k <= _NEWTON_LOGITS and d * k <= _NEWTON_PARAMETERS and n * d <= UNSAMPLED_ENTRIES


def _solve_small(problem: Problem, rows: Dense, start: Theta) -> Outcome:
    objective = Objective(rows.whole(), problem.ridge, problem.family)
    limit, from_null = problem.limit(15 if start.shape[1] == 1 else 25), problem.init is None
    return bare_newton(objective, start, problem.tol, limit, problem.intercept, from_null)


def _is_clear_of_rounding(problem: Problem, frame: Frame, outcome: Outcome) -> Array | bool:
    """Centring hides a column that varies only in its last digits, which counts as aliased."""
    if frame.centre is None:
        return True
    deviations = (outcome.geometry.deviations * frame.factor)[1:]
    rounding = rank_cutoff(frame.centre) * frame.centre * deviations
    return outcome.geometry.curvature * jnp.where(problem.is_penalised, 0, rounding**2).sum() < 0.01
