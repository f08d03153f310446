"""The way into the solvers: the quick route, then the careful one wherever that gave up."""

from functools import partial

import jax

from jaxreg.design.batching import in_chunks, retry
from jaxreg.errors import Status
from jaxreg.solvers.careful import careful
from jaxreg.solvers.problem import Problem, Solution
from jaxreg.solvers.quick import quick


def solve(problem: Problem, thorough: bool = True) -> Solution:
    """Solve a problem. Unless `thorough`, only the status `OK` means anything.

    A caller that can look at the status first saves compiling the careful route.
    """
    chunk_size = partial(_chunk_size, len(problem.y), *problem.shape)
    solution: Solution = in_chunks(partial(_solve, thorough=thorough), chunk_size)(problem)
    return solution


def has_quick_route(firth: bool, optimizer: object) -> bool:
    return not firth and optimizer is None


@partial(jax.jit, static_argnames="thorough")
def _solve(problem: Problem, thorough: bool) -> Solution:
    if not has_quick_route(problem.firth, problem.optimizer):
        solution: Solution = careful(problem)
        return solution
    solution = quick(problem)
    if thorough:
        return retry(careful, problem, solution.status != Status.OK, solution)
    return solution


def _chunk_size(n: int, d: int, k: int, batched: Problem) -> int:
    if batched.X or not has_quick_route(batched.firth, batched.optimizer):
        # Each member has rows of its own, which should stay in the cache from step to step.
        return 2**17 // (n * (d + k) + d * d)
    # Members share each pass over X, so the more the better, within bounds.
    workspace = n * k * k + d * d
    return max(2**20 // workspace, min(16, 2**26 // workspace))
