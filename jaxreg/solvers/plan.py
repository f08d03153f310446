"""Which method solves a problem. Every threshold that chooses one is here."""

from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from jaxreg.backend import xp
from jaxreg.design.compressed import Compressed
from jaxreg.design.shards import count_shards
from jaxreg.design.sums import HESSIAN_RUN
from jaxreg.maths.families import Family, OneLogit

if TYPE_CHECKING:
    from jaxreg.solvers.problem import Problem

# Past this many parameters no Hessian is formed: one would take 128 MB, and seconds to factorise.
MAX_HESSIAN_SIZE = 4096
# A lasso's pivot takes the square of this many operations, and a fit about this many pivots.
_MAX_WORKING_SET = 1024

Method = Literal["lasso", "dual", "row_space", "matrix_free", "least_squares", "newton", "lbfgs"]


class Plan(NamedTuple):
    # The fast method.
    method: Method
    # Whether a sparse X is read by sparse products alone, and not made dense a block at a time.
    is_matrix_free: bool
    # Whether the fast method takes its Gram matrices in float32, whatever the data's precision.
    is_rough: bool
    # Whether fast least squares is refined to the last digit.
    is_refined: bool
    # How many rows L-BFGS takes its Hessian from, and how many give it a start. 0 for no sample.
    hessian_rows: int
    warm_start_rows: int
    # Whether the exact Hessian of coupled logits is taken, by L-BFGS and by the safeguarded method.
    is_joint: bool
    is_joint_if_safeguarded: bool
    # How many of a lasso's parameters to form a Hessian for. With 1, it forms none.
    working_set: int
    # How many of a scheme's separate fits may share each pass over a NumPy X.
    fits_per_pass: int
    # Separated data use up every step, so L-BFGS with an exact Hessian gives up after this many.
    max_exact_steps: int = 60


def choose(problem: "Problem") -> Plan:
    n, (d, k) = problem.num_rows, problem.shape
    # Below this many entries, a sample of the rows or a float32 copy of them saves nothing.
    is_large, is_matrix_free = n * d > 200_000, _is_matrix_free(problem)
    # Nor may float32 resolve the logits of a user's loss.
    is_large &= not problem.family.is_opaque
    # A sample takes whole groups, which must be of one size.
    least = max(25 * d, 2000) * problem.family.group_size or n
    sample = -(-max(n // 16, least) // HESSIAN_RUN) * HESSIAN_RUN
    method = _method(problem, is_matrix_free)
    can_share = method in ("lbfgs", "least_squares") and d > 16 and is_large
    can_share &= isinstance(problem.X, np.ndarray)
    is_lone = k == 1 and not problem.family.is_grouped
    return Plan(
        method=method,
        is_matrix_free=is_matrix_free,
        is_rough=is_large and problem.y.dtype == np.float64,
        is_refined=n * d <= 2_500,
        hessian_rows=sample if is_large and n >= 2 * sample else 0,
        warm_start_rows=n // 64 if is_lone and n // 64 >= 40 * d else 0,
        # So small a Hessian costs less than probing an approximate one.
        is_joint=d * k <= 128 and k <= 16,
        is_joint_if_safeguarded=d * k <= MAX_HESSIAN_SIZE and n * k**2 * (d**2 + 4 * k) <= 1e11,
        working_set=_working_set(n, d, k),
        # Each holds a float32 sample and its own responses, which together take less room than X.
        fits_per_pass=min(max(2 * n // sample, 4), d // 2, 16) if can_share else 1,
    )


def choose_for_stream(problem: "Problem", sample_rows: int) -> Plan:
    """Reading the rows costs more than any arithmetic, so this plan spares passes."""
    plan, (d, k) = choose(problem), problem.shape
    smooth: Method = "matrix_free" if plan.is_matrix_free else "lbfgs"
    # An exact softmax Hessian saves dozens of passes.
    is_joint = d * k <= 1024 and k <= 32
    return plan._replace(
        method=smooth if problem.l1 is None else "lasso",
        hessian_rows=sample_rows,
        warm_start_rows=0,
        is_joint=is_joint,
        is_joint_if_safeguarded=is_joint or plan.is_joint_if_safeguarded,
        working_set=min(d * k, _MAX_WORKING_SET),
        max_exact_steps=16 if sample_rows >= 50 * d * k else plan.max_exact_steps,
    )


def _method(problem: "Problem", is_matrix_free: bool) -> Method:
    d, k = problem.shape
    if problem.l1 is not None:
        return "lasso"
    if problem.family.is_grouped:
        return "matrix_free" if is_matrix_free else "lbfgs"
    if _is_wide(problem):
        return "dual" if problem.family.num_logits == 1 else "row_space"
    if is_matrix_free:
        return "matrix_free"
    if problem.family.has_constant_curvature:
        return "least_squares"
    # With so few parameters, a new Hessian at every step costs less than the steps that it saves.
    # NumPy's calls make L-BFGS's many steps dearer, so there that holds for more rows.
    is_small = problem.num_rows * d <= (200_000 if xp.is_jax(problem.y) else 500_000)
    return "newton" if k <= 5 and d * k <= 64 and is_small else "lbfgs"


def _is_wide(problem: "Problem") -> bool:
    """Whether a matrix of the rows' size beats the Hessian. Those methods copy X."""
    if isinstance(problem.X, Compressed) or count_shards(problem.X) > 1:
        return False
    n, p = problem.num_rows, problem.X.shape[1]
    # Softmax must finish on the real columns, which takes back a small reduction's gain.
    least = n if problem.family.num_logits == 1 else 4 * n // 3
    return bool(p > max(least, 128) and n <= MAX_HESSIAN_SIZE and n * p <= 2**27)


def _is_matrix_free(problem: "Problem") -> bool:
    """With too many columns for a Hessian, or a large X with few cells filled."""
    X, (n, p) = problem.X, problem.X.shape
    if problem.shape[0] > MAX_HESSIAN_SIZE:
        return True
    is_large = p > (64 if problem.l1 is None else _MAX_WORKING_SET) and n * p > 2**23
    is_sparse = isinstance(X, Compressed) and len(X.values) < 0.1 * n * p
    return is_large and is_sparse and not problem.firth


def _working_set(n: int, d: int, k: int) -> int:
    # A lasso needs no more nonzero entries than there are logits.
    enough = max(3 * n * max(k - 1, 1) // 2, 64)
    if d * k <= _MAX_WORKING_SET:
        return min(d * k, enough)
    return min(enough, _MAX_WORKING_SET) if n <= 5 * _MAX_WORKING_SET else 1


def can_warm_start(n: int, d: int, family: Family) -> bool:
    """Whether a batch of fits can share n rows, and the products of each pair of d columns."""
    is_plain = isinstance(family, OneLogit) and family.has_steady_curvature
    return is_plain and d <= 128 and n * d * (d + 1) // 2 <= 2**25


def can_copy_rows(problem: "Problem") -> bool:
    """Whether to drop rows without weight by copying the others, and not by masking each block."""
    X = problem.X
    if xp.holds_jax(X) or len(X) < problem.num_rows or not problem.family.group_size:
        return False
    return isinstance(X, Compressed) or X.size <= 2**25
