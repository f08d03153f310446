"""Tests of terms and of nested models, variance inflation, and influential rows."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import jaxreg
from jaxreg import distributions
from jaxreg.errors import InputError
from jaxreg.formula import likelihood
from jaxreg.formula.fitted import Fitted
from jaxreg.formula.reabsorption import beside_effects
from jaxreg.formula.within import Within


def term_tests(model: Fitted, test: likelihood.Test = None) -> dict[str, Any]:
    if test not in ("wald", "lr", None):
        raise InputError(f"test must be 'wald' or 'lr', not {test!r}.")
    is_ratio = test == "lr" or (test is None and likelihood.is_default(model))
    if is_ratio:
        _require_one_likelihood(model, "likelihood-ratio tests", "Use test='wald'.")
    inference, is_f = model.joint_inference("tests"), model.specification.has_t_tests

    def wald(matrices: list[np.ndarray]) -> list[float]:
        tests = (jaxreg.wald_test(inference, matrix) for matrix in matrices)
        return [float(test.statistic * (test.df if is_f else 1)) for test in tests]

    # In least squares the two tests are the same F test.
    chi_squared, df = (
        likelihood.term_ratios(model)
        if is_ratio and not is_f
        else likelihood.each_term(model, wald)
    )
    names = [term.name for term in model.specification.encoding.terms]
    return {"term": names, "df": df.astype(int), **_tests(model, chi_squared, df)}


def _tests(model: Fitted, chi_squared: np.ndarray, df: np.ndarray) -> dict[str, np.ndarray]:
    """Counts that are overdispersed get the F tests of quasi-likelihood."""
    df, df_test = np.where(df > 0, df, np.nan), model.require_inference("tests").df_test
    f, is_f = chi_squared / df, model.specification.has_t_tests
    consequence = "so these are F tests, with each statistic divided by that and by its df."
    if dispersion := likelihood.warn_of_overdispersion(model, consequence):
        f, is_f, df_test = f / dispersion, True, model.figures["df_residual"]
    return {"statistic": f if is_f else f * df, "p_value": distributions.f_sf(f, df, df_test)}


def variance_inflation(model: Fitted) -> dict[str, Any]:
    """Fox and Monette's generalised factors, from the correlations of the design's columns."""
    encoding, kept = model.specification.encoding, ~np.asarray(model.fit.aliased)
    if not (encoding.intercept or model.absorbed or model.specification.groups):
        raise InputError("Variance inflation factors need a model with an intercept.")
    given = model.specification, model.training_rows("variance inflation factors")
    arrays = Within(*given, penalised=True).arrays if model.absorbed else given[0].arrays(given[1])
    weights, X = arrays.total_weights, arrays.X[:, np.flatnonzero(kept)]
    X = model.specification.comparable(given[1], X)
    centred = X - (np.average(X, axis=0, weights=weights) if kept.any() else 0)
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
    model.specification.refuse_shared_slopes(
        "influence measures", "an observation has several logits, and so no one leverage."
    )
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
        if model.inference is None:
            raise InputError(
                f"Cannot compare the likelihood of {model.specification.formula!r}: it is "
                "penalised. Compare with evaluate() on held-out rows."
            )
        _require_one_likelihood(model, "likelihood to compare", "Use term_tests().")
    models = sorted(models, key=lambda model: -model.figures["df_residual"])
    for smaller, larger in itertools.pairwise(models):
        _require_nested(smaller, larger)
    table = {
        name: np.array([model.figures.get(name, np.nan) for model in models])
        for name in ("df_residual", "deviance", "aic", "bic")
    }
    df = np.round(-np.diff(table["df_residual"], prepend=np.nan))
    drop = np.maximum(-np.diff(table["deviance"], prepend=np.nan), 0)
    if models[0].fit.firth:
        drop[1:] = list(itertools.starmap(_penalised_ratio, itertools.pairwise(models)))
    with np.errstate(all="ignore"):
        tests = _tests(models[-1], drop / models[-1].figures.get("residual_sd", 1) ** 2, df)
    formulas = [model.specification.formula for model in models]
    return {"formula": formulas, **table, "df": df, **tests}


def _require_one_likelihood(model: Fitted, what: str, instead: str) -> None:
    likelihood.require_likelihood(model, what, instead)
    if model.specification.scheme.has_separate_fits:
        raise InputError(
            f"A {model.fit.model} model has no {what}: its separate fits do not maximise one "
            f"likelihood. {instead}"
        )


def _penalised_ratio(smaller: Fitted, larger: Fitted) -> float:
    """Firth's penalty depends on the design, so the smaller is refitted with the larger's."""
    small, large = (
        m.specification.arrays(m.training_rows("a comparison")) for m in (smaller, larger)
    )
    df = round(smaller.figures["df_residual"] - larger.figures["df_residual"])
    if not df:
        return 0.0
    centre = smaller.fit.has_intercept
    basis = np.linalg.qr(_unit_columns(small.X, smaller, centre)).Q
    X = np.insert(large.X, 0, 1, axis=1) * larger.require_inference("tests").estimated
    X -= X.mean(axis=0) * centre
    size = np.linalg.norm(X, axis=0)
    # The combinations of the larger's coefficients that move its logits out of the smaller's reach.
    beyond = (X - basis @ (basis.T @ X)) / np.where(size > 0, size, 1)
    matrix = np.linalg.svd(beyond, full_matrices=False).Vh[:df] * size
    return float(likelihood.ratios(larger.fit, large, [matrix])[0])


def _require_nested(smaller: Fitted, larger: Fitted) -> None:
    pair = (smaller, larger)
    names = " and ".join(repr(model.specification.formula) for model in pair)
    rows = [model.training_rows("a comparison") for model in pair]
    small, large = (
        m.specification.without_effects()
        .arrays(r)
        ._replace(weights=r.weights(m.specification.freq_weights))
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
    if smaller.specification.groups:
        a, b = (m.specification.groups_in(r) for m, r in zip(pair, rows, strict=True))
        if not np.array_equal(a.leaders[a.codes], b.leaders[b.codes]):
            raise InputError(f"{names} differ in their groups.")
    if smaller.fit.firth != larger.fit.firth:
        raise InputError(f"Only one of {names} has firth=True. Fit both with it, or neither.")
    centre = larger.fit.has_intercept or bool(larger.absorbed)
    inner, outer = (
        _unit_columns(model.specification.comparable(own, X), model, centre)
        for X, own, model in zip((small.X, large.X), rows, pair, strict=True)
    )
    inner, outer = beside_effects(smaller, larger, inner, outer)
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
