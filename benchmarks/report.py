"""The results as Markdown, with the machine that gave them."""

import os
import platform
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from typing import NamedTuple

import jax
import psutil
from cpuinfo import get_cpu_info

from benchmarks.measure import Result
from benchmarks.tuning import REQUIRED_GAP

LIBRARIES = ["jax", "optax", "numpy", "scipy", "scikit-learn", "glum", "statsmodels"]
# These make OpenBLAS use slower kernels than it would choose.
BLAS_OVERRIDES = ["OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"]

RATIO_LEGEND = f"""\
Data with a name are real, and the rest are simulated. All are float64 unless marked. Each peer has
the loosest tolerance that leaves a gap of at most {REQUIRED_GAP:.0e}. Gap is the objective's
relative distance from the optimum. Error is the largest error of a standardised coefficient,
relative to the largest coefficient. A batch shows its worst fit."""
COST_LEGEND = """\
The first call includes compilation. Peak memory is the growth of the resident set during a call,
which can miss a few megabytes that the allocator already holds."""
PEER_LEGEND = """\
The faster peers have their best thread setting. A far slower one shows one run, perhaps an earlier
one."""


class Row(NamedTuple):
    label: str
    goal: float
    result: Result


def environment() -> str:
    """The hardware and the versions, on which every time depends."""
    memory = psutil.virtual_memory().total / 2**30
    versions = ", ".join(f"{name} {version(name)}" for name in LIBRARIES)
    overrides = "".join(f" {k}={os.environ[k]}." for k in BLAS_OVERRIDES if k in os.environ)
    return (
        f"{get_cpu_info().get('brand_raw', platform.machine())}, {os.cpu_count()} cores, "
        f"{memory:.0f} GiB, {platform.system()}; JAX on {jax.devices()[0].device_kind}. "
        f"Python {platform.python_version()}, {versions}.{overrides}"
    )


def markdown(rows: Sequence[Row], rounds: int, command: str, machine: str, more: str = "") -> str:
    ratios = [_ratio_cells(row) for row in rows if row.result.fastest_peer]
    blocks = [
        f"Times are medians of {rounds} interleaved rounds of `{command}`. "
        "Ratio is the fastest peer's time divided by jaxreg's.",
        machine,
        section("Fits", ratios, RATIO_LEGEND),
        section("First calls and memory", list(map(_jaxreg_cells, rows)), COST_LEGEND),
        more,
        section("Every peer", [cells for row in rows for cells in _peer_cells(row)], PEER_LEGEND),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def section(title: str, rows: Sequence[dict[str, str]], legend: str) -> str:
    """A table with its heading and legend. Rows with a ratio come worst first."""
    ranked = sorted(rows, key=lambda cells: float(cells.get("Ratio", "0").lstrip(">")))
    return f"## {title}\n\n{table(ranked)}\n\n{legend}" if rows else ""


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.1 else f"{seconds * 1e3:.3g} ms"


def _ratio_cells(row: Row) -> dict[str, str]:
    ours, peer = row.result, row.result.fastest_peer
    assert peer is not None
    return {
        "Workload": row.label,
        "jaxreg": duration(ours.seconds),
        "Fastest peer": peer.name,
        "Its time": duration(peer.seconds),
        "Ratio": f"{peer.seconds / ours.seconds:.1f}",
        "Goal": f"{row.goal:g}",
        "Ratio from NumPy": f"{peer.seconds / ours.from_numpy:.1f}",
        "Gap: jaxreg, peer": f"{ours.accuracy.gap:.0e}, {peer.tuned.gap:.0e}",
        "Error: jaxreg, peer": f"{ours.accuracy.error:.0e}, {peer.tuned.error:.0e}",
    }


def _jaxreg_cells(row: Row) -> dict[str, str]:
    ours = row.result
    return {
        "Workload": row.label,
        "jaxreg": duration(ours.seconds),
        "From NumPy": duration(ours.from_numpy),
        "First call": duration(ours.first_call),
        "Peak memory": f"{ours.memory / 1e6:.0f} MB",
        "Size of X": f"{ours.data_bytes / 1e6:.3g} MB",
        "Gap": f"{ours.accuracy.gap:.0e}",
    }


def _peer_cells(row: Row) -> Iterable[dict[str, str]]:
    for index, peer in enumerate(sorted(row.result.peers, key=lambda peer: peer.seconds)):
        tuned = peer.tuned
        yield {
            "Workload": "" if index else row.label,
            "Peer": peer.name,
            "Time": duration(peer.seconds) + ("" if peer.interleaved else " (one run)"),
            "Tolerance": "direct" if tuned.tol is None else f"{tuned.tol:.0e}",
            "Threads": tuned.threads or "all",
            "Gap": f"{tuned.gap:.0e}" + ("" if tuned.accurate else " (too large)"),
            "Error": f"{tuned.error:.0e}",
        }


def table(rows: Iterable[dict[str, str]]) -> str:
    records = list(rows)
    if not records:
        return ""
    header = list(dict.fromkeys(name for record in records for name in record))
    lines = [header, *([record.get(name, "") for name in header] for record in records)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
