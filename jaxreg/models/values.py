"""Finding the first value that is out of range, and saying where it is."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxreg.backend import xp
from jaxreg.design.compressed import Compressed
from jaxreg.design.mesh import gathered, is_sharded
from jaxreg.errors import InputError, Status
from jaxreg.maths.families import Conditional
from jaxreg.maths.families.conditional import UNAVAILABLE
from jaxreg.models import sharded
from jaxreg.models.inputs import PRIOR_HINT, Inputs
from jaxreg.models.program import Spec
from jaxreg.models.result import Fit
from jaxreg.models.schemes import Scheme


def check_values(inputs: Inputs, spec: Spec) -> None:
    """Raise an `InputError` for the first value that is out of range."""
    if not (is_sharded(inputs.X) and sharded.rows_are_valid(inputs, spec.scheme)):
        _check_rows(inputs, spec)

    for name in ("l1", "l2", "intercept_l2"):
        if (penalty := getattr(inputs, name)) is not None:
            penalty = np.asarray(penalty)
            require(
                name, penalty, _is_amount(penalty), "a penalty must be finite and not negative."
            )
    if inputs.tol is not None:
        require("tol", np.asarray(inputs.tol), np.asarray(inputs.tol) > 0, "it must be positive.")
    if inputs.max_steps is not None:
        steps = np.asarray(inputs.max_steps)
        require("max_steps", steps, steps >= 0, "it must not be negative.")


def _check_rows(inputs: Inputs, spec: Spec) -> None:
    counts, responses = np.ones(len(inputs.X), bool), spec.scheme.responses
    if inputs.weights is not None:
        weights = gathered(inputs.weights)
        require("weights", weights, _is_amount(weights), "weights must be finite and not negative.")
        counts = weights > 0
        if not (counts.any() or is_all_penalised(inputs, spec)):
            raise InputError(f"All weights are 0, so there is nothing to fit. {PRIOR_HINT}")

    advice = " Fill it in, or drop the row or give it weight 0."
    if isinstance(spec.model, Conditional):
        groups = np.ones(spec.model.count(len(counts)), bool) if inputs.weights is None else counts
        return _check_choices(inputs, spec, spec.model, spec.model.repeated(groups), advice)
    require_finite("X", inputs.X, counts, advice)
    require_finite("y", inputs.y, counts, advice)
    require_offset(inputs.offset, counts, spec.scheme, advice)
    y: Any = gathered(inputs.y).astype(np.float64, copy=False)
    is_idle = ~counts.reshape(-1, *[1] * (y.ndim - 1))
    if y.ndim > 1 and responses.num_logits > 1:
        require("y", y, is_idle | (y >= 0), "probabilities must not be negative.")
        y = np.where(is_idle, 0, y)
        rule = (
            "each row of probabilities must sum to 1. Divide it by its sum, and if it held counts, "
            "pass that sum as its weight. For labels that are not exclusive, use fit_logistic."
        )
        require("The sum of y", y.sum(1), ~counts | responses.accepts(y), rule)
    else:
        require("y", y, is_idle | responses.accepts(y), responses.rule)
    if inputs.offset is not None and spec.family.can_mask:
        offset: Any = gathered(inputs.offset)
        for row in np.flatnonzero(counts & ~responses.accepts_offset(offset, y))[:1]:
            k = int(y[row]) if y.ndim == 1 else np.where(offset[row] == -np.inf, y[row], 0).argmax()
            rule = f"that masks class {k}, which y gives to this row."
            raise _bad_value("offset", (row, k), -np.inf, rule)


def _check_choices(
    inputs: Inputs, spec: Spec, family: Conditional, counts: Any, advice: str
) -> None:
    """Positions are given in the shapes that the user passed."""
    X: Any = gathered(inputs.X)
    y: Any = gathered(inputs.y)
    offset = np.zeros(len(y)) if inputs.offset is None else gathered(inputs.offset)
    shape = (-1, family.group_size) if family.group_size else (-1,)
    X, y, offset, counts = (x.reshape(*shape, *x.shape[1:]) for x in (X, y, offset, counts))
    is_masked, rule = offset == -np.inf, f"values must be finite.{advice}"
    require("offset", offset, ~(counts & is_masked & (y == 1)), "that masks a chosen alternative.")
    is_idle = ~counts | is_masked | (y == UNAVAILABLE)
    require("X", X, np.isfinite(X) | is_idle[..., None], rule)
    require("offset", offset, np.isfinite(offset) | is_idle, rule)
    require("y", y, family.accepts(y) | ~counts, "it must be 1 if chosen, and otherwise 0.")
    marks: Any = np.where(is_idle, UNAVAILABLE, y).ravel()
    tells = family.by_run(lambda _, y: (y == 1).any(1) & (y == 0).any(1), marks)
    if not (tells.any() or is_all_penalised(inputs, spec)):
        raise InputError(
            "No group has both a chosen alternative and one that was passed over, so there is "
            "nothing to fit."
        )


def require_offset(offset: Any, counts: np.ndarray, scheme: Scheme, advice: str = "") -> None:
    """Raise an `InputError` unless it is finite, or masks some classes where a scheme allows it."""
    if offset is None:
        return
    if scheme.family.can_mask:
        offset = gathered(offset)
        is_masked = offset == -np.inf
        rule = "so is the rest of its row, which masks every class."
        require("offset", offset, ~(counts & is_masked.all(1))[:, None], rule)
        offset = np.where(is_masked, 0, offset)
    elif scheme.num_classes:
        advice += " Only softmax takes -inf, which masks a class."
    require_finite("offset", offset, counts, advice)


def has_free_intercept(inputs: Inputs, spec: Spec) -> bool:
    return spec.intercept and inputs.intercept_l2 is None


def is_all_penalised(inputs: Inputs, spec: Spec) -> bool:
    l1, l2 = (np.asarray(0 if x is None else x) for x in (inputs.l1, inputs.l2))
    is_held = np.broadcast_to((l1 != 0) | (l2 != 0), inputs.X.shape[1]).all()
    return bool(is_held) and not (has_free_intercept(inputs, spec) or spec.firth)


def are_proportions(y: Any, weights: Any, scheme: Scheme, traced: bool) -> Any:
    """Whether y has the variance of counted outcomes. A concrete one must have."""
    if (found := _fractions(y, weights, scheme, traced)) is None:
        return True
    y, _, is_counted = found
    if traced:
        return xp.all(is_counted)
    rule = (
        "the classical variance holds only for labels and counts, or for proportions and rates "
        "whose weights are their trials or exposures. Otherwise use the sandwich, such as "
        "cov='HC0'."
    )
    require("y", y, is_counted, rule)
    return True


def signs_of_trials(y: Any, weights: Any, scheme: Scheme, traced: bool) -> tuple[Any, Any]:
    """Whether y holds fractions, and whether its weights turn them all into whole counts."""
    if weights is None or (found := _fractions(y, weights, scheme, traced)) is None:
        return False, True
    return xp.any(found[1]), xp.all(found[2])


def are_copies(has_fractions: Any, are_counted: Any, traced: bool) -> Any:
    """Whether weights can be taken as copies of their rows. Concrete ones must be."""
    if traced and has_fractions is not False:
        return ~(has_fractions & are_counted)
    if has_fractions and are_counted:
        raise InputError(
            "The weights turn the fractions in y into whole counts, as trials or exposures do. But "
            "here a weight copies its row, which would make the errors far too small. Give each "
            "class of a row its own row, weighted by its count; or in infer, bootstrap and screen, "
            "pass the weights as var_weights. If they are copies, repeat the rows."
        )
    return True


def failed_unless(holds: Any, fit: Fit) -> Fit:
    """A trace cannot raise, so a check that does not hold fails the fit."""
    if holds is True:
        return fit
    return replace(fit, status=xp.where(holds, fit.status, np.int32(Status.INVALID_INPUT)))


def _fractions(y: Any, weights: Any, scheme: Scheme, traced: bool) -> tuple[Any, Any, Any] | None:
    """y, its fractions with weight, and where it is counted. None if it is plainly all counts."""
    is_counted = scheme.num_classes or scheme.family.has_counts
    if not is_counted or y.dtype.kind in "biu" or (scheme.is_multiclass and y.ndim == 1):
        return None
    y = xp.stop_gradient(y) if traced else gathered(y)
    is_fraction = y > xp.floor(y)
    if not (traced or is_fraction.any()):
        return None
    if weights is None:
        return y, is_fraction, ~is_fraction
    weights = xp.stop_gradient(weights) if traced else gathered(weights)
    dtype = np.promote_types(y.dtype, np.float32)
    weights = weights.astype(dtype).reshape(-1, *[1] * (y.ndim - 1))
    with np.errstate(all="ignore"):
        are_trials = is_whole(weights) | scheme.family.has_counts
        is_counted = ~is_fraction | (are_trials & is_whole(weights * y.astype(dtype)))
    return y, is_fraction & (weights > 0), is_counted


def is_whole(counts: Any) -> Any:
    """To within float32's rounding."""
    return abs(counts - xp.round(counts)) <= 1e-6 * abs(counts)


