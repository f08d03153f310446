"""From the text of a formula to plain data. No part of the text is run as Python.

formulaic parses the operators. It sees only placeholders for column names, which may hold
anything, and each factor that it finds is read into an expression from a fixed grammar.
"""

import ast
import contextlib
import functools
import inspect
import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from formulaic.errors import FormulaicError

from jaxreg.errors import InputError
from jaxreg.formula import absent
from jaxreg.formula.columns import Categories, Level
from jaxreg.formula.expressions import Call, Column, Expression, columns_of
from jaxreg.formula.frames import Frame
from jaxreg.formula.layout import is_filler, refuse_saved_index
from jaxreg.formula.messages import suggestion
from jaxreg.formula.operators import Expansion
from jaxreg.formula.transforms import SMOOTH, STEPS, TRANSFORMS

CONTRASTS = ("treatment", "sum", "helmert", "diff", "poly")

_STRING = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_WORD = r"""[^\s~+\-*/:^()\[\]{},=<>!&|%'"`]"""
_CONTRAST = "|".join(name.title() for name in CONTRASTS)
_PIECE = re.compile(
    rf"""`(?P<quoted>[^`]*)`|Q\((?P<q>'[^']+'|"[^"]+")\)|(?P<caret>\^)|{_STRING}|%in%"""
    r"|(?P<special>%[-+*/:^~|&<>=!\s]*%)"
    rf"|(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|\.|True|False|None|np\.pi|contr\.\w+)(?!{_WORD})"
    rf"|(?<=,)\s*(?:{_CONTRAST})(?=\s*[,)])|{_WORD}++(?=\(|\s*=(?!=))|(?P<bare>{_WORD}+)"
)
_OPERATORS: dict[type, str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"},
    **{ast.FloorDiv: "//", ast.Mod: "%", ast.BitAnd: "&", ast.BitOr: "|"},
    **{ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="},
}


@dataclass(frozen=True)
class Factor:
    """What a formula's operators combine: a column or an expression, perhaps inside ``C()``."""

    name: str
    expression: Expression
    contrast: str | None = None
    """How it is coded, if it is categorical."""
    levels: tuple[Level, ...] | None = None
    reference: Level | None = None

    @property
    def levels_from_reference(self) -> tuple[Level, ...]:
        """The levels, with the reference moved to the front."""
        return tuple(sorted(self.levels or (), key=lambda level: level != self.reference))


def columns_in(factors: Iterable[Factor]) -> list[str]:
    return list(dict.fromkeys(name for f in factors for name in columns_of(f.expression)))


@dataclass(frozen=True)
class Formula:
    response: Factor
    terms: tuple[tuple[Factor, ...], ...]
    intercept: bool
    offsets: tuple[Factor, ...]
    failures: Factor | None
    """The second column of a ``cbind()`` response, whose first is then ``response``."""
    effects: tuple[tuple[Factor, ...], ...] = ()
    """The terms after ``|``, whose factors are columns."""

    @property
    def responses(self) -> list[Factor]:
        return [self.response, *([self.failures] if self.failures else [])]

    @property
    def factors(self) -> list[Factor]:
        return list({factor.name: factor for term in self.terms for factor in term}.values())


def parse_formula(text: str, frame: Frame, reserved: Collection[str] = ()) -> Formula:
    """Read a formula. Its ``.`` stands for every column but the response and the reserved."""
    reader = _Reader(text, frame)
    written = set(reader.names.values())
    effects = reader.effects()
    absorbed = columns_in(factor for term in effects for factor in term)
    response, terms, intercept = reader.expand([*reserved, *absorbed])
    read = functools.cache(reader.factor)
    offsets = [term for term in terms if any(code.startswith("offset(") for code in term)]
    if any(len(term) > 1 for term in offsets):
        raise InputError("An offset has no coefficient, so it cannot be part of an interaction.")
    first, failures = reader.response(response)
    formula = Formula(
        first,
        tuple(tuple(map(read, term)) for term in terms if term not in offsets),
        intercept or bool(effects),
        tuple(reader.factor(code.removeprefix("offset(")[:-1]) for (code,) in offsets),
        failures,
        effects,
    )
    for own in formula.responses:
        if own.expression in [*(f.expression for f in formula.factors), *map(Column, absorbed)]:
            raise InputError(f"The response {own.name!r} is also a predictor.")
    for name in columns_in(formula.factors):
        if name not in written:
            refuse_saved_index(frame, name)
    if not formula.terms and not formula.intercept:
        raise InputError(f"The formula {text!r} leaves nothing to estimate.")
    return formula


def parse_offset(text: str, frame: Frame) -> Factor:
    """Read a column's name, or an expression such as ``log(exposure)``."""
    reader = _Reader(f"`{text}`" if text in frame.names else text, frame)
    return reader.factor(reader.code.strip())


class _Reader:
    """Holds the text with placeholders for its column names, and reads parts of it."""

    def __init__(self, text: str, frame: Frame) -> None:
        self.text, self.frame = text, frame
        self.names: dict[str, str] = {}
        self.code = _PIECE.sub(self._substitute, text)

    def _substitute(self, piece: re.Match[str]) -> str:
        name = piece["bare"] or (piece["q"] or "")[1:-1] or piece["quoted"]
        if name is not None:
            if piece["bare"] and "\uff5e" in name:
                raise InputError("The formula has a full-width tilde. Type its operators in ASCII.")
            return f" {self._placeholder(self.frame.resolve(name))} "
        if piece["special"]:
            raise InputError(
                f"{piece[0]} is not an operator of formulas. Arithmetic goes inside I(), with // "
                "for R's %/%, % for its %% and * for a product."
            )
        return "**" if piece["caret"] else piece[0]

    def _placeholder(self, name: str) -> str:
        placeholder = f"v{self.frame.names.index(name)}_"
        self.names[placeholder] = name
        return placeholder

    def _restore(self, code: str) -> str:
        def spell(piece: re.Match[str]) -> str:
            name = self.names.get(piece[0])
            return piece[0] if name is None else name if name.isidentifier() else f"`{name}`"

        return self.names[code] if code in self.names else re.sub(rf"{_STRING}|\w+", spell, code)

    def effects(self) -> tuple[tuple[Factor, ...], ...]:
        """Take the part after ``|`` off the code, and read its terms."""
        if (bar := _find_bar(self.code, self.text)) is None:
            return ()
        self.code, part = self.code[:bar], re.sub(r"\s", "", self.code[bar + 1 :])
        terms = [re.split(r":|\*\*", term) for term in part.split("+")]
        if not all(re.fullmatch(r"v\d+_|C\(v\d+_\)", code) for term in terms for code in term):
            raise InputError(
                f"Cannot read the formula {self.text!r}. After | come the columns whose effects "
                "are absorbed, as in y ~ x | state + year, with a:b for each pair of levels. A "
                "slope for each group goes before it, as in x:C(g). For 'or', write I(a | b)."
            )
        return tuple(tuple(map(self.factor, term)) for term in terms)

    def expand(self, reserved: Collection[str]) -> tuple[str, list[tuple[str, ...]], bool]:
        """The response's code, the codes of each term's factors, and if there is an intercept."""
        left, tilde, _ = self.code.partition("~")
        if not tilde or not left.strip():
            raise InputError(f"The formula {self.text!r} needs a response, as in 'y ~ x'.")
        taken = {*reserved, *(self.names[word] for word in re.findall(r"\bv\d+_\b", left))}
        taken.update(name for name in self.frame.names if is_filler(self.frame, name))
        others = [self._placeholder(name) for name in self.frame.names if name not in taken]
        left_out = set(map(self._placeholder, taken))
        try:
            return Expansion(others, left_out, self._is_categorical, self._restore).read(self.code)
        except (FormulaicError, RecursionError, SyntaxError, TypeError) as error:
            reason = self._restore(str(error).splitlines()[0])
            raise InputError(
                f"Cannot read the formula {self.text!r}. {reason} Arithmetic goes inside I()."
            ) from None

    def _is_categorical(self, code: str) -> bool:
        if code in self.names:
            return isinstance(self.frame.read(self.names[code]), Categories)
        return code.startswith("C(")

    def response(self, code: str) -> tuple[Factor, Factor | None]:
        """One factor, or the successes and the failures."""
        if not code.startswith("cbind("):
            return self.factor(code), None
        with contextlib.suppress(RecursionError, SyntaxError):
            match ast.parse(code, mode="eval").body:
                case ast.Call(args=[successes, failures], keywords=[]):
                    return self.factor(ast.unparse(successes)), self.factor(ast.unparse(failures))
        raise InputError("cbind takes two counts, as in cbind(dead, total - dead).")

    def factor(self, code: str) -> Factor:
        name = self._restore(code)
        try:
            tree = ast.parse(code, mode="eval").body
            name = self._restore(ast.unparse(tree))
            if isinstance(tree, ast.Call) and ast.unparse(tree.func) == "C":
                factor = self._categorical(name, *tree.args, **_keywords(tree))
            else:
                factor = Factor(name, self._expression(tree))
        except (RecursionError, SyntaxError, TypeError, ValueError) as error:
            reason = re.sub(r"^\S+\(\) ", "it ", str(error))
            raise InputError(f"Cannot read {name} in the formula: {reason}") from None
        if not columns_of(factor.expression):
            raise InputError(f"{name} in the formula uses no column.")
        return factor

    def _categorical(
        self, name: str, data: ast.expr, contrasts: Any = None, *, levels: Any = None
    ) -> Factor:
        factor = Factor(name, self._expression(data), "treatment")
        if levels is not None:
            factor = replace(factor, levels=tuple(dict.fromkeys(_literal(levels))))
        if contrasts is None:
            return factor
        call = contrasts if isinstance(contrasts, ast.Call) else ast.Call(contrasts, [], [])
        contrast = ast.unparse(call.func).removeprefix("contr.").lower()
        if contrast not in CONTRASTS:
            raise ValueError(f"the contrasts are contr.{', contr.'.join(CONTRASTS)}.")
        bases = [_literal(node) for node in (*call.args, *_keywords(call).values())]
        if len(bases) > (contrast == "treatment"):
            raise ValueError("only contr.treatment takes an argument, the reference level.")
        return replace(factor, contrast=contrast, reference=bases[0] if bases else None)

    def _expression(self, node: ast.expr) -> Expression:
        match node:
            case ast.Name(id=placeholder) if placeholder in self.names:
                return Column(self.names[placeholder])
            case ast.Constant(value=str() | int() | float() as value):
                return value
            case ast.Attribute(value=ast.Name(id="np"), attr="pi"):
                return math.pi
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return Call("-", (0, self._expression(operand)))
            case ast.Compare(a, _, rest) if any(map(_is_logical, (a, *rest))):
                raise ValueError(
                    "& and | bind more tightly than a comparison, so put each comparison in "
                    "parentheses, as in (a > 1) & (b > 2)."
                )
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in _OPERATORS:
                return Call(_OPERATORS[type(op)], (self._expression(a), self._expression(b)))
            case ast.Call():
                return self._call(node)
        raise ValueError("only columns, numbers, arithmetic and the listed functions are allowed.")

    def _call(self, node: ast.Call) -> Call:
        function = ast.unparse(node.func).removeprefix("np.")
        if function in TRANSFORMS and node.args:
            first, *rest = node.args
            keywords = {key: _literal(value) for key, value in _keywords(node).items()}
            signature = inspect.signature(TRANSFORMS[function].learn)
            bound = signature.bind(None, None, *map(_literal, rest), **keywords)
            data = self._expression(first)
            if not columns_of(data):
                raise ValueError(f"{function} needs a column.")
            return Call(function, (data,), dict(list(bound.arguments.items())[2:]))
        functions = SMOOTH | STEPS
        if function not in functions:
            known = [name for name in (*functions, *TRANSFORMS) if name.isidentifier()]
            advice = absent.FUNCTIONS.get(function) or (
                f"{suggestion(function, known)} Compute anything else as a column of the frame."
            )
            raise ValueError(
                f"{self._restore(function)} is not a function that may be used there. {advice}"
            )
        if len(node.args) != functions[function][0] or node.keywords:
            raise ValueError(f"{function} takes {functions[function][0]} unnamed argument(s).")
        return Call(function, tuple(map(self._expression, node.args)))


def _find_bar(code: str, text: str) -> int | None:
    """Where the effects begin. Other packages use ``|`` for random effects and instruments."""
    code = re.sub(_STRING, lambda string: " " * len(string[0]), code)
    if code.count("~") > 1:
        raise InputError(f"A formula has one ~, outside all parentheses. {absent.INSTRUMENTS}")
    # For each open parenthesis, whether it is a function's, inside which | means "or".
    calls: list[bool] = []
    bar = None
    for piece in re.finditer(r"\w?\(|[)|]", code):
        if piece[0] != "|":
            calls = calls[:-1] if piece[0] == ")" else [*calls, piece[0] != "("]
        elif not any(calls) and "~" in code:
            if calls or bar is not None or piece.start() < code.index("~"):
                advice = absent.RANDOM_EFFECTS if calls else absent.PARTS
                raise InputError(f"Cannot read the formula {text!r}. {advice}")
            bar = piece.start()
    return bar


def _is_logical(node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr)


def _keywords(call: ast.Call) -> dict[str, ast.expr]:
    return {str(keyword.arg): keyword.value for keyword in call.keywords}


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise ValueError("its options must be written out as numbers, text or lists.") from None
