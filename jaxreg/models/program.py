"""The numerical part of a fit: each model as one solver problem, or as a `vmap` of several."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg.backend import xp
from jaxreg.backend.control import NO, count, stack, vmap
from jaxreg.backend.programs import run_at_once, run_compiled
from jaxreg.design.mesh import partitioned
from jaxreg.errors import Status
from jaxreg.maths.double_word import exactly
from jaxreg.maths.failures import nan_if_failed
from jaxreg.maths.families import Family, Grouped
from jaxreg.maths.losses import Params
from jaxreg.models.inputs import DEFAULT_TOL, Inputs
from jaxreg.models.prior import is_prior, or_prior, with_intercept_ridge
from jaxreg.models.result import Fit
from jaxreg.models.schemes import ModelKey, Scheme, Targets, scheme_for
from jaxreg.precision import as_result, run_in
from jaxreg.solvers.fallback import solve_fast
from jaxreg.solvers.fast import fast
from jaxreg.solvers.problem import Problem, Solution, Solver
from jaxreg.solvers.shared import solve_together

if TYPE_CHECKING:
    import optax


class Spec(NamedTuple):
    """The structural choices of a fit. Each new one compiles a new program."""

    model: ModelKey
    # The shape of one row's logits: () or (K,).
    outputs: tuple[int, ...]
    dtype: np.dtype[Any]
    intercept: bool
    firth: bool
    optimizer: "optax.GradientTransformation | None"
    # Whether every array is NumPy's, and nothing is to be compiled.
    at_once: bool
    # Whether a trace can see that every l2 is positive, and so compile less.
    is_ridged: bool = False

    @property
    def scheme(self) -> Scheme:
        return scheme_for(self.model, self.outputs)

    @property
    def family(self) -> Family:
        return self.scheme.family

    @property
    def has_separate_fits(self) -> bool:
        return self.scheme.has_separate_fits

    def for_inference(self) -> "Spec":
        """The same, with the family whose curvature is the expected information."""
        expected = self.family.for_inference()
        return self if expected is self.family else self._replace(model=expected)

    def run[T](self, program: Callable[..., T], *arrays: Any, **static: Any) -> T:
        """`program(*arrays, spec=self, **static)`, at once or compiled, and in this precision."""
        if self.at_once:
            return run_at_once(program, *arrays, spec=self, **static)
        return run_in(self.dtype, partial(run_compiled, program, *arrays, spec=self, **static))

    def returned[T](self, result: T) -> T:
        """A result in the kind of array that this precision calls for, however it was run."""
        return as_result(result, self.dtype) if self.at_once else result


def fit_by(
    inputs: Inputs, keep_failed: Bool[Array, ""], solver: Solver, spec: Spec
) -> tuple[Fit, Float[Array, "p K"]]:
    """The fit, and the direction in which its coefficients run away if it is separated."""
    fit, separating = partitioned(partial(_fit, solver, spec), inputs)
    return nan_unless_ok(fit, keep_failed), separating


def fit_fast(inputs: Inputs, spec: Spec) -> Fit:
    """The fit by the fast method alone, which means nothing unless its status is OK."""
    if not spec.at_once:
        return partitioned(partial(_fit, solve_fast, spec), inputs)[0]
    problem = as_problem(inputs, spec).without_idle_rows()
    solution = _each_fast(problem, spec) if spec.has_separate_fits else fast(problem)
    return as_fit(solution, problem, spec)[0]


def _each_fast(problem: Problem, spec: Spec) -> Solution:
    numbers, size = spec.scheme.fit_numbers, problem.plan.fits_per_pass
    if size == 1 or spec.scheme.has_own_rows:
        return for_each_fit(solve_fast, problem, spec)
    groups = np.array_split(numbers, -(-len(numbers) // size))
    problems = ([own_problem(problem, spec.scheme, k) for k in group] for group in groups)
    return stack([solution for each in problems for solution in solve_together(each)])


def nan_unless_ok(fit: Fit, keep_failed: Bool[Array, ""] = NO) -> Fit:
    mark = partial(nan_if_failed, ok=fit.status == Status.OK.value, keep=keep_failed)
    return replace(fit, params=Params(*map(mark, fit.params)), loss=mark(fit.loss))


def _fit(solver: Solver, spec: Spec, inputs: Inputs) -> tuple[Fit, Array]:
    problem = as_problem(inputs, spec)
    return as_fit(for_each_fit(solver, problem, spec), problem, spec)


def as_fit(solution: Solution, problem: Problem, spec: Spec) -> tuple[Fit, Array]:
    """The fit and its separating direction. Separate fits lie along the solution's leading axis."""
    if not problem.intercept:
        has_own_rows = spec.scheme.has_own_rows
        is_empty = for_each_fit(is_prior, problem, spec) if has_own_rows else is_prior(problem)
        solution = or_prior(solution, is_empty)
    theta, loss, status, steps, aliased, separating, _ = solution
    if spec.has_separate_fits:
        theta, separating = (spec.scheme.join(x[..., 0].T) for x in (theta, separating))
        loss, status, steps, aliased = loss.sum(), _worst(status), steps.max(), aliased.any(0)
    if problem.family.is_opaque:
        is_convex = problem.family.is_convex(problem.y, problem.weights)
        stands = is_convex | (status == count(Status.INVALID_INPUT))
        status = xp.where(stands, status, count(Status.NOT_CONVEX))
    theta = problem.family.expand(theta).reshape(len(theta), *spec.outputs)
    first = int(spec.intercept)
    params = Params(theta[first:], theta[0] if first else xp.zeros(spec.outputs, theta))
    model: Any = spec.model
    if isinstance(model, Grouped):
        params, first, model = model.as_params(theta), model.num_cuts, model.name
    fit = Fit(
        params=params,
        status=status[()],
        aliased=aliased[first:],
        steps=steps[()],
        loss=loss[()],
        penalised=problem.is_penalised.any(),
        model=model,
        has_intercept=spec.intercept,
        firth=spec.firth,
    )
    return fit, separating[first:]


