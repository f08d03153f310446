"""What a model needs from a frame, and how those columns become the fitters' arrays."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Inexact

from jaxreg.errors import InputError
from jaxreg.formula.absorbed import cells_of
from jaxreg.formula.columns import Columns, Level, recode
from jaxreg.formula.encoding import Encoding, subject
from jaxreg.formula.expressions import evaluate, numbers, read_counts
from jaxreg.formula.frames import DataFrame, Frame
from jaxreg.formula.rows import CompleteRows, select_rows
from jaxreg.formula.syntax import Factor, columns_in
from jaxreg.models.schemes import MODELS, ModelName, Scheme, scheme_for


class Arrays(NamedTuple):
    """The rows as the array functions take them."""

    X: Float[np.ndarray, "n p"]
    y: np.ndarray
    weights: Float[np.ndarray, " n"] | None
    var_weights: Float[np.ndarray, " n"] | None
    offset: Float[np.ndarray, "n ..."] | None

    @property
    def total_weights(self) -> Float[np.ndarray, " n"] | None:
        return _product(self.weights, self.var_weights)


def _product(a: np.ndarray | None, b: np.ndarray | None) -> np.ndarray | None:
    return b if a is None else a if b is None else a * b


@dataclass(frozen=True, eq=False)
class Specification:
    """A formula and its options, with all that was learnt about its columns. It holds no rows."""

    formula: str
    kind: ModelName
    response: Factor
    encoding: Encoding
    offsets: tuple[tuple[int, Factor], ...]
    """Each offset, with the class whose logit it adds to."""
    levels: dict[str, tuple[Level, ...] | None]
    """For each column that a prediction needs, its levels, or None if it holds numbers."""
    freq_weights: str | None
    var_weights: str | None
    clusters: str | None
    sampling_weights: str | None = None
    failures: Factor | None = None
    """If each row is a group of trials, its failures. ``response`` then counts its successes."""
    second_clusters: str | None = None
    effects: tuple[tuple[str, ...], ...] = ()
    """The columns of each absorbed effect. With any, `arrays` and `offset` refuse."""

    def without_effects(self) -> "Specification":
        return replace(self, effects=())

    def refuse_absorbed(self, what: str, reason: str = "") -> None:
        if self.effects:
            reason = reason or "it would need a column for each of their levels."
            raise InputError(
                f"A model with absorbed effects has no {what}: {reason} For a few levels, write "
                "C(g) in place of | g."
            )

    @property
    def response_columns(self) -> list[str]:
        return columns_in(filter(None, (self.response, self.failures)))

    @property
    def classes(self) -> tuple[Level, ...]:
        """The reference class first. Empty for a linear model."""
        return self.response.levels or ()

    @property
    def is_multiclass(self) -> bool:
        return MODELS[self.kind].is_multiclass

    @property
    def scheme(self) -> Scheme:
        return scheme_for(self.kind, (len(self.classes),) if self.is_multiclass else ())

    @property
    def outcomes(self) -> tuple[Level, ...]:
        """The classes that have coefficients of their own."""
        return self.classes if self.is_against_the_rest else self.classes[1:]

    @property
    def is_against_the_rest(self) -> bool:
        """Whether each class's odds are against all the others, and not against the reference."""
        return self.is_multiclass and not self.scheme.is_relative

    @property
    def has_t_tests(self) -> bool:
        """Whether tests are t and F, and not normal and chi-squared."""
        return self.scheme.family.has_dispersion or self.sampling_weights is not None

    def read(
        self,
        data: DataFrame,
        response: bool = False,
        weights: Iterable[str | None] = (),
        pooled: bool = False,
    ) -> CompleteRows:
        """The complete rows of another frame, checked against the training levels."""
        names = [*(self.response_columns if response else ()), *self.levels]
        names += [name for effect in self.effects for name in effect]
        trials = {"trials": self.trials} if response else {}
        return select_rows(Frame(data), names, filter(None, weights), self.levels, pooled, **trials)

    def observed(self, columns: Columns) -> np.ndarray:
        """The response: numbers, the number of each row's class, or its share of successes."""
        expression, name = self.response.expression, self.response.name
        if self.failures:
            successes, failures = self.tallies(columns)
            return np.asarray(successes / (successes + failures))
        if self.scheme.family.has_counts:
            return read_counts(expression, columns, name, whole=False)
        if not self.classes:
            return numbers(expression, columns, name)
        return recode(
            evaluate(expression, columns, name), self.classes, subject(self.response)
        ).codes

    def tallies(self, columns: Columns) -> Float[np.ndarray, "2 n"]:
        """Each group's successes and failures."""
        pair = filter(None, (self.response, self.failures))
        labels = map(str, self.classes[::-1])
        return np.array(
            [
                read_counts(f.expression, columns, label)
                for f, label in zip(pair, labels, strict=True)
            ]
        )

    def trials(self, columns: Columns) -> Float[np.ndarray, " n"] | None:
        return self.tallies(columns).sum(axis=0) if self.failures else None

    def offset(self, columns: Columns, rows: int) -> Inexact[np.ndarray, "n ..."] | None:
        self.refuse_absorbed("answer to this", "it would need the errors of their estimates.")
        if not self.offsets:
            return None
        parts = [(k, numbers(f.expression, columns, f.name)) for k, f in self.offsets]
        dtype = np.result_type(*(values for _, values in parts))
        total = np.zeros((rows, len(self.classes) if self.is_multiclass else 1), dtype)
        for k, values in parts:
            total[:, k] += values
        return total if self.is_multiclass else total[:, 0]

    def counts(self, rows: CompleteRows) -> Float[np.ndarray, " n"]:
        """How much each row counts in an average over the population."""
        frequencies, stands_for = rows.weights(self.freq_weights), self._stands_for(rows)
        return frequencies if stands_for is None else frequencies * stands_for

    def _stands_for(self, rows: CompleteRows) -> Float[np.ndarray, " n"] | None:
        """One observation's trials, times its sampling weight scaled to a mean of 1."""
        trials = self.trials(rows.columns)
        if self.sampling_weights is None:
            return trials
        weights = rows.weights(self.sampling_weights)
        mean = np.average(weights, weights=rows.weights(self.freq_weights))
        return _product(weights / mean, trials)

    def arrays(self, rows: CompleteRows) -> Arrays:
        """Every weight that adds no observations is part of ``var_weights``."""
        self.refuse_absorbed("answer to this")
        precisions = rows.weights(self.var_weights) if self.var_weights else None
        return Arrays(
            self.encoding.matrix(rows.columns, len(rows)),
            self.observed(rows.columns),
            rows.weights(self.freq_weights) if self.freq_weights else None,
            _product(precisions, self._stands_for(rows)),
            self.offset(rows.columns, len(rows)),
        )

    def cluster_codes(self, rows: CompleteRows) -> np.ndarray | None:
        """Each row's cluster as a number."""
        if self.second_clusters is not None:
            raise InputError(
                "This takes clusters of one kind, and the model has two. Use its tests and "
                "intervals, or fit it with one."
            )
        return next(iter(self.clusterings(rows)), None)

    def clusterings(self, rows: CompleteRows) -> list[np.ndarray]:
        """Each row's cluster of each kind, and if there are two, of both together."""
        kinds = [[name] for name in (self.clusters, self.second_clusters) if name is not None]
        kinds += [kinds[0] + kinds[1]] if len(kinds) > 1 else []
        return [cells_of(rows.columns, names)[0] for names in kinds]

    def options(self, arrays: Arrays) -> dict[str, Any]:
        """This model's arguments to the array functions that take a ``model``."""
        return {
            "model": self.kind,
            "weights": arrays.weights,
            "offset": arrays.offset,
            "intercept": self.encoding.intercept,
            "num_classes": len(self.classes) if self.is_multiclass else None,
        }
