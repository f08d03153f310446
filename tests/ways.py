"""The two ways to run a call, which the type of X chooses: `fit(way(X), y)`."""

import contextlib
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental.sparse import BCOO
from scipy import sparse

from jaxreg.backend.programs import forget_programs
from jaxreg.solvers import plan


def at_once(X):
    return X


def compiled(X):
    """The same numbers in JAX's array, dense or sparse, whose precision the call then keeps."""
    with jax.enable_x64(True):
        if sparse.issparse(X):
            X = X.tocoo(copy=True)
            return BCOO(jax.device_put((X.data, np.stack(X.coords, 1))), shape=X.shape)
        return jax.device_put(X.copy())


def slow(*cases):
    """Parameters that are left to `make test-full`."""
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.slow)
        for case in cases
    ]


both_ways = pytest.mark.parametrize("way", [at_once, compiled])


def both_ways_with(names, cases, quick=()):
    """Each case both ways. Compiling is dear, so that is slow unless the case is among `quick`."""
    parameters = [
        pytest.param(
            way,
            *(case if isinstance(case, tuple) else [case]),
            marks=[pytest.mark.slow] * (way is compiled and case not in quick),
        )
        for case in cases
        for way in (at_once, compiled)
    ]
    return pytest.mark.parametrize(("way", *names.split()), parameters)


both_ways_in_full = both_ways_with("", [()])
both_ways_optimised = pytest.mark.parametrize(
    "way", [at_once, pytest.param(compiled, marks=pytest.mark.optimised)]
)


@contextlib.contextmanager
def compilations():
    """A list that gains the name of each program that JAX compiles, or fetches from its cache."""
    names = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@contextlib.contextmanager
def planned(**changes):
    """Override the plan, so that a small problem takes a route that is meant for large ones."""
    choose = plan.choose
    forget_programs()
    try:
        with mock.patch.object(plan, "choose", lambda problem: choose(problem)._replace(**changes)):
            yield
    finally:
        forget_programs()
