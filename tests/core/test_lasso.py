import itertools
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from data import MODELS, K, N, P, fitter, reference, simulate, stacked
from hypothesis import given
from hypothesis import strategies as st
from optimality import distance_to_optimum
from scipy import sparse
from sklearn.linear_model import ElasticNet
from sweep import HAS_EXTENDED_PRECISION, Reference, sweep
from ways import at_once, both_ways_in_full, both_ways_optimised, both_ways_with

import jaxreg
from jaxreg import Status

TOL = {np.float64: 1e-6, np.float32: 1e-3}
seeds = st.integers(0, 10**6)


@both_ways_with("model", MODELS, quick=["logistic", "softmax"])
@given(seed=seeds)
def test_fits_meet_the_optimality_conditions(way, model, seed):
    rng = np.random.default_rng(seed)
    X, y = simulate(model, seed, signal=2)
    units = 10.0 ** rng.integers(-3, 4, P)
    X = (X + rng.choice([0, 100], P)) * units
    l1 = 10 ** rng.uniform(-3, -0.5) * units * rng.choice([0, 1, 1, 3], P)
    options = {
        "l1": l1 + (not l1.any()),
        "l2": rng.choice([0, 0.1]) * units**2,
        "weights": rng.uniform(0.5, 2, N) * (rng.random(N) > 0.1),
        "offset": rng.normal(size=(N, K) if model not in ("linear", "logistic") else N) / 2,
    }
    fit = fitter(model)(way(X), y, **options)
    assert distance_to_optimum(model, fit, X, y, **options) < 1e-6


@pytest.mark.parametrize("intercept", [True, False])
def test_the_elastic_net_agrees_with_scikit_learn(intercept):
    X, y = simulate("linear", 3)
    peer = ElasticNet(0.4, l1_ratio=0.75, fit_intercept=intercept, tol=1e-14).fit(X, y)
    fit = jaxreg.fit_linear(X, y, l1=0.3, l2=0.1, intercept=intercept)
    assert 0 < np.count_nonzero(peer.coef_) < P
    np.testing.assert_allclose(stacked(fit), [peer.intercept_, *peer.coef_], rtol=1e-9)
    penalty = 0.3 * np.abs(fit.coef).sum() + 0.05 * fit.coef @ fit.coef
    assert fit.loss == pytest.approx(np.mean((y - peer.predict(X)) ** 2) / 2 + penalty, rel=1e-10)


@both_ways_with(
    "model n p l1 l2 dtype",
    [
        ("linear", 30, 2000, 0.003, 0.0, np.float64),  # as many nonzeros as rows
        ("linear", 30, 2000, 0.003, 0.1, np.float64),  # more than the working set holds
        ("logistic", 30, 2000, 0.003, 0.0, np.float32),
        ("logistic", 30, 2000, 0.003, 0.05, np.float32),
        ("softmax", 30, 100, 0.002, 0.0, np.float64),
        ("softmax", 30, 100, 0.002, 0.1, np.float64),
    ],
)
def test_more_columns_than_rows(way, model, n, p, l1, l2, dtype):
    X, y = simulate(model, n=n, p=p, signal=3)
    fit = fitter(model)(way(X.astype(dtype)), y.astype(dtype), l1=l1, l2=l2)
    assert fit.coef.dtype == dtype
    assert distance_to_optimum(model, fit, X.astype(dtype), y, l1, l2) < TOL[dtype]


@both_ways_optimised
def test_many_rows_and_coefficients_need_no_hessian(way):
    X, y = simulate("softmax", n=5200, p=260, num_classes=4, signal=4)
    X = np.column_stack([X[:, 0], X]).astype(np.float32)
    fit = jaxreg.fit_multiclass(way(X), y.astype(np.float32), l1=0.01)
    assert distance_to_optimum("softmax", fit, X, y, 0.01) < 1e-3


@both_ways_with("dtype", TOL)
@given(seed=seeds)
def test_ties_between_columns_and_between_classes_give_a_minimiser(way, dtype, seed):
    """Repeated, constant and exhaustive dummy columns, and an even number of classes."""
    X, y = simulate("softmax", seed, n=200, num_classes=4, signal=4)
    dummies = np.eye(3)[np.random.default_rng(seed).integers(0, 3, 200)]
    X = np.column_stack([X, X[:, 0], np.full(200, 0.1), dummies]).astype(dtype)
    fit = jaxreg.fit_multiclass(way(X), y, 4, l1=0.002)
    assert not fit.aliased.any()
    assert not np.any(fit.coef[4])
    assert distance_to_optimum("softmax", fit, X, y, 0.002) < TOL[dtype]


