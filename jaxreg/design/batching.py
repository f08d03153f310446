"""Rules for `vmap` that keep a batch of fits as lean as one fit.

Left to itself, `vmap` copies a shared X for each member, and holds all of their work at once.
"""

from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float

from jaxreg.backend.xp import holds_jax, is_jax
from jaxreg.design.mesh import auto_axes, explicit_axes, mesh_of, on_each_device
from jaxreg.design.shards import count_shards, joined, map_shards


@custom_vmap
def _rows_in_use(X: Array, in_use: Bool[Array, " n"]) -> Bool[Array, " n"]:
    return in_use


@_rows_in_use.def_vmap
def _(size: int, batched: list[bool], X: Array, in_use: Array) -> tuple[Array, bool]:
    if batched[0] or not batched[1]:
        return in_use, batched[1]
    return _rows_in_use(X, in_use.any(0)), False


def rows_in_use(X: Array, weights: Float[Array, " n"] | None) -> Bool[Array, " n"] | None:
    """The rows with weight, or None for all. A batch that shares X shares these, and so blocks."""
    if weights is None:
        return None
    in_use = weights > 0
    if is_jax(in_use):
        return cast(Array, _rows_in_use(X, in_use))
    return None if in_use.all() else in_use


def in_chunks[A, T](function: Callable[[A], T], chunk_size: Callable[[A], int]) -> Callable[[A], T]:
    """Make `vmap(function)` work through its batch in chunks, which bounds its memory.

    `chunk_size` receives a Boolean for each array of the argument: whether it is batched.
    """

    def rule(size: int, batched: list[A], argument: A) -> tuple[T, Any]:
        mapped = jax.vmap(function, jax.tree.map(lambda flag: 0 if flag else None, tuple(batched)))
        count = -(-size // max(chunk_size(batched[0]), 1))
        if count <= 1:
            result = mapped(argument)
        else:
            result = _map_chunks_of_shards(mapped, argument, batched[0], size, count)
        return result, jax.tree.map(lambda _: True, result)

    return _with_rule(function, rule, holds_jax)


def _map_chunks_of_shards[A, T](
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


def _members[A](argument: A, batched: A) -> A:
    """The batched arrays, with None in place of the shared ones."""
    return cast(A, jax.tree.map(lambda x, flag: x if flag else None, argument, batched))


def _map_chunks[A, T](
    mapped: Callable[[A], T], argument: A, batched: A, size: int, count: int
) -> T:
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


def across_devices[A, T](
    function: Callable[[A], T], features: Callable[[A], Any]
) -> Callable[[A], T]:
    """Make `vmap(function)` give each device its own members of a sharded batch.

    `features` picks X out of the argument. Auto axes do not say what they split. They are taken to
    split the batch, unless the members share an X that lies on the mesh, which must not be moved.
    """

    def rule(size: int, batched: list[A], argument: A) -> tuple[T, Any]:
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

    def is_on_a_mesh(argument: A) -> bool:
        mesh = mesh_of(argument)
        return bool(mesh.auto_axes or mesh.explicit_axes)

    return _with_rule(function, rule, is_on_a_mesh)


def _with_rule[A, T](
    function: Callable[[A], T], rule: Callable[..., Any], applies: Callable[[A], bool]
) -> Callable[[A], T]:
    def call(argument: A) -> T:
        if not applies(argument):
            return function(argument)
        ruled = custom_vmap(function)
        ruled.def_vmap(rule)
        return cast(T, ruled(argument))

    return call
