"""Solving for a sequence of penalties, each from the solution before it.

A path is a problem whose `l1` and `l2` have a leading axis. Its solution gains that axis.
"""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxreg.backend import xp
from jaxreg.backend.control import scan, vmap
from jaxreg.design.batching import in_chunks
from jaxreg.errors import Status
from jaxreg.solvers.fallback import or_safeguarded, solve_fast
from jaxreg.solvers.fast import certify, fast, set_out
from jaxreg.solvers.implicit import differentiable, tangents_at_optimum
from jaxreg.solvers.lasso.solve import Lasso, Warm
from jaxreg.solvers.problem import Problem, Solution

Penalties = dict[str, Any]

_CHUNK_ELEMENTS = 2**24


def follow_fast(path: Problem) -> Solution:
    """The fast method alone. Only the status `OK` means anything."""
    path = path.without_idle_rows()
    if path.l1 is None and path.family.has_constant_curvature:
        # Least squares needs no start, and a batch shares its Gram matrix.
        return vmap(lambda l2: solve_fast(replace(path, l2=l2)))(path.l2)
    (d, k), n = path.shape, path.num_rows
    workspace = n * k * k + (d if path.l1 is None else path.plan.working_set) ** 2
    each = _ridge_path if path.l1 is None else _lasso_path
    return in_chunks(
        each, lambda batched: _CHUNK_ELEMENTS // (workspace + bool(batched.X) * n * d)
    )(path)


def _lasso_path(path: Problem) -> Solution:
    first = replace(path, **jax.tree.map(lambda x: x[0], _penalties(path)))
    scaling, rows, start = set_out(first)
    lasso = Lasso.of(first, scaling, rows.cached())
    # The rows are checked once, and not for each penalty.
    is_valid = first.is_valid()
    unchecked = replace(path, y=xp.zeros(0, path.tol), weights=None, offset=None)

    def advance(warm: Warm, penalties: Penalties) -> tuple[Warm, Solution]:
        problem = replace(unchecked, **penalties)
        outcome, warm = lasso.solve(problem, warm)
        outcome = outcome._replace(converged=outcome.converged & is_valid)
        return warm, certify(problem, scaling, outcome)

    solutions: Solution = scan(advance, lasso.warm_at(first, start), _penalties(path))[1]
    return solutions


def _ridge_path(path: Problem) -> Solution:
    scaling, _, start = set_out(replace(path, l2=path.l2[0]))

    def advance(known: Array, penalties: Array) -> tuple[Array, Solution]:
        # Under a weak ridge the solution is linear in it, and under a strong one this adds little.
        earlier, last, now = penalties.sum(1)
        ahead = xp.where(earlier > last, xp.minimum((last - now) / (earlier - last), 1), 0)
        init = known[1] + ahead * (known[1] - known[0])
        solution = fast(replace(path, l2=penalties[2], init=init))
        theta = xp.where(solution.status == Status.OK, solution.theta, known[1])
        return xp.stack([known[1], theta]), solution

    recent = np.maximum(np.arange(len(path.l2))[:, None] + [-2, -1, 0], 0)
    solutions: Solution = scan(advance, xp.stack([scaling.to_user(start)] * 2), path.l2[recent])[1]
    return solutions


def follow(path: Problem) -> Solution:
    def mend(penalties: Penalties, solution: Solution) -> Solution:
        return or_safeguarded(replace(path, **penalties), solution)

    return vmap(mend)(_penalties(path), follow_fast(path))


def _tangents(path: Problem, solution: Solution, changes: dict[str, Array]) -> tuple[Array, Array]:
    own = {name: change for name, change in changes.items() if name in _penalties(path)}

    def at(each: tuple[Penalties, Solution, Penalties]) -> tuple[Array, Array]:
        penalties, solution, own = each
        return tangents_at_optimum(replace(path, **penalties), solution, changes | own)

    result: tuple[Array, Array] = vmap(at)((_penalties(path), solution, own))
    return result


def _penalties(path: Problem) -> Penalties:
    return {"l1": path.l1, "l2": path.l2}


follow_differentiably = differentiable(follow, _tangents)
