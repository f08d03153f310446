"""A source of batches behind the design-matrix seam, where the solvers take it for a dense X."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from jaxreg.backend.turns import Ask
from jaxreg.design.block import Block, Rows, add
from jaxreg.design.dense import Dense
from jaxreg.models.schemes import Scheme, Targets
from jaxreg.solvers import plan
from jaxreg.solvers.plan import Plan
from jaxreg.solvers.problem import Problem
from jaxreg.solvers.shared import fields_of
from jaxreg.solvers.standardisation import power_of_two
from jaxreg.streaming.lockstep import Request, answer
from jaxreg.streaming.source import Batch


class Stream(NamedTuple):
    """How fit number k of a scheme reaches the rows."""

    ask: Ask
    scheme: Scheme
    k: Any
    num_rows: int
    sample: Batch
    # The columns to read as zeros.
    left_out: np.ndarray

    def own_rows(self, block: Batch) -> Batch:
        X, y, weights, offset = block
        offset = None if offset is None else offset.reshape(len(X), -1)
        rows = Batch(X, *self.scheme.targets(self.k, Targets(y, weights, offset)))
        if not self.scheme.has_own_rows:
            return rows
        # A block needs a row, if only one without weight.
        return rows.take(rows.weights > 0 if rows.weights.any() else slice(1))


@dataclass(frozen=True, kw_only=True)
class StreamedProblem(Problem):
    """A problem whose own few rows only stand in for the stream's.

    They have its centre, its typical offset, and the range, mean and total weight of its
    responses. So they give the right standardisation and null model.
    """

    stream: Stream

    @staticmethod
    def of(problem: Problem, stream: Stream) -> "StreamedProblem":
        return StreamedProblem(**fields_of(problem, Problem), stream=stream)

    @property
    def num_rows(self) -> int:
        return self.stream.num_rows

    @cached_property
    def plan(self) -> Plan:
        return plan.choose_for_stream(self, len(self.stream.sample.X))

    def all_rows(self, held: Dense) -> "Streamed":
        if (left_out := self.stream.left_out).any():
            held = replace(held, factor=cast(Any, (~left_out).astype(self.y.dtype)))
        return Streamed(**fields_of(held, Dense), problem=self, ask=self.stream.ask)


@dataclass(frozen=True, kw_only=True)
class Streamed(Dense):
    """The stream's rows, which get whatever shifts and scaling the problem's own have had."""

    problem: StreamedProblem
    ask: Ask

    def reduce[T](self, visit: Callable[[Block], T], combine: Callable[[T, T], T] = add) -> T:
        given, held = self.problem, replace(Dense(**fields_of(self, Dense)), in_use=None)
        # The shifts are read off the row nearest zero, from which they took no digits.
        at = np.where(self.each_weight > 0, abs(given.y), np.inf).argmin()
        share, unit = self.weights.sum() / given.total_weight, power_of_two(abs(given.y).max())

        def visit_rows(block: Batch) -> T:
            X, y, weights, offset = given.stream.own_rows(block)
            if given.family.has_identity_link:
                y = (y - (given.y[at] - self.y[at] * unit)) / unit
            if given.offset is not None and self.offset is not None:
                offset = offset - (given.offset[at] - self.offset[at])
            own = Batch(X, y, weights * share, offset)._asdict()
            return replace(held, **own).reduce(visit, combine)

        return cast(T, self.ask(Request(visit_rows, combine)))

    def cached(self) -> Rows:
        return self

    def whole(self) -> Block:
        raise TypeError("The rows of a stream do not fit in one block.")

    def sample(self, size: int) -> Any:
        """The first pass's sample. It is prepared at each use, so that no fit holds a copy."""
        sample = self.problem.stream.sample
        assert size == len(sample.X)
        return replace(self, ask=lambda request: answer([sample], [request])[0])
