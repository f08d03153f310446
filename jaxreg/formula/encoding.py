"""How columns become a design matrix: learnt once from the training rows, and kept as data."""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from formulaic.transforms import ContrastsRegistry
from jaxtyping import Float, Inexact

from jaxreg.errors import InputError
from jaxreg.formula.columns import Categories, Columns, Level, Values, as_categories, recode
from jaxreg.formula.expressions import Call, Column, evaluate, learn, numbers
from jaxreg.formula.messages import listing, suggestion
from jaxreg.formula.syntax import Factor, Formula
from jaxreg.formula.transforms import TRANSFORMS, NoSlopeError, Numbers
from jaxreg.formula.vetting import refuse_twins, vet_factor

MAX_COLUMNS = 2_000
"""The most columns in a design matrix, which is dense."""
MAX_ENTRIES = 2_000_000_000
"""The most rows times columns."""
_BLOCK_ENTRIES = 1 << 15  # Rows are filled in blocks that stay in the cache.


@dataclass(frozen=True, eq=False)
class Part:
    """One factor's columns within a term."""

    factor: Factor
    names: tuple[str, ...]
    coding: Float[np.ndarray, "levels columns"] | None
    """A row for each level of a categorical factor."""


@dataclass(frozen=True, eq=False)
class Term:
    """A term's columns: for each product, all ways of multiplying one column from each part."""

    factors: tuple[str, ...]
    products: tuple[tuple[Part, ...], ...]

    @property
    def name(self) -> str:
        return ":".join(self.factors)

    @property
    def names(self) -> list[str]:
        return [
            ":".join(reversed(names))
            for parts in self.products
            for names in itertools.product(*(part.names for part in reversed(parts)))
        ]


