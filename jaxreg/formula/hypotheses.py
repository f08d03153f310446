"""Linear hypotheses written with the coefficients' names. No part of the text is run as Python."""

import ast
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxreg import distributions, wald_test
from jaxreg.errors import InputError
from jaxreg.formula import effects, likelihood, response
from jaxreg.formula.aliasing import undetermined
from jaxreg.formula.fitted import Fitted
from jaxreg.formula.messages import suggestion, warn
from jaxreg.inference.profile import likelihood_ratios, profile_equations
from jaxreg.inference.result import Inference

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_END = r"(?=$|[\s+\-*/=,;)])"

type _Form = Float[np.ndarray, " q1"]
"""A multiple of each parameter, and last a constant."""


def hypothesis_tests(
    model: Fitted, hypotheses: str | Sequence[str], level: float | None
) -> dict[str, Any]:
    model.require_inference("tests")
    texts = [hypotheses] if isinstance(hypotheses, str) else hypotheses
    if not isinstance(texts, list | tuple) or not texts or {*map(type, texts)} - {str, np.str_}:
        raise InputError("Give a hypothesis as text, such as 'x = 2 * z', or a list of them.")
    theta, spellings = response.estimates(model.fit), _spellings(model)
    equations = [pair for text in texts for pair in _equations(text, spellings, theta.size)]
    forms = np.array([_estimable(model, label, form) for label, form in equations])
    matrix, value = forms[:, :-1], -forms[:, -1]
    likelihood.warn_of_overdispersion(model, "so these errors are too small.")

    def inference_for(rows: np.ndarray) -> Inference:
        """Within one of several separate fits, a test must agree with that fit's own table."""
        is_alone = rows.reshape(-1, *theta.shape).any(axis=(0, 2)).sum() == 1
        return model.require_inference("tests") if is_alone else model.joint_inference("tests")

    gaps = np.column_stack([matrix @ theta.ravel() - value, matrix])
    each = [effects.wald_table(inference_for(gap[1:]), gap[None], level) for gap in gaps]
    table = {name: np.concatenate([row[name] for row in each]) for name in each[0]}
    labels, df = [label for label, _ in equations], [1] * len(equations)
    kept, last = _independent(matrix, value, labels), dict[str, Any]()
    if model.fit.firth:
        own, last = _penalised_tests(model, matrix, value, kept, level)
        table |= own
    if len(equations) > 1:
        last = last or wald_test(inference_for(matrix), matrix[kept], value[kept])._asdict()
        table = {name: np.append(table[name], last.get(name, np.nan)) for name in table}
        labels.append(f"jointly ({'F' if model.specification.has_t_tests else 'chi-squared'})")
        df.append(len(kept))
    return {"hypothesis": labels, "df": df, **table}


