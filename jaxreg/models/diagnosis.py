"""Turning a failed status into an error that says what is wrong, where, and what to do."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxreg.design.compressed import Compressed
from jaxreg.design.mesh import gathered, is_sharded
from jaxreg.errors import (
    CollinearityWarning,
    ConvergenceError,
    InputError,
    SeparationError,
    Status,
    stack_level,
)
from jaxreg.maths.families import Conditional, Grouped, Ordinal
from jaxreg.models import sharded
from jaxreg.models.inputs import DEFAULT_TOL, PRIOR_HINT, Inputs
from jaxreg.models.program import Spec
from jaxreg.models.result import Fit, scheme_of
from jaxreg.models.schemes import is_grouped
from jaxreg.models.values import check_values, has_free_intercept, sparse_entries
from jaxreg.solvers.plan import MAX_HESSIAN_SIZE
from jaxreg.solvers.whitening import rank_cutoff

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
    if isinstance(spec.model, Ordinal) and spec.model.size > 20:
        check_values(inputs._replace(X=inputs.X[:, :0]), spec)
        _refuse_absent_levels(inputs, spec)
    if (spec.scheme.num_classes or 0) > 100 and not is_sharded(inputs.y):
        check_values(inputs, spec)
        if error := absent_classes(inputs, spec):
            raise error


def raise_for_status(fit: Fit, separating: Any, inputs: Inputs, spec: Spec) -> None:
    """Raise the error for a concrete fit's status, unless it is OK. Call `check_values` first."""
    status = int(fit.status)
    if status == Status.INVALID_INPUT and spec.scheme.has_own_rows:
        is_absent = _is_absent(inputs, spec)
        if is_absent[0] and is_absent[1:].any():
            raise InputError(
                f"No row with weight has class 0 or class {is_absent[1:].argmax() + 1}, so their "
                f"fit has no rows. {PRIOR_HINT}"
            )
    if status == Status.INVALID_INPUT:
        raise InputError(f"Some input, or y - offset, overflows {spec.dtype}. Rescale it.")
    if status == Status.SEPARATED and isinstance(spec.model, Grouped):
        _refuse_absent_levels(inputs, spec)
        raise _separation_in_groups(np.asarray(separating), spec.model)
    if status == Status.SEPARATED:
        raise absent_classes(inputs, spec) or separation(np.asarray(separating), inputs, spec)
    if status == Status.NOT_CONVERGED:
        raise _non_convergence(fit, inputs, spec)
    if status == Status.NOT_CONVEX:
        raise InputError(
            "The loss is not convex in z for these y, so no point could be shown to be its lowest. "
            "For outliers, sqrt(1 + (z - y)**2) is a convex choice."
        )


def warn_of_aliasing(fit: Fit) -> None:
    if aliased := np.flatnonzero(np.asarray(fit.aliased)).tolist():
        where = ""
        if fit.model == Conditional.name:
            where = " within the groups, where a column that never varies cancels"
        elif not is_grouped(fit.model) and scheme_of(fit).has_own_rows:
            where = " in the fit of some class against class 0"
        message = (
            f"X is collinear{where}: {listed('column', aliased)} added nothing to the columns "
            "before, and got a coefficient of 0. See fit.aliased; drop such columns, or use "
            "l2 > 0."
        )
        warnings.warn(message, CollinearityWarning, stacklevel=stack_level())


def _column(X: Any, index: int) -> np.ndarray:
    if not isinstance(X, Compressed):
        return sharded.column(X, index) if is_sharded(X) else np.asarray(X)[:, index]
    rows, _, values = sparse_entries(X, np.asarray(X.columns) == index)
    return np.bincount(rows, values, len(X))


def _has_masks(inputs: Inputs) -> bool:
    return inputs.offset is not None and bool((gathered(inputs.offset) == -np.inf).any())


def _is_absent(inputs: Inputs, spec: Spec) -> Any:
    y = gathered(inputs.y).astype(float)
    y = y if inputs.weights is None else y[gathered(inputs.weights) > 0]
    return spec.scheme.class_weights(y, np.ones(len(y))) == 0


def absent_classes(inputs: Inputs, spec: Spec) -> SeparationError | None:
    """The error for classes that have no row with weight, if there are any."""
    if (num_classes := spec.scheme.num_classes) is None or not has_free_intercept(inputs, spec):
        return None
    is_absent, where = _is_absent(inputs, spec), ""
    if not is_absent.any():
        return None
    if is_absent.ndim > 1:
        label = is_absent.any(0).argmax()
        is_absent, where = is_absent[:, label], f" in column {label} of y"
    absent = np.flatnonzero(is_absent).tolist()
    remedy = f"Both classes must occur{', unless firth=True' * spec.family.allows_firth}."
    if _has_masks(inputs):
        remedy = "Masking a class leaves its intercept open, so leave the class out."
    elif spec.scheme.is_multiclass:
        remedy = (
            f"Each of the classes 0 to {num_classes - 1} must occur: "
            "numpy.unique(y, return_inverse=True) gives codes without gaps."
        )
    return SeparationError(
        f"No row with weight has {listed('class', absent)}{where}, so the intercept has no "
        f"finite estimate, even with l2. {remedy} Or penalise it too, with intercept_l2 > 0.",
        classes=tuple(absent),
    )


