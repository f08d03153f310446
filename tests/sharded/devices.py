"""Running tests in other processes, since a process fixes its devices when JAX starts."""

import contextlib
import functools
import importlib
import math
import multiprocessing
import queue
import re
import socket
import warnings

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

EXPLICIT, AUTO = AxisType.Explicit, AxisType.Auto
_TIMEOUT_SECONDS = 600


@contextlib.contextmanager
def processes(count, devices_each):
    """A function that makes the same call in each of `count` processes that share their devices."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    cache = jax.config.jax_compilation_cache_dir
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = [stack.enter_context(spawn.Pool(1)) for _ in range(count)]

        def in_each(function, arguments):
            # The first failure ends the wait, as the other processes may be waiting for that one.
            outcomes = queue.SimpleQueue()
            for pool, own in zip(pools, arguments, strict=True):
                pool.apply_async(function, own, callback=outcomes.put, error_callback=outcomes.put)
            for _ in pools:
                if error := outcomes.get(timeout=_TIMEOUT_SECONDS):
                    raise error

        in_each(_start, [(i, address, count, devices_each, cache) for i in range(count)])
        yield lambda *call: in_each(_call, [call] * count)


def _start(index, address, count, devices_each, cache):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices_each)
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    if count > 1:
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        # That service catches the signal with which the pool ends its process.
        jax.config.update("jax_enable_preemption_service", False)
        jax.distributed.initialize(
            address,
            count,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )


def _call(module, name, arguments):
    test = getattr(importlib.import_module(module), name).__wrapped__
    try:
        with warnings.catch_warnings(action="error"):
            test(None, **arguments)
    except BaseException as error:
        # A pool passes on only what is an Exception and can be pickled, as pytest's failure is not.
        raise AssertionError(repr(error)) from error


def elsewhere(test):
    """Run a test's body in the processes of its first argument, the fixture `workers`."""

    @functools.wraps(test)
    def send(workers, **arguments):
        workers(test.__module__, test.__name__, arguments)

    return send


def mesh(kind):
    return jax.make_mesh((jax.device_count(),), ("data",), (kind,))


def split(on, *arrays, spec=("data",)):
    """Sharded arrays, of which each process is given only its own part."""
    sharding = NamedSharding(on, PartitionSpec(*spec))
    return [jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for x in arrays]


def run(function, *arguments):
    """The result, and the type and size of each array that the devices exchange to get it."""
    program = jax.jit(function).lower(*arguments).compile()
    collective = r"= (.*?) (?:all-[a-z-]+|collective-[a-z-]+|reduce-scatter)\("
    exchanged = [
        (dtype, math.prod(int(length) for length in shape.split(",") if length))
        for result in re.findall(collective, program.as_text())
        for dtype, shape in re.findall(r"(\w+)\[([\d,]*)\]", result)
    ]
    return jax.block_until_ready(program(*arguments)), exchanged


def largest(exchanged, dtypes=None):
    return max(size for dtype, size in exchanged if dtypes is None or dtype in dtypes)


def assert_close(actual, expected, rtol=1e-4):
    """Each array agrees to within a share of its largest entry."""
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=rtol * np.nanmax(np.abs(wanted)))
