"""What a report says, and how its numbers are rounded."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool

from jaxreg.formula import likelihood, response
from jaxreg.formula.encoding import subject
from jaxreg.formula.fitted import NO_ERRORS, Fitted
from jaxreg.formula.messages import listing
from jaxreg.formula.scores import Scores
from jaxreg.formula.specification import Specification
from jaxreg.formula.tables import Gloss, Report, Row, Table
from jaxreg.inference.result import UNCORRECTED, stacked

ARBITRARY = "†"
"""The mark of an estimate that depends on which collinear column was dropped."""
IGNORED_ORDER = (
    "The response's classes are ordered, which this model ignores. formula.ordinal uses their "
    "order, with one slope for each column. If none is meant, put the response in C()."
)
# An intercept for every m rows inflates the other log-odds by about m / (m - 1).
_SMALL_STRATUM = 10
_TITLES = {
    "linear": "Linear regression",
    "logistic": "Logistic regression",
    "probit": "Probit regression",
    "cloglog": "Complementary log-log regression",
    "poisson": "Poisson regression",
    "ordinal": "Ordinal logistic regression",
    "conditional": "Conditional logistic regression",
    "softmax": "Multinomial logistic regression",
    "one_vs_rest": "Logistic regression of each class against the rest",
    "baseline": "Logistic regression of each class against a baseline",
}
_FIGURES = {
    "r2": "R²",
    "within_r2": "Within R²",
    "adj_r2": "Adjusted R²",
    "residual_sd": "Residual standard deviation",
    "rmse": "Root mean squared error",
    "loglik": "Log-likelihood",
    "deviance": "Deviance",
    "null_deviance": "Null deviance",
    "dispersion": "Dispersion (Pearson)",
    "pseudo_r2": "Pseudo-R² (McFadden)",
    "aic": "AIC",
    "bic": "BIC",
    "accuracy": "Accuracy",
    "majority_accuracy": "Accuracy of always guessing the commonest class",
    "log_loss": "Log loss",
    "brier_score": "Brier score",
}
_TESTS = {"f": "F", "lr": "Likelihood-ratio chi-squared", "wald": "Wald chi-squared"}
_BY_CLASS = {"auc": "AUC", "auc_low": "AUC low", "auc_high": "AUC high"}
_COLUMNS = {
    "std_error": "se",
    **{name: name for name in ("statistic", "p_value", "log_p_value", "conf_low", "conf_high")},
}


def number(value: float, scale: float | None = None, least: int = 3) -> str:
    """At least ``least`` decimals, and enough to show two digits of ``scale``."""
    if not math.isfinite(value):
        return "n/a" if math.isnan(value) else str(value)
    scale = abs(value) if scale is None or not 0 < scale < math.inf else scale
    decimals = max(least, 1 - math.floor(math.log10(scale or 1)))
    if decimals > 7 or abs(value) >= 1e8:
        digits = math.floor(math.log10(abs(value) / scale)) + 1 if value else 0
        return f"{value:.{min(max(digits, 2), 8)}e}"
    return f"{value:z.{decimals}f}"


def p_value(log_p: float) -> str:
    """From its logarithm, as a p-value may be too small for a float."""
    if not math.isfinite(log_p):
        return "n/a" if math.isnan(log_p) else "0"
    if log_p >= math.log(0.001):
        return f"{math.exp(log_p):.3f}"
    exponent, fraction = divmod(log_p / math.log(10), 1)
    mantissa, carry = f"{10**fraction:.1e}".split("e")
    return f"{mantissa}e{int(exponent) + int(carry):03d}"


def _ratio(value: float, log_scale: float) -> str:
    return number(value, value * log_scale) if 1e-3 <= value < 1e5 else f"{value:.1e}"


def _count(value: float) -> str:
    return f"{value:,.0f}" if abs(value - round(value)) < 1e-9 else f"{value:,.2f}"


def coefficient_columns(model: Fitted, interval: likelihood.Interval = None) -> dict[str, Any]:
    """The table of coefficients, outcome by outcome."""
    specification, first = model.specification, int(not model.fit.has_intercept)
    terms = specification.parameters[first:]
    estimate = response.estimates(model.fit)[:, first:]
    columns: dict[str, Any] = {"term": terms * len(estimate), "estimate": estimate.ravel()}
    inference = likelihood.inference_for(model, interval)
    for name, field in _COLUMNS.items():
        if inference is None:
            columns[name] = np.full(estimate.size, np.nan)
        else:
            columns[name] = stacked(getattr(inference, field))[:, first:].ravel()
    outcomes = [label for label in specification.outcomes for _ in terms]
    return {"outcome": outcomes, **columns} if specification.has_outcomes else columns


def ratio_columns(model: Fitted, name: str, interval: likelihood.Interval = None) -> dict[str, Any]:
    """The exponentials of the slopes, as `name`, and of their intervals."""
    columns = coefficient_columns(model, interval)
    first = model.fit.has_intercept * response.num_intercepts(model.fit)
    terms, outcomes = model.specification.encoding.names, model.specification.outcomes
    slopes = np.tile(np.arange(len(terms) + first) >= first, len(outcomes) or 1)
    table: dict[str, Any] = {"outcome": [k for k in outcomes for _ in terms]} if outcomes else {}
    table["term"], columns[name] = terms * (len(outcomes) or 1), columns["estimate"]
    with np.errstate(over="ignore"):
        table |= {n: np.exp(columns[n][slopes]) for n in (name, "conf_low", "conf_high")}
    return table | {"p_value": columns["p_value"][slopes]}


def logarithm_of(model: Fitted) -> str:
    """What the linear predictor is the logarithm of, if anything."""
    scheme = model.specification.scheme
    return "odds" if scheme.has_log_odds else "rate" if scheme.family.has_counts else ""


def is_arbitrary(model: Fitted) -> Bool[np.ndarray, "m p1"]:
    """Each outcome's estimates that would change if another collinear column were dropped."""
    dropped = response.dropped(model.fit)
    involved = dropped[:, np.asarray(model.fit.aliased)] @ (model.dependences != 0).T
    constants = involved[:, :1].repeat(response.num_intercepts(model.fit), axis=1)
    return np.hstack([constants, involved[:, 1:] & ~dropped])


