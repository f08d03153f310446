import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data import SCHEMES, K, N, P, reference, simulate, stacked
from hypothesis import given
from hypothesis import strategies as st
from optimality import distance_to_optimum
from scipy import special
from sklearn.linear_model import lasso_path
from ways import at_once, both_ways, both_ways_in_full, both_ways_with, compiled

import jaxreg
from jaxreg import Status
from jaxreg.tuning import sweep, validation

KEY = jax.random.key(0)
GRID = np.array([0.03, 0.3, 0.0003, 0.003])  # in no order
seeds = st.integers(0, 10**6)


@both_ways
def test_the_lasso_path_agrees_with_scikit_learn(way):
    X, y = simulate("linear", n=40, p=200, signal=3)
    path = jaxreg.fit_path(way(X), y)
    grid, coef, _ = lasso_path(X - X.mean(0), y - y.mean(), eps=0.01, tol=1e-13, max_iter=10**5)
    np.testing.assert_allclose(path.l1, grid, rtol=1e-7)
    np.testing.assert_allclose(path.coef, coef.T, atol=1e-6 * np.abs(coef).max())
    assert not path.coef[0].any()
    assert isinstance(path, jaxreg.Fit)
    np.testing.assert_allclose(jaxreg.predict(path, X)[7], jaxreg.predict(path[7], X))
    assert len(list(path)) == 100


@both_ways_with("model", ["logistic", "softmax", "baseline"])
@given(seed=seeds)
def test_a_standardised_path_starts_at_the_first_entry_and_is_optimal(way, model, seed):
    rng = np.random.default_rng(seed)
    X, y = simulate(model, seed)
    X, factors = (X + 50) * [1e-3, 1, 1e4], np.array([1, 0, 2.0])
    data = {"weights": rng.uniform(0.5, 2, N), "offset": rng.normal(size=N) / 3}
    data["offset"] = np.outer(data["offset"], range(K)) if model in SCHEMES else data["offset"]
    options = {"factors": factors, "standardise": True, "length": 4, "ratio": 0.97}
    path = jaxreg.fit_path(way(X), y, model, l2=0.1, **options, **data)
    assert not path.coef[0, [0, 2]].any()
    assert path.coef[1, [0, 2]].any()

    path = jaxreg.fit_path(way(X), y, model, GRID, GRID[::-1], **options, **data)
    scale = np.sqrt(np.diag(np.cov(X.T, aweights=data["weights"], ddof=0)))
    for fit, l1, l2 in zip(path, GRID, GRID[::-1], strict=True):
        penalties = l1 * factors * scale, l2 * factors * scale**2
        assert distance_to_optimum(model, fit, X, y, *penalties, **data) < 1e-6


def _held_out(model, theta, X, y, score):
    z = theta[0] + X @ theta[1:]
    if model == "linear":
        return (y - z) ** 2
    z = np.column_stack([0 * z, z]) if model == "logistic" else z
    if score == "error":
        return z.argmax(1) != y
    log_p = special.log_softmax(special.log_expit(z) if model == "one_vs_rest" else z, axis=1)
    return -log_p[np.arange(len(y)), y.astype(int)]


@both_ways_with(
    "model score",
    [("linear", "loss"), ("logistic", "error"), ("softmax", "loss"), ("one_vs_rest", "loss")],
    quick=[("logistic", "error")],
)
def test_cross_validation_equals_a_loop_that_never_sees_held_out_rows(way, model, score):
    X, y = simulate(model, 2, signal=2)
    X, weights = X * [1, 10, 100] + 5, np.resize([1.0, 2, 3, 0], N)
    dirty = np.where(weights[:, None] > 0, X, np.nan)
    result = jaxreg.cross_validate(
        KEY, way(dirty), y, model, l2=GRID, folds=3, score=score, standardise=True, weights=weights
    )

    def fit(weights, l2):
        return reference(model, X, y, weights, l2=l2 * X.repeat(weights.astype(int), 0).var(0))

    def score_of(held, l2):
        scores = _held_out(model, fit(weights * ~held, l2), X, y, score)
        return np.average(scores, weights=weights * held)

    scores = np.array([[score_of(result.folds == k, l2) for l2 in GRID] for k in range(3)])
    np.testing.assert_allclose(result.scores, scores, rtol=1e-6)
    shares = np.bincount(result.folds, weights)
    mean = np.average(scores, 0, shares)
    se = np.sqrt(np.average((scores - mean) ** 2, 0, shares) / 2)
    np.testing.assert_allclose([result.mean, result.se], [mean, se], rtol=1e-5)
    best = GRID[np.isclose(mean, mean.min(), rtol=1e-12)].max()
    assert GRID[result.best] == best
    assert GRID[result.one_se] == GRID[mean <= mean.min() + se[result.best]].max()
    np.testing.assert_allclose(stacked(result.fit), fit(weights, best), rtol=1e-5, atol=1e-7)


