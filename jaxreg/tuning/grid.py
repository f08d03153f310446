"""The penalties of a path: reading them, choosing them, and spreading them over the columns."""

import operator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxreg.backend import xp
from jaxreg.backend.programs import holds_tracer
from jaxreg.design.block import Block
from jaxreg.design.mesh import partitioned
from jaxreg.errors import InputError
from jaxreg.models.arrays import as_numbers, cast
from jaxreg.models.call import Call
from jaxreg.models.inputs import Inputs, read_scalar
from jaxreg.models.program import Spec, as_problem, for_each_fit
from jaxreg.models.values import require
from jaxreg.precision import epsilon
from jaxreg.solvers.fast import set_out
from jaxreg.solvers.objective import Objective
from jaxreg.solvers.problem import Problem
from jaxreg.solvers.standardisation import shares, standardise_rows
from jaxreg.solvers.whitening import rank_cutoff


class Grid(NamedTuple):
    """A pair of penalties for each of L fits. `l1` is None if it is zero throughout."""

    l1: Any
    l2: Any
    factors: Any

    def at(self, index: Any) -> "Grid":
        return Grid(None if self.l1 is None else self.l1[index], self.l2[index], self.factors)

    def per_column(self, problem: Problem, standardise: bool) -> tuple[Array | None, Array]:
        """Both penalties, of shape (L, p)."""
        l1, l2, factors = jax.tree.map(lambda x: x.astype(problem.l2.dtype), self)
        factors = xp.ones_like(problem.l2) if factors is None else factors
        scale = _scales(problem) if standardise else xp.ones_like(factors)
        l1 = None if l1 is None else xp.outer(l1, factors * scale)
        return l1, xp.outer(l2, factors * scale**2)


class Request(NamedTuple):
    """A grid as it was asked for, with ones in the place of an `automatic` penalty."""

    grid: Grid
    automatic: str | None
    ratio: Any


def read_grid(call: Call, l1: Any, l2: Any, factors: Any, length: int, ratio: Any) -> Request:
    p, dtype = call.inputs.X.shape[1], call.spec.dtype
    given = {"l1": l1, "l2": l2, "factors": factors}
    given = {k: _read_amounts(k, v, dtype) for k, v in given.items() if v is not None}
    factors = given.pop("factors", None)
    if factors is not None and factors.shape != (p,):
        raise InputError(f"factors needs a number for each of {p} columns, not {factors.shape}.")
    if p == 0:
        raise InputError("X has no columns, so there is nothing to penalise.")

    shapes, automatic = {x.shape for x in given.values()} - {()}, None
    if len(shapes) > 1 or any(len(shape) > 1 or shape == (0,) for shape in shapes):
        raise InputError(
            "l1 and l2 must each be a number or a list, and two lists must have one length, but "
            f"their shapes are {', '.join(str(x.shape) for x in given.values())}. For a penalty "
            "that differs between columns, pass factors."
        )
    if not shapes:
        if len(given) == 2:
            raise InputError("l1 and l2 are both single numbers. Leave one out, or pass a list.")
        if not hasattr(length, "__index__") or holds_tracer(length) or length < 1:
            raise InputError(f"length must be a fixed whole number, 1 or more, but is {length!r}.")
        automatic, shapes = "l2" if "l1" in given else "l1", {(operator.index(length),)}
        given[automatic] = np.ones((), dtype)
    if ratio is not None:
        ratio = cast("ratio", read_scalar("ratio", ratio), dtype, call.spec.at_once)
        if not holds_tracer(ratio):
            require("ratio", np.asarray(ratio), 0 < ratio <= 1, "it must lie between 0 and 1.")

    def spread(x: Any) -> Any:
        return xp.broadcast_to(x, *shapes)

    l1, l2 = (spread(given.get(name, np.zeros((), dtype))) for name in ("l1", "l2"))
    return Request(
        Grid(l1 if holds_tracer(l1) or l1.any() else None, l2, factors), automatic, ratio
    )


