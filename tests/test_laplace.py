"""`laplace` against autodiff of the objective, written out densely."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from ways import compiled

import jaxreg
from jaxreg import InputError, families, laplace

N, P, K = 40, 3, 3
rng = np.random.default_rng(0)
X = rng.normal(size=(N, P)) * [1, 3, 0.2] + [0, 10, 0]
CLASSES = (X[:, :1] * [0, 1, -1] + rng.gumbel(size=(N, K))).argmax(1) * 1.0
Y, LABELS = 50 * (X[:, 0] + rng.normal(size=N)), (CLASSES == 1) * 1.0
WEIGHTS, L2 = rng.integers(0, 4, N) * 0.7, np.array([0.1, 0.0, 0.02])
OFFSET = rng.normal(0.5, 0.3, N)

FAMILIES = {
    "logistic": (families.Binomial(), LABELS, lambda z, y: jnp.logaddexp(0, z) - y * z),
    "probit": (
        families.Binomial("probit"),
        LABELS,
        lambda z, y: -jax.scipy.stats.norm.logcdf((2 * y - 1) * z),
    ),
    "poisson": (families.Poisson(), CLASSES, lambda z, y: jnp.exp(z) - y * z),
    "custom": (
        families.Custom(lambda z, y: jnp.hypot(20, z - y)),
        Y,
        lambda z, y: jnp.hypot(20, z - y),
    ),
    "linear": (None, Y, lambda z, y: (z - y) ** 2 / 2),
}


def with_ones(X):
    return np.c_[np.ones(len(X)), X]


def inverse_hessian(X, curvatures, l2, total):
    X1 = with_ones(X.astype(float))
    ridge = np.diag(np.r_[0, np.broadcast_to(l2, X.shape[1])])
    return np.linalg.inv(X1.T * curvatures @ X1 + total * ridge)


@pytest.mark.parametrize("name", FAMILIES)
def test_covariance_is_the_inverse_hessian_of_the_summed_objective(name, x64):
    (family, y, loss), options = FAMILIES[name], {"weights": WEIGHTS, "offset": OFFSET, "l2": L2}
    design = np.where(WEIGHTS[:, None] > 0, X, np.nan)
    fit = (
        jaxreg.fit_glm(design, y, family, **options)
        if family
        else jaxreg.fit_linear(design, y, **options)
    )

    def objective(theta):
        ridge = WEIGHTS.sum() * L2 @ theta[1:] ** 2 / 2
        return WEIGHTS @ loss(with_ones(X) @ theta + OFFSET, y) + ridge

    wanted = np.linalg.inv(jax.jit(jax.hessian(objective))(np.r_[fit.intercept, fit.coef]))
    got = laplace(fit, design, y, **options, level=0.9)
    assert_allclose(got.covariance, wanted, rtol=1e-9)
    sd = np.diag(wanted)[1:] ** 0.5
    assert_allclose(got.conf_high.coef, fit.coef + special.ndtri(0.95) * sd)
    assert_allclose(got.p_value.coef, 2 * special.ndtr(-abs(fit.coef) / sd))


def softmax_covariance(fit, X, l2):
    """That of the contrasts with class 0. Only the intercepts' common shift is flat."""
    X1, logits = with_ones(X.astype(float)), X.astype(float) @ np.float64(fit.coef) + fit.intercept
    p, q = special.softmax(np.float64(logits), 1), X1.shape[1]
    rows = p[:, :, None] * (np.eye(K) - p[:, None])
    hessian = np.einsum("ikl,ia,ib->kalb", rows, X1, X1, optimize=True).reshape(K * q, -1)
    hessian += len(X) * l2 * np.diag(np.tile(np.arange(q) > 0, K))
    contrasts = np.kron(np.c_[-np.ones(K - 1), np.eye(K - 1)], np.eye(q))
    return contrasts @ np.linalg.pinv(hessian, rtol=1e-13, hermitian=True) @ contrasts.T


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-8), (np.float32, 1e-3)])
@pytest.mark.parametrize("width", [P, 60])
def test_softmax_has_the_covariance_of_its_contrasts(width, dtype, rtol):
    """The wide features have a low rank, so that the ridge alone holds most directions."""
    mixture = np.random.default_rng(1).normal(size=(P, width)) / 10
    design = (X @ mixture).astype(dtype)
    fit = jaxreg.fit_multiclass(design, CLASSES.astype(dtype), l2=1e-3)
    got, wanted = laplace(fit, design, CLASSES, l2=1e-3), softmax_covariance(fit, design, 1e-3)
    assert got.covariance.dtype == dtype
    assert_allclose(got.covariance, wanted, rtol=rtol, atol=rtol * wanted.diagonal().min())
    variances = np.sum(
        with_ones(design) @ wanted[-width - 1 :, -width - 1 :] * with_ones(design), 1
    )
    assert_allclose(jaxreg.prediction_se(got, design)[:, 1] ** 2, variances, rtol=10 * rtol)


