"""Whether a model's assumptions suit some rows: residuals, and tests of fit."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import special

from jaxreg import distributions, wald_test
from jaxreg.errors import InputError, Status
from jaxreg.formula import response
from jaxreg.formula.fitted import Fitted, fit_arrays, infer_rows
from jaxreg.formula.frames import DataFrame, Series, new_frame
from jaxreg.formula.messages import listing
from jaxreg.formula.proportional import proportional_odds
from jaxreg.formula.rows import CompleteRows, account_for
from jaxreg.formula.scores import with_clusters
from jaxreg.formula.specification import Arrays
from jaxreg.formula.within import Within
from jaxreg.inference.result import Inference, stacked
from jaxreg.models.schemes import ModelName

# In a cell that expects less, one chance event would decide the Hosmer-Lemeshow test.
_LEAST_EXPECTED = 0.5
_KINDS = ("response", "pearson", "deviance")


class Test(NamedTuple):
    """A row of the result. `note` says why there is no p-value."""

    test: str
    statistic: float = math.nan
    df: float = math.nan
    p_value: float = math.nan
    estimate: float = math.nan
    conf_low: float = math.nan
    conf_high: float = math.nan
    note: str = ""


class Counts(NamedTuple):
    """What each group of rows holds of each class, and how often the group occurs."""

    observed: Float[np.ndarray, "g K"]
    expected: Float[np.ndarray, "g K"]
    copies: Float[np.ndarray, " g"]

    def pooled(self, codes: np.ndarray) -> "Counts":
        observed, expected = (
            np.column_stack([np.bincount(codes, self.copies * column) for column in table.T])
            for table in (self.observed, self.expected)
        )
        return Counts(observed, expected, np.ones(len(observed)))

    def deviance(self) -> float:
        return max(0.0, 2 * float(self.copies @ special.kl_div(*self[:2]).sum(axis=1)))

    def pearson(self) -> float:
        squares = (self.observed - self.expected) ** 2
        with np.errstate(all="ignore"):
            return float(self.copies @ np.where(squares == 0, 0, squares / self.expected).sum(1))


def residuals(model: Fitted, frame: DataFrame, kind: str) -> Series:
    if kind not in _KINDS:
        raise InputError(f"kind is {kind!r}, but the choices are {listing(_KINDS)}.")
    specification = model.specification
    if kind == "deviance":
        specification.refuse_groups("deviance residuals", "the deviance is that of whole groups.")
    if specification.is_multiclass:
        raise InputError(
            "With three or more classes, or ordered ones, a row's residual is not one number. "
            "Compare predict_proba() with the response."
        )
    rows = _read(model, frame, weighted=kind != "response")
    fitted, values = model.residuals_of(rows).values()
    if kind != "response" and specification.groups:
        spread = np.sqrt(fitted * (1 - fitted))
        with np.errstate(divide="ignore"):
            values = np.divide(values, spread, where=values != 0, out=np.zeros(len(rows)))
    elif kind != "response":
        arrays, z = specification.without_effects().arrays(rows), _logits(model, rows)
        if kind == "pearson":
            squares = response.pearson(specification.scheme, z, arrays.y)
        else:
            squares = _deviances(model, z, arrays.y)
        sizes = 1 if arrays.var_weights is None else arrays.var_weights
        values = np.sign(values) * np.sqrt(sizes * squares)
    return new_frame({"residual": rows.spread(values)}, rows.backend, rows.index)["residual"]


def _read(model: Fitted, frame: DataFrame, weighted: bool, pooled: bool = False) -> CompleteRows:
    if frame is None:
        return model.training_rows("a call without a frame")
    own = model.specification
    weights = (own.freq_weights, own.var_weights, own.sampling_weights) if weighted else ()
    return own.read(frame, response=True, weights=weights, pooled=pooled)


def _logits(model: Fitted, rows: CompleteRows) -> Float[np.ndarray, "m n"]:
    return model.predictions(rows)[None] if model.absorbed else model.design(rows)[1]


def _deviances(model: Fitted, z: Float[np.ndarray, "m n"], y: np.ndarray) -> np.ndarray:
    """Twice each row's loss, above the least that it could be."""
    least = special.entr(y) + special.entr(1 - y) if model.specification.failures else 0
    return np.asarray(2 * np.maximum(response.losses(model.specification.scheme, z, y) - least, 0))


