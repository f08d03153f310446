"""Working through many fits a chunk at a time, so that memory does not grow with their number."""

import contextlib
import operator
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax import lax
from jaxtyping import Int

from jaxreg.backend.platform import for_platform, is_accelerator
from jaxreg.errors import InputError
from jaxreg.models.host import Values
from jaxreg.progress import track

T = TypeVar("T")

CHUNK_ELEMENTS = 2**18
"""The numbers in one of a chunk's working arrays, which should stay in the cache."""
MAX_COUNT = 10**8
_MAX_THREADS = 8
_SETTINGS: tuple[Any, ...] = (
    jax.default_device,
    jax.default_matmul_precision,
    jax.default_prng_impl,
    jax.enable_x64,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
    jax.threefry_partitionable,
)


def read_count(name: str, count: Any) -> int:
    is_fixed = hasattr(count, "__index__") and not isinstance(count, bool | jax.core.Tracer)
    if not (is_fixed and 1 <= count <= MAX_COUNT):
        raise InputError(
            f"{name} must be a fixed whole number from 1 to {MAX_COUNT:,}, but is {count!r}."
        )
    return operator.index(count)


def chunk_size(total: int, elements_each: int) -> int:
    """The length of equal chunks that cover `total` members with little to spare."""
    count = -(-total // max(for_platform(CHUNK_ELEMENTS) // elements_each, 1))
    return -(-total // count)


def over_chunks(
    compute: Callable[[Int[Values, " size"]], T],
    members: Int[np.ndarray, " total"],
    size: int,
    description: str | None,
) -> T:
    """Join `compute(chunk)` over the chunks of `members`, on the host and under a progress bar.

    Without a description, it is one loop inside the caller's trace. The last chunk is filled with
    repeats, so that all have one shape.
    """
    total = len(members)
    chunks = np.pad(members.astype(np.int32), (0, -total % size), mode="edge").reshape(-1, size)
    if description is None:
        stacked = lax.map(compute, chunks)
        return cast(
            T, jax.tree.map(lambda x: x.reshape(chunks.size, *x.shape[2:])[:total], stacked)
        )
    parts = list(track(_side_by_side(compute, chunks), description, len(chunks)))
    return cast(T, jax.tree.map(lambda *xs: np.concatenate(xs)[:total], *parts))


def _side_by_side(compute: Callable[[Any], T], chunks: np.ndarray) -> Iterator[T]:
    """Chunks in threads of their own, since their operations are too short to share among cores.

    With two for each core, one can compute while the other waits for Python.
    """
    # These settings belong to a thread. A worker without them would also compile again.
    settings = [(setting, setting.value) for setting in _SETTINGS]

    def on_host(chunk: np.ndarray) -> T:
        with contextlib.ExitStack() as stack:
            for setting, value in settings:
                stack.enter_context(setting(value))
            return cast(T, jax.device_get(compute(chunk)))

    yield on_host(chunks[0])  # This one compiles.
    is_one_cpu = not is_accelerator() and jax.device_count() == 1
    pool = ThreadPoolExecutor(min(2 * (os.cpu_count() or 1), _MAX_THREADS) if is_one_cpu else 1)
    try:
        yield from pool.map(on_host, chunks[1:])
    finally:
        pool.shutdown(cancel_futures=True)


def amended(whole: T, members: Int[np.ndarray, " some"], part: T) -> T:
    """Write some members' new results over their old ones, in place."""
    for old, new in zip(jax.tree.leaves(whole), jax.tree.leaves(part), strict=True):
        old[members] = new
    return whole
