"""Derivatives of a solution, through its optimality condition and not through the loop.

At the optimum the gradient g(theta, data) is zero, and stays zero as the data change. So
H @ d(theta) = -(dg / d(data)) @ d(data): one linear solve, whichever solver found the optimum.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jaxtyping import Array, Bool

from jaxreg.backend.control import select
from jaxreg.design.batching import rows_in_use
from jaxreg.design.compressed import Compressed, stored
from jaxreg.design.dense import Reversible, harmless
from jaxreg.design.grouped import reader_for
from jaxreg.design.sparse import centre_for
from jaxreg.errors import Status
from jaxreg.solvers.conjugate import solve_whitened
from jaxreg.solvers.fallback import solve
from jaxreg.solvers.lasso.penalty import centred, pinned
from jaxreg.solvers.lasso.support import support_preconditioner
from jaxreg.solvers.objective import Firth, Objective, Point, dot
from jaxreg.solvers.preconditioner import Preconditioner, Root
from jaxreg.solvers.problem import Problem, Solution, Solver
from jaxreg.solvers.standardisation import Standardisation, harmless_offset, masked, shares

_DATA = ("X", "y", "weights", "offset", "l1", "l2")
_RTOL = {"float32": 5e-5, "float64": 1e-8}


def differentiable(solver: Solver, tangents_of: Callable[..., tuple[Array, Array]]) -> Solver:
    """`solver`, with derivatives of theta and the loss. Those of a failed fit are meaningless."""
    wrapped = jax.custom_jvp(solver)

    @partial(wrapped.defjvp, symbolic_zeros=True)
    def _(primals: tuple[Problem], tangents: tuple[Problem]) -> tuple[Solution, Solution]:
        solution = wrapped(primals[0])
        changes = {name: getattr(tangents[0], name) for name in _DATA}
        changes = {
            name: stored(change)
            for name, change in changes.items()
            if change is not None and not isinstance(stored(change), SymbolicZero)
        }
        tangent = jax.tree.map(partial(zero_from_primal, symbolic_zeros=True), solution)
        if changes:
            d_theta, d_loss = tangents_of(primals[0], solution, changes)
            tangent = tangent._replace(theta=d_theta, loss=d_loss)
        return solution, tangent

    return wrapped


def tangents_at_optimum(
    problem: Problem, solution: Solution, changes: dict[str, Array]
) -> tuple[Array, Array]:
    """How theta and the loss respond to these changes of the problem's data."""
    ok, free = solution.status == Status.OK, ~solution.aliased[:, None]
    setting = _setting(problem, solution, ok)
    scaling = setting.scaling
    preconditioner: Root = setting.preconditioner
    problem = _without_nan(problem, ok)
    theta = jnp.where(ok, scaling.step_from_user(solution.theta), 0)

    if problem.l1 is not None:
        # Zeros stay zero under a small change, and the other entries keep their signs.
        lasso, ridge = lax.stop_gradient((problem.lasso, problem.ridge))
        free &= ((theta != 0) | (lasso == 0)[:, None]) & ~pinned(lasso, ridge, theta.shape[1])
        constant = lax.stop_gradient((_objective(problem, setting, reversible=False), theta))
        preconditioner = support_preconditioner(*constant, free & ok, problem.plan.working_set)

    def evaluate(data: dict[str, Any]) -> Point:
        if "X" in data and isinstance(problem.X, Compressed):
            data = data | {"X": replace(problem.X, values=data["X"])}
        changed = replace(problem, **data)
        point = _objective(changed, setting, reversible=True).evaluate(theta)
        if problem.l1 is None:
            return point
        slope = changed.lasso[:, None] * jnp.sign(theta)
        return point._replace(loss=point.loss + dot(slope, theta), gradient=point.gradient + slope)

    objectives = {flag: _objective(problem, setting, reversible=flag) for flag in (False, True)}

    def hessian_times(vector: Array, reversible: bool) -> Array:
        objective = objectives[reversible]
        return jnp.where(free, objective.hessian_times(theta, jnp.where(free, vector, 0)), vector)

    def solve_hessian(_: Callable[[Array], Array], vector: Array) -> Array:
        white = preconditioner.whiten(jnp.where(ok, vector, 0))
        size = jnp.where((white == 0).all(), 1, jnp.abs(white).max())
        product = partial(hessian_times, reversible=False)
        x, solved = solve_whitened(product, preconditioner, white / size, _RTOL[white.dtype.name])[
            :2
        ]
        return jnp.where(ok, jnp.where(solved, preconditioner.unwhiten(x) * size, jnp.nan), vector)

    data = {name: stored(getattr(problem, name)) for name in changes}
    change = jax.jvp(evaluate, (data,), (changes,))[1]
    right_side, product = (
        jnp.where(free, -change.gradient, 0),
        partial(hessian_times, reversible=True),
    )
    step = lax.custom_linear_solve(product, right_side, solve_hessian, symmetric=True)
    step = scaling.step_to_user(step)
    if problem.l1 is not None:
        step = centred(step, lasso, ridge)
    # The loss is stationary in theta, so only the data's direct effect on it remains.
    return step, change.loss


