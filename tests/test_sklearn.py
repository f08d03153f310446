"""The scikit-learn estimators, by scikit-learn's own checks and against its own estimators."""

import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from data import reference, simulate
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import linear_model
from sklearn.ensemble import BaggingClassifier
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectFromModel
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from ways import compilations

import jaxreg
from jaxreg.sklearn import LinearRegression, LogisticRegression

NAMES = np.array(["cat", "dog", "eel"])


def theirs(**parameters):
    return linear_model.LogisticRegression(solver="newton-cg", tol=1e-11, **parameters)


def assert_same_coefficients(model, expected, tol=1e-6):
    for name in ("coef_", "intercept_"):
        assert_allclose(getattr(model, name), getattr(expected, name), atol=tol, strict=True)


# Some checks fit more columns than rows.
@pytest.mark.filterwarnings("ignore::jaxreg.CollinearityWarning")
@parametrize_with_checks([LinearRegression(), LogisticRegression()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("model", ["logistic", "softmax"])
@pytest.mark.parametrize("class_weight", [None, "balanced", {"dog": 3.0}])
def test_the_classifier_replaces_scikit_learns(model, class_weight):
    X, y = simulate(model)
    labels, weights = NAMES[y.astype(int)], np.arange(len(y)) % 4
    ours = LogisticRegression(class_weight=class_weight).fit(X, labels, weights)
    expected = theirs(class_weight=class_weight).fit(X, labels, weights)
    assert_same_coefficients(ours, expected)
    assert_array_equal(ours.predict(X), expected.predict(X))
    assert_allclose(ours.predict_proba(X), expected.predict_proba(X), atol=1e-6)


def test_the_classifiers_elastic_net():
    X, y = simulate("logistic")
    parameters = {"alpha": 1 / 0.15, "l1_ratio": 0.8}
    expected = linear_model.LogisticRegression(
        solver="saga", tol=1e-12, max_iter=10_000, random_state=0, **parameters
    )
    ours = LogisticRegression(**parameters).fit(X, y)
    assert_same_coefficients(ours, expected.fit(X, y))
    assert 0 < np.count_nonzero(ours.coef_) < 3


def test_one_vs_rest_predicts_as_its_fit_does():
    X, y = simulate("one_vs_rest")
    model = LogisticRegression(scheme="one_vs_rest").fit(X, y)
    assert_allclose(model.coef_.T, reference("one_vs_rest", X, y, l2=1 / len(y))[1:], atol=1e-6)
    assert_allclose(model.predict_proba(X), jaxreg.predict_proba(model.fit_, X))


def test_the_regressor_is_unpenalised_unless_asked():
    X, y = simulate("linear")
    for ours, expected in [
        (LinearRegression(), linear_model.LinearRegression()),
        (LinearRegression(l2=0.5), linear_model.Ridge(0.5 * len(y))),
        (LinearRegression(l1=0.2), linear_model.Lasso(0.2, tol=1e-12)),
    ]:
        assert_same_coefficients(ours.fit(X, y), expected.fit(X, y))
        assert ours.fit_.penalised == bool(ours.l1 or ours.l2)
        assert ours.fit_.aliased.tolist() == [False] * 3


def test_a_class_without_weight_keeps_its_column():
    X, y = simulate("softmax")
    labels, kept = NAMES[y.astype(int)], y > 0
    expected = theirs().fit(X, labels, kept).predict_proba(X)
    for model in (
        LogisticRegression().fit(X, labels, kept),
        LogisticRegression(class_weight={"cat": 0}).fit(X, labels),
    ):
        assert_array_equal(model.classes_, NAMES)
        assert_allclose(model.predict_proba(X), expected, atol=1e-6)
        assert np.isfinite(model.decision_function(X)).all()


@pytest.mark.parametrize("scheme", ["softmax", "one_vs_rest", "baseline"])
def test_a_class_without_weight_leaves_the_others_their_odds(scheme):
    X, y = simulate("softmax")
    model = LogisticRegression(alpha=0, scheme=scheme, class_weight="balanced")
    chances = model.fit(X, y, y > 0).predict_proba(X)
    assert chances[:, 0].max() < 1e-300
    assert_allclose(chances[:, 1:], model.fit(X[y > 0], y[y > 0]).predict_proba(X), atol=1e-6)


@pytest.mark.parametrize(("model", "label"), [("logistic", 0), ("logistic", 1), ("softmax", 2)])
def test_the_only_class_with_weight_is_certain(model, label):
    X, y = simulate(model)
    fitted = LogisticRegression().fit(X, y, y == label)
    assert_array_equal(fitted.predict(X), label)
    assert_array_equal(fitted.predict_proba(X)[:, label], 1)


@pytest.mark.parametrize("common", [1, 2])
def test_bagging_a_rare_class(common):
    X, y = simulate("logistic")
    y = np.where(np.arange(len(y)) < 1, 2, y % common)
    ours, expected = (
        BaggingClassifier(model, n_estimators=6, random_state=1).fit(X, y)
        for model in (LogisticRegression(), theirs())
    )
    assert any(0 not in rows for rows in ours.estimators_samples_)
    assert_allclose(ours.predict_proba(X), expected.predict_proba(X), atol=1e-6)
    assert ours.decision_function(X).shape == expected.decision_function(X).shape


def test_selection_keeps_all_that_a_lasso_keeps():
    X = np.random.default_rng(0).normal(size=(200, 6))
    y = X @ [9, 6, 1, 1, 0, 0]
    assert SelectFromModel(LinearRegression(l1=0.1)).fit(X, y).get_support().sum() == 4
    assert SelectFromModel(LinearRegression(l2=0.1)).fit(X, y).get_support().sum() == 2
    selector = SelectFromModel(LogisticRegression(l1_ratio=1)).fit(X, y > 0)
    assert_array_equal(selector.get_support(), selector.estimator_.coef_[0] != 0)


def test_alpha_is_the_reciprocal_of_c():
    X, y = simulate("logistic")
    for alpha, C in [(20, 0.05), (0, np.inf)]:
        expected = theirs(alpha=alpha).fit(X, y)
        assert_same_coefficients(LogisticRegression(alpha=alpha).fit(X, y), expected)
        assert_same_coefficients(LogisticRegression(C=C).fit(X, y), expected)


def test_a_search_over_a_pipeline_on_a_frame():
    X, y = simulate("softmax", n=101)
    frame, labels = pd.DataFrame(X, columns=["a", "b", "c"]), pd.Series(NAMES[y.astype(int)])

    def search(model):
        pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), model)
        grid = {"logisticregression__alpha": [100, 3, 0.01]}
        return GridSearchCV(pipeline, grid, scoring="neg_log_loss").fit(frame, labels)

    ours, expected = search(LogisticRegression()), search(theirs())
    assert_allclose(*(s.cv_results_["mean_test_score"] for s in (ours, expected)), rtol=1e-6)
    model = ours.best_estimator_[-1]
    assert model.feature_names_in_.tolist() == ["a", "b", "c"]
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[["c", "b", "a"]])


