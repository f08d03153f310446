"""Every function that a formula may call. Nothing else in a formula is ever run.

Each also takes ``x + ih`` for a tiny h, and returns its slope times h as the imaginary part:
the complex step, by which marginal effects are differentiated.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from formulaic.transforms import basis_spline, cyclic_cubic_spline, natural_cubic_spline
from numpy.typing import NDArray

type Numbers = NDArray[Any]
type State = dict[str, Any]

MAX_BASIS = 100
"""The most columns in a polynomial or spline."""


class NoSlopeError(ValueError):
    """A complex step reached a function whose slope does not describe it."""


def _power(base: Numbers, exponent: Numbers) -> Numbers:
    if np.iscomplexobj(base) and np.any((base.real == 0) & (base.imag != 0) & (exponent < 1)):
        raise NoSlopeError("a root, whose slope at 0 is infinite")
    return np.asarray(base**exponent)


SMOOTH: dict[str, tuple[int, Callable[..., Any]]] = {
    "I": (1, lambda x: x),
    "abs": (1, lambda x: x * np.sign(x.real)),
    "sqrt": (1, lambda x: _power(x, np.asarray(0.5))),
    "exp": (1, np.exp),
    "expm1": (1, np.expm1),
    "log": (1, np.log),
    "log1p": (1, np.log1p),
    "log2": (1, np.log2),
    "log10": (1, np.log10),
    "sin": (1, np.sin),
    "cos": (1, np.cos),
    "tanh": (1, np.tanh),
    "arcsinh": (1, np.arcsinh),
    "square": (1, np.square),
    "power": (2, _power),
    "minimum": (2, np.minimum),
    "maximum": (2, np.maximum),
    "clip": (3, np.clip),
    "+": (2, np.add),
    "-": (2, np.subtract),
    "*": (2, np.multiply),
    "/": (2, np.divide),
    "**": (2, _power),
}
"""Functions of each row that have a slope, with the number of their arguments."""

STEPS: dict[str, tuple[int, Callable[..., Any]]] = {
    "floor": (1, np.floor),
    "ceil": (1, np.ceil),
    "//": (2, np.floor_divide),
    "%": (2, np.mod),
    "==": (2, np.equal),
    "!=": (2, np.not_equal),
    "<": (2, np.less),
    "<=": (2, np.less_equal),
    ">": (2, np.greater),
    ">=": (2, np.greater_equal),
    "&": (2, np.logical_and),
    "|": (2, np.logical_or),
}
"""Functions of each row that jump."""


class Transform(NamedTuple):
    """A function that depends on the training rows, through plain numbers learnt from them."""

    learn: Callable[..., State]
    """From the values, their frequencies and the formula's arguments to the state."""
    apply: Callable[..., Numbers]
    """From values and the state to one column, or to a basis of several."""
    spans_intercept: bool = False


def _whole_number(value: Any, name: str, least: int) -> int:
    if not isinstance(value, int) or not least <= value <= MAX_BASIS:
        raise ValueError(f"{name} must be a whole number from {least} to {MAX_BASIS}")
    return value


def _learn_center(x: Numbers, counts: Numbers) -> State:
    return {"mean": float(np.average(x, weights=counts)), "spread": 1.0}


def _learn_scale(x: Numbers, counts: Numbers, *, ddof: float = 1) -> State:
    if x.min() == x.max():
        raise ValueError("its values are all the same")
    state = _learn_center(x, counts)
    variance = counts @ (x - state["mean"]) ** 2 / (counts.sum() - ddof)
    return state | {"spread": float(np.sqrt(variance))}


def _shift_and_scale(x: Numbers, mean: float, spread: float) -> Numbers:
    return (x - mean) / spread


def _learn_poly(x: Numbers, counts: Numbers, degree: int = 1, raw: bool = False) -> State:
    """The three-term recurrence of the polynomials that are orthonormal on the training rows."""
    _whole_number(degree, "the degree", least=1)
    if raw:
        return {"degree": degree}
    if len(np.unique(x)) <= degree:
        raise ValueError("the degree must be less than the number of different values")
    centres, norms = [], [float(np.sqrt(counts.sum()))]
    previous, current = np.zeros_like(x), np.ones_like(x) / norms[0]
    for _ in range(degree):
        centres.append(float(counts @ (x * current**2)))
        following = (x - centres[-1]) * current - norms[-1] * previous
        norms.append(float(np.sqrt(counts @ following**2)))
        previous, current = current, following / norms[-1]
    return {"degree": degree, "centres": centres, "norms": norms}


def _poly(
    x: Numbers, degree: int, centres: Sequence[float] = (), norms: Sequence[float] = ()
) -> Numbers:
    if not centres:
        return np.column_stack([x**k for k in range(1, degree + 1)])
    basis = [np.zeros_like(x), np.ones_like(x) / norms[0]]
    for k, centre in enumerate(centres):
        basis.append(((x - centre) * basis[-1] - norms[k] * basis[-2]) / norms[k + 1])
    return np.column_stack(basis[2:])


