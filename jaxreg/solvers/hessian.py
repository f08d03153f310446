"""Measuring the objective's curvature at a point."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Array, Float

from jaxreg.backend import xp
from jaxreg.backend.control import NO, YES
from jaxreg.design.block import Block
from jaxreg.maths.links import class_sum
from jaxreg.precision import epsilon
from jaxreg.solvers.kronecker import exact_along_signal, joint_hessian, with_classes
from jaxreg.solvers.objective import Objective
from jaxreg.solvers.preconditioner import Curvature, Preconditioner
from jaxreg.solvers.whitening import (
    inverse_root,
    is_well_conditioned,
    whiten_diagonally,
    whiten_fully,
    whiten_once,
)

_MAX_SIGNAL_LOGITS = 20


@dataclass(frozen=True)
class HessianApproximation:
    """How to measure the curvature: how to whiten the features, and if logits are coupled."""

    features: Literal["once", "fully", "diagonally"]
    is_joint: bool
    # Whether there is an intercept, which a diagonal has to keep apart from the features.
    intercept: bool = False

    def blank(self, theta: Float[Array, "d k"]) -> Curvature:
        """The curvature of a round bowl, to start a loop with."""
        d, k = theta.shape
        ones = xp.ones(d, theta)
        preconditioner = Preconditioner(xp.diag(ones) if self.features != "diagonally" else ones)
        if self._centres:
            preconditioner = preconditioner._replace(mean=xp.zeros_like(ones))
        if k > 1:
            preconditioner = preconditioner._replace(
                classes=xp.eye(k, theta), scale=xp.ones_like(theta)
            )
        if k > 1 and self.is_joint:
            preconditioner = preconditioner._replace(joint=xp.eye(d * k, theta))
        if self._follows_signal(d, k):
            subspace = xp.zeros((d, k + 1), theta)
            preconditioner = preconditioner._replace(
                joint=xp.eye((k + 1) * k, theta), subspace=subspace
            )
        return Curvature(preconditioner, YES, ones[0], xp.zeros_like(ones), ones, ones)

    def measure(self, objective: Objective, theta: Array, previous: Curvature) -> Curvature:
        """The curvature at theta, from the objective's rows and in their precision."""
        given, objective = objective, objective.for_curvature(theta)
        family, k = objective.family, theta.shape[1]

        def weigh(block: Block) -> Array:
            if self.features != "fully" or family.has_constant_curvature:
                return class_sum(objective.row_curvatures(block, theta), 1)[:, 0] / k
            # Far on the wrong side, a row's curvature underflows while it still pulls.
            z = objective.logits(block, theta)
            least = epsilon(z) * abs(family.gradient(z, block.y))
            diagonal = xp.maximum(family.curvature(z, block.y), least)
            return block.weights * class_sum(diagonal, 1)[:, 0] / k

        if self.features == "once":
            whitening = whiten_once(objective.rows, weigh, objective.ridge)
        elif self.features == "fully":
            whitening = whiten_fully(
                objective.rows, weigh, objective.ridge, previous.preconditioner.features
            )
        else:
            whitening = whiten_diagonally(objective.rows, weigh, objective.ridge, self._centres)
        if (moments := given.moments_for_rounding(theta, whitening.moments)) is not None:
            whitening = whitening._replace(moments=moments)
            if self.features == "once":
                is_clear = is_well_conditioned(whitening.curvature(moments.dtype).inflation)
                whitening = whitening._replace(trusted=whitening.trusted & is_clear)
        curvature = whitening.curvature(theta.dtype)
        preconditioner, trusted = curvature.preconditioner, curvature.trusted
        if k > 1:
            preconditioner = with_classes(objective, theta, preconditioner.features)
        if self._centres:
            preconditioner = preconditioner._replace(mean=xp.set_at(curvature.mean, 0, 0))
        if k > 1 and self.is_joint:
            hessian = joint_hessian(objective, theta, preconditioner, self.features == "fully")
            joint, inflation = inverse_root(hessian)
            preconditioner = preconditioner._replace(joint=joint.astype(theta.dtype))
            if self.features == "once":
                whole = curvature._replace(deviations=preconditioner.deviations())
                inflation = whole.inflation.astype(hessian.dtype)
            else:
                inflation /= 10  # Sums of whitened rows lose fewer digits.
            trusted &= is_well_conditioned(inflation)
        if self._follows_signal(*theta.shape):
            preconditioner = exact_along_signal(objective, theta, preconditioner, weigh)
        return curvature._replace(
            preconditioner=preconditioner, trusted=trusted, deviations=preconditioner.deviations()
        )

    def can_steer(self, objective: Objective, curvature: Curvature) -> Array:
        """Whether a curvature that cannot be trusted is still of use."""
        if self.features != "once" or curvature.total.dtype != np.float32:
            return NO
        is_ridged = (objective.ridge[int(self.intercept) :] > 0).all()
        return is_ridged & xp.isfinite(curvature.deviations).all()

    @property
    def _centres(self) -> bool:
        return self.intercept and self.features == "diagonally"

    def _follows_signal(self, d: int, k: int) -> bool:
        has_room = 1 < k <= _MAX_SIGNAL_LOGITS and d > k + 1
        return has_room and not self.is_joint and self.features != "diagonally"
