"""The solvers' coordinates: centred, of moderate size, and with weights that sum to 1."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxreg.design.block import Block
from jaxreg.design.compressed import stored
from jaxreg.design.dense import Dense, used_rows
from jaxreg.design.sparse import centre_for, reader
from jaxreg.precision import matmul
from jaxreg.solvers.metric import MAX_HESSIAN_SIZE, Metric
from jaxreg.solvers.problem import Outcome, Problem, Solution, Theta
from jaxreg.solvers.whitening import find_aliased


class Frame(NamedTuple):
    """Maps between the user's parameters and the solver's.

    The user's logits are `unit` times the solver's, plus `level`. The solver's columns are
    `(X - centre) * factor`.
    """

    centre: Float[Array, " p"] | None
    factor: Float[Array, " d"]
    level: Float[Array, " k"]
    unit: Float[Array, ""]

    @staticmethod
    def centred_on(centre: Float[Array, " p"] | None, theta: Theta) -> "Frame":
        """The frame that only centres, for parameters like `theta`."""
        one = jnp.ones((), theta.dtype)
        return Frame(centre, jnp.ones_like(theta[:, 0]), jnp.zeros_like(theta[0]), one)

    def step_outward(self, step: Array) -> Array:
        """A change in the solver's parameters as a change in the user's, before `unit`."""
        return self._move_origin(step * self.factor[:, None], -1)

    def step_inward(self, step: Array) -> Array:
        inverse = jnp.where(self.factor == 0, 0, 1 / jnp.where(self.factor == 0, 1, self.factor))
        return self._move_origin(step, 1) * inverse[:, None]

    def outward(self, theta: Theta) -> Theta:
        return self._add_to_intercept(self.step_outward(theta) * self.unit, self.level)

    def inward(self, theta: Theta) -> Theta:
        return self.step_inward(self._add_to_intercept(theta, -self.level) / self.unit)

    def _move_origin(self, step: Array, sign: int) -> Array:
        if self.centre is None:
            return step
        return self._add_to_intercept(step, sign * matmul(self.centre, step[1:]))

    def _add_to_intercept(self, theta: Array, amount: Array) -> Array:
        if self.centre is None:
            return theta
        return jnp.concatenate([theta[:1] + amount[None], theta[1:]])


def enter(problem: Problem, matrix_free: bool = False) -> tuple[Frame, Dense]:
    """Choose the coordinates for a problem, and express its rows in them.

    The rows can give Gram matrices, unless they are to be `matrix_free` or are too wide for any.
    """
    X, y, offset, family = problem.X, problem.y, problem.offset, problem.family
    d, k = problem.shape
    counts = jnp.ones(y.shape, bool) if problem.weights is None else problem.weights > 0
    level, unit = jnp.zeros(k, X.dtype), jnp.ones((), X.dtype)
    y = jnp.where(counts, y, 0)

    if offset is not None:
        base = _nearest_zero(offset, counts) if problem.intercept else jnp.zeros_like(offset[0])
        offset, level = jnp.where(counts[:, None], offset - base[None], 0), -family.contract(base)
    if family.quadratic:
        base = _nearest_zero(y[:, None], counts) if problem.intercept else jnp.zeros_like(level)
        unit = power_of_two(jnp.abs(y).max())
        y, level = jnp.where(counts, y - base, 0) / unit, level + base

    in_use = used_rows(stored(X), problem.weights)
    matrix_free |= d > MAX_HESSIAN_SIZE
    centre = centre_for(X, in_use, matrix_free) if problem.intercept else None
    rows = reader(X, matrix_free)(
        X, y, shares(problem), offset, in_use, centre, None, problem.intercept
    )
    return Frame(centre, jnp.ones(d, X.dtype), level, unit), problem.all_rows(rows)


def leave(frame: Frame, outcome: Outcome, status: Array, aliased: Array) -> Solution:
    """The solution for an outcome whose theta is already in the user's units."""
    features, classes, scale, *_, mean = outcome.geometry.metric
    if mean is not None and frame.centre is not None:
        mean = mean / jnp.where(frame.factor == 0, 1, frame.factor) + jnp.pad(frame.centre, (1, 0))
    features = frame.step_outward(features) if features.ndim == 2 else features * frame.factor
    return Solution(
        theta=outcome.theta,
        loss=outcome.loss * frame.unit**2,
        status=status.astype(jnp.int32),
        steps=outcome.steps,
        aliased=aliased,
        runaway=outcome.runaway,
        metric=Metric(features, classes, scale, mean=mean),
    )


def null_model(problem: Problem, rows: Dense) -> Theta:
    """The best fit with no features, which is not finite if a class is absent."""
    theta = jnp.zeros(problem.shape, rows.y.dtype)
    if not problem.intercept:
        return theta
    weights = jnp.broadcast_to(rows.weights, rows.y.shape)
    logits = problem.family.best_constant(rows.y, weights)
    if rows.offset is not None:
        logits -= matmul(weights, rows.offset)
    return jnp.concatenate([problem.family.contract(logits)[None], theta[1:]])


def rescale(frame: Frame, rows: Dense, factor: Float[Array, " d"]) -> tuple[Frame, Dense]:
    """Multiply each column by its factor, in place of any earlier one."""
    return frame._replace(factor=factor), replace(rows, factor=factor[int(rows.intercept) :])


def column_extents(rows: Dense) -> Float[Array, " d"]:
    """Each column's largest magnitude before centring; infinite if it holds NaN."""
    return replace(rows, centre=None).reduce(Block.extents, jnp.maximum)


def aliased_columns(
    frame: Frame, rows: Dense, factor: Float[Array, " d"], is_refined: bool = False
) -> tuple[Bool[Array, " d"], Bool[Array, ""]]:
    """`find_aliased`, for the columns multiplied by these factors."""
    centre = jnp.zeros_like(factor) if frame.centre is None else jnp.pad(frame.centre, (1, 0))
    return find_aliased(rescale(frame, rows, factor)[1].cached(), centre * factor, is_refined)


def shares(problem: Problem) -> Array:
    """The weights, summing to 1; one number if they are all equal."""
    if problem.weights is None:
        return jnp.asarray(1 / len(problem.y), problem.X.dtype)
    weights = problem.weights / power_of_two(lax.stop_gradient(problem.weights).max())
    return weights / weights.sum()


def power_of_two(x: Array) -> Array:
    """The power of two at or below x, or 1 for 0. Scaling by it rounds nothing."""
    return jnp.where(x > 0, x / (2 * jnp.frexp(x)[0]), 1)


def _nearest_zero(values: Float[Array, "n K"], counts: Array) -> Float[Array, " K"]:
    """The point of each column's range that is nearest zero: subtracting it loses no digits."""
    low = jnp.where(counts[:, None], values, jnp.inf).min(0)
    high = jnp.where(counts[:, None], values, -jnp.inf).max(0)
    return jnp.clip(0, low, high)
