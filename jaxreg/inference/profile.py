"""Intervals and tests from the likelihood itself, by refitting under restrictions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxreg.backend import xp
from jaxreg.backend.control import vmap, when
from jaxreg.backend.linalg import cholesky_inverse, one_at_a_time
from jaxreg.backend.xp import matmul
from jaxreg.design.block import Block, Rows
from jaxreg.distributions.functions import chi2_isf, chi2_logsf
from jaxreg.errors import ConvergenceError, InputError
from jaxreg.inference.call import Given, needing_proportions, read, run
from jaxreg.inference.hessian import hessian_of
from jaxreg.inference.infer import infer
from jaxreg.inference.information import Estimate, Fits, Information
from jaxreg.inference.result import Inference, norm, stacked, uncentred
from jaxreg.inference.sample import Sample, own_rows, standardised
from jaxreg.inference.spread import spread_of
from jaxreg.maths.families import Family
from jaxreg.maths.losses import Params
from jaxreg.models.program import Spec
from jaxreg.models.result import Fit, scheme_of
from jaxreg.models.schemes import is_grouped
from jaxreg.models.sparse import Matrix
from jaxreg.precision import epsilon
from jaxreg.solvers.restricted import Local, Surface, distance_to, least_loss, minimise


def profile_likelihood(
    fit: Fit,
    X: Matrix,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    *,
    var_weights: ArrayLike | None = None,
    level: ArrayLike = 0.95,
    available: ArrayLike | None = None,
    check: bool = True,
) -> Inference:
    """:func:`infer`, with profile-likelihood intervals and likelihood-ratio tests.

    An interval holds the values at which fixing the parameter, and refitting the others, lowers the
    log-likelihood by less than half a quantile of chi-squared. ``statistic`` is the signed root of
    twice the fall at 0. A Firth fit uses its penalised likelihood, and each of several separate
    fits its own. For least squares the result is just that of :func:`infer`.

    The arguments are those of :func:`infer`, and the errors and covariance are the classical ones.
    The refits are one batch, and cost about ten Newton steps for each parameter. It works under
    ``jit`` and ``vmap``, but has no derivative.

    Raises
    ------
    ConvergenceError
        If a refit fails. With ``check=False``, or under a trace, the figures that need it are NaN.

    Examples
    --------
    >>> import jaxreg
    >>> X, y = [[0.0]] * 6 + [[1.0]] * 6, [0, 0, 0, 0, 1, 1] + [1] * 6
    >>> fit = jaxreg.fit_logistic(X, y, firth=True)
    >>> for table in jaxreg.infer(fit, X, y), jaxreg.profile_likelihood(fit, X, y):
    ...     print(f"{table.conf_low.coef[0]:.2f} to {table.conf_high.coef[0]:.2f}")
    -0.37 to 6.68
    0.46 to 8.18
    """
    options: Any = {"var_weights": var_weights, "level": level, "available": available}
    inference = infer(fit, X, y, weights, offset, **options)
    if not is_grouped(fit.model) and scheme_of(fit).family.has_dispersion:
        return inference
    arguments: Any = _constant((fit, X, y, weights, offset, var_weights, inference.level))
    given = needing_proportions(read(*arguments, takes_groups=True, available=available))
    level = arguments[-1] if given.traced else np.asarray(arguments[-1], np.float64)
    target = xp.astype(chi2_isf(1 - level, 1) ** 0.5, given.spec.dtype)
    table = run(_profile, given, target, family=_family(given))
    if check and not given.traced and np.isnan(np.asarray(table))[:, inference.estimated].any():
        cure = " Work in float64." * (given.spec.dtype != np.float64)
        raise ConvergenceError(f"The likelihood could not be profiled for every parameter.{cure}")
    return with_profile(inference, table, given.spec.returned)


def with_profile(
    inference: Inference, table: Float[Array, "3 m q"], finish: Callable[[Any], Any] = lambda x: x
) -> Inference:
    """The same errors, with these signed roots of likelihood ratios, and lower and upper ends."""
    coef, intercept = inference.se
    statistic, low, high = table.mT.reshape(3, -1, *coef.shape[1:])
    first = len(low) - len(coef)
    log_p = xp.astype(chi2_logsf(statistic**2, 1), statistic.dtype)
    columns = {"statistic": statistic, "p_value": xp.exp(log_p), "log_p_value": log_p}
    columns |= {"conf_low": low, "conf_high": high}
    tables = {
        k: Params(x[first:], x[:first] if intercept.ndim == coef.ndim else x[0])
        for k, x in columns.items()
    }
    return replace(inference, **finish(tables))


def likelihood_ratios(
    fit: Fit, matrices: Sequence[Float[np.ndarray, "s mq"]], value: Any = 0, **data: Any
) -> Float[np.ndarray, " tests"]:
    """Twice the log-likelihood that is lost if each matrix times the parameters must be `value`.

    The matrices have independent rows, in the flat order. The fit is of NumPy arrays, and has one
    likelihood with no dispersion.
    """
    given = read(fit, **data, takes_groups=True)
    return np.asarray(run(_ratios, given, matrices, family=_family(given), value=value))


def profile_equations(
    fit: Fit,
    matrix: Float[np.ndarray, "s q"],
    value: Float[np.ndarray, " s"],
    level: float,
    **data: Any,
) -> Float[np.ndarray, "3 s"]:
    """The signed root, and the interval's ends, for each entry of `matrix @ parameters - value`.

    The fit is as in :func:`likelihood_ratios`, with one outcome.
    """
    given, target = read(fit, **data, takes_groups=True), np.sqrt(chi2_isf(1 - level, 1))
    table = run(_profile, given, target, family=_family(given), equations=(matrix, value))
    return np.asarray(table)[:, 0]


def _family(given: Given) -> Family:
    """With the observed curvature, which Newton's steps need, and not the expected."""
    return given.spec.family if given.spec.family.is_grouped else scheme_of(given.fit).family


