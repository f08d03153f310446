"""Families in which one observation has several logits that share one vector of coefficients.

Each logit gets a row of its own, so the solvers see one logit for each row, as ever. An
observation is a *group* of consecutive rows, which share its weight equally. So each row's loss is
its group's, and its slope is the group's size times the derivative of that loss.

The Hessian is then no weighted Gram matrix of the rows. But it is one of other rows, the family's
`curved_rows`, and that is all that the solvers and inference need.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
from jaxtyping import Array, Float, Int

from jaxreg.backend import xp
from jaxreg.maths.families.family import Family, Logits, PerRow, Transposed
from jaxreg.maths.losses import Params


class Run(NamedTuple):
    """Consecutive groups of one size."""

    size: int
    # None if there is only this run, of any length, which may then be cut into blocks.
    length: int | None = None
    # The most rows that any of its groups has chosen.
    events: int = 1


@dataclass(frozen=True)
class Pairs:
    """A matrix that is not written out. Row i is `table[cuts[i]]` beside `features[i // 2]`."""

    table: Float[Array, "cuts c"]
    cuts: Int[Array, " rows"]
    features: Float[Array, "n p"]

    def __len__(self) -> int:
        return len(self.cuts)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.table.shape[1] + self.features.shape[1]

    @property
    def size(self) -> int:
        return len(self) * self.shape[1]

    @property
    def dtype(self) -> Any:
        return self.features.dtype

    def __getitem__(self, rows: Any) -> Float[Array, "m d"]:
        rows = xp.arange(len(self), self.cuts)[rows]
        return xp.concatenate([self.table[self.cuts[rows]], self.features[rows // 2]], axis=1)

    def written_out(self) -> Float[Array, "rows d"]:
        return xp.concatenate([self.table[self.cuts], xp.repeat(self.features, 2, axis=0)], axis=1)


class Grouped(Family):
    is_grouped = True
    has_steady_curvature = False
    name: ClassVar[str]
    runs: tuple[Run, ...]

    @property
    def group_size(self) -> int:
        return self.runs[0].size if self.runs[0].length is None else 0

    @property
    def num_cuts(self) -> int:
        """How many rows of theta come before the coefficients."""
        return 0

    @property
    def has_several_events(self) -> bool:
        return any(run.events > 1 for run in self.runs)

    @abstractmethod
    def long_rows(
        self, X: Array, y: PerRow, offset: PerRow | None, weights: Array | None
    ) -> tuple[Any, PerRow, Any]:
        """A call's X, y and offset, with a row for each logit. The weights are the groups'."""

    @abstractmethod
    def curved_rows(self, Z: Array, z: PerRow, y: PerRow) -> list[tuple[Array, Array]]:
        """For each run, rows (groups, c, d) and weights (groups, c) that give each Hessian.

        It is their Gram matrix, and that of the group's own loss.
        """

    def curved_pairs(
        self, pairs: Pairs, z: PerRow, y: PerRow, weights: PerRow
    ) -> tuple[PerRow, Array, Array]:
        """The same for `Pairs`: their weights, and a few more rows of the table with theirs."""
        raise NotImplementedError

    def to_user(self, theta: Array) -> Array:
        """From the rows of theta to the cut points and the coefficients. It is linear."""
        return theta

    def from_user(self, flat: Array) -> Array:
        return flat

    def as_params(self, theta: Float[Array, " d"]) -> Params:
        flat, cuts = self.to_user(theta), self.num_cuts
        return Params(flat[cuts:], flat[:cuts] if cuts else xp.zeros((), flat))

    def as_long_params(self, params: Params) -> Params:
        """The parameters of the `long_rows`."""
        if not self.num_cuts:
            return params
        theta = self.from_user(xp.concatenate([params.intercept, params.coef]))
        return Params(theta[1:], theta[0])

    def per_long_column(self, values: Array) -> Array:
        """Zeros for the columns that `long_rows` puts in front."""
        zeros = xp.zeros(max(self.num_cuts - 1, 0), values)
        return xp.concatenate([zeros, values])

    def split(self, values: Array) -> list[Array]:
        """For each run, its rows' values with the shape (groups, size, ...)."""
        parts, first = [], 0
        for size, length, _ in self.runs:
            length = len(values) // size if length is None else length
            parts.append(
                values[first : first + size * length].reshape(length, size, *values.shape[1:])
            )
            first += size * length
        return parts

    def by_run(self, function: Callable[..., Any], *per_row: Array) -> Any:
        """`function(run, *arrays)` of each run, joined along the first axis."""
        parts = list(map(function, self.runs, *map(self.split, per_row), strict=True))
        return parts[0] if len(parts) == 1 else jax.tree.map(lambda *x: xp.concatenate(x), *parts)

    def repeated(self, per_group: Any, times: list[int] | None = None) -> Array:
        """Each group's value for each of its rows, or so many `times` in each run."""
        parts, first = [], 0
        for run, each in zip(self.runs, times or [run.size for run in self.runs], strict=True):
            length = len(per_group) if run.length is None else run.length
            parts.append(xp.repeat(per_group[first : first + length], each))
            first += length
        return xp.concatenate(parts)

    def shared_out(self, weights: Array) -> PerRow:
        """Each group's weight, divided among its rows."""
        return self.by_run(lambda run, w: w.ravel() / run.size, self.repeated(weights))  # type: ignore[no-any-return]

    def largest_in_group(self, values: Logits) -> Logits:
        return self.repeated(self.by_run(lambda _, x: x.max(1), values[:, 0]))[:, None]

    def mean(self, z: Logits) -> Logits:
        raise NotImplementedError("A row has no mean apart from its group.")

    def hessian_times(self, z: Transposed, y: PerRow, change: Transposed) -> Transposed:
        raise NotImplementedError("The curved rows give the Hessian.")

    def curvature(self, z: Logits, y: PerRow) -> Logits:
        return self.gradient_and_hessians(z.T, y)[1].T
