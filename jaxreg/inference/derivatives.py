"""Derivatives of inference, in forward and reverse mode.

The searches for coordinates and for a whitening basis are loops, and `vmap` has rules of our own.
Reverse mode can pass through neither. But no covariance depends on which coordinates or basis were
used, so the rule here finds them first, as constants, and differentiates the rest.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool

from jaxreg.maths.failures import nan_if_failed


def differentiable[A, T, K](
    function: Callable[[A], T],
    search: Callable[[A], tuple[K, Bool[Array, ""]]],
    with_known: Callable[[A, K], T],
) -> Callable[[A], T]:
    """`function`, with the derivatives of `with_known`. `search` also says if they exist."""
    wrapped = jax.custom_jvp(lambda arguments: _batched_with(arguments, function(arguments)))

    @partial(wrapped.defjvp, symbolic_zeros=True)
    def _(primals: tuple[A], tangents: tuple[A]) -> tuple[T, T]:
        known, applies = search(lax.stop_gradient(primals[0]))
        leaves, structure = jax.tree.flatten(primals[0])
        changes = {
            place: change
            for place, change in enumerate(jax.tree.leaves(tangents[0]))
            if not isinstance(change, SymbolicZero) and change.dtype != jax.dtypes.float0
        }

        def at(moved: dict[int, Array]) -> T:
            arguments = [moved.get(place, leaf) for place, leaf in enumerate(leaves)]
            return with_known(jax.tree.unflatten(structure, arguments), known)

        # The NaN within a failed member of a batch reaches what they share only if it is used.
        safe = {place: jnp.where(applies, change, 0) for place, change in changes.items()}
        result, slopes = jax.jvp(at, ({place: leaves[place] for place in changes},), (safe,))
        total = sum((x.sum(dtype=jnp.float32) for x in changes.values()), jnp.float32(0))
        failure = jax.jvp(partial(nan_if_failed, ok=applies), (jnp.float32(0),), (total,))[1]

        def marked(slope: Any) -> Any:
            is_float = slope.dtype != jax.dtypes.float0
            return jnp.where(applies, slope, failure.astype(slope.dtype)) if is_float else slope

        return _batched_with(primals, result), jax.tree.map(marked, slopes)

    return wrapped


def _batched_with[T](arguments: Any, result: T) -> T:
    """The same, with a leading axis for each `vmap` of any argument.

    JAX batches a function and its rule apart, and takes it that their results' axes agree.
    """
    flag = _flag_for_each_member(lax.stop_gradient(arguments))
    return cast(T, jax.tree.map(lambda x: jnp.where(flag, x, x), result))


@custom_vmap
def _flag_for_each_member(arguments: Any) -> Bool[Array, ""]:
    return jnp.array(True)


@_flag_for_each_member.def_vmap
def _(size: int, batched: Any, arguments: Any) -> tuple[Array, bool]:
    return lax.broadcast(_flag_for_each_member(arguments), (size,)), True
