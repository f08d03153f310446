"""A formula's expressions and terms as records. They name only the listed functions."""

import math
from collections.abc import Collection, Mapping

from jaxreg.formula.columns import Level
from jaxreg.formula.encoding import MAX_COLUMNS, Encoding, Part, Term
from jaxreg.formula.expressions import Call, Column, Expression, columns_of
from jaxreg.formula.syntax import CONTRASTS, Factor
from jaxreg.formula.transforms import MAX_BASIS, SMOOTH, STEPS, State
from jaxreg.saving.records import Document, Record

_TRANSFORMS = ("center", "scale", "poly", "bs", "cr", "cc")
_ARITY = {name: arity for name, (arity, _) in (SMOOTH | STEPS).items()}
_ARITY |= dict.fromkeys(_TRANSFORMS, 1)


def write_encoding(encoding: Encoding) -> Document:
    def write_part(part: Part) -> Document:
        return {"factor": part.factor.name, "columns": part.names, "coding": part.coding}

    def write_term(term: Term) -> Document:
        products = [[write_part(part) for part in parts] for parts in term.products]
        return {"factors": term.factors, "products": products}

    return {
        "factors": [write_factor(factor) for factor in encoding.factors],
        "terms": [write_term(term) for term in encoding.terms],
    }


def read_encoding(record: Record, variables: Collection[str], p: int, intercept: bool) -> Encoding:
    """An encoding that makes ``p`` columns from these variables."""
    factors = {f.name: f for f in (read_factor(r, variables) for r in record["factors"].items())}
    terms = tuple(_read_term(term, factors) for term in record["terms"].items())
    products = (parts for term in terms for parts in term.products)
    width = sum(math.prod(len(part.names) for part in parts) for parts in products)
    if width != p or width > MAX_COLUMNS:
        record["terms"].refuse(f"make {width} columns, for a fit with {p} of at most {MAX_COLUMNS}")
    return Encoding(factors=tuple(factors.values()), terms=terms, intercept=intercept)


def _read_term(record: Record, factors: Mapping[str, Factor]) -> Term:
    return Term(
        factors=tuple(name.one_of(factors) for name in record["factors"].items(1)),
        products=tuple(
            tuple(_read_part(part, factors) for part in product.items(1))
            for product in record["products"].items()
        ),
    )


def _read_part(record: Record, factors: Mapping[str, Factor]) -> Part:
    factor = factors[record["factor"].one_of(factors)]
    width = _width(factor.expression) if factor.levels is None else len(factor.levels)
    # A factor that spans the intercept may give up a column.
    names = tuple(name.text() for name in record["columns"].items(max(1, width - 1), width))
    coding = record["coding"].array("float", (width, len(names))) if factor.levels else None
    return Part(factor=factor, names=names, coding=coding)


def write_factor(factor: Factor) -> Document:
    return {
        "name": factor.name,
        "expression": _write_expression(factor.expression),
        "levels": factor.levels,
        "contrast": factor.contrast,
        "reference": factor.reference,
    }


def read_factor(record: Record, variables: Collection[str] | None = None) -> Factor:
    """A factor, which may use only the ``variables`` if they are given."""
    expression = _read_expression(record["expression"])
    used = columns_of(expression)
    if not used or (variables is not None and not all(name in variables for name in used)):
        record["expression"].refuse("must use some of the model's variables, and no others")
    return Factor(
        name=record["name"].text(),
        expression=expression,
        levels=record["levels"].optional(read_levels),
        contrast=record["contrast"].optional(Record.one_of, CONTRASTS),
        reference=record["reference"].optional(Record.label),
    )


def read_levels(record: Record) -> tuple[Level, ...]:
    levels = tuple(level.label() for level in record.items(1))
    if len(set(levels)) < len(levels):
        record.refuse("repeats a level")
    return levels


def _write_expression(expression: Expression) -> Document:
    if isinstance(expression, Column):
        return {"column": expression.name}
    if not isinstance(expression, Call):
        return {"constant": expression}
    arguments = [_write_expression(argument) for argument in expression.arguments]
    return {"function": expression.function, "arguments": arguments, **expression.options}


def _read_expression(record: Record) -> Expression:
    if record.has("column"):
        return Column(record["column"].text())
    if record.has("constant"):
        constant = record["constant"].label()
        if not isinstance(constant, str):
            record["constant"].number()  # A whole number must fit in a float.
        return constant
    function = record["function"].one_of(_ARITY)
    arguments = record["arguments"].items(_ARITY[function], _ARITY[function])
    state = _read_state(record, function) if function in _TRANSFORMS else {}
    return Call(function, tuple(map(_read_expression, arguments)), state)


def _read_state(record: Record, function: str) -> State:
    """What a transform learnt, and nothing else, as it becomes the arguments of a call."""

    def numbers(key: str, least: int, most: int) -> list[float]:
        return [number.number() for number in record[key].items(least, most)]

    if function in ("center", "scale"):
        return {"mean": record["mean"].number(), "spread": record["spread"].number()}
    state: State = {}
    if function != "poly":
        state["knots"] = knots = numbers("knots", 2, MAX_BASIS + 2)
        if not all(map(math.isfinite, knots)) or knots != sorted(set(knots)):
            record["knots"].refuse("must be finite and rising")
    if function in ("poly", "bs"):
        state["degree"] = degree = record["degree"].whole(1, MAX_BASIS)
    if function == "poly" and record.has("centres"):
        state["centres"] = numbers("centres", degree, degree)
        state["norms"] = numbers("norms", degree + 1, degree + 1)
    return state


def _width(expression: Expression) -> int:
    """How many columns a numeric expression makes."""
    if not isinstance(expression, Call):
        return 1
    degree, knots = expression.options.get("degree", 0), len(expression.options.get("knots", ()))
    widths = {"poly": degree, "bs": knots - 2 + degree, "cr": knots, "cc": knots - 1}
    return int(widths.get(expression.function, 1))
