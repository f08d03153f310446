"""Fits by the user's optax optimizer, and `descend`."""

import inspect
import warnings
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from data import MODELS, N, fitter, reference, simulate, standardised_error
from numpy.testing import assert_allclose
from optax import contrib
from ways import slow

import jaxreg

OPTIMIZERS = {
    "sgd": optax.sgd(0.5),
    "adam": optax.adam(0.05),
    "lbfgs": optax.lbfgs(),
    "chain": optax.chain(
        optax.clip_by_global_norm(0.1),
        optax.sgd(optax.cosine_decay_schedule(0.5, 200, alpha=0.2), momentum=0.8),
    ),
}
QUICK = [("linear", "sgd"), ("logistic", "chain"), ("softmax", "lbfgs"), ("one_vs_rest", "adam")]


def badly_scaled(model):
    X, y = simulate(model)
    return (X + np.array([2000, 0, 0])) * [1, 1e5, 1e-5], 1e8 * y if model == "linear" else y


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "name"),
    [
        *QUICK,
        *slow(*(pair for pair in product(MODELS[:3], OPTIMIZERS) if pair not in QUICK)),
        *slow(("baseline", "adam")),
    ],
)
def test_any_optimizer_fits_any_model_in_any_units(model, name):
    X, y = badly_scaled(model)
    fit = fitter(model)(X, y, optimizer=OPTIMIZERS[name])
    assert standardised_error(fit, reference(model, X, y), X) <= 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adam", *slow("lbfgs")])
def test_in_float32_under_jit_and_vmap(name):
    X, y = (a.astype(np.float32) for a in simulate("logistic"))
    fit = jax.jit(jax.vmap(lambda l2: jaxreg.fit_logistic(X, y, l2=l2, optimizer=OPTIMIZERS[name])))
    fits = fit(jnp.array([0, 0.1]))
    for index, l2 in enumerate([0, 0.1]):
        one = jax.tree.map(lambda x, index=index: x[index], fits)
        assert standardised_error(one, reference("logistic", X, y, l2=l2), X) <= 1e-3


@pytest.mark.parametrize("seed", [1, 2])
def test_a_heavy_tailed_column_is_as_accurate_as_promised(seed):
    X, rng = simulate("logistic", seed, n=1000)[0], np.random.default_rng(seed)
    X[:, 0] = np.exp(3 * rng.normal(size=1000))
    X, y = X.astype(np.float32), X[:, 0] / 100 + 3 * X[:, 1] + rng.logistic(size=1000) > 0
    fit = jaxreg.fit_logistic(X, y, optimizer=OPTIMIZERS["adam"])
    assert standardised_error(fit, reference("logistic", X, y), X) <= 1e-3


def test_the_steps_are_the_optimizers_own():
    X, y = simulate("linear")
    # In whitened coordinates each step at rate 0.5 halves the distance to the optimum.
    fit = jaxreg.fit_linear(X, y, optimizer=OPTIMIZERS["sgd"], max_steps=3, check=False)
    assert (fit.status, fit.steps) == (jaxreg.Status.NOT_CONVERGED, 3)
    assert_allclose(fit.coef, reference("linear", X, y)[1:] * 7 / 8)


def test_failures_are_named():
    X, y = simulate("logistic")
    with pytest.raises(jaxreg.SeparationError, match="column 0"):
        jaxreg.fit_logistic(X, X[:, 0] > 0, optimizer=OPTIMIZERS["sgd"])
    # Weight decay moves the resting point away from the optimum.
    with pytest.raises(jaxreg.ConvergenceError, match="learning rate"):
        jaxreg.fit_logistic(X, y, optimizer=optax.adamw(0.01, weight_decay=0.1))


def test_collinear_columns():
    X, y = simulate("logistic")
    X[:, 2] = X[:, 0] - X[:, 1]
    with pytest.warns(jaxreg.CollinearityWarning):
        fit = jaxreg.fit_logistic(X, y, optimizer=OPTIMIZERS["sgd"])
    assert_allclose(fit.coef, [*reference("logistic", X[:, :2], y)[1:], 0], atol=1e-6)


