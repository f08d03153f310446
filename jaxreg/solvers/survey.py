"""Measuring the objective's curvature at a point."""

from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxreg.design.block import Block
from jaxreg.maths.links import over_classes
from jaxreg.precision import epsilon
from jaxreg.solvers.classes import exact_along_signal, joint_hessian, with_classes
from jaxreg.solvers.metric import Geometry, Metric
from jaxreg.solvers.objective import Objective
from jaxreg.solvers.whitening import (
    inverse_root,
    is_well_conditioned,
    whiten_diagonally,
    whiten_fully,
    whiten_once,
)

_MAX_SIGNAL_LOGITS = 20


@dataclass(frozen=True)
class Survey:
    """How to measure the geometry: how to whiten the features, and whether to couple the logits."""

    features: Literal["once", "fully", "diagonally"]
    joint: bool
    # Whether there is an intercept, which a diagonal metric has to keep apart from the features.
    intercept: bool = False

    def blank(self, theta: Float[Array, "d k"]) -> Geometry:
        """The geometry of a round bowl, to start a loop with."""
        (d, k), dtype = theta.shape, theta.dtype
        ones = jnp.ones(d, dtype)
        metric = Metric(jnp.diag(ones) if self.features != "diagonally" else ones)
        if self._centres:
            metric = metric._replace(mean=jnp.zeros_like(ones))
        if k > 1:
            metric = metric._replace(classes=jnp.eye(k, dtype=dtype), scale=jnp.ones_like(theta))
        if k > 1 and self.joint:
            metric = metric._replace(joint=jnp.eye(d * k, dtype=dtype))
        if self._follows_signal(d, k):
            subspace = jnp.zeros((d, k + 1), dtype)
            metric = metric._replace(joint=jnp.eye((k + 1) * k, dtype=dtype), subspace=subspace)
        return Geometry(metric, jnp.array(True), ones[0], jnp.zeros_like(ones), ones, ones)

    def measure(self, objective: Objective, theta: Array, previous: Geometry) -> Geometry:
        """The geometry at theta, from the objective's rows and in their precision."""
        family, k = objective.family, theta.shape[1]

        def weigh(block: Block) -> Array:
            z = objective.logits(block, theta)
            curvature = family.curvature(z)
            if self.features == "fully" and not family.quadratic:
                # Far on the wrong side, a row's curvature underflows while it still pulls.
                least = epsilon(z) * jnp.abs(family.gradient(z, block.y))
                curvature = jnp.maximum(curvature, least)
            return block.weights * over_classes(jnp.add, curvature, 1)[:, 0] / k

        if self.features == "once":
            whitening = whiten_once(objective.rows, weigh, objective.ridge)
        elif self.features == "fully":
            whitening = whiten_fully(
                objective.rows, weigh, objective.ridge, previous.metric.features
            )
        else:
            whitening = whiten_diagonally(objective.rows, weigh, objective.ridge, self._centres)
        geometry = whitening.geometry(theta.dtype)
        metric, trusted = geometry.metric, geometry.trusted
        if k > 1:
            metric = with_classes(objective, theta, metric.features)
        if self._centres:
            metric = metric._replace(mean=geometry.mean.at[0].set(0))
        if k > 1 and self.joint:
            hessian = joint_hessian(objective, theta, metric, self.features == "fully")
            joint, inflation = inverse_root(hessian)
            metric = metric._replace(joint=joint.astype(theta.dtype))
            if self.features == "once":
                whole = geometry._replace(deviations=metric.deviations())
                inflation = whole.inflation.astype(hessian.dtype)
            trusted &= is_well_conditioned(inflation)
        if self._follows_signal(*theta.shape):
            metric = exact_along_signal(objective, theta, metric, weigh)
        return geometry._replace(metric=metric, trusted=trusted, deviations=metric.deviations())

    @property
    def _centres(self) -> bool:
        return self.intercept and self.features == "diagonally"

    def _follows_signal(self, d: int, k: int) -> bool:
        has_room = 1 < k <= _MAX_SIGNAL_LOGITS and d > k + 1
        return has_room and not self.joint and self.features != "diagonally"
