"""The functions that fit a formula to a data frame, and their options."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, TypedDict, Unpack, get_args

from jaxtyping import ArrayLike

from jaxreg.errors import InputError
from jaxreg.formula import absent
from jaxreg.formula.arguments import Clusters, Offset, Reference, either, specify
from jaxreg.formula.fitted import require_level
from jaxreg.formula.fitting import default_covariance, fit_model
from jaxreg.formula.frames import DataFrame
from jaxreg.formula.messages import listing, suggestion, warn
from jaxreg.formula.model import Model
from jaxreg.formula.report import IGNORED_ORDER, small_strata
from jaxreg.formula.rows import CompleteRows
from jaxreg.formula.specification import Specification
from jaxreg.inference.result import Covariance
from jaxreg.models.schemes import SchemeName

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
    _point_to_better_models(specification, rows, firth or "l1" in solver or "l2" in solver)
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


def ordinal(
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
    """Fit an :doc:`ordinal logit </derivations/ordinal>` to ordered classes, in float64.

    The response is an ordered categorical, a polars enum, whole numbers, or text whose order is
    stated, as in ``C(rating, levels=['low', 'medium', 'high'])``. Cut points, with names such as
    ``low|medium``, take the intercept's place. A positive coefficient favours the higher classes.
    :meth:`Model.goodness_of_fit` tests whether the odds are proportional. The parameters are those
    of :func:`linear`, without HC2 and HC3.

    Examples
    --------
    >>> from jaxreg import formula
    >>> trial = {"dose": [0, 0, 0, 1, 1, 1], "relief": [1, 2, 3] * 2, "n": [20, 20, 10, 10, 20, 20]}
    >>> model = formula.ordinal("relief ~ dose", trial, freq_weights="n")
    >>> model.coefficients()[["term", "estimate"]].round(3)
       term  estimate
    0   1|2    -0.405
    1   2|3     1.386
    2  dose     0.981
    """
    roles = {"freq_weights": freq_weights, "clusters": clusters}
    roles |= {"sampling_weights": sampling_weights}
    cov = _covariance(cov, roles, level, solver)
    specified = specify(formula, either(frame, data), "ordinal", offset, reference, **roles)
    return fit_model(*specified, cov, level, solver)


def conditional(
    formula: str,
    frame: DataFrame = None,
    *,
    data: DataFrame = None,
    groups: Clusters = None,
    freq_weights: str | None = None,
    sampling_weights: str | None = None,
    offset: str | None = None,
    reference: Reference = None,
    cov: str | None = None,
    clusters: Clusters = None,
    level: float = 0.95,
    **solver: Unpack[SolverOptions],
) -> Model:
    """Fit a :doc:`conditional logit </derivations/conditional>` to groups of rows, in float64.

    The frame has a row for each alternative of a choice, member of a matched set or period of a
    panel, in any order. The response marks the events, of which a group may have any number: the
    likelihood is the exact one. Groups in which the response never varies, and columns that never
    vary within a group, are left out and named. Parameters that are not described here are those of
    :func:`linear`, without HC2 and HC3.

    Parameters
    ----------
    groups
        The column that names each row's group, or a list of those that do so together, such as a
        person and the number of their choice. A group is one observation, so its rows must have the
        same weights and clusters.

    Examples
    --------
    >>> from jaxreg import formula
    >>> pairs = {"pair": [1, 1, 2, 2], "case": [1, 0, 1, 0], "smokes": [1, 0, 0, 1]}
    >>> pairs["n"] = [30, 30, 10, 10]
    >>> model = formula.conditional("case ~ smokes", pairs, groups="pair", freq_weights="n")
    >>> model.odds_ratios()["odds_ratio"].round(3).tolist(), model.predict().round(2).tolist()
    ([3.0], [0.75, 0.25, 0.25, 0.75])
    """
    roles = {"freq_weights": freq_weights, "clusters": clusters}
    roles |= {"sampling_weights": sampling_weights, "groups": groups}
    cov = _covariance(cov, roles, level, solver)
    specified = specify(formula, either(frame, data), "conditional", offset, reference, **roles)
    return fit_model(*specified, cov, level, solver)


def _point_to_better_models(
    specification: Specification, rows: CompleteRows, is_shrunk: bool
) -> None:
    # In polars, an enum is also the only way to list unordered levels. The report still says so.
    if specification.ignores_order and rows.backend != "polars":
        warn(IGNORED_ORDER)
    if not is_shrunk and any(factor.levels for factor in specification.encoding.factors):
        for message in small_strata(specification, specification.counts(rows).sum()):
            warn(message)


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
