"""The solvers' coordinates: centred, of moderate size, and with weights that sum to 1."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg.backend import xp
from jaxreg.backend.control import count, select
from jaxreg.design.batching import rows_in_use
from jaxreg.design.compressed import stored
from jaxreg.design.dense import Dense, harmless
from jaxreg.design.grouped import reader_for
from jaxreg.design.sparse import centre_for
from jaxreg.errors import Status
from jaxreg.maths.families import Family
from jaxreg.precision import epsilon
from jaxreg.solvers.plan import MAX_HESSIAN_SIZE
from jaxreg.solvers.preconditioner import Preconditioner
from jaxreg.solvers.problem import Outcome, Problem, Solution, Theta
from jaxreg.solvers.whitening import find_aliased, rank_cutoff

_OK, _NOT_CONVERGED = count(Status.OK), count(Status.NOT_CONVERGED)


class Standardisation(NamedTuple):
    """Maps between the user's parameters and the solver's.

    The user's logits are `unit` times the solver's, plus `level`. The solver's columns are
    `(X - centre) * factor`.
    """

    centre: Float[Array, " p"] | None
    factor: Float[Array, " d"]
    level: Float[Array, " k"]
    unit: Float[Array, ""]

    @staticmethod
    def centred_on(centre: Float[Array, " p"] | None, theta: Theta) -> "Standardisation":
        """The one that only centres, for parameters like `theta`."""
        d, k = theta.shape
        return Standardisation(centre, xp.ones(d, theta), xp.zeros(k, theta), xp.ones((), theta))

    @property
    def scaled_centre(self) -> Float[Array, " d"]:
        """What is subtracted from each of the solver's columns, after its factor."""
        return self.factor * (0 if self.centre is None else xp.prepend(0, self.centre))

    def step_to_user(self, step: Array) -> Array:
        """A change in the solver's parameters as a change in the user's, before `unit`."""
        return self._move_origin(step * self.factor[:, None], -1)

    def step_from_user(self, step: Array) -> Array:
        inverse = xp.where(self.factor == 0, 0, 1 / xp.where(self.factor == 0, 1, self.factor))
        return self._move_origin(step, 1) * inverse[:, None]

    def to_user(self, theta: Theta) -> Theta:
        return _add_to_intercept(self.step_to_user(theta) * self.unit, self.level)

    def from_user(self, theta: Theta) -> Theta:
        return self.step_from_user(_add_to_intercept(theta, -self.level) / self.unit)

    def start(self, init: Theta | None, otherwise: Theta) -> Theta:
        """The user's start, unless there is none or it comes from a fit that failed."""
        if init is None:
            return otherwise
        return xp.where(xp.isfinite(init).all(), self.from_user(init), otherwise)

    def _move_origin(self, step: Array, sign: int) -> Array:
        if self.centre is None:
            return step
        return _add_to_intercept(step, sign * xp.matmul(self.centre, step[1:]))


def _add_to_intercept(theta: Array, amount: Array) -> Array:
    """Without an intercept, the amount is 0."""
    return xp.concatenate([theta[:1] + amount[None], theta[1:]])


def standardise_rows(problem: Problem, matrix_free: bool = False) -> tuple[Standardisation, Dense]:
    """Choose the coordinates for a problem, and express its rows in them.

    The rows can give Gram matrices, unless they are to be `matrix_free` or are too wide for any.
    """
    X, y, offset, (d, k) = problem.X, problem.y, problem.offset, problem.shape
    counts = None if problem.weights is None else problem.weights > 0
    level, unit, y = xp.zeros(k, y), xp.ones((), y), masked(counts, y, 0)

    if problem.family.has_identity_link:
        base = nearest_zero(*value_range(y[:, None], counts)) if problem.intercept else level
        unit, level = power_of_two(xp.maximum(y.max(), -y.min())), base
        y = y - base if offset is None else (y - base) - offset[:, 0]
        y, offset = masked(counts, y, 0) / unit, None
    elif offset is not None:
        base = offset_level(offset, counts) if problem.intercept else xp.zeros_like(offset[0])
        offset, level = masked(counts, offset - base[None], 0), -problem.family.contract(base)

    in_use = rows_in_use(stored(X), problem.weights)
    matrix_free |= d > MAX_HESSIAN_SIZE
    centre = centre_for(X, in_use, matrix_free) if problem.intercept else None
    if isinstance(centre, np.ndarray) and not np.count_nonzero(centre):
        centre = None
    rows = reader_for(problem.family, X, matrix_free)(
        X, y, shares(problem), offset, in_use, centre, None, problem.intercept
    )
    return Standardisation(centre, xp.ones(d, y), level, unit), problem.all_rows(rows)


def as_solution(
    problem: Problem,
    scaling: Standardisation,
    outcome: Outcome,
    aliased: Array | None = None,
    failure: Array = _NOT_CONVERGED,
) -> Solution:
    """The solution for an outcome whose theta is already in the user's units."""
    theta, separating = outcome.theta, outcome.separating
    is_ok = outcome.converged & xp.isfinite(theta).all()
    if theta.dtype == np.float32 and scaling.centre is not None:
        is_ok &= ~_rests_on_rounding(problem, scaling, outcome)
    if separating is None:
        separating = xp.zeros((len(theta), problem.family.num_logits), theta)
    return Solution(
        theta=theta,
        loss=outcome.loss * scaling.unit**2,
        status=xp.astype(select(is_ok, _OK, failure), np.int32),
        steps=outcome.steps,
        aliased=xp.zeros(len(theta), theta, bool) if aliased is None else aliased,
        separating=separating,
        preconditioner=_preconditioner_for_user(scaling, outcome) if xp.is_jax(theta) else None,
    )


