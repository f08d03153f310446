"""A fit by outcome, as the tables show it: its estimates, logits, means and their slopes.

An outcome is the response, or a class against the reference or against all the others. Rows come
last, which makes sums over classes fast. A complex step can pass through.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Inexact

from jaxreg.formula.schemes import Cumulative
from jaxreg.inference.result import stacked
from jaxreg.maths.losses import Params
from jaxreg.models.result import Fit, scheme_of
from jaxreg.models.schemes import Scheme, is_grouped

COMPLEX_STEP = 1e-40
# A central difference over this change of a logit is good to about ten digits.
_REAL_STEP = 1e-5
_LEAST_GAP = 1e-8


def by_outcome(fit: Fit, by_class: np.ndarray) -> np.ndarray:
    is_relative = not is_grouped(fit.model) and scheme_of(fit).is_relative
    return by_class[1:] - by_class[0] if is_relative else by_class


def _has_cuts(fit: Fit) -> bool:
    return fit.intercept.ndim == fit.coef.ndim


def num_intercepts(fit: Fit) -> int:
    """How many of an outcome's parameters come before its slopes."""
    return len(fit.intercept) if _has_cuts(fit) else 1


def estimates(fit: Fit) -> Float[np.ndarray, "m p1"]:
    """A row for each outcome: its intercept or cut points, then its coefficients."""
    return by_outcome(fit, stacked(fit.params))


def moved(fit: Fit, step: Float[np.ndarray, " q"]) -> Fit:
    """The fit with a step, in the flat order, added to its `estimates`. Cut points do not cross."""
    theta, first = stacked(fit.params).copy(), num_intercepts(fit)
    step = step.reshape(-1, theta.shape[1])
    theta[-len(step) :] += step
    gaps = _LEAST_GAP * np.arange(first)
    intercept = np.maximum.accumulate(theta[:, :first] - gaps, axis=1) + gaps
    coef = theta[:, first:].T.reshape(fit.coef.shape)
    return replace(fit, params=Params(coef, intercept.reshape(fit.intercept.shape)))


def dropped(fit: Fit) -> Bool[np.ndarray, "m p"]:
    """Each outcome's aliased columns. They may differ if each fit has rows of its own."""
    return np.asarray((estimates(fit)[:, num_intercepts(fit) :] == 0) & np.asarray(fit.aliased))


def logits(
    fit: Fit, X: Inexact[np.ndarray, "n p"], offset: Inexact[np.ndarray, "n ..."] | None
) -> Inexact[np.ndarray, "m n"]:
    theta = estimates(fit)
    constants = -np.asarray(fit.intercept)[:, None] if _has_cuts(fit) else theta[:, :1]
    z = np.ascontiguousarray(theta[:, num_intercepts(fit) :]) @ X.T + constants
    return np.asarray(z if offset is None else z + by_outcome(fit, np.atleast_2d(offset.T)))


def in_parameters(
    fit: Fit, gradient: Inexact[np.ndarray, "... m p1"]
) -> Inexact[np.ndarray, "... q"]:
    """From a gradient in each logit's own intercept and slopes, to one in the flat order."""
    if not _has_cuts(fit):
        return gradient.reshape(*gradient.shape[:-2], -1)
    return np.concatenate([-gradient[..., 0], gradient[..., 1:].sum(axis=-2)], axis=-1)


def means(scheme: Scheme, z: Inexact[np.ndarray, "m n"]) -> Inexact[np.ndarray, "K n"]:
    """The expected response, or in a multiclass model each class's probability."""
    return np.asarray(scheme.mean(_by_class(scheme, z))).T


def predictions(scheme: Scheme, z: Float[np.ndarray, "m n"]) -> Float[np.ndarray, "n ..."]:
    """Values, or a probability for each class, even of two."""
    mean = means(scheme, z)
    if scheme.is_multiclass or not scheme.num_classes:
        return mean.T if scheme.is_multiclass else mean[0]
    # 1 - p would round a small chance of the first class to 0.
    return np.array([np.exp(-losses(scheme, z, np.zeros(1))), mean[0]]).T


def losses(scheme: Scheme, z: Float[np.ndarray, "m n"], y: Any) -> Float[np.ndarray, " n"]:
    """Each row's loss. For a class, that is minus its log-probability."""
    return np.asarray(scheme.responses.row_losses(scheme.joint_logits(_by_class(scheme, z)).T, y))


def pearson(scheme: Scheme, z: Float[np.ndarray, "1 n"], y: Any) -> Float[np.ndarray, " n"]:
    """Each squared residual over its variance. The slope of the link cancels from this ratio."""
    family, logits = scheme.family.for_inference(), _by_class(scheme, z)
    slope, information = family.gradient(logits, y)[:, 0], family.curvature(logits, y)[:, 0]
    with np.errstate(all="ignore"):
        return np.where(slope == 0, 0, slope**2 / information)


def mean_slopes(scheme: Scheme, z: Inexact[np.ndarray, "m n"]) -> Inexact[np.ndarray, "K m n"]:
    """The derivative of each of the `means` with respect to each logit."""
    if not scheme.is_multiclass:
        return _slope(scheme.mean, z.T).T[None]
    # The gradient of softmax's loss is its mean less y, so they have one derivative.
    y: Any = np.zeros(z.shape[1])
    slopes = scheme.responses.hessians(scheme.joint_logits(_by_class(scheme, z)), y)
    return _through_joint_logits(scheme, z, np.asarray(slopes).transpose(1, 2, 0))


def log_odds(
    scheme: Scheme, z: Float[np.ndarray, "m n"]
) -> tuple[Float[np.ndarray, "K n"], Float[np.ndarray, "K m n"]]:
    """Each of several classes' log-odds against the others, and its derivative in each logit."""
    joint = np.asarray(scheme.joint_logits(_by_class(scheme, z))).T
    same = np.eye(len(joint))[:, :, None]
    others = np.where(same, -np.inf, joint[None])
    rest = np.logaddexp.reduce(others, axis=1)
    return joint - rest, _through_joint_logits(scheme, z, same - np.exp(others - rest[:, None]))


def _by_class(scheme: Scheme, z: Inexact[np.ndarray, "m n"]) -> Any:
    """The logits as a scheme takes them, with a row of the data in each row."""
    return (np.vstack([np.zeros_like(z[0]), z]) if scheme.is_relative else z).T


def _through_joint_logits(scheme: Scheme, z: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """From derivatives in the logits that softmax takes to derivatives in the outcomes'."""
    if isinstance(scheme, Cumulative):
        return np.asarray(np.einsum("kjn,jmn->kmn", slopes, scheme.log_slopes(z)))
    return np.asarray(slopes[:, -len(z) :] * _slope(scheme.joint_logits, z.T).T)


def _slope(elementwise: Callable[[Any], Any], z: np.ndarray) -> np.ndarray:
    """A function's derivative. A complex step in `z` needs the second one too."""
    if not np.iscomplexobj(z):
        return np.asarray(elementwise(z + COMPLEX_STEP * 1j).imag / COMPLEX_STEP)
    below, at, above = (_slope(elementwise, z.real + k * _REAL_STEP) for k in (-1, 0, 1))
    return np.asarray(at + 1j * z.imag * (above - below) / (2 * _REAL_STEP))
