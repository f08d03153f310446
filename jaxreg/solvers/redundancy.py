"""What the rows determine of several factors' effects: how many, and which sums of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from jaxreg.solvers.absorption import Absorption, Codes

NEGLIGIBLE = 1e-6
"""Below this, a sum of entries of a null vector is rounding."""
NUM_PROBES = 2
_BATCH, _MOST_PROBES, _LINKS_PER_LEVEL = 16, 1024, 8


def is_nested(inner: Codes, outer: Codes) -> bool:
    """Whether each level of `inner` lies within one of `outer`."""
    home = np.empty(inner.max() + 1, outer.dtype)
    home[inner] = outer
    return bool((home[inner] == outer).all())


def singletons(factors: Sequence[Codes], copies: np.ndarray | None) -> Bool[np.ndarray, " n"]:
    """The rows that are alone in a level, or become so when such rows are set aside."""
    is_single = np.zeros(len(factors[0]), bool)
    counts = [np.bincount(codes, None if copies is None else copies.round()) for codes in factors]
    lonely = [np.flatnonzero(count == 1) for count in counts]
    if not any(map(len, lonely)):
        return is_single
    # The sum of a level's row numbers names its last row, so no round need pass over all rows.
    sums = [np.bincount(codes, np.arange(len(codes))).astype(np.intp) for codes in factors]
    while len(rows := np.unique(np.concatenate([s[k] for s, k in zip(sums, lonely, strict=True)]))):
        is_single[rows], lonely = True, []
        for codes, count, total in zip(factors, counts, sums, strict=True):
            np.subtract.at(count, levels := codes[rows], 1)
            np.subtract.at(total, levels, rows)
            lonely.append(levels[count[levels] == 1])
    return is_single


def _components(a: Codes, b: Codes) -> tuple[int, Int[np.ndarray, " A"], Int[np.ndarray, " B"]]:
    """How many sets of levels the rows link together, and the set of each level."""
    from scipy.sparse.csgraph import connected_components  # Slow to import.

    # A row links its level of `b` to one that stands for its level of `a`.
    home, count = np.empty(a.max() + 1, b.dtype), b.max() + 1
    home[a], labels = b, np.arange(count)
    # A sample of the links makes most of the others needless.
    for step in (1 + len(a) // (_LINKS_PER_LEVEL * count), 1):
        start, end = labels[home].take(a[::step]), labels.take(b[::step])
        new = np.flatnonzero(start != end)
        links = sparse.coo_array((np.ones(len(new), bool), (start[new], end[new])), (count, count))
        count, merged = connected_components(links, directed=False)
        labels = merged[labels]
    return count, labels[home], labels


def _probes(absorption: Absorption, number: int, rng: np.random.Generator) -> np.ndarray:
    """Random effects, less those that are recovered from their sums, add up to 0 in each row."""
    effects = rng.standard_normal((number, len(absorption.diagonal))).T
    parts = list(zip(absorption.by_factor(effects), absorption.factors, strict=True))
    sums: list[Any] = [sum(own[:, j].take(codes) for own, codes in parts) for j in range(number)]
    return np.asarray(effects - absorption.remove(sums))


def null_space(absorption: Absorption) -> tuple[int, Float[np.ndarray, "levels probes"]]:
    """The rank of the indicators, and effects that add up to 0 in just the rows that they span."""
    factors, size = absorption.factors, len(absorption.diagonal)
    if len(factors) == 1:
        return size, np.zeros((size, NUM_PROBES))
    if len(factors) == 2:
        count, a, b = _components(*factors)
        return size - count, np.outer(np.r_[a, -b], np.ones(NUM_PROBES))
    rng = np.random.default_rng(0)
    null = _probes(absorption, NUM_PROBES, rng)
    if all(np.ptp(own, axis=0).max() < NEGLIGIBLE for own in absorption.by_factor(null)):
        return size - len(factors) + 1, null
    # A further factor loses a level for each set that it forms with one of the first two.
    sets = [
        max((_components(first, codes) for first in factors[:2]), key=lambda found: found[0])
        for codes in factors[2:]
    ]
    known = _components(*factors[:2])[0] + sum(count for count, _, _ in sets)

    def unexplained(probes: np.ndarray) -> np.ndarray:
        parts = zip(absorption.by_factor(probes)[2:], sets, strict=True)
        return np.vstack([x - x[np.unique(k, return_index=True)[1][k]] for x, (_, _, k) in parts])

    # Any other redundancy, as of age, period and cohort, shows in the rank of enough probes.
    basis, probes = unexplained(null)[:, :0], null
    while True:
        new = unexplained(probes)
        for _ in range(2):
            new -= basis @ (basis.T @ new)
        axes, sizes, _ = np.linalg.svd(new, full_matrices=False)
        basis = np.hstack([basis, axes[:, sizes > 10 * NEGLIGIBLE]])
        # With spare probes in a batch, none was small by chance.
        if np.sum(sizes > 10 * NEGLIGIBLE) <= probes.shape[1] - 2 or basis.shape[1] >= _MOST_PROBES:
            return size - known - basis.shape[1], null
        probes = _probes(absorption, _BATCH, rng)
