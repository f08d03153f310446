"""Passes over a source, which several fits can share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.backend.programs import run_at_once
from jaxreg.backend.turns import Ask, take_turns
from jaxreg.design.block import add
from jaxreg.precision import in_precision
from jaxreg.streaming.source import Batch

# Systems limit the threads of a process.
MAX_THREADS = 1024


class Request(NamedTuple):
    """To combine `visit(block)` over the blocks."""

    visit: Callable[[Batch], Any]
    combine: Callable[[Any, Any], Any]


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


def in_lockstep[T](
    fits: Sequence[Callable[[Ask], T]], read: Callable[[], Iterable[Batch]]
) -> list[T]:
    """The result of each fit, given a way to ask for passes over `read()`."""
    settings = np.geterr()

    def one_pass(requests: Sequence[Request]) -> list[Any]:
        with np.errstate(**settings):  # The source runs as it would in the caller's own loop.
            return answer(read(), requests)

    if len(fits) == 1:
        return [run_at_once(fits[0], lambda request: one_pass([request])[0])]
    groups = (fits[first : first + MAX_THREADS] for first in range(0, len(fits), MAX_THREADS))
    return [result for group in groups for result in take_turns(group, one_pass)]
