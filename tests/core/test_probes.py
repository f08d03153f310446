"""Linear probes in float32: features of low rank, or that nearly separate the classes."""

from fractions import Fraction

import jax
import numpy as np
import pytest
from data import fit_without_fallback, fitter, reference, standardised_error
from ways import both_ways, both_ways_with

import jaxreg
from jaxreg import Status
from jaxreg.design.sums import accurate_product


def low_rank(model, shape=(300, 24), rank=8, shift=0):
    rng = np.random.default_rng(0)
    hidden = rng.normal(size=(shape[0], rank))
    X = (3 * hidden @ rng.normal(size=(rank, shape[1])) + shift).astype(np.float32)
    classes = 3 if model == "softmax" else 2
    y = (hidden[:, :classes] + rng.gumbel(size=(len(X), classes))).argmax(1)
    return X, y.astype(np.float32)


def optimum(model, X, y, **options):
    """In the basis of the principal directions, where the reference's Newton steps settle."""
    centre = X.mean(0, dtype=float)
    basis = np.linalg.svd(X - centre, full_matrices=False)[2].T
    theta = reference(model, (X - centre) @ basis, y, **options)
    return np.concatenate([theta[:1], basis @ theta[1:]])


@both_ways
def test_the_accurate_product_keeps_what_cancels(way):
    rng = np.random.default_rng(0)
    Z = (rng.normal(size=(500, 3)) * [1e-9, 1, 1e9]).astype(np.float32)
    values = rng.normal(size=(500, 2)) * np.exp(rng.normal(size=(500, 1)))
    values = (values - Z @ np.linalg.lstsq(Z.astype(float), values, 0)[0]).astype(np.float32)
    product = accurate_product if isinstance(way(Z), np.ndarray) else jax.jit(accurate_product)
    high, low = (np.asarray(part, float) for part in product(Z, values))
    as_fractions = np.vectorize(lambda x: Fraction(float(x)), otypes=[object])
    exact = (as_fractions(Z).T @ as_fractions(values)).astype(float)
    size = np.sqrt(Z.T.astype(float) ** 2 @ values**2)
    assert (abs(high + low - exact) / size).max() < 1e-11 < (abs(Z.T @ values - exact) / size).max()


@both_ways_with("model", ["logistic", "softmax", "linear"], quick=["logistic"])
def test_low_rank_features_converge_under_a_weak_ridge(way, model):
    for shift in (0, 40):
        X, y = low_rank(model, shift=shift)
        weights = np.arange(len(X), dtype=np.float32) % 3
        for l2 in (1e-2, 1e-4, 1e-6):
            fit = fitter(model)(way(X), y, l2=l2, weights=weights)
            assert fit.coef.dtype == np.float32
            assert standardised_error(fit, optimum(model, X, y, l2=l2, weights=weights), X) <= 1e-3


@pytest.mark.parametrize("shape", [(60, 140), (40_000, 24)])
def test_so_do_more_columns_than_rows_and_many_blocks_of_rows(shape):
    X, y = low_rank("logistic", shape)
    fit = jaxreg.fit_logistic(X, y, l2=1e-6)
    assert standardised_error(fit, optimum("logistic", X, y, l2=1e-6), X) <= 1e-3


@pytest.mark.slow
def test_and_their_gradients_under_vmap():
    X, y = low_rank("logistic")

    def first_logit(shift, l2):
        fit = jaxreg.fit_logistic(X, y, l2=l2, offset=shift * y)
        return jaxreg.linear_predictor(fit.params, X[:1])[0]

    def exactly(shift, l2):
        theta = optimum("logistic", X, y, l2=l2, offset=shift * y.astype(float))
        return theta[0] + (X[0] - X.mean(0, dtype=float)) @ theta[1:]

    penalties = np.array([1e-2, 1e-6])
    slopes = jax.jit(jax.vmap(jax.grad(first_logit)))(np.zeros(2), penalties)
    expected = [(exactly(1e-3, l2) - exactly(-1e-3, l2)) / 2e-3 for l2 in penalties]
    np.testing.assert_allclose(slopes, expected, rtol=1e-2)


@both_ways_with("", [()])
def test_the_fast_method_steers_through_an_ill_conditioned_start(way):
    """Activations far from zero make the null model's Hessian singular in float32."""
    rng = np.random.default_rng(0)
    y = np.arange(600) % 3
    inputs = 2 * np.eye(3, 6)[y] + 0.3 * rng.normal(size=(600, 6))
    X = np.maximum(inputs @ rng.normal(size=(6, 100)) + 2, 0).astype(np.float32)
    fit = fit_without_fallback("softmax", way(X), y, l2=1e-5)
    assert fit.status == Status.OK
    assert standardised_error(fit, optimum("softmax", X, y, l2=1e-5), X) <= 1e-3


def test_a_known_ridge_leaves_out_the_search_for_aliasing_and_separation():
    X, y = low_rank("logistic")
    known = jax.jit(lambda X: jaxreg.fit_logistic(X, y, l2=0.1).coef).lower(X)
    traced = jax.jit(lambda X, l2: jaxreg.fit_logistic(X, y, l2=l2).coef).lower(X, 0.1)
    assert known.as_text().count("stablehlo.while") < traced.as_text().count("stablehlo.while")
