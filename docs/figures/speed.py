"""Charts of the benchmark's report, which is the one record of its figures."""

import re
import textwrap
from pathlib import Path

from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

REPORT = Path(__file__).parents[2] / "benchmarks" / "results.md"


def read_rows(title):
    """The rows of one table that have a ratio, in the report's order."""
    section = REPORT.read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]
    lines = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("|")]
    names, _, *table = ([cell.strip() for cell in line] for line in lines)
    rows = [dict(zip(names, cells, strict=True)) for cells in table]
    return [row for row in rows if row["Ratio"]]


def plot_ratios(ax, rows):
    ratios, places = [float(row["Ratio"].lstrip(">")) for row in rows], range(len(rows))
    labels = [textwrap.fill(re.sub("[`*]", "", row["Workload"]), 52) for row in rows]
    misses = [row["Verdict"].startswith("**") for row in rows]
    ax.figure.set_size_inches(7.4, 1.1 + 0.29 * len(rows))
    ax.hlines(places, 1, ratios, colors=["C1" if miss else "C0" for miss in misses], linewidth=7)
    ax.axvline(1, color="0.5", linewidth=0.8)
    ax.set_yticks(places, labels, fontsize=8.5, linespacing=1.05)
    ax.secondary_yaxis("right").set_yticks(places, [row["Ratio"] for row in rows], fontsize=8.5)
    keys = [Line2D([], [], color="C1", linewidth=7, label="a miss")] if any(misses) else []
    for column, marker in {"Required": "|", "Goal": "o"}.items():
        if column in rows[0]:
            targets = [float(row[column]) for row in rows]
            style = {"color": "0.1", "fillstyle": "none", "markersize": 11 if marker == "|" else 5}
            keys += ax.plot(targets, places, marker, label=column.lower(), **style)
    ax.legend(handles=keys, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    ax.set(xscale="log", xlabel="fastest peer's time / jaxreg's", ylim=(len(rows) - 0.4, -0.6))
    low, high = ax.get_xlim()
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter("")


def headlines(ax):
    plot_ratios(ax, [row for row in read_rows("First calls") if row["Workload"].startswith("**")])


def others(ax):
    rows = read_rows("First calls")
    plot_ratios(ax, [row for row in rows if not row["Workload"].startswith("**")])


def compiled(ax):
    plot_ratios(ax, read_rows("Compiled"))
