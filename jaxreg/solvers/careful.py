"""The careful route, which assumes nothing and says what is wrong."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxreg.design.batching import select, when
from jaxreg.design.dense import Dense
from jaxreg.errors import Status
from jaxreg.maths.families import Categorical
from jaxreg.solvers.frame import (
    Frame,
    aliased_columns,
    column_extents,
    enter,
    leave,
    null_model,
    power_of_two,
    rescale,
)
from jaxreg.solvers.iterate import Method, iterate
from jaxreg.solvers.lasso.route import solve_lasso
from jaxreg.solvers.metric import MAX_HESSIAN_SIZE
from jaxreg.solvers.objective import Firth, Objective
from jaxreg.solvers.optimizers import follow
from jaxreg.solvers.problem import Outcome, Problem, Solution, Theta
from jaxreg.solvers.refinement import refine
from jaxreg.solvers.steps import before_start, lbfgs, newton
from jaxreg.solvers.survey import Survey

# Past this many operations for one exact softmax Hessian, L-BFGS is the faster way.
_MAX_JOINT_WORK = 1e11


class _Columns(NamedTuple):
    factor: Array
    aliased: Bool[Array, " d"]
    finite: Bool[Array, ""]
    rank_is_certain: Bool[Array, ""]


@jax.jit
def careful(problem: Problem) -> Solution:
    return _smooth(problem) if problem.l1 is None else _with_lasso(problem)


def _with_lasso(problem: Problem) -> Solution:
    """Only columns free of the L1 penalty can be aliased or separate, so fit those alone first."""
    family, is_shrunk = problem.family, problem.lasso > 0
    family = replace(family, reduced=True) if isinstance(family, Categorical) else family
    base = _smooth(replace(problem, l1=None, init=None, family=family), left_out=is_shrunk)
    status = jnp.where(problem.is_valid(), base.status, Status.INVALID_INPUT)
    can_run, aliased = (status == Status.OK) & is_shrunk.any(), base.aliased & ~is_shrunk

    frame, rows = enter(problem, problem.is_matrix_free)
    rows = replace(rows, workspace=4 * (problem.shape[1] - 1))
    frame, rows = rescale(frame, rows, jnp.where(aliased, 0, _scaling(problem, rows)[0]))
    start = family.expand(base.theta)
    outcome = solve_lasso(problem, frame, rows.cached(), frame.inward(start), can_run)
    converged = outcome.converged & jnp.isfinite(outcome.theta).all()
    own = leave(frame, outcome, jnp.where(converged, Status.OK, Status.NOT_CONVERGED), aliased)
    base = base._replace(theta=start, status=status, aliased=aliased, metric=own.metric)
    return select(can_run, own, base)


def _smooth(problem: Problem, left_out: Array | bool = False) -> Solution:
    """Check every value, settle the rank, then take exact Newton steps and watch for separation."""
    n, (d, k) = problem.num_rows, problem.shape
    joint = d * k <= MAX_HESSIAN_SIZE and n * k**2 * (d**2 + 4 * k) <= _MAX_JOINT_WORK
    survey = Survey("fully" if d <= MAX_HESSIAN_SIZE else "diagonally", joint, problem.intercept)

    frame, rows = enter(problem)
    rows = replace(rows, workspace=k * k if joint else 4 * k)
    columns = _examine_columns(problem, frame, rows, left_out)
    frame, rows = rescale(frame, rows, columns.factor)
    # An aliased column now reads as zeros, and a ridge holds its coefficient at zero.
    ridge = jnp.where(columns.aliased, 1, problem.ridge * frame.factor * frame.factor)
    objective = Objective(rows.cached(), ridge, problem.family)

    valid, null = problem.is_valid() & columns.finite, null_model(problem, rows)
    lacks_class = ~jnp.isfinite(null).all() & (not problem.firth)
    null = jnp.where(jnp.isfinite(null), null, 0)
    can_run = valid & columns.rank_is_certain & ~lacks_class

    if problem.family.quadratic and survey.features == "fully" and problem.optimizer is None:
        geometry = survey.measure(objective, null, survey.blank(null))
        outcome = refine(problem, frame, rows, ridge, geometry, problem.limit(50, can_run))
    else:
        spreads = _spreads(objective)
        outcome = _descend(problem, frame, objective, survey, spreads, null, can_run)
        runaway = outcome.runaway * spreads[:, None]
        outcome = outcome._replace(theta=frame.outward(outcome.theta), runaway=runaway)

    separated = lacks_class | (outcome.runaway != 0).any()
    converged = can_run & outcome.converged & jnp.isfinite(outcome.theta).all()
    status = jnp.select(
        [~valid, separated, converged],
        [Status.INVALID_INPUT, Status.SEPARATED, Status.OK],
        Status.NOT_CONVERGED,
    )
    return leave(frame, outcome, status, columns.aliased & valid)


def _scaling(problem: Problem, rows: Dense) -> tuple[Array, Array]:
    """Factors that scale the columns to about 1, and the columns' largest magnitudes."""
    extents = column_extents(rows)
    return 1 / power_of_two(jnp.maximum(extents, jnp.sqrt(problem.ridge))), extents


