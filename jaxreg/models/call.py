"""A fitter's arguments, read into traced inputs and a static specification."""

import operator
from typing import Any, NamedTuple, TypedDict

import jax
import numpy as np
from jaxtyping import ArrayLike

from jaxreg.backend.programs import holds_tracer, is_traced
from jaxreg.design.mesh import gathered, is_sharded
from jaxreg.errors import InputError
from jaxreg.labels import check_per_column, check_rows, column_names
from jaxreg.maths.losses import Params
from jaxreg.models.arrays import (
    Numbers,
    as_numbers,
    cast,
    cast_features,
    exact_responses,
    runs_at_once,
    working_dtype,
)
from jaxreg.models.inputs import Inputs, read_offset, read_options, read_per_row, read_responses
from jaxreg.models.program import Spec
from jaxreg.models.result import Fit
from jaxreg.models.schemes import MODELS, ModelKey, ModelLike, ModelName, read_model
from jaxreg.models.sharded import largest_label
from jaxreg.models.sparse import read_any_features
from jaxreg.solvers.optimizers import Optimizer, check_settings, read_optimizer
from jaxreg.solvers.plan import MAX_HESSIAN_SIZE

# Softmax factorises a matrix with a row and a column for each class.
MAX_CLASSES = MAX_HESSIAN_SIZE


class Options(TypedDict, total=False):
    """The keyword options that every fitter takes.

    Attributes
    ----------
    weights
        Frequencies of shape ``(n,)``: 3 equals three copies of the row, and 0 equals deleting it.
    offset
        Added to the linear predictor, and of its shape: ``(n,)``, or ``(n, K)``. Or one number.
        For softmax, minus infinity masks a class: that row cannot be in it.
    l1
        The lasso penalty ``l1 * abs(coef)``, which gives exact zeros. Otherwise it is like ``l2``.
    l2
        The ridge penalty ``l2 / 2 * coef**2``, on the columns as given: one number, or one for
        each column. It is added to the weighted *mean* loss. The default is 0.
    intercept
        Whether to fit an intercept, which ``l1`` and ``l2`` leave alone. The default is True.
    intercept_l2
        The ridge penalty on the intercept: one number, by default 0. With this and ``l2``
        positive, a class may be absent, and a fit to no weighted rows is all zeros. It copies
        ``X``.
    optimizer
        An optax optimizer to take the steps in place of the default solver. It works in whitened
        coordinates and answers to the same convergence test. Each new object compiles anew.
    init
        A :class:`Params` or :class:`Fit` to start from. Plain least squares has no use for it,
        and one that holds NaN, as a failed fit does, is passed over.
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
    l1: ArrayLike | None
    l2: ArrayLike | None
    intercept: bool
    intercept_l2: ArrayLike | None
    optimizer: Optimizer | None
    init: Params | Fit | None
    tol: ArrayLike | None
    max_steps: ArrayLike | None
    check: bool


_DEFAULTS: dict[str, Any] = dict.fromkeys(Options.__annotations__) | {
    "intercept": True,
    "check": True,
}


class Call(NamedTuple):
    """A request for a fit, with checked shapes and unchecked values."""

    inputs: Inputs
    spec: Spec
    check: bool

    def compiled(self, traced: bool) -> "Call":
        """The same call for JAX to run, and under a trace in a precision that JAX allows."""
        dtype = np.dtype(
            jax.dtypes.canonicalize_dtype(self.spec.dtype) if traced else self.spec.dtype
        )
        X, y, _, offset, *_ = self.inputs
        inputs = self.inputs._replace(X=cast_features(X, dtype), y=cast("y", y, dtype))
        inputs = inputs if offset is None else inputs._replace(offset=cast("offset", offset, dtype))
        return Call(inputs, self.spec._replace(dtype=dtype, at_once=False), self.check)


def read_call(
    model: ModelLike | ModelKey | None,
    X: Any,
    y: Any,
    given: Options,
    num_classes: int | None = None,
    firth: bool = False,
) -> Call:
    """Check everything about a call that does not depend on its values."""
    check_rows(X=X, y=y, weights=given.get("weights"), offset=given.get("offset"))
    check_per_column(column_names(X), l1=given.get("l1"), l2=given.get("l2"))
    model = default_model(y, given.get("weights")) if model is None else model
    if not isinstance(model, str) or model not in MODELS:
        model = read_model(model)
    X, options = read_any_features(X), _DEFAULTS | given
    y, outputs = _read_responses(model, y, X.shape[0], num_classes, options["weights"])
    _check_structure(model, options, firth, X.shape)
    precise = [X, *([exact_responses(y)] if MODELS[model].family.has_identity_link else [])]
    if (offset := options["offset"]) is not None:
        options["offset"] = read_offset(offset, (len(y), *outputs))
        precise += [] if isinstance(offset, int | float) else [options["offset"]]
    traced = is_traced(X, y, given)
    dtype, at_once = working_dtype(traced, *precise), runs_at_once(X, traced)
    at_once &= options["optimizer"] is None
    inputs = read_options(X, y, outputs, dtype, at_once, **options)
    if inputs.l1 is not None and (firth or options["optimizer"] is not None):
        raise InputError(
            "l1 needs a solver of its own to give exact zeros, so it cannot be combined with "
            f"{'firth' if firth else 'optimizer'}."
        )
    if options["optimizer"] is not None:
        check_settings(options["optimizer"], inputs)
    intercept, firth = bool(options["intercept"]), bool(firth)
    spec = Spec(model, outputs, dtype, intercept, firth, options["optimizer"], at_once)
    return Call(inputs, spec, bool(options["check"]))


def default_model(y: Any, weights: Any = None) -> ModelName:
    """Linear, unless the responses look like labels. Of traced ones only the type is known."""
    y = as_numbers("y", y)
    is_binary = y.dtype == bool
    if not (is_binary or holds_tracer(y)):
        values = gathered(y)
        if not (weights is None or holds_tracer(weights) or values.ndim == 0):
            values = values[gathered(read_per_row("weights", weights, y.shape[:1])) != 0]
        ones = np.count_nonzero(values == 1)
        is_binary = 0 < ones == np.count_nonzero(values) < values.size
    if is_binary:
        raise InputError(
            "y holds only 0 and 1, so say which model is meant: model='logistic', or "
            "model='linear' for least squares."
        )
    return "linear"


def _read_responses(
    model: ModelKey, y: Any, n: int, num_classes: int | None, weights: Any
) -> tuple[Numbers, tuple[int, ...]]:
    """y, and the shape of one row's logits."""
    scheme = MODELS[model]
    if not scheme.is_multiclass and num_classes is not None:
        raise InputError(f"num_classes applies to multiclass models, but this one is {model}.")
    y = read_responses(y, scheme, n)
    if not scheme.is_multiclass:
        return y, y.shape[1:]
    return y, (read_num_classes(num_classes, y, weights),)