def as_problem(inputs: Inputs, spec: Spec) -> Problem:
    """A problem whose offset and init have a column for each output."""

    def as_float(x: Any) -> Any:
        return None if x is None else xp.astype(x, spec.dtype)

    if isinstance(spec.model, Grouped):
        inputs = _in_long_rows(jax.tree.map(as_float, inputs), spec.model)
    X, y, weights, offset, l1, l2 = map(as_float, inputs[:6])
    (n, p), width, family = X.shape, math.prod(spec.outputs), spec.family
    if offset is not None and family.has_identity_link:
        # What the difference rounds away stays as the offset. Beside a large y it can matter.
        y, remainder = exactly(y).plus(exactly(-offset))
        offset = -xp.stop_gradient(remainder)
    if l1 is not None:
        family = family.in_directions(reduced=False)
    init = None
    if inputs.init is not None:
        coef, intercept = map(as_float, inputs.init)
        intercept = xp.broadcast_to(intercept, (int(spec.intercept), width))
        init = family.contract(xp.concatenate([intercept, coef.reshape(p, width)]))
    problem = Problem(
        X=X,
        y=y,
        weights=weights,
        offset=None if offset is None else offset.reshape(n, width),
        l1=None if l1 is None else xp.full(p, l1, y),
        l2=xp.zeros(p, y) if l2 is None else xp.full(p, l2, y),
        init=init,
        tol=xp.constant(DEFAULT_TOL[spec.dtype] if inputs.tol is None else inputs.tol, y),
        max_steps=None if inputs.max_steps is None else inputs.max_steps.astype(np.int32),
        family=family,
        intercept=spec.intercept,
        firth=spec.firth,
        optimizer=spec.optimizer,
        is_ridged=spec.is_ridged,
    )
    return with_intercept_ridge(problem, as_float(inputs.intercept_l2))


def _in_long_rows(inputs: Inputs, family: Grouped) -> Inputs:
    """The same with a row for each logit, and no penalty on the cut points."""
    X, y, offset = family.long_rows(inputs.X, inputs.y, inputs.offset, inputs.weights)
    weights, init = inputs.weights, inputs.init
    if weights is None and not family.group_size:
        weights = xp.ones(family.count(len(y)), y)
    l1, l2 = jax.tree.map(
        lambda penalty: family.per_long_column(xp.full(inputs.X.shape[1], penalty, y)),
        (inputs.l1, inputs.l2),
    )
    weights = None if weights is None else family.shared_out(weights)
    init = None if init is None else family.as_long_params(init)
    return Inputs(X, y, weights, offset, l1, l2, init, inputs.tol, inputs.max_steps)


def for_each_fit[T](function: Callable[[Problem], T], problem: Problem, spec: Spec) -> T:
    """`function` of the problem, or stacked, of each response, class or pair of classes."""
    if not spec.has_separate_fits:
        return function(problem)
    numbers = xp.constant(spec.scheme.fit_numbers, problem.y, np.int32)
    return vmap(lambda k: function(own_problem(problem, spec.scheme, k)))(numbers)


def own_problem(problem: Problem, scheme: Scheme, k: Array) -> Problem:
    y, weights, offset = scheme.targets(k, Targets(problem.y, problem.weights, problem.offset))
    if scheme.has_own_rows and problem.intercept:
        # With none of its own, a fit keeps the other rows, and so reports an absent class.
        others = 1 if problem.weights is None else problem.weights
        weights = xp.where(xp.any(weights != 0), weights, others)
    init = None if problem.init is None else scheme.column(k, problem.init)
    return replace(problem, y=y, weights=weights, offset=offset, init=init)


def _worst(statuses: Array) -> Array:
    """The most basic failure among several: bad input, then separation, then non-convergence."""
    worst = statuses.max()
    is_separated = (statuses == Status.SEPARATED).any() & (worst != Status.INVALID_INPUT)
    return xp.where(is_separated, count(Status.SEPARATED), worst)
