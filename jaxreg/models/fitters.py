"""The fitters."""

from collections.abc import Callable
from typing import Any, Unpack, get_args

import numpy as np
from jaxtyping import ArrayLike

from jaxreg.backend.control import NO, YES
from jaxreg.backend.programs import holds_tracer, is_traced
from jaxreg.errors import InputError
from jaxreg.labels import column_names
from jaxreg.maths.families import Binomial, Custom, Poisson
from jaxreg.models import diagnosis
from jaxreg.models.call import Call, Options, read_call
from jaxreg.models.grouped import read_grouped_call
from jaxreg.models.inputs import Inputs
from jaxreg.models.program import Spec, fit_by, fit_fast
from jaxreg.models.result import Fit, labelled
from jaxreg.models.schemes import ModelLike, SchemeName
from jaxreg.models.sparse import Matrix
from jaxreg.models.values import check_values
from jaxreg.precision import stays_numpy
from jaxreg.solvers.fallback import has_fast_method, solve_safeguarded, unless_it_fails
from jaxreg.solvers.implicit import solve_differentiably


def fit_linear(X: Matrix, y: ArrayLike, **options: Unpack[Options]) -> Fit:
    """Fit a linear regression: minimise the weighted mean of :func:`squared_loss`.

    Parameters
    ----------
    X
        Features, of shape ``(n, p)``, dense or :doc:`sparse </guides/sparse>`.
    y
        Responses, of shape ``(n,)``, or ``(n, K)`` for K fits and a ``coef`` of shape ``(p, K)``.
    **options
        See :class:`Options`.

    Examples
    --------
    >>> import jaxreg
    >>> fit = jaxreg.fit_linear([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0])
    >>> fit.coef.round(6).tolist(), float(fit.intercept.round(6))
    ([2.0], 1.0)
    """
    return _fit("linear", X, y, options)


def fit_logistic(X: Matrix, y: ArrayLike, firth: bool = False, **options: Unpack[Options]) -> Fit:
    """Fit a binary logistic regression: minimise the weighted mean of :func:`logistic_loss`.

    Parameters
    ----------
    X
        Features, of shape ``(n, p)``, dense or :doc:`sparse </guides/sparse>`.
    y
        Labels 0 and 1, Booleans, or :doc:`probabilities </derivations/soft-targets>`. Of shape
        ``(n,)``, or ``(n, K)`` for two or more labels and a ``coef`` of shape ``(p, K)``.
    firth
        Whether to add Firth's bias reduction, which gives finite estimates for separated data.
        With ``l2``, the information whose determinant it takes includes the ridge.
    **options
        See :class:`Options`.

    Examples
    --------
    >>> import jaxreg
    >>> fit = jaxreg.fit_logistic([[1.0], [2.0], [3.0], [4.0]], [0, 1, 0, 1])
    >>> fit.coef.round(4).tolist()
    [0.9082]
    """
    return _fit("logistic", X, y, options, firth=firth)


def fit_multiclass(
    X: Matrix,
    y: ArrayLike,
    num_classes: int | None = None,
    scheme: SchemeName = "softmax",
    **options: Unpack[Options],
) -> Fit:
    """Fit a logistic regression with K classes. ``coef`` has shape ``(p, K)``.

    Parameters
    ----------
    X
        Features, of shape ``(n, p)``, dense or :doc:`sparse </guides/sparse>`.
    y
        Labels from 0 to K - 1, of shape ``(n,)``. Or one-hot labels or
        :doc:`probabilities </derivations/soft-targets>` of shape ``(n, K)``, whose rows sum to 1.
    num_classes
        K, at most 4,096. Needed only when ``y`` holds traced labels.
    scheme
        ``"softmax"`` minimises the weighted mean of :func:`softmax_loss`, with coefficients that
        sum to zero over the classes, unless ``l1`` applies to them. ``"one_vs_rest"`` makes K
        binary fits. ``"baseline"`` fits each class against class 0 on those two classes' rows, and
        leaves column 0 at zero.
    **options
        See :class:`Options`.

    Examples
    --------
    >>> import jaxreg
    >>> X = [[0.0], [1.0], [2.0], [3.0], [4.0], [5.0]]
    >>> fit = jaxreg.fit_multiclass(X, [0, 0, 1, 1, 2, 2], l2=0.1)
    >>> jaxreg.predict(fit, X).tolist()
    [0, 0, 1, 1, 2, 2]
    """
    if scheme not in get_args(SchemeName):
        raise InputError(f"scheme must be one of {get_args(SchemeName)}, but is {scheme!r}.")
    return _fit(scheme, X, y, options, num_classes=num_classes)


def fit_glm(
    X: Matrix, y: ArrayLike, family: Binomial | Poisson | Custom, **options: Unpack[Options]
) -> Fit:
    """Fit a generalised linear model: minimise the weighted mean of a family's loss.

    Parameters
    ----------
    X
        Features, of shape ``(n, p)``, dense or :doc:`sparse </guides/sparse>`.
    y
        Responses that the family accepts, of shape ``(n,)``. Binomial ones are as in
        :func:`fit_logistic`.
    family
        One of :mod:`jaxreg.families`.
    **options
        See :class:`Options`.

    Examples
    --------
    >>> import numpy as np, jaxreg
    >>> X, claims, years = [[0.0], [0.0], [1.0], [1.0]], [1, 3, 4, 8], [1.0, 3.0, 1.0, 3.0]
    >>> fit = jaxreg.fit_glm(X, claims, jaxreg.families.Poisson(), offset=np.log(years))
    >>> np.exp(fit.coef).round(4).tolist()  # the ratio of the rates
    [3.0]
    """
    if not isinstance(family, Binomial | Poisson | Custom):
        raise InputError(
            "family must be jaxreg.families.Binomial(link), Poisson() or Custom(loss), but is "
            f"{family!r}."
        )
    return _fit(family, X, y, options)


