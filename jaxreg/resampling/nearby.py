"""Newton's method for a batch of fits that all lie near one known fit.

In coordinates that whiten the known fit's Hessian, every member's is near the identity. So the
first steps need no Hessian, float32 is enough to steer, and what the members share goes through
matrix products. Like the fast method, its users certify an optimum or give up.
"""

from functools import partial
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend.control import select
from jaxreg.backend.linalg import cholesky_inverse
from jaxreg.backend.xp import matmul
from jaxreg.design.block import Block, upper_triangle
from jaxreg.design.sums import GRADIENT_RUN, sum_over_rows
from jaxreg.maths.families import Family
from jaxreg.precision import epsilon

Vector = Float[Array, " d"]
Square = Float[Array, "d d"]
PerRow = Float[Array, " n"]

_MAX_PARAMETERS, _MAX_PAIRWISE_PRODUCTS = 128, 2**25
_ROUGH_STEPS, _ROUGH_RUN = 12, 2**13
# A member that is flatter than this in some direction may have lost a column, or be separated.
_MAX_INFLATION = 300


def has_room(n: int, d: int) -> bool:
    """Whether the products of each pair of columns are few enough to keep."""
    return d <= _MAX_PARAMETERS and n * d * (d + 1) // 2 <= _MAX_PAIRWISE_PRODUCTS


class Shared(NamedTuple):
    """The rows in whitened coordinates, about the known fit."""

    columns: Float[Array, "d n"]
    rows: Float[Array, "n d"]
    pairs: Float[Array, "n dd"]
    origin: PerRow
    y: PerRow

    @staticmethod
    def around(block: Block, origin: PerRow, basis: Square) -> "Shared":
        Z = block.times(basis)
        left, right, _ = upper_triangle(len(basis))
        return Shared(Z.T, Z, Z[:, left] * Z[:, right], origin, block.y)


class Member(NamedTuple):
    """One member's objective, as a function of its displacement from the known fit."""

    shared: Shared
    # A last column that no other member has.
    own: PerRow | None
    weights: PerRow
    # The penalty's Hessian, and its gradient at the known fit.
    ridge: Square
    pull: Vector

    def logits(self, shift: Vector) -> PerRow:
        columns = self.shared.columns
        z = self.shared.origin + matmul(shift[: len(columns)], columns)
        return z if self.own is None else z + shift[-1] * self.own

    def gradient(self, slopes: PerRow, shift: Vector, run: int = GRADIENT_RUN) -> Vector:
        return self._transposed_times(slopes, run) + self.pull + _times(self.ridge, shift)

    def inverse_hessian(self, curvatures: PerRow) -> Square:
        position = upper_triangle(len(self.shared.columns))[2]
        gram = sum_over_rows(curvatures[None], self.shared.pairs, _ROUGH_RUN)[0, position]
        if self.own is not None:
            border = self._transposed_times(curvatures * self.own, _ROUGH_RUN)
            gram = jnp.block([[gram, border[:-1, None]], [border[None]]])
        root = cholesky_inverse(gram + self.ridge)
        return matmul(root, root.T)

    def _transposed_times(self, values: PerRow, run: int) -> Vector:
        # Which order is the faster one depends on the precision.
        rows = self.shared.rows if values.dtype == jnp.float64 else self.shared.columns.T
        product = sum_over_rows(values[None], rows, run)[0]
        return product if self.own is None else jnp.append(product, (self.own * values).sum())


def _times(matrix: Square, vector: Vector) -> Vector:
    """A product so small that arithmetic on the elements is quicker than a library call."""
    return (matrix * vector[None]).sum(1)


