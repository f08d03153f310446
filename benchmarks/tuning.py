"""The slow groundwork of a comparison, kept on disk: the optimum, and each peer's tolerance."""

import bisect
import functools
import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from benchmarks.problem import Accuracy, Problem, Theta

REQUIRED_GAP = 1e-8
TOLERANCES = [1.0, *(float(f"{m}e-{e}") for e in range(1, 11) for m in (5, 2, 1))]


@dataclass
class Tuned:
    """A peer at its loosest sufficient tolerance or, if none suffices, at its tightest."""

    tol: float | None
    gap: float
    error: float
    seconds: float | None = None
    """Its last measured time, by which a rerun knows a far slower peer."""
    threads: str | None = None
    """Its fastest thread setting, once those have been compared."""

    @property
    def accurate(self) -> bool:
        return self.gap <= REQUIRED_GAP


def loosest_tolerance(accuracy_at: Callable[[float], Accuracy]) -> Tuned:
    """Bisect the ladder of tolerances, taking it that a tighter one is never less accurate."""
    accuracy = functools.cache(accuracy_at)
    first = bisect.bisect_left(TOLERANCES, True, key=lambda tol: accuracy(tol).gap <= REQUIRED_GAP)
    tol = TOLERANCES[min(first, len(TOLERANCES) - 1)]
    return Tuned(tol, *accuracy(tol))


class Cache:
    """One problem's optimum and tuned peers, under a key of the data and the environment."""

    def __init__(self, root: Path, name: str, problem: Problem, environment: str) -> None:
        key = hashlib.sha256(f"{problem.model} {problem.l2} {environment}".encode())
        # Rounded, as the last bits of simulated data vary with the number of BLAS threads.
        for array in (problem.X[..., 0, :], problem.X[..., 0], problem.y):
            key.update(array.round(6).tobytes())
        self._problem = problem
        self._folder = root / f"{name}-{key.hexdigest()[:16]}"
        self._folder.mkdir(parents=True, exist_ok=True)

    @functools.cached_property
    def optimum(self) -> Theta:
        path = self._folder / "optimum.npy"
        if not path.exists():
            np.save(path, self._problem.solve())
        return np.asarray(np.load(path))

    def load(self, peer: str) -> Tuned | None:
        path = self._folder / f"{peer}.json"
        return Tuned(**json.loads(path.read_text())) if path.exists() else None

    def save(self, peer: str, tuned: Tuned) -> None:
        (self._folder / f"{peer}.json").write_text(json.dumps(asdict(tuned)))
