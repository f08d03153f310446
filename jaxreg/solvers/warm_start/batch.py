"""Newton's method for a batch of fits that all lie near one known fit.

In coordinates that whiten the known fit's Hessian, every member's is near the identity. So the
first steps need no Hessian, float32 is enough to steer, and what the members share goes through
matrix products. The members lie along the first axis, b, and take their steps together.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.backend.control import in_lockstep, select_members, vectorised
from jaxreg.backend.linalg import cholesky_inverse
from jaxreg.backend.xp import matmul
from jaxreg.design.block import Block, upper_triangle
from jaxreg.design.sums import GRADIENT_RUN, sum_over_rows
from jaxreg.maths.families import Family, OneLogit
from jaxreg.precision import epsilon

Numbers = Float[Array, " b"]
Flags = Bool[Array, " b"]
Vectors = Float[Array, "#b d"]
Squares = Float[Array, "#b d d"]
PerRow = Float[Array, "#b n"]

_ROUGH_STEPS, _ROUGH_RUN = 12, 2**13
# A member that is flatter than this in some direction may have lost a column, or be separated.
_MAX_INFLATION = 300


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WhitenedRows:
    """What the members share: the rows, in coordinates that whiten the known fit's Hessian."""

    columns: Float[Array, "q n"]
    rows: Float[Array, "n q"]
    # The products of each pair of columns, unless no Hessian is taken in this precision.
    pairs: Float[Array, "n pairs"] | None
    # The known fit's logits.
    origin: PerRow
    y: PerRow
    family: OneLogit = field(metadata={"static": True})

    @staticmethod
    def of(
        block: Block, origin: Float[Array, " n"], basis: Array, family: Family
    ) -> "WhitenedRows":
        assert isinstance(family, OneLogit)
        Z = block.times(basis)
        return WhitenedRows(xp.row_major(Z.T), Z, None, origin[None], block.y[None], family)

    def with_pairs(self, dtype: np.dtype[np.floating]) -> "WhitenedRows":
        """A copy in this precision that can give Hessians."""
        arrays = self.columns, self.rows, self.origin, self.y
        columns, rows, origin, y = (xp.astype(x, dtype) for x in arrays)
        left, right, _ = upper_triangle(len(columns))
        pairs = rows[:, left] * rows[:, right]
        return WhitenedRows(columns, rows, pairs, origin, y, self.family)


class Members(NamedTuple):
    """Each member's objective, as a function of its shift from the known fit.

    A first axis of length 1 holds what is the same for all.
    """

    weights: PerRow
    # A last column, after the shared ones.
    column: PerRow | None
    # The penalty's Hessian, and its gradient at the known fit.
    ridge: Squares
    ridge_gradient: Vectors

    def logits(self, shared: WhitenedRows, shift: Vectors) -> PerRow:
        z = matmul(shift[:, : len(shared.columns)], shared.columns)
        z += shared.origin
        if self.column is not None:
            z += shift[:, -1:] * self.column
        return z

    def gradient(
        self, shared: WhitenedRows, slopes: PerRow, shift: Vectors, run: int = GRADIENT_RUN
    ) -> Vectors:
        of_rows = self._transposed_times(shared, self.weights * slopes, run)
        return of_rows + self.ridge_gradient + times(self.ridge, shift)

    def inverse_hessian(self, shared: WhitenedRows, curvatures: PerRow) -> Squares:
        assert shared.pairs is not None
        curvatures, position = self.weights * curvatures, upper_triangle(len(shared.columns))[2]
        gram = sum_over_rows(curvatures, shared.pairs, _ROUGH_RUN)[:, position]
        if self.column is not None:
            border = self._transposed_times(shared, curvatures * self.column, _ROUGH_RUN)
            gram = xp.concatenate([gram, border[:, :-1, None]], axis=2)
            gram = xp.concatenate([gram, border[:, None]], axis=1)
        root = vectorised(cholesky_inverse)(gram + self.ridge)
        return matmul(root, root.mT)

    def _transposed_times(self, shared: WhitenedRows, values: PerRow, run: int) -> Vectors:
        # Which order is the faster one depends on the precision.
        rows = shared.rows if values.dtype == np.float64 else shared.columns.T
        product = sum_over_rows(values, rows, run)
        if self.column is None:
            return product
        last = (self.column * values).sum(1, keepdims=True)
        return xp.concatenate([xp.broadcast_to(product, (len(last), rows.shape[1])), last], axis=1)


