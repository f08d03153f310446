"""The state of a fitted formula, and the steps that its methods share."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np
from jaxtyping import Float

from jaxreg import infer
from jaxreg.errors import CollinearityWarning, InputError
from jaxreg.formula import response
from jaxreg.formula.absorbed import Absorbed
from jaxreg.formula.aliasing import undetermined
from jaxreg.formula.columns import Categories
from jaxreg.formula.frames import DataFrame, cells, new_frame
from jaxreg.formula.messages import IncompleteRowsWarning, warn
from jaxreg.formula.rows import CompleteRows, Dropped
from jaxreg.formula.scores import Scores
from jaxreg.formula.specification import Arrays, Specification
from jaxreg.inference.result import Inference, uncentred
from jaxreg.inference.table import restated
from jaxreg.inference.two_way import two_way
from jaxreg.models.call import read_call
from jaxreg.models.fitters import fit_call
from jaxreg.models.grouped import read_grouped_call
from jaxreg.models.result import Fit, labelled

if TYPE_CHECKING:
    from jaxreg.formula.likelihood import Refits
NO_ERRORS = (
    "A penalty biases the estimates towards zero by an unknown amount, so the usual standard "
    "errors, tests and intervals do not apply."
)
_CENTRE_ROWS = 1024


def require_level(level: float) -> None:
    if not isinstance(np.asarray(level).tolist(), float) or not 0 < level < 1:
        raise InputError(f"level must be between 0 and 1, such as 0.95, but is {level!r}.")


def fit_arrays(
    specification: Specification, arrays: Arrays, firth: bool = False, **options: Any
) -> Fit:
    given: Any = specification.options(arrays) | {"weights": arrays.total_weights} | options
    kind, num_classes = given.pop("model"), given.pop("num_classes")
    if specification.scheme.family.is_grouped:
        fit = fit_call(read_grouped_call(kind, arrays.X, arrays.y, given, num_classes))
    else:
        fit = fit_call(read_call(kind, arrays.X, arrays.y, given, num_classes, firth))
    on_host: Fit = jax.tree.map(np.asarray, labelled(fit, [], arrays.offset))
    return on_host


def infer_rows(
    specification: Specification, fit: Fit, rows: CompleteRows, arrays: Arrays, **options: Any
) -> Inference:
    clusterings = [specification.per_observation(rows, c) for c in specification.clusterings(rows)]
    arrays = specification.laid_out(rows, arrays)
    if len(clusterings) > 1 and specification.scheme.has_own_rows:
        raise InputError("scheme='baseline' takes clusters of one kind. Use scheme='softmax'.")
    try:
        each = [
            infer(fit, **arrays._asdict(), clusters=c, **options) for c in clusterings or [None]
        ]
    except InputError as error:
        # infer counts only the rows that were used.
        def in_frame(row: re.Match[str]) -> str:
            return f"Row {rows.positions[int(row[1])]} (counting from 0)"

        raise InputError(re.sub(r"^Row (\d+)", in_frame, str(error))) from None
    inference = clustered(jax.tree.map(np.asarray, each))
    if inference.bread is not None and not inference.bread.any():
        inference = replace(inference, bread=None)
    if specification.sampling_weights:
        inference = _design_based(inference, specification.scheme.family.has_dispersion)
    has_centre = fit.has_intercept and not specification.is_ordered
    return _recentred(inference, arrays.X) if has_centre else inference


def clustered(each: list[Inference]) -> Inference:
    """One result, from one for each of `Specification.clusterings`."""
    inference, *others = each
    if others:
        inference, is_negative = two_way(inference, *others)
        if is_negative:
            warn(
                "The two-way variance of some combination of the estimates is negative, as happens "
                "with few clusters. It was replaced by the sum of the two one-way variances, "
                "which errs on the large side."
            )
    return inference


def _design_based(inference: Inference, is_linear: bool) -> Inference:
    """For G sampling units: the sandwich times G / (G - 1), and G less the coefficients as df."""
    n, k = float(inference.nobs), int(inference.estimated.sum())
    units = float(inference.num_clusters) or n
    if inference.cov == "cluster":
        # infer has allowed for the clusters, and in a linear model for the coefficients too.
        factor = (n - k) / (n - 1) if is_linear else 1
    else:
        factor = n / (n - 1) if n > 1 else np.nan
    return restated(inference, factor, units - k if units > k else np.nan)


def _recentred(inference: Inference, X: Float[np.ndarray, "n p"]) -> Inference:
    """The same covariance about means, as the solver's centre can give away a cell of the data.

    A column that comes near 0 needs no centre, and an outlier may have dragged its mean.
    """
    sample = X[:: max(1, len(X) // _CENTRE_ROWS)]
    mean = sample.mean(axis=0)
    centre = np.where(np.abs(mean) <= 2 * np.abs(sample).min(axis=0), mean, 0)
    roots = {"root": inference.root, "bread": inference.bread}
    roots = jax.tree.map(lambda root: uncentred(root, inference.centre - centre), roots)
    return replace(inference, centre=centre, **roots)


@dataclass(frozen=True, eq=False, repr=False)
class Fitted:
    """Everything here is plain data, and only ``training`` holds rows."""

    specification: Specification
    fit: Fit
    inference: Inference | None
    """None for a penalised fit."""
    penalty: str
    dependences: Float[np.ndarray, "p1 a"]
    figures: dict[str, float]
    scores: Scores | None
    dropped: Dropped
    backend: str
    training: CompleteRows | None
    indicators: tuple[str, ...] = ()
    """The numeric variables that held just 0 and 1 in training, and so count as Booleans do."""
    absorbed: Absorbed | None = None
    """The effects after ``|``. ``fit`` and ``inference`` then describe only the slopes."""
    refits: "Refits | None" = None
    """Only for a Firth model without its rows."""
    selection: str = ""
    """How the terms were chosen, if the data chose them."""

    def training_rows(self, purpose: str) -> CompleteRows:
        if self.training is None:
            raise InputError(f"This model has no training rows, which are needed for {purpose}.")
        return self.training

    def require_inference(self, purpose: str) -> Inference:
        if self.inference is None:
            raise InputError(f"A penalised model has no {purpose}. {NO_ERRORS}")
        return self.inference

    def refuse_survey(self, what: str, reason: str) -> None:
        if self.specification.sampling_weights:
            raise InputError(f"A model with sampling_weights has no {what}: {reason}")

    def refuse_absorbed(self, what: str, reason: str = "") -> None:
        self.specification.refuse_absorbed(what, reason)

    def for_differences(self, variables: Iterable[str]) -> Self:
        """The model without any absorbed effects, which cancel as just these variables change."""
        if self.absorbed is None:
            return self
        for name in variables:
            if any(name in effect for effect in self.specification.effects):
                self.refuse_absorbed(f"effect of {name!r}", "its levels are among them.")
        return replace(self, specification=self.specification.without_effects(), absorbed=None)

    def joint_inference(self, purpose: str) -> Inference:
        """The covariance of all outcomes together. Separate fits get it from a sandwich."""
        inference = self.require_inference(purpose)
        if not self.specification.scheme.has_separate_fits:
            return inference
        rows, cov = self.training_rows(purpose), inference.cov
        options = {"cov": "HC0" if cov == "classical" else cov, "level": inference.level}
        arrays = self.specification.arrays(rows)
        return infer_rows(self.specification, self.fit, rows, arrays, joint=True, **options)

    def design(
        self, rows: CompleteRows
    ) -> tuple[Float[np.ndarray, "n p"], Float[np.ndarray, "m n"]]:
        """The design matrix of these rows, and their logits."""
        self.refuse_absorbed("intervals of predictions", "the effects' errors are not computed.")
        X = self.specification.encoding.matrix(rows.columns, len(rows))
        X = self.specification.comparable(rows, X)
        if self.specification.groups and rows is not self.training and rows.dropped.rows:
            warn(f"{rows.dropped} The rest of each group share its chances.", IncompleteRowsWarning)
        if rows is not self.training and (lost := undetermined(X, self.dependences)).any():
            warn(
                f"The training data cannot determine the prediction for {lost.sum()} of these rows "
                f"(the first is row {rows.positions[lost][0]}, counting from 0): they break a "
                "dependence among the columns that held in every training row. The aliased "
                "coefficients were taken as 0.",
                CollinearityWarning,
            )
        return X, response.logits(self.fit, X, self.specification.offset(rows.columns, len(rows)))

    def predictions(self, rows: CompleteRows) -> Float[np.ndarray, "n ..."]:
        """Values, or a probability for each class."""
        if self.specification.groups:
            return self.specification.groups_in(rows).choices(self.design(rows)[1][0])
        if self.absorbed is None:
            return response.predictions(self.specification.scheme, self.design(rows)[1])
        slopes = self.specification.without_effects()
        X = slopes.encoding.matrix(rows.columns, len(rows))
        z = response.logits(self.fit, X, slopes.offset(rows.columns, len(rows)))[0]
        # The training rows obey every dependence.
        dependences = None if rows is self.training else self.dependences
        return np.asarray(z + self.absorbed.total(rows, X, dependences))

    def expected(self, rows: CompleteRows) -> Float[np.ndarray, "n ..."]:
        """The `predictions` to hold the response against, given each group's number of events."""
        if not self.specification.groups:
            return self.predictions(rows)
        y, groups = self.specification.observed(rows.columns), self.specification.groups_in(rows)
        chance = groups.given_events(self.design(rows)[1][0], y)[1]
        return np.column_stack([1 - chance, chance])

    def residuals_of(self, rows: CompleteRows) -> dict[str, Float[np.ndarray, " n"]]:
        """The fitted means and the residuals, of a model with one logit."""
        fitted = self.expected(rows).reshape(len(rows), -1)[:, -1]
        return {"fitted": fitted, "residual": self.specification.observed(rows.columns) - fitted}

    def per_row(
        self, rows: CompleteRows, figures: dict[str, Any], outcomes: tuple[Any, ...]
    ) -> DataFrame:
        """Figures ``(n, outcomes)`` as a frame that follows the rows of the caller's own."""
        columns = {name: rows.spread(values).ravel() for name, values in figures.items()}
        if len(outcomes) < 2:
            return new_frame(columns, rows.backend, rows.index)
        codes = np.tile(np.arange(len(outcomes)), rows.frame_length)
        labels = cells(Categories(codes, outcomes), rows.backend)
        index = None if rows.index is None else rows.index.repeat(len(outcomes))
        return new_frame({"outcome": labels, **columns}, rows.backend, index)