def collinearity(model: Fitted) -> str:
    """Which columns were dropped, and which terms they tie together. Empty if none were."""
    encoding, aliased = model.specification.encoding, np.asarray(model.fit.aliased)
    if not aliased.any():
        return ""
    names, terms = np.array(encoding.names), np.array([term.name for term in encoding.terms])
    cause = "are absorbed by the effects," if model.absorbed else "are constant"
    cause = "never vary within a group, and so cancel," if model.specification.groups else cause
    message = (
        f"These columns {cause} or repeat earlier ones, so they are aliased, with a "
        f"coefficient of 0 and no standard error: {listing(names[aliased].tolist(), 12)}."
    )
    ties = {tuple(np.unique(encoding.term_of_column[own])) for own in model.dependences[1:].T != 0}
    for tie in sorted(ties):
        if len(tie) > 1 and not any(set(tie) < set(other) for other in ties):
            tied = listing(terms[list(tie)].tolist(), len(tie))
            message += f" The terms {tied} are collinear: the data cannot tell their effects apart."
    if arbitrary := np.array(model.specification.parameters)[
        is_arbitrary(model).any(axis=0)
    ].tolist():
        message += (
            f" The estimates and tests of {listing(arbitrary)} ({ARBITRARY} in the report) depend "
            "on which columns were dropped, so they are not those terms' own effects."
        )
    return message


