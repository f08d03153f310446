"""Newton's method for a ridge fit with more columns than rows, through a matrix of the rows' size.

Scaled by the ridge, the Hessian is I + A'A, where A holds the weighted rows. If LL' = I + AA', then
I - A'(L')⁻¹(L + I)⁻¹A whitens it. Only the weights change from step to step, so the rows' products
are taken once, and a step costs n³/3 operations in place of d³.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxreg.design.batching import when
from jaxreg.design.block import Block
from jaxreg.design.compressed import Compressed
from jaxreg.design.dense import Dense
from jaxreg.design.shards import count_shards
from jaxreg.precision import epsilon, matmul
from jaxreg.solvers.accuracy import MAX_MOVE, estimate_error, largest_move, rounding_share
from jaxreg.solvers.conjugate import least_curvature, solve_whitened
from jaxreg.solvers.factorise import cholesky, solve_lower
from jaxreg.solvers.frame import Frame, rescale
from jaxreg.solvers.metric import MAX_HESSIAN_SIZE, Geometry, Metric
from jaxreg.solvers.objective import Objective, Point, dot
from jaxreg.solvers.problem import Outcome, Problem, Theta
from jaxreg.solvers.steps import Progress, before_start, line_search
from jaxreg.solvers.whitening import whiten_diagonally

# The method pays above this many columns. It copies X, which limits the entries.
_MIN_COLUMNS, _MAX_ENTRIES = 128, 2**27
_MAX_STEPS = 60
# With more rounding than this in the Hessian, conjugate gradients correct each step this far.
_MAX_ROUNDING, _INEXACT_RTOL = 0.1, 1e-3
# Multiples of a classifier's Newton step to try. So many columns nearly separate the classes, and
# then the plain step falls far short.
_LENGTHS = 1.25 ** np.arange(1, 13)
# So many random vectors estimate each coefficient's deviation to within a factor of about 2.
_SKETCH = 8


class _Curvature(NamedTuple):
    # The geometry if the columns had no ties, whose metric only parts them from the intercept.
    untied: Geometry
    # The roots of the rows' weights in the Hessian.
    roots: Float[Array, "n 1"]
    # L and L + I.
    factors: tuple[Float[Array, "n n"], Float[Array, "n n"]]


class _Root(NamedTuple):
    """The `Root` of the Hessian, which is applied through products with the rows."""

    block: Block
    curvature: _Curvature

    def whiten(self, gradient: Theta) -> Theta:
        untied, _, (plain, shifted) = self.curvature
        return self._untie(untied.metric.whiten(gradient), plain, shifted)

    def colour(self, white: Theta) -> Theta:
        untied, _, (plain, shifted) = self.curvature
        return untied.metric.colour(self._untie(white, shifted, plain))

    def _untie(self, values: Theta, first: Array, second: Array) -> Theta:
        metric, roots = self.curvature.untied.metric, self.curvature.roots
        is_tied = np.arange(len(values))[:, None] >= (metric.mean is not None)
        per_row = roots * self.block.times(metric.colour(jnp.where(is_tied, values, 0)))
        per_row = solve_lower(first, per_row)
        per_row = solve_lower(second, per_row, transposed=True)
        ties = metric.whiten(self.block.transposed_times(roots * per_row))
        return values - jnp.where(is_tied, ties, 0)


class _State(NamedTuple):
    progress: Progress
    # A classifier's. That of least squares never changes, and stays outside the loop.
    curvature: Any
    step: Theta
    # What the step may leave undone, and the size of that.
    undone: Theta
    distance: Float[Array, ""]
    goes_on: Bool[Array, ""]


def is_broad(problem: Problem) -> bool:
    """Whether a dense X has so few rows that a matrix of their size beats the Hessian."""
    if isinstance(problem.X, Compressed) or count_shards(problem.X) > 1:
        return False
    n, p = problem.X.shape
    return bool(p > max(n, _MIN_COLUMNS) and n <= MAX_HESSIAN_SIZE and n * p <= _MAX_ENTRIES)


def solve_broad(problem: Problem, frame: Frame, rows: Dense, start: Theta) -> tuple[Frame, Outcome]:
    """The frame that scales the columns by the ridge, and the outcome in that frame."""
    frame, rows = rescale(frame, rows, _scale(problem, rows))
    block, start, tol = rows.whole(), start / frame.factor[:, None], problem.tol
    objective = Objective(block, problem.ridge * frame.factor**2, problem.family)
    products = block.row_products()
    rounding = _rounding(block, products)
    is_exact = (problem.l2 > 0).all() & (rounding < _MAX_ROUNDING)
    measure = partial(_measure, objective, block, products, problem.intercept)
    is_fixed = problem.family.quadratic
    fixed_curvature = measure(start) if is_fixed else None
    limit = problem.limit(_MAX_STEPS, can_run=(problem.ridge == 0).sum() <= problem.num_rows)

    def improve(state: _State) -> _State:
        progress = line_search(objective, state.progress, state.step)
        point = progress.point
        root = _Root(block, measure(point.theta) if fixed_curvature is None else fixed_curvature)
        step = undone = _newton_step(objective, point, root, is_exact)
        if not is_fixed:
            # An exact step errs only by the curvature's change along it, here with room to spare.
            share = 10 * largest_move(objective, point.theta, step) + rounding
            undone *= jnp.where(is_exact, jnp.minimum(share, 1), 1)
        distance = estimate_error(root.curvature.untied, point, undone, problem.intercept).distance
        # An inexact Hessian goes on while it gains, to leave room for what its probe will find.
        gains = ~is_exact & (distance > tol / 100) & (distance < 0.7 * state.distance)
        goes_on = ((distance > tol) | gains) & ~progress.stalled & (progress.steps < limit)
        if not is_fixed:
            step *= jnp.where(goes_on, _best_length(objective, block, point.theta, step), 1)
        curvature = None if is_fixed else root.curvature
        return _State(progress, curvature, step, undone, distance, goes_on)

    blank = None if is_fixed else jax.tree.map(jnp.zeros_like, jax.eval_shape(measure, start))
    zeros, infinity = jnp.zeros_like(start), jnp.full_like(tol, jnp.inf)
    first = _State(before_start(start), blank, zeros, zeros, infinity, jnp.array(True))
    end = lax.while_loop(lambda state: state.goes_on, improve, first)
    root = _Root(block, end.curvature if fixed_curvature is None else fixed_curvature)
    return frame, _judge(problem, objective, root, end, is_exact)


def _rounding(block: Block, products: Float[Array, "n n"]) -> Float[Array, ""]:
    """A bound on the relative error of a step."""
    return rounding_share(dot(block.weights, products.diagonal()), products)


def _newton_step(objective: Objective, point: Point, root: _Root, is_exact: Array) -> Theta:
    white = root.whiten(point.gradient)

    def corrected() -> Array:
        product = partial(objective.hessian_times, point.theta)
        return solve_whitened(product, root, white, _INEXACT_RTOL)[0]

    return -root.colour(when(~is_exact, corrected, white))


def _scale(problem: Problem, rows: Dense) -> Float[Array, " d"]:
    """The factors that make the ridge 1.

    In the Hessian, an unpenalised column borrows a ridge that is slight beside its curvature.
    """
    ridge = problem.l2

    def with_borrowed() -> Array:
        squares = rows.reduce(lambda block: block.moments(block.weights))[1, -len(ridge) :]
        trace = 1 + jnp.where(ridge > 0, squares / ridge, 0).sum()
        return jnp.where(ridge > 0, ridge, epsilon(ridge) ** 0.25 * squares / trace)

    return problem.per_row_of_theta(lax.rsqrt(when((ridge == 0).any(), with_borrowed, ridge)), 1)


def _measure(
    objective: Objective, block: Block, products: Float[Array, "n n"], intercept: bool, theta: Theta
) -> _Curvature:
    """The curvature at theta, given the rows' products with each other."""
    weights = block.weights * objective.family.curvature(objective.logits(block, theta))[:, 0]
    whitening = whiten_diagonally(block, lambda _: weights, objective.ridge, intercept)
    untied, ones = whitening.geometry(theta.dtype), jnp.ones_like(objective.ridge)
    # Under a very weak ridge, rounding would otherwise leave a pivot negative.
    metric, damping = Metric(ones), 4 * epsilon(ones) * weights * products.diagonal()
    if intercept:
        shares = weights / untied.curvature
        means = matmul(products, shares)
        # Centred rows sum to zero. Large rounding errors would gather there, unless it is lifted.
        is_precise = _rounding(block, products) < _MAX_ROUNDING
        lift = jnp.where(is_precise, 0, epsilon(ones) ** 0.5 * dot(shares, products.diagonal()))
        products = products - means[:, None] - means[None] + (dot(means, shares) + lift)
        metric = Metric(ones.at[0].set(lax.rsqrt(untied.curvature)), mean=untied.mean.at[0].set(0))
    roots, diagonal = jnp.sqrt(weights)[:, None], np.diag_indices(len(weights))
    factor = cholesky(jnp.diag(1 + damping) + roots * products * roots.T)
    return _Curvature(untied._replace(metric=metric), roots, (factor, factor.at[diagonal].add(1)))


