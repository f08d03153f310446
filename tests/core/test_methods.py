"""Which method solves a problem, and that it does so alone: the fallback would hide a fault."""

import contextlib
import pkgutil
from typing import NamedTuple, get_args
from unittest import mock

import jax
import numpy as np
import pytest
from data import MODELS, fit_without_fallback, fitter, reference, simulate, standardised_error
from optimality import distance_to_optimum
from scipy import sparse
from ways import both_ways, both_ways_in_full, both_ways_with, planned

import jaxreg
from jaxreg import Status
from jaxreg.models.call import read_call
from jaxreg.models.program import as_problem
from jaxreg.solvers import least_squares, plan, shared

TOL = {np.float64: 1e-6, np.float32: 1e-3}


class Route(NamedTuple):
    model: str
    shape: tuple[int, int]
    options: dict
    # What the plan must say. True also stands for any positive count.
    plan: dict
    # What must then run, within jaxreg.solvers.
    runs: tuple[str, ...]
    density: float = 1


LBFGS, RIDGE = "fast.solve_by_lbfgs", {"l2": 0.1}
PROXIMAL, ORTHANT = "lasso.solve.ProximalNewton", "lasso.solve.OrthantNewton"
ROUTES = {
    "refined least squares": Route(
        "linear",
        (60, 3),
        {},
        {"method": "least_squares", "is_refined": True},
        ("least_squares.refine",),
    ),
    "least squares": Route(
        "linear",
        (2000, 10),
        {},
        {"method": "least_squares", "is_refined": False, "is_rough": False},
        ("fast.least_squares",),
    ),
    "rough least squares": Route(
        "linear",
        (60_000, 12),
        {},
        {"method": "least_squares", "is_rough": True},
        ("fast.least_squares",),
    ),
    "Newton": Route("logistic", (60, 3), {}, {"method": "newton"}, ("fast.solve_by_newton",)),
    "Newton for softmax": Route(
        "softmax", (60, 3), {}, {"method": "newton"}, ("fast.solve_by_newton",)
    ),
    "L-BFGS": Route(
        "logistic",
        (800, 120),
        RIDGE,
        {"method": "lbfgs", "is_rough": False, "hessian_rows": 0},
        (LBFGS,),
    ),
    "rough L-BFGS": Route(
        "logistic",
        (3000, 120),
        {},
        {"method": "lbfgs", "is_rough": True, "hessian_rows": 0},
        ("quasi_newton.Subsample",),
    ),
    "subsample and warm start": Route(
        "logistic",
        (60_000, 12),
        {},
        {"method": "lbfgs", "hessian_rows": True, "warm_start_rows": True},
        ("quasi_newton.Subsample", "quasi_newton.bare_newton"),
    ),
    "shared passes": Route(
        "one_vs_rest", (8000, 70), {}, {"method": "lbfgs", "fits_per_pass": 7}, (LBFGS,)
    ),
    "joint Hessian": Route(
        "softmax", (1000, 50), {}, {"method": "lbfgs", "is_joint": True}, ("hessian.joint_hessian",)
    ),
    "Kronecker Hessian": Route(
        "softmax",
        (1000, 120),
        RIDGE,
        {"method": "lbfgs", "is_joint": False},
        ("hessian.exact_along_signal",),
    ),
    "dual least squares": Route(
        "linear", (70, 300), RIDGE, {"method": "dual"}, ("fast.solve_dual",)
    ),
    "dual": Route("logistic", (70, 300), RIDGE, {"method": "dual"}, ("fast.solve_dual",)),
    "row space": Route(
        "softmax", (70, 400), RIDGE, {"method": "row_space"}, ("fast.solve_in_row_space",)
    ),
    "row space of a nearly square X": Route(
        "softmax", (140, 200), RIDGE, {"method": "row_space"}, ("fast.solve_in_row_space",)
    ),
    "no row space for so few more columns": Route(
        "softmax", (150, 200), RIDGE, {"method": "lbfgs"}, (LBFGS,)
    ),
    "matrix-free softmax": Route(
        "softmax",
        (120, 4200),
        RIDGE,
        {"method": "matrix_free", "is_matrix_free": True},
        ("fast.solve_matrix_free",),
        density=0.01,
    ),
    "matrix-free": Route(
        "logistic",
        (120, 4200),
        RIDGE,
        {"method": "matrix_free", "is_matrix_free": True},
        ("fast.solve_matrix_free",),
        density=0.01,
    ),
    "lasso": Route(
        "logistic", (60, 3), {"l1": 0.01}, {"method": "lasso", "working_set": 4}, (PROXIMAL,)
    ),
    "lasso in a working set": Route(
        "linear", (30, 2000), {"l1": 0.05}, {"method": "lasso", "working_set": 64}, (PROXIMAL,)
    ),
    "lasso beyond its working set": Route(
        "linear",
        (30, 2000),
        {"l1": 0.003, "l2": 0.1},
        {"method": "lasso", "working_set": 64},
        (PROXIMAL, ORTHANT),
    ),
}
# Too large to solve here. The tests below force the same plans on small problems.
LARGE = [
    ("logistic", (20_000, 2000), {"l1": 0.1}, {"method": "lasso", "working_set": 1}),
    ("logistic", (20_000, 10_000), RIDGE, {"method": "matrix_free", "is_matrix_free": True}),
    ("softmax", (60, 3), {}, {"is_joint_if_safeguarded": True}),
    ("softmax", (100_000, 3000), {}, {"is_joint_if_safeguarded": False}),
]


