"""Running an optax optimizer: on any loss for a set number of steps, or as a fit's solver."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxreg.backend.programs import holds_tracer
from jaxreg.errors import InputError
from jaxreg.precision import as_float, captured_tracers, keeps_precision
from jaxreg.solvers.objective import Objective, dot
from jaxreg.solvers.preconditioner import Curvature, Preconditioner
from jaxreg.solvers.steps import Advance, IsClose, Progress

# It is slow to import, and whoever has an optimizer has done so.
if TYPE_CHECKING:
    import optax
type Optimizer = optax.GradientTransformation | optax.MultiSteps

# What optax raises for parameters or arguments that an optimizer cannot take.
_MISFITS = (AttributeError, IndexError, KeyError, TypeError, ValueError)


def descend[Tree](
    loss: Callable[[Tree], Array], params: Tree, optimizer: Optimizer, steps: int
) -> tuple[Tree, Float[Array, " steps"]]:
    """Take ``steps`` steps of an optax optimizer on any loss of any pytree.

    Nothing is scaled and convergence is not checked: the fitters do both. For the optimizers
    that need care, see :doc:`/guides/transformations`.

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
    import optax

    optimizer = read_optimizer(optimizer)
    if not hasattr(steps, "__index__") or isinstance(steps, jax.core.Tracer) or steps < 0:
        raise InputError(f"steps must be a fixed whole number, 0 or more, but is {steps!r}.")
    if isinstance(params, optax.LookaheadParams):
        raise InputError("Pass plain params, not LookaheadParams: descend keeps the slow copy.")
    run = partial(_descend, loss, optimizer, operator.index(steps))
    is_wide = any(getattr(x, "dtype", None) == np.float64 for x in jax.tree.leaves(params))
    # A trace follows JAX's precision, even if only the loss or the learning rate is traced.
    on_host = any(isinstance(x, np.ndarray | np.generic) for x in jax.tree.leaves(params))
    is_unsure = on_host or (is_wide and not jax.enable_x64.value)
    is_traced = is_unsure and captured_tracers(partial(run, params))
    return run(params) if is_traced else keeps_precision(run)(params)


def _descend[Tree](
    loss: Callable[[Tree], Array], optimizer: Optimizer, steps: int, params: Tree
) -> tuple[Tree, Float[Array, " steps"]]:
    def step(state: tuple[Tree, Any], _: None) -> tuple[tuple[Tree, Any], Array]:
        value, gradient = jax.value_and_grad(loss)(state[0])
        return _update(optimizer, loss, *state, value, gradient), value

    params = jax.tree.map(lambda x: as_float(jnp.asarray(x)), params)
    (params, _), history = lax.scan(step, (params, _start(optimizer, params)), length=steps)
    return params, history


def read_optimizer(optimizer: object) -> "optax.GradientTransformation":
    import optax

    if isinstance(optimizer, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    if not isinstance(optimizer, optax.GradientTransformation):
        raise InputError(
            f"optimizer must be an optax optimizer, such as optax.adam(0.1), but is {optimizer!r}."
        )
    return optimizer


def check_settings(optimizer: "optax.GradientTransformation", inputs: Any) -> None:
    """A fit's optimizer is static, so the solver's rules for `vmap` and `grad` miss its tracers."""
    if settings := _traced_settings(optimizer):
        unbatched = jax.custom_batching.custom_vmap(lambda *traced: traced)
        unbatched.def_vmap(_refuse_settings)
        constant = jax.custom_jvp(unbatched)
        constant.defjvp(_refuse_settings)
        constant(settings, [x for x in jax.tree.leaves(inputs) if holds_tracer(x)])


@lru_cache(maxsize=16)
def _traced_settings(optimizer: "optax.GradientTransformation") -> list[Array]:
    try:
        return captured_tracers(lambda: _descend(jnp.sum, optimizer, 1, np.zeros((2, 2), "f4")))
    except InputError:  # It may yet suit the fit's own shape.
        return []


def _refuse_settings(*_: Any) -> NoReturn:
    raise InputError(
        "The optimizer's learning rate or another of its settings is traced, so this fit cannot be "
        "under vmap or grad. Use jax.lax.map for vmap, or fixed settings, or jaxreg.descend."
    )


def _start(optimizer: Optimizer, params: Any) -> tuple[Any, Any]:
    """The optimizer's state, and the slow parameters, which `lookahead` leaves to its caller."""
    import optax

    pair, slow = optax.LookaheadParams(params, params), None
    with contextlib.suppress(*_MISFITS):
        slow = (
            params if _holds(jax.eval_shape(optimizer.init, pair), optax.LookaheadState) else None
        )
    with _in_optax():
        state = optimizer.init(params if slow is None else pair)
    if _holds(state, optax.contrib.DifferentiallyPrivateAggregateState):
        raise InputError(
            "optax.contrib.dpsgd and differentially_private_aggregate need a gradient for each "
            "row, but an optimizer is given that of the whole loss."
        )
    return state, slow


def _holds(state: Any, kind: Any) -> bool:
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, kind))
    return any(isinstance(part, kind) for part in parts)


