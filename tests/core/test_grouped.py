"""Ordinal and conditional logits, against their likelihoods written the plain way."""

import itertools
import tracemalloc
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, logsumexp
from ways import at_once, compiled, slow

import jaxreg
from jaxreg import InputError, SeparationError, Status
from jaxreg.maths.families import ordinal as ordinal_family
from jaxreg.models import fitters
from jaxreg.models.grouped import lay_out
from jaxreg.saving.fits import read_inference, write_inference
from jaxreg.saving.records import Record

KINDS = ["ordinal", "one", "several"]
kinds = pytest.mark.parametrize("kind", KINDS)


def simulate(kind, n=120, seed=0):
    rng, coef = np.random.default_rng(seed), [1.0, -0.5, 0.0]
    if kind == "ordinal":
        X = rng.normal(size=(n, 3))
        return X, np.digitize(X @ coef + rng.logistic(size=n), [-1, 0, 1.5])
    X = rng.normal(size=(n, 4, 3))
    if kind == "one":
        return X, (X @ coef + rng.gumbel(size=(n, 4))).argmax(1)
    return X, X @ coef + rng.normal(size=(n, 1)) + rng.logistic(size=(n, 4)) > 0


def model_of(kind):
    return "ordinal" if kind == "ordinal" else "conditional"


def fitter(kind):
    return getattr(jaxreg, f"fit_{model_of(kind)}")


def flat(params):
    coef, intercept = map(np.asarray, params)
    return np.concatenate([intercept, coef]) if intercept.ndim else coef


def plain_losses(theta, X, y, offset=0.0):
    """Complex parameters pass through it, which gives exact slopes."""
    cuts, z = theta[: -X.shape[-1]], X @ theta[-X.shape[-1] :] + offset
    if X.ndim == 2:
        below = 1 / (1 + np.exp(z[:, None] - cuts))
        return -np.log(np.diff(below, prepend=0, append=1)[np.arange(len(y)), y])
    marks = y if y.ndim > 1 else np.eye(X.shape[1], dtype=bool)[y]
    subsets = np.array(list(itertools.product([0, 1], repeat=X.shape[1])))
    is_rival = subsets.sum(1) == marks.sum(1)[:, None]
    return np.log((np.exp(z @ subsets.T) * is_rival).sum(1)) - (z * marks).sum(1)


def scores(theta, *data):
    return (
        np.stack([plain_losses(theta + 1e-30j * e, *data).imag for e in np.eye(len(theta))], 1)
        * 1e30
    )


def hessian(theta, weights, *data):
    steps = 1e-5 * np.eye(len(theta))
    return (
        np.stack([weights @ (scores(theta + e, *data) - scores(theta - e, *data)) for e in steps])
        / 2e-5
    )


@pytest.fixture
def fast_only():
    with mock.patch.object(fitters, "solve_safeguarded", side_effect=AssertionError):
        yield


@pytest.mark.parametrize(
    ("kind", "way", "dtype"),
    [
        *itertools.product(KINDS, [at_once], [np.float64, np.float32]),
        *slow(("ordinal", compiled, np.float32)),
    ],
)
def test_the_fit_is_at_the_optimum(kind, way, dtype, fast_only):
    (X, y), rng = simulate(kind), np.random.default_rng(1)
    weights, offset = rng.integers(0, 4, len(X)), rng.normal(size=X.shape[:-1])
    dirty = np.where((weights == 0).reshape(-1, *[1] * (X.ndim - 1)), np.nan, X).astype(dtype)
    fit = fitter(kind)(way(dirty), y, weights=weights, offset=offset.astype(dtype), l2=0.05)
    theta, share = flat(fit.params).astype(float), weights / weights.sum()
    pull = 0.05 * theta * (np.arange(len(theta)) >= len(theta) - 3)
    atol = 1e-8 if dtype is np.float64 else 1e-4
    assert fit.coef.dtype == dtype
    assert fit.model == model_of(kind)
    assert_allclose(share @ scores(theta, X, y, offset) + pull, 0, atol=atol)
    assert_allclose(
        fit.loss, share @ plain_losses(theta, X, y, offset) + pull @ theta / 2, atol=atol
    )