def _refuse_absent_levels(inputs: Inputs, spec: Spec) -> None:
    if not isinstance(spec.model, Ordinal):
        return
    as_classes = spec._replace(model="softmax", outputs=(spec.model.size,))
    if absent := np.flatnonzero(_is_absent(inputs, as_classes)).tolist():
        raise SeparationError(
            f"No row with weight has {listed('class', absent)}, so the cut points would meet or "
            f"be infinite, even with l2. Each of the classes 0 to {spec.model.size - 1} must "
            "occur: numpy.unique(y, return_inverse=True) gives codes in order and without gaps.",
            classes=tuple(absent),
        )


def _separation_in_groups(separating: np.ndarray, family: Grouped) -> SeparationError:
    sizes = np.abs(separating[:, 0])
    columns = np.flatnonzero(sizes > 0.05 * sizes.max(initial=0)).tolist()
    return SeparationError(
        f"The {'classes' if family.num_cuts else 'chosen alternatives'} are separated by "
        f"{listed('column', columns)} of X: some outcomes can be ruled out perfectly, so the "
        "coefficients grow without limit. Use l2 > 0 for a penalised estimate, or drop or merge "
        "the columns.",
        columns=tuple(columns),
    )


def separation(separating: np.ndarray, inputs: Inputs, spec: Spec) -> SeparationError:
    if spec.family.num_logits > 1:
        separating = separating - np.median(separating, axis=1, keepdims=True)
    sizes = np.abs(separating)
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
    if not spec.scheme.num_classes:
        remedy = "Use l2 > 0, or drop or merge the columns." if columns else "Every y is 0."
        return SeparationError(
            f"Through {subject}, the means of some rows with y = 0 can fall for ever at no cost to "
            f"the others, so no finite estimate exists. {remedy}",
            columns=tuple(columns),
        )
    apart = f" (most clearly {listed('class', classes)})" if classes else ""
    if classes and not spec.scheme.is_multiclass:
        apart = f" in {listed('column', classes)} of y"
    can_firth = (
        spec.family.allows_firth
        and not spec.scheme.is_multiclass
        and inputs.l1 is None
        and inputs.X.shape[1] < MAX_HESSIAN_SIZE
    )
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
    if not (has_free_intercept(inputs, spec) and spec.scheme.num_classes):
        return False
    x, y = _column(inputs.X, column)[counts], gathered(inputs.y)[counts].astype(float)
    share = spec.scheme.share(y, label)
    inside, outside = x[share > 0], x[share < 1]
    return bool(inside.min() >= outside.max() or inside.max() <= outside.min())


def _non_convergence(fit: Fit, inputs: Inputs, spec: Spec) -> ConvergenceError:
    steps, p = int(fit.steps), inputs.X.shape[1]
    taken = f"{steps} step{'s' * (steps != 1)}"
    cause, remedies = f"The fit did not converge in {taken}.", []
    if spec.optimizer is not None:
        remedies += ["another learning rate", "a larger max_steps", "the default solver"]
    elif inputs.max_steps is not None and steps >= inputs.max_steps:
        remedies.append("a larger max_steps")
    elif spec.family.is_opaque:
        cause = (
            f"After {taken}, no single optimum was established. The loss may fall for ever, as it "
            "does for separated classes; or be flat, kinked or not finite where the fit lies; or "
            "the columns may be nearly collinear."
        )
    elif _has_masks(inputs) and not spec.family.is_grouped:
        cause += (
            " The masks may leave some parameters open: nothing compares two groups of classes "
            "that no row offers together."
        )
        remedies += ["intercept_l2 > 0"] * has_free_intercept(inputs, spec)
    else:
        cause = (
            f"After {taken}, {spec.dtype} could not pin the coefficients down. The likely cause is "
            "columns that are nearly collinear, or that nearly separate the classes."
        )
    if inputs.intercept_l2 is not None:
        remedies.append("centred columns (with intercept_l2 they are not centred for you)")
    if inputs.tol is not None and inputs.tol < DEFAULT_TOL[spec.dtype]:
        remedies.append("a larger tol")
    if spec.dtype == np.float32:
        remedies.append("float64 input")
        cause += _lost_in_rounding(inputs)
    note = f" {_too_wide(p)}" if p >= MAX_HESSIAN_SIZE and inputs.l1 is None else ""
    remedies += ["a larger l2" if inputs.l1 is None else "a larger l1 or l2", "fewer columns"]
    return ConvergenceError(f"{cause} Try {', '.join(remedies[:-1])} or {remedies[-1]}.{note}")


def _lost_in_rounding(inputs: Inputs) -> str:
    if isinstance(inputs.X, Compressed) or is_sharded(inputs.X):
        return ""
    X = np.asarray(inputs.X, float)[
        slice(None) if inputs.weights is None else gathered(inputs.weights) > 0
    ]
    is_lost = (X.std(0) > 0) & (X.std(0) < 2 * rank_cutoff(np.float32(0)) * np.abs(X.mean(0)))
    if not (lost := np.flatnonzero(is_lost).tolist()):
        return ""
    return (
        f" In float32, only the last digits of {listed('column', lost)} vary: subtract an origin "
        "before converting it."
    )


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
