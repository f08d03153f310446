"""How much each row matters to a fit."""

from functools import partial
from typing import Any, NamedTuple

from jaxtyping import Array, ArrayLike, Bool, Float

from jaxreg.backend import xp
from jaxreg.errors import InputError
from jaxreg.inference.call import needing_proportions, read, require_room, run
from jaxreg.inference.information import Estimate, Fits, Information
from jaxreg.inference.leverage import leverage
from jaxreg.inference.sample import Sample
from jaxreg.inference.terms import Terms, on_shards, scan_rows
from jaxreg.maths.families import Family
from jaxreg.models.program import Spec
from jaxreg.models.result import Fit
from jaxreg.models.sparse import Matrix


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
    X: Matrix,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    *,
    var_weights: ArrayLike | None = None,
) -> Influence:
    """Each row's leverage, Cook's distance and standardised residual.

    The arguments, the derivatives and the fits that are refused are as in :func:`infer`.

    Examples
    --------
    >>> import jaxreg
    >>> X, y = [[1.0], [2.0], [3.0], [4.0]], [1.0, 3.0, 2.0, 4.0]
    >>> jaxreg.influence(jaxreg.fit_linear(X, y), X, y).cooks_distance.round(4).tolist()
    [0.3889, 0.2755, 0.2755, 0.3889]
    """
    given = read(fit, X, y, weights, offset, var_weights)
    if not given.spec.family.is_likelihood:
        raise InputError("influence needs a likelihood: Custom(loss, is_likelihood=True).")
    require_room(given)
    return given.spec.returned(run(_influence, needing_proportions(given), per_row=True))


def _influence(
    _: Estimate,
    sample: Sample,
    information: Information,
    applies: Bool[Array, ""],
    extra: None,
    spec: Spec,
) -> Influence:
    def by_row(carry: None, measures: Influence, position: Array) -> tuple[None, Any]:
        return carry, [x.T for x in measures]

    def of_shard(sample: Sample, information: Information) -> Any:
        of_fit = partial(_measures, family=spec.family)
        return scan_rows(of_fit, by_row, None, sample, information, spec)[1]

    measures = on_shards(of_shard, sample, information)
    column = slice(None) if spec.has_separate_fits else 0
    return Influence(*(xp.where(applies, x[:, column], xp.nan) for x in measures))


def _measures(terms: Terms, fit: Fits, family: Family) -> Influence:
    reach, h, left_out, is_singular = leverage(terms, fit.root, family, halfway=False)
    precision, num_parameters = terms.share / fit.variance, fit.rank * family.num_free
    shift = (left_out[:, :, None] * reach * left_out[:, None]).sum((1, 2))

    # The squared standardised residual is r' D⁻¹ r*, with r* the residual of a row left out.
    # Where a residual has underflowed to 0, so has its curvature.
    curvature = family.curvature(terms.logits, terms.y)
    if family.num_logits == 1:
        deviation = xp.sqrt(xp.where(terms.residuals == 0, 1, curvature))
        residual = (left_out / deviation)[:, 0] * _root(precision * (1 - h))
    else:
        # D is a diagonal matrix less c c', and the inverse of that matrix serves for D's.
        slopes = family.gradient(terms.logits, terms.y)
        diagonal = xp.where(slopes == 0, 1, curvature + family.coupling(terms.logits) ** 2)
        square = -(slopes / diagonal * family.expand(left_out)).sum(1)
        residual = _root(precision * square)
    distance = xp.where(terms.share > 0, precision * shift / num_parameters, 0)
    is_undefined = is_singular | (terms.share == 0)
    return Influence(
        h, xp.where(is_singular, xp.nan, distance), xp.where(is_undefined, xp.nan, residual)
    )


def _root(x: Array) -> Array:
    """The square root, which is flat up to 0: an infinite slope would spoil the other rows'."""
    return xp.where(x <= 0, 0, xp.sqrt(xp.where(x <= 0, 1, x)))
