"""The links and losses against their plain formulas, evaluated and differentiated by mpmath."""

import itertools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxreg
from jaxreg import InputError, Params
from jaxreg.maths.families import Categorical

# Enough for a central second difference of 1 - e^-700 to keep 17 digits.
DIGITS, STEP = 420, mp.mpf(10) ** -30
# The last logit whose e^-z is a normal number is 87 in float32, and 708 in float64.
TAIL = {"float32": 80.0, "float64": 700.0}
ULPS = 8


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield np.dtype(request.param)


@pytest.fixture(params=[np.array, jnp.array], ids=["NumPy", "JAX"])
def array(request):
    return request.param


def exact_derivatives(formula, point):
    """The value, Jacobian and Hessian of a formula that maps a vector to a scalar or a vector."""
    with mp.workdps(DIGITS):
        x = np.array([mp.mpf(float(value)) for value in point])
        steps = np.eye(len(x), dtype=int) * STEP
        # Relative steps, where an absolute one would leave the domain.
        steps = steps * [abs(value) if 0 < abs(value) < 1 else 1 for value in x]

        def derivative(f):
            return lambda x: np.stack(
                [np.asarray((f(x + h) - f(x - h)) / (2 * h.sum())) for h in steps], axis=-1
            )

        orders = formula, derivative(formula), derivative(derivative(formula))
        return [np.asarray(f(x)).astype(float) for f in orders]


def assert_derivatives(function, formula, points, dtype, ulps=ULPS, inflects=False):
    """Every entry has a small relative error, in forward mode, in reverse mode and on NumPy.

    A curvature that changes sign cannot have one near its zero, where rounding the input moves it
    by more. There it is judged against the slope, which in the tails is as small as it is.
    """
    points = np.asarray(points, dtype).reshape(len(points), -1)

    def derivatives(x):
        modes = jax.jacfwd, jax.jacrev
        first = [mode(function)(x) for mode in modes]
        second = [a(b(function))(x) for a, b in itertools.product(modes, modes)]
        return [function(x)], first, second

    computed = jax.device_get(jax.jit(jax.vmap(derivatives))(points))
    computed[0].append(np.array([function(point) for point in points]))
    limits = np.finfo(dtype)
    for row, point in enumerate(points):
        exact = exact_derivatives(formula, point)
        sizes = [np.abs(derivative) for derivative in exact]
        if inflects:
            sizes[2] += np.minimum(sizes[1][..., None], sizes[1][..., None, :])
        for order, results in enumerate(computed):
            # XLA flushes numbers below the smallest normal one to 0.
            allowed = ulps * limits.eps * sizes[order] + limits.smallest_normal
            for result in results:
                assert result.dtype == dtype
                error = np.abs(np.asarray(result)[row] - exact[order])
                assert np.all(error <= allowed), f"derivative {order} at {point} is off by {error}"


def logits(dtype):
    sizes = [1e-12, 1e-4, 0.5, 1.0, 5.0, 18.0, 40.0, TAIL[dtype.name], 1e4]
    return [0.0, -0.0, *sizes, *(-size for size in sizes)]


def exact_sigmoid(z):
    return 1 / (1 + mp.exp(-z))


def exact_softmax(z):
    powers = np.array([mp.exp(value) for value in z])
    return powers / powers.sum()


def exact_log_softmax(z):
    return np.array([mp.log(p) for p in exact_softmax(z)])


@pytest.mark.parametrize(
    ("link", "formula"),
    [
        (jaxreg.sigmoid, exact_sigmoid),
        (jaxreg.log_sigmoid, lambda z: mp.log(exact_sigmoid(z))),
    ],
    ids=["sigmoid", "log_sigmoid"],
)
def test_links_from_logits(link, formula, dtype):
    scalar = lambda z: link(z[0]), lambda z: formula(z[0])
    assert_derivatives(*scalar, logits(dtype), dtype, inflects=link is jaxreg.sigmoid)


