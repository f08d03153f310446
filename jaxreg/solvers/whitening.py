"""A basis in which the weighted columns are orthonormal, and the rank that it reveals."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg.backend import xp
from jaxreg.backend.control import NO, YES, count, when, while_loop
from jaxreg.backend.linalg import cholesky_inverse
from jaxreg.backend.xp import matmul
from jaxreg.design.block import Block, Rows
from jaxreg.design.sums import gram
from jaxreg.precision import epsilon, tiny
from jaxreg.solvers.preconditioner import Curvature, Preconditioner

RowWeights = Callable[[Block], Float[Array, " m"]]

_MAX_ROUNDS = 16
_MAX_INFLATION = {np.dtype(np.float32): 1.5e5, np.dtype(np.float64): 5e9}


class Whitening(NamedTuple):
    """`basis.T @ (Z' diag(h) Z + diag(ridge)) @ basis` is the identity, if `trusted`."""

    basis: Float[Array, "d d"] | Float[Array, " d"]
    trusted: Bool[Array, ""]
    # The sums of h * Z and of h * Z**2. The first stands only if Z starts with a column of ones.
    moments: Float[Array, "2 d"]
    total: Float[Array, ""]

    def curvature(self, dtype: np.dtype[Any]) -> Curvature:
        """The curvature of an objective with one logit, whose Hessian this whitens."""
        basis, moments, total = (
            xp.astype(x, dtype) for x in (self.basis, self.moments, self.total)
        )
        preconditioner, (mean, mean_square) = Preconditioner(basis), moments / total
        return Curvature(
            preconditioner, self.trusted, total, mean, mean_square, preconditioner.deviations()
        )


def inverse_root(
    matrix: Float[Array, "d d"], damping: Array | float = 0.0
) -> tuple[Float[Array, "d d"], Float[Array, " d"]]:
    """`cholesky_inverse` after relative damping, and each column's variance inflation."""
    diagonal = xp.where(matrix.diagonal() > 0, matrix.diagonal(), 1)
    root = cholesky_inverse(matrix + xp.diag(damping * diagonal))
    return root, (root**2).sum(1) * diagonal


def is_well_conditioned(inflation: Float[Array, " d"]) -> Bool[Array, ""]:
    """Whether a Gram matrix is far enough from singular to survive its own rounding."""
    return xp.less(inflation.sum(), _MAX_INFLATION[inflation.dtype])


def whiten_once(rows: Rows, weigh: RowWeights, ridge: Float[Array, " d"]) -> Whitening:
    """One Gram matrix and one Cholesky factor: enough for well-conditioned columns."""
    data, total = rows.reduce(lambda block: (block.gram(h := weigh(block)), h.sum()))
    whitening = whiten_gram(rows, weigh, ridge, data, total)
    if ridge.dtype == np.float64:
        return whitening

    def damped() -> Array:
        """Past the Gram matrix's rounding, so that it has a factor."""
        return inverse_root(data + xp.diag(ridge), 10 * len(data) ** 0.5 * epsilon(data))[0]

    return whitening._replace(basis=when(~whitening.trusted, damped, whitening.basis))


def whiten_gram(
    rows: Rows,
    weigh: RowWeights,
    ridge: Float[Array, " d"],
    data: Float[Array, "d d"],
    total: Array,
) -> Whitening:
    """`whiten_once`, given the rows' Gram matrix and total weight."""
    ridge = ridge.astype(data.dtype)

    def curvature_along(direction: Array) -> Array:
        return rows.reduce(lambda block: matmul(weigh(block), block.times(direction) ** 2))

    return vetted(data, total, ridge, cholesky_inverse(data + xp.diag(ridge)), curvature_along)


def vetted(
    data: Float[Array, "d d"],
    total: Float[Array, ""],
    ridge: Float[Array, " d"],
    basis: Float[Array, "d d"],
    curvature_along: Callable[[Array], Array],
) -> Whitening:
    """Judge a basis that whitens the Gram matrix `data` plus the ridge, as they were computed."""
    diagonal = data.diagonal() + ridge
    inflation = (basis**2).sum(1) * diagonal
    trusted = is_well_conditioned(xp.where(diagonal > _smallest(data), inflation, xp.inf))

    def is_as_curved_as_it_looks() -> Array:
        flattest = basis[inflation.argmax()]
        direction = matmul(basis, flattest / xp.norm(flattest))
        return curvature_along(direction) + matmul(ridge, direction**2) > 0.8

    if data.dtype == np.float32:
        # Long float32 sums can round a singular matrix into a regular one. If it is anywhere near
        # singular, check the direction that looks flattest against the rows themselves.
        trusted = when(trusted & (inflation.max() > 100), is_as_curved_as_it_looks, trusted)
    return Whitening(basis, trusted, xp.stack([data[0], data.diagonal()]), total)


