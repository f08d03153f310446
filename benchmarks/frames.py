"""From a data frame to printed reports, beside statsmodels: in one process, and as a script.

Each side fits and renders its summary as text. jaxreg's logistic summary also classifies the rows.
"""

import compileall
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import statsmodels.formula
import statsmodels.formula.api as smf

from benchmarks.contest import Call, Contest, Peer, Place, Solve
from benchmarks.data import DataOptions

PREDICTORS = ["age", "income", "household", "gender", "region"]
FURTHER_TERMS = ["I(age**2)", "age:gender", "household:region"]
# The response, statsmodels' function and the arguments of its `fit`.
MODELS = {"linear": ("minutes", "ols", {}), "logistic": ("drives", "logit", {"disp": 0})}


def simulate_survey(rows: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    age, income = rng.integers(18, 66, rows), rng.lognormal(8, 0.5, rows).round()
    household, male = rng.integers(1, 6, rows), rng.integers(0, 2, rows)
    region = rng.integers(0, 5, rows)
    z = 0.03 * (age - 40) + (income - 3400) / 2000 + 0.2 * (household - 3 + male + region - 2)
    return pd.DataFrame(
        {
            "minutes": 30 + 5 * z + rng.normal(0, 8, rows),
            "drives": (z + rng.logistic(size=rows) > 0).astype(int),
            "age": age,
            "income": income,
            "household": household,
            "gender": np.array(["female", "male"])[male],
            "region": np.array(["centre", "east", "north", "south", "west"])[region],
        }
    )


@dataclass(frozen=True)
class Formulas(Contest):
    """Formulas of the first few terms. An answer is their estimates."""

    model: str
    rows: int
    widths: Sequence[int] = (len(PREDICTORS),)

    shown = "difference"

    def formulas(self) -> list[str]:
        response, terms = MODELS[self.model][0], PREDICTORS + FURTHER_TERMS
        return [f"{response} ~ {' + '.join(terms[:width])}" for width in self.widths]

    def size(self, options: DataOptions) -> int:
        return max(round(self.rows * options.scale), min(self.rows, 500))

    def describe(self, options: DataOptions) -> str:
        what = f"A {self.model} formula and its report"
        if len(self.widths) > 1:
            what = f"{len(self.widths)} {self.model} formulas of different widths, with reports"
        return f"{what}, {self.size(options):,} rows"

    def draw(self, options: DataOptions) -> pd.DataFrame:
        return simulate_survey(self.size(options), options.seed)

    def ours(self, frame: pd.DataFrame, place: Place) -> Call:
        from jaxreg import formula

        def fit_and_report() -> Call:
            models = [getattr(formula, self.model)(text, frame) for text in self.formulas()]
            for model in models:
                str(model.summary())
            return lambda: _in_order([m.coefficients().set_index("term").estimate for m in models])

        return fit_and_report

    def peers(self, data: Any) -> Sequence[Peer]:
        return [
            Peer(f"statsmodels with {name}", partial(self._theirs, name), False, ["all threads"])
            for name in ("formulaic", "patsy")
        ]

    def _theirs(self, engine: str, frame: pd.DataFrame) -> Solve:
        _, function, options = MODELS[self.model]

        def fit_and_report(_: float) -> Call:
            statsmodels.formula.options.formula_engine = engine
            fits = [getattr(smf, function)(text, frame).fit(**options) for text in self.formulas()]
            for fit in fits:
                str(fit.summary())
            return lambda: _in_order([fit.params for fit in fits])

        return fit_and_report


def _in_order(estimates: list[Any]) -> np.ndarray:
    """By size, as the libraries differ in how they order and spell their terms."""
    return np.concatenate([np.sort(values) for values in estimates])


@dataclass(frozen=True)
class Script(Formulas):
    """A new interpreter that imports, reads a CSV file, fits and prints."""

    def describe(self, options: DataOptions) -> str:
        return f"A whole {self.model} script: import, read {self.size(options):,} rows, fit, print"

    def ours(self, frame: pd.DataFrame, place: Place) -> Call:
        # pip does this for an installed package, and so has for the peer.
        compileall.compile_dir(Path(__file__).parents[1] / "jaxreg", quiet=1)
        fit = f"formula.{self.model}({self._arguments(frame)})"
        return partial(_run, "from jaxreg import formula", fit, super().ours(frame, place))

    def peers(self, data: Any) -> Sequence[Peer]:
        return [Peer("statsmodels", self._their_script, False, ["all threads"])]

    def _their_script(self, frame: pd.DataFrame) -> Solve:
        _, function, options = MODELS[self.model]
        fit = f"smf.{function}({self._arguments(frame)}).fit(**{options})"
        again = partial(self._theirs("patsy", frame), 1.0)
        return lambda _: _run("import statsmodels.formula.api as smf", fit, again)

    def _arguments(self, frame: pd.DataFrame) -> str:
        frame.to_csv(file := Path(tempfile.mkdtemp(), "survey.csv"), index=False)
        return f"{self.formulas()[0]!r}, pandas.read_csv({str(file)!r})"


def _run(imports: str, fit: str, again: Call) -> Call:
    """Run the script. Its answer comes from making the same fit again, in this process."""
    command = [sys.executable, "-c", f"import pandas; {imports}; print({fit}.summary())"]
    cold = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    root = Path(__file__).parents[1]
    subprocess.run(command, cwd=root, env=cold, check=True, stdout=subprocess.DEVNULL)
    return lambda: again()()
