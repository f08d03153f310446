"""Feeding blocks to a compiled program, whenever it asks for a pass.

The program runs on a thread of its own, and the source stays on the caller's. There its errors and
interrupts behave as in any loop, and reading overlaps with arithmetic.
"""

import itertools
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from queue import Empty, Full, Queue, SimpleQueue
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import io_callback
from jaxtyping import Array, Bool, Int

from jaxreg.streaming.source import Batch, Source

T = TypeVar("T")

_BLOCKS_AHEAD, _POLL_SECONDS = 16, 0.05

# A program names its feed by a traced number, so that a new source compiles nothing.
_FEEDS: dict[int, "_Feed"] = {}
_TICKETS = itertools.count()


def run_fed(program: Callable[[np.int32], T], source: Source, empty: Batch) -> T:
    """`program(ticket)`, which reads blocks shaped like `empty` by `fetch(ticket, ...)`."""
    ticket, feed = np.int32(next(_TICKETS)), _Feed(empty)
    _FEEDS[int(ticket)] = feed
    try:
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(lambda: jax.block_until_ready(program(ticket)))
            result.add_done_callback(lambda _: feed.stop())
            try:
                feed.serve(source.blocks)
            finally:
                feed.stop()
        return result.result()  # type: ignore[no-any-return]
    finally:
        del _FEEDS[int(ticket)]


def fetch(
    ticket: Int[Array, ""], index: Int[Array, ""], shapes: Batch, ordered: bool
) -> tuple[Batch, Bool[Array, ""]]:
    """A pass's block of this index, and whether more follow. Index 0 starts a new pass.

    An ordered call cannot be under `vmap`. Without order, passes must each depend on the last.
    """
    dtype = shapes.X.dtype
    words = shapes.map(lambda x: jax.ShapeDtypeStruct((x.size * dtype.itemsize // 4,), np.uint32))
    results = words, jax.ShapeDtypeStruct((), bool)
    if ordered:
        block, more = io_callback(_next_block, results, ticket, index, ordered=True)
    else:
        block, more = jax.pure_callback(_next_block, results, ticket, index)
    return jax.tree.map(lambda x, like: x.view(dtype).reshape(like.shape), block, shapes), more


def _next_block(ticket: Any, index: Any) -> tuple[Batch, np.bool_]:
    block, more = _FEEDS[int(ticket)].next_block(int(index))
    # As raw words, since JAX would round float64 on a thread that has not enabled it.
    return block.map(lambda part: part.ravel().view(np.uint32)), np.bool_(more)


class _Feed:
    def __init__(self, empty: Batch) -> None:
        self._empty, self._stopped, self._next_index = empty, False, 0
        self._wanted: SimpleQueue[bool] = SimpleQueue()
        self._ready: Queue[Batch | None] = Queue(_BLOCKS_AHEAD)

    def serve(self, one_pass: Callable[[], Generator[Batch, None, None]]) -> None:
        """Make a pass for each request, until stopped."""
        while self._wanted.get():
            with closing(one_pass()) as blocks:
                if not all(map(self._offer, itertools.chain(blocks, [None]))):
                    return

    def stop(self) -> None:
        self._stopped = True
        self._wanted.put(False)

    def next_block(self, index: int) -> tuple[Batch, bool]:
        if index != self._next_index:
            self.stop()  # Two passes have overlapped, and neither would see all the rows.
        if index == 0:
            self._wanted.put(True)
        self._next_index = index + 1
        while not self._stopped:
            with suppress(Empty):
                if (block := self._ready.get(timeout=_POLL_SECONDS)) is not None:
                    return block, True
                self._next_index = 0
                return self._empty, False
        # A program cannot be cancelled, but every solver soon gives up on NaN.
        spoilt = self._empty.map(lambda part: np.full_like(part, np.nan))
        return spoilt._replace(weights=np.ones_like(spoilt.weights)), False

    def _offer(self, block: Batch | None) -> bool:
        while not self._stopped:
            with suppress(Full):
                self._ready.put(block, timeout=_POLL_SECONDS)
                return True
        return False