def _rests_on_rounding(problem: Problem, scaling: Standardisation, outcome: Outcome) -> Array:
    """Whether a column that varies only in its last digits has a part in the fit."""
    mean, square = outcome.curvature.mean, outcome.curvature.mean_square
    variance = xp.where(square - mean**2 > 100 * epsilon(square) * square, square - mean**2, 0)
    spread = (xp.sqrt(variance) / xp.where(scaling.factor == 0, 1, scaling.factor))[1:]
    parts = spread * abs(outcome.theta[1:]).max(1)
    is_lost = spread < rank_cutoff(spread) * xp.abs(scaling.centre)
    return (is_lost & (parts > problem.tol * parts.max(initial=0))).any()


def _preconditioner_for_user(scaling: Standardisation, outcome: Outcome) -> Preconditioner:
    features, classes, scale, *_, mean = outcome.curvature.preconditioner
    if mean is not None and scaling.centre is not None:
        factor = xp.where(scaling.factor == 0, 1, scaling.factor)
        mean = mean / factor + xp.prepend(0, scaling.centre)
    features = scaling.step_to_user(features) if features.ndim == 2 else features * scaling.factor
    return Preconditioner(features, classes, scale, mean=mean)


def null_model(problem: Problem, rows: Dense) -> Theta:
    """The best fit with no features, which is not finite if a class is absent."""
    theta = xp.zeros(problem.shape, rows.y)
    if not problem.intercept:
        return theta
    logits = problem.family.best_constant(rows.y, rows.each_weight)
    if problem.family.is_grouped:  # Its constants are several rows of theta.
        theta, logits = xp.set_at(theta, slice(len(logits)), logits[:, None]), logits[:1]
    if rows.offset is not None:
        logits -= xp.matmul(rows.each_weight, open_part(rows.offset))
    return xp.set_at(theta, 0, problem.family.contract(logits))


def rescale(
    scaling: Standardisation, rows: Dense, factor: Float[Array, " d"]
) -> tuple[Standardisation, Dense]:
    """Multiply each column by its factor, in place of any earlier one."""
    return scaling._replace(factor=factor), replace(rows, factor=factor[int(rows.intercept) :])


def column_extents(rows: Dense) -> Float[Array, " d"]:
    """Each column's largest magnitude before centring; infinite if it holds NaN."""
    extents: Array = replace(rows, centre=None).reduce(lambda block: block.extents(), xp.maximum)
    return extents


def aliased_columns(
    scaling: Standardisation, rows: Dense, factor: Float[Array, " d"], is_refined: bool = False
) -> tuple[Bool[Array, " d"], Bool[Array, ""]]:
    """`find_aliased`, for the columns multiplied by these factors."""
    scaling, rows = rescale(scaling, rows, factor)
    return find_aliased(rows.cached(), scaling.scaled_centre, is_refined)


def shares(problem: Problem) -> Array:
    """The weights, summing to 1; one number if they are all equal."""
    if problem.weights is None:
        return xp.constant(1 / len(problem.y), problem.y)
    weights = problem.weights / power_of_two(xp.stop_gradient(problem.weights).max())
    return weights / weights.sum()


def power_of_two(x: Array) -> Array:
    """The power of two at or below x, or 1 for 0. Scaling by it rounds nothing."""
    return xp.where(x > 0, x / (2 * xp.frexp(x)[0]), 1)


def masked(counts: Bool[Array, " n"] | None, values: Array, otherwise: float) -> Array:
    """The values in the rows that count."""
    if counts is None:
        return values
    return xp.where(counts.reshape(-1, *[1] * (values.ndim - 1)), values, otherwise)


def value_range(values: Array, counts: Bool[Array, " n"] | None) -> tuple[Array, Array]:
    return masked(counts, values, xp.inf).min(0), masked(counts, values, -xp.inf).max(0)


def offset_level(offset: Array, counts: Bool[Array, " n"] | None) -> Array:
    """The part of each column of an offset that can move into the intercept."""
    offset = masked(counts, offset, -xp.inf)
    low, high = xp.where(offset == -xp.inf, xp.inf, offset).min(0), offset.max(0)
    return without_masks(nearest_zero(low, high))


def without_masks(logits: Array) -> Array:
    """0 in place of minus infinity, which rules a class out and says nothing of scale."""
    return xp.where(logits == -xp.inf, 0, logits)


def open_part(offset: Float[Array, "n K"]) -> Float[Array, "n K"]:
    """0 for a class far below the rest of its row, as a mask of -1e9 or minus infinity puts it."""
    return xp.where(offset < offset.max(1, keepdims=True) - 100, 0, offset)


def harmless_offset(family: Family, offset: Array, y: Array, matters: Array | bool) -> Array:
    """`harmless`, except that masks which suit their row's y stay."""
    if not family.can_mask:
        return harmless(offset, matters)
    stays = (offset == -xp.inf) & family.accepts_offset(offset, y)[:, None]
    return xp.where(stays, -xp.inf, harmless(offset, matters))


def nearest_zero(low: Array, high: Array) -> Array:
    """Subtracting this point of a range loses no digits."""
    return xp.minimum(xp.maximum(low, 0), high)
