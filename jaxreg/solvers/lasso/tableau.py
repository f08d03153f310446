"""The exact minimum of a quadratic plus an L1 penalty, by pivoting.

While no coordinate changes sign the penalty is linear, so the minimum solves a linear system in the
nonzero coordinates. Those enter and leave one at a time, and each change updates the system's
inverse by one outer product: the sweep operator of stepwise regression.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.backend.control import NO, cond, count, select, when, while_loop
from jaxreg.backend.linalg import cholesky_inverse
from jaxreg.backend.xp import matmul
from jaxreg.precision import epsilon
from jaxreg.solvers.lasso.penalty import least_slope

Vector = Float[Array, " m"]
Square = Float[Array, "m m"]
Index = Int[Array, ""]

_NONE = count(-1)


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


class Quadratic(NamedTuple):
    """What stays fixed while the coordinates move."""

    diagonal: Vector
    lasso: Vector
    movable: Bool[Array, " m"]
    # The rounding error of a gradient, over the square root of its coordinate's curvature.
    noise: Float[Array, ""]


class _Move(NamedTuple):
    """Where a move ended, and the coordinate to sweep in or out there, or -1."""

    x: Vector
    gradient: Vector
    pivot: Index
    # Its row of the tableau. Read beforehand, it lets the compiler update the matrix in place.
    row: Vector
    has_arrived: Bool[Array, ""]


class _State(NamedTuple):
    move: _Move
    tableau: Tableau
    # The coordinate that moves, with the swept ones following; or -1 if they move alone.
    driver: Index
    solved: Bool[Array, ""]
    moves: Int[Array, ""]


def minimise(
    quadratic: Quadratic, tableau: Tableau, x: Vector, gradient: Vector
) -> tuple[Vector, Tableau, Bool[Array, ""]]:
    """Descend from x, where the quadratic has this gradient. Says if it reached the minimum.

    NumPy overwrites the tableau.
    """
    diagonal, lasso, movable, noise = quadratic
    eps, limit = epsilon(x), count(4 * len(x) + 20)
    squares = xp.maximum(diagonal, float(np.finfo(x.dtype).tiny) / eps**2)
    norms, is_free = xp.sqrt(squares), lasso == 0

    def most_promising(tableau: Tableau, x: Vector, gradient: Vector) -> Index:
        """The unswept coordinate that is furthest from its optimality condition, or -1."""
        violation = abs(least_slope(x, gradient, lasso)) / norms
        # The share of a column that the swept ones cannot reproduce. With none, it can only tie.
        own = tableau.matrix.diagonal() / squares
        is_dependent = own < eps ** (2 / 3)
        must_enter = is_free | ((x != 0) & ~is_dependent)
        is_violated = violation > noise * xp.where(is_dependent, 2, own)
        score = xp.where(must_enter, xp.inf, violation)
        score = xp.where((must_enter | is_violated) & movable & ~tableau.swept, score, 0)
        best = score.argmax().astype(np.int32)
        return select(score[best] > 0, best, _NONE)

    def one_round(state: _State) -> _State:
        last, tableau, driver, _, moves = state
        x, gradient = last.x, last.gradient
        tableau = _sweep(tableau, last.pivot, last.row, diagonal)
        driver = when(last.has_arrived, partial(most_promising, tableau, x, gradient), driver)
        solved = last.has_arrived & (driver < 0)
        moves = select(eps * tableau.inflation < 0.1, moves + 1, limit)
        go = partial(_move, quadratic, tableau, x, gradient, driver)
        return _State(when(~solved & (moves < limit), go, last), tableau, driver, solved, moves)

    start = _State(_Move(x, gradient, _NONE, x, NO), tableau, _NONE, NO, count(0))
    end = while_loop(lambda state: ~state.solved & (state.moves < limit), one_round, start)
    return end.move.x, end.tableau, end.solved


def _move(
    quadratic: Quadratic, tableau: Tableau, x: Vector, gradient: Vector, driver: Index
) -> _Move:
    """Go downhill until the slope vanishes, or until a coordinate reaches zero and must leave."""
    (diagonal, lasso, _, _), (matrix, swept, _) = quadratic, tableau

    # The tableau maps the changes of the swept gradients and the other coordinates to the rest.
    def driven() -> tuple[Vector, Vector, Array]:
        slope = least_slope(x[driver], gradient[driver], lasso[driver])
        push = select(slope > 0, -one, one)
        found = push * matrix[driver]
        curvature = xp.maximum(matrix[driver, driver], epsilon(x) * diagonal[driver])
        dx = xp.set_at(xp.where(swept, -found, 0), driver, push)
        return dx, xp.where(swept, 0, found), abs(slope) / curvature

    def alone() -> tuple[Vector, Vector, Array]:
        given = xp.where(swept, -least_slope(x, gradient, lasso), 0)
        found = matmul(matrix, given)
        return xp.where(swept, -found, 0), xp.where(swept, given, found), one

    one = x.dtype.type(1)
    dx, dg, best = cond(driver >= 0, driven, alone)
    # A swept coordinate at zero has the sign that its gradient opposes.
    sign = xp.sign(xp.where(x == 0, -gradient, x))
    room = xp.where((lasso > 0) & (sign * dx < 0), abs(x / dx), xp.inf)
    blocker = room.argmin().astype(np.int32)
    is_blocked = room[blocker] < best
    length = select(is_blocked, room[blocker], best)
    x, leaves = x + length * dx, is_blocked & swept[blocker]
    x = xp.set_at(x, blocker, select(is_blocked, 0 * one, x[blocker]))
    pivot = select(is_blocked, select(leaves, blocker, _NONE), driver)
    return _Move(x, gradient + length * dg, pivot, matrix[pivot].copy(), ~leaves)


def _sweep(tableau: Tableau, index: Index, row: Vector, diagonal: Vector) -> Tableau:
    """Sweep one coordinate in or out, given its row; or none, for an index of -1."""
    if not xp.is_jax(row) and index < 0:
        return tableau
    is_leaving, one = tableau.swept[index], row.dtype.type(1)
    pivot = select(is_leaving, row[index], xp.maximum(row[index], epsilon(row) * diagonal[index]))
    left = xp.set_at(row, index, select(is_leaving, one, -one))
    matrix = _cleared(tableau.matrix, index)
    matrix -= _outer(left, select(index < 0, 0 * one, left / pivot))
    swept = xp.set_at(tableau.swept, index, is_leaving ^ (index >= 0))
    inflation = matmul(Tableau(matrix, swept, one).variances(), diagonal)
    return Tableau(matrix, swept, xp.maximum(tableau.inflation, inflation))


def _clear_in_place(matrix: Any, index: Index) -> Any:
    matrix[index] = matrix[:, index] = 0
    return matrix


def _clear_by_mask(matrix: Square, index: Index) -> Square:
    is_hit = xp.arange(len(matrix), index) == index
    return xp.where(is_hit[:, None] | is_hit[None], 0, matrix)


# A matrix with zeros for one row and column.
_cleared = xp.either(_clear_in_place, _clear_by_mask)
# Only `dot` gives NumPy's outer product to BLAS.
_outer = xp.either(lambda a, b: np.dot(a[:, None], b[None]), xp.outer)
