"""A key gives the same draws to NumPy as to JAX, and those are the draws of `jax.random`."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from ways import both_ways, compilations, compiled

from jaxreg.backend import random
from jaxreg.backend.programs import forget_programs
from jaxreg.resampling.draws import RowSampler, read_key, sampler_for

KEY = jax.random.key(7)
WORDS, NUMBERS = np.asarray(jax.random.key_data(KEY)), np.array([0, 1, 99_999_999], np.int32)


def by_jax(function):
    """`function` of the key of each number."""
    return jax.jit(jax.vmap(lambda number: function(jax.random.fold_in(KEY, number))))(NUMBERS)


def by_jaxreg(way, function):
    def call(words):
        return function(random.fold_in(words, way(NUMBERS)))

    return jax.jit(call)(WORDS) if way is compiled else call(WORDS)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
@pytest.mark.parametrize("partitionable", [True, False])
@pytest.mark.parametrize("at_once", [True, False])
def test_bits_of_every_kind_of_key(impl, partitionable, at_once):
    key = jax.random.key(2**31 - 1, impl=impl)
    with jax.threefry_partitionable(partitionable):
        bits = random.random_bits(key, 7, at_once)
        assert_array_equal(bits, jax.random.bits(key, (7,), np.uint32), strict=False)
    assert (bits.dtype, isinstance(bits, np.ndarray)) == (np.uint32, at_once)


@both_ways
def test_keys_and_bits(way):
    ours = by_jaxreg(way, lambda keys: (keys, random.split(keys, 3), random.bits(keys, 5)))
    data = jax.random.key_data
    theirs = by_jax(lambda k: (data(k), data(jax.random.split(k, 3)), jax.random.bits(k, (5,))))
    jax.tree.map(assert_array_equal, ours, theirs)


@both_ways
@pytest.mark.parametrize("n", [1, 60, 200_000])  # The longest takes two rounds, and has ties.
def test_permutations(way, n):
    ours = by_jaxreg(way, lambda keys: random.permutation(keys, n))
    assert_array_equal(ours, by_jax(lambda key: jax.random.permutation(key, n)))


@both_ways
def test_rows_are_drawn_by_the_words_of_split_keys(way):
    words = np.asarray(by_jax(lambda key: jax.random.key_data(jax.random.split(key, 31))))
    expected = [np.bincount(row.ravel()[:61] % 61, minlength=61) for row in words]
    assert_array_equal(by_jaxreg(way, lambda k: RowSampler().draw(k, 61, np.int32)), expected)


@pytest.mark.parametrize(
    ("weights", "clusters"),
    [
        (np.arange(50) % 4, None),
        (np.arange(50) ** 3, None),
        (np.arange(50) % 5, np.arange(50) % 10),
    ],
)
def test_both_libraries_draw_the_same_resamples(weights, clusters):
    sampler = sampler_for(50, weights.astype(np.float32), clusters)
    draw = jax.jit(lambda sampler, keys: sampler.draw(keys, 50, np.float32))
    keys = random.fold_in(read_key(KEY), NUMBERS)
    assert_allclose(sampler.draw(keys, 50, np.float32), draw(sampler, keys), rtol=1e-6)


def test_poisson_counts_of_any_shape_share_one_program():
    forget_programs()  # Or earlier tests' programs could reach the bound during this one.
    keys = random.fold_in(WORDS, np.arange(300))
    counts = random.poisson(keys, np.tile([0.0, 2.0, 30.0, 1e15], 25)).reshape(-1, 4)
    assert not counts[:, 0].any()
    for mean, drawn in zip([2, 30, 1e15], counts.T[1:], strict=True):
        points = np.floor(mean + np.sqrt(mean) * np.array([-1, 0, 1]))
        assert_allclose(
            (drawn[:, None] <= points).mean(0), stats.poisson.cdf(points, mean), atol=0.02
        )
    with compilations() as names:
        random.poisson(keys[:7], np.ones(1001, np.float32))
    assert names == []
