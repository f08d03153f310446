"""An offset of minus infinity masks a softmax class."""

import jax
import numpy as np
import pytest
from data import K, N, fit_without_fallback, reference, simulate, stacked
from numpy.testing import assert_allclose
from scipy import sparse, special
from ways import both_ways_in_full, both_ways_with, planned

import jaxreg
from jaxreg import ConvergenceError, InputError, SeparationError, Status, fit_multiclass
from jaxreg.streaming import summary

RNG = np.random.default_rng(2)
X, Y = simulate("softmax")
ONE_HOT = np.eye(K)[Y.astype(int)]
IS_MASKED = (RNG.uniform(size=(N, K)) < 0.3) & (ONE_HOT == 0)
# Class 0 has a level, which its intercept must take up.
OFFSET = np.where(IS_MASKED, -np.inf, RNG.normal(size=(N, K)) / 2 + [3, 0, 0])
SHARES = special.softmax(OFFSET + 3 * ONE_HOT, 1)
# The same to float64's last digit, for routes that know nothing of masks.
NEARLY = np.where(IS_MASKED, -60, OFFSET)


@both_ways_with("dtype", ["f4", "f8"])
def test_fit_is_the_textbook_optimum(way, dtype):
    fit = fit_multiclass(way(X.astype(dtype)), Y, offset=OFFSET.astype(dtype))
    wanted = reference("softmax", X, Y, offset=OFFSET - [3, 0, 0]) - np.outer(
        np.eye(4)[0], [2, -1, -1]
    )
    assert_allclose(stacked(fit), wanted, atol=1e-6 if dtype == "f8" else 1e-3)


@pytest.mark.parametrize("y", [Y, SHARES], ids=["labels", "shares"])
@pytest.mark.parametrize("route", ["newton", "lbfgs", "matrix_free", "wide", "lasso"])
def test_every_fast_method_meets_the_optimality_conditions(route, y):
    rows, l1 = simulate("softmax", p=150)[0] if route == "wide" else X, 0.02 * (route == "lasso")
    plan = {} if route in ("wide", "lasso") else {"method": route}
    with planned(**plan, is_matrix_free=route == "matrix_free"):
        given = sparse.csr_array(rows) if route == "matrix_free" else rows
        fit = fit_without_fallback("softmax", given, y, offset=OFFSET, l1=l1, l2=0.1)
    assert fit.status == Status.OK
    z, shares = rows @ fit.coef + fit.intercept + OFFSET, ONE_HOT if y.ndim == 1 else y
    residuals = (special.softmax(z, 1) - shares) / N
    slopes = rows.T @ residuals + 0.1 * fit.coef + l1 * np.sign(fit.coef)
    assert (abs(slopes) <= l1 * (fit.coef == 0) + 1e-6).all()
    assert_allclose(residuals.sum(0), 0, atol=1e-6)
    loss = -special.xlogy(shares, special.softmax(z, 1)).sum() / N
    assert_allclose(fit.loss, loss + l1 * abs(fit.coef).sum() + 0.05 * (fit.coef**2).sum())


@both_ways_in_full
def test_prediction(way):
    fit, offset = fit_multiclass(X, Y), OFFSET.copy()
    p = special.softmax(X @ fit.coef + fit.intercept + OFFSET, 1)
    assert_allclose(jaxreg.predict_proba(fit, way(X), OFFSET), p)
    assert (jaxreg.predict(fit, way(X), OFFSET) == p.argmax(1)).all()
    offset[4] = -np.inf
    with pytest.raises(InputError, match=r"offset\[4, 0\].* masks every class"):
        jaxreg.predict(fit, way(X), offset)
    with pytest.raises(InputError, match="Only softmax"):
        jaxreg.predict(fit.params, X, OFFSET, model="one_vs_rest")


def test_a_row_may_not_mask_its_own_class():
    offset, k = OFFSET.copy(), int(Y[5])
    offset[5] = np.where(ONE_HOT[5], -np.inf, 0)
    for call in (
        lambda: fit_multiclass(X, Y, offset=offset),
        lambda: fit_multiclass(X, SHARES, offset=offset),
        lambda: jaxreg.fit_batches([(X, Y, None, offset)], "softmax"),
    ):
        with pytest.raises(InputError, match=rf"offset\[5, {k}\].* masks class {k}, which y gives"):
            call()
    assert fit_multiclass(X, Y, offset=offset, weights=np.arange(N) != 5).status == Status.OK
    with pytest.raises(InputError, match="Only softmax"):
        fit_multiclass(X, Y, scheme="baseline", offset=OFFSET)


def test_separation_among_the_classes_on_offer():
    # Class 2 wins whenever it is offered, and is rivalled only where it is masked.
    offset = np.where((Y[:, None] != 2) & (np.arange(K) == 2), -np.inf, 0)
    with pytest.raises(SeparationError):
        fit_multiclass(X, Y, offset=offset, l2=0.1)


