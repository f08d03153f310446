r"""The upper tail of :math:`u = \ln F`, from which the t, chi-squared and normal tails follow.

With :math:`a` and :math:`b` half the degrees of freedom, the density of :math:`u` is proportional
to :math:`e^{au} / (b + a e^u)^{a + b}`: smooth, log-concave, and highest at 0. So one fixed
quadrature rule integrates any tail relative to the density at its edge, with no underflow, no
gamma function and no loop whose length depends on the values.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Float

from jaxreg.backend import xp
from jaxreg.backend.control import repeat
from jaxreg.models.host import Values

# The trapezoid rule after s = exp(t - exp(-t)), which makes both ends decay double-exponentially.
_STEP = 1 / 16
_GRID = np.arange(-3.5, 6.5, _STEP)
_NODES = np.exp(_GRID - np.exp(-_GRID))
_WEIGHTS = _STEP * _NODES * (1 + np.exp(-_GRID))

_NEWTON_STEPS = 7
_LARGE_EXPONENT = 40.0  # exp(-40) is below the rounding error of either precision
_VALUES_PER_CHUNK = 512


class _Density(NamedTuple):
    """The density of ``sign * u``, where the sign is chosen to make a <= b."""

    sign: Float[Values, "..."]
    a: Float[Values, "..."]
    total: Float[Values, "..."]  # a + b
    b_is_infinite: Values
    log_area: Float[Values, "..."]  # with the density scaled to 1 at its mode


def log_tail(u: Values, a: Values, b: Values) -> Float[Values, "..."]:
    """ln P(ln F > u), for F on 2a and 2b degrees of freedom."""

    def evaluate(u: Values, a: Values, b: Values) -> Values:
        limit = xp.where(u > 0, -xp.inf, 0)
        value, _ = _log_tail_and_density(_density(a, b), xp.where(xp.isinf(u), 0, u))
        return xp.where(xp.isinf(u) & ~xp.isnan(value), limit, value)

    return _in_chunks(evaluate, u, a, b)


def lower_constant(a: Values, b: Values) -> Float[Values, "..."]:
    """The c for which P(F < x) approaches c x^a as x falls to 0, where ln F is of no use."""
    density = _density(a, b)
    # At u = -inf, ln density(u) - a u is (a + b) ln(1 + a / b).
    b = xp.where(density.sign > 0, density.total - a, b)
    return xp.exp(density.total * xp.log1p(a / b) - density.log_area) / a


def inverse_tail(q: Values, a: Values, b: Values) -> Float[Values, "..."]:
    """The u at which P(ln F > u) = q."""

    def evaluate(q: Values, a: Values, b: Values) -> Values:
        # Solve in the smaller tail: the lower tail of ln F is the upper tail of ln (1 / F).
        lower = q > 0.5
        q, a, b = xp.where(lower, 1 - q, q), xp.where(lower, b, a), xp.where(lower, a, b)
        u = _solve(xp.log(xp.where(q == 0, 0.5, q)), a, b)
        return xp.where(lower, -1, 1) * xp.where((q == 0) & ~xp.isnan(u), xp.inf, u)

    return _in_chunks(evaluate, q, a, b)


def _solve(log_q: Values, a: Values, b: Values) -> Float[Values, "..."]:
    """Newton's method, which cannot overshoot a concave function's root from the far side."""
    density = _density(a, b)

    def step(_: Any, u: Values) -> Values:
        value, log_density = _log_tail_and_density(density, u)
        return u + (value - log_q) * xp.exp(value - log_density)

    def deviation(shape: Values) -> Values:
        return xp.sqrt(-2 * log_q) / xp.sqrt(shape) - log_q / shape

    # Chernoff's bounds on the numerator and the denominator of F start it on the far side.
    u = xp.log1p(deviation(a)) + deviation(b)
    return repeat(_NEWTON_STEPS, step, u)


def _density(a: Values, b: Values) -> _Density:
    is_single = not (xp.is_jax(a) or xp.is_jax(b)) and a.ndim == b.ndim == 0
    return _kept_density(a[()], b[()]) if is_single else _integrate(a, b)


@lru_cache
def _kept_density(a: np.float64, b: np.float64) -> _Density:
    """Kept, as its area takes as long as a table's tails, and most calls ask for the same one."""
    return _integrate(a, b)


def _integrate(a: Values, b: Values) -> _Density:
    sign = xp.where(a > b, -1, 1).astype(a.dtype)
    # At a tie, minimum and maximum would share out the slopes.
    a, b = xp.where(a > b, b, a), xp.where(a > b, a, b)
    a = xp.where((a > 0) & (a < xp.inf), a, xp.nan)
    # As good as infinite, yet leaving a / b room above the underflow threshold.
    huge = float(np.finfo(a.dtype).tiny / np.finfo(a.dtype).eps ** 1.5) ** -1
    total = a + xp.minimum(b, huge)
    both_ways = xp.asarray([-1, 1], a.dtype)
    halves = _area(a[..., None], total[..., None], (a / total)[..., None], both_ways)
    return _Density(sign, a, total, b == xp.inf, xp.log(halves.sum(-1)))


