"""A softmax ridge fit with more columns than rows, as a fit to as many columns as rows.

Scaled by the ridge, the columns matter only through the rows' products with each other. So the
columns of those products' Cholesky factor can give the same logits for the same penalty.
"""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxreg.design.batching import select
from jaxreg.design.dense import Dense
from jaxreg.precision import epsilon
from jaxreg.solvers.factorise import cholesky, solve_lower
from jaxreg.solvers.large import solve_matrix_free
from jaxreg.solvers.metric import MAX_HESSIAN_SIZE
from jaxreg.solvers.objective import Objective
from jaxreg.solvers.problem import Outcome, Problem, Solution, Theta
from jaxreg.solvers.survey import Survey

Route = Callable[[Problem], Solution]


def solve_on_fewer_columns(route: Route, problem: Problem, rows: Dense, start: Theta) -> Outcome:
    """The narrow fit only gives a start. The real columns then finish and certify it.

    An unpenalised column has no scale. The start is then NaN, and this gives up at once.
    """
    start, steps = _narrow_fit(route, problem, rows, start)
    if problem.max_steps is not None:
        problem = replace(problem, max_steps=problem.max_steps - steps)
    outcome = solve_matrix_free(problem, rows, start)
    outcome = outcome._replace(steps=outcome.steps + steps)
    if len(start) > MAX_HESSIAN_SIZE:
        return outcome
    # Only a derivative reads this better metric, so no other program computes it.
    survey, plain = Survey("once", joint=False), outcome.geometry.metric
    objective = Objective(rows.cached(), problem.ridge, problem.family)
    geometry = survey.measure(objective, outcome.theta, outcome.geometry)
    metric = geometry.metric._replace(joint=None, subspace=None)
    return outcome.with_metric(select(geometry.trusted, metric, plain))


def _narrow_fit(route: Route, problem: Problem, rows: Dense, start: Theta) -> tuple[Theta, Array]:
    """Its optimum as coefficients of the real columns, and the steps that it took."""
    first = int(problem.intercept)
    factor = problem.per_row_of_theta(lax.rsqrt(problem.l2), 1)[:, None]
    block = replace(rows, factor=factor[first:, 0], intercept=False).whole()
    products = block.row_products()
    # Repeated and idle rows would leave no pivot.
    squares = products.diagonal()
    damping = jnp.where(squares == 0, 1, 100 * epsilon(squares) * squares)
    X = cholesky(products + jnp.diag(damping))
    init = jnp.concatenate([start[:first], solve_lower(X, block.times((start / factor)[first:]))])
    # With no Hessian, only a far smaller gradient can certify the real fit.
    tol = problem.tol * epsilon(X) ** 0.25
    l2 = jnp.ones(X.shape[1], X.dtype)
    narrow = route(replace(problem, X=X, offset=block.offset, l2=l2, init=init, tol=tol))
    coef = block.transposed_times(solve_lower(X, narrow.theta[first:], transposed=True))
    return jnp.concatenate([narrow.theta[:first], coef]) * factor, narrow.steps
