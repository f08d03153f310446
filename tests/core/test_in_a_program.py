"""What a user's own JAX program may do to a call: mask rows, pass on a failure, reuse a buffer."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from data import MODELS, N, P, fitter, reference, simulate, stacked
from numpy.testing import assert_allclose, assert_array_equal
from ways import both_ways_with, slow

import jaxreg
from jaxreg import Params, Status
from jaxreg.backend.programs import aligned_empty

IS_KEPT = np.array([True, False, True])


def per_row(loss, *classes):
    """A loss of a data set, as a function of each row's logits."""

    def one(z, y):
        return loss(Params(jnp.zeros((1, *classes)), z), jnp.ones((1, 1)), y[None])

    return jax.vmap(one)


@pytest.mark.parametrize(
    ("loss", "classes"),
    [
        (jaxreg.squared_loss, ()),
        (jaxreg.logistic_loss, ()),
        (jaxreg.softmax_loss, (3,)),
        (per_row(jaxreg.likelihood), ()),
        (per_row(jaxreg.negative_log_likelihood), ()),
        (per_row(jaxreg.softmax_negative_log_likelihood, 3), (3,)),
    ],
    ids=["squared", "logistic", "softmax", "likelihood", "binary rows", "softmax rows"],
)
def test_a_masked_label_leaves_no_trace_in_the_derivatives(loss, classes):
    z = np.random.default_rng(0).normal(size=(3, *classes)).astype(np.float32)

    @jax.jit
    def derivatives(z, y):
        def total(z):
            return jnp.where(IS_KEPT, loss(z, y), 0).sum()

        return total(z), jax.grad(total)(z), jax.jacfwd(total)(z), jax.hessian(total)(z)

    expected = derivatives(z, np.float32([1, 0, 0]))
    assert not expected[1][1].any()
    for label in [-100, -1, 255, *[np.nan] * (loss is not jaxreg.squared_loss)]:
        for actual, wanted in zip(derivatives(z, np.float32([1, label, 0])), expected, strict=True):
            assert_array_equal(actual, wanted)


@pytest.mark.parametrize(
    ("model", "options"),
    [("logistic", {}), *slow(("softmax", {"l1": 0.0}), ("logistic", {"optimizer": optax.lbfgs()}))],
)
def test_a_scan_recovers_from_a_failed_fit(model, options):
    X, y = (a.astype(np.float32) for a in simulate(model))
    rounds, shape = np.stack([0 * y, y, np.nan * y, y]), reference(model, X, y).shape[1:]

    def refit(previous, y):
        fit = fitter(model)(X, y, init=previous, **options)
        return fit.params, fit

    _, fits = jax.lax.scan(refit, Params(jnp.zeros((P, *shape)), jnp.zeros(shape)), rounds)
    assert fits.status.tolist() == [Status.SEPARATED, Status.OK, Status.INVALID_INPUT, Status.OK]
    for coef in np.asarray(fits.coef)[1::2]:
        assert_allclose(coef, reference(model, X, y)[1:], atol=1e-3 * np.abs(coef).max())


@both_ways_with("model", MODELS, quick=["logistic"])
def test_a_start_that_is_not_finite_is_passed_over(way, model):
    X, y = simulate(model)
    fit = fitter(model)(X, y)
    for bad in (np.nan, np.inf):
        for start in (
            Params(bad + fit.coef, bad + fit.intercept),
            fit.params._replace(intercept=bad + fit.intercept),
        ):
            again = fitter(model)(way(X), y, init=start)
            assert_allclose(stacked(again), stacked(fit), atol=1e-6)


ADAM = optax.adam(0.1)
# Each returns before JAX has run it.
UNAWAITED = {
    "optimizer": lambda X, y: jaxreg.fit_logistic(X, y, optimizer=ADAM, check=False).coef,
    "vmap": lambda X, y: jax.vmap(lambda l2: jaxreg.fit_logistic(X, y, l2=l2).coef)(jnp.ones(2)),
    "grad": lambda X, y: jax.grad(lambda l2: jaxreg.fit_logistic(X, y, l2=l2).coef[0])(1.0),
    "labels": lambda X, y: (
        jaxreg.fit_logistic(jnp.array(X.copy()), y, firth=True, check=False).coef
    ),
    "loss": lambda X, y: jaxreg.negative_log_likelihood(Params(jnp.ones(P), 0.0), X, y),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["optimizer", "vmap", "loss", *slow("grad", "labels")])
def test_a_call_does_not_see_later_changes_to_its_arrays(name):
    # JAX reads memory in place only if it is aligned.
    data = [a.astype(np.float32) for a in simulate("logistic", n=100 * N)]
    expected = np.asarray(UNAWAITED[name](*data))
    for _ in range(10):
        X, y = buffers = [aligned_empty(a.shape, a.dtype) for a in data]
        X[...], y[...] = data
        result = UNAWAITED[name](X, y)
        for buffer in buffers:
            buffer[...] = np.nan
        assert_array_equal(result, expected)


def test_a_masked_missing_response_has_no_gradient():
    y = jnp.array([1.0, jnp.nan])
    slope = jax.grad(lambda z: jnp.where(jnp.isnan(y), 0, jaxreg.squared_loss(z, y)).sum())
    assert slope(jnp.array([3.0, 3.0])).tolist() == [2.0, 0.0]
