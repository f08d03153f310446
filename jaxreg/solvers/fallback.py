"""The way into the solvers: the fast method, then the safeguarded one wherever that gave up."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Array, Bool

from jaxreg.backend import xp
from jaxreg.backend.control import retry
from jaxreg.backend.platform import for_platform
from jaxreg.backend.programs import traced_once
from jaxreg.design.batching import across_devices, in_chunks
from jaxreg.design.compressed import Compressed
from jaxreg.errors import Status
from jaxreg.solvers.fast import fast
from jaxreg.solvers.problem import Problem, Solution, Solver
from jaxreg.solvers.safeguarded import safeguarded


def solve(problem: Problem) -> Solution:
    """Both methods in one call. Under a trace, that compiles both."""
    if not has_fast_method(problem.firth, problem.optimizer):
        return solve_safeguarded(problem)
    return _batchable(_both, problem, shares_rows=True)


def solve_fast(problem: Problem) -> Solution:
    """The fast method alone. Only the status `OK` means anything."""
    return _batchable(fast, problem, shares_rows=True)


def solve_safeguarded(problem: Problem) -> Solution:
    return _batchable(safeguarded, problem, shares_rows=False)


def has_fast_method(firth: bool, optimizer: object) -> bool:
    return not firth and optimizer is None


def or_safeguarded(problem: Problem, attempt: Solution) -> Solution:
    """The fallback within a program."""
    return retry(safeguarded, problem, attempt.status != Status.OK.value, attempt)


def unless_it_fails[T](
    attempt: Callable[[], T], status_of: Callable[[T], Array], otherwise: Callable[[], T]
) -> T:
    """The fallback for a direct call, which compiles the second program only if it is needed."""
    result = attempt()
    return otherwise() if np.count_nonzero(np.asarray(status_of(result))) else result


def with_failures_redone[T, A](
    results: T, failed: Bool[Array, " b"], redo: Callable[[A, Any], T], shared: A
) -> T:
    """The fallback for a batch. `redo(shared, numbers)` gives those members' results anew."""
    if xp.is_jax(failed):

        def redo_one(given: tuple[A, Array]) -> Any:
            return jax.tree.map(lambda x: x[0], redo(given[0], given[1][None]))

        def checked(number: Array, failed: Array, result: T) -> T:
            return retry(redo_one, (shared, number), failed, result)

        return jax.vmap(checked)(xp.arange(len(failed), failed, np.int32), failed, results)
    if not failed.any():
        return results
    redone = redo(shared, np.flatnonzero(failed).astype(np.int32))
    return cast(T, jax.tree.map(lambda old, new: xp.set_at(old, failed, new), results, redone))


@traced_once
def _both(problem: Problem) -> Solution:
    return or_safeguarded(problem, fast(problem))


def _batchable(solver: Solver, problem: Problem, shares_rows: bool) -> Solution:
    """`solver(problem)`, which under `jax.vmap` takes a chunk of the batch at a time."""
    if not xp.is_jax(problem.y):
        return solver(problem.without_idle_rows())
    chunk_size = partial(_chunk_size, len(problem.y), *problem.shape, shares_rows)
    return across_devices(in_chunks(solver, chunk_size), lambda problem: problem.X)(problem)


def _chunk_size(n: int, d: int, k: int, shares_rows: bool, batched: Problem) -> int:
    if isinstance(batched.X, Compressed) or batched.X or not shares_rows:
        # Each member has rows of its own, which should stay in the cache from step to step.
        return for_platform(2**17) // (n * (d + k) + d * d)
    # Members share each pass over X, so the more the better, within bounds.
    logits = k + (k > 1)  # Softmax has one more than it has free.
    workspace = n * logits**2 + d * d
    return max(for_platform(2**20) // workspace, min(16, 2**26 // workspace))
