"""What the solvers are given, and what they return."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.design.compressed import Compressed
from jaxreg.design.dense import Dense
from jaxreg.maths.families import Family
from jaxreg.solvers.metric import MAX_HESSIAN_SIZE, Geometry, Metric

# The intercept's row, if there is one, above a row for each feature; a column for each free logit.
Theta = Float[Array, "d k"]

# A sparse X with more cells than this, few of them filled, is faster to fit without a Hessian.
_DENSIFIED_CELLS, _DENSIFIED_SHARE = 2**23, 0.1
# But not if it has no more columns than this. A lasso's working set can hold more of them.
_DENSIFIED_COLUMNS, _DENSIFIED_LASSO_COLUMNS = 64, 1024


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """One regression, with its data and options as the user gave them."""

    # An array of shape (n, p), or the same as `Compressed` or `Borrowed`.
    X: Any
    y: Float[Array, " n"]
    weights: Float[Array, " n"] | None
    offset: Float[Array, "n K"] | None
    l2: Float[Array, " p"]
    init: Theta | None
    tol: Float[Array, ""]
    max_steps: Int[Array, ""] | None
    family: Family = field(metadata={"static": True})
    intercept: bool = field(metadata={"static": True})
    firth: bool = field(metadata={"static": True})
    optimizer: optax.GradientTransformation | None = field(metadata={"static": True})
    l1: Float[Array, " p"] | None = field(default=None, kw_only=True)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of theta."""
        return self.X.shape[1] + self.intercept, self.family.num_free

    @property
    def num_rows(self) -> int:
        return len(self.y)

    @property
    def is_matrix_free(self) -> bool:
        """Whether to try first with products by X alone, and no Gram matrix."""
        X, (n, p) = self.X, self.X.shape
        if self.shape[0] > MAX_HESSIAN_SIZE:
            return True
        few = _DENSIFIED_COLUMNS if self.l1 is None else _DENSIFIED_LASSO_COLUMNS
        is_large = p > few and n * p > _DENSIFIED_CELLS and not self.firth
        return is_large and isinstance(X, Compressed) and len(X.values) < _DENSIFIED_SHARE * n * p

    def all_rows(self, held: Dense) -> Dense:
        """The rows to pass over, given those in X. A stream holds only a sample there."""
        return held

    @property
    def ridge(self) -> Float[Array, " d"]:
        """The L2 penalty on each row of theta."""
        return self.per_row_of_theta(self.l2, 0)

    @property
    def lasso(self) -> Float[Array, " d"]:
        """The L1 penalty on each row of theta."""
        return self.per_row_of_theta(jnp.zeros_like(self.l2) if self.l1 is None else self.l1, 0)

    @property
    def is_penalised(self) -> Bool[Array, " p"]:
        return self.l2 > 0 if self.l1 is None else (self.l1 > 0) | (self.l2 > 0)

    @property
    def total_weight(self) -> Float[Array, ""]:
        return (
            jnp.asarray(len(self.y), self.X.dtype) if self.weights is None else self.weights.sum()
        )

    def limit(self, default: int, can_run: Array | bool = True) -> Int[Array, ""]:
        """The most steps to take."""
        steps = jnp.int32(default) if self.max_steps is None else self.max_steps
        return jnp.where(can_run, steps, 0)

    def per_row_of_theta(self, per_feature: Array, intercept: float | bool) -> Array:
        """Put the intercept's value in front of the features' values."""
        return jnp.pad(per_feature, (int(self.intercept), 0), constant_values=intercept)

    def is_valid(self) -> Bool[Array, ""]:
        """Whether every value but X's is in range. X is checked on a pass over its blocks."""
        good = self.family.accepts(self.y)
        if self.offset is not None:
            good &= jnp.isfinite(self.offset).all(1)
        valid = (jnp.isfinite(self.l2) & (self.l2 >= 0)).all() & (self.tol > 0)
        if self.l1 is not None:
            valid &= (jnp.isfinite(self.l1) & (self.l1 >= 0)).all()
        if self.weights is not None:
            good = (self.weights == 0) | (good & jnp.isfinite(self.weights) & (self.weights > 0))
            valid &= (self.weights > 0).any()
        if self.init is not None:
            valid &= jnp.isfinite(self.init).all()
        if self.max_steps is not None:
            valid &= self.max_steps >= 0
        return valid & good.all()


class Outcome(NamedTuple):
    """How one solver's run ended."""

    theta: Theta
    loss: Float[Array, ""]
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    runaway: Float[Array, "d K"]
    geometry: Geometry

    def with_metric(self, metric: Metric) -> "Outcome":
        return self._replace(geometry=self.geometry._replace(metric=metric))


class Solution(NamedTuple):
    """A solver's answer, in the user's units."""

    theta: Theta
    loss: Float[Array, ""]
    status: Int[Array, ""]
    steps: Int[Array, ""]
    aliased: Bool[Array, " d"]
    # Under separation: a direction along which the loss falls for ever, on standardised columns.
    runaway: Float[Array, "d K"]
    # The curvature at theta, which preconditions the solves of the implicit derivative.
    metric: Metric
