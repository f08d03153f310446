"""Covariances that take the rows' variances, and their ties within clusters, from the data."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.backend.control import count
from jaxreg.design.mesh import Axes, gathered
from jaxreg.inference.clusters import Clusters
from jaxreg.inference.factors import gram_root
from jaxreg.inference.hessian import is_all
from jaxreg.inference.information import Fits, Information
from jaxreg.inference.leverage import is_alone, leverage
from jaxreg.inference.result import Covariance
from jaxreg.inference.sample import Sample
from jaxreg.inference.terms import Terms, block_length, for_each_fit, on_shards, row_axes, scan_rows
from jaxreg.models.program import Spec

NO_ROW = int(np.iinfo(np.int32).max)
_CLUSTERS_PER_TABLE = 1024


class Meat(NamedTuple):
    """The whitened scores of some rows, for each fit or for all of them side by side."""

    # Its transpose times itself is the sum of the scores' outer products.
    triangle: Float[Array, "groups r r"]
    # The first row for which HC2 and HC3 are undefined, or `NO_ROW`.
    saturated: Int[Array, ""]

    def joined(self, other: "Meat") -> "Meat":
        triangle = _absorb(self.triangle, other.triangle.swapaxes(0, 1))
        return Meat(triangle, xp.minimum(self.saturated, other.saturated))


def meat_of(
    sample: Sample,
    information: Information,
    spec: Spec,
    cov: Covariance,
    clusters: Clusters | None,
    joint: bool,
) -> Meat:
    g, size = information.fits.number.size, information.fits.root.shape[-1]
    scores = _Scores(spec, cov, *((1, g * size) if joint else (g, size)))
    # Reverse mode cannot pass through the loops that add up clusters across devices.
    if not (axes := row_axes(sample)) or (clusters is not None and sample.is_differentiated):
        return _meat(scores, clusters, sample, information)
    if clusters is None:
        return _meat_of_shards(scores, sample, information)
    across = partial(_meat_across_shards, scores, axes)
    return Meat(on_shards(across, sample, information, clusters.codes())[0], count(NO_ROW))


def robust_root(root: Float[Array, "g d k s"], meat: Meat) -> Float[Array, "g d k r"]:
    """A root of bread @ meat @ bread, before HC1's and the clusters' factors."""
    g, d, k, size = root.shape
    product = xp.matmul(root.reshape(g, d * k, size), meat.triangle.mT.reshape(g, size, -1))
    return product.reshape(g, d, k, -1)


class _Scores(NamedTuple):
    """How to take the rows' whitened scores: as one group for each fit, or side by side."""

    spec: Spec
    cov: Covariance
    groups: int
    width: int

    def of_fit(self, terms: Terms, fit: Fits) -> Float[Array, "b dk"]:
        residuals, family = terms.residuals, self.spec.family
        if self.cov in ("HC2", "HC3"):
            _, of_one, residuals, alone = leverage(terms, fit.root, family, self.cov == "HC2")
            alone = alone | is_alone(of_one, terms.frequencies) if family.num_free == 1 else alone
            residuals = xp.where(alone[:, None], xp.nan, residuals)
        # Copies of a row are independent, unless they lie in one cluster.
        copies = terms.frequencies
        if self.cov != "cluster":
            copies = xp.sqrt(xp.where(copies > 0, copies, 1))  # The slope at 0 is infinite.
        scores = terms.Z[:, :, None] * (residuals * (copies * terms.share)[:, None])[:, None]
        return xp.matmul(scores.reshape(len(scores), -1), fit.root.reshape(-1, fit.root.shape[2]))

    def grouped(self, scores: Float[Array, "g b dk"]) -> Float[Array, "b groups r"]:
        return scores.swapaxes(0, 1).reshape(-1, self.groups, self.width)

    def no_meat(self, like: Array) -> Float[Array, "groups r r"]:
        return xp.zeros((self.groups, self.width, self.width), like)


