"""The directions that one row or cluster fits exactly, so that its residuals cannot show its noise.

Where the information is the identity, let H be one row's or cluster's part of it. The sandwich
expects the sum of H (I - H), and so misses the sum of H². Where that has an eigenvalue of 1, it
misses everything.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxreg.backend.control import when
from jaxreg.backend.linalg import one_at_a_time
from jaxreg.backend.xp import einsum, matmul
from jaxreg.design.mesh import Axes
from jaxreg.inference.clusters import Clusters
from jaxreg.inference.information import Information, Sample
from jaxreg.inference.terms import Terms, block_length, on_shards, row_axes, scan_rows, terms_of
from jaxreg.models.program import Spec

# A direction is saturated if the sandwich misses this share of its variance.
_SATURATED = 0.999
# Only a row or cluster with this much leverage is examined. The leverages add up to r.
_LEAST_LEVERAGE = 0.9


def missed_variance(
    sample: Sample, information: Information, spec: Spec, clusters: Clusters | None
) -> Float[Array, "g r r"]:
    """The sum of H² over the rows or clusters that could saturate a direction."""
    sample, information = lax.stop_gradient((sample, information))
    axes, codes = ((), ()) if clusters is None else (row_axes(sample), (clusters.codes(),))
    of_shard = partial(_missed, spec, axes, len(sample.inputs.X))
    return on_shards(of_shard, sample, information, *codes).sum(0)


def _missed(
    spec: Spec,
    axes: Axes,
    n: int,
    sample: Sample,
    information: Information,
    codes: Int[Array, " m"] | None = None,
) -> Float[Array, "1 g r r"]:
    """One device's part. A cluster may have rows on every device along `axes`."""
    (g, _, _, r), m = information.root.shape, len(sample.inputs.X)
    whiten = jax.vmap(partial(_whitened, spec, codes is not None))
    codes, n = (jnp.arange(m, dtype=jnp.int32), m) if codes is None else (codes, n)
    zeros, devices = jnp.zeros((g, r, r), spec.dtype), n // m
    length = min(block_length(m, information), -(-m // r))

    def visit(_: None, terms: Terms, position: Array) -> tuple[None, Array]:
        return None, (whiten(terms, information.root) ** 2).sum((2, 3)).T

    leverages = scan_rows(visit, None, sample, information, spec)[1]
    # One device at least holds its share of a high leverage, so only flags need be exchanged.
    is_high = (jax.ops.segment_sum(leverages, codes, n) > _LEAST_LEVERAGE / devices).any(1)
    is_high = lax.pmax(is_high.astype(jnp.int8), axes) > 0

    def of_high_ones() -> Array:
        (high,) = jnp.nonzero(is_high, size=min(n, 2 * g * r * devices))
        in_order, order = lax.sort_key_val(codes, jnp.arange(m, dtype=codes.dtype))

        def add_cluster(index: Array, missed: Array) -> Array:
            first, end = jnp.searchsorted(in_order, jnp.stack([high[index], high[index] + 1]))

            def add_products(times: Callable[[Array], Array], total: Array) -> Array:
                def add_block(block: Array, total: Array) -> Array:
                    position = first + block * length + jnp.arange(length, dtype=first.dtype)
                    rows = order.at[position].get(mode="clip")
                    terms = terms_of(rows, position < end, sample, information, spec)
                    white = whiten(terms, information.root).reshape(g, -1, r)
                    return total + matmul(white.mT, times(white))

                return jnp.asarray(lax.fori_loop(0, -((first - end) // length), add_block, total))

            # A second pass over its rows costs less than squaring H, as there may be r clusters.
            own = lax.psum(add_products(lambda white: white, zeros), axes)
            return add_products(lambda white: matmul(white, own), missed)

        count = jnp.minimum(is_high.sum(), len(high))
        return jnp.asarray(lax.fori_loop(0, count, add_cluster, zeros))

    return when(is_high.any(), of_high_ones, zeros)[None]


def _whitened(spec: Spec, clustered: bool, terms: Terms, root: Array) -> Float[Array, "b K r"]:
    """For each row, a root of its H. Copies count apart, unless they lie in one cluster."""
    white, family = einsum("bd,dkr->brk", terms.Z, root), spec.family
    if family.num_logits == 1:
        curvature = family.curvature(terms.logits, terms.y)
    else:
        white, curvature = family.expand(white), family.mean(terms.logits)
        white -= (white * curvature[:, None]).sum(2, keepdims=True)
    copies = terms.frequencies if clustered else jnp.minimum(terms.frequencies, 1)
    return white.mT * jnp.sqrt(curvature * (copies * terms.share)[:, None])[..., None]


def bread_of(
    root: Float[Array, "g d k r"], missed: Float[Array, "g r r"], joint: bool
) -> Float[Array, "2 g d k s"]:
    """The root of the inverse Hessian, above its part in the saturated directions, or zeros."""
    root, missed = lax.stop_gradient((root, missed))

    def projection() -> Array:
        shares, axes = one_at_a_time(jnp.linalg.eigh, missed)
        return matmul(jnp.where(shares[:, None] > _SATURATED, axes, 0), axes.mT)

    onto = when(missed.any(), projection, jnp.zeros_like(missed))
    both = jnp.stack([jnp.where(onto.any(), root, 0), einsum("gdkr,grs->gdks", root, onto)])
    if joint:  # Each fit gets columns of its own, so that the fits' parts cannot cancel.
        apart = einsum("agdkr,gh->agdkhr", both, jnp.eye(len(root), dtype=root.dtype))
        return apart.reshape(*both.shape[:-1], -1)
    return both
