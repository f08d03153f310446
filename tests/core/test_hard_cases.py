"""Small inputs on which regression packages go wrong, with answers from exact arithmetic."""

import contextlib
import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from ways import both_ways_in_full

import jaxreg

CASES = json.loads((Path(__file__).parent / "hard.json").read_text())
FITTERS = {
    "ols": jaxreg.fit_linear,
    "logistic": jaxreg.fit_logistic,
    "multinomial": partial(jaxreg.fit_multiclass, num_classes=3),
}
ERRORS = {"separated": jaxreg.SeparationError, "invalid_input": jaxreg.InputError}
ROWS = 40


def padded(values, dtype, filler=np.nan):
    """Cases share compiled programs if they have as many rows. The extra ones get no weight."""
    values = np.array(values, dtype)
    widths = [(0, ROWS - len(values))] + [(0, 0)] * (values.ndim - 1)
    return np.pad(values, widths, constant_values=filler)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
@both_ways_in_full
def test_hard_case(way, case):
    dtype, expect = case.get("dtype", "float64"), case["expect"]
    X, y = padded(case["X"], dtype), padded(case["y"], dtype)
    options = {"weights": padded(case.get("weights", [1] * len(case["y"])), dtype, 0)}
    if "offset" in case:
        options["offset"] = padded(case["offset"], dtype)
    run, outcome = partial(FITTERS[case["model"]], way(X), y, **options), expect.get("outcome")

    if outcome in ERRORS:
        with pytest.raises(ERRORS[outcome]):
            run()
        assert run(check=False).status == jaxreg.Status[outcome.upper()]
        return

    is_deficient = outcome == "rank_deficient"
    with pytest.warns(jaxreg.CollinearityWarning) if is_deficient else contextlib.nullcontext():
        fit = run()
    assert (~fit.aliased).sum() + 1 == expect.get("rank", X.shape[1] + 1)
    if is_deficient:
        assert (fit.coef[np.asarray(fit.aliased)] == 0).all()
        rows = [i for i, value in enumerate(expect["fitted"]) if value is not None]
        predict = jaxreg.predict if case["model"] == "ols" else jaxreg.predict_proba
        fitted = np.asarray(predict(fit, way(np.nan_to_num(X))))[rows]
        assert_allclose(fitted, [expect["fitted"][i] for i in rows], rtol=1e-6)
        return
    estimates = np.concatenate([np.asarray(fit.intercept)[None], fit.coef])
    if case["model"] == "multinomial":
        estimates = estimates[:, 1:] - estimates[:, :1]
    assert_allclose(estimates, [expect["intercept"], *expect["coef"]], rtol=expect["rtol"])
