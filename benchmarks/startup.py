"""What a new process pays before its first result, beside what JAX alone would cost it."""

import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks import report
from benchmarks.contest import Cells, Suite
from benchmarks.data import DataOptions

LEGEND = """\
Each time is taken in a new process, with no disk cache of compiled programs. The first fit is
logistic, 1,000 x 10, and the bare one is Newton's method by hand under `jit`, with no checks."""

_DATA = """
import jax, numpy as np, jaxreg
from benchmarks.newton import bare_newton
jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)
X = rng.normal(size=(1000, 10))
X, y = jax.device_put((X, 1.0 * (X[:, 0] > rng.logistic(size=1000))))
"""


def _seconds_in_new_process(setup: str, statement: str) -> float:
    script = f"import timeit; print(timeit.timeit({statement!r}, {setup!r}, number=1))"
    cold = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    command, root = [sys.executable, "-c", script], Path(__file__).parents[1]
    return float(subprocess.check_output(command, env=cold, cwd=root))


@dataclass(frozen=True)
class Startup:
    title: str
    setup: str
    ours: str
    bare: str
    goal: float = 1

    def describe(self, options: DataOptions) -> str:
        return self.title

    def run(self, options: DataOptions, rounds: int) -> Iterator[Cells]:
        times = [
            [_seconds_in_new_process(self.setup, statement) for statement in (self.ours, self.bare)]
            for _ in range(rounds)
        ]
        ours, bare = map(statistics.median, zip(*times, strict=True))
        yield {
            "Workload": self.title,
            "jaxreg": report.duration(ours),
            "JAX alone": report.duration(bare),
            "Ratio": f"{bare / ours:.2g}",
            "Goal": f"{self.goal:g}",
        }


SUITE = Suite(
    "Starting up",
    {
        "import": Startup("Import", "pass", "import jaxreg", "import jax"),
        "first_fit": Startup(
            "First fit",
            _DATA,
            "jaxreg.fit_logistic(X, y)",
            "jax.block_until_ready(jax.jit(bare_newton)(X, y))",
        ),
    },
    LEGEND,
)
