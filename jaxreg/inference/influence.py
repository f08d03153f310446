"""How much each row matters to a fit."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxreg.backend.xp import einsum
from jaxreg.inference.information import Information, Sample
from jaxreg.inference.leverage import leverage
from jaxreg.inference.sample import read, run
from jaxreg.inference.terms import Terms, on_shards, scan_rows
from jaxreg.maths.families import Family
from jaxreg.maths.losses import is_class
from jaxreg.models.program import Spec
from jaxreg.models.result import Fit


class Influence(NamedTuple):
    """Measures for one copy of each row: shape ``(n,)``, or ``(n, m)`` for m separate fits.

    Attributes
    ----------
    leverage
        How strongly the row pulls its own fitted value. Times the frequencies, these add up to the
        number of parameters. 0 for a row of zero weight.
    cooks_distance
        The squared shift in the estimates if the row were left out, in standard errors and per
        parameter. 0 for a row of zero weight, and NaN at a leverage of 1.
    standardised_residual
        The residual over its standard deviation. For softmax, the length of that vector. NaN for a
        row of zero weight, or at a leverage of 1.

    Examples
    --------
    >>> import jaxreg
    >>> X, y = [[1.0], [2.0], [3.0], [4.0]], [1.0, 3.0, 2.0, 4.0]
    >>> jaxreg.influence(jaxreg.fit_linear(X, y), X, y).leverage.round(4).tolist()
    [0.7, 0.3, 0.3, 0.7]
    """

    leverage: Float[Array, "..."]
    cooks_distance: Float[Array, "..."]
    standardised_residual: Float[Array, "..."]


def influence(
    fit: Fit,
    X: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    *,
    var_weights: ArrayLike | None = None,
) -> Influence:
    """Each row's leverage, Cook's distance and standardised residual.

    The arguments, and the fits that are refused, are as in :func:`infer`.

    Examples
    --------
    >>> import jaxreg
    >>> X, y = [[1.0], [2.0], [3.0], [4.0]], [1.0, 3.0, 2.0, 4.0]
    >>> jaxreg.influence(jaxreg.fit_linear(X, y), X, y).cooks_distance.round(4).tolist()
    [0.3889, 0.2755, 0.2755, 0.3889]
    """
    return run(_influence, read(fit, X, y, weights, offset, var_weights), per_row=True)


def _influence(
    sample: Sample, information: Information, applies: Bool[Array, ""], _: None, spec: Spec
) -> Influence:
    def visit(carry: None, terms: Terms, position: Array) -> tuple[None, Influence]:
        each_fit = jax.vmap(partial(_measures, family=spec.family), out_axes=1)
        return carry, each_fit(terms, information)

    def of_shard(sample: Sample, information: Information) -> Any:
        return scan_rows(visit, None, sample, information, spec)[1]

    measures = on_shards(of_shard, sample, information)
    column = slice(None) if spec.has_separate_fits else 0
    return Influence(*(jnp.where(applies, x[:, column], jnp.nan) for x in measures))


def _measures(terms: Terms, one: Information, family: Family) -> Influence:
    reach, h, left_out = leverage(terms, one.root, family, halfway=False)
    precision = terms.share / one.variance
    num_parameters = one.estimated.sum(dtype=h.dtype) * family.num_free
    distance = precision * einsum("bk,bkl,bl->b", left_out, reach, left_out) / num_parameters

    # The squared standardised residual is r' D⁻¹ r*, with r* the residual of a row left out.
    if family.has_constant_curvature:
        residual = left_out[:, 0] * jnp.sqrt(precision * (1 - h))
    elif family.num_logits == 1:
        sign = 2 * terms.y - 1
        odds_against = jnp.exp(-sign * terms.logits[:, 0])
        residual = sign * jnp.sqrt(precision * odds_against / (1 - h)) + 0 * left_out[:, 0]
    else:
        ratios = family.expand(left_out) / family.mean(terms.logits)
        own = jnp.where(is_class(terms.y, family.num_logits), ratios, 0).sum(1)
        residual = jnp.sqrt(precision * jnp.maximum(own, 0))
    counts = terms.share > 0
    return Influence(h, jnp.where(counts, distance, 0), jnp.where(counts, residual, jnp.nan))