@kinds
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_the_safeguarded_method_names_aliased_columns(kind, dtype):
    X, y = simulate(kind)
    constant = np.ones_like(X[..., :1]) if kind == "ordinal" else X[:, :1, :1] + 0 * X[..., :1]
    wide = np.concatenate([constant, X, X[..., :1] - X[..., 1:2]], -1).astype(dtype)
    with pytest.warns(jaxreg.CollinearityWarning, match="columns 0, 4"):
        fit = fitter(kind)(wide, y)
    plain, rtol = fitter(kind)(X, y), 1e-7 if dtype is np.float64 else 1e-3
    assert_allclose(fit.coef, np.pad(plain.coef, 1), rtol=rtol)
    errors = np.pad(jaxreg.infer(plain, X, y).se.coef, 1, constant_values=np.nan)
    assert_allclose(jaxreg.infer(fit, wide, y).se.coef, errors, rtol=rtol)


@kinds
def test_many_rows_are_read_in_blocks_of_whole_groups(kind, fast_only):
    X, y = simulate(kind, 40_001)
    fit = fitter(kind)(X, y)
    assert_allclose(scores(flat(fit.params), X, y).mean(0), 0, atol=1e-7)


@kinds
def test_the_lasso_meets_its_conditions(kind, fast_only):
    X, y = simulate(kind)
    fit = fitter(kind)(X, y, l1=0.06)
    slopes = scores(flat(fit.params), X, y).mean(0)
    assert (fit.coef == 0).tolist() == [False, False, True]
    assert_allclose(slopes[:-1], [*[0] * (len(slopes) - 3), -0.06, 0.06], atol=1e-7)
    assert abs(slopes[-1]) < 0.06


@pytest.mark.parametrize(
    ("kind", "way"), [*itertools.product(KINDS, [at_once]), *slow(("several", compiled))]
)
def test_covariances(kind, way):
    (X, y), rng = simulate(kind), np.random.default_rng(2)
    X = X + 20
    weights, clusters = rng.integers(0, 4, len(X)), rng.integers(0, 30, len(X))
    fit = fitter(kind)(X, y, weights=weights)
    theta = flat(fit.params)
    bread, each = np.linalg.inv(hessian(theta, weights, X, y)), scores(theta, X, y)
    totals = (np.eye(30)[clusters].T * weights) @ each
    count, nobs = np.count_nonzero(np.bincount(clusters, weights)), weights.sum()
    robust = bread @ (each.T * weights) @ each @ bread
    expected = {
        "cluster": bread @ totals.T @ totals @ bread * count / (count - 1),
        "classical": bread,
        "HC0": robust,
        "HC1": robust * nobs / (nobs - len(theta)),
    }
    for cov, matrix in list(expected.items())[: 4 if way is at_once else 1]:
        labels = clusters if cov == "cluster" else None
        found = jaxreg.infer(fit, way(X), y, weights, cov=cov, clusters=labels)
        assert_allclose(
            np.asarray(found.covariance)[-len(theta) :, -len(theta) :], matrix, rtol=2e-3
        )
        assert_allclose(flat(found.estimate), theta)
        assert_allclose(flat(found.se), np.sqrt(matrix.diagonal()), rtol=1e-4)
        assert found.nobs == nobs
    last = np.arange(found.root.shape[1]) == found.root.shape[1] - 1
    assert_allclose(jaxreg.wald_test(found, last).p_value, np.asarray(found.p_value.coef)[-1])
    assert jax.tree.map(np.shape, found.draw(jax.random.key(0))) == jax.tree.map(
        np.shape, fit.params
    )


def test_a_cluster_with_a_parameter_of_its_own_has_no_robust_error():
    X, y = simulate("one")
    clusters = np.arange(len(X)) // 10
    X[clusters > 0, :, 2] = 0
    found = jaxreg.infer(jaxreg.fit_conditional(X, y), X, y, cov="cluster", clusters=clusters)
    assert np.isnan(found.se.coef).tolist() == [False, False, True]


def test_two_classes_or_alternatives_are_logistic_regression():
    X, y = simulate("ordinal")
    ordinal, logistic = jaxreg.fit_ordinal(X, y > 1), jaxreg.fit_logistic(X, y > 1)
    assert_allclose(flat(ordinal.params), [-logistic.intercept, *logistic.coef], rtol=1e-7)
    pairs = jaxreg.fit_conditional(np.stack([0 * X, X], 1), y > 1)
    assert_allclose(pairs.coef, jaxreg.fit_logistic(X, y > 1, intercept=False).coef, rtol=1e-7)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("options", [{}, {"l1": 0.01}, {"l2": 0.1}])
