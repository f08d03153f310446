"""The smooth objective plus an L1 penalty: its optimality conditions, and a line search on it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg.backend import xp
from jaxreg.backend.control import NO, count, select, while_loop
from jaxreg.design.block import Block, add
from jaxreg.precision import epsilon
from jaxreg.solvers.objective import Objective, Point, dot
from jaxreg.solvers.problem import Theta

Scalar = Float[Array, ""]

_MAX_TRIALS = 30


def least_slope(theta: Array, gradient: Array, lasso: Array) -> Array:
    """The subgradient nearest to zero. It vanishes at an optimum, and nowhere else."""
    at_zero = gradient - xp.minimum(xp.maximum(gradient, -lasso), lasso)
    return xp.where(theta == 0, at_zero, gradient + lasso * xp.sign(theta))


def _is_shiftable(lasso: Float[Array, " d"], ridge: Float[Array, " d"]) -> Array:
    """The rows of theta to which any one number can be added: softmax's unpenalised ones."""
    return ((lasso == 0) & (ridge == 0))[:, None]


def pinned(lasso: Float[Array, " d"], ridge: Float[Array, " d"], k: int) -> Bool[Array, "d k"]:
    """One entry in each shiftable row. Holding it still makes the others unique."""
    if k == 1:
        return xp.zeros((len(lasso), 1), lasso, bool)
    return _is_shiftable(lasso, ridge) & (xp.arange(k, lasso) == 0)[None]


def centred(theta: Theta, lasso: Float[Array, " d"], ridge: Float[Array, " d"]) -> Theta:
    """Theta, with each shiftable row summing to zero."""
    if theta.shape[1] == 1:
        return theta
    return xp.where(_is_shiftable(lasso, ridge), theta - theta.mean(1, keepdims=True), theta)


def least_penalised(theta: Theta, lasso: Float[Array, " d"], ridge: Float[Array, " d"]) -> Theta:
    """Shift each softmax row to its least penalty, as the loss is the same for any shift.

    Steps alone may not do it, since a weak penalty's slope can be below their rounding.
    """
    k, lasso, ridge = theta.shape[1], lasso[:, None], ridge[:, None]
    if k == 1:
        return theta
    # The penalty's minimum is a median: of its kinks, and of the minima of the pieces between them.
    slopes = lasso * xp.constant(np.arange(-k, k + 1, 2) / k, theta)[None]
    turns = xp.where(slopes == 0, 0, slopes / xp.where(slopes == 0, 1, ridge))
    # Without a ridge the middle piece of an even row is flat, and its nearer end gives a zero.
    middle = xp.where(ridge > 0, theta.mean(1, keepdims=True), 0)
    shift = xp.sort(xp.concatenate([theta, middle + turns], axis=1), axis=1)[:, k, None]
    nearest = xp.take_along_axis(theta, abs(theta - shift).argmin(1, keepdims=True), axis=1)
    return theta - xp.where(lasso > 0, xp.where(ridge > 0, shift, nearest), 0)


class Trial(NamedTuple):
    point: Point
    # The largest change in a logit since the curvature was measured.
    drift: Scalar


class Penalised(NamedTuple):
    """`objective + sum(lasso * abs(theta))`."""

    objective: Objective
    lasso: Float[Array, " d"]

    def penalty(self, theta: Theta) -> Scalar:
        return (self.lasso[:, None] * abs(theta)).sum()

    def both_penalties(self, theta: Theta) -> Scalar:
        return self.penalty(theta) + dot(self.objective.ridge[:, None] * theta, theta) / 2

    def evaluate(self, theta: Theta, origin: Theta | None) -> Trial:
        """The smooth part at theta and, in the same pass, the logits' drift from `origin`."""
        objective = self.objective
        if origin is None or objective.family.has_constant_curvature:
            return Trial(objective.evaluate(theta), xp.zeros((), theta))

        def visit(block: Block) -> tuple[Any, Scalar]:
            if not objective.family.has_steady_curvature:
                drift = objective.curvature_change(block, origin, theta - origin)
                return objective.sums(theta, block), drift
            moves = xp.where(block.weights[:, None] > 0, abs(block.times(theta - origin)), 0)
            return objective.sums(theta, block), moves.max()

        sums, drift = objective.rows.reduce(
            visit, lambda a, b: (add(a[0], b[0]), xp.maximum(a[1], b[1]))
        )
        return Trial(objective.point(theta, sums), drift)

    def search(
        self, start: Trial, along: Callable[[Scalar], Theta], origin: Theta | None = None
    ) -> tuple[Trial, Bool[Array, ""]]:
        """The first of `along(1)`, `along(1/3)` and so on that is lower, and whether one was."""
        theta, loss, gradient, _ = start.point

        def attempt(state: tuple[Trial, Array, Array, Array]) -> tuple[Trial, Array, Array, Array]:
            _, size, _, trials = state
            trial = self.evaluate(along(size), origin)
            step = trial.point.theta - theta
            shrinkage = (self.lasso[:, None] * (abs(trial.point.theta) - abs(theta))).sum()
            promised, rise = dot(gradient, step) + shrinkage, trial.point.loss - loss + shrinkage
            # Near the optimum, rounding hides the change in the loss but not that in the slope.
            hidden = rise <= 1000 * epsilon(rise) * (abs(loss) + self.penalty(theta))
            bend = dot(trial.point.gradient - gradient, step)
            rounding = 4 * epsilon(rise) * self.penalty(step)
            accepted = (rise <= 1e-4 * promised) | (hidden & (bend <= rounding - 1.8 * promised))
            return trial, size / 3, accepted & (step != 0).any(), trials + 1

        first = start, xp.ones_like(loss), NO, count(0)
        trial, _, accepted, _ = while_loop(
            lambda state: ~state[2] & (state[3] < _MAX_TRIALS), attempt, first
        )
        return select(accepted, trial, start), accepted
