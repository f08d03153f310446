"""Tests of terms and of nested models, variance inflation, and influential rows."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import jaxreg
from jaxreg import distributions
from jaxreg.errors import InputError
from jaxreg.formula import response
from jaxreg.formula.aliasing import restrictions
from jaxreg.formula.fitted import Fitted


def term_tests(model: Fitted) -> dict[str, Any]:
    """Type II Wald tests: what a term adds to all the terms that do not contain it."""
    inference, encoding = model.joint_inference("tests"), model.specification.encoding
    each_outcome = np.eye(len(response.estimates(model.fit)))
    is_f = model.specification.has_t_tests

    def chi_squared(terms: Sequence[int]) -> tuple[float, int]:
        tested = np.isin(encoding.term_of_column, terms)
        matrix = restrictions(tested, np.asarray(model.fit.aliased), model.dependences)
        if not len(matrix):
            return 0.0, 0
        test = jaxreg.wald_test(inference, np.kron(each_outcome, matrix))
        return float(test.statistic * (test.df if is_f else 1)), int(test.df)

    factors = [set(term.factors) for term in encoding.terms]
    results = np.zeros((len(factors), 2))
    for index, own in enumerate(factors):
        above = [other for other, theirs in enumerate(factors) if own < theirs]
        results[index] = np.subtract(chi_squared([index, *above]), chi_squared(above))
    df = np.where(results[:, 1] > 0, results[:, 1], np.nan)
    f = np.maximum(results[:, 0], 0) / df
    return {
        "term": [term.name for term in encoding.terms],
        "df": results[:, 1].astype(int),
        "statistic": f if is_f else f * df,
        "p_value": distributions.f_sf(f, df, inference.df_test),
    }


def variance_inflation(model: Fitted) -> dict[str, Any]:
    """Fox and Monette's generalised factors, from the correlations of the design's columns."""
    encoding, kept = model.specification.encoding, ~np.asarray(model.fit.aliased)
    model.refuse_absorbed("variance inflation factors")
    if not encoding.intercept:
        raise InputError("Variance inflation factors need a model with an intercept.")
    arrays = model.specification.arrays(model.training_rows("variance inflation factors"))
    weights, X = arrays.total_weights, arrays.X[:, kept]
    centred = X - np.average(X, axis=0, weights=weights)
    if weights is not None:
        centred *= np.sqrt(weights)[:, None]
    root = np.asarray(np.linalg.qr(centred, mode="r"))

    def log_volume(columns: np.ndarray) -> float:
        diagonal = np.diagonal(np.linalg.qr(root[:, columns], mode="r"))
        return 2 * float(np.log(np.abs(diagonal)).sum())

    term_of_column = encoding.term_of_column
    owns = [term_of_column[kept] == index for index in range(len(encoding.terms))]
    whole = log_volume(np.ones(kept.sum(), dtype=bool))
    vif = np.exp([log_volume(own) + log_volume(~own) - whole for own in owns])
    vif[term_of_column[model.dependences[1:].any(axis=1)]] = np.inf
    df = np.bincount(term_of_column, minlength=len(owns))
    names = [term.name for term in encoding.terms]
    return {"term": names, "df": df, "vif": vif, "se_inflation": vif ** (0.5 / np.maximum(df, 1))}


def influence(model: Fitted) -> dict[str, np.ndarray]:
    model.require_inference("influence measures")
    model.refuse_absorbed("influence measures", "they need each row's leverage in the effects.")
    model.refuse_survey(
        "influence measures",
        "they would take the weights for precisions. For residuals, use outcomes() or "
        "plot.residuals(model, 'fitted').",
    )
    rows, specification = model.training_rows("influence measures"), model.specification
    measures = jaxreg.influence(model.fit, **specification.arrays(rows)._asdict())
    measures = jax.tree.map(np.asarray, measures)
    return ({} if specification.is_multiclass else model.residuals_of(rows)) | {
        "standardised_residual": measures.standardised_residual,
        "leverage": measures.leverage,
        "cooks_distance": measures.cooks_distance,
    }


def compare_nested(models: Sequence[Fitted]) -> dict[str, Any]:
    if len(models) < 2 or not all(isinstance(model, Fitted) for model in models):
        raise InputError("compare takes two or more formula models, as in compare(small, large).")
    for model in models:
        _require_maximum_likelihood(model)
    models = sorted(models, key=lambda model: -model.figures["df_residual"])
    for smaller, larger in itertools.pairwise(models):
        _require_nested(smaller, larger)
    table = {
        name: np.array([model.figures.get(name, np.nan) for model in models])
        for name in ("df_residual", "deviance", "aic", "bic")
    }
    df = np.round(-np.diff(table["df_residual"], prepend=np.nan))
    drop = np.maximum(-np.diff(table["deviance"], prepend=np.nan), 0)
    with np.errstate(all="ignore"):
        if models[0].specification.scheme.family.has_dispersion:
            statistic = drop / df / models[-1].figures["residual_sd"] ** 2
            p_value = distributions.f_sf(statistic, df, table["df_residual"][-1])
        else:
            statistic, p_value = drop, distributions.chi2_sf(drop, df)
    formulas = [model.specification.formula for model in models]
    return {"formula": formulas, **table, "df": df, "statistic": statistic, "p_value": p_value}


def _require_maximum_likelihood(model: Fitted) -> None:
    model.refuse_absorbed("comparison", "its nesting cannot be checked. Use term_tests().")
    refusal = f"Cannot compare the likelihood of {model.specification.formula!r}"
    if model.inference is None:
        raise InputError(f"{refusal}: it is penalised. Compare with evaluate() on held-out rows.")
    model.refuse_survey("likelihood to compare", "its rows are no simple sample. Use term_tests().")
    if model.fit.firth or model.specification.scheme.has_separate_fits:
        raise InputError(f"{refusal}: its estimates do not maximise it. Use term_tests().")
    if model.inference.cov != "classical":
        raise InputError(f"{refusal}: that would ignore its robust errors. Use term_tests().")


def _require_nested(smaller: Fitted, larger: Fitted) -> None:
    pair = (smaller, larger)
    names = " and ".join(repr(model.specification.formula) for model in pair)
    rows = [model.training_rows("a comparison") for model in pair]
    small, large = (
        m.specification.arrays(r)._replace(weights=r.weights(m.specification.freq_weights))
        for m, r in zip(pair, rows, strict=True)
    )
    # By their values, as the same rows have other positions in a frame without the incomplete ones.
    is_same = all(
        np.array_equal(np.asarray(a), np.asarray(b))
        for a, b in zip(small[1:], large[1:], strict=True)
    )
    if not is_same and not np.array_equal(rows[0].positions, rows[1].positions):
        raise InputError(
            f"{names} were fitted to different rows ({len(rows[0]):,} and {len(rows[1]):,}). "
            "Leave out the rows that are incomplete for either, and fit both again."
        )
    if smaller.fit.model != larger.fit.model or not is_same:
        raise InputError(f"{names} differ in their response, weights, offset or kind of model.")
    inner, outer = (
        _unit_columns(arrays.X, model, centre=larger.fit.has_intercept)
        for arrays, model in zip((small, large), pair, strict=True)
    )
    basis = np.linalg.qr(outer).Q
    if np.any(np.linalg.norm(inner - basis @ (basis.T @ inner), axis=0) > 1e-6):
        raise InputError(
            f"{names} are not nested: the larger cannot reproduce the smaller. Compare their AIC "
            "or BIC instead."
        )


def _unit_columns(X: np.ndarray, model: Fitted, centre: bool) -> np.ndarray:
    X = X[:, ~np.asarray(model.fit.aliased)]
    X = X - X.mean(axis=0) * centre
    X = np.insert(X, 0, 1, axis=1) if model.fit.has_intercept else X
    return np.asarray(X / np.maximum(np.linalg.norm(X, axis=0), np.finfo(float).tiny))