def fit_ordinal(
    X: ArrayLike, y: ArrayLike, num_classes: int | None = None, **options: Unpack[Options]
) -> Fit:
    r"""Fit an ordinal logit, :math:`P(y \le k) = \sigma(\text{cut}_k - x^\top \text{coef})`.

    The result's ``intercept`` holds the K - 1 cut points, in increasing order. A positive
    coefficient favours the higher classes.

    Parameters
    ----------
    X
        Dense features, of shape ``(n, p)``. A compiled fit holds ``2 n (p + K - 2)`` numbers more.
    y
        Labels from 0 to K - 1, in the classes' order. Each must occur.
    num_classes
        K. Needed only when ``y`` is traced.
    **options
        See :class:`Options`. The ``offset``, of shape ``(n,)``, is added to ``X @ coef``. The cut
        points have no penalty, and ``intercept`` and ``intercept_l2`` do not apply.

    Examples
    --------
    >>> import jaxreg
    >>> X = [[0.0], [1.0], [2.0], [3.0], [4.0], [5.0]]
    >>> fit = jaxreg.fit_ordinal(X, [0, 1, 0, 2, 1, 2])
    >>> fit.coef.shape, fit.intercept.shape, jaxreg.predict(fit, X).tolist()
    ((1,), (2,), [0, 0, 1, 1, 2, 2])
    """
    return _finish(read_grouped_call("ordinal", X, y, options, num_classes), column_names(X))


def fit_conditional(
    X: ArrayLike, y: ArrayLike, available: ArrayLike | None = None, **options: Unpack[Options]
) -> Fit:
    """Fit a conditional logit: a softmax over alternatives that each have features of their own.

    A column that is the same for all the alternatives of every choice cancels, and is aliased.

    Parameters
    ----------
    X
        Dense features, of shape ``(n, alternatives, p)``. The fit copies them.
    y
        The number of the chosen alternative, of shape ``(n,)``. Or marks of shape
        ``(n, alternatives)``, 1 for each that was chosen and otherwise 0. The likelihood is then
        the exact one, given how many were chosen.
    available
        Which alternatives were on offer, of shape ``(n, alternatives)``. The others may hold NaN.
    **options
        See :class:`Options`. ``weights`` have shape ``(n,)``. The ``offset`` has shape
        ``(n, alternatives)``, and minus infinity rules one out. There is no intercept.

    Examples
    --------
    >>> import numpy as np, jaxreg
    >>> X = [[[0.0], [1.0]]] * 4
    >>> np.exp(jaxreg.fit_conditional(X, [1, 1, 1, 0]).coef).round(4).tolist()  # three to one
    [3.0]
    """
    return _finish(read_grouped_call("conditional", X, y, options, available=available), [])


def _fit(model: ModelLike, X: Any, y: Any, options: Options, **structure: Any) -> Fit:
    return _finish(read_call(model, X, y, options, **structure), column_names(X))


def _finish(call: Call, names: list[Any]) -> Fit:
    fit = fit_call(call, _fit_fast_and_label)
    if names or fit.has_offset is None:
        fit = labelled(fit, names, call.inputs.offset)
    return fit if stays_numpy(call.spec.dtype) else call.spec.returned(fit)


def _fit_fast_and_label(inputs: Inputs, spec: Spec) -> Fit:
    """Labels from within the program spare a small compiled fit a second call into JAX."""
    return labelled(fit_fast(inputs, spec), [], inputs.offset)


def fit_call(call: Call, fast: Callable[..., Fit] = fit_fast) -> Fit:
    """Make the fit. A concrete call that fails raises, unless it asks for no checks."""
    inputs, spec, check = call
    keep_failed, traced = NO if check else YES, not spec.at_once and is_traced(inputs)
    if check and not (traced and holds_tracer(inputs)):
        diagnosis.refuse_hopeless(inputs, spec)
    if traced:
        ridges = [inputs.l2, 1 if inputs.intercept_l2 is None else inputs.intercept_l2]
        is_known = inputs.l2 is not None and not holds_tracer(ridges)
        spec = spec._replace(is_ridged=is_known and all((np.asarray(x) > 0).all() for x in ridges))
        return spec.run(fit_by, inputs, keep_failed, solver=solve_differentiably)[0]

    def safeguarded() -> Fit:
        if check:
            check_values(inputs, spec)
        fit, separating = spec.run(fit_by, inputs, keep_failed, solver=solve_safeguarded)
        if check:
            diagnosis.raise_for_status(fit, separating, inputs, spec)
            diagnosis.warn_of_aliasing(fit)
        return fit

    if not has_fast_method(spec.firth, spec.optimizer):
        return safeguarded()
    return unless_it_fails(lambda: spec.run(fast, inputs), lambda fit: fit.status, safeguarded)
