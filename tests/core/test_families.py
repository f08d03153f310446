"""The derivatives that the families and Firth's term write out, against automatic ones."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data import N, P, simulate
from numpy.testing import assert_allclose

from jaxreg.backend.programs import run_at_once
from jaxreg.maths.families import Bernoulli, Categorical, Gaussian, Poisson
from jaxreg.models.call import read_call
from jaxreg.models.program import as_problem
from jaxreg.solvers.objective import Firth, Objective
from jaxreg.solvers.standardisation import standardise_rows

pytestmark = pytest.mark.usefixtures("x64")
both_ways = pytest.mark.parametrize(
    "run",
    [run_at_once, lambda function, *arrays: jax.jit(function)(*arrays)],
    ids=["at_once", "compiled"],
)


def softmax_loss(z, y):
    return jax.nn.logsumexp(z) - z[y.astype(int)]


# One row's loss by its plain formula, which shares no rule of differentiation with the family.
FORMULAS = {
    Gaussian(): lambda z, y: (z[0] - y) ** 2 / 2,
    Bernoulli(): lambda z, y: jnp.log1p(jnp.exp(z[0])) - y * z[0],
    Poisson(): lambda z, y: jnp.exp(z[0]) - y * z[0],
    Categorical(3): softmax_loss,
    Categorical(7): softmax_loss,
}


@both_ways
@pytest.mark.parametrize("family", FORMULAS, ids=repr)
def test_gradients_and_hessians(run, family):
    rng, width = np.random.default_rng(0), family.num_logits
    z, change = rng.normal(size=(2, N, width))
    z, y = z * (np.arange(N)[:, None] % 4), 1.0 * rng.integers(0, family.num_classes or 5, N)
    formula = FORMULAS[family]
    gradient, hessian = (jax.jit(jax.vmap(d(formula)))(z, y) for d in (jax.grad, jax.hessian))
    gradient, hessian = np.asarray(gradient), np.asarray(hessian)
    basis = family.expand(np.eye(family.num_free))
    triangle = (basis @ hessian @ basis.T)[:, *np.triu_indices(family.num_free)]

    def written_out(z, y, change):
        return (
            family.gradient(z, y),
            *(x.T for x in family.gradient_and_hessians(z.T, y)),
            family.hessians(z, y),
            family.curvature(z, y),
            family.hessian_times(z.T, y, change.T).T,
        )

    diagonal, product = np.einsum("nkk->nk", hessian), np.einsum("njk,nk->nj", hessian, change)
    expected = gradient, gradient, triangle, hessian, diagonal, product
    for actual, wanted in zip(run(written_out, z, y, change), expected, strict=True):
        assert_allclose(actual, wanted, rtol=1e-10, atol=1e-14)


@both_ways
def test_the_slopes_of_the_curvature(run):
    z = np.linspace(-8, 8, 17)
    third = jax.grad(jax.grad(jax.grad(lambda z: jnp.log1p(jnp.exp(z)))))
    expected = jax.jit(jax.vmap(jax.value_and_grad(third)))(z)
    assert_allclose(run(Bernoulli().curvature_slopes, z), expected, rtol=1e-9, atol=1e-14)


@both_ways
def test_firths_term(run):
    (X, y), rng = simulate("logistic"), np.random.default_rng(1)
    weights, ridge = rng.uniform(0, 3, N), np.array([0, 0, 0.1, 0.3])
    theta, vector = rng.normal(size=(2, P + 1, 1))
    basis = np.triu(rng.uniform(0.5, 1, (P + 1, P + 1)))
    inputs, spec, _ = read_call("logistic", X, y, {"weights": weights}, firth=True)
    problem = as_problem(inputs, spec)
    centre = standardise_rows(problem)[0].centre
    centre = 0 if centre is None else centre

    def formula(theta):
        Z, w = np.column_stack([np.ones(N), X - centre]), weights / weights.sum()
        z = Z @ theta[:, 0]
        p = 1 / (1 + jnp.exp(-z))
        information = Z.T @ (Z * (w * p * (1 - p))[:, None]) + np.diag(ridge)
        loss = w @ (jnp.log1p(jnp.exp(z)) - y * z) + ridge @ theta[:, 0] ** 2 / 2
        return loss - jnp.linalg.slogdet(information * weights.sum())[1] / (2 * weights.sum())

    def written_out(problem, ridge, basis, theta, vector):
        firth = Firth(0.5 / problem.total_weight, basis, 1 + 0 * ridge)
        objective = Objective(standardise_rows(problem)[1].cached(), ridge, problem.family, firth)
        point = objective.evaluate(theta)
        return point.loss, point.gradient, objective.hessian_times(theta, vector)

    slopes = jax.jit(partial(jax.jvp, jax.value_and_grad(formula)))
    (loss, gradient), (_, product) = slopes((theta,), (vector,))
    actual = run(written_out, problem, ridge, basis, theta, vector)
    for found, wanted in zip(actual, (loss, gradient, product), strict=True):
        assert_allclose(found, wanted, rtol=1e-10)
