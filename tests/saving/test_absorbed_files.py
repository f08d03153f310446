"""Files of models with absorbed effects or two kinds of cluster."""

import json

import numpy as np
import pandas as pd
import pytest

import jaxreg
from jaxreg import formula


@pytest.mark.filterwarnings("ignore:These columns", "ignore:The training data")
@pytest.mark.parametrize(
    ("right", "clusters"),
    [("x + size | a + b:c", "a"), ("1 | a", "a"), ("x | a + b + c", None), ("x", ["a", "b"])],
)
def test_round_trip(right, clusters, tmp_path):
    rng = np.random.default_rng(0)
    a, b, c = rng.integers(12, size=(3, 600))
    frame = pd.DataFrame({"a": [f"p{k}" for k in a], "b": b, "c": c % 2 > 0, "size": np.sqrt(a)})
    frame = frame.assign(x=rng.normal(size=600) + a, y=rng.normal(size=600) + a - b)
    model = formula.linear(f"y ~ {right}", frame[(a < 6) == (b < 6)], clusters=clusters)
    jaxreg.save(tmp_path / "model", model)
    loaded = jaxreg.load(tmp_path / "model")
    assert str(loaded) == str(model)
    assert loaded.predict(frame).equals(model.predict(frame))
    with np.load(tmp_path / "model") as members:
        assert json.loads(members["jaxreg.json"])["version"] == 3