def goodness_of_fit(model: Fitted, frame: DataFrame, groups: int) -> DataFrame:
    if not isinstance(groups, int | np.integer) or groups < 3:
        raise InputError(f"groups is {groups!r}, but must be a whole number, at least 3.")
    model.specification.refuse_groups(
        "tests of fit",
        "they need independent rows. Add a square or an interaction and compare(), or use "
        "plot.calibration.",
    )
    rows = _read(model, frame, weighted=True, pooled=True)
    if frame is not None:
        account_for(rows)
    check = _Check(model, with_clusters(model.specification, rows, frame))
    if check.in_sample and "df_residual" not in model.figures:
        cause = "is penalised" if model.inference is None else "maximises no joint likelihood"
        raise InputError(
            f"This model {cause}, so its degrees of freedom are unknown. Test it on held-out "
            "rows: goodness_of_fit(frame)."
        )
    is_linear = model.specification.scheme.family.has_dispersion
    if is_linear and check.in_sample and not model.figures["r2"] < 1 - 1e-15:
        raise InputError("The fit is exact, so its residuals are only rounding.")
    tests = [check.unequal_variance()] if is_linear else list(check.of_counts(groups))
    if model.specification.scheme.family.has_counts:
        tests.append(check.overdispersion())
    if model.specification.is_ordered and check.in_sample:
        for name, statistic, df, note in proportional_odds(model, check.rows):
            p_value = math.nan if note else float(distributions.chi2_sf(statistic, df))
            tests.append(Test(name, statistic, float(df), p_value, note=note))
    if not model.specification.is_multiclass:
        tests += [*check.calibration(), check.functional_form()]
    names = (*Test._fields[:4], "note") if check.in_sample else Test._fields
    return new_frame({name: [getattr(t, name) for t in tests] for name in names}, rows.backend)


