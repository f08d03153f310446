"""The exact fit of a source of batches."""

from collections.abc import Iterator
from typing import Any, Unpack

import numpy as np

from jaxreg.backend.programs import is_traced, run_at_once
from jaxreg.errors import InputError
from jaxreg.labels import check_per_column
from jaxreg.models.call import Call, Options, default_model, read_call
from jaxreg.models.fitters import fit_call
from jaxreg.models.result import Fit, labelled
from jaxreg.models.schemes import MODELS, ModelKey, ModelLike, read_model
from jaxreg.models.values import check_values
from jaxreg.precision import in_precision
from jaxreg.streaming.solving import StreamedFit
from jaxreg.streaming.source import HOW_TO_REREAD, Batch, Batches, Source
from jaxreg.streaming.summary import Summary, is_least_squares


def fit_batches(
    batches: Batches,
    model: ModelLike | None = None,
    num_classes: int | None = None,
    firth: bool = False,
    **options: Unpack[Options],
) -> Fit:
    """Fit a model to data that come in batches, in memory that does not grow with their number.

    The result and the failures are those of the ordinary fitter on all the rows at once. With
    well-behaved data, least squares reads the batches once, and a classifier about seven times.
    It runs on NumPy, and so compiles nothing and cannot be traced.

    Parameters
    ----------
    batches
        Tuples ``(X, y)``, ``(X, y, weights)`` or ``(X, y, weights, offset)`` of any lengths: a
        list of them, an object that can be iterated many times, or a function that returns a fresh
        iterable. Every pass must give the same rows, in any order.
    model
        ``"linear"``, ``"logistic"``, a multiclass scheme, or one of :mod:`jaxreg.families`.
        The default is as in :func:`fit_path`.
    num_classes
        As for :func:`fit_multiclass`. By default the first pass counts the classes.
    firth
        As for :func:`fit_logistic`.
    **options
        See :class:`Options`. Weights and offsets go in the batches, and there is no ``optimizer``
        or ``intercept_l2``.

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
    is_default, key = model is None, read_model("linear" if model is None else model)

    def read(rows: Batch, classes: int | None = num_classes, **changes: Any) -> Call:
        given: Any = options | {"weights": rows.weights, "offset": rows.offset} | changes
        return read_call(key, rows.X, rows.y, given, classes, firth)

    def summarise(is_brief: bool) -> Summary:
        summary: Summary | None = None

        def were_finite() -> bool:
            return bool(summary and summary.triangle and summary.triangle.is_finite)

        is_compared = not (is_iterator or is_brief)
        for block in source.blocks(is_compared, None if is_compared else were_finite):
            if summary is None:
                # Fail on a bad option now, and not after a long pass. The classes are yet unknown.
                penalties = {name: options.get(name) for name in ("l1", "l2")}
                check_per_column(source.names.get("X", []), **penalties)
                row = block.take(slice(1))
                first = read(row._replace(X=np.zeros_like(row.X)), init=None, offset=None)
                if first.check:
                    check_values(first.inputs, first.spec)
                summary = Summary(block, scheme, first.spec.intercept, is_brief)
            run_at_once(summary.add, block)
        assert summary is not None
        return summary

    def finish(fit: Fit, call: Call) -> Fit:
        fit = labelled(fit, source.names.get("X", []), source.has_offset)
        return call.spec.returned(in_precision(call.spec.dtype, fit))

    def solve(summary: Summary) -> Fit | None:
        classes = num_classes
        if scheme.is_multiclass and classes is None and summary.sample.y.ndim == 1:
            classes = max(int(np.flatnonzero(summary.class_weights)[-1]) + 1, 2)
        call = read(summary.sample, classes)
        fit = fit_call(call) if summary.is_complete else StreamedFit(source, summary, call).fit()
        return None if fit is None else finish(fit, call)

    read_call(key, np.zeros((1, 1)), np.zeros(1), {}, num_classes, firth)
    _refuse_misuse(batches, key, options)
    source, scheme = Source(batches, key, num_classes), MODELS[key]
    is_iterator = isinstance(batches, Iterator)
    try:
        summary = summarise(is_brief=is_least_squares(scheme) and not is_iterator)
    except InputError:
        if source.bad_rows is None or options.get("check", True):
            raise
        call = read(source.bad_rows)
        return finish(fit_call(call), call)
    if is_default:
        default_model(source.responses)
    fit = solve(summary) or solve(summarise(is_brief=False))
    assert fit is not None
    return fit


def _refuse_misuse(batches: Any, model: ModelKey, options: Options) -> None:
    if is_traced(options):
        raise InputError("fit_batches reads from Python, so it cannot be under jit, vmap or grad.")
    if isinstance(batches, Iterator) and not is_least_squares(MODELS[model]):
        raise InputError(
            f"A {model} fit takes several passes, but batches is a {type(batches).__name__}, "
            f"which is exhausted after one. {HOW_TO_REREAD}"
        )
    for name in ("weights", "offset"):
        if options.get(name) is not None:
            raise InputError(f"{name} must come in the batches, as (X, y, weights, offset).")
    if np.any(options.get("intercept_l2")):
        raise InputError(
            "fit_batches takes no intercept_l2. Give each batch a column of ones, with its own "
            "entry in l2, and pass intercept=False."
        )
    if options.get("optimizer") is not None:
        raise InputError("fit_batches takes no optimizer, as each of its steps would be a pass.")
