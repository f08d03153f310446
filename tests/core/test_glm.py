"""Probit, complementary log-log, Poisson and custom losses."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from data import N, fit_without_fallback, stacked
from glm import BINARY, FAMILIES, awkward, exact_terms, has_no_optimum, polished, simulate
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from ways import at_once, both_ways, both_ways_with, compilations, compiled, planned, slow

import jaxreg
from jaxreg import InputError, Status, fit_glm
from jaxreg.backend.programs import run_at_once
from jaxreg.families import Binomial, Custom, Poisson
from jaxreg.models.schemes import MODELS

KEY, TOL = jax.random.key(0), {np.float32: 1e-3, np.float64: 1e-6}
LINKS = {"probit": sm.families.links.Probit(), "cloglog": sm.families.links.CLogLog()}
CAUCHY = Custom(lambda z, y: jnp.log1p((z - y) ** 2))


def assert_optimal(name, fit, X, y, **options):
    """The promise of OK. Coefficients that are all but 0 are measured against a small logit."""
    assert fit.status == Status.OK
    expected, spread = polished(name, X, y, stacked(fit), **options)[1:], X.std(0)
    error = abs((np.asarray(fit.coef) - expected) * spread).max()
    assert error <= TOL[X.dtype.type] * max(abs(expected * spread).max(), 0.01)


def by_statsmodels(name, X, y, **options):
    family = sm.families.Binomial(LINKS[name])
    return sm.GLM(y, sm.add_constant(X), family, **options).fit(tol=1e-14, tol_criterion="params")


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-4), (np.float64, 1e-10)])
@pytest.mark.parametrize("name", ["probit", "cloglog", "poisson"])
def test_each_rows_terms_far_into_the_tails(name, dtype, rtol):
    far = np.r_[0, 1e-3, np.arange(0.25, 8, 0.5), 12, 19.9, 20.1, 30, 40]
    z = np.r_[far, -far, -1e4, [1e4] * (name == "probit")]
    z, y = (x.ravel().astype(dtype) for x in np.meshgrid(z, [0, 1]))
    family = MODELS[name].family

    def terms(z, y):
        return family.loss(z, y), *family.derivatives(z, y)

    def by_autodiff(z, y):
        return jax.jvp(lambda z: terms(z, y)[:2], (z,), (jnp.ones_like(z),))[1]

    expected = np.array([exact_terms(name, *row) for row in np.c_[z, y].tolist()], float).T
    close = partial(assert_allclose, atol=1e4 * np.finfo(dtype).tiny)
    is_tiny_gap = (name == "poisson") & (y == 1) & (abs(z) < 0.01)
    for found in (run_at_once(terms, z, y), jax.jit(terms)(z, y)):
        close(np.array(found)[:, ~is_tiny_gap], expected[:, ~is_tiny_gap], rtol)
    close(
        np.array(jax.jit(by_autodiff)(z, y))[:, ~is_tiny_gap], expected[1:, ~is_tiny_gap], 10 * rtol
    )


@pytest.mark.parametrize("name", LINKS)
def test_the_steepness_bounds_what_the_solvers_assume(name):
    z, y = (x.reshape(-1, 1) for x in np.meshgrid(np.arange(-30, 30, 0.1), [0.0, 1.0]))
    family = MODELS[name].family
    slope, curvature = run_at_once(family.derivatives, z, y)
    assert (curvature <= abs(slope) * family.steepness(z, y, 0) * (1 + 1e-9)).all()
    for change in (-1, -0.01, 0.01, 1):
        after = run_at_once(family.derivatives, z + change, y)[1]
        bound = run_at_once(family.curvature_change, z, y[:, 0], 0 * z + change)
        known = np.minimum(curvature, after) > 1e-300
        assert (abs(np.log(after[known] / curvature[known])) <= bound[known] + 1e-9).all()


@pytest.mark.parametrize("seeds", [range(6), *slow(range(50, 80))], ids=str)
@pytest.mark.parametrize("name", FAMILIES)
def test_ok_means_within_tol_and_is_given_when_it_can_be(name, seeds):
    for seed in seeds:
        X, y, options = awkward(name, seed)
        if "l1" in options or "l2" in options:
            is_hopeless = np.ptp(y) == 0 and (name in BINARY or y[0] == 0)
        else:
            is_hopeless = has_no_optimum(name, X, y)
        for dtype in TOL:
            data = X.astype(dtype), y.astype(dtype)
            given = {key: np.asarray(value, dtype).tolist() for key, value in options.items()}
            rounded = {key: np.asarray(value, dtype) for key, value in options.items()}
            fit = fit_glm(*data, FAMILIES[name], check=False, **rounded)
            if fit.status == Status.OK:
                assert not is_hopeless
                assert_optimal(name, fit, *data, **given)
            elif not is_hopeless:
                assert (fit.status, dtype) == (Status.NOT_CONVERGED, np.float32)
            elif dtype is np.float64:
                is_known = not isinstance(FAMILIES[name], Custom)
                assert fit.status == (Status.SEPARATED if is_known else Status.NOT_CONVERGED)


@pytest.mark.parametrize(
    ("way", "name"),
    [*((at_once, name) for name in FAMILIES), (compiled, "probit"), *slow((compiled, "poisson"))],
)
def test_weights_offsets_and_a_ridge(way, name):
    (X, y), rng = simulate(name), np.random.default_rng(1)
    options = {"weights": rng.integers(0, 4, N), "offset": rng.normal(size=N) / 3, "l2": 0.01}
    idle = options["weights"] == 0
    spoilt = np.where(idle[:, None], 1e9, X), np.where(idle, np.nan, y)
    fit = fit_without_fallback(FAMILIES[name], way(spoilt[0]), spoilt[1], **options)
    assert_optimal(name, fit, X, y, **options)


@pytest.mark.parametrize("name", ["probit", "cloglog", "hyperbola"])
@pytest.mark.parametrize("method", ["lbfgs", "matrix_free", "dual", "lasso"])
def test_every_method(name, method):
    (X, y), penalty = simulate(name, p=8), {"l1" if method == "lasso" else "l2": 0.02}
    with planned(method=method):
        form = sparse.csr_array if method == "matrix_free" else np.asarray
        fit = fit_without_fallback(FAMILIES[name], form(X), y, **penalty)
    assert_optimal(name, fit, X, y, **penalty)


@pytest.mark.parametrize(("name", "seed"), [("probit", 483), ("cloglog", 140)])
def test_a_float32_lasso_too_weak_to_hold_a_separating_dummy(name, seed):
    X, y, options = awkward(name, seed)
    options = {key: np.float32(value) for key, value in options.items()}
    fit = fit_glm(np.float32(X), y, FAMILIES[name], check=False, **options)
    if fit.status != Status.NOT_CONVERGED:
        assert_optimal(name, fit, np.float32(X), y, **{k: v.tolist() for k, v in options.items()})


def test_a_first_step_far_up_an_exponential():
    X, y, _ = awkward("gamma", 180)
    assert_optimal("gamma", fit_glm(X, y, FAMILIES["gamma"]), X, y)


def test_a_short_step_in_a_steep_tail_is_not_taken_for_an_optimum():
    """A rare dummy separates. Beside the other coefficient, its steps are soon below `tol`."""
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=2000), np.arange(2000) < 1]
    y = np.maximum(X[:, 1], 20 * X[:, 0] > rng.normal(size=2000))
    X[0, 0] = 0
    for family in (Binomial("cloglog"), Binomial("probit")):
        for dtype in TOL:
            assert fit_glm(X.astype(dtype), y, family, check=False).status == Status.SEPARATED


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"), [("probit", np.float32), ("cloglog", np.float64), ("gamma", np.float32)]
)
def test_derivatives_of_a_batch_with_a_failed_member(name, dtype):
    (X, y), weights = simulate(name), np.arange(N) % 3.0
    rng, family = np.random.default_rng(1), FAMILIES[name]
    dX, dw = rng.normal(size=X.shape), rng.normal(size=N) * (weights > 0)

    def slope(t, y):
        return fit_glm(X_ + t * dX_, y, family, weights=w_ + t * dw_, l2=0.1 + t).coef[0]

    def exact(t):
        start = stacked(fit_glm(X, y, family, weights=weights, l2=0.1))
        return polished(name, X + t * dX, y, start, weights + t * dw, l2=0.1 + t)[1]

    with jax.enable_x64(dtype is np.float64):
        X_, dX_, w_, dw_, ys = (
            jnp.asarray(x, dtype) for x in (X, dX, weights, dw, [y, y * np.nan])
        )
        both = jax.jit(jax.vmap(jax.value_and_grad(slope), (None, 0)))(dtype(0), ys)
    expected = exact(0), (exact(1e-6) - exact(-1e-6)) / 2e-6
    assert_allclose(np.array(both)[:, 0], expected, rtol=TOL[dtype])
    assert np.isnan(np.array(both)[:, 1]).all()


@pytest.mark.parametrize("name", LINKS)
@both_ways
def test_predictions_use_the_link(way, name):
    X, y = simulate(name)
    fit, p = fit_glm(X, y, Binomial(name)), by_statsmodels(name, X, y).mu
    assert_allclose(jaxreg.predict_proba(fit, way(X)), p, rtol=1e-6)
    for threshold in (0, 0.3, 0.5, 0.7, 1):
        assert_array_equal(jaxreg.predict(fit, way(X), threshold=threshold), p > threshold)


@both_ways_with("name", ["probit"])
def test_inference_uses_the_expected_information(way, name):
    X, y = simulate(name)
    fit, theirs = fit_glm(X, y, Binomial(name)), by_statsmodels(name, X, y)
    bread, scores = theirs.cov_params(), theirs.model.score_obs(theirs.params)
    assert_allclose(jaxreg.infer(fit, way(X), y).covariance, bread, rtol=1e-6)
    sandwich = bread @ scores.T @ scores @ bread
    assert_allclose(jaxreg.infer(fit, way(X), y, cov="HC0").covariance, sandwich, rtol=1e-6)
    assert_allclose(jaxreg.infer_batches(fit, [(X, y)]).covariance, bread, rtol=1e-6)
    leverage = theirs.get_hat_matrix_diag(observed=False)
    assert_allclose(jaxreg.influence(fit, way(X), y).leverage, leverage, rtol=1e-6)


@pytest.mark.parametrize("name", LINKS)
def test_screening_and_the_score_test(name):
    X, y = simulate(name)
    found = jaxreg.screen(X[:, 1:], X[:, :1], y, Binomial(name))
    each = [by_statsmodels(name, X[:, [0, j]], y) for j in (1, 2)]
    assert_allclose(
        [found.estimate, found.se], np.transpose([(x.params[2], x.bse[2]) for x in each]), 1e-5
    )
    score = by_statsmodels(name, X[:, :1], y).score_test(X[:, 1:], observed=False).statistic
    test = jaxreg.permutation_test(KEY, X, y, Binomial(name), [1, 2], 9)
    assert_allclose(test.statistic, score, rtol=1e-6)


@pytest.mark.parametrize("name", ["cloglog", "gamma"])
def test_paths_validation_and_streams(name, monkeypatch):
    (X, y), family, folds = simulate(name), FAMILIES[name], np.arange(N) % 2
    path = jaxreg.fit_path(X, y, family, length=3, ratio=0.8)
    assert np.count_nonzero(path.coef[:2], axis=1).tolist() == [0, 1]
    assert_optimal(name, path[2], X, y, l1=float(path.l1[2]))

    scores = jaxreg.cross_validate(None, X, y, family, l2=[0.1], folds=folds).scores
    theta = stacked(fit_glm(X[1::2], y[1::2], family, l2=0.1))
    rows = zip(theta[0] + X[::2] @ theta[1:], y[::2], strict=True)
    assert_allclose(scores[0, 0], np.mean([float(exact_terms(name, *r)[0]) for r in rows]), 1e-6)

    monkeypatch.setattr("jaxreg.streaming.summary.MAX_SAMPLE_ROWS", 30)
    assert_optimal(name, jaxreg.fit_batches([(X[:25], y[:25]), (X[25:], y[25:])], family), X, y)


def test_a_custom_logistic_loss_gives_what_the_built_in_one_does():
    X, y = simulate("softplus")

    def results(model):
        fit = fit_glm(X, y, model)
        replicates = jaxreg.bootstrap(KEY, X, y, model, 3)
        found = jaxreg.screen(X[:, 1:], X[:, :1], y, model)
        return fit.loss, jaxreg.infer(fit, X, y).covariance, replicates.coef, found.se

    for ours, theirs in zip(results(FAMILIES["softplus"]), results(Binomial()), strict=True):
        assert_allclose(ours, theirs, rtol=1e-5)


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y: jnp.maximum(z, 0) - z * y + jnp.log1p(jnp.exp(-abs(z))),
        optax.sigmoid_binary_cross_entropy,
    ],
)
def test_a_loss_whose_autodiff_is_wrong_at_zero(loss):
    X, y = simulate("softplus")
    expected = jaxreg.fit_logistic(X, y, intercept=False).coef
    assert_allclose(fit_glm(X, y, Custom(loss), intercept=False).coef, expected, rtol=1e-6)


@both_ways_with("", [()])
def test_float32_does_not_lose_the_slope_of_a_well_predicted_row(way):
    X = simulate("softplus")[0].astype(np.float32)
    y = (X[:, 0] > 0).astype(np.float32)
    assert_optimal("softplus", fit_glm(way(X), y, FAMILIES["softplus"], l2=1e-8), X, y, l2=1e-8)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_a_custom_loss_in_any_units(unit):
    X, y = simulate("hyperbola")
    scaled = fit_glm(X, unit * (y + 1000), Custom(lambda z, y: jnp.hypot(unit, z - y)))
    expected = fit_glm(X, y, FAMILIES["hyperbola"]).coef
    assert_allclose(scaled.coef / unit, expected, atol=1e-6 * abs(expected).max())


def test_hubers_loss_has_enough_curvature():
    X, y = simulate("hyperbola")
    residuals = y - jaxreg.predict(fit_glm(X, y, Custom(optax.huber_loss)), X)
    assert_allclose(sm.add_constant(X).T @ residuals.clip(-1, 1), 0, atol=1e-9)


def test_a_loss_that_bends_down_only_far_from_the_fit():
    X, y = simulate("hyperbola")
    assert fit_glm(X, y / 1000, CAUCHY, check=False).status == Status.NOT_CONVEX
    with pytest.raises(InputError, match="not convex"):
        fit_glm(X, y, CAUCHY)


@pytest.mark.parametrize(
    ("loss", "status"),
    [
        (lambda z, y: (jax.nn.sigmoid(z) - y) ** 2, Status.NOT_CONVEX),
        (lambda z, y: -((z - y) ** 2), Status.NOT_CONVEX),
        (lambda z, y: abs(z - y), Status.NOT_CONVERGED),
        (lambda z, y: jnp.exp(z), Status.NOT_CONVERGED),
        (lambda z, y: jnp.log(y - 0.5) + z**2, Status.INVALID_INPUT),
    ],
)
def test_losses_without_an_optimum_to_establish(loss, status):
    assert fit_glm(*simulate("softplus"), Custom(loss), check=False).status == status


def test_a_custom_loss_compiles_nothing_for_a_new_shape():
    fit_glm(*simulate("gamma"), FAMILIES["gamma"])
    with compilations() as names:
        fit_glm(*simulate("gamma", n=77, p=2), FAMILIES["gamma"])
    assert names == []


@pytest.mark.parametrize("name", ["probit", "cloglog", "poisson"])
def test_saving(name, tmp_path):
    X, y = simulate(name)
    jaxreg.save(tmp_path / "fit", fit := fit_glm(X, y, FAMILIES[name]))
    loaded = jaxreg.load(tmp_path / "fit")
    assert loaded.model == name
    assert_array_equal(jaxreg.predict(loaded, X), jaxreg.predict(fit, X))


def test_misuse(tmp_path):
    X, y = simulate("gamma")
    fit, labels = fit_glm(X, y, FAMILIES["gamma"]), y > 1
    for call, message in [
        (lambda: Binomial("log"), "link must be one of"),
        (lambda: fit_glm(X, y, Poisson), r"family must be .* Poisson\(\)"),
        (lambda: fit_glm(X, y, Binomial("probit")), "labels must be 0 or 1"),
        (lambda: fit_glm(X, labels, FAMILIES["gamma"]), r"is 0, but the loss is not finite"),
        (lambda: jaxreg.fit_path(X, y, Poisson), "or a family such as"),
        (lambda: jaxreg.screen(X, None, labels, Binomial("probit"), firth=True), "firth applies"),
        (lambda: Custom(lambda z, y: special.expit(z)), "with jax.numpy"),
        (lambda: Custom(lambda z, y: jnp.stack([z, y])), "one float"),
        (lambda: jax.grad(lambda c: Custom(lambda z, y: c * z))(1.0), "closes over a traced"),
        (lambda: jaxreg.predict_proba(fit, X), "custom fit, which has no probabilities"),
        (lambda: jaxreg.infer(fit, X, y), "Use the sandwich"),
        (lambda: jaxreg.screen(X, None, y, FAMILIES["gamma"]), "Use the sandwich"),
        (lambda: jaxreg.influence(fit, X, y), "needs a likelihood"),
        (lambda: jaxreg.save(tmp_path / "fit", fit), "a Custom loss is code"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    assert not list(tmp_path.iterdir())
