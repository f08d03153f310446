"""The exact fit of a source of batches."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Unpack, get_args

import jax
import numpy as np

from jaxreg.backend.programs import is_traced
from jaxreg.design.dense import safe_centre
from jaxreg.errors import InputError, Status
from jaxreg.maths.losses import Params
from jaxreg.models import diagnosis
from jaxreg.models.call import Call, Options, default_model, read_call
from jaxreg.models.fitters import fit_call
from jaxreg.models.inputs import DEFAULT_TOL, Inputs
from jaxreg.models.program import fit_fast
from jaxreg.models.result import Fit, labelled
from jaxreg.models.schemes import ModelName, SchemeName
from jaxreg.models.values import check_values
from jaxreg.precision import in_precision, run_in
from jaxreg.solvers.plan import MAX_HESSIAN_SIZE
from jaxreg.streaming.census import Census
from jaxreg.streaming.replay import run_on
from jaxreg.streaming.route import run_streamed
from jaxreg.streaming.rows import Stream
from jaxreg.streaming.source import HOW_TO_REREAD, Batch, Batches, Source
from jaxreg.streaming.triangle import Triangle, is_accurate

_WARM_TOL = 1e-2


def fit_batches(
    batches: Batches,
    model: ModelName | None = None,
    num_classes: int | None = None,
    firth: bool = False,
    **options: Unpack[Options],
) -> Fit:
    """Fit a model to data that come in batches, in memory that does not grow with their number.

    The result and the failures are those of the ordinary fitter on all the rows at once. With
    well-behaved data, least squares reads the batches once, and a classifier about seven times.
    It cannot be traced.

    Parameters
    ----------
    batches
        Tuples ``(X, y)``, ``(X, y, weights)`` or ``(X, y, weights, offset)`` of any lengths: a
        list of them, an object that can be iterated many times, or a function that returns a fresh
        iterable. Every pass must give the same rows, in any order.
    model
        ``"linear"``, ``"logistic"``, ``"softmax"``, ``"one_vs_rest"`` or ``"baseline"``. The
        default is as in :func:`fit_path`.
    num_classes
        As for :func:`fit_multiclass`. By default the first pass counts the classes.
    firth
        As for :func:`fit_logistic`.
    **options
        See :class:`Options`. Weights and offsets go in the batches, and there is no ``optimizer``.

    Raises
    ------
    InputError
        Also if the source is exhausted, or changes between passes. A bad value is reported with
        its batch and its row in that batch, both counted from 0.

    Examples
    --------
    >>> import jaxreg
    >>> batches = [([[0.0], [1.0]], [1.0, 3.0]), ([[2.0]], [5.0])]
    >>> fit = jaxreg.fit_batches(batches, model="linear")
    >>> fit.coef.round(6).tolist(), float(fit.intercept.round(6))
    ([2.0], 1.0)
    """
    is_default, model = model is None, "linear" if model is None else model

    def read(rows: Batch, classes: int | None = num_classes, **changes: Any) -> Call:
        given: Any = options | {"weights": rows.weights, "offset": rows.offset} | changes
        return read_call(model, rows.X, rows.y, given, classes, firth)

    def finish(fit: Fit) -> Fit:
        return labelled(fit, source.names.get("X", []), source.has_offset)

    read_call(model, np.zeros((1, 1)), np.zeros(1), {}, num_classes, firth)
    _refuse_misuse(batches, model, options)
    source, census = Source(batches, model, num_classes), None
    try:
        for block in source.blocks():
            if census is None:
                # Fail on a bad option now, and not after a long pass. The classes are yet unknown.
                first = read(block, init=None, offset=None)
                if first.check:
                    check_values(first.inputs, first.spec)
                is_only_pass = isinstance(batches, Iterator)
                census = Census(block, model == "linear", first.spec.intercept, is_only_pass)
            census.add(block.unpadded())
    except InputError:
        if source.bad_rows is None or options.get("check", True):
            raise
        return finish(fit_call(read(source.bad_rows)))
    assert census is not None
    if is_default:
        default_model(source.responses)
    if model in get_args(SchemeName) and num_classes is None:
        num_classes = max(int(np.flatnonzero(census.class_weights)[-1]) + 1, 2)
    call = read(census.sample, num_classes)
    return finish(fit_call(call) if census.is_complete else _Fitter(source, census, call).fit())


def _refuse_misuse(batches: Any, model: ModelName, options: Options) -> None:
    if is_traced(options):
        raise InputError("fit_batches reads from Python, so it cannot be under jit, vmap or grad.")
    if isinstance(batches, Iterator) and model != "linear":
        raise InputError(
            f"A {model} fit takes several passes, but batches is a {type(batches).__name__}, "
            f"which is exhausted after one. {HOW_TO_REREAD}"
        )
    for name in ("weights", "offset"):
        if options.get(name) is not None:
            raise InputError(f"{name} must come in the batches, as (X, y, weights, offset).")
    if options.get("optimizer") is not None:
        raise InputError("fit_batches takes no optimizer, as each of its steps would be a pass.")


class _Fitter:
    """A fit of more rows than the sample holds. `call` is the request to fit the sample alone."""

    def __init__(self, source: Source, census: Census, call: Call) -> None:
        self.source, self.census, self.call = source, census, call
        self.inputs, self.spec = call.inputs, call.spec
        self.p = self.inputs.X.shape[1]
        self.l1, self.l2 = (
            np.broadcast_to(np.asarray(0 if penalty is None else penalty, float), self.p)
            for penalty in (self.inputs.l1, self.inputs.l2)
        )
        self.is_free = (self.l1 == 0) & (self.l2 == 0)
        self.stand_ins = self._stand_ins()

    def fit(self) -> Fit:
        spec, check, stand_ins = self.spec, self.call.check, self.stand_ins
        if check:
            check_values(stand_ins, spec)
            can_lack_class = spec.model == "linear" or spec.firth
            if not can_lack_class and (error := diagnosis.absent_classes(stand_ins, spec)):
                raise error
        fit = None
        if self.census.triangle is not None:
            fit = self._from_triangle(self.census.triangle)
        elif not spec.firth:
            fit = self._quickly()
        if fit is None:
            fit, separating = self._run(np.zeros(self.p, bool), is_careful=True)
            if check:
                is_separated = fit.status == Status.SEPARATED
                witnesses = self._extremes() if is_separated else stand_ins
                diagnosis.raise_for_status(fit, separating, witnesses, spec)
        if check:
            diagnosis.warn_of_aliasing(fit)
        return fit

    def _from_triangle(self, triangle: Triangle) -> Fit | None:
        """Least squares on a few equivalent rows, unless their rounding could matter."""
        inputs, spec, p = self.inputs, self.spec, self.p
        rows = triangle.equivalent_rows()
        if not np.isfinite(rows).all():
            return None
        aliased = self._aliased(triangle)
        if aliased.any() and self.census.lightest < self.census.heaviest:
            aliased = self._aliased(self.census.even_triangle or self._unweighted_triangle())
        X, y = np.where(aliased, 0, rows[:, :p]), rows[:, p:]
        equivalent = inputs._replace(X=X, y=y.reshape(-1, *spec.outputs), weights=None, init=None)
        fit = fit_call(Call(equivalent, spec._replace(dtype=X.dtype), check=False))
        fit = jax.tree.map(np.asarray, fit)
        if fit.status != Status.OK or np.any(fit.aliased != aliased):
            return None
        coef = np.asarray(fit.coef).reshape(p, y.shape[1])
        tol = DEFAULT_TOL[spec.dtype] if inputs.tol is None else float(inputs.tol)
        if not is_accurate(X, y - X @ coef - fit.intercept, coef, self.l2, tol, triangle.inflation):
            return None
        shift = (triangle.origin[p:] - triangle.origin[:p] @ coef).reshape(spec.outputs)
        fit = replace(fit, params=Params(fit.coef, fit.intercept + shift))
        return self._as_returned(fit)

    def _quickly(self) -> Fit | None:
        """The fast method, and once more without the aliased columns if they were in its way."""
        fit = self._run(np.zeros(self.p, bool), is_careful=False)[0]
        may_be_aliased = self.inputs.l1 is None and self.is_free.any() and self.p < MAX_HESSIAN_SIZE
        if fit.status != Status.OK and may_be_aliased:
            aliased = self._aliased(self._unweighted_triangle())
            fit = self._run(aliased, is_careful=False)[0] if aliased.any() else fit
        return fit if fit.status == Status.OK else None

    def _run(self, aliased: np.ndarray, is_careful: bool) -> tuple[Fit, Any]:
        inputs, census = self.inputs, self.census
        stand_ins = self.stand_ins
        if inputs.init is None and self.spec.model != "linear":
            stand_ins = stand_ins._replace(init=self._warm_start(aliased))
        sample = Batch(inputs.X, inputs.y, inputs.weights, inputs.offset)
        share = np.asarray(len(sample.X) / census.num_rows, self.spec.dtype)

        def program(ticket: Any) -> Any:
            stream = Stream(ticket, np.int32(0), sample, share, census.block_length, self.spec)  # type: ignore[arg-type]
            return run_streamed(stand_ins, stream, aliased, is_careful)

        fit, separating = run_on(self.source, program)
        return self._as_returned(fit), separating

    def _warm_start(self, aliased: np.ndarray) -> Params | None:
        """The sample's fit. A ridge worth about one row makes sure that it has one."""
        X, dtype = self.inputs.X, self.spec.dtype
        with np.errstate(over="ignore", invalid="ignore"):
            variance = np.where(aliased, 0, X.var(0))
            l2 = self.l2 + np.where(variance > 0, variance / len(X) / 4, 1)
            inputs = self.inputs._replace(
                X=np.where(aliased, 0, X) if aliased.any() else X,
                l2=l2.astype(dtype),
                tol=np.asarray(_WARM_TOL, dtype),
                max_steps=None,
            )
        fit: Fit = run_in(
            self.spec.dtype, lambda: fit_fast(inputs, self.spec._replace(firth=False))
        )
        return fit.params if fit.status == Status.OK else None

    def _stand_ins(self) -> Inputs:
        """The few rows that a `StreamedProblem` holds."""
        inputs, spec, totals = self.inputs, self.spec, self.census.class_weights
        if spec.model == "linear":
            unit = np.ldexp(0.5, np.frexp(np.abs(inputs.y).max(0))[1])
            y, weights = np.stack([0 * unit, unit]), np.full(2, totals[0] / 2)
        else:
            count = spec.outputs[0] if spec.outputs else 2
            y, weights = np.arange(count), totals[:count]
        centre = run_in(self.spec.dtype, lambda: jax.jit(safe_centre)(inputs.X, None))
        offset = None if inputs.offset is None else np.median(inputs.offset, 0)
        typical = Batch(centre, None, None, offset).map(lambda row: np.stack([row] * len(y)))
        rows = typical._replace(y=y, weights=weights).map(lambda part: part.astype(spec.dtype))
        return inputs._replace(**rows._asdict(), l2=self.l2.astype(spec.dtype))

    def _aliased(self, triangle: Triangle) -> np.ndarray:
        is_linear, dtype = self.spec.model == "linear", self.spec.dtype
        return np.asarray(
            run_in(self.spec.dtype, lambda: triangle.aliased(self.is_free, dtype, is_linear))
        )

    def _unweighted_triangle(self) -> Triangle:
        """Rank depends on which rows have weight, not on how much."""
        triangle = Triangle(self.p, self.spec.intercept)
        for block in self.source.blocks():
            triangle.absorb(block.X, block.weights > 0)
        return triangle

    def _extremes(self) -> Inputs:
        """Two rows for each class, with the ends of each column's range, to explain separation."""
        y, weights = self.stand_ins.y, self.stand_ins.weights
        low, high = (np.full((len(y), self.p), end, self.spec.dtype) for end in (np.inf, -np.inf))
        for block in self.source.blocks():
            rows = block.unpadded()
            for label in y.astype(int):
                own = rows.X[rows.y == label]
                low[label] = np.minimum(low[label], own.min(0, initial=np.inf))
                high[label] = np.maximum(high[label], own.max(0, initial=-np.inf))
        X = np.concatenate([low, high])
        return self.stand_ins._replace(X=X, y=np.tile(y, 2), weights=np.tile(weights, 2))

    def _as_returned(self, fit: Fit) -> Fit:
        """In the precision and the kind of array that the ordinary fitter would give."""
        result: Fit = run_in(
            self.spec.dtype, lambda: jax.device_put(in_precision(self.spec.dtype, fit))
        )
        return result
