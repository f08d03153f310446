"""The way into the solvers: the quick route, then the careful one wherever that gave up."""

from collections.abc import Callable
from functools import partial

import jax

from jaxreg.design.batching import across_devices, in_chunks, retry
from jaxreg.design.compressed import Compressed, stored
from jaxreg.design.platform import for_platform
from jaxreg.errors import Status
from jaxreg.solvers.careful import careful
from jaxreg.solvers.problem import Problem, Solution
from jaxreg.solvers.quick import quick

Solver = Callable[[Problem], Solution]


def solve(problem: Problem) -> Solution:
    """Solve a problem whose status cannot be looked at, which compiles both routes."""
    has_both = has_quick_route(problem.firth, problem.optimizer)
    return _batchable(_both, problem, shares_rows=True) if has_both else solve_carefully(problem)


def solve_quickly(problem: Problem) -> Solution:
    """The quick route alone. Only the status `OK` means anything."""
    return _batchable(quick, problem, shares_rows=True)


def solve_carefully(problem: Problem) -> Solution:
    return _batchable(careful, problem, shares_rows=False)


def has_quick_route(firth: bool, optimizer: object) -> bool:
    return not firth and optimizer is None


@jax.jit
def _both(problem: Problem) -> Solution:
    solution: Solution = quick(problem)
    return retry(careful, problem, solution.status != Status.OK, solution)


def _batchable(route: Solver, problem: Problem, shares_rows: bool) -> Solution:
    """`route(problem)`, which under `vmap` takes a chunk of the batch at a time."""
    chunk_size = partial(_chunk_size, len(problem.y), *problem.shape, shares_rows)
    return across_devices(in_chunks(route, chunk_size), lambda problem: problem.X)(problem)


def _chunk_size(n: int, d: int, k: int, shares_rows: bool, batched: Problem) -> int:
    if isinstance(batched.X, Compressed) or stored(batched.X) or not shares_rows:
        # Each member has rows of its own, which should stay in the cache from step to step.
        return for_platform(2**17) // (n * (d + k) + d * d)
    # Members share each pass over X, so the more the better, within bounds.
    logits = k + (k > 1)  # Softmax has one more than it has free.
    workspace = n * logits**2 + d * d
    return max(for_platform(2**20) // workspace, min(16, 2**26 // workspace))
