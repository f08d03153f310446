"""Two processes that talk over the loopback interface, each holding half of the rows."""

import numpy as np
import pytest
from data import N, simulate
from devices import EXPLICIT, assert_close, elsewhere, mesh, processes, split

import jaxreg

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def workers():
    with processes(2, devices_each=1) as call:
        yield call


def logistic_data():
    return [x.astype(np.float32) for x in (*simulate("logistic"), np.ones(N))]


def fit_halves(X, y, weights):
    X, y, weights = split(mesh(EXPLICIT), X, y, weights)
    assert not X.is_fully_addressable
    return jaxreg.fit_logistic(X, y, weights=weights)


@elsewhere
def test_both_get_the_answers_of_one_process(workers):
    def analyse(X, y, weights, labels):
        fit = jaxreg.fit_logistic(X, y, weights=weights)
        inference = jaxreg.infer(fit, X, y, weights, None, "cluster", clusters=labels)
        return fit.params, inference.se, jaxreg.predict_proba(fit, X)

    data = *logistic_data(), np.arange(N, dtype=np.int32) % 7
    *shared, p = analyse(*split(mesh(EXPLICIT), *data))
    *expected, all_p = analyse(*data)
    assert_close(shared, expected)
    [own] = p.addressable_shards
    assert len(own.data) == N // 2
    assert_close(own.data, all_p[own.index])


@pytest.mark.parametrize(
    ("array", "place", "value", "message"),
    [
        (0, (47, 2), np.inf, r"X\[47, 2\] \(row 47, column 2\) is inf"),
        (1, 31, 2, r"y\[31\] is 2, but labels"),
        (2, 3, -1, r"weights\[3\] is -1"),
    ],
)
@elsewhere
def test_both_name_a_bad_value_that_one_holds(workers, array, place, value, message):
    data = logistic_data()
    data[0][1], data[2][1] = np.nan, 0
    data[array][place] = value
    with pytest.raises(jaxreg.InputError, match=message):
        fit_halves(*data)


@elsewhere
def test_prediction_and_inference_name_a_bad_value(workers):
    X, y, weights = logistic_data()
    fit = fit_halves(X, y, weights)
    X[47, 2] = np.nan
    X, y, weights = split(mesh(EXPLICIT), X, y, weights)
    with pytest.raises(jaxreg.InputError, match=r"X\[47, 2\]"):
        jaxreg.predict_proba(fit, X)
    with pytest.raises(jaxreg.InputError, match=r"X\[47, 2\]"):
        jaxreg.infer(fit, X, y, weights, var_weights=weights)


@elsewhere
def test_both_name_what_separates(workers):
    X, y, weights = logistic_data()
    with pytest.raises(jaxreg.SeparationError, match="column 1 of X"):
        fit_halves(X, np.float32(X[:, 1] > 0), weights)
    with pytest.raises(jaxreg.SeparationError, match="No row with weight has class 1"):
        fit_halves(X, y, 1 - y)


@elsewhere
def test_both_warn_of_a_collinear_column(workers):
    X, y, weights = logistic_data()
    X[:, 2] = 2 * X[:, 0]
    with pytest.warns(jaxreg.CollinearityWarning, match="column 2"):
        fit_halves(X, y, weights)


@elsewhere
def test_classes_are_counted_and_integers_judged_over_both_halves(workers):
    X, _, weights = logistic_data()
    y = np.arange(N, dtype=np.int32) // 20
    y[0], weights[0] = 9, 0
    X, y, weights, huge = split(mesh(EXPLICIT), X, y, weights, y * 2**24)
    assert jaxreg.fit_multiclass(X, y, weights=weights).coef.shape == (3, 3)
    fit = jaxreg.fit_linear(X, huge)
    assert fit.coef.dtype == np.float64
    assert jaxreg.predict(fit, X).sharding.spec[0] == "data"
