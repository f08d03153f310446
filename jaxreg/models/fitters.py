"""The three fitters."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypedDict, TypeVar, Unpack, get_args

import jax
import numpy as np
import optax
from jaxtyping import ArrayLike

from jaxreg.errors import InputError, Status
from jaxreg.maths.losses import Params
from jaxreg.models import diagnosis
from jaxreg.models.inputs import (
    Inputs,
    Numbers,
    as_numbers,
    exact_responses,
    read_features,
    read_options,
    read_per_row,
    working_dtype,
)
from jaxreg.models.program import Spec, run, run_quickly
from jaxreg.models.result import Fit, Model, Scheme
from jaxreg.precision import holds_tracer, in_float64, is_traced
from jaxreg.solvers.implicit import solve_differentiably
from jaxreg.solvers.metric import MAX_HESSIAN_SIZE
from jaxreg.solvers.optimizers import check_optimizer
from jaxreg.solvers.solve import Solver, has_quick_route, solve_carefully

T = TypeVar("T")

# Softmax factorises a matrix with a row and a column for each class.
MAX_CLASSES = MAX_HESSIAN_SIZE


class Options(TypedDict, total=False):
    """The keyword options that every fitter takes.

    Attributes
    ----------
    weights
        Frequencies of shape ``(n,)``: 3 equals three copies of the row, and 0 equals deleting it.
    offset
        Added to the linear predictor, and of its shape: ``(n,)``, or ``(n, K)``.
    l2
        The ridge penalty ``l2 / 2 * coef**2``, on the columns as given: one number, or one for
        each column. It is added to the weighted *mean* loss. The default is 0.
    intercept
        Whether to fit an intercept, which is never penalised. The default is True.
    optimizer
        An optax optimizer to take the steps in place of the default solver. It works in whitened
        coordinates and answers to the same convergence test. Each new object compiles anew.
    init
        A :class:`Params` or :class:`Fit` to start from.
    tol
        The accuracy to reach, relative to the largest standardised coefficient. The default is
        1e-6 in float64 and 1e-3 in float32.
    max_steps
        The most steps to take. The default suits the solver, and is 10,000 for an ``optimizer``.
    check
        With False, a failed fit holds its last iterate and status, and no value raises or warns.

    Examples
    --------
    >>> import jaxreg
    >>> options = jaxreg.Options(l2=1.0, intercept=False)
    >>> jaxreg.fit_linear([[1.0], [-1.0]], [2.0, -2.0], **options).coef.round(6).tolist()
    [1.0]
    """

    weights: ArrayLike | None
    offset: ArrayLike | None
    l2: ArrayLike | None
    intercept: bool
    optimizer: optax.GradientTransformation | None
    init: Params | Fit | None
    tol: ArrayLike | None
    max_steps: ArrayLike | None
    check: bool


_DEFAULTS = dict.fromkeys(Options.__annotations__) | {"intercept": True, "check": True}


def fit_linear(X: ArrayLike, y: ArrayLike, **options: Unpack[Options]) -> Fit:
    """Fit a linear regression: minimise the weighted mean of :func:`squared_loss`.

    Parameters
    ----------
    X
        Features, of shape ``(n, p)``.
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
    features, responses = read_features(X), as_numbers("y", y)
    outputs = responses.shape[1:2]
    if outputs == (0,):
        raise InputError("y has no columns, so there is nothing to fit.")
    responses = read_per_row("y", responses, (len(features), *outputs))
    return _fit("linear", features, responses, outputs, options)


def fit_logistic(
    X: ArrayLike, y: ArrayLike, firth: bool = False, **options: Unpack[Options]
) -> Fit:
    """Fit a binary logistic regression: minimise the weighted mean of :func:`logistic_loss`.

    Parameters
    ----------
    X
        Features, of shape ``(n, p)``.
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
    features = read_features(X)
    return _fit("logistic", features, read_per_row("y", y, (len(features),)), (), options, firth)


def fit_multiclass(
    X: ArrayLike,
    y: ArrayLike,
    num_classes: int | None = None,
    scheme: Scheme = "softmax",
    **options: Unpack[Options],
) -> Fit:
    """Fit a logistic regression with K classes. ``coef`` has shape ``(p, K)``.

    Parameters
    ----------
    X
        Features, of shape ``(n, p)``.
    y
        Labels from 0 to K - 1, of shape ``(n,)``.
    num_classes
        K, at most 4,096. Needed only when ``y`` is traced.
    scheme
        ``"softmax"`` minimises the weighted mean of :func:`softmax_loss`, with coefficients that
        sum to zero over the classes. ``"one_vs_rest"`` makes K binary fits. ``"baseline"`` fits
        each class against class 0 on those two classes' rows, and leaves column 0 at zero.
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
    features = read_features(X)
    labels = read_per_row("y", y, (len(features),))
    if num_classes is None:
        num_classes = _count_classes(labels, options.get("weights"))
    is_fixed = hasattr(num_classes, "__index__") and not isinstance(num_classes, jax.core.Tracer)
    if not (is_fixed and 2 <= num_classes <= MAX_CLASSES):
        raise InputError(
            f"num_classes must be a fixed whole number from 2 to {MAX_CLASSES:,}, but is "
            f"{num_classes!r}. Labels are codes from 0 to num_classes - 1."
        )
    return _fit(scheme, features, labels, (operator.index(num_classes),), options)


