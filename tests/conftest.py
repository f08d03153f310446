import gc
import os
from importlib.util import find_spec
from pathlib import Path

import jax
import pytest
from hypothesis import settings

# Compiling takes most of the tests' time, so workers and later runs share the compiled programs.
if not jax.config.jax_compilation_cache_dir:
    jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parents[1] / ".cache/jax"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
# On a GPU, the first worker would otherwise reserve most of its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The benchmark's peers cannot be installed on every Python.
collect_ignore_glob = [] if find_spec("glum") else ["*benchmarks.py"]
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--quick-compile",
        action="store_true",
        help="compile several times faster, to slower code; skips the tests marked optimised",
    )


def pytest_configure(config):
    if config.getoption("--quick-compile"):
        chosen = config.option.markexpr
        config.option.markexpr = f"({chosen}) and not optimised" if chosen else "not optimised"
        os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"


def pytest_report_header():
    return f"JAX {jax.__version__} on {jax.devices()[0].device_kind}"


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True, scope="module")
def _room_for_programs():
    """Each compiled program maps memory many times, and Linux aborts a process at 65,530 maps."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()