@pytest.mark.parametrize(
    ("link", "formula"),
    [(jaxreg.odds, lambda p: p / (1 - p)), (jaxreg.logit, lambda p: mp.log(p / (1 - p)))],
    ids=["odds", "logit"],
)
def test_links_from_probabilities(link, formula, dtype):
    eps = np.finfo(dtype).eps
    least = 1e-18 if dtype == np.float32 else 1e-100
    points = [least, 1e-6, 0.1, 0.25, 0.26, 0.5 - eps, 0.5, 0.5001, 0.74, 0.75, 0.999, 1 - eps / 2]
    scalar = lambda p: link(p[0]), lambda p: formula(p[0])
    assert_derivatives(*scalar, points, dtype, inflects=link is jaxreg.logit)


def class_logits(dtype):
    far = TAIL[dtype.name]
    return [
        [0, 0, 0],
        [0.5, -1, 2],
        [3, 3, -1],
        [40, 0, 1],
        [0, far, 1],
        [0, 1, -far],
        [0, 0, -40],
        [10_000, 10_001, 9_998],
        [-10_000, 0, 10_000],
    ]


@pytest.mark.parametrize(
    ("link", "formula"),
    [(jaxreg.softmax, exact_softmax), (jaxreg.log_softmax, exact_log_softmax)],
    ids=["softmax", "log_softmax"],
)
def test_links_from_class_logits(link, formula, dtype):
    assert_derivatives(link, formula, class_logits(dtype), dtype, inflects=link is jaxreg.softmax)


def test_squared_loss(dtype):
    points = [[0, 0], [5, 2], [-1e15, 1], [1e-15, 0], [1000.125, 1000]]
    assert_derivatives(
        lambda v: jaxreg.squared_loss(*v), lambda v: (v[0] - v[1]) ** 2 / 2, points, dtype
    )


@pytest.mark.parametrize("y", [0, 1, 0.25])
def test_logistic_loss(y, dtype):
    def formula(z):
        return -y * mp.log(exact_sigmoid(z[0])) - (1 - y) * mp.log(exact_sigmoid(-z[0]))

    assert_derivatives(lambda z: jaxreg.logistic_loss(z[0], y), formula, logits(dtype), dtype)


@pytest.mark.parametrize("y", [0, 1, 2])
def test_softmax_loss(y, dtype):
    assert_derivatives(
        lambda z: jaxreg.softmax_loss(z, y),
        lambda z: -exact_log_softmax(z)[y],
        class_logits(dtype),
        dtype,
    )


# With these numbers the logits are exact, and no derivative is a sum that cancels.
X = np.array([[1.0], [2.0], [-0.25]], np.float32)
BINARY, CLASSES = np.array([1, 1, 0]), np.array([2, 2, 0])


def exact_logits(theta):
    return X.astype(object) @ theta[:1] + theta[1]


def exact_likelihood(theta):
    rows = zip(exact_logits(theta), BINARY.tolist(), strict=True)
    return mp.fprod(exact_sigmoid(z) ** y * (1 - exact_sigmoid(z)) ** (1 - y) for z, y in rows)


@pytest.mark.parametrize(
    ("loss", "formula"),
    [
        (jaxreg.ols_loss, lambda theta: ((exact_logits(theta) - BINARY) ** 2).sum() / 2),
        (jaxreg.likelihood, exact_likelihood),
        (jaxreg.log_likelihood, lambda theta: mp.log(exact_likelihood(theta))),
        (jaxreg.negative_log_likelihood, lambda theta: -mp.log(exact_likelihood(theta))),
    ],
    ids=["ols", "likelihood", "log_likelihood", "negative_log_likelihood"],
)
def test_losses_of_a_data_set(loss, formula, dtype):
    far = TAIL[dtype.name] / 4
    points = [[0, 0], [0.5, -2], [far, 0], [-far, 0], [0, far], [0, -far]]
    assert_derivatives(lambda t: loss(Params(t[:1], t[1]), X, BINARY), formula, points, dtype, 32)


