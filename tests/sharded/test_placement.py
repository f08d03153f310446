"""The caller's choice of device or mesh, on four virtual devices."""

import jax
import numpy as np
import pytest
from data import simulate
from devices import EXPLICIT, assert_close, elsewhere, mesh, processes, split

import jaxreg
from jaxreg.resampling.chunks import side_by_side

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def workers():
    with processes(1, devices_each=4) as call:
        yield call


@elsewhere
def test_every_chunk_runs_with_the_callers_settings(workers):
    def settings(members):
        [device] = jax.numpy.asarray(members).devices()
        return [device.id, jax.default_matmul_precision.value == "highest"]

    with jax.default_device(jax.devices()[2]), jax.default_matmul_precision("highest"):
        assert list(side_by_side(settings, np.arange(3))) == [[2, 1]] * 3


@elsewhere
def test_grad_within_set_mesh_needs_no_jit(workers):
    X, y = (a.astype(np.float32) for a in simulate("linear", n=40))
    rows = split(on := mesh(EXPLICIT), X, y, y / 2)
    with jax.set_mesh(on):
        slope = jax.grad(lambda shift: jaxreg.fit_linear(*rows[:2], offset=shift).coef[0])(rows[2])
    assert_close(slope, -np.linalg.pinv(np.c_[np.ones(40), X])[1], 1e-3)