class Progress(NamedTuple):
    shift: Vector
    inverse: Square
    # The length of the path since `inverse` was measured.
    travelled: Float[Array, ""]
    steps: Int[Array, ""]

    def after(self, step: Vector) -> Self:
        travelled = self.travelled + jnp.linalg.norm(step)
        return self._replace(shift=self.shift + step, travelled=travelled, steps=self.steps + 1)

    def newton(self, inverse: Square, gradient: Vector) -> Self:
        fresh = self._replace(inverse=inverse, travelled=jnp.zeros_like(self.travelled))
        return fresh.after(-_times(inverse, gradient))

    @property
    def inflation(self) -> Float[Array, ""]:
        """A bound on how many times flatter than the known fit the member is in any direction."""
        return jnp.abs(self.inverse).sum(1).max()

    @property
    def is_firm(self) -> Bool[Array, ""]:
        return self.inflation < _MAX_INFLATION


def _slopes_and_curvatures(member: Member, family: Family, z: PerRow) -> tuple[PerRow, PerRow]:
    """Each row's weighted derivatives, in a form that compiles to one pass over the logits.

    A row far on the wrong side loses the digits of its curvature, but keeps those of its slope.
    """
    y, weights = member.shared.y, member.weights
    if family.has_constant_curvature:
        return weights * (z - y), weights
    sign = 1 - 2 * y
    miss = lax.logistic(sign * z)
    return weights * sign * miss, weights * miss * (1 - miss)


def plain_steps(
    rough: Member, family: Family, limit: int, accuracy: Array | float
) -> tuple[Progress, Bool[Array, ""]]:
    """Steps that take the Hessian to be the identity; and whether they seem to have arrived."""

    def gradient_at(shift: Vector, z: PerRow) -> Vector:
        return rough.gradient(_slopes_and_curvatures(rough, family, z)[0], shift, _ROUGH_RUN)

    def improve(carry: tuple[Progress, Array, Array]) -> tuple[Progress, Array, Array]:
        before = carry[0]
        gradient = gradient_at(before.shift, rough.logits(before.shift))
        if rough.own is not None:
            # The Hessian starts as the identity, so the gradient strays from a line quadratically.
            stray = gradient - first_gradient - before.shift
            gradient -= _secant(before.shift, 2 * stray, gradient)
        after = before.newton(before.inverse, gradient)
        # While the steps shrink geometrically, they foretell the error that is left.
        shrinks = after.travelled <= before.travelled / 2
        has_arrived = shrinks & (2 * after.travelled**2 <= accuracy * before.travelled)
        goes_on = shrinks & ~has_arrived & (after.steps < limit)
        return select(shrinks, after, before), has_arrived, goes_on

    zeros = jnp.zeros_like(rough.pull)
    start = Progress(zeros, jnp.diag(zeros + 1), zeros[0], jnp.int32(0))
    # The first step is apart, as the members share its logits.
    first_gradient = gradient_at(zeros, rough.shared.origin)
    first = start.newton(start.inverse, first_gradient), jnp.array(False), jnp.array(limit > 1)
    return lax.while_loop(lambda carry: carry[2], improve, first)[:2]


def _secant(direction: Vector, image: Vector, vector: Vector) -> Vector:
    """`vector` times the least symmetric matrix that maps `direction` to `image`."""
    scaled = direction / ((direction**2).sum() + epsilon(direction))
    along = (scaled * vector).sum()
    return along * image + (image * (vector - along * direction)).sum() * scaled


def newton_step(
    member: Member, family: Family, state: Progress, run: int = GRADIENT_RUN
) -> Progress:
    slopes, curvatures = _slopes_and_curvatures(member, family, member.logits(state.shift))
    gradient = member.gradient(slopes, state.shift, run)
    return state.newton(member.inverse_hessian(curvatures), gradient)


def newton_steps(
    rough: Member, family: Family, start: Progress, needed: Bool[Array, ""], longest: Array
) -> Progress:
    """Newton's steps, if any are needed, until one is no longer than `longest`."""

    def unfinished(state: Progress) -> Array:
        is_far = (state.steps == start.steps) | (state.travelled > longest)
        return needed & is_far & state.is_firm & (state.steps < start.steps + _ROUGH_STEPS)

    return lax.while_loop(unfinished, partial(newton_step, rough, family, run=_ROUGH_RUN), start)
