"""Clocks and a memory gauge that know nothing of regression."""

import re
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jax

Call = Callable[[], Any]

# Idle BLAS and OpenMP threads spin for up to 0.2 s, which would slow the next process.
SETTLE_SECONDS = 0.2
SHORTEST_SAMPLE_SECONDS = 0.1


class Run(NamedTuple):
    seconds: float
    answer: Any
    memory: int | None = None
    """The most bytes that the resident set grew by, where the system says."""


def settle() -> None:
    time.sleep(SETTLE_SECONDS)


def measure(call: Call, repeat: bool = False) -> Run:
    """Time a call or, with `repeat`, take the median of as many as fill a sample.

    If it returns a function, that gives the answer, and is called after the clock has stopped.
    """
    before, times = _reset_peak(), []
    while not times or (repeat and sum(times) < SHORTEST_SAMPLE_SECONDS):
        start = time.perf_counter()
        answer = call()
        if not callable(answer):
            jax.block_until_ready(answer)
        times.append(time.perf_counter() - start)
    memory = None if before is None else _peak() - before
    answer = answer() if callable(answer) else answer
    return Run(statistics.median(times), jax.device_get(answer), memory)


def _reset_peak() -> int | None:
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
        return _peak()
    return None


def _peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
