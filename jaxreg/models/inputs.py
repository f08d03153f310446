"""A fit's numeric arguments, and the shapes that they must have."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.programs import holds_tracer
from jaxreg.errors import InputError
from jaxreg.maths.losses import Params
from jaxreg.models.arrays import (
    Features,
    Numbers,
    as_numbers,
    cast,
    cast_features,
)
from jaxreg.models.schemes import Scheme

DEFAULT_TOL = {np.dtype(np.float32): 1e-3, np.dtype(np.float64): 1e-6}
PRIOR_HINT = "With l2 > 0 and intercept_l2 > 0, a fit to no rows is the prior."


class Inputs(NamedTuple):
    """The numeric arguments of a fit, with checked shapes and unchecked values."""

    X: Any
    y: Any
    weights: Any
    offset: Any
    l1: Any
    l2: Any
    init: Params | None
    tol: Any
    max_steps: Any
    # None if the intercept is known to have no penalty.
    intercept_l2: Any = None


def read_features(X: Any) -> Numbers:
    array = as_numbers("X", X)
    if array.ndim != 2:
        hint = " For one feature, pass X[:, None]." if array.ndim == 1 else ""
        raise InputError(f"X must have shape (rows, columns), but has shape {array.shape}.{hint}")
    return array


def read_per_row(name: str, value: Any, shape: tuple[int, ...]) -> Numbers:
    """An array of this shape. A single column may stand for a vector, and nothing is broadcast."""
    array = as_numbers(name, value)
    if array.shape == (*shape, 1) and len(shape) == 1:
        return array.squeeze(1)
    if array.shape != shape:
        raise InputError(
            f"{name} has shape {array.shape}, but needs shape {shape}, as X has {shape[0]} rows."
        )
    return array


def read_responses(y: Any, scheme: Scheme, n: int) -> Numbers:
    """y, with columns if the scheme has a use for them. A single column of labels is a vector."""
    y = as_numbers("y", y)
    columns = y.shape[1:2] if scheme.takes_columns or scheme.is_multiclass else ()
    if columns == (0,):
        raise InputError("y has no columns, so there is nothing to fit.")
    is_vector = columns == (1,) and scheme.family.num_classes
    return read_per_row("y", y, (n,) if is_vector else (n, *columns))


def read_offset(offset: Any, shape: tuple[int, ...]) -> Numbers | None:
    """An offset of this shape. One number stands for every row's."""
    if offset is None:
        return None
    array = as_numbers("offset", offset)
    if array.ndim:
        return read_per_row("offset", array, shape)
    return xp.full(shape, array, array)


def read_scalar(name: str, value: Any) -> Numbers:
    array = as_numbers(name, value)
    if array.shape:
        raise InputError(f"{name} must be one number, but has shape {array.shape}.")
    return array


def read_penalty(name: str, value: Any, p: int) -> Numbers:
    penalty = as_numbers(name, value)
    if penalty.shape not in ((), (p,)):
        raise InputError(
            f"{name} must be one number, or one for each of the {p} columns, but has shape "
            f"{penalty.shape}. To try several penalties, use fit_path or jax.vmap."
        )
    return penalty


def read_intercept_l2(value: Any, intercept: bool) -> Numbers | None:
    penalty = None if value is None else _unless_zero(read_scalar("intercept_l2", value))
    if penalty is not None and not intercept:
        raise InputError("intercept_l2 penalises the intercept, but intercept is False.")
    return penalty


def read_options(
    X: Features,
    y: Numbers,
    outputs: tuple[int, ...],
    dtype: np.dtype[Any],
    at_once: bool,
    **options: Any,
) -> Inputs:
    """Check the options' shapes, for a model whose logits have shape `(n, *outputs)`.

    For a call that runs `at_once`, every array becomes NumPy's.
    """
    (n, p), tol, init = X.shape, options["tol"], options["init"]
    intercept_l2 = read_intercept_l2(options["intercept_l2"], options["intercept"])
    if n == 0:
        has_free_intercept = options["intercept"] and intercept_l2 is None
        if has_free_intercept or (options["l1"] is None and options["l2"] is None):
            raise InputError(f"X has no rows, so there is nothing to fit. {PRIOR_HINT}")
        # The solvers need a row, if only one without weight.
        n, X, y = 1, xp.zeros((1, p), X, dtype), xp.zeros((1, *y.shape[1:]), y)
        options |= {"weights": np.zeros(1), "offset": None}

    def convert(name: str, array: Numbers) -> Any:
        return cast(name, array, dtype, to_host=at_once)

    def per_row(name: str, shape: tuple[int, ...]) -> Numbers | None:
        value = options[name]
        return None if value is None else convert(name, read_per_row(name, value, shape))

    def per_column(name: str) -> Numbers | None:
        value = options.get(name)
        return None if value is None else convert(name, read_penalty(name, value, p))

    if init is not None:
        init = Params(*(convert("init", part) for part in _read_init(init, (p, *outputs))))
    return Inputs(
        X=cast_features(X, dtype),
        y=convert("y", y),
        weights=per_row("weights", (n,)),
        offset=per_row("offset", (n, *outputs)),
        l1=_unless_zero(per_column("l1")),
        l2=per_column("l2"),
        init=init,
        tol=None if tol is None else convert("tol", read_scalar("tol", tol)),
        max_steps=None if options["max_steps"] is None else _read_steps(options["max_steps"]),
        intercept_l2=None if intercept_l2 is None else convert("intercept_l2", intercept_l2),
    )


def _unless_zero(penalty: Numbers | None) -> Numbers | None:
    """None for a penalty that is known to be zero, which leaves a simpler problem."""
    is_zero = penalty is None or not (holds_tracer(penalty) or np.any(np.asarray(penalty)))
    return None if is_zero else penalty


def _read_init(init: Any, shape: tuple[int, ...]) -> tuple[Numbers, Numbers]:
    if not (hasattr(init, "coef") and hasattr(init, "intercept")):
        raise InputError(f"init must be a Params or a Fit, but is a {type(init).__name__}.")
    coef, intercept = as_numbers("init", init.coef), as_numbers("init", init.intercept)
    if coef.shape != shape or intercept.shape not in ((), shape[1:]):
        raise InputError(
            f"init has coef of shape {coef.shape} and intercept of shape {intercept.shape}, "
            f"but they need shapes {shape} and {shape[1:]}."
        )
    return coef, intercept


def _read_steps(max_steps: Any) -> Numbers:
    steps = read_scalar("max_steps", max_steps)
    if steps.dtype.kind not in "iu":
        raise InputError(f"max_steps must be an int, but is {max_steps!r}.")
    return steps if holds_tracer(steps) else np.asarray(min(int(steps), 2**30), np.int32)
