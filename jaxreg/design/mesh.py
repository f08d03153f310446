"""What an array's type says about the devices that hold it, and the way into a sharded program.

A traced array knows its mesh. Along an Explicit axis it also knows which dimension is split, and
along an Auto axis only the compiler does.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxreg.backend.xp import holds_jax, is_jax

Axes = tuple[str, ...]

_NO_MESH = AbstractMesh((), ())


def mesh_of(arrays: Any) -> AbstractMesh:
    """The mesh that any of these arrays lies on. It is empty if there is none."""
    meshes = (jax.typeof(x).sharding.mesh for x in _jax_arrays(arrays))
    return next((mesh for mesh in meshes if not mesh.empty), _NO_MESH)


def explicit_axes(arrays: Any, dimensions: slice = slice(None)) -> Axes:
    """The Explicit axes that split these dimensions of any of the arrays."""
    specs = [tuple(jax.typeof(x).sharding.spec)[dimensions] for x in _jax_arrays(arrays)]
    return tuple(dict.fromkeys(jax.tree.leaves(specs)))


def auto_axes(mesh: AbstractMesh, length: int) -> Axes:
    """As many of the Auto axes as can split a dimension of this length evenly."""
    axes: Axes = ()
    for axis in mesh.auto_axes:
        if mesh.shape[axis] > 1 and length % size_of(mesh, (*axes, axis)) == 0:
            axes += (axis,)
    return axes


def size_of(mesh: AbstractMesh, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def partitioned[T](function: Callable[..., T], *arguments: Any, per_row: Any = False) -> T:
    """`function(*arguments)`, leaving it to the compiler to split the work among the devices.

    Explicit axes that split an argument are Auto meanwhile, so a sum over rows needs no annotation.
    Every device gets the results, but for those that `per_row`, a prefix of their tree, marks.
    """
    if not holds_jax(arguments) or not (mesh := mesh_of(arguments)).explicit_axes:
        return function(*arguments)
    rows = explicit_axes(arguments, slice(1))
    layout = jax.tree.map(lambda split: PartitionSpec(*[rows or None] * split), per_row)
    if axes := explicit_axes(arguments):
        function = jax.sharding.auto_axes(function, axes=axes, out_sharding=layout)
    with jax.sharding.use_abstract_mesh(mesh):
        return function(*arguments)


def on_each_device[T](
    function: Callable[..., T], arguments: tuple[Any, ...], dimensions: Any, axes: Axes
) -> T:
    """Run `function` on each device's part of the arguments, and join the results' first axes.

    `dimensions` is a prefix of the arguments' tree: the dimension to split, or None.
    """
    specs = jax.tree.map(
        lambda at: PartitionSpec() if at is None else PartitionSpec(*[None] * at, axes),
        dimensions,
        is_leaf=lambda at: at is None,
    )
    mapped = jax.shard_map(
        function,
        mesh=mesh_of(arguments),
        in_specs=specs,
        out_specs=PartitionSpec(axes),
        axis_names=set(axes),
        check_vma=False,
    )
    return mapped(*arguments)


def is_sharded(x: Any) -> bool:
    """Whether this is a concrete array that no one device holds the whole of."""
    is_concrete = is_jax(x) and not isinstance(x, jax.core.Tracer)
    return is_concrete and not x.is_fully_replicated


def gathered(x: Any) -> Any:
    """The whole of an array on every device, or if it is concrete, on every process's host."""
    if isinstance(x, jax.core.Tracer):
        whole = NamedSharding(mesh_of(x), PartitionSpec())
        x = jax.sharding.reshard(x, whole) if explicit_axes(x) else x
        return lax.with_sharding_constraint(x, whole) if whole.mesh.auto_axes else x
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        with jax.enable_x64(True):
            return multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)


def _jax_arrays(tree: Any) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_jax(leaf)]
