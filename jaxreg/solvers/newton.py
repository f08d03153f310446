"""Bare Newton's method for a classifier with few parameters, on rows that fit in one block.

On a small problem the safeguards of `iterate` would cost more than the arithmetic. This loop has
no line search, and is judged once, at its end. If it went astray, the caller takes a safer route.
"""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float

from jaxreg.backend import xp
from jaxreg.backend.control import count, select, vmap, while_loop
from jaxreg.backend.linalg import cholesky_inverse
from jaxreg.backend.xp import matmul
from jaxreg.design.block import FEW_COLUMNS, Block, Columns, upper_triangle
from jaxreg.design.dense import Dense
from jaxreg.maths.families import Family
from jaxreg.maths.families.family import Transposed
from jaxreg.solvers.convergence import MAX_MOVE, estimate_error, rounding_share, verdict
from jaxreg.solvers.objective import Objective, Point, dot
from jaxreg.solvers.preconditioner import Curvature
from jaxreg.solvers.problem import Outcome, Problem, Theta
from jaxreg.solvers.standardisation import without_masks
from jaxreg.solvers.whitening import is_well_conditioned, vetted

_MAX_ROWS_BY_COLUMNS = 2**13
# A softmax step may double the largest logit, and add this much. Longer ones often overshoot.
_MAX_GROWTH = 3


class _State(NamedTuple):
    theta: Theta
    z: Transposed
    # The data's part of the last Hessian, and the root of the inverse of all of it.
    gram: Float[Array, "dk dk"]
    root: Float[Array, "dk dk"]
    # How far the last step, and all of them, moved the log-odds of any row that has curvature,
    # or for an unsteady family the logarithm of its curvature.
    move: Float[Array, ""]
    travelled: Float[Array, ""]
    steps: Array


class Terms(NamedTuple):
    """The objective's rows, in the layout that is fastest for their number."""

    Z: Block | Columns
    block: Block
    family: Family
    # For each entry of the flattened theta.
    ridge: Float[Array, " dk"]

    @staticmethod
    def of(objective: Objective) -> "Terms":
        block, family = objective.rows, objective.family
        assert isinstance(block, Block)
        is_long, is_wide = len(block.y) > _MAX_ROWS_BY_COLUMNS, len(objective.ridge) > FEW_COLUMNS
        by_rows = is_long if xp.is_jax(block.y) else is_wide
        ridge = objective.ridge.repeat(family.num_free)
        return Terms(block if by_rows else block.by_columns(), block, family, ridge)

    def times(self, theta: Theta) -> Transposed:
        if self.family.num_logits == 1:
            return self.Z.times(theta[:, 0])[None]
        return vmap(self.Z.times)(self.family.expand(theta).T)

    def logits(self, theta: Theta) -> Transposed:
        z, offset = self.times(theta), self.block.offset
        return z if offset is None else z + offset.T

    def gradient(self, residuals: Transposed, theta: Theta) -> Float[Array, " dk"]:
        if len(residuals) == 1:
            of_rows = self.Z.transposed_times(residuals[0])
        else:
            of_rows = self.family.contract(vmap(self.Z.transposed_times)(residuals).T).ravel()
        return of_rows + self.ridge * theta.ravel()

    def gram(self, hessians: Array) -> Float[Array, "dk dk"]:
        if len(hessians) == 1:
            return self.Z.gram(hessians[0])
        grams = vmap(self.Z.gram)(hessians)[upper_triangle(self.family.num_free)[2]]
        k, _, d, _ = grams.shape
        return grams.transpose(2, 0, 3, 1).reshape(d * k, d * k)

    def curvatures(self, hessians: Array) -> Float[Array, "1 m"]:
        """The mean of each row's diagonal."""
        if len(hessians) == 1:
            return hessians
        diagonal = upper_triangle(self.family.num_free)[2].diagonal()
        return xp.asarray(sum(hessians[at] for at in diagonal) / len(diagonal))[None]


def solve_by_newton(problem: Problem, rows: Dense, start: Theta) -> Outcome:
    objective = Objective(rows.in_one_block(), problem.ridge, problem.family)
    limit, from_null = problem.limit(15 if start.shape[1] == 1 else 25), problem.init is None
    terms = Terms.of(objective)
    # A step and the judge's after it leave an error of about its cube, far below the tolerance.
    goal = xp.minimum(problem.tol / 100, MAX_MOVE**3)
    end = bare_newton(terms, start, goal, limit, from_null)
    outcome = _judge(terms, objective, end, problem.tol, problem.intercept)
    return outcome._replace(converged=outcome.converged & (end.move**3 <= goal))


