"""Special functions, and an exponential that stays finite."""

import math
from importlib import import_module
from typing import Any

import numpy as np
from jaxtyping import Array

from jaxreg.backend import xp


def special(name: str) -> xp.Function:
    """SciPy's function or JAX's, which is imported when it is first called."""

    def from_module(module: str) -> Any:
        return lambda x: getattr(import_module(module), name)(x)

    return xp.either(from_module("scipy.special"), from_module("jax.scipy.special"))


def huge(like: Array) -> float:
    """A loss that no optimum has. Unlike infinity, it vanishes in a row of weight 0."""
    return math.sqrt(np.finfo(like.dtype).max)


def finite_exp(z: Array) -> Array:
    return xp.exp(xp.minimum(z, math.log(huge(z))))
