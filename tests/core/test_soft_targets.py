"""Probabilities as targets. Such a row equals a row of each class, with shares of its weight."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from data import SCHEMES, K, N, P, fit_without_fallback, fitter, reference, simulate, stacked
from scipy import sparse, special
from ways import at_once, both_ways_in_full, both_ways_with, planned

import jaxreg
from jaxreg import InputError, SeparationError, Status, metrics
from jaxreg.families import Binomial
from jaxreg.streaming import summary

RNG = np.random.default_rng(1)
X, LABELS = simulate("softmax")
WEIGHTS = RNG.integers(1, 4, N).astype(float)
ONE_HOT = np.eye(K)[LABELS.astype(int)]
# Some rows are sure, some lack one class, and the others hold all.
SHARES = ONE_HOT + RNG.uniform(size=(N, K)) * (RNG.uniform(size=(N, K)) < 0.6)
SHARES /= SHARES.sum(1, keepdims=True)
CLASSIFIERS = ("logistic", *SCHEMES)


def targets(model):
    return SHARES if model in SCHEMES else SHARES[:, 1]


def expanded(X, y, weights):
    """The same data, as labels."""
    shares = y if y.ndim > 1 else np.column_stack([1 - y, y])
    k = shares.shape[1]
    labels = np.tile(np.arange(k, dtype=float), len(y))
    return np.repeat(X, k, 0), labels, (weights[:, None] * shares).ravel()


def close(found, wanted, tolerance=1e-6):
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@both_ways_with("model", ["softmax", "baseline"])
def test_fit_is_the_textbook_optimum(way, model, dtype):
    y = targets(model)
    fit = fitter(model)(way(X.astype(dtype)), y, weights=WEIGHTS, l2=0.01)
    assert fit.coef.dtype == dtype
    wanted = reference(model, *expanded(X, y, WEIGHTS), l2=0.01)
    close(stacked(fit), wanted, 1e-6 if dtype == np.float64 else 1e-3)


@pytest.mark.parametrize("options", [{}, {"l1": 0.02}, {"intercept": False}])
@pytest.mark.parametrize("model", [*CLASSIFIERS, "probit", "cloglog"])
def test_fast_method_matches_the_expanded_rows(model, options):
    fit = fit_without_fallback(model, X, targets(model), weights=WEIGHTS, **options)
    rows, labels, weights = expanded(X, targets(model), WEIGHTS)
    wanted = fit_without_fallback(model, rows, labels, weights=weights, **options)
    assert fit.status == wanted.status == Status.OK
    close(stacked(fit), stacked(wanted))
    close(fit.loss, wanted.loss)


@pytest.mark.parametrize("method", ["lbfgs", "matrix_free", "wide"])
def test_other_softmax_methods(method):
    rows = simulate("softmax", p=150)[0] if method == "wide" else X
    is_sparse = method == "matrix_free"
    with planned(**{} if method == "wide" else {"method": method, "is_matrix_free": is_sparse}):
        fit = fit_without_fallback(
            "softmax", sparse.csr_array(rows) if is_sparse else rows, SHARES, l2=0.1
        )
    assert fit.status == Status.OK
    close(stacked(fit), reference("softmax", *expanded(rows, SHARES, np.ones(N)), l2=0.1))


def test_loss_is_the_mean_cross_entropy_even_of_rounded_probabilities():
    y = np.asarray(SHARES.astype(jnp.bfloat16), float)
    fit = jaxreg.fit_multiclass(X, y)
    log_p = special.log_softmax(X @ fit.coef + fit.intercept, 1)
    close(fit.loss, -(y * log_p).sum(1).mean())
    close(jaxreg.softmax_negative_log_likelihood(fit.params, X, y), N * fit.loss)
    assert np.abs(X.T @ (y.sum(1, keepdims=True) * np.exp(log_p) - y)).max() < 1e-6


def test_losses_and_their_slopes_in_the_targets():
    z, y = jnp.asarray(X, jnp.float32), jnp.asarray(SHARES, jnp.float32)
    ours = jax.jit(jax.value_and_grad(lambda *a: jaxreg.softmax_loss(*a).sum(), (0, 1)))(z, y)
    theirs = jax.value_and_grad(lambda *a: optax.softmax_cross_entropy(*a).sum(), (0, 1))(z, y)
    jax.tree.map(close, ours, theirs)
    assert np.isnan(jaxreg.softmax_loss(X[:3], [[0.5, 0.4, 0], [2, -1, 0], [np.nan, 0, 1]])).all()
    line, p = jaxreg.Params(np.ones(P), 0.0), special.expit(X.sum(1))
    y = SHARES[:, 1]
    close(jaxreg.likelihood(line, X, y), np.prod(p**y * (1 - p) ** (1 - y)))


@pytest.mark.slow
@pytest.mark.parametrize(("model", "dtype"), [("logistic", "f4"), ("softmax", "f8")])
def test_gradient_in_the_targets_under_jit_and_vmap(model, dtype, x64):
    y, change = targets(model), RNG.normal(size=targets(model).shape)

    def first(y):
        return fitter(model)(X.astype(dtype), y, weights=WEIGHTS, l2=0.01).coef.ravel()[0]

    slopes = jax.jit(jax.vmap(jax.grad(first)))(np.stack([y, 3 * y]).astype(dtype))
    ends = [
        reference(model, *expanded(X, y + h * change, WEIGHTS), l2=0.01 / total)[1].ravel()[0]
        for h in (1e-5, -1e-5)
        for total in [expanded(X, y + h * change, WEIGHTS)[2].sum() / WEIGHTS.sum()]
    ]
    close((slopes[0] * change).sum(), (ends[0] - ends[1]) / 2e-5, 1e-3 if dtype == "f4" else 1e-6)
    assert np.isnan(slopes[1]).any()


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_separation_must_tie_every_mixed_row(link):
    x, family = np.arange(6.0)[:, None], Binomial(link)
    with pytest.raises(SeparationError, match="column 0"):
        jaxreg.fit_glm(x, [0, 0, 0.5, 1, 1, 1], family)
    for y in ([0, 0, 0.3, 0.7, 1, 1], [0.1, 0.1, 0.1, 0.9, 0.9, 0.9]):
        assert jaxreg.fit_glm(x, y, family).status == Status.OK


def test_separation_of_a_class_that_some_rows_lack():
    x = np.repeat([[0.0], [1.0]], 2, 0)
    y = np.array([[0.5, 0.5, 0]] * 2 + [[0.2, 0.3, 0.5]] * 2)
    with pytest.raises(SeparationError, match="class 2"):
        jaxreg.fit_multiclass(x, y)
    smoothed = 0.9 * y + 0.1 / 3
    close(jaxreg.predict_proba(jaxreg.fit_multiclass(x, smoothed), x), smoothed)
    with pytest.raises(SeparationError, match="No row with weight has class 2"):
        jaxreg.fit_multiclass(x[:2], y[:2], l2=1.0)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_bad_rows_are_named_unless_idle(scheme):
    for row, message in [
        ([0.5, 0.4, 0], r"The sum of y\[3\] is 0.9, but"),
        ([1.5, -0.5, 0], r"y\[3, 1\].* must not be negative"),
        ([np.nan, 0, 1], r"y\[3, 0\].* finite"),
    ]:
        y, is_used = SHARES.copy(), np.arange(N) != 3
        y[3] = row
        with pytest.raises(InputError, match=message):
            jaxreg.fit_multiclass(X, y, scheme=scheme)
        fit = jaxreg.fit_multiclass(X, y, scheme=scheme, weights=is_used)
        close(fit.coef, jaxreg.fit_multiclass(X[is_used], y[is_used], scheme=scheme).coef)
        wanted = jaxreg.infer(fit, X[is_used], y[is_used], cov="HC0").se.coef
        close(jaxreg.infer(fit, X, y, is_used, cov="HC0").se.coef, wanted)
    with pytest.raises(InputError, match="y has 3 columns, but num_classes is 4"):
        jaxreg.fit_multiclass(X, SHARES, 4, scheme)


@both_ways_in_full
def test_several_labels_are_separate_fits(way, tmp_path):
    fit = jaxreg.fit_logistic(way(X), SHARES, l2=0.01)
    wanted = [reference("logistic", X, y, l2=0.01) for y in SHARES.T]
    close(stacked(fit), np.stack(wanted, 1))
    p = special.expit(X @ fit.coef + fit.intercept)
    jaxreg.save(tmp_path / "fit", fit)
    close(jaxreg.predict_proba(jaxreg.load(tmp_path / "fit"), way(X)), p)
    assert (jaxreg.predict(fit, way(X), threshold=0.3) == (p > 0.3)).all()


def test_several_labels_share_their_passes_and_name_their_failures():
    with planned(method="lbfgs", fits_per_pass=K):
        fit = fit_without_fallback("logistic", X, SHARES)
    close(stacked(fit), np.stack([reference("logistic", X, y) for y in SHARES.T], 1))
    with pytest.raises(SeparationError, match="class 1 in column 1 of y"):
        jaxreg.fit_logistic(X, SHARES * [1, 0, 1], l2=0.1)
    with pytest.raises(SeparationError, match="in column 1 of y are separated by column 2 of X"):
        jaxreg.fit_logistic(X, np.column_stack([SHARES[:, 0], X[:, 2] > 0]))
    assert jaxreg.fit_logistic(X, SHARES[:, :1]).coef.shape == (P,)


@pytest.mark.parametrize("firth", [False, True])
def test_inference_for_several_labels(firth):
    def errors(y):
        return jaxreg.infer(jaxreg.fit_logistic(X, y, firth), X, y).se.coef

    close(errors(ONE_HOT), np.stack([errors(y) for y in ONE_HOT.T], 1))


@pytest.mark.parametrize("link", ["probit", "cloglog"])
def test_inference_for_several_labels_with_other_links(link):
    fit = jaxreg.fit_glm(X, ONE_HOT, Binomial(link))
    z, X1 = X @ fit.coef + fit.intercept, np.column_stack([np.ones(N), X])
    if link == "probit":
        information = np.exp(-(z**2)) / (2 * np.pi * special.ndtr(z) * special.ndtr(-z))
    else:
        information = np.exp(2 * z) / np.expm1(np.exp(z))
    wanted = np.stack([np.diag(np.linalg.inv(X1.T * w @ X1))[1:] for w in information.T], 1) ** 0.5
    close(jaxreg.infer(fit, X, ONE_HOT).se.coef, wanted)
    close(jaxreg.infer_batches(fit, [(X, ONE_HOT)]).se.coef, wanted)
    close(jaxreg.screen(X[:, 2:], X[:, :2], ONE_HOT, link).se[0], wanted[2], 1e-5)


@pytest.mark.parametrize("model", ["logistic", "softmax", "poisson"])
def test_trials_are_not_taken_for_copies(model):
    counts = np.random.default_rng(2).multinomial(8, SHARES)
    y, key = (counts if model == "softmax" else counts[:, 1]) / 8, jax.random.key(0)

    def calls(w):
        fit = jaxreg.fit_batches([(X, y, w)], model)
        return (
            lambda: jaxreg.infer(fit, X, y, w, cov="HC0"),
            lambda: jaxreg.infer_batches(
                fit, [(X[:9], y[:9], w[:9]), (X[9:], y[9:], w[9:])], "HC0"
            ),
            lambda: jaxreg.screen(X[:, 2:], X[:, :2], y, model, weights=w, cov="HC0"),
            lambda: jaxreg.bootstrap(key, X, y, model, 2, weights=w),
            lambda: jaxreg.permutation_test(key, X, y, model, None, 9, weights=w),
        )

    for call in calls(np.full(N, 8)):
        with pytest.raises(InputError, match="a weight copies its row"):
            call()
    # Only the first batch looks like trials.
    copies = np.where(np.arange(N) < 9, 8, 3)
    whole, streamed, *_ = (call() for call in calls(copies))
    rows, targets = X.repeat(copies, 0), y.repeat(copies, 0)
    wanted = jaxreg.infer(jaxreg.fit_batches([(rows, targets)], model), rows, targets, cov="HC0")
    close(whole.se.coef, wanted.se.coef)
    close(streamed.se.coef, wanted.se.coef)


@pytest.mark.slow
def test_traced_sandwich_is_nan_for_trials():
    y = (SHARES[:, 1] * 4).round() / 4
    fit = jaxreg.fit_logistic(X, y)

    def errors(weights):
        return jaxreg.infer(fit, X, y, weights, cov="HC0").se.coef

    se = jax.jit(jax.vmap(errors))(np.array([[3.0], [4.0]]).repeat(N, 1))
    close(se[0], errors(None) / 3**0.5, 1e-3)
    assert np.isnan(se[1]).all()


@pytest.mark.parametrize("model", CLASSIFIERS)
def test_classical_errors_need_whole_counts(model):
    counts = RNG.integers(0, 4, (N, K)) + ONE_HOT
    trials = counts.sum(1)
    y = (counts / trials[:, None])[:, slice(None) if model in SCHEMES else 1]
    fit = fitter(model)(X, y, weights=trials)
    rows, labels, weights = expanded(X, y, trials)
    wanted = jaxreg.infer(fit, rows, labels, weights.round()).se.coef
    close(jaxreg.infer(fit, X, y, trials).se.coef, wanted)
    close(jaxreg.infer(fit, X, y, var_weights=trials).se.coef, wanted)
    close(jaxreg.infer_batches(fit, [(X, y, trials)]).se.coef, wanted)

    fit = fitter(model)(X, y)
    for refused in (
        lambda: jaxreg.infer(fit, X, y),
        lambda: jaxreg.influence(fit, X, y),
        lambda: jaxreg.infer_batches(fit, [(X, y)]),
        lambda: jaxreg.screen(X[:, 2:], X[:, :2], y, model),
    ):
        with pytest.raises(InputError, match="sandwich"):
            refused()
    se = jaxreg.infer(fit, X, y, cov="HC0").se.coef
    close(jaxreg.screen(X[:, 2:], X[:, :2], y, model, cov="HC0").se[0], se[2], 1e-5)
    close(jaxreg.infer_batches(fit, [(X, y)], "HC0").se.coef, se)
    if model != "baseline":
        # A row's classes are one observation between them.
        rows, labels, weights = expanded(X, y, np.ones(N))
        clusters = np.arange(N).repeat(len(rows) // N)
        grouped = jaxreg.infer(
            fit, rows, labels, None, None, "cluster", var_weights=weights, clusters=clusters
        )
        close(grouped.se.coef / np.sqrt(N / (N - 1)), se)


@pytest.mark.slow
def test_traced_classical_errors_are_nan_without_whole_counts():
    y = (SHARES[:, 1] * 4).round() / 4

    def errors(weights):
        return jaxreg.infer(jaxreg.fit_logistic(X, y, weights=weights), X, y, weights).se.coef

    se = jax.jit(jax.vmap(errors))(np.array([[4.0], [3.0]]).repeat(N, 1))
    close(se[0], errors(np.full(N, 4.0)), 1e-3)
    assert np.isnan(se[1]).all()


@pytest.mark.parametrize("score", ["loss", "error"])
@pytest.mark.parametrize("model", ["logistic", "softmax", "one_vs_rest"])
def test_cross_validation(model, score):
    rows, labels, weights = expanded(X, targets(model), WEIGHTS)
    folds, options = np.arange(N) % 2, {"length": 3, "ratio": 0.1, "score": score}
    found = jaxreg.cross_validate(
        None, X, targets(model), model, folds=folds, weights=WEIGHTS, **options
    )
    folds = folds.repeat(len(rows) // N)
    wanted = jaxreg.cross_validate(
        None, rows, labels, model, folds=folds, weights=weights, **options
    )
    close(found.path.coef, wanted.path.coef, 1e-5)
    close(found.scores, wanted.scores, 1e-5)


@pytest.mark.parametrize("score", ["loss", "error"])
def test_cross_validation_of_several_labels(score):
    def scored(y, model="logistic", folds=3):
        return jaxreg.cross_validate(
            jax.random.key(0), X, y, model, l2=[0.1], folds=folds, score=score
        )

    y = ONE_HOT.copy()
    y[:, 2] = np.arange(N) < 3
    found = scored(y)
    assert sorted(found.folds[:3]) == [0, 1, 2]
    close(found.mean, np.mean([scored(own, folds=found.folds).mean for own in y.T]))
    assert (scored(ONE_HOT, "softmax").folds == scored(LABELS, "softmax").folds).all()


@pytest.mark.parametrize(
    ("model", "y"),
    [("logistic", SHARES[:, 1]), ("logistic", SHARES), ("softmax", SHARES), ("baseline", SHARES)],
)
def test_streams_and_the_bootstrap(model, y, monkeypatch):
    monkeypatch.setattr(summary, "MAX_SAMPLE_ROWS", 20)
    fit = jaxreg.fit_batches([(X[:25], y[:25]), (X[25:], y[25:])], model)
    close(stacked(fit), stacked(fitter(model)(X, y)))
    fits = jaxreg.bootstrap(jax.random.key(0), X, y, model, 3)
    # The replicate's weights show in a fit of the rows' indicators.
    counts = jaxreg.bootstrap(jax.random.key(0), X[:, :0], np.eye(N), "linear", 3).intercept[2]
    close(fits.coef[2], fitter(model)(X, y, weights=(N * counts).round()).coef, 1e-5)


def test_streams_name_a_separated_label(monkeypatch):
    monkeypatch.setattr(summary, "MAX_SAMPLE_ROWS", 20)
    with pytest.raises(SeparationError, match="in column 1 of y are separated by column 2 of X"):
        jaxreg.fit_batches([(X, np.column_stack([SHARES[:, 0], X[:, 2] > 0]))], "logistic")


def test_permutation_test_takes_one_hot_labels():
    found, wanted = (
        jaxreg.permutation_test(jax.random.key(0), X, y, "softmax", 0, 9) for y in (ONE_HOT, LABELS)
    )
    close(found.null, wanted.null)


@pytest.mark.parametrize("run", [at_once, pytest.param(jax.jit, marks=pytest.mark.slow)])
@pytest.mark.parametrize("model", ["logistic", "softmax"])
def test_metrics(run, model):
    p = special.softmax(X, 1)[:, slice(None) if model == "softmax" else 1]

    def scores(p, y, weights):
        classes = p.argmax(1) if p.ndim > 1 else p > 0.3
        of_p = [metrics.log_loss, metrics.brier_score, metrics.roc_auc]
        of_p += [metrics.calibration_curve, metrics.best_threshold] * (p.ndim == 1)
        return [
            *(metric(y, p, weights=weights) for metric in of_p),
            metrics.accuracy(y, classes, weights=weights),
            metrics.confusion_matrix(y, classes, 2 if p.ndim == 1 else K, weights=weights),
        ]

    wanted = scores(*expanded(p, targets(model), WEIGHTS))
    found = run(scores)(p, targets(model), WEIGHTS)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), found, wanted)


def test_metrics_refuse_what_has_no_meaning():
    with pytest.raises(InputError, match=r"y\[0\] is 0.5, but must be a class"):
        metrics.accuracy([0.5, 2], [0, 2])
    middle, thirds = [0, 0.5, 1], np.full((3, 3), 1 / 3)
    for metric, *arguments in [
        (metrics.accuracy, [0, 1, 2]),
        (metrics.confusion_matrix, [0, 1, 2]),
        (metrics.confusion_matrix, [0, 1, 1], 3),
        (metrics.log_loss, thirds),
        (metrics.brier_score, thirds),
        (metrics.roc_auc, thirds),
    ]:
        with pytest.raises(InputError, match=r"y\[1\] is 0.5, but must be a class"):
            metric(middle, *arguments)
    assert metrics.confusion_matrix(middle, [0, 1, 1]).tolist() == [[1, 0.5], [0, 1.5]]
    with pytest.raises(InputError, match="one column at a time"):
        metrics.accuracy([[1, 1], [0, 1]], [0, 1])
