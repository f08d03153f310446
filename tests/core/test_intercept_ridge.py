"""A penalised intercept, which is the coefficient of a column of ones; and fits to no rows."""

import jax
import numpy as np
import optax
import pytest
from data import MODELS, K, N, P, fitter, reference, simulate, stacked
from numpy.testing import assert_allclose
from scipy import sparse, special
from ways import both_ways_in_full, both_ways_with

import jaxreg
from jaxreg import InputError, SeparationError, Status

RIDGES = {"l2": 0.05, "intercept_l2": 0.3}
EACH = np.array([0.3, 0.05, 0.05, 0.05])


def lacking(model):
    """Data with no row of the last class."""
    X, y = simulate(model)
    return X + 1, y if model == "linear" else np.minimum(y, K - 2) * (model != "logistic")


def bordered(X):
    return np.column_stack([np.ones(len(X)), X])


def expected(model, X, y, weights=None, l2=EACH):
    return reference(model, bordered(X), y, weights, l2=l2, intercept=False)[1:]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("model", MODELS)
def test_an_absent_class_has_an_answer(model, dtype):
    X, y = lacking(model)
    fit = fitter(model)(X.astype(dtype), y.astype(dtype), **RIDGES)
    assert fit.has_intercept
    assert fit.coef.dtype == dtype
    assert_allclose(stacked(fit), expected(model, X, y), atol=1e-6 if dtype is np.float64 else 1e-3)


@both_ways_in_full
def test_sparse_rows(way):
    X, y = lacking("logistic")
    X = np.where(X > 1.5, X, 0)
    fit = jaxreg.fit_logistic(way(sparse.csr_array(X)), y, **RIDGES)
    assert_allclose(stacked(fit), expected("logistic", X, y), atol=1e-6)
    zeros = jaxreg.fit_logistic(sparse.csr_array(0 * X), y, **RIDGES)
    assert_allclose(stacked(zeros), expected("logistic", 0 * X, y), atol=1e-6)


