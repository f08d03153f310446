"""The first pass, and what it keeps of the rows."""

import copy

import numpy as np
from jaxtyping import Float

from jaxreg.models.call import MAX_CLASSES
from jaxreg.solvers.plan import MAX_HESSIAN_SIZE
from jaxreg.streaming.source import Batch
from jaxreg.streaming.triangle import Triangle

SAMPLE_ELEMENTS, MAX_SAMPLE_ROWS = 2**24, 2**18


class Census:
    """A uniform sample of the rows, their total weights, and for least squares their factor."""

    def __init__(self, first: Batch, is_linear: bool, intercept: bool, is_only_pass: bool) -> None:
        width = first.X.shape[1] + first.y[0].size
        self.block_length = len(first.X)
        self._kept = first.zeros(min(SAMPLE_ELEMENTS // width + 1, MAX_SAMPLE_ROWS))
        self._random, self._is_linear = np.random.default_rng(0), is_linear
        self.num_rows, self.lightest, self.heaviest = 0, np.inf, 0.0
        # A linear model's rows count as class 0.
        self.class_weights: Float[np.ndarray, " classes"] = np.zeros(MAX_CLASSES)
        has_room = is_linear and width <= MAX_HESSIAN_SIZE
        self.triangle = Triangle(width, intercept) if has_room else None
        # Rank is judged with even weights. Only a source that cannot be read again pays for them.
        self.even_triangle: Triangle | None = None
        self._is_only_pass, self._even_weight = is_only_pass, first.weights[0]

    @property
    def sample(self) -> Batch:
        return self._kept.take(slice(self.num_rows))

    @property
    def is_complete(self) -> bool:
        """Whether the sample is all of the rows."""
        return self.num_rows <= len(self._kept.X)

    def add(self, rows: Batch) -> None:
        self._keep_some(rows)
        self.num_rows += len(rows.X)
        self.lightest = min(self.lightest, rows.weights.min())
        self.heaviest = max(self.heaviest, rows.weights.max())
        labels = np.zeros(len(rows.y), int) if self._is_linear else rows.y.astype(int)
        self.class_weights += np.bincount(labels, rows.weights, MAX_CLASSES)
        if self.triangle is not None:
            columns = np.column_stack([rows.X, rows.y])
            if self._is_only_pass and self.lightest < self.heaviest:
                self.even_triangle = self.even_triangle or copy.deepcopy(self.triangle)
                self.even_triangle.absorb(columns, np.full(len(columns), self._even_weight))
            self.triangle.absorb(columns, rows.weights)

    def _keep_some(self, rows: Batch) -> None:
        """Reservoir sampling: once it is full, row i draws a place from 0 to i, which may miss."""
        size, numbers = len(self._kept.X), self.num_rows + np.arange(len(rows.X))
        places = np.where(numbers < size, numbers, self._random.integers(numbers + 1))
        self._kept.put(places[places < size], rows.take(places < size))