def assert_planned(expected, model, X, y, options):
    inputs, spec, _ = read_call(model, X, y, options)
    chosen = plan.choose(as_problem(inputs, spec))._asdict()
    found = {k: bool(chosen[k]) if v is True else chosen[k] for k, v in expected.items()}
    assert found == expected


def problem_for(route, dtype=np.float64):
    X, y = simulate(route.model, n=route.shape[0], p=route.shape[1], signal=2)
    X = (X * (np.random.default_rng(0).random(X.shape) < route.density)).astype(dtype)
    return X if route.density == 1 else sparse.csr_array(X), y.astype(dtype)


def error_of(fit, model, X, y, **options):
    X = X.toarray() if sparse.issparse(X) else X
    if "l1" in options:
        return distance_to_optimum(model, fit, X, y, **options)
    if X.shape[1] <= len(X):
        return standardised_error(fit, reference(model, X, y, **options), X)
    # A ridge fit lies in the span of the rows.
    basis = np.linalg.qr(X.T.astype(float))[0]
    theta = reference(model, X @ basis, y, **options)
    return standardised_error(fit, np.concatenate([theta[:1], basis @ theta[1:]]), X)


@contextlib.contextmanager
def must_run(*names):
    jax.clear_caches()  # A compiled function is called only while it is traced.
    with contextlib.ExitStack() as stack:
        paths = [f"jaxreg.solvers.{name}" for name in names]
        spies = {
            path: stack.enter_context(mock.patch(path, wraps=pkgutil.resolve_name(path)))
            for path in paths
        }
        yield
    assert [path for path, spy in spies.items() if not spy.called] == []


def test_every_method_and_switch_has_a_case():
    plans = [route.plan for route in ROUTES.values()] + [case[-1] for case in LARGE]
    assert {chosen["method"] for chosen in plans if "method" in chosen} == {*get_args(plan.Method)}
    switches = {*plan.Plan._fields} - {*plan.Plan._field_defaults}
    assert {name for chosen in plans for name in chosen} == switches


@pytest.mark.parametrize("name", ROUTES)
def test_the_plan_picks_the_route(name):
    route = ROUTES[name]
    assert_planned(route.plan, route.model, *problem_for(route), route.options)


@pytest.mark.parametrize(("model", "shape", "options", "expected"), LARGE)
def test_the_plan_for_a_large_problem(model, shape, options, expected):
    y = np.arange(shape[0]) % (3.0 if model == "softmax" else 2.0)
    assert_planned(expected, model, np.broadcast_to(1.0, shape), y, options)


@both_ways_with(
    "name dtype",
    [
        (name, dtype)
        for name in ROUTES
        for dtype in TOL
        if dtype is np.float64 or "rough" not in name
    ],
    quick=[(name, np.float64) for name in ("least squares", "Newton", "L-BFGS", "dual", "lasso")],
)
def test_the_fast_method_alone_is_right(way, name, dtype):
    route = ROUTES[name]
    X, y = problem_for(route, dtype)
    with must_run(*route.runs):
        fit = fit_without_fallback(route.model, way(X), y, **route.options)
    assert fit.status == Status.OK
    assert error_of(fit, route.model, X, y, **route.options) <= TOL[dtype]


@pytest.mark.parametrize("dtype", TOL)
def test_separate_fits_that_share_their_passes_are_those_made_alone(dtype):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(20_000, 40)) + 50 * (np.arange(40) == 3)).astype(dtype)
    y = (X[:, :6] - X[:, :6].mean(0) + rng.gumbel(size=(len(X), 6))).argmax(1)
    weights, offset = rng.integers(0, 3, len(X)), rng.normal(size=(len(X), 6)).astype(dtype)
    with mock.patch.object(shared, "_evaluate_all", wraps=shared._evaluate_all) as passes:
        fit = fit_without_fallback("one_vs_rest", X, y, weights=weights, offset=offset)
    assert fit.status == Status.OK
    assert 0 < passes.call_count <= fit.steps + 5
    for k in range(6):
        alone = jaxreg.fit_logistic(X, y == k, weights=weights, offset=offset[:, k])
        np.testing.assert_allclose(fit.coef[:, k], alone.coef, atol=2 * TOL[dtype])


