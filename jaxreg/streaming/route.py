"""The compiled part of a streamed fit: the ordinary solvers, arranged to take few passes."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxreg.models.inputs import Inputs
from jaxreg.models.program import as_fit, as_problem
from jaxreg.models.result import Fit
from jaxreg.solvers.fast import certify, set_out
from jaxreg.solvers.hessian import HessianApproximation
from jaxreg.solvers.iterate import Method, Subsample, iterate
from jaxreg.solvers.objective import Objective
from jaxreg.solvers.problem import Solution
from jaxreg.solvers.standardisation import rescale
from jaxreg.solvers.steps import before_start, lbfgs
from jaxreg.streaming.rows import Stream, Streamed, StreamedProblem
from jaxreg.streaming.source import Batch, fit_numbers, own_column

# An exact softmax Hessian saves dozens of passes, so it is worth much more work than in memory.
_JOINT_PARAMETERS, _JOINT_LOGITS = 1024, 32


@partial(jax.jit, static_argnames="is_careful")
def run_streamed(
    stand_ins: Inputs, stream: Stream, aliased: Bool[Array, " p"], is_careful: bool
) -> tuple[Fit, Float[Array, "p K"]]:
    """The fit and its separating direction. The fast method leaves out the `aliased` columns."""
    spec = stream.spec
    problem = as_problem(stand_ins, spec)
    is_guided = not is_careful and problem.l1 is None

    def solve(k: Array) -> Solution:
        rows = Batch(problem.X, problem.y, problem.weights, problem.offset).for_output(k, spec)
        own = replace(problem, **rows._asdict())
        if spec.has_separate_fits and problem.init is not None:
            own = replace(own, init=own_column(problem.init, k, spec))
        own = StreamedProblem.of(own, replace(stream, k=k))
        if is_guided:
            return _guided(own, own.per_row_of_theta(aliased, False))
        solution: Solution = careful(own) if is_careful else quick(own)
        return solution

    if not spec.has_separate_fits:
        return as_fit(solve(stream.k), problem, spec)
    return as_fit(lax.map(solve, fit_numbers(spec)), problem, spec)


def _guided(problem: StreamedProblem, aliased: Bool[Array, " d"]) -> Solution:
    """L-BFGS with the sample's Hessian, so that a step is one pass."""
    (d, k), (scaling, rows, start) = problem.shape, set_out(problem)
    scaling, rows = rescale(scaling, rows, (~aliased).astype(start.dtype))
    assert isinstance(rows, Streamed)
    objective = Objective(rows, jnp.where(aliased, 1, problem.ridge), problem.family)
    joint = d * k <= _JOINT_PARAMETERS and k <= _JOINT_LOGITS
    hessian = HessianApproximation("once", joint)
    if problem.is_matrix_free:
        hessian = HessianApproximation("diagonally", False, problem.intercept)
    is_exact = hessian.features == "once" and (k == 1 or joint)
    # Separated data use up every step, and a sample that is large for its columns needs few.
    limit = 400 if not is_exact else 16 if problem.num_rows >= 50 * d * k else 60
    outcome = iterate(
        Method(lbfgs, hessian, problem.intercept, is_exact),
        objective,
        before_start(jnp.where(aliased[:, None], 0, start)),
        problem.tol,
        problem.limit(limit),
        Subsample(rows.subsample(), problem.stream.share) if hessian.features == "once" else None,  # type: ignore[arg-type]
    )
    solution = certify(problem, scaling, outcome._replace(theta=scaling.to_user(outcome.theta)))
    return solution._replace(aliased=aliased)
