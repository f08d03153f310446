"""Bare Newton's method for a classifier with few parameters, on rows that fit in one block.

On a small problem the safeguards of `iterate` would cost more than the arithmetic. This loop has
no line search, and is judged once, at its end. If it went astray, the caller takes a safer route.
"""

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Array, Float

from jaxreg.backend import xp
from jaxreg.backend.control import count, vmap, while_loop
from jaxreg.backend.linalg import cholesky_inverse
from jaxreg.backend.xp import matmul
from jaxreg.design.block import Block, Columns, upper_triangle
from jaxreg.design.dense import Dense
from jaxreg.maths.families import Family
from jaxreg.maths.families.family import Transposed
from jaxreg.solvers.convergence import estimate_error, rounding_share, verdict
from jaxreg.solvers.objective import Objective, Point, dot
from jaxreg.solvers.preconditioner import Curvature
from jaxreg.solvers.problem import Outcome, Problem, Theta
from jaxreg.solvers.whitening import is_well_conditioned, vetted

_MAX_ROWS_BY_COLUMNS = 2**13
# A softmax step may double the largest logit, and add this much. Longer ones often overshoot.
_MAX_GROWTH = 3


class _State(NamedTuple):
    theta: Theta
    step: Theta
    # The data's part of the Hessian, and the root of the inverse of all of it.
    gram: Float[Array, "dk dk"]
    root: Float[Array, "dk dk"]
    # The mean square of the last step's change in the logits; infinite if it was shortened.
    moved: Float[Array, ""]
    steps: Array


class _Terms(NamedTuple):
    """The objective's rows, in the layout that is fastest for their number."""

    Z: Block | Columns
    block: Block
    family: Family

    def times(self, theta: Theta) -> Transposed:
        return _each(self.Z.times, self.family.expand(theta).T)

    def logits(self, theta: Theta) -> Transposed:
        z, offset = self.times(theta), self.block.offset
        return z if offset is None else z + offset.T

    def at(self, z: Transposed) -> tuple[Array, Array]:
        """Each row's weighted gradient and Hessian."""
        slopes, hessians = self.family.gradient_and_hessians(z, self.block.y)
        weights = self.block.weights[None]
        return weights * slopes, weights * hessians

    def gram(self, hessians: Array) -> Float[Array, "dk dk"]:
        if len(hessians) == 1:
            return self.Z.gram(hessians[0])
        grams = _each(self.Z.gram, hessians)[upper_triangle(self.family.num_free)[2]]
        k, _, d, _ = grams.shape
        return grams.transpose(2, 0, 3, 1).reshape(d * k, d * k)

    def curvatures(self, hessians: Array) -> Float[Array, " m"]:
        """The mean of each row's diagonal."""
        if len(hessians) == 1:
            return hessians[0]
        diagonal = upper_triangle(self.family.num_free)[2].diagonal()
        return xp.asarray(sum(hessians[at] for at in diagonal) / len(diagonal))

    def largest(self, values: Transposed, hessians: Array) -> Float[Array, ""]:
        """The largest magnitude among the rows that add to the Hessian."""
        return xp.where(self.curvatures(hessians)[None] > 0, abs(values), 0).max()


def _each(function: Callable[[Array], Array], stacked: Array) -> Array:
    return function(stacked[0])[None] if len(stacked) == 1 else vmap(function)(stacked)


def solve_by_newton(problem: Problem, rows: Dense, start: Theta) -> Outcome:
    objective = Objective(rows.whole(), problem.ridge, problem.family)
    limit, from_null = problem.limit(15 if start.shape[1] == 1 else 25), problem.init is None
    return bare_newton(objective, start, problem.tol, limit, problem.intercept, from_null)