@pytest.mark.parametrize("copies", [1, 700])
@pytest.mark.parametrize("scheme", ["one_vs_rest", "baseline"])
def test_each_separate_fit_has_the_prior_of_its_own_rows(scheme, copies):
    design, y = np.tile(X, (copies, 1)), np.tile(CLASSES, copies)
    fit = jaxreg.fit_multiclass(design, y, scheme=scheme, l2=L2)
    rows = np.isin(y, [0, 2]) | (scheme == "one_vs_rest")
    p = special.expit(design[rows] @ fit.coef[:, 2] + fit.intercept[2])
    wanted = inverse_hessian(design[rows], p * (1 - p), L2, rows.sum())
    assert_allclose(laplace(fit, design, y, l2=L2).covariance[-4:, -4:], wanted, rtol=1e-9)


def test_responses_share_a_covariance_whatever_their_units():
    y = np.c_[Y, 1e-9 * LABELS]
    got = laplace(jaxreg.fit_linear(X, y, l2=0.1), X, y, l2=0.1)
    assert_allclose(got.se.coef.T**2, [np.diag(inverse_hessian(X, 1, 0.1, N))[1:]] * 2)


def test_weights_set_the_noise_and_an_unseen_column_keeps_its_prior():
    design, weights = np.c_[X[:2], [0, 0]], np.full(2, 1 / 9)
    fit = jaxreg.fit_linear(design, Y[:2], weights=weights, l2=4.5, intercept=False)
    got = laplace(fit, design, Y[:2], weights, l2=4.5)
    assert_allclose(
        got.covariance[1:, 1:], np.linalg.inv(design.T @ design / 9 + np.eye(4)), atol=1e-12
    )


def test_with_no_penalty_it_is_the_classical_covariance():
    fit = jaxreg.fit_logistic(X, LABELS)
    assert_allclose(laplace(fit, X, LABELS).covariance, jaxreg.infer(fit, X, LABELS).covariance)


def test_draws_have_the_mean_and_the_covariance():
    posterior = laplace(jaxreg.fit_multiclass(X, CLASSES, l2=0.1), X, CLASSES, l2=0.1)
    draws = jax.jit(jax.vmap(posterior.draw))(jax.random.split(jax.random.key(0), 20_000))
    flat = np.concatenate([draws.intercept[:, None], draws.coef], 1).mT[:, 1:].reshape(20_000, -1)
    centre = np.r_[[posterior.estimate.intercept], posterior.estimate.coef].T.ravel()
    white = np.linalg.solve(np.linalg.cholesky(posterior.covariance), (flat - centre).T)
    assert_allclose(white @ white.T / 20_000, np.eye(8), atol=0.04)
    assert_allclose(white.mean(1), 0, atol=0.03)

    y = np.c_[Y, Y]
    fit = jaxreg.fit_linear(X, y, l2=0.1, intercept=False)
    one = laplace(fit, X, y, l2=0.1).draw(jax.random.key(0))
    assert_array_equal(one.intercept, 0)
    assert (one.coef[:, 0] != one.coef[:, 1]).all()


@pytest.mark.parametrize("scheme", ["softmax", "baseline", "one_vs_rest"])
def test_a_draw_from_a_sharp_posterior_predicts_as_the_fit_does(scheme):
    weights = np.full(N, 1e12)
    fit = jaxreg.fit_multiclass(X, CLASSES, scheme=scheme, weights=weights, l2=0.1)
    drawn = laplace(fit, X, CLASSES, weights, l2=0.1).draw(jax.random.key(0))
    wanted = jaxreg.predict_proba(fit, X)
    assert_allclose(jaxreg.predict_proba(drawn, X, model=scheme), wanted, rtol=1e-4)


def test_a_draw_needs_one_key():
    posterior = laplace(jaxreg.fit_linear(X, Y), X, Y)
    for key in (0, rng, jax.random.split(jax.random.key(0))):
        with pytest.raises(InputError, match="key must be one random key"):
            posterior.draw(key)


