"""Running an optax optimizer: on any loss for a set number of steps, or as a fit's solver."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float

from jaxreg.errors import InputError
from jaxreg.precision import as_float, keeps_precision
from jaxreg.solvers.metric import Geometry, Metric
from jaxreg.solvers.objective import Objective, dot
from jaxreg.solvers.steps import Advance, IsClose, Progress

Tree = TypeVar("Tree")


@keeps_precision
def descend(
    loss: Callable[[Tree], Array], params: Tree, optimizer: optax.GradientTransformation, steps: int
) -> tuple[Tree, Float[Array, " steps"]]:
    """Take ``steps`` steps of an optax optimizer on any loss of any pytree.

    Nothing is scaled and convergence is not checked: the fitters do both.

    Returns
    -------
    params
        The parameters after the last step.
    history
        The loss before each step, so ``history[0]`` is the loss at the start.

    Examples
    --------
    >>> import jaxreg, optax
    >>> x, history = jaxreg.descend(lambda x: (x - 4) ** 2, 0.0, optax.sgd(0.25), steps=3)
    >>> float(x), history.tolist()
    (3.5, [16.0, 4.0, 1.0])
    """
    check_optimizer(optimizer)
    if not hasattr(steps, "__index__") or isinstance(steps, jax.core.Tracer) or steps < 0:
        raise InputError(f"steps must be a fixed whole number, 0 or more, but is {steps!r}.")

    def step(state: tuple[Tree, Any], _: None) -> tuple[tuple[Tree, Any], Array]:
        value, gradient = jax.value_and_grad(loss)(state[0])
        return _update(optimizer, loss, *state, value, gradient), value

    params = jax.tree.map(as_float, params)
    (params, _), history = lax.scan(
        step, (params, optimizer.init(params)), length=operator.index(steps)
    )
    return params, history


def check_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, optax.GradientTransformation):
        raise InputError(
            f"optimizer must be an optax optimizer, such as optax.adam(0.1), but is {optimizer!r}."
        )


def _update(
    optimizer: optax.GradientTransformation,
    loss: Callable[[Tree], Array],
    params: Tree,
    state: Any,
    value: Array,
    gradient: Tree,
) -> tuple[Tree, Any]:
    """One step. Optimizers with a line search read the extra arguments, and others ignore them."""
    with jax.numpy_dtype_promotion("standard"):  # optax mixes types.
        updates, new_state = optax.with_extra_args_support(optimizer).update(
            gradient, state, params, value=value, grad=gradient, value_fn=loss
        )
    new_state = jax.tree.map(
        lambda new, old: jnp.asarray(new, jnp.result_type(old)), new_state, state
    )
    return optax.apply_updates(params, updates), new_state


def follow(
    optimizer: optax.GradientTransformation, objective: Objective, metric: Metric, origin: Array
) -> tuple[Advance, Progress]:
    """Let an optimizer take a fit's steps, in coordinates where `metric` is a round bowl.

    The curvature there is near 1 in every direction, so one learning rate suits any data.
    """

    @jax.custom_jvp
    def loss(white: Array) -> Array:
        return objective.evaluate(origin + metric.colour(white)).loss

    @loss.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        point = objective.evaluate(origin + metric.colour(primals[0]))
        return point.loss, dot(metric.whiten(point.gradient), tangents[0])

    def step(progress: Progress) -> Progress:
        gradient = metric.whiten(progress.point.gradient)
        white, state = progress.memory
        white, state = _update(optimizer, loss, white, state, progress.point.loss, gradient)
        point = objective.evaluate(origin + metric.colour(white))
        return Progress(point, progress.steps + 1, ~jnp.isfinite(point.loss), (white, state))

    def advance(
        _: Objective, progress: Progress, geometry: Geometry, is_close: IsClose, limit: Array
    ) -> Progress:
        # Pause now and then, so that closeness is judged by a recent Hessian.
        limit = jnp.minimum(limit, 2 * progress.steps + 20)

        def unfinished(now: Progress) -> Array:
            is_first = now.steps == progress.steps
            return (is_first | ~is_close(now.point)) & ~now.stalled & (now.steps < limit)

        return lax.while_loop(unfinished, step, progress)

    white = jnp.zeros_like(origin)
    memory = white, optimizer.init(white)
    return advance, Progress(objective.evaluate(origin), jnp.int32(0), jnp.array(False), memory)
