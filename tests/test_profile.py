"""Profile likelihood, held to SciPy's minimisation of likelihoods that are written out here."""

import jax
import numpy as np
import pytest
from scipy import optimize, sparse, special, stats
from ways import both_ways_with

import jaxreg
from jaxreg import families
from jaxreg.inference.result import stacked
from jaxreg.solvers import restricted

RNG = np.random.default_rng(3)
X = RNG.normal(size=(40, 2))
WEIGHTS, OFFSET = RNG.integers(0, 3, 40).astype(float), RNG.normal(size=40) / 3
SIGNAL = X @ [1.2, 0.0]
BINARY = (SIGNAL + RNG.logistic(size=40) > 0).astype(float)
COUNTS = RNG.poisson(np.exp(SIGNAL / 2)).astype(float)
CLASSES = np.digitize(SIGNAL + RNG.logistic(size=40), [-0.8, 0.8])
DESIGN = np.column_stack([np.ones(40), X])
ALTERNATIVES = RNG.normal(size=(40, 3, 2)) + np.eye(3)[CLASSES][:, :, None]
AVAILABLE = (RNG.random((40, 3)) < 0.8) | np.eye(3, dtype=bool)[CLASSES]
FIELDS = ("statistic", "p_value", "conf_low", "conf_high")


def bernoulli(cdf, y=BINARY):
    def loglik(theta):
        p = cdf(DESIGN @ theta + OFFSET)
        return WEIGHTS @ stats.bernoulli.logpmf(y, np.clip(p, 1e-300, 1 - 1e-16))

    return loglik


def firth(theta):
    p = special.expit(DESIGN @ theta + OFFSET)
    information = DESIGN.T * (WEIGHTS * p * (1 - p)) @ DESIGN
    return bernoulli(special.expit, SIGNAL > 0)(theta) + np.linalg.slogdet(information)[1] / 2


def poisson(theta):
    z = DESIGN @ theta + OFFSET
    return WEIGHTS @ (COUNTS * z - np.exp(z))


def softmax(theta):
    z = np.column_stack([np.zeros(40), DESIGN @ theta.reshape(2, 3).T])
    return WEIGHTS @ special.log_softmax(z, axis=1)[np.arange(40), CLASSES]


def glm(family):
    return lambda *data, **options: jaxreg.fit_glm(*data, family, **options)


def fit_firth(*data, **options):
    return jaxreg.fit_logistic(*data, firth=True, **options)


def ordinal(theta):
    below = special.expit(np.r_[-np.inf, theta[:2], np.inf] - (X @ theta[2:] + OFFSET)[:, None])
    return WEIGHTS @ np.log(np.maximum(np.diff(below)[np.arange(40), CLASSES], 1e-300))


def conditional(theta):
    z = np.where(AVAILABLE, ALTERNATIVES @ theta, -np.inf)
    return special.log_softmax(z, axis=1)[np.arange(40), CLASSES].sum()


CASES = {
    "logit": (jaxreg.fit_logistic, BINARY, bernoulli(special.expit)),
    "probit": (glm(families.Binomial("probit")), BINARY, bernoulli(special.ndtr)),
    "cloglog": (glm(families.Binomial("cloglog")), BINARY, bernoulli(stats.gumbel_l.cdf)),
    "poisson": (glm(families.Poisson()), COUNTS, poisson),
    "firth": (fit_firth, (SIGNAL > 0).astype(float), firth),
    "softmax": (jaxreg.fit_multiclass, CLASSES, softmax),
    "ordinal": (jaxreg.fit_ordinal, CLASSES, ordinal),
}


def profiled(name, X=X, **options):
    fitter, y, _ = CASES[name]
    data = {"weights": WEIGHTS, "offset": None if name == "softmax" else OFFSET.astype(X.dtype)}
    return jaxreg.profile_likelihood(fitter(X, y, **data), X, y, **data, **options)


def table(inference):
    return np.array([stacked(getattr(inference, name)) for name in FIELDS])


@pytest.mark.parametrize("name", CASES)
def test_each_end_and_statistic_is_a_refit(name):
    found, loglik = profiled(name, level=0.9), CASES[name][2]
    theta, (statistic, p_value, low, high) = (
        stacked(found.estimate).ravel(),
        table(found).reshape(4, -1),
    )

    def ratio(j, value):
        # Under separation, Firth's likelihood can have a second summit further out.
        starts = np.outer([1, 2] if name == "firth" else [1], np.delete(theta, j))
        ends = [optimize.minimize(lambda t: -loglik(np.insert(t, j, value)), t) for t in starts]
        return 2 * (loglik(theta) + min(end.fun for end in ends))

    for j in (0, 1, len(theta) - 1):
        assert low[j] < theta[j] < high[j]
        wanted = [stats.chi2.isf(0.1, 1)] * 2 + [statistic[j] ** 2]
        np.testing.assert_allclose([ratio(j, v) for v in (low[j], high[j], 0)], wanted, atol=1e-5)
    np.testing.assert_array_equal(np.sign(statistic), np.sign(theta))
    np.testing.assert_allclose(p_value, stats.chi2.sf(statistic**2, 1), rtol=1e-10)


