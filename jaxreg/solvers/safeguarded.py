"""The safeguarded method, which assumes nothing and says what is wrong."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool

from jaxreg.backend import xp
from jaxreg.backend.control import YES, count, select, when
from jaxreg.backend.programs import traced_once
from jaxreg.design.dense import Dense
from jaxreg.errors import Status
from jaxreg.precision import epsilon
from jaxreg.solvers.hessian import HessianApproximation
from jaxreg.solvers.iterate import Method, iterate
from jaxreg.solvers.lasso.solve import solve_lasso
from jaxreg.solvers.objective import Firth, Objective
from jaxreg.solvers.optimizers import follow
from jaxreg.solvers.plan import MAX_HESSIAN_SIZE
from jaxreg.solvers.problem import Outcome, Problem, Solution, Theta
from jaxreg.solvers.refinement import refine
from jaxreg.solvers.standardisation import (
    Standardisation,
    aliased_columns,
    as_solution,
    column_extents,
    null_model,
    power_of_two,
    rescale,
    standardise_rows,
)
from jaxreg.solvers.steps import before_start, lbfgs, newton
from jaxreg.solvers.whitening import rank_cutoff

OK, SEPARATED, NOT_CONVERGED, INVALID_INPUT, _ = map(count, Status)


class _Columns(NamedTuple):
    factor: Array
    aliased: Bool[Array, " d"]
    finite: Bool[Array, ""]
    rank_is_certain: Bool[Array, ""]


@traced_once
def safeguarded(problem: Problem) -> Solution:
    return _smooth(problem) if problem.l1 is None else _with_lasso(problem)


def _with_lasso(problem: Problem) -> Solution:
    """Only columns free of the L1 penalty can be aliased or separate, so fit those alone first."""
    family, is_shrunk = problem.family.in_directions(reduced=True), problem.lasso > 0
    base = _smooth(replace(problem, l1=None, init=None, family=family), left_out=is_shrunk)
    status = xp.where(problem.is_valid(), base.status, INVALID_INPUT)
    can_run, aliased = (status == OK) & is_shrunk.any(), base.aliased & ~is_shrunk

    scaling, rows = standardise_rows(problem, problem.plan.is_matrix_free)
    rows = replace(rows, workspace=4 * (problem.shape[1] - 1))
    scaling, rows = rescale(scaling, rows, xp.where(aliased, 0, _factors(problem, rows)[0]))
    start = family.expand(base.theta)
    outcome = solve_lasso(problem, scaling, rows.cached(), scaling.from_user(start), can_run)
    own = as_solution(problem, scaling, outcome, aliased)
    base = base._replace(
        theta=start, status=status, aliased=aliased, preconditioner=own.preconditioner
    )
    return select(can_run, own, base)


def _smooth(problem: Problem, left_out: Array | bool = False) -> Solution:
    """Check every value, settle the rank, then take exact Newton steps and watch for separation."""
    (d, k), is_joint = problem.shape, problem.plan.is_joint_if_safeguarded
    has_hessian = d <= MAX_HESSIAN_SIZE
    hessian = HessianApproximation(
        "fully" if has_hessian else "diagonally", is_joint, problem.intercept
    )

    scaling, rows = standardise_rows(problem)
    rows = replace(rows, workspace=k * k if is_joint else 4 * k)
    columns = _examine_columns(problem, scaling, rows, left_out)
    scaling, rows = rescale(scaling, rows, columns.factor)
    # An aliased column now reads as zeros, and a ridge holds its coefficient at zero.
    ridge = xp.where(columns.aliased, 1, problem.ridge * scaling.factor * scaling.factor)
    objective = Objective(rows.cached(), ridge, problem.family)

    valid, null = problem.is_valid() & columns.finite, null_model(problem, rows)
    lacks_class = ~xp.isfinite(null).all() & (not problem.firth)
    null = xp.where(xp.isfinite(null), null, 0)
    can_run = valid & columns.rank_is_certain & ~lacks_class

    separated = lacks_class
    if problem.family.has_constant_curvature and has_hessian and problem.optimizer is None:
        curvature = hessian.measure(objective, null, hessian.blank(null))
        outcome = refine(problem, scaling, rows, ridge, curvature, problem.limit(50, can_run))
    else:
        spreads = objective.plain_spreads()
        if has_hessian and ridge.dtype == np.float32 and not (problem.firth or problem.optimizer):
            raw = replace(rows, centre=None).cached()
            objective = replace(objective, uncentred=(raw, scaling.scaled_centre))
        outcome = _descend(problem, scaling, objective, hessian, spreads, null, can_run)
        assert outcome.separating is not None
        separating = outcome.separating * (1 if spreads is None else spreads[:, None])
        outcome = outcome._replace(theta=scaling.to_user(outcome.theta), separating=separating)
        separated |= (separating != 0).any()

    failure = xp.where(valid, xp.where(separated, SEPARATED, NOT_CONVERGED), INVALID_INPUT)
    outcome = outcome._replace(converged=can_run & outcome.converged & ~separated)
    return as_solution(problem, scaling, outcome, columns.aliased & valid, failure)


def _factors(problem: Problem, rows: Dense) -> tuple[Array, Array]:
    """Factors that scale the columns to about 1, and the columns' largest magnitudes."""
    extents = column_extents(rows)
    return 1 / power_of_two(xp.maximum(extents, xp.sqrt(problem.ridge))), extents


