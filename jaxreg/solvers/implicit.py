"""Derivatives of a solution, through its optimality condition and not through the loop.

At the optimum the gradient g(theta, data) is zero, and stays zero as the data change. So
H @ d(theta) = -(dg / d(data)) @ d(data): one linear solve, whichever solver found the optimum.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jaxtyping import Array, Bool

from jaxreg.design.batching import select
from jaxreg.design.dense import Dense, safe_centre, used_rows
from jaxreg.errors import Status
from jaxreg.precision import epsilon
from jaxreg.solvers.conjugate import solve_whitened
from jaxreg.solvers.frame import Frame, shares
from jaxreg.solvers.metric import Metric
from jaxreg.solvers.objective import Firth, Objective, Point
from jaxreg.solvers.problem import Problem, Solution
from jaxreg.solvers.solve import solve

_DATA = ("X", "y", "weights", "offset", "l2")


@jax.custom_jvp
def solve_differentiably(problem: Problem) -> Solution:
    """`solve`, with derivatives of theta and the loss. Those of a failed fit are meaningless."""
    return solve(problem)


@partial(solve_differentiably.defjvp, symbolic_zeros=True)
def _(primals: tuple[Problem], tangents: tuple[Problem]) -> tuple[Solution, Solution]:
    solution = solve_differentiably(primals[0])
    changes = {name: getattr(tangents[0], name) for name in _DATA}
    changes = {
        k: v for k, v in changes.items() if v is not None and not isinstance(v, SymbolicZero)
    }
    tangent = jax.tree.map(partial(zero_from_primal, symbolic_zeros=True), solution)
    if changes:
        d_theta, d_loss = _tangents(primals[0], solution, changes)
        tangent = tangent._replace(theta=d_theta, loss=d_loss)
    return solution, tangent


def _tangents(
    problem: Problem, solution: Solution, changes: dict[str, Array]
) -> tuple[Array, Array]:
    ok, free = solution.status == Status.OK, ~solution.aliased[:, None]
    frame, metric = _coordinates(problem, solution, ok)
    problem = _harmless(problem, ok)
    theta = jnp.where(ok, frame.step_inward(solution.theta), 0)
    objective = partial(_objective, frame=frame, metric=metric, aliased=solution.aliased)

    def evaluate(data: dict[str, Any]) -> Point:
        return objective(replace(problem, **data), whole=True).evaluate(theta)

    _, change = jax.jvp(evaluate, ({name: getattr(problem, name) for name in changes},), (changes,))

    def hessian_times(vector: Array, whole: bool) -> Array:
        product = objective(problem, whole=whole).hessian_times(theta, jnp.where(free, vector, 0))
        return jnp.where(free, product, vector)

    def solve_hessian(unused: Callable[[Array], Array], vector: Array) -> Array:
        white = metric.whiten(jnp.where(ok, vector, 0))
        size = jnp.where((white == 0).all(), 1, jnp.abs(white).max())
        in_blocks = partial(hessian_times, whole=False)
        x, solved, _ = solve_whitened(in_blocks, metric, white / size, epsilon(white) ** 0.6)
        return jnp.where(ok, jnp.where(solved, metric.colour(x) * size, jnp.nan), vector)

    pull = jnp.where(free, -change.gradient, 0)
    step = lax.custom_linear_solve(
        partial(hessian_times, whole=True), pull, solve_hessian, symmetric=True
    )
    # The loss is stationary in theta, so only the data's direct effect on it remains.
    return frame.step_outward(step), change.loss


def _coordinates(problem: Problem, solution: Solution, ok: Array) -> tuple[Frame, Metric]:
    """Centred coordinates, and the solution's metric in them. Both are constants."""
    X, weights, metric = lax.stop_gradient((problem.X, problem.weights, solution.metric))
    d, dtype = len(solution.theta), X.dtype
    centre = safe_centre(X, used_rows(X, weights)) if problem.intercept else None
    frame = Frame.centred_on(centre, solution.theta)
    metric = select(ok, metric, jax.tree.map(jnp.ones_like, metric))
    if metric.features.ndim == 2:
        features = jnp.where(ok, frame.step_inward(metric.features), jnp.eye(d, dtype=dtype))
        # Aliased columns have zero rows in the user's units. Give them a direction of their own.
        metric = metric._replace(features=features + jnp.diag(solution.aliased.astype(dtype)))
    return frame, metric


def _harmless(problem: Problem, ok: Array) -> Problem:
    """Replace the values that would turn a zero derivative into NaN.

    They lie in rows without weight, or in a fit that failed. Other rows without weight keep their
    values, as the derivative with respect to such a weight depends on them.
    """

    def tame(x: Array, matters: Array) -> Array:
        return jnp.where(matters | (jnp.abs(x) < jnp.finfo(x.dtype).max ** 0.3), x, 0)

    n = len(problem.y)
    counts = jnp.ones(n, bool) if problem.weights is None else problem.weights > 0
    in_use = used_rows(
        lax.stop_gradient(problem.X),
        None if problem.weights is None else lax.stop_gradient(problem.weights),
    )
    in_use = jnp.ones(n, bool) if in_use is None else in_use
    return replace(
        problem,
        X=tame(problem.X, in_use[:, None] & jnp.isfinite(problem.X)),
        y=jnp.where(problem.family.accepts(problem.y), tame(problem.y, ok & counts), 0),
        weights=None if problem.weights is None else jnp.where(ok, problem.weights, 1),
        offset=None if problem.offset is None else tame(problem.offset, (ok & counts)[:, None]),
        l2=jnp.where(ok, problem.l2, 1),
    )


def _objective(
    problem: Problem, frame: Frame, metric: Metric, aliased: Array, whole: bool
) -> Objective:
    """The objective as a differentiable function of the data; `whole` for reverse mode."""
    X, y, weights = problem.X, problem.y, problem.weights
    rows = Dense(X, y, shares(problem), problem.offset, None, frame.centre, None, problem.intercept)
    ridge, firth = problem.per_row_of_theta(problem.l2, 0), None
    if problem.firth:
        total = len(y) if weights is None else weights.sum()
        rows = replace(rows, factor=(~aliased[int(problem.intercept) :]).astype(X.dtype))
        ridge, firth = (
            jnp.where(aliased, 1, ridge),
            Firth(jnp.asarray(0.5 / total, X.dtype), metric.features),
        )
    return Objective(rows.whole() if whole else rows, ridge, problem.family, firth)


@jax.custom_jvp
def spoil(x: Array, ok: Bool[Array, ""], keep: Bool[Array, ""]) -> Array:
    """NaN in place of a failed result, unless `keep`, and in place of its derivatives."""
    return jnp.where(ok | keep, x, np.nan)


@spoil.defjvp
def _(
    primals: tuple[Array, Array, Array], tangents: tuple[Array, Array, Array]
) -> tuple[Array, Array]:
    ok = primals[1]
    # In reverse mode a result that nothing depends on must send back zeros, or it would spoil
    # the gradient of whatever its batch shares. A "solve" is a linear map with a chosen transpose.
    tangent = lax.custom_linear_solve(
        lambda v: v,
        tangents[0],
        solve=lambda _, v: jnp.where(ok, v, np.nan),
        transpose_solve=lambda _, v: jnp.where(ok | (v == 0), v, np.nan),
    )
    return spoil(*primals), tangent
