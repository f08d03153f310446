"""Turning a failed status into an error that says what is wrong, where, and what to do."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxreg.design.compressed import Compressed
from jaxreg.design.mesh import gathered, is_sharded
from jaxreg.errors import CollinearityWarning, ConvergenceError, InputError, SeparationError, Status
from jaxreg.models import sharded
from jaxreg.models.inputs import DEFAULT_TOL, Inputs
from jaxreg.models.program import Spec
from jaxreg.models.result import Fit
from jaxreg.solvers.metric import MAX_HESSIAN_SIZE

_MAX_LISTED = 10


def refuse_hopeless(inputs: Inputs, spec: Spec) -> None:
    """Fail at once where a long fit could only end in failure."""
    n, p = inputs.X.shape
    if p >= MAX_HESSIAN_SIZE:
        l1, l2 = (np.broadcast_to(0 if x is None else x, p) for x in (inputs.l1, inputs.l2))
        if np.count_nonzero((l1 == 0) & (l2 == 0)) > n:
            raise InputError(
                f"X has more unpenalised columns than its {n:,} rows. {_too_wide(p)} "
                "Use l1 > 0 or l2 > 0."
            )
    if (
        spec.model != "linear"
        and spec.outputs
        and spec.outputs[0] > 100
        and not is_sharded(inputs.y)
    ):
        check_values(inputs, spec)
        if error := absent_classes(inputs, spec):
            raise error


def raise_for_status(fit: Fit, runaway: Any, inputs: Inputs, spec: Spec) -> None:
    """Raise the error for a concrete fit's status, unless it is OK. Call `check_values` first."""
    status = int(fit.status)
    if status == Status.INVALID_INPUT:
        raise InputError(f"Some input, or y - offset, overflows {spec.dtype}. Rescale it.")
    if status == Status.SEPARATED:
        raise absent_classes(inputs, spec) or _separation(np.asarray(runaway), inputs, spec)
    if status == Status.NOT_CONVERGED:
        raise _non_convergence(fit, inputs, spec)


def warn_of_aliasing(fit: Fit) -> None:
    if aliased := np.flatnonzero(np.asarray(fit.aliased)).tolist():
        where = " in the fit of some class against class 0" if fit.model == "baseline" else ""
        message = (
            f"X is collinear{where}: {listed('column', aliased)} added nothing to the columns "
            "before, and got a coefficient of 0. See fit.aliased; drop such columns, or use "
            "l2 > 0."
        )
        warnings.warn(message, CollinearityWarning, stacklevel=4)


def check_values(inputs: Inputs, spec: Spec) -> None:
    """Raise an `InputError` for the first value that is out of range."""
    num_classes = None if spec.model == "linear" else (*spec.outputs, 2)[0]
    if not (is_sharded(inputs.X) and sharded.rows_are_valid(inputs, num_classes)):
        _check_rows(inputs, spec)

    for name in ("l1", "l2"):
        if (penalty := getattr(inputs, name)) is not None:
            penalty = np.asarray(penalty)
            require(
                name, penalty, _is_amount(penalty), "a penalty must be finite and not negative."
            )
    for name, part in zip(("init.coef", "init.intercept"), inputs.init or (), strict=False):
        require(name, np.asarray(part), np.isfinite(part), "values must be finite.")
    if inputs.tol is not None:
        require("tol", np.asarray(inputs.tol), np.asarray(inputs.tol) > 0, "it must be positive.")
    if inputs.max_steps is not None:
        steps = np.asarray(inputs.max_steps)
        require("max_steps", steps, steps >= 0, "it must not be negative.")


def _check_rows(inputs: Inputs, spec: Spec) -> None:
    counts = np.ones(len(inputs.X), bool)
    if inputs.weights is not None:
        weights = gathered(inputs.weights)
        require("weights", weights, _is_amount(weights), "weights must be finite and not negative.")
        counts = weights > 0
        if not counts.any():
            raise InputError("All weights are 0, so there is nothing to fit.")

    for name in ("X", "y", "offset"):
        if (values := getattr(inputs, name)) is not None:
            require_finite(
                name, values, counts, " Fill it in, or drop the row or give it weight 0."
            )
    if spec.model != "linear":
        check_labels(gathered(inputs.y), counts, *spec.outputs)


