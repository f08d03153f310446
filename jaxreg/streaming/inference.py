"""Standard errors, tests and intervals from a source of batches."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike

from jaxreg.backend.programs import is_traced
from jaxreg.errors import InputError
from jaxreg.inference.infer import Spread, check_options, summarise, tabulate
from jaxreg.inference.information import Information, Sample
from jaxreg.inference.result import UNCORRECTED, Covariance, Inference
from jaxreg.inference.sample import read, refuse_data, refuse_fit, require_room
from jaxreg.inference.sandwich import small_sample_factor
from jaxreg.inference.saturation import bread_of
from jaxreg.models.inputs import read_scalar
from jaxreg.models.program import Spec
from jaxreg.models.result import Fit
from jaxreg.precision import in_precision, run_in
from jaxreg.streaming.information import (
    Setting,
    add_block,
    conclude,
    first_setting,
    robust_root_of_block,
)
from jaxreg.streaming.source import Batch, Batches, Source

_MAX_ROUNDS = 5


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
    source = Source(batches, fit.model, fit.coef.shape[-1] if fit.coef.ndim > 1 else None, fit)
    blocks = source.blocks()
    first = next(blocks)
    given = read(fit, *first, None)
    joint = check_options(given.spec, cov, None, level, joint)
    require_room(given, joint)
    refuse_fit(fit)

    spec, dtype = given.spec._replace(dtype=np.dtype(np.float64)), given.spec.dtype
    blocks_read = itertools.chain([first], blocks)
    information, setting = _measure(source, blocks_read, given.sample, spec)
    robust = None
    if cov != "classical":
        robust = _robust_root(source, given.sample, information, setting, spec, cov, joint)
    spread = _wide(_spread, fit, information, robust, source.total_weight, spec, cov, joint)

    def finish() -> Inference:
        narrow = jax.device_put(in_precision(dtype, jax.device_get(spread)))
        return tabulate(narrow, np.asarray(level, dtype))

    return replace(run_in(dtype, finish), cov=cov, joint=joint, column_hashes=fit.column_hashes)


def _wide(function: Any, *arguments: Any) -> Any:
    """Call in float64. Between calls the source runs under the caller's own setting."""
    with jax.enable_x64(True):
        return function(*arguments)


def _measure(
    source: Source, blocks: Iterable[Batch], first: Sample, spec: Spec
) -> tuple[Information, Setting]:
    """Sum the Hessian, and again in a basis that whitens it for as long as it is inaccurate."""
    setting = _wide(first_setting, first, spec)
    for done in range(_MAX_ROUNDS):
        sums = None
        for block in blocks:
            # Wait for the block before, or blocks would queue up in memory.
            sums = _wide(add_block, jax.block_until_ready(sums), block, setting, spec)
        information, setting = _wide(conclude, sums, setting, spec)
        checks = jax.tree.map(lambda x: np.asarray(x).all(), information.checks)
        if checks.accurate and (done or not spec.firth):
            refuse_data(checks)
            return information, setting
        blocks = source.blocks()
    raise InputError(
        "The information in these data is singular. Check that they are the data that were fitted."
    )


def _robust_root(
    source: Source,
    first: Sample,
    information: Information,
    setting: Setting,
    spec: Spec,
    cov: Covariance,
    joint: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """The blocks' sandwiches add up, so their roots stack, and QR keeps the stack square."""
    g, d, k, size = information.root.shape
    groups, width = (1, g * size) if joint else (g, size)
    triangle, missed = np.zeros((groups, 0, width)), np.zeros((g, size, size))
    for block in source.blocks():
        arguments = block, first, information, setting, spec, cov, joint
        root, own, is_saturated = map(np.asarray, _wide(robust_root_of_block, *arguments))
        missed += own
        if is_saturated:
            raise InputError(
                f"A row has a leverage of 1, so {cov} is undefined: it alone determines a "
                "parameter, as the only row of a category does. Merge the category, or use HC1."
            )
        stack = np.concatenate([triangle, root.reshape(groups, width, width).mT], axis=1)
        triangle = np.asarray(np.linalg.qr(stack, mode="r"))
    return triangle.mT.reshape(g, d, k, width), missed


@partial(jax.jit, static_argnums=(4, 5, 6))
def _spread(
    fit: Fit,
    information: Information,
    robust: Any,
    nobs: Any,
    spec: Spec,
    cov: Covariance,
    joint: bool,
) -> Spread:
    variance, bread = information.variance, None
    if cov in UNCORRECTED:
        bread = bread_of(information.root, robust[1], joint)
    if robust is not None:
        variance = small_sample_factor(information, spec, cov, 0)
        information = information._replace(root=robust[0])
    return summarise(fit, information, variance, bread, nobs, True, spec)
