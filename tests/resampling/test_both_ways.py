"""NumPy data run at once, and JAX arrays are compiled. Both give the same, by the same methods."""

import contextlib
import signal
import subprocess
import sys
import time
from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from data import N, simulate
from glm import simulate_counts
from numpy.testing import assert_allclose
from scipy import sparse
from ways import at_once, compilations, compiled, slow

import jaxreg
from jaxreg import Status
from jaxreg.backend import programs
from jaxreg.backend.random import fold_in
from jaxreg.resampling import chunks
from jaxreg.resampling.draws import RowSampler, read_key

KEY, B = jax.random.key(0), 40
bootstrap_module, screen_module = (
    sys.modules[f"jaxreg.resampling.{m}"] for m in ("bootstrap", "screen")
)


def candidates_for(X):
    """Some that are plain, and one that repeats a covariate."""
    return np.column_stack([np.random.default_rng(9).normal(size=(len(X), 5)), X[:, 0]]).astype(
        X.dtype
    )


def bootstrap(model, as_sparse=False, **options):
    def call(way, X, y):
        X = way(sparse.csr_array(X) if as_sparse else X)
        given = {
            name: value(len(y)) if callable(value) else value for name, value in options.items()
        }
        fits = jaxreg.bootstrap(KEY, X, y, model, B, check=False, **given)
        return fits.params, fits.status, fits.aliased, fits.loss

    return model, call


def screen(model, **options):
    def call(way, X, y):
        given = {
            name: value(len(y)) if callable(value) else value for name, value in options.items()
        }
        return jaxreg.screen(way(candidates_for(X)), X, y, model, **given)

    return model, call


def permutation(model):
    def call(way, X, y):
        return jaxreg.permutation_test(KEY, way(X), y, model, [0, 2], 99, weights=counts(len(y)))

    return model, call


def counts(n):
    return np.arange(n) % 4


def sites(n):
    return np.arange(n) % 20