def require_finite(name: str, values: Any, counts: np.ndarray, advice: str = "") -> None:
    """Raise an `InputError` for the first NaN or infinity in the rows that count."""
    rule = f"values must be finite.{advice}"
    if isinstance(values, Compressed):
        rows, columns, found = sparse_entries(values, ~np.isfinite(values.values))
        for at in np.flatnonzero(counts[rows])[:1]:
            raise _bad_value(name, (rows[at], columns[at]), found[at], rule)
    elif is_sharded(values):
        if first := sharded.first_not_finite(values, counts):
            raise _bad_value(name, *first, rule)
    else:
        values = np.asarray(values)
        is_idle = ~counts.reshape(-1, *[1] * (values.ndim - 1))
        require(name, values, np.isfinite(values) | is_idle, rule)


def sparse_entries(X: Compressed, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows, columns and values of the chosen entries."""
    starts = np.asarray(X.starts)
    places = np.flatnonzero(chosen[: starts[-1]])
    rows = np.searchsorted(starts, places, side="right") - 1
    return rows, np.asarray(X.columns)[places], np.asarray(X.values)[places]


def require(name: str, values: np.ndarray, good: Any, rule: str) -> None:
    """Raise an `InputError` that names the first position where `good` is false."""
    if np.all(good):
        return
    position = np.unravel_index(np.argmin(np.broadcast_to(good, values.shape)), values.shape)
    raise _bad_value(name, position, values[position], rule)


def _bad_value(name: str, position: tuple[Any, ...], value: Any, rule: str) -> InputError:
    index = f"[{', '.join(map(str, position))}]" if position else ""
    place = f" (row {position[0]}, column {position[1]})" if len(position) == 2 else ""
    return InputError(f"{name}{index}{place} is {float(value):.15g}, but {rule}")


def _is_amount(values: np.ndarray) -> Any:
    return np.isfinite(values) & (values >= 0)