def _coefficient_row(model: Fitted, row: Mapping[str, Any], is_intercept: bool) -> Row:
    estimate, se, ends = row["estimate"], row["std_error"], (row["conf_low"], row["conf_high"])
    has_errors = model.inference is not None
    cells = [number(estimate, se)]
    if has_errors:
        cells += [number(se), number(row["statistic"], 1, 2), p_value(row["log_p_value"])]
    if not logarithm_of(model):
        return (*cells, *(number(end, se) for end in ends if has_errors))
    with np.errstate(over="ignore"):
        ratios = np.exp([estimate, *ends] if has_errors else [estimate])
    scale = min(1, se if has_errors else abs(estimate))
    return (*cells, *("" if is_intercept else _ratio(ratio, scale) for ratio in ratios))


def _coefficients(model: Fitted) -> Table:
    specification, inference = model.specification, model.inference
    header = ["Term", "Estimate"]
    if inference is not None:
        header += ["Std. error", "t" if specification.has_t_tests else "z", "p"]
    header += [f"{base.title()} ratio"] if (base := logarithm_of(model)) else []
    if inference is not None:
        tail = 50 * (1 - float(inference.level))
        header += [f"{tail:.6g}%", f"{100 - tail:.6g}%"]
    columns = coefficient_columns(model)
    records = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    first, dropped = int(not model.fit.has_intercept), response.dropped(model.fit)
    rows: list[Row] = []
    slopes = response.num_intercepts(model.fit)
    for outcome, aliased, marked in zip(
        specification.outcomes or [None], dropped, is_arbitrary(model), strict=True
    ):
        if specification.is_ordered:
            rows.append((f"Higher {subject(specification.response)} against lower",))
        elif specification.classes:
            name = "" if specification.failures else f"{subject(specification.response)} = "
            rows.append((f"{name}{outcome} against {specification.against}",))
        for index, record in zip(range(first, len(marked)), records, strict=False):
            if index >= slopes and aliased[index - slopes]:
                rows.append((record["term"], "aliased", *[""] * (len(header) - 2)))
            else:
                term = record["term"] + f" {ARBITRARY}" * bool(marked[index])
                rows.append((term, *_coefficient_row(model, record, is_intercept=index < slopes)))
    return Table("Coefficients", tuple(header), tuple(rows))


def _figure_rows(figures: Mapping[str, float], omit: tuple[str, ...] = ()) -> Iterator[Row]:
    for name, label in _FIGURES.items():
        if name in figures and name not in omit:
            is_total = name in ("loglik", "deviance", "null_deviance", "aic", "bic")
            in_units = name in ("residual_sd", "rmse")
            yield label, number(figures[name], None if in_units else 1, 2 if is_total else 3)


def statistic_row(key: str, figures: Mapping[str, float]) -> Row:
    counts = {"nobs": "Observations", "df_model": "Model df", "df_residual": "Residual df"}
    if key in counts:
        return counts[key], _count(figures[key])
    if (test := key.removesuffix("_p_value")) != key and test in _TESTS:
        return f"p of {_TESTS[test]}", p_value(figures[f"{test}_log_p_value"])
    plain = _TESTS.get(key, key), number(figures[key], 1, 2)
    return next(_figure_rows({key: figures[key]}), plain)


def _fit(model: Fitted) -> Table:
    figures = model.figures
    omit = ("deviance", "null_deviance") if "r2" in figures else ()
    rows = [("Observations", _count(figures["nobs"])), *_figure_rows(figures, omit)]
    for name, label in _TESTS.items():
        if name in figures and model.inference is not None:
            df = _count(figures["df_model"])
            if name == "f":
                df += f" and {_count(float(np.nan_to_num(model.inference.df_test)))}"
            rows.append((f"{label} on {df} df", number(figures[name], 1, 2)))
            null = "the effects alone" if model.absorbed else "no predictors"
            rows.append((f"p, against {null}", p_value(figures[f"{name}_log_p_value"])))
            break
    return Table("Fit", (), tuple(rows))


