"""Plots against the penalty: the coefficients' paths, and the cross-validated score."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from jaxreg.errors import InputError
from jaxreg.plot import canvas
from jaxreg.tuning.paths import Path
from jaxreg.tuning.validation import CrossValidation

if TYPE_CHECKING:
    from jaxreg.formula import Tuning

_NAMED_LINES = 6


def path(
    result: "Path | CrossValidation | Tuning",
    names: Sequence[str] | None = None,
    *,
    outcome: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each coefficient against the penalty, which weakens to the right.

    The six that last longest as it strengthens are coloured, and named by ``names``. With several
    classes or responses, ``outcome`` is the number of the one to show.

    Examples
    --------
    >>> import jaxreg
    >>> from jaxreg import plot
    >>> fits = jaxreg.fit_path([[-1.0], [1.0]], [0.0, 4.0], length=3)
    >>> [text.get_text() for text in plot.path(fits, ["dose"]).get_legend().get_texts()]
    ['dose']
    """
    names = getattr(result, "terms", None) if names is None else list(names)
    validation = getattr(result, "validation", result)
    fits = getattr(validation, "path", validation)
    if not isinstance(fits, Path):
        raise InputError(f"This plot needs a path or its validation, not {type(result).__name__}.")
    _refuse_batch(fits)
    coef = np.asarray(fits.coef)
    if outcome not in (range(coef.shape[2]) if coef.ndim == 3 else [None]):
        choices = f"a number from 0 to {coef.shape[2] - 1}" if coef.ndim == 3 else "None"
        raise InputError(f"For this path, outcome must be {choices}, but is {outcome!r}.")
    names = [f"column {j}" for j in range(coef.shape[1])] if names is None else names
    if len(names) != coef.shape[1]:
        raise InputError(f"There are {len(names)} names for {coef.shape[1]} columns.")

    ax, penalty, order = _penalty_axes(fits, ax)
    coef = (coef if outcome is None else coef[..., outcome])[order]
    used = np.flatnonzero(coef.any(0))
    entry = (coef[:, used] != 0).argmax(0)
    ranked = used[np.lexsort((-np.abs(coef[entry, used]), entry))]
    named, others = ranked[:_NAMED_LINES], ranked[_NAMED_LINES:]
    ax.axhline(0, **canvas.GUIDE)
    if len(others):
        ax.plot(penalty[order], coef[:, others], color="0.7", linewidth=0.7)
    lines = [ax.plot(penalty[order], coef[:, j], color=f"C{k}")[0] for k, j in enumerate(named)]
    if isinstance(validation, CrossValidation):
        ax.axvline(penalty[validation.best], **canvas.GUIDE)
    if lines:
        canvas.legend(ax, lines, [names[j] for j in named], **canvas.BESIDE)
    ax.set_ylabel("coefficient")
    return ax


def cross_validation(result: "CrossValidation | Tuning", *, ax: Axes | None = None) -> Axes:
    """The held-out score against the penalty, with one standard error and both choices marked.

    Examples
    --------
    >>> import jaxreg
    >>> from jaxreg import plot
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [0.0, 1.0, 2.0, 3.0]
    >>> result = jaxreg.cross_validate(None, X, y, l1=[2.0, 0.5], folds=[0, 1, 0, 1])
    >>> plot.cross_validation(result).get_xlabel()
    'penalty l1'
    """
    validation = getattr(result, "validation", result)
    if not isinstance(validation, CrossValidation):
        raise InputError(f"This plot needs a cross-validation, not {type(result).__name__}.")
    _refuse_batch(validation.path)
    ax, penalty, order = _penalty_axes(validation.path, ax)
    mean, se = np.asarray(validation.mean), np.asarray(validation.se)
    low, high = (mean - se)[order], (mean + se)[order]
    ax.fill_between(penalty[order], low, high, color="C0", alpha=0.2, linewidth=0)
    ax.plot(penalty[order], mean[order], color="C0")
    best, one_se = int(validation.best), int(validation.one_se)
    ax.axhline(mean[best] + se[best], **canvas.GUIDE)
    marks = ax.plot(penalty[best], mean[best], "o", color="C1")
    marks += ax.plot(penalty[one_se], mean[one_se], "s", color="C2", fillstyle="none", markersize=8)
    canvas.legend(ax, marks, ["best", "within one standard error"])
    ax.set_ylabel("held-out score")
    return ax


def _refuse_batch(fits: Path) -> None:
    if fits.l2.ndim > 1:
        raise InputError(
            f"This plot needs one path, but there is a batch of shape {fits.l2.shape[:-1]}. Pick "
            "one with jax.tree.map(lambda x: x[0], result)."
        )


def _penalty_axes(fits: Path, ax: Axes | None) -> tuple[Axes, np.ndarray, np.ndarray]:
    """Axes over the penalty that varies, its values, and their order from the strongest."""
    name = "l1" if np.ptp(np.asarray(fits.l1)) > 0 or not np.any(fits.l2) else "l2"
    penalty, ax = np.asarray(getattr(fits, name)), canvas.axes(ax)
    if penalty.min() > 0:
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=penalty[penalty > 0].min(initial=1))
    ax.xaxis.set_inverted(True)
    ax.set_xlabel(f"penalty {name}")
    return ax, penalty, np.argsort(-penalty, kind="stable")
