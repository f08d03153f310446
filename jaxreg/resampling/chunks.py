"""Working through many fits a chunk at a time, so that memory does not grow with their number."""

import contextlib
import operator
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jaxreg.backend import xp
from jaxreg.backend.control import vmap
from jaxreg.backend.platform import for_platform, is_accelerator
from jaxreg.backend.programs import Lent, aligned_empty, is_traced
from jaxreg.errors import InputError
from jaxreg.models.program import Spec
from jaxreg.precision import run_in
from jaxreg.progress import track

CHUNK_ELEMENTS = 2**18
"""The numbers in one of a chunk's working arrays, which should stay in the cache."""
MAX_COUNT = 10**8
# Compiling takes 4 to 8 s. NumPy loses as much on this many fits made one at a time, at 1 to 4 ms
# each, or on this many logits of warm-started fits, at about 15 ns each.
MANY_FITS, MANY_LOGITS = 3000, 4 * 10**8
_MAX_THREADS = 8
# NumPy transposes this many rows at a time within the cache, and faster than XLA does.
_TRANSPOSED_ROWS = 256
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


def for_whole_fits(spec: Spec, total: int) -> Spec:
    """How to run this many fits that share no work."""
    return spec._replace(at_once=spec.at_once and total < MANY_FITS)


def for_warm_starts(spec: Spec, total: int, n: int) -> Spec:
    """How to run this many warm-started fits of n rows. NumPy is as fast at least squares."""
    is_long = total * n >= MANY_LOGITS and not spec.family.has_constant_curvature
    return spec._replace(at_once=spec.at_once and not is_long)


def chunk_size(total: int, elements_each: int, spec: Spec) -> int:
    """The length of equal chunks that cover `total` members with little to spare."""
    elements = CHUNK_ELEMENTS if spec.at_once else for_platform(CHUNK_ELEMENTS)
    count = -(-total // max(elements // elements_each, 1))
    return -(-total // count)


def each[T](function: Callable[[Array], T], chunk: Array) -> T:
    """`vmap`, unless the chunk has one member, whose program is then shorter and can branch."""
    if len(chunk) > 1:
        return vmap(function)(chunk)
    return cast(T, jax.tree.map(lambda x: xp.asarray(x)[None], function(chunk[0])))


def over_chunks[T](
    program: Callable[..., T],
    spec: Spec,
    size: int,
    description: str,
    shared: Any,
    numbers: Int[Array | np.ndarray, " total"],
    columns: Any = None,
) -> T:
    """Join `program(shared, chunk, spec=spec)` over chunks of the members with these numbers.

    A chunk holds the numbers, or else those of the `columns`, as rows. Within a program this is one
    loop. Outside, the results are joined on the host, under a progress bar.
    """
    total = len(numbers)
    # A program has one shape, so its last chunk is filled with repeats.
    padded = numbers if spec.at_once else xp.pad(numbers, (0, -total % size), mode="edge")
    if is_traced(shared):

        def within(chunk: Array) -> T:
            return program(shared, chunk if columns is None else columns[:, chunk].T, spec=spec)

        stacked = lax.map(within, padded.reshape(-1, size))
        return cast(T, jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:total], stacked))

    def outside() -> T:
        placed, memory = shared if spec.at_once else jax.device_put(shared), threading.local()

        def compute(chunk: Any) -> T:
            members = chunk if columns is None else _cut(columns, chunk, spec, memory)
            return spec.run(program, placed, members)

        chunks = [padded[first : first + size] for first in range(0, total, size)]
        parts = (map if spec.at_once else side_by_side)(compute, chunks)
        done = list(track(parts, description, len(chunks)))
        return cast(T, jax.tree.map(lambda *xs: np.concatenate(xs)[:total], *done))

    return run_in(spec.dtype, outside)


def _cut(columns: Any, numbers: np.ndarray, spec: Spec, memory: threading.local) -> Any:
    """These columns as rows, in memory that the thread fills again once it has its result."""
    if xp.is_jax(columns) and is_accelerator():
        return spec.run(_as_rows, columns, numbers)
    # On a CPU this is a view, whose columns are quicker to cut than those of a JAX array.
    columns, is_run = np.asarray(columns), np.all(np.diff(numbers) == 1)
    chunk = columns[:, numbers[0] : numbers[-1] + 1] if is_run else columns[:, numbers]
    if not hasattr(memory, "rows"):
        memory.rows = aligned_empty(chunk.shape[::-1], spec.dtype)
    rows = memory.rows[: len(numbers)]
    with np.errstate(over="ignore"):
        for first in range(0, len(chunk), _TRANSPOSED_ROWS):
            rows[:, first : first + _TRANSPOSED_ROWS] = chunk[first : first + _TRANSPOSED_ROWS].T
    return rows if spec.at_once else rows.view(Lent)


def _as_rows(columns: Array, numbers: Array, spec: Spec) -> Array:
    return columns[:, numbers].T


def side_by_side[T](compute: Callable[[Any], T], chunks: Any) -> Iterator[T]:
    """Compiled chunks in threads, since their operations are too short to share among cores.

    With two for each core, one can compute while the other waits for Python.
    """
    # These settings belong to a thread. A worker without them would also compile again.
    settings = [(setting, setting.value) for setting in _SETTINGS]

    def on_host(chunk: np.ndarray) -> T:
        with contextlib.ExitStack() as stack:
            for setting, value in settings:
                stack.enter_context(setting(value))
            return cast(T, jax.device_get(compute(chunk)))

    is_one_cpu = not is_accelerator() and jax.device_count() == 1
    pool = ThreadPoolExecutor(min(2 * (os.cpu_count() or 1), _MAX_THREADS) if is_one_cpu else 1)
    try:
        # The first chunk compiles. Ctrl-C does not wait for that, as it would in this thread.
        yield pool.submit(on_host, chunks[0]).result()
        yield from pool.map(on_host, chunks[1:])
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
