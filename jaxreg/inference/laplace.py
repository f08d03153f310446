"""The Laplace approximation to the posterior of a fit with a ridge."""

from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from jaxreg.backend import xp
from jaxreg.design.mesh import gathered
from jaxreg.errors import InputError
from jaxreg.inference.call import Given, read, require_room
from jaxreg.inference.infer import check_level
from jaxreg.inference.result import Inference
from jaxreg.inference.table import summarise
from jaxreg.labels import check_per_column, column_names
from jaxreg.maths.losses import Params
from jaxreg.models.arrays import cast
from jaxreg.models.inputs import read_intercept_l2, read_penalty, read_scalar
from jaxreg.models.prior import with_ones
from jaxreg.models.result import Fit
from jaxreg.models.sparse import Matrix
from jaxreg.models.values import require
from jaxreg.precision import run_in

_RULE = "a penalty must be finite and not negative."


def laplace(
    fit: Fit,
    X: Matrix,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    l2: ArrayLike | None = None,
    *,
    intercept_l2: ArrayLike | None = None,
    level: ArrayLike = 0.95,
) -> Inference:
    r"""A normal posterior, whose covariance is the inverse Hessian of the summed, penalised loss.

    .. math:: \Sigma^{-1} = \sum_i w_i D_i \tilde x_i \tilde x_i^\top + \lambda \sum_i w_i

    As ``l2`` is on the *mean* loss, each coefficient's prior variance is ``1 / (l2 * n)``, where
    ``n`` is the total weight. The intercept's prior is flat, unless ``intercept_l2`` sets it
    likewise. The loss is taken as a negative log-likelihood as it stands, so a linear model's
    noise has variance 1. For another variance, give both calls ``weights`` of its reciprocal.

    It runs, and has derivatives, as :func:`infer` does, with the same limit of 4,096 parameters.

    Parameters
    ----------
    fit
        One fit, with no ``l1`` and no ``firth``. For a batch, use ``jax.vmap``.
    X, y, weights, offset, l2, intercept_l2
        What the fit was made with. ``X`` may be sparse.
    level
        The posterior probability of each interval.

    Returns
    -------
    :class:`Inference`
        For :func:`prediction_se`, :func:`contrast_se` and :meth:`Inference.draw`. ``se`` holds
        posterior standard deviations, and ``p_value`` is twice the posterior probability of the
        other sign. Softmax has contrasts with class 0, as a shift of all its logits is free.

    Raises
    ------
    InputError
        If the fit failed, or was not made from these data with this ``l2``, as its gradient and
        its ``loss`` show. A trace gives NaN instead.

    Examples
    --------
    >>> import jaxreg
    >>> X, y = [[1.0], [2.0], [2.0]], [1.0, 3.0, 2.0]
    >>> fit = jaxreg.fit_linear(X, y, l2=1 / 3, intercept=False)
    >>> posterior = jaxreg.laplace(fit, X, y, l2=1 / 3)
    >>> (posterior.se.coef**-2).round(6).tolist()  # 1 + 4 + 4 from the rows, and 3 * l2
    [10.0]
    """
    level, names = read_scalar("level", level), column_names(X)
    check_per_column(names, l2=l2)
    given = read(fit, X, y, weights, offset, None, level, l2, intercept_l2)
    if fit.firth:
        raise InputError("A Firth fit has no Laplace approximation here. Use infer.")
    check_level(level)
    # This model has the curvature of the loss itself, and not its expectation.
    spec = given.spec._replace(model=fit.model)
    ridge = read_penalty("l2", 0.0 if l2 is None else l2, given.sample.X.shape[1])
    given = given._replace(spec=spec, l2=cast("l2", ridge, spec.dtype, spec.at_once))
    require_room(given)
    if (own := read_intercept_l2(intercept_l2, spec.intercept)) is not None:
        given = _with_column_of_ones(given, cast("intercept_l2", own, spec.dtype, spec.at_once))
    if not given.traced:
        _check_ridge(fit, np.asarray(given.l2), given.sample.weights)
    result = summarise(given, None, level, "classical", len(spec.scheme.fit_numbers) == 1)[0]
    return result if own is None else _with_first_as_intercept(result)


def _with_column_of_ones(given: Given, intercept_l2: Any) -> Given:
    """As in the fit, a penalised intercept is the coefficient of one more column."""
    fit, sample, spec, *_ = given
    if not given.traced:
        is_amount = 0 <= float(intercept_l2) < np.inf
        require("intercept_l2", np.asarray(intercept_l2), is_amount, _RULE)

    def widened() -> tuple[Any, ...]:
        coef, l2 = xp.concatenate([fit.intercept[None], fit.coef]), given.l2.astype(spec.dtype)
        first, l2 = intercept_l2.astype(spec.dtype)[None], xp.broadcast_to(l2, len(fit.coef))
        params, aliased = Params(coef, xp.zeros_like(coef[0])), xp.prepend(False, fit.aliased)
        return with_ones(sample.X), params, aliased, xp.concatenate([first, l2])

    X, params, aliased, l2 = run_in(spec.dtype, widened)
    fit, spec = replace(fit, params=params, aliased=aliased), spec._replace(intercept=False)
    return given._replace(fit=fit, sample=sample._replace(X=X), spec=spec, l2=l2)


def _with_first_as_intercept(result: Inference) -> Inference:
    tables: Any = {
        name: Params(table.coef[1:], table.coef[0])
        for name, table in vars(result).items()
        if isinstance(table, Params)
    }
    estimated, root = result.estimated[:, 1:], result.root[:, 1:]
    return replace(result, **tables, estimated=estimated, centre=result.centre[1:], root=root)


def _check_ridge(fit: Fit, l2: Any, weights: Any) -> None:
    require("l2", l2, np.isfinite(l2) & (l2 >= 0), _RULE)
    if weights is not None and not gathered(weights).any():
        raise InputError(
            "All weights are 0. As l2 is on the mean loss, the prior's precision is l2 times the "
            "total weight, and so it has no covariance here. If you set l2 = precision / n, the "
            "prior's variance is 1 / precision."
        )
    if fit.penalised and not l2.any():
        raise InputError(
            "The fit is penalised, so pass the l2 that it was made with, and any intercept_l2. A "
            "fit with l1 has no Laplace approximation, as its penalty has a kink at 0."
        )
    if l2.any() and not fit.penalised:
        raise InputError("l2 is positive, but the fit was made without a penalty.")
