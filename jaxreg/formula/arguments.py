"""From a call's formula, frame and options to a specification and its training rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from jaxreg.errors import InputError
from jaxreg.formula import absent
from jaxreg.formula.columns import Categories, Level, as_categories, as_level
from jaxreg.formula.encoding import learn_encoding, learn_levels, subject
from jaxreg.formula.expressions import evaluate, learn, numbers, read_counts
from jaxreg.formula.frames import DataFrame, Frame
from jaxreg.formula.messages import listing, suggestion
from jaxreg.formula.rows import CompleteRows, account_for, select_rows
from jaxreg.formula.schemes import Cumulative, Kind, WithinGroups, scheme_named
from jaxreg.formula.specification import Specification
from jaxreg.formula.syntax import Factor, Formula, columns_in, parse_formula, parse_offset
from jaxreg.formula.vetting import require_event, require_order, vet_groups, vet_labels

_MORE_CLASSES = "Only the logit link takes more. For ordered classes, use formula.ordinal."

type Offset = str | Mapping[Level, str] | None
type Clusters = str | Sequence[str] | None
type Reference = Level | Mapping[str, Level] | None


def specify(
    text: str,
    data: DataFrame,
    kind: Kind,
    offset: Offset,
    reference: Reference,
    **roles: Clusters,
) -> tuple[Specification, CompleteRows]:
    """``roles`` names the weights and clusters. Two classes make any scheme ``"logistic"``."""
    if not isinstance(text, str):
        raise InputError("The formula comes first, as text such as 'y ~ x'; then the frame.")
    frame, scheme = Frame(data), scheme_named(kind)
    groups = _groups(roles.pop("groups", None), frame)
    if isinstance(scheme, WithinGroups) and not groups:
        raise InputError(
            "A conditional model needs groups, the column that names each row's choice, matched "
            "set or person. Give it as an option, such as groups='stratum', and not in the formula."
        )
    roles |= _clusterings(roles.get("clusters"))
    named = {role: frame.resolve(_text(role, n)) for role, n in roles.items() if n is not None}
    reserved = [*named.values(), *groups]
    given = offset if isinstance(offset, Mapping) else {} if offset is None else {None: offset}
    offsets = [(k, parse_offset(_text("offset", code), frame)) for k, code in given.items()]
    formula = parse_formula(text, frame, [*reserved, *columns_in([f for _, f in offsets])])
    # Cut points and groups take the intercept's place, with or without "0 +".
    formula = replace(formula, intercept=True) if scheme.family.is_grouped else formula
    offsets += [(None, factor) for factor in formula.offsets]
    predictors = columns_in([*formula.factors, *(factor for _, factor in offsets)])
    weights = [name for role, name in named.items() if role.endswith("weights")]
    if formula.effects and kind != "linear":
        raise InputError(f"Cannot read the formula {text!r}. {absent.EFFECTS}")
    absorbed = [factor for term in formula.effects for factor in term]
    names = [*columns_in(formula.responses), *predictors, *columns_in(absorbed), *reserved]
    rows = select_rows(frame, names, weights, pooled=True)
    account_for(rows)
    rows = _with_trials(formula, kind, rows) if formula.failures else rows
    clusters = [name for role, name in named.items() if role.endswith("clusters")]
    rows = _training_rows(rows, [*clusters, *groups], absorbed)
    counts = rows.weights(named.get("freq_weights"))

    references = _references(reference, formula.response)
    if formula.failures:
        response = _grouped(formula.response, formula.failures, references)
    else:
        response = _learn_response(formula.response, kind, rows, counts, references)
    encoding = learn_encoding(formula, rows.columns, counts, references)
    factors = [subject(factor) for factor in (response, *encoding.factors) if factor.levels]
    if strays := [name for name in references if name not in factors]:
        raise InputError(
            f"reference names {strays[0]!r}, which is not a factor of the model. Give a mapping "
            "such as {'gender': 'male'}, and mark a numeric column as a factor with C(). "
            + (suggestion(strays[0], factors) if factors else "")
        )
    classes = response.levels or ()
    if len(classes) > 2 and not scheme.is_multiclass:
        raise InputError(
            f"A {kind} model needs two classes, but {response.name!r} has {listing(classes)}. "
            + ("Mark each chosen row, or case, with 1." if groups else _MORE_CLASSES)
        )
    has_logits = scheme.is_multiclass and not scheme.family.is_grouped
    specification = Specification(
        " ".join(text.split()),
        "logistic" if len(classes) == 2 and has_logits else kind,
        response,
        # Factors are coded as beside an intercept, which the effects take over.
        replace(encoding, intercept=False) if absorbed or groups else encoding,
        tuple(
            (_offset_class(k, classes if has_logits else ()), _learn_numbers(f, rows, counts))
            for k, f in offsets
        ),
        {name: getattr(rows.columns[name], "levels", None) for name in predictors},
        freq_weights=named.get("freq_weights"),
        var_weights=named.get("var_weights"),
        clusters=named.get("clusters"),
        sampling_weights=named.get("sampling_weights"),
        failures=formula.failures,
        second_clusters=named.get("second_clusters"),
        effects=tuple(dict.fromkeys(tuple(columns_in(term)) for term in formula.effects)),
        groups=groups,
        ignores_order=has_logits
        and len(classes) > 2
        and getattr(rows.columns.get(response.name), "ordered", False),
    )
    rows, labels = specification.informative(rows)
    return replace(specification, uninformative=labels, num_uninformative=len(labels)), rows


def either(frame: DataFrame, data: DataFrame) -> DataFrame:
    if (frame is None) == (data is None):
        raise InputError("Give one data frame: after the formula, or as data=.")
    return data if frame is None else frame


def _groups(groups: Clusters, frame: Frame) -> tuple[str, ...]:
    if groups is None:
        return ()
    is_listed = isinstance(groups, list | tuple) and len(groups) < len(frame)
    return tuple(frame.resolve(_text("groups", g)) for g in (groups if is_listed else [groups]))


def _clusterings(clusters: Clusters) -> dict[str, Clusters]:
    if not isinstance(clusters, list | tuple):
        return {}
    if len(clusters) not in (1, 2):
        raise InputError(
            f"clusters must name a column, or list two, but has {len(clusters):,} items. Keep each "
            "row's cluster in the frame."
        )
    return dict(zip(("clusters", "second_clusters"), clusters, strict=False))


def _text(option: str, value: object) -> str:
    if not isinstance(value, str):
        raise InputError(
            f"{option} must name a column, but its type is {type(value).__name__}. Add the values "
            "to the frame, so that they stay with their rows."
        )
    return value


def _with_trials(formula: Formula, kind: Kind, rows: CompleteRows) -> CompleteRows:
    """The groups that have any trials. The others count nowhere, as rows of zero weight do."""
    if not _is_classifier(kind) or scheme_named(kind).family.is_grouped:
        raise InputError(
            f"This {kind} model has one response. cbind(successes, failures) is for "
            "logistic models."
        )
    trials = np.zeros(len(rows))
    for factor in formula.responses:
        if _learn_numbers(factor, rows, np.ones(len(rows))) != factor:
            raise InputError(f"{factor.name} is not a count, which cbind needs.")
        trials += (tally := read_counts(factor.expression, rows.columns, factor.name))
        if not tally.any():
            raise InputError(f"{factor.name!r} is 0 in every row, so there is only one class.")
    return rows.only(np.flatnonzero(trials))


def _grouped(successes: Factor, failures: Factor, references: Mapping[str, Level]) -> Factor:
    """The response of groups, whose two classes are named after their counts."""
    if subject(successes) in references or successes.name == failures.name:
        raise InputError(
            "cbind takes two different counts, and the second is the reference. To reverse the "
            "odds, exchange them."
        )
    name = f"cbind({successes.name}, {failures.name})"
    return replace(successes, name=name, levels=(failures.name, successes.name))


def _is_classifier(kind: Kind) -> bool:
    return bool(scheme_named(kind).num_classes)


def _training_rows(rows: CompleteRows, clusters: list[str], absorbed: list[Factor]) -> CompleteRows:
    columns = {
        name: as_categories(values) if isinstance(values, Categories) else values
        for name, values in rows.columns.items()
    }
    unmarked = [factor.name for factor in absorbed if factor.contrast is None]
    for name in dict.fromkeys([*clusters, *unmarked]):
        cure = "number the clusters" if name in clusters else f"write C({name})"
        if isinstance(labels := columns[name], Categories):
            vet_groups(labels, name, cure)
        elif name in unmarked and labels.dtype.kind == "f" and (labels % 1).any():
            raise InputError(
                f"{name!r} comes after |, so it should name groups, but it holds fractions. If "
                f"each value is meant as a group, write C({name}). {absent.INSTRUMENTS}"
            )
    return replace(rows, columns=columns)


def _references(reference: Reference, response: Factor) -> dict[str, Level]:
    if reference is None:
        return {}
    levels = reference if isinstance(reference, Mapping) else {subject(response): reference}
    return {name: as_level(level) for name, level in levels.items()}


def _learn_numbers(factor: Factor, rows: CompleteRows, counts: np.ndarray) -> Factor:
    factor = replace(factor, expression=learn(factor.expression, rows.columns, counts, factor.name))
    if factor.contrast or numbers(factor.expression, rows.columns, factor.name).ndim > 1:
        raise InputError(f"{factor.name} must be one column of numbers, as a response or offset.")
    return factor


def _learn_response(
    response: Factor,
    kind: Kind,
    rows: CompleteRows,
    counts: np.ndarray,
    references: Mapping[str, Level],
) -> Factor:
    if not _is_classifier(kind):
        return _learn_numbers(response, rows, counts)
    expression = learn(response.expression, rows.columns, counts, response.name)
    labels = as_categories(evaluate(expression, rows.columns, response.name))
    if response.contrast is None:
        vet_labels(labels, response.name)
    reference = references.get(subject(response))
    if isinstance(scheme_named(kind), Cumulative):
        if reference is not None or response.reference is not None:
            raise InputError("An ordered response has no reference: its classes keep their order.")
        if response.levels is None:
            require_order(labels, subject(response))
    is_stated = any(x is not None for x in (reference, response.reference, response.levels))
    if isinstance(scheme_named(kind), WithinGroups) and not is_stated:
        require_event(labels, subject(response))
    learnt = learn_levels(replace(response, expression=expression), labels, reference)
    return replace(learnt, levels=learnt.levels_from_reference)


def _offset_class(label: Level | None, classes: tuple[Level, ...]) -> int:
    if (label is None) != (len(classes) <= 2):
        raise InputError(
            "With three or more unordered classes, offset maps classes to their own offsets, as in "
            "{'car': 'log(cost)'}. Otherwise it is one column or expression."
        )
    if label is not None and label not in classes:
        raise InputError(f"offset names {label!r}, but the classes are {listing(classes, 30)}.")
    return 0 if label is None else classes.index(label)
