"""Derivatives of `infer`, `influence` and `laplace`, against differences and dense autodiff."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose
from ways import slow

import jaxreg
from jaxreg import InputError, families, infer, influence, laplace

N, K = 48, 3
rng = np.random.default_rng(0)
X = rng.normal(size=(N, 3)) + np.array([0, 5, 0])
CLASSES = (X[:, :1] * [0, 0.7, -0.7] + rng.gumbel(size=(N, K))).argmax(1) * 1.0
Y, LABELS = X[:, 0] + rng.normal(size=N), (CLASSES == 1) * 1.0
WEIGHTS = np.where(np.arange(N) % 8, rng.uniform(1, 3, N), 0)
IDLE, GROUPS = WEIGHTS == 0, np.arange(N) % 3


def fit_model(model, X, y, **options):
    if model == "linear":
        return jaxreg.fit_linear(X, y, **options)
    if model in ("logit", "probit"):
        return jaxreg.fit_glm(X, y, families.Binomial(model), **options)
    return jaxreg.fit_multiclass(X, y, K, model, **options)


def figures(kind, fit, X, y, weights, l2=None):
    if kind == "influence":
        return [x[~IDLE] for x in influence(fit, X, y, weights)]
    if kind == "laplace":
        got = laplace(fit, X, y, weights, l2=l2)
    else:
        got = infer(fit, X, y, weights, cov=kind, clusters=GROUPS if kind == "cluster" else None)
    if kind == "HC2":
        slopes = np.arange(got.estimated.size) % 4 == 1
        return [jaxreg.wald_test(got, slopes).statistic, jaxreg.prediction_se(got, X[1:3])]
    return [got.se.coef, got.covariance[:2, :2], *([got.p_value.coef] * (kind == "classical"))]


def check_gradient(function, arguments, directions, dtype, rtol):
    def moved(step):
        return function(*(x + step * d for x, d in zip(arguments, directions, strict=True)))

    with jax.enable_x64(dtype == np.float64):
        gradient = jax.jit(jax.grad(lambda arguments: function(*arguments)))
        slopes = jax.device_get(gradient([x.astype(dtype) for x in arguments]))
    assert all(x.dtype == dtype and np.isfinite(x).all() for x in slopes)
    terms = [np.vdot(x, d) for x, d in zip(slopes, directions, strict=True)]
    difference = (moved(1e-5) - moved(-1e-5)) / 2e-5
    assert_allclose(sum(terms), difference, atol=rtol * np.abs(terms).sum())


def total(parts):
    return sum(
        (x * np.cos(np.arange(x.size)).reshape(x.shape).astype(x.dtype)).sum() for x in parts
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "kind", "dtype"),
    [
        ("logit", "HC3", np.float32),
        *slow(
            ("linear", "cluster", np.float64),
            ("probit", "classical", np.float32),
            ("softmax", "HC2", np.float64),
            ("softmax", "influence", np.float32),
            ("baseline", "laplace", np.float32),
        ),
    ],
)
def test_gradient_matches_a_difference(model, kind, dtype):
    """Rows of weight 0 hold NaN, and there are fewer clusters than parameters."""
    y = {"linear": Y, "logit": LABELS, "probit": LABELS}.get(model, CLASSES)

    options = {"l2": 0.1} if kind == "laplace" else {}
    fixed = fit_model(model, X, y, weights=WEIGHTS, **options)

    def function(X, y, weights, l2):
        # A fit is dear to compile, so only one case goes through it.
        fit = fit_model(model, X, y, weights=weights) if model == "logit" else fixed
        return total(figures(kind, fit, X, y, weights, l2))

    rng = np.random.default_rng(1)
    arguments = (
        np.where(IDLE[:, None], np.nan, X),
        np.where(IDLE, np.nan, y),
        WEIGHTS,
        np.array(0.1),
    )
    by_y = rng.normal(size=N) * (model == "linear")
    directions = rng.normal(size=X.shape), by_y, rng.normal(size=N) * WEIGHTS, 0.1
    check_gradient(function, arguments, directions, dtype, 1e-6 if dtype == np.float64 else 1e-3)


def dense_error(weights, l2):
    X1 = np.c_[np.ones(N), X]
    ridge = weights.sum() * l2 * np.diag([0.0, 1, 1, 1])
    return jnp.linalg.inv(X1.T * weights[None] @ X1 + ridge)[1, 1] ** 0.5


FIT = jaxreg.fit_linear(X, Y, weights=WEIGHTS, l2=0.1)


def error(weights, l2):
    """Least squares has the same Hessian everywhere, so the fit need not move."""
    return laplace(FIT, X, Y, weights, l2=l2).se.coef[0]


@pytest.mark.slow
def test_a_batch_has_slopes_by_idle_rows_and_may_mask_a_failure(x64):
    """The second member has the wrong ridge."""

    def loss(weights, mask):
        each = jax.vmap(error, (None, 0))(weights, jnp.array([0.1, 0.2]))
        return jnp.where(mask, each, 0).sum()

    gradient = jax.jit(jax.grad(loss))
    wanted = jax.jit(jax.grad(dense_error))(WEIGHTS, 0.1)
    assert_allclose(gradient(WEIGHTS, np.array([True, False])), wanted, rtol=1e-8)
    assert np.isnan(gradient(WEIGHTS, np.array([True, True]))).all()


@pytest.mark.slow
def test_laplace_has_second_derivatives(x64):
    got, wanted = (jax.jit(jax.hessian(f))(WEIGHTS, 0.1) for f in (error, dense_error))
    assert_allclose(got, wanted, atol=1e-7 * abs(wanted).max())


def test_a_second_derivative_of_a_sandwich_is_refused(x64):
    fit = jaxreg.fit_linear(X, Y)
    with pytest.raises(InputError, match="first derivatives only"):
        jax.hessian(lambda scale: infer(fit, X * scale, Y, cov="HC0").se.coef[0])(1.0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxreg.CollinearityWarning")
def test_an_undefined_figure_spoils_no_other_gradient():
    """One column is aliased, one row has a column to itself, and there is no intercept."""
    design = np.c_[X[:, :2], 0 * Y, np.arange(N) == 3]
    fit = jaxreg.fit_linear(design, Y, intercept=False)

    def function(y, weights):
        got, rows = infer(fit, design, y, weights, cov="HC1"), influence(fit, design, y, weights)
        return got.se.coef[0] + got.covariance[1, 2] + rows.cooks_distance[4]

    directions = np.random.default_rng(2).normal(size=(2, N)) * (np.arange(N) != 3)
    check_gradient(function, (Y, np.ones(N)), directions, np.float64, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("is_sparse", [False, True])
def test_gradient_over_many_blocks_of_nearly_collinear_rows(is_sparse):
    rng = np.random.default_rng(3)
    design = rng.normal(size=(40_001, 15)) * (rng.random((40_001, 15)) < 0.3)
    design[:, 1] = design[:, 0] + 1e-3 * design[:, 1]
    y, places = design[:, 0] + rng.normal(size=len(design)), np.nonzero(design)
    fit = jaxreg.fit_linear(design, y)

    def function(values):
        if isinstance(values, np.ndarray):
            features = np.zeros_like(design)
            features[places] = values
        else:
            features = BCOO((values, np.transpose(places)), shape=design.shape)
            features = features if is_sparse else features.todense()
        return infer(fit, features, y, cov="HC3" if is_sparse else "classical").se.coef[0]

    direction = 1e-2 * rng.normal(size=len(places[0]))
    check_gradient(function, [design[places]], [direction], np.float64, 1e-5)