def _penalised_tests(
    model: Fitted, matrix: np.ndarray, value: np.ndarray, kept: list[int], level: float | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each test and the joint one, from Firth's likelihood: Wald's fail where that is needed."""
    data = model.specification.arrays(model.training_rows("a test under Firth's method"))._asdict()
    level = float(model.require_inference("tests").level) if level is None else level
    root, low, high = table = profile_equations(model.fit, matrix, value, level, **data)
    ratio = likelihood_ratios(model.fit, [matrix[kept]], value[kept], **data)[0]
    if np.isnan(table).any() or np.isnan(ratio):
        warn(likelihood.FAILED_REFITS)
    each = {"statistic": root, "p_value": distributions.chi2_sf(root**2, 1)}
    joint = {"statistic": ratio, "p_value": distributions.chi2_sf(ratio, len(kept))}
    return each | {"conf_low": low, "conf_high": high}, joint


def _spellings(model: Fitted) -> dict[str, int | None]:
    """Each way to write a coefficient, with its place in the flat order. None if it is unclear."""
    specification, spellings = model.specification, dict[str, int | None]()
    names = specification.parameters
    prefixes = [f"[{k}]" for k in specification.outcomes] if specification.has_outcomes else [""]
    for place, (prefix, name) in enumerate(itertools.product(prefixes, names)):
        if place % len(names) or model.fit.has_intercept:
            # A name needs backticks if it could be read as arithmetic.
            outside = re.sub(r"(?<=[\w`])(\[.*?\]|\(.*\))", "", name)
            is_plain = not re.search(rf"[\s+\-*/=,;()]|^{_NUMBER}$", outside)
            for spelling in [prefix + name] * is_plain + [f"{prefix}`{name}`"]:
                spellings[spelling] = None if spelling in spellings else place
    return spellings


def _equations(
    text: str, spellings: dict[str, int | None], size: int
) -> Iterator[tuple[str, _Form]]:
    """Each equation in the text, as it reads and as its left side less its right."""
    known = sorted((s for s in spellings if s in text), key=len, reverse=True)
    pieces = re.finditer(
        rf"(?P<name>{'|'.join(map(re.escape, known)) or '(?!)'}){_END}|(?P<number>{_NUMBER}){_END}"
        r"|(?P<operator>[-+*/()\s])|(?P<equals>==?)|(?P<stop>[,;]|$)"
        r"|(?P<unknown>(?:`[^`]*`|\[[^\]]*\]|\([^)]*\)|[^\s+\-*/=,;)])+)",
        text,
    )
    sides, code, start = [], "", 0
    for piece in pieces:
        word = piece[0]
        if piece["unknown"]:
            raise InputError(f"Cannot read {word!r} in {text!r}. {_advice(word, spellings)}")
        if piece["name"] and spellings[word] is None:
            raise InputError(f"Two coefficients are named {word!r}. Rename a column.")
        if piece.lastgroup not in ("equals", "stop"):
            code += f" v{spellings[word]} " if piece["name"] else word.strip() or " "
            continue
        sides.append((text[start : piece.start()].strip(), _read(code, size, text)))
        code, start = "", piece.end()
        if piece.lastgroup == "stop":
            sides += [("0", np.zeros(size + 1))] * (len(sides) == 1)
            yield from ((f"{a} = {b}", x - y) for (a, x), (b, y) in itertools.pairwise(sides))
            sides = []


def _advice(word: str, spellings: dict[str, int | None]) -> str:
    if word[0] in "<>!^":
        return "A hypothesis is an equation between sums of multiples of coefficients."
    shortest = {place: s for s, place in reversed(spellings.items())}
    choices = list(shortest.values())[::-1]
    if not choices:
        return "The model has no coefficients."
    has_outcomes = all(choice.startswith("[") for choice in choices)
    how = f" Put its outcome first, as in {choices[-1]}." if has_outcomes else ""
    return f"It names no coefficient.{how} {suggestion(word, choices)}"


def _read(code: str, size: int, text: str) -> _Form:
    def form(node: ast.expr) -> Any:
        match node:
            case ast.Name(id=placeholder):
                return np.eye(1, size + 1, int(placeholder[1:]))[0]
            case ast.Constant(value=int() | float() as number):
                return np.append(np.zeros(size), float(number))
            case ast.UnaryOp(op, operand):
                return -form(operand) if isinstance(op, ast.USub) else form(operand)
            case ast.BinOp(left, ast.Add() | ast.Sub() as op, right):
                return form(left) + (form(right) if isinstance(op, ast.Add) else -form(right))
            case ast.BinOp(left, ast.Mult() | ast.Div() as op, right):
                a, b = form(left), form(right)
                if not b[:-1].any():
                    return a * b[-1] if isinstance(op, ast.Mult) else a / b[-1]
                if not a[:-1].any() and isinstance(op, ast.Mult):
                    return a[-1] * b
        raise SyntaxError

    try:
        with np.errstate(all="ignore"):
            result = np.asarray(form(ast.parse(code.strip(), mode="eval").body))
    except SyntaxError, RecursionError, OverflowError:
        raise InputError(
            f"Cannot read {text!r} as a linear hypothesis. Each side may add and subtract "
            "coefficients, and multiply or divide them by numbers, as in '(a + b) / 2 = 3 * c'."
        ) from None
    if not np.isfinite(result).all():
        raise InputError(f"{text!r} divides by 0, or holds too large a number.")
    return result


def _estimable(model: Fitted, label: str, form: _Form) -> _Form:
    """The same hypothesis without its aliased coefficients, if the data can speak to it."""
    dropped, aliased = response.dropped(model.fit), np.asarray(model.fit.aliased)
    by_outcome = form[:-1].reshape(len(dropped), -1).copy()
    if not by_outcome.any():
        raise InputError(f"{label!r} says nothing about any coefficient.")
    first = response.num_intercepts(model.fit)
    for row, own in zip(by_outcome, dropped, strict=True):
        # A cut point is subtracted from the logit, where an intercept is added.
        constant = -row[:first].sum() if model.specification.is_ordered else row[0]
        if undetermined(row[None, first:], model.dependences[:, own[aliased]], constant).any():
            raise InputError(
                f"The data cannot test {label!r}: its value depends on which collinear column was "
                "dropped, or on a combination of levels that has no rows. summary() names them."
            )
        row[first:][own] = 0
    return np.append(by_outcome, form[-1])


def _independent(matrix: np.ndarray, value: np.ndarray, labels: Sequence[str]) -> list[int]:
    """The equations that do not follow from earlier ones."""
    used = matrix[:, matrix.any(axis=0)]
    used = used / np.abs(used).max(axis=0)
    kept = [0]
    for i, row in enumerate(used[1:], start=1):
        shares = np.linalg.lstsq(used[kept].T, row)[0]
        if np.abs(shares @ used[kept] - row).max() > 1e-10 * np.abs(row).max():
            kept.append(i)
        elif abs(shares @ value[kept] - value[i]) > 1e-9 * np.abs(value[[*kept, i]]).max():
            raise InputError(f"{labels[i]!r} contradicts the hypotheses before it.")
    return kept
