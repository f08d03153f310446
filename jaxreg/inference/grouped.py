"""What inference does otherwise for a family whose observations are groups of rows."""

from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Array

from jaxreg.backend import xp
from jaxreg.design.block import Block
from jaxreg.design.grouped import Curved
from jaxreg.inference.clusters import Clusters
from jaxreg.inference.information import Estimate, Information
from jaxreg.inference.result import Covariance, Inference, uncentred
from jaxreg.inference.sample import Coordinates, Sample, standardised
from jaxreg.inference.sandwich import Meat, meat_of
from jaxreg.inference.saturation import missed_among
from jaxreg.maths.families import Grouped
from jaxreg.maths.losses import Params
from jaxreg.models.program import Spec


def in_long_rows(estimate: Estimate, sample: Sample, family: Grouped) -> tuple[Estimate, Sample]:
    """With a row for each logit. A group's frequency stays whole, on its first row."""
    X, y, offset = family.long_rows(sample.X, sample.y, sample.offset, sample.weights)
    ones = xp.ones(family.count(len(sample.y)), y)
    weights = ones if sample.weights is None else sample.weights
    copies = (weights > 0).astype(y.dtype) if sample.frequencies is None else sample.frequencies

    def on_first(run: Any, copies: Array) -> Array:
        return xp.where(xp.arange(run.size, copies)[None] == 0, copies, 0).ravel()

    copies = family.by_run(on_first, family.repeated(copies))
    estimate = estimate._replace(
        params=family.as_long_params(estimate.params),
        aliased=family.per_long_column(estimate.aliased),
    )
    return estimate, type(sample)(X, y, family.shared_out(weights), offset, copies)


def of_groups(sample: Sample, family: Grouped) -> Sample:
    """A row for each group, with its weight and its frequency, and no columns."""
    per_row: Any = sample.weights, sample.frequencies
    weights, copies = family.by_run(lambda run, w, f: (run.size * w[:, 0], f[:, 0]), *per_row)
    return type(sample)(
        xp.zeros((len(weights), 0), weights), xp.ones_like(weights), weights, None, copies
    )


def meat_and_missed(
    information: Information,
    clusters: Clusters | None,
    spec: Spec,
    cov: Covariance,
    joint: bool,
    sample: Sample,
) -> tuple[Meat, Any]:
    """Both are those of a linear model: one on the groups' scores, and one on the curved rows."""
    family, (coordinates, fit, *_) = spec.family, information
    assert isinstance(family, Grouped)
    block, groups = standardised(sample, coordinates, spec).whole(), of_groups(sample, family)
    slopes = family.loss_and_gradient(block.transposed_logits(fit.theta), block.y)[1]
    scores = family.by_run(lambda _, terms: terms.mean(1), block.Z * slopes.T)

    linear, one = spec._replace(model="linear", intercept=False), xp.ones((), scores)
    plain = information._replace(
        coordinates=Coordinates(None, None, None, one, coordinates.weight_unit),
        fits=fit._replace(theta=xp.zeros_like(fit.theta)),
    )
    meat = meat_of(groups._replace(X=scores), plain, linear, cov, clusters, joint)

    block, theta, plain = xp.stop_gradient((block, fit.theta, plain))
    curved = Curved(block, family, theta).of(Block(*block))
    Z, y, weights = (xp.concatenate([part[i] for part in curved]) for i in range(3))
    codes = xp.arange(len(scores), scores, np.int32) if clusters is None else clusters.codes()
    times = [len(c.y) // len(w) for c, w in zip(curved, family.split(block.y), strict=True)]
    plain = plain._replace(coordinates=plain.coordinates._replace(weight_unit=one))
    rows, codes = Sample(Z, y, weights, None, None), family.repeated(xp.asarray(codes), times)
    return meat, missed_among(linear, (), len(Z), rows, plain, codes)[0]


def with_cuts(spread: Any, family: Grouped) -> Any:
    """A `Spread` of the cut points, the first of which still stands as the intercept."""
    if not family.num_cuts:
        return spread

    def of_cuts(root: Array) -> Array:
        rows = xp.moveaxis(uncentred(root, spread.centre), -2, 0)
        return xp.moveaxis(family.to_user(rows), 0, -2)

    coef, intercept = spread.estimate
    flat = family.to_user(xp.concatenate([intercept[None], coef]))
    return spread._replace(
        estimate=Params(flat[1:], flat[0]),
        centre=xp.zeros_like(spread.centre),
        root=of_cuts(spread.root),
        bread=None if spread.bread is None else of_cuts(spread.bread),
    )


def by_cut(root: Array, cuts: int) -> Array:
    """An ordinal model's root, as that of an outcome for each cut: the log-odds of lying above."""
    slopes = xp.repeat(root[..., cuts:, :], cuts, axis=-3)
    return xp.concatenate([-root[..., 0, :cuts, None, :], slopes], axis=-2)


def cuts_as_intercepts(inference: Inference, cuts: int) -> Inference:
    """The same tables, in the shapes of the fit's own parameters."""
    tables: dict[str, Any] = {
        name: Params(x.coef[cuts - 1 :], xp.concatenate([x.intercept[None], x.coef[: cuts - 1]]))
        for name, x in vars(inference).items()
        if isinstance(x, Params)
    }
    return replace(inference, **tables)
