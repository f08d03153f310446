"""Clocks and a memory gauge that know nothing of regression."""

import gc
import statistics
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import psutil

Call = Callable[[], object]

# JAX returns before it has computed.
wait_for: Callable[[Any], Any] = jax.block_until_ready

# Idle BLAS and OpenMP threads spin for up to 0.2 s, which would slow the next library.
SETTLE_SECONDS = 0.25
SHORTEST_SAMPLE_SECONDS = 0.1


def once(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def sample(call: Call) -> float:
    """Seconds per call on a settled machine. A short call is repeated, and its median taken."""
    gc.collect()
    time.sleep(SETTLE_SECONDS)
    times = [once(call)]
    while sum(times) < SHORTEST_SAMPLE_SECONDS:
        times.append(once(call))
    return statistics.median(times)


def interleave(
    calls: Mapping[str, Call], rounds: int, progress: Callable[[int, dict[str, float]], None]
) -> dict[str, float]:
    """Each call's median time. They take turns, so that a slow spell falls on all alike."""
    samples = []
    for number in range(1, rounds + 1):
        samples.append({name: sample(call) for name, call in calls.items()})
        progress(number, samples[-1])
    return {name: statistics.median(times[name] for times in samples) for name in calls}


def peak_memory(call: Call, every_seconds: float = 0.001) -> int:
    """The most bytes that the process's resident memory grows by during a call."""
    process, finished = psutil.Process(), threading.Event()

    def watch(peak: int) -> int:
        while not finished.wait(every_seconds):
            peak = max(peak, process.memory_info().rss)
        return peak

    gc.collect()
    psutil.heap_trim()  # Or the call would reuse, unseen, what earlier calls freed.
    before: int = process.memory_info().rss
    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(watch, before)
        try:
            call()
        finally:
            finished.set()
        return peak.result() - before