def assert_within_float32s_tol(fit, model, X, y, l1):
    """Against the optimum for the same numbers, in extended precision."""
    if not HAS_EXTENDED_PRECISION:
        pytest.skip("This platform's longdouble is no wider than float64.")
    n, p = X.shape
    offset = np.zeros((n, K if model == "softmax" else 1))
    exact = Reference(model, X, y, np.ones(n), offset, np.full(p, np.float32(l1)), np.zeros(p))
    assert fit.status == Status.OK
    assert fit.coef.dtype == np.float32
    theta = exact.standardised(fit)
    with np.errstate(all="ignore"):
        best, errors = exact.optimum(theta)
    assert exact.distance(theta, best, errors) <= 1e-3
    assert fit.loss == pytest.approx(float(exact.objective(best)), rel=1e-3)


def collinear(model, gap):
    """Two columns that differ by `gap` of their spread, in float32."""
    X, y = simulate(model)
    X[:, 1] = X[:, 0] + gap * X[:, 1]
    return X.astype(np.float32), y.astype(np.float32)


@pytest.mark.parametrize("model", ["linear", "logistic", "softmax"])
def test_float32_converges_on_nearly_collinear_columns(model):
    """Under the strong penalties the two columns compete, and under the weak one both enter."""
    for gap, l1 in itertools.product([1e-2, 1e-3, 1e-4], [1e-2, 1e-4, 1e-8]):
        X, y = collinear(model, gap)
        assert_within_float32s_tol(fitter(model)(X, y, l1=l1), model, X, y, l1)


def test_float32_converges_on_nearly_collinear_columns_that_are_sparse_or_streamed():
    X, y = collinear("linear", 1e-4)
    batches = [(X[:50], y[:50]), (X[50:], y[50:])]
    for fit in (
        jaxreg.fit_linear(sparse.csr_array(X), y, l1=1e-8),
        jaxreg.fit_batches(batches, "linear", l1=1e-8),
    ):
        assert_within_float32s_tol(fit, "linear", X, y, 1e-8)


def test_float32_is_not_ok_within_a_tol_that_it_cannot_hold():
    fit = jaxreg.fit_linear(*collinear("linear", 1e-3), l1=1e-8, tol=1e-9, check=False)
    assert fit.status == Status.NOT_CONVERGED


@both_ways_in_full
def test_float32_does_not_guess_between_the_powers_of_one_column(way):
    """Only NumPy can turn to float64, so a compiled fit may give up."""
    X = np.vander(np.linspace(1, 2, 40), 13)[:, :-1]
    X, settled = (X / X.std(0)).astype(np.float32), []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        y = (X[:, :6] @ rng.normal(size=6) + rng.normal(size=40)).astype(np.float32)
        for l1 in 10 ** rng.uniform(-3, 0, 4):
            fit = jaxreg.fit_linear(way(X), y, l1=l1, check=False)
            settled.append(fit.status == Status.OK)
            if settled[-1]:
                assert_within_float32s_tol(fit, "linear", X, y, l1)
    assert all(settled) if way is at_once else np.mean(settled) > 0.8


@pytest.mark.parametrize("copies", [1, 2])
def test_float32_converges_when_every_row_has_a_coefficient(copies):
    """Any other column is then a blend of the nonzero ones, but only a copy of one is a tie."""
    for seed in range(30):
        rng = np.random.default_rng(seed)
        X = np.tile(rng.normal(size=(15, 1000)).astype(np.float32), copies)
        y = (X[:, :10] @ rng.normal(size=10)).astype(np.float32)
        fit = jaxreg.fit_linear(X, y, l1=0.003)
        exact = jaxreg.fit_linear(X[:, :1000].astype(float), y.astype(float), l1=0.003).coef
        got = np.reshape(fit.coef, (copies, -1)).sum(0)
        assert np.abs(got - exact).max() <= 1e-3 * np.abs(exact).max()


@pytest.mark.skipif(not HAS_EXTENDED_PRECISION, reason="It needs a wider longdouble.")
def test_a_flat_loss_is_no_tie_if_the_penalty_slopes():
    """Without a Hessian, this wide fit comes to rest with more nonzero coefficients than rows."""
    assert {*sweep([574])} <= {"right", "ill-posed"}


@pytest.mark.skipif(not HAS_EXTENDED_PRECISION, reason="It needs a wider longdouble.")
def test_a_softmax_hessian_that_has_drifted_does_not_flatter_the_step():
    assert list(sweep([8445])) == ["right"]


def test_a_float32_path_converges_with_one_huge_row():
    X, y = simulate("linear", n=100, p=20)
    X[0], y[0] = 1000 * X[0], 1000 * y[0]
    X, y = X.astype(np.float32), y.astype(np.float32)
    path = jaxreg.fit_path(X, y, ratio=1e-7, length=30)
    for i in range(1, 30):
        assert_within_float32s_tol(path[i], "linear", X, y, path.l1[i])


