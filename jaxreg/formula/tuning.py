"""Choosing a formula's penalty by cross-validation."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Int, PRNGKeyArray

import jaxreg
from jaxreg.errors import InputError
from jaxreg.formula import tuning_report
from jaxreg.formula.arguments import Offset, Reference, either, specify
from jaxreg.formula.expressions import Call, Expression
from jaxreg.formula.fitting import as_model, default_covariance
from jaxreg.formula.frames import DataFrame, new_frame
from jaxreg.formula.messages import suggestion
from jaxreg.formula.model import Model
from jaxreg.formula.specification import Specification
from jaxreg.formula.tables import Report
from jaxreg.formula.transforms import TRANSFORMS
from jaxreg.models.call import default_model
from jaxreg.models.schemes import MODELS, ModelName, is_grouped
from jaxreg.resampling.calls import one_key
from jaxreg.tuning.scores import Score
from jaxreg.tuning.validation import CrossValidation

# NumPy draws without replacement from fewer observations than this.
_MAX_DEALT = 10**9


@dataclass(frozen=True, eq=False, repr=False)
class Tuning:
    """The result of :func:`cross_validate`. It prints as a report.

    Attributes
    ----------
    model
        The model at the best penalty.
    model_one_se
        The model at the strongest penalty within one standard error of the best.
    validation
        The :class:`jaxreg.CrossValidation`, whose columns are ``terms``. If frequencies were spread
        over the folds, its ``folds`` counts each row's observations in each, with shape ``(n, F)``.
    score
        What was measured on the held-out rows.

    Examples
    --------
    >>> from jaxreg import formula
    >>> frame = {"x": [0, 1, 2, 3], "y": [0, 1, 2, 3], "half": ["a", "b", "a", "b"]}
    >>> tuning = formula.cross_validate(None, "y ~ x", frame, l1=[2.0, 0.5], folds="half")
    >>> tuning.scores()
        l1   l2  score  std_error  nonzero
    0  2.0  0.0    2.0        0.0        0
    1  0.5  0.0    0.5        0.0        1
    """

    model: Model
    model_one_se: Model
    validation: CrossValidation
    score: Score = "loss"

    @property
    def terms(self) -> list[str]:
        """The names of the design's columns."""
        return self.model.specification.encoding.names

    def scores(self) -> DataFrame:
        """A row for each penalty, with its held-out score and its count of nonzero estimates."""
        path = self.validation.path
        columns: dict[str, Any] = {"l1": path.l1, "l2": path.l2}
        columns |= {"score": self.validation.mean, "std_error": self.validation.se}
        columns["nonzero"] = np.count_nonzero(path.coef.reshape(len(path), -1), axis=1)
        return new_frame({k: np.asarray(v) for k, v in columns.items()}, self.model.backend)

    def summary(self) -> Report:
        """The two chosen penalties, with their scores and coefficients."""
        return tuning_report.summary(self.model, self.model_one_se, self.validation, self.score)

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary().to_html()


