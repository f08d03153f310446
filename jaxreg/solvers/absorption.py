"""Least squares on the indicators of several factors, without making their columns.

The factors' sizes depend on the data, so this runs on NumPy alone.
"""

import itertools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from jaxreg.errors import ConvergenceError

type Codes = Int[np.ndarray, " n"]
"""Each row's level. Every level from 0 to the largest occurs."""

# The error can be the residual over the root of the least eigenvalue, so go almost to rounding.
_RESIDUAL, _LITTLE = 1e-13, 1e-3
_PER_THREAD = 200_000  # Entries of the equations.
_QUICK_STEPS, _MOST_STEPS = 50, 20_000
# A pivot that has lost all but this share of its size is a redundant level's rounding.
_LEAST_PIVOT = 1e-11
# Elimination stops at this many times the entries it began with, or when a round does little.
_MOST_FILL, _MOST_ROUNDS, _FEWEST_LEVELS = 4, 100, 4


class _Stage(NamedTuple):
    """Unknowns of which no two share an equation, so that the others determine each at once."""

    chosen: Any
    others: Any
    inverse: Float[np.ndarray, "chosen 1"]
    coupling: Any

    def times(self, rest: Any, x: np.ndarray) -> np.ndarray:
        """The product with the Schur complement, if `rest` is the others' block."""
        return np.asarray(rest @ x - self.coupling.T @ (self.inverse * (self.coupling @ x)))


