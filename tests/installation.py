"""Install jaxreg as a user does, in a clean environment outside the checkout, and try it.

wheel, sdist   Build that file and install it.
git            Install the last commit from its URL.
oldest         Install the wheel with the lower bound of each dependency, and run some tests.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
# A user's extra is named after the module that needs it, and `all` must include it.
FRONT_ENDS = sorted(EXTRAS.keys() & {path.stem for path in (ROOT / "jaxreg").iterdir()})
EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)

# These lean most on the dependencies.
OLDEST_TESTS = [
    "tests/core/test_optimizers.py::test_in_float32_under_jit_and_vmap",
    "tests/formula/test_formula_design.py",
    "tests/formula/test_formula_frames.py",
    "tests/formula/test_plot.py",
    "tests/saving",
    "tests/test_sklearn.py::test_a_search_over_a_pipeline_on_a_frame",
]
TEST_TOOLS = ["hypothesis", "joblib", "polars", "pyarrow", "pytest", "scikit-learn", "statsmodels"]


class Environment:
    """A virtual environment that sees nothing of the checkout."""

    def __init__(self, folder):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        self.folder = folder

    def python(self, *arguments, check=True, **options):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [self.folder / "bin" / "python", *arguments]
        return subprocess.run(command, cwd=self.folder, env=variables, check=check, **options)

    def install(self, *requirements):
        print("Installing", *requirements, flush=True)
        self.python("-m", "pip", "install", "--quiet", "--no-compile", *requirements)


def build(source, folder):
    """The URL to install from. A wheel is built from the sdist, which tests both."""
    if source == "git":
        # Older pips refuse a requirement whose URL has no host.
        return ROOT.as_uri().replace("file://", "git+file://localhost", 1)
    builder = Environment(folder)
    builder.install("build")
    builder.python("-m", "build", "--quiet", "--outdir", "dist", ROOT)
    [wheel], [sdist] = folder.glob("dist/*.whl"), folder.glob("dist/*.tar.gz")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("jaxreg/**/*.py")}
    if wrong := packed ^ {*modules, "jaxreg/py.typed"}:
        sys.exit(f"The wheel lacks these files, or should not hold them: {sorted(wrong)}")
    return (sdist if source == "sdist" else wheel).as_uri()


def lower_bounds(requirements):
    if unbounded := [requirement for requirement in requirements if ">=" not in requirement]:
        sys.exit(f"These dependencies have no lower bound: {unbounded}")
    return [requirement.replace(">=", "==") for requirement in requirements]


def check_missing_extras(environment):
    for extra in FRONT_ENDS:
        attempt = f"import jaxreg.{extra}"
        error = environment.python("-c", attempt, check=False, capture_output=True, text=True)
        if f'pip install ".[{extra}]"' not in error.stderr:
            sys.exit(f"Without its extra, {attempt} does not say what to install:\n{error.stderr}")


def check(source, folder):
    url, user = build(source, folder / "builder"), Environment(folder / "user")
    core, optional = [], []
    if source == "oldest":
        core = lower_bounds(PROJECT["dependencies"])
        optional = lower_bounds([package for extra in FRONT_ENDS for package in EXTRAS[extra]])
        optional += TEST_TOOLS

    user.install(f"jaxreg @ {url}", *core)
    user.python("-W", "error", "-c", EXAMPLES[0])
    check_missing_extras(user)

    user.install(f"jaxreg[all] @ {url}", *core, *optional)
    user.python("-c", f"from jaxreg import {', '.join(FRONT_ENDS)}")
    if EXAMPLES[1:]:
        user.python("-c", "\n".join(EXAMPLES))
    if source == "oldest":
        options = ["--quiet", "--quick-compile", "-o", f"pythonpath={ROOT / 'tests'}"]
        options += ["-W", "ignore::DeprecationWarning"]  # Old packages meet newer ones below them.
        user.python("-m", "pytest", *options, *(ROOT / path for path in OLDEST_TESTS))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sources", nargs="+", choices=["wheel", "sdist", "git", "oldest"])
    for source in parser.parse_args().sources:
        with tempfile.TemporaryDirectory() as folder:
            check(source, Path(folder))
        print(f"The {source} installation works.", flush=True)