def test_a_large_ordinal_design_acts_as_if_written_out(dtype, options):
    (X, y), rng = simulate("ordinal", 30_001), np.random.default_rng(1)
    # Without a penalty, the constant column is aliased, which takes the safeguarded method.
    X = np.column_stack([X + 50, np.full(len(X), 3)]).astype(dtype)
    weights, offset = rng.integers(0, 4, len(X)), rng.normal(size=len(X)).astype(dtype)
    X[weights == 0], y = np.nan, np.where(weights == 0, np.nan, y).astype(dtype)

    def answer():
        fit = jaxreg.fit_ordinal(X, y, weights=weights, offset=offset, check=False, **options)
        assert fit.status == Status.OK
        if options:
            return flat(fit.params)
        errors = (jaxreg.infer(fit, X, y, weights, offset, cov=c).se for c in ["classical", "HC0"])
        return np.concatenate([flat(x) for x in (fit.params, *errors)])

    with mock.patch("jaxreg.solvers.plan.can_copy_rows", return_value=False):
        found = answer()
    with mock.patch.object(ordinal_family, "_WRITTEN_ENTRIES", np.inf):
        assert_allclose(found, answer(), rtol=1e-6 if dtype is np.float64 else 1e-3, atol=1e-5)


def test_many_levels_take_less_memory_than_a_copy():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200_000, 30)), rng.integers(0, 20, 200_000)
    tracemalloc.start()
    jaxreg.fit_ordinal(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes


@pytest.mark.parametrize("rare", [0, 3])
def test_a_rare_end_class_keeps_its_cut_point_in_float32(rare):
    X, y = simulate("ordinal")
    weights = np.where(y == rare, 1e-6, 1)
    fit = jaxreg.fit_ordinal(X.astype(np.float32), y, weights=weights.astype(np.float32))
    assert_allclose(fit.intercept, jaxreg.fit_ordinal(X, y, weights=weights).intercept, atol=1e-3)


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize("far", [-1e9, 1e9])
def test_a_far_offset_does_not_round_its_group_away(kind, far):
    X, y = simulate(kind)
    offset = np.zeros(X.shape[:2])
    offset[:10, 0] = far
    fit = jaxreg.fit_conditional(X.astype(np.float32), y, offset=offset.astype(np.float32))
    # By 60 the row is as certain, and the plain likelihood does not yet overflow.
    assert_allclose(scores(flat(fit.params), X, y, offset * 6e-8).mean(0), 0, atol=1e-5)


def test_a_far_row_among_several_events_is_fitted_in_float32():
    X, y = simulate("several")
    X[:20, 0, 0] = np.where(y[:20, 0], 1e6, -1e6)
    fit = jaxreg.fit_conditional(X.astype(np.float32), y)
    assert_allclose(scores(flat(fit.params), X.clip(-60, 60), y).mean(0), 0, atol=1e-5)


def test_a_column_that_varies_by_rounding_alone_is_aliased():
    X, y = simulate("one")
    X[..., 2] = (3 * X[:, :1, 2] + X[..., 0]) - X[..., 0]
    X[0], weights = 1e300, np.arange(len(X)) > 0
    with pytest.warns(jaxreg.CollinearityWarning, match="column 2"):
        fit = jaxreg.fit_conditional(X, y, weights=weights)
    plain = jaxreg.fit_conditional(X[1:, :, :2], y[1:])
    assert_allclose(fit.coef, [*plain.coef, 0], rtol=1e-7)
    errors = jaxreg.infer(plain, X[1:, :, :2], y[1:]).se.coef
    assert_allclose(jaxreg.infer(fit, X, y, weights).se.coef, [*errors, np.nan], rtol=1e-6)


def test_fewer_groups_than_parameters_have_errors():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(2, 10, 3)), np.tile(np.arange(10) < 5, (2, 1))
    fit = jaxreg.fit_conditional(X, y)
    expected = np.linalg.inv(hessian(fit.coef, np.ones(2), X, y)).diagonal() ** 0.5
    assert_allclose(jaxreg.infer(fit, X, y).se.coef, expected, rtol=1e-6)


