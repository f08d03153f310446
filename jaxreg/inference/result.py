"""The result of inference: a table of estimates, and their covariance as a square root."""

from dataclasses import dataclass, field
from typing import Literal

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from jaxreg.backend import xp
from jaxreg.errors import InputError
from jaxreg.maths.losses import Params
from jaxreg.models.host import Values, on_host

Covariance = Literal["classical", "HC0", "HC1", "HC2", "HC3", "cluster"]

UNCORRECTED = ("HC0", "HC1", "cluster")
"""The robust covariances that do not allow for leverage."""
# An error is unknown if more than this share of its variance lies in saturated directions.
MAX_SATURATED_SHARE = 0.01


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Inference:
    """Estimates with their errors, tests and intervals: a frozen pytree, made by :func:`infer`.

    :func:`laplace` makes one too, which describes a posterior.

    A model has ``m`` *outcomes*, each with an intercept and ``p`` coefficients: one for a single
    response, one per response for several, K for one-vs-rest, and for softmax and baseline the
    K - 1 contrasts with class 0. Where parameters form one vector, the *flat order* is outcome by
    outcome with the intercept first, so coefficient ``j`` of outcome ``k`` is number
    ``k * (p + 1) + 1 + j``. An aliased coefficient, or an intercept that was not fitted, keeps its
    place with an estimate of 0 and NaN for the rest. An estimate that rests on a single row under
    HC0 or HC1, or on a single cluster, has NaN for the rest too. An ordinal model has one outcome,
    whose cut points all come first.

    Attributes
    ----------
    estimate
        The parameters, as a :class:`Params`. The next six have the same form.
    se
        Their standard errors.
    statistic
        ``estimate / se``.
    p_value
        Two-sided, for the hypothesis that the parameter is 0.
    log_p_value
        Its natural logarithm, which does not underflow.
    conf_low
        The lower end of the confidence interval.
    conf_high
        The upper end.
    level
        The coverage of the intervals.
    nobs
        The total frequency of the rows.
    rank
        How many parameters were estimated per outcome. For baseline, one number for each fit.
    df_residual
        ``nobs`` less the parameters of one fit. For baseline, one for each, on its own rows.
    df_test
        The degrees of freedom of the t tests. Infinite unless the model is linear.
    dispersion
        The residual variance of each linear response, and 1 in other models and a posterior.
    num_clusters
        How many clusters have any weight, or 0 without clustering.
    estimated
        For each outcome's intercept and coefficients, whether it was estimated.
    centre
        A point near the rows of ``X``, or the origin if that serves or there is no intercept.
    root
        ``root @ root.T`` is the covariance when the intercept is replaced by the linear predictor
        at ``centre``. Unlike :attr:`covariance`, this loses nothing on columns far from zero.
    cov
        The kind of covariance. That of :func:`laplace`, an inverse Hessian, counts as classical.
    joint
        Whether the covariance between outcomes is known.
    bread
        For HC0, HC1 and clusters: like ``root`` for the inverse Hessian, and then its part in the
        directions that one row or cluster fits exactly. If there are none, it is zeros or None.
    column_hashes
        The fit's, for :func:`prediction_se` to check a frame against.
    is_relative
        Whether the outcomes are contrasts with class 0.

    Examples
    --------
    >>> import jaxreg
    >>> X, y = [[1.0], [2.0], [3.0], [4.0]], [1.0, 3.0, 2.0, 4.0]
    >>> inference = jaxreg.infer(jaxreg.fit_linear(X, y), X, y)
    >>> inference.covariance.round(4).tolist()
    [[1.35, -0.45], [-0.45, 0.18]]
    """

    estimate: Params
    se: Params
    statistic: Params
    p_value: Params
    log_p_value: Params
    conf_low: Params
    conf_high: Params
    level: Float[Values, "*batch"]
    nobs: Float[Values, "*batch"]
    rank: Float[Values, "..."]
    df_residual: Float[Values, "..."]
    df_test: Float[Values, "*batch"]
    dispersion: Float[Values, "..."]
    num_clusters: Float[Values, "*batch"]
    estimated: Bool[Values, "*batch m q"]
    centre: Float[Values, "*batch p"]
    root: Float[Values, "*batch m q r"]
    cov: Covariance = field(metadata={"static": True})
    joint: bool = field(metadata={"static": True})
    bread: Float[Values, "*batch 2 m q s"] | None = None
    column_hashes: Int[Values, "*batch p"] | None = None
    is_relative: bool = field(default=False, metadata={"static": True})

    @property
    def covariance(self) -> Float[Values, "*batch mq mq"]:
        """The covariance of all the parameters, in the flat order. NaN where it is unknown."""
        return _covariance(self.root, self.centre, self.estimated, self.joint, self.bread)

    def draw(self, key: PRNGKeyArray) -> Params:
        """Parameters from the normal distribution about ``estimate`` with this covariance.

        They have the fit's shapes, ready for :func:`predict`: softmax and baseline get zeros for
        class 0. For many draws, ``vmap`` over keys. Aliased coefficients stay 0, and outcomes whose
        covariance with each other is unknown are drawn independently.
        """
        if self.root.ndim != 3:
            raise InputError("This is a batch of results: map over it with jax.vmap.")
        m, _, r = self.root.shape
        dtype = jax.dtypes.canonicalize_dtype(self.root.dtype)
        try:
            noise = jax.random.normal(key, (1 if self.joint else m, 1, r), dtype)
        except (TypeError, ValueError) as error:
            raise InputError(
                "key must be one random key, such as jax.random.key(0). For many, use jax.vmap."
            ) from error
        return _drawn(self, noise)


