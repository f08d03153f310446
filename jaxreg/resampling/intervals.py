"""Standard errors and percentile intervals from bootstrap replicates."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, Int

from jaxreg.backend import xp
from jaxreg.errors import InputError
from jaxreg.maths.losses import Params
from jaxreg.models.arrays import as_numbers
from jaxreg.models.host import Values, nan_unless, on_host
from jaxreg.models.inputs import read_scalar
from jaxreg.models.result import Fit


class BootstrapInterval(NamedTuple):
    """What :func:`bootstrap_interval` finds. The first three have the form of one replicate.

    Attributes
    ----------
    se
        The standard deviation of the replicates that hold a value.
    conf_low
        The lower end of the percentile interval.
    conf_high
        Its upper end.
    failed
        How many replicates lack any of their values.

    Examples
    --------
    >>> import numpy as np, jaxreg
    >>> values = np.arange(1.0, 200.0)
    >>> values[99:101] = np.nan
    >>> se, low, high, failed = jaxreg.bootstrap_interval(values)
    >>> print(low, high, failed)
    3.0 197.0 2
    """

    se: Any
    conf_low: Any
    conf_high: Any
    failed: Int[Values, ""]


def bootstrap_interval(replicates: Fit | ArrayLike, level: ArrayLike = 0.95) -> BootstrapInterval:
    """Standard errors and percentile intervals that allow for failed replicates.

    The ends are the k-th smallest and the k-th largest of B replicates, where k is
    ``(B + 1) * (1 - level) / 2`` rounded down. A failed replicate might have fallen anywhere, so
    it counts as beyond both ends, for each value that it lacks. With k such failures or more, or
    k = 0, that value's interval is unbounded.

    Parameters
    ----------
    replicates
        The result of :func:`bootstrap`, which gives a :class:`Params` for each figure, with NaN
        for aliased columns. Or an array of any statistic, with the replicates along its first
        axis and NaN for those that failed.
    level
        The coverage of the intervals.

    Examples
    --------
    >>> import numpy as np, jaxreg
    >>> interval = jaxreg.bootstrap_interval(np.arange(1.0, 1000.0), level=0.9)
    >>> print(interval.conf_low, interval.conf_high)
    50.0 950.0
    """
    is_fit = isinstance(replicates, Fit)
    along = as_numbers(
        "replicates", replicates.status if isinstance(replicates, Fit) else replicates
    )
    if along.ndim == 0 or len(along) < 2 or (is_fit and along.ndim > 1):
        raise InputError(
            "replicates must have one leading axis of 2 or more, as the result of bootstrap has, "
            f"but its {'batch' if is_fit else 'array'} has shape {along.shape}."
        )
    level = level if isinstance(level, float) else read_scalar("level", level)
    if isinstance(replicates, Fit):
        interval = _of_params(replicates.params, replicates.aliased, level)
    else:
        interval = _of_array(along, level)
    return interval._replace(failed=interval.failed.astype(np.int32))


@on_host
def _of_params(params: Params, aliased: Values, level: Any) -> BootstrapInterval:
    coef, intercept = (_summarise(values, level) for values in params)
    is_aliased = aliased.any(0).reshape(-1, *[1] * (params.coef.ndim - 2))
    is_aliased = is_aliased & ~(abs(params.coef) > 0).any(0)
    coef = jax.tree.map(lambda figure: xp.where(is_aliased, xp.nan, figure), coef[:3])
    lacks = [xp.isnan(values).any(tuple(range(1, values.ndim))) for values in params]
    return BootstrapInterval(
        *map(Params, coef, intercept, strict=False), (lacks[0] | lacks[1]).sum()
    )  # type: ignore[call-arg]


@on_host
def _of_array(values: Values, level: Any) -> BootstrapInterval:
    return _summarise(values * 1.0, level)


def _summarise(values: Float[Values, "B ..."], level: Values) -> BootstrapInterval:
    total = len(values)
    valid = nan_unless(
        (level > 0) & (level < 1),
        lambda: f"level is {level:g}, but it must lie between 0 and 1, as 0.95 does.",
    )
    is_failed = xp.isnan(values)
    kept = total - is_failed.sum(0, keepdims=True)
    # The allowance is for the rounding of a level such as 0.9.
    rank = xp.floor((total + 1) * (1 - level + 1e-7) / 2).astype(kept.dtype) - (total - kept)

    def lower_end(values: Values) -> Values:
        end = xp.take_along_axis(xp.sort(values, axis=0), xp.clip(rank - 1, 0, total - 1), axis=0)
        return xp.where(rank > 0, end, -xp.inf)[0] * valid

    count = kept.astype(values.dtype)
    mean = xp.where(is_failed, 0, values).sum(0, keepdims=True) / count
    squares = xp.where(is_failed, 0, values - mean) ** 2
    se = xp.sqrt(squares.sum(0) / xp.maximum(count[0] - 1, 0))
    failed = is_failed.any(tuple(range(1, values.ndim))).sum()
    return BootstrapInterval(se, lower_end(values), -lower_end(-values), failed)