@pytest.mark.parametrize("cov", ["classical", "HC0"])
def test_the_log_odds_at_each_cut_have_errors(cov):
    X, y = simulate("ordinal")
    found = jaxreg.infer(jaxreg.fit_ordinal(X + 5, y), X + 5, y, cov=cov)
    rows = np.array([[np.r_[cut, -x] for cut in np.eye(3)] for x in X[:4]])
    expected = np.einsum("nki,ij,nkj->nk", rows, found.covariance, rows) ** 0.5
    assert_allclose(jaxreg.prediction_se(found, X[:4]), expected, rtol=1e-9)


def test_ordinal_agrees_with_statsmodels():
    from statsmodels.miscmodels.ordinal_model import OrderedModel

    X, y = simulate("ordinal")
    theirs = OrderedModel(y, X, distr="logit").fit(method="newton", disp=False)
    fit = jaxreg.fit_ordinal(X, y)
    assert_allclose(jaxreg.predict_proba(fit, X), theirs.predict(X), atol=1e-6)
    assert_allclose(jaxreg.infer(fit, X, y).se.coef, theirs.bse[:3], rtol=1e-4)
    assert (jaxreg.predict(fit, X) == theirs.predict(X).argmax(1)).all()


def test_cut_points_stay_in_order_from_any_start():
    X, y = simulate("ordinal", 2000)
    y = np.where((y == 1) & (np.arange(2000) != np.argmax(y == 1)), 0, y)
    fit = jaxreg.fit_ordinal(X, y)
    assert 0 < np.diff(fit.intercept)[0] < 0.01
    assert_allclose(scores(flat(fit.params), X, y).mean(0), 0, atol=1e-7)
    for cuts in [[3.0, 2.0, 1.0], [-30.0, 0.0, 30.0]]:
        again = jaxreg.fit_ordinal(X, y, init=jaxreg.Params(np.ones(3), np.array(cuts)))
        assert_allclose(flat(again.params), flat(fit.params), atol=1e-6)


def test_class_probabilities_keep_their_digits_in_both_tails():
    params = jaxreg.Params(np.ones(1), np.array([0.0, 1.0]))
    p = jaxreg.predict_proba(params, [[-50.0], [51.0]], model="ordinal")
    assert_allclose(p[0], [1, expit(-50) - expit(-51), expit(-51)], rtol=1e-12)
    assert_allclose(p[1], p[0, ::-1], rtol=1e-12)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_unavailable_alternatives_are_as_if_absent(kind):
    X, y = simulate(kind)
    available = np.ones((len(X), 5), bool)
    available[:, 0] = False
    padded = np.pad(X, [(0, 0), (1, 0), (0, 0)], constant_values=np.nan)
    moved = y + 1 if y.ndim == 1 else np.pad(y, [(0, 0), (1, 0)])
    fit, plain = jaxreg.fit_conditional(padded, moved, available), jaxreg.fit_conditional(X, y)
    masked = jaxreg.fit_conditional(padded, moved, offset=np.where(available, 0, -np.inf))
    assert_allclose([fit.coef, masked.coef], [plain.coef] * 2, rtol=1e-7)
    found = jaxreg.infer(fit, padded, moved, cov="HC0", available=available)
    assert_allclose(found.se.coef, jaxreg.infer(plain, X, y, cov="HC0").se.coef, rtol=1e-6)
    z = X @ plain.coef
    p = jaxreg.predict_proba(fit, padded, available=available)
    assert_allclose(
        p, np.pad(np.exp(z - logsumexp(z, 1, keepdims=True)), [(0, 0), (1, 0)]), rtol=1e-6
    )
    assert (jaxreg.predict(fit, padded, available=available) == z.argmax(1) + 1).all()


