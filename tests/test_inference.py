"""Inference against textbook formulas in NumPy, statsmodels, exact arithmetic and refitting."""

import functools
import re
import tracemalloc
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from glm import simulate_counts
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, sparse, special, stats

import jaxreg
from jaxreg import InputError, infer
from jaxreg.backend.programs import forget_programs
from jaxreg.inference import information
from jaxreg.precision import in_precision

N, P, K = 90, 3, 3
rng = np.random.default_rng(0)
X = rng.normal(size=(N, P)) * [1, 3, 0.2] + [0, 10, 0]
X1 = np.column_stack([np.ones(N), X])
RESPONSES = X[:, :2] + rng.normal(size=(N, 2)) * (1 + abs(X[:, :1]))
CLASSES = (X[:, :1] * [0, 0.7, -0.7] + rng.gumbel(size=(N, K))).argmax(1).astype(float)
COUNTS = rng.integers(0, 4, N).astype(float)
PRECISIONS = rng.uniform(0.5, 2, N)
GROUPS = rng.integers(0, 12, N) * 7 - 20
ONES = np.ones(N)
TARGETS = {
    "linear": RESPONSES[:, 0],
    "responses": RESPONSES,
    "logistic": (CLASSES == 1) * 1.0,
    **dict.fromkeys(["softmax", "one_vs_rest", "baseline"], CLASSES),
}
Y, LABELS = TARGETS["linear"], TARGETS["logistic"]
SEPARATE = ("responses", "one_vs_rest", "baseline")


def fit_model(model, X, y, **options):
    if model in ("linear", "responses"):
        return jaxreg.fit_linear(X, y, **options)
    if model == "logistic":
        return jaxreg.fit_logistic(X, y, **options)
    return jaxreg.fit_multiclass(X, y, K, model, **options)


def flat(params):
    return np.vstack([np.reshape(params.intercept, (1, -1)), np.c_[params.coef]]).T.ravel()


def plain(model="linear", X=X, **options):
    return infer(fit_model(model, X, TARGETS[model]), X, TARGETS[model], **options)


class Textbook(NamedTuple):
    """One fit on repeated rows, each with a vector of residuals and a matrix of curvatures."""

    residuals: np.ndarray
    curvatures: np.ndarray
    precisions: np.ndarray
    is_linear: bool


ROWS = np.repeat(np.arange(N), COUNTS.astype(int))


def textbook_fits(model, z):
    y, v, z = TARGETS[model][ROWS], PRECISIONS[ROWS], z[ROWS]
    if model in ("linear", "responses"):
        ones = np.ones((len(y), 1, 1))
        return [Textbook(r[:, None], ones, v, True) for r in np.c_[y - z].T]
    if model == "softmax":
        p = special.softmax(z, 1)[:, 1:]
        curvatures = p[:, :, None] * (np.eye(K - 1) - p[:, None])
        return [Textbook((y[:, None] == [1, 2]) - p, curvatures, v, False)]

    def binary(events, z, v):
        p = special.expit(z)
        return Textbook((events - p)[:, None], (p * (1 - p))[:, None, None], v, False)

    if model == "baseline":
        return [binary(y == k, z[:, k] - z[:, 0], v * np.isin(y, [0, k])) for k in (1, 2)]
    return [binary(y, z, v)] if z.ndim == 1 else [binary(y == k, z[:, k], v) for k in range(K)]


def textbook_root(fit, cov):
    """A matrix whose product with its transpose is the covariance."""
    (_, k), v = fit.residuals.shape, fit.precisions
    designs = np.stack([np.kron(np.eye(k), x) for x in X1[ROWS]])
    bread = np.linalg.inv(np.einsum("i,ika,ikl,ilb->ab", v, designs, fit.curvatures, designs))
    n, df = np.sum(v > 0), np.sum(v > 0) - len(bread)
    if cov == "classical":
        dispersion = v @ fit.residuals[:, 0] ** 2 / df if fit.is_linear else 1
        return np.linalg.cholesky(dispersion * bread)
    residuals = fit.residuals[..., None]
    if cov in ("HC2", "HC3"):
        remainders = np.eye(k) - v[:, None, None] * fit.curvatures @ designs @ bread @ designs.mT
        if cov == "HC2":
            remainders = np.stack([linalg.sqrtm(m) for m in remainders]).real
        residuals = np.linalg.solve(remainders, residuals)
    scores = v[:, None] * (designs.mT @ residuals)[..., 0]
    factor = n / df if cov == "HC1" else 1
    if cov == "cluster":
        scores = pd.DataFrame(scores).groupby(GROUPS[ROWS]).sum().to_numpy()
        count = len(set(GROUPS[ROWS][v > 0]))
        factor = count / (count - 1) * ((n - 1) / df if fit.is_linear else 1)
    return np.sqrt(factor) * bread @ scores.T


def spoilt(values):
    values = np.array(values, float)
    values[COUNTS == 0] = np.nan
    return values


@functools.cache
def weighted(model):
    """A fit with both kinds of weight, an offset, and NaN in every row of zero weight."""
    shape = TARGETS[model].shape if model in ("linear", "responses", "logistic") else (N, K)
    offset = np.random.default_rng(1).normal(1, 0.3, shape)
    data = spoilt(X), spoilt(TARGETS[model])
    fit = fit_model(model, *data, weights=COUNTS * PRECISIONS, offset=spoilt(offset))
    arguments = fit, *data, COUNTS, spoilt(offset)
    return arguments, textbook_fits(model, X @ fit.coef + fit.intercept + offset)


