"""Minimising a loss on a plane, and finding the plane on which that minimum has a given height.

The loss is least near the origin, where its Hessian is about the identity. A plane is given by
orthonormal `normals`, and by its nearest point to the origin. What is not found is NaN.
"""

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.backend.control import NO, count, select, while_loop
from jaxreg.backend.linalg import cholesky_inverse
from jaxreg.backend.xp import matmul
from jaxreg.precision import epsilon

Number = Float[Array, ""]
Vector = Float[Array, " r"]

_MAX_STEPS, _MAX_PLANES = 100, 40
# Of the loss, and of the root of twice its rise. A last step, on the quadratic, leaves far less.
_LOSS_TOL, _ROOT_TOL = 1e-6, 1e-3
# A loss that is rounded by more than this cannot place an interval's end to two digits.
_MAX_ROUNDING = 0.01


class Local(NamedTuple):
    """The loss about a point. Its Hessian may be an approximation, but must be positive."""

    loss: Number
    gradient: Vector
    hessian: Float[Array, "r r"]
    rounding: Number


Surface = Callable[[Vector], Local]


class _Descent(NamedTuple):
    point: Vector
    local: Local
    step: Vector
    radius: Number
    steps: Int[Array, ""]
    has_arrived: Bool[Array, ""]


def minimise(surface: Surface, normals: Float[Array, "r s"], start: Vector) -> tuple[Vector, Local]:
    """Newton's method within the plane through `start`, damped so that no step exceeds a radius."""
    identity, across = xp.eye(len(start), start), matmul(normals, normals.T)
    along = identity - across
    # Near the origin the loss has risen little, and its root needs more of its digits.
    tol = _LOSS_TOL * xp.clip(matmul(start, start), _LOSS_TOL, 1)

    def advance(state: _Descent) -> _Descent:
        trial = state.point + state.step
        new = surface(trial)
        is_lower = new.loss - new.rounding <= state.local.loss
        point, local = select(is_lower, (trial, new), (state.point, state.local))
        radius = select(is_lower, 4 * state.radius, xp.norm(state.step) / 4)
        gradient = matmul(along, local.gradient)
        damping = xp.norm(gradient) / radius + 16 * epsilon(start) * xp.trace(local.hessian)
        hessian = matmul(matmul(along, local.hessian), along) + across + damping * identity
        root = cholesky_inverse(hessian)
        white = matmul(gradient, root)
        step = -matmul(along, matmul(root, white))
        # A step that the radius holds back says nothing of how far the minimum is.
        is_free = xp.norm(step) <= radius / 10
        has_arrived = is_free & (matmul(white, white) <= tol + local.rounding)
        return _Descent(point, local, step, radius, state.steps + 1, has_arrived)

    def goes_on(state: _Descent) -> Bool[Array, ""]:
        return ~state.has_arrived & (state.steps < _MAX_STEPS) & xp.isfinite(state.step).all()

    zero = xp.zeros((), start)
    unknown = Local(zero + xp.inf, 0 * start, identity, zero)
    first = _Descent(start, unknown, 0 * start, 1 + xp.norm(start), count(0), NO)
    point, (loss, gradient, hessian, rounding), step, *_, has_arrived = while_loop(
        goes_on, advance, first
    )
    is_sure = has_arrived & (rounding <= _MAX_ROUNDING * xp.maximum(loss, 1))
    loss = xp.where(is_sure, loss + matmul(gradient, step) / 2, xp.nan)
    return point + step, Local(loss, gradient + matmul(hessian, step), hessian, rounding)


class _Walk(NamedTuple):
    # The last minimum that was found, over its plane's distance. Scaled, it starts the next search.
    ray: Vector
    distance: Number
    near: Number
    far: Number
    answer: Number
    planes: Int[Array, ""]


def _walk(advance: Callable[[_Walk], _Walk], ray: Vector, distance: Number) -> Number:
    def goes_on(state: _Walk) -> Bool[Array, ""]:
        return xp.isnan(state.answer) & (state.planes < _MAX_PLANES) & xp.isfinite(state.ray).all()

    zero = xp.zeros((), ray)
    first = _Walk(ray, zero + distance, zero, zero + xp.inf, zero + xp.nan, count(0))
    return while_loop(goes_on, advance, first).answer


def least_loss(surface: Surface, normals: Float[Array, "r s"], nearest: Vector) -> Number:
    """The minimum on one plane. If that is too far to start from, nearer ones lead up to it."""

    def advance(state: _Walk) -> _Walk:
        ray, share, near, far, _, planes = state
        point, local = minimise(surface, normals, share * ray)
        answer = xp.where(share == 1, local.loss, xp.nan)
        further = _Walk(point / share, xp.minimum(4 * share, 1), share, far, answer, planes + 1)
        nearer = state._replace(distance=near + (share - near) / 4, planes=planes + 1)
        return select(xp.isfinite(local.loss), further, nearer)

    return _walk(advance, nearest, xp.ones((), nearest))


def distance_to(surface: Surface, normal: Vector, floor: Number, target: Number) -> Number:
    """How far along `normal` the plane lies whose minimum is `target**2 / 2` above the `floor`."""

    def advance(state: _Walk) -> _Walk:
        ray, distance, near, far, _, planes = state
        point, local = minimise(surface, normal[:, None], distance * ray)
        root = xp.sqrt(2 * xp.maximum(local.loss - floor, 0))
        near, far = select(root < target, (distance, far), (near, distance))
        # Newton's step on logarithms, which is exact for a parabola and for a straight line.
        power = root**2 / (distance * matmul(normal, local.gradient))
        guess = distance * xp.minimum((target / root) ** power, 8)
        has_arrived = abs(root - target) <= (_ROOT_TOL + local.rounding / target**2) * target
        answer = xp.where(has_arrived, guess, xp.nan)
        middle = xp.minimum((near + far) / 2, 2 * distance)
        guess = select((near < guess) & (guess < far), guess, middle)
        ray = select(xp.isfinite(root), point / distance, ray)
        return _Walk(ray, guess, near, far, answer, planes + 1)

    return _walk(advance, normal, target)
