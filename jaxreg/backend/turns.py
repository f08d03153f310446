"""Fits on NumPy arrays that share their passes over the data, as a `vmap` of compiled ones does.

A solver asks for a pass from deep within its loops. So each fit has a thread, only as a place to
wait: one runs at a time, and once all are waiting, the calling thread answers them in one pass.
"""

import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

from jaxreg.backend.programs import run_at_once

Ask = Callable[[Any], Any]


def take_turns[T](
    fits: Sequence[Callable[[Ask], T]], one_pass: Callable[[list[Any]], Any]
) -> list[T]:
    """The result of each fit. `one_pass` answers the requests of all those that are waiting."""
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
        super().__init__(name="jaxreg fit", daemon=True)
        self._fit = fit
        self.request: Any = None
        self.result: Any = None
        self.answers: SimpleQueue[Any] = SimpleQueue()
        self._events: SimpleQueue[Any] = SimpleQueue()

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

    def _ask(self, request: Any) -> Any:
        self._events.put(request)
        if (total := self.answers.get()) is _Cancelled:
            raise _Cancelled
        return total
