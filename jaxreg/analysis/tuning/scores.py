"""Scoring a path on held-out rows."""

from dataclasses import replace
from functools import partial
from typing import Literal, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxreg.analysis.tuning.sweep import Holdout
from jaxreg.design.block import Block
from jaxreg.errors import Status
from jaxreg.maths.links import log_sigmoid
from jaxreg.maths.losses import logistic_loss, softmax_loss
from jaxreg.models.inputs import Inputs
from jaxreg.models.program import Spec, as_problem
from jaxreg.models.result import Fit
from jaxreg.precision import matmul
from jaxreg.solvers.frame import Frame, enter

Score = Literal["loss", "error"]


@partial(jax.jit, static_argnames=("spec", "score"))
def held_out_scores(
    fits: Fit, inputs: Inputs, holdout: Holdout, spec: Spec, score: Score
) -> tuple[Float[Array, "F L"], Float[Array, " F"]]:
    """Each fit's mean score on the fold that it did not see, and each fold's weight."""
    n, length = len(inputs.y), fits.status.shape[1]
    y = inputs.y.astype(spec.dtype).reshape(n, -1)
    weights = jnp.ones_like(y[:, 0]) if inputs.weights is None else inputs.weights.astype(y.dtype)
    problem = as_problem(inputs, spec)
    frame, rows = enter(lax.stop_gradient(replace(problem, y=y[:, 0])))
    totals = lax.map(lambda held: jnp.where(holdout.folds == held, weights, 0).sum(), holdout.held)
    place = jnp.searchsorted(holdout.held, holdout.folds)
    is_held = holdout.held.at[place].get(mode="clip") == holdout.folds
    total = totals.at[place].get(mode="clip")
    # Rows carry their responses as offsets, as there may be several, and their fold's place as y.
    carried = y if inputs.offset is None else jnp.hstack([y, inputs.offset.reshape(n, -1)])
    carried = jnp.where(weights[:, None] > 0, carried, 0).astype(spec.dtype)
    rows = replace(
        rows,
        X=problem.X,
        y=jnp.where(is_held, place, -1).astype(spec.dtype),
        weights=weights / jnp.where(total > 0, total, 1),
        offset=carried,
        workspace=fits.intercept[0].size,
    )

    ok = fits.status == Status.OK
    theta = jnp.concatenate([fits.intercept[:, :, None][:, :, : spec.intercept], fits.coef], axis=2)
    theta = jnp.where(ok[..., None, None], theta.reshape(*theta.shape[:3], -1), 0)
    theta = theta.swapaxes(1, 2).reshape(len(ok), theta.shape[2], -1)
    theta = jax.vmap(Frame.centred_on(frame.centre, theta[0]).step_inward)(theta)
    places = jnp.arange(len(ok), dtype=spec.dtype)

    def visit(block: Block) -> Array:
        def fill(z: Array, fold: tuple[Array, Array]) -> tuple[Array, None]:
            return jnp.where((block.y == fold[0])[:, None], block.times(fold[1]), z), None

        assert block.offset is not None
        responses, offset = jnp.split(block.offset, [y.shape[1]], axis=1)
        zeros = jnp.zeros((len(responses), theta.shape[2]), spec.dtype)
        z = lax.scan(fill, zeros, (places, theta))[0].reshape(len(responses), length, -1)
        z = z if inputs.offset is None else z + offset[:, None]
        scores = _row_scores(z, responses[:, None], spec, score)

        def of_fold(own: Array) -> Array:
            return matmul(block.weights, jnp.where((block.y == own)[:, None], scores, 0))

        return cast(Array, lax.map(of_fold, places))

    return jnp.where(ok, rows.reduce(visit), jnp.nan), totals


def _row_scores(
    z: Float[Array, "m L K"], y: Float[Array, "m 1 _"], spec: Spec, score: Score
) -> Float[Array, "m L"]:
    if spec.model == "linear":
        return ((z - y) ** 2).mean(2)
    labels = jnp.broadcast_to(y[..., 0], z.shape[:2])
    if score == "error":
        predicted = z[..., 0] > 0 if spec.model == "logistic" else z.argmax(2)
        return (predicted.astype(z.dtype) != labels).astype(z.dtype)
    if spec.model == "logistic":
        return logistic_loss(z[..., 0], labels)
    return softmax_loss(log_sigmoid(z) if spec.model == "one_vs_rest" else z, labels)
