"""Scoring a path on held-out rows."""

from dataclasses import replace
from typing import Literal

from jaxtyping import Array, Float

from jaxreg.backend import xp
from jaxreg.backend.control import one_by_one, scan, vmap, when
from jaxreg.design.block import Block
from jaxreg.errors import Status
from jaxreg.models.inputs import Inputs
from jaxreg.models.program import Spec, as_problem
from jaxreg.models.result import Fit
from jaxreg.models.schemes import Scheme
from jaxreg.solvers.standardisation import Standardisation, standardise_rows
from jaxreg.tuning.sweep import Holdout

Score = Literal["loss", "error"]


def held_out_scores(
    fits: Fit, inputs: Inputs, holdout: Holdout, spec: Spec, score: Score
) -> tuple[Float[Array, "F L"], Float[Array, " F"]]:
    """Each fit's mean score on the fold that it did not see, and each fold's weight."""
    n, length = len(inputs.y), fits.status.shape[1]
    y = inputs.y.astype(spec.dtype).reshape(n, -1)
    weights = xp.ones_like(y[:, 0]) if inputs.weights is None else inputs.weights.astype(y.dtype)
    problem = as_problem(inputs._replace(intercept_l2=None), spec)
    scaling, rows = standardise_rows(xp.stop_gradient(replace(problem, y=y[:, 0], offset=None)))
    totals = one_by_one(
        lambda held: xp.where(holdout.folds == held, weights, 0).sum(), holdout.held
    )
    place = xp.minimum(xp.searchsorted(holdout.held, holdout.folds), len(totals) - 1)
    # Rows carry their responses as offsets, as there may be several, and their fold's place as y.
    carried = y if inputs.offset is None else xp.hstack([y, inputs.offset.reshape(n, -1)])
    rows = replace(
        rows,
        X=problem.X,
        y=xp.where(holdout.held[place] == holdout.folds, place, -1).astype(spec.dtype),
        weights=weights / xp.where(totals > 0, totals, 1)[place],
        offset=xp.where(weights[:, None] > 0, carried, 0).astype(spec.dtype),
        workspace=fits.intercept[0].size,
    )

    ok = fits.status == Status.OK
    theta = xp.concatenate([fits.intercept[:, :, None][:, :, : spec.intercept], fits.coef], axis=2)
    theta = xp.where(ok[..., None, None], theta.reshape(*theta.shape[:3], -1), 0)
    theta = theta.swapaxes(1, 2).reshape(len(ok), theta.shape[2], -1)
    theta = vmap(Standardisation.centred_on(scaling.centre, theta[0]).step_from_user)(theta)
    places = xp.arange(len(ok), y)

    def visit(block: Block) -> Array:
        def fill(z: Array, fold: tuple[Array, Array]) -> tuple[Array, None]:
            is_own = (block.y == fold[0])[:, None]
            return when(is_own.any(), lambda: xp.where(is_own, block.times(fold[1]), z), z), None

        assert block.offset is not None
        responses, offset = xp.split(block.offset, [y.shape[1]], axis=1)
        zeros = xp.zeros((len(responses), theta.shape[2]), y)
        z = scan(fill, zeros, (places, theta))[0].reshape(len(responses), length, -1)
        z = z if inputs.offset is None else z + offset[:, None]
        scores = _row_scores(z, responses[:, None], spec.scheme, score)

        def of_fold(own: Array) -> Array:
            return xp.matmul(block.weights, xp.where((block.y == own)[:, None], scores, 0))

        return one_by_one(of_fold, places)

    return xp.where(ok, rows.reduce(visit), xp.nan), totals


def _row_scores(
    z: Float[Array, "m L K"], y: Float[Array, "m 1 _"], scheme: Scheme, score: Score
) -> Float[Array, "m L"]:
    family, (m, length, _) = scheme.responses, z.shape
    y = xp.broadcast_to(y, (m, length, y.shape[2]))
    has_shares = scheme.is_multiclass and y.shape[2] > 1
    if score == "error":
        if not scheme.is_multiclass:
            return xp.where(scheme.mean(z) > 0.5, 1 - y, y).mean(2)
        if has_shares:
            return 1 - xp.take_along_axis(y, z.argmax(2)[..., None], axis=2)[..., 0]
        return (z.argmax(2).astype(z.dtype) != y[..., 0]).astype(z.dtype)
    logits = scheme.joint_logits(z).reshape(-1, family.num_logits).T
    y = y.reshape(m * length, -1) if has_shares else y.ravel()
    losses = family.row_losses(logits, y).reshape(m, length, -1).mean(2)
    # With a dispersion, the score is the deviance: for least squares, the squared error.
    return 2 * losses if family.has_dispersion else losses
