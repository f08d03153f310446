"""Self-contained workloads, which bring their own data, peers and measure of accuracy.

A module of them defines a `Suite`, and `SUITES` in `__main__.py` lists it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

from benchmarks import report, timing
from benchmarks.data import DataOptions
from benchmarks.measure import say_round

Cells = dict[str, str]


class Contest(Protocol):
    @property
    def goal(self) -> float:
        """The target for the fastest peer's time divided by jaxreg's."""

    def describe(self, options: DataOptions) -> str: ...

    def run(self, options: DataOptions, rounds: int) -> Iterable[Cells]:
        """Rows of the suite's table. `cells` gives the usual columns, and a row may add others."""


@dataclass(frozen=True)
class Suite:
    """Contests by name, which share a table and the legend beneath it."""

    title: str
    contests: Mapping[str, Contest]
    legend: str

    def markdown(self, rows: list[Cells]) -> str:
        return report.section(self.title, rows, self.legend)


def race(calls: Mapping[str, timing.Call], rounds: int) -> dict[str, float]:
    """Each call's median time over interleaved rounds. A call must wait for its result."""
    return timing.interleave(calls, rounds, say_round)


def cells(
    label: str, seconds: Mapping[str, float], goal: float, first_call: float, accuracy: str
) -> Cells:
    """The usual columns. `seconds` holds the time of "jaxreg", and of each peer by its name."""
    peer = min(seconds.keys() - {"jaxreg"}, key=seconds.__getitem__)
    return {
        "Workload": label,
        "jaxreg": report.duration(seconds["jaxreg"]),
        "Fastest peer": peer,
        "Its time": report.duration(seconds[peer]),
        "Ratio": f"{seconds[peer] / seconds['jaxreg']:.1f}",
        "Goal": f"{goal:g}",
        "First call": report.duration(first_call),
        "Accuracy: jaxreg, peer": accuracy,
    }