@dataclass(frozen=True, eq=False)
class Encoding:
    """The right-hand side of a formula, with its levels and the state of its transforms."""

    factors: tuple[Factor, ...]
    terms: tuple[Term, ...]
    intercept: bool

    @property
    def names(self) -> list[str]:
        """The columns of the design matrix, which has none for the intercept."""
        return [name for term in self.terms for name in term.names]

    @property
    def term_of_column(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.terms)), [len(term.names) for term in self.terms])

    def matrix(self, columns: Columns, rows: int) -> Inexact[np.ndarray, "n p"]:
        """The design matrix of complete rows."""
        values = {factor.name: _values(factor, columns) for factor in self.factors}
        shape = (rows, len(self.names))
        if rows * shape[1] > MAX_ENTRIES:
            raise InputError(
                f"A design matrix of {rows:,} rows by {shape[1]:,} columns is over the limit of "
                f"{MAX_ENTRIES:,} entries. Use fewer rows or levels."
            )
        # Column-major, which is quicker to fill a term at a time.
        X = np.zeros(shape, np.result_type(float, *{v.dtype for v in values.values()}), "F")
        step = max(256, _BLOCK_ENTRIES // max(1, shape[1]))
        for start in range(0, rows, step):
            block, first = slice(start, min(start + step, rows)), 0
            for parts in (parts for term in self.terms for parts in term.products):
                blocks = [_part_columns(part, values[part.factor.name][block]) for part in parts]
                product = functools.reduce(_row_products, blocks)
                X[block, first : first + product.shape[1]] = product
                first += product.shape[1]
        return X


def _values(factor: Factor, columns: Columns) -> Numbers:
    """Codes of a categorical factor; one or more columns of a numeric one."""
    if factor.levels is None:
        values = numbers(factor.expression, columns, factor.name)
        return values[:, None] if values.ndim == 1 else values
    labels = evaluate(factor.expression, columns, factor.name)
    if isinstance(labels, np.ndarray) and np.iscomplexobj(labels):
        raise NoSlopeError(f"{factor.name}, which jumps")
    return recode(labels, factor.levels, subject(factor)).codes


def _part_columns(part: Part, values: Numbers) -> Numbers:
    if part.coding is not None:
        return np.asarray(part.coding.take(values, axis=0))
    # A basis that spans the intercept loses its first column.
    return np.asarray(values[:, -len(part.names) :])


def _row_products(first: Numbers, second: Numbers) -> Numbers:
    return np.asarray(second[:, :, None] * first[:, None, :]).reshape(len(first), -1)


def subject(factor: Factor) -> str:
    """What to call a factor: ``g`` for both ``g`` and ``C(g)``."""
    return factor.expression.name if isinstance(factor.expression, Column) else factor.name


def learn_levels(factor: Factor, values: Values, reference: Level | None) -> Factor:
    """Fix a categorical factor's levels, and its reference level if it has one."""
    name = subject(factor)
    found = as_categories(values if factor.levels is None else recode(values, factor.levels, name))
    if len(found.levels) > MAX_COLUMNS:
        raise InputError(
            f"{name!r} has {len(found.levels):,} levels ({listing(found.levels, 3)}), over the "
            f"limit of {MAX_COLUMNS:,}. Leave it out or group its values."
        )
    if factor.levels is None:
        refuse_twins(found, name)
    if len(found.levels) < 2:
        raise InputError(
            f"{name!r} is {found.levels[0]!r} in every row that is used, so there is nothing to "
            "compare. Leave it out of the formula, or add rows with another value."
        )
    contrast = factor.contrast or "treatment"
    chosen = [level for level in (reference, factor.reference) if level is not None]
    if chosen and contrast != "treatment":
        raise InputError(f"{factor.name} has no reference level: only treatment coding has one.")
    if chosen and chosen[0] not in found.levels:
        advice = suggestion(chosen[0], found.levels)
        raise InputError(f"The reference {chosen[0]!r} is not a level of {name!r}. {advice}")
    base = found.levels[found.levels.index(chosen[0]) if chosen else 0]
    return replace(factor, contrast=contrast, levels=found.levels, reference=base)


def learn_encoding(
    formula: Formula, columns: Columns, counts: Numbers, reference: Mapping[str, Level]
) -> Encoding:
    factors = {f.name: _learn_factor(f, columns, counts, reference) for f in formula.factors}
    terms = [tuple(factor.name for factor in term) for term in formula.terms]
    return _encode(factors, terms, formula.intercept, columns)


def with_terms(encoding: Encoding, chosen: Iterable[int], columns: Columns) -> Encoding:
    """The encoding of a formula that has only these terms, on the same rows."""
    terms = [encoding.terms[k].factors for k in sorted(chosen)]
    factors = {f.name: f for f in encoding.factors if any(f.name in term for term in terms)}
    return _encode(factors, terms, encoding.intercept, columns)


def _encode(
    factors: dict[str, Factor], listed: list[tuple[str, ...]], intercept: bool, columns: Columns
) -> Encoding:
    part = functools.cache(lambda name, reduced: _part(factors[name], reduced, columns))
    widths = {name: len(f.levels or part(name, False).names) for name, f in factors.items()}
    spanning = {name for name, factor in factors.items() if _spans_intercept(factor)}
    spanned: set[frozenset[str]] = {frozenset()} if intercept else set()
    terms, width = [], 0
    for names in listed:
        # The design spans each cell of a term, so this bound needs no expansion.
        _require_few_columns(math.prod(widths[name] for name in names) - intercept, names)
        products = _full_rank_products(names, spanning, spanned)
        terms.append(Term(names, tuple(tuple(itertools.starmap(part, p)) for p in products)))
        width += sum(math.prod(len(p.names) for p in parts) for parts in terms[-1].products)
        _require_few_columns(width, names)
    return Encoding(tuple(factors.values()), tuple(terms), intercept)


def _learn_factor(
    factor: Factor, columns: Columns, counts: Numbers, reference: Mapping[str, Level]
) -> Factor:
    factor = replace(factor, expression=learn(factor.expression, columns, counts, factor.name))
    if factor.contrast is None:
        values = columns[subject(factor)] if isinstance(factor.expression, Column) else None
        if not isinstance(values, Categories) or values.is_boolean:
            return factor
        vet_factor(values, factor.name)
    values = evaluate(factor.expression, columns, factor.name)
    return learn_levels(factor, values, reference.get(subject(factor)))


def _spans_intercept(factor: Factor) -> bool:
    call = factor.expression
    transform = TRANSFORMS.get(call.function) if isinstance(call, Call) else None
    return factor.levels is not None or (transform is not None and transform.spans_intercept)


def _part(factor: Factor, reduced: bool, columns: Columns) -> Part:
    if factor.levels is not None:
        return _categorical_part(factor, factor.levels, reduced)
    first_row = {name: values[:1] for name, values in columns.items()}
    shape = numbers(factor.expression, first_row, factor.name).shape
    if len(shape) == 1:
        return Part(factor, (factor.name,), None)
    return Part(factor, tuple(f"{factor.name}[{k + 1}]" for k in range(reduced, shape[1])), None)


def _categorical_part(factor: Factor, levels: Sequence[Level], reduced: bool) -> Part:
    # By far the commonest, and formulaic would build a data frame for it.
    if factor.contrast == "treatment":
        kept = [k for k, level in enumerate(levels) if not (reduced and level == factor.reference)]
        names = tuple(f"{factor.name}[{'T.' * reduced}{levels[k]}]" for k in kept)
        return Part(factor, names, np.eye(len(levels)).take(kept, axis=1))
    contrast = getattr(ContrastsRegistry, str(factor.contrast))()
    coding = contrast.get_coding_matrix(list(levels), reduced_rank=reduced)
    template = contrast.get_factor_format(levels, reduced_rank=reduced)
    fields = contrast.get_coding_column_names(list(levels), reduced_rank=reduced)
    names = tuple(template.format(name=factor.name, field=field) for field in fields)
    return Part(factor, names, np.array(coding.to_numpy(), dtype=float, order="C"))


def _full_rank_products(
    term: Sequence[str], spanning: set[str], spanned: set[frozenset[str]]
) -> list[list[tuple[str, bool]]]:
    """A term's products: which factors they hold, and whether each gives up a column.

    A factor that spans the intercept is the intercept plus its reduced columns, so a term is a sum
    of pieces, one for each subset of such factors. Those not yet ``spanned`` are added to it, and
    merged again where they can be. This gives formulaic's columns, without its cubic cost.
    """
    choices = [[(name,), ()] if name in spanning else [(name,)] for name in term]
    pieces = [frozenset(itertools.chain(*choice)) for choice in itertools.product(*choices)]
    # Each product is its factors and the reduced among them, with its place in the order.
    products: dict[tuple[frozenset[str], frozenset[str]], int] = {}
    for place, piece in enumerate(sorted((p for p in pieces if p not in spanned), key=len)):
        reduced = piece & spanning
        while partners := [
            key for name in reduced if (key := (piece - {name}, reduced - {name})) in products
        ]:
            first = min(partners, key=products.__getitem__)
            del products[first]
            reduced = first[1]
        products[piece, reduced] = place
    spanned.update(pieces)
    return [[(n, n in reduced) for n in term if n in piece] for piece, reduced in products]


def _require_few_columns(width: int, term: Sequence[str]) -> None:
    if width > MAX_COLUMNS:
        raise InputError(
            f"With {listing([':'.join(term)])}, the formula makes at least {width:,} columns, over "
            f"the limit of {MAX_COLUMNS:,}. Drop terms or group levels."
        )
