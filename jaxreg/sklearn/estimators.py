"""The regressor and the classifier: scikit-learn's conventions around the fitters."""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, Self, get_args

import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import Tags, check_array
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxreg.errors import ConvergenceError, InputError, SeparationError
from jaxreg.maths.links import plain_log_sigmoid, plain_log_softmax
from jaxreg.models.arrays import as_numbers
from jaxreg.models.fitters import fit_linear, fit_logistic, fit_multiclass
from jaxreg.models.inputs import read_per_row
from jaxreg.models.result import Fit, scheme_of
from jaxreg.models.schemes import SchemeName
from jaxreg.models.values import require

_FEATURES = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}
_WEIGHT_RULE = "weights must be finite and not negative."
# A class with no weight has a logit of -inf. Ensembles average logits, so this one is finite.
_ABSENT_LOGIT = np.log(np.finfo(float).tiny)
_TRANSLATION = (
    "In LogisticRegression, a larger l2 is a larger alpha or a smaller C, max_steps is max_iter, "
    "and classes are numbered in sorted order. Only jaxreg.fit_logistic has firth."
)


class _LinearModel(BaseEstimator):  # type: ignore[misc]
    fit_intercept: bool
    tol: float | None
    max_iter: int | None
    coef_: np.ndarray
    intercept_: np.ndarray

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def _forget(self) -> None:
        """A fit that fails must not leave the last coefficients beside the new columns' names."""
        for name in ("fit_", "coef_", "intercept_", "n_iter_", "classes_"):
            self.__dict__.pop(name, None)

    def _validate(self, X: Any, y: Any, **options: Any) -> tuple[Any, Any]:
        """scikit-learn's checks take as long as a small fit, so plain arrays skip them."""
        is_plain = _is_plain(X, 2) and _is_plain(y, 1) and len(X) == len(y)
        X, y = validate_data(self, X, y, skip_check_array=is_plain, **options, **_FEATURES)
        return X, y

    def _fit_by(self, fitter: Callable[..., Fit], X: Any, y: Any, **options: Any) -> Fit:
        """The fit in float64, with NumPy leaves."""
        options |= {"intercept": self.fit_intercept, "tol": self.tol, "max_steps": self.max_iter}
        fit: Fit = jax.tree.map(np.asarray, fitter(X.astype(float, copy=False), y, **options))
        return fit

    def _linear_predictor(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, **_FEATURES)
        return np.asarray(X @ self.coef_.T + self.intercept_)