@dataclass(frozen=True)
class _Check:
    """A model and the rows that test it."""

    model: Fitted
    rows: CompleteRows

    @cached_property
    def arrays(self) -> Arrays:
        return self.model.specification.without_effects().arrays(self.rows)

    @cached_property
    def logits(self) -> Float[np.ndarray, "m n"]:
        z = _logits(self.model, self.rows)
        if lost := np.isnan(z[0]).sum():
            raise InputError(f"Leave out the {lost:,} rows whose prediction is missing.")
        return z

    @cached_property
    def copies(self) -> Float[np.ndarray, " n"]:
        return self.rows.weights(self.model.specification.freq_weights)

    @cached_property
    def in_sample(self) -> bool:
        """Whether these are the training rows, even if they were given as a frame."""
        if self.rows is self.model.training:
            return True
        deviances = _deviances(self.model, self.logits, self.arrays.y)
        deviance = np.sum(deviances * (1 if (w := self.arrays.total_weights) is None else w))
        own = self.model.figures["nobs"], self.model.figures["deviance"]
        return np.allclose((self.copies.sum(), deviance), own, rtol=1e-9, atol=0)

    @property
    def cov(self) -> str:
        specification, inference = self.model.specification, self.model.inference
        if inference is not None:
            return inference.cov
        is_robust = specification.sampling_weights or self.has_amounts
        return "cluster" if specification.clusters else "HC0" if is_robust else "classical"

    @property
    def has_amounts(self) -> bool:
        return self.model.specification.has_amounts(self.arrays)

    @property
    def is_independent(self) -> bool:
        return not (self.model.specification.clusters or self.model.specification.sampling_weights)

    def of_counts(self, groups: int) -> Iterator[Test]:
        """Observed against expected counts: in the data's own groups, and in groups by risk."""
        specification, (X, y, _, _, offset) = self.model.specification, self.arrays
        classes, trials = len(specification.classes), specification.trials(self.rows.columns)
        expected = response.predictions(specification.scheme, self.logits).reshape(len(y), -1)
        observed = np.eye(classes)[y.astype(int)] if classes else y[:, None]
        is_grouped = not classes or bool(trials is not None and trials.max() > 1)
        if trials is not None:
            observed = specification.tallies(self.rows.columns)[::-1].T
        each = Counts(observed, expected * (1 if trials is None else trials[:, None]), self.copies)
        counts = each if is_grouped else each.pooled(_patterns(X, offset))

        free = max(1, classes - 1)
        figures = self.model.figures
        spent = figures["nobs"] - figures["df_residual"] if self.in_sample else 0
        df = counts.copies.sum() * free - spent
        # Cochran's rule.
        is_sparse = np.average((counts.expected < 5).mean(axis=1), weights=counts.copies) > 0.2
        needs_pooling = classes and is_sparse and df >= groups * free
        if is_grouped or not needs_pooling:
            sparse = "over a fifth of expected counts are below 5" * bool(is_sparse)
            # A count adds about 1 / (6 expected) too much to the deviance, and many counts add up.
            excess = counts.copies @ (1 / (6 * np.maximum(counts.expected, 1))).sum(axis=1)
            drifts = "biased by so many small counts" * bool(excess**2 > df / 2)
            yield self._chi_squared("deviance", counts.deviance(), df, sparse or drifts)
            yield self._chi_squared("pearson", counts.pearson(), df, sparse)
        if needs_pooling:
            sizes = self.copies * observed.sum(axis=1)
            pooled = each.pooled(_quantile_groups(expected[:, 1:].sum(axis=1), sizes, groups))
            pooled = pooled.pooled(_merged(pooled.expected))
            df = (len(pooled.copies) - 2 * self.in_sample) * free
            # Ordered classes share one slope, where others have one each (Fagerland and Hosmer).
            df += (free - 1) * (self.in_sample and specification.is_ordered)
            note = "needs independent trials" * (is_grouped and self.cov != "classical")
            yield self._chi_squared("hosmer_lemeshow", pooled.pearson(), df, note)

    def _chi_squared(self, name: str, statistic: float, df: float, note: str = "") -> Test:
        if not self.is_independent:
            return Test(name, note="needs independent rows, without sampling weights")
        if self.has_amounts:
            return Test(name, note="needs whole counts")
        if df <= 0:
            return Test(name, statistic, 0.0, note="no degrees of freedom are left")
        p_value = math.nan if note else float(distributions.chi2_sf(statistic, df))
        return Test(name, statistic, float(df), p_value, note=note)

    def overdispersion(self) -> Test:
        """Cameron and Trivedi's one-sided z test, which needs no large counts."""
        name, y = "overdispersion", self.arrays.y
        if self.has_amounts:
            return Test(name, note="needs whole counts")
        excess = response.pearson(self.model.specification.scheme, self.logits, y)
        excess -= y * np.exp(-self.logits[0], where=y > 0, out=np.zeros(len(y)))
        arrays = self.arrays._replace(X=np.zeros((len(y), 1)), y=excess, offset=None)
        cov = "classical" if self.is_independent else self.cov
        inference = self._refit(arrays, cov, intercept=True, kind="linear")
        if isinstance(inference, str):
            return Test(name, note=inference)
        z = float(inference.statistic.intercept)
        return Test(name, z, p_value=float(distributions.t_sf(z, inference.df_test)))

    def unequal_variance(self) -> Test:
        """Do the predictors explain the squared residuals? Koenker's form of the test."""
        name, specification = "breusch_pagan", self.model.specification
        if self.model.absorbed:
            return Test(name, note="absorbing makes the residuals' variances unequal")
        precisions = self.rows.weights(specification.var_weights)
        squares = precisions * (self.arrays.y - self.logits[0]) ** 2
        squares /= squares.mean() or 1
        sampling = specification.counts(self.rows) / self.copies
        arrays = Arrays(self.arrays.X, squares, self.arrays.weights, sampling, None)
        if self.is_independent:
            test = self._added(name, arrays, 0, cov="classical", intercept=True)
            # From F to n R².
            n, explained = self.copies.sum(), test.statistic * test.df
            statistic = n * explained / (explained + n - test.df - 1)
            return test if test.note else self._chi_squared(name, statistic, test.df)
        return self._added(name, arrays, 0, intercept=True)

    def functional_form(self) -> Test:
        """Do the square and the cube of the linear predictor add to the model? Ramsey's RESET."""
        X, model = self.arrays.X, self.model
        # Without any absorbed effects, whose estimates hold each row's own noise.
        index = X @ response.estimates(model.fit)[0, 1:]
        intercept = bool(model.fit.has_intercept or model.absorbed)
        if not self.in_sample:
            index = self.logits[0] - (0 if self.arrays.offset is None else self.arrays.offset)
        index = index - index.mean() * intercept
        index /= np.abs(index).max(initial=0) or 1
        # On new rows the predictions are under test, and not what a refit could do.
        base = X if self.in_sample else index[:, None]
        arrays = self.arrays._replace(X=np.column_stack([base, index**2, index**3]))
        return self._added("reset", arrays, base.shape[1], intercept=intercept)

    def calibration(self) -> Iterator[Test]:
        """The shift and the slope that would suit the linear predictor to new rows."""
        if self.in_sample:
            if self.model.specification.classes:
                yield Test("calibration_slope", note="needs held-out rows: pass a frame")
            return
        offset, z = self.arrays.offset, self.logits[0]
        shifted = self.arrays._replace(X=np.zeros((len(z), 1)), offset=z)
        scaled = self.arrays._replace(X=(z if offset is None else z - offset)[:, None])
        for name, arrays, k in (
            ("calibration_intercept", shifted, 0),
            ("calibration_slope", scaled, 1),
        ):
            inference = self._refit(arrays, self.cov, intercept=True)
            test = _wald(name, inference, np.arange(2) == k, value=k)
            if isinstance(inference, Inference) and not test.note:
                figures = (inference.estimate, inference.conf_low, inference.conf_high)
                estimate, low, high = (float(stacked(x)[0, k]) for x in figures)
                test = test._replace(estimate=estimate, conf_low=low, conf_high=high)
            yield test

    def _added(self, name: str, arrays: Arrays, first: int, intercept: bool, cov: str = "") -> Test:
        """Test the columns from `first` on, in a model of this kind."""
        tested = np.arange(arrays.X.shape[1] + 1) > first
        return _wald(name, self._refit(arrays, cov or self.cov, intercept), tested)

    def _refit(
        self, arrays: Arrays, cov: str, intercept: bool, kind: ModelName | None = None
    ) -> Inference | str:
        """Fit other columns as the model was fitted, or say why that cannot be done."""
        model = self.model
        specification = replace(model.specification, kind=kind or model.specification.kind)
        within = None
        if model.absorbed and self.in_sample:
            within = Within(specification, self.rows, penalised=False, arrays=arrays)
            arrays, intercept = within.arrays, False
        firth = bool(model.fit.firth) and self.in_sample
        fit = fit_arrays(specification, arrays, firth, intercept=intercept, check=False)
        if fit.status != Status.OK:
            return "the test's own fit has no finite estimate"
        level = 0.95 if model.inference is None else float(model.inference.level)
        try:
            if within is not None:
                return within.infer(fit, cov, level)
            return infer_rows(specification, fit, self.rows, arrays, cov=cov, level=level)
        except InputError as error:
            return str(error)


