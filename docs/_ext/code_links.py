"""Ties pages to the package: real source on a page, and links to and from the API reference."""

import ast
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

from docutils import nodes
from sphinx import addnodes
from sphinx.util.docutils import SphinxDirective

DOCS = Path(__file__).parents[1]


def resolve(name):
    """The object that a dotted name, relative to the package, stands for."""
    return pkgutil.resolve_name(f"jaxreg.{name}")


def matches_in(page, pattern):
    return re.findall(pattern, (DOCS / f"{page}.md").read_text("utf-8"), re.MULTILINE)


def pages_deriving(function):
    """The derivations that name this function in a `derives` directive, in reading order."""
    return [
        f"/{page}"
        for page in matches_in("index", r"^derivations/\S+")
        for names in matches_in(page, r"^```\{derives\}(.*)")
        if any(resolve(name) is function for name in names.split())
    ]


def without_docstring(source):
    """Drop a docstring of several lines, which the API reference shows."""
    lines = source.splitlines()
    definition = ast.parse(source).body[0]
    if "\n" in (ast.get_docstring(definition) or ""):
        del lines[definition.body[0].lineno - 1 : definition.body[0].end_lineno]
    return "\n".join(lines)


class Derives(SphinxDirective):
    """Links to the API entries of the functions that a page derives."""

    required_arguments = 1
    final_argument_whitespace = True

    def run(self):
        links = ", ".join(f"{{py:obj}}`~jaxreg.{name}`" for name in self.arguments[0].split())
        install = '{doc}`Install </guides/installing>` `".[examples]"` to run this page.'
        line = f"In the library: {links}. {install}"
        text, messages = self.parse_inline(line, lineno=self.lineno)
        return [nodes.paragraph("", "", *text, classes=["derives"]), *messages]


class Source(SphinxDirective):
    """Shows functions or classes of one module, as the package defines them now."""

    required_arguments = 1
    final_argument_whitespace = True

    def run(self):
        try:
            objects = [inspect.unwrap(resolve(name)) for name in self.arguments[0].split()]
        except AttributeError as error:
            raise self.error(f"No source to show: {error}") from error
        (path,) = {Path(inspect.getsourcefile(item)) for item in objects}
        self.env.note_dependency(path)
        sources = (without_docstring(textwrap.dedent(inspect.getsource(o))) for o in objects)
        code = "\n\n\n".join(sources)
        file = objects[0].__module__.replace(".", "/") + ".py"
        key, _ = self.parse_inline("{ref}`how to read it <reading-the-source>`", lineno=self.lineno)
        caption = nodes.caption("", f"{file} · ", *key)
        listing = nodes.literal_block(code, code, language="python")
        wrapper = nodes.container("", caption, listing, literal_block=True)
        wrapper["classes"].append("literal-block-wrapper")
        return [wrapper]


def link_to_derivations(app, what, name, obj, options, lines):
    if pages := pages_deriving(obj):
        lines += ["", "**Derivation:** " + "; ".join(f":doc:`{page}`" for page in pages), ""]


def allow_short_names(app, doctree):
    """Let any page or docstring write `Fit` for `jaxreg.Fit`."""
    for reference in doctree.findall(addnodes.pending_xref):
        if reference["refdomain"] == "py":
            reference["refspecific"] = True


def setup(app):
    app.add_directive("derives", Derives)
    app.add_directive("source", Source)
    app.connect("autodoc-process-docstring", link_to_derivations, priority=600)
    app.connect("doctree-read", allow_short_names)
    return {"parallel_read_safe": True}