class Absorption:
    """The normal equations of some factors, of which the first should have the most levels."""

    def __init__(self, factors: Sequence[Codes], weights: Float[np.ndarray, " n"] | None) -> None:
        self.factors = factors
        self.weights = None if weights is None else weights / weights.mean()
        totals = [np.bincount(codes, self.weights) for codes in factors]
        self.starts = np.cumsum([0, *map(len, totals)])
        self.diagonal = np.concatenate(totals, dtype=float)
        first, size = self.starts[1], self.starts[-1]
        coupling, self.rest = sparse.csr_array((first, 0)), sparse.csr_array((0, 0))
        if len(factors) > 1:
            pairs = itertools.combinations(range(len(factors)), 2)
            blocks = {(i, j): _crossed(factors[i], factors[j], self.weights) for i, j in pairs}
            blocks |= {(j, i): block.T for (i, j), block in blocks.items()}
            others = range(1, len(factors))
            blocks |= {(j, j): sparse.diags_array(totals[j], dtype=float) for j in others}
            coupling = sparse.hstack([blocks[0, j] for j in others], format="csr")
            self.rest = sparse.block_array([[blocks[i, j] for j in others] for i in others]).tocsr()
        inverse = 1 / self.diagonal[:first, None]
        self.stages = [_Stage(slice(first), slice(first, size), inverse, coupling)]
        self.is_weak = False

    def by_factor(self, effects: Float[np.ndarray, "levels q"]) -> list[np.ndarray]:
        return np.split(effects, self.starts[1:-1])

    def remove(self, columns: Sequence[Float[np.ndarray, " n"]]) -> Float[np.ndarray, "levels q"]:
        """Replace each column by its residuals, in place, and return effects that fit it."""
        before = self.sizes(columns)
        effects = self._pass(columns, _RESIDUAL * before)
        # A second pass corrects the equations' rounding. Weak links magnify it, and it is large
        # beside a column of which little is left.
        after = self.sizes(columns)
        is_small = (after < _LITTLE * before) & (after > _LEAST_PIVOT * before)
        if (again := np.flatnonzero(is_small | self.is_weak)).size:
            goal = _RESIDUAL * np.maximum(after, _LITTLE * before)
            effects[:, again] += self._pass([columns[j] for j in again.tolist()], goal[again])
        return effects

    def sizes(self, columns: Sequence[np.ndarray]) -> Float[np.ndarray, " q"]:
        """The weighted norm of each."""
        return np.sqrt([x @ (x if self.weights is None else x * self.weights) for x in columns])

    def _pass(self, columns: Sequence[np.ndarray], goal: np.ndarray) -> np.ndarray:
        totals = self._totals(columns)
        effects = None if self.is_weak else self._solve(totals, goal**2, _QUICK_STEPS)
        if effects is None:
            if not self.is_weak:
                self._eliminate()
            effects = self._solve(totals, goal**2, _MOST_STEPS)
        if effects is None:
            raise ConvergenceError(
                f"The absorbed effects did not converge in {_MOST_STEPS:,} steps. Their levels are "
                "linked too weakly, or the weights are too unequal."
            )
        self._subtract(effects, columns)
        return effects

    def _totals(self, columns: Sequence[np.ndarray]) -> Float[np.ndarray, "levels q"]:
        weighted = (x if self.weights is None else x * self.weights for x in columns)
        totals = [np.concatenate([np.bincount(f, x) for f in self.factors]) for x in weighted]
        return np.stack(totals, axis=1)

    def _subtract(self, effects: np.ndarray, columns: Sequence[np.ndarray]) -> None:
        scratch = np.empty_like(columns[0])
        for codes, own in zip(self.factors, self.by_factor(effects), strict=True):
            for x, values in zip(columns, own.T.copy(), strict=True):
                x -= values.take(codes, out=scratch, mode="clip")

    def _solve(self, totals: np.ndarray, goal: np.ndarray, steps: int) -> np.ndarray | None:
        diagonal, alone = self.diagonal, []
        for stage in self.stages:
            alone.append(stage.inverse * totals[stage.chosen])
            totals = totals[stage.others] - stage.coupling.T @ alone[-1]
            diagonal = diagonal[stage.others]

        def solve(own: np.ndarray) -> Any:
            part = totals.take(own, axis=1)
            return _conjugate_gradients(last, self.rest, diagonal, part, goal[own], steps)

        # SciPy's products use one core, but let other threads run.
        last = self.stages[-1]
        threads = min(len(goal), os.process_cpu_count() or 1, 1 + last.coupling.nnz // _PER_THREAD)
        with ThreadPoolExecutor(threads) as pool:
            parts = list(pool.map(solve, np.array_split(np.arange(len(goal)), threads)))
        if any(part is None for part in parts):
            return None
        effects = np.hstack(parts)
        for stage, own in zip(self.stages[::-1], alone[::-1], strict=True):
            whole = np.empty((len(own) + len(effects), len(goal)))
            whole[stage.chosen] = own - stage.inverse * (stage.coupling @ effects)
            whole[stage.others], effects = effects, whole
        return effects

    def _eliminate(self) -> None:
        """Solve exactly for the levels with fewest links. Each round shortens every chain."""
        first, diagonal = self.stages[0], self.diagonal
        corner = sparse.diags_array(diagonal[first.chosen])
        blocks = [[corner, first.coupling], [first.coupling.T, self.rest]]
        matrix, rng = sparse.block_array(blocks, format="csr"), np.random.default_rng(0)
        room, self.stages, self.is_weak = _MOST_FILL * matrix.nnz, [], True
        for _ in range(_MOST_ROUNDS):
            chosen = _least_linked(matrix, rng)
            others = np.setdiff1d(np.arange(len(diagonal)), chosen, assume_unique=True)
            pivots = matrix.diagonal()[chosen]
            inverse = 1 / np.where(pivots > _LEAST_PIVOT * diagonal[chosen], pivots, np.inf)
            coupling, self.rest = matrix[chosen][:, others], matrix[others][:, others]
            self.stages.append(_Stage(chosen, others, inverse[:, None], coupling))
            room, diagonal = room - coupling.nnz, diagonal[others]
            if len(chosen) < _FEWEST_LEVELS or not len(others) or self.rest.nnz > room:
                break
            matrix = (self.rest - coupling.T @ (sparse.diags_array(inverse) @ coupling)).tocsr()


def _crossed(a: Codes, b: Codes, weights: np.ndarray | None) -> Any:
    """The total weight of each pair of levels."""
    weights = np.ones(len(a)) if weights is None else weights
    return sparse.csr_array((weights, (a.astype(np.int32), b.astype(np.int32))))


def _least_linked(matrix: Any, rng: np.random.Generator) -> Int[np.ndarray, " chosen"]:
    """Levels with few links and none to each other, whose elimination adds few entries."""
    links = np.diff(matrix.indptr).astype(np.int64)
    # Ties, and near ties, are broken by chance, so that a share of any chain comes first.
    order = np.argsort(links * rng.uniform(1, 1.5, len(links)))
    place = np.argsort(order)
    is_first = np.ones(len(links), bool)
    rows = np.arange(len(links)).repeat(links)
    is_first[rows[place[matrix.indices] < place[rows]]] = False
    chosen = order[is_first[order]]
    # A well-linked core waits, or its entries would fill the room before the chains are gone.
    chosen = chosen[links[chosen] <= 2 * links[chosen[:_FEWEST_LEVELS]].max()]
    return np.asarray(chosen[np.cumsum(links[chosen] ** 2) <= _MOST_FILL * matrix.nnz])


def _conjugate_gradients(
    stage: _Stage, rest: Any, diagonal: np.ndarray, totals: np.ndarray, goal: np.ndarray, steps: int
) -> np.ndarray | None:
    """Solve with the Schur complement for all columns at once. None if `steps` are too few."""

    def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.asarray(np.einsum("lq,lq->q", a, b))

    scale, residual = 1 / diagonal[:, None], totals
    solution, direction = np.zeros_like(totals), totals * scale
    size = dot(residual, direction)
    for _ in range(steps):
        if not (is_open := size > goal).any():
            return solution
        image = stage.times(rest, direction)
        length = size / np.where(is_open, dot(direction, image), np.inf)
        solution += length * direction
        residual = residual - length * image
        before, size = np.where(is_open, size, np.inf), dot(residual, scale * residual)
        if not np.isfinite(size).all():
            break
        direction = scale * residual + size / before * direction
    return None