@pytest.mark.parametrize(
    ("model", "cov"),
    [
        *((model, "classical") for model in TARGETS),
        *(("linear", cov) for cov in ("HC0", "HC1", "HC2", "HC3", "cluster")),
        *(("logistic", cov) for cov in ("HC1", "HC3", "cluster")),
        *(("softmax", cov) for cov in ("HC1", "HC2", "HC3", "cluster")),
        ("responses", "HC3"),
        ("one_vs_rest", "HC0"),
        ("baseline", "HC1"),
        ("baseline", "cluster"),
    ],
)
def test_covariance_matches_the_textbook_on_repeated_rows(model, cov):
    arguments, fits = weighted(model)
    joint = cov not in ("classical", "HC3")
    clusters = spoilt(GROUPS) if cov == "cluster" else None
    got = infer(*arguments, cov, var_weights=spoilt(PRECISIONS), clusters=clusters, joint=joint)

    root = np.vstack([textbook_root(fit, cov) for fit in fits])
    wanted = root @ root.T
    if model in SEPARATE and not joint:
        wanted[np.kron(np.eye(len(fits)), np.ones((P + 1, P + 1))) == 0] = np.nan
    assert_allclose(got.covariance, wanted, rtol=1e-8)
    assert_allclose(flat(got.se), np.sqrt(np.diag(wanted)), rtol=1e-9)
    assert got.nobs == COUNTS.sum()
    assert got.se.coef.shape == got.estimate.coef.shape == got.conf_low.coef.shape


def assert_same_table(ours, theirs, level=0.95):
    low, high = np.reshape(theirs.conf_int(1 - level), (-1, 2)).T
    columns = [theirs.params, theirs.bse, theirs.tvalues, theirs.pvalues, np.log(theirs.pvalues)]
    wanted = [*(np.ravel(column, order="F") for column in columns), low, high]
    names = ["estimate", "se", "statistic", "p_value", "log_p_value", "conf_low", "conf_high"]
    assert_allclose([flat(getattr(ours, name)) for name in names], wanted, rtol=1e-5)


def test_tables_match_statsmodels():
    ols, ours = sm.OLS(Y, X1).fit(), plain(level=0.9)
    assert_same_table(ours, ols, 0.9)
    assert_allclose([ours.dispersion, ours.df_residual, ours.rank], [ols.scale, ols.df_resid, 4])
    assert_same_table(plain("logistic"), sm.Logit(LABELS, X1).fit(disp=False))
    assert_same_table(plain("softmax"), sm.MNLogit(CLASSES, X1).fit(disp=False))
    clustered = sm.OLS(Y, X1).fit(cov_type="cluster", cov_kwds={"groups": GROUPS + 20}, use_t=True)
    assert_same_table(plain(cov="cluster", clusters=GROUPS), clustered)

    fit = jaxreg.fit_linear(X, Y, weights=PRECISIONS)
    assert_same_table(infer(fit, X, Y, var_weights=PRECISIONS), sm.WLS(Y, X1, PRECISIONS).fit())


def test_without_an_intercept_its_place_holds_nan():
    got = infer(jaxreg.fit_linear(X, Y, intercept=False), X, Y, cov="HC2")
    wanted = sm.OLS(Y, X).fit(cov_type="HC2")
    assert_allclose(flat(got.se), [np.nan, *wanted.bse], rtol=1e-10)
    assert_allclose(jaxreg.prediction_se(got, X), wanted.get_prediction().se_mean, rtol=1e-10)
    assert got.df_residual == N - P


def test_intercept_alone_has_the_error_of_a_mean():
    got = infer(jaxreg.fit_linear(X[:, :0], Y), X[:, :0], Y)
    assert_allclose(got.se.intercept, stats.sem(Y), rtol=1e-12)


def test_firth_uses_the_information_at_its_own_estimate():
    # In a two-by-two table Firth's estimate adds a half to each cell, empty ones included.
    group, event, counts = np.array([[0.0], [0], [1], [1]]), [0, 1, 0, 1], np.array([7.0, 3, 0, 5])
    fit = jaxreg.fit_logistic(group, event, firth=True, weights=counts)
    p = np.array([3.5 / 11, 5.5 / 6])
    variances = 1 / ([10, 5] * p * (1 - p))
    assert_allclose(flat(infer(fit, group, event, counts).se) ** 2, variances.cumsum(), rtol=1e-5)
    with pytest.raises(InputError, match="Firth fit has only the classical"):
        infer(fit, group, event, counts, cov="HC0")


def test_log_p_value_outlives_the_p_value():
    y = X[:, 0] + 1e-7 * Y
    got = infer(jaxreg.fit_linear(X, y, weights=ONES), X, y, ONES)
    t, df = mp.mpf(float(got.statistic.coef[0])), N - 4
    wanted = mp.log(mp.betainc(df / 2, 0.5, 0, df / (df + t * t), regularized=True))
    assert got.p_value.coef[0] == 0
    assert_allclose(got.log_p_value.coef[0], float(wanted), rtol=1e-12)


