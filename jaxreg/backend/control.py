"""Loops, conditions and batches: plain Python for NumPy arrays, and JAX's own for its arrays.

Left to itself, `jax.vmap` runs both sides of every branch. The conditions here spare a batch the
work that none of its members needs.
"""

from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool

from jaxreg.backend.xp import either, holds_jax, is_jax, set_at, where

Flag = Bool[Array, ""]

# Unlike Python's own Booleans, these can be negated with `~`.
YES, NO = cast(Array, np.True_), cast(Array, np.False_)


def count(number: int) -> Array:
    """A counter's first value."""
    return cast(Array, np.int32(number))


def while_loop[T](goes_on: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    if holds_jax(state):
        return lax.while_loop(goes_on, step, state)
    while goes_on(state):
        state = step(state)
    return state


def repeat[T](times: Any, step: Callable[[Any, T], T], state: T) -> T:
    """`step(index, state)`, a number of times that may be traced."""
    if holds_jax((times, state)):
        return cast(T, lax.fori_loop(0, times, step, state))
    for index in range(times):
        state = step(index, state)
    return state


def scan[T](step: Callable[[T, Any], tuple[T, Any]], carry: T, stacked: Any) -> tuple[T, Any]:
    if holds_jax((carry, stacked)):
        return lax.scan(step, carry, stacked)
    results = []
    for member in _unstack(stacked):
        carry, result = step(carry, member)
        results.append(result)
    return carry, stack(results)


def one_by_one[A, T](function: Callable[[A], T], stacked: A) -> T:
    """`function` of each member along the first axis, in turn."""
    return cast(T, scan(lambda _, member: (None, function(member)), None, stacked)[1])


def vmap[T](function: Callable[..., T], in_axes: Any = 0, out_axes: int = 0) -> Callable[..., T]:
    """`jax.vmap`, with one axis, or None, for each argument. NumPy takes the members in turn."""

    def mapped(*arguments: Any) -> T:
        if holds_jax(arguments):
            return jax.vmap(function, in_axes, out_axes)(*arguments)
        axes = in_axes if isinstance(in_axes, tuple) else (in_axes,) * len(arguments)
        members = {i: _unstack(arguments[i], at) for i, at in enumerate(axes) if at is not None}
        results = [
            function(*(members[i][k] if members.get(i) else x for i, x in enumerate(arguments)))
            for k in range(max(map(len, members.values())))
        ]
        return stack(results, out_axes)

    return mapped


def vectorised[T](function: Callable[..., T]) -> Callable[..., T]:
    """`vmap` of a function that broadcasts, so that NumPy can take all the members at once."""
    return cast(Callable[..., T], either(function, jax.vmap(function)))


def in_lockstep[T, A](
    goes_on: Callable[[T], Bool[Array, " b"]], step: Callable[[A, T], T], members: A, state: T
) -> T:
    """A loop for each member along the first axis, whose steps are taken together.

    An array of `members` may have one entry for all. NumPy steps only the members that go on.
    """
    if holds_jax(state):

        def advance(state: T) -> T:
            return select_members(goes_on(state), step(members, state), state)

        return lax.while_loop(lambda state: goes_on(state).any(), advance, state)
    while (active := goes_on(state)).any():
        if active.all():
            state = step(members, state)
        else:
            some = step(*jax.tree.map(lambda x: x[active] if len(x) > 1 else x, (members, state)))
            state = jax.tree.map(lambda old, new: set_at(old, active, new), state, some)
    return state


def select_members[T](flags: Bool[Array, " b"], chosen: T, otherwise: T) -> T:
    """`select` for each member along the first axis."""

    def pick(a: Array, b: Array) -> Array:
        return where(flags.reshape(-1, *[1] * (a.ndim - 1)), a, b)

    return cast(T, jax.tree.map(pick, chosen, otherwise))


def _unstack[T](stacked: T, axis: int = 0) -> list[T]:
    leaves, structure = jax.tree.flatten(stacked)
    leaves = [np.moveaxis(leaf, axis, 0) if axis else leaf for leaf in leaves]
    return [jax.tree.unflatten(structure, member) for member in zip(*leaves, strict=True)]


def stack[T](members: list[T], axis: int = 0) -> T:
    """Pytrees of NumPy arrays, as `vmap` would return them."""
    if len(members) == 1 and not axis:
        return cast(T, jax.tree.map(lambda leaf: np.asarray(leaf)[None], members[0]))
    return cast(T, jax.tree.map(lambda *leaves: np.stack(leaves, axis), *members))


def placeholder[A, T](function: Callable[[A], T], argument: A) -> T:
    """What a loop's state holds until `function` first fills it. JAX needs its shapes."""
    if not holds_jax(argument):
        return cast(T, None)
    return cast(T, jax.tree.map(jnp.zeros_like, jax.eval_shape(function, argument)))


def select[T](condition: Flag, chosen: T, otherwise: T) -> T:
    """`where` for pytrees."""
    if not is_jax(condition):
        return chosen if condition else otherwise
    return cast(T, jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise))


def cond[T](condition: Flag, chosen: Callable[[], T], otherwise: Callable[[], T]) -> T:
    if not is_jax(condition):
        return chosen() if condition else otherwise()
    return cast(T, lax.cond(condition, chosen, otherwise))


def when[T](needed: Flag, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if needed. A batch skips it unless some member needs it."""
    if not is_jax(needed):
        return compute() if needed else otherwise
    return select(needed, lax.cond(any_member(needed), compute, lambda: otherwise), otherwise)


@custom_vmap
def _any_member(flags: Array) -> Array:
    return flags


@_any_member.def_vmap
def _(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _any_member(flags.any(0)), False


# The flag, or under `jax.vmap` whether any member has it.
any_member = either(lambda flag: flag, _any_member)


def retry[A, T](function: Callable[[A], T], argument: A, failed: Flag, result: T) -> T:
    """`function(argument)` in place of a failed result. A batch retries its failures one by one."""
    if not is_jax(failed):
        return function(argument) if failed else result

    @custom_vmap
    def retried(argument: A, failed: Flag, result: T) -> T:
        return cast(T, lax.cond(failed, function, lambda _: result, argument))

    @retried.def_vmap
    def _(size: int, batched: list[Any], argument: A, failed: Array, result: T) -> tuple[T, Any]:
        def retry_next(state: tuple[Array, T]) -> tuple[Array, T]:
            failed, results = state
            index = failed.argmax()
            member = jax.tree.map(lambda x, flag: x[index] if flag else x, argument, batched[0])
            # The compiler would hoist what every member shares, and run it even if none had failed.
            member, failed = lax.optimization_barrier((member, failed))
            results = jax.tree.map(lambda x, new: x.at[index].set(new), results, function(member))
            return failed.at[index].set(False), results

        def per_member(x: Array, flag: bool) -> Array:
            return x if flag else lax.broadcast(x, (size,))

        state = jax.tree.map(per_member, (failed, result), tuple(batched[1:]))
        _, results = lax.while_loop(lambda state: state[0].any(), retry_next, state)
        return results, jax.tree.map(lambda _: True, results)

    return cast(T, retried(argument, failed, result))
