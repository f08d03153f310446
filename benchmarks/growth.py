"""Time and memory at ten times the usual rows, where they should be at most ten times as much."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np

from benchmarks import report, timing
from benchmarks.contest import Cells, Suite, race
from benchmarks.data import DataOptions, draw_labels
from benchmarks.workloads import WORKLOADS, public_fitter
from jaxreg.models.arrays import aligned_zeros

FACTOR = 10
LEGEND = """\
The larger data repeat the usual features with random signs, and have responses of their own.
Memory is the growth of the resident set during a call."""


@dataclass(frozen=True)
class Growth:
    workload: str
    goal: float = 1

    def describe(self, options: DataOptions) -> str:
        workload = WORKLOADS[self.workload]
        return f"{workload.title}, {workload.data.describe(options)}"

    def run(self, options: DataOptions, rounds: int) -> Iterator[Cells]:
        problem = WORKLOADS[self.workload].data.draw(options)
        fitter, rng = public_fitter(problem), np.random.default_rng(options.seed)
        n, p = problem.X.shape
        X = aligned_zeros((FACTOR * n, p))
        for part in np.split(X, FACTOR):
            np.multiply(problem.X, rng.choice([-1.0, 1.0], (n, 1)), out=part)
        z = X @ rng.normal(size=(p, problem.columns))
        z *= options.signal / z.std(0)
        is_linear = problem.model == "linear"
        y = z[:, 0] + rng.normal(size=len(z)) if is_linear else draw_labels(rng, z, options.balance)

        with jax.enable_x64(True):
            calls = {
                name: partial(lambda *data: timing.wait_for(fitter(*data)), *jax.device_put(data))
                for name, data in {"usual": (X[:n], y[:n]), "larger": (X, y)}.items()
            }
            for call in calls.values():
                call()
            memory = [timing.peak_memory(call) / 1e6 for call in calls.values()]
            usual, larger = race(calls, rounds).values()
        yield {
            "Workload": self.describe(options),
            "Time": report.duration(usual),
            f"At {FACTOR} times the rows": report.duration(larger),
            "Growth": f"{larger / usual:.1f}",
            "Memory: usual, larger": "{:.0f} MB, {:.0f} MB".format(*memory),
            "Larger X": f"{X.nbytes / 1e6:.0f} MB",
        }


SUITE = Suite(
    "Ten times the rows",
    {f"{name}_growth": Growth(name) for name in ("tall", "softmax", "ols")},
    LEGEND,
)
