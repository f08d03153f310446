"""Compiling a function, with a bound on how many compiled programs the process keeps."""

import functools
import math
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np
from jax.extend.backend import get_backend
from jax.extend.core import get_opaque_trace_state

from jaxreg.backend.xp import holds_jax

# A program holds up to 1,500 memory maps, and Linux ends a process that has about 65,000.
MAX_PROGRAMS = 24
_ALIGNMENT = 64

_jitted: dict[Any, Any] = {}
_compiler_options: dict[Any, dict[str, Any]] = {}
_num_programs = 0

_OUTSIDE_TRACES = get_opaque_trace_state()
_staged_false = jax.jit(lambda: False)

# Once one large block has been freed, glibc keeps the memory of smaller ones. It would otherwise
# return each temporary to the system, and page faults would take a fifth of a first call.
np.empty(30 * 2**20, np.uint8)


def holds_tracer(values: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def is_staged() -> bool:
    """Whether JAX is recording a program, as it is under `jit` or `scan`."""
    return get_opaque_trace_state() != _OUTSIDE_TRACES and holds_tracer(_staged_false())


def is_traced(*values: Any) -> bool:
    """Whether a computation on these pytrees would be traced, and so cannot be inspected."""
    return get_opaque_trace_state() != _OUTSIDE_TRACES and (holds_tracer(values) or is_staged())


def run_at_once[T](function: Callable[..., T], *arrays: Any, **static: Any) -> T:
    """As in JAX, overflow and NaN are for the code to detect, and raise no warning."""
    with np.errstate(all="ignore"):
        return function(*arrays, **static)


def run_compiled[T](function: Callable[..., T], /, *arrays: Any, **static: Any) -> T:
    """`function` as one program. Its keyword arguments are static."""
    global _num_programs
    if _num_programs > MAX_PROGRAMS:
        forget_programs()
    if np.ndarray in map(type, jax.tree.leaves(arrays)) and not is_staged():
        # JAX returns before it has read NumPy's memory, which the caller may then change.
        arrays = jax.tree.map(_private_copy, arrays)
    program = _jit(function, tuple(static), is_program=True)
    if get_opaque_trace_state() == _OUTSIDE_TRACES:
        return cast(T, program(*arrays, **static))
    # An eager `vmap` compiles for each size of batch, without tracing the function again.
    counted, live = _num_programs, len(get_backend().live_executables())
    result = program(*arrays, **static)
    _num_programs = max(_num_programs, counted + (len(get_backend().live_executables()) > live))
    return cast(T, result)


def traced_once[T](function: Callable[..., T]) -> Callable[..., T]:
    """A part of many programs, which JAX need not trace anew for each."""

    @functools.wraps(function)
    def call(*arrays: Any) -> Any:
        return (_jit(function, (), is_program=False) if holds_jax(arrays) else function)(*arrays)

    return call


def with_wide_vectors[T](function: Callable[..., T]) -> Callable[..., T]:
    """For a program bound by exponentials, as XLA by default uses half of a 512-bit register."""
    _compiler_options[function] = {"xla_cpu_prefer_vector_width": 512}
    return function


def forget_programs() -> None:
    global _num_programs
    _num_programs = 0
    for jitted in list(_jitted.values()):
        jitted.clear_cache()


def _jit(function: Callable[..., Any], static: tuple[str, ...], is_program: bool) -> Any:
    if (key := (function, static, is_program)) not in _jitted:

        @functools.wraps(function)
        def counted(*arrays: Any, **options: Any) -> Any:
            global _num_programs
            _num_programs += is_program
            return function(*arrays, **options)

        options = _compiler_options.get(function)
        _jitted[key] = jax.jit(counted, static_argnames=static, compiler_options=options)
    return _jitted[key]


class Lent(np.ndarray):
    """A view that `run_compiled` does not copy, as its owner waits for the result."""


def _private_copy(x: Any) -> Any:
    if type(x) is not np.ndarray:
        return x
    if x.nbytes < 2**16:
        return x.copy()
    copy = aligned_empty(x.shape, x.dtype)
    copy[...] = x
    return copy


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An array whose memory JAX can use without a copy of its own, which is slower than NumPy's."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, offset=-memory.ctypes.data % _ALIGNMENT)