def cross_validate(
    key: PRNGKeyArray | None,
    formula: str,
    frame: DataFrame = None,
    model: ModelName | None = None,
    l1: ArrayLike | None = None,
    l2: ArrayLike | None = None,
    *,
    data: DataFrame = None,
    folds: int | str = 5,
    groups: str | None = None,
    score: Score = "loss",
    standardise: bool = True,
    length: int = 100,
    ratio: float | None = None,
    freq_weights: str | None = None,
    sampling_weights: str | None = None,
    offset: Offset = None,
    reference: Reference = None,
) -> Tuning:
    """Fit a formula along a path of penalties, and choose one by cross-validation.

    The arguments are those of :func:`jaxreg.cross_validate` and :func:`logistic`, but ``groups``
    names a column, ``folds`` may do so, and columns are standardised by default. ``"logistic"``
    with more than two classes is softmax. Transforms that learn from the rows, such as ``scale``
    and splines, are refused, as they would have seen the held-out ones.

    Whole ``freq_weights`` count observations, which are dealt into the folds one by one. A row
    stays in one fold if its group or fold is given, or if any weight is a fraction.
    So do the trials of a ``cbind()`` response.
    ``sampling_weights`` stay with their rows, and weight both the fits and the scores.

    Examples
    --------
    >>> from jaxreg import formula
    >>> frame = {"x": [0, 1, 2, 3], "y": [0, 1, 2, 3], "half": ["a", "b", "a", "b"]}
    >>> tuning = formula.cross_validate(None, "y ~ x", frame, l1=[2.0, 0.5], folds="half")
    >>> tuning.model.coefficients()[["term", "estimate"]].round(3)
            term  estimate
    0  Intercept     0.671
    1          x     0.553
    """
    if model is not None and model not in tuple(MODELS):
        raise InputError(f"There is no model {model!r}. {suggestion(model, MODELS)}")
    if not isinstance(folds, int | np.integer | str):
        raise InputError(
            f"folds must be a whole number or name a column, but its type is {type(folds).__name__}"
            ". Add each row's fold to the frame, so that it stays with its row."
        )
    if not isinstance(groups, str | None):
        raise InputError(f"groups must name a column, but its type is {type(groups).__name__}.")
    is_named = isinstance(folds, str) and folds != "loo"
    if is_named and groups is not None:
        raise InputError("Pass groups or the folds themselves, but not both.")
    if folds == "loo" and (sampling_weights is not None or model not in (None, "linear")):
        raise InputError(
            "folds='loo' is for a linear model without sampling_weights. Give a number of folds, "
            "or name a column that numbers the rows."
        )
    column = str(folds) if is_named else groups
    if is_grouped(model):
        raise InputError(
            f"cross_validate needs a path of penalties, which {model} models do not have. Fit "
            f"formula.{model} with each l1 or l2, and evaluate() it on held-out rows."
        )
    kind: ModelName = "softmax" if model == "logistic" else model or "linear"
    roles = {"freq_weights": freq_weights, "clusters": column}
    roles |= {"sampling_weights": sampling_weights}
    specification, rows = specify(formula, either(frame, data), kind, offset, reference, **roles)
    specification.refuse_absorbed("cross-validation", "a held-out row's level may have no effect.")
    _refuse_learning(specification)
    arrays, labels = specification.arrays(rows), specification.cluster_codes(rows)
    if model is None:
        default_model(specification.observed(rows.columns))
    if is_named:
        # Folds, unlike groups, say nothing about how the rows were sampled.
        specification = replace(specification, clusters=None)

    split, dealt, counts = arrays, None, rows.weights(specification.freq_weights)
    are_counts = counts.max() > 1 and np.allclose(counts, counts.round(), rtol=1e-6, atol=0)
    if are_counts and column is None and not isinstance(folds, str):
        strata = arrays.y if arrays.y.dtype.kind != "f" else np.zeros(len(rows))
        dealt = _deal(key, counts.round().astype(np.int64), strata, int(folds))
        # Each row appears once for each fold that has some of its observations.
        row, fold = np.nonzero(dealt)
        split = specification.arrays(rows.only(row))._replace(
            weights=dealt[row, fold].astype(float)
        )
        labels = fold
    is_given, options = is_named or dealt is not None, specification.options(split)
    options["weights"] = split.total_weights

    validation = jaxreg.cross_validate(
        key,
        split.X,
        split.y,
        l1=l1,
        l2=l2,
        folds=labels if is_given else folds,  # type: ignore[arg-type]
        groups=None if is_given else labels,
        score=score,
        standardise=standardise,
        length=length,
        ratio=ratio,
        **options,
    )

    def model_at(index: Any) -> Model:
        path = validation.path
        given = {"l1": path.l1[index], "l2": path.l2[index]}
        penalty = ", ".join(f"{name} = {value:.4g}" for name, value in given.items() if value)
        penalty += " on standardised columns" * standardise + ", chosen by cross-validation"
        fit = jax.tree.map(np.asarray, path[index])
        cov = default_covariance(specification.clusters, sampling_weights)
        return as_model(specification, rows, arrays, fit, penalty, cov)

    if validation.folds is not None:
        own: Any = (np.asarray(validation.folds), -1) if dealt is None else (dealt, 0)
        validation = replace(validation, folds=rows.spread(*own))  # type: ignore[arg-type]
    return Tuning(model_at(validation.best), model_at(validation.one_se), validation, score)


def _deal(
    key: PRNGKeyArray | None, counts: Int[np.ndarray, " n"], strata: np.ndarray, folds: int
) -> Int[np.ndarray, "n F"]:
    """Each row's observations in each fold, as if each stratum's were shuffled and dealt out."""
    if not 2 <= folds <= counts.sum():
        raise InputError(f"folds must be from 2 to the {counts.sum():,} observations, not {folds}.")
    rng = np.random.default_rng(np.asarray(jax.random.key_data(one_key(key))))
    dealt, turn = np.zeros((len(counts), folds), np.int64), 0
    for stratum in np.unique(strata):
        own = strata == stratum
        left, total = counts[own], counts[own].sum()
        if total >= _MAX_DEALT:  # The folds' sizes then hardly vary if left to chance.
            dealt[own] = rng.multinomial(left, np.full(folds, 1 / folds))
            continue
        for fold in range(folds):
            size = total // folds + ((fold - turn) % folds < total % folds)
            dealt[own, fold] = rng.multivariate_hypergeometric(left, size)
            left -= dealt[own, fold]
        turn += total
    return dealt


def _refuse_learning(specification: Specification) -> None:
    offsets = (factor for _, factor in specification.offsets)
    for factor in (specification.response, *specification.encoding.factors, *offsets):
        if _learns(factor.expression):
            raise InputError(
                f"{factor.name} learns from all the rows, so each fold's fit would know something "
                "of the rows held out. Leave scaling to standardise=True, and write powers as "
                "I(x**2) or poly(x, 2, raw=True)."
            )


def _learns(expression: Expression) -> bool:
    if not isinstance(expression, Call):
        return False
    has_state = expression.function in TRANSFORMS and expression.options.keys() != {"degree"}
    return has_state or any(map(_learns, expression.arguments))
