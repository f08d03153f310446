"""The metrics against scikit-learn and brute force, and the rules of weights and bad values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from jaxreg import InputError, metrics

N = 60
rng = np.random.default_rng(0)
WEIGHTS = rng.integers(0, 4, N).astype(float)
CHANCE = rng.integers(1, 16, N) / 16  # with many ties
BINARY = (rng.random(N) < CHANCE).astype(float)
CALLED = (CHANCE > 0.5).astype(float)
CHANCES = rng.dirichlet([1, 1, 1], N)
CLASSES = (CHANCES + rng.random((N, 3))).argmax(1).astype(float)
GUESSES = CHANCES.argmax(1).astype(float)
NUMBERS = rng.normal(size=(N, 2))
ESTIMATES = NUMBERS + rng.normal(size=(N, 2)) / 2


def case(name, y, predictions, oracle=None, **options):
    label = "-".join([name, f"{predictions.ndim}d", *map(str, options.values())])
    metric = functools.partial(getattr(metrics, name), **options)
    return pytest.param(metric, y, predictions, oracle, id=label)


def with_options(function, **options):
    return functools.partial(function, **options)


def specificity_of_each(y, predicted, **options):
    negatives = sk.multilabel_confusion_matrix(y, predicted, **options)[:, 0]
    return negatives[:, 0] / negatives.sum(axis=1)


SCORES = {"precision": sk.precision_score, "recall": sk.recall_score, "f1": sk.f1_score}
WITH_ORACLE = [
    case("confusion_matrix", CLASSES, GUESSES, sk.confusion_matrix, num_classes=3),
    case("accuracy", CLASSES, GUESSES, sk.accuracy_score),
    *(case(name, BINARY, CALLED, oracle) for name, oracle in SCORES.items()),
    *(
        case(name, CLASSES, GUESSES, with_options(oracle, average=how), num_classes=3, average=how)
        for (name, oracle), how in zip(SCORES.items(), [None, "macro", "weighted"], strict=True)
    ),
    case("specificity", BINARY, CALLED, with_options(sk.recall_score, pos_label=0)),
    case("specificity", CLASSES, GUESSES, specificity_of_each, num_classes=3, average=None),
    case("roc_auc", BINARY, CHANCE, sk.roc_auc_score),
    case(
        "roc_auc", CLASSES, CHANCES, with_options(sk.roc_auc_score, multi_class="ovr", average=None)
    ),
    case("log_loss", BINARY, CHANCE, sk.log_loss),
    case("log_loss", CLASSES, CHANCES, sk.log_loss),
    case("brier_score", BINARY, CHANCE, sk.brier_score_loss),
    case("brier_score", CLASSES, CHANCES, sk.brier_score_loss),
    case("r2", NUMBERS[:, 0], ESTIMATES[:, 0], sk.r2_score),
    case("r2", NUMBERS, ESTIMATES, with_options(sk.r2_score, multioutput="raw_values")),
    case("rmse", NUMBERS[:, 0], ESTIMATES[:, 0], sk.root_mean_squared_error),
]
CASES = [
    *WITH_ORACLE,
    case("calibration_curve", BINARY, CHANCE, bins=4),
    case("calibration_curve", BINARY, CHANCE, bins=4, strategy="quantile"),
    case("best_threshold", BINARY, CHANCE, false_negative_cost=1.7),
    case("auc_interval", BINARY, CHANCE, level=0.9),
]
ARGUMENTS = ("metric", "y", "predictions", "oracle")


def spoilt(values):
    values = values.copy()
    values[WEIGHTS == 0] = np.nan
    return values


@pytest.mark.parametrize(ARGUMENTS, WITH_ORACLE)
def test_matches_scikit_learn(metric, y, predictions, oracle):
    assert_allclose(metric(y, predictions), oracle(y, predictions), rtol=1e-12)
    weights = np.sqrt(WEIGHTS)
    wanted = oracle(y, predictions, sample_weight=weights)
    assert_allclose(metric(y, predictions, weights=weights), wanted, rtol=1e-12)


@pytest.mark.parametrize(ARGUMENTS, CASES)
def test_weights_equal_repeated_and_deleted_rows(metric, y, predictions, oracle):
    rows = np.repeat(np.arange(N), WEIGHTS.astype(int))
    got = metric(spoilt(y), spoilt(predictions), weights=WEIGHTS)
    assert np.isfinite(got).all()
    assert_allclose(got, metric(y[rows], predictions[rows]), rtol=1e-12)


@pytest.mark.parametrize(ARGUMENTS, CASES)
def test_traced_agrees_and_a_bad_value_spoils_only_its_own_result(metric, y, predictions, oracle):
    batch = np.stack([WEIGHTS, WEIGHTS + 1, -WEIGHTS, 0 * WEIGHTS])
    with jax.enable_x64(False):
        run = jax.vmap(lambda w, y, p: metric(y, p, weights=w), (0, None, None))
        got = jax.jit(run)(batch, spoilt(y), spoilt(predictions))
    wanted = metric(y, predictions, weights=WEIGHTS)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert ours.dtype == np.float32
        assert_allclose(ours[0], theirs, rtol=1e-5)
        assert np.isnan(ours[1:]).all()


@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["concrete", "traced"])
def test_roc_curve_has_scikit_learns_points(run):
    curve = run(metrics.roc_curve)(spoilt(BINARY), spoilt(CHANCE), weights=WEIGHTS)
    wanted = sk.roc_curve(BINARY, CHANCE, sample_weight=WEIGHTS, drop_intermediate=False)
    assert np.shape(curve) == (3, N + 1)
    assert_allclose(np.unique(curve, axis=1), wanted, rtol=1e-6)


ROWS = st.lists(st.tuples(st.booleans(), st.integers(-3, 3), st.integers(0, 3)), max_size=12)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(ROWS, st.integers(1, 5))
def test_area_and_threshold_match_brute_force(rows, miss_cost):
    y, score, weights = map(np.array, zip(*rows, (True, 0, 1), (False, 1, 1), strict=True))
    wins = (np.sign(score[y, None] - score[~y]) + 1) / 2
    area = np.average(wins, weights=np.outer(weights[y], weights[~y]))
    assert_allclose(metrics.roc_auc(y, score, weights=weights), area, atol=1e-14)

    def cost(threshold):
        return np.average(np.where(score > threshold, ~y, miss_cost * y), weights=weights)

    best = metrics.best_threshold(y, score, false_negative_cost=miss_cost, weights=weights)
    assert_allclose([best.cost, cost(best.threshold)], min(map(cost, range(-4, 4))), atol=1e-14)


@pytest.mark.parametrize("precision", [np.float32, np.float64])
def test_threshold_parts_neighbouring_numbers(precision):
    score = np.array([0.5, np.nextafter(precision(0.5), precision(1))], precision)
    assert_array_equal(score > metrics.best_threshold([0, 1], score).threshold, [False, True])


def test_threshold_on_probabilities_is_a_probability():
    assert metrics.best_threshold([0, 0], [0.2, 0.4]).threshold == 1
    assert metrics.best_threshold([1, 1], [0.2, 0.4]).threshold == 0


@pytest.mark.parametrize("strategy", ["uniform", "quantile"])
def test_calibration_matches_scikit_learn(strategy):
    chance = CHANCE if strategy == "uniform" else CHANCES[:, 0]
    observed, predicted = calibration_curve(BINARY, chance, n_bins=4, strategy=strategy)
    curve = metrics.calibration_curve(BINARY, chance, 4, strategy=strategy)
    assert_allclose([curve.observed, curve.predicted], [observed, predicted], rtol=1e-12)
    assert curve.weight.sum() == N


def test_undefined_values_are_nan_and_impossible_events_cost_infinity():
    assert np.isnan(metrics.precision([0, 1], [0, 0]))
    assert metrics.f1([0, 1], [0, 0]) == 0
    assert np.isnan(metrics.roc_auc([1, 1], [0.2, 0.4]))
    assert np.isnan(metrics.r2(np.full(7, 0.1), np.zeros(7)))
    assert_array_equal(metrics.calibration_curve([1], [1.0], 2), [[np.nan, 1], [np.nan, 1], [0, 1]])
    assert metrics.recall([0, 2], [0, 1], average="weighted") == 0.5
    assert metrics.log_loss([0, 1], [0.0, 1.0]) == 0
    assert metrics.log_loss([1], [0.0]) == np.inf
    assert metrics.log_loss([0], [1e-30]) == 1e-30


def test_r2_ignores_a_large_shift():
    y, predicted = np.round(NUMBERS * 64) / 64, np.round(ESTIMATES * 64) / 64
    assert_allclose(metrics.r2(y + 1e12, predicted + 1e12), metrics.r2(y, predicted), rtol=1e-13)


def test_single_precision_sums_do_not_drift():
    y, weights = np.zeros(500_000, np.int32), np.full(500_000, 0.1, np.float32)
    confusion = functools.partial(metrics.confusion_matrix, num_classes=2)
    for run in (confusion, jax.jit(confusion)):
        assert_allclose(run(y, y, weights=weights)[0, 0], 50_000, rtol=2e-5)


def test_log_loss_has_a_gradient_beside_rows_of_zero_weight():
    chance = np.float32(spoilt(CHANCE))
    gradient = jax.jit(jax.grad(lambda p: metrics.log_loss(BINARY, p, weights=WEIGHTS)))(chance)
    wanted = WEIGHTS * (CHANCE - BINARY) / (CHANCE * (1 - CHANCE)) / WEIGHTS.sum()
    assert_allclose(gradient, wanted, rtol=1e-5)


def test_an_eager_vmap_is_one_program():
    batched, scores = jax.vmap(metrics.roc_auc, (None, 0)), np.float32([CHANCE, 1 - CHANCE])
    area = metrics.roc_auc(BINARY, CHANCE)
    assert_allclose(batched(BINARY, scores), [area, 1 - area], rtol=1e-6)
    assert {step.primitive.name for step in jax.make_jaxpr(batched)(BINARY, scores).eqns} == {"jit"}


def test_reads_booleans_series_and_jax_arrays():
    wanted = metrics.roc_auc(BINARY, CHANCE)
    assert metrics.roc_auc(pd.Series(BINARY == 1), list(CHANCE)) == wanted
    assert metrics.accuracy(BINARY == 1, BINARY == 1, weights=WEIGHTS > 0) == 1
    from_jax = metrics.roc_auc(jnp.asarray(BINARY, int), jnp.asarray(CHANCE, jnp.float32))
    assert isinstance(from_jax, jax.Array)
    assert from_jax == np.float32(wanted)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.roc_auc([1, 2], [0.1, 0.2]), r"y\[1\] is 2, but must be a class.* to 1"),
        (lambda: metrics.roc_auc([0, 1], [0.1, np.nan]), r"score\[1\] is nan"),
        (lambda: metrics.roc_auc([0, 1], [[0.1], [0.2]]), r"score has shape \(2, 1\)"),
        (lambda: metrics.accuracy([0, 1], [0.2, 0.9]), r"predicted\[0\] is 0.2"),
        (lambda: metrics.accuracy([[0], [1]], [0, 1]), r"y has shape \(2, 1\)"),
        (lambda: metrics.accuracy(["a"], ["a"]), "y must hold real numbers"),
        (lambda: metrics.accuracy([], []), "at least one row"),
        (lambda: metrics.accuracy([0], [0], weights=[-1]), r"weights\[0\] is -1"),
        (lambda: metrics.accuracy([0], [0], weights=[0]), "weights are all 0"),
        (lambda: metrics.rmse([1.0, 2], [[1.0], [2]]), r"predicted has shape \(2, 1\)"),
        (lambda: metrics.rmse(np.ma.array([1.0], mask=True), [1.0]), r"y\[0\] is nan"),
        (lambda: metrics.log_loss([0, 1], [-2.0, 3.0]), "between 0 and 1"),
        (lambda: metrics.brier_score([0], [[0.9, 0.9]]), r"sum of probability\[0\] is 1.8"),
        (lambda: metrics.f1([1, 2], [1, 2]), "average='binary' needs classes 0 and 1"),
        (lambda: metrics.f1([0], [0], average="mean"), "average is 'mean'"),
        (lambda: metrics.confusion_matrix([0, 10**9], [0, 0]), r"y\[1\] is 1e\+09"),
        (lambda: jax.jit(metrics.confusion_matrix)(BINARY, BINARY), "num_classes is needed"),
        (lambda: metrics.calibration_curve([0], [0.5], 0), "bins is 0"),
        (lambda: metrics.cost_threshold(-1, 2), "false_positive_cost is -1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_auc_interval_is_delongs():
    ahead = CHANCE[BINARY == 1][:, None] - CHANCE[BINARY == 0]
    wins = (ahead > 0) + (ahead == 0) / 2
    se = np.sqrt(sum(means.var(ddof=1) / len(means) for means in (wins.mean(0), wins.mean(1))))
    ends = wins.mean() + np.array([-1, 1]) * 1.6448536269514722 * se
    assert_allclose(metrics.auc_interval(BINARY, CHANCE, level=0.9), [wins.mean(), se, *ends])


@pytest.mark.parametrize("y", [[0, 0, 1, 1], [1, 1, 0, 0], [0, 1, 0, 0]])
def test_auc_has_no_interval_where_the_rows_show_no_error(y):
    auc, *rest = metrics.auc_interval(y, [0.1, 0.2, 0.3, 0.4])
    assert np.isfinite(auc)
    assert np.isnan(rest).all()


def test_auc_interval_refuses_a_percentage():
    with pytest.raises(InputError, match="level is 95"):
        metrics.auc_interval(BINARY, CHANCE, level=95)
