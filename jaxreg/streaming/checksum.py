"""A checksum of rows that depends neither on their order nor on their grouping."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

MODULUS = 2**64


def checksum(parts: Iterable[np.ndarray | None]) -> int:
    """The sum of a hash of each row. It is in integers, whose sums never round."""
    arrays = [part.reshape(len(part), -1) for part in parts if part is not None]
    hashes, negatives = np.zeros(len(arrays[0]), np.uint64), 0
    for seed, values in enumerate(arrays):
        bits = values.view(f"u{values.itemsize}")
        hashes += np.einsum("ij,j->i", bits, _multipliers(seed, bits.shape[1]))
        # A product carries bits only upwards, so two changes of sign in a row would cancel.
        negatives += int(np.count_nonzero(np.signbit(values)))
    # Without this mixing, values could move from one row to another unnoticed.
    hashes ^= hashes >> 31
    hashes *= np.uint64(0x9E3779B97F4A7C15)
    hashes ^= hashes >> 29
    return (int(hashes.sum()) + negatives) % MODULUS


@lru_cache(8)
def _multipliers(seed: int, count: int) -> np.ndarray:
    """Odd numbers whose low bits all differ, as only those meet the exponent of a dummy's 1."""
    random = np.random.default_rng(seed).integers(MODULUS, size=count, dtype=np.uint64)
    return (random << 12) + 2 * (np.arange(count, dtype=np.uint64) + 500 * seed) + 1
