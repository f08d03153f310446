"""A softmax ridge fit with more columns than rows, as a fit to as many columns as rows.

Scaled by the ridge, the columns matter only through the rows' products with each other. So the
columns of those products' Cholesky factor can give the same logits for the same penalty.
"""

from dataclasses import replace

from jaxtyping import Array

from jaxreg.backend import xp
from jaxreg.backend.control import select
from jaxreg.backend.linalg import cholesky, solve_lower
from jaxreg.design.dense import Dense
from jaxreg.precision import epsilon
from jaxreg.solvers.hessian import HessianApproximation
from jaxreg.solvers.objective import Objective
from jaxreg.solvers.preconditioner import Preconditioner
from jaxreg.solvers.problem import Outcome, Problem, Solver, Theta
from jaxreg.solvers.quasi_newton import solve_matrix_free


def solve_in_row_space(solver: Solver, problem: Problem, rows: Dense, start: Theta) -> Outcome:
    """The reduced fit only gives a start. The real columns then finish and certify it.

    An unpenalised column has no scale. The start is then NaN, and this gives up at once.
    """
    start, steps = _reduced_fit(solver, problem, rows, start)
    if problem.max_steps is not None:
        problem = replace(problem, max_steps=problem.max_steps - steps)
    outcome = solve_matrix_free(problem, rows, start)
    outcome = outcome._replace(steps=outcome.steps + steps)

    def by_gram_matrix() -> Preconditioner:
        hessian = HessianApproximation("once", is_joint=False)
        objective = Objective(rows.cached(), problem.ridge, problem.family)
        curvature = hessian.measure(objective, outcome.theta, outcome.curvature)
        better = curvature.preconditioner._replace(joint=None, subspace=None)
        return select(curvature.trusted, better, outcome.curvature.preconditioner)

    return outcome.for_derivatives(by_gram_matrix)


def _reduced_fit(
    solver: Solver, problem: Problem, rows: Dense, start: Theta
) -> tuple[Theta, Array]:
    """Its optimum as coefficients of the real columns, and the steps that it took."""
    first = int(problem.intercept)
    factor = problem.per_row_of_theta(xp.rsqrt(problem.l2), 1)[:, None]
    block = replace(rows, factor=factor[first:, 0], intercept=False).whole()
    products = block.row_products()
    # Repeated and idle rows would leave no pivot.
    squares = products.diagonal()
    damping = xp.where(squares == 0, 1, 100 * epsilon(squares) * squares)
    X = cholesky(products + xp.diag(damping))
    init = xp.concatenate([start[:first], solve_lower(X, block.times((start / factor)[first:]))])
    # With no Hessian, only a far smaller gradient can certify the real fit.
    tol = problem.tol * epsilon(X) ** 0.25
    l2 = xp.ones(X.shape[1], X)
    reduced = solver(replace(problem, X=X, offset=block.offset, l2=l2, init=init, tol=tol))
    coef = block.transposed_times(solve_lower(X, reduced.theta[first:], transposed=True))
    return xp.concatenate([reduced.theta[:first], coef]) * factor, reduced.steps
