"""JAX's random numbers, which NumPy can compute too without compiling anything.

Keys here are the two words of a Threefry key, along the last axis. Each function gives what its
namesake in `jax.random` gives for each key, under JAX's default settings.
"""

import math
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from jaxreg.backend import xp
from jaxreg.backend.programs import run_compiled

Words = UInt32[Array, "..."]
Keys = UInt32[Array, "b 2"]

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
# NumPy has JAX draw Poisson counts, always in this shape, so that one program serves all data.
_POISSON_KEYS, _POISSON_COUNTS = 256, 32
# Above this mean a Poisson count is as good as normal, and JAX's sampler loses its digits.
_NORMAL_COUNT = 10_000


def random_bits(key: PRNGKeyArray, n: int, at_once: bool) -> UInt32[Array, " n"]:
    """`jax.random.bits(key, (n,), "uint32")`, for a JAX key of any kind."""
    is_plain = jax.random.key_impl(key) == "threefry2x32" and jax.threefry_partitionable.value
    if at_once and is_plain:
        return bits(cast(Array, np.asarray(jax.random.key_data(key)))[None], n)[0]
    drawn = run_compiled(_bits_by_jax, key, n=n)
    return cast(Array, np.asarray(drawn)) if at_once else drawn


def _bits_by_jax(key: PRNGKeyArray, n: int) -> UInt32[Array, " n"]:
    return jax.random.bits(key, (n,), np.uint32)


def fold_in(key: UInt32[Array, " 2"], numbers: Int[Array, " b"]) -> Keys:
    return xp.stack(threefry(key[0], key[1], np.uint32(0), numbers.astype(np.uint32)), axis=1)


def split(keys: Keys, count: int) -> UInt32[Array, "b count 2"]:
    return xp.stack(_enciphered_counts(keys, count), axis=2)


def bits(keys: Keys, n: int) -> UInt32[Array, "b n"]:
    first, second = _enciphered_counts(keys, n)
    return first ^ second


def _enciphered_counts(keys: Keys, n: int) -> tuple[Words, Words]:
    return threefry(keys[:, :1], keys[:, 1:], np.uint32(0), xp.arange(n, keys)[None])


def threefry(key0: Words, key1: Words, first: Any, second: Words) -> tuple[Words, Words]:
    """Salmon and others' Threefry-2x32 cipher, of 20 rounds. Its arguments broadcast."""
    if xp.holds_jax((key0, key1, first, second)):
        first, second = threefry2x32_p.bind(*xp.broadcast_arrays(key0, key1, first, second))
        return first, second
    keys = key0, key1, key0 ^ key1 ^ np.uint32(0x1BD11BDA)
    with np.errstate(over="ignore"):
        first, second = (x.copy() for x in xp.broadcast_arrays(first + key0, second + key1))
        for group in range(1, 6):
            for rotation in _ROTATIONS[(group - 1) % 2]:
                first += second
                carried = second >> (32 - rotation)
                second <<= rotation
                second |= carried
                second ^= first
            first += keys[group % 3]
            second += keys[(group + 1) % 3] + np.uint32(group)
    return first, second


def permutation(keys: Keys, n: int) -> Int[Array, "b n"]:
    """Sort by random words, and again until a tie in every round is unlikely."""
    order = xp.broadcast_to(xp.arange(n, keys, np.int32), (len(keys), n))
    for _ in range(math.ceil(3 * math.log(n) / math.log(2**32 - 1))):
        keys, round_keys = split(keys, 2).swapaxes(0, 1)
        order = _sorted_by(bits(round_keys, n), order)
    return order


def _sorted_by(words: Words, values: Int[Array, "b n"]) -> Int[Array, "b n"]:
    if xp.is_jax(words):
        return lax.sort_key_val(words, values)[1]
    # NumPy's stable sort is ten times slower than a plain one of the words and their positions.
    positions = np.arange(words.size).reshape(words.shape)
    packed = (words.astype(np.int64) << 31) | positions
    packed.sort()
    return xp.take(values, packed & (2**31 - 1))


def remainder(words: Words, divisor: Int[Array, ""]) -> Int[Array, "..."]:
    """Nearly uniform numbers below the divisor. NumPy vectorises division, but not `%`."""
    by = divisor.astype(np.uint32)
    return (lax.rem(words, by) if xp.is_jax(words) else words - words // by * by).astype(np.int32)


def tally(draws: Int[Array, "b length"], size: int) -> Int[Array, "b size"]:
    """How often each row holds each number below `size`. It may also hold `size` itself."""
    if xp.is_jax(draws):
        zeros = jnp.zeros(size, np.int32)
        return jax.vmap(lambda row: zeros.at[row].add(1, wrap_negative_indices=False))(draws)
    bins = draws + (size + 1) * np.arange(len(draws))[:, None]
    return xp.bincount(bins.ravel(), None, len(draws) * (size + 1)).reshape(-1, size + 1)[:, :size]


def poisson(keys: Keys, means: Float[Array, " n"]) -> Float[Array, "b n"]:
    """Counts with these whole means, from a split key for each few. Large ones are not whole."""
    b, n, runs = len(keys), len(means), -(-len(means) // _POISSON_COUNTS)
    padded = xp.pad(means.astype(np.float32), (0, -n % _POISSON_COUNTS)).reshape(runs, -1)
    keys, padded = split(keys, runs).reshape(-1, 2), xp.tile(padded, (b, 1))
    if xp.is_jax(keys):
        drawn = _poisson_by_jax(keys, padded)
    else:
        size = _POISSON_KEYS
        blocks = (np.resize(x, (-(-len(x) // size), size, x.shape[1])) for x in (keys, padded))
        parts = [run_compiled(_poisson_by_jax, *block) for block in zip(*blocks, strict=True)]
        drawn = cast(Array, np.concatenate(parts)[: len(keys)])
    return means[None] + drawn.reshape(b, -1)[:, :n].astype(means.dtype)


def _poisson_by_jax(keys: Keys, means: Float[Array, "b m"]) -> Float[Array, "b m"]:
    """The counts less their means, which float32 can hold however large those are."""

    def draw(words: Words, means: Array) -> Array:
        few, many = jax.random.split(jax.random.wrap_key_data(words, impl="threefry2x32"))
        is_large = means > _NORMAL_COUNT
        counts = jax.random.poisson(few, jnp.where(is_large, 0, means), dtype=np.int32)
        normal = jnp.sqrt(means) * jax.random.normal(many, means.shape, means.dtype)
        return jnp.where(is_large, normal, counts.astype(means.dtype) - means)

    return jax.vmap(draw)(keys, means)
