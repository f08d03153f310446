"""The quick route, which assumes well-behaved data.

It certifies an optimum or gives up. Saying what is wrong is left to the careful route.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxreg.design.block import Block
from jaxreg.design.compressed import Compressed
from jaxreg.design.dense import Dense
from jaxreg.design.sums import HESSIAN_RUN
from jaxreg.errors import Status
from jaxreg.precision import epsilon
from jaxreg.solvers.accuracy import spreads
from jaxreg.solvers.broad import solve_broad
from jaxreg.solvers.frame import Frame, enter, leave, null_model
from jaxreg.solvers.iterate import Guide, Method, iterate
from jaxreg.solvers.lasso.route import solve_lasso
from jaxreg.solvers.least_squares import least_squares
from jaxreg.solvers.metric import MAX_HESSIAN_SIZE, Geometry
from jaxreg.solvers.newton import bare_newton
from jaxreg.solvers.objective import Objective
from jaxreg.solvers.problem import Outcome, Problem, Solution, Theta
from jaxreg.solvers.steps import before_start, lbfgs
from jaxreg.solvers.survey import Survey
from jaxreg.solvers.whitening import rank_cutoff

# Up to this many parameters, a new Hessian at every step costs less than the steps that it saves.
_NEWTON_PARAMETERS, _NEWTON_LOGITS = 64, 5
# Up to this many, the exact softmax Hessian costs less than probing an approximate one.
_JOINT_PARAMETERS, _JOINT_LOGITS = 128, 16
# Below this many entries of X, a sample of the rows saves nothing.
_UNSAMPLED_ENTRIES = 200_000
# Whitening by rows pays from this many columns and entries. It copies X, which limits the entries.
_BROAD_COLUMNS, _BROAD_ENTRIES = 256, range(20_001, 2**24)


@jax.jit
def quick(problem: Problem) -> Solution:
    """Newton's method on small problems. On large ones, L-BFGS whitened by a sample's Hessian."""
    n, (d, k) = problem.num_rows, problem.shape
    frame, rows, start = set_out(problem)

    if problem.l1 is not None:
        outcome = solve_lasso(problem, frame, rows.cached(), start)
    elif _is_broad(problem):
        frame, outcome = solve_broad(problem, frame, rows, start)
        outcome = outcome._replace(theta=frame.outward(outcome.theta))
    elif problem.family.quadratic and not problem.is_matrix_free:
        outcome = least_squares(problem, frame, rows)
    else:
        is_small = (
            k <= _NEWTON_LOGITS and d * k <= _NEWTON_PARAMETERS and n * d <= _UNSAMPLED_ENTRIES
        )
        outcome = (_small if is_small else _large)(problem, rows, start)
        outcome = outcome._replace(theta=frame.outward(outcome.theta))
    return certify(problem, frame, outcome)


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
        certain &= (
            problem.is_penalised | _has_curvature(outcome.geometry, problem.intercept)
        ).all()
    status = jnp.where(outcome.converged & certain, Status.OK, Status.NOT_CONVERGED)
    return leave(frame, outcome, status, aliased=jnp.zeros(len(outcome.theta), bool))


def _small(problem: Problem, rows: Dense, start: Theta) -> Outcome:
    objective = Objective(rows.whole(), problem.ridge, problem.family)
    limit, from_null = problem.limit(15 if start.shape[1] == 1 else 25), problem.init is None
    return bare_newton(objective, start, problem.tol, limit, problem.intercept, from_null)


def _large(problem: Problem, rows: Dense, start: Theta) -> Outcome:
    n, (d, k) = problem.num_rows, problem.shape
    objective = Objective(rows.cached(), problem.ridge, problem.family)
    joint = d * k <= _JOINT_PARAMETERS and k <= _JOINT_LOGITS
    survey = Survey("diagonally", False, problem.intercept)
    survey = survey if problem.is_matrix_free else Survey("once", joint)
    is_exact = survey.features == "once" and (k == 1 or survey.joint)
    guide = _guide(problem, rows) if survey.features == "once" else None
    if is_exact and k == 1 and problem.init is None and n // 64 >= 40 * d:
        start = _warm_start(problem, _sample(problem, rows, n // 64), start)

    least = _steps_per_hessian(problem)
    method = Method(partial(lbfgs, least=least), survey, problem.intercept, is_exact)
    # Separated data use up every step, so the careful route should not be kept waiting.
    limit = problem.limit((60 if is_exact else 400) + 4 * least)
    outcome = iterate(method, objective, before_start(start), problem.tol, limit, guide)
    return _like_the_careful_route(outcome)


def _is_broad(problem: Problem) -> bool:
    """Whether a dense X has so few rows that a matrix of their size beats the Hessian."""
    n, (d, k) = problem.num_rows, problem.shape
    is_dense = not isinstance(problem.X, Compressed)
    return is_dense and k == 1 and d > max(2 * n, _BROAD_COLUMNS) and n * d in _BROAD_ENTRIES


def _like_the_careful_route(outcome: Outcome) -> Outcome:
    """Either route's metric may be the solution's, and that one's is a matrix if there is room."""
    metric = outcome.geometry.metric
    if metric.features.ndim == 2 or len(metric.features) > MAX_HESSIAN_SIZE:
        return outcome
    return outcome._replace(geometry=outcome.geometry._replace(metric=metric.as_matrix()))


def _steps_per_hessian(problem: Problem) -> int:
    """About how many steps cost as much as a Hessian that is taken from all the rows."""
    n, (d, k) = problem.num_rows, problem.shape
    if problem.is_matrix_free or _sample_size(problem):
        return 0
    return d * (n + d) // (50 * n * k)


def _sample_size(problem: Problem) -> int:
    """How many rows to take the curvature from, or 0 if a sample would save too little."""
    n, (d, _) = problem.num_rows, problem.shape
    size = -(-max(n // 16, 25 * d, 2000) // HESSIAN_RUN) * HESSIAN_RUN
    return size if n >= 2 * size else 0


def _guide(problem: Problem, rows: Dense) -> Guide | None:
    """Cheaper rows to take the curvature from. They only steer, so fast float32 is enough."""
    n, (d, _) = problem.num_rows, problem.shape
    if n * d <= _UNSAMPLED_ENTRIES:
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


def _is_clear_of_rounding(problem: Problem, frame: Frame, outcome: Outcome) -> Array | bool:
    """Centring hides a column that varies only in its last digits, which counts as aliased."""
    if frame.centre is None:
        return True
    rounding = rank_cutoff(frame.centre) * frame.centre * outcome.geometry.deviations[1:]
    return outcome.geometry.curvature * jnp.where(problem.is_penalised, 0, rounding**2).sum() < 0.01


def _has_curvature(geometry: Geometry, intercept: bool) -> Bool[Array, " p"]:
    """A column that separates the classes can lose its curvature to rounding, and look idle."""
    squares, eps = geometry.mean_square, epsilon(geometry.mean_square)
    least = 100 * eps * squares + float(np.finfo(squares.dtype).tiny) / eps**2
    return jnp.greater(spreads(geometry, intercept) ** 2, least)[int(intercept) :]
