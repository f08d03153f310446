"""Expanding a formula's operators into terms, as R does.

The operators act on sets of terms, so arithmetic written with them would vanish: in R, ``x*x``
and ``(x - u)**2`` are both ``x``. Whatever would vanish is refused.
"""

import itertools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import Token

from jaxreg.errors import InputError

MAX_PRODUCTS = 100_000
"""The most products that one crossing may take."""

type Terms = dict[frozenset[str], tuple[str, ...]]
"""The codes of each term's factors, as a set and in the order written."""

_PARSER = DefaultFormulaParser(feature_flags=DefaultFormulaParser.FeatureFlags.TWOSIDED)
# As in R, %in% binds between * and :.
_PARSER.operator_resolver.operator_table["in"][0].precedence = 250


@dataclass(frozen=True)
class Expansion:
    """What the operators need to know about the frame."""

    dot: Collection[str]
    """The factors that ``.`` stands for."""
    reserved: Collection[str]
    """Those that it leaves out, which may be subtracted all the same."""
    is_categorical: Callable[[str], bool]
    spell: Callable[[str], str]

    def read(self, code: str) -> tuple[str, list[tuple[str, ...]], bool]:
        """The response, the terms from lowest order to highest, and if there is an intercept."""
        tokens = _PARSER.get_tokens_from_formula(code, context={})
        tree: Any = _PARSER.get_ast_from_tokens(tokens, context={})
        if _symbol(tree) != "~":
            raise InputError("A formula has one ~, outside all parentheses.")
        response, predictors = tree.args
        if not isinstance(response, Token):
            raise InputError("A formula has one response. For arithmetic on it, write I(a - b).")
        terms = self._sum(predictors, outermost=True)
        intercept = terms.pop(frozenset(), None) is not None
        return response.token, sorted(terms.values(), key=len), intercept

    def _sum(self, node: Any, outermost: bool = False) -> Terms:
        summands = []
        while _symbol(node) in ("+", "-") and len(node.args) == 2:
            summands.append((_symbol(node), node.args[1]))
            node = node.args[0]  # A loop, as a sum of a thousand columns is as deep.
        terms: Terms = {}
        has_dot = False
        for sign, summand in [("+", node), *reversed(summands)]:
            is_intercept = outermost and isinstance(summand, Token) and summand.token == "1"
            new: Terms = {frozenset(): ()} if is_intercept else self._terms(summand)
            has_dot = has_dot or _has_dot(summand)
            if sign == "+":
                terms.update({key: term for key, term in new.items() if key not in terms})
                continue
            known = {*_factors(terms), *(self.reserved if has_dot else ())}
            if terms.keys().isdisjoint(new) and (absent := _factors(new, without=known)):
                name = self.spell(absent[0])
                raise InputError(
                    f"In a formula, - removes terms, but there is no {name!r} before it to remove. "
                    f"For a difference, write I(a - {name})."
                )
            terms = {key: term for key, term in terms.items() if key not in new}
        return terms

    def _terms(self, node: Any) -> Terms:
        symbol = _symbol(node)
        if isinstance(node, Token) and node.kind is not Token.Kind.VALUE:
            return _distinct([(node.token,)])
        if symbol == ".":
            return _distinct((code,) for code in self.dot)
        if symbol == "+" and len(node.args) == 1:
            return self._terms(node.args[0])
        if not symbol or len(node.args) == 1:
            raise InputError(
                "In a formula, the only numbers are 0 and 1, which set the intercept and go "
                "outside parentheses, and a term has no sign. Arithmetic goes inside I(), as in "
                "I((x - 5)**2)."
            )
        if symbol in ("+", "-"):
            return self._sum(node)
        return self._power(*node.args) if symbol == "**" else self._product(node)

    def _product(self, node: Any) -> Terms:
        left, right = map(self._terms, node.args)
        if not _has_dot(node):
            for code in _factors(left):
                if any(code in key for key in right) and not self.is_categorical(code):
                    raise self._only_itself(code)
        match _symbol(node):
            case "*":
                return _distinct([*left.values(), *right.values(), *_cross(left, right).values()])
            case "/":
                nested = _cross(_distinct([_factors(left)]), right) if left else {}
                return _distinct([*left.values(), *nested.values()])
            case "in":
                return _cross(left, _distinct([_factors(right)])) if right else {}
        return _cross(left, right)

    def _power(self, node: Any, exponent: Any) -> Terms:
        terms = base = self._terms(node)
        if not isinstance(exponent, Token) or not exponent.token.isdecimal():
            raise InputError(
                "In a formula, ** and ^ cross terms, and take a whole number from 1 up. For "
                "arithmetic, write I(), as in I(x**0.5)."
            )
        order = int(exponent.token)
        for _ in range(min(order, len(base)) - 1):
            terms = _cross(terms, base)
        if order > 1 and base and len(terms) == len(base) and not _has_dot(node):
            raise self._only_itself(" * ".join(_factors(base)))
        return terms

    def _only_itself(self, code: str) -> InputError:
        name = self.spell(code)
        base = f"({name})" if " " in name else name
        return InputError(
            f"In a formula, operators cross terms, and {name!r} crossed with itself is only "
            f"itself. Write I({base}**2) for its square, or leave out the repeat."
        )


def _symbol(node: Any) -> str:
    return "" if isinstance(node, Token) else str(node.operator.symbol)


def _has_dot(node: Any) -> bool:
    pending = [node]
    while pending and _symbol(pending[-1]) != ".":
        pending.extend(getattr(pending.pop(), "args", ()))
    return bool(pending)


def _factors(terms: Terms, without: Collection[str] = ()) -> list[str]:
    return [code for code in dict.fromkeys(itertools.chain(*terms.values())) if code not in without]


def _distinct(products: Iterable[Iterable[str]]) -> Terms:
    terms: Terms = {}
    for product in products:
        terms.setdefault(frozenset(product), tuple(dict.fromkeys(product)))
    return terms


def _cross(left: Terms, right: Terms) -> Terms:
    if len(left) * len(right) > MAX_PRODUCTS:
        raise InputError(
            f"The formula expands to over {MAX_PRODUCTS:,} products. Cross fewer terms."
        )
    return _distinct(a + b for a in left.values() for b in right.values())
