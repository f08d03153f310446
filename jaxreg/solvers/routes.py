"""The two routes to a solution.

The quick route assumes well-behaved data. It either certifies an optimum or gives up, and never
diagnoses anything. The careful route assumes nothing, and says what is wrong.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxreg.design.batching import select, when
from jaxreg.design.block import Block
from jaxreg.design.dense import Dense
from jaxreg.errors import Status
from jaxreg.precision import matmul
from jaxreg.solvers.accuracy import spreads
from jaxreg.solvers.frame import Frame, enter, power_of_two, rescale
from jaxreg.solvers.iterate import Method, Outcome, iterate
from jaxreg.solvers.least_squares import refine
from jaxreg.solvers.metric import Metric, Survey
from jaxreg.solvers.objective import Firth, Objective
from jaxreg.solvers.optimizers import follow
from jaxreg.solvers.problem import Problem, Solution, Theta
from jaxreg.solvers.steps import before_start, lbfgs, newton
from jaxreg.solvers.whitening import find_aliased, rank_cutoff

# Past this many parameters no Hessian is formed: one would take 128 MB, and seconds to factorise.
MAX_HESSIAN_SIZE = 4096


@jax.jit
def quick(problem: Problem) -> Solution:
    """Newton's method on small problems. On large ones, L-BFGS whitened by a sample's Hessian."""
    n, (d, k) = len(problem.y), problem.shape
    frame, rows = enter(problem)
    rows = replace(rows, workspace=4 * (k - 1))
    ridge = problem.per_row_of_theta(problem.l2, 0)
    objective = surveyed = Objective(rows.cached(), ridge, problem.family)
    start = _null_model(problem, rows) if problem.init is None else frame.inward(problem.init)

    size, share = max(n // 16, 25 * d, 2000), 1.0
    if n >= 2 * size and n * d > 200_000 and d <= MAX_HESSIAN_SIZE:
        share = size / n
        sample = rows.sample(size)
        sample = sample._replace(weights=sample.weights / share)
        # A preconditioner needs few digits, and float32 products are much faster.
        surveyed = replace(objective, rows=jax.tree.map(lambda x: x.astype(jnp.float32), sample))
    survey = Survey("once" if d <= MAX_HESSIAN_SIZE else "diagonally", joint=d * k <= 128)
    is_exact = survey.features == "once" and (k == 1 or survey.joint)
    if share < 0.1 and is_exact and problem.init is None:
        start = _warm_start(problem, surveyed, survey, start, size)

    if problem.family.quadratic and is_exact and n * d <= 20_000:
        geometry = survey.measure(objective, start, survey.blank(start))
        outcome = refine(problem, frame, rows, ridge, geometry, _limit(problem, 10))
    else:
        is_small = is_exact and share == 1 and d * k <= 64
        method = Method(
            newton if is_small else lbfgs, survey, problem.intercept, share if is_exact else None
        )
        limit = _limit(problem, 20 if is_small else 100 if is_exact else 2000)
        outcome = iterate(method, objective, surveyed, before_start(start), problem.tol, limit)
        outcome = outcome._replace(theta=frame.outward(outcome.theta))

    certain = problem.is_valid() & jnp.isfinite(outcome.theta).all()
    if frame.centre is not None:
        # Centring hides a column that varies only in its last digits, which counts as aliased.
        rounding = rank_cutoff(ridge) * frame.centre * outcome.geometry.deviations[1:]
        rounding = jnp.where(problem.l2 > 0, 0, rounding)
        certain &= outcome.geometry.curvature * (rounding**2).sum() < 0.01
    status = jnp.where(outcome.converged & certain, Status.OK, Status.NOT_CONVERGED)
    return _solution(frame, outcome, status, jnp.zeros(d, bool))


@jax.jit
def careful(problem: Problem) -> Solution:
    """Check every value, settle the rank, then take exact Newton steps and watch for separation."""
    n, (d, k), family = len(problem.y), problem.shape, problem.family
    fits_hessian = d <= MAX_HESSIAN_SIZE
    joint = d * k <= MAX_HESSIAN_SIZE and n * (d * k) ** 2 <= 1e11
    survey = Survey("fully" if fits_hessian else "diagonally", joint)
    is_exact = fits_hessian and (k == 1 or joint) and not problem.firth

    frame, rows = enter(problem)
    rows = replace(rows, workspace=k * k if joint else 4 * k)
    frame, rows, aliased, finite, certain = _scale_and_drop_columns(problem, frame, rows)
    valid = problem.is_valid() & finite
    # An aliased column now reads as zeros, and a ridge holds its coefficient at zero.
    ridge = problem.per_row_of_theta(problem.l2, 0) * frame.factor * frame.factor
    objective = Objective(rows.cached(), jnp.where(aliased, 1, ridge), family)

    start = _null_model(problem, rows)
    lacks_class = ~jnp.isfinite(start).all() & (not problem.firth)
    start = null = jnp.where(jnp.isfinite(start), start, 0)
    can_run = valid & certain & ~lacks_class
    if problem.firth or problem.optimizer is not None or (family.quadratic and is_exact):
        geometry = survey.measure(objective, null, survey.blank(null))
    if problem.firth:
        total = n if problem.weights is None else problem.weights.sum()
        objective = replace(
            objective, firth=Firth(jnp.asarray(0.5 / total, ridge.dtype), geometry.metric.features)
        )
    if problem.init is not None:
        start = frame.inward(problem.init)

    def run(method: Method, progress, default_limit: int) -> Outcome:  # type: ignore[no-untyped-def]
        limit = jnp.where(can_run, _limit(problem, default_limit), 0)
        outcome = iterate(method, objective, objective, progress, problem.tol, limit)
        return outcome._replace(theta=frame.outward(outcome.theta))

    method = Method(
        newton if is_exact else lbfgs,
        survey,
        problem.intercept,
        floor=1.0 if is_exact else None,
        seeks_separation=not (family.quadratic or problem.firth),
    )
    if problem.optimizer is not None:
        advance, progress = follow(problem.optimizer, objective, geometry.metric, start)
        outcome = run(replace(method, advance=advance, finishes=False), progress, 10_000)
        if method.seeks_separation:
            # A slow optimizer may run out of steps long before separation shows.
            def diagnose() -> Array:
                return iterate(
                    method, objective, objective, before_start(null), problem.tol, jnp.int32(200)
                ).runaway

            outcome = outcome._replace(
                runaway=when(can_run & ~outcome.converged, diagnose, outcome.runaway)
            )
    elif family.quadratic and is_exact:
        outcome = refine(
            problem,
            frame,
            rows,
            objective.ridge,
            geometry,
            jnp.where(can_run, _limit(problem, 50), 0),
        )
    else:
        if problem.init is not None:
            start = select(
                objective.evaluate(start).loss <= objective.evaluate(null).loss, start, null
            )
        outcome = run(method, before_start(start), 200 if is_exact else 5000)

    status = jnp.select(
        [
            ~valid,
            lacks_class | (outcome.runaway != 0).any(),
            outcome.converged & can_run & jnp.isfinite(outcome.theta).all(),
        ],
        [Status.INVALID_INPUT, Status.SEPARATED, Status.OK],
        Status.NOT_CONVERGED,
    )
    runaway = outcome.runaway * spreads(outcome.geometry, problem.intercept)[:, None]
    runaway = jnp.where(lacks_class, 0, jnp.where(jnp.isfinite(runaway), runaway, outcome.runaway))
    return _solution(frame, outcome._replace(runaway=runaway), status, aliased & valid)


def _scale_and_drop_columns(
    problem: Problem, frame: Frame, rows: Dense
) -> tuple[Frame, Dense, Array, Array, Array]:
    """Scale the columns to about 1 and zero the aliased ones.

    Also returns which those are, whether X is finite, and whether the rank is certain.
    """
    l2 = problem.per_row_of_theta(problem.l2, 0)
    extents = replace(rows, centre=None).reduce(Block.extents, jnp.maximum)
    factor = 1 / power_of_two(jnp.maximum(extents, jnp.sqrt(l2)))
    aliased, certain = (extents == 0) & (l2 == 0), jnp.array(True)
    if len(factor) <= MAX_HESSIAN_SIZE:
        # A penalty gives any column a unique coefficient, so only the others can be aliased.
        free = jnp.where(l2 > 0, 0, factor)
        centre = jnp.zeros_like(l2) if frame.centre is None else jnp.pad(frame.centre, (1, 0))
        aliased, certain = find_aliased(rescale(frame, rows, free)[1].cached(), centre * free)
        aliased &= l2 == 0
    frame, rows = rescale(frame, rows, jnp.where(aliased, 0, factor))
    return frame, rows, aliased, jnp.isfinite(extents).all(), certain


def _null_model(problem: Problem, rows: Dense) -> Theta:
    """The best fit with no features, which is not finite if a class is absent."""
    theta = jnp.zeros(problem.shape, rows.y.dtype)
    if not problem.intercept:
        return theta
    weights = jnp.broadcast_to(rows.weights, rows.y.shape)
    logits = problem.family.best_constant(rows.y, weights)
    if rows.offset is not None:
        logits -= matmul(weights, rows.offset)
    return theta.at[0].set(problem.family.contract(logits))


def _warm_start(
    problem: Problem, sample: Objective, survey: Survey, null: Theta, size: int
) -> Theta:
    """The sample's own optimum, if it improves on the null model by more than chance would."""
    start = null.astype(jnp.float32)
    sample = replace(sample, ridge=sample.ridge.astype(jnp.float32))
    method = Method(newton, survey, problem.intercept, floor=1.0)
    outcome = iterate(method, sample, sample, before_start(start), jnp.float32(0.05), jnp.int32(10))
    is_useful = outcome.converged
    if not problem.family.quadratic:
        is_useful &= size * (sample.evaluate(start).loss - outcome.loss) > 2 * null.size
    return jnp.where(is_useful, outcome.theta.astype(null.dtype), null)


def _limit(problem: Problem, default: int) -> Array:
    return jnp.int32(default) if problem.max_steps is None else problem.max_steps


def _solution(frame: Frame, outcome: Outcome, status: Array, aliased: Array) -> Solution:
    features, classes, scale, _ = outcome.geometry.metric
    features = frame.step_outward(features) if features.ndim == 2 else features * frame.factor
    return Solution(
        theta=outcome.theta,
        loss=outcome.loss * frame.unit**2,
        status=status.astype(jnp.int32),
        steps=outcome.steps,
        aliased=aliased,
        runaway=outcome.runaway,
        metric=Metric(features, classes, scale),
    )
