"""Refitting a problem for other weights on its rows, from its own optimum."""

from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.backend.control import YES, count, in_lockstep, vectorised
from jaxreg.backend.xp import matmul
from jaxreg.design.sums import gram
from jaxreg.errors import Status
from jaxreg.precision import epsilon, in_precision
from jaxreg.solvers.convergence import MAX_MOVE, Error, estimate_error, verdict
from jaxreg.solvers.fast import certify
from jaxreg.solvers.hessian import HessianApproximation
from jaxreg.solvers.objective import Objective, Point
from jaxreg.solvers.preconditioner import Curvature
from jaxreg.solvers.problem import Outcome, Problem
from jaxreg.solvers.standardisation import Standardisation, standardise_rows
from jaxreg.solvers.warm_start.batch import (
    Flags,
    Members,
    Numbers,
    PerRow,
    Progress,
    Vectors,
    WhitenedRows,
    gradient_steps,
    lengths,
    newton_steps,
    times,
)

_GRADIENT_STEPS, _EXACT_STEPS = 3, 4


class WarmStart(NamedTuple):
    """The known fit, in the solver's coordinates."""

    scaling: Standardisation
    theta: Float[Array, " d"]
    curvature: Curvature
    plain_spreads: Float[Array, " d"] | None
    exact: WhitenedRows
    rough: WhitenedRows
    weights: Float[Array, " n"]
    ridge: Float[Array, " d"]
    # The most that a step of length 1 can move a logit, where that changes the curvature.
    reach: Float[Array, ""]
    tol: Float[Array, ""]

    def at(self, shift: Vectors) -> Vectors:
        return self.theta[None] + matmul(shift, self.curvature.preconditioner.features.T)


class Refits(NamedTuple):
    """In the user's units. Those that have not converged mean nothing."""

    theta: Float[Array, "b d"]
    loss: Numbers
    steps: Int[Array, " b"]
    converged: Bool[Array, " b"]


class _Finish(NamedTuple):
    progress: Progress
    loss: Numbers
    at_rest: Flags
    converged: Flags


def warm_start(problem: Problem) -> WarmStart:
    """Whiten a problem whose `init` is its optimum."""
    assert problem.init is not None
    (scaling, rows), family = standardise_rows(problem), problem.family
    block, theta = rows.whole(), scaling.from_user(problem.init)
    objective, hessian = (
        Objective(block, problem.ridge, family),
        HessianApproximation("once", False),
    )
    curvature = hessian.measure(objective, theta, hessian.blank(theta))
    outcome = Outcome(problem.init, xp.zeros((), theta), count(0), curvature.trusted, curvature)
    is_regular = certify(problem, scaling, outcome).status == Status.OK.value
    basis = curvature.preconditioner.features
    exact = WhitenedRows.of(block, block.logits(theta)[:, 0], basis, family)
    return WarmStart(
        scaling=scaling,
        theta=theta[:, 0],
        curvature=curvature._replace(trusted=is_regular),
        plain_spreads=objective.plain_spreads(),
        exact=exact,
        rough=exact.with_pairs(np.dtype(np.float32)),
        weights=block.weights,
        ridge=problem.ridge,
        reach=lengths(exact.rows).max() * int(not family.has_constant_curvature),
        tol=problem.tol,
    )


def refit(start: WarmStart, factors: PerRow, intercept: bool) -> Refits:
    """A fit for each row of `factors`, which multiply the weights."""
    basis, weights = start.curvature.preconditioner.features, factors * start.weights[None]
    # The weights no longer sum to 1, so the penalty follows them.
    total = weights.sum(1)
    ridge = total[:, None, None] * gram(basis, start.ridge)[None]
    ridge_gradient = total[:, None] * matmul(start.ridge * start.theta, basis)[None]
    members = Members(weights, None, ridge, ridge_gradient)

    rough = in_precision(np.float32, members)
    limit = 1 if start.exact.family.has_constant_curvature else _GRADIENT_STEPS
    near, _ = gradient_steps(start.rough, rough, limit, xp.zeros(len(total), rough.weights))
    near = newton_steps(start.rough, rough, near, YES, MAX_MOVE / 2 / start.reach)
    near = in_precision(basis.dtype, near)

    def unfinished(state: _Finish) -> Flags:
        can_go_on = (start.reach * state.progress.travelled <= MAX_MOVE) & near.is_well_conditioned
        return ~state.at_rest & can_go_on & (state.progress.steps < near.steps + _EXACT_STEPS)

    no = xp.zeros(len(total), total, bool)
    step = partial(_exact_step, start, intercept)
    end = in_lockstep(unfinished, step, (members, total), _Finish(near, 0 * total, no, no))
    theta = start.scaling.to_user(start.at(end.progress.shift).T).T
    converged = end.converged & xp.isfinite(theta).all(1)
    return Refits(theta, end.loss * start.scaling.unit**2, end.progress.steps, converged)


def _exact_step(
    start: WarmStart, intercept: bool, given: tuple[Members, Numbers], state: _Finish
) -> _Finish:
    """A step on the exact gradient with the last Hessian, and the verdict on where it ends."""
    (members, total), before, shared = given, state.progress, start.exact
    z, theta = members.logits(shared, before.shift), start.at(before.shift)
    slopes = shared.family.derivatives(z, shared.y)[0]
    gradient = members.gradient(shared, slopes, before.shift)
    step = -times(before.inverse, gradient)
    after = before.after(step)

    losses = members.weights * shared.family.loss(z, shared.y)
    # Within a sum, the compiler would work out the losses at half the speed.
    loss = matmul(losses, xp.ones(z.shape[1], z)) + (gradient * step).sum(1) / 2
    loss = xp.maximum(loss / total + matmul(theta**2, start.ridge) / 2, 0)
    # The step was exact but for the curvature's change since it was measured, and its rounding.
    move = start.reach * after.travelled
    share = move + 1000 * epsilon(start.rough.y) * before.inflation
    deviations = xp.sqrt(before.inflation)[:, None] * start.curvature.deviations[None]
    undone = ((share * lengths(step))[:, None] * deviations)[..., None]
    point = Point(theta[..., None], loss, gradient[..., None], lengths(members.weights * slopes))

    def error(deviations: Array, point: Point, undone: Array) -> Error:
        curvature = start.curvature._replace(deviations=deviations)
        return estimate_error(curvature, point, undone, intercept, start.plain_spreads)

    errors = vectorised(error)(deviations, point, undone)
    return _Finish(after, loss, *verdict(errors, start.tol, start.curvature.trusted, move))
