"""Fitting every penalty of a grid, on all rows or with each of several folds held out."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxreg.backend import xp
from jaxreg.backend.control import vmap
from jaxreg.backend.programs import is_traced
from jaxreg.design.mesh import partitioned
from jaxreg.errors import ConvergenceError, InputError, SeparationError, Status
from jaxreg.maths.losses import Params
from jaxreg.models import diagnosis
from jaxreg.models.call import Call
from jaxreg.models.host import Values
from jaxreg.models.inputs import Inputs
from jaxreg.models.prior import with_intercept_ridge
from jaxreg.models.program import Spec, as_fit, as_problem, for_each_fit, nan_unless_ok
from jaxreg.models.result import Fit
from jaxreg.models.values import check_values
from jaxreg.progress import track
from jaxreg.solvers.fallback import unless_it_fails
from jaxreg.solvers.path import follow, follow_differentiably, follow_fast
from jaxreg.solvers.problem import Solution, Solver
from jaxreg.tuning.grid import Grid, Request, automatic_grid

# The fold that no row is in, so that holding it out leaves them all.
NO_FOLD = -1
# Entries of X times fits: a few seconds' work, after which the progress bar moves.
_WORK_PER_STAGE = 2e9


class Holdout(NamedTuple):
    """Each row's fold, and the folds to hold out in turn, in rising order."""

    folds: Int[Values, " n"]
    held: Int[Values, "*F"]

    def training(self, weights: Any) -> Any:
        # A product, as a bad weight must stay bad.
        is_kept = self.folds != self.held
        return is_kept if weights is None else weights * is_kept.astype(weights.dtype)


