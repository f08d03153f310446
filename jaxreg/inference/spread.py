"""The covariance of a fit's parameters, of each kind, from its information and its rows."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.backend.control import count, select, vmap
from jaxreg.inference import grouped
from jaxreg.inference.clusters import Clusters
from jaxreg.inference.information import Estimate, Information
from jaxreg.inference.result import UNCORRECTED, Covariance
from jaxreg.inference.sample import Sample, Samples
from jaxreg.inference.sandwich import NO_ROW, Meat, meat_of, robust_root, small_sample_factor
from jaxreg.inference.saturation import bread_of, missed_variance
from jaxreg.maths.families import Grouped
from jaxreg.maths.losses import Params
from jaxreg.models.program import Spec
from jaxreg.models.schemes import Targets

_NO_ROW = count(NO_ROW)


class Spread(NamedTuple):
    """The fields of an `Inference` that need the data, in its order."""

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
    (coordinates, fits, nobs, *_), scheme, family = information, spec.scheme, spec.family
    root, variance, bread = (
        fits.root.reshape(fits.number.size, *fits.root.shape[-3:]),
        fits.variance,
        None,
    )
    num_clusters = own_clusters = fewest = xp.zeros((), nobs)[()]
    saturated = unlabelled = _NO_ROW
    if clusters is not None:
        units = samples.first
        units = grouped.of_groups(units, family) if isinstance(family, Grouped) else units
        num_clusters, own_clusters, unlabelled = _count(clusters, units, fits.number, spec)
        fewest = own_clusters.min()
        applies = applies & (unlabelled == NO_ROW) & (fewest > 1)

    if cov != "classical":
        of_sample = grouped.meat_and_missed if family.is_grouped else _meat_and_missed
        visit = partial(of_sample, information, clusters, spec, cov, joint)
        meat, missed = samples.reduce(visit, lambda a, b: (a[0].joined(b[0]), a[1] + b[1]))
        if cov in UNCORRECTED:
            bread = xp.stack([_by_outcome(x, spec) for x in bread_of(root, missed, joint)])
        root, saturated = robust_root(root, meat), meat.saturated
        variance = small_sample_factor(fits, spec, cov, own_clusters)
        applies = applies & (saturated == NO_ROW)

    one = select(applies, spec.dtype.type(1), spec.dtype.type(xp.nan))
    unit = coordinates.unit * one if estimate.penalty is None else one
    root = _by_outcome(root * (xp.sqrt(variance) * unit).reshape(-1, 1, 1, 1), spec)
    estimated = fits.estimated.reshape(fits.number.size, -1)
    estimated = estimated if spec.intercept else xp.prepend(False, estimated, axis=1)
    rank, df_residual, (m, q, _) = fits.rank, fits.df_residual, root.shape
    if scheme.has_separate_fits and not scheme.has_own_rows:
        rank, df_residual = rank[0], df_residual[0]
    if scheme.family.has_dispersion and estimate.penalty is None:
        dispersion = fits.variance * coordinates.weight_unit * unit**2
        df_test = df_residual if clusters is None else num_clusters - 1
    else:
        dispersion, df_test = one, xp.constant(xp.inf, nobs)[()]
    spread = Spread(
        estimate=_contrasts(estimate.params, spec),
        nobs=nobs,
        rank=rank,
        df_residual=df_residual,
        df_test=df_test,
        dispersion=dispersion,
        num_clusters=num_clusters,
        estimated=estimated if m == len(estimated) else estimated.repeat(m, 0),
        centre=xp.zeros(q - 1, root) if coordinates.centre is None else coordinates.centre,
        root=root,
        bread=bread,
    )
    spread = grouped.with_cuts(spread, family) if isinstance(family, Grouped) else spread
    return spread, Obstacles(saturated, unlabelled, fewest)


def _meat_and_missed(
    information: Information,
    clusters: Clusters | None,
    spec: Spec,
    cov: Covariance,
    joint: bool,
    sample: Sample,
) -> tuple[Meat, Any]:
    missed = missed_variance(sample, information, spec, clusters) if cov in UNCORRECTED else 0.0
    return meat_of(sample, information, spec, cov, clusters, joint), missed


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
    coef, intercept = params.coef.astype(spec.dtype), xp.astype(params.intercept, spec.dtype)[()]
    if spec.scheme.is_relative:
        return Params(coef[:, 1:] - coef[:, :1], intercept[1:] - intercept[:1])
    return Params(coef, intercept)