def read_num_classes(num_classes: Any, y: Numbers, weights: Any) -> int:
    if num_classes is None:
        num_classes = y.shape[1] if y.ndim > 1 else _count_classes(y, weights)
    is_fixed = hasattr(num_classes, "__index__") and not isinstance(num_classes, jax.core.Tracer)
    if not (is_fixed and 2 <= num_classes <= MAX_CLASSES):
        raise InputError(
            f"num_classes must be a fixed whole number from 2 to {MAX_CLASSES:,}, but is "
            f"{num_classes!r}. Labels are codes from 0 to num_classes - 1."
        )
    if y.shape[1:] not in ((), (num_classes,)):
        raise InputError(f"y has {y.shape[1]} columns, but num_classes is {num_classes}.")
    return operator.index(num_classes)


def _count_classes(y: Numbers, weights: Any) -> int:
    if isinstance(y, jax.core.Tracer):
        raise InputError("y is traced, so its classes cannot be counted. Pass num_classes.")
    is_weighted = weights is not None and not isinstance(weights, jax.core.Tracer)
    weights = read_per_row("weights", weights, y.shape) if is_weighted else None
    if is_sharded(y):
        largest = largest_label(y, weights)
    else:
        labels = np.asarray(y)
        counts = np.isfinite(labels) & (True if weights is None else gathered(weights) > 0)
        largest = int(labels[counts].max(initial=0))
    if largest >= MAX_CLASSES:
        raise InputError(
            f"y has the label {largest}, but labels are codes from 0 to at most {MAX_CLASSES - 1}. "
            "numpy.unique(y, return_inverse=True) gives such codes."
        )
    return max(largest + 1, 2)


def _check_structure(
    model: ModelKey, options: dict[str, Any], firth: bool, shape: tuple[int, ...]
) -> None:
    if unknown := options.keys() - _DEFAULTS.keys():
        raise InputError(
            f"{min(unknown)} is not an option. The options are {', '.join(_DEFAULTS)}."
        )
    flags = {"intercept": options["intercept"], "check": options["check"], "firth": firth}
    for name, flag in flags.items():
        if not isinstance(flag, bool | np.bool_):
            raise InputError(f"{name} must be True or False, and not traced, but is {flag!r}.")
    if firth and (MODELS[model].is_multiclass or not MODELS[model].family.allows_firth):
        raise InputError(f"firth applies to binary logistic models, but this one is {model}.")
    if options["optimizer"] is not None:
        options["optimizer"] = read_optimizer(options["optimizer"])
    if shape[1] == 0 and not options["intercept"]:
        raise InputError("X has no columns and intercept is False, so there is nothing to fit.")
    if firth and shape[1] >= MAX_HESSIAN_SIZE:
        raise InputError(
            f"firth needs the whole Hessian, {8e-9 * shape[1] ** 2:.2g} GB for {shape[1]:,} "
            f"columns, and is limited to fewer than {MAX_HESSIAN_SIZE:,}. Use l2 > 0 instead."
        )
