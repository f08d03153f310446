"""The site covers the public API, the README's example runs, and notebooks are stored clean."""

import doctest
import importlib
import inspect
import json
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxreg

ROOT = Path(__file__).parents[1]
# These handle frames and pictures. Every other public function is mathematics.
FRONT_ENDS = ("jaxreg.formula", "jaxreg.plot", "jaxreg.saving")


def named_in(folder, pattern):
    pages = (page.read_text("utf-8") for page in (ROOT / "docs" / folder).glob("*.md"))
    return [name for page in pages for names in re.findall(pattern, page) for name in names.split()]


def exports(module):
    members = {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    return {name: member for name, member in members.items() if callable(member)}


def modules(walk):
    names = [found.name for found in walk(jaxreg.__path__, "jaxreg.")]
    return [jaxreg, *map(importlib.import_module, names)]


PUBLIC = {
    name: member
    for module in modules(pkgutil.iter_modules)
    if hasattr(module, "__all__")
    for name, member in exports(module).items()
}


@pytest.fixture(scope="module")
def entries():
    single = named_in("api", r"\.\. auto(?:function|class|exception):: ([\w.]+)")
    whole = named_in("api", r"\.\. automodule:: (\S+)\n +:members:\n")
    members = [m for name in whole for m in exports(importlib.import_module(name)).values()]
    return [*map(pkgutil.resolve_name, single), *members]


def test_every_public_name_has_an_api_entry(entries):
    assert [name for name, member in PUBLIC.items() if member not in entries] == []


def test_every_public_name_has_an_example():
    assert [name for name, member in PUBLIC.items() if ">>>" not in (member.__doc__ or "")] == []


def test_every_mathematical_function_has_a_derivation():
    names = named_in("derivations", r"```\{derives\}(.*)")
    derived = [pkgutil.resolve_name(f"jaxreg.{name}") for name in names]
    mathematical = {
        name: member
        for name, member in PUBLIC.items()
        if not inspect.isclass(member) and not member.__module__.startswith(FRONT_ENDS)
    }
    assert [name for name, member in mathematical.items() if member not in derived] == []


def test_every_docstring_example_is_on_the_site_and_so_runs(entries):
    shown = tuple(f"{entry.__module__}.{entry.__qualname__}." for entry in entries)
    found = [
        test for m in modules(pkgutil.walk_packages) for test in doctest.DocTestFinder().find(m)
    ]
    assert [t.name for t in found if t.examples and not f"{t.name}.".startswith(shown)] == []


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/derivations/*.md")), ids=lambda p: p.stem)
def test_derivation_has_code_checks_a_figure_and_limits(page):
    parts = ["{derives}", "{source}", "{doctest}", "{drawing}", "## Where it breaks down"]
    assert [part for part in parts if part not in page.read_text("utf-8")] == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("tutorials/*.ipynb")), ids=lambda p: p.stem)
def test_notebook_is_stored_without_outputs(path):
    cells = json.loads(path.read_text("utf-8"))["cells"]
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


def test_readme_example_runs(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    assert blocks
    command = [sys.executable, "-W", "error", "-c", "\n".join(blocks)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