def check_labels(y: np.ndarray, counts: np.ndarray, num_classes: int | None = None) -> None:
    """Raise an `InputError` for the first counted label that is no class; binary by default."""
    rule = "labels must be 0 or 1. Pass y == positive_label, or use fit_multiclass."
    if num_classes is not None:
        rule = (
            f"labels must be whole numbers from 0 to {num_classes - 1}. "
            "numpy.unique(y, return_inverse=True) gives such codes."
        )
    y = y.astype(np.float64)
    require("y", y, ~counts | ((y >= 0) & (y < (num_classes or 2)) & (y == np.floor(y))), rule)


def require_finite(name: str, values: Any, counts: np.ndarray, advice: str = "") -> None:
    """Raise an `InputError` for the first NaN or infinity in the rows that count."""
    rule = f"values must be finite.{advice}"
    if isinstance(values, Compressed):
        rows, columns, found = _entries(values, ~np.isfinite(values.values))
        for at in np.flatnonzero(counts[rows])[:1]:
            raise _bad_value(name, (rows[at], columns[at]), found[at], rule)
    elif is_sharded(values):
        if first := sharded.first_not_finite(values, counts):
            raise _bad_value(name, *first, rule)
    else:
        values = np.asarray(values)
        is_idle = ~counts.reshape(-1, *[1] * (values.ndim - 1))
        require(name, values, np.isfinite(values) | is_idle, rule)


