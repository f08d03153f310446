"""Fits and inference from batches. A tiny sample and tiny blocks make small data stream."""

import signal
import threading
import tracemalloc
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
from data import MODELS, K, P, reference, simulate, stacked, standardised_error
from glm import simulate_counts
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse, special

import jaxreg
from jaxreg import InputError, Status, fit_batches, infer_batches
from jaxreg.models.call import read_call
from jaxreg.models.fitters import fit_call
from jaxreg.models.inputs import DEFAULT_TOL
from jaxreg.models.schemes import scheme_for
from jaxreg.streaming import lockstep, solving, source, summary, triangle

ROWS, SAMPLE = 3000, 600


@pytest.fixture(autouse=True, scope="module")
def _small_memory():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(summary, "MAX_SAMPLE_ROWS", SAMPLE)
        patch.setattr(source, "MAX_BLOCK_ROWS", 256)
        yield


class Loader:
    """Uneven batches, some empty, which count their passes and may be shuffled on each."""

    def __init__(self, *arrays, shuffle=False, seed=0):
        self.arrays, self.shuffle, self.passes = arrays, shuffle, 0
        self.rng = np.random.default_rng(seed)

    def __iter__(self):
        self.passes += 1
        n = len(self.arrays[0])
        order = self.rng.permutation(n) if self.shuffle else np.arange(n)
        for rows in np.split(order, [0, *np.sort(self.rng.integers(n, size=9))]):
            yield tuple(None if part is None else part[rows] for part in self.arrays)


def everything(model):
    """Rows sorted by response, with weights and offsets."""
    X, y = simulate(model, n=ROWS)
    rng, order = np.random.default_rng(1), y.argsort(kind="stable")
    offset = 5 + rng.normal(size=(ROWS, K) if model in MODELS[2:] else ROWS) / 4
    return X[order] + [0, 2000, 0], y[order], rng.integers(0, 4, ROWS).astype(float), offset


def spoilt(X, y, weights, offset):
    """The same data, with NaN in every row that has no weight."""
    hide = lambda part: np.where(weights > 0, part.T, np.nan).T  # noqa: E731
    return hide(X), hide(y), weights, hide(offset)


@pytest.mark.parametrize("model", MODELS)
def test_fit_is_the_optimum_in_few_passes(model):
    X, y, weights, offset = data = everything(model)
    loader = Loader(*spoilt(*data), shuffle=model == "logistic")
    fit = fit_batches(loader, model)
    expected = reference(model, X, y, weights, offset - 5)
    assert (fit.model, fit.status, fit.coef.dtype) == (model, Status.OK, np.float64)
    assert standardised_error(fit, expected, X) < 1e-6
    shift = 0 if model in ("softmax", "baseline") else 5
    assert_allclose(fit.intercept + shift, expected[0], rtol=1e-5)
    assert loader.passes <= (1 if model == "linear" else 10)


@pytest.mark.parametrize("model", ["linear", "logistic"])
def test_ridge_and_loss(model):
    X, y = simulate(model, n=ROWS)
    l2 = np.array([0.3, 0, 0.01])
    fit = fit_batches(Loader(X, y), model, l2=l2)
    assert standardised_error(fit, reference(model, X, y, l2=l2), X) < 1e-6
    z = X @ fit.coef + fit.intercept
    losses = (y - z) ** 2 / 2 if model == "linear" else np.logaddexp(0, z) - y * z
    assert_allclose(fit.loss, losses.mean() + l2 @ fit.coef**2 / 2, rtol=1e-9)
    assert fit.penalised


@pytest.mark.parametrize("model", ["linear", "logistic"])
def test_lasso_meets_its_optimality_conditions(model):
    X, y = simulate(model, n=ROWS)
    l1 = np.array([0.01, 0.01, 1.0])
    fit = fit_batches(Loader(X, y), model, l1=l1)
    z = X @ fit.coef + fit.intercept
    gradient = X.T @ ((z if model == "linear" else special.expit(z)) - y) / ROWS
    assert (fit.coef != 0).tolist() == [True, True, False]
    assert_allclose(gradient[:2], -l1[:2] * np.sign(fit.coef[:2]), atol=1e-6)
    assert abs(gradient[2]) < l1[2]


