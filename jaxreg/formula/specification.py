"""What a model needs from a frame, and how those columns become the fitters' arrays."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Inexact

from jaxreg.errors import InputError
from jaxreg.formula.absorbed import cells_of
from jaxreg.formula.columns import Columns, Level, recode
from jaxreg.formula.encoding import Encoding, subject
from jaxreg.formula.expressions import evaluate, numbers, read_counts
from jaxreg.formula.frames import DataFrame, Frame
from jaxreg.formula.groups import Groups, groups_in
from jaxreg.formula.messages import listing, warn
from jaxreg.formula.rows import CompleteRows, select_rows
from jaxreg.formula.schemes import Cumulative, Kind, scheme_named
from jaxreg.formula.syntax import Factor, columns_in
from jaxreg.models.grouped import Ragged
from jaxreg.models.schemes import Scheme
from jaxreg.models.values import is_whole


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
    kind: Kind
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
    groups: tuple[str, ...] = ()
    """The columns of a conditional model's groups. Each group is then one observation."""
    uninformative: tuple[Level, ...] = ()
    """The groups that were left out, as all their rows had one response. These may name people,
    so a model without its rows keeps only their number."""
    num_uninformative: int = 0
    ignores_order: bool = False
    """Whether the frame says that the classes are ordered, and the model makes no use of it."""

    def without_effects(self) -> "Specification":
        return replace(self, effects=())

    def refuse_absorbed(self, what: str, reason: str = "") -> None:
        if self.effects:
            reason = reason or "it would need a column for each of their levels."
            raise InputError(
                f"A model with absorbed effects has no {what}: {reason} For a few levels, write "
                "C(g) in place of | g."
            )

    def refuse_groups(self, what: str, reason: str) -> None:
        if self.groups:
            raise InputError(f"A conditional model has no {what}: {reason}")

    def refuse_shared_slopes(self, what: str, reason: str) -> None:
        if self.scheme.family.is_grouped:
            raise InputError(f"Ordinal and conditional models have no {what}: {reason}")

    @property
    def response_columns(self) -> list[str]:
        return columns_in(filter(None, (self.response, self.failures)))

    @property
    def groups_name(self) -> str:
        return ":".join(self.groups)

    @property
    def classes(self) -> tuple[Level, ...]:
        """The reference class first. Empty for a linear model."""
        return self.response.levels or ()

    @property
    def is_multiclass(self) -> bool:
        """Whether each class has a prediction of its own."""
        return self.scheme.is_multiclass

    @property
    def has_outcomes(self) -> bool:
        """Whether several classes have coefficients of their own."""
        return len(self.outcomes) > 1

    @property
    def is_ordered(self) -> bool:
        return isinstance(self.scheme, Cumulative)

    @property
    def intercepts(self) -> list[str]:
        """The names of what comes before an outcome's slopes, whether or not it is fitted."""
        return [f"{a}|{b}" for a, b in pairwise(self.classes)] if self.is_ordered else ["Intercept"]

    @property
    def parameters(self) -> list[str]:
        return [*self.intercepts, *self.encoding.names]

    @property
    def scheme(self) -> Scheme:
        return scheme_named(self.kind, len(self.classes))

    @property
    def outcomes(self) -> tuple[Level, ...]:
        """The classes that have coefficients of their own."""
        if self.is_ordered:
            return ()
        return self.classes if self.is_against_the_rest else self.classes[1:]

    @property
    def is_against_the_rest(self) -> bool:
        """Whether each class's odds are against all the others, and not against the reference."""
        return self.scheme.has_separate_fits and not self.scheme.is_relative

    @property
    def against(self) -> Level:
        """What each outcome's odds are taken against."""
        return "the rest" if self.is_against_the_rest else self.classes[0]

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
        names += self.groups
        trials = {"trials": self.trials} if response else {}
        return select_rows(Frame(data), names, filter(None, weights), self.levels, pooled, **trials)

    def groups_in(self, rows: CompleteRows) -> Groups:
        return groups_in(rows, self.groups)

    def informative(self, rows: CompleteRows) -> tuple[CompleteRows, tuple[Level, ...]]:
        """The rows of the groups that hold both responses, and the labels of the other groups."""
        if not self.groups:
            return rows, ()
        groups = self.groups_in(rows)
        roles = {"weights": (self.freq_weights, self.sampling_weights)}
        for role, names in (roles | {"clusters": (self.clusters, self.second_clusters)}).items():
            for name in filter(rows.columns.__contains__, names):
                groups.require_constant(rows.columns[str(name)], str(name), role)
        kept = groups.is_informative(self.observed(rows.columns))
        if not kept.any():
            raise InputError(
                f"{self.response.name!r} never varies within a group of {self.groups_name!r}, so "
                "there is nothing to compare. Give each alternative, or each case and control, a "
                "row."
            )
        if kept.all():
            return rows, ()
        labels = tuple(map(groups.label, np.flatnonzero(~kept).tolist()))
        warn(f"{self.account_of(len(labels))} They are: {listing(labels, 12)}")
        return rows.only(np.flatnonzero(kept[groups.codes])), labels

    def account_of(self, num_uninformative: int) -> str:
        return (
            f"Left out {num_uninformative:,} of the groups in {self.groups_name!r}, which carry "
            f"no information, as {self.response.name!r} never varies in them."
        )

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
        total = np.zeros((rows, len(self.classes) if self.has_outcomes else 1), dtype)
        for k, values in parts:
            total[:, k] += values
        return total if self.has_outcomes else total[:, 0]

    def frequencies(self, rows: CompleteRows) -> Float[np.ndarray, " n"]:
        """How many observations each row is. One row of a group stands for all of them."""
        copies = rows.weights(self.freq_weights)
        if self.groups:
            copies = copies * np.bincount(self.groups_in(rows).leaders, minlength=len(rows))
        return copies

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
        mean = np.average(weights, weights=self.frequencies(rows))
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

    def laid_out(self, rows: CompleteRows, arrays: Arrays | None = None) -> Arrays:
        """The rows' arrays, with any groups in the order that the array functions need."""
        X, y, weights, var_weights, offset = arrays = arrays or self.arrays(rows)
        if not self.groups or isinstance(X, Ragged):
            return arrays
        layout = self.groups_in(rows).layout(y)
        # A fit needs a column, so one of zeros stands for none.
        features: Any = layout.features(X if X.shape[1] else np.zeros((len(y), 1)))
        weights, var_weights = (self.per_observation(rows, w) for w in (weights, var_weights))
        offset = None if offset is None else offset[layout.rows]
        return Arrays(features, layout.marks(y), weights, var_weights, offset)

    def per_observation(self, rows: CompleteRows, values: np.ndarray | None) -> np.ndarray | None:
        """From weights or clusters for each row to those that go with `laid_out`."""
        if not self.groups or values is None:
            return values
        groups = self.groups_in(rows)
        return np.asarray(values[groups.leaders[groups.layout(self.observed(rows.columns)).groups]])

    def comparable(self, rows: CompleteRows, X: np.ndarray) -> np.ndarray:
        """The part of the design that can have an effect: in groups, how their rows differ."""
        return self.groups_in(rows).centred(X) if self.groups else X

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

    def has_amounts(self, arrays: Arrays) -> bool:
        """Whether a model of counts was given fractions."""
        return self.scheme.family.has_counts and not is_whole(arrays.y).all()

    def options(self, arrays: Arrays) -> dict[str, Any]:
        """This model's arguments to the array functions that take a ``model``."""
        return {
            "model": self.kind,
            "weights": arrays.weights,
            "offset": arrays.offset,
            "intercept": self.encoding.intercept,
            "num_classes": len(self.classes) if self.is_multiclass else None,
        }
