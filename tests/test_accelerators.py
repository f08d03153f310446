"""What a GPU needs of the programs, checked by lowering them for CUDA, which needs no GPU."""

import re
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from data import K, N, P, fitter, simulate

import jaxreg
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
    "lasso": (derivatives("logistic", l1=0.01), N, P),
    "Firth with an optimizer": (derivatives("logistic", firth=True, optimizer=optax.sgd(1)), N, P),
    "batch": (resampled, N, P),
}
each_program = pytest.mark.parametrize("name", PROGRAMS)


def for_cuda(function, *shapes):
    arguments = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


@cache
def program(name):
    function, n, p = PROGRAMS[name]
    return for_cuda(function, (n, p), (n,), (n,))


def rounded_products(text):
    products = re.findall(r"stablehlo\.(?:dot|convolution).*", text)
    assert products
    return [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line]


def host_calls(text):
    return re.findall(r"callback|is_host_transfer|infeed|outfeed|@lapack", text)


@each_program
def test_every_product_asks_for_full_precision(name):
    assert not rounded_products(program(name))


@each_program
def test_no_program_calls_the_host(name):
    assert not host_calls(program(name))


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
    compiled = jax.jit(lambda *arrays: sums.gram(*arrays)).lower(Z, weights)
    exact = Z.astype(float).T @ (Z * weights[:, None].astype(float))
    np.testing.assert_allclose(compiled.compile()(Z, weights), exact, rtol=2e-5)
    assert "while" not in compiled.as_text()
