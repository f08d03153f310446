"""What the solvers are given, and what they return."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.backend import xp
from jaxreg.backend.control import count
from jaxreg.design.compressed import Compressed
from jaxreg.design.dense import Dense
from jaxreg.maths.families import Family
from jaxreg.solvers import plan
from jaxreg.solvers.plan import MAX_HESSIAN_SIZE, Plan
from jaxreg.solvers.preconditioner import Curvature, Preconditioner

if TYPE_CHECKING:
    import optax
# The intercept's row, if there is one, above a row for each feature; a column for each free logit.
Theta = Float[Array, "d k"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """One regression, with its data and options as the user gave them."""

    # An array of shape (n, p), or the same as `Compressed`.
    X: Any
    y: Float[Array, "n ..."]
    weights: Float[Array, " n"] | None
    offset: Float[Array, "n K"] | None
    l2: Float[Array, " p"]
    init: Theta | None
    tol: Float[Array, ""]
    max_steps: Int[Array, ""] | None
    family: Family = field(metadata={"static": True})
    intercept: bool = field(metadata={"static": True})
    firth: bool = field(metadata={"static": True})
    optimizer: "optax.GradientTransformation | None" = field(metadata={"static": True})
    l1: Float[Array, " p"] | None = field(default=None, kw_only=True)
    # Whether every l2 is known to be positive. No column can then be aliased or separate.
    is_ridged: bool = field(default=False, kw_only=True, metadata={"static": True})

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The shape of theta."""
        return self.X.shape[1] + self.intercept, self.family.num_free

    @property
    def num_rows(self) -> int:
        return len(self.y)

    @cached_property
    def plan(self) -> Plan:
        return plan.choose(self)

    def all_rows(self, held: Dense) -> Dense:
        """The rows to pass over, given those in X. A stream holds only stand-ins there."""
        return held

    @property
    def ridge(self) -> Float[Array, " d"]:
        """The L2 penalty on each row of theta."""
        return self.per_row_of_theta(self.l2, 0)

    @property
    def lasso(self) -> Float[Array, " d"]:
        """The L1 penalty on each row of theta."""
        return self.per_row_of_theta(xp.zeros_like(self.l2) if self.l1 is None else self.l1, 0)

    @property
    def is_penalised(self) -> Bool[Array, " p"]:
        return self.l2 > 0 if self.l1 is None else (self.l1 > 0) | (self.l2 > 0)

    @property
    def total_weight(self) -> Float[Array, ""]:
        return xp.constant(len(self.y), self.y) if self.weights is None else self.weights.sum()

    def limit(self, default: int, can_run: Array | bool = True) -> Int[Array, ""]:
        """The most steps to take."""
        steps = count(default) if self.max_steps is None else self.max_steps
        return steps if can_run is True else xp.where(can_run, steps, 0)

    def per_row_of_theta(self, per_feature: Array, intercept: float | bool) -> Array:
        """Put the intercept's value in front of the features' values."""
        return xp.prepend(intercept, per_feature) if self.intercept else per_feature

    def is_valid(self) -> Bool[Array, ""]:
        """Whether every value but X's is in range. X is checked on a pass over its blocks."""
        good = self.family.accepts(self.y)
        if self.offset is not None:
            good &= self.family.accepts_offset(self.offset, self.y)
        valid = (xp.isfinite(self.l2) & (self.l2 >= 0)).all() & (self.tol > 0)
        if self.l1 is not None:
            valid &= (xp.isfinite(self.l1) & (self.l1 >= 0)).all()
        if self.weights is not None:
            good = (self.weights == 0) | (good & xp.isfinite(self.weights) & (self.weights > 0))
            valid &= (self.weights > 0).any()
        if self.max_steps is not None:
            valid &= self.max_steps >= 0
        return valid & good.all()

    def without_idle_rows(self) -> Self:
        """The same problem, less its rows of weight 0 if shapes may depend on values."""
        if self.weights is None or not plan.can_copy_rows(self):
            return self
        rows = np.flatnonzero(self.weights)
        if len(rows) in (0, len(self.y)):
            return self
        X = Compressed.of(self.X.in_scipy[rows]) if isinstance(self.X, Compressed) else self.X[rows]
        offset = None if self.offset is None else self.offset[rows]
        return replace(self, X=X, y=self.y[rows], weights=self.weights[rows], offset=offset)


class Outcome(NamedTuple):
    """How one method's run ended."""

    theta: Theta
    loss: Float[Array, ""]
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    curvature: Curvature
    separating: Float[Array, "d K"] | None = None

    def for_derivatives(self, as_matrix: Callable[[], Preconditioner]) -> "Outcome":
        """With a preconditioner in the form that the safeguarded method's has, if it is of use."""
        if not xp.is_jax(self.theta) or len(self.theta) > MAX_HESSIAN_SIZE:
            return self
        return self._replace(curvature=self.curvature._replace(preconditioner=as_matrix()))


class Solution(NamedTuple):
    """A solver's answer, in the user's units."""

    theta: Theta
    loss: Float[Array, ""]
    status: Int[Array, ""]
    steps: Int[Array, ""]
    aliased: Bool[Array, " d"]
    # Under separation: a direction along which the loss falls for ever, on standardised columns.
    separating: Float[Array, "d K"]
    # For the solves of the implicit derivative, and so None on NumPy arrays.
    preconditioner: Preconditioner | None


Solver = Callable[[Problem], Solution]
