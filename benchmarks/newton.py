"""A peer that needs nothing but JAX."""

from typing import Any

import jax
import jax.numpy as jnp


def bare_newton(X: Any, y: Any, l2: Any = 0.0) -> tuple[Any, Any]:
    """Logistic regression as one would write it by hand, with no safeguards."""
    Z, ridge = jnp.column_stack([jnp.ones(len(X)), X]), jnp.pad(jnp.full(X.shape[1], l2), (1, 0))

    def gradient(theta: Any) -> Any:
        return (jax.nn.sigmoid(Z @ theta) - y) @ Z / len(Z) + ridge * theta

    def newton_step(state: Any) -> Any:
        p = jax.nn.sigmoid(Z @ state[0])
        hessian = Z.T @ (Z * (p * (1 - p))[:, None]) / len(Z) + jnp.diag(ridge)
        step = jnp.linalg.solve(hessian, gradient(state[0]))
        return state[0] - step, jnp.abs(step).max(), hessian

    def solve(_: Any, start: Any) -> Any:
        first = start, jnp.inf, jnp.diag(start)
        return jax.lax.while_loop(lambda state: state[1] > 1e-4, newton_step, first)[0]

    def tangent_solve(linear: Any, right: Any) -> Any:
        return jnp.linalg.solve(jax.jacfwd(linear)(right), right)

    theta = jax.lax.custom_root(gradient, jnp.zeros(Z.shape[1]), solve, tangent_solve)
    return theta[1:], theta[0]
