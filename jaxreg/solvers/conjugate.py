"""Conjugate gradients: solving with the Hessian when only its products with vectors are at hand."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.solvers.metric import Root
from jaxreg.solvers.objective import dot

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
    hessian_times: Callable[[Array], Array], metric: Root, white: Array, rtol: Array | float
) -> tuple[Array, Bool[Array, ""], Float[Array, ""]]:
    """Solve `T.T @ H @ T @ x = white`, where T is the metric's root.

    Returns x, whether the residual fell to `rtol`, and the largest curvature at which these steps
    would have left a component unsolved.
    """
    goal, curvatures = rtol**2 * dot(white, white), jnp.asarray(_CURVATURES, white.dtype)

    def unfinished(state: _State) -> Array:
        is_far = dot(state.residual, state.residual) > goal
        return is_far & state.is_convex & (state.products < _MAX_PRODUCTS)

    def step(state: _State) -> _State:
        solution, residual, direction, ghost_residual, ghost_direction, _, products = state
        image = metric.whiten(hessian_times(metric.colour(direction)))
        curvature, before = dot(direction, image), dot(residual, residual)
        length = before / curvature
        residual = residual - length * image
        beta = dot(residual, residual) / before
        shrunk = ghost_residual - length * curvatures * ghost_direction
        ghost_residual = jnp.where(ghost_residual > _NOTICED, shrunk, 0)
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
    ones = jnp.ones_like(goal) * jnp.ones_like(curvatures)
    yes, none = jnp.ones_like(goal, bool), jnp.zeros_like(goal, jnp.int32)
    start = _State(jnp.zeros_like(white), white, white, ones, ones, yes, none)
    end = lax.while_loop(unfinished, step, start)
    unsolved = jnp.where(end.is_convex & (end.ghost_residual > _NOTICED), curvatures, 0).max()
    return end.solution, dot(end.residual, end.residual) <= goal, unsolved


def least_curvature(hessian_times: Callable[[Array], Array], metric: Root, like: Array) -> Array:
    """How much flatter than the metric the objective is at worst; 0 if that cannot be found.

    A random right-hand side has a component near 1 in every direction, even one that the gradient
    hardly shows. So if the solve succeeds, no direction has a curvature that it leaves unsolved.
    """
    probe = jnp.asarray(np.random.default_rng(0).standard_normal(like.shape), like.dtype)
    _, solved, unsolved = solve_whitened(hessian_times, metric, probe, 0.01 / like.size**0.5)
    return jnp.where(solved, unsolved, 0)