@both_ways_with("name dtype", [("firth", np.float32), ("softmax", np.float64)])
def test_both_precisions_both_ways(way, name, dtype):
    found = profiled(name, way(X.astype(dtype)))
    assert all(getattr(found, field).coef.dtype == dtype for field in FIELDS)
    tol = 2e-3 if dtype == np.float32 else 1e-7
    np.testing.assert_allclose(table(jax.device_get(found)), table(profiled(name)), tol, tol)


@pytest.mark.slow
def test_a_traced_batch_leaves_nan_in_its_failed_member():
    def interval(y, level):
        fit = jaxreg.fit_logistic(X, y, weights=WEIGHTS, offset=OFFSET)
        return jaxreg.profile_likelihood(fit, X, y, WEIGHTS, OFFSET, level=level).conf_high.coef

    with jax.enable_x64(True):
        found = jax.jit(jax.vmap(interval, (0, None)))(np.array([BINARY, SIGNAL > 0]), 0.9)
        with pytest.raises(jaxreg.InputError, match="no derivative"):
            jax.eval_shape(jax.jacfwd(interval), BINARY, 0.9)
    np.testing.assert_allclose(found[0], profiled("logit", level=0.9).conf_high.coef, 1e-6)
    assert np.isnan(np.asarray(found)[1]).all()


def test_separate_fits_have_their_own_likelihoods():
    for scheme, rows in ("one_vs_rest", CLASSES >= 0), ("baseline", CLASSES != 1):
        fit = jaxreg.fit_multiclass(X, CLASSES, scheme=scheme)
        found = jaxreg.profile_likelihood(fit, X, CLASSES)
        own = X[rows], CLASSES[rows] == 2
        wanted = jaxreg.profile_likelihood(jaxreg.fit_logistic(*own), *own)
        np.testing.assert_allclose(table(found)[:, -1], table(wanted)[:, 0], 1e-5)


@pytest.mark.parametrize("name", ["logit", "firth", "softmax"])
def test_units_origins_aliases_and_idle_rows_change_nothing(name):
    odd = np.column_stack([X[:, 0] * 1e-6, X[:, 0], X[:, 1] + 1e6])
    odd[WEIGHTS == 0] = np.nan
    with pytest.warns(jaxreg.CollinearityWarning):
        found = table(profiled(name, odd))
    wanted = table(profiled(name))
    assert np.isnan(found[..., 2]).all()
    found[2:, :, 1] *= 1e-6
    np.testing.assert_allclose(found[..., [1, 3]], wanted[..., 1:], 1e-5)


def test_choices_among_the_available():
    fit = jaxreg.fit_conditional(ALTERNATIVES, CLASSES, available=AVAILABLE)
    found = jaxreg.profile_likelihood(fit, ALTERNATIVES, CLASSES, available=AVAILABLE)
    for end in found.conf_low.coef[0], found.conf_high.coef[0]:
        least = optimize.minimize_scalar(lambda b, end=end: -conditional([end, b])).fun
        assert 2 * (conditional(fit.coef) + least) == pytest.approx(stats.chi2.isf(0.05, 1), 1e-6)


def test_sparse_rows():
    np.testing.assert_allclose(
        table(profiled("firth", sparse.csr_array(X))), table(profiled("firth")), 1e-5
    )


def test_a_value_of_0_that_lies_far_away():
    x, counts = np.array([[0.0], [1.0]]), np.array([3.0, 5e6])
    fit = jaxreg.fit_glm(x, counts, families.Poisson())
    found = jaxreg.profile_likelihood(fit, x, counts).statistic.coef[0]
    assert found**2 == pytest.approx(2 * counts @ np.log(counts / counts.mean()), 1e-8)


def test_least_squares_keeps_its_exact_intervals():
    fit = jaxreg.fit_linear(X, COUNTS)
    found = jaxreg.profile_likelihood(fit, X, COUNTS)
    np.testing.assert_array_equal(table(found), table(jaxreg.infer(fit, X, COUNTS)))


def test_refusals(monkeypatch):
    with pytest.raises(jaxreg.InputError, match="penalised"):
        jaxreg.profile_likelihood(jaxreg.fit_logistic(X, BINARY, l2=0.1), X, BINARY)
    with pytest.raises(jaxreg.InputError, match="not the data"):
        jaxreg.profile_likelihood(jaxreg.fit_logistic(X, BINARY), X, 1 - BINARY)
    monkeypatch.setattr(restricted, "_MAX_PLANES", 1)
    with pytest.raises(jaxreg.ConvergenceError, match="could not be profiled"):
        profiled("firth")
    assert np.isnan(profiled("firth", check=False).conf_high.coef[0])
