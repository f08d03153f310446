"""Errors that are clustered in two ways at once, from three that are clustered in one."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from jaxreg.inference.result import Inference, norm
from jaxreg.inference.table import restated

_ROUNDING = 1e-10


def two_way(first: Inference, second: Inference, both: Inference) -> tuple[Inference, bool]:
    """Results of NumPy arrays combined, and whether some variance came out negative."""
    fewest = min(first, second, key=lambda inference: float(inference.num_clusters))
    a, b, shared = (x.root * np.sqrt(1 - 1 / x.num_clusters) for x in (first, second, both))
    total, (m, q, _) = np.concatenate([a, b], axis=2), a.shape
    groups = 1 if first.joint else m
    pairs = zip(*(x.reshape(groups, -1, x.shape[2]) for x in (total, shared)), strict=True)
    roots, negative = zip(*(_difference(*pair) for pair in pairs), strict=True)
    breads = [x.bread for x in (first, second) if x.bread is not None and x.bread.any()]
    bread = np.concatenate(breads, axis=-1) if breads else None
    combined = replace(fewest, root=np.reshape(roots, (m, q, -1)), bread=bread)
    count = float(fewest.num_clusters)
    return restated(combined, count / (count - 1), float(fewest.df_test)), any(negative)


def _difference(
    total: Float[np.ndarray, "q r"], shared: Float[np.ndarray, "q s"]
) -> tuple[Float[np.ndarray, "q t"], bool]:
    """A root of `total`'s square less `shared`'s. Where that is negative, nothing is taken off."""
    if not np.isfinite(total).all():
        return total[:, : min(total.shape)] * np.nan, False
    scale = np.where(total.any(axis=1), norm(total), 1)[:, None]
    axes, sizes, _ = np.linalg.svd(total / scale, full_matrices=False)
    white = axes.T @ (shared / scale) / np.where(sizes > _ROUNDING, sizes, np.inf)[:, None]
    left, directions = np.linalg.eigh(np.eye(len(white)) - white @ white.T)
    is_negative = left < -_ROUNDING
    left = np.where(is_negative, 1, np.maximum(left, 0))
    return scale * (axes * sizes) @ (directions * np.sqrt(left)), bool(is_negative.any())
