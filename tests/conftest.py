from pathlib import Path

import jax
import pytest
from hypothesis import settings

# Compiling takes most of the tests' time, so workers and later runs share the compiled programs.
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parents[1] / ".cache" / "jax"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
