"""A user's own loss. Whatever the solvers know of other families must here be measured."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array, Bool, Float

from jaxreg.backend import xp
from jaxreg.backend.control import YES, count, while_loop
from jaxreg.backend.programs import holds_tracer, run_compiled, traced_once
from jaxreg.errors import InputError
from jaxreg.maths.families.family import Logits, OneLogit, PerRow, Transposed
from jaxreg.maths.special import huge
from jaxreg.precision import epsilon

Loss = Callable[[Array, Array], Any]

# NumPy arrays of any shape go through compiled kernels of these two lengths.
_SHORT, _LONG = 2**11, 2**15
_MAX_CONSTANT_STEPS = 100
_ELEMENTARY = """
    abs add add_any and broadcast_in_dim concatenate convert_element_type copy cosh div eq erf erfc
    exp expm1 ge gt integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pad pow
    reduce_max reduce_or reduce_sum reshape rsqrt select_n sign sinh slice split sqrt square squeeze
    stack stop_gradient sub tanh transpose unstack
"""


@jax.tree_util.register_static
@dataclass(frozen=True, init=False)
class Custom(OneLogit):
    """Any smooth convex loss. Its derivatives come from autodiff.

    :func:`~jaxreg.predict` gives such a fit's linear predictor, and it cannot be saved. The status
    is ``NOT_CONVEX`` if a search along ``z`` finds the loss bending down, and ``NOT_CONVERGED`` if
    there is no single optimum. ``OK`` trusts the derivatives that JAX computes.

    Parameters
    ----------
    loss
        A pure JAX function ``loss(z, y)`` of one row's linear predictor and response, which gives
        one number. The variables that it closes over are read now, and may not be traced. Each
        new function, or new value of those, compiles anew.
    is_likelihood
        Whether it is a negative log-likelihood, up to a term in ``y`` alone. Classical standard
        errors and :func:`~jaxreg.influence` hold only then, and are otherwise refused.

    Examples
    --------
    >>> import jax.numpy as jnp, jaxreg
    >>> robust = jaxreg.families.Custom(lambda z, y: jnp.hypot(0.1, z - y))
    >>> X, y = [[0.0], [1.0], [2.0], [3.0], [4.0]], [0.0, 1.0, 50.0, 3.0, 4.0]
    >>> fit = jaxreg.fit_glm(X, y, robust)
    >>> jaxreg.predict(fit, [[2.0]]).round(1).tolist()
    [2.0]
    """

    function: Loss
    is_likelihood: bool
    # The loss as it was traced in each precision, and what tells that from a later trace of it.
    _traces: dict[Any, Any] = field(compare=False, repr=False)
    _fingerprint: tuple[str | bytes, ...] = field(repr=False)

    has_steady_curvature, is_opaque = False, True

    def __init__(self, loss: Loss, is_likelihood: bool = False) -> None:
        traces = {dtype: _trace(loss, dtype) for dtype in map(np.dtype, ("float64", "float32"))}
        wide = traces[np.dtype("float64")]
        fingerprint = str(wide), *(np.asarray(x).tobytes() for x in wide.consts)
        object.__setattr__(self, "function", loss)
        object.__setattr__(self, "is_likelihood", bool(is_likelihood))
        object.__setattr__(self, "_traces", traces)
        object.__setattr__(self, "_fingerprint", fingerprint)
        with jax.enable_x64(True), _as_input_error():
            jax.eval_shape(_by_autodiff, self, np.zeros(1), np.zeros(1))

    def __reduce__(self) -> tuple[Any, ...]:
        return Custom, (self.function, self.is_likelihood)

    def __str__(self) -> str:
        return "custom"

    @property
    def rule(self) -> str:
        return "the loss is not finite for it at z = 0, 1 or y."

    def accepts(self, y: PerRow) -> Bool[Array, " n"]:
        y = xp.stop_gradient(xp.asarray(y))
        values = _evaluate(self, _trial_logits(y), y[None])
        return xp.isfinite(y) & (xp.isfinite(values.loss) & (values.y == y[None])).any(0)

    def mean(self, z: Logits) -> Logits:
        return z

    def loss(self, z: Array, y: Array) -> Array:
        return _evaluate(self, z, y).bounded()[0]

    def derivatives(self, z: Array, y: Array) -> tuple[Array, Array]:
        return _evaluate(self, z, y).bounded()[1:]

    def loss_and_gradient(self, z: Transposed, y: PerRow) -> tuple[PerRow, Transposed]:
        loss, slope, _ = _evaluate(self, z[0], y).bounded()
        return loss, slope[None]

    def margins(self, change: Logits, y: PerRow) -> Logits:
        """No finite number of values can show that a loss falls for ever."""
        return -abs(change)

    def best_constant(self, y: PerRow, weights: PerRow) -> Float[Array, " K"]:
        """Newton's method within a bracket, from the best of a few guesses."""
        y, weights = xp.stop_gradient((y, weights))
        mean = (weights * y).sum()
        guesses = xp.stack([0 * mean, mean, xp.log(xp.where(mean > 0, mean, np.e))])
        losses = (weights[None] * self.loss(guesses[:, None], y[None])).sum(1)
        start = guesses[xp.where(xp.isnan(losses), xp.inf, losses).argmin()]

        def improve(state: Any) -> Any:
            z, low, high, _, steps = state
            slopes, curvatures = (weights * x for x in self.derivatives(z[None], y))
            slope = slopes.sum()
            # Where the loss is undefined, the way back is towards the start.
            is_past = xp.where(xp.isnan(slope), z > start, slope > 0)
            low, high = xp.where(is_past, low, z), xp.where(is_past, z, high)
            newton, middle = z - slope / curvatures.sum(), (xp.arcsinh(low) + xp.arcsinh(high)) / 2
            is_level = (abs(slope) <= 100 * epsilon(z) * abs(slopes).sum()) | (newton == z)
            after = xp.where((low < newton) & (newton < high), newton, xp.sinh(middle))
            after = xp.where(is_level, z, after)
            return after, low, high, abs(after - z) > 4 * epsilon(z) * abs(z), steps + 1

        far = xp.full((), huge(y), y)
        first = start, -far, far, YES, count(0)
        return while_loop(lambda s: s[3] & (s[4] < _MAX_CONSTANT_STEPS), improve, first)[0][None]

    def curvature_change(self, z: Logits, y: PerRow, change: Logits) -> Logits:
        """Measured behind, within and beyond the move. Infinite where the loss bends down."""
        places = z[None] + xp.constant([0, -1, 0.5, 2], z)[:, None, None] * change[None]
        _, slopes, curvatures, _ = _evaluate(self, places, y[None, :, None])
        least, most = curvatures.min(0), curvatures.max(0)
        measured = xp.where(least > 0, xp.log(most / least), xp.where(most > 0, xp.inf, 0))
        # Autodiff leaves only rounding of a tail's curvature. Such a row is harmless so long as
        # the move leaves its slope nearly as it is.
        noise = 1000 * epsilon(z) * xp.where(xp.isfinite(curvatures[0]), curvatures[0], 0).max()
        of_slope = xp.where(most > 0, most * abs(change) / abs(slopes[0]), 0)
        measured = xp.where(most < noise, xp.fmin(measured, of_slope), measured)
        return xp.where(least >= -noise, measured, xp.inf)

    def is_convex(self, y: PerRow, weights: PerRow | None) -> Bool[Array, ""]:
        """Whether it lies below its chords, at distances of every size from 0 and from a few y."""
        y = xp.stop_gradient(y)
        counts = xp.isfinite(y) & (True if weights is None else weights > 0)
        low, high = xp.where(counts, y, xp.inf).min(), xp.where(counts, y, -xp.inf).max()
        middle = xp.where(counts & (y >= low / 2 + high / 2), y, xp.inf).min()
        few = xp.stack([low, middle, high] * 2)[None]
        powers = 2.0 ** np.arange(-30, 31)
        distances = xp.constant(np.r_[-powers[::-1], 0, powers], y)
        z = few * xp.constant([[0, 0, 0, 1, 1, 1]], y) + distances[:, None]
        loss = _evaluate(self, z, few).loss
        share = (z[1:-1] - z[:-2]) / (z[2:] - z[:-2])
        chord = (1 - share) * loss[:-2] + share * loss[2:]
        # The loss may be a small difference of terms like those at a distance of 1, or like z.
        at_one = xp.where(xp.isfinite(loss) & (abs(distances)[:, None] == 1), abs(loss), 0).max(0)
        terms = at_one[None] * (1 + 100 * epsilon(z) ** 0.5 * abs(z[1:-1]))
        rounding = epsilon(z) ** 0.5 * (abs(loss[:-2]) + abs(loss[2:]) + terms)
        return ~xp.any(xp.isfinite(loss[1:-1]) & (loss[1:-1] > chord + rounding))


