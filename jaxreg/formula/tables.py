"""A report as tables of text, and its four renderings. Cells are escaped here and only here."""

import html
import itertools
import operator
import re
import textwrap
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

Row = tuple[str, ...]

_DECIMAL = re.compile(r"\(?-?[\d,]+(\.\d+[)*†]*)")
_MARKS = re.compile(r"(?<=\d)[)*†]+(?=(&#8199;)*$)")
_LATEX = {
    **{character: "\\" + character for character in "#$%&_{}"},
    # Bare, these would be read as an argument of the line break before them.
    **{character: "{" + character + "}" for character in "[]*"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"},
    **{
        "²": r"\textsuperscript{2}",
        "†": r"\dag{}",
        "\u00d7": r"$\times$",
        '"': r"\texttt{\char34}",
    },
}
# pdfLaTeX has no text glyph for these, which are common in labels.
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
_LATEX |= {
    character: rf"\ensuremath{{{command}}}"
    for characters, commands in (
        ("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ", [rf"\{name}" for name in _GREEK.split()]),
        ("≤≥≠≈∞\u2212", [r"\leq", r"\geq", r"\neq", r"\approx", r"\infty", "-"]),
        ("₀₁₂₃₄₅₆₇₈₉", [f"{{}}_{digit}" for digit in range(10)]),
    )
    for character, command in zip(characters, commands, strict=True)
}
# Figures never wrap, and labels do. On a phone, a label goes above a row of many figures.
_STYLE = """<style>
.jaxreg, .jaxreg > div { max-width: 100%; overflow-x: auto; }
.jaxreg div table { border-collapse: collapse; margin: 1em 0; width: auto; table-layout: auto;
  font-variant-numeric: tabular-nums; border-top: 2px solid; border-bottom: 2px solid; }
.jaxreg caption { caption-side: top; text-align: left; font-weight: bold; padding: 0.3em 0;
  color: inherit; }
.jaxreg div table :is(th, td) { padding: 0.15em 0.7em; text-align: right; white-space: nowrap;
  max-width: none; }
.jaxreg div table tr > :first-child { text-align: left; white-space: normal; }
.jaxreg thead { border-bottom: 1px solid; }
.jaxreg tbody + tbody { border-top: 1px solid; }
.jaxreg tbody th { font-weight: normal; }
.jaxreg div table th[colspan] { font-style: italic; padding-top: 0.6em; }
.jaxreg .marks { display: inline-block; text-align: left; }
.jaxreg p { margin: 0.3em 0; overflow-wrap: anywhere; }
@media screen and (max-width: 40em) {
  .jaxreg div table :is(th, td) { padding: 0.15em 0.25em; white-space: normal; }
  .jaxreg div table :is(td) { white-space: nowrap; }
  .jaxreg div table tr > :first-child { overflow-wrap: anywhere; min-width: 6em; }
  .jaxreg div table:has(td:nth-child(4)) { display: grid; width: 100%; min-width: min-content;
    grid-template-columns: repeat(var(--figures), auto); font-size: min(0.85em, 3.1vw);
    :is(thead, tbody, tr) { display: grid; grid-template-columns: subgrid; align-items: end; }
    :is(caption, thead, tbody, tr, tr > :first-child) { grid-column: 1 / -1; }
    th:first-child:empty { display: none; }
  }
}
</style>"""


class Gloss(str):
    """A note on how to read a summary's own tables, which a table of models does not repeat."""


@dataclass(frozen=True)
class Table:
    """A label and figures in each row. A row of one cell heads the rows below it."""

    title: str
    header: Row
    rows: tuple[Row, ...]
    rules: tuple[int, ...] = ()
    """The rows that have a line above them."""

    @property
    def width(self) -> int:
        return max(map(len, (self.header, *self.rows)))

    def aligned(self, escape: Callable[[str], str], digit_space: str) -> Iterator[Row]:
        """The rows, escaped, with figures padded so that their decimal points line up."""
        if not self.header:
            return (tuple(map(escape, row)) for row in self.rows)
        decimals = [[0, *map(_decimals, row[1:])] for row in self.rows]
        most = list(map(max, itertools.zip_longest(*decimals, fillvalue=0)))
        return (
            tuple(
                escape(cell) + digit_space * (n and longest - n)
                for cell, n, longest in zip(row, counts, most, strict=False)
            )
            for row, counts in zip(self.rows, decimals, strict=True)
        )


@dataclass(frozen=True, repr=False)
class Report:
    """A report. It prints as aligned text, and shows as HTML in a notebook.

    Examples
    --------
    >>> from jaxreg import formula
    >>> frame = {"x": [1, 2, 3, 4, 5, 6, 7], "y": [3, 5, 7, 8, 11, 14, 14]}
    >>> report = formula.linear("y ~ x", frame).summary()
    >>> print(report.to_markdown().splitlines()[0])
    **Linear regression**
    """

    title: str
    subtitle: str
    tables: tuple[Table, ...]
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        notes = [textwrap.fill(_visible(note), 88, subsequent_indent="  ") for note in self.notes]
        heading = _joined("\n", _visible(self.title), _visible(self.subtitle))
        return _joined("\n\n", heading, *map(_text_table, self.tables), "\n".join(notes))

    def to_html(self) -> str:
        """An HTML fragment, which takes its colours from the page."""
        title = self.title and f"<strong>{_html(self.title)}</strong>"
        heading = _joined("<br>", title, _html(self.subtitle))
        notes = [f"<p><small>{_html(note)}</small></p>" for note in self.notes]
        # These classes keep MathJax from reading dollar signs in a label as mathematics.
        opening = '<div class="jaxreg tex2jax_ignore mathjax_ignore">'
        body = [heading and f"<p>{heading}</p>", *map(_html_table, self.tables), *notes]
        return _joined("\n", opening, _STYLE, *body, "</div>")

    def _repr_html_(self) -> str:
        return self.to_html()

    def to_markdown(self) -> str:
        """Markdown with pipe tables."""
        heading = [self.title and f"**{_markdown(self.title)}**", _markdown(self.subtitle)]
        body = [*map(_markdown_table, self.tables), *map(_markdown, self.notes)]
        return _joined("\n\n", *heading, *body) + "\n"

    def to_latex(self) -> str:
        """A LaTeX fragment, for a document that loads the ``booktabs`` package."""
        title = self.title and rf"\noindent\textbf{{{_latex(self.title)}}}"
        heading = _joined(r"\\ ", title, _latex(self.subtitle))
        notes = [rf"\noindent{{\footnotesize {_latex(note)}\par}}" for note in self.notes]
        return _joined("\n\n", heading, *map(_latex_table, self.tables), *notes) + "\n"


def _joined(separator: str, *parts: str) -> str:
    return separator.join(filter(None, parts))


def _decimals(cell: str) -> int:
    figure = _DECIMAL.fullmatch(cell)
    return len(figure[1]) if figure else 0


def _visible(text: str) -> str:
    """Spell out line breaks, terminal escapes and direction overrides."""
    if text.isprintable():
        return text
    return re.sub(
        "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]", lambda m: ascii(m[0])[1:-1], text
    )


def _width(text: str) -> int:
    """Terminal cells: two for a Chinese character, none for a combining accent."""
    if text.isascii():
        return len(text)
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


def _text_table(table: Table) -> str:
    header = [tuple(map(_visible, table.header))] if table.header else []
    rows = header + list(table.aligned(_visible, " "))
    sizes = [list(map(_width, row)) for row in rows]
    widths = list(map(max, zip(*(own for own in sizes if len(own) > 1), strict=True)))

    def line(row: Row, own: list[int]) -> str:
        gaps = [" " * (width - size) for width, size in zip(widths, own, strict=True)]
        return "  ".join(
            [row[0] + gaps[0], *map(operator.add, gaps[1:], row[1:], strict=False)]
        ).rstrip()

    lines = [
        line(row, own) if len(row) > 1 else f"{row[0]}:"
        for row, own in zip(rows, sizes, strict=True)
    ]
    rule = "-" * (sum(widths) + 2 * len(widths) - 2)
    body = _ruled(lines[len(header) :], table, rule)
    return _joined("\n", _visible(table.title), *lines[: len(header)], rule, *body)


def _ruled(lines: Iterable[str], table: Table, rule: str) -> Iterator[str]:
    for index, line in enumerate(lines):
        yield from (rule, line) if index in table.rules else (line,)


def _html(text: str) -> str:
    # A dollar sign in an element of its own cannot pair with another to delimit mathematics.
    return html.escape(_visible(text)).replace("$", "<span>$</span>")


def _html_table(table: Table) -> str:
    def as_wide_as_digits(marks: re.Match[str]) -> str:
        return f'<span class="marks" style="width: {len(marks[0])}ch">{marks[0]}</span>'

    def line(row: Row) -> str:
        label, *figures = row
        scope = 'scope="row"' if figures else f'colspan="{table.width}"'
        cells = "".join(f"<td>{_MARKS.sub(as_wide_as_digits, figure)}</td>" for figure in figures)
        return f"<tr><th {scope}>{label}</th>{cells}</tr>"

    cells = "".join(f'<th scope="col">{_html(cell)}</th>' for cell in table.header)
    return _joined(
        "\n",
        f'<div><table style="--figures: {table.width - 1}">',
        table.title and f"<caption>{_html(table.title)}</caption>",
        cells and f"<thead><tr>{cells}</tr></thead>",
        "<tbody>",
        *_ruled(map(line, table.aligned(_html, "&#8199;")), table, "</tbody><tbody>"),
        "</tbody></table></div>",
    )


def _markdown(text: str) -> str:
    special = r"[\\`*_\[\]<>|~$&#!{}@^]|^[-+](?=\s)|(?<=\d)[.)](?=\s)|:(?=//)|(?<=www)\."
    return re.sub(special, r"\\\g<0>", _visible(text))


def _markdown_table(table: Table) -> str:
    blanks = ("",) * table.width
    rows = [
        tuple(map(_markdown, table.header)) or blanks,
        (":--", *["--:"] * (table.width - 1)),
        *(r if len(r) > 1 else (f"*{r[0]}*", *blanks[1:]) for r in table.aligned(_markdown, "")),
    ]
    title = table.title and f"**{_markdown(table.title)}**"
    return _joined("\n\n", title, "\n".join(f"| {' | '.join(r)} |" for r in rows))


def _latex(text: str) -> str:
    escaped = "".join(_LATEX.get(c, c) for c in unicodedata.normalize("NFC", _visible(text)))
    return re.sub(r"(?:^|(?<=^\{\[\})|(?<=\d, ))-(?=\d)", "$-$", re.sub("-(?=-)", "-{}", escaped))


def _latex_table(table: Table) -> str:
    def line(row: Row) -> str:
        heading = rf"\multicolumn{{{table.width}}}{{@{{}}l}}{{\emph{{{row[0]}}}}}"
        return (" & ".join(row) if len(row) > 1 else heading) + r" \\"

    header = [line(tuple(map(_latex, table.header))), r"\midrule"] if table.header else []
    title = rf"\medskip\noindent\textbf{{{_latex(table.title)}}}\par\nopagebreak\smallskip"
    return _joined(
        "\n",
        table.title and title,
        rf"\noindent{{\small\begin{{tabular}}{{@{{}}l{'r' * (table.width - 1)}@{{}}}}",
        r"\toprule",
        *header,
        *_ruled(map(line, table.aligned(_latex, r"\phantom{0}")), table, r"\midrule"),
        r"\bottomrule",
        r"\end{tabular}}\par\medskip",
    )