def test_masks_that_leave_intercepts_open_name_the_cure():
    y, ridges = np.minimum(Y, 1), {"l2": 0.1, "intercept_l2": 0.1}
    unused = np.tile([0, 0, -np.inf], (N, 1))
    with pytest.raises(SeparationError, match="intercept_l2"):
        fit_multiclass(X, y, K, offset=unused, l2=0.1)
    two = stacked(fit_multiclass(X, y, **ridges))
    found = stacked(fit_multiclass(X, y, K, offset=unused, **ridges))
    assert_allclose(found, np.pad(two, ((0, 0), (0, 1))), atol=1e-6)

    task = np.arange(N) % 2
    apart = np.where(task[:, None] == np.arange(4) // 2, 0, -np.inf)
    with pytest.raises(ConvergenceError, match=r"masks .* intercept_l2"):
        fit_multiclass(X, y + 2 * task, offset=apart, l2=0.1)
    assert fit_multiclass(X, y + 2 * task, offset=apart, **ridges).status == Status.OK


def test_analyses_agree_with_a_remote_offset(monkeypatch):
    monkeypatch.setattr(summary, "MAX_SAMPLE_ROWS", 20)
    fit, key = fit_multiclass(X, Y, offset=OFFSET), jax.random.key(0)

    def analyses(offset):
        return [
            *(jaxreg.infer(fit, X, Y, None, offset, cov).se for cov in ("classical", "HC1", "HC3")),
            jaxreg.influence(fit, X, Y, None, offset),
            jaxreg.infer_batches(fit, [(X, Y, None, offset)]).se,
        ]

    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-7), analyses(OFFSET), analyses(NEARLY))
    assert_allclose(
        stacked(jaxreg.fit_batches([(X, Y, None, OFFSET)], "softmax")), stacked(fit), atol=1e-6
    )

    folds = np.arange(N) % 2
    found = jaxreg.cross_validate(
        None, X, Y, "softmax", folds=folds, length=2, ratio=0.9, offset=OFFSET
    )
    assert [bool(each.coef.any()) for each in found.path] == [False, True]
    half = fit_multiclass(X, Y, offset=OFFSET, weights=folds, l1=found.path.l1[1])
    p = jaxreg.predict_proba(half, X, OFFSET)
    assert_allclose(found.scores[0, 1], jaxreg.metrics.log_loss(Y[::2], p[::2]), rtol=1e-6)

    counts = N * jaxreg.bootstrap(key, X[:, :0], np.eye(N), "linear", 2).intercept[1]
    fits = jaxreg.bootstrap(key, X, Y, "softmax", 2, offset=OFFSET)
    assert_allclose(
        fits.coef[1], fit_multiclass(X, Y, offset=OFFSET, weights=counts.round()).coef, atol=1e-5
    )
    assert jaxreg.permutation_test(key, X, Y, "softmax", 0, 9, offset=OFFSET).statistic > 0


@pytest.mark.slow
@pytest.mark.parametrize(("y", "dtype"), [(Y, "f4"), (SHARES, "f8")])
def test_derivatives_in_a_batch_with_a_bad_mask(y, dtype, x64):
    direction = RNG.normal(size=(N, K))

    def held_out(X, offset):
        fit = fit_multiclass(X, y, K, offset=offset, l2=0.01)
        return jaxreg.predict_proba(fit, X, offset)[:, 0] @ X[:, 0]

    offsets = np.stack([OFFSET, np.roll(OFFSET, 1, 1)]).astype(dtype)
    values, (by_X, by_offset) = jax.jit(jax.vmap(jax.value_and_grad(held_out, (0, 1)), (None, 0)))(
        X.astype(dtype), offsets
    )
    assert np.isnan(values[1])
    assert not by_offset[0][IS_MASKED].any()
    low, high = (held_out(X + h * direction, OFFSET + h * direction) for h in (-1e-4, 1e-4))
    slope = ((by_X[0] + by_offset[0]) * direction).sum()
    assert_allclose(slope, (high - low) / 2e-4, 1e-3 if dtype == "f4" else 1e-5)


@pytest.mark.slow
def test_derivatives_of_a_posterior(x64):
    def spread(weights):
        fit = fit_multiclass(X, SHARES, K, offset=OFFSET, weights=weights, l2=0.1, intercept_l2=0.1)
        return jaxreg.laplace(fit, X, SHARES, weights, OFFSET, 0.1, intercept_l2=0.1).se.coef.sum()

    weights, direction = np.ones(N), RNG.normal(size=N)
    low, high = (spread(weights + h * direction) for h in (-1e-4, 1e-4))
    assert_allclose(jax.jit(jax.grad(spread))(weights) @ direction, (high - low) / 2e-4, 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_huge_finite_offset_masks_too(dtype):
    rng = np.random.default_rng(0)
    rows, labels = rng.normal(size=(60, 2)).astype(dtype), np.arange(60) % 3
    is_open = (rng.uniform(size=(60, 3)) < 0.3) | (labels[:, None] == np.arange(3))
    found, wanted = (
        jaxreg.fit_multiclass(rows, labels, offset=np.where(is_open, 0, low).astype(dtype)).coef
        for low in (-1e9, -np.inf)
    )
    np.testing.assert_allclose(found, wanted, atol=1e-4 if dtype == np.float32 else 1e-7)
