"""The exact minimum of a quadratic plus an L1 penalty, by pivoting.

While no coordinate changes sign the penalty is linear, so the minimum solves a linear system in the
nonzero coordinates. Those enter and leave one at a time, and each change updates the system's
inverse by one outer product: the sweep operator of stepwise regression.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.design.batching import select
from jaxreg.precision import epsilon, matmul
from jaxreg.solvers.factorise import cholesky_inverse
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
        return jnp.where(self.swept, jnp.abs(jnp.diagonal(self.matrix)), 0)


def sweep_all(hessian: Square, chosen: Bool[Array, " m"]) -> Tableau:
    """Sweep the chosen coordinates at once, or none if they are not independent."""
    both = chosen[:, None] & chosen[None]
    root = cholesky_inverse(jnp.where(both, hessian, jnp.eye(len(chosen), dtype=hessian.dtype)))
    root = jnp.where(both, root, 0)
    half = matmul(jnp.where(chosen[:, None], 0, hessian), root) - root
    rest = jnp.where(chosen[:, None] | chosen[None], 0, hessian)
    inflation = matmul((root**2).sum(1), jnp.diagonal(hessian))
    tableau = Tableau(rest - matmul(half, half.T), chosen, inflation)
    unswept = Tableau(hessian, jnp.zeros_like(chosen), jnp.zeros_like(inflation))
    return select(100 * epsilon(hessian) * inflation < 1, tableau, unswept)


def _pivot(tableau: Tableau, index: Array, wanted: Array, diagonal: Vector) -> Tableau:
    """Sweep one coordinate in or out, if `wanted`."""
    is_pivot = (jnp.arange(len(diagonal), dtype=index.dtype) == index) & wanted
    row, is_leaving = tableau.matrix[index], tableau.swept[index]
    floor = epsilon(row) * diagonal[index]
    pivot = jnp.where(is_leaving, row[index], jnp.maximum(row[index], floor))
    row = jnp.where(is_pivot, jnp.where(is_leaving, 1, -1).astype(row.dtype), row)
    # The barrier lets the matrix be updated in place, as the row is no longer read from it.
    left, right = lax.optimization_barrier((row, jnp.where(wanted, row / pivot, 0)))
    kept = jnp.where(is_pivot[:, None] | is_pivot[None], 0, tableau.matrix)
    after = tableau._replace(
        matrix=kept - left[:, None] * right[None], swept=tableau.swept ^ is_pivot
    )
    return after._replace(
        inflation=jnp.maximum(tableau.inflation, matmul(after.variances(), diagonal))
    )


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
    # The coordinate to move next, with the swept ones following; or -1 to move those alone.
    driver: Int[Array, ""]
    solved: Bool[Array, ""]
    moves: Int[Array, ""]


def minimise(
    quadratic: Quadratic, tableau: Tableau, x: Vector, gradient: Vector
) -> tuple[Vector, Tableau, Bool[Array, ""]]:
    """Descend from x, where the quadratic has this gradient. Says if it reached the minimum."""
    lasso, positions = quadratic.lasso, jnp.arange(len(x), dtype=jnp.int32)

    def move(state: _State) -> _State:
        x, gradient, tableau, driver, _, moves = state
        swept, slope, is_driven = tableau.swept, least_slope(x, gradient, lasso), driver >= 0
        downhill = jnp.where(slope[driver] > 0, -1, 1).astype(x.dtype)
        # The tableau maps the swept gradients' changes and the other coordinates' to the rest.
        given = jnp.where(
            is_driven, jnp.where(positions == driver, downhill, 0), jnp.where(swept, -slope, 0)
        )
        found = lax.cond(
            is_driven,
            lambda: downhill * tableau.matrix[driver],
            lambda: matmul(tableau.matrix, given),
        )
        dx, dg = jnp.where(swept, -found, given), jnp.where(swept, given, found)

        floor = epsilon(x) * quadratic.diagonal[driver]
        best = jnp.where(is_driven, jnp.abs(slope / jnp.maximum(downhill * dg, floor))[driver], 1)
        # A swept coordinate at zero has the sign that its gradient opposes.
        sign = jnp.sign(jnp.where(swept & (x == 0), -gradient, x))
        room = jnp.where((lasso > 0) & (sign * dx < 0), -x / jnp.where(dx == 0, 1, dx), jnp.inf)
        blocker = room.argmin().astype(jnp.int32)
        blocked, length = room[blocker] < best, jnp.minimum(room[blocker], best)
        x = jnp.where(blocked & (positions == blocker), 0, x + length * dx)
        gradient = gradient + length * dg

        index, wanted = (
            jnp.where(blocked, blocker, driver),
            jnp.where(blocked, swept[blocker], is_driven),
        )
        tableau = _pivot(tableau, index, wanted, quadratic.diagonal)
        candidate, exists = _most_promising(quadratic, tableau, x, gradient)
        carries_on = blocked & wanted
        driver = jnp.where(carries_on, driver, candidate)
        return _State(x, gradient, tableau, driver, ~carries_on & ~exists, moves + 1)

    def unfinished(state: _State) -> Array:
        is_sound = epsilon(x) * state.tableau.inflation < 0.1
        return ~state.solved & is_sound & (state.moves < 4 * len(x) + 20)

    start = _State(x, gradient, tableau, jnp.int32(-1), jnp.array(False), jnp.int32(0))
    end = lax.while_loop(unfinished, move, start)
    return end.x, end.tableau, end.solved


def _most_promising(
    quadratic: Quadratic, tableau: Tableau, x: Vector, gradient: Vector
) -> tuple[Int[Array, ""], Bool[Array, ""]]:
    """The unswept coordinate that is furthest from its optimality condition, if any is."""
    diagonal, lasso, movable, noise = quadratic
    smallest = float(np.finfo(x.dtype).tiny) / epsilon(x) ** 2
    norms = jnp.sqrt(jnp.maximum(diagonal, smallest))
    violation = jnp.abs(least_slope(x, gradient, lasso)) / norms
    # The share of a column that the swept ones cannot reproduce. With none, it can only tie them.
    own = jnp.diagonal(tableau.matrix) / norms**2
    is_dependent = own < epsilon(x) ** (2 / 3)
    is_violated = violation > noise * jnp.where(is_dependent, 2, own)
    must_enter = (lasso == 0) | ((x != 0) & ~is_dependent)
    score = jnp.where(must_enter, jnp.inf, jnp.where(is_violated, violation, 0))
    score = jnp.where(movable & ~tableau.swept, score, 0)
    return score.argmax().astype(jnp.int32), score.max() > 0
