"""Time jaxreg beside scikit-learn, glum, statsmodels and a hand-written optax loop."""

import argparse
import math
import shlex
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import jax

from benchmarks import frames, growth, interfaces, many, paths, report, sparse, startup, streaming
from benchmarks.contest import Cells, Suite
from benchmarks.data import DataOptions
from benchmarks.measure import Comparison, say
from benchmarks.problem import NoOptimumError
from benchmarks.tuning import Cache
from benchmarks.workloads import WORKLOADS, public_fitter

CACHE = Path(__file__).parent.parent / ".cache" / "benchmarks"
SUITES = [
    interfaces.SUITE,
    paths.SUITE,
    frames.SUITE,
    sparse.SUITE,
    streaming.SUITE,
    many.SUITE,
    startup.SUITE,
    growth.SUITE,
]
NAMES = [*WORKLOADS, *(name for suite in SUITES for name in suite.contests)]
LIBRARIES = sorted({peer.library for workload in WORKLOADS.values() for peer in workload.peers})


def _between(kind: type, low: float, high: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        value: float = kind(text)
        if not low < value < high:
            limit = f" and below {high}" if high < math.inf else ""
            raise argparse.ArgumentTypeError(f"must be above {low}{limit}, not {text}")
        return value

    return number


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="workload", help=f"{', '.join(NAMES)} (default: all)")
    add("--list", action="store_true", help="describe the workloads and exit")
    add("--rounds", type=_between(int, 0), default=5, help="interleaved rounds (default: 5)")
    add("--output", type=Path, metavar="FILE", help="also write the Markdown report here")
    add("--cache", type=Path, default=CACHE, metavar="DIR", help="for optima and tolerances")

    add = parser.add_argument_group("who runs").add_argument
    add("--peer", action="append", choices=LIBRARIES, help="only this library; may be repeated")
    add("--only-jaxreg", action="store_true", help="skip the peers")
    add("--retime", action="store_true", help="forget the peers' earlier times and thread settings")
    add("--only-search", action="store_true", help="find the peers' tolerances, and time nothing")

    add = parser.add_argument_group("data").add_argument
    add("--seed", type=_between(int, -1), default=DataOptions.seed)
    add("--scale", type=_between(float, 0), default=1.0, help="times the rows, or a batch's fits")
    add("--signal", type=_between(float, 0), default=DataOptions.signal, help="the logits' spread")
    add("--balance", type=_between(float, 0, 1), help="the share of the last class")
    add("--sorted", action="store_true", help="order the rows by their response")

    args = parser.parse_intermixed_args(argv)
    if unknown := [name for name in args.workloads if name not in NAMES]:
        parser.error(f"no workload is called {unknown[0]!r}; choose from {', '.join(NAMES)}")
    if args.output and not args.output.parent.is_dir():
        parser.error(f"--output: there is no folder {args.output.parent}")
    return args


def _run_suite(suite: Suite, args: argparse.Namespace, options: DataOptions) -> str:
    """The suite's part of the report. Its contests choose and tune their own peers."""
    rows: list[Cells] = []
    for name, contest in suite.contests.items():
        if args.workloads and name not in args.workloads:
            continue
        if args.list:
            print(f"{name:<14} {contest.describe(options)}; goal {contest.goal:.3g}x")
        elif args.only_search or args.only_jaxreg or args.peer:
            say(f"{name}: skipped, as it runs only with all of its peers")
        else:
            say(f"{name}: {contest.describe(options)}")
            rows += contest.run(options, args.rounds)
    return suite.markdown(rows)


def main(argv: Sequence[str]) -> None:
    args = parse(argv)
    options = DataOptions(args.seed, args.scale, args.signal, args.balance, args.sorted)
    libraries = [] if args.only_jaxreg else args.peer or LIBRARIES
    machine = "" if args.list else report.environment()
    rows, names = [], args.workloads or NAMES
    for name in (name for name in names if name in WORKLOADS):
        workload = WORKLOADS[name]
        label = f"{workload.title}, {workload.data.describe(options)}"
        if args.list:
            print(f"{name:<14} {label}; goal {workload.goal:g}x")
            continue
        say(f"{name}: {label}")
        problem = workload.data.draw(options)
        peers = [peer for peer in workload.peers if peer.library in libraries]
        comparison = Comparison(problem, peers, Cache(args.cache, name, problem, machine))
        # The search tries tolerances at which the peers warn. Their accuracy is measured instead.
        with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
            comparison.tune(args.retime)
            if not args.only_search:
                result = comparison.run(public_fitter(problem), args.rounds)
                rows.append(report.Row(label, workload.goal, result))
    command, tables, text = shlex.join(["python", "-m", "benchmarks", *argv]), [], ""
    for suite in SUITES:
        tables += filter(None, [_run_suite(suite, args, options)])
        if rows or tables:
            text = report.markdown(rows, args.rounds, command, machine, "\n\n".join(tables))
        if text and args.output:
            args.output.write_text(text)  # A long run that is interrupted keeps what it has.
    print(text, end="")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except NoOptimumError as error:
        sys.exit(str(error))
