"""A formula model's profile intervals and likelihood-ratio tests, and when they apply."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg import distributions
from jaxreg.errors import InputError
from jaxreg.formula import response
from jaxreg.formula.aliasing import restrictions
from jaxreg.formula.fitted import Fitted
from jaxreg.formula.messages import warn
from jaxreg.formula.specification import Arrays
from jaxreg.inference.profile import likelihood_ratios, profile_likelihood, with_profile
from jaxreg.inference.result import Inference, stacked
from jaxreg.models.result import Fit

type Interval = Literal["wald", "profile"] | None
type Test = Literal["wald", "lr"] | None

FAILED_REFITS = "Some refits did not converge, so their intervals or tests are missing."
# Below this, errors are too small by under a tenth, however sure a large sample makes us of it.
_NOTABLE_DISPERSION = 1.2
# A profile takes many refits, so it waits until it is shown, and is then remembered.
_profiles: weakref.WeakKeyDictionary[Fitted, np.ndarray] = weakref.WeakKeyDictionary()


class OverdispersionWarning(UserWarning):
    """Counts vary more than their model allows. The message says what was done about it.

    Examples
    --------
    >>> import warnings
    >>> from jaxreg import formula
    >>> model = formula.poisson("y ~ x", {"x": [1, 2, 3, 4, 5, 6], "y": [0, 40, 3, 70, 5, 60]})
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     tests = model.term_tests()
    >>> caught[0].category.__name__, bool(tests["p_value"][0] > 0.05)
    ('OverdispersionWarning', True)
    """


class Refits(NamedTuple):
    """What a Firth model shows by default, and could not work out again without its rows."""

    # The signed roots of the likelihood ratios, then the lower ends and the upper ones.
    profile: Float[np.ndarray, "3 m q"]
    # The likelihood ratios, then their degrees of freedom.
    terms: Float[np.ndarray, "2 terms"]


def refits_to_keep(model: Fitted) -> Refits | None:
    return Refits(_profile(model), term_ratios(model)) if is_default(model) else None


def is_default(model: Fitted) -> bool:
    """Wald's figures fail where Firth's method is needed. A file may have only those, though."""
    is_known = model.training is not None or model.refits is not None
    return model.fit.firth and model.inference is not None and is_known


def require_likelihood(model: Fitted, what: str, instead: str) -> None:
    inference = model.require_inference(what)
    model.refuse_survey(what, f"its rows are no simple sample, so it has no likelihood. {instead}")
    if inference.cov != "classical":
        kind = "clustered" if inference.cov == "cluster" else "robust"
        raise InputError(
            f"A model with {kind} errors has no {what}: the likelihood would ignore them. {instead}"
        )


def inference_for(model: Fitted, interval: Interval) -> Inference | None:
    """The model's inference, with this kind of interval and the tests that agree with it."""
    if interval not in ("wald", "profile", None):
        raise InputError(f"interval must be 'wald' or 'profile', not {interval!r}.")
    if interval == "wald" or not (interval or is_default(model)):
        return model.inference
    require_likelihood(model, "profile intervals", "Use interval='wald', or bootstrap().")
    assert model.inference is not None
    if model.specification.scheme.family.has_dispersion or not model.inference.estimated.any():
        return model.inference
    if interval:
        warn_of_overdispersion(model, "so these intervals are too narrow.")
    return with_profile(model.inference, _profile(model))  # type: ignore[arg-type]


def _profile(model: Fitted) -> Float[np.ndarray, "3 m q"]:
    if model.refits is not None:
        return model.refits.profile
    if model not in _profiles:
        inference = model.require_inference("profile intervals")
        arrays = model.specification.laid_out(model.training_rows("profile intervals"))
        found = profile_likelihood(
            model.fit, **arrays._asdict(), level=inference.level, check=False
        )
        columns = found.statistic, found.conf_low, found.conf_high
        _profiles[model] = np.array([stacked(column) for column in columns])
        if np.isnan(_profiles[model][:, inference.estimated]).any():
            warn(FAILED_REFITS)
    return _profiles[model]


def note(model: Fitted) -> str:
    """What a report adds of a Firth model's tests."""
    if is_default(model):
        return " Tests and intervals come from the penalised likelihood."
    if model.inference is None:
        return ""
    return " Wald's tests and intervals can mislead here. Fit the model again for better ones."


def each_term(
    model: Fitted, chi_squared: Callable[[list[np.ndarray]], Sequence[float] | np.ndarray]
) -> Float[np.ndarray, "2 terms"]:
    """Type II statistics and their df: what a term adds to all the terms that do not contain it."""
    encoding, each_outcome = (
        model.specification.encoding,
        np.eye(len(response.estimates(model.fit))),
    )
    factors = [set(term.factors) for term in encoding.terms]
    above = [tuple(k for k, theirs in enumerate(factors) if own < theirs) for own in factors]
    together = [(index, *others) for index, others in enumerate(above)]
    matrices, term_of_column = {}, encoding.term_of_column
    for terms in dict.fromkeys(above + together):
        tested = np.isin(term_of_column, terms)
        if len(matrix := restrictions(tested, np.asarray(model.fit.aliased), model.dependences)):
            # The slopes come last, after any further cut points.
            matrix = np.pad(matrix, ((0, 0), (response.num_intercepts(model.fit) - 1, 0)))
            matrices[terms] = np.kron(each_outcome, matrix)
    statistics = dict(zip(matrices, chi_squared([*matrices.values()]), strict=True))

    def of(sets: list[tuple[int, ...]]) -> np.ndarray:
        df = [len(matrices.get(terms, ())) for terms in sets]
        return np.array([[statistics.get(terms, 0) for terms in sets], df], float)

    return np.asarray(np.maximum(of(together) - of(above), 0))


def term_ratios(model: Fitted) -> Float[np.ndarray, "2 terms"]:
    if model.refits is not None:
        return model.refits.terms
    arrays = model.specification.laid_out(model.training_rows("likelihood-ratio tests"))
    return each_term(model, lambda matrices: ratios(model.fit, arrays, matrices))


def ratios(fit: Fit, arrays: Arrays, matrices: Sequence[np.ndarray]) -> np.ndarray:
    found = likelihood_ratios(fit, matrices, **arrays._asdict())
    if np.isnan(found).any():
        warn("Some refits did not converge, so their tests are missing.")
    return found


def overall_test(fit: Fit, arrays: Arrays) -> dict[str, float]:
    """The figures for a Firth fit's test of all its slopes."""
    slopes = np.r_[False, ~np.asarray(fit.aliased)]
    if not slopes.any():
        return {}
    ratio = float(ratios(fit, arrays, [np.eye(len(slopes))[slopes]])[0])
    log_p = float(distributions.chi2_logsf(ratio, slopes.sum()))
    return {"lr": ratio, "lr_p_value": math.exp(log_p), "lr_log_p_value": log_p}


def overdispersion(model: Fitted) -> float | None:
    """The dispersion, if it is too large for classical errors."""
    figures, inference = model.figures, model.inference
    if "dispersion" not in figures or inference is None or inference.cov != "classical":
        return None
    dispersion, df = figures["dispersion"], figures["df_residual"]
    if dispersion > _NOTABLE_DISPERSION and distributions.chi2_sf(dispersion * df, df) < 0.05:
        return dispersion
    return None


def warn_of_overdispersion(model: Fitted, consequence: str) -> float | None:
    if dispersion := overdispersion(model):
        warn(
            f"The counts vary {dispersion:.1f} times as much as the model allows, {consequence} "
            "Add what the model lacks, or fit it with cov='HC3'.",
            OverdispersionWarning,
        )
    return dispersion