def _count_classes(y: Numbers, weights: Any) -> int:
    if isinstance(y, jax.core.Tracer):
        raise InputError("y is traced, so its classes cannot be counted. Pass num_classes.")
    labels = np.asarray(y)
    counts = np.isfinite(labels)
    if weights is not None and not isinstance(weights, jax.core.Tracer):
        counts &= np.asarray(read_per_row("weights", weights, labels.shape)) > 0
    largest = int(labels[counts].max(initial=0))
    if largest >= MAX_CLASSES:
        raise InputError(
            f"y has the label {largest}, but labels are codes from 0 to at most {MAX_CLASSES - 1}. "
            "numpy.unique(y, return_inverse=True) gives such codes."
        )
    return max(largest + 1, 2)


def _fit(
    model: Model,
    X: Numbers,
    y: Numbers,
    outputs: tuple[int, ...],
    given: Options,
    firth: bool = False,
) -> Fit:
    options: dict[str, Any] = _DEFAULTS | given
    _check_structure(options, firth, X.shape)
    precise = [X, *([exact_responses(y)] if model == "linear" else [])]
    if options["offset"] is not None:
        precise.append(as_numbers("offset", options["offset"]))
    dtype = working_dtype(not jax.enable_x64.value and is_traced(X, y, given), *precise)
    inputs = read_options(X, y, outputs, dtype, **options)
    spec = Spec(
        model, outputs, dtype, bool(options["intercept"]), bool(firth), options["optimizer"]
    )
    return _run(inputs, spec, options["check"])


def _run(inputs: Inputs, spec: Spec, check: bool) -> Fit:
    def compute(program: Callable[..., T], *arguments: Any) -> T:
        call = partial(program, inputs, *arguments, spec)
        return in_float64(call) if spec.dtype == np.float64 else call()

    def run_with(solver: Solver) -> tuple[Fit, Any]:
        result: tuple[Fit, Any] = compute(run, np.bool_(not check), solver)
        return result

    if not holds_tracer(inputs):
        if check:
            diagnosis.refuse_hopeless(inputs, spec)
        if has_quick_route(spec.firth, spec.optimizer):
            # Most concrete fits end here, and never compile the careful route.
            fit: Fit = compute(run_quickly)
            if not holds_tracer(fit.status) and np.asarray(fit.status).item() == Status.OK:
                return fit
    if is_traced(inputs):
        return run_with(solve_differentiably)[0]

    if check:
        diagnosis.check_values(inputs, spec)
    fit, runaway = run_with(solve_carefully)
    if check:
        diagnosis.raise_for_status(fit, runaway, inputs, spec)
        diagnosis.warn_of_aliasing(fit)
    return fit


def _check_structure(options: dict[str, Any], firth: bool, shape: tuple[int, ...]) -> None:
    if unknown := options.keys() - _DEFAULTS.keys():
        raise InputError(
            f"{min(unknown)} is not an option. The options are {', '.join(_DEFAULTS)}."
        )
    flags = {"intercept": options["intercept"], "check": options["check"], "firth": firth}
    for name, flag in flags.items():
        if not isinstance(flag, bool | np.bool_):
            raise InputError(f"{name} must be True or False, and not traced, but is {flag!r}.")
    if options["optimizer"] is not None:
        check_optimizer(options["optimizer"])
    if shape[1] == 0 and not options["intercept"]:
        raise InputError("X has no columns and intercept is False, so there is nothing to fit.")
    if firth and shape[1] >= MAX_HESSIAN_SIZE:
        raise InputError(
            f"firth needs the whole Hessian, {8e-9 * shape[1] ** 2:.2g} GB for {shape[1]:,} "
            f"columns, and is limited to fewer than {MAX_HESSIAN_SIZE:,}. Use l2 > 0 instead."
        )