@both_ways_with("case", range(3))
def test_uneven_weights_and_heavy_tails_stay_within_tol(way, case):
    """Simulated problems on which curvature misleads. The answers are from extended precision."""
    with np.load(Path(__file__).parent / "lasso_tolerance.npz") as cases:
        X, y, expected, spread = (cases[f"{name}{case}"] for name in ("X", "y", "coef", "sd"))
        options = {name: cases[f"{name}{case}"] for name in ("weights", "offset", "l1", "l2")}
    fit = jaxreg.fit_logistic(way(X), y, **options, check=False)
    assert fit.status == Status.OK or (X.dtype == np.float32 and way is not at_once)
    if fit.status == Status.OK:
        error = np.abs((np.asarray(fit.coef) - expected) * spread).max()
        assert error <= TOL[X.dtype.type] * np.abs(expected * spread).max()


@both_ways_in_full
def test_only_unpenalised_columns_separate_or_alias(way):
    X, y = simulate("logistic")
    fit = partial(jaxreg.fit_logistic, l2=np.zeros(P))
    X[:, 1] = y
    assert distance_to_optimum("logistic", fit(way(X), y, l1=np.full(P, 1e-6)), X, y, 1e-6) < 1e-6
    with pytest.raises(jaxreg.SeparationError, match="column 1 of X"):
        fit(way(X), y, l1=np.array([0.1, 0, 0.1]))

    X, y = simulate("logistic")
    X[:, 1], l1 = 2 * X[:, 0], np.array([0, 0, 0.01])
    with pytest.warns(jaxreg.CollinearityWarning, match="column 1 added"):
        result = fit(way(X), y, l1=l1)
    assert result.coef[1] == 0
    assert distance_to_optimum("logistic", result, X, y, l1) < 1e-6

    X, y = simulate("logistic")
    huge = fit(way(X * 1e200), y, l1=np.full(P, 0.01e200))
    np.testing.assert_allclose(
        huge.coef * 1e200, fit(way(X), y, l1=np.full(P, 0.01)).coef, rtol=1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize("model", ["linear", pytest.param("softmax", marks=pytest.mark.slow)])
def test_a_traced_l1_gives_values_statuses_and_derivatives(model, x64):
    X, y = simulate(model, 1, signal=2)
    data = {"X": X, "weights": np.linspace(0.5, 2, N), "l1": np.array([0, 0.02, 5]), "l2": 0.01}
    rng = np.random.default_rng(0)
    direction = {name: rng.normal(size=np.shape(x)) * x for name, x in data.items()}

    def summary(data):
        fit = fitter(model)(y=y, **data)
        return jnp.sin(fit.coef).sum() + jnp.cos(fit.intercept).sum() + fit.loss, fit

    def moved(step, **changes):
        return jax.tree.map(lambda x, d: x + step * d, data, direction) | changes

    cases = [moved(0), moved(1e-5), moved(-1e-5)]
    cases += [moved(0, l1=np.zeros(P), l2=0.0), moved(0, l1=np.array([0, -1.0, 0]))]
    batch = jax.tree.map(lambda *x: jnp.stack(x), *cases)
    (values, fits), slopes = jax.jit(jax.vmap(jax.value_and_grad(summary, has_aux=True)))(batch)

    slope = sum(np.vdot(slopes[name][0], direction[name]) for name in data)
    assert slope == pytest.approx(float(values[1] - values[2]) / 2e-5, rel=1e-6)
    assert slopes["l1"][0, 2] == 0
    assert not slopes["X"][0, :, 2].any()
    assert fits.status.tolist() == [Status.OK] * 4 + [Status.INVALID_INPUT]
    assert fits.penalised.tolist()[:4] == [True, True, True, False]
    plain = jax.tree.map(lambda x: x[3], fits)
    np.testing.assert_allclose(stacked(plain), reference(model, X, y, data["weights"]), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l1": np.array([0.1, -1, 0]), "l2": np.zeros(P)}, r"l1\[1\] is -1"),
        ({"l1": [0.1, 0.2]}, "one for each of the 3 columns"),
        ({"l1": 0.1, "firth": True}, "cannot be combined with firth"),
        ({"l1": 0.1, "optimizer": optax.adam(0.1)}, "cannot be combined with optimizer"),
    ],
)
def test_bad_penalties_are_refused(options, message):
    with pytest.raises(jaxreg.InputError, match=message):
        jaxreg.fit_logistic(*simulate("logistic"), **options)


def test_inference_refuses_a_lasso():
    X, y = simulate("linear")
    with pytest.raises(jaxreg.InputError, match="penalised"):
        jaxreg.infer(jaxreg.fit_linear(X, y, l1=0.3, l2=0.0), X, y)