def _read_amounts(name: str, value: Any, dtype: np.dtype[Any]) -> Any:
    amounts = as_numbers(name, value)
    if holds_tracer(amounts):
        return amounts
    amounts = cast(name, np.array(amounts), dtype)
    good = np.isfinite(amounts) & (amounts >= 0)
    require(name, np.asarray(amounts), good, "a penalty must be finite and not negative.")
    return amounts


def automatic_grid(
    inputs: Inputs, grid: Grid, ratio: Any, spec: Spec, standardise: bool, automatic: str
) -> Float[Array, " L"]:
    """Penalties in geometric order, from one that leaves next to nothing of the coefficients.

    For l1, `inputs.init` is the fit with every penalised column at 0, unless that is plain.
    """
    compute = partial(_grid_values, spec=spec, standardise=standardise, automatic=automatic)
    return partitioned(compute, inputs, grid, ratio)


def _grid_values(
    inputs: Inputs, grid: Grid, ratio: Any, spec: Spec, standardise: bool, automatic: str
) -> Float[Array, " L"]:
    inputs, grid = xp.stop_gradient((inputs, grid))
    inputs = inputs._replace(l1=None if grid.l1 is None else grid.l1[0], intercept_l2=None)
    problem = as_problem(inputs, spec)
    l1, l2 = grid.at(slice(1)).per_column(problem, standardise)
    is_tall = problem.total_weight > len(problem.l2)
    if automatic == "l1":
        assert l1 is not None
        slopes = for_each_fit(_slopes, problem, spec)
        # Just past the point where the first coefficient enters, so that no error can let it.
        margin = epsilon(l2) ** 0.5 if problem.init is None else 10 * problem.tol
        top = xp.where(l1[0] > 0, xp.atleast_2d(slopes).max(0) / l1[0], 0).max() * (1 + margin)
        default = xp.where(is_tall, 1e-3, 1e-2)
    else:
        # A ridge halves a coefficient when it equals the curvature along it.
        curvatures = xp.where(l2[0] > 0, _scales(problem) ** 2 / l2[0], xp.nan)
        top = 10 * xp.nansum(curvatures)
        default = xp.where(is_tall, 1e-4, 1e-2) * xp.nanmin(curvatures) / top
    ratio = (default if ratio is None else ratio).astype(spec.dtype)
    usable = (top > 0) & xp.isfinite(top)
    powers = xp.constant(np.linspace(0, 1, len(grid.l2)), l2)
    return xp.astype(xp.where(usable, top, 1) * xp.where(usable, ratio, 1e-3) ** powers, spec.dtype)


def _slopes(problem: Problem) -> Float[Array, " p"]:
    """How strongly the loss pulls on each column at the start."""
    scaling, rows, start = set_out(problem)
    gradient = (
        Objective(rows, xp.zeros_like(problem.ridge), problem.family).evaluate(start).gradient
    )
    return abs(gradient[int(problem.intercept) :]).max(1) * scaling.unit


def _scales(problem: Problem) -> Float[Array, " p"]:
    """Each column's standard deviation, or its root mean square if there is no intercept."""
    scaling, rows = standardise_rows(xp.stop_gradient(problem))
    rows = replace(rows, X=problem.X, weights=shares(problem), lenient=xp.is_jax(problem.y))

    def moments(block: Block) -> Array:
        return block.moments(block.weights)

    mean, square = rows.reduce(moments)[:, int(problem.intercept) :]
    centre = xp.zeros_like(mean) if scaling.centre is None else scaling.centre
    variance, size = square - problem.intercept * mean**2, square + centre**2
    # A constant column must keep its penalty, which then holds its coefficient at zero.
    varies = variance > 100 * epsilon(size) * square + rank_cutoff(size) ** 2 * size
    return xp.sqrt(xp.where(varies, variance, xp.where(size > 0, size, 1)))