def test_descend_follows_the_textbook_rule_on_any_pytree():
    def loss(params):
        return (params["a"] ** 2).sum() / 2 + params["b"][0] ** 2

    params, history = jaxreg.descend(loss, {"a": jnp.ones(2), "b": [1]}, optax.sgd(0.1), 5)
    steps = np.arange(5)
    assert_allclose(history, 0.81**steps + 0.64**steps, rtol=1e-6)
    assert_allclose([*params["a"], params["b"][0]], [0.9**5, 0.9**5, 0.8**5], rtol=1e-6)


def test_descend_returns_a_list_for_a_list():
    params, _ = jaxreg.descend(lambda p: p[0] * p[1], [1.0, 2.0], optax.sgd(0.25), 1)
    assert isinstance(params, list)
    assert params == [0.5, 1.75]


def test_descend_with_a_line_search_in_float64():
    X, y = simulate("logistic")
    params, history = jaxreg.descend(
        lambda p: jaxreg.negative_log_likelihood(p, X, y) / N,
        jaxreg.Params(np.zeros(3), 0.0),
        optax.lbfgs(),
        steps=20,
    )
    assert_allclose(params.coef, reference("logistic", X, y)[1:], atol=1e-8)
    assert history[0] == pytest.approx(np.log(2))


@pytest.mark.parametrize(
    ("optimizer", "steps", "name"),
    [(optax.adam, 1, "optimizer"), (optax.sgd(1), -1, "steps"), (optax.sgd(1), 2.5, "steps")],
)
def test_descend_refuses_bad_options(optimizer, steps, name):
    with pytest.raises(jaxreg.InputError, match=name):
        jaxreg.descend(jnp.square, 1.0, optimizer, steps)


def plain_optimizers():
    """Every one in optax that needs no more than a learning rate and a key."""
    for name, make in [*vars(optax).items(), *vars(contrib).items()]:
        if inspect.isfunction(make) and not name.startswith(("_", "scale_by")):
            parameters = inspect.signature(make).parameters
            needed = {k for k, p in parameters.items() if p.default is p.empty}
            given = {k: v for k, v in {"learning_rate": 0.05, "key": 0}.items() if k in parameters}
            is_whole = "learning_rate" in parameters or name in ("polyak_sgd", "sign_sgd")
            if is_whole and needed <= given.keys():
                yield name, make(**given)


SGD = optax.sgd(0.25)
WRAPPED = {
    "MultiSteps": optax.MultiSteps(SGD, 2),
    "MultiSteps of a line search": optax.MultiSteps(optax.lbfgs(), 2),
    "lookahead": optax.lookahead(SGD, 2, 0.5),
    "lookahead in a chain": optax.chain(optax.clip(99.0), optax.lookahead(SGD, 2, 0.5)),
    "sam": contrib.sam(SGD, optax.sgd(0.125)),
    "opaque sam in a chain": optax.chain(
        optax.clip(99.0), contrib.sam(SGD, optax.sgd(0.125), opaque_mode=True)
    ),
    "mechanize": contrib.mechanize(SGD),
    "schedule_free": contrib.schedule_free(SGD, 0.25),
    "reduce_on_plateau": optax.chain(SGD, contrib.reduce_on_plateau()),
    "apply_if_finite": optax.apply_if_finite(SGD, 3),
    "inject_hyperparams": optax.inject_hyperparams(optax.adam)(0.1),
    "backtracking": optax.chain(SGD, optax.scale_by_backtracking_linesearch(5)),
    "distance over gradients": optax.scale_by_distance_over_gradients(),
}
with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    EVERY = dict(plain_optimizers()) | WRAPPED


def bowl(x):
    return jnp.sum((x - 4) ** 2)


