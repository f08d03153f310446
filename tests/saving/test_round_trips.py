"""What is saved comes back the same, and the training rows stay behind."""

import dataclasses
import io
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
import specimens
from data import MODELS, fitter, simulate
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import formula, metrics
from jaxreg.saving.archive import VERSION

HERE = Path(__file__).parent
FRAME, NEW_ROWS = specimens.simulate(400, seed=0), specimens.simulate(400, seed=0)[::-7]


def assert_same(a, b):
    """Equal in every field, type and bit, so a field that saving overlooks fails here."""
    assert type(a) is type(b)
    if dataclasses.is_dataclass(a):
        assert_same(vars(a), vars(b))
    elif isinstance(a, dict):
        assert_same(list(a.items()), list(b.items()))
    elif isinstance(a, list | tuple):
        for pair in zip(a, b, strict=True):
            assert_same(*pair)
    elif isinstance(a, np.ndarray | np.generic | jax.Array):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    else:
        assert repr(a) == repr(b)


@pytest.fixture(scope="module")
def reloaded(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.jaxreg"

    def save_and_load(model):
        jaxreg.save(path, model)
        return jaxreg.load(path)

    save_and_load.path = path
    return save_and_load


@pytest.mark.parametrize("model", MODELS)
def test_a_fit_comes_back_bit_for_bit(model, reloaded):
    X, y = simulate(model)
    fit = fitter(model)(X, y)
    assert_same(reloaded(fit), fit)
    assert_same(jaxreg.predict(reloaded(fit), X), jaxreg.predict(fit, X))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("x64_at_saving", [False, True])
@pytest.mark.parametrize("x64_at_loading", [False, True])
def test_no_setting_changes_a_prediction(dtype, x64_at_saving, x64_at_loading, tmp_path):
    X, y = (a.astype(dtype) for a in simulate("logistic"))
    with jax.enable_x64(x64_at_saving):
        fit = jaxreg.fit_logistic(X, y)
        expected = np.asarray(jaxreg.predict_proba(fit, X))
        jaxreg.save(tmp_path / "fit", fit)
    with jax.enable_x64(x64_at_loading):
        loaded = jaxreg.load(tmp_path / "fit")
        assert isinstance(loaded.coef, jax.Array) == (x64_at_loading or dtype == np.float32)
        assert_same(np.asarray(jaxreg.predict_proba(loaded, X)), expected)


def test_a_batch_keeps_its_axes_and_its_failures(reloaded):
    fits = jaxreg.load(HERE / "version1/batch.jaxreg")
    grid = jax.tree.map(lambda x: jnp.stack([x, x[::-1]]), fits)
    assert grid.status.tolist() == [[0, 3, 0]] * 2
    assert_same(reloaded(grid), grid)
    empty = jax.tree.map(lambda x: x[:0], fits)
    assert_same(reloaded(empty), empty)


def test_a_path_keeps_its_penalties(reloaded):
    path = jaxreg.fit_path(*simulate("linear"))
    assert_same(reloaded(path), path)
    assert_same(reloaded(path[0]), path[0])


def test_the_method_is_kept(reloaded):
    fit = dataclasses.replace(jaxreg.fit_logistic(*simulate("logistic")), firth=True)
    assert reloaded(fit).firth is True


def test_several_responses_come_back(reloaded):
    X, y = simulate("linear")
    fit = jaxreg.fit_linear(X, np.column_stack([y, -y]), intercept=False)
    assert_same(reloaded(fit), fit)


def test_a_fit_loaded_under_jit_is_a_constant():
    X = np.float32([[1, 0.5]])

    def predict(X):
        return jaxreg.predict_proba(jaxreg.load(HERE / "version1/fit.jaxreg"), X)

    assert_allclose(jax.jit(predict)(X), predict(X), rtol=1e-5)


FORMULAS = {
    "bases": (formula.linear, "amount ~ poly(a, 2) + cr(b, df=3)", {"var_weights": "count"}),
    "splines": (formula.linear, "amount ~ bs(a, df=2, degree=1) + cc(e, df=3)", {}),
    "functions": (formula.linear, f"log(amount + 5) ~ {specimens.EVERY_FUNCTION}", {"l2": 0.1}),
    "no intercept": (formula.linear, "amount ~ 0 + g + scale(a) + offset(b)", {"cov": "HC1"}),
    "lasso": (formula.linear, "amount ~ a + b + g", {"l1": 0.05, "l2": 0.01}),
    "no predictor": (formula.linear, "amount ~ 1", {}),
    "clusters": (formula.logistic, "bought ~ a:g + flag", {"clusters": "site", "level": 0.9}),
    "contrasts": (formula.logistic, "I(c > 4) ~ C(k, contr.poly) + g", {}),
    "softmax": (formula.logistic, "mode ~ a + b + g", {"reference": "foot"}),
    "one_vs_rest": (formula.logistic, "k ~ a + b + g", {"scheme": "one_vs_rest", "l2": 0.1}),
    "baseline": (
        formula.logistic,
        "mode ~ a + b + g",
        {"scheme": "baseline", "offset": {"car": "log(a)"}, "freq_weights": "count"},
    ),
}


@pytest.mark.parametrize(("fit", "text", "options"), FORMULAS.values(), ids=FORMULAS)
def test_a_formula_model_predicts_and_reports_the_same(fit, text, options, reloaded):
    model = fit(text, FRAME, **options)
    loaded = reloaded(model)
    assert_same(loaded, model.without_data())
    assert loaded.summary().to_html() == model.summary().to_html()
    assert str(loaded.evaluate(NEW_ROWS)) == str(model.evaluate(NEW_ROWS))
    methods = ["predict", *["predict_proba"] * bool(model.classes)]
    if model.inference is not None and model.fit.model != "baseline":
        methods.append("intervals")
    for method in methods:
        assert getattr(loaded, method)(NEW_ROWS).equals(getattr(model, method)(NEW_ROWS))


def test_a_loaded_model_keeps_its_warnings_and_refusals(reloaded):
    frame = pl.DataFrame(FRAME.assign(a=FRAME.a.where(FRAME.index > 4), c=2 * FRAME.a))
    with pytest.warns(formula.IncompleteRowsWarning), pytest.warns(jaxreg.CollinearityWarning):
        model = formula.linear("amount ~ a + c + g", frame)
    loaded = reloaded(model)
    assert str(loaded) == str(model)
    assert loaded.coefficients().equals(model.coefficients())
    with pytest.warns(jaxreg.CollinearityWarning, match="cannot determine"):
        loaded.predict({"a": [1], "c": [5], "g": ["x"]})
    with pytest.raises(jaxreg.InputError, match="no level"):
        loaded.predict({"a": [1], "c": [2], "g": ["w"]})
    with pytest.raises(jaxreg.InputError, match="no training rows"):
        loaded.predict()


def test_a_long_sum_comes_back(reloaded):
    model = formula.linear(f"amount ~ a + g + I({' + '.join('b' * 280)})", FRAME)
    assert reloaded(model).predict(NEW_ROWS).equals(model.predict(NEW_ROWS))


LABELS = [
    st.lists(labels, min_size=3, max_size=3, unique=True)
    for labels in (
        st.sampled_from(["$array", "nan", "1", "True", 'a "b"\\', "\n\x00z", "\U0001f697", "<i>"]),
        st.integers(-(2**63), 2**63 - 1),
        st.floats(allow_nan=False, allow_infinity=False),
    )
]


@given(labels=st.one_of(LABELS), name=st.sampled_from(["$float", "column", "a/../b", "年 齢"]))
def test_any_names_and_levels_come_back(labels, name, reloaded):
    frame = FRAME.assign(**{name: pd.Categorical.from_codes(FRAME.k - 1, labels)})
    model = formula.linear(f"amount ~ a + b + C(`{name}`)", frame)
    assert_same(reloaded(model), model.without_data())


@pytest.mark.parametrize(
    ("n", "fit", "text", "options"),
    [
        *((400, *FORMULAS[name]) for name in ("clusters", "softmax", "bases")),
        (12, formula.linear, "amount ~ a + b + c + I(d + 1000)", {"var_weights": "count"}),
    ],
)
def test_the_file_holds_no_cell_of_the_data_but_knots(n, fit, text, options, reloaded):
    frame = FRAME[:n].assign(site="site " + FRAME.site.astype(str)).rename(index="id {}".format)
    reloaded(fit(text, frame, **options))
    with zipfile.ZipFile(reloaded.path) as archive:
        manifest = archive.read("jaxreg.json").decode()
    with np.load(reloaded.path) as members:
        arrays = [members[key] for key in members if "/" in key or key == "dependences"]
    assert "site " not in manifest
    assert "id " not in manifest
    assert max(max(array.shape, default=0) for array in arrays) < 12

    stored = [array.ravel() for array in arrays if array.dtype == float]
    json.loads(manifest, parse_float=lambda number: stored.append([float(number)]))
    cells = frame.assign(shifted=frame.d + 1000).select_dtypes(float).to_numpy()
    # Mantissas, which also find a cell that was scaled by a power of two.
    leaked = np.intersect1d(*(np.frexp(np.abs(x))[0] for x in (np.concatenate(stored), cells)))
    knots = [frame.b.min(), frame.b.max()] if "cr(b" in text else []
    assert_array_equal(leaked, np.sort(np.frexp(knots)[0]))


def test_the_same_model_makes_the_same_bytes(reloaded):
    loaded = reloaded(formula.logistic("mode ~ a + b + g", FRAME))
    first = reloaded.path.read_bytes()
    reloaded(loaded)
    assert reloaded.path.read_bytes() == first


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_files_of_every_version_still_give_their_answers(version, tmp_path):
    folder = HERE / f"version{version}"
    record = json.loads((folder / "answers.json").read_text())
    assert len(record["answers"]) >= (7 if version == 1 else 1)
    for name, expected in record["answers"].items():
        model = jaxreg.load(folder / f"{name}.jaxreg")
        jaxreg.save(tmp_path / name, model)
        with np.load(tmp_path / name) as members:
            assert json.loads(members["jaxreg.json"])["version"] == version
        # Another processor may round in another way.
        rtol = 1e-5 if name == "batch" else 1e-11
        found = specimens.answers(model, record["rows"])
        assert found.keys() == expected.keys()
        for key, values in expected.items():
            if np.asarray(values).dtype == float:
                assert_allclose(found[key], values, rtol=rtol, err_msg=f"{name}: {key}")
            else:
                assert np.asarray(found[key]).tolist() == values


def test_a_fit_needs_no_optional_package(tmp_path):
    script = (
        "import sys, jaxreg; jaxreg.save('copy', jaxreg.load(sys.argv[1]));"
        "slow = {'formulaic', 'matplotlib', 'narwhals', 'optax', 'pandas', 'sklearn'};"
        "print(*slow & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, HERE / "version1/fit.jaxreg"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).split() == []
    assert_same(jaxreg.load(tmp_path / "copy"), jaxreg.load(HERE / "version1/fit.jaxreg"))


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


def through_joblib(value):
    buffer = io.BytesIO()
    joblib.dump(value, buffer)
    return joblib.load(io.BytesIO(buffer.getvalue()))


@pytest.mark.parametrize("send", [through_pickle, through_joblib])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_array_results_survive_pickle_and_joblib(send, dtype):
    X, y = (a.astype(dtype) for a in simulate("logistic"))
    fit = jaxreg.fit_logistic(X, y)
    inference, p = jaxreg.infer(fit, X, y), jaxreg.predict_proba(fit, X)
    results = [
        fit,
        inference,
        jaxreg.influence(fit, X, y),
        jaxreg.wald_test(inference, np.eye(4)[1:]),
        metrics.roc_curve(y, p),
        metrics.calibration_curve(y, p),
        metrics.classification_scores(metrics.confusion_matrix(y, p > 0.5, 2)),
        jaxreg.load(HERE / "version1/path.jaxreg"),
        jaxreg.Status.SEPARATED,
        jaxreg.SeparationError("separated", (1,), (2,)),
    ]
    assert_same(send(results), results)


@pytest.mark.parametrize("send", [through_pickle, through_joblib])
def test_a_cross_validation_survives_pickle_and_joblib(send, reloaded):
    tuning = formula.cross_validate(None, "amount ~ a + b + g", FRAME, l2=[1.0, 0.1], folds="k")
    assert_same(send(tuning), tuning)
    assert_same(reloaded(tuning.model), tuning.model.without_data())


@pytest.mark.parametrize("send", [through_pickle, through_joblib])
def test_formula_results_survive_pickle_and_joblib(send):
    model = formula.logistic("mode ~ a + b + g", FRAME)
    results = [model, model.evaluate(NEW_ROWS), model.outcomes(), model.summary()]
    assert_same(send(results), results)
    assert send(model).vif().equals(model.vif())


def test_a_loaded_model_knows_its_lone_level_and_its_indicators(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(2, 60))
    frame = {"y": y, "x": x, "smoke": np.arange(60) % 2, "g": ["lone", *["b", "c", "c"] * 20][:60]}
    model = formula.linear("y ~ x + smoke + g", frame, cov="HC1")
    jaxreg.save(tmp_path / "model.jaxreg", model)
    loaded = jaxreg.load(tmp_path / "model.jaxreg")
    assert loaded.marginal_effects(frame).equals(model.marginal_effects())
    assert np.flatnonzero(loaded.intervals(frame).conf_low.isna()).tolist() == [0]