def test_flags_and_refusals():
    X, y = simulate("logistic")
    assert not jaxreg.fit_logistic(X, y, intercept_l2=0).penalised
    with pytest.raises(InputError, match="penalised"):
        jaxreg.infer(jaxreg.fit_logistic(X, y, intercept_l2=1), X, y)
    with pytest.raises(SeparationError, match="intercept_l2 > 0"):
        jaxreg.fit_logistic(X, 0 * y, l2=1, intercept_l2=0)
    with pytest.raises(SeparationError, match="separated by column"):
        jaxreg.fit_logistic(abs(X[:, :1]), 0 * y, intercept_l2=1)
    for call, message in [
        (lambda: jaxreg.fit_logistic(X, y, intercept_l2=-1), "intercept_l2 is -1"),
        (lambda: jaxreg.fit_logistic(X, y, intercept_l2=[1, 1]), "must be one number"),
        (lambda: jaxreg.fit_logistic(X, y, intercept_l2=1, intercept=False), "intercept is False"),
        (lambda: jaxreg.fit_batches([(X, y)], "logistic", **RIDGES), "takes no intercept_l2"),
        (
            lambda: jaxreg.cross_validate(None, X, X[:, 0], l1=0, folds="loo", intercept_l2=1),
            "takes no intercept_l2",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parametrize("model", ["linear", "softmax", "one_vs_rest"])
def test_paths_cross_validation_and_the_bootstrap(model):
    (X, y), folds = lacking(model), np.arange(N) % 2
    options = {"intercept_l2": 0.3, "num_classes": None if model == "linear" else K}
    path = jaxreg.fit_path(X, y, model, length=3, ratio=0.9, standardise=True, **options)
    assert [bool(fit.coef.any()) for fit in path] == [False, True, True]
    last = fitter(model)(X, y, l1=path.l1[2] * X.std(0), intercept_l2=0.3)
    assert_allclose(stacked(path[2]), stacked(last), atol=1e-6)

    found = jaxreg.cross_validate(None, X, y, model, l2=[0.05], folds=folds, **options)
    z = bordered(X[::2]) @ expected(model, X, y, folds)
    if model == "linear":
        losses = (z - y[::2]) ** 2
    else:
        losses = jaxreg.softmax_loss(z if model == "softmax" else special.log_expit(z), y[::2])
    assert_allclose(found.scores[0, 0], losses.mean(), rtol=1e-6)

    key = jax.random.key(0)
    counts = N * jaxreg.bootstrap(key, X[:, :0], np.eye(N), "linear", 2).intercept[1]
    fits = jaxreg.bootstrap(key, X, y, model, 2, l2=0.05, **options)
    wanted = expected(model, X, y, counts.round())
    assert_allclose(np.concatenate([fits.intercept[1:], fits.coef[1]]), wanted, atol=1e-6)


def test_bootstrap_with_an_aliased_column():
    X, y = simulate("logistic")
    fits = jaxreg.bootstrap(
        jax.random.key(0), X[:, [0, 0]], y, "logistic", 2, intercept_l2=1, check=False
    )
    assert fits.aliased.tolist() == [[False, True]] * 2
    assert (fits.status == Status.OK).all()


@both_ways_with("model", ["logistic", "softmax"])
def test_laplace(way, model):
    X, y = lacking(model)
    fit = fitter(model)(X, y, **RIDGES)
    Z, p = bordered(X), jaxreg.predict_proba(fit, X)
    if model == "logistic":
        wanted = np.linalg.inv(Z.T @ (Z * (p * (1 - p))[:, None]) + N * np.diag(EACH))
    else:
        rows = p[:, :, None] * (np.eye(K) - p[:, None])
        hessian = np.einsum("nkl,ni,nj->kilj", rows, Z, Z).reshape(K * (P + 1), -1)
        contrasts = np.kron(np.eye(K)[1:] - np.eye(K)[0], np.eye(P + 1))
        wanted = contrasts @ np.linalg.solve(hessian + N * np.diag(np.tile(EACH, K)), contrasts.T)
    posterior = jaxreg.laplace(fit, way(X), y, **RIDGES)
    assert_allclose(posterior.covariance, wanted, atol=1e-9)
    assert_allclose(posterior.se.intercept, np.sqrt(np.diag(wanted)[:: P + 1]).squeeze())
    with pytest.raises(InputError, match="intercept_l2"):
        jaxreg.laplace(fit, X, y, l2=0.05)


@pytest.mark.parametrize("model", MODELS)
def test_no_rows_give_the_prior(model):
    X, y = simulate(model)
    idle = {"X": X * np.nan, "y": y, "weights": np.zeros(N)}
    for rows in (idle, {"X": X[:0], "y": y[:0]}):
        for penalties in (RIDGES, {"l1": 0.1, "intercept": False}):
            fit = fitter(model)(**rows, **penalties)
            assert (fit.status, fit.loss, stacked(fit).any()) == (Status.OK, 0, False)
        for penalties in ({"l2": 1}, {"l2": [1, 1, 0], "intercept_l2": 1}):
            with pytest.raises(InputError, match=r"nothing to fit.* intercept_l2 > 0"):
                fitter(model)(**rows, **penalties)
    with pytest.raises(InputError, match="l2 is inf"):
        fitter(model)(**idle, l2=np.inf, intercept=False)
    with pytest.raises(InputError, match="prior's precision is l2 times the total weight"):
        jaxreg.laplace(fitter(model)(**idle, **RIDGES), **idle, **RIDGES)
    with pytest.raises(InputError, match="nothing to resample"):
        jaxreg.bootstrap(jax.random.key(0), **idle, model=model, **RIDGES)


def test_a_pair_of_absent_classes():
    X, y = simulate("softmax")
    fit = jaxreg.fit_multiclass(X, 0 * y + 1, K, "baseline", **RIDGES)
    assert_allclose(stacked(fit)[:, 1], expected("logistic", X, 0 * y + 1), atol=1e-6)
    assert not stacked(fit)[:, 2].any()
    with pytest.raises(InputError, match="class 0 or class 2, so their fit has no rows"):
        jaxreg.fit_multiclass(X, 0 * y + 1, K, "baseline", intercept=False)


@pytest.mark.slow
def test_an_optimizer_has_the_prior_too():
    X, y = simulate("logistic")
    fit = jaxreg.fit_logistic(X, y, weights=0 * y, optimizer=optax.sgd(0.5), **RIDGES)
    assert not stacked(fit).any()


@pytest.mark.slow
@pytest.mark.parametrize(("model", "dtype"), [("logistic", "f4"), ("softmax", "f8")])
def test_a_batch_under_jit_and_grad(model, dtype, x64):
    X, y = lacking(model)

    def intercept(X, intercept_l2, weights):
        fit = fitter(model)(X, y, weights=weights, l2=0.05, intercept_l2=intercept_l2)
        return fit.intercept.ravel()[0], fit.status

    each = jax.vmap(jax.value_and_grad(intercept, (0, 1, 2), has_aux=True), (None, 0, 0))
    arguments = X, np.array([0.3, 0.3, 0]), np.outer([1, 0, 1], np.ones(N))
    (values, status), slopes = jax.jit(each)(*(x.astype(dtype) for x in arguments))
    assert status[:2].tolist() == [Status.OK] * 2
    assert status[2] == Status.SEPARATED
    low, high = (
        expected(model, X, y, l2=EACH + h * np.eye(4)[0]).ravel()[0] for h in (-1e-5, 1e-5)
    )
    tolerance = 1e-3 if dtype == "f4" else 1e-6
    assert_allclose([values[0], slopes[1][0]], [(low + high) / 2, (high - low) / 2e-5], tolerance)
    assert not any(x[1].any() for x in (values, *slopes))