def test_ragged_groups_in_any_order_equal_padded_ones():
    (X, y), rng = simulate("several"), np.random.default_rng(3)
    available = rng.random(y.shape) < 0.8
    available[:, 0] = True
    y, weights = y & available, rng.integers(0, 3, len(y))
    shuffled = rng.permutation(available.sum())
    codes, rows, marks = (
        x[shuffled] for x in (np.nonzero(available)[0], X[available], y[available])
    )
    layout = lay_out(codes, marks)
    assert layout.is_padding.any()
    data, groups = (layout.features(rows), layout.marks(marks)), layout.groups
    for options in [{}, {"l2": 0.1}]:
        fit = jaxreg.fit_conditional(*data, weights=weights[groups], **options)
        padded = jaxreg.fit_conditional(X, y, available, weights=weights, **options)
        assert_allclose([*fit.coef, fit.loss], [*padded.coef, padded.loss], rtol=1e-6)
    fit = jaxreg.fit_conditional(*data)
    for cov in ["classical", "HC1"]:
        expected = jaxreg.infer(fit, X, y, cov=cov, available=available)
        assert_allclose(jaxreg.infer(fit, *data, cov=cov).se.coef, expected.se.coef, rtol=1e-9)
    assert jaxreg.bootstrap(jax.random.key(0), *data, "conditional", 3).coef.shape == (3, 3)


@kinds
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("share", [1, 0.1])
def test_separation_is_named(kind, dtype, share):
    X, y = simulate(kind)
    telling = y == 3 if kind == "ordinal" else y if y.ndim > 1 else np.eye(4)[y]
    X[..., 2] = (telling.T * (np.arange(len(X)) < share * len(X))).T
    with pytest.raises(SeparationError, match="separated by column") as caught:
        fitter(kind)(X.astype(dtype), y)
    assert 2 in caught.value.columns
    assert fitter(kind)(X.astype(dtype), y, l2=0.01).status == Status.OK


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("l1", [None, [0, 10]])
def test_slopes_that_cancel_do_not_hide_separation(dtype, l1):
    """One row with x = 1 is always chosen, and the others tie for the second place."""
    rng = np.random.default_rng(0)
    X = np.stack([np.tile([1.0, 0, 0, 0], (30, 1)), rng.normal(size=(30, 4))], -1)
    y = np.eye(4)[rng.integers(1, 4, 30)] + X[..., 0]
    with pytest.raises(SeparationError, match="by column 0 of X"):
        jaxreg.fit_conditional(X[..., : 2 if l1 else 1].astype(dtype), y, l1=l1)


def test_every_column_may_cancel():
    with pytest.warns(jaxreg.CollinearityWarning, match="within the groups"):
        fit = jaxreg.fit_conditional(np.ones((3, 2, 1), np.float32), [0, 1, 1])
    assert fit.aliased.all()
    assert_allclose(fit.loss, np.log(2), rtol=1e-6)


@kinds
def test_fits_and_their_inference_are_saved(kind, tmp_path):
    X, y = simulate(kind)
    fits = jaxreg.bootstrap(jax.random.key(0), X, y, model_of(kind), 2)
    jaxreg.save(tmp_path / "fits", fits)
    loaded = jaxreg.load(tmp_path / "fits")
    assert (jaxreg.predict_proba(loaded, X) == jaxreg.predict_proba(fits, X)).all()
    inference = jaxreg.infer(fit := fitter(kind)(X, y), X, y, cov="HC0")
    again = read_inference(Record(write_inference(inference)), fit)
    assert_allclose(again.covariance, inference.covariance, rtol=0)


def test_one_huge_group_does_not_pad_the_others():
    codes = np.r_[np.arange(1000).repeat(2), np.full(5000, 1000)]
    assert len(lay_out(codes, np.arange(7000) % 2 == 0).rows) == 7000


@pytest.mark.parametrize("absent", [0, 2, 4])
def test_an_absent_class_is_named(absent):
    X, y = simulate("ordinal")
    with pytest.raises(SeparationError, match=f"No row with weight has class {absent}"):
        jaxreg.fit_ordinal(X, y + (y >= absent), 5, l2=1.0)


@kinds
def test_the_bootstrap_agrees_with_the_sandwich(kind):
    X, y = simulate(kind)
    fits = jaxreg.bootstrap(jax.random.key(0), X, y, model_of(kind), 50)
    errors = jaxreg.infer(fitter(kind)(X, y), X, y, cov="HC1").se
    assert_allclose(flat(jaxreg.bootstrap_interval(fits).se), flat(errors), rtol=0.35)
    assert jaxreg.predict_proba(fits, X).shape == (50, len(X), 4)


