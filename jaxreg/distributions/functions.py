"""The functions of :mod:`jaxreg.distributions`, each as a case of the F distribution."""

import math
from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from scipy import special

from jaxreg.backend import xp
from jaxreg.distributions.tails import inverse_tail, log_tail, lower_constant
from jaxreg.models.host import Values, on_host


@on_host
def normal_sf(x: Values) -> Float[Values, "..."]:
    """:math:`P(Z > x)` for a standard normal :math:`Z`.

    Examples
    --------
    >>> from jaxreg import distributions
    >>> print(f"{distributions.normal_sf(10.0):.6e}")
    7.619853e-24
    """
    return t_sf(x, np.inf)


@on_host
def normal_logsf(x: Values) -> Float[Values, "..."]:
    r""":math:`\ln P(Z > x)` for a standard normal :math:`Z`.

    Examples
    --------
    >>> from jaxreg import distributions
    >>> print(f"{distributions.normal_logsf(100.0):.4f}")
    -5005.5242
    """
    return t_logsf(x, np.inf)


@on_host
def normal_isf(q: Values) -> Float[Values, "..."]:
    """The :math:`x` with :math:`P(Z > x) = q` for a standard normal :math:`Z`.

    Examples
    --------
    >>> from jaxreg import distributions
    >>> print(f"{distributions.normal_isf(0.025):.6f}")
    1.959964
    """
    # A quantile plot asks for one value per row, where the libraries' rational approximation is
    # far quicker than root finding.
    if not xp.is_jax(q):
        return 0 - special.ndtri(q)
    import jax.scipy.special  # It is slow to import.

    return 0 - jax.scipy.special.ndtri(q)


@on_host
def t_sf(x: Values, df: Values) -> Float[Values, "..."]:
    """:math:`P(T > x)` for Student's :math:`T` on ``df`` degrees of freedom.

    Examples
    --------
    >>> from jaxreg import distributions
    >>> print(f"{distributions.t_sf(1.0, df=1):.6f}")
    0.250000
    """
    return xp.exp(t_logsf(x, df))


@on_host
def t_logsf(x: Values, df: Values) -> Float[Values, "..."]:
    r""":math:`\ln P(T > x)` for Student's :math:`T` on ``df`` degrees of freedom.

    Examples
    --------
    >>> from jaxreg import distributions
    >>> print(f"{distributions.t_logsf(100.0, df=1000):.4f}")
    -1203.2731
    """

    def by_tail(x: Values) -> Values:
        beyond = two_sided_log_p(x, df) - math.log(2)
        return xp.where(x > 0, beyond, xp.log1p(-xp.exp(beyond)))

    if not xp.is_jax(x):
        return by_tail(x)
    peak, third, fifth, reach = _about_zero(df)

    def by_series(x: Values) -> Values:
        return xp.log(0.5 - peak * (x - third * x**3 + fifth * x**5))

    return _either(abs(x) < reach, x, by_series, 0, by_tail, 1)


@on_host
def t_isf(q: Values, df: Values) -> Float[Values, "..."]:
    """The :math:`x` with :math:`P(T > x) = q` for Student's :math:`T`.

    Examples
    --------
    >>> from jaxreg import distributions
    >>> print(f"{distributions.t_isf(0.025, df=10):.6f}")
    2.228139
    """

    def by_tail(q: Values) -> Values:
        log_square = inverse_tail(2 * xp.minimum(q, 1 - q), xp.full_like(df, 0.5), df / 2)
        return xp.sign(0.5 - q) * xp.exp(log_square / 2)

    if not xp.is_jax(q):
        return by_tail(q)
    peak, third, fifth, reach = _about_zero(df)

    def by_series(q: Values) -> Values:
        x = (0.5 - q) / peak
        return x + third * x**3 + (3 * third**2 - fifth) * x**5

    return _either(abs(0.5 - q) < peak * reach, q, by_series, 0.5, by_tail, 0.25)


@on_host
def chi2_sf(x: Values, df: Values) -> Float[Values, "..."]:
    r""":math:`P(\chi^2 > x)` on ``df`` degrees of freedom.

    Examples
    --------
    >>> from jaxreg import distributions
    >>> print(f"{distributions.chi2_sf(2.0, df=2):.6f}")  # exp(-1)
    0.367879
    """
    return xp.exp(chi2_logsf(x, df))


@on_host
def chi2_logsf(x: Values, df: Values) -> Float[Values, "..."]:
    r""":math:`\ln P(\chi^2 > x)` on ``df`` degrees of freedom.

    Examples
    --------
    >>> from jaxreg import distributions
    >>> print(f"{distributions.chi2_logsf(10_000.0, df=2):.4f}")
    -5000.0000
    """
    return _scaled_f_logsf(x, df, df, xp.constant(np.inf, df))


@on_host
def chi2_isf(q: Values, df: Values) -> Float[Values, "..."]:
    r"""The :math:`x` with :math:`P(\chi^2 > x) = q` on ``df`` degrees of freedom.

    Examples
    --------
    >>> from jaxreg import distributions
    >>> print(f"{distributions.chi2_isf(0.05, df=1):.6f}")
    3.841459
    """
    return df * f_isf(q, df, np.inf)