def _quantiles(x: Numbers, counts: Numbers, number: int) -> list[float]:
    """Evenly spaced inner quantiles of the values, each repeated as often as its count says."""
    order = np.argsort(x)
    ends = np.cumsum(counts[order])
    positions = np.linspace(0, ends[-1] - 1, number + 2)[1:-1]
    ranks = np.searchsorted(ends, [np.floor(positions), np.ceil(positions)], side="right")
    below, above = x[order[np.minimum(ranks, len(x) - 1)]]
    return [float(knot) for knot in below + (above - below) * (positions % 1)]


def _knots(
    x: Numbers, inner: Sequence[float], lower_bound: float | None, upper_bound: float | None
) -> list[float]:
    lower = x.min() if lower_bound is None else lower_bound
    upper = x.max() if upper_bound is None else upper_bound
    knots = [float(knot) for knot in (lower, *sorted(inner), upper)]
    if len(knots) > MAX_BASIS + 2 or not np.all(np.diff(knots) > 0):
        raise ValueError(
            f"its knots must be at most {MAX_BASIS}, distinct, and inside the range of the values, "
            f"but with both ends they are {knots[:12]}; lower df, or choose the knots"
        )
    return knots


def _learn_bs(
    x: Numbers,
    counts: Numbers,
    df: int | None = None,
    knots: Sequence[float] | None = None,
    degree: int = 3,
    *,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
) -> State:
    _whole_number(degree, "the degree", least=1)
    if df is not None:
        if knots is not None:
            raise ValueError("give either df or knots")
        knots = _quantiles(x, counts, _whole_number(df, "df", least=degree) - degree)
        lower, upper = _knots(x, (), lower_bound, upper_bound)
        # As in R, a knot on a boundary moves an eighth of the way to the next.
        if inner := [knot for knot in knots if lower < knot < upper]:
            moved = {lower: lower + (inner[0] - lower) / 8, upper: upper - (upper - inner[-1]) / 8}
            knots = [moved.get(knot, knot) for knot in knots]
        # Knots that still tie would cost the spline columns or smoothness.
        if np.any(np.diff([lower, *knots, upper]) <= 0):
            distinct = np.unique(x[(lower <= x) & (x <= upper)])
            if len(distinct) <= df:
                raise ValueError(f"there are only {len(distinct)} different values; lower df")
            knots = _quantiles(distinct, np.ones_like(distinct), len(knots))
    return {"knots": _knots(x, knots or (), lower_bound, upper_bound), "degree": degree}


def _cubic(spline: Callable[..., Any], knots_beyond_df: int) -> Transform:
    def learn(
        x: Numbers,
        counts: Numbers,
        df: int | None = None,
        knots: Sequence[float] | None = None,
        *,
        lower_bound: float | None = None,
        upper_bound: float | None = None,
    ) -> State:
        if (df is None) == (knots is None):
            raise ValueError("give either df or knots")
        if knots is None:
            distinct, inner = np.unique(x), _whole_number(df, "df", least=3) + knots_beyond_df - 2
            knots = _quantiles(distinct, np.ones_like(distinct), inner)
        if not len(knots):
            raise ValueError("it needs at least one knot")
        return {"knots": _knots(x, knots, lower_bound, upper_bound)}

    return Transform(learn, _spline(spline), spans_intercept=True)


def _spline(spline: Callable[..., Any]) -> Callable[..., Numbers]:
    def apply(x: Numbers, knots: Sequence[float], **options: Any) -> Numbers:
        if np.iscomplexobj(x):
            # formulaic's splines are real. Between knots they are low-order polynomials, on which
            # a central difference is good to about ten digits.
            step = 1e-6 * np.diff(knots).min()
            left, right = x.real - step, x.real + step
            rise = apply(right, knots, **options) - apply(left, knots, **options)
            slope = rise * (x.imag / (right - left))[:, None]
            return np.asarray(apply(x.real, knots, **options) + 1j * slope)
        ends = {"lower_bound": knots[0], "upper_bound": knots[-1], "extrapolation": "extend"}
        basis = spline(x, knots=list(knots[1:-1]), **ends, **options)
        return np.column_stack(list(basis.values()))

    return apply


TRANSFORMS = {
    "center": Transform(_learn_center, _shift_and_scale),
    "scale": Transform(_learn_scale, _shift_and_scale),
    "poly": Transform(_learn_poly, _poly),
    "bs": Transform(_learn_bs, _spline(basis_spline)),
    "cr": _cubic(natural_cubic_spline, knots_beyond_df=0),
    "cc": _cubic(cyclic_cubic_spline, knots_beyond_df=1),
}
