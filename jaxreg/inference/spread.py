"""The covariance of a fit's parameters, of each kind, from its information and its rows."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.backend.control import count, vmap
from jaxreg.inference.clusters import Clusters
from jaxreg.inference.information import Estimate, Information
from jaxreg.inference.result import UNCORRECTED, Covariance
from jaxreg.inference.sample import Sample, Samples
from jaxreg.inference.sandwich import NO_ROW, Meat, meat_of, robust_root, small_sample_factor
from jaxreg.inference.saturation import bread_of, missed_variance
from jaxreg.maths.losses import Params
from jaxreg.models.program import Spec
from jaxreg.models.schemes import Targets


class Spread(NamedTuple):
    """The fields of an `Inference` that need the data."""

    estimate: Params
    nobs: Float[Array, ""]
    rank: Float[Array, "..."]
    df_residual: Float[Array, "..."]
    df_test: Float[Array, ""]
    dispersion: Float[Array, "..."]
    num_clusters: Float[Array, ""]
    estimated: Bool[Array, "m q"]
    centre: Float[Array, " p"]
    root: Float[Array, "m q r"]
    bread: Float[Array, "2 m q s"] | None


class Obstacles(NamedTuple):
    """Why a robust covariance may not exist. A row that is not there is `NO_ROW`."""

    saturated_row: Int[Array, ""]
    unlabelled_row: Int[Array, ""]
    fewest_clusters: Float[Array, ""]


def spread_of(
    estimate: Estimate,
    samples: Samples,
    information: Information,
    applies: Bool[Array, ""],
    clusters: Clusters | None,
    spec: Spec,
    cov: Covariance,
    joint: bool,
) -> tuple[Spread, Obstacles]:
    """A robust covariance takes one pass. With clusters, the rows must be one sample."""
    (coordinates, fits, nobs, _), family = information, spec.family
    root, variance, bread = fits.root, fits.variance, None
    num_clusters = own_clusters = fewest = xp.zeros((), nobs)
    saturated = unlabelled = count(NO_ROW)
    if clusters is not None:
        num_clusters, own_clusters, unlabelled = _count(clusters, samples.first, fits.number, spec)
        fewest = own_clusters.min()
        applies = applies & (unlabelled == NO_ROW) & (fewest > 1)

    def visit(sample: Sample) -> tuple[Meat, Any]:
        missed = missed_variance(sample, information, spec, clusters) if cov in UNCORRECTED else 0.0
        return meat_of(sample, information, spec, cov, clusters, joint), missed

    if cov != "classical":
        meat, missed = samples.reduce(visit, lambda a, b: (a[0].joined(b[0]), a[1] + b[1]))
        if cov in UNCORRECTED:
            bread = xp.stack([_by_outcome(x, spec) for x in bread_of(root, missed, joint)])
        root, saturated = robust_root(root, meat), meat.saturated
        variance = small_sample_factor(fits, spec, cov, own_clusters)
        applies = applies & (saturated == NO_ROW)

    unit = xp.where(applies, coordinates.unit.reshape(-1), xp.nan)
    root = _by_outcome(root * (xp.sqrt(variance) * unit)[:, None, None, None], spec)
    if family.has_dispersion:
        dispersion = (fits.variance * coordinates.weight_unit * unit**2).reshape(spec.outputs)
        df_test = fits.df_residual[0] if clusters is None else num_clusters - 1
    else:
        dispersion, df_test = unit[0] / unit[0], xp.constant(xp.inf, nobs)
    estimated = fits.estimated if spec.intercept else xp.prepend(False, fits.estimated, axis=1)
    own, (m, q, _) = slice(None) if spec.scheme.has_own_rows else 0, root.shape
    spread = Spread(
        estimate=_contrasts(estimate.params, spec),
        nobs=nobs,
        rank=estimated.sum(1, dtype=spec.dtype)[own],
        df_residual=fits.df_residual[own],
        df_test=df_test,
        dispersion=dispersion,
        num_clusters=num_clusters,
        estimated=estimated.repeat(m // len(estimated), 0),
        centre=xp.zeros(q - 1, root) if coordinates.centre is None else coordinates.centre,
        root=root,
        bread=bread,
    )
    return spread, Obstacles(saturated, unlabelled, fewest)


def _count(
    clusters: Clusters, sample: Sample, numbers: Int[Array, " g"], spec: Spec
) -> tuple[Array, Array, Array]:
    """The clusters with weight, those of each fit, and the first row with weight but no label."""
    n, weights = len(sample.y), sample.weights
    counted = xp.ones(n, sample.y, bool) if weights is None else weights > 0

    def of_fit(number: Array) -> Array:
        own = spec.scheme.targets(number, Targets(sample.y, weights, None)).weights
        return clusters.number(xp.greater(own, 0), spec.dtype)

    number = clusters.number(counted, spec.dtype)
    unlabelled = xp.where(counted & ~clusters.labelled, xp.arange(n, counted, np.int32), NO_ROW)
    return number, vmap(of_fit)(numbers) if spec.scheme.has_own_rows else number, unlabelled.min()


def _by_outcome(root: Float[Array, "g d k r"], spec: Spec) -> Float[Array, "m q r"]:
    root = root if spec.intercept else xp.prepend(0, root, axis=1)
    if spec.family.num_logits == 1:
        return root[:, :, 0]
    logits = xp.moveaxis(spec.family.expand(root[0].mT), 2, 0)
    return logits[1:] - logits[:1] if spec.scheme.is_relative else logits


def _contrasts(params: Params, spec: Spec) -> Params:
    coef, intercept = (x.astype(spec.dtype) for x in params)
    if spec.scheme.is_relative:
        return Params(coef[:, 1:] - coef[:, :1], intercept[1:] - intercept[:1])
    return Params(coef, intercept)
