"""Warns of what would otherwise break silently: a bad formula, or an example that never runs."""

import re

from docutils import nodes
from math_core import LatexError, LatexToMathML
from sphinx.util import logging

logger = logging.getLogger(__name__)
# MathJax renders in the reader's browser, where no build could see it fail.
latex = LatexToMathML(fancy_error=False, allow_unreliable_rendering=True)


def check_formulas(app, doctree):
    for node in doctree.findall(lambda node: isinstance(node, nodes.math | nodes.math_block)):
        try:
            latex.convert_with_local_state(node.astext(), displaystyle=True)
        except LatexError as error:
            logger.warning("Broken formula %s: %s", node.astext(), error, location=node)
    for text in doctree.findall(nodes.Text):
        is_prose = isinstance(text.parent, nodes.paragraph | nodes.title | nodes.caption)
        if is_prose and re.search(r"\$|\\[A-Za-z]", text):
            logger.warning("Formula without both its dollar signs: %s", text, location=text.parent)


def check_examples_run(app, doctree):
    for block in doctree.findall(nodes.literal_block):
        if block.astext().startswith(">>>") and "testnodetype" not in block:
            logger.warning("This example would not run: make it a {doctest} block", location=block)


def setup(app):
    app.connect("doctree-read", check_formulas)
    app.connect("doctree-read", check_examples_run)
    return {"parallel_read_safe": True}