@pytest.mark.filterwarnings("ignore::jaxreg.CollinearityWarning")
@pytest.mark.parametrize("model", ["linear", "softmax"])
def test_aliased_column_has_nan_errors_and_uses_no_freedom(model):
    repeated = np.column_stack([X[:, 0], 2 * X[:, 0] + 1, X[:, 1]])
    got = plain(model, repeated)
    oracle = (
        sm.OLS(Y, X1[:, :3]).fit()
        if model == "linear"
        else sm.MNLogit(CLASSES, X1[:, :3]).fit(disp=0)
    )
    wanted = np.insert(np.c_[oracle.bse], 2, np.nan, axis=0)
    assert_allclose(flat(got.se), wanted.T.ravel(), rtol=1e-6)
    assert got.df_residual == oracle.df_resid
    assert_array_equal(np.isnan(got.covariance).all(0), np.isnan(flat(got.p_value)))
    slopes = np.tile([False, True, True, True], wanted.shape[1])
    assert jaxreg.wald_test(got, slopes).df == 2 * wanted.shape[1]
    with pytest.raises(InputError, match="aliased"):
        jaxreg.wald_test(got, [1.0 * slopes])


@pytest.mark.filterwarnings("ignore::jaxreg.CollinearityWarning")
def test_baseline_column_may_be_aliased_in_one_fit_alone():
    design = X.copy()
    design[CLASSES != 2, 2] = 0
    got = plain("baseline", design)
    for k, columns in [(1, 2), (2, 3)]:
        rows = np.isin(CLASSES, [0, k])
        oracle = sm.Logit(CLASSES[rows] == k, sm.add_constant(design[rows, :columns])).fit(disp=0)
        assert_allclose(got.se.coef[:, k - 1], [*oracle.bse[1:], np.nan][:3], rtol=1e-6)
        assert got.df_residual[k - 1] == oracle.df_resid


def exact_errors(design, y, contrasts, robust):
    with mp.workdps(800):
        design = mp.matrix(np.column_stack([ONES, design]).tolist())
        pulls = (design.T * design) ** -1 * design.T
        residuals = mp.matrix(y.tolist()) - design * (pulls * mp.matrix(y.tolist()))
        if not robust:
            residuals = [mp.norm(residuals) / mp.sqrt(N - 4)] * N
        spread = mp.matrix(contrasts.tolist()) * pulls * mp.diag(list(residuals))
        return [float(mp.norm(spread[i, :])) for i in range(spread.rows)]


YEARS = np.linspace(1990, 2020, N)
SECOND_GROUP = np.arange(N) % 2.0
HARD = {
    "timestamps": (X + np.array([1.7e9, 0, 0]), Y),
    "cubic in the year": (YEARS[:, None] ** [1, 2, 3], Y),
    "nearly equal columns": (X[:, :1] + 1e-7 * X * [0, 1, 1], Y),
    "extreme units": (X * [1e-170, 1, 1e170], Y * 1e-100),
    "unequal noise": (
        np.c_[SECOND_GROUP, X[:, ::2] * SECOND_GROUP[:, None]],
        Y * 1e7**SECOND_GROUP,
    ),
}


@pytest.mark.parametrize("cov", ["classical", "HC0"])
@pytest.mark.parametrize("name", HARD)
def test_hard_designs_keep_their_accuracy(name, cov):
    design, y = HARD[name]
    got = infer(jaxreg.fit_linear(design, y, weights=ONES), design, y, ONES, cov=cov)
    contrasts = np.vstack([np.eye(4), np.column_stack([ONES, design])[:3]])
    errors = [*flat(got.se), *jaxreg.prediction_se(got, design[:3])]
    assert_allclose(errors, exact_errors(design, y, contrasts, cov == "HC0"), rtol=1e-6)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(-60, 60), st.integers(0, 30), st.sampled_from(["linear", "logistic", "softmax"]))
def test_units_and_origin_of_a_column_change_no_test(power, shift, model):
    design = np.round(X * 1024) / 1024
    moved = (design + np.array([2.0**shift, 0, 0])) * [2.0**power, 1, 1]
    ours, theirs = plain(model, moved), plain(model, design)
    assert_allclose(ours.statistic.coef, theirs.statistic.coef, atol=2e-5)
    errors = jaxreg.prediction_se(ours, moved), jaxreg.prediction_se(theirs, design)
    assert_allclose(*errors, rtol=1e-5)


def test_clusters_may_straddle_blocks_and_have_any_labels():
    rng = np.random.default_rng(2)
    n = 40_001
    design, groups = rng.normal(size=(n, 15)), rng.integers(0, 30, n) * rng.integers(0, 2, n)
    y = design[:, 0] + np.sin(groups) + rng.normal(size=n)
    fit, ols = jaxreg.fit_linear(design, y), sm.OLS(y, sm.add_constant(design))
    wanted = ols.fit(cov_type="cluster", cov_kwds={"groups": groups}).bse
    for labels in (groups, groups.astype(str), pd.Series(groups.astype(str), dtype="category")):
        assert_allclose(flat(infer(fit, design, y, cov="cluster", clusters=labels).se), wanted)
    alone = infer(fit, design, y, cov="cluster", clusters=np.arange(n))
    assert_allclose(flat(alone.se), ols.fit(cov_type="HC1").bse)
    leverage = (np.linalg.qr(ols.exog).Q ** 2).sum(1)
    assert_allclose(jaxreg.influence(fit, design, y).leverage, leverage)
    assert_allclose(
        jaxreg.prediction_se(alone, design[:9000]), jaxreg.contrast_se(alone, ols.exog[:9000])
    )