@on_host
def f_sf(x: Values, df1: Values, df2: Values) -> Float[Values, "..."]:
    """:math:`P(F > x)` on ``df1`` and ``df2`` degrees of freedom.

    Examples
    --------
    >>> from jaxreg import distributions
    >>> print(f"{distributions.f_sf(3.0, df1=2, df2=2):.6f}")  # 1 / (1 + x)
    0.250000
    """
    return xp.exp(f_logsf(x, df1, df2))


@on_host
def f_logsf(x: Values, df1: Values, df2: Values) -> Float[Values, "..."]:
    r""":math:`\ln P(F > x)` on ``df1`` and ``df2`` degrees of freedom.

    Examples
    --------
    >>> from jaxreg import distributions
    >>> print(f"{distributions.f_logsf(5000.0, df1=2, df2=10_000):.4f}")  # -5000 ln 2
    -3465.7359
    """
    return _scaled_f_logsf(x, 1.0, df1, df2)


@on_host
def f_isf(q: Values, df1: Values, df2: Values) -> Float[Values, "..."]:
    """The :math:`x` with :math:`P(F > x) = q` on ``df1`` and ``df2`` degrees of freedom.

    Examples
    --------
    >>> from jaxreg import distributions
    >>> print(f"{distributions.f_isf(0.05, df1=3, df2=20):.6f}")
    3.098391
    """
    a, b = xp.where(df1 < xp.inf, df1 / 2, xp.nan), df2 / 2

    def by_tail(q: Values) -> Values:
        return xp.exp(inverse_tail(q, a, b))

    def at_one(q: Values) -> Values:
        return (1 - q) ** (1 / a) * lower_constant(a, b) ** (-1 / a)

    return _either(q == 1, q, at_one, 0, by_tail, 0.5) if xp.is_jax(q) else by_tail(q)


def two_sided_log_p(t: Values, df: Values) -> Float[Values, "..."]:
    """ln P(|T| > |t|): the square of T is F on 1 and ``df`` degrees of freedom."""

    def by_quadrature(t: Values, df: Values) -> Values:
        # The logarithm's slope at 0 is infinite, and would spoil other values' derivatives.
        size = xp.where(t == 0, 0, abs(t))
        return log_tail(2 * xp.log(size), xp.full_like(df, 0.5), df / 2)

    if xp.is_jax(t) or not _suits_scipy(df):
        return by_quadrature(t, df)
    size = abs(t)
    p = 2 * (special.ndtr(-size) if df == np.inf else special.stdtr(df, -size))
    # Near underflow, and near 1, the logarithm needs digits that p has lost.
    log_p, is_hard = np.asarray(np.log(p)), (p < 1e-250) | (p > 0.999) | (size > 1e100)
    if np.count_nonzero(is_hard):
        log_p[is_hard] = by_quadrature(np.asarray(t)[is_hard], df)
    return log_p


def two_sided_critical_value(level: Values, df: Values) -> Float[Values, "..."]:
    """The t with P(|T| < t) = level."""
    if xp.is_jax(level) or not (_suits_scipy(df) and 0 < level < 1):
        return t_isf(xp.where((level > 0) & (level < 1), 1 - level, np.nan) / 2, df)
    if df == np.inf:
        return math.sqrt(2) * special.erfinv(level)
    # These are t² / (df + t²) and 1 less that. Each keeps its digits where it is small.
    share = special.betaincinv(0.5, df / 2, level)
    rest = 1 - share if share < 0.5 else special.betaincinv(df / 2, 0.5, 1 - level)
    return np.sqrt(df * share / rest)


def _suits_scipy(df: Values) -> bool:
    """A table has one df, for which SciPy is many times quicker than quadrature."""
    return not (xp.is_jax(df) or df.ndim) and (1 <= float(df) <= 1e9 or float(df) == np.inf)


def _scaled_f_logsf(x: Values, scale: Values, df1: Values, df2: Values) -> Float[Values, "..."]:
    """ln P(scale F > x)."""
    a, b = xp.where(df1 < xp.inf, df1 / 2, xp.nan), df2 / 2

    def by_tail(x: Values) -> Values:
        return log_tail(xp.log(xp.maximum(x / scale, 0)), a, b)

    def at_ends(x: Values) -> Values:
        power = _either(x == 0, x, lambda x: x**a, 1, xp.zeros_like, 1)
        return xp.where(x > 0, -xp.inf, 0) - power * lower_constant(a, b) / scale**a

    if not xp.is_jax(x):
        return by_tail(x)
    return _either((x <= 0) | (x == xp.inf), x, at_ends, -1, by_tail, 1)


def _about_zero(df: Values) -> tuple[Values, ...]:
    """P(0 < T < x) is peak (x - third x³ + fifth x⁵) to within rounding, for |x| < reach.

    The tails are found from ln |x|, whose slope is infinite at 0.
    """
    r = 1 / df
    reach = float(np.finfo(df.dtype).eps) ** (1 / 6) / xp.sqrt(1 + r)
    peak = lower_constant(xp.full_like(df, 0.5), df / 2) / 2
    return peak, (1 + r) / 6, (1 + r) * (1 + 3 * r) / 40, reach


def _either(
    is_first: Values,
    x: Values,
    first: Callable[[Values], Values],
    safe_for_first: float,
    second: Callable[[Values], Values],
    safe_for_second: float,
) -> Values:
    """Each branch sees a safe x where it is not chosen, or its NaN slope would leak through."""
    return xp.where(
        is_first,
        first(xp.where(is_first, x, safe_for_first)),
        second(xp.where(is_first, safe_for_second, x)),
    )
