"""How much to work on at a time: a CPU wants what fits its cache, and an accelerator far more."""

import jax

# This makes a block of rows 128 MB in float32, enough to hide the cost of launching its kernels.
_ACCELERATOR_SCALE = 64


def is_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def for_platform(elements: int) -> int:
    """The size of a block or a chunk here, given the one that suits a CPU's cache."""
    return elements * _ACCELERATOR_SCALE if is_accelerator() else elements
