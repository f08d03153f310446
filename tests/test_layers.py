"""Imports point down the layers only."""

import ast
from pathlib import Path

import jaxreg

PACKAGE = Path(jaxreg.__file__).parent
LAYERS = [
    {"backend"},
    {"errors", "extras", "labels", "precision", "progress"},
    {"maths"},
    {"design"},
    {"solvers"},
    {"models"},
    {"distributions", "metrics"},
    {"inference"},
    {"resampling"},
    {"streaming", "tuning"},
    {"families", "formula", "plot", "saving", "sklearn", "__init__"},
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}


def imported(path):
    """The top-level parts of the package that a file imports. The package itself is the highest."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        for package, _, rest in (name.partition(".") for name in names):
            if package == "jaxreg":
                part = rest.partition(".")[0]
                yield part if part in HEIGHT else "__init__"


def test_imports_point_down():
    upward = [
        f"{path.relative_to(PACKAGE)} imports {part}"
        for path in PACKAGE.rglob("*.py")
        for part in imported(path)
        if HEIGHT[part] > HEIGHT[path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
    ]
    assert upward == []