class Sweep(NamedTuple):
    """A call and its grid."""

    call: Call
    grid: Grid
    standardise: bool

    @staticmethod
    def of(call: Call, request: Request, standardise: bool) -> "Sweep":
        """Settle an automatic grid."""
        if not isinstance(standardise, bool | np.bool_):
            raise InputError(f"standardise must be True or False, but is {standardise!r}.")
        if call.spec.optimizer is not None or call.inputs.init is not None:
            raise InputError("A path has a solver and starts of its own: drop optimizer and init.")
        (inputs, spec, _), (grid, automatic, ratio) = call, request
        sweep = Sweep(call, grid, bool(standardise))
        if automatic is None:
            return sweep
        null = None
        shapers = grid.factors, inputs.offset, inputs.intercept_l2
        if automatic == "l1" and any(x is not None for x in shapers):
            huge = np.full(len(grid.l2), np.finfo(spec.dtype).max ** 0.5, spec.dtype)
            fits = sweep._replace(
                grid=grid._replace(l1=huge), call=call._replace(check=False)
            ).fit()
            null = jax.tree.map(lambda x: x[0], fits.params)
        arrays = inputs._replace(init=null), grid, ratio
        values = spec.run(
            automatic_grid, *arrays, standardise=sweep.standardise, automatic=automatic
        )
        return sweep._replace(grid=grid._replace(**{automatic: values}))

    def fit(self, holdout: Holdout | None = None) -> Fit:
        """A fit for each penalty, after a leading axis for the folds if some are held out."""
        (inputs, spec, check), length = self.call, len(self.grid.l2)
        if is_traced(inputs, self.grid, holdout):
            return self._run(follow_differentiably, self.grid, holdout, None)[0]

        members = np.prod(spec.outputs) * (1 if holdout is None else len(holdout.held))
        work = length * members * np.prod(inputs.X.shape, dtype=float)
        # Least squares spends its time on the Gram matrix, which each stage would take anew.
        stages = (
            1
            if spec.family.has_constant_curvature
            else min(int(work // _WORK_PER_STAGE) + 1, length)
        )
        size, axis = -(-length // stages), int(holdout is not None)
        done: list[Fit] = []
        for first in track(range(0, length, size), "Penalties"):
            grid = self.grid.at(np.minimum(np.arange(first, first + size), length - 1))
            init = None
            if done and np.all(done[-1].status == Status.OK):
                init = jax.tree.map(lambda x: np.take(np.asarray(x), -1, axis), done[-1].params)
            done.append(self._stage(grid, holdout, init))

        def join(*parts: Any) -> Any:
            joined = xp.concatenate(parts, axis)
            return joined[:, :length] if axis else joined[:length]

        fits: Fit = done[0] if len(done) == 1 else jax.tree.map(join, *done)
        if check:
            # A column that is aliased only with a fold held out concerns no fit that is returned.
            aliased: Any = np.asarray(fits.aliased)
            aliased = aliased if holdout is None else aliased[holdout.held == NO_FOLD]
            diagnosis.warn_of_aliasing(replace(fits, aliased=aliased.any(tuple(range(axis + 1)))))
        return fits

    def _stage(self, grid: Grid, holdout: Holdout | None, init: Params | None) -> Fit:
        inputs, spec, check = self.call

        def safeguarded() -> Fit:
            if check:
                check_values(inputs, spec)
            fits, directions = self._run(follow, grid, holdout, init)
            if check and len(failed := np.argwhere(np.asarray(fits.status) != Status.OK)):
                index, fold = tuple(failed[0]), None
                fit, separating = jax.tree.map(lambda x: np.asarray(x)[index], (fits, directions))
                if holdout is not None:
                    fold = Holdout(np.asarray(holdout.folds), holdout.held[index[0]])
                _raise(fit, separating, self.call, grid.at(index[-1]), fold)
            return fits

        return unless_it_fails(
            lambda: self._run(follow_fast, grid, holdout, init)[0],
            lambda fits: fits.status,
            safeguarded,
        )

    def _run(
        self, solver: Solver, grid: Grid, holdout: Holdout | None, init: Params | None
    ) -> tuple[Fit, Array]:
        inputs, spec, check = self.call
        arrays = inputs, grid, holdout, init, np.bool_(not check)
        return spec.run(_program, *arrays, solver=solver, standardise=self.standardise)


def _program(*arrays: Any, **static: Any) -> tuple[Fit, Array]:
    return partitioned(partial(_paths, **static), *arrays)


def _paths(
    inputs: Inputs,
    grid: Grid,
    holdout: Holdout | None,
    init: Params | None,
    keep_failed: Bool[Array, ""],
    solver: Solver,
    spec: Spec,
    standardise: bool,
) -> tuple[Fit, Array]:
    # From the strongest penalty down, so that each fit starts near the one before.
    order = xp.lexsort(xp.stop_gradient([-x for x in (grid.l2, grid.l1) if x is not None]))
    place = xp.argsort(order)

    def one_path(weights: Any, init: Params | None) -> tuple[Fit, Array]:
        l1 = None if grid.l1 is None else grid.l1[0]
        own = inputs._replace(weights=weights, l1=l1, init=init, intercept_l2=None)
        problem = as_problem(own, spec)
        l1, l2 = grid.at(order).per_column(problem, standardise)
        path = with_intercept_ridge(replace(problem, l1=l1, l2=l2), inputs.intercept_l2)
        solutions, separate = for_each_fit(solver, path, spec), spec.has_separate_fits

        def report(solution: Solution, l1: Array | None, l2: Array) -> tuple[Fit, Array]:
            fit, separating = as_fit(solution, replace(path, l1=l1, l2=l2), spec)
            # The fast method's fits are used only if all of them are OK.
            return fit if solver is follow_fast else nan_unless_ok(fit, keep_failed), separating

        results = vmap(report, (int(separate), 0, 0))(solutions, path.l1, path.l2)
        in_order: tuple[Fit, Array] = jax.tree.map(lambda x: x[place], results)
        return in_order

    if holdout is None:
        return one_path(inputs.weights, init)

    def without(held: Array, init: Params | None) -> tuple[Fit, Array]:
        return one_path(holdout._replace(held=held).training(inputs.weights), init)

    return vmap(without)(holdout.held, init)


def _raise(fit: Fit, separating: Any, call: Call, grid: Grid, holdout: Holdout | None) -> None:
    """Raise the error that this one fit would raise, and say which fit it is."""
    inputs, l1 = call.inputs._replace(l1=grid.l1, l2=grid.l2), 0 if grid.l1 is None else grid.l1
    where = f"At l1={l1:.3g} and l2={grid.l2:.3g}"
    if holdout is not None and holdout.held != NO_FOLD:
        weights = None if inputs.weights is None else np.asarray(inputs.weights)
        inputs = inputs._replace(weights=holdout.training(weights))
        where += f", with fold {holdout.held} held out"
    try:
        diagnosis.raise_for_status(fit, separating, inputs, call.spec)
    except (ConvergenceError, InputError, SeparationError) as error:
        error.args = (f"{where}: {error.args[0]}",)
        raise
