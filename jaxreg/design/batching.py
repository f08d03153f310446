"""Rules for `vmap` that keep a batch of fits as lean as one fit.

Left to itself, `vmap` copies a shared X for each member and runs both sides of every branch.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool

from jaxreg.design.mesh import auto_axes, explicit_axes, mesh_of, on_each_device
from jaxreg.design.shards import count_shards, joined, map_shards

A = TypeVar("A")
T = TypeVar("T")
Flag = Bool[Array, ""]


def select(condition: Flag, chosen: T, otherwise: T) -> T:
    """`jnp.where` for pytrees."""
    return cast(T, jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise))


@custom_vmap
def any_member(flags: Array) -> Array:
    """The flag, or under `vmap` whether any member has it."""
    return flags


@any_member.def_vmap
def _(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return any_member(flags.any(0)), False


def when(needed: Flag, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if needed. A batch skips it unless some member needs it."""
    return select(needed, lax.cond(any_member(needed), compute, lambda: otherwise), otherwise)


@custom_vmap
def rows_in_use(X: Array, in_use: Bool[Array, " n"]) -> Bool[Array, " n"]:
    """`in_use`, or for a batch that shares X, the rows that any of its members uses."""
    return in_use


@rows_in_use.def_vmap
def _(size: int, batched: list[bool], X: Array, in_use: Array) -> tuple[Array, bool]:
    if batched[0] or not batched[1]:
        return in_use, batched[1]
    return rows_in_use(X, in_use.any(0)), False


def in_chunks(function: Callable[[A], T], chunk_size: Callable[[A], int]) -> Callable[[A], T]:
    """Make `vmap(function)` work through its batch in chunks, which bounds its memory.

    `chunk_size` receives a Boolean for each array of the argument: whether it is batched.
    """
    chunked = custom_vmap(function)

    @chunked.def_vmap
    def _(size: int, batched: list[A], argument: A) -> tuple[T, Any]:
        mapped = jax.vmap(function, jax.tree.map(lambda flag: 0 if flag else None, tuple(batched)))
        count = -(-size // max(chunk_size(batched[0]), 1))
        if count <= 1:
            result = mapped(argument)
        else:
            result = _map_chunks_of_shards(mapped, argument, batched[0], size, count)
        return result, jax.tree.map(lambda _: True, result)

    return chunked


def _map_chunks_of_shards(
    mapped: Callable[[A], T], argument: A, batched: A, size: int, count: int
) -> T:
    """A batch that the compiler may have split is chunked within each part, which moves nothing."""
    members = _members(argument, batched)
    shards = count_shards(jax.tree.leaves(members)[0])
    if shards == 1:
        return _map_chunks(mapped, argument, batched, size, count)

    def of_shard(own: A) -> T:
        whole = jax.tree.map(lambda shared, x: shared if x is None else x, argument, own)
        return _map_chunks(mapped, whole, batched, size // shards, -(-count // shards))

    return joined(map_shards(of_shard, members, shards))


def _members(argument: A, batched: A) -> A:
    """The batched arrays, with None in place of the shared ones."""
    return cast(A, jax.tree.map(lambda x, flag: x if flag else None, argument, batched))


def _map_chunks(mapped: Callable[[A], T], argument: A, batched: A, size: int, count: int) -> T:
    length = -(-size // count)

    @jax.jit
    def run(start: Array, argument: A) -> T:
        def cut(x: Array, flag: bool) -> Array:
            return lax.dynamic_slice_in_dim(x, start, length) if flag else x

        return mapped(jax.tree.map(cut, argument, batched))

    def store(index: Array, results: T) -> Any:
        # The last chunk slides back to fit, and so repeats a few members.
        start = index * length
        return jax.tree.map(
            lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, start, 0),
            results,
            run(start, argument),
        )

    shapes = run.eval_shape(0, argument)
    empty = jax.tree.map(lambda part: jnp.zeros((size, *part.shape[1:]), part.dtype), shapes)
    return cast(T, lax.fori_loop(0, count, store, empty))


def across_devices(function: Callable[[A], T], features: Callable[[A], Any]) -> Callable[[A], T]:
    """Make `vmap(function)` give each device its own members of a sharded batch.

    `features` picks X out of the argument. Auto axes do not say what they split. They are taken to
    split the batch, unless the members share an X that lies on the mesh, which must not be moved.
    """
    spread = custom_vmap(function)

    @spread.def_vmap
    def _(size: int, batched: list[A], argument: A) -> tuple[T, Any]:
        dimensions = jax.tree.map(lambda flag: 0 if flag else None, tuple(batched))
        mapped = jax.vmap(function, dimensions)
        members = _members(argument, batched[0])
        axes = explicit_axes(members, slice(1))
        if not axes and (features(members) is not None or mesh_of(features(argument)).empty):
            axes = auto_axes(mesh_of(argument), size)
        if axes:
            result = on_each_device(mapped, (argument,), dimensions, axes)
        else:
            result = across_devices(mapped, features)(argument)  # An outer batch may be sharded.
        return result, jax.tree.map(lambda _: True, result)

    def call(argument: A) -> T:
        mesh = mesh_of(argument)
        return (spread if mesh.auto_axes or mesh.explicit_axes else function)(argument)

    return call


def retry(function: Callable[[A], T], argument: A, failed: Flag, result: T) -> T:
    """`function(argument)` in place of a failed result. A batch retries its failures one by one."""

    @custom_vmap
    def retried(argument: A, failed: Flag, result: T) -> T:
        return cast(T, lax.cond(failed, function, lambda _: result, argument))

    @retried.def_vmap
    def _(size: int, batched: list[Any], argument: A, failed: Array, result: T) -> tuple[T, Any]:
        def retry_next(state: tuple[Array, T]) -> tuple[Array, T]:
            failed, results = state
            index = failed.argmax()
            member = jax.tree.map(lambda x, flag: x[index] if flag else x, argument, batched[0])
            results = jax.tree.map(lambda x, new: x.at[index].set(new), results, function(member))
            return failed.at[index].set(False), results

        def per_member(x: Array, flag: bool) -> Array:
            return x if flag else lax.broadcast(x, (size,))

        state = jax.tree.map(per_member, (failed, result), tuple(batched[1:]))
        _, results = lax.while_loop(lambda state: state[0].any(), retry_next, state)
        return results, jax.tree.map(lambda _: True, results)

    return cast(T, retried(argument, failed, result))