def _examine_columns(
    problem: Problem, scaling: Standardisation, rows: Dense, left_out: Array | bool
) -> _Columns:
    """Scale the columns, with factors of 0 for those that are aliased or `left_out`."""
    factor, extents = _factors(problem, rows)
    # A penalty gives any column a unique coefficient, so only the others can be aliased.
    is_free = (problem.ridge == 0) & xp.logical_not(left_out)
    aliased, certain = extents == 0, YES
    if len(factor) <= MAX_HESSIAN_SIZE and not problem.is_ridged:
        free, is_refined = xp.where(is_free, factor, 0), problem.family.has_constant_curvature
        aliased, certain = aliased_columns(scaling, rows, free, is_refined)
        if factor.dtype == np.float32:
            certain &= ~(aliased & _is_lost_in_rounding(scaling, rows, free)).any()
    aliased = (aliased & is_free) | left_out
    return _Columns(xp.where(aliased, 0, factor), aliased, xp.isfinite(extents).all(), certain)


def _is_lost_in_rounding(scaling: Standardisation, rows: Dense, factor: Array) -> Array:
    """Which columns vary, but in their last digits alone, as timestamps do in float32."""
    if scaling.centre is None:
        return xp.zeros_like(factor, bool)
    mean, square = rescale(scaling, rows, factor)[1].reduce(
        lambda block: block.moments((block.weights > 0).astype(factor.dtype))
    )
    mean, square = mean / square[0], square / square[0]
    rounding = 2 * rank_cutoff(factor) * xp.prepend(0, scaling.centre) * factor
    variance = square - mean**2
    return xp.logical_and(variance > epsilon(square) ** 0.5 * square, variance < rounding**2)


def _descend(
    problem: Problem,
    scaling: Standardisation,
    objective: Objective,
    hessian: HessianApproximation,
    spreads: Array | None,
    null: Theta,
    can_run: Bool[Array, ""],
) -> Outcome:
    """Minimise with the default steps, or with the user's optimizer."""
    init = scaling.start(problem.init, null)
    is_exact = hessian.features == "fully" and (null.shape[1] == 1 or hessian.is_joint)
    is_exact &= not problem.firth
    method = Method(
        advance=newton if is_exact else lbfgs,
        hessian=hessian,
        intercept=problem.intercept,
        is_exact=is_exact,
        spreads=spreads,
        seeks_separation=problem.family.can_separate and not (problem.firth or problem.is_ridged),
    )
    if problem.firth or problem.optimizer is not None:
        preconditioner = hessian.measure(objective, null, hessian.blank(null)).preconditioner
    if problem.firth:
        firth = Firth(0.5 / problem.total_weight, preconditioner.features, scaling.factor)
        objective = replace(objective, firth=firth)

    def by_default(start: Theta, limit: Array) -> Outcome:
        return iterate(method, objective, before_start(start), problem.tol, limit)

    default_limit = 200 if is_exact else 5000
    if problem.optimizer is None:
        if problem.init is not None:
            is_better = objective.evaluate(init).loss <= objective.evaluate(null).loss
            null = xp.where(is_better, init, null)
        return by_default(null, problem.limit(default_limit, can_run))

    advance, start = follow(problem.optimizer, objective, preconditioner, init)
    own, limit = replace(method, advance=advance, finishes=False), problem.limit(10_000, can_run)
    outcome = iterate(own, objective, start, problem.tol, limit)
    if not method.seeks_separation:
        return outcome
    # A slow optimizer runs out of steps long before separation shows. Newton's method can tell.
    separating = when(
        can_run & ~outcome.converged,
        lambda: by_default(null, count(default_limit)).separating,
        outcome.separating,
    )
    return outcome._replace(separating=separating)
