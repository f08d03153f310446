"""A fitted formula's bootstrap, permutation test and screen of other columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

import jaxreg
from jaxreg.errors import InputError, Status
from jaxreg.formula import report, response, screening
from jaxreg.formula.fitted import Fitted, require_level
from jaxreg.formula.frames import DataFrame, Frame, new_frame
from jaxreg.formula.messages import listing, suggestion, warn
from jaxreg.formula.reabsorption import resampled_slopes
from jaxreg.formula.rows import CompleteRows, account_for, select_rows
from jaxreg.formula.specification import Arrays
from jaxreg.resampling.bootstrap import describe_failures

# A row or cluster is missing from at least a quarter of the resamples. If a term fails about as
# often, it may rest on that one alone, whose own noise the other resamples do not show.
_MOST_FAILED = 0.2


def _sampling_options(model: Fitted, rows: CompleteRows, arrays: Arrays) -> dict[str, Any]:
    """The specification's options, and those that say how the rows were sampled and fitted."""
    clusters = model.specification.per_observation(rows, model.specification.cluster_codes(rows))
    more = {"clusters": clusters, "var_weights": arrays.var_weights, "firth": model.fit.firth}
    return model.specification.options(arrays) | more


def _resampled(model: Fitted, key: PRNGKeyArray, replicates: int) -> np.ndarray:
    if not (model.fit.has_intercept or model.fit.coef.size):
        raise InputError("The model has no estimate to bootstrap.")
    arrays = model.specification.laid_out(rows := model.training_rows("a bootstrap"))
    options = _sampling_options(model, rows, arrays)
    options.update(init=model.fit, check=False)
    fits = jaxreg.bootstrap(key, arrays.X, arrays.y, replicates=replicates, **options)
    if message := describe_failures(fits):
        warn(message, jaxreg.ReplicateWarning)

    stacked = np.hstack([fits.intercept.reshape(replicates, -1, *fits.coef.shape[2:]), fits.coef])
    by_outcome = response.by_outcome(fits, np.moveaxis(np.atleast_3d(stacked), 2, 0))
    return np.moveaxis(by_outcome, 0, 1)[..., int(not model.fit.has_intercept) :].reshape(
        len(stacked), -1
    )


def bootstrap(
    model: Fitted, key: PRNGKeyArray, replicates: int, level: float | None
) -> dict[str, Any]:
    inference = model.require_inference("bootstrap intervals")
    level = float(inference.level) if level is None else level
    require_level(level)
    values = (resampled_slopes if model.absorbed else _resampled)(model, key, replicates)
    first = int(not model.fit.has_intercept)
    (se, *ends, _), failed = jaxreg.bootstrap_interval(values, level), np.isnan(values).sum(axis=0)
    figures = np.where(failed > _MOST_FAILED * len(values), np.nan, se), *ends
    table, estimated = (
        report.coefficient_columns(model, "wald"),
        inference.estimated[:, first:].ravel(),
    )
    table = {name: table[name] for name in ("outcome", "term", "estimate") if name in table}
    for name, figure in zip(("std_error", "conf_low", "conf_high"), figures, strict=True):
        table[name] = np.where(estimated, figure, np.nan)
    return table | {"failed": failed}


