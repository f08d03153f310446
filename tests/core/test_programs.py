"""A process keeps a bounded number of compiled programs, and so of memory maps."""

import gc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data import simulate
from jax.extend.backend import get_backend
from ways import compilations, compiled, slow

import jaxreg
from jaxreg.backend import programs

MAPS = Path("/proc/self/maps")


def fit_at_once(X, y):
    return jaxreg.fit_linear(np.asarray(X), y)


CALLS = {
    "fit": jaxreg.fit_linear,
    "predict": lambda X, y: jaxreg.predict(fit_at_once(X, y), X),
    "infer": lambda X, y: jaxreg.infer(fit_at_once(X, y), X, y),
    "path": lambda X, y: jaxreg.fit_path(X, y, l2=[1.0, 0.1]),
    "vmap": lambda X, y: jax.vmap(lambda l2: jaxreg.fit_linear(X, y, l2=l2).coef)(jnp.ones(2)),
    "grad": lambda X, y: jax.grad(lambda l2: jaxreg.fit_linear(X, y, l2=l2).loss)(1.0),
}


def held():
    gc.collect()
    return np.array([len(get_backend().live_executables()), MAPS.read_bytes().count(b"\n")])


@pytest.mark.slow
@pytest.mark.skipif(not MAPS.exists(), reason="counts Linux's memory maps")
@pytest.mark.parametrize("name", ["fit", "predict", *slow("infer", "path", "vmap", "grad")])
def test_many_shapes_hold_no_more_than_a_few(name, monkeypatch):
    def after(*sizes):
        for n in sizes:
            X, y = (a.astype(np.float32) for a in simulate("linear", n=n))
            jax.block_until_ready(CALLS[name](compiled(X), y))
        return held()

    after(30)
    programs.forget_programs()
    start = held()
    two_shapes = after(31, 32) - start
    assert (two_shapes >= 2).all()
    monkeypatch.setattr(programs, "MAX_PROGRAMS", 1)
    assert (after(*range(33, 38)) - start <= 1.5 * two_shapes).all()


def test_a_program_is_kept_below_the_bound_and_made_again_after_it(monkeypatch):
    monkeypatch.setattr(programs, "MAX_PROGRAMS", 3)
    programs.forget_programs()

    def count(*sizes):
        with compilations() as names:
            for n in sizes:
                assert programs.run_compiled(jnp.sum, np.ones(n, np.float32)) == np.float32(n)
        return names.count("jit(sum)")

    assert count(1, 2, 3, 1, 2, 3) == 3
    assert count(4, 1) == 2


def test_each_size_of_an_eager_batch_counts_as_a_program(monkeypatch):
    monkeypatch.setattr(programs, "MAX_PROGRAMS", 3)
    programs.forget_programs()

    def count(*sizes):
        with compilations() as names:
            for n in sizes:
                jax.vmap(lambda x: programs.run_compiled(jnp.prod, x))(
                    compiled(np.ones((n, 2), "f"))
                )
        return sum("prod" in name for name in names)

    assert count(1, 2, 3, 1, 2, 3) == 3
    assert count(4, 1) == 2


@pytest.mark.optimised
def test_a_batch_does_no_safeguarded_work_outside_the_loop_over_its_failures():
    fits = jax.vmap(lambda X, y: jaxreg.fit_logistic(X, y).coef, (None, 0))
    program = jax.jit(fits).lower(np.ones((60, 3), "f4"), np.ones((4, 60), "f4")).compile()
    loops = [x for x in program.as_text().partition("ENTRY")[2].splitlines() if " while(" in x]
    assert loops
    assert [loop for loop in loops if "safeguarded" in loop] == []