def _examine_columns(
    problem: Problem, frame: Frame, rows: Dense, left_out: Array | bool
) -> _Columns:
    """Scale the columns, with factors of 0 for those that are aliased or `left_out`."""
    factor, extents = _scaling(problem, rows)
    # A penalty gives any column a unique coefficient, so only the others can be aliased.
    is_free = (problem.ridge == 0) & jnp.logical_not(left_out)
    aliased, certain = extents == 0, jnp.array(True)
    if len(factor) <= MAX_HESSIAN_SIZE:
        free = jnp.where(is_free, factor, 0)
        aliased, certain = aliased_columns(frame, rows, free, problem.family.quadratic)
    aliased = (aliased & is_free) | left_out
    return _Columns(jnp.where(aliased, 0, factor), aliased, jnp.isfinite(extents).all(), certain)


def _spreads(objective: Objective) -> Array:
    """Each column's standard deviation, and a little above 0 for a constant one."""
    mean, square = objective.rows.reduce(lambda block: block.moments(block.weights))
    return jnp.sqrt(jnp.maximum(square - mean**2, 1e-6 * square))


def _descend(
    problem: Problem,
    frame: Frame,
    objective: Objective,
    survey: Survey,
    spreads: Array,
    null: Theta,
    can_run: Bool[Array, ""],
) -> Outcome:
    """Minimise with the default steps, or with the user's optimizer."""
    init = None if problem.init is None else frame.inward(problem.init)
    is_exact = survey.features == "fully" and (null.shape[1] == 1 or survey.joint)
    is_exact &= not problem.firth
    method = Method(
        advance=newton if is_exact else lbfgs,
        survey=survey,
        intercept=problem.intercept,
        is_exact=is_exact,
        spreads=spreads,
        seeks_separation=not (problem.family.quadratic or problem.firth),
    )
    if problem.firth or problem.optimizer is not None:
        metric = survey.measure(objective, null, survey.blank(null)).metric
    if problem.firth:
        objective = replace(
            objective, firth=Firth(0.5 / problem.total_weight, metric.features, frame.factor)
        )

    def by_default(start: Theta, limit: Array) -> Outcome:
        return iterate(method, objective, before_start(start), problem.tol, limit)

    default_limit = 200 if is_exact else 5000
    if problem.optimizer is None:
        if init is not None:
            is_better = objective.evaluate(init).loss <= objective.evaluate(null).loss
            null = jnp.where(is_better, init, null)
        return by_default(null, problem.limit(default_limit, can_run))

    advance, start = follow(problem.optimizer, objective, metric, null if init is None else init)
    own, limit = replace(method, advance=advance, finishes=False), problem.limit(10_000, can_run)
    outcome = iterate(own, objective, start, problem.tol, limit)
    if not method.seeks_separation:
        return outcome
    # A slow optimizer runs out of steps long before separation shows. Newton's method can tell.
    runaway = when(
        can_run & ~outcome.converged,
        lambda: by_default(null, jnp.int32(default_limit)).runaway,
        outcome.runaway,
    )
    return outcome._replace(runaway=runaway)