@pytest.mark.parametrize("model", ["linear", "logistic"])
def test_float32_without_an_intercept_from_a_source_that_computes_with_jax(model):
    X, y = (jnp.asarray(part, jnp.float32) for part in simulate(model, n=ROWS))
    seen = set()

    def batches():
        for start in range(0, ROWS, 1000):
            seen.add((threading.current_thread(), jax.enable_x64.value))
            yield X[start : start + 1000] + 1, y[start : start + 1000]

    fit = fit_batches(batches, model, intercept=False)
    inference = infer_batches(fit, batches)
    family = sm.families.Gaussian() if model == "linear" else sm.families.Binomial()
    expected = sm.GLM(np.asarray(y, float), np.asarray(X + 1, float), family).fit()
    assert_allclose(fit.coef, expected.params, atol=1e-4)
    assert_allclose(inference.se.coef, expected.bse, rtol=1e-4)
    assert fit.intercept == 0
    for result in fit.coef, inference.se.coef:
        assert isinstance(result, jax.Array)
        assert result.dtype == jnp.float32
    assert seen == {(threading.current_thread(), False)}


@given(st.integers(0, 999), st.sampled_from([0, 1e4, 1.7e9]), st.sampled_from([1e-80, 1, 1e80]))
def test_least_squares_takes_one_pass_at_any_level_and_scale(seed, level, scale):
    X, y = simulate("linear", seed, n=ROWS)
    X, y = (np.sort(X, 0) * [1, 0, 0] + X * [0, 1, 1] + level) * scale, y + level
    fit = fit_batches(iter(Loader(X, y, seed=seed)))
    expected = np.linalg.lstsq((X - X.mean(0)) / scale, y - y.mean())[0] / scale
    assert_allclose(fit.coef, expected, atol=1e-9 * np.abs(expected).max())


def test_a_constant_response_gets_exact_zeros_in_one_pass():
    X, y = simulate("linear", n=ROWS)
    fit = fit_batches(iter(Loader(X, np.column_stack([y, np.full(ROWS, 0.1)]))))
    assert stacked(fit)[:, 1].tolist() == [0.1, 0, 0, 0]
    assert_allclose(stacked(fit)[:, 0], reference("linear", X, y), rtol=1e-6)