class _Values(NamedTuple):
    loss: Array
    slope: Array
    curvature: Array
    # The response that they are for.
    y: Array

    def bounded(self) -> tuple[Array, Array, Array]:
        """No infinity, and no curvature below 0. A row that needs either cannot pass the test."""
        limit, least = huge(self.loss), np.finfo(self.y.dtype).tiny / epsilon(self.y) ** 2
        loss, slope, curvature = (xp.clip(x, -limit, limit) for x in self[:3])
        # Sums of rows that have all but underflowed could pass for an optimum.
        is_spent = xp.maximum(abs(slope), curvature) < least
        slope = slope - xp.stop_gradient(xp.where(is_spent, slope, 0))
        return loss, slope, xp.where(is_spent | (curvature < 0), 0, curvature)


def _trial_logits(y: Array) -> Array:
    return xp.stack([xp.zeros_like(y), xp.ones_like(y), y])


def _by_autodiff(family: Custom, z: Float[Array, " m"], y: Float[Array, " m"]) -> _Values:
    def value(z: Array, y: Array) -> Array:
        return jnp.asarray(jaxpr_as_fun(family._traces[z.dtype])(z, y)[0], z.dtype)

    def slope(z: Array, y: Array) -> tuple[Array, Array]:
        return jax.value_and_grad(value)(z, y)[::-1]

    # Rows without weight hold y = 0, where a loss may be undefined.
    others = jnp.array([0, 1], y.dtype)
    trials = jax.vmap(jax.vmap(value), (0, None))(_trial_logits(others), others)
    at_zero, at_one = jnp.isfinite(trials).any(0)
    y = jnp.where((y == 0) & ~at_zero, jnp.where(at_one, y + 1, y + 0.5), y)
    # At exactly 0, autodiff takes `maximum` and `abs` from different sides.
    z = jnp.where(z == 0, z + 1 / huge(z), z)
    (slopes, losses), curvatures = jax.vmap(jax.value_and_grad(slope, has_aux=True))(z, y)
    return _Values(losses, slopes, curvatures, y)


