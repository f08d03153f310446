"""The benchmark's judge, search, cache and report. Nothing here depends on a measured time."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.multiclass import OneVsRestClassifier

from benchmarks import interfaces, report, timing
from benchmarks.__main__ import NAMES, main
from benchmarks.data import DataOptions, Real, Simulation
from benchmarks.measure import Comparison, PeerResult, Result
from benchmarks.peers import Peer
from benchmarks.problem import Accuracy, NoOptimumError, Problem
from benchmarks.tuning import REQUIRED_GAP, TOLERANCES, Cache, Tuned, loosest_tolerance
from benchmarks.workloads import WORKLOADS

BINARY = Simulation("logistic", 300, 4)


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(timing, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(timing, "SHORTEST_SAMPLE_SECONDS", 0)


def tiny(name):
    """A workload's problem in miniature, with a penalty large enough to show if it is misread."""
    data = WORKLOADS[name].data
    data = replace(data, rows=300, features=4, l2=data.l2 and 0.05, fits=data.fits and 3)
    return data.draw(DataOptions())


def cells(text):
    lines = [line for line in text.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def test_features_are_standardised_and_correlated():
    X = replace(BINARY, features=20).draw(DataOptions()).X
    np.testing.assert_allclose([X.mean(0), X.std(0) - 1], 0, atol=1e-12)
    assert np.abs(np.corrcoef(X.T)[np.triu_indices(20, 1)]).mean() > 0.2


def test_seed_and_scale():
    first, again, other = (BINARY.draw(DataOptions(seed=seed)).X for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert BINARY.draw(DataOptions(scale=0.5)).X.shape == (150, 4)
    assert replace(BINARY, fits=6).draw(DataOptions(scale=0.5)).X.shape == (3, 300, 4)


@pytest.mark.parametrize("classes", [2, 5])
def test_balance_sets_the_share_of_the_last_class(classes):
    y = Simulation("softmax", 40_000, 4, classes=classes).draw(DataOptions(balance=0.05)).y
    assert np.mean(y == classes - 1) == pytest.approx(0.05, abs=0.004)


@pytest.mark.parametrize("fits", [None, 3])
def test_sorting_keeps_the_problem(fits):
    data = replace(BINARY, fits=fits)
    shuffled, ordered = data.draw(DataOptions()), data.draw(DataOptions(sort=True))
    assert np.all(np.diff(ordered.y) >= 0)
    np.testing.assert_allclose(ordered.solve(), shuffled.solve(), atol=1e-10)


@pytest.mark.parametrize("name", ["wide", "softmax", "one_vs_rest", "ols"])
def test_the_optimum_agrees_with_scikit_learn(name):
    problem = tiny(name)
    model = LogisticRegression(C=1 / (0.05 * 300), solver="newton-cholesky", tol=1e-13)
    model = {"ols": Ridge(0), "one_vs_rest": OneVsRestClassifier(model)}.get(name, model)
    model.fit(problem.X, problem.y)
    parts = getattr(model, "estimators_", [model])
    expected = np.hstack([problem.pack(part.coef_.T, part.intercept_) for part in parts])
    np.testing.assert_allclose(problem.solve(), expected, atol=1e-9)


def test_the_objective_is_the_mean_loss_plus_the_penalty():
    problem = tiny("softmax")
    model = LogisticRegression().fit(problem.X, problem.y)
    loss = log_loss(problem.y, model.predict_proba(problem.X))
    objective = problem.objective(problem.pack(model.coef_.T, model.intercept_))
    assert objective == pytest.approx(loss + 0.05 / 2 * np.sum(model.coef_**2), rel=1e-12)


def test_a_batch_is_judged_by_its_worst_fit():
    problem = tiny("vmap")
    optimum = problem.solve()
    theta = optimum.copy()
    theta[1] *= 1.01
    alone = Problem("logistic", problem.X[1], problem.y[1]).accuracy(theta[1], optimum[1])
    assert alone.gap > REQUIRED_GAP
    assert problem.accuracy(theta, optimum) == pytest.approx((alone.gap, 0.01))
    theta[1], theta[2] = optimum[1], np.nan
    with np.errstate(invalid="ignore"):
        assert not Tuned(None, *problem.accuracy(theta, optimum)).accurate


def test_separated_data_are_refused():
    X = np.array([[-2.0], [-1.0], [1.0], [2.0]])
    with pytest.raises(NoOptimumError, match="no finite optimum"):
        Problem("logistic", X, np.array([0.0, 0.0, 1.0, 1.0])).solve()


# The search and the command ignore the peers' warnings too, and measure their accuracy instead.
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["tall", "wide", "softmax", "one_vs_rest", "ols", "vmap"])
def test_every_peer_minimises_the_same_objective(name):
    problem = tiny(name)
    optimum = problem.solve()
    with jax.enable_x64(True):
        for peer in WORKLOADS[name].peers:
            theta = problem.pack(*peer.prepare(problem)(1e-7))
            assert problem.accuracy(theta, optimum).gap <= REQUIRED_GAP, peer.name


@pytest.mark.parametrize("loosest", TOLERANCES)
def test_the_search_finds_the_loosest_sufficient_tolerance(loosest):
    tuned = loosest_tolerance(lambda tol: Accuracy(REQUIRED_GAP * (tol / loosest), tol))
    assert tuned == Tuned(loosest, REQUIRED_GAP, loosest)


def test_the_search_reports_a_peer_that_never_arrives():
    tuned = loosest_tolerance(lambda tol: Accuracy(1e-3, 0.1))
    assert (tuned.tol, tuned.accurate) == (TOLERANCES[-1], False)


def test_the_cache_belongs_to_one_problem_and_environment(tmp_path):
    problem, tuned = tiny("wide"), Tuned(1e-4, 1e-9, 1e-5)
    Cache(tmp_path, "wide", problem, "v1").save("peer", tuned)
    assert Cache(tmp_path, "wide", tiny("wide"), "v1").load("peer") == tuned
    last_bits = replace(problem, X=np.nextafter(problem.X, 0))
    assert Cache(tmp_path, "wide", last_bits, "v1").load("peer") == tuned
    assert Cache(tmp_path, "wide", problem, "v2").load("peer") is None
    for change in ({"l2": 1.0}, {"X": -problem.X}, {"y": 1 - problem.y}):
        assert Cache(tmp_path, "wide", replace(problem, **change), "v1").load("peer") is None


def test_calls_take_turns_and_report_medians(monkeypatch):
    clock = iter([1, 20, 9, 10, 2, 30])
    monkeypatch.setattr(timing, "sample", lambda call: next(clock))
    assert timing.interleave({"a": None, "b": None}, 3, print) == {"a": 2, "b": 20}


def test_slow_and_inaccurate_peers_are_reported_but_not_raced(tmp_path, monkeypatch):
    problem = tiny("small")
    optimum, ran = problem.solve(), []
    cost = {"jaxreg": 1.0, "quick": 4.0, "close": 5.0, "slow": 40.0, "wrong": 0.1}

    def peer(name):
        def solve(tol):
            ran.append(name)
            return optimum[:-1] * (2 if name == "wrong" else 1), optimum[-1]

        return Peer("stand-in", name, lambda problem: solve)

    def fitter(X, y):
        ran.append("jaxreg")
        return type("Fit", (), {"params": (optimum[:-1], optimum[-1])})

    def clock(call):
        call()
        return cost[ran[-1]]

    def run(forget_times=False):
        peers = [peer(name) for name in cost if name != "jaxreg"]
        comparison = Comparison(problem, peers, Cache(tmp_path, "small", problem, ""))
        comparison.tune(forget_times)
        return comparison.run(fitter, 1)

    monkeypatch.setattr(timing, "sample", clock)
    first = run()
    assert first.fastest_peer.name == "stand-in quick"
    summary = [(result.seconds, result.interleaved) for result in first.peers]
    assert summary == [(4, True), (5, True), (40, False), (0.1, False)]
    ran.clear()
    assert run().peers == first.peers
    assert "slow" not in ran
    cost["slow"] = 2.0
    assert run(forget_times=True).fastest_peer.name == "stand-in slow"


def test_the_report_divides_the_fastest_peer_by_jaxreg():
    peers = [
        PeerResult("slow", Tuned(None, 0.0, 0.0), 9.0, False),
        PeerResult("quick", Tuned(1e-4, 2e-9, 3e-5), 2.0, True),
    ]
    result = Result(0.25, 0.5, 3.0, 7_000_000, 40_000_000, Accuracy(1e-14, 4e-8), peers)
    table = cells(report.markdown([report.Row("Tall", 10, result)], 5, "command", "machine"))
    accuracy = ["1e-14, 2e-09", "4e-08, 3e-05"]
    assert ["Tall", "0.25 s", "quick", "2 s", "8.0", "10", "4.0", *accuracy] in table
    assert ["Tall", "0.25 s", "0.5 s", "3 s", "7 MB", "40 MB", "1e-14"] in table
    assert ["", "slow", "9 s (one run)", "direct", "all", "0e+00", "0e+00"] in table


def test_the_command_runs_from_data_to_report(tmp_path, capsys):
    output = tmp_path / "speed.md"
    files = ["--cache", str(tmp_path), "--output", str(output)]
    main(["small", "--peer", "statsmodels", "--rounds", "1", *files])
    printed = capsys.readouterr()
    assert printed.out == output.read_text()
    assert "round 1" in printed.err
    row = dict(zip(*cells(printed.out)[0:3:2], strict=True))
    assert row["Fastest peer"].startswith("statsmodels")
    assert max(map(float, row["Gap: jaxreg, peer"].split(","))) <= REQUIRED_GAP
    assert f"jax {jax.__version__}" in printed.out


def test_the_formula_workload_agrees_with_statsmodels(capsys):
    main(["formula", "--rounds", "1"])
    header, _, linear, logistic = cells(capsys.readouterr().out)[:4]
    assert max(float(row[header.index("Difference")]) for row in (linear, logistic)) < 1e-4


@pytest.mark.parametrize("name", ["predict", "infer", "metrics", "estimators", "grad"])
def test_each_interface_agrees_with_its_peer(name, monkeypatch, capsys):
    monkeypatch.setattr(interfaces, "SIZES", [(300, 4)])
    main([name, "--rounds", "1"])
    _, _, *rows = cells(capsys.readouterr().out)
    assert rows
    assert max(float(row[-1]) for row in rows) < 1e-4


@pytest.mark.parametrize("name", ["cancer", "diabetes", "unscaled", "one_hot"])
def test_the_judge_handles_columns_as_they_come(name):
    data = WORKLOADS[name].data
    data = data if isinstance(data, Real) else replace(data, rows=3000, features=6)
    problem = data.draw(DataOptions(signal=0.5))  # A strong signal would separate a rare dummy.
    peer = WORKLOADS[name].peers[0]
    theta = problem.pack(*peer.prepare(problem)(1e-10))
    assert problem.accuracy(theta, problem.solve()).error < 1e-7


def test_list_names_every_workload(capsys):
    main(["--list"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == NAMES


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["huge"], "no workload is called 'huge'"),
        (["--balance", "1"], "must be above 0 and below 1"),
        (["--scale", "nan"], "must be above 0"),
        (["--rounds", "0"], "must be above 0"),
        (["--output", "missing/speed.md"], "there is no folder missing"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err
