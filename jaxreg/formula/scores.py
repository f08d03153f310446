"""How well a model fits its training rows, and how well it predicts any rows."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg import distributions, metrics
from jaxreg.analysis.contrasts import wald_test
from jaxreg.analysis.result import Inference
from jaxreg.errors import InputError
from jaxreg.formula.columns import Level
from jaxreg.formula.rows import Dropped
from jaxreg.formula.specification import Specification
from jaxreg.models.result import Fit


class Outcomes(NamedTuple):
    """What happened and what a model predicts, as the arrays that :mod:`jaxreg.metrics` takes.

    Attributes
    ----------
    observed
        The response, or the position of each row's class in ``classes``.
    predicted
        Values ``(n,)``, or probabilities ``(n, K)``, also for two classes.
    weights
        The frequency of each row.
    classes
        The class labels. Empty for a linear model.

    Examples
    --------
    >>> from jaxreg import formula, metrics
    >>> model = formula.logistic("y ~ x", {"x": [1, 2, 3, 4], "y": ["no", "yes", "no", "yes"]})
    >>> rows = model.outcomes()
    >>> print(metrics.roc_auc(rows.observed, rows.predicted[:, 1]))
    0.75
    """

    observed: np.ndarray
    predicted: np.ndarray
    weights: np.ndarray
    classes: tuple[Level, ...]


@dataclass(frozen=True, eq=False)
class Scores:
    """The plain numbers of an evaluation."""

    overall: dict[str, float]
    classes: tuple[Level, ...]
    confusion: Float[np.ndarray, "K K"] | None
    by_class: dict[str, np.ndarray]
    threshold: float | None
    in_sample: bool
    dropped: Dropped


def likeliest(probabilities: Float[np.ndarray, "n K"], threshold: float | None) -> np.ndarray:
    if threshold is None and probabilities.shape[1] > 2:
        return np.asarray(probabilities.argmax(axis=1))
    threshold = 0.5 if threshold is None else np.asarray(threshold).tolist()
    is_probability = isinstance(threshold, int | float) and 0 <= threshold <= 1
    if probabilities.shape[1] != 2 or not is_probability:
        raise InputError("threshold must be from 0 to 1, and applies only to two classes.")
    return (probabilities[:, 1] > threshold).astype(np.intp)


def score(outcomes: Outcomes, threshold: float | None, in_sample: bool, dropped: Dropped) -> Scores:
    y, predicted, weights, classes = outcomes
    overall = {"nobs": float(weights.sum())}
    if not classes:
        overall["r2"] = float(metrics.r2(y, predicted, weights=weights))
        overall["rmse"] = float(metrics.rmse(y, predicted, weights=weights))
        return Scores(overall, classes, None, {}, None, in_sample, dropped)
    chosen = likeliest(predicted, threshold)
    confusion = np.asarray(metrics.confusion_matrix(y, chosen, len(classes), weights=weights))
    table = metrics.classification_scores(confusion)
    chance = predicted[:, 1] if len(classes) == 2 else predicted
    auc = np.broadcast_to(metrics.roc_auc(y, chance, weights=weights), len(classes)).copy()
    overall |= {
        "accuracy": float(table.accuracy),
        "majority_accuracy": float(confusion.sum(axis=1).max() / confusion.sum()),
        "auc": float(auc.mean()),
        # From both columns, as 1 - p would round a small chance of the first class to 0.
        "log_loss": float(metrics.log_loss(y, predicted, weights=weights)),
        "brier_score": float(metrics.brier_score(y, chance, weights=weights)),
    }
    by_class = {name: np.asarray(getattr(table, name)) for name in ("precision", "recall", "f1")}
    return Scores(
        overall, classes, confusion, by_class | {"auc": auc}, threshold, in_sample, dropped
    )


def _count_parameters(specification: Specification, fit: Fit) -> tuple[int, int]:
    """How many coefficients were estimated, and how many of them are not intercepts."""
    outcomes, slopes = len(specification.outcomes) or 1, int(np.sum(~np.asarray(fit.aliased)))
    return outcomes * (slopes + fit.has_intercept), outcomes * slopes


def _criteria(loglik: float, parameters: int, nobs: float) -> dict[str, float]:
    return {"aic": 2 * parameters - 2 * loglik, "bic": math.log(nobs) * parameters - 2 * loglik}


def _test(name: str, statistic: float, log_p_value: float) -> dict[str, float]:
    return {
        name: float(statistic),
        f"{name}_p_value": math.exp(log_p_value),
        f"{name}_log_p_value": float(log_p_value),
    }


def _test_all_slopes(name: str, fit: Fit, inference: Inference) -> dict[str, float]:
    per_outcome = np.arange(len(fit.aliased) + 1) > 0
    test = wald_test(inference, np.tile(per_outcome, np.size(inference.se.intercept)))
    return _test(name, float(test.statistic), float(test.log_p_value))


def linear_statistics(
    specification: Specification,
    fit: Fit,
    inference: Inference | None,
    target: np.ndarray,
    residual: np.ndarray,
    counts: np.ndarray,
    precision: np.ndarray,
) -> dict[str, float]:
    """``target`` is the response less any offset, and ``precision`` the variance weights."""
    weights, nobs = counts * precision, float(counts.sum())
    spread = target - np.average(target, weights=weights) * fit.has_intercept
    rss, tss = weights @ residual**2, weights @ spread**2
    parameters, slopes = _count_parameters(specification, fit)
    df = np.float64(nobs - parameters if nobs > parameters else np.nan)
    with np.errstate(all="ignore"):
        log_precision = counts @ np.log(precision) if specification.var_weights else 0
        loglik = float(log_precision - nobs * (1 + np.log(2 * np.pi * rss / nobs))) / 2
        figures = {"nobs": nobs, "r2": 1 - rss / tss, "deviance": rss, "null_deviance": tss}
        if inference is not None:
            figures |= {
                "adj_r2": 1 - rss / df / (tss / (nobs - fit.has_intercept)),
                "residual_sd": np.sqrt(rss / df),
                "df_model": slopes,
                "df_residual": max(0, nobs - parameters),
                "loglik": loglik,
                **_criteria(loglik, parameters + 1, nobs),
                **(_test_all_slopes("f", fit, inference) if slopes else {}),
            }
    return {name: float(value) for name, value in figures.items()}


def logistic_statistics(
    specification: Specification,
    fit: Fit,
    inference: Inference | None,
    nobs: float,
    loglik: float,
    null_loglik: float,
) -> dict[str, float]:
    figures = {
        "nobs": nobs,
        "loglik": loglik,
        "deviance": -2 * loglik,
        "null_deviance": -2 * null_loglik,
        "pseudo_r2": 1 - loglik / null_loglik,
    }
    # The rest assumes that the estimates maximise this likelihood, which separate fits do not.
    if inference is None or fit.model not in ("logistic", "softmax"):
        return figures
    parameters, slopes = _count_parameters(specification, fit)
    figures |= {"df_model": float(slopes), "df_residual": nobs - parameters}
    figures |= _criteria(loglik, parameters, nobs)
    if not slopes:
        return figures
    if fit.firth or inference.cov != "classical":
        return figures | _test_all_slopes("wald", fit, inference)
    ratio = max(0.0, 2 * (loglik - null_loglik))
    return figures | _test("lr", ratio, float(distributions.chi2_logsf(ratio, slopes)))