def _best_length(objective: Objective, block: Block, theta: Theta, step: Theta) -> Float[Array, ""]:
    """The longest of `_LENGTHS` at which the objective is still falling, or else 1."""
    lengths, move = jnp.asarray(_LENGTHS, step.dtype), block.times(step)[:, 0]
    logits = objective.logits(block, theta).T + lengths[:, None] * move[None]
    residuals = jax.vmap(lambda z: objective.family.gradient(z[:, None], block.y)[:, 0])(logits)
    pull = objective.ridge[:, None] * step
    slopes = matmul(residuals, block.weights * move) + dot(pull, theta) + lengths * dot(pull, step)
    return jnp.where(slopes < 0, lengths, 1).max()


def _judge(
    problem: Problem, objective: Objective, root: _Root, end: _State, is_exact: Array
) -> Outcome:
    point, untied, step = end.progress.point, root.curvature.untied, end.step
    noise = jnp.asarray(np.random.default_rng(0).standard_normal((len(step), _SKETCH)), step.dtype)
    geometry = untied._replace(deviations=jnp.sqrt((root.colour(noise) ** 2).mean(1)))

    probe = partial(least_curvature, partial(objective.hessian_times, point.theta), root, step)
    floor = when(~is_exact & (end.distance <= problem.tol), probe, jnp.ones_like(problem.tol))
    error = estimate_error(geometry, point, end.undone / floor, problem.intercept)
    converged = geometry.trusted & error.is_within(problem.tol)
    if not problem.family.quadratic:
        converged &= largest_move(objective, point.theta, step / floor) <= MAX_MOVE

    loss, steps = point.loss + dot(point.gradient, step) / 2, end.progress.steps
    outcome = Outcome(point.theta + step, loss, steps, converged, jnp.zeros_like(step), geometry)
    if len(step) > MAX_HESSIAN_SIZE:
        return outcome
    return outcome.with_metric(Metric(root.colour(jnp.eye(len(step), dtype=step.dtype))))
