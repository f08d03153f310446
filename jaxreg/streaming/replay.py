"""Running a compiled solver whose passes over the rows are made by a plain Python loop.

A program that waited for the source would hold its device, and hang any source that uses JAX. So a
pass is a look-up in a table of answers. When one is missing, the program gets NaN, on which every
solver soon gives up. The pass is then made, and the program starts again. Only a run that missed
nothing counts, and what is repeated costs little, as none of it grows with the rows.
"""

import hashlib
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jaxreg.design.block import add
from jaxreg.streaming.source import Batch, Source

T = TypeVar("T")
# The number of a table, and of the separate fit that asks.
Address = tuple[Int[Array, ""], Int[Array, ""]]

# A program names its table by a traced number, so that a new source compiles nothing.
_TABLES: dict[int, "_Table"] = {}
_TICKETS = itertools.count()


def run_on(source: Source, program: Callable[[np.int32], T]) -> T:
    """`program(ticket)`, as NumPy arrays. It reads the source by `over_blocks`."""
    ticket, table = next(_TICKETS), _Table()
    _TABLES[ticket] = table
    try:
        while True:
            with jax.enable_x64(True):
                result: T = jax.tree.map(np.asarray, program(np.int32(ticket)))
            if not table.missing:
                return result
            table.answer(source)
    finally:
        del _TABLES[ticket]


def over_blocks(
    function: Callable[[Batch], T], combine: Callable[[T, T], T], block: Batch, address: Address
) -> T:
    """Combine `function` of each block, starting from zeros. `block` gives their shapes."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(block)
    jaxpr, structure = closed.jaxpr, jax.tree.structure(shapes)

    def of_block(captured: list[Array], batch: Batch) -> Any:
        results = jax.core.eval_jaxpr(jaxpr, captured, *jax.tree.leaves(batch))
        return jax.tree.unflatten(structure, results)

    @jax.custom_jvp
    def total(captured: list[Array], address: Address) -> Any:
        look_up = partial(_look_up, _Pass(of_block, combine, captured, shapes))
        words = jax.eval_shape(partial(jax.tree.map, _to_words), shapes)
        found = jax.pure_callback(look_up, words, address, [*map(_to_words, captured)])
        return jax.tree.map(_from_words, found, shapes)

    @total.defjvp
    def _(primals: tuple[list[Array], Address], tangents: tuple[list[Array], Any]) -> Any:
        assert combine is add

        def with_tangent(batch: Batch) -> Any:
            return jax.jvp(partial(of_block, batch=batch), primals[:1], tangents[:1])

        return over_blocks(with_tangent, add, block, primals[1])

    return cast(T, total([*map(jnp.asarray, closed.consts)], address))


class _Pass:
    """One place in a program that reads the rows, as a function of the values that it captures."""

    def __init__(self, of_block: Any, combine: Any, captured: list[Array], shapes: Any) -> None:
        self.captured = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in captured]
        self.shapes, self._is_sum = shapes, combine is add
        self.add_block = jax.jit(lambda total, *given: combine(total, self._wide(of_block(*given))))

    def zeros(self) -> Any:
        return self._wide(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self.shapes))

    def reply(self, total: Any) -> Any:
        return jax.tree.map(
            lambda x, like: _to_words(np.asarray(x, like.dtype)), total, self.shapes
        )

    def no_reply(self) -> Any:
        return self.reply(jax.tree.map(lambda x: x + np.nan if _is_float(x) else x, self.zeros()))

    def _wide(self, values: Any) -> Any:
        """Sums in float64, as a float32 total would drift over thousands of blocks."""
        if not self._is_sum:
            return values
        return jax.tree.map(lambda x: x.astype(np.float64) if _is_float(x) else x, values)


class _Table:
    def __init__(self) -> None:
        self.answers: dict[tuple[_Pass, bytes], Any] = {}
        # Each separate fit's first miss. Its later ones may follow from the NaN.
        self.missing: dict[int, tuple[_Pass, bytes, list[np.ndarray]]] = {}
        self.unused: set[tuple[_Pass, bytes]] = set()

    def answer(self, source: Source) -> None:
        """Answer all that is missing, in one pass."""
        if self.unused:
            raise RuntimeError("A streamed fit needs arithmetic that repeats exactly on each run.")
        requests, self.missing = list(self.missing.values()), {}
        totals = [kind.zeros() for kind, _, _ in requests]
        for block in source.blocks():
            jax.block_until_ready(totals)  # or blocks would queue up in memory
            with jax.enable_x64(True):
                totals = [
                    kind.add_block(total, captured, block)
                    for (kind, _, captured), total in zip(requests, totals, strict=True)
                ]
        for (kind, digest, _), total in zip(requests, totals, strict=True):
            self.answers[kind, digest] = kind.reply(total)
            self.unused.add((kind, digest))


def _look_up(kind: _Pass, address: Address, words: list[Array]) -> Any:
    ticket, k = map(int, address)
    table, values = _TABLES[ticket], [np.array(x) for x in words]
    digest = hashlib.sha256(b"".join(x.tobytes() for x in values)).digest()
    if (kind, digest) in table.answers:
        table.unused.discard((kind, digest))
        return table.answers[kind, digest]
    table.missing.setdefault(k, (kind, digest, [*map(_from_words, values, kind.captured)]))
    return kind.no_reply()


def _is_float(x: Any) -> bool:
    return bool(x.dtype.kind == "f")


def _to_words(x: Any) -> Any:
    """Split 64-bit values, which JAX would round on a callback's thread, where x64 is off."""
    if x.dtype.itemsize < 8:
        return x
    if isinstance(x, np.ndarray):
        return np.ascontiguousarray(x[..., None]).view(np.uint32)
    return lax.bitcast_convert_type(x, np.uint32)


def _from_words(x: Any, like: Any) -> Any:
    return x if like.dtype.itemsize < 8 else x.view(like.dtype)[..., 0]
