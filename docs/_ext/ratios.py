"""Figures and charts from the benchmark's report, which is the one record of them.

The charts are HTML, so that their labels wrap on a phone and keep the size of the text.
"""

import html
import math
import re
import statistics
from pathlib import Path

from docutils import nodes
from sphinx.util.docutils import SphinxDirective

REPORT = Path(__file__).parents[2] / "benchmarks" / "results.md"
FIRST_CALLS, COMPILED = "First calls", "Compiled"
LABELS = {"first": "first call", "compiled": "compiled"}
NUM_SLOWEST = 5


def read_rows(report, title):
    """The rows of one table, from the highest ratio down."""
    section = report.split(f"\n## {title}\n")[1].split("\n## ")[0]
    lines = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("|")]
    names, _, *table = ([cell.strip() for cell in line] for line in lines)
    return sorted((dict(zip(names, cells, strict=True)) for cells in table), key=ratio)[::-1]


def ratio(row):
    """0 for a workload that failed."""
    return float(row["Ratio"].lstrip(">") or 0)


def fault(row):
    """Why the row's ratio does not count, or nothing."""
    verdict = row["Verdict"].strip("*").lower()
    return verdict if verdict in ("failed", "inaccurate") else ""


def is_headline(row):
    return row["Workload"].startswith("**")


def summary(report):
    """A Markdown table of how all the workloads fare, and the machine that they ran on."""
    tables = [read_rows(report, title) for title in (FIRST_CALLS, COMPILED)]
    columns = [[0 if fault(row) else ratio(row) for row in rows] for rows in tables]
    figures = {
        "Workloads": len,
        "Faster than every peer": lambda ratios: sum(r > 1 for r in ratios),
        "At least twice as fast": lambda ratios: sum(r >= 2 for r in ratios),
        "Median ratio": lambda ratios: f"{statistics.median(ratios):.1f}",
    }
    lines = [f"| | {FIRST_CALLS} | {COMPILED} |", "|---|--:|--:|"]
    lines += [f"| {name} | {f(columns[0])} | {f(columns[1])} |" for name, f in figures.items()]
    return "\n".join([*lines, "", "Measured on " + report.partition("\n")[0]])


def chart(groups):
    """Bars from 1 to the ratio, on a logarithmic scale. A group has a workload's rows by kind."""
    logs = [math.log(ratio(row) or 1) for group in groups for row in group.values()]
    low, high = min(*logs, math.log(0.5)), max(*logs, math.log(2))

    def place(value):
        return (math.log(value) - low) / (high - low)

    def bar(kind, row):
        start, end = sorted([place(1), place(ratio(row) or 1)])
        classes = f"{kind} behind" if ratio(row) < 1 or fault(row) else kind
        return (
            f'<dd class="{classes}"><span>{fault(row) or LABELS[kind]}</span>'
            f'<span class="track"><i style="left: {start:.1%}; width: {end - start:.1%}"></i>'
            f"</span><b>{html.escape(row['Ratio'])}</b></dd>"
        )

    def entry(group):
        label = html.escape(next(iter(group.values()))["Workload"].strip("*"))
        label = re.sub("`(.*?)`", r"<code>\1</code>", label).replace(" x ", "&nbsp;&times;&nbsp;")
        return f"<div><dt>{label}</dt>{''.join(bar(*item) for item in group.items())}</div>"

    return f'<dl class="ratios" style="--par: {place(1):.1%}">{"".join(map(entry, groups))}</dl>'


def headlines(report):
    compiled = {row["Name"]: {"compiled": row} for row in read_rows(report, COMPILED)}
    rows = filter(is_headline, read_rows(report, FIRST_CALLS))
    return chart([{"first": row} | compiled.get(row["Name"], {}) for row in rows])


def slowest(report):
    kinds = {"first": FIRST_CALLS, "compiled": COMPILED}
    rows = {kind: read_rows(report, title)[-NUM_SLOWEST:] for kind, title in kinds.items()}
    return chart([{kind: row} for kind in kinds for row in rows[kind]])


class Ratios(SphinxDirective):
    """Shows the `summary`, the `headlines` or the `slowest` workloads."""

    required_arguments = 1

    def run(self):
        self.env.note_dependency(REPORT)
        report = REPORT.read_text("utf-8")
        if self.arguments[0] == "summary":
            return self.parse_text_to_nodes(summary(report))
        draw = {"headlines": headlines, "slowest": slowest}[self.arguments[0]]
        return [nodes.raw("", draw(report), format="html")]


def setup(app):
    app.add_directive("ratios", Ratios)
    return {"parallel_read_safe": True}
