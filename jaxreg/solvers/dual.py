"""Newton's method for a ridge fit with more columns than rows, through a matrix of the rows' size.

Scaled by the ridge, the Hessian is I + A'A, where A holds the weighted rows. If LL' = I + AA', then
I - A'(L')⁻¹(L + I)⁻¹A whitens it. Only the weights change from step to step, so the rows' products
are taken once, and a step costs n³/3 operations in place of d³.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg.backend import xp
from jaxreg.backend.control import YES, placeholder, vmap, when, while_loop
from jaxreg.backend.linalg import cholesky, solve_lower
from jaxreg.backend.xp import matmul
from jaxreg.design.block import Block
from jaxreg.design.dense import Dense
from jaxreg.precision import epsilon
from jaxreg.solvers.conjugate import least_curvature, solve_whitened, standard_normal
from jaxreg.solvers.convergence import (
    estimate_error,
    largest_move,
    move_if,
    rounding_share,
    verdict,
)
from jaxreg.solvers.objective import Objective, Point, dot
from jaxreg.solvers.preconditioner import Curvature, Preconditioner
from jaxreg.solvers.problem import Outcome, Problem, Theta
from jaxreg.solvers.standardisation import Standardisation, rescale
from jaxreg.solvers.steps import Progress, before_start, line_search
from jaxreg.solvers.whitening import whiten_diagonally

_MAX_STEPS = 60
# With more rounding than this in the Hessian, conjugate gradients correct each step this far.
_MAX_ROUNDING, _INEXACT_RTOL = 0.1, 1e-3
# Multiples of a classifier's Newton step to try. So many columns nearly separate the classes, and
# then the plain step falls far short.
_LENGTHS = 1.25 ** np.arange(1, 13)
# So many random vectors estimate each coefficient's deviation to within a factor of about 2.
_SKETCH = 8


class _Factors(NamedTuple):
    # The curvature if the columns had no ties. It only parts them from the intercept.
    untied: Curvature
    # The roots of the rows' weights in the Hessian.
    roots: Float[Array, "n 1"]
    # L and L + I.
    triangles: tuple[Float[Array, "n n"], Float[Array, "n n"]]


class _Root(NamedTuple):
    """The `Root` of the Hessian, which is applied through products with the rows."""

    block: Block
    factors: _Factors

    def whiten(self, gradient: Theta) -> Theta:
        untied, _, (plain, shifted) = self.factors
        return self._untie(untied.preconditioner.whiten(gradient), plain, shifted)

    def unwhiten(self, white: Theta) -> Theta:
        untied, _, (plain, shifted) = self.factors
        return untied.preconditioner.unwhiten(self._untie(white, shifted, plain))

    def solve(self, gradient: Theta) -> Theta:
        """Both at once, by Woodbury's identity, at half the cost."""
        (preconditioner, *_), _, (plain, _) = self.factors
        return preconditioner.unwhiten(self._untie(preconditioner.whiten(gradient), plain, plain))

    def _untie(self, values: Theta, first: Array, second: Array) -> Theta:
        preconditioner, roots = self.factors.untied.preconditioner, self.factors.roots
        is_tied = np.arange(len(values))[:, None] >= (preconditioner.mean is not None)
        per_row = roots * self.block.times(preconditioner.unwhiten(xp.where(is_tied, values, 0)))
        per_row = solve_lower(first, per_row)
        per_row = solve_lower(second, per_row, transposed=True)
        ties = preconditioner.whiten(self.block.transposed_times(roots * per_row))
        return values - xp.where(is_tied, ties, 0)


class _State(NamedTuple):
    progress: Progress
    # A classifier's. That of least squares never changes, and stays outside the loop.
    factors: Any
    step: Theta
    # What the step may leave undone, and the size of that.
    undone: Theta
    distance: Float[Array, ""]
    goes_on: Bool[Array, ""]


def solve_dual(
    problem: Problem, scaling: Standardisation, rows: Dense, start: Theta
) -> tuple[Standardisation, Outcome]:
    """The scaling that scales the columns by the ridge, and the outcome in that scaling."""
    scaling, rows = rescale(scaling, rows, _scale(problem, rows))
    block, start, tol = rows.in_one_block(), start / scaling.factor[:, None], problem.tol
    objective = Objective(block, problem.ridge * scaling.factor**2, problem.family)
    products = block.row_products()
    rounding = _rounding(block, products)
    is_exact = (problem.l2 > 0).all() & (rounding < _MAX_ROUNDING)
    plain = objective.plain_spreads()
    measure = partial(_measure, objective, block, products, problem.intercept)
    is_fixed = problem.family.has_constant_curvature
    fixed = measure(start) if is_fixed else None
    limit = problem.limit(_MAX_STEPS, can_run=(problem.ridge == 0).sum() <= problem.num_rows)

    def improve(state: _State) -> _State:
        progress = line_search(objective, state.progress, state.step)
        point = progress.point
        root = _Root(block, measure(point.theta) if fixed is None else fixed)
        step = undone = _newton_step(objective, point, root, is_exact)
        if not is_fixed:
            # An exact step errs only by the curvature's change along it, here with room to spare.
            share = 10 * largest_move(objective, point.theta, step) + rounding
            undone = step * xp.where(is_exact, xp.minimum(share, 1), 1)
        distance = estimate_error(
            root.factors.untied, point, undone, problem.intercept, plain
        ).distance
        # An inexact Hessian goes on while it gains, to leave room for what its probe will find.
        gains = ~is_exact & (distance > tol / 100) & (distance < 0.7 * state.distance)
        goes_on = ((distance > tol) | gains) & ~progress.stalled & (progress.steps < limit)
        if not is_fixed:
            length = partial(_best_length, objective, block, point.theta, step)
            step = step * when(goes_on, length, xp.ones_like(tol))
        return _State(progress, None if is_fixed else root.factors, step, undone, distance, goes_on)

    blank = None if is_fixed else placeholder(measure, start)
    zeros, infinity = xp.zeros_like(start), xp.full_like(tol, xp.inf)
    first = _State(before_start(start), blank, zeros, zeros, infinity, YES)
    end = while_loop(lambda state: state.goes_on, improve, first)
    root = _Root(block, end.factors if fixed is None else fixed)
    return scaling, _judge(problem, objective, root, end, is_exact, plain)


