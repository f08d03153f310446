"""Permutation tests, of all the columns or of some given the others."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, UInt32

from jaxreg.backend import xp
from jaxreg.backend.control import when
from jaxreg.backend.programs import is_traced
from jaxreg.backend.random import fold_in, permutation
from jaxreg.errors import InputError, SeparationError
from jaxreg.labels import check_per_column, check_rows, column_names
from jaxreg.maths.links import nan_unless
from jaxreg.models.call import Call, Options, read_call
from jaxreg.models.diagnosis import listed
from jaxreg.models.inputs import read_features
from jaxreg.models.program import Spec
from jaxreg.models.result import Fit
from jaxreg.models.schemes import MODELS, ModelLike
from jaxreg.models.values import check_values
from jaxreg.precision import epsilon
from jaxreg.resampling.calls import (
    fit_null,
    has_copies,
    unsharded,
    with_precisions,
)
from jaxreg.resampling.chunks import chunk_size, over_chunks, read_count
from jaxreg.resampling.draws import are_counts, list_rows, listed_length, read_key
from jaxreg.resampling.scores import Null, score_statistic, without_tested
from jaxreg.solvers.plan import MAX_HESSIAN_SIZE

_MAX_ELEMENTS = 2**28


class PermutationTest(NamedTuple):
    """The result of :func:`permutation_test`.

    Attributes
    ----------
    statistic
        The score statistic for adding the tested columns. In a linear model it is the number of
        observations times the share of the residual sum of squares that they explain.
    df
        How many coefficients are tested, not counting those of collinear columns.
    p_value
        The share of the statistics, the observed one included, that are at least as large as it.
    null
        The statistic under each permutation.

    Examples
    --------
    >>> import jax, jaxreg
    >>> X, y = [[1.0], [2.0], [3.0], [4.0]], [1.0, 3.0, 2.0, 4.0]
    >>> test = jaxreg.permutation_test(jax.random.key(0), X, y, "linear")
    >>> print(f"{test.statistic:.2f} {test.df} {test.p_value:.1f}", test.null.shape)
    2.56 1 0.3 (9999,)
    """

    statistic: Float[Array, ""]
    df: Int[Array, ""]
    p_value: Float[Array, ""]
    null: Float[Array, " permutations"]


def permutation_test(
    key: PRNGKeyArray,
    X: ArrayLike,
    y: ArrayLike,
    model: ModelLike | None = None,
    columns: Any = None,
    permutations: int = 9999,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    intercept: bool = True,
    num_classes: int | None = None,
) -> PermutationTest:
    """Test whether some columns say anything about ``y`` that the other columns do not.

    The part of the tested columns that the others do not explain is shuffled among the rows. With
    no others, the test is exact in a sample of any size. Only the model without the tested columns
    is fitted, so no permutation can fail, and those columns may separate the classes.

    Parameters
    ----------
    key
        A JAX random key.
    X, y
        The data, with independent rows and one response.
    model
        ``"linear"``, ``"logistic"``, a multiclass scheme, or one of :mod:`jaxreg.families`.
        The schemes all ask the same question,
        and get the softmax test. The default is as in :func:`fit_path`.
    columns
        The number of the column to test, or several numbers, or a mask. The default is all.
    permutations
        The number of shuffles. The smallest possible p-value is ``1 / (permutations + 1)``.
    weights
        Whole frequencies: a row of weight 3 is shuffled as three rows. If they are traced, they
        may add up to no more than the number of rows.
    offset, intercept, num_classes
        As in the fitters.

    Raises
    ------
    InputError, SeparationError, ConvergenceError
        If the fit without the tested columns fails, or they add nothing to the others, or there
        are as many parameters as observations. A trace gives NaN instead.

    Examples
    --------
    >>> import jax, numpy as np, jaxreg
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(200, 2))
    >>> y = X[:, 0] + rng.normal(size=200)
    >>> for columns in (0, 1):
    ...     test = jaxreg.permutation_test(jax.random.key(0), X, y, "linear", columns)
    ...     print(test.p_value < 0.001)
    True
    False
    """
    key, permutations = read_key(key), read_count("permutations", permutations)
    if isinstance(model, str) and model in MODELS and MODELS[model].is_multiclass:
        model = "softmax"
    X, y, weights, offset = map(unsharded, (X, y, weights, offset))
    check_rows(X=X, y=y, weights=weights, offset=offset)
    if getattr(columns, "dtype", None) == np.bool_:
        check_per_column(column_names(X), columns=columns)
    options = Options(weights=weights, offset=offset, intercept=intercept)
    call = read_call(model, read_features(X), y, options, num_classes)
    if call.spec.has_separate_fits:
        raise InputError("y must be one response. To test each of several, use jax.vmap.")
    tested, traced = _read_columns(columns, call.inputs.X.shape[1]), is_traced(key, call.inputs)
    if not traced:
        check_values(call.inputs, call.spec)
    call, frequencies = with_precisions(call.compiled(True) if traced else call, None)
    listed_rows, spec = _observations(call, frequencies, tested, traced), call.spec
    fit, mask = _fit_without(call, tested, traced), tuple(tested.tolist())
    null = spec.run(without_tested, call.inputs, fit, *listed_rows, tested=mask)
    if traced:
        return spec.run(_test, key, null, total=permutations)
    _refuse_degenerate(null)
    return spec.returned(_test(key, null, spec, permutations))


def _test(key: UInt32[Array, " 2"], null: Null, spec: Spec, total: int) -> PermutationTest:
    size = chunk_size(total, null.tested.size * len(null.slopes) ** 2, spec)
    numbers = np.arange(total, dtype=np.int32)
    shuffled = over_chunks(_shuffled, spec, size, "Permutations", (key, null), numbers)
    return spec.run(_conclude, null, shuffled)


def _read_columns(columns: Any, p: int) -> Bool[np.ndarray, " p"]:
    if isinstance(columns, jax.core.Tracer):
        raise InputError("columns must be fixed, and not traced.")
    chosen = np.arange(p) if columns is None else np.atleast_1d(columns)
    if chosen.dtype == bool and chosen.shape == (p,):
        chosen = np.flatnonzero(chosen)
    if not chosen.size:
        raise InputError("There is no column to test.")
    if (
        chosen.ndim > 1
        or chosen.dtype.kind not in "iu"
        or not np.all((-p <= chosen) & (chosen < p))
    ):
        raise InputError(
            f"columns must be numbers from 0 to {p - 1}, or a mask of {p}, but is {columns!r}."
        )
    return np.isin(np.arange(p), chosen % p)


def _observations(
    call: Call, frequencies: Any, tested: np.ndarray, traced: bool
) -> tuple[Int[Array, " length"], Bool[Array, ""]]:
    """The row of each observation to shuffle, then padding; and whether that list is right."""
    (n, p), k = call.inputs.X.shape, call.spec.family.num_free
    counts: Any = np.ones(n) if frequencies is None else frequencies
    is_valid = are_counts(counts, "Rows with other weights cannot be exchanged.")
    is_valid &= has_copies(call, traced)
    length = n if xp.is_jax(counts) else listed_length(counts.round().sum(), n)
    elements = length * max(p, int(tested.sum()) * k * k)
    if (p + 1) * k > MAX_HESSIAN_SIZE or elements > _MAX_ELEMENTS:
        raise InputError(
            f"A permutation test is limited to {MAX_HESSIAN_SIZE:,} parameters and arrays of "
            f"{_MAX_ELEMENTS:,} numbers, and this one needs {(p + 1) * k:,} and {elements:,}. "
            "With so many observations, wald_test is accurate."
        )
    return list_rows(counts, length), is_valid & (counts.round().sum() <= length)


def _fit_without(call: Call, tested: np.ndarray, traced: bool) -> Fit:
    X, others = call.inputs.X, np.flatnonzero(~tested)
    # A fit needs an intercept or a column, and one of zeros stands for none.
    kept: Any = np.zeros((len(X), int(not call.spec.intercept)), call.spec.dtype)
    if others.size:
        kept = call.spec.run(_columns, X, others)
    try:
        return fit_null(call._replace(inputs=call.inputs._replace(X=kept)), traced)
    except SeparationError as error:
        if not error.columns:
            raise
        columns = others[list(error.columns)].tolist()
        raise SeparationError(
            f"The classes are separated by {listed('column', columns)} of X, so the model without "
            "the tested columns has no estimate. Test those columns too, or drop them.",
            tuple(columns),
            error.classes,
        ) from None


def _columns(X: Array, chosen: Int[Array, " c"], spec: Spec) -> Array:
    return X[:, chosen]


def _refuse_degenerate(null: Null) -> None:
    if not null.df:
        raise InputError("The tested columns are constant or repeat the others: there is no test.")
    if not null.is_valid:
        raise InputError(
            f"The test needs more observations than parameters, and X has rank {int(null.rank)} "
            f"on {np.sum(np.asarray(null.used))} observations, or too near a lower rank to tell."
        )


def _shuffled(
    shared: tuple[UInt32[Array, " 2"], Null], numbers: Int[Array, " b"], spec: Spec
) -> Float[Array, " b"]:
    (key, null), n = shared, len(shared[1].used)
    order = permutation(fold_in(key, numbers), n)

    def without_padding() -> Array:
        # The observations come first in the list, so moving the padding last leaves their shuffle.
        is_used = null.used[order]
        place = xp.where(is_used, xp.cumsum(is_used, axis=1) - 1, n - 1)
        return xp.set_at(
            xp.zeros_like(order), (xp.arange(len(order), order)[:, None], place), order
        )

    order = when(~null.used[-1], without_padding, order)
    return score_statistic(null, xp.take(null.tested, order, axis=1).swapaxes(0, 1))


def _conclude(null: Null, shuffled: Float[Array, " permutations"], spec: Spec) -> PermutationTest:
    observed = score_statistic(null, null.tested[None])[0]
    # Discrete data tie often, and a tie must not be lost to rounding.
    least = observed - epsilon(observed) ** 0.5 * (1 + observed)
    extreme = (~(shuffled < least)).sum().astype(observed.dtype)
    valid = nan_unless(null.is_valid & ~xp.isnan(observed), observed)
    p_value = (1 + extreme) / (1 + len(shuffled))
    return PermutationTest(observed * valid, null.df, p_value * valid, shuffled * valid)
