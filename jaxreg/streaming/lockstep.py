"""Passes over a source, which several fits can share.

A solver asks for a pass from deep within its loops. So each fit has a thread, only as a place to
wait: one runs at a time, and once all are waiting, the calling thread answers them in one pass.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxreg.backend.programs import run_at_once
from jaxreg.design.block import add
from jaxreg.precision import in_precision
from jaxreg.streaming.source import Batch

T = TypeVar("T")

# Systems limit the threads of a process.
MAX_THREADS = 1024


class Request(NamedTuple):
    """To combine `visit(block)` over the blocks."""

    visit: Callable[[Batch], Any]
    combine: Callable[[Any, Any], Any]


Ask = Callable[[Request], Any]


def answer(blocks: Iterable[Batch], requests: Sequence[Request]) -> list[Any]:
    """Answer the requests in one pass. Sums are in float64, as float32 would drift."""
    firsts: dict[int, Any] = {}
    totals: dict[int, Any] = {}
    for block in blocks:
        with np.errstate(all="ignore"):
            for i, (visit, combine) in enumerate(requests):
                own = visit(block)
                if i in totals:
                    totals[i] = combine(totals[i], own)
                else:
                    firsts[i] = own
                    totals[i] = in_precision(np.float64, own) if combine is add else own
    with np.errstate(all="ignore"):
        return [jax.tree.map(lambda x, y: x.astype(y.dtype), totals[i], firsts[i]) for i in totals]


def in_lockstep(fits: Sequence[Callable[[Ask], T]], read: Callable[[], Iterable[Batch]]) -> list[T]:
    """The result of each fit, given a way to ask for passes over `read()`."""
    settings = np.geterr()

    def one_pass(requests: Sequence[Request]) -> list[Any]:
        with np.errstate(**settings):  # The source runs as it would in the caller's own loop.
            return answer(read(), requests)

    if len(fits) == 1:
        return [run_at_once(fits[0], lambda request: one_pass([request])[0])]
    groups = (fits[first : first + MAX_THREADS] for first in range(0, len(fits), MAX_THREADS))
    return [result for group in groups for result in _take_turns(group, one_pass)]


def _take_turns(
    fits: Sequence[Callable[[Ask], T]], one_pass: Callable[[Sequence[Request]], list[Any]]
) -> list[T]:
    threads = [_FitThread(fit) for fit in fits]
    try:
        for thread in threads:
            thread.start()
            thread.wait()
        while waiting := [(each, each.request) for each in threads if each.request is not None]:
            totals = one_pass([request for _, request in waiting])
            for (thread, _), total in zip(waiting, totals, strict=True):
                thread.answers.put(total)
                thread.wait()
        return [thread.result for thread in threads]
    finally:
        for thread in threads:
            thread.answers.put(_Cancelled)
        for thread in threads:
            if thread.is_alive():
                thread.join()


class _Cancelled(BaseException):
    """Unwinds a fit whose pass will never be made."""


class _FitThread(threading.Thread):
    def __init__(self, fit: Callable[[Ask], Any]) -> None:
        super().__init__(name="jaxreg streamed fit", daemon=True)
        self._fit = fit
        self.request: Request | None = None
        self.result: Any = None
        self.answers: SimpleQueue[Any] = SimpleQueue()
        self._events: SimpleQueue[Request | BaseException | None] = SimpleQueue()

    def run(self) -> None:
        try:
            self.result = run_at_once(self._fit, self._ask)
            self._events.put(None)
        except BaseException as error:
            self._events.put(error)

    def wait(self) -> None:
        """Until the fit asks for a pass, ends or fails."""
        if isinstance(event := self._events.get(), BaseException):
            raise event
        self.request = event

    def _ask(self, request: Request) -> Any:
        self._events.put(request)
        if (total := self.answers.get()) is _Cancelled:
            raise _Cancelled
        return total
