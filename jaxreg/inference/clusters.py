"""Cluster labels as an order of the rows, so that no shape depends on their number."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.design.mesh import gathered
from jaxreg.errors import InputError
from jaxreg.labels import to_numpy


class Clusters(NamedTuple):
    """The rows sorted by cluster."""

    order: Int[Array, " n"]
    # For each position in that order, whether a new cluster begins there.
    starts: Bool[Array, " n"]
    # For each row, whether it has a label.
    labelled: Bool[Array, " n"]

    def starts_at(self, position: Int[Array, " b"]) -> Bool[Array, " b"]:
        return xp.take(self.starts, position, mode="clip") & (position < len(self.starts))

    def codes(self) -> Int[Array, " n"]:
        """Each row's cluster, numbered from 0."""
        cluster = self.starts.cumsum(dtype=np.int32)
        return xp.set_at(cluster, self.order, cluster)

    def number(self, counted: Bool[Array, " n"], dtype: Any) -> Float[Array, ""]:
        """How many clusters hold any of the counted rows."""
        cluster, n = self.starts.cumsum(dtype=np.int32), len(counted)
        return (xp.segment_sum(counted[self.order].astype(dtype), cluster, n) > 0).sum(dtype=dtype)


def read_clusters(labels: Any, n: int) -> Clusters:
    """Sort labels of any type. NumPy does it unless they are traced."""
    if isinstance(labels, jax.Array):
        labels = gathered(labels)
    else:
        # Left to itself, NumPy would read a missing value among strings as the text "nan".
        labels = to_numpy(labels, None if hasattr(labels, "dtype") else object)
    if labels.shape != (n,):
        raise InputError(
            f"clusters has shape {labels.shape}, but needs one label for each of {n} rows."
        )
    if labels.dtype == object:
        labels = _codes(labels)
    order = xp.argsort(labels).astype(np.int32)
    in_order = labels[order]
    return Clusters(order, xp.prepend(False, in_order[1:] != in_order[:-1]), labels == labels)


def _codes(labels: np.ndarray) -> np.ndarray:
    """A number for each distinct object, and NaN for None and for whatever is unequal to itself."""
    codes = {
        label: np.nan if label is None or _is_missing(label) else code
        for code, label in enumerate(dict.fromkeys(labels))
    }
    return np.fromiter(map(codes.__getitem__, labels), float, len(labels))


def _is_missing(label: Any) -> bool:
    same = label == label
    return not (isinstance(same, bool | np.bool_) and same)