def _constant[T](arrays: T) -> T:
    """A search's derivative would be that of its steps, and not of its answer."""
    return jax.tree.map(lambda x: _underived(x) if isinstance(x, jax.core.Tracer) else x, arrays)  # type: ignore[no-any-return]


@jax.custom_jvp
def _underived(x: Array) -> Array:
    return x


@_underived.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise InputError("profile_likelihood has no derivative. Use infer, or jax.lax.stop_gradient.")


def _parameters(*measured: Any, spec: Spec) -> tuple[Float[Array, "m q"], Float[Array, "m q r"]]:
    """The estimates, and how they move with the coordinates of `_surface`."""
    spread, _ = spread_of(*measured, None, spec, "classical", False)  # type: ignore[call-arg]
    return stacked(spread.estimate), uncentred(spread.root, spread.centre)


def _profile(
    estimate: Estimate,
    sample: Sample,
    information: Information,
    applies: Bool[Array, ""],
    target: Float[Array, ""],
    spec: Spec,
    family: Family,
    equations: tuple[np.ndarray, np.ndarray] | None = None,
) -> Float[Array, "3 m q"]:
    rows = standardised(sample, information.coordinates, spec)

    def of_fit(fit: Fits, values: Array, roots: Array) -> Array:
        surface, floor = _surface(rows, fit, family, spec)

        def of_parameter(value: Array, root: Array) -> Array:
            se = norm(root)
            normal, sides = root / se, xp.constant([-1, 1], root)

            def search() -> Array:
                rise = least_loss(surface, normal[:, None], -value / se * normal) - floor
                reach = vmap(lambda side: distance_to(surface, side * normal, floor, target))(sides)
                statistic = xp.sign(value) * xp.sqrt(2 * xp.maximum(rise, 0))
                return xp.concatenate([statistic[None], value + sides * reach * se])

            return when(se > 0, search, xp.full(3, xp.nan, root))

        return vmap(of_parameter)(values.ravel(), roots.reshape(values.size, -1))

    values, roots = _parameters(estimate, sample, information, applies, spec=spec)
    if equations is not None:
        values, roots = values @ equations[0].T - equations[1], equations[0] @ roots
    table = (vmap(of_fit) if spec.has_separate_fits else of_fit)(information.fits, values, roots)
    return table.reshape(-1, 3).T.reshape(3, *values.shape)


