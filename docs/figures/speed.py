"""Charts of the benchmark's report, which is the one record of its figures."""

from pathlib import Path

from matplotlib.ticker import LogLocator

REPORT = Path(__file__).parents[2] / "benchmarks" / "results.md"


def read_ratios():
    """The rows that have a ratio, under the heading of their table."""
    sections = {}
    for section in REPORT.read_text().split("\n## ")[1:]:
        title, *lines = section.splitlines()
        table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if "|" in line]
        if "Ratio" in table[0]:
            sections[title] = [dict(zip(table[0], row, strict=True)) for row in table[2:]]
    return sections


def plot_ratios(ax, rows):
    points = sorted(
        (float(row["Ratio"].lstrip(">")), float(row["Goal"]), row["Workload"].replace("`", ""))
        for row in rows
    )
    ratios, goals, labels = zip(*points, strict=True)
    places, colours = range(len(points)), ["C0" if ratio >= 1 else "C1" for ratio in ratios]
    ax.figure.set_size_inches(7.4, 0.9 + 0.19 * len(points))
    ax.hlines(places, 1, ratios, colors=colours, linewidth=5)
    ax.plot(goals, places, "|", color="0.2", markersize=9)
    ax.axvline(1, color="0.5", linewidth=0.8)
    ax.set_yticks(places, labels, fontsize=7.5)
    ax.set(xscale="log", xlabel="fastest peer's time / jaxreg's", ylim=(-1, len(points)))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter("")
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))


def fits(ax):
    plot_ratios(ax, read_ratios()["Fits"])


def others(ax):
    sections = read_ratios()
    plot_ratios(ax, [row for title in sections if title != "Fits" for row in sections[title]])