def uncentred(
    root: Float[Values, "*batch m q r"], centre: Float[Values, "*batch p"]
) -> Float[Values, "*batch m q r"]:
    """Move the intercept's row of a covariance's root from ``centre`` back to the origin."""
    if not (xp.is_jax(centre) or np.count_nonzero(centre)):
        return root
    intercept = root[..., :1, :] - centre[..., None, None, :] @ root[..., 1:, :]
    return xp.concatenate([intercept, root[..., 1:, :]], axis=-2)


def norm(x: Float[Values, "... r"]) -> Float[Values, "..."]:
    """Scaled, so that a length whose square would overflow or underflow survives."""
    largest = xp.maximum(abs(x).max(-1), np.finfo(x.dtype).tiny)
    return largest * xp.sqrt(((x / largest[..., None]) ** 2).sum(-1))


def is_saturated(bread: Float[Values, "2 ... s"]) -> Bool[Values, "..."]:
    """Whether these combinations of the rows of `Inference.bread` rest on one row or cluster."""
    return norm(bread[1]) > MAX_SATURATED_SHARE**0.5 * norm(bread[0])


def has_error(estimated: Values, centre: Values, bread: Values) -> Bool[Values, "*batch m q"]:
    if bread is None:
        return estimated
    return estimated & ~is_saturated(uncentred(xp.moveaxis(bread, -4, 0), centre))


def stacked(params: Params) -> Float[Values, "m q"]:
    """One row for each outcome, with the intercept first."""
    rows = xp.concatenate([params.intercept.reshape(-1, *params.coef.shape[1:]), params.coef])
    return rows.reshape(len(rows), -1).T


@on_host
def _covariance(
    root: Values, centre: Values, estimated: Values, joint: Values, bread: Values
) -> Values:
    estimated = has_error(estimated, centre, bread)
    *batch, m, q, r = root.shape
    root, estimated = (
        uncentred(root, centre).reshape(*batch, m * q, r),
        estimated.reshape(*batch, -1),
    )
    outcome = np.arange(m * q) // q
    known = (outcome[:, None] == outcome) | (joint != 0)
    return xp.where(known & estimated[..., None] & estimated[..., None, :], root @ root.mT, xp.nan)


@on_host
def _drawn(result: Inference, noise: Values) -> Params:
    (coef, intercept), estimated = result.estimate, result.estimated
    shift = (uncentred(result.root, result.centre) * noise).sum(2)
    shift = xp.where(estimated & ~has_error(estimated, result.centre, result.bread), xp.nan, shift)
    shift = shift.T.reshape(-1, *coef.shape[1:])
    first = len(shift) - len(coef)
    coef, intercept = coef + shift[first:], intercept + shift[:first].reshape(intercept.shape)
    if result.is_relative:
        return Params(xp.prepend(0, coef, axis=1), xp.prepend(0, intercept))
    return Params(coef, intercept)
