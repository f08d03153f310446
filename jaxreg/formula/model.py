"""A fitted formula, and what can be asked of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxreg.errors import InputError
from jaxreg.formula import (
    choosing,
    diagnostics,
    effects,
    goodness,
    likelihood,
    report,
    resampling,
    typical,
)
from jaxreg.formula.columns import Categories, Level
from jaxreg.formula.evaluation import Evaluation
from jaxreg.formula.frames import DataFrame, Series, cells, new_frame
from jaxreg.formula.hypotheses import hypothesis_tests
from jaxreg.formula.margins import Comparison, Names, contrasts, groups_of, margins
from jaxreg.formula.multiplicity import Adjustment
from jaxreg.formula.plugin import Tabulated
from jaxreg.formula.rows import CompleteRows, account_for
from jaxreg.formula.scores import Outcomes, evaluated, likeliest, outcomes_of, score_groups
from jaxreg.formula.syntax import columns_in
from jaxreg.formula.tables import Report
from jaxreg.resampling.permutation import PermutationTest


@dataclass(frozen=True, eq=False, repr=False)
class Model(Tabulated):
    """A fitted formula, as :func:`linear` and the like return it. It prints as a report.

    Tables come in the kind of frame that was given. Wherever ``frame`` is optional, it defaults
    to the training rows.

    Attributes
    ----------
    fit
        The :class:`~jaxreg.Fit` on the design matrix.
    inference
        The :class:`~jaxreg.Inference`, with the covariance and log p-values. None if penalised.

    Examples
    --------
    >>> from jaxreg import formula
    >>> model = formula.linear("y ~ x", {"x": [1, 2, 3, 4, 5, 6, 7], "y": [3, 5, 7, 8, 11, 14, 14]})
    >>> model.predict({"x": [8, None]}).round(2).tolist()
    [16.71, nan]
    """

    @property
    def classes(self) -> tuple[Level, ...]:
        """The class labels, with the reference first. Empty if the response is a number."""
        return self.specification.classes

    def levels(self, variable: str) -> tuple[Level, ...]:
        """A variable's levels, with the reference first. Empty if it is continuous.

        A column of just 0 and 1 has those two.
        """
        return effects.levels_of(self, variable)

    def summary(self, *, keep: choosing.Names = None, drop: choosing.Names = None) -> Report:
        """The coefficients, the fit statistics, the in-sample classification and notes.

        ``keep`` and ``drop`` name the terms to show and to hide, as in :func:`table`.
        """
        return choosing.shortened(report.summary(self), keep, drop)

    def coefficients(self, *, interval: likelihood.Interval = None) -> DataFrame:
        """A row for each coefficient.

        The columns are ``outcome`` (if multiclass), ``term``, ``estimate``, ``std_error``,
        ``statistic``, ``p_value``, ``conf_low`` and ``conf_high``. With collinear terms, see
        :meth:`summary` for the estimates that depend on which column was dropped.

        ``interval`` is ``"wald"`` or ``"profile"``, which is the default under Firth's method.
        With the :func:`profile <jaxreg.profile_likelihood>`, the tests are likelihood ratios too.
        """
        columns = report.coefficient_columns(self, interval)
        del columns["log_p_value"]
        return new_frame(columns, self.backend)

    def odds_ratios(self, *, interval: likelihood.Interval = None) -> DataFrame:
        """Each coefficient but the intercept as an ``odds_ratio``, with its interval.

        The odds are those of the class in ``outcome`` against the reference class, or in
        one-vs-rest against the rest. An ordinal model's are those of lying above any cut point.
        """
        scheme = self.specification.scheme
        if not scheme.family.has_counts:
            self._require_classifier("odds ratios")
        if not scheme.has_log_odds:
            cure = "marginal_effects" if self.classes else "rate_ratios"
            raise InputError(f"A {self.fit.model} model has no odds ratios. Use {cure}.")
        return new_frame(report.ratio_columns(self, "odds_ratio", interval), self.backend)

    def rate_ratios(self, *, interval: likelihood.Interval = None) -> DataFrame:
        """Each of a Poisson model's slopes as a ``rate_ratio``, with its interval."""
        if not self.specification.scheme.family.has_counts:
            raise InputError(f"A {self.fit.model} model has no rate ratios. Use formula.poisson.")
        return new_frame(report.ratio_columns(self, "rate_ratio", interval), self.backend)

    def statistics(self) -> dict[str, float]:
        """The fit statistics that apply to this model. :doc:`/guides/reports` lists them."""
        return dict(self.figures)

    def predict(self, frame: DataFrame = None, *, threshold: float | None = None) -> Series:
        """The value or the likeliest class for each row, or a missing value if it is incomplete.

        With two classes, ``threshold`` is the probability above which the second is predicted.
        A conditional model gives each row's probability of being the one that its group chooses.
        """
        if threshold is not None:
            self.specification.refuse_groups("threshold", "it predicts probabilities.")
        rows = self._rows(frame)
        predicted = self.predictions(rows)
        if threshold is not None:
            self._require_classifier("threshold")
        values: Any = rows.spread(predicted)
        if self.specification.groups:
            values = values[:, 1]
        elif self.classes:
            values = Categories(rows.spread(likeliest(predicted, threshold), -1), self.classes)
        name = self.specification.response.name
        return new_frame({name: cells(values, rows.backend)}, rows.backend, rows.index)[name]

    def predict_proba(self, frame: DataFrame = None) -> DataFrame:
        """A row for each row of the frame, and a column of probabilities for each class."""
        self._require_classifier("probabilities")
        rows = self._rows(frame)
        columns = zip(self.classes, rows.spread(self.predictions(rows)).T, strict=True)
        return new_frame(dict(columns), rows.backend, rows.index)

    def intervals(
        self,
        frame: DataFrame = None,
        *,
        kind: Literal["confidence", "prediction"] = "confidence",
        level: float | None = None,
    ) -> DataFrame:
        """Each row's predicted value or probability: ``estimate``, ``conf_low``, ``conf_high``.

        A ``"confidence"`` interval is for the mean, and a linear model's ``"prediction"`` interval
        is for one new response. A multiclass model gives each row once for each ``outcome``.
        """
        if kind not in ("confidence", "prediction"):
            raise InputError(f"kind must be 'confidence' or 'prediction', not {kind!r}.")
        is_new = kind == "prediction"
        is_robust = self.inference is not None and self.inference.cov != "classical"
        if is_new and (is_robust or not self.specification.scheme.family.has_identity_link):
            raise InputError("A prediction interval needs a linear model with classical errors.")
        rows = self._rows(frame, weights=[self.specification.var_weights] if is_new else [])
        outcomes = self.classes if self.specification.is_multiclass else ()
        return self.per_row(rows, effects.intervals(self, rows, level, is_new), outcomes)

    def typical(
        self, varying: Mapping[str, Any], *, at: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Columns to predict for: ``varying``, and each other variable held at one value.

        That value is as ``at`` says, or else the mean or the commonest level in training. For a
        number that enters through a threshold, a mean on the rarer side gives way to the median of
        the commoner side.
        """
        return typical.typical_rows(self, varying, at or {})

    def profile(
        self, variable: str, *, at: Mapping[str, Any] | None = None, points: int = 100
    ) -> DataFrame:
        """The prediction and its confidence interval as one variable takes each ``value``.

        The other variables are held as in :meth:`typical`. A prediction that rests on an aliased
        coefficient is missing.
        """
        self.refuse_absorbed("profile", "its interval would need their errors. Use contrasts.")
        grid = typical.grid_of(self, variable, points)
        rows = self.specification.read(self.typical({variable: grid}, at=at))
        rows = replace(rows, backend=self.backend, index=None)
        outcomes = self.classes if self.specification.is_multiclass else ()
        figures = typical.profile_of(self, rows)
        values = np.repeat(np.array(grid)[rows.positions, None], len(outcomes) or 1, axis=1)
        return self.per_row(rows, {"value": values, **figures}, outcomes)

    def outcomes(self, frame: DataFrame = None) -> Outcomes:
        """The observed and predicted response of the complete rows, as arrays.

        A ``cbind()`` response gives each row twice: for its failures, and then its successes.
        """
        return self._outcomes(self._counted_rows(frame, response=True))

    def evaluate(self, frame: DataFrame = None, *, threshold: float | None = None) -> Evaluation:
        """Score the predictions for a frame that has the response, such as held-out rows."""
        if threshold is not None:
            self._require_classifier("threshold")
            self.specification.refuse_groups("threshold", "it ranks the rows of each group.")
        rows = self._counted_rows(frame, response=True)
        if self.specification.groups:
            scores = score_groups(self.specification, rows, self.design(rows)[1][0], frame is None)
            return Evaluation(self.specification.formula, scores, rows.backend)
        scores = evaluated(
            self.specification, self.inference, rows, frame, self._outcomes(rows), threshold
        )
        return Evaluation(self.specification.formula, scores, rows.backend)

    def marginal_effects(
        self, frame: DataFrame = None, *, variables: str | Sequence[str] | None = None
    ) -> DataFrame:
        """The average effect of each variable on the response or on a probability.

        A number has one slope, through all the terms that use it. A factor, a Boolean or a column
        of 0 and 1 has the change from its reference to each other level. The columns are those of
        :meth:`coefficients`, with ``contrast`` to say which. Every classifier has an ``outcome``.
        """
        if variables is None:
            absorbed = {name for effect in self.specification.effects for name in effect}
            variables = columns_in(self.specification.encoding.factors)
            variables = [name for name in variables if name not in absorbed]
        variables = [variables] if isinstance(variables, str) else variables
        if not variables:
            raise InputError("There is no variable to take the effect of.")
        for name in variables:
            effects.require_variable(self.specification, name)
        rows = self._counted_rows(frame, response=self.specification.failures is not None)
        return new_frame(effects.marginal_effects(self, rows, variables), rows.backend)

    def margins(
        self,
        variables: Names = None,
        by: Names = None,
        *,
        at: Mapping[str, Any] | None = None,
        frame: DataFrame = None,
        level: float | None = None,
    ) -> DataFrame:
        """The average prediction, as every row is given each combination of some variables' values.

        Those are a factor's levels or a number's quartiles, unless ``at`` gives one or several.
        ``at`` may set other variables too, and the rest keep each row's own values. With ``by``,
        each group of rows is averaged apart. There is a column for each of all these variables,
        and then those of :meth:`coefficients`. See :doc:`/guides/questions`.
        """
        rows = self._counted_rows(frame, response=self.specification.failures is not None)
        table = margins(self, rows, groups_of(rows, by, frame), variables, at or {}, level)
        return new_frame(table, rows.backend)

    def contrasts(
        self,
        variable: str,
        by: Names = None,
        *,
        at: Mapping[str, Any] | None = None,
        kind: Comparison = "difference",
        adjust: Adjustment | None = None,
        frame: DataFrame = None,
        level: float | None = None,
    ) -> DataFrame:
        """Each pair of one variable's :meth:`margins`, in a ``contrast`` such as ``"b vs a"``.

        The ``kind`` is their ``"difference"``, ``"ratio"`` or ``"odds_ratio"``. Ratios are tested
        against 1, on the logarithmic scale. With ``adjust`` as ``"tukey"``, ``"holm"`` or
        ``"bonferroni"``, the p-values and intervals allow for all the rows of the table.
        """
        rows = self._counted_rows(frame, response=self.specification.failures is not None)
        groups = groups_of(rows, by, frame)
        table = contrasts(self, rows, groups, variable, at or {}, kind, adjust, level)
        return new_frame(table, rows.backend)

    def test(self, hypotheses: str | Sequence[str], *, level: float | None = None) -> DataFrame:
        """Tests of linear equations in the coefficients, such as ``"x = 2 * z"``.

        Each ``hypothesis`` gets the ``estimate`` of its left side less its right, with a t or z
        test. Several get a last row, which tests them jointly on ``df`` restrictions. A name may
        go in backticks. In a multiclass model it follows its outcome, as in ``"[car]income"``.
        The tests and intervals are Wald's, or under Firth's method the penalised likelihood's.
        """
        return new_frame(hypothesis_tests(self, hypotheses, level), self.backend)

    def term_tests(self, *, test: likelihood.Test = None) -> DataFrame:
        """A test of each term, over all its columns and outcomes.

        Each term is tested after all the terms that do not contain it (type II). The statistic is
        F for a linear model or a survey, or for overdispersed counts, and otherwise chi-squared.
        ``test`` is ``"wald"`` or ``"lr"``, the likelihood ratio, which is Firth's method's default.
        """
        return new_frame(diagnostics.term_tests(self, test), self.backend)

    def vif(self) -> DataFrame:
        """Each term's variance inflation factor, generalised where it has several columns.

        ``se_inflation`` is ``vif ** (1 / (2 * df))``, which is comparable between terms.
        """
        return new_frame(diagnostics.variance_inflation(self), self.backend)

    def residuals(
        self,
        frame: DataFrame = None,
        *,
        kind: Literal["response", "pearson", "deviance"] = "response",
    ) -> Series:
        """Each row's :doc:`residual </derivations/goodness>`, or a missing value if incomplete."""
        return goodness.residuals(self, frame, kind)

    def goodness_of_fit(self, frame: DataFrame = None, *, groups: int = 10) -> DataFrame:
        """Each ``test`` of the model's assumptions, with its ``statistic``, ``df`` and ``p_value``.

        A ``note`` says why a test has no p-value. Held-out rows add the calibration intercept and
        slope, with an ``estimate``, ``conf_low`` and ``conf_high``. ``groups`` is for the
        Hosmer-Lemeshow test. :doc:`/guides/papers` says which model gets which test. An ordinal
        model gets score tests of ``proportional_odds``: for all its terms together, and for each.
        """
        return goodness.goodness_of_fit(self, frame, groups)

    def influence(self) -> DataFrame:
        """Each training row's ``standardised_residual``, ``leverage`` and ``cooks_distance``.

        All but multiclass models add ``fitted`` and ``residual``. Separate multiclass fits give
        each row once for each ``outcome``.
        """
        is_separate = self.specification.scheme.has_separate_fits
        outcomes = self.specification.outcomes if is_separate else ()
        return self.per_row(self.training_rows("influence"), diagnostics.influence(self), outcomes)

    def bootstrap(
        self, key: PRNGKeyArray, replicates: int = 1000, *, level: float | None = None
    ) -> DataFrame:
        """Each coefficient's ``estimate``, bootstrap ``std_error``, ``conf_low`` and ``conf_high``.

        It resamples the clusters if the model has them, and otherwise the observations. A group
        of trials is one observation. Transforms such as splines keep their training basis.
        ``failed`` counts the replicates without an estimate, which widen its interval: see
        :func:`jaxreg.bootstrap_interval`. If over a fifth lack it, it has no ``std_error``.
        """
        return new_frame(resampling.bootstrap(self, key, replicates, level), self.backend)

    def permutation_test(
        self, key: PRNGKeyArray, terms: str | Sequence[str] | None = None, permutations: int = 9999
    ) -> PermutationTest:
        """Test some terms, with any interactions that contain them, given the other terms.

        The default tests all the terms together. See :func:`jaxreg.permutation_test`.
        """
        return resampling.permutation_test(self, key, terms, permutations)

    def screen(self, frame: DataFrame, columns: str | Sequence[str] | None = None) -> DataFrame:
        """Add each of these columns to the model in turn, refitting on ``frame``.

        The default is every numeric or Boolean column that the model does not use. Each ``column``
        gets an ``estimate``, ``std_error``, ``p_value``, ``log_p_value`` and ``status``. The status
        is the name of a :class:`~jaxreg.Status`, or ``"ALIASED"``. A missing value fails a column.
        A factor that is named gets one test of all its levels, and an estimate if it has just two.
        """
        return resampling.screen(self, frame, columns)

    def without_data(self) -> Self:
        """A copy without the training rows. It still predicts, evaluates and reports."""
        nameless, refits = (
            replace(self.specification, uninformative=()),
            likelihood.refits_to_keep(self),
        )
        return replace(self, specification=nameless, training=None, refits=refits)

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary().to_html()

    def _rows(self, frame: DataFrame, **options: Any) -> CompleteRows:
        if frame is None:
            return self.training_rows("a call without a frame")
        return self.specification.read(frame, **options)

    def _counted_rows(self, frame: DataFrame, response: bool) -> CompleteRows:
        weights = self.specification.freq_weights, self.specification.sampling_weights
        rows = self._rows(frame, response=response, weights=weights, pooled=True)
        if frame is not None:
            account_for(rows)
            rows = self.specification.informative(rows)[0] if response else rows
        return rows

    def _outcomes(self, rows: CompleteRows) -> Outcomes:
        observed = self.specification.observed(rows.columns).copy()
        counts = self.specification.counts(rows).copy()
        return outcomes_of(self.specification, observed, self.expected(rows), counts)

    def _require_classifier(self, what: str) -> None:
        if not self.classes:
            raise InputError(
                f"A {self.fit.model} model has no {what}. For classes, use formula.logistic."
            )


def compare(*models: Model) -> DataFrame:
    """Test nested models against each other: by F if linear, else by the likelihood ratio.

    Each row of the result tests a model against the next smaller one. Models that are not nested,
    or that were fitted to different rows, are refused. Firth fits are compared by the larger's
    penalised likelihood, and overdispersed counts by F.

    Examples
    --------
    >>> from jaxreg import formula
    >>> frame = {"x": [1, 2, 3, 4, 5, 6, 7], "y": [3, 5, 7, 8, 11, 14, 14]}
    >>> line, curve = formula.linear("y ~ x", frame), formula.linear("y ~ poly(x, 2)", frame)
    >>> formula.compare(line, curve)["p_value"].round(2).tolist()
    [nan, 0.9]
    """
    return new_frame(diagnostics.compare_nested(models), models[0].backend)