def test_prediction_errors_take_one_row_or_any_leading_axes():
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    posterior = laplace(jaxreg.fit_linear(frame, Y, l2=0.1), frame, Y, l2=0.1)
    covariance = inverse_hessian(X, np.ones(N), 0.1, N)
    wanted = np.sqrt((with_ones(X) @ covariance * with_ones(X)).sum(1))
    assert_allclose(jaxreg.prediction_se(posterior, X.reshape(4, -1, P)), wanted.reshape(4, -1))
    assert_allclose(jaxreg.prediction_se(posterior, frame.iloc[1]), wanted[1], strict=True)
    by_row = jax.vmap(lambda row: jaxreg.prediction_se(posterior, row))(X)
    assert_allclose(by_row, wanted, rtol=1e-5)
    for rows, message in [
        (frame.iloc[1][::-1], "'c' is column 0"),
        (X[:, 0], "needs 3 columns"),
        (sparse.csr_array(X), "must be a dense array"),
    ]:
        with pytest.raises(InputError, match=message):
            jaxreg.prediction_se(posterior, rows)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_wrong_ridge_shows_even_where_it_hardly_moves_the_optimum(dtype):
    design, y = np.c_[X, X[:, 0]].astype(dtype), LABELS.astype(dtype)
    fit = jaxreg.fit_logistic(design, y, l2=1e-4)
    assert_allclose(laplace(fit, design, y, l2=1e-4).se.coef[0] ** -2, 2 * N * 1e-4, rtol=0.01)
    with pytest.raises(InputError, match="with this l2"):
        laplace(fit, design, y, l2=3e-4)


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"l2": 0.1}, {"l2": None}, "pass the l2 that it was made with"),
        ({"l2": 0.1}, {"l2": 0.1 * N}, "on the mean loss"),
        ({"l2": 0.1}, {"y": 1 - LABELS}, "not made from these data"),
        ({"l2": 0.1}, {"l2": -0.1}, "l2 is -0.1"),
        ({"l2": 0.1}, {"l2": [0.1, 0.1]}, "one for each of the 3 columns"),
        ({"l2": 0.1}, {"weights": 0 * WEIGHTS}, "All weights are 0"),
        ({"l2": 0.1}, {"level": 95}, "level is 95"),
        ({"l2": 0.1, "offset": OFFSET}, {}, "made with an offset"),
        ({"l1": 0.01}, {"l2": None}, "l1 has no Laplace"),
        ({"l1": 1e-3, "l2": 0.1}, {}, "l1 has no Laplace"),
        ({"l1": 10.0, "l2": 0.1}, {}, "l1 has no Laplace"),
        ({}, {}, "made without a penalty"),
        ({"firth": True}, {"l2": None}, "Firth"),
        ({"l2": L2}, {"X": pd.DataFrame(X), "l2": pd.Series(L2, [2, 1, 0])}, "index of l2"),
    ],
)
def test_refusals_name_the_cause(options, change, message):
    fit = jaxreg.fit_logistic(X, LABELS, **options)
    with pytest.raises(InputError, match=message):
        laplace(**{"fit": fit, "X": X, "y": LABELS, "l2": 0.1, **change})


def test_a_traced_batch_holds_nan_for_a_wrong_ridge():
    """One column is so small that its own scale would overflow the ridge."""
    design = np.float32(X * [1, 1, 1e-30])
    fit = jaxreg.fit_logistic(design, LABELS.astype(int), l2=0.1)
    errors = jax.jit(jax.vmap(lambda l2: laplace(fit, design, LABELS, l2=l2).se.coef))
    got = errors(jnp.array([0.1, 0.2, 0, -0.1, jnp.nan]))
    p = special.expit(design @ np.float64(fit.coef) + float(fit.intercept))
    assert_allclose(
        got[0] ** 2, np.diag(inverse_hessian(design, p * (1 - p), 0.1, N))[1:], rtol=1e-4
    )
    assert np.isnan(got[1:]).all()


@pytest.mark.parametrize(
    "way",
    [
        sparse.csc_array,
        pytest.param(lambda X: compiled(sparse.csr_array(X)), marks=pytest.mark.slow),
    ],
)
def test_sparse_features_give_the_same(way):
    design = X * (np.random.default_rng(2).random(X.shape) < 0.4)
    fit = jaxreg.fit_logistic(design, LABELS, weights=WEIGHTS, l2=0.1)
    got, wanted = (laplace(fit, x, LABELS, WEIGHTS, l2=0.1) for x in (way(design), design))
    assert_allclose(got.covariance, wanted.covariance, rtol=1e-10)