def test_wald_tests_and_contrasts_match_statsmodels():
    ols, ours = sm.OLS(Y, X1).fit(), plain()
    matrix, value = np.array([[1.0, 10, 0, 0], [0, 0, 1, -1]]), [9.0, 0.5]
    for test, wanted in [
        (jaxreg.wald_test(ours, matrix, value), ols.f_test((matrix, value))),
        (jaxreg.wald_test(ours, [False, True, True, True]), ols.f_test(np.eye(4)[1:])),
    ]:
        figures = wanted.fvalue, wanted.df_num, wanted.df_denom, wanted.pvalue
        assert_allclose(test, [*figures, np.log(wanted.pvalue)], rtol=1e-9)
    assert_allclose(jaxreg.contrast_se(ours, matrix), ols.t_test(matrix).sd, rtol=1e-10)

    logit, ours = sm.MNLogit(CLASSES, X1).fit(disp=False), plain("softmax")
    picked = np.arange(8) % 4 == 1
    wanted = logit.wald_test(np.eye(8)[picked], scalar=True)
    test = jaxreg.wald_test(ours, picked)
    assert_allclose(test[:4], [wanted.statistic, 2, np.inf, wanted.pvalue], rtol=1e-5)
    second = np.sqrt(np.sum(X1 @ logit.cov_params()[4:, 4:] * X1, axis=1))
    assert_allclose(jaxreg.prediction_se(ours, X)[:, 1], second, rtol=1e-6)


def test_singular_tests_are_nan():
    assert np.isnan(jaxreg.wald_test(plain(), [[0, 1, 0, 0], [0, 2, 0, 0]]).p_value)
    assert np.isnan(jaxreg.wald_test(plain(), [False] * 4).p_value)
    few = plain(cov="cluster", clusters=GROUPS % 3)
    assert np.isfinite(jaxreg.wald_test(few, [False, False, True, True]).p_value)
    assert np.isnan(jaxreg.wald_test(few, [False, True, True, True]).p_value)


LONE = np.c_[X[:, :2], np.arange(N) == 7]
TREATED = np.c_[X[:, :2], GROUPS[0] == GROUPS]


def sandwich_oracle(design, cov):
    options = {"cov_kwds": {"groups": GROUPS + 20}} if cov == "cluster" else {}
    return sm.OLS(Y, np.c_[ONES, design]).fit(cov_type=cov, **options)


@pytest.mark.parametrize(
    ("design", "cov", "dtype", "rtol"),
    [
        (LONE, "HC0", np.float64, 1e-9),
        (LONE, "HC1", np.float32, 1e-4),
        (LONE, "cluster", np.float64, 1e-9),
        (TREATED, "cluster", np.float64, 1e-9),
        (TREATED, "cluster", np.float32, 1e-4),
        (np.c_[X[:, :2], X[:, 2] * TREATED[:, 2]], "cluster", np.float64, 1e-9),
    ],
)
def test_what_rests_on_one_row_or_cluster_has_no_robust_error(design, cov, dtype, rtol):
    oracle, data = sandwich_oracle(design, cov), (design.astype(dtype), Y.astype(dtype))
    options = {"cov": cov, "clusters": GROUPS if cov == "cluster" else None}
    got = infer(jaxreg.fit_linear(*data, weights=ONES), *data, ONES, **options)
    wanted = [*oracle.bse[:3], np.nan]
    assert_allclose(flat(got.se), wanted, rtol=rtol)
    assert_allclose(np.diag(got.covariance) ** 0.5, wanted, rtol=rtol)
    assert_allclose(jaxreg.contrast_se(got, np.eye(4)), wanted, rtol=rtol)
    assert np.isnan([got.p_value.coef[2], got.conf_low.coef[2], got.conf_high.coef[2]]).all()
    test = jaxreg.wald_test(got, [False, True, True, False])
    assert_allclose(test.statistic, oracle.f_test(np.eye(4)[1:3]).fvalue, rtol=10 * rtol)
    assert np.isnan(jaxreg.wald_test(got, [False, True, True, True]).p_value)
    # Each of these restrictions rests little on it, but their difference wholly.
    assert np.isnan(jaxreg.wald_test(got, [[0, 1, 0, 1e-3], [0, 1, 0, 0]]).p_value)


def test_a_lone_reference_level_spares_the_contrasts_between_the_others():
    design = np.c_[X[:, 0], SECOND_GROUP, 1 - SECOND_GROUP] * (1 - LONE[:, 2:])
    got, oracle = plain(X=design, cov="HC0"), sandwich_oracle(design, "HC0")
    assert_allclose(flat(got.se), [np.nan, oracle.bse[1], np.nan, np.nan])
    assert_allclose(jaxreg.contrast_se(got, [0, 0, 1, -1]), oracle.t_test([0, 0, 1, -1]).sd[0, 0])
    wanted = np.where(LONE[:, 2], np.nan, oracle.get_prediction().se_mean)
    assert_allclose(jaxreg.prediction_se(got, design), wanted)
    with jax.enable_x64(True):
        assert_allclose(jax.jit(jaxreg.prediction_se)(got, design), wanted)
        tests = jax.jit(jax.vmap(jaxreg.wald_test, (None, 0)))(got, np.eye(4, dtype=bool))
    assert_array_equal(np.isnan(tests.p_value), [True, False, True, True])


