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


class _State(NamedTuple):
    solution: Array
    residual: Array
    direction: Array
    flattest: Float[Array, ""]
    products: Int[Array, ""]


def solve_whitened(
    hessian_times: Callable[[Array], Array], metric: Root, white: Array, rtol: Array | float
) -> tuple[Array, Bool[Array, ""], Float[Array, ""]]:
    """Solve `T.T @ H @ T @ x = white`, where T is the metric's root.

    Returns x, whether the residual fell to `rtol`, and the least curvature met on the way.
    """
    goal = rtol**2 * dot(white, white)

    def unfinished(state: _State) -> Array:
        is_far = dot(state.residual, state.residual) > goal
        return is_far & (state.flattest > 0) & (state.products < _MAX_PRODUCTS)

    def step(state: _State) -> _State:
        solution, residual, direction, flattest, products = state
        image = metric.whiten(hessian_times(metric.colour(direction)))
        curvature, before = dot(direction, image), dot(residual, residual)
        length = before / curvature
        residual = residual - length * image
        return _State(
            solution + length * direction,
            residual,
            residual + dot(residual, residual) / before * direction,
            jnp.minimum(flattest, curvature / dot(direction, direction)),
            products + 1,
        )

    # A plain constant has no mesh, and JAX 0.10 then cannot batch it along an Explicit axis.
    one, none = jnp.ones_like(goal), jnp.zeros_like(goal, jnp.int32)
    start = _State(jnp.zeros_like(white), white, white, one, none)
    end = lax.while_loop(unfinished, step, start)
    return end.solution, dot(end.residual, end.residual) <= goal, end.flattest


def least_curvature(hessian_times: Callable[[Array], Array], metric: Root, like: Array) -> Array:
    """How much flatter than the metric the objective is at worst; 0 if that cannot be found.

    A random right-hand side has a component near 1 in every direction, so the solve cannot
    finish without meeting the flattest, even one that the gradient hardly shows.
    """
    probe = jnp.asarray(np.random.default_rng(0).standard_normal(like.shape), like.dtype)
    _, solved, flattest = solve_whitened(hessian_times, metric, probe, 0.01 / like.size**0.5)
    # A direction of the solve is a blend, so its curvature overstates the least one a little.
    return jnp.where(solved & (flattest > 0), flattest / 3, 0)