def _wald(name: str, inference: Inference | str, tested: np.ndarray, value: float = 0) -> Test:
    if isinstance(inference, str):
        return Test(name, note=inference)
    if not (tested & inference.estimated[0]).any():
        return Test(name, df=0.0, note="no degrees of freedom are left")
    test = wald_test(inference, tested, value)
    note = "too few rows or clusters" * bool(np.isnan(test.p_value))
    return Test(name, float(test.statistic), float(test.df), float(test.p_value), note=note)


def _patterns(X: Float[np.ndarray, "n p"], offset: np.ndarray | None) -> np.ndarray:
    """A number for each row, shared by rows that the model cannot tell apart."""
    table = pd.DataFrame(np.column_stack([X, np.zeros(len(X)) if offset is None else offset]))
    return np.asarray(table.groupby(list(table.columns), sort=False).ngroup())


def _quantile_groups(risk: np.ndarray, sizes: np.ndarray, groups: int) -> np.ndarray:
    """Cut at the quantiles, as R does. Ties stay together, so there may be fewer groups."""
    order = np.argsort(risk)
    ranks = (sizes.sum() - 1) * np.arange(1, groups) // groups
    edges = risk[order][np.searchsorted(sizes[order].cumsum(), ranks, side="right")]
    return np.asarray(pd.factorize(np.searchsorted(edges, risk), sort=True)[0])


def _merged(expected: Float[np.ndarray, "g K"]) -> np.ndarray:
    """Join each group to the next until it expects enough of every class."""
    codes, closed, total = [], 0, np.zeros(expected.shape[1])
    for own in expected:
        codes.append(closed)
        total += own
        if total.min() >= _LEAST_EXPECTED:
            closed, total = closed + 1, np.zeros_like(total)
    return np.minimum(codes, max(0, closed - 1))
