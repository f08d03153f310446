"""The directions that one row or cluster fits exactly, so that its residuals cannot show its noise.

Where the information is the identity, let H be one row's or cluster's part of it. The sandwich
expects the sum of H (I - H), and so misses the sum of H². Where that has an eigenvalue of 1, it
misses everything.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxreg.backend import xp
from jaxreg.backend.control import repeat, when
from jaxreg.backend.linalg import eigh
from jaxreg.backend.xp import matmul
from jaxreg.design.mesh import Axes
from jaxreg.inference.clusters import Clusters
from jaxreg.inference.information import Fits, Information
from jaxreg.inference.leverage import is_alone
from jaxreg.inference.sample import Sample
from jaxreg.inference.terms import Terms, block_length, for_each_fit, on_shards, row_axes, scan_rows
from jaxreg.models.program import Spec

# A direction is saturated if the sandwich misses this share of its variance.
_SATURATED = 0.999
# Only a row or cluster with this much leverage is examined. The leverages add up to r.
_LEAST_LEVERAGE = 0.9


def missed_variance(
    sample: Sample, information: Information, spec: Spec, clusters: Clusters | None
) -> Float[Array, "g r r"]:
    """The sum of H² over the rows or clusters that could saturate a direction."""
    sample, information = xp.stop_gradient((sample, information))
    axes, codes = ((), ()) if clusters is None else (row_axes(sample), (clusters.codes(),))
    of_shard = partial(missed_among, spec, axes, len(sample.X))
    return on_shards(of_shard, sample, information, *codes).sum(0)


def missed_among(
    spec: Spec,
    axes: Axes,
    n: int,
    sample: Sample,
    information: Information,
    codes: Int[Array, " m"] | None = None,
) -> Float[Array, "1 g r r"]:
    """One device's part. A cluster may have rows on every device along `axes`."""
    g, r, m = information.fits.number.size, information.fits.root.shape[-1], len(sample.X)
    whiten = partial(_whitened, spec, codes is not None)

    def leverages_of(terms: Terms, fit: Fits) -> Array:
        white = whiten(terms, fit)
        return xp.einsum("bkr,bkr->b", white, white, optimize=False)

    def by_row(carry: None, leverages: Array, position: Array) -> tuple[None, Array]:
        return carry, leverages.T

    leverages = scan_rows(leverages_of, by_row, None, sample, information, spec)[1]
    if codes is None:
        codes, n = xp.arange(m, leverages, np.int32), m
    else:
        leverages = xp.segment_sum(leverages, codes, n)
    zeros, devices = xp.zeros((g, r, r), leverages), n // m
    length = min(block_length(m, information), -(-m // r))
    # One device at least holds its share of a high leverage, so only flags need be exchanged.
    is_high = (leverages > _LEAST_LEVERAGE / devices).any(1)
    is_high = lax.pmax(is_high.astype(np.int8), axes) > 0 if axes else is_high

    def of_high_ones() -> Array:
        high = xp.first_true(is_high, min(n, 2 * g * r * devices)).astype(codes.dtype)
        order = xp.argsort(codes, stable=True)
        in_order = codes[order]

        def add_cluster(index: Array, missed: Array) -> Array:
            first, end = xp.searchsorted(in_order, xp.stack([high[index], high[index] + 1]))

            def add_products(times: Callable[[Array], Array], total: Array) -> Array:
                def add_block(block: Array, total: Array) -> Array:
                    position = first + block * length + xp.arange(length, first)
                    rows = xp.take(order, position, mode="clip")
                    white = for_each_fit(whiten, rows, position < end, sample, information, spec)
                    white = white.reshape(g, -1, r)
                    return total + matmul(white.mT, times(white))

                return repeat(-((first - end) // length), add_block, total)

            # A second pass over its rows costs less than squaring H, as there may be r clusters.
            own = add_products(lambda white: white, zeros)
            own = lax.psum(own, axes) if axes else own
            return add_products(lambda white: matmul(white, own), missed)

        return repeat(xp.minimum(is_high.sum(), len(high)), add_cluster, zeros)

    return when(is_high.any(), of_high_ones, zeros)[None]


def _whitened(spec: Spec, clustered: bool, terms: Terms, fit: Fits) -> Float[Array, "b K r"]:
    """For each row, a root of its H. Copies count apart, unless they are alone or in a cluster."""
    white, family = terms.whitened(fit.root), spec.family
    if family.num_logits == 1:
        curvature = family.curvature(terms.logits, terms.y)
    else:
        # The Hessian diag(c) - c c' is a variance over the logits, which have the weights c.
        white, curvature = family.expand(white.mT).mT, family.coupling(terms.logits)
        white = white - (white * curvature[..., None]).sum(1, keepdims=True)
    white, copies = white * xp.sqrt(curvature * terms.share[:, None])[..., None], terms.frequencies
    if not clustered:
        copies = xp.where(is_alone((white**2).sum((1, 2)), copies), copies, xp.minimum(copies, 1))
    return white * xp.sqrt(copies)[:, None, None]


def bread_of(
    root: Float[Array, "g d k r"], missed: Float[Array, "g r r"], joint: bool
) -> Float[Array, "2 g d k s"]:
    """The root of the inverse Hessian, above its part in the saturated directions, or zeros."""
    root, missed = xp.stop_gradient((root, missed))

    def projection() -> Array:
        shares, axes = eigh(missed)
        return matmul(xp.where(shares[:, None] > _SATURATED, axes, 0), axes.mT)

    onto = when(missed.any(), projection, xp.zeros_like(missed))
    saturated = matmul(root.reshape(missed.shape), onto).reshape(root.shape)
    both = xp.stack([xp.where(onto.any(), root, 0), saturated])
    if not joint:
        return both
    # Each fit gets columns of its own, so that the fits' parts cannot cancel.
    apart = both[..., None, :] * xp.eye(len(root), root)[None, :, None, None, :, None]
    return apart.reshape(*both.shape[:-1], -1)