def test_a_replicate_that_lacks_a_class_fails_alone():
    X, y = simulate("ordinal")
    y[0] = 4
    with pytest.warns(jaxreg.ReplicateWarning, match="lacking a class"):
        fits = jaxreg.bootstrap(jax.random.key(0), X, y, "ordinal", 10)
    assert (np.isnan(fits.coef).any(1) == (fits.status == Status.SEPARATED)).all()
    assert (fits.status == Status.OK).any()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ordinal", "several"])
def test_transformations(kind):
    X, y = simulate(kind)
    options = {"num_classes": 4} if kind == "ordinal" else {}
    direction = np.random.default_rng(4).normal(size=X.shape)

    def answer(t, y, l2):
        weights = 1 + t * direction.reshape(len(X), -1)[:, 0]
        fit = fitter(kind)(X + t * direction, y, weights=weights, l2=l2 + t, **options)
        return fit.loss + jaxreg.predict_proba(fit, X)[0, 1]

    with jax.enable_x64(True):
        both = jax.jit(jax.vmap(jax.value_and_grad(answer), (None, None, 0)))
        values, slopes = both(0.0, y, np.array([0.1, -1.0]))
    assert_allclose(values[0], answer(0, y, 0.1), rtol=1e-8)
    assert_allclose(slopes[0], (answer(1e-4, y, 0.1) - answer(-1e-4, y, 0.1)) / 2e-4, rtol=1e-4)
    assert np.isnan(values[1])


@pytest.mark.slow
def test_traced_labels_and_availability():
    X, y = simulate("one")
    available = (np.random.default_rng(5).random((len(y), 4)) < 0.7) | np.eye(4, dtype=bool)[y]
    fits = jax.jit(jax.vmap(jaxreg.fit_conditional, (None, 0, None)))(
        X, np.stack([y, y + 1]), available
    )
    assert fits.status.tolist() == [Status.OK, Status.INVALID_INPUT]
    assert_allclose(fits.coef[0], jaxreg.fit_conditional(X, y, available).coef, atol=1e-3)


def test_bad_input_is_named():
    (X, y), (choices, chosen) = simulate("ordinal"), simulate("one")
    fit, spoilt = jaxreg.fit_ordinal(X, y), choices.copy()
    spoilt[5, 2, 1] = np.nan
    closed, key = ~np.eye(4, dtype=bool)[chosen], jax.random.key(0)
    refusals = {
        "whole numbers from 0 to 3": lambda: jaxreg.fit_ordinal(X, y + 0.5, 4),
        r"X\[5, 2, 1\] is nan": lambda: jaxreg.fit_conditional(spoilt, chosen),
        "from 0 to 3": lambda: jaxreg.fit_conditional(choices, chosen + 1),
        "not available": lambda: jaxreg.fit_conditional(choices, chosen, closed),
        "masks a chosen": lambda: jaxreg.fit_conditional(
            choices, chosen, offset=np.where(closed, 0, -np.inf)
        ),
        "choices, alternatives, columns": lambda: jaxreg.fit_conditional(X, y),
        "would cancel": lambda: jaxreg.fit_conditional(choices, chosen, intercept=True),
        "always fitted": lambda: jaxreg.fit_ordinal(X, y, intercept_l2=1),
        "not the data": lambda: jaxreg.infer(fit, X, y[::-1]),
        "no HC3": lambda: jaxreg.infer(fit, X, y, cov="HC3"),
        "available applies": lambda: jaxreg.predict(fit, X, available=closed),
        "No group has both": lambda: jaxreg.fit_conditional(choices, 0 * closed),
        "y.cat.codes": lambda: jaxreg.fit_ordinal(X, pd.Categorical(y, [3, 2, 1, 0], ordered=True)),
    }
    for message, call in refusals.items():
        with pytest.raises(InputError, match=message):
            call()
    for call in [
        lambda: jaxreg.influence(fit, X, y),
        lambda: jaxreg.laplace(fit, X, y),
        lambda: jaxreg.infer_batches(fit, [(X, y)]),
        lambda: jaxreg.fit_batches([(X, y)], model="ordinal"),
        lambda: jaxreg.fit_path(X, y, "ordinal"),
        lambda: jaxreg.cross_validate(key, X, y, "ordinal"),
        lambda: jaxreg.screen(X, X, y, model="ordinal"),
        lambda: jaxreg.permutation_test(key, X, y, model="ordinal"),
    ]:
        with pytest.raises(InputError, match="does not support ordinal"):
            call()
