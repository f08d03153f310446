"""Ridge regression's leave-one-out errors, exactly and from one factorisation for all penalties."""

from dataclasses import replace
from functools import partial

from jaxtyping import Array, Bool, Float

from jaxreg.backend import xp
from jaxreg.backend.linalg import eigh
from jaxreg.backend.xp import matmul
from jaxreg.design.block import Block
from jaxreg.design.sums import gram
from jaxreg.models.inputs import Inputs
from jaxreg.models.program import Spec, as_problem, for_each_fit
from jaxreg.precision import epsilon
from jaxreg.solvers.problem import Problem
from jaxreg.solvers.standardisation import rescale, standardise_rows
from jaxreg.solvers.whitening import whiten_fully
from jaxreg.tuning.grid import Grid

# The most that rounding may change a row's error by, as a share of it.
_ACCURACY = {"float32": 1e-2, "float64": 1e-5}


def leave_one_out(
    inputs: Inputs, grid: Grid, aliased: Bool[Array, " p"], spec: Spec
) -> tuple[Float[Array, " L"], Float[Array, " L"]]:
    """The mean squared error and its standard error; NaN where rounding would decide them."""
    problem = as_problem(inputs, spec)
    factors = xp.ones_like(problem.l2) if grid.factors is None else grid.factors
    count = problem.total_weight
    # The penalty is added to a mean, which is now over one observation fewer.
    l2 = grid.l2.astype(spec.dtype) * (count - 1) / count
    errors = partial(_errors, l2=l2, factors=factors.astype(spec.dtype), aliased=aliased)
    sums = for_each_fit(errors, problem, spec).reshape(-1, 2, len(l2))
    # The responses' errors are taken together, as if each were one more observation.
    mean, square = sums.mean(0)
    return mean, xp.sqrt(xp.maximum(square - mean**2, 0) / (count - 1))


def _errors(problem: Problem, l2: Array, factors: Array, aliased: Array) -> Float[Array, "2 L"]:
    """The mean squared error of each penalty, above the mean of its square."""
    scaling, rows = standardise_rows(problem)
    scaling, rows = rescale(
        scaling, rows, problem.per_row_of_theta(1 - aliased.astype(l2.dtype), 1)
    )
    rows, count = replace(rows, workspace=len(l2)), problem.total_weight
    factors, held = problem.per_row_of_theta(factors, 0), 1 - scaling.factor

    # A basis that is orthonormal at a middling penalty, and diagonalises the penalty as well.
    logs = xp.log(xp.stop_gradient(xp.where(l2 > 0, l2, 1)))
    middle = xp.nan_to_num(xp.exp(logs.sum() / (l2 > 0).sum(dtype=l2.dtype)))
    identity = xp.eye(len(factors), l2)
    basis, trusted, *_ = whiten_fully(rows, lambda b: b.weights, middle * factors + held, identity)
    penalty, rotation = eigh(gram(basis, factors))
    basis = matmul(basis, rotation)
    curvature = 1 + penalty[:, None] * (l2 - middle)[None]

    moments = rows.reduce(lambda block: block.transposed_times((block.weights * block.y)[:, None]))
    coefficients = matmul(basis.T, moments) / curvature

    def visit(block: Block) -> tuple[Array, Array]:
        white, counts = block.times(basis), block.weights[:, None] > 0
        spare = xp.where(counts, 1 - matmul(white**2, 1 / curvature) / count, 1)
        squares = ((block.y[:, None] - matmul(white, coefficients)) / spare) ** 2
        sums = xp.stack([matmul(block.weights, squares), matmul(block.weights, squares**2)])
        return sums, (1 / abs(spare)).max(0)

    sums, magnification = rows.reduce(visit, lambda a, b: (a[0] + b[0], xp.maximum(a[1], b[1])))
    condition = xp.maximum(curvature.max(0), 1) / abs(curvature).min(0)
    rounding = xp.stop_gradient(epsilon(l2) * condition * magnification)
    is_accurate = trusted & (rounding < _ACCURACY[l2.dtype.name])
    return (
        xp.where(is_accurate[None], sums, xp.nan)
        * xp.stack([scaling.unit**2, scaling.unit**4])[:, None]
    )