@pytest.mark.parametrize("dtype", TOL)
def test_several_responses_share_one_gram_matrix(dtype):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(10_000, 30)) + 50 * (np.arange(30) == 3)).astype(dtype)
    y = ((X[:, :4] + rng.normal(size=(len(X), 4))) * [1, 1e3, 1e-3, 1] + [0, 0, 0, 99]).astype(
        dtype
    )
    weights = rng.integers(1, 3, len(X))
    with mock.patch.object(least_squares, "whiten_gram", wraps=least_squares.whiten_gram) as spy:
        fit = fit_without_fallback("linear", X, y, weights=weights)
    assert fit.status == Status.OK
    assert len({id(call.args[3]) for call in spy.call_args_list}) == 1
    for k in range(4):
        expected = reference("linear", X, y[:, k], weights)[1:]
        assert abs(fit.coef[:, k] - expected).max() <= TOL[dtype] * abs(expected).max()


@both_ways_with("model", MODELS[:3])
def test_the_orthant_lasso_alone_is_right(way, model):
    X, y = simulate(model, n=200, p=20)
    with planned(working_set=1), must_run(ORTHANT):
        fit = fit_without_fallback(model, way(X), y, l1=0.05)
    assert fit.status == Status.OK
    assert 0 < np.count_nonzero(fit.coef) < fit.coef.size
    assert error_of(fit, model, X, y, l1=0.05) <= 1e-6


@both_ways_with("model", MODELS[:3])
def test_the_matrix_free_method_alone_is_right_on_dense_rows(way, model):
    X, y = simulate(model, n=200, p=20)
    with planned(method="matrix_free", is_matrix_free=True), must_run("fast.solve_matrix_free"):
        fit = fit_without_fallback(model, way(X), y, l2=0.01)
    assert fit.status == Status.OK
    assert error_of(fit, model, X, y, l2=0.01) <= 1e-6


@both_ways_in_full
def test_the_safeguarded_method_needs_no_joint_hessian(way):
    X, y = simulate("softmax", n=200, p=8)
    expected = np.insert(reference("softmax", X[:, :7], y), 8, 0, axis=0)
    X[:, 7] = X[:, 0]
    with planned(is_joint_if_safeguarded=False), pytest.warns(jaxreg.CollinearityWarning):
        fit = fitter("softmax")(way(X), y)
    assert standardised_error(fit, expected, X) <= 1e-6


@pytest.mark.parametrize(
    ("name", "without"),
    [
        ("subsample and warm start", {"warm_start_rows": 0}),
        ("joint Hessian", {"is_joint": False}),
        ("L-BFGS", {"method": "matrix_free"}),
    ],
)
def test_what_only_steers_saves_steps(name, without):
    """If one of these broke, the answer would still be right."""
    route = ROUTES[name]
    X, y = problem_for(route)
    fit = fit_without_fallback(route.model, X, y, **route.options)
    with planned(**without):
        assert fit.steps < fit_without_fallback(route.model, X, y, **route.options).steps


@pytest.mark.parametrize(("name", "steps"), [("rough least squares", 2), ("rough L-BFGS", 20)])
def test_a_float32_gram_matrix_is_all_that_a_rough_method_takes(name, steps):
    route, types = ROUTES[name], set()
    gram = jaxreg.design.block.Block.gram

    def recorded(block, weights):
        types.add(block.Z.dtype.name)
        return gram(block, weights)

    with mock.patch.object(jaxreg.design.block.Block, "gram", recorded):
        fit = fit_without_fallback(route.model, *problem_for(route))
    assert types == {"float32"}
    assert fit.steps <= steps


@both_ways_with("model", MODELS, quick=["logistic"])
def test_a_plain_call_needs_no_fallback(way, model):
    with mock.patch("jaxreg.models.fitters.solve_safeguarded", side_effect=AssertionError):
        X, y = simulate(model)
        assert error_of(fitter(model)(way(X), y), model, X, y) <= 1e-6


@both_ways
@pytest.mark.parametrize("fault", ["separated", "collinear", "not a number"])
def test_the_fast_method_certifies_nothing_doubtful(way, fault):
    X, y = simulate("logistic")
    X[:, 2] = {"separated": y, "collinear": 2 * X[:, 0], "not a number": np.nan}[fault]
    assert fit_without_fallback("logistic", way(X), y).status != Status.OK


@both_ways_with(
    "model penalty",
    [(model, penalty) for model in MODELS[:4] for penalty in ("l1", "l2")],
    quick=[("linear", "l2"), ("logistic", "l2"), ("logistic", "l1")],
)
def test_the_fast_path_alone_is_right(way, model, penalty):
    (X, y), grid = simulate(model, signal=2), np.geomspace(0.3, 1e-3, 6)
    with mock.patch("jaxreg.tuning.sweep.follow", side_effect=AssertionError("fell back")):
        path = jaxreg.fit_path(way(X), y, model, **{"l1": 0} | {penalty: grid})
    for fit, strength in zip(jax.device_get(path), grid, strict=True):
        assert error_of(fit, model, X, y, **{penalty: strength}) <= 1e-6
