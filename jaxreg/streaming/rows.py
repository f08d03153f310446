"""A source of batches behind the design-matrix seam, where the solvers take it for a dense X."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxreg.design.block import Block, Rows, add
from jaxreg.design.dense import Dense
from jaxreg.models.program import Spec
from jaxreg.solvers.problem import Problem
from jaxreg.streaming.replay import over_blocks
from jaxreg.streaming.source import Batch

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stream:
    """How one fit reaches the rows."""

    ticket: Int[Array, ""]
    # Which of the separate fits this is.
    k: Int[Array, ""]
    sample: Batch
    # The sample's share of the rows.
    share: Float[Array, ""]
    block_length: int = field(metadata={"static": True})
    spec: Spec = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StreamedProblem(Problem):
    """A problem whose own few rows only stand in for the stream's.

    They have its centre, its total weight in each class and its typical offset, so they give the
    right frame and null model. A linear model's have responses of 0 and the unit of y.
    """

    stream: Stream = field(kw_only=True)

    @staticmethod
    def of(problem: Problem, stream: Stream) -> "StreamedProblem":
        return StreamedProblem(**_fields_of(problem, Problem), stream=stream)

    @property
    def num_rows(self) -> int:
        """As many as the sample's, so that no program depends on the length of the stream."""
        return len(self.stream.sample.X)

    def all_rows(self, held: Dense) -> "Streamed":
        base = None if self.offset is None or held.offset is None else self.offset - held.offset
        return Streamed(
            **_fields_of(held, Dense),
            stream=self.stream,
            total_weight=self.total_weight,
            unit=self.y.max() if self.family.has_constant_curvature else jnp.ones_like(self.tol),
            base=None if base is None else base[self.weights.argmax(), None],  # type: ignore[union-attr]
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Streamed(Dense):
    """The stream's rows, which get whatever scaling and centring the stand-ins have had."""

    stream: Stream
    total_weight: Float[Array, ""]
    unit: Float[Array, ""]
    # What is subtracted from the offsets.
    base: Float[Array, "1 K"] | None

    def reduce(self, visit: Callable[[Block], T], combine: Callable[[T, T], T] = add) -> T:
        stream = self.stream
        shapes = stream.sample.map(
            lambda part: jax.ShapeDtypeStruct((stream.block_length, *part.shape[1:]), part.dtype)
        )
        address = stream.ticket, stream.k
        return over_blocks(
            lambda batch: self._dense(batch).reduce(visit, combine), combine, shapes, address
        )

    def cached(self) -> Rows:
        return self

    def whole(self) -> Block:
        raise TypeError("The rows of a stream do not fit in one block.")

    def sample(self, size: int) -> Block:
        raise TypeError("A stream has one sample, of a fixed size: see `guide`.")

    def guide(self) -> Dense:
        """The sample in float32, weighted to stand for all the rows."""
        rows = self._dense(self.stream.sample)
        return replace(rows, weights=rows.weights / self.stream.share, in_use=None, single=True)

    def _dense(self, batch: Batch) -> Dense:
        X, y, weights, offset = batch.for_output(self.stream.k, self.stream.spec)
        return replace(
            Dense(**_fields_of(self, Dense)),
            X=X,
            y=y / self.unit,
            weights=weights * (self.weights.sum() / self.total_weight),
            offset=None if offset is None else offset - self.base,
            in_use=batch.weights > 0,
        )


def _fields_of(instance: Any, kind: Any) -> dict[str, Any]:
    return {each.name: getattr(instance, each.name) for each in fields(kind)}