def _rounding(block: Block, products: Float[Array, "n n"]) -> Float[Array, ""]:
    """A bound on the relative error of a step."""
    return rounding_share(dot(block.weights, products.diagonal()), products)


def _newton_step(objective: Objective, point: Point, root: _Root, is_exact: Array) -> Theta:
    def corrected() -> Array:
        product = partial(objective.hessian_times, point.theta)
        white = solve_whitened(product, root, root.whiten(point.gradient), _INEXACT_RTOL)[0]
        return root.unwhiten(white)

    return -when(~is_exact, corrected, root.solve(point.gradient))


def _scale(problem: Problem, rows: Dense) -> Float[Array, " d"]:
    """The factors that make the ridge 1.

    In the Hessian, an unpenalised column borrows a ridge that is slight beside its curvature.
    """
    ridge = problem.l2

    def with_borrowed() -> Array:
        squares = rows.reduce(lambda block: block.moments(block.weights))[1, -len(ridge) :]
        trace = 1 + xp.where(ridge > 0, squares / ridge, 0).sum()
        return xp.where(ridge > 0, ridge, epsilon(ridge) ** 0.25 * squares / trace)

    return problem.per_row_of_theta(xp.rsqrt(when((ridge == 0).any(), with_borrowed, ridge)), 1)


def _measure(
    objective: Objective, block: Block, products: Float[Array, "n n"], intercept: bool, theta: Theta
) -> _Factors:
    """The curvature at theta, given the rows' products with each other."""
    weights = objective.row_curvatures(block, theta)[:, 0]
    whitening = whiten_diagonally(block, lambda _: weights, objective.ridge, intercept)
    untied, ones = whitening.curvature(theta.dtype), xp.ones_like(objective.ridge)
    # Under a very weak ridge, rounding would otherwise leave a pivot negative.
    preconditioner, damping = (
        Preconditioner(ones),
        4 * epsilon(ones) * weights * products.diagonal(),
    )
    if intercept:
        shares = weights / untied.total
        means = matmul(products, shares)
        # Centred rows sum to zero. Large rounding errors would gather there, unless it is lifted.
        is_precise = _rounding(block, products) < _MAX_ROUNDING
        lift = xp.where(is_precise, 0, epsilon(ones) ** 0.5 * dot(shares, products.diagonal()))
        means = means - (dot(means, shares) + lift) / 2
        products = products - (means[:, None] + means[None])
        preconditioner = Preconditioner(
            xp.set_at(ones, 0, xp.rsqrt(untied.total)), mean=xp.set_at(untied.mean, 0, 0)
        )
    roots, diagonal = xp.sqrt(weights)[:, None], np.diag_indices(len(weights))
    factor = cholesky(xp.add_at(products * (roots * roots.T), diagonal, 1 + damping))
    return _Factors(
        untied._replace(preconditioner=preconditioner),
        roots,
        (factor, xp.add_at(factor, diagonal, 1)),
    )


def _best_length(objective: Objective, block: Block, theta: Theta, step: Theta) -> Float[Array, ""]:
    """The longest of `_LENGTHS` at which the objective is still falling, or else 1."""
    lengths, move = xp.constant(_LENGTHS, step), block.times(step)[:, 0]
    logits = objective.logits(block, theta).T + lengths[:, None] * move[None]
    residuals = vmap(lambda z: objective.family.gradient(z[:, None], block.y)[:, 0])(logits)
    of_ridge = objective.ridge[:, None] * step
    slopes = (
        matmul(residuals, block.weights * move)
        + dot(of_ridge, theta)
        + lengths * dot(of_ridge, step)
    )
    return xp.where(slopes < 0, lengths, 1).max()


def _judge(
    problem: Problem,
    objective: Objective,
    root: _Root,
    end: _State,
    is_exact: Array,
    plain: Array | None,
) -> Outcome:
    point, untied, step = end.progress.point, root.factors.untied, end.step
    noise = xp.constant(standard_normal((len(step), _SKETCH)), step)
    curvature = untied._replace(deviations=xp.sqrt((root.unwhiten(noise) ** 2).mean(1)))

    probe = partial(least_curvature, partial(objective.hessian_times, point.theta), root, step)
    floor = when(~is_exact & (end.distance <= problem.tol), probe, xp.ones_like(problem.tol))
    error = estimate_error(curvature, point, end.undone / floor, problem.intercept, plain)
    move = move_if(YES, objective, point.theta, step / floor)
    converged = verdict(error, problem.tol, curvature.trusted, move).converged

    loss, steps = point.loss + dot(point.gradient, step) / 2, end.progress.steps
    outcome = Outcome(point.theta + step, loss, steps, converged, curvature)
    return outcome.for_derivatives(lambda: Preconditioner(root.unwhiten(xp.eye(len(step), step))))
