"""Fits of more rows than memory need hold, which are generated afresh on every pass."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import psutil
from scipy import special

import jaxreg
from benchmarks import report, timing
from benchmarks.contest import Cells, Suite, cells
from benchmarks.data import DataOptions

BATCH_ROWS = 50_000
PEER = "Newton in NumPy"

LEGEND = f"""\
Streamed fits run once, in a new process, and their peak is that whole process's resident memory.
The goal for the peak is 1.5 GB. Simulated batches of
{BATCH_ROWS:,} rows are generated on every pass, and "One pass" is the time that this alone takes.
The peer sums the gradient and Hessian batch by batch, and checks nothing. Accuracy is the largest
difference between the two answers, relative to the largest coefficient."""


@dataclass
class Generated:
    """Correlated features in batches, and a count of the passes over them."""

    model: Literal["linear", "logistic"]
    rows: int
    features: int
    options: DataOptions
    passes: int = 0

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        self.passes += 1
        rng = np.random.default_rng(self.options.seed)
        coef = rng.normal(size=self.features)
        coef *= self.options.signal / np.sqrt((coef @ coef + coef.sum() ** 2) / 12)
        for start in range(0, self.rows, BATCH_ROWS):
            n = min(BATCH_ROWS, self.rows - start)
            X = rng.random((n, self.features))
            X -= rng.random((n, 1))
            z = X @ coef
            yield X, z + rng.normal(size=n) if self.model == "linear" else z > rng.logistic(size=n)


class Run(NamedTuple):
    coef: np.ndarray
    passes: int
    seconds: float
    peak_bytes: int


def run_jaxreg(batches: Generated) -> Run:
    fits, times, before = [], [], psutil.Process().memory_info().rss

    def fit() -> None:
        times.append(timing.once(lambda: fits.append(jaxreg.fit_batches(batches, batches.model))))

    growth = timing.peak_memory(fit, every_seconds=0.02)  # More often would slow the fit.
    return Run(np.asarray(fits[0].coef), batches.passes, times[0], before + growth)


def newton(batches: Generated) -> np.ndarray:
    """The coefficients, by the loop that one would write by hand."""
    theta, is_linear = np.zeros(batches.features + 1), batches.model == "linear"
    for _ in range(50):
        gradient, hessian = np.zeros_like(theta), np.zeros((len(theta),) * 2)
        for X, y in batches:
            Z = np.column_stack([np.ones(len(X)), X])
            mean = Z @ theta if is_linear else special.expit(Z @ theta)
            gradient += (mean - y) @ Z
            if not is_linear:
                Z *= np.sqrt(mean * (1 - mean))[:, None]
            hessian += Z.T @ Z
        step = np.linalg.solve(hessian, gradient)
        theta -= step
        # What a step leaves undone is about its square.
        if is_linear or np.abs(step).max() <= 1e-3 * np.abs(theta).max():
            return theta[1:]
    raise RuntimeError("Newton's method did not converge.")


@dataclass(frozen=True)
class Streaming:
    model: Literal["linear", "logistic"]
    rows: int = 20_000_000
    features: int = 50
    goal: float = 1

    def batches(self, options: DataOptions) -> Generated:
        rows = max(round(self.rows * options.scale), 20 * self.features)
        return Generated(self.model, rows, self.features, options)

    def describe(self, options: DataOptions) -> str:
        return f"Streamed {self.model}, {self.batches(options).rows:,} x {self.features}"

    def run(self, options: DataOptions, rounds: int) -> Iterator[Cells]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            own = pool.submit(run_jaxreg, self.batches(options)).result()
        batches, answers = self.batches(options), []
        seconds = {
            "jaxreg": own.seconds,
            PEER: timing.once(lambda: answers.append(newton(batches))),
        }
        difference = np.abs(own.coef - answers[0]).max() / np.abs(answers[0]).max()
        yield cells(
            self.describe(options), seconds, self.goal, own.seconds, f"{difference:.0e}"
        ) | {
            "Passes: jaxreg, peer": f"{own.passes}, {batches.passes}",
            "One pass": report.duration(timing.once(lambda: sum(1 for _ in batches))),
            "Peak": f"{own.peak_bytes / 1e9:.2f} GB",
        }


SUITE = Suite(
    "Streams", {"stream_ols": Streaming("linear"), "stream": Streaming("logistic")}, LEGEND
)
