"""Several fits of one NumPy X, which share its Gram matrix and its products with their vectors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, cast

import numpy as np

from jaxreg.backend.turns import Ask, take_turns
from jaxreg.design.block import Block, Rows, add
from jaxreg.design.dense import Dense
from jaxreg.solvers.fast import fast
from jaxreg.solvers.least_squares import cross_products
from jaxreg.solvers.objective import Evaluation, plain_moments
from jaxreg.solvers.problem import Problem, Solution


def solve_together(problems: Sequence[Problem]) -> list[Solution]:
    """The fast method, for problems with one logit that differ only in y, offset and init."""

    def solve(problem: Problem, ask: Ask) -> Solution:
        return fast(_SharingProblem(**fields_of(problem, Problem), ask=ask))

    return take_turns([partial(solve, problem) for problem in problems], _one_pass)


@dataclass(frozen=True, kw_only=True)
class _SharingProblem(Problem):
    ask: Ask

    def all_rows(self, held: Dense) -> Dense:
        return _SharedRows(**fields_of(held, Dense), ask=self.ask)


@dataclass(frozen=True, kw_only=True)
class _SharedRows(Dense):
    ask: Ask

    def reduce[T](self, visit: Callable[[Block], T], combine: Callable[[T, T], T] = add) -> T:
        if isinstance(visit, Evaluation) or visit is cross_products:
            return cast(T, self.ask((Dense(**fields_of(self, Dense)), visit)))
        return super().reduce(visit, combine)

    def cached(self) -> Rows:
        return self


def _one_pass(requests: list[tuple[Dense, Any]]) -> list[Any]:
    """Fits with the same rows ask for their Gram matrices at the same time, if at all."""
    each, visits = zip(*requests, strict=True)
    offset = None if each[0].offset is None else np.hstack([rows.offset for rows in each])
    rows = replace(each[0], y=np.array([rows.y for rows in each]).T, offset=offset)
    if visits[0] is not cross_products:
        return _evaluate_all(rows, visits)
    gram, total, moments = rows.reduce(cross_products)
    return [(gram, total, moment[:, None]) for moment in moments.T]


def _evaluate_all(rows: Dense, evaluations: Sequence[Evaluation]) -> list[Any]:
    thetas = np.hstack([evaluation.theta for evaluation in evaluations])
    with_moments = any(evaluation.with_moments for evaluation in evaluations)

    def visit(block: Block) -> tuple[Any, ...]:
        z, objective = block.transposed_logits(cast(Any, thetas)), evaluations[0].objective
        terms = (objective.at(own[None], y, block) for own, y in zip(z, block.y.T, strict=True))
        losses, residuals, squares = map(np.array, zip(*terms, strict=True))
        gradients = block.transposed_times(cast(Any, residuals[:, 0].T)).T[..., None]
        return (losses, gradients, squares), plain_moments(block) if with_moments else None

    sums, moments = rows.reduce(visit)
    return [(own, moments) for own in zip(*sums, strict=True)]


def fields_of(instance: Any, kind: Any) -> dict[str, Any]:
    return {each.name: getattr(instance, each.name) for each in fields(kind)}
