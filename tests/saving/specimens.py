"""Models of simulated data, saved once in the version that they need, with what they answered.

When the format gets a new version, add its models and run `python tests/saving/specimens.py`.
It adds those that are missing. A file that exists is never made again.
"""

import json
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jaxreg
from jaxreg import formula
from jaxreg.saving.archive import VERSION

EVERY_FUNCTION = (
    "I(abs(-a) + sqrt(a) + exp(b) * expm1(b) - log(a) / log1p(a) + log2(a) ** 2 + log10(a))"
    " + I(sin(a) + cos(b) + tanh(a) + arcsinh(b) + square(b) + power(a, 1.5) + np.pi)"
    " + I(minimum(a, 3) + maximum(b, 0.5) + clip(a, 2, 1e999) + floor(a) + ceil(c) + c // 2)"
    " + I(c % 3 + ((a < 3) & (b <= 0.5)) + ((a > 4) | (c >= 5)) + (g == 'x') + (k != 2))"
)


def simulate(n, seed):
    rng = np.random.default_rng(seed)
    low = {"a": 1, "b": 0, "c": 0, "d": 0, "e": 0}
    high = {"a": 6, "b": 1, "c": 9, "d": 1, "e": 24}
    frame = pd.DataFrame({name: rng.uniform(low[name], high[name], n) for name in low})
    return frame.assign(
        g=rng.choice(["x", "y", "zé"], n),
        k=rng.integers(1, 4, n),
        flag=rng.random(n) < 0.5,
        count=rng.integers(1, 4, n),
        site=rng.integers(0, 25, n),
        amount=frame.a + rng.normal(size=n),
        bought=frame.b + rng.logistic(size=n) > 0,
        mode=rng.choice(["bus", "car", "foot"], n),
    )


def version1():
    frame = simulate(400, seed=0)
    X, y = frame[["a", "b"]].to_numpy(), frame["mode"].factorize(sort=True)[0]
    penalties = np.float32([0.1, -1, 10])
    gappy = frame.assign(a=frame.a.where(frame.index > 4))
    bases = "poly(a, 2) + poly(b, 2, raw=True) + bs(c, df=4) + cr(d, df=3) + cc(e, df=3)"
    return {
        "fit": jaxreg.fit_multiclass(X, y),
        "batch": jax.vmap(lambda l2: jaxreg.fit_logistic(X, y > 0, l2=l2))(penalties),
        "path": jaxreg.fit_path(X, y > 0, "logistic", l1=[0.1, 0.001], l2=0.01),
        "bases": formula.linear(f"amount ~ {bases}", frame, var_weights="count", cov="HC3"),
        "functions": formula.linear(f"log(amount + 5) ~ 0 + {EVERY_FUNCTION}", frame, l2=0.1),
        "binary": formula.logistic(
            "bought ~ scale(a) * g + center(b) + flag + I(2 * b) + offset(d)",
            gappy,
            reference={"g": "y"},
            clusters="site",
        ),
        "multiclass": formula.logistic(
            "mode ~ a + C(k, contr.sum)", frame, offset={"car": "log(a)"}, freq_weights="count"
        ),
    }


def version2():
    frame = simulate(400, seed=0)
    return {
        "survey": formula.logistic("bought ~ b + g", frame, sampling_weights="a", clusters="site"),
        "grouped": formula.logistic("cbind(k, count - 1) ~ a", frame, link="probit"),
    }


def version3():
    frame = simulate(400, seed=0)
    X, rating = frame[["a", "b"]].to_numpy(), np.digitize(frame.amount, [2, 3.5, 5])
    chosen = frame.amount.to_numpy().reshape(100, 4).argmax(1)
    matched = frame.assign(bought=frame.bought | (frame.site == 3))
    return {
        "ordinal": jaxreg.fit_ordinal(X, rating),
        "conditional": jaxreg.fit_conditional(X.reshape(100, 4, 2), chosen),
        "ordinal_formula": formula.ordinal("k ~ a + g + offset(b)", frame, clusters="site"),
        "conditional_formula": formula.conditional("bought ~ b + g", matched, groups="site"),
        "absorbed": formula.linear("amount ~ a + b | g + k", frame, clusters=["site", "count"]),
        "firth": formula.logistic("bought ~ b + g", frame, firth=True),
    }


def answers(model, rows):
    """What must never change about a saved model."""
    if isinstance(model, jaxreg.Fit):
        X = np.array([rows["a"], rows["b"]], model.coef.dtype).T
        penalties = {"l1": model.l1, "l2": model.l2} if isinstance(model, jaxreg.Path) else {}
        return {"probabilities": jaxreg.predict_proba(model, X), "status": model.status} | penalties
    table = model.coefficients()
    rows = rows | {"site": [0, 0, 0, 1]} if model.specification.groups else rows
    found = {
        "terms": table.pop("term"),
        "classes": model.classes,
        "predictions": model.predict_proba(rows) if model.classes else model.predict(rows),
        "coefficients": table.drop(columns="outcome", errors="ignore"),
        **model.statistics(),
    }
    if model.inference is not None and not (model.specification.var_weights or model.absorbed):
        found["conf_low"] = model.intervals(rows)["conf_low"]
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder = Path(__file__).parent / f"version{VERSION}"
    folder.mkdir(exist_ok=True)
    rows, expected = simulate(4, seed=1).to_dict("list"), {}
    if (folder / "answers.json").exists():
        expected = json.loads((folder / "answers.json").read_text())["answers"]
    for name, model in {1: version1, 2: version2, 3: version3}[VERSION]().items():
        if name in expected:
            continue
        jaxreg.save(folder / f"{name}.jaxreg", model)
        expected[name] = {k: np.asarray(v).tolist() for k, v in answers(model, rows).items()}
    (folder / "answers.json").write_text(json.dumps({"rows": rows, "answers": expected}) + "\n")
