"""Tail probabilities and quantiles against mpmath, concretely and traced, in both precisions."""

import itertools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from jaxreg import InputError, distributions
from jaxreg.distributions import functions

# Single-precision numbers, so that both precisions are asked the same questions.
T_CASES = np.float32(
    list(
        itertools.product(
            [-30, -2, -1e-3, 1e-3, 0.7, 2, 9, 37, 400, 1e15], [0.5, 1, 2.5, 30, 1e3, 1e7, np.inf]
        )
    )
)
F_CASES = np.float32(
    list(
        itertools.product(
            [1e-6, 0.3, 0.97, 1, 1.04, 3, 50, 1e4], [1, 2, 7.5, 30, 1e3], [1, 5, 200, 1e5, np.inf]
        )
    )
)


def beta_integral(a, b, x):
    """The regularised incomplete beta function, by a series whose terms are all positive."""
    total = term = mp.mpf(1)
    for k in itertools.count():
        term *= x * (a + b + k) / (a + 1 + k)
        total += term
        if term < total * mp.eps:
            return x**a * (1 - x) ** b * total / (a * mp.beta(a, b))


def exact_f_tails(x, df1, df2):
    a, b = df1 / 2, df2 / 2
    if df2 == mp.inf:
        return tuple(mp.gammainc(a, *e, regularized=True) for e in [(a * x, mp.inf), (0, a * x)])
    share = a * x / (a * x + b)
    if a * x < 2000 and share < 0.9:
        with mp.workdps(40 + int(a * x)):
            lower = beta_integral(a, b, a * x / (a * x + b))
            return 1 - lower, lower
    upper = beta_integral(b, a, b / (a * x + b))
    with mp.workdps(400):
        return upper, 1 - upper


def exact_f_logsf(*case):
    upper, lower = exact_f_tails(*(mp.mpf(float(value)) for value in case))
    return float(mp.log(upper) if upper < 0.5 else mp.log1p(-lower))


def exact_t_logsf(x, df):
    beyond = exact_f_tails(mp.mpf(float(x)) ** 2, mp.mpf(1), mp.mpf(float(df)))[0] / 2
    return float(mp.log(beyond) if x > 0 else mp.log1p(-beyond))


@pytest.fixture(scope="module")
def exact():
    with mp.workdps(40):
        return {
            "t": (T_CASES, np.array([exact_t_logsf(*case) for case in T_CASES])),
            "f": (F_CASES, np.array([exact_f_logsf(*case) for case in F_CASES])),
        }


@pytest.mark.parametrize("name", ["t", "f"])
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(("precision", "rtol"), [("float64", 1e-12), ("float32", 1e-4)])
def test_log_tail_matches_mpmath(exact, name, traced, precision, rtol):
    cases, wanted = exact[name]
    logsf = getattr(distributions, f"{name}_logsf")
    with jax.enable_x64(precision == "float64"):
        got = (jax.jit(jax.vmap(logsf)) if traced else logsf)(*cases.T.astype(precision))
    assert got.dtype == precision
    assert_allclose(np.asarray(got), wanted, rtol=rtol, atol=np.finfo(precision).eps / 100)


def test_probabilities_keep_their_digits_down_to_underflow(exact):
    for name, (cases, wanted) in exact.items():
        got = getattr(distributions, f"{name}_sf")(*cases.T.astype(float))
        assert_allclose(got, np.exp(wanted), rtol=1e-11, atol=1e-305)


def test_one_df_at_a_time_matches_mpmath(exact):
    """A table has one df, and so takes what it can from SciPy."""
    cases, wanted = exact["t"]
    got = [distributions.t_logsf(*case) for case in cases.astype(float)]
    assert_allclose(got, wanted, rtol=1e-12, atol=1e-18)


