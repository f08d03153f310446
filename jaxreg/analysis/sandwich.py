"""Covariances that take the rows' variances, and their ties within clusters, from the data."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxreg.analysis.clusters import Clusters
from jaxreg.analysis.information import Information, Sample, Terms, scan_rows
from jaxreg.analysis.leverage import leverage
from jaxreg.analysis.result import Covariance
from jaxreg.models.program import Spec
from jaxreg.precision import einsum
from jaxreg.solvers.factorise import one_at_a_time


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
    groups, width = (1, g * size) if joint else (g, size)

    def scores_of(terms: Terms, root: Array) -> Float[Array, "b dk"]:
        residuals = terms.residuals
        if cov in ("HC2", "HC3"):
            residuals = leverage(terms, root, spec.family, halfway=cov == "HC2").restored
        # Copies of a row are independent, unless they lie in one cluster.
        copies = terms.frequencies
        if clusters is None:
            copies = jnp.sqrt(jnp.where(copies > 0, copies, 1))  # The slope at 0 is infinite.
        return einsum("bd,bk,dkr->br", terms.Z, residuals * (copies * terms.share)[:, None], root)

    def visit(meat: Meat, terms: Terms, position: Array) -> tuple[Meat, None]:
        scores = jax.vmap(scores_of, out_axes=1)(terms, information.root)
        scores = scores.reshape(-1, groups, width)
        saturated = jnp.where(jnp.isnan(scores).any((1, 2)), position, n).min()
        meat = meat._replace(saturated=jnp.minimum(meat.saturated, saturated))
        if clusters is not None:
            scores, still_open = _totals(scores, clusters.starts_at(position), meat.open_cluster)
            meat = meat._replace(open_cluster=still_open)
        return meat._replace(triangle=_absorb(meat.triangle, scores)), None

    zeros = jnp.zeros((groups, width, width), spec.dtype)
    start = Meat(zeros, zeros[:, 0], jnp.int32(n))
    order = None if clusters is None else clusters.order
    meat, _ = scan_rows(visit, start, sample, information, spec, order)
    triangle = meat.triangle
    if clusters is not None:
        triangle = _absorb(triangle, meat.open_cluster[None])
    root = einsum("gdks,gsr->gdkr", information.root, triangle.mT.reshape(g, size, width))
    return root, meat.saturated


def small_sample_factor(
    information: Information, spec: Spec, cov: Covariance, num_clusters: Any
) -> Float[Array, " g"]:
    """What the covariance is multiplied by. NaN for a fit with no residual freedom."""
    nobs, df = information.nobs, information.df_residual
    if cov == "cluster":
        factor = (
            num_clusters / (num_clusters - 1) * ((nobs - 1) / df if spec.family.quadratic else 1)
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