def times(matrices: Squares, vectors: Vectors) -> Vectors:
    """Products so small that arithmetic on the elements is quicker than a library call."""
    return (matrices * vectors[:, None]).sum(2)


def lengths(vectors: Vectors) -> Numbers:
    return xp.sqrt((vectors**2).sum(1))


class Progress(NamedTuple):
    shift: Vectors
    # The inverse Hessian, and the length of the path since it was measured.
    inverse: Squares
    travelled: Numbers
    # A bound on how many times flatter than the known fit the member is in any direction.
    inflation: Numbers
    steps: Int[Array, " b"]

    def after(self, step: Vectors) -> Self:
        travelled = self.travelled + lengths(step)
        return self._replace(shift=self.shift + step, travelled=travelled, steps=self.steps + 1)

    @property
    def is_well_conditioned(self) -> Flags:
        return self.inflation < _MAX_INFLATION


class _Descent(NamedTuple):
    shift: Vectors
    last_length: Numbers
    steps: Int[Array, " b"]
    has_arrived: Flags
    goes_on: Flags


def gradient_steps(
    shared: WhitenedRows, members: Members, limit: int, accuracy: Numbers
) -> tuple[Progress, Flags]:
    """Steps that take the Hessian to be the identity; and whether they seem to have arrived."""

    def gradient_at(members: Members, shift: Vectors, z: PerRow) -> Vectors:
        return members.gradient(
            shared, shared.family.derivatives(z, shared.y)[0], shift, _ROUGH_RUN
        )

    def improve(given: tuple[Members, Vectors, Numbers], state: _Descent) -> _Descent:
        (members, first, accuracy), shift = given, state.shift
        gradient = gradient_at(members, shift, members.logits(shared, shift))
        if members.column is not None:
            # The Hessian starts as the identity, so the gradient strays from a line quadratically.
            gradient -= _secant(shift, 2 * (gradient - first - shift), gradient)
        # While the steps shrink geometrically, they foretell the error that is left.
        length, steps = lengths(gradient), state.steps + 1
        shrinks = length <= state.last_length / 2
        has_arrived = shrinks & (2 * length**2 <= accuracy * state.last_length)
        moved = select_members(shrinks, (shift - gradient, length, steps), state[:3])
        return _Descent(*moved, has_arrived, shrinks & ~has_arrived & (steps < limit))

    # The first step is apart, as the members share its logits.
    b, d = len(accuracy), members.ridge.shape[-1]
    first = gradient_at(members, xp.zeros((b, d), accuracy), shared.origin)
    one = xp.ones(b, first, np.int32)
    end = _Descent(-first, lengths(first), one, one < 0, one < limit)
    if limit > 1:
        end = in_lockstep(lambda state: state.goes_on, improve, (members, first, accuracy), end)
    identity = xp.broadcast_to(xp.eye(d, first), (b, d, d))
    progress = Progress(end.shift, identity, end.last_length, xp.ones(b, first), end.steps)
    return progress, end.has_arrived


def _secant(direction: Vectors, image: Vectors, vector: Vectors) -> Vectors:
    """`vector` times the least symmetric matrix that maps `direction` to `image`."""

    def dot(a: Vectors, b: Vectors) -> Array:
        return (a * b).sum(1, keepdims=True)

    scaled = direction / (dot(direction, direction) + epsilon(direction))
    along = dot(scaled, vector)
    return along * image + dot(image, vector - along * direction) * scaled


def newton_step(
    shared: WhitenedRows, members: Members, state: Progress, run: int = GRADIENT_RUN
) -> Progress:
    slopes, curvatures = shared.family.derivatives(members.logits(shared, state.shift), shared.y)
    inverse = members.inverse_hessian(shared, curvatures)
    step = -times(inverse, members.gradient(shared, slopes, state.shift, run))
    inflation = abs(inverse).sum(2).max(1)
    return Progress(state.shift + step, inverse, lengths(step), inflation, state.steps + 1)


def newton_steps(
    shared: WhitenedRows, members: Members, start: Progress, needed: Array, longest: Array
) -> Progress:
    """Newton's steps, where any are needed, until one is no longer than `longest`."""

    def unfinished(state: Progress) -> Flags:
        is_far = (state.steps == start.steps) | (state.travelled > longest)
        has_steps = state.steps < start.steps + _ROUGH_STEPS
        return needed & is_far & state.is_well_conditioned & has_steps

    return in_lockstep(unfinished, partial(newton_step, shared, run=_ROUGH_RUN), members, start)
