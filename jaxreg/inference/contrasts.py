"""Combinations of the parameters: their standard errors, and joint tests of them."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxreg.backend import xp
from jaxreg.backend.linalg import qr_triangle
from jaxreg.distributions.functions import f_logsf
from jaxreg.errors import InputError
from jaxreg.inference.factors import gram_root, whitened
from jaxreg.inference.grouped import by_cut
from jaxreg.inference.result import MAX_SATURATED_SHARE, Inference, is_saturated, stacked
from jaxreg.labels import check_columns
from jaxreg.models.arrays import as_numbers
from jaxreg.models.host import Values, nan_unless, on_host

_ROWS_PER_BLOCK = 4096


class WaldTest(NamedTuple):
    """A joint test.

    Attributes
    ----------
    statistic
        F for a linear model, and otherwise chi-squared.
    df
        How many restrictions were tested.
    df_denominator
        F's second degrees of freedom. Infinite for chi-squared.
    p_value
        The chance of so large a statistic if the restrictions hold.
    log_p_value
        Its natural logarithm, which does not underflow.

    Examples
    --------
    >>> import jaxreg
    >>> X, y = [[1.0], [2.0], [3.0], [4.0]], [1.0, 3.0, 2.0, 4.0]
    >>> test = jaxreg.wald_test(jaxreg.infer(jaxreg.fit_linear(X, y), X, y), [True, True])
    >>> float(test.df), float(test.df_denominator)
    (2.0, 2.0)
    """

    statistic: Float[Values, "*batch"]
    df: Float[Values, "*batch"]
    df_denominator: Float[Values, "*batch"]
    p_value: Float[Values, "*batch"]
    log_p_value: Float[Values, "*batch"]


def prediction_se(inference: Inference, X: Values) -> Float[Values, "..."]:
    """The standard error of the linear predictor at each row of ``X``.

    That is the mean response of a linear model, and the log-odds of a logistic one. ``X`` is dense:
    one row, or rows along any leading axes. The result keeps those, and adds one for several
    outcomes, or for an ordinal model's log-odds at each cut point. A row that holds NaN gives NaN,
    as does one whose robust error would rest on a single row or cluster.

    Examples
    --------
    >>> import jaxreg
    >>> X, y = [[1.0], [2.0], [3.0], [4.0]], [1.0, 3.0, 2.0, 4.0]
    >>> inference = jaxreg.infer(jaxreg.fit_linear(X, y), X, y)
    >>> jaxreg.prediction_se(inference, [[2.5], [10.0]]).round(4).tolist()
    [0.4743, 3.2171]
    """
    # A pandas row has its columns' names in its index.
    check_columns(inference, X.to_frame().T if hasattr(X, "iloc") and X.ndim == 1 else X)
    return _prediction_se(inference, as_numbers("X", X))


@on_host
def _prediction_se(inference: Inference, X: Values) -> Float[Values, "..."]:
    _, q = _outcomes_and_parameters(inference)
    root, bread, centre = inference.root, inference.bread, inference.centre
    if inference.estimate.intercept.ndim == inference.estimate.coef.ndim:
        cuts = len(inference.estimate.intercept)
        root, bread = jax.tree.map(lambda x: by_cut(x, cuts), (root, bread))
        q, centre = q - cuts + 1, centre[cuts - 1 :]
    if X.shape[-1:] != (q - 1,):
        raise InputError(f"X has shape {X.shape}, but needs {q - 1} columns along its last axis.")
    shape = *X.shape[:-1], *inference.estimate.intercept.shape
    X = X.reshape(math.prod(X.shape[:-1]), q - 1)
    if not xp.is_jax(X) and bread is not None and not bread.any():
        bread = None
    if root.shape[2] > q:
        root = gram_root(root.mT).mT

    def errors(rows: Values) -> Values:
        def at_rows(root: Values) -> Values:
            return root[..., :1, :] + (rows - centre) @ root[..., 1:, :]

        spread = at_rows(root)
        se = xp.sqrt(xp.einsum("mnr,mnr->nm", spread, spread, optimize=False))
        return se if bread is None else xp.where(is_saturated(at_rows(bread)).T, xp.nan, se)

    if xp.is_jax(X):
        se = jax.lax.map(errors, X[:, None], batch_size=_ROWS_PER_BLOCK)
    else:
        se = np.concatenate([errors(x) for x in np.array_split(X, 1 + len(X) // _ROWS_PER_BLOCK)])
    return se.reshape(shape)


@on_host
def contrast_se(inference: Inference, contrasts: Values) -> Float[Values, "..."]:
    """The standard error of ``contrasts @ parameters``, in :class:`Inference`'s flat order.

    For a smooth function of the parameters pass its gradient: that is the delta method. Aliased
    coefficients count as the constant 0. A robust error that would rest on a single row or cluster
    is NaN.

    Examples
    --------
    >>> import jaxreg
    >>> X, y = [[1.0], [2.0], [3.0], [4.0]], [1.0, 3.0, 2.0, 4.0]
    >>> inference = jaxreg.infer(jaxreg.fit_linear(X, y), X, y)
    >>> round(float(jaxreg.contrast_se(inference, [0, 3])), 4)  # the rise over three units
    1.2728
    """
    contrasts = _by_outcome(inference, "contrasts", contrasts)
    known = _covariance_is_known(
        inference, (contrasts != 0).any(-1) & xp.isfinite(contrasts).all(-1)
    )
    se = xp.norm(_spread(inference, contrasts), axis=-1) * known
    if inference.bread is None:
        return se
    return xp.where(is_saturated(_bread(inference, contrasts)), xp.nan, se)


@on_host
def wald_test(inference: Inference, restrictions: Values, value: Values = 0.0) -> WaldTest:
    """Test several restrictions on the parameters at once.

    Parameters
    ----------
    inference
        From :func:`infer`, whose kind of covariance the test uses.
    restrictions
        A matrix ``R`` with one row for each restriction, to test ``R @ parameters == value``. Or a
        Boolean vector that picks parameters, among which aliased ones are skipped. Both follow
        :class:`Inference`'s flat order.
    value
        One number, or one for each row of the matrix or entry of the vector.

    Returns
    -------
    :class:`WaldTest`
        NaN if the restrictions' covariance is singular: when there are none, when one follows from
        the others, or when they are as many as the clusters. Also if a robust covariance would
        rest on a single row or cluster for any combination of them.

    Examples
    --------
    >>> import jaxreg
    >>> X, y = [[1.0], [2.0], [3.0], [4.0]], [1.0, 3.0, 2.0, 4.0]
    >>> inference = jaxreg.infer(jaxreg.fit_linear(X, y), X, y)
    >>> test = jaxreg.wald_test(inference, [[1, 0], [0, 1]], value=[0, 1])  # is the line y = x?
    >>> round(float(test.statistic), 4), round(float(test.p_value), 4)
    (0.1111, 0.9)
    """
    matrix, value, tested = _restrictions(inference, restrictions, value)
    gap = (matrix * stacked(inference.estimate)).sum((1, 2)) - value
    eps = _rounding(inference.root)
    distance = _squared_distance(gap, _spread(inference, matrix), tested, eps)
    if inference.bread is not None:
        whole, saturated = _bread(inference, matrix)
        share = _squared_distance(saturated, whole, tested, eps)
        distance = xp.where(share > MAX_SATURATED_SHARE, xp.nan, distance)

    df = tested.sum().astype(gap.dtype)
    enough_clusters = (inference.num_clusters == 0) | (df < inference.num_clusters)
    distance = xp.where((df > 0) & enough_clusters, distance, xp.nan)
    distance = distance * _covariance_is_known(inference, (matrix != 0).any((0, 2)))
    log_p = f_logsf(distance / df, df, inference.df_test)
    statistic = xp.where(inference.df_test == xp.inf, distance, distance / df)
    return WaldTest(statistic, df, inference.df_test, xp.exp(log_p), log_p)


def _restrictions(inference: Inference, given: Values, value: Values) -> tuple[Values, ...]:
    """The matrix and the values, and which rows count: under a trace none can be dropped."""
    is_mask = given.dtype == bool and given.ndim == 1
    matrix = _by_outcome(inference, "restrictions", xp.diag(given) if is_mask else given)
    matrix = matrix.reshape(-1, *matrix.shape[-2:])
    if given.ndim > 2 or value.shape not in ((), matrix.shape[:1]):
        raise InputError(
            f"restrictions has shape {given.shape} and value {value.shape}, but they must be "
            "a matrix and one number for each of its rows."
        )
    value = xp.broadcast_to(value, matrix.shape[:1])
    if is_mask:
        matrix = matrix * inference.estimated.astype(matrix.dtype)
        tested = matrix.any((1, 2))
        keep = slice(None) if xp.is_jax(tested) else tested
        return matrix[keep], xp.where(tested, value, 0)[keep], tested[keep]
    testable = nan_unless(
        ((matrix == 0) | inference.estimated).all(),
        lambda: "restrictions involve an aliased coefficient, or an intercept that was not fitted.",
    )
    return matrix, value * testable, xp.ones(len(matrix), matrix, bool)


def _rounding(x: Values) -> Float[Values, ""]:
    """The precision that `x` was computed in, though it may since have been widened."""
    is_single = (x.astype(np.float32).astype(x.dtype) == x).all()
    return xp.where(is_single, float(np.finfo(np.float32).eps), float(np.finfo(np.float64).eps))


def _squared_distance(
    gap: Values, spread: Float[Values, "s r"], tested: Values, eps: Values
) -> Values:
    """gap' (spread spread')⁻¹ gap, without forming the product. Its trace, for a matrix."""
    # A row that is not tested gets a direction of its own, in which its gap is 0.
    spread = xp.concatenate([spread, xp.diag(~tested).astype(gap.dtype)], axis=1)
    size = xp.norm(spread, axis=1)
    spread = spread / size[:, None]
    triangle = qr_triangle(xp.stop_gradient(spread).T)
    regular = (abs(xp.diagonal(triangle)) > eps ** (2 / 3)).all()
    triangle = xp.where(regular, triangle, xp.eye(len(gap), gap))
    white = whitened((gap if gap.ndim > 1 else gap[:, None]) / size[:, None], spread, triangle)
    return xp.where(regular, (white**2).sum(), xp.nan)


def _spread(
    inference: Inference, contrasts: Float[Values, "... m q"], root: Values = None
) -> Float[Values, "... r"]:
    """A square root of the contrasts' covariance, or their product with another such `root`."""
    centred = contrasts - contrasts[..., :1] * xp.prepend(0, inference.centre)
    return xp.tensordot(centred, inference.root if root is None else root, axes=2)


def _bread(inference: Inference, contrasts: Float[Values, "... m q"]) -> Float[Values, "2 ... s"]:
    parts: Values = inference.bread
    return xp.stack([_spread(inference, contrasts, part) for part in parts])


def _by_outcome(inference: Inference, name: str, flat: Values) -> Float[Values, "... m q"]:
    m, q = _outcomes_and_parameters(inference)
    if flat.shape[-1:] != (m * q,):
        raise InputError(
            f"{name} needs {m * q} columns, the intercept and {q - 1} coefficients "
            f"for each of {m} outcomes, but has shape {flat.shape}."
        )
    return flat.astype(inference.root.dtype).reshape(*flat.shape[:-1], m, q)


def _outcomes_and_parameters(inference: Inference) -> tuple[int, int]:
    if inference.root.ndim != 3:
        raise InputError("inference is a batch of results: map over it with jax.vmap.")
    m, q, _ = inference.root.shape
    return m, q


def _covariance_is_known(inference: Inference, involved: Values) -> Values:
    return nan_unless(
        (involved.sum(-1) <= 1) | inference.joint,
        lambda: (
            "These outcomes were fitted separately, so the covariance between them is unknown. "
            "Call infer with joint=True and a robust cov, such as 'HC0'."
        ),
    )
