"""Types, shapes, the precision rule, and what each error says."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data import MODELS, SCHEMES, N, fitter, reference, simulate, stacked, standardised_error
from numpy.testing import assert_allclose
from scipy import sparse

import jaxreg
from jaxreg import InputError, SeparationError, Status

X, Y = simulate("logistic")
ONES = np.ones(N)


def with_value(array, index, value):
    array = np.array(array, float)
    array[index] = value
    return array


def test_import_is_light_and_changes_no_setting():
    code = (
        "import sys, jax; before = dict(jax.config.values); import jaxreg;"
        "assert all(jax.config.values[k] == v for k, v in before.items());"
        "assert not {'pandas', 'formulaic', 'matplotlib', 'sklearn'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("convert", "kind", "dtype"),
    [
        (np.asarray, np.ndarray, np.float64),
        (np.ndarray.tolist, np.ndarray, np.float64),
        (np.asfortranarray, np.ndarray, np.float64),
        (lambda a: a.astype(object), np.ndarray, np.float64),
        (lambda a: a.astype(">f8"), np.ndarray, np.float64),
        (lambda a: (100 * a).astype(np.int64) + 10**12, np.ndarray, np.float64),
        (lambda a: jnp.asarray(100 * a, jnp.int32) + 10**9, np.ndarray, np.float64),
        (lambda a: a > 0, np.ndarray, np.float64),
        (lambda a: a.astype(np.float32), jax.Array, np.float32),
        (lambda a: a.astype(np.float16), jax.Array, np.float32),
        (lambda a: jnp.asarray(a, jnp.bfloat16), jax.Array, np.float32),
    ],
)
def test_features_keep_their_precision(convert, kind, dtype):
    features = convert(X)
    fit = jaxreg.fit_logistic(features, Y, weights=ONES)
    for result in (fit.coef, jaxreg.predict_proba(fit, features)):
        assert isinstance(result, kind)
        assert result.dtype == dtype
    error = standardised_error(fit, reference("logistic", features, Y), features)
    assert error < (1e-8 if dtype == np.float64 else 1e-4)
    assert not jax.enable_x64.value


@pytest.mark.parametrize("kind", ["float64", "integer", "offset"])
def test_a_precise_response_is_not_rounded_to_the_features_precision(kind):
    features, y = X.astype(np.float32), 10**12 + Y.astype(np.int64)
    y, offset = {
        "float64": (1.0 * y, None),
        "integer": (y, None),
        "offset": (np.float32(0 * Y), -1.0 * y),
    }[kind]
    fit = jaxreg.fit_linear(features, y, weights=ONES, offset=offset)
    assert_allclose(fit.coef, reference("linear", features, Y)[1:], rtol=1e-9)


@pytest.mark.parametrize("labels", [Y > 0, Y.astype(np.uint8), Y[:, None], Y.tolist()])
def test_labels_in_any_form(labels):
    fit = jaxreg.fit_logistic(X, labels, weights=ONES[:, None])
    assert_allclose(stacked(fit), reference("logistic", X, Y), atol=1e-9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": X[:, 0]}, r"X must have shape .* X\[:, None\]"),
        ({"X": X[:0], "y": Y[:0]}, "X has no rows"),
        ({"X": X[:, :0], "intercept": False}, "no columns"),
        ({"X": X.astype(str)}, "X must hold real numbers"),
        ({"X": X.astype(str).astype(object)}, "X must hold real numbers"),
        ({"X": X + 0j}, "X must hold real numbers"),
        ({"X": [[1, 2], [3]]}, "X is not a rectangular array"),
        ({"y": sparse.csr_array(Y[:, None])}, "y is sparse"),
        ({"y": Y[1:]}, r"y has shape \(59,\), but needs shape \(60,\)"),
        ({"y": np.zeros((60, 2, 2))}, "y has shape"),
        ({"weights": 1.0}, "weights has shape"),
        ({"offset": np.ones((N, 2))}, "offset has shape"),
        ({"l2": [1, 2]}, "l2 must be one number, or one for each of the 3 columns"),
        ({"tol": [1, 2]}, "tol must be one number"),
        ({"max_steps": 2.5}, "max_steps must be an int"),
        ({"init": np.zeros(3)}, "init must be a Params"),
        ({"init": jaxreg.Params(np.zeros(2), 0.0)}, "init has coef of shape"),
        ({"intercept": "no"}, "intercept must be True or False"),
        ({"optimizer": "adam"}, "optimizer must be an optax optimizer"),
        ({"sample_weight": ONES}, "sample_weight is not an option"),
    ],
)
@pytest.mark.parametrize("traced", [False, True])
def test_wrong_shapes_and_options(change, message, traced):
    def call():
        return jaxreg.fit_logistic(**{"X": X, "y": Y, "check": False} | change)

    with pytest.raises(InputError, match=message):
        (jax.jit(call) if traced else call)()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": with_value(X, ([7, 9], [2, 0]), np.nan)}, r"X\[7, 2\] \(row 7, column 2\) is nan"),
        ({"X": with_value(X, (5, 1), -np.inf)}, r"X\[5, 1\] .* is -inf"),
        ({"X": np.ma.masked_array(X, with_value(0 * X, (4, 0), 1))}, r"X\[4, 0\]"),
        ({"y": with_value(Y, 3, np.nan)}, r"y\[3\] is nan"),
        ({"y": with_value(Y, 3, -1)}, r"y\[3\] is -1, but labels must be 0 or 1"),
        ({"y": with_value(Y, 3, 1.5)}, r"y\[3\] is 1.5"),
        ({"weights": with_value(ONES, 8, -1)}, r"weights\[8\] is -1"),
        ({"weights": with_value(ONES, 8, np.inf)}, r"weights\[8\] is inf"),
        ({"weights": 0 * ONES}, "All weights are 0"),
        ({"offset": with_value(ONES, 2, np.inf)}, r"offset\[2\] is inf"),
        ({"l2": -0.001}, "l2 is -0.001"),
        ({"l2": np.nan}, "l2 is nan"),
        ({"tol": 0}, "tol is 0"),
        ({"max_steps": -1}, "max_steps is -1"),
    ],
)
def test_wrong_values(change, message):
    arguments = {
        "X": X,
        "y": Y,
        "weights": ONES,
        "offset": ONES,
        "l2": 0,
        "tol": 1e-6,
        "max_steps": 50,
    }
    with pytest.raises(InputError, match=message):
        jaxreg.fit_logistic(**arguments | change)
    assert jaxreg.fit_logistic(**arguments | change, check=False).status == Status.INVALID_INPUT


def test_weights_that_float32_cannot_hold():
    with pytest.raises(InputError, match="weights has values outside the range of float32"):
        jaxreg.fit_logistic(X.astype(np.float32), Y, weights=with_value(ONES, 0, 1e-60))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("label", [-1, 3, 1.5, np.nan])
def test_wrong_class_codes(scheme, label):
    y = with_value(simulate(scheme)[1], 4, label)
    with pytest.raises(InputError, match=r"y\[4\] is"):
        fitter(scheme)(X, y, weights=ONES)
    assert fitter(scheme)(X, y, weights=ONES, check=False).status == Status.INVALID_INPUT


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("absent", [(0,), (2,), (0, 1)])
def test_absent_classes(scheme, absent):
    y = simulate(scheme)[1]
    with pytest.raises(SeparationError, match="No row with weight has class") as caught:
        fitter(scheme)(X, y, weights=1.0 * ~np.isin(y, absent), l2=0.1)
    assert pickle.loads(pickle.dumps(caught.value)).classes == absent


def test_counting_classes():
    y = simulate("softmax")[1]
    assert jaxreg.fit_multiclass(
        X, with_value(y, 0, 99), weights=with_value(ONES, 0, 0)
    ).coef.shape == (3, 3)
    with pytest.raises(SeparationError, match=r"classes 3, 4, .*\.\.\."):
        jaxreg.fit_multiclass(X, with_value(y, 0, 999))
    with pytest.raises(InputError, match="y has the label 1000000000"):
        jaxreg.fit_multiclass(X, with_value(y, 0, 1e9))
    with pytest.raises(InputError, match="Pass num_classes"):
        jax.jit(jaxreg.fit_multiclass)(X, y)
    with pytest.raises(InputError, match="scheme must be one of"):
        jaxreg.fit_multiclass(X, y, scheme="ovr")


@pytest.mark.parametrize("model", MODELS[1:])
def test_separation_names_the_column_and_the_remedy(model):
    X, y = simulate(model)
    X[:, 1] = (y == y.max()) & (np.arange(N) < 30)
    with pytest.raises(SeparationError, match=r"column 1 of X.*l2") as caught:
        fitter(model)(X, y, weights=ONES)
    assert caught.value.columns == (1,)
    assert model == "logistic" or 2 in caught.value.classes
    fit = fitter(model)(X, y, weights=ONES, l2=1e-5)
    assert standardised_error(fit, reference(model, X, y, l2=1e-5), X) < 1e-6


@pytest.mark.parametrize("model", ["logistic", "softmax"])
def test_complete_separation_names_only_the_columns_that_it_needs(model):
    y = np.where(X[:, 1] > 0, 1, 0 if model == "logistic" else 2 * Y)
    with pytest.raises(SeparationError) as caught:
        fitter(model)(X, 1.0 * y, weights=ONES)
    assert caught.value.columns == (1,)


def test_baseline_aliases_a_column_only_in_the_pairs_where_it_is_constant():
    X, y = simulate("baseline")
    X[y != 2, 2] = 0
    with pytest.warns(jaxreg.CollinearityWarning, match="some class against class 0: column 2"):
        fit = fitter("baseline")(X, y, weights=ONES)
    assert fit.coef[2, 1] == 0
    assert_allclose(stacked(fit)[:, 2], reference("logistic", X, y == 2, y != 1), atol=1e-8)


def test_running_out_of_steps():
    options = {"weights": ONES, "offset": ONES, "l2": 0, "tol": 1e-6, "max_steps": 1}
    with pytest.raises(jaxreg.ConvergenceError, match=r"in 1 step\. Try a larger max_steps"):
        jaxreg.fit_logistic(X, Y, **options)
    last = jaxreg.fit_logistic(X, Y, **options, check=False)
    assert last.status == Status.NOT_CONVERGED
    assert 1e-3 < standardised_error(last, reference("logistic", X, Y), X) < 0.5


def test_sizes_past_the_limits_are_refused():
    wide = np.zeros((N, 20_000))
    with pytest.raises(InputError, match=r"3\.2 GB"):
        jaxreg.fit_logistic(wide, Y)
    with pytest.raises(InputError, match=r"firth needs .* 3\.2 GB"):
        jaxreg.fit_logistic(wide, Y, firth=True, l2=1)