def _entries(X: Compressed, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows, columns and values of the chosen entries."""
    starts = np.asarray(X.starts)
    places = np.flatnonzero(chosen[: starts[-1]])
    rows = np.searchsorted(starts, places, side="right") - 1
    return rows, np.asarray(X.columns)[places], np.asarray(X.values)[places]


def _column(X: Any, index: int) -> np.ndarray:
    if not isinstance(X, Compressed):
        return sharded.column(X, index) if is_sharded(X) else np.asarray(X)[:, index]
    rows, _, values = _entries(X, np.asarray(X.columns) == index)
    return np.bincount(rows, values, len(X))


def require(name: str, values: np.ndarray, good: Any, rule: str) -> None:
    """Raise an `InputError` that names the first position where `good` is false."""
    if np.all(good):
        return
    position = np.unravel_index(np.argmin(good), values.shape)
    raise _bad_value(name, position, values[position], rule)


def _bad_value(name: str, position: tuple[Any, ...], value: Any, rule: str) -> InputError:
    index = f"[{', '.join(map(str, position))}]" if position else ""
    place = f" (row {position[0]}, column {position[1]})" if len(position) == 2 else ""
    return InputError(f"{name}{index}{place} is {float(value):.15g}, but {rule}")


def absent_classes(inputs: Inputs, spec: Spec) -> SeparationError | None:
    """The error for classes that have no row with weight, if there are any."""
    y = gathered(inputs.y)
    present = np.unique(y if inputs.weights is None else y[gathered(inputs.weights) > 0])
    num_classes = spec.outputs[0] if spec.outputs else 2
    if len(present) == num_classes or not spec.intercept:
        return None
    # With huge label codes, the first few absent classes say enough.
    absent = np.setdiff1d(np.arange(min(num_classes, len(present) + 1000)), present).tolist()
    remedy = "Both classes must occur, unless firth=True."
    if spec.outputs:
        remedy = (
            f"Each of the classes 0 to {num_classes - 1} must occur: "
            "numpy.unique(y, return_inverse=True) gives codes without gaps."
        )
    return SeparationError(
        f"No row with weight has {listed('class', absent)}, so the intercept has no finite "
        f"estimate, even with l2. {remedy}",
        classes=tuple(absent),
    )


def _separation(runaway: np.ndarray, inputs: Inputs, spec: Spec) -> SeparationError:
    if spec.model == "softmax":
        runaway = runaway - np.median(runaway, axis=1, keepdims=True)
    sizes = np.abs(runaway)
    involved = sizes > 0.05 * sizes.max(initial=0)
    columns = np.flatnonzero(involved.any(1)).tolist()
    classes = np.flatnonzero(involved.any(0)).tolist() if spec.outputs else []
    if columns:
        # A separating direction may lean on more columns than it needs, or on some very slightly.
        strongest = int(sizes.max(1).argmax())
        if alone := [k for k in classes or [1] if _separates(strongest, k, inputs, spec)]:
            columns, classes = [strongest], alone if spec.outputs else []
        elif len(columns) == 1 and spec.intercept and not spec.outputs:
            columns = np.flatnonzero(sizes.any(1)).tolist()
    subject = listed("column", columns) + " of X" if columns else "the intercept"
    apart = f" (most clearly {listed('class', classes)})" if classes else ""
    can_firth = not spec.outputs and inputs.l1 is None and inputs.X.shape[1] < MAX_HESSIAN_SIZE
    remedy = ", firth=True for a bias-reduced estimate" if can_firth else ""
    return SeparationError(
        f"The classes{apart} are separated by {subject}: some rows can be predicted perfectly, "
        f"so the coefficients grow without limit. Use l2 > 0 for a penalised estimate{remedy}, "
        "or drop or merge the columns.",
        columns=tuple(columns),
        classes=tuple(classes),
    )


def _separates(column: int, label: int, inputs: Inputs, spec: Spec) -> bool:
    """Whether a cut on this column alone parts a class from the rest, but for ties."""
    counts = slice(None) if inputs.weights is None else gathered(inputs.weights) > 0
    x, y = _column(inputs.X, column)[counts], gathered(inputs.y)[counts] == label
    return spec.intercept and bool(x[y].min() >= x[~y].max() or x[y].max() <= x[~y].min())


def _non_convergence(fit: Fit, inputs: Inputs, spec: Spec) -> ConvergenceError:
    steps, p = int(fit.steps), inputs.X.shape[1]
    taken = f"{steps} step{'s' * (steps != 1)}"
    cause, remedies = f"The fit did not converge in {taken}.", []
    if spec.optimizer is not None:
        remedies += ["another learning rate", "a larger max_steps", "the default solver"]
    elif inputs.max_steps is not None and steps >= inputs.max_steps:
        remedies.append("a larger max_steps")
    else:
        cause = (
            f"After {taken}, {spec.dtype} could not pin the coefficients down. The likely cause is "
            "columns that are nearly collinear, or that nearly separate the classes."
        )
    if inputs.tol is not None and inputs.tol < DEFAULT_TOL[spec.dtype]:
        remedies.append("a larger tol")
    if spec.dtype == np.float32:
        remedies.append("float64 input")
    note = f" {_too_wide(p)}" if p >= MAX_HESSIAN_SIZE and inputs.l1 is None else ""
    remedies += ["a larger l2" if inputs.l1 is None else "a larger l1 or l2", "fewer columns"]
    return ConvergenceError(f"{cause} Try {', '.join(remedies[:-1])} or {remedies[-1]}.{note}")


def _too_wide(p: int) -> str:
    return (
        f"Finding the collinear columns among {p:,} would take matrices of {8e-9 * p * p:.2g} GB "
        f"each, and is done only for fewer than {MAX_HESSIAN_SIZE:,}."
    )


def listed(noun: str, items: Iterable[int]) -> str:
    """Such as "column 3", or "classes 0, 2"."""
    names = [str(item) for item in items]
    plural = noun if len(names) == 1 else noun + ("es" if noun.endswith("s") else "s")
    more = ", ..." if len(names) > _MAX_LISTED else ""
    return f"{plural} {', '.join(names[:_MAX_LISTED])}{more}"


def _is_amount(values: np.ndarray) -> Any:
    return np.isfinite(values) & (values >= 0)
