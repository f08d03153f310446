"""Lets the search find a page by words that a reader would use and the page does not."""

import re

from docutils import nodes

# For pages whose title matches the pattern.
SYNONYMS = {
    "penalt|ridge|lasso": "regularisation regularised shrinkage",
    "two classes": "multinomial",
    "ordinal": "ordered likert polr ologit",
    "conditional": "clogit mcfadden",
    "questions": "emmeans lsmeans lincom pairwise",
    "fixed effects": "panel demean feols reghdfe",
    "sandwich": "robust heteroscedasticity heteroskedasticity",
}
BRITISH_ENDING = re.compile(r"(?<=\w\w[dlmnrt])is(?=(?:e|ed|es|er|ers|ing|ation)$)")


def add_keywords(app, doctree):
    title = doctree.next_node(nodes.title).astext().lower()
    synonyms = " ".join(words for pattern, words in SYNONYMS.items() if re.search(pattern, title))
    words = set(re.findall(r"\w+", f"{doctree.astext()} {synonyms}".lower()))
    american = {BRITISH_ENDING.sub("iz", word) for word in words} - words
    if keywords := sorted({*synonyms.split(), *american}):
        doctree += nodes.meta(name="keywords", content=", ".join(keywords))


def setup(app):
    app.connect("doctree-read", add_keywords)
    return {"parallel_read_safe": True}