CALLS = {
    "bootstrap": bootstrap("logistic", weights=counts),
    "bootstrap of clusters": bootstrap("linear", clusters=sites),
    "bootstrap of pairs of classes": bootstrap("baseline", l2=0.1),
    "bootstrap of softmax": bootstrap("softmax"),
    "bootstrap of a lasso": bootstrap("linear", l1=0.1),
    "bootstrap of a sparse X": bootstrap("logistic", as_sparse=True),
    "bootstrap by Firth": bootstrap("logistic", firth=True),
    "screen": screen("logistic", weights=counts),
    "screen by least squares": screen("linear"),
    "screen with clusters": screen("linear", cov="cluster", clusters=sites),
    "screen of classes": screen("one_vs_rest"),
    "screen by Firth": screen("logistic", firth=True),
    "permutation": permutation("softmax"),
    "permutation of a line": permutation("linear"),
}
QUICK = ["bootstrap of pairs of classes", "screen with clusters", "permutation"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", CALLS)
def test_numpy_data_compile_nothing_and_results_keep_their_kind(name, dtype):
    model, call = CALLS[name]
    X, y = (x.astype(dtype) for x in simulate(model, n=N + 13))
    with compilations() as names:
        leaves = jax.tree.leaves(call(at_once, X, y))
    assert names == []
    assert {isinstance(leaf, jax.Array) for leaf in leaves} == {dtype == np.float32}
    assert {leaf.dtype.name for leaf in leaves} <= {np.dtype(dtype).name, "int32", "bool"}


def assert_alike(ours, other):
    assert (type(ours), ours.dtype) == (type(other), other.dtype)
    assert_allclose(ours, other, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK + slow(*(name for name in CALLS if name not in QUICK)))
def test_both_ways_agree(name):
    model, call = CALLS[name]
    X, y = simulate(model)
    with compilations() as names:
        jax.tree.map(assert_alike, call(compiled, X, y), call(at_once, X, y))
    # The programs that are not jaxreg's own would have no bound on their number.
    own = {f"jit({function.__name__})" for function, _, _ in programs._jitted}
    assert set(names) <= own


@pytest.mark.parametrize(
    "name",
    ["screen with clusters", *slow("screen", "bootstrap", "bootstrap of a lasso")],
)
def test_a_long_run_on_numpy_data_is_compiled(name, monkeypatch):
    model, call = CALLS[name]
    X, y = simulate(model)
    expected = call(at_once, X, y)
    monkeypatch.setattr(chunks, "MANY_FITS", 5)
    monkeypatch.setattr(chunks, "MANY_LOGITS", 5 * N)
    with mock.patch.object(chunks, "side_by_side", wraps=chunks.side_by_side) as compiled_chunks:
        jax.tree.map(assert_alike, call(at_once, X, y), expected)
    assert compiled_chunks.called


@pytest.mark.slow
@pytest.mark.parametrize("name", ["screen", "screen with clusters", "permutation of a line"])
def test_forward_derivatives_match_differences(name, x64):
    model, call = CALLS[name]
    (X, y), rng = simulate(model), np.random.default_rng(3)
    change, candidates = rng.normal(size=X.shape), candidates_for(X)[:, :5]

    def figure(X):
        if name.startswith("permutation"):
            return call(at_once, X, y).statistic
        options = {"cov": "cluster", "clusters": sites(N)} if model == "linear" else {}
        return jaxreg.screen(candidates, X, y, model, **options).estimate

    difference = (figure(X + 1e-4 * change) - figure(X - 1e-4 * change)) / 2e-4
    assert_allclose(jax.jvp(figure, (X,), (change,))[1], difference, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bootstrap", "screen", "permutation"])
def test_traces_promote_no_type_or_rank(name):
    model, call = CALLS[name]
    X, y = (x.astype(np.float32) for x in simulate(model))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        shapes = jax.eval_shape(lambda: call(jax.numpy.asarray, X, y))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(shapes)} <= {"float32", "int32", "bool"}


@contextlib.contextmanager
def warm_start_alone():
    """No member may be fitted by itself."""
    with contextlib.ExitStack() as stack:
        for module in (bootstrap_module, screen_module):
            for name in ("_fast", "_safeguarded"):
                stack.enter_context(mock.patch.object(module, name, side_effect=AssertionError))
        yield


@pytest.mark.parametrize(
    ("way", "model", "dtype"),
    [(at_once, m, t) for m in ("linear", "logistic", "baseline") for t in (np.float32, np.float64)]
    + [(compiled, "logistic", np.float32)],
)
def test_regular_data_need_only_the_warm_start(way, model, dtype):
    X, y = (x.astype(dtype) for x in simulate(model, n=500))
    candidates = way(candidates_for(X)[:, :5] + y[:, None] * np.arange(5, dtype=dtype) / 4)
    with warm_start_alone():
        assert not np.any(jaxreg.bootstrap(KEY, way(X), y, model, B).status)
        assert model == "baseline" or not np.any(jaxreg.screen(candidates, X, y, model).status)


def test_other_models_need_only_the_fast_methods():
    X, y = simulate("softmax", n=500)
    with (
        mock.patch.object(bootstrap_module, "_safeguarded", side_effect=AssertionError),
        mock.patch.object(screen_module, "_safeguarded", side_effect=AssertionError),
    ):
        assert not jaxreg.bootstrap(KEY, X, y, "softmax", B).status.any()
        assert not jaxreg.screen(candidates_for(X)[:, :5], X, y, "softmax").status.any()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_warm_starts_agree_with_single_fits_on_awkward_data(seed, dtype):
    """Heavy tails, rare events and few rows, so that members stop at different steps or fail."""
    rng, n = np.random.default_rng(seed), 40 * (1 + seed)
    X = rng.standard_t(2, (n, 8)).astype(dtype)
    y = (X[:, 0] + X[:, 3] + 2 * rng.logistic(size=n) > seed).astype(dtype)
    fit = partial(jaxreg.fit_logistic, y=y, check=False, tol=1e-10)
    wide, tol = X.astype(float), 1e-3 if dtype == np.float32 else 1e-6

    fits = jax.device_get(jaxreg.bootstrap(KEY, X[:, :3], y, "logistic", B, check=False))
    drawn = RowSampler().draw(fold_in(read_key(KEY), np.arange(B)), n, float)
    for coef, status, weights in zip(fits.coef, fits.status, drawn, strict=True):
        single, spreads = fit(wide[:, :3], weights=weights), wide[weights > 0, :3].std(0)
        assert status == single.status
        if status == Status.OK:
            assert max(abs(coef - single.coef) * spreads) < tol * max(abs(single.coef) * spreads)

    found = jax.device_get(jaxreg.screen(X[:, 3:], X[:, :3], y, "logistic"))
    for j, (estimate, se) in enumerate(
        zip(found.estimate.tolist(), found.se.tolist(), strict=True)
    ):
        design = wide[:, [0, 1, 2, 3 + j]]
        expected = jaxreg.infer(fit(design), design, y)
        assert estimate == pytest.approx(expected.estimate.coef[-1], abs=tol * se)
        assert se == pytest.approx(expected.se.coef[-1], rel=min(5 * tol, 1e-3))


def poisson_by_statsmodels(X, y, weights=None):
    glm = sm.GLM(y, sm.add_constant(X), sm.families.Poisson(), freq_weights=weights)
    return glm.fit(tol=1e-13)


def test_poisson_is_resampled_screened_and_tested():
    X, y = simulate_counts(n=200)
    candidates = candidates_for(X)[:, :5]
    with warm_start_alone():
        fits, found = (
            jaxreg.bootstrap(KEY, X, y, "poisson", 5),
            jaxreg.screen(candidates, X, y, "poisson"),
        )
    drawn = RowSampler().draw(fold_in(read_key(KEY), np.arange(5)), 200, float)
    expected = [poisson_by_statsmodels(X, y, weights).params[1:] for weights in drawn]
    assert_allclose(fits.coef, expected, atol=1e-7)

    each = [poisson_by_statsmodels(np.column_stack([X, x]), y) for x in candidates.T]
    expected = [[fit.params[-1], fit.bse[-1], np.log(fit.pvalues[-1])] for fit in each]
    assert_allclose(np.transpose(found[:3]), expected, rtol=1e-5)

    score = poisson_by_statsmodels(X[:, :1], y).score_test(X[:, 1:]).statistic
    assert_allclose(jaxreg.permutation_test(KEY, X, y, "poisson", [1, 2], 9).statistic, score, 1e-6)


def test_poisson_falls_back_where_it_has_no_optimum():
    X, y = simulate_counts()
    X[:, 2], y[:2] = np.arange(N) < 2, [0, 3]
    drawn = RowSampler().draw(fold_in(read_key(KEY), np.arange(B)), N, float)[:, :2] > 0
    fits = jaxreg.bootstrap(KEY, X, y, "poisson", B, check=False)
    failure = np.where(drawn[:, 0], Status.SEPARATED, Status.INVALID_INPUT)
    assert fits.status.tolist() == np.where(drawn[:, 1], Status.OK, failure).tolist()
    assert np.isfinite(fits.coef[:, :2]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        "bootstrap(key, X, y, 'logistic', 50_000)",
        "bootstrap(key, X, y, 'softmax', 2900)",
        "bootstrap(key, X, y, 'softmax', 10**6)",
        "permutation_test(key, X, y, 'logistic', 0, 10**7)",
        "screen(np.broadcast_to(rng.normal(size=(5000, 1)), (5000, 70_000)), X, y, 'logistic')",
    ],
)
def test_ctrl_c_stops_a_long_run(call):
    # Python drops an interrupt that arrives within JAX's hook for garbage collection.
    program = f"""
import gc, signal, jax, numpy as np, jaxreg
gc.disable()
signal.signal(signal.SIGINT, signal.default_int_handler)
key, rng = jax.random.key(0), np.random.default_rng(0)
X, y = rng.normal(size=(5000, 5)), rng.random(5000) < 0.5
try:
    print(flush=True)
    jaxreg.{call}
except KeyboardInterrupt:
    print("stopped")
"""
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, text=True
    ) as run:
        try:
            run.stdout.readline()
            time.sleep(1)
            run.send_signal(signal.SIGINT)
            assert run.communicate(timeout=60) == ("stopped\n", None)
            assert run.returncode == 0
        finally:
            run.kill()
