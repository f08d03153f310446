"""From a specification and its rows to a model, with its errors and statistics."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxreg.errors import CollinearityWarning, InputError, SeparationError, Status
from jaxreg.formula import likelihood, response
from jaxreg.formula.absorbed import Absorbed
from jaxreg.formula.aliasing import dependences, dependences_by_pair
from jaxreg.formula.arguments import Clusters
from jaxreg.formula.encoding import subject
from jaxreg.formula.figures import (
    for_amounts,
    for_survey,
    likelihood_statistics,
    linear_statistics,
    perfect_fit,
)
from jaxreg.formula.fitted import fit_arrays, infer_rows
from jaxreg.formula.messages import listing, warn
from jaxreg.formula.model import Model
from jaxreg.formula.report import collinearity
from jaxreg.formula.rows import CompleteRows
from jaxreg.formula.scores import Scores, outcomes_of, score
from jaxreg.formula.specification import Arrays, Specification
from jaxreg.formula.within import Within
from jaxreg.inference.result import Inference
from jaxreg.maths.losses import Params
from jaxreg.models.result import Fit


def default_covariance(clusters: Clusters, sampling_weights: object) -> str:
    return "cluster" if clusters is not None else "classical" if sampling_weights is None else "HC0"


def _checked_fit(specification: Specification, arrays: Arrays, options: Any) -> Fit:
    """Fit, and speak of any failure in terms of the frame."""
    fit = fit_arrays(specification, arrays, check=False, **options)
    if fit.status != Status.OK:
        try:
            # Only a checked call says what went wrong.
            fit_arrays(specification, arrays, **options)
        except SeparationError as error:
            message = _separation(specification, error)
            raise SeparationError(message, error.columns, error.classes) from None
    return fit


def _separation(specification: Specification, error: SeparationError) -> str:
    names = specification.encoding.names
    culprits = listing(names[column] for column in error.columns) or "the predictors"
    remedy = "a penalty such as l2=0.01, or merge rare levels, or drop the term."
    if not specification.classes:
        where = f"the rows picked out by {culprits}" if error.columns else "some or all of the rows"
        return (
            f"{specification.response.name!r} is always 0 in {where}, so their rate has no finite "
            f"logarithm. Leave those rows out, or use {remedy}"
        )
    if specification.groups:
        return (
            f"Within the groups of {specification.groups_name!r}, the classes of "
            f"{subject(specification.response)!r} are separated by {culprits}: some rows can be "
            f"ruled in or out perfectly, so no finite estimate exists. Use {remedy}"
        )
    classes = listing(specification.classes[k] for k in error.classes)
    takes_firth = specification.scheme.family.allows_firth and not (
        specification.is_multiclass or specification.sampling_weights
    )
    return (
        f"The classes of {subject(specification.response)!r} "
        f"{f'(most clearly {classes}) ' if classes else ''}are separated by {culprits}: some rows "
        "can be predicted perfectly, so no finite estimate exists. Use "
        f"{'firth=True or ' * takes_firth}{remedy}"
    )


def _null_loss(specification: Specification, arrays: Arrays, counts: np.ndarray) -> float:
    """The total loss of the model with no predictors."""
    y, offset = arrays.y, arrays.offset
    if offset is None and specification.encoding.intercept and specification.classes:
        totals = specification.scheme.class_weights(y, counts)
        return float(-totals @ np.log(totals / totals.sum()))
    # A column of zeros stands for no predictors, as a fit needs a column or an intercept.
    empty = arrays._replace(X=np.zeros((len(y), 1)))
    fit = fit_arrays(specification, empty, check=False)
    losses = response.losses(specification.scheme, response.logits(fit, empty.X, offset), y)
    return float(counts @ losses) if fit.status == Status.OK else np.nan


def _require_counts(specification: Specification, rows: CompleteRows) -> None:
    name = specification.freq_weights
    if name is None:
        return
    counts = rows.weights(name)
    if (fractions := counts[~np.isclose(counts, counts.round(), rtol=1e-6, atol=0)]).size:
        raise InputError(
            f"freq_weights counts observations, but column {name!r} holds {fractions[0]:g}, so the "
            "standard errors would be wrong. For survey weights, pass "
            f"sampling_weights={name!r} instead, with or without clusters."
            + " For precisions, use var_weights."
            * specification.scheme.family.has_dispersion
        )


def fit_model(
    specification: Specification, rows: CompleteRows, cov: str, level: float, options: Any
) -> Model:
    given = {name: np.asarray(options.get(name, 0)) for name in ("l1", "l2")}
    penalty = ", ".join(f"{name} = {x.tolist()}" for name, x in given.items() if x.any())
    if specification.effects:
        model = _absorbing(specification, rows, penalty, cov, level, options)
    else:
        arrays = specification.arrays(rows)
        if specification.groups:
            model = _conditioning(specification, rows, arrays, penalty, cov, level, options)
        else:
            fit = _checked_fit(specification, arrays, options)
            model = as_model(specification, rows, arrays, fit, penalty, cov, level)
    if message := collinearity(model):
        remedy = "Drop a term, or merge levels whose combinations never occur."
        if specification.groups:
            remedy = "A term that is constant in each group can act only through an interaction."
        warn(f"{message} {remedy}", CollinearityWarning)
    return model


def _conditioning(
    specification: Specification,
    rows: CompleteRows,
    arrays: Arrays,
    penalty: str,
    cov: str,
    level: float,
    options: Any,
) -> Model:
    (X, y, _, _, offset), laid_out = arrays, specification.laid_out(rows, arrays)
    fit, inference = _checked_fit(specification, laid_out, options), None
    if not fit.penalised:
        _require_counts(specification, rows)
        inference = infer_rows(specification, fit, rows, laid_out, cov=cov, level=level)
    if not specification.encoding.names:
        fit, inference = _without_slopes(fit, inference)
    groups, counts = specification.groups_in(rows), specification.counts(rows)
    if fit.penalised:  # The fitter then marks no column, not even one that cancels.
        fit = replace(fit, aliased=fit.aliased | ~groups.centred(X).any(axis=0))
    null = np.zeros(len(y)) if offset is None else offset
    deviance, null_deviance = (
        2 * float(counts @ groups.given_events(z, y)[0]) for z in (X @ fit.coef + null, null)
    )
    nobs, aliased = float(specification.frequencies(rows).sum()), np.asarray(fit.aliased)
    figures = likelihood_statistics(
        specification, fit, inference, nobs, deviance, null_deviance, 0, None
    )
    combinations = dependences(groups.centred(X) if aliased.any() else X, aliased, False)
    return _model(specification, rows, fit, inference, penalty, combinations, figures)


def _absorbing(
    specification: Specification,
    rows: CompleteRows,
    penalty: str,
    cov: str,
    level: float,
    options: Any,
) -> Model:
    if cov in ("HC2", "HC3"):
        reason = "they need each row's leverage. Use cov='HC1' or clusters."
        specification.refuse_absorbed(f"{cov} errors", reason)
    if not penalty:
        _require_counts(specification, rows)
    within = Within(specification, rows, bool(penalty))
    X, y, *_ = within.arrays
    fit = _checked_fit(specification, within.arrays, options)
    residual = y - X @ fit.coef
    inference = None if fit.penalised else within.infer(fit, cov, level)
    if not specification.encoding.names:
        fit, inference = _without_slopes(fit, inference)
    fit = replace(fit, aliased=fit.aliased | within.aliased)
    combinations = within.dependences(np.asarray(fit.aliased))
    counts, precision = specification.counts(rows), rows.weights(specification.var_weights)
    nobs = float(rows.weights(specification.freq_weights).sum())
    figures = linear_statistics(
        specification, fit, inference, nobs, within.target, residual, counts, precision, within.rank
    )
    left = float(counts * precision @ y**2)
    figures["within_r2"] = 1 - figures["deviance"] / left if left else np.nan
    absorbed = within.absorbed(fit, combinations)
    return _model(
        specification, rows, fit, inference, penalty, combinations, figures, absorbed=absorbed
    )


def _without_slopes(fit: Fit, inference: Any) -> tuple[Fit, Inference | None]:
    """Take out the column of zeros that stood for none."""
    fit = jax.tree.map(lambda x: x[:0] if x.ndim else x, fit)
    if inference is None:
        return fit, None
    tables = {k: x._replace(coef=fit.coef) for k, x in vars(inference).items() if type(x) is Params}
    tables |= {"estimated": inference.estimated[:, :1], "root": inference.root[:, :1]}
    return fit, replace(inference, **tables, centre=fit.coef, column_hashes=fit.column_hashes)


def as_model(
    specification: Specification,
    rows: CompleteRows,
    arrays: Arrays,
    fit: Fit,
    penalty: str,
    cov: str = "classical",
    level: float = 0.95,
) -> Model:
    """A fit of these rows with its statistics. `penalty` describes the penalty in words."""
    scheme, inference, scores = specification.scheme, None, None
    if not fit.penalised:
        _require_counts(specification, rows)
        if specification.has_amounts(arrays) and cov == "classical":
            raise InputError(
                f"{specification.response.name!r} is not always whole, and Poisson's errors hold "
                "only for counts. For a rate, fit the count with offset(log(exposure)). For an "
                "amount, use robust errors, such as cov='HC1'."
            )
        inference = infer_rows(specification, fit, rows, arrays, cov=cov, level=level)
    X, y, _, _, offset = arrays
    z = response.logits(fit, X, offset)
    figures = _figures(specification, rows, arrays, fit, inference, z)
    if fit.firth and inference is not None:
        figures |= likelihood.overall_test(fit, arrays)
    if specification.classes:
        outcomes = outcomes_of(
            specification, y, response.predictions(scheme, z), specification.counts(rows)
        )
        scores = score(outcomes, threshold=None, in_sample=True, dropped=rows.dropped)
    if scheme.has_own_rows:
        combinations = dependences_by_pair(X, y, response.dropped(fit), fit.has_intercept)
    else:
        combinations = dependences(X, np.asarray(fit.aliased), fit.has_intercept)
    return _model(specification, rows, fit, inference, penalty, combinations, figures, scores)


def _model(
    specification: Specification,
    rows: CompleteRows,
    fit: Fit,
    inference: Inference | None,
    penalty: str,
    combinations: np.ndarray,
    figures: dict[str, float],
    scores: Scores | None = None,
    absorbed: Absorbed | None = None,
) -> Model:
    numeric = (name for name, levels in specification.levels.items() if levels is None)
    return Model(
        specification=specification,
        fit=fit,
        inference=inference,
        penalty=penalty if fit.penalised else "",
        dependences=combinations,
        figures=for_survey(figures, inference) if specification.sampling_weights else figures,
        scores=scores,
        dropped=rows.dropped,
        backend=rows.backend,
        training=rows,
        indicators=tuple(name for name in numeric if _is_indicator(rows.columns[name])),
        absorbed=absorbed,
    )


def _figures(
    specification: Specification,
    rows: CompleteRows,
    arrays: Arrays,
    fit: Fit,
    inference: Inference | None,
    z: np.ndarray,
) -> dict[str, float]:
    scheme, counts, (_, y, _, _, offset) = specification.scheme, specification.counts(rows), arrays
    nobs = float(rows.weights(specification.freq_weights).sum())
    if scheme.family.has_identity_link:
        target = y if offset is None else y - offset
        precision = rows.weights(specification.var_weights)
        figures = linear_statistics(
            specification, fit, inference, nobs, target, y - z[0], counts, precision
        )
    else:
        least, saturated = perfect_fit(specification, rows, y, counts)
        losses = counts @ response.losses(scheme, z, y), _null_loss(specification, arrays, counts)
        deviance, null = (float(np.maximum(2 * (loss - least), 0)) for loss in losses)
        # A single trial has the variance that its mean implies, whatever the truth.
        can_overdisperse = scheme.family.has_counts or (
            specification.failures and specification.tallies(rows.columns).sum(axis=0).max() > 1
        )
        pearson = float(counts @ response.pearson(scheme, z, y)) if can_overdisperse else None
        figures = likelihood_statistics(
            specification, fit, inference, nobs, deviance, null, saturated, pearson
        )
        figures = for_amounts(figures) if specification.has_amounts(arrays) else figures
    return figures


def _is_indicator(x: Any) -> bool:
    return bool(x[0] in (0, 1) and np.all((x == 0) | (x == 1)) and x.min() < x.max())
