"""A large NumPy X is read in place, wherever in memory it starts. The data is simulated."""

import jax
import numpy as np
import pytest
from data import fitter, simulate
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg.design import borrowed, dense
from jaxreg.design.borrowed import Borrowed
from jaxreg.models import program
from jaxreg.models.arrays import aligned_zeros

ROWS, COLUMNS = 3_000, 70


@pytest.fixture
def in_miniature(monkeypatch):
    monkeypatch.setattr(borrowed, "MIN_BORROWED_BYTES", 0)
    monkeypatch.setattr(dense, "_BLOCK_ELEMENTS", 0)


def starting_at(position, X):
    moved = aligned_zeros((X.size + position,), X.dtype)[position:].reshape(X.shape)
    moved[...] = X
    return moved


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("columns", [1, 3, 20])
def test_every_row_is_read_from_every_address(dtype, columns):
    X = np.arange(50 * columns, dtype=dtype).reshape(50, columns)
    read = jax.jit(lambda X: (X[jax.numpy.arange(50)], X[::7]))
    for position in range(16):
        view = Borrowed.of(moved := starting_at(position, X))
        assert np.shares_memory(view.values, moved)
        assert view.values.ctypes.data % 64 == 0
        whole, strided = read(view)
        assert_array_equal(whole, X)
        assert_array_equal(strided, X[::7])


@pytest.mark.usefixtures("in_miniature")
@pytest.mark.parametrize(
    ("model", "options"),
    [("linear", {}), ("logistic", {"l1": 0.01}), ("one_vs_rest", {"weights": np.arange(ROWS) % 3})],
)
def test_a_fit_is_that_of_a_copy_and_compiles_once(model, options, monkeypatch):
    X, y = simulate(model, n=ROWS, p=COLUMNS)
    expected = fitter(model)(np.asfortranarray(X), y, **options)
    traced, as_problem = [], program.as_problem
    monkeypatch.setattr(
        program, "as_problem", lambda *args: traced.append(type(args[0].X)) or as_problem(*args)
    )
    for position in (0, 2, 7):
        fit = fitter(model)(starting_at(position, X), y, **options)
        assert_allclose(fit.coef, expected.coef, atol=1e-9)
    assert traced == [Borrowed]


@pytest.mark.usefixtures("in_miniature")
@pytest.mark.parametrize("cell", [(0, 0), (ROWS // 2, 5), (ROWS - 1, COLUMNS - 1)])
def test_a_bad_value_is_found_at_either_end(cell):
    X, y = simulate("linear", n=ROWS, p=COLUMNS)
    X = starting_at(3, X)
    X[cell] = np.nan
    with pytest.raises(jaxreg.InputError, match=r"X\[{}, {}\]".format(*cell)):
        jaxreg.fit_linear(X, y)
