"""The compiled rows of this checkout beside another's, each in a process of its own."""

import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import report, timing
from benchmarks.contest import Contest
from benchmarks.data import DataOptions
from benchmarks.measure import prepare_ours, stored
from benchmarks.processes import Worker

ALLOWED_RATIO = 1.1


def compare(
    contest: Contest, workers: Sequence[Worker], options: DataOptions, rounds: int
) -> report.Cells:
    """A row for two workers, this checkout's first. One that looks slower gets more rounds."""

    def compile_in(file: Path, worker: Worker) -> None:
        worker.load(partial(prepare_ours, contest, True), file, x64=True)
        worker.time()

    with stored(contest.draw(options)) as file, ThreadPoolExecutor(2) as pool:
        list(pool.map(partial(compile_in, file), workers))
    timing.settle()
    times: list[list[float]] = [[], []]
    for number in range(1, 3 * rounds + 1):
        for side in (0, 1) if number % 2 else (1, 0):
            times[side].append(workers[side].time(repeat=True).seconds)
        ratio = statistics.median(here / there for here, there in zip(*times, strict=True))
        if number >= rounds and ratio <= ALLOWED_RATIO:
            break
    return {
        "Workload": contest.describe(options),
        "Here": report.duration(statistics.median(times[0])),
        "There": report.duration(statistics.median(times[1])),
        "Here / there": f"{ratio:.2f}",
        "Rounds": str(len(times[0])),
        "Verdict": "" if ratio <= ALLOWED_RATIO else "SLOWER",
    }