def _score_tables(scores: Scores) -> Iterator[Table]:
    where = "in-sample" if scores.in_sample else "on the rows given"
    if scores.confusion is not None:
        header = ("Observed / predicted", *map(str, scores.classes))
        by_class = np.column_stack(list(scores.by_class.values()))
        rows = (
            (str(label), *map(_count, counts), *(number(figure, 1) for figure in figures))
            for label, counts, figures in zip(
                scores.classes, scores.confusion, by_class, strict=True
            )
        )
        header += tuple(_BY_CLASS.get(name, name.capitalize()) for name in scores.by_class)
        yield Table(f"Classification ({where})", header, tuple(rows))
    size = [] if scores.in_sample else [("Observations", _count(scores.overall["nobs"]))]
    yield Table(f"Prediction ({where})", (), (*size, *_figure_rows(scores.overall)))


def _score_notes(scores: Scores) -> Iterator[str]:
    if scores.threshold is not None:
        yield f"{scores.classes[1]} is predicted above a probability of {scores.threshold:g}."
    yield from scores.notes
    if scores.in_sample:
        yield Gloss(
            "In-sample scores flatter a model. For a fair test, evaluate it on held-out rows."
        )


def _saturation_notes(model: Fitted) -> Iterator[str]:
    inference = model.inference
    if inference is None or inference.cov not in UNCORRECTED or np.any(inference.df_residual <= 0):
        return
    unknown = (np.isnan(stacked(inference.se)) & inference.estimated).any(axis=0)
    if unknown.any():
        names = np.array(model.specification.parameters)[unknown].tolist()
        unit = "cluster" if inference.cov == "cluster" else "row"
        yield (
            f"There is no robust error for {listing(names)}: each rests on a single {unit}, which "
            "the model fits exactly, so no residual shows how much it varies. Tests, effects and "
            f"intervals that rest on such a {unit} are missing too."
        )


def _survey_notes(model: Fitted) -> Iterator[str]:
    specification, inference = model.specification, model.inference
    if not specification.sampling_weights:
        return
    yield (
        f"Sampling weights: {specification.sampling_weights}, scaled to a mean of 1. The fit is "
        "weighted to the population, and has no likelihood or AIC."
    )
    if inference is None:
        return
    units = "clusters" if specification.clusters else "groups" if specification.groups else "rows"
    df = float(inference.df_test)
    yield f"Errors are those of a survey that draws {units}, without strata. " + (
        f"Tests have {_count(df)} degrees of freedom."
        if df > 0
        else f"Tests and intervals need more {units} than coefficients."
    )


def _dispersion_notes(model: Fitted) -> Iterator[str]:
    if dispersion := likelihood.overdispersion(model):
        yield (
            f"Overdispersion: the counts vary {number(dispersion, 1, 1)} times as much as the "
            "model allows, so these errors and p-values are too small. Add what the model lacks, "
            "or use cov='HC3'."
        )


def _absorbed_notes(model: Fitted) -> Iterator[str]:
    if (absorbed := model.absorbed) is None:
        return
    sizes = ", ".join(f"{e.name} ({len(e.estimates):,} levels)" for e in absorbed.effects)
    yield Gloss(f"Absorbed effects: {sizes}. They count as {absorbed.rank:,} parameters.")
    if absorbed.singletons:
        yield (
            f"Singletons: {absorbed.singletons:,}. The effects fit these rows exactly, so they "
            "count in R² but not in the errors."
        )


def _design_notes(model: Fitted) -> Iterator[str]:
    specification = model.specification
    if specification.is_ordered:
        yield (
            f"The classes are {' < '.join(map(str, specification.classes))}. A term such as "
            f"{specification.intercepts[0]} is a cut point: the log-odds of lying below it, where "
            "the other terms are 0."
        )
        yield Gloss("goodness_of_fit() tests whether the odds are proportional.")
    if specification.ignores_order:
        yield IGNORED_ORDER
    if specification.groups:
        name = specification.groups_name
        yield f"Each observation is one group in {name}, given its number of events."
    if specification.num_uninformative:
        yield specification.account_of(specification.num_uninformative)
    if model.scores and model.inference and not model.fit.firth:
        yield from small_strata(specification, model.scores.overall["nobs"])


