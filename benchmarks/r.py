"""Peers in R. A process holds the data and fits on request, and ends with its worker."""

import shutil
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contest import Call, Peer, Solve

_SERVER = """
suppressMessages(library({package}))
read <- function(name, n, p = 1) drop(matrix(readBin(name, "double", n * p), n))
{reading}
{setup}
cat("ready\\n"); flush(stdout())
input <- file("stdin", "r")
while (length(tol <- as.numeric(readLines(input, 1)))) {{
  writeBin(as.double(suppressWarnings({call})), "answer")
  cat("done\\n"); flush(stdout())
}}
"""


def peer(name: str, arrays: Callable[[Any], dict[str, Any]], call: str, setup: str = "") -> Peer:
    """`name` is "package" or "package::function". Only `call`, which reads `tol`, is timed."""
    package = name.partition("::")[0]
    prepare = partial(_serve, arrays, package=package, setup=setup, call=call)
    return Peer(f"R's {name}", prepare, threads=["all threads"], is_absent=not _has(package))


@cache
def _has(package: str) -> bool:
    if not shutil.which("Rscript"):
        return False
    command = ["Rscript", "-e", f"library({package})"]
    return not subprocess.run(command, capture_output=True).returncode


def _serve(arrays: Callable[[Any], dict[str, Any]], data: Any, **code: str) -> Solve:
    folder, reading = Path(tempfile.mkdtemp()), []
    for name, values in arrays(data).items():
        values.T.astype(float).tofile(folder / name)
        reading += [f"{name} <- read({name!r}, {', '.join(map(str, values.shape))})"]
    (folder / "serve.R").write_text(_SERVER.format(reading="\n".join(reading), **code))
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen(["Rscript", "serve.R"], cwd=folder, **pipes)

    def wait() -> None:
        if not process.stdout.readline():
            raise RuntimeError(f"R stopped in {code['call']}")

    def solve(tol: float) -> Call:
        print(tol, file=process.stdin, flush=True)
        wait()
        return lambda: np.fromfile(folder / "answer")

    wait()
    return solve
