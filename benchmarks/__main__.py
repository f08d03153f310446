"""Time jaxreg beside other libraries, on a first call and compiled, or beside another checkout."""

import argparse
import hashlib
import math
import os
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from fnmatch import fnmatch
from pathlib import Path

from benchmarks import against, report
from benchmarks.data import DataOptions
from benchmarks.measure import say
from benchmarks.problem import NoOptimumError
from benchmarks.processes import Worker, WorkerError
from benchmarks.tuning import Cache
from benchmarks.workloads import WORKLOADS

ROOT = Path(__file__).resolve().parents[1]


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
    add("workloads", nargs="*", metavar="workload", help="names, or patterns such as 'ols*'")
    add("--list", action="store_true", help="describe the workloads and exit")
    add("--only", choices=["first", "compiled"], help="only first calls, or only compiled ones")
    add("--rounds", type=_between(int, 0), default=3, help="interleaved rounds (default: 3)")
    add("--cache", type=Path, default=ROOT / ".cache/benchmarks", metavar="DIR", help="of tunings")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--output", type=Path, metavar="FILE", help="merge each row into this report as it ends")
    add("--against", type=Path, metavar="DIR", help="time the compiled rows beside this checkout")

    add = parser.add_argument_group("data").add_argument
    add("--seed", type=_between(int, -1), default=DataOptions.seed)
    add("--scale", type=_between(float, 0), default=1.0, help="times the rows, or a batch's fits")
    add("--signal", type=_between(float, 0), default=DataOptions.signal, help="the logits' spread")
    add("--balance", type=_between(float, 0, 1), help="the share of the last class")
    add("--sort", "--sorted", action="store_true", help="order the rows by their response")

    args = parser.parse_intermixed_args(argv)
    args.names = []
    for pattern in args.workloads or ["*"]:
        if not (names := [name for name in WORKLOADS if fnmatch(name, pattern)]):
            parser.error(f"no workload is called {pattern!r}; --list names them")
        args.names += [name for name in names if name not in args.names]
    if args.output and not args.output.parent.is_dir():
        parser.error(f"--output: there is no folder {args.output.parent}")
    if args.against and not (args.against / "jaxreg" / "__init__.py").exists():
        parser.error(f"--against: {args.against} is not a checkout of jaxreg")
    return args


def cache_path(folder: Path, header: str) -> Path:
    return folder / f"{hashlib.sha256(header.encode()).hexdigest()[:16]}.json"


def describe_run(options: DataOptions) -> str:
    """What rows must have in common to share a report, and peers to share their tuning."""
    usual = asdict(DataOptions())
    changes = [f"{name} {value}" for name, value in asdict(options).items() if value != usual[name]]
    note = f"\n\n**These are not the usual data: {', '.join(changes)}.**" if changes else ""
    return report.environment() + note


def _earlier_rows(args: argparse.Namespace, header: str) -> report.Tables:
    if not (args.output and args.output.exists()):
        return {}
    earlier, tables = report.parse(args.output.read_text())
    if earlier == header:
        return {t: {k: v for k, v in rows.items() if k in WORKLOADS} for t, rows in tables.items()}
    if args.workloads:
        sys.exit(f"{args.output} is of another machine or other data. Remove it, or run every row.")
    return {}


def _beside_peers(args: argparse.Namespace, options: DataOptions) -> list[str]:
    """Print the report, and return the workloads that failed."""
    header, start, failed = describe_run(options), time.monotonic(), []
    tables, cache = _earlier_rows(args, header), Cache(cache_path(args.cache, header))
    for compiled in {"first": [False], "compiled": [True], None: [False, True]}[args.only]:
        for name in args.names:
            contest = WORKLOADS[name]
            if not (contest.compiled_goal if compiled else contest.goal):
                continue
            title = report.COMPILED if compiled else contest.table
            say(f"[{time.monotonic() - start:.0f} s] {title}: {name}")
            try:
                [row] = contest.run(options, args.rounds, cache, compiled)
                say(f"  ratio {row['Ratio']}, {row['Verdict']}")
            except Exception as error:  # One broken workload should not cost a long run.
                is_explained = isinstance(error, WorkerError | NoOptimumError)
                say(str(error) if is_explained else traceback.format_exc())
                row, failed = report.failure(contest.describe(options)), [*failed, name]
            tables.setdefault(title, {})[name] = row
            if args.output:
                args.output.write_text(report.markdown(header, tables))
    print(report.markdown(header, tables), end="")
    return failed


def _beside_checkout(args: argparse.Namespace, options: DataOptions) -> list[str]:
    rows, failed, workers = [], [], []
    with ExitStack() as stack:
        for name in (name for name in args.names if WORKLOADS[name].compiled_goal):
            workers = workers or [stack.enter_context(Worker(p)) for p in (ROOT, args.against)]
            try:
                row = against.compare(WORKLOADS[name], workers, options, args.rounds)
            except WorkerError as error:
                say(f"{name}: {error}")
                stack.close()
                failed, workers = [*failed, name], []
                continue
            say(f"{name}: {row['Here']} / {row['There']} = {row['Here / there']} {row['Verdict']}")
            rows.append(row | {"Name": name})
    if rows:
        print(report.table(sorted(rows, key=lambda row: -float(row["Here / there"]))))
    return failed


def main(argv: Sequence[str]) -> None:
    args = parse(argv)
    # On a GPU, the first process would otherwise reserve most of its memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    options = DataOptions(args.seed, args.scale, args.signal, args.balance, args.sort)
    if args.list:
        for name in args.names:
            print(f"{name:<24} {WORKLOADS[name].describe(options)}")
    elif failed := (_beside_checkout if args.against else _beside_peers)(args, options):
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
