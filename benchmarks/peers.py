"""The other libraries' solvers, each set to minimise jaxreg's objective.

Each maps a tolerance to the coefficients and the intercept. The data are put beforehand in the
library's fastest form, which is column-major for glum and statsmodels.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from statsmodels.discrete.discrete_model import Logit
from statsmodels.regression.linear_model import OLS

from benchmarks.contest import Peer, Solve
from benchmarks.problem import Problem

MAX_STEPS = 2000


def sklearn_logistic(solver: str) -> Peer:
    return Peer(f"scikit-learn {solver}", partial(_sklearn_logistic, solver))


def sklearn_linear(solver: str) -> Peer:
    """``Ridge`` with this solver or, for "lstsq", ``LinearRegression``."""
    iterative = solver not in ("cholesky", "lstsq")
    return Peer(f"scikit-learn {solver}", partial(_sklearn_linear, solver), iterative)


def glum(solver: str) -> Peer:
    return Peer(f"glum {solver}", partial(_glum, solver), solver != "closed-form")


def statsmodels(method: str) -> Peer:
    """Unpenalised fits, without the rank check and the standard errors where they are optional."""
    return Peer(f"statsmodels {method}", partial(_statsmodels, method), method != "qr")


def optax_lbfgs() -> Peer:
    """The loop that a JAX user would write, under ``jit``. A batch goes through ``vmap``."""
    return Peer("optax L-BFGS", _optax, threads=["all threads"], compiles=True)


def looped(peer: Peer) -> Peer:
    """A Python loop of binary fits: one per class for one-vs-rest, or one per batch member."""
    return replace(peer, name=f"{peer.name}, looped", prepare=partial(_looped, peer))


def _sklearn_logistic(solver: str, problem: Problem) -> Solve:
    alpha = problem.l2 * problem.rows

    def solve(tol: float) -> tuple[Any, Any]:
        model = LogisticRegression(alpha=alpha, solver=solver, tol=tol, max_iter=MAX_STEPS)
        model.fit(problem.X, problem.y)
        return model.coef_.T, model.intercept_

    return solve


def _sklearn_linear(solver: str, problem: Problem) -> Solve:
    def solve(tol: float) -> tuple[Any, Any]:
        ridge = Ridge(problem.l2 * problem.rows, solver=solver, tol=tol)
        model = (LinearRegression() if solver == "lstsq" else ridge).fit(problem.X, problem.y)
        return model.coef_, model.intercept_

    return solve


def _glum(solver: str, problem: Problem) -> Solve:
    from glum import GeneralizedLinearRegressor

    family = "normal" if problem.model == "linear" else "binomial"
    X = np.asfortranarray(problem.X)

    def solve(tol: float) -> tuple[Any, Any]:
        model = GeneralizedLinearRegressor(
            family=family,
            alpha=problem.l2,
            l1_ratio=0,
            solver=solver,
            gradient_tol=tol,
            max_iter=MAX_STEPS,
        ).fit(X, problem.y)
        return model.coef_, model.intercept_

    return solve


def _statsmodels(method: str, problem: Problem) -> Solve:

    X = np.asfortranarray(np.column_stack([problem.X, np.ones(problem.rows)]))

    def solve(tol: float) -> tuple[Any, Any]:
        if problem.model == "linear":
            result = OLS(problem.y, X, hasconst=True).fit(method=method)
        else:
            stop = {"tol": tol} if method == "newton" else {"pgtol": tol, "factr": 1}
            result = Logit(problem.y, X, hasconst=True, check_rank=False).fit(
                method=method, maxiter=MAX_STEPS, disp=False, skip_hessian=True, **stop
            )
        return result.params[:-1], result.params[-1]

    return solve


def _optax(problem: Problem) -> Solve:
    def fit(X: Array, y: Array, tol: Array) -> Any:
        def objective(params: tuple[Array, Array]) -> Array:
            coef, intercept = params
            loss = _OPTAX_LOSSES[problem.model](X @ coef + intercept, y)
            return jnp.mean(loss) + problem.l2 / 2 * jnp.sum(coef**2)

        shape = (problem.columns,) if problem.model == "softmax" else ()
        return _lbfgs(objective, (jnp.zeros((X.shape[1], *shape)), jnp.zeros(shape)), tol)

    def each_class(X: Array, y: Array, tol: Array) -> Any:
        # In turn: under vmap every class would wait for the longest line search.
        coef, intercept = jax.lax.map(lambda k: fit(X, 1.0 * (y == k), tol), classes)
        return coef.T, intercept

    X, y, classes = jnp.asarray(problem.X), jnp.asarray(problem.y), jnp.arange(problem.columns)
    if problem.model == "one_vs_rest":
        batched = each_class
    else:
        batched = jax.vmap(fit, (0, 0, None)) if X.ndim == 3 else fit
    return partial(jax.jit(batched), *jax.block_until_ready((X, y)))


_OPTAX_LOSSES = {
    "linear": optax.l2_loss,
    "logistic": optax.sigmoid_binary_cross_entropy,
    "one_vs_rest": optax.sigmoid_binary_cross_entropy,
    "softmax": optax.softmax_cross_entropy_with_integer_labels,
}


def _lbfgs(objective: Callable[[Any], Array], params: Any, tol: Array) -> Any:
    optimizer = optax.lbfgs()
    value_and_grad = optax.value_and_grad_from_state(objective)

    def step(carry: Any) -> Any:
        params, state = carry
        value, grad = value_and_grad(params, state=state)
        updates, state = optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=objective
        )
        return optax.apply_updates(params, updates), state

    def unfinished(carry: Any) -> Any:
        count, grad = optax.tree.get(carry[1], "count"), optax.tree.get(carry[1], "grad")
        return (count == 0) | ((count < MAX_STEPS) & (optax.tree.norm(grad) > tol))

    return jax.lax.while_loop(unfinished, step, (params, optimizer.init(params)))[0]


def _looped(peer: Peer, problem: Problem) -> Solve:
    if problem.model == "one_vs_rest":
        axis, data = -1, [(problem.X, y.copy()) for y in problem.targets.T]
    else:
        axis, data = 0, list(zip(problem.X, problem.y, strict=True))
    solvers = [peer.prepare(Problem("logistic", X, y, problem.l2)) for X, y in data]

    def solve(tol: float) -> tuple[Any, Any]:
        coefs, intercepts = zip(*(solver(tol) for solver in solvers), strict=True)
        return np.stack(coefs, axis), np.stack(intercepts, axis)

    return solve