def test_folds_are_stratified_grouped_or_given():
    X, y = simulate("logistic", 2, signal=2)
    ones = np.ones(N)

    def run(key=KEY, y=y, weights=ones, folds=3, **options):
        options |= {"l2": GRID, "score": "error", "standardise": True, "weights": weights}
        return jaxreg.cross_validate(key, X, y, "logistic", folds=folds, **options)

    rare = 1.0 * (np.arange(N) < 6)
    dealt = [run(jax.random.key(seed), rare).folds for seed in range(5)]
    assert all(np.bincount(folds[:6]).tolist() == [2, 2, 2] for folds in dealt)
    assert len({folds.tobytes() for folds in dealt}) == 5

    groups = np.array([f"patient {i % 7}" for i in range(N)])
    grouped = run(groups=groups)
    assert all(len(set(grouped.folds[groups == group])) == 1 for group in set(groups))
    named = run(None, folds=np.array(["a", "b", "c"])[grouped.folds])
    np.testing.assert_array_equal(named.scores, grouped.scores)

    with pytest.raises(jaxreg.InputError, match="groups with weight fill only 2"):
        run(groups=np.arange(N) % 2)
    with pytest.raises(jaxreg.SeparationError, match=r"fold \d held out: No row .* class 1"):
        run(y=1.0 * (np.arange(N) == 0))


def _classify(y, weights, key=KEY, way=at_once, **options):
    options |= {"l2": GRID, "score": "error", "standardise": True, "weights": weights}
    X, _ = simulate("logistic", 2, signal=2)
    return jaxreg.cross_validate(key, way(X), y, "logistic", **{"folds": 3} | options)


@pytest.mark.parametrize("rare", [0, 1])
def test_groups_that_hold_the_rare_class_go_to_different_folds(rare):
    y, groups = np.where(np.arange(N) < 3, rare, 1.0 - rare), np.arange(N) % 15
    for seed in range(5):
        folds = _classify(y, np.ones(N), jax.random.key(seed), groups=groups).folds
        assert sorted(folds[:3]) == [0, 1, 2]


@pytest.mark.parametrize(("name", "count"), [("folds", 3), ("groups", 12)])
def test_rows_without_weight_need_no_label(name, count):
    (_, y), weights = simulate("logistic", 2, signal=2), 1.0 * (np.arange(N) % 7 > 0)
    labels = np.arange(N) % count
    missing = _classify(y, weights, **{name: np.where(weights > 0, labels, np.nan)})
    np.testing.assert_array_equal(missing.scores, _classify(y, weights, **{name: labels}).scores)


@pytest.mark.parametrize("groups", [None, np.arange(N) % 11], ids=["rows", "groups"])
@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_a_key_deals_the_same_folds_both_ways(make_key, groups):
    (_, y), weights = simulate("logistic", 2, signal=2), 1.0 * (np.arange(N) % 7 > 0)
    for seed in range(5):
        first, second = (
            _classify(y, weights, make_key(seed), way, groups=groups) for way in (at_once, compiled)
        )
        np.testing.assert_array_equal(first.folds, second.folds)
        np.testing.assert_allclose(first.scores, second.scores, rtol=1e-6)
        assert (first.best, first.one_se) == (second.best, second.one_se)