solve_differentiably = differentiable(solve, tangents_at_optimum)


class _Setting(NamedTuple):
    """What stays constant while the data vary."""

    scaling: Standardisation
    preconditioner: Preconditioner
    in_use: Bool[Array, " n"] | None
    aliased: Bool[Array, " d"]


def _setting(problem: Problem, solution: Solution, ok: Array) -> _Setting:
    assert solution.preconditioner is not None
    X, weights, preconditioner = lax.stop_gradient(
        (problem.X, problem.weights, solution.preconditioner)
    )
    in_use, matrix_free = rows_in_use(stored(X), weights), problem.plan.is_matrix_free
    # Derivatives by a weight read idle rows too, and sparse products centre only what they store.
    centred = None if matrix_free and isinstance(X, Compressed) else in_use
    centre = centre_for(X, centred, matrix_free) if problem.intercept else None
    scaling = Standardisation.centred_on(centre, solution.theta)
    if preconditioner.mean is not None and centre is not None:
        preconditioner = preconditioner._replace(mean=preconditioner.mean - jnp.pad(centre, (1, 0)))
    preconditioner = select(ok, preconditioner, jax.tree.map(jnp.ones_like, preconditioner))
    if preconditioner.features.ndim == 2:
        identity = jnp.eye(len(preconditioner.features), dtype=X.dtype)
        features = jnp.where(ok, scaling.step_from_user(preconditioner.features), identity)
        # Aliased columns have zero rows in the user's units. Give them a direction of their own.
        preconditioner = preconditioner._replace(
            features=features + jnp.diag(solution.aliased.astype(X.dtype))
        )
    return _Setting(scaling, preconditioner, in_use, solution.aliased)


def _without_nan(problem: Problem, ok: Array) -> Problem:
    """Replace bad values in idle rows and in a failed fit. Their tangents are left as they are."""
    y, weights, offset = problem.y, problem.weights, problem.offset
    matters = jnp.broadcast_to(ok if weights is None else ok & (weights > 0), len(y))
    y = masked(problem.family.accepts(y), harmless(y, y.ndim > 1 or matters), 0)
    if offset is not None:
        offset = harmless_offset(problem.family, offset, y, matters[:, None])
    return replace(
        problem,
        y=y,
        weights=None if weights is None else jnp.where(ok, weights, 1),
        offset=offset,
        l1=None if problem.l1 is None else jnp.where(ok, problem.l1, 1),
        l2=jnp.where(ok, problem.l2, 1),
    )


def _objective(problem: Problem, setting: _Setting, reversible: bool) -> Objective:
    """The objective as a differentiable function of the data."""
    ridge, factor, firth = problem.ridge, None, None
    if problem.firth:
        # The determinant leaves the aliased columns out.
        kept = (~setting.aliased).astype(ridge.dtype)
        ridge, factor = jnp.where(setting.aliased, 1, ridge), kept[int(problem.intercept) :]
        firth = Firth(0.5 / problem.total_weight, setting.preconditioner.features, kept)
    rows = reader_for(problem.family, problem.X, problem.plan.is_matrix_free)(
        X=problem.X,
        y=problem.y,
        weights=shares(problem),
        offset=problem.offset,
        in_use=setting.in_use,
        centre=setting.scaling.centre,
        factor=factor,
        intercept=problem.intercept,
        lenient=True,
    )
    if isinstance(problem.X, Compressed):
        return Objective(rows.cached(), ridge, problem.family, firth)  # Reversible as it is.
    return Objective(
        Reversible(rows) if reversible else rows.cached(), ridge, problem.family, firth
    )