@pytest.mark.parametrize("df", [1, 2.5, 30, 1e4, 1e9, np.inf])
def test_an_ordinary_table_needs_no_quadrature(df, monkeypatch):
    t, levels = np.array([-20, -2, 0.01, 0.5, 8]), np.array([0.01, 0.5, 0.95, 1 - 1e-12])
    log_p = distributions.t_logsf(abs(t), [df]) + np.log(2)
    critical = distributions.t_isf((1 - levels) / 2, df)
    monkeypatch.delattr(functions, "log_tail")
    monkeypatch.delattr(functions, "inverse_tail")
    df = np.float64(df)
    assert_allclose(functions.two_sided_log_p(t, df), log_p, rtol=1e-11)
    assert_allclose([functions.two_sided_critical_value(x, df) for x in levels], critical, 1e-11)


def test_normal_and_chi_squared_match_scipy():
    x, df = np.array([-5, 0.1, 1, 8, 35.0]), np.array([[1], [4], [60.0]])
    assert_allclose(distributions.normal_sf(x), stats.norm.sf(x), rtol=1e-12)
    assert_allclose(distributions.normal_logsf(1e4 * x), stats.norm.logsf(1e4 * x), rtol=1e-13)
    assert_allclose(distributions.chi2_sf(20 * x, df), stats.chi2.sf(20 * x, df), rtol=1e-12)
    assert_allclose(distributions.chi2_logsf(x, df), stats.chi2.logsf(x, df), rtol=1e-12)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(("precision", "rtol"), [("float64", 1e-11), ("float32", 5e-5)])
def test_quantiles_match_scipy(traced, precision, rtol):
    def quantiles(q, df):
        d = distributions
        return d.normal_isf(q), d.t_isf(q, df), d.chi2_isf(q, df), d.f_isf(q, 3.0, df)

    q = np.array([0.999, 0.6, 0.5, 0.3, 0.025, 1e-4], precision)
    df = np.array([[1], [2.5], [30], [1e4]], precision)
    with jax.enable_x64(precision == "float64"):
        got = jax.tree.map(np.asarray, (jax.jit(quantiles) if traced else quantiles)(q, df))
    q, df = q.astype(float), df.astype(float)
    wanted = stats.norm.isf(q), stats.t.isf(q, df), stats.chi2.isf(q, df), stats.f.isf(q, 3, df)
    for ours, theirs in zip(got, wanted, strict=True):
        assert ours.dtype == precision
        assert_allclose(ours, theirs, rtol=rtol, atol=1e-15)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.floats(-300, -1e-3), st.floats(0, 6), st.floats(0, 9))
def test_quantile_inverts_the_tail(log_q, log_df1, log_df2):
    df1, df2 = 10**log_df1, 10**log_df2
    x = distributions.f_isf(np.exp(log_q), df1, df2)
    assert_allclose(distributions.f_logsf(x, df1, df2), log_q, rtol=1e-9)


@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["concrete", "traced"])
def test_edges(run):
    inf, nan = np.inf, np.nan
    x, df = np.array([-inf, 0, inf, nan, 1, 1, 1, inf]), np.array([3, 3, 3, 3, 0, -1, nan, 0])
    assert_allclose(run(distributions.t_sf)(x, df), [1, 0.5, 0] + [nan] * 5, rtol=1e-6)
    assert_array_equal(run(distributions.f_sf)(x, 2, df), [1, 1, 0] + [nan] * 5)
    q = np.array([1, 0.5, 0, nan, 0.1, 0, 0.5, 2])
    assert_array_equal(run(distributions.t_isf)(q, df), [-inf, 0, inf] + [nan] * 5)
    assert np.isnan(distributions.t_isf([-0.1, 1.1], 3)).all()


def slopes(function, precision, *grids):
    """The arguments at every point of a grid, and the function's gradient there."""
    cases = np.array(list(itertools.product(*grids)), precision).T
    with jax.enable_x64(precision == "float64"):
        gradient = jax.jit(jax.vmap(jax.grad(function, range(len(grids)))))(*cases)
    return cases.astype(float), np.array(gradient)


