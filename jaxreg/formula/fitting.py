"""Fitting a formula to a data frame."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, get_args

import jax
import numpy as np
from jaxtyping import ArrayLike

from jaxreg.errors import CollinearityWarning, InputError, SeparationError, Status
from jaxreg.formula import absent, likelihood, response
from jaxreg.formula.aliasing import dependences, dependences_by_pair
from jaxreg.formula.arguments import Clusters, Offset, Reference, either, specify
from jaxreg.formula.encoding import subject
from jaxreg.formula.figures import (
    for_amounts,
    for_survey,
    likelihood_statistics,
    linear_statistics,
    perfect_fit,
)
from jaxreg.formula.fitted import infer_rows, require_level
from jaxreg.formula.frames import DataFrame
from jaxreg.formula.messages import listing, suggestion, warn
from jaxreg.formula.model import Model
from jaxreg.formula.report import collinearity
from jaxreg.formula.rows import CompleteRows
from jaxreg.formula.scores import outcomes_of, score
from jaxreg.formula.specification import Arrays, Specification
from jaxreg.formula.within import Within
from jaxreg.inference.result import Covariance, Inference
from jaxreg.maths.losses import Params
from jaxreg.models.call import read_call
from jaxreg.models.fitters import fit_call
from jaxreg.models.result import Fit, labelled
from jaxreg.models.schemes import SchemeName
from jaxreg.models.values import is_whole

if TYPE_CHECKING:
    import optax
_COVARIANCES = get_args(Covariance)
_SCHEMES = get_args(SchemeName)
_LINKS = ("logit", "probit", "cloglog")


class SolverOptions(TypedDict, total=False):
    """Passed to the array fitters as they are."""

    l1: ArrayLike
    l2: ArrayLike
    tol: float
    max_steps: int
    optimizer: "optax.GradientTransformation"


def linear(
    formula: str,
    frame: DataFrame = None,
    *,
    data: DataFrame = None,
    freq_weights: str | None = None,
    var_weights: str | None = None,
    sampling_weights: str | None = None,
    offset: str | None = None,
    reference: Reference = None,
    cov: str | None = None,
    clusters: Clusters = None,
    level: float = 0.95,
    **solver: Unpack[SolverOptions],
) -> Model:
    """Fit a linear regression to the columns of a data frame, in float64.

    Parameters
    ----------
    formula
        Such as ``"log(income) ~ poly(age, 2) + gender * region"``. See :doc:`/guides/formulas`.
        ``"y ~ x | state + year"`` :doc:`absorbs </derivations/fixed-effects>` an intercept for
        each state and each year.
    frame
        A pandas or polars frame, or a dictionary of columns. Incomplete rows are left out, with
        an :class:`IncompleteRowsWarning`.
    data
        Another name for ``frame``, as in R and statsmodels.
    freq_weights
        The column that says how many observations each row stands for.
    var_weights
        The column to which each row's variance is inversely proportional.
    sampling_weights
        The column that says how much of a population each row stands for, in any unit. Errors
        are then :doc:`those of a survey </derivations/sampling-weights>`, whose sampling units
        are the ``clusters`` or else the rows.
    offset
        A column or expression that is added to the prediction with a coefficient of 1.
    reference
        Reference levels other than the first, as in ``{"gender": "male"}``.
    cov
        ``"classical"`` (the default), or ``"HC0"`` to ``"HC3"`` for robust standard errors.
    clusters
        The column whose groups of rows are not independent, for cluster-robust errors. Or a list
        of two, for errors that are clustered both ways.
    level
        The coverage of intervals.
    **solver
        The penalties ``l1`` and ``l2``, on the design's columns as they are, and ``tol``,
        ``max_steps`` and ``optimizer``, as in :func:`jaxreg.fit_linear`.

    Examples
    --------
    >>> from jaxreg import formula
    >>> frame = {"x": [1, 2, 3, 4, 5, 6, 7], "y": [3, 5, 7, 8, 11, 14, 14]}
    >>> formula.linear("y ~ x", frame).coefficients()[["term", "estimate", "std_error"]].round(4)
            term  estimate  std_error
    0  Intercept    1.0000     0.6349
    1          x    1.9643     0.1420
    """
    roles = {"freq_weights": freq_weights, "clusters": clusters}
    roles |= {"var_weights": var_weights, "sampling_weights": sampling_weights}
    cov = _covariance(cov, roles, level, solver)
    return fit_model(
        *specify(formula, either(frame, data), "linear", offset, reference, **roles),
        cov,
        level,
        solver,
    )


def logistic(
    formula: str,
    frame: DataFrame = None,
    *,
    data: DataFrame = None,
    freq_weights: str | None = None,
    sampling_weights: str | None = None,
    offset: Offset = None,
    reference: Reference = None,
    link: Literal["logit", "probit", "cloglog"] = "logit",
    scheme: SchemeName = "softmax",
    firth: bool = False,
    cov: str | None = None,
    clusters: Clusters = None,
    level: float = 0.95,
    **solver: Unpack[SolverOptions],
) -> Model:
    """Fit a logistic regression to a response with two or more classes, in float64.

    The labels may be text, Booleans or whole numbers. The first in order is the reference, and
    coefficients are the log-odds of each other class against it. Or the response is
    ``cbind(successes, failures)``, the counts in each row's group of trials. Parameters that are
    not described here are those of :func:`linear`.

    Parameters
    ----------
    offset
        Added to the log-odds. With three or more classes, a mapping from classes to offsets.
    reference
        The reference class, or a mapping from any factors, the response included, to theirs.
    link
        For two classes: ``"logit"``, or ``"probit"`` or ``"cloglog"``, which give no odds ratios.
    scheme
        For three or more classes: ``"softmax"``, ``"one_vs_rest"`` or ``"baseline"``.
    firth
        Whether to apply Firth's bias reduction, which copes with separation. Two classes only.

    Examples
    --------
    >>> from jaxreg import formula
    >>> trial = {
    ...     "arm": ["control", "control", "drug", "drug"],
    ...     "cured": [False, True, False, True],
    ...     "patients": [30, 10, 20, 20],
    ... }
    >>> formula.logistic("cured ~ arm", trial, freq_weights="patients").odds_ratios().round(3)
       outcome         term  odds_ratio  conf_low  conf_high  p_value
    0     True  arm[T.drug]         3.0     1.164      7.732    0.023
    """
    roles = {"freq_weights": freq_weights, "clusters": clusters}
    roles |= {"sampling_weights": sampling_weights}
    cov = _covariance(cov, roles, level, solver)
    if firth and sampling_weights is not None:
        raise InputError(
            "firth corrects a likelihood, which a fit with sampling_weights does not have. Merge "
            "rare levels, or use a penalty such as l2=0.01."
        )
    if scheme not in _SCHEMES:
        raise InputError(f"There is no scheme {scheme!r}. {suggestion(scheme, _SCHEMES)}")
    if link not in _LINKS:
        raise InputError(f"There is no link {link!r}. The choices are {listing(_LINKS)}.")
    if firth and link != "logit":
        raise InputError("firth needs link='logit'. Use a penalty, such as l2=0.01.")
    kind = scheme if link == "logit" else link
    specification, rows = specify(formula, either(frame, data), kind, offset, reference, **roles)
    if firth and specification.is_multiclass:
        raise InputError(
            f"firth needs two classes, but {specification.response.name!r} has "
            f"{listing(specification.classes)}. Use a penalty, such as l2=0.01."
        )
    return fit_model(
        specification, rows, cov, level, {**solver, **({"firth": True} if firth else {})}
    )


def poisson(
    formula: str,
    frame: DataFrame = None,
    *,
    data: DataFrame = None,
    freq_weights: str | None = None,
    sampling_weights: str | None = None,
    offset: str | None = None,
    reference: Reference = None,
    cov: str | None = None,
    clusters: Clusters = None,
    level: float = 0.95,
    **solver: Unpack[SolverOptions],
) -> Model:
    """Fit a Poisson regression to counts, in float64. The parameters are those of :func:`linear`.

    Coefficients are the logarithms of rate ratios. Give each row's exposure as an offset, such as
    ``offset(log(years))``. Amounts that are not whole need robust errors, and have no likelihood.

    Examples
    --------
    >>> from jaxreg import formula
    >>> fleet = {"driver": ["old", "young"], "claims": [20, 30], "years": [400, 200]}
    >>> formula.poisson("claims ~ driver + offset(log(years))", fleet).rate_ratios().round(3)
                  term  rate_ratio  conf_low  conf_high  p_value
    0  driver[T.young]         3.0     1.704      5.283      0.0
    """
    roles = {"freq_weights": freq_weights, "clusters": clusters}
    roles |= {"sampling_weights": sampling_weights}
    cov = _covariance(cov, roles, level, solver)
    return fit_model(
        *specify(formula, either(frame, data), "poisson", offset, reference, **roles),
        cov,
        level,
        solver,
    )


def _covariance(
    cov: str | None, roles: Mapping[str, Clusters], level: float, solver: SolverOptions
) -> str:
    """Check the options that need no data, and name the covariance."""
    if unknown := [name for name in solver if name not in SolverOptions.__annotations__]:
        known = [*roles, "offset", "reference", "cov", "level"]
        known += SolverOptions.__annotations__
        advice = absent.OPTIONS.get(unknown[0]) or suggestion(unknown[0], known)
        if "weight" in unknown[0]:
            advice = (
                "Use freq_weights for counts, sampling_weights for a survey, or, in a linear "
                "model, var_weights for precisions."
            )
        raise InputError(f"This model has no option {unknown[0]!r}. {advice}")
    clusters, is_survey = roles["clusters"], roles["sampling_weights"] is not None
    if is_survey and cov in _COVARIANCES and cov != "cluster":
        raise InputError(
            f"sampling_weights come with robust errors of their own, so leave out cov={cov!r}."
        )
    cov = cov or default_covariance(clusters, roles["sampling_weights"])
    if cov not in _COVARIANCES:
        letters = "".join(filter(str.isalpha, str(cov).lower()))
        advice = absent.COVARIANCES.get(letters) or suggestion(cov, _COVARIANCES)
        raise InputError(f"There is no cov {cov!r}. {advice}")
    if (cov == "cluster") != (clusters is not None):
        raise InputError(
            "cov='cluster' goes with clusters, the column that names each row's group."
        )
    require_level(level)
    return cov


def default_covariance(clusters: Clusters, sampling_weights: object) -> str:
    return "cluster" if clusters is not None else "classical" if sampling_weights is None else "HC0"


def fit_arrays(
    specification: Specification, arrays: Arrays, firth: bool = False, **options: Any
) -> Fit:
    given: Any = specification.options(arrays) | {"weights": arrays.total_weights} | options
    kind, num_classes = given.pop("model"), given.pop("num_classes")
    fit = fit_call(read_call(kind, arrays.X, arrays.y, given, num_classes, firth))
    on_host: Fit = jax.tree.map(np.asarray, labelled(fit, [], arrays.offset))
    return on_host


def _checked_fit(specification: Specification, arrays: Arrays, options: Any) -> Fit:
    """Fit, and speak of any failure in terms of the frame."""
    fit = fit_arrays(specification, arrays, check=False, **options)
    if fit.status != Status.OK:
        try:
            fit_arrays(
                specification, arrays, **options
            )  # Only a checked call says what went wrong.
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
        fit = _checked_fit(specification, arrays, options)
        model = as_model(specification, rows, arrays, fit, penalty, cov, level)
    if message := collinearity(model):
        remedy = "Drop a term, or merge levels whose combinations never occur."
        warn(f"{message} {remedy}", CollinearityWarning)
    return model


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
    return Model(
        specification=specification,
        fit=fit,
        inference=inference,
        penalty=penalty,
        dependences=combinations,
        figures=for_survey(figures, inference) if specification.sampling_weights else figures,
        scores=None,
        dropped=rows.dropped,
        backend=rows.backend,
        training=rows,
        indicators=_indicators(specification, rows),
        absorbed=within.absorbed(fit, combinations),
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
        if _has_amounts(specification, arrays) and cov == "classical":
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
    return Model(
        specification=specification,
        fit=fit,
        inference=inference,
        penalty=penalty if fit.penalised else "",
        dependences=combinations,
        figures=figures,
        scores=scores,
        dropped=rows.dropped,
        backend=rows.backend,
        training=rows,
        indicators=_indicators(specification, rows),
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
        figures = for_amounts(figures) if _has_amounts(specification, arrays) else figures
    return for_survey(figures, inference) if specification.sampling_weights else figures


def _has_amounts(specification: Specification, arrays: Arrays) -> bool:
    """Whether a model of counts was given fractions."""
    return specification.scheme.family.has_counts and not is_whole(arrays.y).all()


def _indicators(specification: Specification, rows: CompleteRows) -> tuple[str, ...]:
    numeric = (name for name, levels in specification.levels.items() if levels is None)
    return tuple(name for name in numeric if _is_indicator(rows.columns[name]))


def _is_indicator(x: Any) -> bool:
    return bool(x[0] in (0, 1) and np.all((x == 0) | (x == 1)) and x.min() < x.max())