@pytest.mark.parametrize(
    ("column", "cov"),
    [
        (np.arange(N) < 2, "HC0"),
        (np.where(LONE[:, 2], 10, X[:, 2]), "HC0"),  # a leverage of 0.97
        (TREATED[:, 2], "HC0"),
        (np.isin(GROUPS, [-20, -13]), "cluster"),
    ],
)
def test_two_rows_or_clusters_are_enough_for_a_robust_error(column, cov):
    design = np.c_[X[:, :2], column]
    got = plain(X=design, cov=cov, clusters=GROUPS if cov == "cluster" else None)
    assert_allclose(flat(got.se), sandwich_oracle(design, cov).bse)


@pytest.mark.parametrize("count", [0.5, 1.01, 3])
def test_a_lone_row_has_no_error_whatever_its_frequency(count):
    weights = np.where(LONE[:, 2], count, 1.0)
    fit = jaxreg.fit_linear(LONE, Y, weights=weights)
    got = infer(fit, LONE, Y, weights, cov="HC0")
    assert_array_equal(np.isnan(flat(got.se)), [False, False, False, True])
    with pytest.raises(InputError, match="leverage of 1"):
        infer(fit, LONE, Y, weights, cov="HC3")


def test_a_table_of_rare_events_keeps_its_robust_errors():
    x, y, counts = np.array([[0.0], [0], [1], [1]]), [0, 1, 0, 1], np.array([1e7, 20, 1e7, 50])
    got = jaxreg.infer(jaxreg.fit_logistic(x, y, weights=counts), x, y, counts, cov="HC0")
    assert_allclose(got.se.coef, np.sqrt((1 / counts).sum()), rtol=1e-5)


@pytest.mark.parametrize("model", ["logistic", "softmax", "baseline", "responses"])
def test_a_treated_cluster_has_no_error_in_any_model(model):
    labels = np.arange(N) % 5
    got = plain(model, np.c_[X[:, :2], labels == 0], cov="cluster", clusters=labels, joint=True)
    outcomes = len(got.estimated)
    assert_array_equal(np.isnan(flat(got.se)), [False, False, False, True] * outcomes)
    assert np.isnan(jaxreg.contrast_se(got, np.kron([1, -1][:outcomes], [0, 0, 0, 1])))


def test_strong_clustering_does_not_hide_a_treated_cluster():
    """The other clusters' shocks dwarf the variance that the model expects of the treated one."""
    y = Y + 1e3 * np.sin(GROUPS)
    fit = jaxreg.fit_linear(TREATED, y, weights=ONES)
    assert np.isnan(infer(fit, TREATED, y, ONES, cov="cluster", clusters=GROUPS).se.coef[2])


def test_a_lone_row_has_no_error_in_batches():
    batches = [(LONE[rows], Y[rows]) for rows in np.split(np.arange(N), 3)]
    got = jaxreg.infer_batches(jaxreg.fit_linear(LONE, Y, weights=ONES), batches, "HC1")
    assert_allclose(flat(got.se), [*sandwich_oracle(LONE, "HC1").bse[:3], np.nan])
    assert np.isnan(jaxreg.contrast_se(got, [1, 0, 0, 1]))


def test_separate_fits_refuse_what_needs_their_joint_covariance():
    got, within = plain("baseline"), np.arange(8) == 5
    assert_allclose(jaxreg.wald_test(got, within).p_value, got.p_value.coef[0, 1])
    assert_allclose(jaxreg.contrast_se(got, np.eye(8)), flat(got.se))
    for function in (jaxreg.wald_test, jaxreg.contrast_se):
        with pytest.raises(InputError, match="joint=True"):
            function(got, np.arange(8) % 4 == 1)
    assert np.isnan(jax.jit(jaxreg.contrast_se)(got, np.ones(8)))
    with pytest.raises(InputError, match="needs a robust cov"):
        plain("baseline", joint=True)


def test_influence_matches_statsmodels_on_repeated_rows():
    first = np.searchsorted(ROWS, np.flatnonzero(COUNTS))
    for model, family in [("linear", sm.families.Gaussian()), ("logistic", sm.families.Binomial())]:
        (fit, *data, offset), _ = weighted(model)
        got = np.array(jaxreg.influence(fit, *data, offset, var_weights=spoilt(PRECISIONS)))
        options = {"offset": offset[ROWS], "var_weights": PRECISIONS[ROWS]}
        oracle = sm.GLM(TARGETS[model][ROWS], X1[ROWS], family, **options).fit(tol=1e-13)
        oracle = oracle.get_influence()
        wanted = oracle.hat_matrix_diag, oracle.cooks_distance[0], oracle.resid_studentized
        assert_allclose(got[:, COUNTS > 0], np.array(wanted)[:, first], rtol=1e-4, atol=1e-6)
        assert_array_equal(got[:, COUNTS == 0].T, [[0, 0, np.nan]] * np.sum(COUNTS == 0))


