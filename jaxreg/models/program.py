"""The compiled part of a fit: each model as one solver problem, or as a `vmap` of several."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float

from jaxreg.design.mesh import partitioned
from jaxreg.errors import Status
from jaxreg.maths.families import Bernoulli, Categorical, Family, Gaussian
from jaxreg.maths.losses import Params
from jaxreg.models.inputs import DEFAULT_TOL, Inputs
from jaxreg.models.result import Fit, Model
from jaxreg.solvers.implicit import spoil
from jaxreg.solvers.problem import Problem, Solution
from jaxreg.solvers.solve import Solver, solve_quickly


class Spec(NamedTuple):
    """The structural choices of a fit. Each new one compiles a new program."""

    model: Model
    # The shape of one row's logits: () or (K,).
    outputs: tuple[int, ...]
    dtype: np.dtype[Any]
    intercept: bool
    firth: bool
    optimizer: optax.GradientTransformation | None

    @property
    def family(self) -> Family:
        if self.model == "softmax":
            return Categorical(self.outputs[0])
        return Gaussian() if self.model == "linear" else Bernoulli()

    @property
    def has_separate_fits(self) -> bool:
        return self.model != "softmax" and bool(self.outputs)


@partial(jax.jit, static_argnums=(2, 3))
def run(
    inputs: Inputs, keep_failed: Bool[Array, ""], solver: Solver, spec: Spec
) -> tuple[Fit, Float[Array, "p K"]]:
    """The fit, and the direction in which its coefficients run away if it is separated."""
    fit, runaway = _fit_with(solver, inputs, spec)
    return spoil_if_failed(fit, keep_failed), runaway


def spoil_if_failed(fit: Fit, keep_failed: Bool[Array, ""]) -> Fit:
    ok = fit.status == Status.OK
    params, loss = jax.tree.map(lambda x: spoil(x, ok, keep_failed), (fit.params, fit.loss))
    return replace(fit, params=params, loss=loss)


@partial(jax.jit, static_argnums=1)
def run_quickly(inputs: Inputs, spec: Spec) -> Fit:
    """The fit by the quick route alone, which means nothing unless its status is OK."""
    return _fit_with(solve_quickly, inputs, spec)[0]


def _fit_with(solver: Solver, inputs: Inputs, spec: Spec) -> tuple[Fit, Array]:
    def fit(inputs: Inputs) -> tuple[Fit, Array]:
        problem = as_problem(inputs, spec)
        separate = spec.has_separate_fits
        solution = one_fit_per_output(solver, problem, spec) if separate else solver(problem)
        return as_fit(solution, problem, spec)

    return partitioned(fit, inputs)


def as_fit(solution: Solution, problem: Problem, spec: Spec) -> tuple[Fit, Array]:
    """The fit and its runaway direction. Separate fits lie along the solution's leading axis."""
    if not spec.has_separate_fits:
        theta, runaway = problem.family.expand(solution.theta), solution.runaway
    else:
        theta, runaway = solution.theta[..., 0].T, solution.runaway[..., 0].T
    if spec.model == "baseline":
        theta, runaway = (jnp.pad(x, ((0, 0), (1, 0))) for x in (theta, runaway))

    first = int(spec.intercept)
    theta = theta.reshape(len(theta), *spec.outputs)
    fit = Fit(
        params=Params(theta[first:], theta[0] if first else jnp.zeros(spec.outputs, spec.dtype)),
        status=_worst(solution.status),
        aliased=jnp.atleast_2d(solution.aliased).any(0)[first:],
        steps=solution.steps.max(),
        loss=solution.loss.sum(),
        penalised=problem.is_penalised.any(),
        model=spec.model,
        has_intercept=spec.intercept,
        firth=spec.firth,
    )
    return fit, runaway[first:]


def as_problem(inputs: Inputs, spec: Spec) -> Problem:
    """A problem whose offset and init have a column for each output."""
    floats = jax.tree.map(lambda x: x.astype(spec.dtype), inputs._replace(X=None, max_steps=None))
    _, y, weights, offset, l1, l2, init, tol, _ = floats
    X = inputs.X.astype(spec.dtype)
    (n, p), width = X.shape, int(np.prod(spec.outputs))
    if offset is not None and spec.model == "linear":
        y, offset = y - offset, None
    family = spec.family
    if l1 is not None and isinstance(family, Categorical):
        family = replace(family, reduced=False)
    if init is not None:
        intercept = jnp.broadcast_to(init.intercept, (int(spec.intercept), width))
        init = family.contract(jnp.concatenate([intercept, init.coef.reshape(p, width)]))
    return Problem(
        X=X,
        y=y,
        weights=weights,
        offset=None if offset is None else offset.reshape(n, width),
        l1=None if l1 is None else jnp.broadcast_to(l1, (p,)),
        l2=jnp.zeros(p, spec.dtype) if l2 is None else jnp.broadcast_to(l2, (p,)),
        init=init,
        tol=jnp.asarray(DEFAULT_TOL[spec.dtype], spec.dtype) if tol is None else tol,
        max_steps=None if inputs.max_steps is None else inputs.max_steps.astype(jnp.int32),
        family=family,
        intercept=spec.intercept,
        firth=spec.firth,
        optimizer=spec.optimizer,
    )


def one_fit_per_output(solver: Any, problem: Problem, spec: Spec) -> Solution:
    """Fit each response, each class against the rest, or each class against class 0."""
    y, is_baseline = problem.y, spec.model == "baseline"

    def column(values: Array | None, k: Array) -> Array | None:
        if values is None:
            return None
        return values[:, k, None] - values[:, :1] if is_baseline else values[:, k, None]

    def fit_output(k: Array) -> Any:
        own = replace(problem, offset=column(problem.offset, k), init=column(problem.init, k))
        if spec.model == "linear":
            return solver(replace(own, y=y[:, k]))
        # A stray label becomes NaN, and keeps its weight, so that the binary fit refuses it.
        is_label, is_own = Categorical(spec.outputs[0]).accepts(y), y == k.astype(y.dtype)
        own = replace(own, y=jnp.where(is_label, is_own.astype(y.dtype), jnp.nan))
        if is_baseline:
            weights = jnp.ones_like(y) if own.weights is None else own.weights
            in_pair = is_own | (y == 0) | ~is_label
            # With both classes absent, keep the other rows: the fit then reports an absent class.
            in_pair |= ~(in_pair & (weights != 0)).any()
            own = replace(own, weights=jnp.where(in_pair, weights, 0))
        return solver(own)

    solutions: Solution = jax.vmap(fit_output)(jnp.arange(int(is_baseline), spec.outputs[0]))
    return solutions


def _worst(statuses: Array) -> Array:
    """The most basic failure among several: bad input, then separation, then non-convergence."""
    worst = statuses.max()
    is_separated = (statuses == Status.SEPARATED).any() & (worst != Status.INVALID_INPUT)
    return jnp.where(is_separated, jnp.int32(Status.SEPARATED), worst)