def test_ill_conditioned_responses_are_refined_over_more_passes():
    # Residuals of opposite sign on twin rows leave the whole-number coefficients exactly optimal.
    rng = np.random.default_rng(0)
    X = np.tile(
        rng.integers(-(2**26), 2**26, (ROWS // 2, 1)) + rng.integers(3, size=(ROWS // 2, P)), (2, 1)
    )
    coef, noise = np.array([[1, 3], [-2, 1], [1, -4]]), rng.integers(2**24, size=(ROWS // 2, 2))
    loader = Loader(X, X @ coef + 7.0 + np.concatenate([noise, -noise]))
    fit = fit_batches(loader)
    assert_allclose(stacked(fit), [[7, 7], *coef], atol=1e-6)
    assert loader.passes > 1


def test_rows_that_fit_in_the_sample_take_one_pass():
    X, y = simulate("softmax")
    loader = Loader(X, y)
    assert standardised_error(fit_batches(loader, "softmax"), reference("softmax", X, y), X) < 1e-6
    assert loader.passes == 1


@pytest.mark.parametrize("model", MODELS)
def test_a_stream_compiles_nothing(model, caplog):
    X, y = simulate(model, n=2345)
    with jax.log_compiles():
        infer_batches(fit_batches(Loader(X, y), model), Loader(X, y))
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "options", [{"l1": 0.02}, {"l2": 0.1, "intercept": False}, {"tol": 1e-10}], ids=str
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_result_is_the_ordinary_fitters(model, options, dtype):
    X, y, weights, offset = (part.astype(dtype) for part in everything(model))
    X[:, 1] -= 2000
    offset -= 5
    call = read_call(model, X, y, options | {"weights": weights, "offset": offset, "check": False})
    expected = fit_call(call)
    fit = fit_batches(Loader(X, y, weights, offset), model, check=False, **options)
    assert isinstance(fit.coef, jax.Array if dtype == np.float32 else np.ndarray)
    assert (fit.coef.dtype, fit.loss.dtype, fit.penalised) == (dtype, dtype, expected.penalised)
    if dtype == np.float32 and "tol" in options:
        return  # Beyond float32, so it has only to end.
    assert fit.status == expected.status == Status.OK
    assert standardised_error(fit, stacked(expected), X) < DEFAULT_TOL[X.dtype]
    assert_allclose(fit.loss, expected.loss, rtol=DEFAULT_TOL[X.dtype])


def test_poisson_streams():
    X, y = simulate_counts(n=ROWS)
    rng = np.random.default_rng(1)
    weights, offset = rng.integers(1, 4, ROWS).astype(float), rng.normal(size=ROWS) / 4
    loader, family = Loader(X, y, weights, offset), sm.families.Poisson()
    expected = sm.GLM(y, sm.add_constant(X), family, offset, freq_weights=weights).fit(tol=1e-12)
    assert_allclose(stacked(fit_batches(loader, "poisson")), expected.params, atol=1e-6)
    assert loader.passes <= 10
    with pytest.raises(InputError, match=r"In batch 1: y\[0\] is -1, but counts"):
        fit_batches([(X, y), (X, 0 * y - 1)], "poisson")
    X[:, 2] = (y == 0) & (np.arange(ROWS) % 2 == 0)
    with pytest.raises(jaxreg.SeparationError, match="column 2"):
        fit_batches(Loader(X, y), "poisson")


@pytest.mark.parametrize("model", MODELS)
def test_well_behaved_rows_need_no_fallback(model, monkeypatch):
    monkeypatch.setattr(solving, "solve_safeguarded", None)
    assert fit_batches(Loader(*everything(model)), model).status == Status.OK


def test_least_squares_near_zero_neither_centres_nor_hashes(monkeypatch):
    monkeypatch.setattr(triangle, "_mean", None)
    monkeypatch.setattr(source, "checksum", None)
    X, y = simulate("linear", n=ROWS)
    assert_allclose(stacked(fit_batches([(X, y)])), reference("linear", X, y), rtol=1e-9)


def test_responses_too_many_for_a_factor_share_their_passes(monkeypatch):
    monkeypatch.setattr(summary, "MAX_HESSIAN_SIZE", P)
    X, y = simulate("linear", n=ROWS)
    Y = np.column_stack([y + 1e6, -abs(y) - 7, y**2])
    loader = Loader(X, Y)
    assert_allclose(stacked(fit_batches(loader)), stacked(jaxreg.fit_linear(X, Y)), atol=1e-5)
    assert loader.passes <= 10


def test_more_fits_than_threads_take_turns(monkeypatch):
    monkeypatch.setattr(lockstep, "MAX_THREADS", 2)
    X, y = simulate("one_vs_rest", n=ROWS)
    fit = fit_batches(Loader(X, y), "one_vs_rest")
    assert standardised_error(fit, reference("one_vs_rest", X, y), X) < 1e-6


@pytest.mark.parametrize("length", [10, 100])
def test_a_source_may_reuse_its_memory(length):
    X, y = simulate("logistic", n=ROWS)

    def batches():
        own = X[:length].copy(), y[:length].copy()
        for start in range(0, ROWS, length):
            own[0][:], own[1][:] = X[start : start + length], y[start : start + length]
            yield own

    fit = fit_batches(batches, "logistic")
    assert standardised_error(fit, reference("logistic", X, y), X) < 1e-6
    assert_allclose(infer_batches(fit, batches).se.coef, jaxreg.infer(fit, X, y).se.coef)


def test_the_sample_is_spread_evenly_over_distinct_rows():
    numbers = np.arange(20.0 * SAMPLE)
    blocks = list(source.Source(Loader(numbers[:, None], numbers), "linear", None).blocks())
    kept = summary.Summary(blocks[0], scheme_for("linear", ()), True, False)
    for block in blocks:
        kept.add(block)
    assert len(np.unique(kept.sample.y)) == SAMPLE
    assert_allclose(np.histogram(kept.sample.y, 4)[0], SAMPLE / 4, rtol=0.2)


def test_memory_does_not_grow_with_the_rows():
    X, y = simulate("logistic", n=ROWS)

    def peak(copies):
        tracemalloc.start()
        fit_batches(lambda: ((X.copy(), y) for _ in range(copies)), "logistic")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    fit_batches([(X, y)], "logistic")
    assert peak(30) < peak(3) + 5 * X.nbytes


@pytest.mark.parametrize("model", ["linear", "logistic"])
def test_aliased_column_gets_zero_and_a_warning(model):
    X, y = simulate(model, n=ROWS)
    X[:, 1] = 0.1 * X[:, 0] + 1000
    loader = Loader(X, y)
    with pytest.warns(jaxreg.CollinearityWarning, match="column 1") as caught:
        fit = fit_batches(loader, model)
    assert caught[0].filename == __file__
    assert loader.passes <= (1 if model == "linear" else 13)
    assert (fit.aliased.tolist(), fit.coef[1], fit.penalised) == ([False, True, False], 0, False)
    assert_allclose(stacked(fit)[[0, 1, 3]], reference(model, X[:, ::2], y), atol=1e-6)
    se = infer_batches(fit, loader).se.coef
    family = sm.families.Gaussian() if model == "linear" else sm.families.Binomial()
    assert_allclose(se[::2], sm.GLM(y, sm.add_constant(X[:, ::2]), family).fit().bse[1:], rtol=1e-5)
    assert np.isnan(se[1])


@pytest.mark.parametrize(("read", "passes"), [(iter, 1), (lambda loader: loader, 2)])
def test_a_weighted_generator_with_an_aliased_column_needs_no_second_pass(read, passes):
    X, y = simulate("linear", n=ROWS)
    X[:, 1] = 0.1 * X[:, 0] + 1000
    # Even at first, so that the rows before the weights differ must count too.
    weights = np.where(np.arange(ROWS) < 1000, 2.0, 1 + np.arange(ROWS) % 3)
    X[1000:, 2] = 0
    loader = Loader(X, y, weights)
    with pytest.warns(jaxreg.CollinearityWarning, match="column 1 "):
        fit = fit_batches(read(loader))
    assert loader.passes == passes
    assert_allclose(stacked(fit)[[0, 1, 3]], reference("linear", X[:, ::2], y, weights), atol=1e-6)


@pytest.mark.parametrize("model", ["linear", "logistic"])
def test_a_float32_timestamp_is_refused_as_it_is_in_memory(model):
    X, y = simulate(model, n=ROWS)
    X[:, 1] = 1.7e9 + 100 * X[:, 1] / X[:, 1].std()
    with pytest.raises(jaxreg.ConvergenceError, match="only the last digits of column 1"):
        fit_batches(Loader(X.astype(np.float32), y.astype(np.float32)), model)


def rare_column(labels):
    X, y = simulate("logistic", n=ROWS)
    X[:, 2], rows = 0, slice(-len(labels), None)
    X[rows, 2], y[rows] = 1, labels
    return X, y


def test_column_that_the_sample_misses(monkeypatch):
    X, y = rare_column([0, 1])
    monkeypatch.setattr(summary.Summary, "_keep_some", keep_the_first)
    fit = fit_batches(Loader(X, y), "logistic")
    assert standardised_error(fit, reference("logistic", X, y), X) < 1e-6


def keep_the_first(self, rows):
    room = max(min(SAMPLE - self.num_rows, len(rows.X)), 0)
    self._kept.put(slice(self.num_rows, self.num_rows + room), rows.take(slice(room)))


def test_separation_names_its_column():
    X, y = rare_column([1, 1, 1])
    with pytest.raises(jaxreg.SeparationError) as caught:
        fit_batches(Loader(X, y), "logistic")
    assert caught.value.columns == (2,)
    X, y = simulate("logistic", n=ROWS)
    assert fit_batches(Loader(X, X[:, 0] > 0), "logistic", check=False).status == Status.SEPARATED


def test_firth_solves_its_score_equations():
    X, y = rare_column([1, 1, 1])
    loader = Loader(X, y)
    fit = fit_batches(loader, "logistic", firth=True)
    Z = sm.add_constant(X)
    p = special.expit(Z @ stacked(fit))
    covariance = np.linalg.inv(Z.T @ (Z * (p * (1 - p))[:, None]))
    leverage = p * (1 - p) * ((Z @ covariance) * Z).sum(1)
    assert_allclose(covariance @ Z.T @ (y - p + leverage * (0.5 - p)), 0, atol=1e-5)
    assert_allclose(infer_batches(fit, loader).covariance, covariance, rtol=1e-8)


def test_absent_class_is_named_after_one_pass():
    X, y = simulate("softmax", n=ROWS)
    loader = Loader(X, np.where(y == 1, 2, y))
    with pytest.raises(jaxreg.SeparationError) as caught:
        fit_batches(loader, "softmax")
    assert (caught.value.classes, loader.passes) == ((1,), 1)


@pytest.mark.parametrize(
    ("part", "index", "value", "message"),
    [
        (0, (700, 1), np.nan, r"X\[700, 1\] \(row 700, column 1\) is nan"),
        (1, 5, 2, r"y\[5\] is 2, but labels"),
        (2, 999, -1, r"weights\[999\] is -1"),
        (3, 0, np.inf, r"offset\[0\] is inf"),
    ],
)
def test_bad_value_is_reported_with_its_batch_and_row(part, index, value, message):
    data = *simulate("logistic", n=ROWS), np.ones(ROWS), np.zeros(ROWS)
    batches = list(zip(*(np.split(each, 3) for each in data), strict=True))
    batches[2][part][index] = value
    with pytest.raises(InputError, match=f"In batch 2: {message}"):
        fit_batches(batches, "logistic")


@pytest.mark.parametrize("length", [10, 1000])
@pytest.mark.parametrize("row", [0, 9, 1009, ROWS - 1])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_least_squares_finds_a_bad_feature_by_its_own_sums(length, row, value):
    X, y = simulate("linear", n=ROWS)
    X[row, 1] = value
    batches = list(zip(np.split(X, ROWS // length), np.split(y, ROWS // length), strict=True))
    for read in list, iter:
        with pytest.raises(InputError, match=rf"batch {row // length}: X\[{row % length}, 1\]"):
            fit_batches(read(batches), intercept=read is list)
        assert fit_batches(read(batches), check=False).status == Status.INVALID_INPUT


def test_one_long_batch_is_not_copied_even_to_report_a_bad_value(monkeypatch):
    monkeypatch.setattr(source, "MAX_BLOCK_ROWS", 4096)
    n = 500_000
    X, y = np.ones((n, P), np.float32), np.ones(n, np.int32)
    X[-1, 2] = np.nan
    tracemalloc.start()
    with pytest.raises(InputError, match=rf"X\[{n - 1}, 2\] \(row {n - 1}, column 2\)"):
        for _ in source.Source([(X, y)], "linear", None).blocks():
            pass
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < n


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frames_must_name_the_same_columns(table):
    X, y = simulate("linear")
    a, b, c = X.T
    first = table({"a": a, "b": b, "c": c})
    fit = fit_batches([(first, y), (X, y), (first, y)])
    assert_allclose(stacked(fit), reference("linear", X, y), rtol=1e-6)
    with pytest.raises(InputError, match=r"In batch 1: column 1 of X is 'c', but .* was 'b'"):
        fit_batches([(first, y), (table({"a": a, "c": c, "b": b}), y)])
    with pytest.raises(InputError, match="In batch 1: column 0 of y is 'c'"):
        fit_batches([(X, first), (X, table({"c": c, "b": b, "a": a}))])


def test_bad_value_without_checks_is_a_status():
    X, y = simulate("logistic")
    fit = fit_batches([(X, y), (X, y + 1)], "logistic", check=False)
    assert fit.status == Status.INVALID_INPUT


X0, Y0 = simulate("logistic")


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        (3, {}, "batches is a int"),
        (lambda: None, {}, "must return an iterable"),
        ((X0, Y0), {}, r"In batch 0: a batch must be \(X, y\)"),
        ([(sparse.csr_array(X0), Y0)], {}, "batches must be dense"),
        ([], {}, "no rows"),
        ([(X0, Y0, 0 * Y0)], {}, "no rows with weight"),
        (iter([(X0, Y0)]), {}, "exhausted after one"),
        ([(X0, Y0), (X0, Y0[1:])], {}, "In batch 1: y has shape"),
        ([(X0, Y0), (X0[:, :2], Y0)], {}, r"In batch 1: X is of shape \(rows, 2\)"),
        ([(X0, Y0, None, Y0), (X0, Y0)], {}, "In batch 1: offset is absent"),
        ([(X0.astype("f4"), Y0), (X0, Y0)], {}, "In batch 1: these values need float64"),
        ([(X0, Y0)], {"model": "tobit"}, "model must be"),
        ([(X0, Y0)], {"weights": Y0}, "weights must come in the batches"),
        ([(X0, Y0)], {"optimizer": optax.sgd(1)}, "no optimizer"),
        ([(X0, Y0)] * 5 + [None], {"l2": -1}, "l2 is -1"),
        ([(X0, Y0)] * 5 + [None], {"l3": 1}, "l3 is not an option"),
    ],
)
def test_misuse_is_refused(batches, options, message):
    with pytest.raises(InputError, match=message):
        fit_batches(batches, **{"model": "logistic"} | options)


def test_tracing_is_refused():
    with pytest.raises(InputError, match="cannot be under jit"):
        jax.jit(lambda l2: fit_batches([(X0, Y0)], l2=l2))(1.0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda X, y: [], "exhausted on pass 3"),
        (lambda X, y: [(X[1:], y[1:])], "pass 3 had 2,999"),
        (lambda X, y: iter(lambda: (X, y), None), "pass 3 had more"),
        (lambda X, y: [(X, y[::-1])], "other values"),
        (lambda X, y: [(X * [-1, -1, 1], y)], "other values"),
        (lambda X, y: [(X[:, ::-1], y)], "other values"),
        (lambda X, y: [(X, y, 1 + y)], "other values"),
    ],
)
def test_source_that_changes_is_refused(change, message):
    X, y = simulate("logistic", n=ROWS)
    passes = iter([[(X, y)], [(X, y)], change(X, y)])
    with pytest.raises(InputError, match=message):
        fit_batches(lambda: next(passes), "logistic")


def test_least_squares_that_must_read_again_notices_a_change():
    X, y = simulate("linear", n=ROWS)
    X[:, 1] = X[:, 0] + 1e-9 * X[:, 1]
    rng = np.random.default_rng(0)
    with pytest.raises(InputError, match="other values"):
        fit_batches(lambda: [(X, y + rng.normal(size=ROWS))])


@pytest.mark.parametrize("model", ["logistic", "one_vs_rest"])
@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_an_error_in_the_source_comes_through_and_harms_no_later_fit(model, error):
    X, y = simulate(model, n=ROWS)
    loader, threads, seen = Loader(X, y), threading.enumerate(), set()

    def batches():
        seen.add((threading.current_thread(), np.geterr()["over"]))
        yield from loader
        if loader.passes == 3:
            raise error

    with pytest.raises(error):
        fit_batches(batches, model)
    assert threading.enumerate() == threads
    assert standardised_error(fit_batches(batches, model), reference(model, X, y), X) < 1e-6
    assert threading.enumerate() == threads
    assert seen == {(threading.current_thread(), np.geterr()["over"])}


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_failure_or_ctrl_c_between_passes_ends_every_fit(error):
    def endless(ask):
        while True:
            ask(lockstep.Request(lambda block: block, np.add))

    def failing(ask):
        ask(lockstep.Request(lambda block: block, np.add))
        if error is MemoryError:
            raise error
        signal.raise_signal(signal.SIGINT)
        endless(ask)

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("Only the main thread is interrupted.")
    threads, handler = (
        threading.enumerate(),
        signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    try:
        with pytest.raises(error):
            lockstep.in_lockstep([endless, failing, endless], lambda: [np.ones(1)])
    finally:
        signal.signal(signal.SIGINT, handler)
    assert threading.enumerate() == threads


@pytest.mark.parametrize(
    ("model", "cov", "joint"),
    [
        ("linear", "classical", False),
        ("linear", "HC1", False),
        ("logistic", "HC3", False),
        ("softmax", "classical", False),
        ("one_vs_rest", "HC0", False),
        ("baseline", "HC1", True),
    ],
)
def test_inference_is_that_of_all_rows_at_once(model, cov, joint):
    data = everything(model)
    fit, loader = fit_batches(Loader(*data), model), Loader(*spoilt(*data), shuffle=True)
    found = infer_batches(fit, loader, cov, level=0.9, joint=joint)
    expected = jaxreg.infer(fit, *data, cov, level=0.9, joint=joint)
    assert loader.passes == 1 + (cov != "classical")
    assert_allclose(found.covariance, expected.covariance, rtol=1e-6)
    # The root and its centre are not unique.
    found = replace(found, root=expected.root, centre=expected.centre)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-6, strict=True), found, expected)


def test_inference_on_nearly_collinear_columns_takes_another_pass():
    X, y = simulate("linear", n=ROWS)
    X[:, 1] = X[:, 0] + 1e-7 * X[:, 1]
    loader, expected = Loader(X, y), sm.OLS(y, sm.add_constant(X)).fit()
    fit = replace(
        fit_batches(Loader(X0, Y0), "linear"),
        params=jaxreg.Params(expected.params[1:], expected.params[0]),
    )
    assert_allclose(infer_batches(fit, loader).se.coef, expected.bse[1:], rtol=1e-6)
    assert 1 < loader.passes <= 3


def test_inference_refuses_where_no_formula_applies():
    X, y = simulate("linear", n=ROWS)
    X[:, 2] = np.arange(ROWS) == 9
    fit = fit_batches(Loader(X, y))
    for message, arguments in {
        "not the data that were fitted": (fit, Loader(X[:2000], y[:2000])),
        "2 columns": (fit, Loader(X[:, :2], y)),
        "penalised": (fit_batches(Loader(X, y), l2=np.ones(P)), Loader(X, y)),
        "leverage of 1": (fit, Loader(X, y), "HC3"),
        "exhausted on pass 2": (fit, iter(Loader(X, y)), "HC3"),
        "cluster": (fit, Loader(X, y), "cluster"),
        "must be a Fit": (Loader(X, y), fit),
    }.items():
        with pytest.raises(InputError, match=message):
            infer_batches(*arguments)
