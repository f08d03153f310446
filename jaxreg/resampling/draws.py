"""Resamples of the rows, drawn as factors for their weights."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxreg.backend import random, xp
from jaxreg.backend.control import YES, cond
from jaxreg.backend.programs import is_traced
from jaxreg.backend.random import Keys
from jaxreg.errors import InputError
from jaxreg.inference.clusters import read_clusters
from jaxreg.models.values import is_whole, require
from jaxreg.resampling.calls import one_key

Factors = Float[Array, "b n"]

# Up to this many observations for each row, or in all, they are drawn one by one.
_LISTED_PER_ROW, _LISTED_IN_ALL = 16, 2**12


def read_key(key: Any) -> UInt32[Array, " 2"]:
    """The words of a Threefry key, which the draws here rely on, from a key of any kind."""
    return random.random_bits(one_key(key), 2, at_once=not is_traced(key))


def are_counts(weights: Float[Array, " n"], remedy: str) -> Bool[Array, ""]:
    """Whether frequencies are whole numbers, as drawing from them needs. Concrete ones must be."""
    good: Array = (weights >= 0) & is_whole(weights)
    if isinstance(weights, np.ndarray):
        require("weights", weights, good, f"they count observations, which are whole. {remedy}")
    return good.all()


def list_rows(counts: Float[Array, " n"], length: int) -> Int[Array, " length"]:
    """Each row's number as many times as it counts, and then the last row's."""
    ends = xp.cumsum(xp.round(counts).astype(np.int32))
    rows = xp.searchsorted(ends, xp.arange(length, ends), side="right")
    return xp.minimum(rows, len(counts) - 1).astype(np.int32)


def listed_length(total: float, n: int) -> int:
    """Room for `total` observations: one of a few lengths, so that new weights seldom compile."""
    return n << (max(-(-int(total) // n), 1) - 1).bit_length()


def _uniform_draws(keys: Keys, count: Any, length: int) -> Int[Array, "b length"]:
    """`count` numbers below `count`, and then `length`. A greater length changes no draw."""
    # A split key is two random words for the price that `bits` pays for one.
    words = random.split(keys, -(-length // 2)).reshape(len(keys), -1)[:, :length]
    draws = random.remainder(words, count)
    if not xp.is_jax(count) and count == length:
        return draws
    return xp.where(xp.arange(length, draws)[None] < count, draws, length)


class RowSampler(NamedTuple):
    """Every row is one observation."""

    is_valid: Bool[Array, ""] = YES

    def draw(self, keys: Keys, n: int, dtype: Any) -> Factors:
        return random.tally(_uniform_draws(keys, np.int32(n), n), n).astype(dtype)


class FrequencySampler(NamedTuple):
    """Each row stands for a number of observations, which are drawn separately."""

    is_valid: Bool[Array, ""]
    counts: Float[Array, " n"]
    # Each observation's row, unless they are known to be too many to list.
    listed: Int[Array, " length"] | None
    # Whether the list holds them all, if that is not known beforehand.
    is_listed: Bool[Array, ""] | None

    def draw(self, keys: Keys, n: int, dtype: Any) -> Factors:
        counts, listed = self.counts.astype(dtype), self.listed

        def one_by_one() -> Array:
            assert listed is not None
            draws = _uniform_draws(keys, counts.astype(np.int32).sum(dtype=np.int32), len(listed))
            return random.tally(xp.pad(listed, (0, 1), constant_values=n)[draws], n).astype(dtype)

        def row_by_row() -> Array:
            # Poisson counts are a resample whose size varies, here by under 2%.
            drawn = random.poisson(keys, counts)
            return drawn * (counts.sum() / drawn.sum(1, keepdims=True))

        is_listed: Any = listed is not None if self.is_listed is None else self.is_listed
        return cond(is_listed, one_by_one, row_by_row) / xp.maximum(counts, 1)[None]


class ClusterSampler(NamedTuple):
    """Whole clusters are drawn."""

    is_valid: Bool[Array, ""]
    total: Int[Array, ""]
    cluster: Int[Array, " n"]

    def draw(self, keys: Keys, n: int, dtype: Any) -> Factors:
        drawn = random.tally(_uniform_draws(keys, self.total, n), n)
        return xp.take(drawn, self.cluster, axis=1).astype(dtype)


Sampler = RowSampler | FrequencySampler | ClusterSampler


def draws_per_resample(sampler: Sampler, n: int) -> int:
    listed = getattr(sampler, "listed", None)
    return n if listed is None else len(listed)


def sampler_for(n: int, weights: Any, clusters: Any) -> Sampler:
    """What draws the resamples. Concrete values are checked here, and traced ones flagged."""
    if isinstance(weights, np.ndarray) and not weights.any():
        raise InputError("All weights are 0, so there is nothing to resample.")
    if clusters is not None:
        return _of_clusters(np.ones(n) if weights is None else weights, clusters)
    if weights is None:
        return RowSampler()
    is_valid = (
        are_counts(weights, "Pass precisions or survey weights as var_weights.") & weights.any()
    )
    counts = xp.round(weights)
    if isinstance(weights, jax.Array):
        length = max(n, _LISTED_IN_ALL)
        return FrequencySampler(is_valid, counts, list_rows(counts, length), counts.sum() <= length)
    if (total := float(counts.sum())) > max(_LISTED_PER_ROW * n, _LISTED_IN_ALL):
        return FrequencySampler(is_valid, counts, None, None)
    return FrequencySampler(is_valid, counts, list_rows(counts, listed_length(total, n)), None)


def _of_clusters(weights: Any, labels: Any) -> ClusterSampler:
    clusters, counted = read_clusters(labels, len(weights)), weights > 0
    codes, unlabelled = clusters.codes(), counted & ~clusters.labelled
    # Clusters without weight do not exist, so only the others get a number.
    exists = xp.max_at(xp.zeros_like(codes), codes, counted.astype(codes.dtype))
    number = xp.cumsum(exists, dtype=np.int32)
    total = number[-1]
    if not xp.is_jax(total) and unlabelled.any():
        raise InputError(
            f"clusters[{unlabelled.argmax()}] is missing. Label it, or give the row weight 0."
        )
    if not xp.is_jax(total) and total < 2:
        raise InputError("The rows lie in one cluster, but at least 2 are needed.")
    cluster = xp.maximum(number[codes] - 1, 0)
    return ClusterSampler(~unlabelled.any() & (total > 1), total, cluster)
