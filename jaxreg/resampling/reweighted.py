"""Refitting a problem with one logit for other weights on its rows, from its own optimum."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxreg.backend.xp import matmul
from jaxreg.design.sums import gram
from jaxreg.errors import Status
from jaxreg.maths.families import Family
from jaxreg.precision import epsilon, in_precision
from jaxreg.resampling.nearby import (
    Member,
    PerRow,
    Progress,
    Shared,
    newton_steps,
    plain_steps,
)
from jaxreg.solvers.convergence import MAX_MOVE, estimate_error
from jaxreg.solvers.hessian import HessianApproximation
from jaxreg.solvers.objective import Objective, Point, dot
from jaxreg.solvers.preconditioner import Curvature
from jaxreg.solvers.problem import Outcome, Problem, Solution, Theta
from jaxreg.solvers.standardisation import Standardisation, standardise_rows

_PLAIN_STEPS, _EXACT_STEPS = 3, 4


class Base(NamedTuple):
    """What every refit starts from."""

    scaling: Standardisation
    theta: Theta
    curvature: Curvature
    shared: Shared
    rough: Shared
    weights: PerRow
    ridge: Float[Array, " d"]
    # The most that a step of length 1 can move a logit, where that changes the curvature.
    reach: Float[Array, ""]
    tol: Float[Array, ""]


class _Finish(NamedTuple):
    progress: Progress
    loss: Float[Array, ""]
    converged: Bool[Array, ""]


def survey_base(problem: Problem) -> Base:
    """Whiten a problem whose values are valid, and whose `init` is its optimum."""
    assert problem.init is not None
    scaling, rows = standardise_rows(problem)
    block, theta = rows.whole(), scaling.from_user(problem.init)
    hessian, objective = (
        HessianApproximation("once", joint=False),
        Objective(block, problem.ridge, problem.family),
    )
    curvature = hessian.measure(objective, theta, hessian.blank(theta))
    shared = Shared.around(block, block.logits(theta)[:, 0], curvature.preconditioner.features)
    reach = jnp.linalg.norm(shared.columns, axis=0).max() * (
        not problem.family.has_constant_curvature
    )
    # Only float32 Hessians are taken.
    rough, shared = in_precision(jnp.float32, shared), shared._replace(pairs=shared.pairs[:, :0])
    return Base(
        scaling, theta, curvature, shared, rough, block.weights, problem.ridge, reach, problem.tol
    )


def refit(base: Base, factors: PerRow, family: Family, intercept: bool) -> Solution:
    """The fit with the weights multiplied by `factors`. Only the status `OK` means anything."""
    basis = base.curvature.preconditioner.features
    weights = factors * base.weights
    # The weights no longer sum to 1, so the penalty follows them.
    total = weights.sum()
    penalty = total * gram(basis, base.ridge), total * matmul(base.ridge * base.theta[:, 0], basis)
    member = Member(base.shared, None, weights, *penalty)

    rough = in_precision(jnp.float32, member._replace(shared=base.rough))
    near, _ = plain_steps(
        rough, family, 1 if family.has_constant_curvature else _PLAIN_STEPS, accuracy=0
    )
    near = newton_steps(rough, family, near, jnp.array(True), MAX_MOVE / 2 / base.reach)
    near = in_precision(basis.dtype, near)
    end, loss, converged = _finish(base, member, total, near, family, intercept)

    theta = base.scaling.to_user(base.theta + matmul(end.shift, basis.T)[:, None])
    outcome = Outcome(theta, loss, end.steps, converged, jnp.zeros_like(theta), base.curvature)
    certain = converged & base.curvature.trusted & jnp.isfinite(theta).all()
    status = jnp.where(certain, Status.OK, Status.NOT_CONVERGED)
    return leave(base.scaling, outcome, status, aliased=jnp.zeros(len(basis), bool))


def _finish(
    base: Base, member: Member, total: Array, near: Progress, family: Family, intercept: bool
) -> _Finish:
    """Steps on exact gradients with the last Hessian, until the convergence test is met."""
    basis, deviations = base.curvature.preconditioner.features, base.curvature.deviations
    curvature = base.curvature._replace(deviations=deviations * jnp.sqrt(near.inflation))
    rounding = 1000 * epsilon(base.rough.y) * near.inflation

    def improve(state: _Finish) -> _Finish:
        shift, weights = state.progress.shift, member.weights
        losses, slopes = family.loss_and_gradient(member.logits(shift)[None], base.shared.y)
        slopes = weights * slopes[0]
        gradient = member.gradient(slopes, shift)
        step = -(near.inverse * gradient[None]).sum(1)
        after = state.progress.after(step)

        theta = base.theta + matmul(shift, basis.T)[:, None]
        loss = ((weights * losses).sum() + (gradient * step).sum() / 2) / total
        loss = jnp.maximum(loss + dot(base.ridge, theta**2) / 2, 0)
        point = Point(theta, loss, jnp.zeros_like(theta), jnp.linalg.norm(slopes))
        # The step was exact but for the curvature's change since it was measured, and its rounding.
        move = base.reach * after.travelled
        undone = (move + rounding) * jnp.linalg.norm(step) * curvature.deviations[:, None]
        error = estimate_error(curvature, point, undone, intercept)
        return _Finish(after, loss, (move <= MAX_MOVE) & error.is_within(base.tol))

    def unfinished(state: _Finish) -> Array:
        can_go_on = (base.reach * state.progress.travelled <= MAX_MOVE) & near.is_firm
        return ~state.converged & can_go_on & (state.progress.steps < near.steps + _EXACT_STEPS)

    return lax.while_loop(unfinished, improve, _Finish(near, 0 * total, jnp.array(False)))
