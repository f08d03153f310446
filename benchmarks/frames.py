"""From a data frame to a printed report, beside statsmodels: in one process, and as a script."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import statsmodels.formula
import statsmodels.formula.api as smf

from benchmarks import report, timing
from benchmarks.contest import Suite
from benchmarks.data import DataOptions
from jaxreg import formula

PREDICTORS = "age + income + household + gender + region"
# The response, jaxreg's function, statsmodels' function and the arguments of its `fit`.
MODELS: dict[str, tuple[str, str, str, dict[str, Any]]] = {
    "Linear": ("minutes", "linear", "ols", {}),
    "Logistic": ("drives", "logistic", "logit", {"disp": 0}),
}

LEGEND = f"""\
The frames are a simulated survey, and the formulas' predictors are `{PREDICTORS}`.
In one process, statsmodels has the faster of its two formula engines.
Each side fits and renders its summary as text; jaxreg's logistic summary also classifies the rows.
A script is a new process that imports, reads a CSV file, fits and prints. "Cached" runs it again
with `JAX_COMPILATION_CACHE_DIR` set. Difference is the largest between the two sides' estimates,
in standard errors."""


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


def _fit_ours(model: str, frame: pd.DataFrame) -> Any:
    response, function, _, _ = MODELS[model]
    return getattr(formula, function)(f"{response} ~ {PREDICTORS}", frame)


def _fit_theirs(model: str, frame: pd.DataFrame, engine: str = "patsy") -> Any:
    response, _, function, options = MODELS[model]
    statsmodels.formula.options.formula_engine = engine
    try:
        return getattr(smf, function)(f"{response} ~ {PREDICTORS}", frame).fit(**options)
    finally:
        statsmodels.formula.options.formula_engine = "patsy"


def _in_process(model: str, frame: pd.DataFrame) -> dict[str, timing.Call]:
    return {
        "jaxreg": lambda: str(_fit_ours(model, frame).summary()),
        "patsy": lambda: str(_fit_theirs(model, frame).summary()),
        "formulaic": lambda: str(_fit_theirs(model, frame, "formulaic").summary()),
    }


def _as_scripts(model: str, frame: pd.DataFrame, folder: Path) -> dict[str, timing.Call]:
    response, ours, theirs, options = MODELS[model]
    frame.to_csv(folder / "survey.csv", index=False)
    arguments = f"'{response} ~ {PREDICTORS}', pandas.read_csv('survey.csv')"
    cold = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    cached = cold | {
        "JAX_COMPILATION_CACHE_DIR": str(folder),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }

    def script(imports: str, fit: str, environment: dict[str, str]) -> timing.Call:
        command = [sys.executable, "-c", f"import pandas; {imports}; print({fit}.summary())"]
        return partial(
            subprocess.run, command, cwd=folder, env=environment, check=True, capture_output=True
        )

    our_script = partial(script, "from jaxreg import formula", f"formula.{ours}({arguments})")
    their_fit = f"smf.{theirs}({arguments}).fit(**{options})"
    return {
        "jaxreg": our_script(cold),
        "cached": our_script(cached),
        "patsy": script("import statsmodels.formula.api as smf", their_fit, cold),
    }


@dataclass(frozen=True)
class FrameWorkload:
    title: str
    rows: int
    goal: float
    """The target for statsmodels' time divided by jaxreg's."""
    is_script: bool = False

    def describe(self, options: DataOptions) -> str:
        return f"{self.title}, {round(self.rows * options.scale):,} rows"

    def run(self, options: DataOptions, rounds: int) -> Iterator[dict[str, str]]:
        """The cells of a row of the table, for each model."""
        frame = simulate_survey(round(self.rows * options.scale), options.seed)
        for model in MODELS:
            with tempfile.TemporaryDirectory() as folder:
                calls = _in_process(model, frame)
                if self.is_script:
                    calls = _as_scripts(model, frame, Path(folder))
                first = {name: timing.once(call) for name, call in calls.items()}
                seconds = timing.interleave(calls, rounds, lambda *_: None)
            engine = min({"patsy", "formulaic"} & seconds.keys(), key=seconds.__getitem__)
            ours = _fit_ours(model, frame).coefficients().set_index("term")
            difference = (ours.estimate - _fit_theirs(model, frame, engine).params) / ours.std_error
            yield {
                "Workload": f"{self.describe(options)}, {model.lower()}",
                "jaxreg": report.duration(seconds["jaxreg"]),
                "statsmodels": f"{report.duration(seconds[engine])} ({engine})",
                "Ratio": f"{seconds[engine] / seconds['jaxreg']:.2g}",
                "Goal": f"{self.goal:.2g}",
                "First call": "" if self.is_script else report.duration(first["jaxreg"]),
                "Cached": report.duration(seconds["cached"]) if self.is_script else "",
                "Difference": f"{difference.abs().max(skipna=False):.0e}",
            }


SUITE = Suite(
    "Formulas and scripts",
    {
        "formula": FrameWorkload("Formula and summary", 500, goal=2),
        "formula_tall": FrameWorkload("Formula and summary", 1_000_000, goal=5),
        "script": FrameWorkload("Whole script", 500, goal=1 / 1.5, is_script=True),
    },
    LEGEND,
)
