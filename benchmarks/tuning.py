"""The search for each peer's tolerance, and the file that remembers it."""

import bisect
import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.problem import Accuracy

REQUIRED_GAP = 1e-8
TOLERANCES = [1.0, *(float(f"{m}e-{e}") for e in range(1, 13) for m in (5, 2, 1))]

Judge = Callable[[Any], Accuracy]


@dataclass(frozen=True)
class Tuned:
    tol: float | None
    """The loosest that suffices, or None if the peer was given up."""
    seconds: float
    """Its time without compiling, or the time at which it was given up."""
    threads: str | None = None
    """Its fastest setting, once those have been compared."""


class TooSlowError(Exception):
    """A peer cannot win at this tolerance, nor at a tighter one."""


def loosest_tolerance(gap_at: Callable[[float], float]) -> float | None:
    """None if none suffices. Tight ones are slow to try, so the search comes from the loose end."""
    gap = cache(gap_at)
    loose, tight = 0, TOLERANCES.index(1e-2)
    while not (found := gap(TOLERANCES[tight])) <= REQUIRED_GAP:
        if tight == len(TOLERANCES) - 1:
            return None
        # A gap falls with the square of the tolerance, so a wide one needs two decades or more.
        loose, tight = tight + 1, min(tight + (6 if found > 1e-4 else 3), len(TOLERANCES) - 1)
    return TOLERANCES[
        bisect.bisect_left(TOLERANCES, True, loose, tight, key=lambda t: gap(t) <= REQUIRED_GAP)
    ]


def best_time(tuned: dict[str, Tuned]) -> float:
    return min((t.seconds for t in tuned.values() if t.tol), default=math.inf)


class Cache:
    """Each workload's tuned peers, in a file that belongs to one machine and one kind of data."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._records = json.loads(path.read_text()) if path and path.exists() else {}

    def load(self, label: str) -> dict[str, Tuned]:
        return {peer: Tuned(**fields) for peer, fields in self._records.get(label, {}).items()}

    def save(self, label: str, tuned: dict[str, Tuned]) -> None:
        self._records[label] = {peer: asdict(found) for peer, found in tuned.items()}
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps(self._records, indent=1))