def _ratios(
    estimate: Estimate,
    sample: Sample,
    information: Information,
    applies: Bool[Array, ""],
    matrices: Sequence[np.ndarray],
    spec: Spec,
    family: Family,
    value: Any,
) -> list[Array]:
    rows = standardised(sample, information.coordinates, spec)
    surface, floor = _surface(rows, information.fits, family, spec)
    values, roots = _parameters(estimate, sample, information, applies, spec=spec)

    def ratio(matrix: np.ndarray) -> Array:
        normals, triangle = _qr((matrix @ roots.reshape(values.size, -1)).T)
        nearest = -normals @ np.linalg.solve(triangle.T, matrix @ values.ravel() - value)
        return 2 * xp.maximum(least_loss(surface, normals, nearest) - floor, 0)

    return [ratio(matrix) for matrix in matrices]


def _qr(matrix: Any) -> Any:
    return one_at_a_time((jax.numpy if xp.is_jax(matrix) else np).linalg.qr, matrix)


def _surface(rows: Rows, fit: Fits, family: Family, spec: Spec) -> tuple[Surface, Float[Array, ""]]:
    """Minus the log-likelihood at `theta + root @ u`, as a function of u; and its minimum."""
    d, k, r = fit.root.shape
    # The columns are whitened before their products are summed, which keeps their digits.
    turn, triangle = _qr(fit.root.reshape(d, k * r).T * xp.sqrt(fit.variance))
    turn = turn.T.reshape(d * k, r)
    unused = xp.diag(xp.astype((fit.root == 0).all((0, 1)), turn.dtype))
    turn = matmul(turn, xp.eye(r, turn) - unused)

    def whitened(block: Block) -> Block:
        block = own_rows(block, fit.number, spec)
        offset, weights = block.logits(family.expand(fit.theta)), block.weights / fit.variance
        return block.in_basis(triangle.T)._replace(offset=offset, weights=weights)

    def in_coordinates(visit: Callable[[Block], Local]) -> Local:
        loss, gradient, hessian, squares = rows.reduce(lambda block: visit(whitened(block)))
        hessian, rounding = matmul(matmul(turn.T, hessian), turn), 4 * xp.sqrt(squares)
        return Local(loss, matmul(gradient, turn), hessian, rounding * epsilon(turn))

    def surface(u: Array) -> Local:
        shift = matmul(turn, u).reshape(d, k)
        loss, gradient, hessian, rounding = in_coordinates(partial(_sums, family, shift))
        hessian = hessian + unused
        if not spec.firth:
            return Local(loss, gradient, hessian, rounding)
        root = cholesky_inverse(hessian)
        extra = in_coordinates(partial(_firth_sums, family, shift, matmul(turn, root)))
        loss = loss + xp.log(root.diagonal()).sum()
        rounding = rounding + epsilon(root) * matmul(hessian.diagonal(), (root**2).sum(1))
        return Local(loss, gradient + extra.gradient, hessian + extra.hessian, rounding)

    return surface, minimise(surface, xp.zeros((r, 1), turn), xp.zeros(r, turn))[1].loss


def _sums(family: Family, shift: Float[Array, "d k"], rows: Block) -> Local:
    """Each row's loss is measured from the fit's, as the difference of two totals would cancel."""
    assert rows.offset is not None
    losses, slopes = family.loss_and_gradient(rows.transposed_logits(family.expand(shift)), rows.y)
    gradient = family.contract(rows.transposed_times((rows.weights[None] * slopes).T))
    rise, sizes = losses - family.row_losses(rows.offset.T, rows.y), rows.weights * losses
    hessian = hessian_of(rows, shift, family, None)
    return Local(rows.total(rise), gradient.ravel(), hessian, matmul(sizes, sizes))


def _firth_sums(family: Family, shift: Array, root: Float[Array, "d r"], rows: Block) -> Local:
    """Firth's term has the gradient of rows labelled ½ and weighted by their leverage.

    Their Hessian is near enough to its own, which would cost as much again for each column.
    """
    curvatures = family.curvature(rows.logits(shift), rows.y)[:, 0]
    leverage = rows.weights * curvatures * (rows.times(root) ** 2).sum(1)
    return _sums(family, shift, rows._replace(y=0 * rows.y + 0.5, weights=leverage))
