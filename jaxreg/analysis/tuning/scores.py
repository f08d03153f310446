"""Scoring a path on held-out rows."""

from dataclasses import replace
from functools import partial
from typing import Literal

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
from jaxreg.precision import einsum, matmul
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
    # Rows carry their responses where a fit carries its offsets, as there may be several.
    carried = y if inputs.offset is None else jnp.hstack([y, inputs.offset.reshape(n, -1)])
    carried = jnp.where(weights[:, None] > 0, carried, 0).astype(spec.dtype)
    rows = replace(rows, X=problem.X, offset=carried, workspace=fits.intercept[0].size)

    def one_fold(fit: Fit, held: Array) -> tuple[Array, Array]:
        own = weights * (holdout.folds == held).astype(weights.dtype)
        ok = fit.status == Status.OK
        theta = jnp.concatenate([fit.intercept[:, None][:, : spec.intercept], fit.coef], axis=1)
        theta = jnp.where(ok[:, None, None], theta.reshape(*theta.shape[:2], -1), 0)
        theta = einsum("ldk->dlk", theta).reshape(theta.shape[1], -1)
        theta = Frame.centred_on(frame.centre, theta).step_inward(theta)

        def visit(block: Block) -> Array:
            assert block.offset is not None
            responses, offset = jnp.split(block.offset, [y.shape[1]], axis=1)
            z = block.times(theta).reshape(len(responses), length, -1)
            z = z if inputs.offset is None else z + offset[:, None]
            return matmul(block.weights, _row_scores(z, responses[:, None], spec, score))

        total = own.sum()
        scores = replace(rows, weights=own / jnp.where(total > 0, total, 1)).reduce(visit)
        return jnp.where(ok, scores, jnp.nan), total

    result: tuple[Array, Array] = lax.map(lambda each: one_fold(*each), (fits, holdout.held))
    return result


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
