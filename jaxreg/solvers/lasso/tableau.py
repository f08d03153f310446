"""The exact minimum of a quadratic plus an L1 penalty, by pivoting.

While no coordinate changes sign the penalty is linear, so the minimum solves a linear system in the
nonzero coordinates. Those enter and leave one at a time, and each change updates the system's
inverse by one outer product: the sweep operator of stepwise regression.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.backend.control import NO, cond, count, select, while_loop
from jaxreg.backend.linalg import cholesky_inverse
from jaxreg.backend.xp import matmul
from jaxreg.precision import epsilon
from jaxreg.solvers.lasso.penalty import least_slope

Vector = Float[Array, " m"]
Square = Float[Array, "m m"]


class Tableau(NamedTuple):
    """The Hessian `[[A, B], [B', C]]`, with A's coordinates swept.

    That is `[[-inv(A), inv(A) B], [B' inv(A), C - B' inv(A) B]]`.
    """

    matrix: Square
    swept: Bool[Array, " m"]
    # The largest total variance inflation since it was factorised, which its rounding follows.
    inflation: Float[Array, ""]

    def variances(self) -> Vector:
        """The diagonal of inv(A), and zeros."""
        return xp.where(self.swept, abs(self.matrix.diagonal()), 0)


def sweep_all(hessian: Square, chosen: Bool[Array, " m"]) -> Tableau:
    """Sweep the chosen coordinates at once, or none if they are not independent."""
    both = chosen[:, None] & chosen[None]
    root = cholesky_inverse(xp.where(both, hessian, xp.eye(len(chosen), hessian)))
    root = xp.where(both, root, 0)
    half = matmul(xp.where(chosen[:, None], 0, hessian), root) - root
    rest = xp.where(chosen[:, None] | chosen[None], 0, hessian)
    inflation = matmul((root**2).sum(1), xp.diagonal(hessian))
    tableau = Tableau(rest - matmul(half, half.T), chosen, inflation)
    unswept = Tableau(hessian, xp.zeros_like(chosen), xp.zeros_like(inflation))
    return select(100 * epsilon(hessian) * inflation < 1, tableau, unswept)


class _Pivot(NamedTuple):
    """The outer product that sweeps one coordinate in or out."""

    is_pivot: Bool[Array, " m"]
    left: Vector
    right: Vector

    @staticmethod
    def on(tableau: Tableau, index: Array, wanted: Array, diagonal: Vector) -> "_Pivot":
        is_pivot = (xp.arange(len(diagonal), index) == index) & wanted
        row, is_leaving = tableau.matrix[index], tableau.swept[index]
        floor = epsilon(row) * diagonal[index]
        pivot = xp.where(is_leaving, row[index], xp.maximum(row[index], floor))
        row = xp.where(is_pivot, xp.where(is_leaving, 1, -1).astype(row.dtype), row)
        return _Pivot(is_pivot, row, xp.where(wanted, row / pivot, 0))

    def apply(self, tableau: Tableau, diagonal: Vector) -> Tableau:
        if not (xp.is_jax(diagonal) or self.is_pivot.any()):
            return tableau
        kept = 1 - self.is_pivot.astype(diagonal.dtype)
        matrix = tableau.matrix * kept[:, None]
        matrix *= kept[None]
        matrix -= self.left[:, None] * self.right[None]
        after = Tableau(matrix, tableau.swept ^ self.is_pivot, tableau.inflation)
        inflation = xp.maximum(tableau.inflation, matmul(after.variances(), diagonal))
        return after._replace(inflation=inflation)


class Quadratic(NamedTuple):
    """What stays fixed while the coordinates move."""

    diagonal: Vector
    lasso: Vector
    movable: Bool[Array, " m"]
    # The rounding error of a gradient, over the square root of its coordinate's curvature.
    noise: Float[Array, ""]


class _State(NamedTuple):
    x: Vector
    gradient: Vector
    tableau: Tableau
    # It is applied at the start of the next round, where the matrix can be updated in place.
    pivot: _Pivot
    # The coordinate that moves, with the swept ones following; or -1 if they move alone.
    driver: Int[Array, ""]
    has_arrived: Bool[Array, ""]
    solved: Bool[Array, ""]
    moves: Int[Array, ""]


def minimise(
    quadratic: Quadratic, tableau: Tableau, x: Vector, gradient: Vector
) -> tuple[Vector, Tableau, Bool[Array, ""]]:
    """Descend from x, where the quadratic has this gradient. Says if it reached the minimum."""

    def one_round(state: _State) -> _State:
        tableau = state.pivot.apply(state.tableau, quadratic.diagonal)
        candidate, exists = _most_promising(quadratic, tableau, state.x, state.gradient)
        is_sound = epsilon(x) * tableau.inflation < 0.1
        state = state._replace(
            tableau=tableau,
            driver=xp.where(state.has_arrived, candidate, state.driver),
            solved=state.has_arrived & ~exists,
            moves=xp.where(is_sound, state.moves + 1, limit),
        )
        return _move(quadratic, state, unfinished(state))

    def unfinished(state: _State) -> Array:
        return ~state.solved & (state.moves < limit)

    limit = 4 * len(x) + 20
    idle = _Pivot(xp.zeros_like(x, bool), xp.zeros_like(x), xp.zeros_like(x))
    start = _State(x, gradient, tableau, idle, count(-1), NO, NO, count(0))
    end = while_loop(unfinished, one_round, start)
    return end.x, end.tableau, end.solved


def _move(quadratic: Quadratic, state: _State, wanted: Bool[Array, ""]) -> _State:
    """Go downhill until the slope vanishes, or until a coordinate reaches zero and must leave."""
    (x, gradient, tableau, _, driver, *_), (diagonal, lasso, _, _) = state, quadratic
    swept, slope, is_driven = tableau.swept, least_slope(x, gradient, lasso), driver >= 0
    positions = xp.arange(len(x), driver)
    # The tableau maps the changes of the swept gradients and the other coordinates to the rest.
    push = xp.where(positions == driver, xp.where(slope > 0, -1, 1), 0).astype(x.dtype)
    given = xp.where(is_driven, push, xp.where(swept, -slope, 0))
    found = cond(
        is_driven,
        lambda: push[driver] * tableau.matrix[driver],
        lambda: matmul(tableau.matrix, given),
    )
    dx, dg = xp.where(swept, -found, given), xp.where(swept, given, found)

    curvature = xp.maximum(push * dg, epsilon(x) * diagonal)[driver]
    best = xp.where(is_driven, abs(slope[driver]) / curvature, 1)
    # A swept coordinate at zero has the sign that its gradient opposes.
    sign = xp.sign(xp.where(swept & (x == 0), -gradient, x))
    room = xp.where((lasso > 0) & (sign * dx < 0), -x / xp.where(dx == 0, 1, dx), xp.inf)
    blocker = room.argmin().astype(driver.dtype)
    blocked = wanted & (room[blocker] < best)
    length = xp.where(wanted, xp.minimum(room[blocker], best), 0)

    leaves, enters = blocked & swept[blocker], wanted & is_driven & ~blocked
    return state._replace(
        x=xp.where(blocked & (positions == blocker), 0, x + length * dx),
        gradient=gradient + length * dg,
        pivot=_Pivot.on(tableau, xp.where(blocked, blocker, driver), leaves | enters, diagonal),
        has_arrived=~leaves,
    )


def _most_promising(
    quadratic: Quadratic, tableau: Tableau, x: Vector, gradient: Vector
) -> tuple[Int[Array, ""], Bool[Array, ""]]:
    """The unswept coordinate that is furthest from its optimality condition, if any is."""
    diagonal, lasso, movable, noise = quadratic
    smallest = float(np.finfo(x.dtype).tiny) / epsilon(x) ** 2
    norms = xp.sqrt(xp.maximum(diagonal, smallest))
    violation = abs(least_slope(x, gradient, lasso)) / norms
    # The share of a column that the swept ones cannot reproduce. With none, it can only tie them.
    own = tableau.matrix.diagonal() / norms**2
    is_dependent = own < epsilon(x) ** (2 / 3)
    is_violated = violation > noise * xp.where(is_dependent, 2, own)
    must_enter = (lasso == 0) | ((x != 0) & ~is_dependent)
    score = xp.where(must_enter, xp.inf, xp.where(is_violated, violation, 0))
    score = xp.where(movable & ~tableau.swept, score, 0)
    return score.argmax().astype(np.int32), score.max() > 0