def _log_tail_and_density(density: _Density, u: Values) -> tuple[Values, Values]:
    return _differentiable(density, u) if xp.is_jax(u) else _evaluate(density, u)[:2]


@jax.custom_jvp
def _differentiable(density: _Density, u: Values) -> tuple[Values, Values]:
    return _evaluate(density, u)[:2]


@partial(_differentiable.defjvp, symbolic_zeros=True)
def _(primals: tuple[_Density, Values], tangents: tuple[_Density, Values]) -> Any:
    """The slope in u is minus the hazard. Autodiff of the quadrature would lose it to rounding."""
    with jax.numpy_rank_promotion("allow"):  # JAX may trace a rule after the call has returned.
        return _with_slopes(primals, tangents)


def _with_slopes(primals: tuple[_Density, Values], tangents: tuple[_Density, Values]) -> Any:
    (density, u), (changes, step) = primals, tangents
    results = value, log_density = _differentiable(density, u)
    slopes = jax.tree.map(jnp.zeros_like, results)
    if not isinstance(step, SymbolicZero):
        (_, log_density, exact), (_, by_u, _) = jax.jvp(partial(_evaluate, density), [u], [step])
        log_hazard = log_density - value
        slopes = -jnp.exp(log_hazard + lax.stop_gradient(exact - log_hazard)) * step, by_u
    if moved := {k: x for k, x in changes._asdict().items() if not isinstance(x, SymbolicZero)}:
        at = {k: getattr(density, k) for k in moved}
        by_shape = jax.jvp(lambda at: _evaluate(density._replace(**at), u)[:2], [at], [moved])[1]
        slopes = jax.tree.map(jnp.add, slopes, by_shape)
    return results, slopes


def _evaluate(density: _Density, u: Values) -> tuple[Values, Values, Values]:
    """The logarithms of the tail, the density and their ratio, which is the hazard."""
    sign, a, total, b_is_infinite, log_area = density
    v, share = sign * u, a / total
    gamma_limit = a * (v - xp.expm1(xp.where(b_is_infinite, v, 0)))
    log_density = xp.where(b_is_infinite, gamma_limit, _log_ratio(a, total, share, v)) - log_area

    # Integrate away from the mode, and take the complement if that was the other tail.
    decay = xp.exp(xp.where(v > 0, -v, v))
    up, down = share * xp.where(v > 0, 1, decay), (1 - share) * xp.where(v > 0, decay, 1)
    upper = u >= 0
    area = _area(a, total, up / (up + down), xp.where(upper, sign, -sign))
    outer = log_density + xp.log(area)
    value = xp.where(upper, outer, xp.log1p(-xp.exp(outer)))
    return value, log_density, xp.where(upper, -xp.log(area), log_density - value)


def _area(a: Values, total: Values, share: Values, direction: Values) -> Float[Values, "..."]:
    """The area to one side of a point, in units of the density there."""
    slope, curvature = a - total * share, total * share * (1 - share)
    width = 1 / (xp.abs(slope) + xp.sqrt(curvature + np.finfo(a.dtype).tiny))
    steps = (direction * width)[..., None] * xp.asarray(_NODES, a.dtype)
    heights = xp.exp(_log_ratio(a[..., None], total[..., None], share[..., None], steps))
    return width * (heights @ xp.asarray(_WEIGHTS, a.dtype))


def _log_ratio(a: Values, total: Values, share: Values, step: Values) -> Float[Values, "..."]:
    """ln density(u + step) - ln density(u), where ``share`` is a e^u / (b + a e^u)."""
    near = xp.log1p(share * xp.expm1(xp.minimum(step, _LARGE_EXPONENT)))
    far = xp.logaddexp(0, xp.log(xp.maximum(share, np.finfo(a.dtype).tiny)) + step)
    return a * step - total * xp.where(step < _LARGE_EXPONENT, near, far)


def _in_chunks(evaluate: Callable[..., Values], *arrays: Values) -> Float[Values, "..."]:
    """NumPy stores every value's quadrature nodes, so give it a few values at a time."""
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    size = int(np.prod(shape))
    if xp.is_jax(arrays[0]) or size <= _VALUES_PER_CHUNK:
        return evaluate(*arrays)
    flat = [np.broadcast_to(x, shape).ravel() if x.ndim else x for x in arrays]
    chunks = [
        evaluate(*(x[start : start + _VALUES_PER_CHUNK] if x.ndim else x for x in flat))
        for start in range(0, size, _VALUES_PER_CHUNK)
    ]
    return np.concatenate(chunks).reshape(shape)
