"""The processes in which calls are timed. Nothing here imports jaxreg, so a worker can pick one."""

import ctypes
import gc
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import jax
import joblib
import numpy as np
from threadpoolctl import ThreadpoolController

from benchmarks import timing

# A library that alternates between BLAS and OpenMP can be faster with one pool switched off.
THREAD_LIMITS = {
    "all threads": {},
    "1 BLAS thread": {"blas": 1},
    "1 OpenMP thread": {"openmp": 1},
    "1 thread": {"blas": 1, "openmp": 1},
}
_IMPORTS = ["benchmarks.workloads", "jaxreg.formula", "jaxreg.sklearn", "glum", "skglm"]
_MADV_POPULATE_WRITE = 23


class WorkerError(RuntimeError):
    """A call raised an exception, or its process died."""


class Worker:
    """A new process that has done the imports and has run nothing.

    Importing takes seconds, so it is forked from a server that does only that. With `checkout`, it
    starts from nothing instead, and takes jaxreg from there.
    """

    def __init__(self, checkout: Path | None = None) -> None:
        multiprocessing.set_forkserver_preload(_IMPORTS)
        context = multiprocessing.get_context("spawn" if checkout else "forkserver")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs, checkout and checkout.resolve())
        )
        self._process.start()
        theirs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._process.is_alive():
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # A peer may have started R.
            self._process.kill()
        self._process.join()
        self._pipe.close()

    def load(self, prepare: Callable[[Any], Any], file: Path, x64: bool) -> None:
        """Read the data, from which `prepare` makes the function to time."""
        self._ask(("load", prepare, file, x64))

    def time(
        self,
        *args: Any,
        threads: str = "all threads",
        repeat: bool = False,
        limit: float = math.inf,
    ) -> timing.Run | None:
        """None, and the end of the process, if the call takes more than `limit` seconds."""
        return self._ask(("time", args, threads, repeat), limit)

    def _ask(self, request: tuple[Any, ...], limit: float = math.inf) -> Any:
        try:
            self._pipe.send(request)
            if not self._pipe.poll(None if limit == math.inf else limit):
                return self.close()
            reply = self._pipe.recv()
        except EOFError, OSError:
            raise WorkerError("The process died.") from None
        if isinstance(reply, WorkerError):
            raise reply
        return reply


class _Session:
    def __init__(self) -> None:
        self.function: Any = None
        self.pools = ThreadpoolController()
        self.usual = {pool["user_api"]: pool["num_threads"] for pool in self.pools.info()}
        self.pools.limit(limits=self.usual)  # Restarts the BLAS threads, which a fork ends.

    def load(self, prepare: Callable[[Any], Any], file: Path, x64: bool) -> None:
        if self.function:
            self.function = None
            jax.clear_caches()
        tempfile.tempdir = str(file.parent)  # Removed with the data, however this process ends.
        jax.config.update("jax_enable_x64", x64)
        self.function = prepare(joblib.load(file))

    def time(self, args: tuple[Any, ...], threads: str, repeat: bool) -> timing.Run:
        self.pools.limit(limits=self.usual | THREAD_LIMITS[threads])
        return timing.measure(partial(self.function, *args), repeat)


def _serve(pipe: Connection, checkout: Path | None) -> None:
    os.setpgid(0, 0)
    if checkout:
        sys.path.insert(0, str(checkout))
        import jaxreg

        assert Path(jaxreg.__file__).is_relative_to(checkout), jaxreg.__file__
    else:
        _own_memory()
    gc.freeze()  # Or a collection of all that was imported could fall inside one side's call.
    warnings.simplefilter("ignore")  # Peers warn at loose tolerances. Accuracy is measured instead.
    jax.config.update("jax_enable_compilation_cache", False)
    session = _Session()
    with suppress(EOFError):
        while True:
            method, *args = pipe.recv()
            try:
                pipe.send(getattr(session, method)(*args))
            except Exception:
                pipe.send(WorkerError(traceback.format_exc()))


def _own_memory() -> None:
    """Copy the pages shared with the server, as faults on them would double a small fit's time."""
    if sys.platform != "linux":
        return
    libc, page, word = ctypes.CDLL(None), os.sysconf("SC_PAGESIZE"), ctypes.c_size_t
    for entry in Path("/proc/self/maps").read_text().splitlines():
        span, mode, *_ = entry.split()
        if mode == "rw-p":
            start, end = (int(address, 16) for address in span.split("-"))
            is_resident = np.zeros((end - start) // page + 2, np.uint8)
            libc.mincore(word(start), word(end - start), word(is_resident[1:].ctypes.data))
            for first, last in np.flatnonzero(np.diff(is_resident & 1)).reshape(-1, 2).tolist():
                size = (last - first) * page
                libc.madvise(word(start + first * page), word(size), _MADV_POPULATE_WRITE)