def whiten_fully(
    rows: Rows, weigh: RowWeights, ridge: Float[Array, " d"], basis: Float[Array, "d d"]
) -> Whitening:
    """Whiten the columns, then whiten the result, until nothing is left to correct.

    A Gram matrix squares the condition number, but the last one is taken of nearly orthonormal
    columns. So this is as accurate as a QR factorisation, yet needs only sums over rows.
    """

    def improve(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        basis, damping, _, rounds = state
        data = rows.reduce(lambda block: block.in_basis(basis).gram(weigh(block)))
        root, inflation = inverse_root(data + gram(basis, ridge), damping)
        factored = xp.isfinite(inflation).all()
        basis = xp.where(factored, matmul(basis, root), basis)
        return basis, xp.where(factored, damping, 10 * damping), (inflation < 30).all(), rounds + 1

    start = basis, xp.full((), 16 * epsilon(basis), basis), NO, count(0)
    basis, _, trusted, _ = while_loop(lambda s: ~s[2] & (s[3] < _MAX_ROUNDS), improve, start)
    return Whitening(basis, trusted, *_moments(rows, weigh))


def whiten_diagonally(
    rows: Rows, weigh: RowWeights, ridge: Float[Array, " d"], centred: bool = False
) -> Whitening:
    """Scale each column and no more, for when a d by d matrix would not fit.

    If `centred`, the scales suit the columns after the intercept's, less their means.
    """
    moments, total = _moments(rows, weigh)
    (sums, squares), is_resolved = moments, YES
    if centred:
        about_mean = squares - xp.set_at(sums, 0, 0) * (sums / total)
        is_resolved = keeps_curvature(about_mean, squares) | (ridge > 0)
        squares = xp.maximum(about_mean, _least_resolved(squares))
    basis = xp.rsqrt(squares + ridge)
    return Whitening(basis, (is_resolved & xp.isfinite(basis) & (basis > 0)).all(), moments, total)


def keeps_curvature(
    about_mean: Float[Array, " d"], squares: Float[Array, " d"]
) -> Bool[Array, " d"]:
    """A column that separates the classes comes to be constant on the rows that have curvature."""
    return about_mean > _least_resolved(squares)


def _least_resolved(squares: Array) -> Array:
    return 1000 * epsilon(squares) * squares + _smallest(squares)


def _smallest(squares: Array) -> float:
    """Below this, a sum of squares may have lost terms to underflow."""
    return tiny(squares) / epsilon(squares) ** 2


def _moments(rows: Rows, weigh: RowWeights) -> tuple[Float[Array, "2 d"], Float[Array, ""]]:
    return rows.reduce(lambda block: (block.moments(h := weigh(block)), h.sum()))


def rank_cutoff(x: Array | np.floating) -> float:
    """The relative change in the inputs that counts as rounding: 5e-14, or 1e-6 in float32."""
    return float(epsilon(x) ** 0.85)


def find_aliased(
    rows: Rows, centre: Float[Array, " d"], is_refined: bool = False
) -> tuple[Bool[Array, " d"], Array]:
    """Which columns repeat earlier ones to within rounding, and whether that is certain.

    A ridge the size of the inputs' rounding error makes any columns independent. Whitening keeps
    their order, so basis vector j is what column j adds to those before it. The column is aliased
    if the ridge, and not the data, supplies most of that.

    A fit that is not refined in double words cannot resolve as much, so its ridge is no less than
    1e-11 of the centred column (1e-5 in float32).
    """

    def counts(block: Block) -> Array:
        # Rank depends on which rows have weight, not on how much.
        return (block.weights > 0).astype(centre.dtype)

    (_, squares), n = _moments(rows, counts)
    uncentred = squares + n * centre**2
    unresolved = 0 if is_refined else epsilon(centre) ** 1.4 * squares
    ridge = rank_cutoff(centre) ** 2 * uncentred + unresolved
    ridge = xp.where(uncentred == 0, 1, ridge)
    basis, certain, *_ = whiten_fully(rows, counts, ridge, xp.eye(len(ridge), ridge))
    return matmul(ridge, basis**2) > 0.5, certain