def small_strata(specification: Specification, observations: float) -> Iterator[str]:
    """A caution about each factor that gives so few rows an intercept that it biases the rest."""
    if specification.kind != "logistic" or len(specification.encoding.terms) < 2:
        return
    for factor in specification.encoding.factors:
        levels = len(factor.levels or ())
        if levels >= _SMALL_STRATUM and observations < _SMALL_STRATUM * levels:
            yield (
                f"{factor.name} has {levels:,} levels for {_count(observations)} observations, "
                "which inflates the other odds ratios. For matched sets or a panel, use "
                f"formula.conditional with groups={subject(factor)!r}."
            )


def _notes(model: Fitted) -> Iterator[str]:
    specification, inference = model.specification, model.inference
    treated = [f for f in specification.encoding.factors if f.contrast == "treatment"]
    if references := [f"{subject(f)} = {f.reference}" for f in treated]:
        yield f"Reference levels: {'; '.join(dict.fromkeys(references))}."
    yield from _absorbed_notes(model)
    yield from _design_notes(model)
    if inference is None:
        yield f"Penalty: {model.penalty}. {NO_ERRORS}"
    elif inference.cov == "cluster":
        count = _count(float(inference.num_clusters))
        by = f"{specification.clusters} ({count} clusters)"
        if second := specification.second_clusters:
            by = f"{specification.clusters} and by {second} (the fewer has {count} clusters)"
        yield Gloss(f"Standard errors are clustered by {by}.")
        if inference.num_clusters < 20:
            yield "With fewer than 20 clusters, these errors tend to be too small."
    elif inference.cov != "classical" and not specification.sampling_weights:
        yield Gloss(f"Standard errors are robust to unequal variances ({inference.cov}).")
    yield from _saturation_notes(model)
    yield from _survey_notes(model)
    if inference is not None and (base := logarithm_of(model)):
        logs = f"log-{base.removesuffix('s')}s"
        kind = "profile" if likelihood.is_default(model) else "Wald"
        yield Gloss(
            f"Estimates are {logs}. The interval is the {kind} interval of the {base} ratio."
        )
    if specification.failures:
        yield Gloss("Each observation is a group of trials. Classification counts the trials.")
    yield from _dispersion_notes(model)
    if inference is not None and model.figures.get("r2", 0) > 1 - 1e-15:
        yield "The fit is exact, so any errors, tests and criteria here measure only rounding."
    if model.fit.firth:
        yield "Estimates have Firth's bias reduction." + likelihood.note(model)
    if model.selection:
        yield (
            f"These terms were chosen by {model.selection}. Tests and intervals ignore the "
            "selection, so p-values are too small and intervals too narrow."
        )
    if specification.scheme.has_separate_fits:
        yield "These separate fits maximise no joint likelihood, so there is no AIC, BIC or test."
    if not (model.fit.has_intercept or model.absorbed or specification.groups):
        yield "With no intercept, the fit is measured against a linear predictor of zero."
    if message := collinearity(model):
        yield message
    roles = {
        "Frequency weights": specification.freq_weights,
        "Variance weights": specification.var_weights,
        "Offset": ", ".join(factor.name for _, factor in specification.offsets),
    }
    yield from (f"{role}: {name}." for role, name in roles.items() if name)
    if model.dropped.rows:
        yield str(model.dropped)


def summary(model: Fitted) -> Report:
    tables, notes = [_coefficients(model), _fit(model)], list(_notes(model))
    tables = [table for table in tables if table.rows]
    if model.scores is not None:
        tables += _score_tables(model.scores)
        notes += _score_notes(model.scores)
    title = _TITLES[model.specification.kind]
    return Report(title, model.specification.formula, tuple(tables), tuple(notes))


def evaluation(formula: str, scores: Scores) -> Report:
    notes = [*_score_notes(scores), *([str(scores.dropped)] if scores.dropped.rows else [])]
    return Report("Evaluation", formula, tuple(_score_tables(scores)), tuple(notes))
