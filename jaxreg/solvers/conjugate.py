"""Conjugate gradients: solving with the Hessian when only its products with vectors are at hand."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.backend.control import while_loop
from jaxreg.solvers.objective import dot
from jaxreg.solvers.preconditioner import Root

_MAX_PRODUCTS = 2000
_CURVATURES = 2.0 ** -np.arange(0, 60, 0.5)
# A component of the residual that keeps this share of its size would have been noticed.
_NOTICED = 0.1


class _State(NamedTuple):
    solution: Array
    residual: Array
    direction: Array
    # What the same steps would make of a component of size 1 at each of `_CURVATURES`.
    ghost_residual: Float[Array, " curvatures"]
    ghost_direction: Float[Array, " curvatures"]
    is_convex: Bool[Array, ""]
    products: Int[Array, ""]


def solve_whitened(
    hessian_times: Callable[[Array], Array], preconditioner: Root, white: Array, rtol: Array | float
) -> tuple[Array, Bool[Array, ""], Float[Array, ""]]:
    """Solve `T.T @ H @ T @ x = white`, where T is the preconditioner's root.

    Returns x, whether the residual fell to `rtol`, and the largest curvature at which these steps
    would have left a component unsolved.
    """
    goal, curvatures = rtol**2 * dot(white, white), xp.constant(_CURVATURES, white)

    def unfinished(state: _State) -> Array:
        is_far = dot(state.residual, state.residual) > goal
        return is_far & state.is_convex & (state.products < _MAX_PRODUCTS)

    def step(state: _State) -> _State:
        solution, residual, direction, ghost_residual, ghost_direction, _, products = state
        image = preconditioner.whiten(hessian_times(preconditioner.unwhiten(direction)))
        curvature, before = dot(direction, image), dot(residual, residual)
        length = before / curvature
        residual = residual - length * image
        beta = dot(residual, residual) / before
        shrunk = ghost_residual - length * curvatures * ghost_direction
        ghost_residual = xp.where(ghost_residual > _NOTICED, shrunk, 0)
        return _State(
            solution + length * direction,
            residual,
            residual + beta * direction,
            ghost_residual,
            ghost_residual + beta * ghost_direction,
            curvature > 0,
            products + 1,
        )

    # A plain constant has no mesh, and JAX 0.10 then cannot batch it along an Explicit axis.
    ones = xp.ones_like(goal) * xp.ones_like(curvatures)
    yes, none = xp.ones_like(goal, bool), xp.zeros_like(goal, np.int32)
    start = _State(xp.zeros_like(white), white, white, ones, ones, yes, none)
    end = while_loop(unfinished, step, start)
    unsolved = xp.where(end.is_convex & (end.ghost_residual > _NOTICED), curvatures, 0).max()
    return end.solution, dot(end.residual, end.residual) <= goal, unsolved


def standard_normal(shape: tuple[int, ...]) -> np.ndarray:
    """The same draws every time, so that a fit depends on its data alone."""
    return np.random.default_rng(0).standard_normal(shape)


def least_curvature(
    hessian_times: Callable[[Array], Array], preconditioner: Root, like: Array
) -> Array:
    """How much flatter than the preconditioner the objective is at worst; 0 if unknown.

    A random right-hand side has a component near 1 in every direction, even one that the gradient
    hardly shows. So if the solve succeeds, no direction has a curvature that it leaves unsolved.
    """
    probe = xp.constant(standard_normal(like.shape), like)
    _, solved, unsolved = solve_whitened(
        hessian_times, preconditioner, probe, 0.01 / like.size**0.5
    )
    return xp.where(solved, unsolved, 0)
