"""A fit of more rows than the sample holds, by the ordinary solvers."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.programs import run_at_once
from jaxreg.backend.turns import Ask
from jaxreg.design.dense import safe_centre
from jaxreg.errors import Status
from jaxreg.maths.losses import Params
from jaxreg.models import diagnosis
from jaxreg.models.call import Call
from jaxreg.models.fitters import fit_call
from jaxreg.models.inputs import DEFAULT_TOL, Inputs
from jaxreg.models.program import as_fit, as_problem, fit_fast, own_problem
from jaxreg.models.result import Fit
from jaxreg.models.values import check_values
from jaxreg.solvers.fallback import has_fast_method, solve_fast, solve_safeguarded
from jaxreg.solvers.plan import MAX_HESSIAN_SIZE
from jaxreg.solvers.problem import Solution, Solver
from jaxreg.solvers.standardisation import open_part
from jaxreg.streaming.lockstep import in_lockstep
from jaxreg.streaming.rows import Stream, StreamedProblem
from jaxreg.streaming.source import Batch, Source
from jaxreg.streaming.summary import Summary
from jaxreg.streaming.triangle import Triangle, is_accurate

_WARM_TOL = 1e-2


class StreamedFit:
    """`call` is the request to fit the summary's sample alone."""

    def __init__(self, source: Source, summary: Summary, call: Call) -> None:
        self.source, self.summary = source, summary
        self.inputs, self.spec, self.check = call
        self.p = self.inputs.X.shape[1]
        l1, self.l2 = (
            np.broadcast_to(np.asarray(0 if penalty is None else penalty, float), self.p)
            for penalty in (self.inputs.l1, self.inputs.l2)
        )
        self.is_free = (l1 == 0) & (self.l2 == 0)
        self.stand_ins = run_at_once(self._stand_ins)

    def fit(self) -> Fit | None:
        """The fit, or None if it needs more than a brief summary."""
        spec, summary, stand_ins, fit = self.spec, self.summary, self.stand_ins, None
        if self.check:
            check_values(stand_ins, spec)
            if not spec.firth and (error := diagnosis.absent_classes(stand_ins, spec)):
                raise error
        if summary.triangle is not None:
            fit = run_at_once(self._from_triangle, summary.triangle)
        elif has_fast_method(spec.firth, None) and not summary.is_brief:
            fit = self._fast()
        if fit is None and summary.is_brief:
            return None
        if fit is None:
            fit, separating = self._solve(solve_safeguarded, np.zeros(self.p, bool))
            if self.check:
                is_separated = fit.status == Status.SEPARATED and spec.scheme.num_classes
                if is_separated:
                    raise diagnosis.separation(separating, self._extremes(), spec)
                diagnosis.raise_for_status(fit, separating, self.inputs, spec)
        if self.check:
            diagnosis.warn_of_aliasing(fit)
        return fit

    def _from_triangle(self, triangle: Triangle) -> Fit | None:
        """Least squares on a few equivalent rows, unless their rounding could matter."""
        inputs, spec, p = self.inputs, self.spec, self.p
        rows = triangle.equivalent_rows()
        if not np.isfinite(rows).all():
            return None
        aliased = self._aliased(triangle)
        if aliased is not None and aliased.any() and not self.summary.has_even_weights:
            even = self.summary.even_triangle
            aliased = None if even is None else self._aliased(even)
        if aliased is None:
            return None
        X, y = np.where(aliased, 0, rows[:, :p]), rows[:, p:]
        equivalent = inputs._replace(X=X, y=y.reshape(-1, *spec.outputs), weights=None, init=None)
        fit = fit_call(Call(equivalent, spec._replace(dtype=X.dtype), check=False))
        if fit.status != Status.OK or np.any(fit.aliased != aliased):
            return None
        coef = np.asarray(fit.coef).reshape(p, y.shape[1])
        tol = DEFAULT_TOL[spec.dtype] if inputs.tol is None else float(inputs.tol)
        if not is_accurate(X, y - X @ coef - fit.intercept, coef, self.l2, tol, triangle.inflation):
            return None
        shift = (triangle.origin[p:] - triangle.origin[:p] @ coef).reshape(spec.outputs)
        return replace(fit, params=Params(fit.coef, fit.intercept + shift))

    def _fast(self) -> Fit | None:
        """The fast method, and once more without the aliased columns if they were in its way."""
        fit = self._solve(solve_fast, np.zeros(self.p, bool))[0]
        may_be_aliased = self.inputs.l1 is None and self.is_free.any() and self.p < MAX_HESSIAN_SIZE
        if fit.status != Status.OK and may_be_aliased:
            aliased = self._aliased(self._unweighted_triangle())
            if aliased is not None and aliased.any():
                fit = self._solve(solve_fast, aliased)[0]
                fit = replace(fit, aliased=aliased, penalised=~self.is_free.all())
        return fit if fit.status == Status.OK else None

    def _solve(self, solver: Solver, left_out: np.ndarray) -> tuple[Fit, Any]:
        """The fit and its separating direction. A ridge holds the columns `left_out` at zero."""
        spec, scheme, inputs = self.spec, self.spec.scheme, self.stand_ins
        if inputs.init is None and not spec.family.has_constant_curvature:
            inputs = inputs._replace(init=run_at_once(self._warm_start, left_out))
        problem = as_problem(inputs._replace(l2=np.where(left_out, 1, self.l2)), spec)
        if problem.init is not None:
            is_held = problem.per_row_of_theta(left_out, False)[:, None]  # type: ignore[arg-type]
            problem = replace(problem, init=xp.where(is_held, 0, problem.init))
        sample = Batch(*self.inputs[:4])

        def solve(k: Any, ask: Ask) -> Solution:
            stream = Stream(ask, scheme, k, self.summary.num_rows, sample, left_out)
            return solver(StreamedProblem.of(own_problem(problem, scheme, k), stream))

        solutions = in_lockstep([partial(solve, k) for k in scheme.fit_numbers], self.source.blocks)
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *solutions)
        return run_at_once(
            as_fit, stacked if spec.has_separate_fits else solutions[0], problem, spec
        )

    def _warm_start(self, left_out: np.ndarray) -> Params | None:
        """The sample's fit. A ridge worth about one row makes sure that it has one."""
        inputs, spec = self.inputs, self.spec._replace(firth=False)
        X = np.where(left_out, 0, inputs.X) if left_out.any() else inputs.X
        # Any spread of rows gives the columns' scales, but a rare column needs all of them.
        variance = X[:: max(len(X) // 1024, 1)].var(0)
        variance[variance == 0] = X[:, variance == 0].var(0)
        l2 = self.l2 + np.where(variance > 0, variance / len(X) / 4, 1)
        fit = fit_fast(inputs._replace(X=X, l2=l2, tol=np.float64(_WARM_TOL), max_steps=None), spec)
        return fit.params if fit.status == Status.OK else None

    def _stand_ins(self) -> Inputs:
        """The few rows that a `StreamedProblem` holds."""
        inputs, spec = self.inputs, self.spec
        y, weights = self.summary.responses(spec.scheme.num_classes)
        if (offset := inputs.offset) is not None:
            offset = np.median(open_part(offset) if spec.family.can_mask else offset, 0)
        typical = Batch(safe_centre(inputs.X, None), None, None, offset)
        rows = typical.map(lambda row: np.stack([row] * len(y)))._replace(y=y, weights=weights)
        return inputs._replace(**rows.map(lambda part: part.astype(spec.dtype))._asdict())

    def _aliased(self, triangle: Triangle) -> Any:
        """The aliased columns, or None if that is for the safeguarded method to say."""
        dtype, is_refined = self.spec.dtype, self.spec.family.has_constant_curvature
        aliased = run_at_once(triangle.aliased, self.is_free, dtype, is_refined)
        if dtype == np.float32 and (aliased & triangle.is_lost_in_float32(self.p)).any():
            return None
        return aliased

    def _unweighted_triangle(self) -> Triangle:
        """Rank depends on which rows have weight, not on how much."""
        triangle = Triangle(self.p, self.spec.intercept)
        for X, *_ in self.source.blocks():
            run_at_once(triangle.absorb, X, X[:, :0], np.ones(len(X)))
        return triangle

    def _extremes(self) -> Inputs:
        """Two rows for each class, with the ends of each column's range, to explain separation."""
        scheme, y = self.spec.scheme, self.stand_ins.y
        if y.ndim > 1:
            # A pair for each class of each label, which says nothing of the other labels.
            own = np.where(np.eye(y.shape[1]), 1, np.nan)
            y = np.concatenate([0 * own, own])
        low, high = (np.full((len(y), self.p), end, self.spec.dtype) for end in (np.inf, -np.inf))
        for rows in self.source.blocks():
            shares = None if scheme.is_multiclass else np.column_stack([1 - rows.y, rows.y])
            for k in range(len(y)):
                own = rows.X[(scheme.share(rows.y, k) if shares is None else shares[:, k]) > 0]
                low[k] = np.minimum(low[k], own.min(0, initial=np.inf))
                high[k] = np.maximum(high[k], own.max(0, initial=-np.inf))
        X = np.concatenate([low, high])
        return self.stand_ins._replace(X=X, y=np.concatenate([y, y]), weights=None)