def bare_newton(
    terms: Terms, start: Theta, goal: Array | float, limit: Array, from_null: bool
) -> _State:
    """Step until a move's cube is below `goal`. `from_null` says that `start` has no features."""
    block, family, k = terms.block, terms.family, start.shape[1]
    of_ridge, weights = xp.diag(terms.ridge), block.weights[None]

    def improve(state: _State) -> _State:
        slopes, hessians = family.gradient_and_hessians(state.z, block.y)
        hessians = weights * hessians
        gram = terms.gram(hessians)
        root = cholesky_inverse(gram + of_ridge)
        white = matmul(terms.gradient(weights * slopes, state.theta), root)
        if k == 1 and from_null and family.num_classes:
            white = _as_discriminant(white, state.steps == 0)
        step = matmul(root, white).reshape(start.shape)
        change, counts = terms.times(step), terms.curvatures(hessians) > 0
        if family.has_steady_curvature:
            move = _largest(change, counts)
        else:
            moves = family.curvature_change(state.z.T, block.y, -change.T)
            move = xp.where(weights.T > 0, moves, 0).max()
        if k > 1:
            z = state.z if block.offset is None else without_masks(state.z)
            share = xp.minimum((_MAX_GROWTH + _largest(z, counts)) / move, 1)
            step, change, move = share * step, share * change, 2 * share * move
        theta, z, travelled = state.theta - step, state.z - change, state.travelled + move
        return _State(theta, z, gram, root, move, travelled, state.steps + 1)

    def unfinished(state: _State) -> Array:
        return (state.move**3 > goal * xp.minimum(state.travelled, 1)) & (state.steps < limit)

    square, zero = xp.zeros((start.size,) * 2, start), xp.zeros((), start)
    first = _State(start, terms.logits(start), square, square, zero + xp.inf, zero, count(0))
    return while_loop(unfinished, improve, first)


def _largest(values: Transposed, counts: Bool[Array, "1 m"]) -> Float[Array, ""]:
    return abs(values).max(initial=0, where=counts)


def _as_discriminant(white: Array, is_first: Array) -> Array:
    """Dividing the first step by 1 - R² gives discriminant analysis, much nearer the optimum."""
    if not (xp.is_jax(is_first) or is_first):
        return white
    return select(is_first, white / xp.maximum(1 - dot(white, white), 0.4), white)


def _judge(terms: Terms, objective: Objective, end: _State, tol: Array, intercept: bool) -> Outcome:
    """Take one more step with the last Hessian, and test what that can have left undone."""
    block, z = terms.block, terms.logits(end.theta)
    losses, slopes = terms.family.loss_and_gradient(z, block.y)
    residuals = block.weights[None] * slopes
    white = matmul(terms.gradient(residuals, end.theta), end.root)
    step, flat = -matmul(end.root, white).reshape(end.theta.shape), end.theta.ravel()
    loss = (block.weights * losses).sum() + (dot(terms.ridge * flat, flat) - dot(white, white)) / 2

    curvature = _curvature(terms, objective.ridge, end, z, intercept)
    # The step was exact but for the curvature's change, and the Gram matrix's rounding.
    undone = (end.move + rounding_share(curvature.inflation.sum(), end.gram)) * step
    point = Point(end.theta + step, loss, step, xp.norm(residuals))
    error = estimate_error(curvature, point, undone, intercept, objective.plain_spreads())
    converged = verdict(error, tol, curvature.trusted, end.move).converged
    return Outcome(point.theta, loss, end.steps, converged, curvature)


def _curvature(
    terms: Terms, ridge: Array, end: _State, z: Transposed, intercept: bool
) -> Curvature:
    """The curvature where the last step began, from which that at `z` hardly differs."""
    d, k = end.theta.shape

    def of_rows() -> Float[Array, " m"]:
        hessians = terms.family.gradient_and_hessians(z, terms.block.y)[1]
        return terms.block.weights * terms.curvatures(hessians)[0]

    blocks = end.gram.reshape(d, k, d, k)
    gram = end.gram if k == 1 else blocks.trace(axis1=1, axis2=3) / k
    basis = end.root if k == 1 else cholesky_inverse(gram + xp.diag(ridge))
    total = gram[0, 0] if intercept else of_rows().sum()
    whitening = vetted(gram, total, ridge, basis, lambda v: dot(of_rows(), terms.Z.times(v) ** 2))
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