class LinearRegression(MultiOutputMixin, RegressorMixin, _LinearModel):  # type: ignore[misc]
    """:func:`~jaxreg.fit_linear` as a scikit-learn regressor. By default it is least squares.

    Parameters
    ----------
    l1, l2
        The lasso and ridge penalties on the *mean* loss, as in :class:`~jaxreg.Options`. ``l1`` is
        the ``alpha`` of scikit-learn's ``Lasso``, and ``l2`` is that of ``Ridge`` over the number
        of rows.
    fit_intercept, tol, max_iter
        The ``intercept``, ``tol`` and ``max_steps`` of :class:`~jaxreg.Options`.

    Attributes
    ----------
    coef_, intercept_
        Of shapes ``(p,)`` and ``()``, or ``(K, p)`` and ``(K,)`` for K responses.
    n_iter_
        How many steps the solver tried.
    fit_
        The :class:`~jaxreg.Fit`.

    Examples
    --------
    >>> from jaxreg.sklearn import LinearRegression
    >>> model = LinearRegression().fit([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0])
    >>> model.coef_.round(6).tolist(), model.predict([[10.0]]).round(6).tolist()
    ([2.0], [21.0])
    """

    def __init__(
        self,
        *,
        l1: ArrayLike = 0.0,
        l2: ArrayLike = 0.0,
        fit_intercept: bool = True,
        tol: float | None = None,
        max_iter: int | None = None,
    ) -> None:
        self.l1 = l1
        self.l2 = l2
        self.fit_intercept = fit_intercept
        self.tol = tol
        self.max_iter = max_iter

    @property
    def penalty(self) -> str | None:
        """``"l1"`` for a lasso, of which ``SelectFromModel`` keeps every non-zero coefficient."""
        return "l1" if np.any(self.l1) and not np.any(self.l2) else None

    def fit(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> Self:
        """Fit to dense or sparse ``X``. A weight of 3 equals three copies of the row."""
        self._forget()
        X, y = self._validate(X, y, multi_output=True, y_numeric=True)
        y = as_numbers("y", y)
        weights = _read_weights(sample_weight, len(y))
        self.fit_ = self._fit_by(fit_linear, X, y, weights=weights, l1=self.l1, l2=self.l2)
        self.coef_, self.intercept_ = np.array(self.fit_.coef.T), np.array(self.fit_.intercept)[()]
        self.n_iter_ = int(self.fit_.steps)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The expected responses."""
        return self._linear_predictor(X)


class LogisticRegression(ClassifierMixin, _LinearModel):  # type: ignore[misc]
    """:func:`~jaxreg.fit_logistic` and :func:`~jaxreg.fit_multiclass` as a classifier.

    Unlike the rest of jaxreg, it is **penalised by default**, just as scikit-learn's
    ``LogisticRegression`` is, so that it can take that one's place.

    Parameters
    ----------
    alpha, C
        The penalty on the *summed* loss, or its reciprocal. Set only one. ``alpha=0`` gives none.
    l1_ratio
        The share of the penalty that is a lasso, from 0 to 1. The rest is a ridge.
    class_weight
        A weight for each label, as a dict, or ``"balanced"`` to give all classes the same total.
    scheme
        For more than two classes, the ``scheme`` of :func:`~jaxreg.fit_multiclass`.
    fit_intercept, tol, max_iter
        The ``intercept``, ``tol`` and ``max_steps`` of :class:`~jaxreg.Options`.

    Attributes
    ----------
    classes_
        The sorted labels. One whose rows have no weight gets a probability below 1e-300.
    coef_, intercept_
        Of shapes ``(K, p)`` and ``(K,)``. For two classes K is 1, and they predict the second.
    n_iter_
        How many steps the solver tried, of shape ``(1,)``.
    fit_
        The :class:`~jaxreg.Fit`, whose labels number the classes that have weight, in order. It
        is None if only one has.

    Examples
    --------
    >>> from jaxreg.sklearn import LogisticRegression
    >>> model = LogisticRegression().fit([[1.0], [2.0], [3.0], [4.0]], ["no", "no", "yes", "yes"])
    >>> model.predict([[0.0], [5.0]]).tolist(), model.predict_proba([[2.5]]).round(3).tolist()
    (['no', 'yes'], [[0.5, 0.5]])
    """

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        C: float = 1.0,
        l1_ratio: float = 0.0,
        class_weight: dict[Any, float] | str | None = None,
        scheme: SchemeName = "softmax",
        fit_intercept: bool = True,
        tol: float | None = None,
        max_iter: int | None = None,
    ) -> None:
        self.alpha = alpha
        self.C = C
        self.l1_ratio = l1_ratio
        self.class_weight = class_weight
        self.scheme = scheme
        self.fit_intercept = fit_intercept
        self.tol = tol
        self.max_iter = max_iter

    @property
    def penalty(self) -> str | None:
        """``"l1"`` for a lasso, of which ``SelectFromModel`` keeps every non-zero coefficient."""
        return "l1" if self.l1_ratio == 1 else None

    def fit(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> Self:
        """Fit to dense or sparse ``X``. A weight of 3 equals three copies of the row."""
        self._forget()
        self._check_parameters()
        X, y = self._validate(X, y)
        if not (y.dtype.kind in "biuf" and np.all((y == 0) | (y == 1))):
            check_classification_targets(y)
        classes, codes = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise InputError(f"A classifier needs two classes or more, but y has 1 class: {y[0]}.")
        weights = self._weigh_classes(classes, codes, _read_weights(sample_weight, len(y)))
        present = np.bincount(codes, weights) > 0
        coef, intercept = np.zeros((len(classes), X.shape[1])), np.where(present, 0, _ABSENT_LOGIT)
        fit = self._fit_present(X, codes, weights, present) if present.sum() > 1 else None
        if fit is not None:
            rows = np.flatnonzero(present) if len(classes) > 2 else 1
            coef[rows], intercept[rows] = fit.coef.T, fit.intercept
        if len(classes) == 2:
            coef, intercept = coef[1:], np.diff(intercept)
        self.fit_, self.coef_, self.intercept_ = fit, coef, intercept
        self.classes_, self.n_iter_ = classes, np.array([0 if fit is None else fit.steps])
        return self

    def _fit_present(
        self, X: Any, codes: np.ndarray, weights: np.ndarray | None, present: np.ndarray
    ) -> Fit:
        fitter: Any = partial(fit_multiclass, num_classes=int(present.sum()), scheme=self.scheme)
        fitter = fit_logistic if len(present) == 2 else fitter
        codes = (present.cumsum() - 1).clip(0)[codes]
        strength = self.alpha / (self.C * (len(codes) if weights is None else weights.sum()))
        l1, l2 = strength * self.l1_ratio, strength * (1 - self.l1_ratio)
        try:
            return self._fit_by(fitter, X, codes, weights=weights, l1=l1, l2=l2)
        except (SeparationError, ConvergenceError) as error:
            error.add_note(_TRANSLATION)
            raise

    def decision_function(self, X: Any) -> np.ndarray:
        """The logits: of shape ``(n,)`` for two classes, and ``(n, K)`` for more."""
        z = self._linear_predictor(X)
        return z[:, 0] if z.shape[1] == 1 else z

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest labels."""
        z = self.decision_function(X)
        return np.asarray(self.classes_[(z > 0).astype(int) if z.ndim == 1 else z.argmax(1)])

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithms of :meth:`predict_proba`, which keep their digits where it rounds to 0."""
        z: Any = self.decision_function(X)
        if z.ndim == 1:
            return np.asarray(plain_log_sigmoid(z[:, None] * [-1, 1]))
        z = z if self.fit_ is None else scheme_of(self.fit_).joint_logits(z)
        return np.asarray(plain_log_softmax(z, 1))

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probabilities, with a column for each of ``classes_``."""
        return np.asarray(np.exp(self.predict_log_proba(X)))

    def _check_parameters(self) -> None:
        if not (isinstance(self.C, Real) and self.C > 0):
            raise InputError(f"C must be a positive number or numpy.inf, but is {self.C!r}.")
        if not (isinstance(self.alpha, Real) and 0 <= self.alpha < np.inf):
            raise InputError(f"alpha must be a finite number from 0 up, but is {self.alpha!r}.")
        if self.alpha != 1 and self.C != 1:
            raise InputError("Set either alpha or its reciprocal C, not both.")
        if not (isinstance(self.l1_ratio, Real) and 0 <= self.l1_ratio <= 1):
            raise InputError(f"l1_ratio must be a number from 0 to 1, but is {self.l1_ratio!r}.")
        if self.scheme not in get_args(SchemeName):
            raise InputError(
                f"scheme must be one of {get_args(SchemeName)}, but is {self.scheme!r}."
            )

    def _weigh_classes(
        self, labels: np.ndarray, codes: np.ndarray, weights: np.ndarray | None
    ) -> np.ndarray | None:
        """Each row's weight times its class's."""
        if self.class_weight is None:
            return weights
        totals = np.bincount(codes, weights)
        factors, has_rows = np.ones(len(labels)), totals > 0
        if isinstance(self.class_weight, dict):
            factors = compute_class_weight(self.class_weight, classes=labels, y=labels)
        else:
            present = labels[has_rows]
            factors[has_rows] = compute_class_weight(
                self.class_weight, classes=present, y=present, sample_weight=totals[has_rows]
            )
        require("class_weight", factors, np.isfinite(factors) & (factors >= 0), _WEIGHT_RULE)
        if not factors[has_rows].any():
            raise InputError("class_weight leaves no row any weight, so there is nothing to fit.")
        return np.asarray(factors[codes] if weights is None else weights * factors[codes])


def _is_plain(x: Any, ndim: int) -> bool:
    if not (type(x) is np.ndarray and x.ndim == ndim and x.size and x.dtype.kind in "biuf"):
        return False
    with np.errstate(all="ignore"):
        return x.dtype.kind != "f" or bool(np.isfinite(np.dot(x.ravel("K"), x.ravel("K"))))


def _read_weights(sample_weight: Any, n: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    if isinstance(sample_weight, Real):
        sample_weight = np.full(n, sample_weight)
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    weights = np.asarray(read_per_row("sample_weight", weights, (n,)))
    require("sample_weight", weights, weights >= 0, _WEIGHT_RULE)
    if not weights.any():
        raise InputError("Every sample_weight is zero, so there is nothing to fit.")
    return weights