@contextlib.contextmanager
def _in_optax() -> Iterator[None]:
    try:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            yield
    except _MISFITS as error:
        raise InputError(f"This optimizer cannot step these parameters: {error}") from error


def _update[Tree](
    optimizer: Optimizer,
    loss: Callable[[Tree], Array],
    params: Tree,
    memory: tuple[Any, Any],
    value: Array,
    gradient: Tree,
) -> tuple[Tree, Any]:
    """One step, with the extra arguments that line searches, Sophia and SAM read."""
    import optax

    state, slow = memory
    # Some optimizers refuse the arguments of others.
    extras: dict[str, Any] = {"value": value, "grad": gradient, "value_fn": loss}
    if _holds(state, optax.contrib.SophiaState | optax.contrib.HutchinsonState):
        extras["obj_fn"] = loss
    if _holds(state, optax.contrib.SAMState):
        extras = {"grad_fn": lambda params, _: jax.grad(loss)(params)}
    whole = params if slow is None else optax.LookaheadParams(params, slow)
    with _in_optax():
        update = optax.with_extra_args_support(optimizer).update
        updates, new_state = update(gradient, state, whole, **extras)
        moved = optax.apply_updates(whole, updates)
        whole, state = jax.tree.map(_like, (moved, new_state), (whole, state))
    return (whole, (state, None)) if slow is None else (whole.fast, (state, whole.slow))


def _like(new: Any, old: Any) -> Array:
    """A loop carries one type and shape, which not every optimizer keeps."""
    return jnp.asarray(new, jnp.result_type(old)).reshape(jnp.shape(old))


def follow(
    optimizer: "optax.GradientTransformation",
    objective: Objective,
    preconditioner: Preconditioner,
    origin: Array,
) -> tuple[Advance, Progress]:
    """Let an optimizer take a fit's steps, in coordinates where `preconditioner` is a round bowl.

    The curvature there is near 1 in every direction, so one learning rate suits any data.
    """

    @jax.custom_jvp
    def loss(white: Array) -> Array:
        return objective.evaluate(origin + preconditioner.unwhiten(white)).loss

    @loss.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        point = objective.evaluate(origin + preconditioner.unwhiten(primals[0]))
        return point.loss, dot(preconditioner.whiten(point.gradient), tangents[0])

    def step(progress: Progress) -> Progress:
        gradient = preconditioner.whiten(progress.point.gradient)
        white, state = progress.memory
        white, state = _update(optimizer, loss, white, state, progress.point.loss, gradient)
        point = objective.evaluate(origin + preconditioner.unwhiten(white))
        return Progress(point, progress.steps + 1, ~jnp.isfinite(point.loss), (white, state))

    def advance(
        _: Objective, progress: Progress, curvature: Curvature, is_close: IsClose, limit: Array
    ) -> Progress:
        # Pause now and then, so that closeness is judged by a recent Hessian.
        limit = jnp.minimum(limit, 2 * progress.steps + 20)

        def unfinished(now: Progress) -> Array:
            is_first = now.steps == progress.steps
            return (is_first | ~is_close(now.point)) & ~now.stalled & (now.steps < limit)

        return lax.while_loop(unfinished, step, progress)

    white = jnp.zeros_like(origin)
    memory = white, _start(optimizer, white)
    return advance, Progress(objective.evaluate(origin), jnp.int32(0), jnp.array(False), memory)