def _meat(
    scores: _Scores, clusters: Clusters | None, sample: Sample, information: Information
) -> Meat:
    """For rows that lie on one device."""

    def visit(state: tuple[Meat, Array], of_fits: Array, position: Array) -> tuple[Any, None]:
        # A block may end in the middle of a cluster, whose total so far is carried over.
        ((triangle, saturated), open_cluster), block = state, scores.grouped(of_fits)
        if scores.cov in ("HC2", "HC3") and not is_all(block == block):
            first = xp.where(xp.isnan(block).any((1, 2)), position, NO_ROW).min()
            saturated = xp.minimum(saturated, first)
        if clusters is not None:
            block, open_cluster = _totals(block, clusters.starts_at(position), open_cluster)
        return (Meat(_absorb(triangle, block), saturated), open_cluster), None

    zeros = scores.no_meat(sample.y)
    start = Meat(zeros, count(NO_ROW)), zeros[:, 0]
    order = None if clusters is None else clusters.order
    meat, last = scan_rows(scores.of_fit, visit, start, sample, information, scores.spec, order)[0]
    return meat if clusters is None else meat._replace(triangle=_absorb(meat.triangle, last[None]))


def _meat_of_shards(scores: _Scores, sample: Sample, information: Information) -> Meat:
    """`_meat` without clusters. The rows of each device's triangle stand in for its scores."""

    def of_shard(sample: Sample, information: Information) -> tuple[Array, Array]:
        triangle, saturated = _meat(scores, None, sample, information)
        return triangle.swapaxes(0, 1), xp.full(1, saturated, triangle, np.int32)

    rows, saturated = on_shards(of_shard, sample, information)
    firsts = len(sample.X) // len(saturated) * xp.arange(len(saturated), saturated)
    first = xp.where(saturated < NO_ROW, firsts + saturated, NO_ROW).min()
    return Meat(_absorb(scores.no_meat(rows), gathered(rows)), first)


def _meat_across_shards(
    scores: _Scores, axes: Axes, sample: Sample, information: Information, codes: Int[Array, " m"]
) -> Float[Array, "1 groups r r"]:
    """One device's part in the meat of clusters, any of which may have rows on every device.

    The devices add up the clusters' totals a table at a time. Neighbouring clusters go to different
    tables, so that sorted rows keep every device busy.
    """
    num_tables = lax.pmax(codes.max(), axes) // _CLUSTERS_PER_TABLE + 1
    slots, tables = xp.divmod(codes, num_tables)
    tables, order = lax.sort_key_val(tables, xp.arange(len(codes), codes))
    length = min(block_length(len(codes), information), _CLUSTERS_PER_TABLE)

    def absorb_table(table: Array, triangle: Array) -> Array:
        first, end = xp.searchsorted(tables, xp.stack([table, table + 1]))

        def add_block(index: Array, totals: Array) -> Array:
            position = first + index * length + xp.arange(length, first)
            rows = order.at[position].get(mode="clip")
            own = for_each_fit(
                scores.of_fit, rows, position < end, sample, information, scores.spec
            )
            return totals.at[slots[rows]].add(scores.grouped(own))

        zeros = xp.zeros((_CLUSTERS_PER_TABLE, *triangle.shape[:2]), triangle)
        totals = lax.fori_loop(0, -((first - end) // length), add_block, zeros)
        return _absorb(triangle, lax.psum(totals, axes))

    triangle: Array = lax.fori_loop(0, num_tables, absorb_table, scores.no_meat(sample.y))
    return triangle[None]


def small_sample_factor(
    fits: Fits, spec: Spec, cov: Covariance, num_clusters: Any
) -> Float[Array, " g"]:
    """What the covariance is multiplied by. NaN for a fit with no residual freedom."""
    nobs, df = fits.nobs, fits.df_residual
    factor = nobs / df if cov == "HC1" else 1
    if cov == "cluster":
        factor = (nobs - 1) / df if spec.family.has_dispersion else 1
        factor = factor * num_clusters / (num_clusters - 1)
    return xp.astype(xp.where(df > 0, factor, xp.nan), spec.dtype)


def _absorb(triangle: Array, scores: Float[Array, "b groups r"]) -> Float[Array, "groups r r"]:
    return gram_root(xp.concatenate([triangle, scores.swapaxes(0, 1)], axis=1))


def _totals(scores: Array, starts: Bool[Array, " b"], open_cluster: Array) -> tuple[Array, Array]:
    """The totals of the clusters that end in this block, padded with zeros, and of the last."""
    cluster = starts.cumsum(dtype=np.int32)
    length = len(scores) + 1 if xp.is_jax(cluster) else cluster[-1] + 1
    totals = xp.add_at(xp.segment_sum(scores, cluster, length), 0, open_cluster)
    return xp.set_at(totals, cluster[-1], 0), totals[cluster[-1]]
