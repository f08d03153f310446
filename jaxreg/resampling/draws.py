"""Resamples of the rows, drawn as weights."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxreg.errors import InputError
from jaxreg.inference.clusters import read_clusters
from jaxreg.models.host import Values, namespace
from jaxreg.models.values import require
from jaxreg.resampling.calls import one_key

# Up to this many observations for each row, or in all, they are drawn one by one.
_LISTED_PER_ROW, _LISTED_IN_ALL = 16, 2**12
# Above this mean a Poisson count is as good as normal, and JAX's sampler loses its digits.
_NORMAL_COUNT = 10_000


def read_key(key: Any) -> PRNGKeyArray:
    """A key of the kind that the draws here rely on, from one of any kind."""
    words = jax.random.bits(one_key(key), (2,), jnp.uint32)
    converted: Array = jax.random.wrap_key_data(words, impl="threefry2x32")
    return converted


def are_counts(weights: Float[Values, " n"], remedy: str) -> Bool[Values, ""]:
    """Whether frequencies are whole numbers, as drawing from them needs. Concrete ones must be."""
    xp = namespace(weights)
    is_whole = (weights >= 0) & (abs(weights - xp.round(weights)) <= 1e-6 * weights)
    if xp is np:
        require("weights", weights, is_whole, f"they count observations, which are whole. {remedy}")
    return is_whole.all()


def list_rows(counts: Float[Values, " n"], length: int) -> Int[Values, " length"]:
    """Each row's number as many times as it counts, and then the last row's."""
    xp = namespace(counts)
    ends = xp.cumsum(xp.round(counts).astype(np.int32))
    rows = xp.searchsorted(ends, xp.arange(length, dtype=ends.dtype), side="right")
    return xp.minimum(rows, len(counts) - 1).astype(np.int32)


def _uniform_draws(key: PRNGKeyArray, count: Int[Array, ""], length: int) -> Int[Array, " length"]:
    """`count` numbers below `count`, and then `length`. A greater length changes no draw."""
    # A split key is two random words for the price that `jax.random.bits` pays for one.
    words = jax.random.key_data(jax.random.split(key, -(-length // 2))).ravel()[:length]
    draws = lax.rem(words, count.astype(jnp.uint32)).astype(jnp.int32)
    return jnp.where(jnp.arange(length, dtype=count.dtype) < count, draws, length)


def _tally(draws: Int[Array, " length"], size: int) -> Int[Array, " size"]:
    return jnp.zeros(size, jnp.int32).at[draws].add(1, mode="drop", wrap_negative_indices=False)


class Rows(NamedTuple):
    """Every row is one observation. Each kind of urn draws the factors for the rows' weights."""

    is_valid: Bool[Values, ""]

    def draw(self, key: PRNGKeyArray, n: int, dtype: Any) -> Float[Array, " n"]:
        return _tally(_uniform_draws(key, jnp.int32(n), n), n).astype(dtype)


class Frequencies(NamedTuple):
    """Each row stands for a number of observations, which are drawn separately."""

    is_valid: Bool[Values, ""]
    counts: Float[Values, " n"]
    # Each observation's row, unless they are known to be too many to list.
    listed: Int[Values, " length"] | None
    # Whether the list holds them all, if that is not known beforehand.
    is_listed: Bool[Values, ""] | None

    def draw(self, key: PRNGKeyArray, n: int, dtype: Any) -> Float[Array, " n"]:
        counts = self.counts.astype(dtype)

        def one_by_one() -> Array:
            draws = _uniform_draws(key, counts.astype(jnp.int32).sum(), len(listed))
            return _tally(listed.at[draws].get(mode="fill", fill_value=n), n).astype(dtype)

        def row_by_row() -> Array:
            # Poisson counts are a resample whose size varies, here by under 2%.
            is_large = counts > _NORMAL_COUNT
            keys = jax.random.split(key)
            few = jax.random.poisson(keys[0], jnp.where(is_large, 0, counts), dtype=jnp.int32)
            many = counts + jnp.sqrt(counts) * jax.random.normal(keys[1], (n,), jnp.float32)
            drawn = jnp.where(is_large, many, few.astype(dtype))
            return jnp.multiply(drawn, counts.sum() / drawn.sum())

        if self.listed is None:
            drawn = row_by_row()
        else:
            listed, known = jnp.asarray(self.listed), self.is_listed is None
            drawn = one_by_one() if known else lax.cond(self.is_listed, one_by_one, row_by_row)
        return drawn / jnp.maximum(counts, 1)


class Groups(NamedTuple):
    """Whole clusters are drawn."""

    is_valid: Bool[Values, ""]
    total: Int[Values, ""]
    cluster: Int[Values, " n"]

    def draw(self, key: PRNGKeyArray, n: int, dtype: Any) -> Float[Array, " n"]:
        return _tally(_uniform_draws(key, self.total, n), n)[self.cluster].astype(dtype)


Urn = Rows | Frequencies | Groups


def draws_per_resample(urn: Urn, n: int) -> int:
    return len(urn.listed) if isinstance(urn, Frequencies) and urn.listed is not None else n


def fill_urn(n: int, weights: Any, clusters: Any) -> Urn:
    """What resamples are drawn from. Concrete values are checked here, and traced ones flagged."""
    if clusters is not None:
        return _groups(np.ones(n) if weights is None else weights, clusters)
    if weights is None:
        return Rows(np.True_)
    is_valid = are_counts(weights, "Pass precisions or survey weights as var_weights.")
    counts = namespace(weights).round(weights)
    if isinstance(weights, jax.Array):
        length = max(n, _LISTED_IN_ALL)
        return Frequencies(is_valid, counts, list_rows(counts, length), counts.sum() <= length)
    if (total := counts.sum()) > max(_LISTED_PER_ROW * n, _LISTED_IN_ALL):
        return Frequencies(is_valid, counts, None, None)
    return Frequencies(is_valid, counts, list_rows(counts, listed_length(total, n)), None)


def listed_length(total: float, n: int) -> int:
    """Room for `total` observations: one of a few lengths, so that new weights seldom compile."""
    return n << (max(-(-int(total) // n), 1) - 1).bit_length()


def _groups(weights: Float[Values, " n"], labels: Any) -> Groups:
    n = len(weights)
    order, starts, labelled = read_clusters(labels, n)
    xp = jnp if isinstance(weights, jax.Array) or isinstance(order, jax.Array) else np
    counted = xp.asarray(weights) > 0
    # Clusters without weight do not exist, so only the others get a number.
    in_order, cluster = counted[order], xp.cumsum(starts, dtype=np.int32)
    latest = xp.maximum.accumulate(xp.where(in_order, cluster, -1))
    number = xp.cumsum(latest != xp.pad(latest[:-1], (1, 0), constant_values=-1), dtype=np.int32)
    total, unlabelled = number[-1], counted & ~labelled
    if xp is np and unlabelled.any():
        raise InputError(
            f"clusters[{unlabelled.argmax()}] is missing. Label it, or give the row weight 0."
        )
    if xp is np and total < 2:
        raise InputError("The rows lie in one cluster, but at least 2 are needed.")
    return Groups(~unlabelled.any() & (total > 1), total, number[xp.argsort(order)] - 1)
