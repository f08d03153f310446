"""What the first pass keeps of the rows."""

import copy
from typing import Any

import numpy as np

from jaxreg.models.call import MAX_CLASSES
from jaxreg.models.schemes import Scheme
from jaxreg.solvers.plan import MAX_HESSIAN_SIZE
from jaxreg.streaming.source import Batch
from jaxreg.streaming.triangle import Triangle

SAMPLE_ELEMENTS, MAX_SAMPLE_ROWS = 2**24, 2**18
_BRIEF_SAMPLE_ELEMENTS = 2**17


def is_least_squares(scheme: Scheme) -> bool:
    return scheme.family.has_constant_curvature and scheme.family.has_identity_link


class Summary:
    """A random sample of the rows, totals of their responses, and for least squares their factor.

    Least squares seldom needs more than that factor. So it first tries a summary that `is_brief`,
    with a small sample and no checksum, and starts again if that will not do.
    """

    def __init__(self, first: Batch, scheme: Scheme, intercept: bool, is_brief: bool) -> None:
        width = first.X.shape[1] + first.y[0].size
        has_triangle = is_least_squares(scheme) and width <= MAX_HESSIAN_SIZE
        self.triangle = Triangle(width, intercept) if has_triangle else None
        # Rank is judged with even weights. This factor is made once the weights turn out to differ.
        self.even_triangle: Triangle | None = None
        self.is_brief = is_brief
        elements = _BRIEF_SAMPLE_ELEMENTS if self.is_brief else SAMPLE_ELEMENTS
        self._kept = first.empty(min(elements // width + 1, MAX_SAMPLE_ROWS))
        self._random, self._first_weight = np.random.default_rng(0), first.weights[0]
        self._scheme = scheme.sized(first.y.shape[1:] or (MAX_CLASSES,) * scheme.is_multiclass)
        self.num_rows, self.has_even_weights = 0, True
        # Responses that are amounts count as one class.
        self.class_weights: Any = 0.0
        self._low, self._high, self._total = np.inf, -np.inf, 0.0

    @property
    def sample(self) -> Batch:
        return self._kept.take(slice(self.num_rows))

    @property
    def is_complete(self) -> bool:
        """Whether the sample is all of the rows."""
        return self.num_rows <= len(self._kept.X)

    def add(self, rows: Batch) -> None:
        X, y, weights, _ = rows
        self._keep_some(rows)
        self.num_rows += len(X)
        self.has_even_weights &= bool((weights == self._first_weight).all())
        if self._scheme.num_classes:
            self.class_weights += self._scheme.class_weights(y, weights)
        else:
            self.class_weights += weights.sum(dtype=float)
            self._low = np.minimum(self._low, y.min(0))
            self._high = np.maximum(self._high, y.max(0))
            self._total += np.einsum("i,i...", weights, y, dtype=float)
        if self.triangle is not None:
            if not (self.is_brief or self.has_even_weights):
                self.even_triangle = self.even_triangle or copy.deepcopy(self.triangle)
                self.even_triangle.absorb(X, y, np.full(len(X), self._first_weight))
            self.triangle.absorb(X, y, weights)

    def responses(self, num_classes: int | None) -> tuple[np.ndarray, np.ndarray]:
        """A few responses and their weights, with the range, mean and total weight of all."""
        if np.ndim(self.class_weights) > 1:
            totals = self.class_weights.sum(0)
            # Several labels must share their weights, so one row holds the mean of each.
            return self.class_weights[1:] / totals, totals[:1]
        if num_classes is not None:
            return np.arange(num_classes), self.class_weights[:num_classes]
        weight, ends = self.class_weights, np.stack([self._low, self._high])
        shares = (self._total / weight - self._low) / (self._high - self._low)
        # Several responses must share their weights, and their means only give a start.
        share = np.clip(np.nan_to_num(shares, nan=0.5), 1e-15, 1 - 1e-15).mean()
        return ends, weight * np.array([1 - share, share])

    def _keep_some(self, rows: Batch) -> None:
        """Reservoir sampling: once it is full, new rows take their share of places at random."""
        size, seen, count = len(self._kept.X), self.num_rows, len(rows.X)
        room = min(max(size - seen, 0), count)
        self._kept.put(slice(seen, seen + room), rows.take(slice(room)))
        if rest := count - room:
            taken = self._random.binomial(rest, size / (seen + count))
            places, chosen = (
                np.sort(self._random.choice(among, min(taken, size), replace=False))
                for among in (size, rest)
            )
            self._kept.put(places, rows.take(room + chosen))