def test_folds_of_text_compile_nothing():
    """The folds differ in their rows, their vocabulary and their number of stored values."""
    rng = np.random.default_rng(0)
    words = rng.integers(0, 6000, (700, 25))
    texts, y = [" ".join(f"w{word}" for word in row) for row in words], words.min(1) < 150

    def scores(model):
        pipeline = make_pipeline(TfidfVectorizer(), model)
        return cross_val_score(pipeline, texts, y, cv=3, scoring="neg_log_loss")

    with compilations() as compiled:
        assert_allclose(scores(LogisticRegression(C=10)), scores(theirs(alpha=0.1)), rtol=1e-6)
    assert compiled == []


@pytest.mark.parametrize("model", [LinearRegression(), LogisticRegression()])
def test_plain_arrays_skip_scikit_learns_slow_checks(model, monkeypatch):
    X, y = simulate("logistic")
    expected = model.fit(X.tolist(), y.tolist()).coef_
    monkeypatch.delattr("sklearn.utils.validation.check_X_y")
    monkeypatch.delattr("jaxreg.sklearn.estimators.check_classification_targets")
    assert_array_equal(model.fit(X, y).coef_, expected)


def test_float32_is_fitted_in_float64_and_attributes_stay_numpys():
    X, y = simulate("linear", n=4100, p=17)
    with jax.enable_x64(True), compilations() as compiled:
        model = LinearRegression(fit_intercept=False).fit(X.astype(np.float32), y)
    assert compiled == []
    assert type(model.coef_) is type(model.fit_.coef) is np.ndarray
    assert_allclose(model.coef_, np.linalg.lstsq(X.astype(np.float32).astype(float), y)[0], 1e-6)


@pytest.mark.parametrize("model", [LinearRegression(), LogisticRegression()])
def test_a_failed_refit_leaves_no_stale_coefficients(model):
    X, y = simulate("logistic")
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    model.fit(frame, y)
    with pytest.raises(jaxreg.InputError):
        model.fit(frame[["c", "b", "a"]], y, sample_weight=0)
    with pytest.raises(NotFittedError):
        model.predict(frame[["c", "b", "a"]])


def test_failures_are_the_fitters_own():
    X, y = simulate("logistic")
    with pytest.raises(jaxreg.SeparationError, match=r"(?s)column 3 of X.*smaller C"):
        LogisticRegression(C=np.inf).fit(np.c_[X, y], y)
    with pytest.warns(jaxreg.CollinearityWarning, match="column 3 "):
        LinearRegression().fit(sparse.csr_array(np.c_[X, X[:, 0]]), y)


@pytest.mark.parametrize(
    ("model", "weight", "message"),
    [
        (LogisticRegression(C=0), None, "C must be"),
        (LogisticRegression(l1_ratio=2), None, "l1_ratio must be"),
        (LogisticRegression(scheme="ovr"), None, "scheme must be"),
        (LogisticRegression(class_weight={0: -1}), None, r"class_weight\[0\] is -1"),
        (LogisticRegression(class_weight={0: 0, 1: 0}), None, "no row any weight"),
        (LogisticRegression(alpha=-1), None, "alpha must be"),
        (LogisticRegression(alpha=2, C=2), None, "not both"),
        (LinearRegression(l2=[1.0, 2.0]), None, "each of the 3 columns"),
        (LinearRegression(l1=-1), None, "l1 is -1"),
        (LinearRegression(), -1, r"sample_weight\[0\] is -1"),
    ],
)
def test_bad_parameters_are_named(model, weight, message):
    with pytest.raises(jaxreg.InputError, match=message):
        model.fit(*simulate("logistic"), sample_weight=weight)


def test_without_scikit_learn_the_extra_is_named():
    code = "import sys; sys.modules['sklearn'] = None; import jaxreg.sklearn"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "[sklearn]" in result.stderr