def permutation_test(
    model: Fitted, key: PRNGKeyArray, terms: str | Sequence[str] | None, permutations: int
) -> jaxreg.PermutationTest:
    specification, encoding = model.specification, model.specification.encoding
    specification.refuse_shared_slopes(
        "permutation test", "it needs one residual for each observation. Use term_tests(test='lr')."
    )
    model.refuse_survey(
        "permutation test", "rows of unequal weight cannot be exchanged. Use term_tests()."
    )
    model.refuse_absorbed(
        "permutation test", "rows of different groups cannot be exchanged. Use term_tests()."
    )
    if specification.failures:
        raise InputError(
            "A permutation test exchanges rows, and groups of trials are not alike. Use "
            "term_tests, or give successes and failures rows of their own, with freq_weights."
        )
    is_robust = model.inference is not None and model.inference.cov != "classical"
    if specification.clusters or specification.var_weights or is_robust:
        raise InputError(
            "A permutation test exchanges rows, which clusters, var_weights and robust errors say "
            "are not alike. Use term_tests or bootstrap."
        )
    names = [term.name for term in encoding.terms]
    chosen = names if terms is None else [terms] if isinstance(terms, str) else terms
    for name in chosen:
        if name not in names:
            raise InputError(f"The model has no term {name!r}. {suggestion(name, names)}")
    factors = [set(term.factors) for term in encoding.terms]
    is_tested = [any(factors[names.index(name)] <= own for name in chosen) for own in factors]
    columns = np.array(is_tested, bool)[encoding.term_of_column]
    arrays = specification.arrays(model.training_rows("a permutation test"))
    options = specification.options(arrays)
    options.update(columns=columns, permutations=permutations)
    try:
        return jaxreg.permutation_test(key, arrays.X, arrays.y, **options)
    except jaxreg.SeparationError as error:
        raise _in_names(model, error, "Test those terms too.") from None


def screen(model: Fitted, data: DataFrame, columns: str | Sequence[str] | None) -> DataFrame:
    specification, frame = model.specification, Frame(data)
    cov = model.require_inference("tests").cov
    model.refuse_survey("screen", "its tests are not a survey's. Add each column to the formula.")
    model.refuse_absorbed(
        "screen", "each column would need its own effects. Add it to the formula."
    )
    weights = [name for name in (specification.freq_weights, specification.var_weights) if name]
    used = [*specification.response_columns, *specification.levels]
    used += filter(
        None, (specification.clusters, specification.second_clusters, *specification.groups)
    )
    names = _candidates(frame, columns, {*used, *weights})
    rows = select_rows(
        frame, used, weights, specification.levels, pooled=True, trials=specification.trials
    )
    account_for(rows)
    rows = specification.informative(rows)[0]
    arrays = specification.arrays(rows)
    if specification.scheme.family.is_grouped:
        return new_frame(screening.one_by_one(model, frame, names, rows, arrays), frame.backend)
    options = _sampling_options(model, rows, arrays)
    candidates, apart = screening.split(model, frame, names)
    candidates = candidates if len(rows) == len(frame) else candidates[rows.positions]
    try:
        found = jaxreg.screen(candidates, X=arrays.X, y=arrays.y, cov=cov, **options)
    except jaxreg.SeparationError as error:
        raise _in_names(model, error, "Give the frame that the model was fitted to.") from None

    outcomes = specification.outcomes if specification.is_multiclass else ()
    labels = np.array([status.name for status in Status])[np.asarray(found.status)]
    table: dict[str, Any] = {"column": np.repeat(names, len(outcomes) or 1).tolist()}
    table |= {"outcome": list(outcomes) * len(names)} if outcomes else {}
    figures = {"estimate": found.estimate, "std_error": found.se, "p_value": found.p_value}
    figures["log_p_value"] = found.log_p_value
    table |= {name: np.ravel(values) for name, values in figures.items()}
    table["status"] = np.where(found.aliased, "ALIASED", labels).repeat(len(outcomes) or 1).tolist()
    return new_frame(screening.refit(table, model, frame, apart, rows, arrays), frame.backend)


def _candidates(frame: Frame, columns: str | Sequence[str] | None, used: set[str]) -> list[str]:
    if columns is None:
        columns = [name for name in frame.numeric_names() if name not in used]
    columns = [columns] if isinstance(columns, str) else list(columns)
    if not columns:
        raise InputError("There is no column to screen: it must hold numbers, and be unused.")
    return columns


def _in_names(model: Fitted, error: jaxreg.SeparationError, remedy: str) -> Exception:
    names = model.specification.encoding.names
    if not error.columns:
        return error
    culprits = listing(names[column] for column in error.columns)
    separated = "classes" if model.specification.classes else "zero counts"
    message = f"The {separated} are separated by {culprits}, so no estimate exists. {remedy}"
    return jaxreg.SeparationError(message, error.columns, error.classes)