def test_softmax_influence_is_one_newton_step_without_the_row():
    arguments, (fit,) = weighted("softmax")
    got = jaxreg.influence(*arguments, var_weights=spoilt(PRECISIONS))
    root = textbook_root(fit, "classical")
    information = np.linalg.inv(root @ root.T)
    for i in (0, 50, len(ROWS) - 1):
        design, v, r = np.kron(np.eye(2), X1[ROWS[i]]), fit.precisions[i], fit.residuals[i]
        D = fit.curvatures[i]
        shift = np.linalg.solve(information - v * design.T @ D @ design, v * design.T @ r)
        variance = D / v - D @ design @ root @ root.T @ design.T @ D
        wanted = shift @ information @ shift / 8, np.sqrt(r @ np.linalg.solve(variance, r))
        assert_allclose(np.array(got)[1:, ROWS[i]], wanted, rtol=1e-8)
    assert_allclose(COUNTS @ got.leverage, 8)


def test_separate_fits_have_a_column_of_influence_each():
    got = jaxreg.influence(*weighted("baseline")[0], var_weights=spoilt(PRECISIONS))
    assert_allclose(COUNTS @ got.leverage, [4, 4])
    assert_array_equal(got.leverage > 0, (COUNTS > 0)[:, None] & (CLASSES[:, None] != [2, 1]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "cov", "precision", "rtol"),
    [
        ("linear", "cluster", "float64", 1e-9),
        ("logistic", "HC3", "float32", 2e-4),
        ("softmax", "classical", "float32", 2e-4),
        ("baseline", "HC1", "float32", 2e-4),
    ],
)
def test_traced_batch_agrees_and_its_failures_hold_nan(model, cov, precision, rtol):
    fit = fit_model(model, X, TARGETS[model], weights=COUNTS)
    clusters = GROUPS if cov == "cluster" else None

    def report(fit, X, y, weights, clusters):
        inference = infer(fit, X, y, weights, cov=cov, clusters=clusters, level=0.9)
        test = jaxreg.wald_test(inference, np.arange(inference.estimated.size) // 2 == 1)
        errors = jaxreg.prediction_se(inference, X[COUNTS > 0])
        return inference.covariance, inference.conf_low, inference.p_value, test.statistic, errors

    # Sound; penalised; failed; a NaN row with weight; other weights than were fitted.
    fits = jax.tree.map(lambda leaf: np.stack([leaf] * 5), fit)
    fits.penalised[1], fits.status[2] = True, jaxreg.Status.NOT_CONVERGED
    weights = np.stack([COUNTS, COUNTS, COUNTS, COUNTS + 1, COUNTS**3])
    with jax.enable_x64(precision == "float64"):
        batched = jax.jit(jax.vmap(report, (0, None, None, 0, None)))
        got = jax.tree.map(np.asarray, batched(fits, spoilt(X), TARGETS[model], weights, clusters))
    wanted = report(fit, X, TARGETS[model], COUNTS, clusters)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert ours.dtype == precision
        assert_allclose(ours[0], theirs, rtol=rtol, atol=rtol * np.nanmax(abs(theirs)) / 100)
        assert np.isnan(ours[1:]).all()


@pytest.mark.slow
def test_forward_derivative_matches_a_difference(x64):
    @jax.jit
    def error_and_slope(y):
        def error(y):
            return infer(jaxreg.fit_linear(X, y), X, y, cov="HC1").se.coef[0]

        return jax.jvp(error, (y,), (PRECISIONS,))

    (above, _), (below, _) = (error_and_slope(Y + step * PRECISIONS) for step in (1e-5, -1e-5))
    assert_allclose(error_and_slope(Y)[1], (above - below) / 2e-5, rtol=1e-6)


@pytest.mark.slow
def test_jacobian_of_an_error_matches_a_difference(x64):
    def error(X):
        fit = jaxreg.fit_logistic(X, LABELS, weights=COUNTS)
        return infer(fit, X, LABELS, COUNTS, cov="HC3").se.coef[0]

    direction = np.random.default_rng(1).normal(size=X.shape)
    difference = (error(X + 1e-5 * direction) - error(X - 1e-5 * direction)) / 2e-5
    assert_allclose(np.vdot(jax.jit(jax.jacfwd(error))(X), direction), difference, rtol=1e-5)


def test_a_batch_factorises_its_scores_one_at_a_time():
    """Two batched LAPACK calls at once can block all of XLA's threads."""

    def errors(y):
        return infer(jaxreg.fit_linear(X, Y), X, y, cov="HC0").se

    program = jax.jit(jax.vmap(errors)).lower(np.stack([Y] * 7)).as_text()
    shapes = re.findall(r"geqrf.*: \(tensor<([\dx]+)xf\d+>", program)
    assert shapes
    assert all(shape.count("x") == 1 for shape in shapes)


def test_float32_years_stay_in_float32():
    design, y = np.float32(np.c_[YEARS, X[:, 1:]]), np.float32(Y + 3 * YEARS)
    got = infer(jaxreg.fit_linear(design, y), design, y)
    assert got.p_value.coef.dtype == np.float32
    assert_allclose(flat(got.se), exact_errors(design, y, np.eye(4), robust=False), rtol=1e-4)


def assert_same(ours, theirs, rtol):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (type(a), a.dtype, a.shape) == (type(b), b.dtype, b.shape)
        assert_allclose(a, b, rtol=rtol, atol=rtol / 1000)


def table(inference):
    """All but the roots and their centre, which are not unique."""
    skipped = "root", "bread", "centre", "cov", "joint", "is_relative"
    fields = {k: v for k, v in vars(inference).items() if k not in skipped}
    return fields, inference.covariance


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("model", TARGETS)
def test_numpy_arrays_compile_nothing(model, dtype):
    data = X[:83].astype(dtype), TARGETS[model][:83].astype(dtype)
    fit = fit_model(model, *data)
    with jax.no_tracing():
        jaxreg.influence(fit, *data)
        jaxreg.infer_batches(fit, [data], "HC1")
        for cov in ("classical", "HC0", "HC1", "HC2", "HC3", "cluster"):
            got = infer(fit, *data, cov=cov, clusters=GROUPS[:83] if cov == "cluster" else None)
            jaxreg.wald_test(got, np.arange(got.estimated.size) == 1)
            assert isinstance(got.se.coef, jax.Array if dtype == np.float32 else np.ndarray)


def test_compiled_clusters_agree_and_new_values_compile_nothing(x64):
    """With several blocks, and a cluster that has a parameter to itself."""
    forget_programs()
    rng = np.random.default_rng(3)
    groups = rng.integers(0, 30, 9001)
    design, y = np.c_[rng.normal(size=(9001, 14)), groups == 4], rng.normal(size=9001)
    fit, data = jaxreg.fit_linear(design, y), (jnp.asarray(design), jnp.asarray(y))
    got = infer(fit, *data, cov="cluster", clusters=groups)
    assert_same(table(got), table(infer(fit, design, y, cov="cluster", clusters=groups)), 1e-9)
    assert np.isnan(flat(got.se)).tolist() == [False] * 15 + [True]
    with jax.no_tracing():
        got = infer(fit, *data, cov="cluster", clusters=groups % 5, level=0.5)
    assert (got.num_clusters, got.df_test, got.level) == (5, 4, 0.5)


def test_compiled_influence_agrees(x64):
    (fit, design, *others), _ = weighted("softmax")
    got, wanted = (
        jaxreg.influence(fit, x, *others, var_weights=spoilt(PRECISIONS))
        for x in (jnp.asarray(design), design)
    )
    assert_same(got, wanted, 1e-9)


def test_compiled_whitening_agrees_and_refuses_other_data(x64):
    design, y = HARD["nearly equal columns"][0], RESPONSES
    fit = jaxreg.fit_linear(design, y)
    assert_same(table(infer(fit, jnp.asarray(design), y)), table(infer(fit, design, y)), 1e-6)
    with pytest.raises(InputError, match="not the data that were fitted"):
        infer(fit, jnp.asarray(design), y[::-1])


def test_compiled_firth_agrees():
    design = np.float32(X)
    fit = jaxreg.fit_logistic(design, X[:, 0] > 0, firth=True)
    got, wanted = (infer(fit, x, X[:, 0] > 0) for x in (jnp.asarray(design), design))
    assert_same(table(got), table(wanted), 1e-3)


@pytest.mark.parametrize(
    ("model", "design", "count"),
    [("responses", X, 1), ("one_vs_rest", X, K), ("linear", HARD["cubic in the year"][0], 3)],
)
def test_hessians_are_summed_no_more_often_than_needed(model, design, count, monkeypatch):
    calls, hessian_of = [], information.hessian_of
    monkeypatch.setattr(information, "hessian_of", lambda *a: calls.append(a) or hessian_of(*a))
    plain(model, design)
    assert len(calls) == count


def test_a_rare_class_keeps_its_errors_in_float32():
    design, weights = np.float32(X), np.float32(np.where(CLASSES == 1, 1, 3e3))
    fit = fit_model("softmax", design.astype(float), CLASSES, weights=weights)
    wanted, fit = infer(fit, design, CLASSES, weights), in_precision(np.float32, fit)
    assert_allclose(flat(infer(fit, design, CLASSES, weights).se), flat(wanted.se), rtol=1e-4)


@pytest.mark.parametrize(("order", "dtype"), [("C", float), ("F", float), ("C", np.int8)])
def test_features_are_not_copied(order, dtype):
    rng = np.random.default_rng(4)
    design, y = np.asarray(rng.normal(50, 2, (60_000, 30)), dtype, order), rng.normal(size=60_000)
    fit = jaxreg.fit_linear(design, y)
    tracemalloc.start()
    got = infer(fit, design, y, cov="HC1")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < design.size * 8 / 2
    assert_allclose(flat(got.se), sm.OLS(y, sm.add_constant(design * 1.0)).fit(cov_type="HC1").bse)


@pytest.mark.parametrize(
    ("dtype", "is_collinear"), [(bool, False), (np.float32, False), (np.int32, True)]
)
def test_large_features_of_a_narrow_type_give_the_same(dtype, is_collinear):
    rng = np.random.default_rng(5)
    design = (rng.integers(-128, 128, (9000, 8)) * rng.integers(0, 2, (9000, 8))).astype(dtype)
    if is_collinear:
        design[:, 1:3] += 10**9 + 10**4 * design[:, :1]
    y, weights = rng.integers(0, 3, 9000) * 1.0, rng.integers(0, 3, 9000)
    fit = jaxreg.fit_linear(design, y, weights=weights)
    got, wanted = (infer(fit, x, y, weights, cov="HC3") for x in (design, design.astype(float)))
    assert_same(table(got), table(wanted), 1e-9)


@pytest.mark.parametrize("copies", [1, 200])
@pytest.mark.parametrize("model", ["linear", "softmax", "baseline"])
def test_sparse_features_give_the_same(model, copies):
    design = np.tile(X * (np.arange(N * P).reshape(N, P) % 5 < 2), (copies, 1))
    y, weights, groups = (np.tile(x, copies) for x in (TARGETS[model], COUNTS, GROUPS))
    fit, both = fit_model(model, design, y, weights=weights), (sparse.coo_array(design), design)
    for cov in ("classical", "HC3", "cluster"):
        options = {"cov": cov, "clusters": groups if cov == "cluster" else None}
        assert_same(*(table(infer(fit, x, y, weights, **options)) for x in both), 1e-8)
    assert_same(*(jaxreg.influence(fit, x, y, weights) for x in both), 1e-8)


@pytest.mark.parametrize("cov", ["classical", "HC0", "cluster"])
def test_poisson_has_inference_and_influence(cov):
    (design, y), offset = simulate_counts(n=N), np.log(PRECISIONS)
    fit = jaxreg.fit_batches([(design, y, None, offset)], "poisson")
    glm = sm.GLM(y, sm.add_constant(design), sm.families.Poisson(), offset=offset)
    clusters = GROUPS if cov == "cluster" else None
    options = (
        {"cov_kwds": {"groups": GROUPS + 20, "use_correction": False}} if cov == "cluster" else {}
    )
    oracle = glm.fit(cov_type="nonrobust" if cov == "classical" else cov, tol=1e-13, **options)
    got = infer(fit, design, y, offset=offset, cov=cov, clusters=clusters)
    assert_allclose(flat(got.se), oracle.bse * (12 / 11 if options else 1) ** 0.5, rtol=1e-5)
    if cov != "cluster":
        assert_same_table(got, oracle)
        assert_same_table(jaxreg.infer_batches(fit, [(design, y, None, offset)], cov), oracle)
    if cov == "classical":
        measures = oracle.get_influence()
        wanted = measures.hat_matrix_diag, measures.cooks_distance[0], measures.resid_studentized
        assert_allclose(jaxreg.influence(fit, design, y, offset=offset), wanted, rtol=1e-4)


def test_no_residual_freedom_gives_nan():
    weights = 1.0 * (np.arange(N) < 4)
    fit = jaxreg.fit_linear(X, Y, weights=weights)
    for cov in ("classical", "HC0"):
        assert np.isnan(flat(infer(fit, X, Y, weights, cov=cov).se)).all()


def test_perfect_fit_is_not_mistaken_for_other_data():
    for y in (X @ [1, 2, 3] + 1e6, 0 * Y + 0.1, 0 * Y):
        got = infer(jaxreg.fit_linear(X, y, weights=ONES), X, y, ONES)
        assert (flat(got.se) < 1e-9).all()


@pytest.mark.parametrize("model", ["linear", "logistic", "softmax"])
def test_other_data_are_refused(model):
    y = TARGETS[model]
    fit = fit_model(model, X, y, weights=ONES)
    for data in [(X[:, ::-1], y, ONES), (X, y[::-1], ONES), (X, y, COUNTS), (X + 1, y, ONES / N)]:
        with pytest.raises(InputError, match="not the data that were fitted"):
            infer(fit, *data)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": X[:, :2]}, "X has 2 columns"),
        ({"X": spoilt(X)}, r"X\[0, 0\].* is nan"),
        ({"X": sparse.csr_array(spoilt(X))}, r"X\[0, 0\].* is nan"),
        ({"y": Y[1:]}, "y has shape"),
        ({"weights": -ONES, "var_weights": -ONES}, r"weights\[0\] is -1"),
        ({"weights": ONES / N}, "fewer than the parameters"),
        ({"cov": "hc1"}, "cov must be one of"),
        ({"cov": "cluster"}, "go together"),
        ({"clusters": GROUPS}, "go together"),
        ({"cov": "cluster", "clusters": ONES}, "one cluster"),
        ({"cov": "cluster", "clusters": GROUPS[1:]}, "clusters has shape"),
        ({"cov": "cluster", "clusters": ["a", "b", np.nan] * 30}, r"clusters\[2\] is missing"),
        ({"cov": "cluster", "clusters": ["a", None, "b"] * 30}, r"clusters\[1\] is missing"),
        ({"cov": "cluster", "clusters": pd.array(["a", None] * 45)}, r"clusters\[1\] is missing"),
        ({"level": 95}, "level is 95"),
        ({"fit": X}, "fit must be a Fit"),
        ({"options": {"l2": 0.1}}, "penalised"),
        ({"options": {"weights": -ONES, "check": False}}, "INVALID_INPUT"),
        ({"design": LONE, "cov": "HC3"}, "Row 7 has a leverage of 1"),
    ],
)
def test_refusals_name_the_cause(change, message):
    change = dict(change)
    design = change.pop("design", X)
    fit = jaxreg.fit_linear(design, Y, **{"weights": ONES, **change.pop("options", {})})
    with pytest.raises(InputError, match=message):
        infer(**{"fit": fit, "X": design, "y": Y, "weights": ONES, **change})


def test_too_many_parameters_are_refused_at_once():
    zero = np.zeros(())
    params = jaxreg.Params(jnp.zeros(5000), zero)
    fit = jaxreg.Fit(params, zero, np.zeros(5000, bool), zero, zero, False, "linear", True, False)
    with pytest.raises(InputError, match="5,001 parameters"):
        infer(fit, np.zeros((2, 5000)), np.zeros(2))
