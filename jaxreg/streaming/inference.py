"""Standard errors, tests and intervals from a source of batches."""

import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import ArrayLike

from jaxreg.backend.control import YES
from jaxreg.backend.programs import is_traced, run_at_once
from jaxreg.design.block import add
from jaxreg.errors import InputError
from jaxreg.inference.call import estimate_of, read, refuse_data, require_room
from jaxreg.inference.infer import check_options
from jaxreg.inference.information import measure
from jaxreg.inference.result import Covariance, Inference
from jaxreg.inference.sample import Sample
from jaxreg.inference.sandwich import NO_ROW
from jaxreg.inference.spread import spread_of
from jaxreg.inference.table import tabulate
from jaxreg.models.inputs import read_scalar
from jaxreg.models.result import Fit
from jaxreg.models.values import are_copies
from jaxreg.precision import in_precision
from jaxreg.streaming.source import Batch, Batches, Source


def infer_batches(
    fit: Fit,
    batches: Batches,
    cov: Covariance = "classical",
    *,
    level: ArrayLike = 0.95,
    joint: bool = False,
) -> Inference:
    """What :func:`infer` gives, for data that come in batches.

    It reads them once, and once more for a robust covariance, a Firth fit or nearly collinear
    columns. It cannot be traced.

    Parameters
    ----------
    fit
        One unpenalised fit.
    batches
        The data that were fitted, as for :func:`fit_batches`. Weights are frequencies.
    cov
        ``"classical"``, or ``"HC0"`` to ``"HC3"``.
    level, joint
        As for :func:`infer`.

    Examples
    --------
    >>> import jaxreg
    >>> batches = [([[1.0], [2.0], [3.0]], [1.0, 3.0, 2.0]), ([[4.0]], [4.0])]
    >>> fit = jaxreg.fit_batches(batches, model="linear")
    >>> jaxreg.infer_batches(fit, batches).se.coef.round(4).tolist()
    [0.4243]
    """
    level = read_scalar("level", level)
    if not isinstance(fit, Fit):
        raise InputError(f"fit must be a Fit, and come first, but is a {type(fit).__name__}.")
    if is_traced(fit, level):
        raise InputError("infer_batches reads from Python, so it cannot be under jit or vmap.")
    if isinstance(cov, str) and cov == "cluster":
        raise InputError("cov='cluster' needs all of a cluster's rows at once. Use infer.")
    num_classes = fit.coef.shape[-1] if fit.coef.ndim > 1 else None
    source = Source(batches, fit.model, num_classes, fit, cov if isinstance(cov, str) else None)
    blocks = source.blocks()
    first = next(blocks)
    # The source has checked the offset, which a linear model's y then comes without.
    given = read(fit, first.X, first.y, first.weights, 0.0, None)
    joint = check_options(given.spec, cov, None, level, joint)
    require_room(given, joint)
    estimate = estimate_of(given)

    stream, spec = _Stream(source, first, blocks), given.spec._replace(dtype=np.dtype(np.float64))
    information = spec.run(measure, estimate, stream, thorough=True)
    refuse_data(information.checks)
    are_copies(source.has_fractions, source.are_counted, traced=False)
    if not information.checks.accurate:
        raise InputError(
            "The information in these data is singular. Check that they are the data that were "
            "fitted."
        )
    arguments = estimate, stream, information, YES, None
    spread, obstacles = spec.run(spread_of, *arguments, cov=cov, joint=joint)
    if obstacles.saturated_row < NO_ROW:
        raise InputError(
            f"A row has a leverage of 1, so {cov} is undefined: it alone determines a "
            "parameter, as the only row of a category does. Merge the category, or use HC1."
        )
    return tabulate(in_precision(given.spec.dtype, spread), level, given, cov, joint)


class _Stream:
    """A source as `Samples` in float64. Its first pass has begun."""

    def __init__(self, source: Source, first: Batch, rest: Iterator[Batch]) -> None:
        self.first = _as_sample(first)
        later = (source.blocks() for _ in itertools.count())
        self._passes = itertools.chain([itertools.chain([first], rest)], later)
        self._errors = np.geterr()

    def reduce[T](self, visit: Callable[[Sample], T], combine: Callable[[T, T], T] = add) -> T:
        # The caller's code, which reads the batches, keeps the caller's own warnings.
        with np.errstate(**self._errors):
            parts = (run_at_once(visit, _as_sample(block)) for block in next(self._passes))
            return functools.reduce(functools.partial(run_at_once, combine), parts)


def _as_sample(block: Batch) -> Sample:
    return Sample(*block, block.weights).map(lambda x: np.asarray(x, np.float64))
