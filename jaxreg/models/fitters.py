"""The three fitters."""

from functools import partial
from typing import Any, Unpack, get_args

import numpy as np
from jaxtyping import ArrayLike

from jaxreg.design.borrowed import Borrowed, can_borrow
from jaxreg.errors import InputError, Status
from jaxreg.labels import column_names
from jaxreg.models import diagnosis
from jaxreg.models.arrays import cast_features
from jaxreg.models.call import Call, Options, read_call
from jaxreg.models.program import run, run_quickly
from jaxreg.models.result import Fit, Scheme, labelled
from jaxreg.models.sparse import Matrix
from jaxreg.models.values import check_values
from jaxreg.precision import holds_tracer, is_traced
from jaxreg.solvers.implicit import solve_differentiably
from jaxreg.solvers.solve import Solver, has_quick_route, solve_carefully


def fit_linear(X: Matrix, y: ArrayLike, **options: Unpack[Options]) -> Fit:
    """Fit a linear regression: minimise the weighted mean of :func:`squared_loss`.

    Parameters
    ----------
    X
        Features, of shape ``(n, p)``, dense or :doc:`sparse </guides/sparse>`.
    y
        Responses, of shape ``(n,)``, or ``(n, K)`` for K fits and a ``coef`` of shape ``(p, K)``.
    **options
        See :class:`Options`.

    Examples
    --------
    >>> import jaxreg
    >>> fit = jaxreg.fit_linear([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0])
    >>> fit.coef.round(6).tolist(), float(fit.intercept.round(6))
    ([2.0], 1.0)
    """
    call = read_call("linear", X, y, options, may_borrow=True)
    return labelled(fit_call(call), column_names(X), call.inputs.offset)


def fit_logistic(X: Matrix, y: ArrayLike, firth: bool = False, **options: Unpack[Options]) -> Fit:
    """Fit a binary logistic regression: minimise the weighted mean of :func:`logistic_loss`.

    Parameters
    ----------
    X
        Features, of shape ``(n, p)``, dense or :doc:`sparse </guides/sparse>`.
    y
        Labels 0 and 1, or Booleans, of shape ``(n,)``.
    firth
        Whether to add Firth's bias reduction, which gives finite estimates for separated data.
        With ``l2``, the information whose determinant it takes includes the ridge.
    **options
        See :class:`Options`.

    Examples
    --------
    >>> import jaxreg
    >>> fit = jaxreg.fit_logistic([[1.0], [2.0], [3.0], [4.0]], [0, 1, 0, 1])
    >>> fit.coef.round(4).tolist()
    [0.9082]
    """
    call = read_call("logistic", X, y, options, firth=firth, may_borrow=True)
    return labelled(fit_call(call), column_names(X), call.inputs.offset)


def fit_multiclass(
    X: Matrix,
    y: ArrayLike,
    num_classes: int | None = None,
    scheme: Scheme = "softmax",
    **options: Unpack[Options],
) -> Fit:
    """Fit a logistic regression with K classes. ``coef`` has shape ``(p, K)``.

    Parameters
    ----------
    X
        Features, of shape ``(n, p)``, dense or :doc:`sparse </guides/sparse>`.
    y
        Labels from 0 to K - 1, of shape ``(n,)``.
    num_classes
        K, at most 4,096. Needed only when ``y`` is traced.
    scheme
        ``"softmax"`` minimises the weighted mean of :func:`softmax_loss`, with coefficients that
        sum to zero over the classes, unless ``l1`` applies to them. ``"one_vs_rest"`` makes K
        binary fits. ``"baseline"`` fits each class against class 0 on those two classes' rows, and
        leaves column 0 at zero.
    **options
        See :class:`Options`.

    Examples
    --------
    >>> import jaxreg
    >>> X = [[0.0], [1.0], [2.0], [3.0], [4.0], [5.0]]
    >>> fit = jaxreg.fit_multiclass(X, [0, 0, 1, 1, 2, 2], l2=0.1)
    >>> jaxreg.predict(fit, X).tolist()
    [0, 0, 1, 1, 2, 2]
    """
    if scheme not in get_args(Scheme):
        raise InputError(f"scheme must be one of {get_args(Scheme)}, but is {scheme!r}.")
    call = read_call(scheme, X, y, options, num_classes, may_borrow=True)
    return labelled(fit_call(call), column_names(X), call.inputs.offset)


def fit_call(call: Call) -> Fit:
    """Make the fit. A concrete call that fails raises, unless it asks for no checks."""
    inputs, spec, check = call

    def run_with(solver: Solver) -> tuple[Fit, Any]:
        result: tuple[Fit, Any] = call.compute(
            partial(run, inputs, np.bool_(not check), solver, spec)
        )
        return result

    if not holds_tracer(inputs):
        if check:
            diagnosis.refuse_hopeless(inputs, spec)
        if has_quick_route(spec.firth, spec.optimizer):
            # Most concrete fits end here, and never compile the careful route.
            X = Borrowed.of(inputs.X) if can_borrow(inputs.X, spec.dtype) else inputs.X
            fit: Fit = call.compute(partial(run_quickly, inputs._replace(X=X), spec))
            if not holds_tracer(fit.status) and np.asarray(fit.status).item() == Status.OK:
                return fit
    inputs = inputs._replace(X=cast_features(inputs.X, spec.dtype))
    if is_traced(inputs):
        return run_with(solve_differentiably)[0]

    if check:
        check_values(inputs, spec)
    fit, runaway = run_with(solve_carefully)
    if check:
        diagnosis.raise_for_status(fit, runaway, inputs, spec)
        diagnosis.warn_of_aliasing(fit)
    return fit