def test_softmax_negative_log_likelihood(dtype):
    def function(theta):
        return jaxreg.softmax_negative_log_likelihood(
            Params(theta[None, :3], theta[3:]), X, CLASSES
        )

    def formula(theta):
        z = X.astype(object) * theta[:3] + theta[3:]
        return -sum(exact_log_softmax(row)[y] for row, y in zip(z, CLASSES, strict=True))

    far = TAIL[dtype.name] / 4
    points = [[0, 0, 1, 1, 0, 0], [-far, 0, far, 0, 0, 0], [far, 0, -far, 0, 1, 0]]
    assert_derivatives(function, formula, points, dtype, 32)


def test_links_at_the_ends_of_their_domains(array, dtype):
    z, p = array([-np.inf, np.inf], dtype), array([0, 1, -0.1, 1.1, np.nan], dtype)
    equal, undefined = np.testing.assert_array_equal, [np.nan] * 3
    equal(jaxreg.sigmoid(z), [0, 1])
    equal(jaxreg.log_sigmoid(z), [-np.inf, 0])
    equal(jax.vmap(jax.grad(jaxreg.sigmoid))(z), [0, 0])
    equal(jax.vmap(jax.grad(jaxreg.log_sigmoid))(z), [1, 0])
    equal(jaxreg.odds(p), [0, np.inf, *undefined])
    equal(jaxreg.logit(p), [-np.inf, np.inf, *undefined])
    for link in (jaxreg.odds, jaxreg.logit):
        equal(jax.vmap(jax.grad(link))(p)[2:], undefined)


def test_infinite_logits_are_certainties(array, dtype):
    z, y = array([np.inf, -np.inf, np.inf, -np.inf], dtype), array([1, 0, 0, 1])
    equal = np.testing.assert_array_equal
    equal(jaxreg.logistic_loss(z, y), [0, 0, np.inf, np.inf])
    equal(jax.vmap(jax.grad(jaxreg.logistic_loss))(z, y), [0, 0, 1, -1])

    masked = array([0, -np.inf, 0], dtype)
    equal(jaxreg.softmax(masked), [0.5, 0, 0.5])
    equal(jax.grad(jaxreg.softmax_loss)(masked, 0), [-0.5, 0, 0.5])
    assert jaxreg.softmax_loss(masked, 1) == np.inf


def test_a_nan_logit_spoils_its_own_row(array):
    z, y = array([[np.nan, 0, 1], [0, 1, 2]]), array([1, 1])
    assert np.isnan(jaxreg.softmax_loss(z, y)).tolist() == [True, False]
    assert np.isnan(jaxreg.softmax(z)).tolist() == [[True] * 3, [False] * 3]
    assert np.isnan(jaxreg.logistic_loss(z[:, 0], y)).tolist() == [True, False]


def test_logistic_loss_is_differentiable_in_its_labels(dtype):
    z, y = jnp.array([-3, 0, 2], dtype), jnp.array([0, 0.5, 1], dtype)
    np.testing.assert_allclose(jax.vmap(jax.grad(jaxreg.logistic_loss, 1))(z, y), -z, rtol=1e-6)


def test_the_likelihood_underflows_where_its_logarithm_does_not(array):
    coef, X, y = (array(x, np.float32) for x in ([0], np.ones((200, 1)), np.ones(200)))
    coin = Params(coef, 0.0)
    assert jaxreg.likelihood(coin, X, y) == 0
    assert float(jaxreg.log_likelihood(coin, X, y)) == pytest.approx(-200 * np.log(2), rel=1e-5)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(z=st.floats(-700, 700), y=st.booleans())
def test_two_class_softmax_is_the_sigmoid(z, y):
    z, pair = np.float64(z), np.array([0, z])
    assert jaxreg.softmax(pair)[1] == pytest.approx(jaxreg.sigmoid(z), rel=1e-14, abs=0)
    binary = jaxreg.logistic_loss(z, y)
    assert jaxreg.softmax_loss(pair, y) == pytest.approx(binary, rel=1e-14, abs=0)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(p=st.floats(1e-300, 1))
