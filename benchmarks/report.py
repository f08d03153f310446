"""The results as Markdown, with the machine that gave them. A report can be read back in."""

import os
import platform
from collections.abc import Iterable
from importlib.metadata import version
from typing import TYPE_CHECKING

import jax
import psutil
from cpuinfo import get_cpu_info

from benchmarks.measure import Side
from benchmarks.tuning import REQUIRED_GAP

if TYPE_CHECKING:
    from benchmarks.contest import Contest

Cells = dict[str, str]
# Each table's rows, by the name of their workload.
Tables = dict[str, dict[str, Cells]]

LIBRARIES = ["jax", "optax", "numpy", "scipy", "scikit-learn", "glum", "skglm", "statsmodels"]
LIBRARIES += ["pyfixest", "xlogit"]
# These make OpenBLAS use slower kernels than it would choose.
BLAS_OVERRIDES = ["OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"]

FIRST_CALLS, COMPILED, GROWTH = "First calls", "Compiled", "Ten times the rows"
LEGENDS = {
    FIRST_CALLS: "NumPy arrays or a frame, in a new process. The headline workloads come first, in "
    "bold, and each group starts with the row that is furthest from what is required.",
    COMPILED: "JAX arrays, and later calls in one process.",
    GROWTH: "First calls. At a ratio of 1 or more, time grows no faster than the number of rows.",
}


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


def cells(contest: "Contest", label: str, sides: tuple[Side, Side], compiled: bool) -> Cells:
    ours, peer = sides
    ratio, bound = peer.seconds / ours.seconds, "" if peer.runs else ">"
    goal = contest.compiled_goal if compiled else contest.goal
    verdict = "goal met" if ratio >= goal else "below goal"
    if not compiled and ratio < contest.required:
        verdict = "**MISS**"
    judged = [side.accuracy for side in sides if side.accuracy]
    if not all(accuracy.gap <= REQUIRED_GAP for accuracy in judged):
        verdict = "**INACCURATE**"
    figures = [accuracy.gap if contest.shown == "gap" else accuracy.error for accuracy in judged]
    if contest.shown == "difference":
        figures = figures[1:]
    return {
        "Workload": f"**{label}**" if contest.is_headline and not compiled else label,
        "Ratio": bound + (f"{ratio:.3g}" if ratio < 100 else f"{ratio:.0f}"),
        **({} if compiled else {"Required": f"{contest.required:g}"}),
        "Goal": f"{goal:g}",
        "Verdict": verdict,
        "jaxreg": duration(ours.seconds),
        "Peer": bound + duration(peer.seconds),
        "Fastest peer": peer.name,
        "Accuracy: jaxreg, peer": ", ".join(f"{x:.0e}" for x in figures) if contest.shown else "",
        **({} if compiled or ours.memory is None else {"Memory": f"{ours.memory / 1e6:.0f} MB"}),
        "Runs": f"{ours.runs}, {peer.runs}",
    }


def failure(label: str) -> Cells:
    return {"Workload": label, "Ratio": "", "Verdict": "**FAILED**"}


def markdown(header: str, tables: Tables) -> str:
    blocks = [header]
    for title, legend in LEGENDS.items():
        if rows := [row | {"Name": name} for name, row in tables.get(title, {}).items()]:
            blocks += [f"## {title}", legend, table(sorted(rows, key=_rank))]
    return "\n\n".join(blocks) + "\n"


def parse(text: str) -> tuple[str, Tables]:
    """The inverse of `markdown`."""
    header, *sections = text.split("\n\n## ")
    tables = {}
    for section in sections:
        title, *lines = section.splitlines()
        names, _, *rows = (list(map(str.strip, x.split("|")[1:-1])) for x in lines if "|" in x)
        tables[title] = {row[-1]: dict(zip(names[:-1], row[:-1], strict=True)) for row in rows}
    return header.strip(), tables


def _rank(row: Cells) -> tuple[bool, bool, float]:
    if not row["Ratio"]:
        return False, False, 0
    margin = float(row["Ratio"].lstrip(">")) / float(row.get("Required") or row["Goal"])
    return not row["Workload"].startswith("**"), not row["Verdict"].startswith("**"), margin


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.1 else f"{seconds * 1e3:.3g} ms"


def table(rows: Iterable[Cells]) -> str:
    records = list(rows)
    header = list(max(records, key=len))
    lines = [header, *([record.get(name, "") for name in header] for record in records)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(
        f"| {' | '.join(map(str.ljust, line, widths, strict=False))} |" for line in lines
    )
