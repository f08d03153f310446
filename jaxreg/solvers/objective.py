"""The objective in the solver's coordinates: its value and gradient from one pass over the rows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float

from jaxreg.backend import xp
from jaxreg.backend.linalg import cholesky_inverse
from jaxreg.design.block import Block, Rows
from jaxreg.design.grouped import Curved
from jaxreg.design.sums import accurate_product, exact_sum, gram
from jaxreg.maths.double_word import DoubleWord, add_double_words, exactly
from jaxreg.maths.families import Family, Gaussian, Grouped
from jaxreg.precision import tiny

Linear = Callable[[Float[Array, "d k"]], Float[Array, "d k"]]


class Point(NamedTuple):
    """The objective evaluated at theta."""

    theta: Float[Array, "d k"]
    loss: Float[Array, ""]
    gradient: Float[Array, "d k"]
    # Of the weighted residuals. The gradient's rounding error is proportional to it.
    residual_norm: Float[Array, ""]


class Firth(NamedTuple):
    """Firth's term, minus `strength` times the log-determinant of the information."""

    # Half the reciprocal of the total weight.
    strength: Float[Array, ""]
    # A triangular basis to take the determinant in. One that whitens the rows keeps most digits.
    basis: Float[Array, "d d"]
    # What the user's columns were multiplied by, and 0 for those that are left out.
    factor: Float[Array, " d"]

    def change_of_units(self) -> Float[Array, ""]:
        """From the mean information in `basis` to the total in the user's units, as a log-det."""
        kept = self.factor != 0
        scale = xp.log(abs(self.basis.diagonal())) + xp.log(xp.where(kept, self.factor, 1))
        return -2 * scale.sum() - kept.sum(dtype=scale.dtype) * xp.log(2 * self.strength)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Objective:
    """The weighted mean loss of the rows, plus `ridge * theta**2 / 2`."""

    rows: Rows
    ridge: Float[Array, " d"]
    family: Family = field(metadata={"static": True})
    firth: Firth | None = None
    # For an accurate float32 gradient: the rows before centring rounded them, and their centre.
    uncentred: tuple[Rows, Float[Array, " d"]] | None = None

    def logits(self, block: Block, theta: Float[Array, "d k"]) -> Float[Array, "m K"]:
        return block.logits(self.family.expand(theta))

    def for_curvature(self, theta: Float[Array, "d k"]) -> "Objective":
        """An objective with the same Hessian at theta, to which each row adds on its own."""
        if not isinstance(self.family, Grouped):
            return self
        return Objective(Curved(self.rows, self.family, theta), self.ridge, Gaussian())

    def moments_for_rounding(self, theta: Array, moments: Array) -> Float[Array, "2 d"] | None:
        """The moments of `for_curvature`, if they must be raised to those of the rows themselves.

        With several events, large slopes can cancel along a column that has no curvature left.
        The gradient's rounding follows the slopes.
        """
        if not (isinstance(self.family, Grouped) and self.family.has_several_events):
            return None
        own = self.rows.reduce(lambda block: block.moments(self.row_curvatures(block, theta)[:, 0]))
        return xp.stack([moments[0], xp.maximum(moments[1], xp.astype(own[1], moments.dtype))])

    def row_curvatures(self, block: Block, theta: Float[Array, "d k"]) -> Float[Array, "m K"]:
        """The weighted diagonal of each row's Hessian."""
        if self.family.has_constant_curvature:
            z = xp.zeros((len(block.y), self.family.num_logits), block.y)
        else:
            z = self.logits(block, theta)
        return block.weights[:, None] * self.family.curvature(z, block.y)

    def curvature_change(self, block: Block, theta: Array, step: Array) -> Float[Array, ""]:
        """The most that a step changes the logarithm of any row's curvature."""
        z, change = self.logits(block, theta), block.times(step)
        changes = self.family.curvature_change(z, block.y, change)
        return xp.where(block.weights[:, None] > 0, changes, 0).max()

    def evaluate(self, theta: Float[Array, "d k"]) -> Point:
        if self.uncentred is not None:
            return self.point(theta, self._accurate_sums(theta, *self.uncentred))
        return self.point(theta, self.rows.reduce(Evaluation(self, theta, False))[0])

    def evaluate_with_spreads(self, theta: Float[Array, "d k"]) -> tuple[Point, Array | None]:
        """`evaluate` and `plain_spreads`, from one pass."""
        needs_moments = not self.family.has_constant_curvature
        sums, moments = self.rows.reduce(Evaluation(self, theta, needs_moments))
        return self.point(theta, sums), self._spreads(moments) if needs_moments else None

    def sums(self, theta: Float[Array, "d k"], block: Block) -> tuple[Array, Array, Array]:
        """A block's loss, gradient and squared residuals."""
        z = block.transposed_logits(self.family.expand(theta))
        loss, residuals, squares = self.at(z, block.y, block)
        return loss, block.transposed_times(residuals.T), squares

    def at(self, z: Float[Array, "K m"], y: Array, block: Block) -> tuple[Array, Array, Array]:
        """At these logits: the loss, the weighted residuals and the sum of their squares."""
        losses, slopes = self.family.loss_and_gradient(z, y)
        residuals = (block.weights[None] * slopes).ravel()
        return block.total(losses), residuals.reshape(slopes.shape), dot(residuals, residuals)

    def point(self, theta: Float[Array, "d k"], sums: tuple[Array, Array, Array]) -> Point:
        """The objective, from the `sums` over all blocks."""
        loss, gradient, squares = sums
        of_ridge = self.ridge[:, None] * theta
        loss = loss + (of_ridge * theta).sum() / 2
        gradient = self.family.contract(gradient) + of_ridge
        if self.firth is not None:
            extra_loss, extra_gradient = self._firth_term(self.firth, theta)
            loss, gradient = loss + extra_loss, gradient + extra_gradient
        return Point(theta, loss, gradient, xp.sqrt(xp.stop_gradient(squares)))

    def hessian_times(self, theta: Array, vector: Array) -> Float[Array, "d k"]:
        if (family := self.family).is_grouped:
            return self.for_curvature(theta).hessian_times(theta, vector)

        def visit(block: Block) -> Array:
            change = block.times_by_logit(family.expand(vector))
            is_constant = family.has_constant_curvature
            z = change if is_constant else block.transposed_logits(family.expand(theta))
            weighted = block.weights[None] * family.hessian_times(z, block.y, change)
            return block.transposed_times(weighted.T)

        product = family.contract(self.rows.reduce(visit)) + self.ridge[:, None] * vector
        if self.firth is None:
            return product
        return product + self._firth_hessian_times(self.firth, theta, vector)

    def plain_spreads(self) -> Float[Array, " d"] | None:
        """Each column's standard deviation, unless weighting by curvature would not change it."""
        if self.family.has_constant_curvature:
            return None
        return self._spreads(self.rows.reduce(plain_moments))

    def _spreads(self, moments: tuple[Array, Array]) -> Float[Array, " d"]:
        mean, square = xp.astype(moments[0] / moments[1], self.ridge.dtype)
        return xp.sqrt(xp.maximum(square - mean**2, 1e-6 * square))

    def _accurate_sums(self, theta: Array, raw: Rows, centre: Array) -> tuple[Array, Array, Array]:
        """Where only a weak ridge holds a coefficient, the gradient's rounding would decide it."""

        def visit(block: Block) -> tuple[DoubleWord, DoubleWord]:
            block = block.written_out()
            centred = block._replace(Z=block.Z - centre[None])
            z = centred.transposed_logits(self.family.expand(theta))
            loss, residuals, squares = self.at(z, block.y, block)
            product = accurate_product(block.Z, residuals.T)
            if self.family.num_free < self.family.num_logits:
                # A row's residuals sum to zero. What rounding leaves must not reach a rare class.
                shares = abs(residuals) / (abs(residuals).sum(0, keepdims=True) + tiny(z))
                excess = exact_sum(residuals)[None] * shares
                product = product.plus(exactly(-xp.matmul(block.Z.T, excess.T)))
            return product, exactly(xp.stack([loss, squares]))

        gradient, (scalars, _) = raw.reduce(visit, add_double_words)
        of_intercept = DoubleWord(gradient.high[:1], gradient.low[:1])
        gradient = gradient.plus(of_intercept.times(-centre[:, None])).normalised()
        return scalars[0], gradient.high, scalars[1]

    def _information_root(self, firth: Firth, theta: Array) -> Float[Array, "d d"]:
        """What is left to whiten the information, after Firth's basis."""

        def information(block: Block) -> Array:
            return gram(block.times(firth.basis), self.row_curvatures(block, theta)[:, 0])

        return cholesky_inverse(self.rows.reduce(information) + gram(firth.basis, self.ridge))

    def _firth_term(self, firth: Firth, theta: Array) -> tuple[Array, Array]:
        correction = self._information_root(firth, theta)
        root = xp.matmul(firth.basis, correction)

        def gradient(block: Block) -> Array:
            slope, _ = self.family.curvature_slopes(self.logits(block, theta))
            leverage = (block.times(root) ** 2).sum(1, keepdims=True) * block.weights[:, None]
            return block.transposed_times(leverage * slope)

        log_determinant = firth.change_of_units() - 2 * xp.log(correction.diagonal()).sum()
        return -firth.strength * log_determinant, -firth.strength * self.rows.reduce(gradient)

    def _firth_hessian_times(self, firth: Firth, theta: Array, vector: Array) -> Array:
        """A change of theta alters each row's slope, and through the information its leverage."""
        root = xp.matmul(firth.basis, self._information_root(firth, theta))

        def terms(block: Block) -> tuple[Array, Array, Array, Array]:
            slope, bend = self.family.curvature_slopes(self.logits(block, theta))
            weights = block.weights[:, None]
            return block.times(root), block.times(vector), weights * slope, weights * bend

        def of_information(block: Block) -> Array:
            white, move, slope, _ = terms(block)
            return gram(white, (slope * move)[:, 0])

        def of_gradient(block: Block) -> Array:
            white, move, slope, bend = terms(block)
            per_column = bend * move * white - slope * xp.matmul(white, change)
            return block.transposed_times((per_column * white).sum(1, keepdims=True))

        change = self.rows.reduce(of_information)
        return -firth.strength * self.rows.reduce(of_gradient)


@dataclass
class Evaluation:
    """The visit that `evaluate` pays each block. Rows that several fits share can recognise it."""

    objective: Objective
    theta: Float[Array, "d k"]
    with_moments: bool

    def __call__(self, block: Block) -> tuple[Any, Any]:
        sums = self.objective.sums(self.theta, block)
        return sums, plain_moments(block) if self.with_moments else None


def plain_moments(block: Block) -> tuple[Float[Array, "2 d"], Float[Array, ""]]:
    return block.moments(block.weights), block.weights.sum()


def dot(a: Array, b: Array) -> Float[Array, ""]:
    return xp.matmul(a.ravel(), b.ravel())
