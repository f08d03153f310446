"""Questions that take absorbed effects out afresh: the bootstrap, and whether models nest."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from jaxreg.backend.random import fold_in
from jaxreg.errors import InputError
from jaxreg.formula.absorbed import cells_of
from jaxreg.formula.fitted import Fitted
from jaxreg.formula.messages import warn
from jaxreg.formula.within import LOST, Within, solved
from jaxreg.resampling.bootstrap import ReplicateWarning
from jaxreg.resampling.chunks import read_count
from jaxreg.resampling.draws import read_key, sampler_for
from jaxreg.solvers.absorption import Absorption, Codes
from jaxreg.solvers.redundancy import is_nested

# Up to here, columns for the levels that cross the clusters cost less than absorbing them.
_MOST_LEVELS, _MOST_PRODUCTS = 100, 10_000_000
_DRAWN_AT_ONCE = 100_000


def resampled_slopes(model: Fitted, key: PRNGKeyArray, replicates: int) -> Float[np.ndarray, "b p"]:
    """The slopes in each resample of the clusters, or NaN for those that it does not determine."""
    specification, rows = model.specification, model.training_rows("a bootstrap")
    if (clusters := specification.cluster_codes(rows)) is None:
        reason = "that would break up the groups. Fit it with clusters, which are drawn whole."
        model.refuse_absorbed("bootstrap of single rows", reason)
    assert clusters is not None
    if not (kept := ~np.asarray(model.fit.aliased)).any():
        raise InputError(
            "This model has no slope beside its absorbed effects, so none to resample."
        )
    numbers: Any = np.arange(read_count("replicates", replicates))
    sampler, within = sampler_for(len(rows), None, clusters), Within(specification, rows, False)
    X, slopes = within.left_by(np.ones(len(rows)), within.arrays.X), []
    root = np.eye(len(kept))[:, kept] @ np.linalg.inv(np.linalg.qr(X[:, kept], mode="r"))
    columns = np.vstack([within.arrays.y, root.T @ within.arrays.X.T]).T
    left_by, keys = _remover(within, clusters, columns), fold_in(read_key(key), numbers)
    size = 1 + _DRAWN_AT_ONCE // len(rows)
    draws = (sampler.draw(keys[k : k + size], len(rows), float) for k in numbers[::size])
    for left in (left_by(times) for some in draws for times in np.asarray(some)):
        inverse, lost = solved(Z := left[:, 1:])
        is_lost = np.sum((root @ lost) ** 2, axis=1) > LOST * np.sum(root**2, axis=1)
        slopes.append(np.where(is_lost, np.nan, root @ inverse @ (left[:, 0] @ Z)))
    if failed := np.isnan(slopes).any(axis=1).sum():
        warn(
            f"{failed:,} of {len(slopes):,} replicates lack the clusters that determine some "
            "slope, which widens its interval.",
            ReplicateWarning,
        )
    return np.array(slopes)


def _remover(within: Within, clusters: Codes, columns: np.ndarray) -> Callable[[Any], np.ndarray]:
    """`Within.left_by` for columns free of the effects, as whole clusters are drawn.

    They stay free of the effects that are nested in the clusters.
    """
    nested = [codes for codes in within.factors if is_nested(codes, clusters)]
    crossed = [codes for codes in within.factors if not is_nested(codes, clusters)]
    levels = sum(int(codes.max()) + 1 for codes in crossed)
    if levels > _MOST_LEVELS or len(columns) * levels**2 > _MOST_PRODUCTS:
        return lambda times: within.left_by(times, columns)
    weights = np.ones(len(columns)) if within.weights is None else within.weights
    dummies = [codes == k for codes in crossed for k in range(codes.max() + 1)]
    D = np.reshape([d / np.sqrt(weights @ d) for d in dummies], (-1, len(columns)))
    if nested and crossed:
        Absorption(nested, weights).remove(list(D))
    axes, sizes, _ = np.linalg.svd((D * np.sqrt(weights)).T, full_matrices=False)
    basis, weighted = axes[:, sizes > LOST], columns * np.sqrt(weights)[:, None]

    def left_by(times: np.ndarray) -> np.ndarray:
        B, Z = (x * np.sqrt(times)[:, None] for x in (basis, weighted))
        return np.asarray(Z - B @ (solved(B)[0] @ (B.T @ Z)))

    return left_by


def beside_effects(
    smaller: Fitted,
    larger: Fitted,
    inner: Float[np.ndarray, "n p"],
    outer: Float[np.ndarray, "n q"],
) -> tuple[np.ndarray, np.ndarray]:
    """Two models' unit columns, changed so that the larger's span the others if the models nest."""
    # What reproduces one random effect for each level reproduces any.
    rng = np.random.default_rng(0)
    probes = [rng.standard_normal(codes.max() + 1)[codes] for codes in _factors(smaller)]
    inner = np.column_stack([inner, *(x / np.linalg.norm(x) for x in probes)])
    if factors := _factors(larger):
        Absorption(sorted(factors, key=lambda f: -f.max()), None).remove([*inner.T, *outer.T])
    return inner, outer


def _factors(model: Fitted) -> list[Codes]:
    columns = model.training_rows("a comparison").columns
    return [cells_of(columns, names)[0] for names in model.specification.effects]