def test_sigmoid_undoes_logit(p):
    assert jaxreg.sigmoid(jaxreg.logit(np.float64(p))) == pytest.approx(p, rel=1e-12, abs=0)


LINE = Params(jnp.array([0.5]), jnp.array(-1.0))
PLANES = Params(jnp.array([[0.5, 0.0, -1.0]]), jnp.array([0.0, 1.0, 2.0]))
DATA_SET_LOSSES = [
    (jaxreg.ols_loss, LINE),
    (jaxreg.likelihood, LINE),
    (jaxreg.log_likelihood, LINE),
    (jaxreg.negative_log_likelihood, LINE),
    (jaxreg.softmax_negative_log_likelihood, PLANES),
]
LINKS = [
    jaxreg.sigmoid,
    jaxreg.log_sigmoid,
    jaxreg.odds,
    jaxreg.logit,
    jaxreg.softmax,
    jaxreg.log_softmax,
]


@pytest.mark.parametrize(("loss", "params"), DATA_SET_LOSSES[1:])
@pytest.mark.parametrize("label", [-1, 3, np.nan, np.inf])
def test_a_bad_label_spoils_the_value_and_the_gradient(loss, params, label):
    value, gradient = jax.value_and_grad(loss)(params, X, jnp.array([0, label, 1], float))
    assert np.isnan(value)
    assert np.isnan(gradient.coef).any()
    assert np.isnan(loss(jax.device_get(params), X, np.array([0, label, 1], np.float32)))


def test_a_fraction_is_no_class(array):
    y = array([0, 0.5, 1])
    assert np.isnan(jaxreg.softmax_loss(array(np.zeros((3, 3))), y)).tolist() == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize(("loss", "params"), DATA_SET_LOSSES)
@pytest.mark.parametrize("kind", [bool, np.uint8, np.int64, np.float16, np.float32])
def test_labels_of_any_type_agree(array, loss, params, kind):
    params = jax.tree.map(array, params)
    value = loss(params, X, BINARY.astype(kind))
    assert value.dtype == np.float32
    assert value == loss(params, X, BINARY.tolist())


@pytest.mark.parametrize(("loss", "params"), DATA_SET_LOSSES)
@pytest.mark.parametrize("shape", [(), (1,), (2,), (3, 1), (3, 4)])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["concrete", "jit"])
def test_labels_are_never_broadcast(array, loss, params, shape, transform):
    with pytest.raises(InputError, match="y has shape"):
        transform(loss)(jax.tree.map(array, params), X, np.zeros(shape, np.float32))


@pytest.mark.parametrize(
    ("coef", "intercept", "message"),
    [
        ((2,), (), "one column per row of coef"),
        ((), (), "one column per row of coef"),
        ((1, 3, 3), (), "one column per row of coef"),
        ((1,), (3,), "intercept has shape"),
        ((1, 3), (3, 1), "intercept has shape"),
    ],
)
def test_mismatched_parameters_are_refused(coef, intercept, message):
    with pytest.raises(InputError, match=message):
        jaxreg.linear_predictor(Params(jnp.zeros(coef), jnp.zeros(intercept)), X)


