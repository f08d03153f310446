"""The random bits that a JAX key gives, which NumPy can compute without compiling anything."""

import jax
import numpy as np
from jax.extend.random import threefry2x32_p
from jaxtyping import Array, PRNGKeyArray, UInt32

from jaxreg.backend import xp

Words = UInt32[Array, "..."]

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def random_bits(key: PRNGKeyArray, n: int, at_once: bool) -> UInt32[Array, " n"]:
    """`jax.random.bits(key, (n,), "uint32")`."""
    is_plain = jax.random.key_impl(key) == "threefry2x32" and jax.threefry_partitionable.value
    if not (at_once and is_plain):
        bits = jax.random.bits(key, (n,), np.uint32)
        return xp.constant(bits, None, np.uint32) if at_once else bits
    words = np.asarray(jax.random.key_data(key))
    first, second = threefry(words[0], words[1], np.uint32(0), xp.arange(n, words))
    return first ^ second


def threefry(key0: Words, key1: Words, first: Words, second: Words) -> tuple[Words, Words]:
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