BOTH_PRECISIONS = pytest.mark.parametrize(
    ("precision", "rtol"), [("float64", 1e-10), ("float32", 1e-4)]
)


@pytest.mark.slow
@BOTH_PRECISIONS
def test_slopes_of_t_and_its_quantile(precision, rtol):
    points = [-np.inf, -40, -3, -0.05, -1e-30, 0, 1e-6, 0.002, 0.003, 0.09, 0.5, 12, np.inf]
    dfs = [0.5, 1, 5, 1e3, np.inf]
    (x, df), (by_x, by_df) = slopes(distributions.t_sf, precision, points, dfs)
    assert_allclose(by_x, -stats.t.pdf(x, df), rtol=rtol, atol=1e-35)
    wanted = (stats.t.sf(x, df + 1e-5) - stats.t.sf(x, df - 1e-5)) / 2e-5
    assert_allclose(by_df, wanted, rtol=1e-3, atol=1e-5)
    (q, df), (by_q, _) = slopes(distributions.t_isf, precision, [0.1, 0.4995, 0.5, 0.51], dfs)
    assert_allclose(by_q, -1 / stats.t.pdf(stats.t.isf(q, df), df), rtol=rtol)


@pytest.mark.slow
@BOTH_PRECISIONS
def test_slopes_of_chi_squared_and_f(precision, rtol):
    points = [-1, 0, 1e-9, 1, 30, np.inf]
    (x, df), (by_x, by_df) = slopes(distributions.chi2_sf, precision, points, [1, 2, 5])
    density = np.where(x < np.inf, stats.chi2.pdf(np.minimum(x, 99), df), 0)
    assert_allclose(by_x, -density, rtol=rtol)
    wanted = (stats.chi2.sf(x, df + 1e-5) - stats.chi2.sf(x, df - 1e-5)) / 2e-5
    assert_allclose(by_df, wanted, rtol=1e-3, atol=1e-5)
    (x, *dfs), (by_x, *_) = slopes(distributions.f_sf, precision, points[:-1], [2, 5], [1, 9])
    assert_allclose(by_x, -stats.f.pdf(x, *dfs), rtol=rtol)
    (q, *dfs), (by_q, *_) = slopes(distributions.f_isf, precision, [1e-3, 0.9999], [2, 5], [1, 9])
    assert_allclose(by_q, -1 / stats.f.pdf(stats.f.isf(q, *dfs), *dfs), rtol=rtol)
    _, (by_q, _) = slopes(distributions.chi2_isf, precision, [1], [1, 2, 5])
    assert_allclose(by_q, [0, -2, -np.inf], rtol=rtol)


def test_curvature_of_the_normal_tail_about_zero():
    x = np.float32([-1, -1e-3, 0, 1e-20, 0.05, 0.2])
    curvature = jax.jit(jax.vmap(jax.hessian(distributions.normal_logsf)))(x)
    hazard = stats.norm.pdf(x) / stats.norm.sf(x)
    assert_allclose(curvature, hazard * (x - hazard), rtol=1e-4)


def test_long_arrays_broadcast():
    x, df = np.linspace(-4, 4, 700), np.array([[2.0], [9.0]])
    assert_allclose(distributions.t_sf(x, df), stats.t.sf(x, df), rtol=1e-12)
    assert_allclose(distributions.t_sf(x, 3), stats.t.sf(x, 3), rtol=1e-12)


def test_answers_in_the_callers_library_and_precision():
    assert type(distributions.t_sf(2.0, 3)) is np.float64
    from_jax = distributions.t_sf(jnp.ones(2, jnp.float32), 3)
    assert isinstance(from_jax, jax.Array)
    assert from_jax.dtype == np.float32


def test_text_is_refused():
    with pytest.raises(InputError, match="df must hold real numbers"):
        distributions.t_sf(2.0, "3")
