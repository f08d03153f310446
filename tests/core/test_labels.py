"""Indexes, column names, offsets and models that disagree with what was meant."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxreg
from jaxreg import InputError, formula, metrics, plot

KEY, N = jax.random.key(0), 40
_rng = np.random.default_rng(0)
X = pd.DataFrame(_rng.normal(size=(N, 2)), _rng.permutation(N), ["x", "u"])
Y = X.x + _rng.normal(size=N)
OFFSET, LABELS, ONES = X.u**2, (Y > 0) * 1, 0 * Y + 1
PARAMS = jaxreg.Params(np.ones(2), 0.0)
WITH_MODEL = {
    "bootstrap": lambda X, y, **options: jaxreg.bootstrap(KEY, X, y, replicates=2, **options),
    "fit_path": lambda X, y, **options: jaxreg.fit_path(X, y, l2=[1.0, 0.1], **options),
    "cross_validate": lambda X, y, **options: (
        jaxreg.cross_validate(KEY, X, y, l2=[1.0, 0.1], **options).path
    ),
    "permutation_test": lambda X, y, **options: jaxreg.permutation_test(KEY, X, y, **options),
    "screen": lambda X, y, **options: jaxreg.screen(X, None, y, **options),
    "fit_batches": lambda X, y, weights=None, offset=None, **options: jaxreg.fit_batches(
        [(X, y, weights, offset)], **options
    ),
}
MAKERS = {"fit_linear": jaxreg.fit_linear} | {
    name: WITH_MODEL[name] for name in ("fit_path", "cross_validate", "fit_batches", "bootstrap")
}


@pytest.fixture(scope="module")
def fit():
    return jaxreg.fit_linear(X, Y)


@pytest.fixture(scope="module")
def shifted():
    return jaxreg.fit_linear(X.to_numpy(), Y.to_numpy(), offset=OFFSET.to_numpy())


@pytest.mark.parametrize("name", ["y", "weights", "offset"])
def test_rows_in_another_order(fit, name):
    data = {"y": LABELS, "weights": ONES, "offset": OFFSET}
    data[name] = data[name].sort_index()
    fitters = jaxreg.fit_linear, jaxreg.fit_logistic, jaxreg.fit_multiclass
    for function in (*fitters, *WITH_MODEL.values()):
        with pytest.raises(InputError, match=f"index of {name} differs"):
            function(X, **data)
    for function in (jaxreg.infer, jaxreg.influence):
        with pytest.raises(InputError, match=f"index of {name} differs"):
            function(fit, X, **data)


@pytest.mark.parametrize(
    "call",
    [
        lambda fit, other: jaxreg.predict(fit, X, other),
        lambda fit, other: jaxreg.infer(fit, X, Y, var_weights=other),
        lambda fit, other: jaxreg.infer_batches(fit, [(X, other)]),
        lambda fit, other: jaxreg.cross_validate(KEY, X, Y, folds=other),
        lambda fit, other: jaxreg.cross_validate(KEY, X, Y, groups=other),
        lambda fit, other: jaxreg.screen(X, other.to_frame(), Y),
        lambda fit, other: jaxreg.screen(X, None, Y, cov="cluster", clusters=other),
        lambda fit, other: jaxreg.infer(fit, X, Y, cov="cluster", clusters=other),
        lambda fit, other: jaxreg.bootstrap(KEY, X, Y, clusters=other),
        lambda fit, other: plot.roc(other, ONES / 2),
        lambda fit, other: plot.decision_regions(fit, X, other),
        lambda fit, other: jaxreg.fit_line(X.x, other),
        lambda fit, other: jaxreg.squared_loss(Y, y=other),
        lambda fit, other: jaxreg.ols_loss(PARAMS, X, other),
        lambda fit, other: metrics.roc_auc(other, Y),
        lambda fit, other: metrics.rmse(Y, Y, weights=other),
    ],
)
def test_other_rows_in_another_order(fit, call):
    with pytest.raises(InputError, match="index of"):
        call(fit, LABELS.sort_index())


def test_indexes_that_agree_or_are_absent(fit):
    repeated = pd.Index([np.nan, 1.0] * (N // 2))
    pairs = [
        (X.set_axis(repeated), Y.set_axis(repeated.rename("row"))),
        (X.reset_index(drop=True), Y.set_axis(np.arange(N))),
        (X, Y.to_numpy()),
        (pl.from_pandas(X), Y),
    ]
    for pair in pairs:
        assert_allclose(jaxreg.fit_linear(*pair).coef, fit.coef)
    with pytest.raises(InputError, match="y has shape"):
        jaxreg.fit_linear(X, Y[1:])


def test_values_for_each_column_in_another_order():
    amounts = pd.Series({"u": 1.0, "x": 0.0})
    for call in (
        lambda: jaxreg.fit_linear(X, Y, l2=amounts),
        lambda: jaxreg.fit_path(X, Y, factors=amounts),
        lambda: jaxreg.cross_validate(KEY, X, Y, factors=amounts),
        lambda: jaxreg.permutation_test(KEY, X, Y, columns=amounts > 0),
    ):
        with pytest.raises(InputError, match="differs from the columns of X"):
            call()
    wanted = jaxreg.fit_linear(X, Y, l2=[0.0, 1.0]).coef
    for l2 in (amounts[X.columns], pd.Series([0.0, 1.0])):
        assert_array_equal(jaxreg.fit_linear(X, Y, l2=l2).coef, wanted)
    with pytest.raises(InputError, match="columns of y, but in another order"):
        metrics.r2(X, X[["u", "x"]])


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])
def test_columns_that_are_not_the_fits(fit, table):
    x, u = X.to_numpy().T
    assert_allclose(jaxreg.predict(fit, table({"x": x, "u": u})), jaxreg.predict(fit, X))
    for function in (jaxreg.predict, jaxreg.linear_predictor, lambda *a: jaxreg.infer(*a, x)):
        with pytest.raises(InputError, match="'u' is column 0 of X, but was column 1"):
            function(fit, table({"u": u, "x": x}))
        with pytest.raises(InputError, match="column 'w', which the fit was not made with"):
            function(fit, table({"x": x, "w": u}))


def test_inference_keeps_the_fits_labels(fit, shifted):
    swapped = X[["u", "x"]]
    for inference in (jaxreg.infer(fit, X, Y), jaxreg.infer_batches(fit, [(X, Y)])):
        wanted = jaxreg.prediction_se(inference, X.to_numpy())
        assert_array_equal(jaxreg.prediction_se(inference, X), wanted)
        with pytest.raises(InputError, match="'u' is column 0"):
            jaxreg.prediction_se(inference, swapped)
    with pytest.raises(InputError, match="'u' is column 0"):
        jaxreg.infer_batches(fit, [(swapped, Y)])
    with pytest.raises(InputError, match="made with an offset"):
        jaxreg.infer_batches(shifted, [(X, Y)])


def test_a_formula_for_labels_needs_a_model():
    with pytest.raises(InputError, match="model='logistic'"):
        formula.cross_validate(KEY, "y ~ x", X.assign(y=LABELS))


def test_columns_without_names(fit):
    numbered, wanted = pd.DataFrame(X.to_numpy()), jaxreg.predict(fit, X)
    by_number = jaxreg.fit_linear(numbered, Y.to_numpy())
    for one in (fit, by_number, jaxreg.fit_linear(X.to_numpy(), Y)):
        for rows in (X, numbered, X.to_numpy()):
            assert_allclose(jaxreg.predict(one, rows), wanted)
    with pytest.raises(InputError, match="1 is column 0"):
        jaxreg.predict(by_number, numbered[[1, 0]])


@pytest.mark.parametrize("maker", MAKERS)
def test_every_fit_keeps_its_labels_through_a_file(maker, tmp_path):
    made = MAKERS[maker](X, Y, offset=OFFSET)
    jaxreg.save(tmp_path / "fit", made)
    loaded = jaxreg.load(tmp_path / "fit")
    for one in (made, loaded, *(loaded if isinstance(loaded, jaxreg.Path) else ())):
        with pytest.raises(InputError, match="offset=0"):
            jaxreg.predict(one, X)
        with pytest.raises(InputError, match="column 0"):
            jaxreg.predict(one, X[["u", "x"]], OFFSET)


def test_an_offset_of_zero_is_meant(fit, shifted):
    assert_allclose(jaxreg.predict(shifted, X, offset=0), X @ shifted.coef + shifted.intercept)
    for function in (jaxreg.infer, jaxreg.influence):
        with pytest.raises(InputError, match="made with an offset"):
            function(shifted, X, Y)
    for zero in (0, np.zeros(N)):
        without = jaxreg.fit_linear(X, Y, offset=zero)
        assert_allclose(jaxreg.predict(without, X), jaxreg.predict(fit, X))


def test_fits_with_other_labels_share_a_program(fit, shifted, x64):
    wanted = jaxreg.predict(fit, X)
    chosen = jax.lax.cond(True, lambda: fit, lambda: shifted)
    carried, _ = jax.lax.scan(lambda *_: (shifted, None), fit, length=1)
    both = jax.tree.map(lambda *x: jnp.stack(x), chosen, carried)
    assert both.has_offset.tolist() == [False, True]
    predicted = jax.vmap(lambda one: jaxreg.predict(one, X))(both)
    assert_allclose(predicted, [wanted, np.full(N, np.nan)])
    swapped = jax.vmap(lambda one: jaxreg.predict(one, X[["u", "x"]], 0))(both)
    assert np.isnan(swapped).all(1).tolist() == [True, False]
    mean = jax.tree.map(lambda x: jnp.stack([x] * 3).mean(0), fit)
    assert_allclose(jaxreg.predict(mean, X), wanted)
    assert_allclose(jaxreg.predict(replace(fit, column_hashes=None, has_offset=None), X), wanted)


def test_a_fit_made_within_a_trace_is_checked_there():
    def swapped(l2):
        return jaxreg.predict(jaxreg.fit_linear(X, Y, l2=l2), X[["u", "x"]])

    with jax.enable_x64(True), pytest.raises(InputError, match="column 0"):
        jax.eval_shape(swapped, 1.0)


@pytest.mark.parametrize("name", WITH_MODEL)
def test_labels_need_a_model(name):
    idle = np.arange(N) == 0
    for y, weights in ((LABELS, None), (LABELS == 1, None), (LABELS.mask(idle, 7), ~idle)):
        with pytest.raises(InputError, match="model='logistic'"):
            WITH_MODEL[name](X, y, weights=weights)


@pytest.mark.parametrize("name", list(MAKERS)[1:])
def test_other_responses_need_none(name):
    assert MAKERS[name](X, LABELS, model="linear").model == "linear"
    for y in (LABELS + 1, LABELS.mask(np.arange(N) == N - 1, 2)):
        assert MAKERS[name](X, y).model == "linear"


def test_a_stream_refuses_penalties_in_another_order():
    with pytest.raises(InputError, match="index of l2"):
        jaxreg.fit_batches([(X, Y)], l2=pd.Series({"u": 10.0, "x": 0.0}))


@pytest.mark.parametrize("loss", [jaxreg.ols_loss, jaxreg.negative_log_likelihood])
def test_a_loss_does_not_forget_the_offset(loss):
    fit = jaxreg.fit_logistic(X, LABELS, offset=OFFSET)
    with pytest.raises(InputError, match=r"offset.*fit\.params"):
        loss(fit, X, LABELS)
    assert np.isfinite(loss(fit.params, X, LABELS))


def test_losses_read_the_frames_that_fitters_do():
    mixed = X.assign(u=X.u > 0)
    wanted = jaxreg.ols_loss(PARAMS, mixed.to_numpy(float), Y)
    for frame in (mixed, mixed.convert_dtypes()):
        assert_allclose(jaxreg.ols_loss(PARAMS, frame, Y), wanted)
    with pytest.raises(InputError, match="X is sparse"):
        jaxreg.ols_loss(PARAMS, sparse.csr_array(X), Y)


def test_types_that_numpy_cannot_convert_are_read():
    counts, groups = np.arange(N) % 7, np.arange(N) % 5
    wide, fit = pl.Series(counts).cast(pl.UInt128), jaxreg.fit_linear(X, counts)
    assert_array_equal(jaxreg.fit_linear(X, wide).coef, fit.coef)
    assert_allclose(jaxreg.fit_linear(pl.DataFrame({"x": wide}), counts).coef, 1)
    views = pd.Series(pd.arrays.ArrowExtensionArray(pa.array(map(str, groups), pa.string_view())))
    errors = [
        jaxreg.infer(fit, X.to_numpy(), counts, cov="cluster", clusters=labels).se.coef
        for labels in (views, groups)
    ]
    assert_allclose(*errors)


def test_a_path_keeps_its_own_penalties():
    grid = np.array([1.0, 0.1])
    path = jaxreg.fit_path(X, Y, l2=grid)
    grid *= 10
    assert_array_equal(path.l2, [1.0, 0.1])
