"""What a row of the report is made of: data, jaxreg's call, its peers' calls and a judge."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from benchmarks import report
from benchmarks.data import DataOptions
from benchmarks.measure import Comparison, Peer, Solve
from benchmarks.problem import Accuracy
from benchmarks.timing import Call
from benchmarks.tuning import Cache, Judge

__all__ = ["Call", "Contest", "Judge", "Peer", "Place", "Solve"]

# Leaves NumPy's arrays as they are for a first call, and makes JAX's of them for compiled calls.
Place = Callable[[Any], Any]


@dataclass(frozen=True, kw_only=True)
class Contest(ABC):
    """A workload. It and its peers are pickled, and so hold no lambdas.

    The targets are for the fastest peer's time divided by jaxreg's.
    """

    required: float = 1
    goal: float | None = 2
    """For a first call, or None if it has no row among those."""
    compiled_goal: float | None = None
    """Likewise for compiled calls."""
    is_headline: bool = False

    table: ClassVar[str] = report.FIRST_CALLS
    shown: ClassVar[str] = "gap"
    """The accuracy to report: "gap", "error", or the "difference" between the two answers."""
    patience: ClassVar[float] = 60
    """The seconds after which the search for a tolerance gives a peer up."""
    max_rounds: ClassVar[int | None] = None

    @abstractmethod
    def describe(self, options: DataOptions) -> str: ...

    @abstractmethod
    def draw(self, options: DataOptions) -> Any:
        """The data, which each process reads from a file."""

    @abstractmethod
    def ours(self, data: Any, place: Place) -> Call:
        """jaxreg as a user calls it: default options, input checks included."""

    @abstractmethod
    def peers(self, data: Any) -> Sequence[Peer]:
        """The likeliest winner first, so that the search can give up early on the others."""

    def judge(self, data: Any, ours: Any) -> Judge:
        """Given jaxreg's answer. By default the peers are taken to be exact, and it is compared."""
        return lambda answer: Accuracy(0, np.abs(ours - answer).max() / np.abs(answer).max())

    def run(
        self, options: DataOptions, rounds: int, cache: Cache | None = None, compiled: bool = False
    ) -> list[report.Cells]:
        """Its rows of the table of first calls, or of compiled calls."""
        label = self.describe(options)
        with Comparison(self, self.draw(options), compiled) as comparison:
            comparison.tune(cache or Cache(), label)
            ours, peer = comparison.race(min(rounds, self.max_rounds or rounds))
        absent = "".join(f"; {name} is not installed" for name in comparison.absent)
        return [report.cells(self, label, (ours, peer._replace(name=peer.name + absent)), compiled)]
