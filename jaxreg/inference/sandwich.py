"""Covariances that take the rows' variances, and their ties within clusters, from the data."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend.linalg import one_at_a_time
from jaxreg.backend.xp import einsum
from jaxreg.design.mesh import Axes, gathered
from jaxreg.inference.clusters import Clusters
from jaxreg.inference.information import Information, Sample
from jaxreg.inference.leverage import leverage
from jaxreg.inference.result import Covariance
from jaxreg.inference.terms import Terms, block_length, on_shards, row_axes, scan_rows, terms_of
from jaxreg.models.program import Spec

_CLUSTERS_PER_TABLE = 1024


class Meat(NamedTuple):
    """The state of a pass over the scores, for each fit or for all of them side by side."""

    # Its transpose times itself is the sum of the scores' outer products so far.
    triangle: Float[Array, "groups r r"]
    # The total score of the cluster that the last block ended in.
    open_cluster: Float[Array, "groups r"]
    # The first row whose leverage is 1, or n.
    saturated: Int[Array, ""]


def robust_root(
    sample: Sample,
    information: Information,
    spec: Spec,
    cov: Covariance,
    clusters: Clusters | None,
    joint: bool,
) -> tuple[Float[Array, "g d k r"], Int[Array, ""]]:
    """A root of bread @ meat @ bread, before HC1's and the clusters' factors.

    Also the first row for which HC2 and HC3 are undefined, or n if there is none.
    """
    (g, _, _, size), n = information.root.shape, len(sample.inputs.X)
    scores = _Scores(spec, cov, *((1, g * size) if joint else (g, size)))
    if not (axes := row_axes(sample)):
        triangle, saturated = _meat(scores, clusters, sample, information)
    elif clusters is None:
        triangle, saturated = _meat_of_shards(scores, sample, information)
    else:
        across = partial(_meat_across_shards, scores, axes)
        triangle = on_shards(across, sample, information, clusters.codes())[0]
        saturated = jnp.int32(n)
    root = einsum("gdks,gsr->gdkr", information.root, triangle.mT.reshape(g, size, scores.width))
    return root, saturated


class _Scores(NamedTuple):
    """How to take the rows' whitened scores: as one group for each fit, or side by side."""

    spec: Spec
    cov: Covariance
    groups: int
    width: int

    def of(self, terms: Terms, information: Information) -> Float[Array, "b groups r"]:
        scores = jax.vmap(self._of_one_fit, out_axes=1)(terms, information.root)
        return scores.reshape(-1, self.groups, self.width)

    def no_meat(self) -> Float[Array, "groups r r"]:
        return jnp.zeros((self.groups, self.width, self.width), self.spec.dtype)

    def _of_one_fit(self, terms: Terms, root: Array) -> Float[Array, "b dk"]:
        residuals = terms.residuals
        if self.cov in ("HC2", "HC3"):
            residuals = leverage(terms, root, self.spec.family, halfway=self.cov == "HC2").restored
        # Copies of a row are independent, unless they lie in one cluster.
        copies = terms.frequencies
        if self.cov != "cluster":
            copies = jnp.sqrt(jnp.where(copies > 0, copies, 1))  # The slope at 0 is infinite.
        return einsum("bd,bk,dkr->br", terms.Z, residuals * (copies * terms.share)[:, None], root)


def _meat(
    scores: _Scores, clusters: Clusters | None, sample: Sample, information: Information
) -> tuple[Float[Array, "groups r r"], Int[Array, ""]]:
    """The meat's triangle and the first saturated row, for rows that lie on one device."""
    n = len(sample.inputs.X)

    def visit(meat: Meat, terms: Terms, position: Array) -> tuple[Meat, None]:
        block = scores.of(terms, information)
        saturated = jnp.where(jnp.isnan(block).any((1, 2)), position, n).min()
        meat = meat._replace(saturated=jnp.minimum(meat.saturated, saturated))
        if clusters is not None:
            block, still_open = _totals(block, clusters.starts_at(position), meat.open_cluster)
            meat = meat._replace(open_cluster=still_open)
        return meat._replace(triangle=_absorb(meat.triangle, block)), None

    zeros = scores.no_meat()
    start = Meat(zeros, zeros[:, 0], jnp.int32(n))
    order = None if clusters is None else clusters.order
    meat, _ = scan_rows(visit, start, sample, information, scores.spec, order)
    triangle = meat.triangle
    if clusters is not None:
        triangle = _absorb(triangle, meat.open_cluster[None])
    return triangle, meat.saturated


