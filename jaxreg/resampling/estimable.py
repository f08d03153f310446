"""The parameters that a resample still determines, when it loses a column or is separated."""

from dataclasses import replace
from functools import partial

import jax
from jaxtyping import Array, Bool, Float

from jaxreg.backend import xp
from jaxreg.backend.control import YES, count, placeholder, when, while_loop
from jaxreg.backend.xp import matmul
from jaxreg.design.block import Block
from jaxreg.design.dense import Dense
from jaxreg.errors import Status
from jaxreg.maths.failures import nan_if_failed
from jaxreg.precision import epsilon
from jaxreg.solvers.fallback import solve_safeguarded
from jaxreg.solvers.implicit import solve_differentiably
from jaxreg.solvers.plan import MAX_HESSIAN_SIZE
from jaxreg.solvers.problem import Problem, Solution
from jaxreg.solvers.separation import margins_along
from jaxreg.solvers.standardisation import Standardisation, power_of_two, rescale, standardise_rows
from jaxreg.solvers.whitening import whiten_fully

# A margin above this share of the largest is no rounding. Smaller ones wait for the next round.
_CLEAR_MARGIN = 1e-3


def solve_estimable(
    was_aliased: Bool[Array, " d"], differentiably: bool, problem: Problem
) -> Solution:
    """A resample's fit, with NaN for each parameter that it leaves open, and then a failed status.

    `was_aliased` and the problem's `init` are those of the fit to all the rows.
    """
    plain = xp.stop_gradient(problem)
    kept, solution = _without_separated_rows(plain)
    if differentiably:
        solution = solve_differentiably(_keeping(problem, kept))
    old = was_aliased & xp.all(plain.init == 0, axis=1)
    new = solution.aliased & ~old
    lost = when(new.any(), lambda: _undetermined(_keeping(plain, kept), solution.aliased, new), new)

    ok = solution.status == Status.OK.value
    status = xp.where(ok & lost.any(), count(Status.INVALID_INPUT), solution.status)
    status = xp.where(kept.all(), status, count(Status.SEPARATED))
    theta = nan_if_failed(solution.theta, ok & ~lost[:, None])
    loss = nan_if_failed(solution.loss, status == Status.OK.value)
    return solution._replace(theta=theta, loss=loss, status=status)


def _keeping(problem: Problem, kept: Bool[Array, " n"]) -> Problem:
    """The problem on these rows. A penalty is added to their mean loss, so it grows as they go."""
    assert problem.weights is not None
    weights = xp.where(kept, problem.weights, 0)
    l1, l2 = jax.tree.map(
        lambda penalty: penalty * (problem.total_weight / weights.sum()), (problem.l1, problem.l2)
    )
    return replace(problem, weights=weights, l1=l1, l2=l2)


def _without_separated_rows(problem: Problem) -> tuple[Bool[Array, " n"], Solution]:
    """As some coefficients diverge, the rows that they fit cease to count towards the others."""

    def fit(state: tuple[Array, Array, Solution]) -> tuple[Array, Array, Solution]:
        solution = solve_safeguarded(rest := _keeping(problem, state[1]))
        separated = xp.zeros_like(state[1])
        # A group cannot lose some of its rows, so its separated fit determines nothing.
        if problem.family.can_separate and not problem.family.is_grouped:
            find = partial(_separated, rest, solution.separating)
            separated = when((solution.separating != 0).any(), find, separated)
        return separated.any(), state[1] & ~separated, solution

    start = YES, xp.ones(problem.num_rows, problem.y, bool), placeholder(solve_safeguarded, problem)
    return while_loop(lambda state: state[0], fit, start)[1:]


def _scaled(problem: Problem) -> tuple[Standardisation, Dense]:
    scaling, rows = standardise_rows(problem)
    return rescale(scaling, rows, 1 / power_of_two(rows.reduce(lambda b: b.extents(), xp.maximum)))


def _separated(problem: Problem, separating: Float[Array, "d K"]) -> Bool[Array, " n"]:
    """The rows with weight whose loss falls along a `Solution.separating`."""
    scaling, rows = _scaled(problem)
    mean, square = rows.reduce(lambda block: block.moments(block.weights))
    spreads = xp.sqrt(xp.maximum(square - mean**2, 1e-6 * square))[:, None]
    direction = scaling.step_to_user(xp.where(separating == 0, 0, separating / spreads))

    # These rows are never made dense.
    scaling, rows = standardise_rows(problem, matrix_free=True)
    margins = margins_along(scaling.step_from_user(direction), problem.family, rows.whole())
    margins = xp.where(rows.weights > 0, margins.max(1), 0)
    return margins > _CLEAR_MARGIN * margins.max()


def _undetermined(
    problem: Problem, aliased: Bool[Array, " d"], new: Bool[Array, " d"]
) -> Bool[Array, " d"]:
    """The `new` aliased columns and those that they repeat, whose coefficients change meaning."""
    if len(new) > MAX_HESSIAN_SIZE:  # So wide a problem aliases only columns of zeros.
        return new
    scaling, rows = _scaled(problem)
    is_idle, like = aliased | problem.per_row_of_theta(problem.is_penalised, False), scaling.factor
    # One regression finds them all, as irregular multiples of the new columns cannot cancel.
    mixture = xp.where(new, 2 + xp.cos(xp.arange(len(new), like)), 0)[:, None]
    others = rescale(scaling, rows, xp.where(is_idle, 0, scaling.factor))[1]
    ridge, identity = is_idle.astype(like.dtype), xp.eye(len(new), like)
    basis = whiten_fully(others, lambda block: block.weights, ridge, identity).basis
    basis = xp.where(is_idle[:, None], 0, basis)

    def project(block: Block) -> Array:
        return block.in_basis(basis).transposed_times(block.weights[:, None] * block.times(mixture))

    null, tolerance = mixture - matmul(basis, rows.reduce(project)), epsilon(mixture) ** 0.5
    null = xp.where(xp.abs(null) > tolerance, null, 0)
    # The intercept is spared where the columns' centres cancel.
    apart = scaling._replace(centre=jax.tree.map(lambda centre: -xp.abs(centre), scaling.centre))
    terms = apart.step_to_user(xp.abs(null))
    return xp.greater(xp.abs(scaling.step_to_user(null)), tolerance * terms)[:, 0]