@jax.custom_jvp
@traced_once
def _kernel(family: Custom, z: Float[Array, " m"], y: Float[Array, " m"]) -> _Values:
    """In float64 if it can be, as a slope like sigmoid(z) - 1 loses more than `tol` in float32."""
    if not (jax.enable_x64.value or _is_elementary(jax.make_jaxpr(_by_autodiff)(family, z, y))):
        return _by_autodiff(family, z, y)
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        values = _by_autodiff(family, z.astype(np.float64), y.astype(np.float64))
        return _Values(*(x.astype(z.dtype) for x in values))


@_kernel.defjvp
def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[_Values, _Values]:
    """JAX transposes a tangent later, when float64 may be off."""
    return _kernel(*primals), jax.jvp(_by_autodiff, primals, tangents)[1]


def _is_elementary(jaxpr: Any) -> bool:
    """Whether every operation compiles as it is. Others would be traced again, with float64 off."""
    return all(
        all(map(_is_elementary, inner)) if inner else each.primitive.name in _ELEMENTARY.split()
        for each in jaxpr.eqns
        for inner in [[x for x in each.params.values() if hasattr(x, "eqns")]]
    )


def _evaluate(family: Custom, z: Array, y: Array) -> _Values:
    """Elementwise, with broadcasting."""
    z, y = xp.broadcast_arrays(z, xp.astype(y, z.dtype))
    if xp.is_jax(z):
        return _Values(*(x.reshape(z.shape) for x in _kernel(family, z.ravel(), y.ravel())))
    length = _SHORT if z.size <= 4 * _SHORT else _LONG
    blocks = np.zeros((2, max(-(-z.size // length), 1) * length))
    blocks[0, : z.size], blocks[1, : z.size] = z.ravel(), y.ravel()
    with jax.enable_x64(True):
        parts = list(
            map(
                partial(run_compiled, _kernel, family), *blocks.reshape(2, -1, length), strict=False
            )
        )
    with np.errstate(over="ignore"):
        whole: Any = [np.concatenate(x, dtype=z.dtype) for x in zip(*parts, strict=True)]
    return _Values(*(x[: z.size].reshape(z.shape) for x in whole))


def _trace(loss: Any, dtype: np.dtype[Any]) -> Any:
    """The loss with its constants as they are now. JAX's caches would miss a later change."""
    with jax.enable_x64(dtype == np.float64), _as_input_error():
        hash(loss)
        number = jax.ShapeDtypeStruct((), dtype)
        trace, result = jax.make_jaxpr(partial(loss), return_shape=True)(number, number)
    if getattr(result, "shape", None) != () or result.dtype.kind != "f":
        raise InputError(f"loss must give one float for one z and y, but gives {result}.")
    if holds_tracer(trace.consts):
        raise InputError(
            "loss closes over a traced value. Only the data, weights, offset and penalties of a "
            "fit can be traced, so a constant of the loss must be an ordinary number."
        )
    return trace


@contextmanager
def _as_input_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(
            "loss must be a hashable function loss(z, y) of two scalars, which JAX can trace in "
            "float64 and differentiate twice: write it with jax.numpy, and with jnp.where in place "
            f"of if. Trying it gave: {error}"
        ) from error