def test_folds_in_a_list_keep_their_numbers():
    (_, y), folds = simulate("logistic", 2, signal=2), [2, 0, 1] * (N // 3)
    assert _classify(y, np.ones(N), folds=folds).folds.tolist() == folds


@both_ways_in_full
def test_no_fit_is_chosen_when_no_penalty_has_a_score(way):
    result = _classify(1.0 * (np.arange(N) == 0), np.ones(N), way=way, check=False)
    assert (result.path.status == Status.OK).all()
    for fit in (result.fit, result.fit_one_se):
        assert fit.status == Status.NOT_CONVERGED
        assert np.isnan(stacked(fit)).all()


@pytest.mark.slow
def test_a_batch_of_keys_gives_each_its_own_choice():
    X, y = simulate("linear")
    keys = jax.random.split(KEY, 5)
    batch = jax.vmap(lambda key: jaxreg.cross_validate(key, X, y, l2=10 * GRID, folds=2))(keys)
    assert len(set(batch.best.tolist())) > 1
    assert len(batch.path) == len(GRID)
    np.testing.assert_array_equal(batch.path[1].coef, batch.path.coef[:, 1])
    for coef, l2 in zip(batch.fit.coef, 10 * GRID[np.asarray(batch.best)], strict=True):
        np.testing.assert_allclose(coef, reference("linear", X, y, l2=l2)[1:], atol=1e-5)


def test_numpy_data_with_traced_penalties_follow_the_precision_of_jax():
    X, y = simulate("linear", n=12)

    def error(l2):
        return jaxreg.cross_validate(None, X, y, l2=l2, folds="loo").mean.sum()

    slopes = [(error(GRID + step) - error(GRID - step)) / 2e-6 for step in 1e-6 * np.eye(4)]
    np.testing.assert_allclose(jax.grad(error)(jnp.asarray(GRID)), slopes, rtol=1e-3)


@both_ways_in_full
def test_chunks_do_not_change_the_result(way, monkeypatch):
    X, y = simulate("logistic", 1)
    whole = jaxreg.cross_validate(KEY, way(X), y, "logistic", length=5, folds=4)
    monkeypatch.setattr(sweep, "_WORK_PER_STAGE", 1000)
    monkeypatch.setattr(validation, "_CHUNK_ELEMENTS", 200)
    parts = jaxreg.cross_validate(KEY, way(X), y, "logistic", length=5, folds=4)
    np.testing.assert_allclose(parts.scores, whole.scores, rtol=1e-6)
    np.testing.assert_allclose(parts.path.coef, whole.path.coef, atol=1e-6)
    training = whole.folds != 2
    (best,) = jaxreg.fit_path(X[training], y[training], "logistic", whole.path.l1[-1:])
    losses = _held_out("logistic", stacked(best), X, y, "loss")
    assert whole.scores[2, -1] == pytest.approx(losses[~training].mean(), rel=1e-6)


@both_ways
@given(seed=seeds)
def test_leave_one_out_equals_refitting(way, seed):
    X, y = simulate("linear", seed, n=12)
    X, factors = (X + 100) * [1e-4, 1, 1e4], np.array([1e-8, 0, 1e7])
    weights = np.random.default_rng(seed).integers(0, 4, 12) + (np.arange(12) < 6)
    options = {"l2": GRID, "factors": factors, "weights": weights}
    result = jaxreg.cross_validate(None, way(X), y, folds="loo", **options)

    rows, labels = X.repeat(weights, 0), y.repeat(weights)
    fits = [
        [reference("linear", rows, labels, 1 - left, l2=l2 * factors) for l2 in GRID]
        for left in np.eye(len(rows))
    ]
    errors = np.einsum("ilj,ij->il", fits, np.insert(rows, 0, 1, axis=1)) - labels[:, None]
    np.testing.assert_allclose(result.mean, (errors**2).mean(0), rtol=1e-7)
    np.testing.assert_allclose(result.se, (errors**2).std(0, ddof=1) / len(rows) ** 0.5, rtol=1e-7)


@pytest.mark.slow
def test_cross_validation_under_jit_and_grad(x64):
    X, y = simulate("linear", 4)
    data = {"X": X, "l1": np.array([0.1, 0.01, -1])}
    direction = {"X": np.random.default_rng(0).normal(size=(N, P)), "l1": np.array([1, 0.3, 0])}

    def score(data):
        result = jaxreg.cross_validate(KEY, y=y, folds=2, standardise=True, **data)
        return result.scores[:, :2].sum() + jnp.sum(result.fit.coef**2), result

    run = jax.jit(jax.value_and_grad(score, has_aux=True))
    (_, result), slopes = run(data)
    assert result.path.status.tolist() == [Status.OK, Status.OK, Status.INVALID_INPUT]
    assert np.isnan(result.mean[2])
    assert result.best != 2
    ends = [
        run(jax.tree.map(lambda x, d, step=step: x + step * d, data, direction))[0][0]
        for step in (1e-6, -1e-6)
    ]
    slope = sum(np.vdot(slopes[name], direction[name]) for name in data)
    assert slope == pytest.approx(float(ends[0] - ends[1]) / 2e-6, rel=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l1": 0.1, "l2": 0.1}, "both single numbers"),
        ({"l1": [0.1, 0.2], "l2": [0.1]}, "one length"),
        ({"l1": [0.1, np.nan]}, r"l1\[1\] is nan"),
        ({"factors": [1, 2]}, "each of 3 columns"),
        ({"ratio": 2}, "between 0 and 1"),
        ({"model": "unknown"}, "model must be one of"),
        ({"score": "error"}, "for a classifier"),
        ({"folds": 1}, "from 2 to the number of rows"),
        ({"folds": [(range(40), range(40, 60)), (range(20, 60), range(20))]}, "a label for 60"),
        ({"folds": [0, 1]}, "a label for 60 rows"),
        ({"groups": [None] + ["a"] * (N - 1)}, r"groups\[0\]"),
        ({"folds": "loo"}, "linear model with l1=0"),
        ({"folds": "loo", "l1": 0, "weights": np.full(N, 0.5)}, "at least 1"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(jaxreg.InputError, match=message):
        jaxreg.cross_validate(KEY, *simulate("linear"), **options)


@pytest.mark.parametrize("key", [None, jnp.array(1), jax.random.split(KEY)])
def test_random_folds_need_one_key(key):
    with pytest.raises(jaxreg.InputError, match="key"):
        jaxreg.cross_validate(key, *simulate("linear"))