@pytest.mark.parametrize(
    "call",
    [
        lambda: jaxreg.softmax(1.0),
        lambda: jaxreg.log_softmax(jnp.zeros((3, 0))),
        lambda: jaxreg.softmax_loss(1.0, 0),
        lambda: jaxreg.softmax_negative_log_likelihood(LINE, X, 1),
        lambda: jaxreg.softmax_negative_log_likelihood(LINE, X, CLASSES),
    ],
)
def test_softmax_needs_an_axis_of_classes(call):
    with pytest.raises(InputError, match="class"):
        call()


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("kind", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_narrow_input_gives_float32(array, link, kind, dtype):
    assert link(array([0.25, 0.5], kind)).dtype == np.float32


@pytest.mark.parametrize("link", LINKS)
def test_numpy_float64_is_not_rounded_with_x64_off(link):
    values = np.array([0.1, 0.7 + 1e-12])
    result = link(values)
    assert not jax.enable_x64.value
    assert isinstance(result, np.ndarray)
    with jax.enable_x64(True):
        # The two libraries round their logarithms differently, in the last two digits.
        np.testing.assert_allclose(result, link(jnp.asarray(values)), rtol=1e-14, strict=True)
    np.testing.assert_array_equal(link(values.tolist()), result, strict=True)
    assert jax.jit(link)(values).dtype == np.float32


@pytest.mark.parametrize("kind", [np.float64, np.int64])
def test_features_that_float32_cannot_hold_are_not_rounded(array, kind):
    X, line = np.array([[2**24 + 1]], kind), jax.tree.map(array, LINE)
    assert jaxreg.linear_predictor(line, X).tolist() == [2**23 - 0.5]
    assert jaxreg.ols_loss(params=line, X=X, y=np.array([2**23])) == 0.125


def test_half_precision_is_accumulated_in_float32(array):
    X, y, *params = (array(x, np.float16) for x in (np.ones((4097, 1)), np.zeros(4097), [1], 0))
    assert jaxreg.ols_loss(Params(*params), X, y) == 2048.5


@pytest.mark.parametrize(("loss", "params"), DATA_SET_LOSSES)
def test_float32_stays_float32_with_x64_on(array, loss, params):
    params = jax.tree.map(array, params)
    with jax.enable_x64(True):
        assert loss(params, X, BINARY).dtype == np.float32
        assert loss(params._replace(intercept=0.0), X, BINARY).dtype == np.float32


@pytest.mark.parametrize(("loss", "params"), DATA_SET_LOSSES)
def test_vmap_over_rows_adds_up_to_the_whole(loss, params):
    rows = jax.jit(jax.vmap(loss, (None, 0, 0)))(params, X, BINARY)
    whole = rows.prod() if loss is jaxreg.likelihood else rows.sum()
    np.testing.assert_allclose(whole, loss(params, X, BINARY), rtol=1e-6)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("classes", [3, 7])
def test_the_softmax_family_keeps_its_digits_in_the_tails(array, classes):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(classes, 40)) * np.repeat([0, 1, 30, 100], 10)
    y, direction = rng.integers(0, classes, 40), rng.normal(size=z.shape)
    y[::2] = z.argmax(0)[::2]

    def exact(z, y, direction):
        powers = [mp.exp(mp.mpf(value)) for value in z]
        p = [power / sum(powers) for power in powers]
        mean = mp.fdot(p, direction.tolist())
        slopes = [share - (k == y) for k, share in enumerate(p)]
        bends = [share * (float(d) - mean) for share, d in zip(p, direction, strict=True)]
        return [float(value) for value in [-mp.log(p[y]), *slopes, *bends]]

    with mp.workdps(400):
        expected = np.array(list(map(exact, z.T, y.tolist(), direction.T, strict=False))).T
    family, (z, y, direction) = Categorical(classes), (array(x, float) for x in (z, y, direction))
    loss, gradient = family.loss_and_gradient(z, y)
    bend = family.hessian_times(z, y, direction)
    np.testing.assert_allclose(np.vstack([loss, gradient]), expected[:-classes], rtol=1e-12)
    # Each row's curvature is exact beside its own largest entry, however small that is.
    size = np.abs(expected[-classes:]).max(0)
    np.testing.assert_allclose(bend / size, expected[-classes:] / size, atol=1e-12)
    if array is jnp.array:
        _, (_, bend) = jax.jvp(lambda z: family.loss_and_gradient(z, y), (z,), (direction,))
        np.testing.assert_allclose(bend / size, expected[-classes:] / size, atol=1e-12)
