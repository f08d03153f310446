"""The statistics of a fit to its training rows: R², the likelihood, criteria and overall tests."""

import math
from typing import Any

import numpy as np

from jaxreg import distributions
from jaxreg.formula.rows import CompleteRows
from jaxreg.formula.specification import Specification
from jaxreg.inference.contrasts import wald_test
from jaxreg.inference.result import Inference
from jaxreg.maths.families import Poisson
from jaxreg.models.result import Fit

_LIKELIHOOD = ("loglik", "aic", "bic", "dispersion")


def count_parameters(specification: Specification, fit: Fit) -> tuple[int, int]:
    """How many coefficients were estimated, and how many of them are not intercepts."""
    outcomes, slopes = len(specification.outcomes) or 1, int(np.sum(~np.asarray(fit.aliased)))
    intercepts = fit.has_intercept * len(specification.intercepts)
    return outcomes * (slopes + intercepts), outcomes * slopes


def _criteria(loglik: float, parameters: int, nobs: float) -> dict[str, float]:
    return {"aic": 2 * parameters - 2 * loglik, "bic": math.log(nobs) * parameters - 2 * loglik}


def _test(name: str, statistic: float, log_p_value: float) -> dict[str, float]:
    return {
        name: float(statistic),
        f"{name}_p_value": math.exp(log_p_value),
        f"{name}_log_p_value": float(log_p_value),
    }


def _test_all_slopes(name: str, fit: Fit, inference: Inference) -> dict[str, float]:
    outcomes, size = inference.estimated.shape
    test = wald_test(inference, np.tile(np.arange(size) >= size - len(fit.aliased), outcomes))
    return _test(name, float(test.statistic), float(test.log_p_value))


def linear_statistics(
    specification: Specification,
    fit: Fit,
    inference: Inference | None,
    nobs: float,
    target: np.ndarray,
    residual: np.ndarray,
    counts: np.ndarray,
    precision: np.ndarray,
    absorbed: int = 0,
) -> dict[str, float]:
    """``target`` is the response less any offset, and ``precision`` the variance weights.

    ``absorbed`` counts the parameters of the effects.
    """
    weights, has_mean = counts * precision, fit.has_intercept or absorbed > 0
    spread = target - np.average(target, weights=weights) * has_mean
    rss, tss = weights @ residual**2, weights @ spread**2
    parameters, slopes = count_parameters(specification, fit)
    parameters += absorbed
    df = np.float64(nobs - parameters if nobs > parameters else np.nan)
    with np.errstate(all="ignore"):
        log_precision = counts @ np.log(precision) if specification.var_weights else 0
        loglik = float(log_precision - nobs * (1 + np.log(2 * np.pi * rss / nobs))) / 2
        figures = {"nobs": nobs, "r2": 1 - rss / tss, "deviance": rss, "null_deviance": tss}
        if inference is not None:
            figures |= {
                "adj_r2": 1 - rss / df / (tss / (nobs - has_mean)),
                "residual_sd": np.sqrt(rss / df),
                "df_model": slopes,
                "df_residual": max(0, nobs - parameters),
                "loglik": loglik,
                **_criteria(loglik, parameters + 1, nobs),
                **(_test_all_slopes("f", fit, inference) if slopes else {}),
            }
    return {name: float(value) for name, value in figures.items()}


def for_survey(figures: dict[str, float], inference: Inference | None) -> dict[str, float]:
    """Without those that take the rows for independent draws from the model."""
    kept = {k: x for k, x in figures.items() if k not in (*_LIKELIHOOD, "adj_r2")}
    if inference is not None and "df_residual" in kept:
        kept["df_residual"] = float(np.nan_to_num(inference.df_test))
    return kept


def for_amounts(figures: dict[str, float]) -> dict[str, float]:
    """Without those that need a model of counts to have whole ones."""
    return {k: x for k, x in figures.items() if k not in (*_LIKELIHOOD, "pseudo_r2")}


def perfect_fit(
    specification: Specification, rows: CompleteRows, y: Any, counts: np.ndarray
) -> tuple[float, float]:
    """The total loss, and the log-likelihood, if each row were predicted perfectly."""
    if not specification.failures:
        return 0.0, float(counts @ specification.scheme.responses.saturated_log_likelihood(y))
    tallies: Any = specification.tallies(rows.columns)
    trials, of_count = tallies.sum(axis=0), Poisson().saturated_log_likelihood
    entropy = -(tallies * np.log(np.maximum(tallies, 1) / trials)).sum(axis=0)
    # A binomial is two Poisson counts, given their sum.
    loglik = of_count(tallies).sum(axis=0) - of_count(trials)
    return float(counts / trials @ entropy), float(counts / trials @ loglik)


def likelihood_statistics(
    specification: Specification,
    fit: Fit,
    inference: Inference | None,
    nobs: float,
    deviance: float,
    null_deviance: float,
    saturated: float,
    pearson: float | None,
) -> dict[str, float]:
    """``saturated`` is the log-likelihood of a perfect prediction, which is 0 for classes."""
    loglik = saturated - deviance / 2
    figures = {"nobs": nobs, "loglik": loglik, "deviance": deviance, "null_deviance": null_deviance}
    figures["pseudo_r2"] = 1 - loglik / (saturated - null_deviance / 2)
    # The rest assumes that the estimates maximise this likelihood, which separate fits do not.
    if inference is None or specification.scheme.has_separate_fits:
        return figures
    parameters, slopes = count_parameters(specification, fit)
    figures |= {"df_model": float(slopes), "df_residual": nobs - parameters}
    figures |= _criteria(loglik, parameters, nobs)
    if pearson is not None and nobs > parameters:
        figures["dispersion"] = pearson / (nobs - parameters)
    if not slopes:
        return figures
    if fit.firth or inference.cov != "classical":
        return figures | _test_all_slopes(
            "f" if specification.has_t_tests else "wald", fit, inference
        )
    ratio = max(0.0, null_deviance - deviance)
    return figures | _test("lr", ratio, float(distributions.chi2_logsf(ratio, slopes)))
