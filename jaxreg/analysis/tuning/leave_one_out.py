"""Ridge regression's leave-one-out errors, exactly and from one factorisation for all penalties."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxreg.analysis.tuning.grid import Grid
from jaxreg.design.block import Block
from jaxreg.design.sums import gram
from jaxreg.models.inputs import Inputs
from jaxreg.models.program import Spec, as_problem, one_fit_per_output
from jaxreg.precision import epsilon, matmul
from jaxreg.solvers.factorise import one_at_a_time
from jaxreg.solvers.frame import enter, rescale
from jaxreg.solvers.problem import Problem
from jaxreg.solvers.whitening import whiten_fully

# The most that rounding may change a row's error by, as a share of it.
_ACCURACY = {"float32": 1e-2, "float64": 1e-5}


@partial(jax.jit, static_argnames="spec")
def leave_one_out(
    inputs: Inputs, grid: Grid, aliased: Bool[Array, " p"], spec: Spec
) -> tuple[Float[Array, " L"], Float[Array, " L"]]:
    """The mean squared error and its standard error; NaN where rounding would decide them."""
    problem = as_problem(inputs, spec)
    factors = jnp.ones_like(problem.l2) if grid.factors is None else grid.factors
    count = problem.total_weight
    # The penalty is added to a mean, which is now over one observation fewer.
    l2 = grid.l2.astype(spec.dtype) * (count - 1) / count
    errors = partial(_errors, l2=l2, factors=factors.astype(spec.dtype), aliased=aliased)
    sums: Any = one_fit_per_output(errors, problem, spec) if spec.outputs else errors(problem)[None]
    # The responses' errors are taken together, as if each were one more observation.
    mean, square = sums.mean(0)
    return mean, jnp.sqrt(jnp.maximum(square - mean**2, 0) / (count - 1))


def _errors(problem: Problem, l2: Array, factors: Array, aliased: Array) -> Any:
    """The mean squared error of each penalty, above the mean of its square."""
    frame, rows = enter(problem)
    frame, rows = rescale(frame, rows, problem.per_row_of_theta(1 - aliased.astype(l2.dtype), 1))
    rows, count = replace(rows, workspace=len(l2)), problem.total_weight
    factors, held = problem.per_row_of_theta(factors, 0), 1 - frame.factor

    # A basis that is orthonormal at a middling penalty, and diagonalises the penalty as well.
    positive = lax.stop_gradient(jnp.where(l2 > 0, l2, jnp.nan))
    middle = jnp.nan_to_num(jnp.exp(jnp.nanmean(jnp.log(positive))))
    identity = jnp.eye(len(factors), dtype=l2.dtype)
    basis, trusted, *_ = whiten_fully(rows, lambda b: b.weights, middle * factors + held, identity)
    penalty, rotation = one_at_a_time(jnp.linalg.eigh, gram(basis, factors))
    basis = matmul(basis, rotation)
    curvature = 1 + penalty[:, None] * (l2 - middle)[None]

    pull = rows.reduce(lambda block: block.transposed_times((block.weights * block.y)[:, None]))
    coefficients = matmul(basis.T, pull) / curvature

    def visit(block: Block) -> tuple[Array, Array]:
        white, counts = block.times(basis), block.weights[:, None] > 0
        spare = jnp.where(counts, 1 - matmul(white**2, 1 / curvature) / count, 1)
        squares = ((block.y[:, None] - matmul(white, coefficients)) / spare) ** 2
        sums = jnp.stack([matmul(block.weights, squares), matmul(block.weights, squares**2)])
        return sums, (1 / jnp.abs(spare)).max(0)

    sums, magnification = rows.reduce(visit, lambda a, b: (a[0] + b[0], jnp.maximum(a[1], b[1])))
    condition = jnp.maximum(curvature.max(0), 1) / jnp.abs(curvature).min(0)
    rounding = lax.stop_gradient(epsilon(l2) * condition * magnification)
    is_accurate = trusted & (rounding < _ACCURACY[l2.dtype.name])
    return (
        jnp.where(is_accurate[None], sums, jnp.nan)
        * jnp.stack([frame.unit**2, frame.unit**4])[:, None]
    )