def bare_newton(
    objective: Objective, start: Theta, tol: Array, limit: Array, intercept: bool, from_null: bool
) -> Outcome:
    """Newton's steps from `start`, which is the fit with no features if `from_null`."""
    block, family, k = objective.rows, objective.family, start.shape[1]
    assert isinstance(block, Block)
    Z = block if xp.is_jax(start) and len(block.Z) > _MAX_ROWS_BY_COLUMNS else block.by_columns()
    terms, ridge = _Terms(Z, block, family), objective.ridge.repeat(k)
    of_ridge = xp.diag(ridge)

    def improve(state: _State) -> _State:
        z = terms.logits(state.theta)
        residuals, hessians = terms.at(z)
        gram = terms.gram(hessians)
        root = cholesky_inverse(gram + of_ridge)
        gradient = family.contract(_each(Z.transposed_times, residuals).T).ravel()
        white = matmul(gradient + ridge * state.theta.ravel(), root)
        decrement, step = matmul(white, white), -matmul(root, white).reshape(start.shape)
        moved = decrement / (gram[0, 0] if intercept else hessians[0].sum())
        if k > 1:
            size, move = (terms.largest(x, hessians) for x in (z, terms.times(step)))
            share = xp.minimum((_MAX_GROWTH + size) / move, 1)
            step, moved = share * step, xp.where(share < 1, xp.inf, moved)
        elif from_null and family.num_classes:
            # The first decrement is the R² of the labels. Dividing the step by 1 - R² gives linear
            # discriminant analysis, which is much nearer the optimum.
            step /= xp.where(state.steps == 0, xp.maximum(1 - decrement, 0.4), 1)
        return _State(state.theta + step, step, gram, root, moved, state.steps + 1)

    def unfinished(state: _State) -> Array:
        # A step leaves an error of about its own square, which this keeps far below the tolerance.
        # Softmax's rarer classes count for little in the mean, and need a wider margin.
        return (state.moved >= tol / (1e3 if k == 1 else 1e5)) & (state.steps < limit)

    square, infinity = xp.zeros((start.size,) * 2, start), xp.full_like(tol, xp.inf)
    first = _State(start, xp.zeros_like(start), square, square, infinity, count(0))
    return _judge(terms, objective, while_loop(unfinished, improve, first), tol, intercept)


def _judge(
    terms: _Terms, objective: Objective, end: _State, tol: Array, intercept: bool
) -> Outcome:
    """Apply the convergence test to what the last step can have left undone."""
    theta, z, ridge = end.theta, terms.logits(end.theta), objective.ridge
    (residuals, hessians), losses = terms.at(z), terms.family.row_losses(z, terms.block.y)
    curvatures = terms.curvatures(hessians)
    curvature = _curvature(terms, ridge, end, curvatures, intercept)

    if terms.family.has_steady_curvature:
        move = terms.largest(terms.times(end.step), hessians)
    else:
        move = objective.curvature_change(terms.block, theta, -end.step)
    # The step was exact but for the curvature's change along it, and the Gram matrix's rounding.
    rounding = rounding_share(curvature.inflation.sum(), end.gram)
    undone = (min(len(residuals), 2) * move + rounding) * end.step

    loss = (terms.block.weights * losses).sum() + dot(ridge[:, None] * theta, theta) / 2
    point = Point(theta, loss, xp.zeros_like(theta), xp.sqrt((residuals**2).sum()))
    error = estimate_error(curvature, point, undone, intercept, objective.plain_spreads())
    converged = verdict(error, tol, curvature.trusted & xp.isfinite(end.moved), move).converged
    return Outcome(theta, loss, end.steps, converged, curvature)


def _curvature(
    terms: _Terms, ridge: Array, end: _State, curvatures: Array, intercept: bool
) -> Curvature:
    """The curvature where the last step began."""
    d, k = end.theta.shape
    blocks = end.gram.reshape(d, k, d, k)
    gram = end.gram if k == 1 else blocks.trace(axis1=1, axis2=3) / k
    basis = end.root if k == 1 else cholesky_inverse(gram + xp.diag(ridge))
    total = gram[0, 0] if intercept else curvatures.sum()
    whitening = vetted(
        gram, total, ridge, basis, lambda v: matmul(curvatures, terms.Z.times(v) ** 2)
    )
    curvature = whitening.curvature(ridge.dtype)
    if k == 1:
        return curvature

    # Derivatives are preconditioned by one factor for the features and one for the classes.
    inverse = matmul(basis, basis.T)
    average = (blocks * inverse[:, None, :, None]).sum((0, 2))
    average += matmul(ridge, inverse.diagonal()) * xp.eye(k, ridge)
    preconditioner = curvature.preconditioner._replace(
        classes=cholesky_inverse(average / d), scale=xp.ones_like(end.theta)
    )
    deviations = xp.norm(end.root.reshape(d, -1), axis=1)
    curvature = curvature._replace(preconditioner=preconditioner, deviations=deviations)
    return curvature._replace(trusted=curvature.trusted & is_well_conditioned(curvature.inflation))