@pytest.mark.parametrize("name", EVERY)
def test_every_optimizer_can_take_a_step(name):
    start = jnp.ones((3, 1))  # A fit's parameters are a matrix too.
    end, history = jax.eval_shape(lambda x: jaxreg.descend(bowl, x, EVERY[name], 2), start)
    assert (end.shape, end.dtype, history.shape) == (start.shape, start.dtype, (2,))


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("MultiSteps", 2),  # One step, halfway to 4.
        ("lookahead", 1.5),  # Half of the way to 3, where two steps lead.
        ("lookahead in a chain", 1.5),
        ("sam", 2.5),  # One step from 0, with the gradient at -1.
        ("opaque sam in a chain", 3.4375),  # Two such steps.
    ],
)
def test_wrappers_take_their_own_steps(name, wanted):
    assert_allclose(jaxreg.descend(bowl, 0.0, WRAPPED[name], 2)[0], wanted, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MultiSteps", "lookahead", "sophia"])
def test_optimizers_with_needs_of_their_own_reach_the_optimum(name):
    X, y = simulate("logistic")
    # Sophia's clipped steps chatter about the optimum, unless they are short.
    fit = jaxreg.fit_logistic(X, y, optimizer=(WRAPPED | {"sophia": contrib.sophia(0.01)})[name])
    assert standardised_error(fit, reference("logistic", X, y), X) <= 1e-6


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (contrib.dpsgd(0.1, 1.0, 1.0, 0), "dpsgd"),
        (optax.masked(SGD, {"layer": True}), "cannot step these parameters"),
    ],
)
def test_optimizers_that_cannot_work_are_refused(optimizer, message):
    with pytest.raises(jaxreg.InputError, match=message):
        jaxreg.descend(bowl, jnp.zeros(2), optimizer, 1)
    with pytest.raises(jaxreg.InputError, match=message):
        jaxreg.fit_linear(*simulate("linear"), optimizer=optimizer)


def test_descend_keeps_the_slow_parameters_itself():
    both = optax.LookaheadParams.init_synced(0.0)
    with pytest.raises(jaxreg.InputError, match="LookaheadParams"):
        jaxreg.descend(lambda both: bowl(both.fast), both, WRAPPED["lookahead"], 2)


def test_a_traced_learning_rate():
    (X, y), rates = simulate("linear"), jnp.array([0.5, 0.25])

    def coef(rate):
        return jaxreg.fit_linear(X, y, optimizer=optax.sgd(rate), max_steps=1, check=False).coef

    assert_allclose(jax.lax.map(coef, rates), np.outer(rates, reference("linear", X, y)[1:]), 1e-3)
    for function in (coef, jax.jit(coef)):
        with pytest.raises(jaxreg.InputError, match=r"learning rate.*lax\.map"):
            jax.vmap(function)(rates)

    def loss(l2, rate):
        return jaxreg.fit_linear(X, y, l2=l2, optimizer=optax.sgd(rate)).loss

    for slope in (jax.grad(loss, 1), jax.grad(jax.jit(loss)), jax.jit(jax.grad(loss))):
        with pytest.raises(jaxreg.InputError, match="learning rate"):
            slope(0.1, 0.5)
    with pytest.raises(jaxreg.InputError, match="learning rate"):
        jax.jit(jax.vmap(loss, (0, None)))(jnp.zeros(2), 0.5)

    def resampled(rate):
        return jaxreg.bootstrap(jax.random.key(0), X, y, "linear", 4, optimizer=optax.sgd(rate))

    with pytest.raises(jaxreg.InputError, match="learning rate"):
        jax.jit(resampled)(0.5)


@pytest.mark.parametrize("wide", [False, True])
def test_descend_over_a_closure_with_float64_parameters(wide):
    def end(target, rate):
        loss = lambda x: jnp.sum((x - target) ** 2)  # noqa: E731
        return jaxreg.descend(loss, np.zeros(1), optax.sgd(rate), 1)[0][0]  # 2 rate target

    with jax.enable_x64(wide):
        values = jnp.array([1.0, 3.0])
        assert_allclose(jax.vmap(end, (0, None))(values, 0.5), [1, 3])
        assert_allclose(jax.vmap(end, (None, 0))(0.5, values), [1, 3])
        assert_allclose(jax.grad(end, (0, 1))(3.0, 0.25), [0.5, 6])
        assert end(0.1, 0.5) == 0.1


def test_descend_over_a_closure_with_numpy_float32_parameters():
    def end(target):
        start = np.zeros(1, np.float32)
        return jaxreg.descend(lambda x: jnp.sum((x - target) ** 2), start, optax.sgd(0.5), 1)[0][0]

    assert_allclose(jax.vmap(end)(jnp.array([1.0, 3.0])), [1, 3])
