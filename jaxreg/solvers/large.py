"""L-BFGS for a large problem, whitened by as cheap a Hessian as will serve."""

from dataclasses import replace
from functools import partial

import jax.numpy as jnp

from jaxreg.design.block import Block
from jaxreg.design.dense import Dense
from jaxreg.design.sums import HESSIAN_RUN
from jaxreg.solvers.iterate import Guide, Method, iterate
from jaxreg.solvers.metric import MAX_HESSIAN_SIZE
from jaxreg.solvers.newton import bare_newton
from jaxreg.solvers.objective import Objective
from jaxreg.solvers.problem import Outcome, Problem, Theta
from jaxreg.solvers.steps import before_start, lbfgs
from jaxreg.solvers.survey import Survey

# Below this many entries of X, a sample of the rows saves nothing.
UNSAMPLED_ENTRIES = 200_000
# Up to this many, the exact softmax Hessian costs less than probing an approximate one.
_JOINT_PARAMETERS, _JOINT_LOGITS = 128, 16
# Separated data use up every step, so the careful route should not be kept waiting.
_EXACT_STEPS, _INEXACT_STEPS = 60, 400


def solve_large(problem: Problem, rows: Dense, start: Theta) -> Outcome:
    n, (d, k) = problem.num_rows, problem.shape
    joint = d * k <= _JOINT_PARAMETERS and k <= _JOINT_LOGITS
    if k == 1 and problem.init is None and n // 64 >= 40 * d:
        start = _warm_start(problem, _sample(problem, rows, n // 64), start)

    is_exact, is_sampled = k == 1 or joint, _sample_size(problem) > 0
    # About how many steps cost as much as a Hessian that is taken from all the rows.
    least = 0 if is_sampled else d * (n + d) // (50 * n * k)
    advance = partial(lbfgs, least=least, together=is_exact and is_sampled)
    method = Method(advance, Survey("once", joint), problem.intercept, is_exact)
    limit = problem.limit((_EXACT_STEPS if is_exact else _INEXACT_STEPS) + 4 * least)
    objective = Objective(rows.cached(), problem.ridge, problem.family)
    return iterate(
        method, objective, before_start(start), problem.tol, limit, _guide(problem, rows)
    )


def solve_matrix_free(problem: Problem, rows: Dense, start: Theta) -> Outcome:
    """The same with no Hessian at all, but for its diagonal."""
    survey = Survey("diagonally", False, problem.intercept)
    method = Method(lbfgs, survey, problem.intercept, is_exact=False)
    objective = Objective(rows.cached(), problem.ridge, problem.family)
    limit = problem.limit(_INEXACT_STEPS)
    outcome = iterate(method, objective, before_start(start), problem.tol, limit)
    if len(start) > MAX_HESSIAN_SIZE:
        return outcome
    # Derivatives take their metric from either route, and the careful one's is then a matrix.
    return outcome.with_metric(outcome.geometry.metric.as_matrix())


def _sample_size(problem: Problem) -> int:
    """How many rows to take the curvature from, or 0 if a sample would save too little."""
    n, (d, _) = problem.num_rows, problem.shape
    size = -(-max(n // 16, 25 * d, 2000) // HESSIAN_RUN) * HESSIAN_RUN
    return size if n >= 2 * size else 0


def _guide(problem: Problem, rows: Dense) -> Guide | None:
    """Cheaper rows to take the curvature from. They only steer, so fast float32 is enough."""
    n, (d, _) = problem.num_rows, problem.shape
    if n * d <= UNSAMPLED_ENTRIES:
        return None
    if size := _sample_size(problem):
        return Guide(_sample(problem, rows, size), size / n)
    return Guide(replace(rows, single=True), 1.0) if rows.X.dtype == jnp.float64 else None


def _sample(problem: Problem, rows: Dense, size: int) -> Block:
    sample = replace(rows, single=True).sample(size)
    return sample._replace(weights=sample.weights * (problem.num_rows / size))


def _warm_start(problem: Problem, sample: Block, null: Theta) -> Theta:
    """The sample's own optimum, if it improves on the null model by more than chance would."""
    start, tol, limit = null.astype(jnp.float32), jnp.float32(0.9), jnp.int32(10)
    objective = Objective(sample, problem.ridge.astype(jnp.float32), problem.family)
    outcome = bare_newton(objective, start, tol, limit, problem.intercept, from_null=True)
    gain = objective.evaluate(start).loss - outcome.loss
    is_useful = (
        outcome.geometry.trusted & (outcome.steps < limit) & (gain * len(sample.y) > 2 * null.size)
    )
    return jnp.where(is_useful, outcome.theta.astype(null.dtype), null)
