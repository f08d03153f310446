"""Rows and batches sharded over four virtual devices."""

import jax
import numpy as np
import pytest
from data import N, P, fitter, reference, simulate, stacked
from devices import AUTO, EXPLICIT, assert_close, elsewhere, largest, mesh, processes, run, split
from optimality import distance_to_optimum
from scipy import special

import jaxreg

pytestmark = pytest.mark.slow

# Each device has several blocks of the many rows, and a number that no run of rows divides.
MANY, SOME = 600_004, 4004
# Four devices' copies of a softmax Hessian hold fewer numbers, and a device's rows far more.
SMALL = 300


@pytest.fixture(scope="module")
def workers():
    with processes(1, devices_each=4) as call:
        yield call


def sorted_data(model, n, dtype=np.float32):
    """No device's rows resemble the whole. The first device's have no weight, and hold NaN."""
    X, y = simulate(model, n=n)
    order = np.argsort(y, kind="stable")
    X, y = X[order] + np.array([0, 0, 50]), y[order]
    weights = np.random.default_rng(0).integers(0, 3, n) * (np.arange(n) >= n // 4)
    return [x.astype(dtype) for x in (np.where(weights[:, None], X, np.nan), y, weights)]


def logistic_scores(theta, X, y, weights):
    """Each row's effect on theta for a unit of its weight, and the inverse of the information."""
    Z = np.column_stack([np.ones(len(y)), np.nan_to_num(X)])
    p = special.expit(Z @ theta)
    bread = np.linalg.inv(Z.T @ (Z * (weights * p * (1 - p))[:, None]))
    return (y - p)[:, None] * Z @ bread, bread


@elsewhere
def test_a_gather_is_seen_where_there_is_one(workers):
    [X] = split(mesh(AUTO), np.ones((SOME, P), np.float32))
    _, exchanged = run(lambda X, i: jax.lax.dynamic_slice_in_dim(X, i, 8), X, 5)
    assert largest(exchanged) == X.size


@elsewhere
def test_a_large_fit_its_errors_and_its_gradient_exchange_no_rows(workers):
    def analyse(X, y, weights):
        def first_slope(weights):
            fit = jaxreg.fit_logistic(X, y, weights=weights)
            return fit.coef[0], fit

        gradient, fit = jax.grad(first_slope, has_aux=True)(weights)
        se = jaxreg.infer(fit, X, y, weights, cov="HC0").se
        return fit, se.coef, gradient, jaxreg.predict_proba(fit, X)

    X, y, weights = data = sorted_data("logistic", MANY)
    (fit, se, gradient, p), exchanged = run(analyse, *split(mesh(EXPLICIT), *data))
    assert largest(exchanged) < SMALL
    assert p.sharding.spec[0] == gradient.sharding.spec[0] == "data"

    theta, counts = reference("logistic", np.nan_to_num(X), y, weights), weights > 0
    scores, _ = logistic_scores(theta, *data)
    assert_close(fit.coef, theta[1:])
    assert_close(se, np.sqrt(weights @ scores**2)[1:])
    assert_close(np.asarray(gradient)[counts], scores[counts, 1], 1e-3)
    assert_close(p, special.expit(theta[0] + X @ theta[1:]), 1e-3)


@pytest.mark.parametrize(("model", "kind"), [("linear", AUTO), ("one_vs_rest", EXPLICIT)])
@elsewhere
def test_a_direct_call_in_float64(workers, model, kind):
    X, y, weights = data = sorted_data(model, SOME, np.float64)
    y[::3] = y[::3] * (model == "linear")
    with jax.enable_x64(True):
        *sharded, sharded_weights = split(mesh(kind), *data)
        fit = fitter(model)(*sharded, weights=sharded_weights)
    assert_close(stacked(fit), reference(model, np.nan_to_num(X), y, weights), 1e-7)


@elsewhere
def test_softmax_on_one_axis_of_a_larger_mesh(workers):
    on = jax.make_mesh((2, 2), ("model", "data"), (AUTO, AUTO))
    X, y = (x.astype(np.float32) for x in simulate("softmax", n=SOME))
    fit, exchanged = run(fitter("softmax"), *split(on, X, y))
    assert largest(exchanged) < SMALL
    assert_close(stacked(fit), reference("softmax", X, y))


@elsewhere
def test_a_lasso_meets_its_optimality_conditions(workers):
    X, y = (x.astype(np.float32) for x in simulate("linear", n=SOME))
    with jax.set_mesh(on := mesh(EXPLICIT)):
        fit, exchanged = run(lambda *data: jaxreg.fit_linear(*data, l1=0.3), *split(on, X, y))
    assert largest(exchanged) < SMALL
    intercept, *coef = stacked(fit)
    pull, active = X.T @ (y - intercept - X @ coef) / SOME, np.array(coef) != 0
    assert 0 < active.sum() < P
    assert_close(pull[active], 0.3 * np.sign(coef)[active])
    assert (abs(pull[~active]) < 0.3).all()


@elsewhere
def test_paths_and_cross_validation_take_sharded_rows(workers):
    X, y = (x.astype(np.float32) for x in simulate("linear", n=SOME))
    rows, folds = split(mesh(EXPLICIT), X, y), np.arange(SOME) % 2
    path = jaxreg.fit_path(*rows, length=3)
    assert distance_to_optimum("linear", path[1], X, y, float(path.l1[1])) < 1e-3
    result = jaxreg.cross_validate(None, *rows, l2=[0.0], folds=folds)
    theta = reference("linear", X, y, folds != 0)
    assert_close(result.scores[0, 0], np.mean((y - theta[0] - X @ theta[1:])[folds == 0] ** 2))


@elsewhere
def test_clusters_that_span_devices_exchange_only_their_labels_and_totals(workers):
    n = 10 * SOME
    X, y, weights = data = sorted_data("logistic", n)
    theta = reference("logistic", np.nan_to_num(X), y, weights).astype(np.float32)
    # Several tables of totals, and one cluster that fills several blocks.
    labels = np.maximum(np.random.default_rng(1).integers(-1000, 3000, n), 0).astype(np.int32)
    fields = np.int32(0), np.zeros(P, bool), np.int32(1), np.float32(0), np.False_
    fit = jaxreg.Fit(jaxreg.Params(theta[1:], theta[0]), *fields, "logistic", True, False)

    def errors(X, y, weights, labels):
        return jaxreg.infer(fit, X, y, weights, cov="cluster", clusters=labels).se.coef

    se, exchanged = run(errors, *split(mesh(EXPLICIT), *data, labels))
    assert largest(exchanged, ["f32"]) == 1024 * (P + 1)
    totals = np.zeros((3000, P + 1))
    np.add.at(totals, labels, weights[:, None] * logistic_scores(theta, *data)[0])
    count = len(np.unique(labels[weights > 0]))
    assert_close(se, np.sqrt((totals**2).sum(0) * count / (count - 1))[1:])


@elsewhere
def test_leverages_stay_with_their_rows_and_a_saturated_row_is_named(workers):
    X, y = simulate("linear", n=SOME)
    X[:, 2], weights = np.arange(SOME) == 2500, np.ones(SOME)
    with jax.enable_x64(True):
        *data, weights = split(mesh(AUTO), X, y, weights)
        fit = jaxreg.fit_linear(*data, weights=weights)
        leverage = jaxreg.influence(fit, *data).leverage
        assert leverage.sharding.spec[0] == "data"
        assert_close(leverage, (np.linalg.qr(np.c_[np.ones(SOME), X])[0] ** 2).sum(1), 1e-9)
        with pytest.raises(jaxreg.InputError, match="Row 2500 has a leverage of 1"):
            jaxreg.infer(fit, *data, cov="HC3")


@elsewhere
def test_each_device_fits_and_differentiates_its_own_members_alone(workers):
    members = 2000  # Two chunks on each device
    X, y = (x.astype(np.float32) for x in simulate("linear", n=members * N))
    X, y = X.reshape(members, N, P), y.reshape(members, N)
    X[700, :, 2], y[1999, 0] = X[700, :, 1], np.nan

    def with_gradient(X, y):
        def first_slope(y):
            fit = jaxreg.fit_linear(X, y)
            return fit.coef[0], fit

        return jax.grad(first_slope, has_aux=True)(y)

    (gradient, fits), exchanged = run(jax.vmap(with_gradient), *split(mesh(EXPLICIT), X, y))
    assert largest(exchanged) == 1  # Whether any member's derivative is unfinished
    gradient, fits = jax.device_get((gradient, fits))
    assert np.flatnonzero(fits.status).tolist() == [1999]
    assert np.argwhere(fits.aliased).tolist() == [[700, 2]]
    for i in (0, 499, 500, 1998):
        assert_close(fits.coef[i], reference("linear", X[i], y[i])[1:])
        assert_close(gradient[i], np.linalg.pinv(np.c_[np.ones(N), X[i]])[1], 1e-3)


@pytest.mark.parametrize("on_mesh", [False, True])
@elsewhere
def test_members_that_share_their_rows(workers, on_mesh):
    X, y = (x.astype(np.float32) for x in simulate("logistic", n=SOME))
    penalties = np.geomspace(1e-3, 1, 1200, dtype=np.float32)
    shared = split(mesh(AUTO), X, y, spec=()) if on_mesh else (X, y)
    batch = jax.vmap(lambda X, y, l2: jaxreg.fit_logistic(X, y, l2=l2).coef, (None, None, 0))
    coef, exchanged = run(batch, *shared, *split(mesh(AUTO), penalties))
    assert largest(exchanged) < SMALL if on_mesh else not exchanged
    assert coef.sharding.spec[0] == "data"
    for i in (0, 299, 300, 1199):
        assert_close(np.asarray(coef)[i], reference("logistic", X, y, l2=penalties[i])[1:], 1e-3)
