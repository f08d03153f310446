"""A block of rows, and the products that the solvers take with it."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, cast

import jax
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.backend.platform import for_platform, is_accelerator
from jaxreg.backend.xp import matmul, row_major
from jaxreg.design.sums import GRADIENT_RUN, HESSIAN_RUN, exact_sum, gram, sum_over_rows

_MAX_PAIRWISE_PRODUCTS = 2**24
_PANEL_COLUMNS, FEW_COLUMNS = 1024, 20


def add[T](a: T, b: T) -> T:
    return cast(T, jax.tree.map(xp.add, a, b))


class Rows(Protocol):
    """The seam between the solvers and the data: a pass over all rows, a block at a time.

    What a pass returns does not grow with the number of rows.
    """

    def reduce[T](self, visit: Callable[["Block"], T], combine: Callable[[T, T], T] = add) -> T:
        """Combine `visit(block)` over the blocks. Zeros must change nothing in `combine`."""


class Block(NamedTuple):
    """Rows ready for arithmetic. `Z` has the intercept's column of ones first, if there is one."""

    Z: Float[Array, "m d"]
    y: Float[Array, " m"]
    weights: Float[Array, " m"]
    offset: Float[Array, "m K"] | None

    def reduce[T](self, visit: Callable[["Block"], T], combine: Callable[[T, T], T] = add) -> T:
        return visit(self)

    def times(self, coef: Float[Array, "d K"]) -> Float[Array, "m K"]:
        return matmul(self.Z, xp.astype(coef, self.Z.dtype))

    def logits(self, coef: Float[Array, "d K"]) -> Float[Array, "m K"]:
        return self.times(coef) if self.offset is None else self.times(coef) + self.offset

    def times_by_logit(self, coef: Float[Array, "d K"]) -> Float[Array, "K m"]:
        """`times`, transposed and stored row by row."""
        if isinstance(self.Z, np.ndarray):
            return matmul(xp.astype(coef, self.Z.dtype).T, self.Z.T)
        if xp.is_jax(self.Z) and coef.shape[1] > len(coef):  # Z is less to transpose.
            return row_major(matmul(coef.T.astype(self.Z.dtype), row_major(self.Z.T)))
        return row_major(row_major(self.times(coef)).T)

    def transposed_logits(self, coef: Float[Array, "d K"]) -> Float[Array, "K m"]:
        z = self.times_by_logit(coef)
        return z if self.offset is None else z + self.offset.T

    def transposed_times(
        self, values: Float[Array, "m K"], run: int = GRADIENT_RUN
    ) -> Float[Array, "d K"]:
        rows = row_major(values.reshape(len(values), -1).T)
        return row_major(sum_over_rows(rows, self.Z, run)).T.reshape(-1, *values.shape[1:])

    def total(self, values: Float[Array, " m"]) -> Float[Array, ""]:
        """The weighted sum of one value for each row."""
        return matmul(self.weights, values)

    def gram(self, weights: Float[Array, " m"]) -> Float[Array, "d d"]:
        """Z' diag(weights) Z."""
        return _batched_gram(self.Z, weights)

    def in_basis(self, basis: Float[Array, "d d"]) -> "Block":
        return self._replace(Z=self.times(basis))

    def columns(self, chosen: Int[Array, " c"]) -> "Block":
        return self._replace(Z=self.Z[:, chosen])

    def written_out(self) -> "Block":
        """The same rows, with Z as one array."""
        return self

    def by_columns(self) -> "Columns":
        return Columns(row_major(self.written_out().Z.T))

    def absolute(self) -> "Block":
        return self._replace(Z=abs(self.Z))

    def moments(self, weights: Float[Array, " m"]) -> Float[Array, "2 d"]:
        """The weighted sums of the columns, and of their squares."""
        m, d = self.Z.shape
        if not xp.is_jax(self.Z) and self.Z.size > 2**16 and weights.dtype == np.float64:
            # These make no copy.
            if weights.min() == weights.max():
                squares = weights[0] * np.einsum("ij,ij->j", self.Z, self.Z)
                return xp.stack([weights @ self.Z, squares])
            return xp.stack([weights @ self.Z, np.einsum("i,ij,ij->j", weights, self.Z, self.Z)])
        if d <= m or not xp.is_jax(self.Z) or is_accelerator():
            return xp.stack([matmul(weights, self.Z), matmul(weights, self.Z**2)])

        def add_row(sums: tuple[Array, Array], row: tuple[Array, Array]) -> tuple[Any, None]:
            values, weight = row
            return (sums[0] + weight * values, sums[1] + weight * values**2), None

        # Long rows go faster one at a time, and their squares are then never stored.
        zeros = xp.zeros_like(self.Z[0])
        return xp.stack(lax.scan(add_row, (zeros, zeros), (self.Z, weights))[0])

    def row_products(self) -> Float[Array, "m m"]:
        """ZZ'. NumPy sees its symmetry, and the compiler is spared a quarter of it by hand."""
        if not xp.is_jax(self.Z):
            return matmul(self.Z, self.Z.T)
        m, d = self.Z.shape
        count = -(-d // for_platform(_PANEL_COLUMNS))
        width, half = d // count, m // 2

        def of_panel(first: Array | int, width: int) -> list[Array]:
            top = lax.dynamic_slice(self.Z, (0, first), (half, width))
            bottom = lax.dynamic_slice(self.Z, (half, first), (m - half, width))
            return [matmul(a, b.T) for a, b in [(top, top), (bottom, top), (bottom, bottom)]]

        def add_panel(index: Array, total: list[Array]) -> list[Array]:
            return add(total, of_panel(index * width, width))

        upper, across, lower = lax.fori_loop(
            0, count, add_panel, of_panel(count * width, d % count)
        )
        return xp.block([[upper, across.T], [across, lower]])

    def extents(self) -> Float[Array, " d"]:
        """Each column's largest magnitude over the weighted rows; infinite if any is NaN."""
        return magnitudes(self.Z, self.weights > 0).max(0)


class Bordered(Block):
    """A block that keeps the intercept's ones apart, so that its features need no copy.

    Its `Z` is the block of the features alone.
    """

    __slots__ = ()

    @staticmethod
    def around(features: Block) -> "Bordered":
        return Bordered(cast(Array, features), *features[1:])

    @property
    def features(self) -> Block:
        return cast(Block, self.Z)

    def times(self, coef: Float[Array, "d K"]) -> Float[Array, "m K"]:
        return self.features.times(coef[1:]) + xp.astype(coef[:1], self.y.dtype)

    def times_by_logit(self, coef: Float[Array, "d K"]) -> Float[Array, "K m"]:
        return self.features.times_by_logit(coef[1:]) + xp.astype(coef[:1], self.y.dtype).T

    def transposed_times(
        self, values: Float[Array, "m K"], run: int = GRADIENT_RUN
    ) -> Float[Array, "d K"]:
        of_features = self.features.transposed_times(values, run)
        return xp.concatenate([exact_sum(values)[None], of_features])

    def total(self, values: Float[Array, " m"]) -> Float[Array, ""]:
        return self.features.total(values)

    def gram(self, weights: Float[Array, " m"]) -> Float[Array, "d d"]:
        border = self.transposed_times(weights, HESSIAN_RUN)
        below = xp.concatenate([border[1:, None], self.features.gram(weights)], axis=1)
        return xp.concatenate([border[None], below])

    def in_basis(self, basis: Float[Array, "d d"]) -> Block:
        return Block(self.times(basis), *self[1:])

    def columns(self, chosen: Int[Array, " c"]) -> Block:
        block = self.features.columns(xp.maximum(chosen - 1, 0))
        return block._replace(Z=xp.where(chosen[None] == 0, 1, block.Z))

    def written_out(self) -> Block:
        Z = self.features.Z
        # NumPy is slow along a short last axis, so it stores a few columns one after another.
        by_columns = isinstance(Z, np.ndarray) and Z.shape[1] < FEW_COLUMNS
        return Block(xp.prepend(1, Z.T).T if by_columns else xp.prepend(1, Z, axis=1), *self[1:])

    def absolute(self) -> Block:
        return Bordered.around(self.features.absolute())

    def moments(self, weights: Float[Array, " m"]) -> Float[Array, "2 d"]:
        of_ones = xp.broadcast_to(exact_sum(weights), (2, 1))
        return xp.concatenate([of_ones, self.features.moments(weights)], axis=1)

    def row_products(self) -> Float[Array, "m m"]:
        return self.features.row_products() + 1

    def extents(self) -> Float[Array, " d"]:
        return xp.prepend(1, self.features.extents())


def magnitudes(values: Float[Array, "m d"], counts: Bool[Array, " m"]) -> Float[Array, "m d"]:
    """Absolute values, with infinity for NaN, and 0 in the rows that do not count."""
    return xp.where(counts[:, None], xp.where(xp.isnan(values), xp.inf, abs(values)), 0)


class Columns(NamedTuple):
    """A block's Z stored by columns, whose products are the faster ones when it is small."""

    transposed: Float[Array, "d m"]

    def times(self, coef: Float[Array, " d"]) -> Float[Array, " m"]:
        return matmul(coef, self.transposed)

    def transposed_times(self, values: Float[Array, " m"]) -> Float[Array, " d"]:
        if values.dtype == np.float64:
            return matmul(self.transposed, values)
        return sum_over_rows(self.transposed, values[:, None], GRADIENT_RUN)[:, 0]

    def gram(self, weights: Float[Array, " m"]) -> Float[Array, "d d"]:
        return _batched_gram(self.transposed, weights, by_columns=True)


def _batched_gram(Z: Array, weights: Array, by_columns: bool = False) -> Float[Array, "d d"]:
    """`gram`, with a rule for `jax.vmap` that makes no copy of Z for each weighting."""

    def plain(Z: Array, weights: Array) -> Array:
        return (
            sum_over_rows(Z * weights[None], Z.T, HESSIAN_RUN) if by_columns else gram(Z, weights)
        )

    if not xp.is_jax(weights):
        return gram(Z.T if by_columns else Z, weights)

    @custom_vmap
    def product(Z: Array, weights: Array) -> Array:
        return plain(Z, weights)

    @product.def_vmap
    def _(size: int, batched: list[bool], Z: Array, weights: Array) -> tuple[Array, bool]:
        if batched[0]:
            return jax.vmap(plain, (0, 0 if batched[1] else None))(Z, weights), True
        columns = Z if by_columns else Z.T
        if size < len(columns) or len(columns) * columns.size > _MAX_PAIRWISE_PRODUCTS:
            return lax.map(lambda member: product(Z, member), weights), True
        # One product with the columns' pairwise products gives every weighting's matrix.
        left, right, position = upper_triangle(len(columns))
        products = (columns[left] * columns[right]).T
        return sum_over_rows(weights, products, HESSIAN_RUN)[:, position], True

    return cast(Array, product(Z, weights))


@lru_cache(8)
def upper_triangle(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The indices of a symmetric matrix's distinct entries, and each entry's place among them."""
    left, right = np.array(np.triu_indices(size), np.int32)
    position = np.empty((size, size), np.int32)
    position[left, right] = position[right, left] = np.arange(len(left))
    return left, right, position
