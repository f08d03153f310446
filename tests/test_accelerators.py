"""What a GPU needs of the programs, checked by lowering them for CUDA, which needs no GPU."""

import contextlib
import inspect
import re
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from data import K, N, P, fit_without_fallback, fitter, reference, simulate, standardised_error
from ways import compiled, slow

import jaxreg
from jaxreg.backend.programs import forget_programs
from jaxreg.design import sums
from jaxreg.design.dense import Dense


def fit_and_analyse(model, cov):
    def compute(X, y, weights):
        fit = fitter(model)(X, y, weights=weights)
        clusters = weights if cov == "cluster" else None
        inference = jaxreg.infer(fit, X, y, weights, cov=cov, clusters=clusters)
        return fit, inference, jaxreg.predict(fit, X), jaxreg.influence(fit, X, y, weights)

    return compute


def derivatives(model, **options):
    def total(X, y, weights):
        return (fitter(model)(X, y, weights=weights, **options).coef ** 2).sum()

    return jax.grad(total, (0, 2))


def resampled(X, y, weights):
    return jax.vmap(lambda w: jaxreg.fit_logistic(X, y, weights=w))(jnp.stack([weights] * 8))


PROGRAMS = {
    "least squares": (fit_and_analyse("linear", "cluster"), N, P),
    "softmax": (fit_and_analyse("softmax", "HC3"), N, P),
    "large logistic": (derivatives("logistic"), 1_000_000, 10),
    "wide softmax": (derivatives("softmax", l2=0.1), 10_000, 100),
    "more columns than rows": (derivatives("logistic", l2=0.1), 100, 5000),
    "small logistic": (lambda X, y, w: jaxreg.fit_logistic(X, y, weights=w), N, P),
    "lasso": (derivatives("logistic", l1=0.01), N, P),
    "Firth with an optimizer": (derivatives("logistic", firth=True, optimizer=optax.sgd(1)), N, P),
    "batch": (resampled, N, P),
}


@contextlib.contextmanager
def as_if_on_a_gpu():
    """A set that gains each file and line at which jaxreg asks, and is told, that it is on one."""
    asked = set()

    def default_backend():
        caller = inspect.currentframe().f_back.f_back
        asked.add((Path(caller.f_code.co_filename), caller.f_lineno))
        return "gpu"

    # A trace that is kept has the branches of its own platform.
    forget_programs()
    try:
        with mock.patch.object(jax, "default_backend", default_backend):
            yield asked
    finally:
        forget_programs()


def for_cuda(function, *shapes):
    arguments = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def rounded_products(text):
    products = re.findall(r"stablehlo\.(?:dot|convolution).*", text)
    assert products
    return [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line]


def host_calls(text):
    return re.findall(r"callback|is_host_transfer|infeed|outfeed|@lapack", text)


# One test, as the programs are dear to trace and each of several workers would trace them all.
@pytest.mark.slow
def test_the_accelerators_branches_ask_for_full_precision_and_never_call_the_host():
    with as_if_on_a_gpu() as asked:
        for name, (function, n, p) in PROGRAMS.items():
            text = for_cuda(function, (n, p), (n,), (n,))
            assert not rounded_products(text), name
            assert not host_calls(text), name
    package = Path(jaxreg.__file__).parent
    branches = {
        (path, number)
        for folder in ("backend", "design", "solvers", "models", "inference")
        for path in (package / folder).rglob("*.py")
        for number, line in enumerate(path.read_text("utf-8").splitlines(), 1)
        if re.search(r"(?<!def )is_accelerator\(\)", line)
    }
    assert branches
    assert branches - asked == set()


@pytest.mark.parametrize(
    ("model", "n", "p"),
    slow(("logistic", 60_000, 12), ("softmax", 150, 200)),
)
def test_the_accelerators_branches_give_the_right_fit(model, n, p):
    X, y = (a.astype(np.float32) for a in simulate(model, n=n, p=p))
    with as_if_on_a_gpu() as asked:
        fit = fit_without_fallback(model, compiled(X), y, l2=0.1)
    assert asked
    assert fit.status == jaxreg.Status.OK
    assert standardised_error(fit, reference(model, X, y, l2=0.1), X) <= 1e-3


def test_both_faults_are_seen_where_they_exist():
    assert rounded_products(for_cuda(lambda X: X.T @ X, (N, P)))
    on_host = jax.jit(lambda X: jax.pure_callback(np.sort, jax.typeof(X), X))
    assert host_calls(on_host.lower(np.ones((N, K), np.float32)).as_text())


def test_blocks_suit_the_platform(monkeypatch):
    X = jax.ShapeDtypeStruct((10_000_000, 50), np.float32)
    rows = Dense(X, None, None, None, None, None, None, intercept=True)

    def megabytes_per_block(platform):
        monkeypatch.setattr(jax, "default_backend", lambda: platform)
        return 4e-6 * X.size / rows.num_blocks

    assert 1 < megabytes_per_block("cpu") < 4
    assert 100 < megabytes_per_block("gpu") < 200


def test_an_accelerator_sums_a_gram_matrix_in_runs_without_a_loop(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    Z = (simulate("linear", n=300_001)[0] > 0).astype(np.float32) * np.float32(0.1)
    weights = np.full(len(Z), 1 / len(Z), np.float32)
    lowered = jax.jit(lambda *arrays: sums.gram(*arrays)).lower(Z, weights)
    exact = Z.astype(float).T @ (Z * weights[:, None].astype(float))
    np.testing.assert_allclose(lowered.compile()(Z, weights), exact, rtol=2e-5)
    assert "while" not in lowered.as_text()