def _meat_of_shards(
    scores: _Scores, sample: Sample, information: Information
) -> tuple[Float[Array, "groups r r"], Int[Array, ""]]:
    """`_meat` without clusters. The rows of each device's triangle stand in for its scores."""

    def of_shard(sample: Sample, information: Information) -> tuple[Array, Array]:
        triangle, saturated = _meat(scores, None, sample, information)
        return triangle.swapaxes(0, 1), saturated[None]

    rows, saturated = on_shards(of_shard, sample, information)
    n = len(sample.inputs.X)
    length = n // len(saturated)
    first = jnp.where(saturated < length, jnp.arange(0, n, length, jnp.int32) + saturated, n)
    return _absorb(scores.no_meat(), gathered(rows)), first.min()


def _meat_across_shards(
    scores: _Scores, axes: Axes, sample: Sample, information: Information, codes: Int[Array, " m"]
) -> Float[Array, "1 groups r r"]:
    """One device's part in the meat of clusters, any of which may have rows on every device.

    The devices add up the clusters' totals a table at a time. Neighbouring clusters go to different
    tables, so that sorted rows keep every device busy.
    """
    num_tables = lax.pmax(codes.max(), axes) // _CLUSTERS_PER_TABLE + 1
    slots, tables = jnp.divmod(codes, num_tables)
    tables, order = lax.sort_key_val(tables, jnp.arange(len(codes), dtype=codes.dtype))
    length = min(block_length(len(codes), information), _CLUSTERS_PER_TABLE)

    def absorb_table(table: Array, triangle: Array) -> Array:
        first, end = jnp.searchsorted(tables, jnp.stack([table, table + 1]))

        def add_block(index: Array, totals: Array) -> Array:
            position = first + index * length + jnp.arange(length, dtype=first.dtype)
            rows = order.at[position].get(mode="clip")
            terms = terms_of(rows, position < end, sample, information, scores.spec)
            return totals.at[slots[rows]].add(scores.of(terms, information))

        zeros = jnp.zeros((_CLUSTERS_PER_TABLE, *triangle.shape[:2]), triangle.dtype)
        totals = lax.fori_loop(0, -((first - end) // length), add_block, zeros)
        return _absorb(triangle, lax.psum(totals, axes))

    triangle: Array = lax.fori_loop(0, num_tables, absorb_table, scores.no_meat())
    return triangle[None]


def small_sample_factor(
    information: Information, spec: Spec, cov: Covariance, num_clusters: Any
) -> Float[Array, " g"]:
    """What the covariance is multiplied by. NaN for a fit with no residual freedom."""
    nobs, df = information.nobs, information.df_residual
    if cov == "cluster":
        factor = (
            num_clusters
            / (num_clusters - 1)
            * ((nobs - 1) / df if spec.family.has_constant_curvature else 1)
        )
    else:
        factor = nobs / df if cov == "HC1" else 1
    return jnp.where(df > 0, factor, jnp.nan).astype(spec.dtype)


def _absorb(triangle: Array, scores: Float[Array, "b groups r"]) -> Float[Array, "groups r r"]:
    """QR keeps a small variance beside a large one, and a singular meat exactly singular."""
    stacked = jnp.concatenate([triangle, scores.swapaxes(0, 1)], axis=1)
    return jnp.asarray(one_at_a_time(lambda matrix: jnp.linalg.qr(matrix, mode="r"), stacked))


def _totals(scores: Array, starts: Bool[Array, " b"], open_cluster: Array) -> tuple[Array, Array]:
    """The totals of the clusters that end in this block, padded with zeros, and of the last."""
    cluster = jnp.cumsum(starts, dtype=jnp.int32)
    totals = jax.ops.segment_sum(scores, cluster, len(scores) + 1, indices_are_sorted=True)
    totals = totals.at[0].add(open_cluster)
    return totals.at[cluster[-1]].set(0), totals[cluster[-1]]
