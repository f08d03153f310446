"""Fits whose every parameter may be penalised, and which then have an answer for any rows."""

from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg.backend import xp
from jaxreg.backend.control import NO, count
from jaxreg.design.compressed import Compressed
from jaxreg.errors import Status
from jaxreg.solvers.problem import Problem, Solution


def with_intercept_ridge(problem: Problem, intercept_l2: Float[Array, ""] | None) -> Problem:
    """The same theta, with the intercept as a column of ones. The solvers' own has no penalty."""
    if intercept_l2 is None:
        return problem

    def in_front(first: Any, penalty: Array) -> Array:
        return xp.concatenate([xp.full((*penalty.shape[:-1], 1), first, penalty), penalty], -1)

    l1 = None if problem.l1 is None else in_front(0, problem.l1)
    l2 = in_front(intercept_l2, problem.l2)
    return replace(problem, X=with_ones(problem.X), l1=l1, l2=l2, intercept=False)


def with_ones(X: Any) -> Any:
    """A copy of X, dense or sparse, after a column of ones."""
    if not isinstance(X, Compressed):
        return xp.prepend(1, X, axis=1)
    (n, p), entries = X.shape, xp.arange(len(X.values), X.starts)
    places = entries + xp.searchsorted(X.starts[:-1], entries, side="right").astype(np.int32)
    return Compressed(
        xp.set_at(xp.ones(len(entries) + n, X.values), places, X.values),
        xp.set_at(xp.zeros(len(entries) + n, X.columns), places, X.columns + 1),
        X.starts + xp.arange(n + 1, X.starts),
        (n, p + 1),
    )


def is_prior(problem: Problem) -> Bool[Array, ""]:
    """Whether no row has weight, and a penalty holds each parameter at zero."""
    if problem.weights is None or problem.intercept or problem.firth:
        return NO
    is_empty = ~problem.weights.any()
    if not (xp.is_jax(is_empty) or is_empty):
        return NO
    options = replace(problem, y=xp.zeros(0, problem.y), weights=None, offset=None)
    return is_empty & problem.is_penalised.all() & options.is_valid()


def or_prior(solution: Solution, is_prior: Bool[Array, "*fits"]) -> Solution:
    """The prior's mode in place of the solver's refusal, whose derivatives then go unused."""
    if not (xp.is_jax(is_prior) or is_prior.any()):
        return solution
    return solution._replace(
        theta=xp.where(is_prior[..., None, None], 0, solution.theta),
        loss=xp.where(is_prior, 0, solution.loss),
        status=xp.where(is_prior, count(Status.OK), solution.status),
    )
