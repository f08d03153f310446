"""Solving for a sequence of penalties, each from the solution before it.

A path is a problem whose `l1` and `l2` have a leading axis. Its solution gains that axis.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxreg.design.batching import in_chunks, retry
from jaxreg.errors import Status
from jaxreg.solvers.careful import careful
from jaxreg.solvers.implicit import differentiable, tangents_at_optimum
from jaxreg.solvers.lasso.route import Lasso, Warm, working_set_size
from jaxreg.solvers.problem import Problem, Solution
from jaxreg.solvers.quick import certify, quick, set_out
from jaxreg.solvers.solve import solve_quickly

Penalties = dict[str, Any]

_CHUNK_ELEMENTS = 2**24


def follow_quickly(path: Problem) -> Solution:
    """The quick route alone. Only the status `OK` means anything."""
    if path.l1 is None and path.family.quadratic:
        # Least squares needs no start, and a batch shares its Gram matrix.
        return jax.vmap(lambda l2: solve_quickly(replace(path, l2=l2)))(path.l2)
    (d, k), n = path.shape, path.num_rows
    workspace = n * k * k + (d if path.l1 is None else working_set_size(path)) ** 2
    follow = _ridge_path if path.l1 is None else _lasso_path
    return in_chunks(
        follow, lambda batched: _CHUNK_ELEMENTS // (workspace + bool(batched.X) * n * d)
    )(path)


def _lasso_path(path: Problem) -> Solution:
    first = replace(path, **jax.tree.map(lambda x: x[0], _penalties(path)))
    frame, rows, start = set_out(first)
    lasso = Lasso.of(first, frame, rows.cached())

    def advance(warm: Warm, penalties: Penalties) -> tuple[Warm, Solution]:
        problem = replace(path, **penalties)
        outcome, warm = lasso.solve(problem, warm)
        return warm, certify(problem, frame, outcome)

    return lax.scan(advance, lasso.warm_at(first, start), _penalties(path))[1]


def _ridge_path(path: Problem) -> Solution:
    frame, _, start = set_out(replace(path, l2=path.l2[0]))

    def advance(known: Array, penalties: Array) -> tuple[Array, Solution]:
        # Under a weak ridge the solution is linear in it, and under a strong one this adds little.
        earlier, last, now = penalties.sum(1)
        ahead = jnp.where(earlier > last, jnp.minimum((last - now) / (earlier - last), 1), 0)
        init = known[1] + ahead * (known[1] - known[0])
        solution = quick(replace(path, l2=penalties[2], init=init))
        theta = jnp.where(solution.status == Status.OK, solution.theta, known[1])
        return jnp.stack([known[1], theta]), solution

    recent = np.maximum(np.arange(len(path.l2))[:, None] + [-2, -1, 0], 0)
    return lax.scan(advance, jnp.stack([frame.outward(start)] * 2), path.l2[recent])[1]


def _follow(path: Problem) -> Solution:
    def mend(penalties: Penalties, solution: Solution) -> Solution:
        return retry(careful, replace(path, **penalties), solution.status != Status.OK, solution)

    return jax.vmap(mend)(_penalties(path), follow_quickly(path))


def _tangents(path: Problem, solution: Solution, changes: dict[str, Array]) -> tuple[Array, Array]:
    own = {name: change for name, change in changes.items() if name in _penalties(path)}

    def at(each: tuple[Penalties, Solution, Penalties]) -> tuple[Array, Array]:
        penalties, solution, own = each
        return tangents_at_optimum(replace(path, **penalties), solution, changes | own)

    result: tuple[Array, Array] = jax.vmap(at)((_penalties(path), solution, own))
    return result


def _penalties(path: Problem) -> Penalties:
    return {"l1": path.l1, "l2": path.l2}


follow_differentiably = differentiable(_follow, _tangents)
