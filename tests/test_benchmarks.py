"""The benchmark's judge, search, cache and report. Nothing here depends on a measured time."""

import os
import pickle
import shutil
import time
from dataclasses import dataclass, replace
from functools import partial

import jax
import joblib
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.multiclass import OneVsRestClassifier

from benchmarks import against, measure, r, report, sparse, timing
from benchmarks.__main__ import ROOT, cache_path, describe_run, main
from benchmarks.contest import Contest, Peer
from benchmarks.data import DataOptions, Real, Simulation
from benchmarks.measure import Side
from benchmarks.problem import Accuracy, NoOptimumError, Problem
from benchmarks.processes import Worker, WorkerError
from benchmarks.tuning import REQUIRED_GAP, TOLERANCES, Cache, Tuned, loosest_tolerance
from benchmarks.workloads import WORKLOADS

BINARY = Simulation("logistic", 300, 4)
ACCURACY = "Accuracy: jaxreg, peer"

# The workers ignore the peers' warnings too, and measure their accuracy instead.
pytestmark = pytest.mark.filterwarnings("ignore")


class LocalWorker:
    """Stands in for a process."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def load(self, prepare, file, x64):
        self.x64, prepare = x64, pickle.loads(pickle.dumps(prepare))
        with jax.enable_x64(x64):
            self.function = prepare(joblib.load(file))

    def time(self, *args, threads=None, repeat=False, limit=None):
        with jax.enable_x64(self.x64):
            return timing.measure(partial(self.function, *args))


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(timing, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(report, "environment", lambda: "A machine.")


@pytest.fixture
def local(monkeypatch):
    monkeypatch.setattr(measure, "Worker", LocalWorker)


def tiny(name):
    """A workload's problem in miniature, with a penalty large enough to show if it is misread."""
    data = WORKLOADS[name].data
    data = replace(data, rows=300, features=4, l2=data.l2 and 0.05, fits=data.fits and 3)
    return data.draw(DataOptions())


def test_features_are_standardised_and_correlated():
    X = replace(BINARY, features=20).draw(DataOptions()).X
    np.testing.assert_allclose([X.mean(0), X.std(0) - 1], 0, atol=1e-12)
    assert np.abs(np.corrcoef(X.T)[np.triu_indices(20, 1)]).mean() > 0.2


def test_seed_and_scale():
    first, again, other = (BINARY.draw(DataOptions(seed=seed)).X for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert replace(BINARY, rows=4000).draw(DataOptions(scale=0.5)).X.shape == (2000, 4)
    assert BINARY.draw(DataOptions(scale=0.5)).X.shape == (300, 4)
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
    model = LogisticRegression(alpha=0.05 * 300, solver="newton-cholesky", tol=1e-13)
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
        assert not problem.accuracy(theta, optimum).gap <= REQUIRED_GAP


def test_separated_data_are_refused():
    X = np.array([[-2.0], [-1.0], [1.0], [2.0]])
    with pytest.raises(NoOptimumError, match="no finite optimum"):
        Problem("logistic", X, np.array([0.0, 0.0, 1.0, 1.0])).solve()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tall", "wide", "softmax", "one_vs_rest", "ols", "vmap"])
def test_every_peer_minimises_the_same_objective(name):
    problem = tiny(name)
    optimum = problem.solve()
    with jax.enable_x64(True):
        for peer in WORKLOADS[name].rivals:
            theta = problem.pack(*peer.prepare(problem)(1e-7))
            assert problem.accuracy(theta, optimum).gap <= REQUIRED_GAP, peer.name


def test_a_start_does_not_change_the_optimum():
    problem = tiny("wide")
    for start in (np.full((5, 1), 0.3), np.full((5, 1), np.nan)):
        np.testing.assert_allclose(problem.solve(start), problem.solve(), atol=1e-12)


@pytest.mark.parametrize("name", ["cancer", "diabetes", "unscaled", "one_hot"])
def test_the_judge_handles_columns_as_they_come(name):
    data = WORKLOADS[name].data
    data = data if isinstance(data, Real) else replace(data, rows=3000, features=6)
    problem = data.draw(DataOptions(signal=0.5))  # A strong signal would separate a rare dummy.
    peer = WORKLOADS[name].rivals[0]
    theta = problem.pack(*peer.prepare(problem)(1e-10))
    assert problem.accuracy(theta, problem.solve()).error < 1e-7


def test_probes_of_layers_are_judged_against_each_layers_optimum():
    contest = replace(small_version("probe_layers"), rows=100, l2=0.05)
    problem = contest.draw(DataOptions())
    assert (problem.X.shape, problem.X.dtype) == ((8, 100, 16), np.float32)
    optima = np.array([replace(problem, X=X).solve() for X in problem.X])
    judge = contest.judge(problem, None)
    assert judge((optima[:, :-1], optima[:, -1])).error < 1e-7
    optima[3] *= 1.01
    assert judge((optima[:, :-1], optima[:, -1])).gap > REQUIRED_GAP


def test_zipf_text_is_uneven_in_its_rows_and_its_columns():
    X, _ = sparse.simulate_text(2000, 50_000, True, DataOptions())
    lengths, counts = np.diff(X.indptr), np.bincount(X.indices)
    assert 45 < lengths.mean() < 55
    assert lengths.max() > 5 * lengths.mean()
    assert counts.max() > 0.8 * 2000


def test_the_search_finds_the_loosest_sufficient_tolerance():
    for loosest in TOLERANCES:
        found = loosest_tolerance(lambda tol, best=loosest: REQUIRED_GAP * (tol / best) ** 2)
        assert found == loosest


@pytest.mark.parametrize("gap", [1e-3, np.nan])
def test_the_search_reports_a_peer_that_never_arrives(gap):
    assert loosest_tolerance(lambda tol: gap) is None


def test_the_cache_belongs_to_one_workload_machine_and_kind_of_data(tmp_path, monkeypatch):
    def cache(**options):
        return Cache(cache_path(tmp_path, describe_run(DataOptions(**options))))

    tuned = {"peer": Tuned(1e-4, 0.5, "1 thread")}
    cache().save("wide", tuned)
    assert cache().load("wide") == tuned
    assert cache().load("tall") == cache(seed=1).load("wide") == cache(sort=True).load("wide") == {}
    monkeypatch.setattr(report, "environment", lambda: "Another machine.")
    assert cache().load("wide") == {}


@dataclass(frozen=True)
class Pretend(Contest):
    """Each side is only a name. The answer of the one called "wrong" is far from the optimum."""

    names: tuple[str, ...]

    def describe(self, options):
        return "Pretend"

    def draw(self, options):
        return None

    def ours(self, data, place):
        return "jaxreg"

    def peers(self, data):
        peer = partial(Peer, threads=["all threads"])
        return [peer(n, lambda _, n=n: n, compiles=n == "jitted") for n in self.names]

    def judge(self, data, ours):
        return lambda answer: Accuracy(1 if answer == "wrong" else 0, 0)


@pytest.fixture
def pretend(monkeypatch):
    """Workers with made-up times, and a log of each call's side and whether it was the first."""
    log, cost = [], {"jaxreg": 0.25, "quick": 1, "close": 1.05, "slow": 9, "wrong": 0.1}
    cost["jitted"] = 0.5

    class PretendWorker(LocalWorker):
        def load(self, prepare, file, x64):
            self.name, self.is_new = prepare(None), True

        def time(self, *args, threads=None, repeat=False, limit=np.inf):
            log.append((self.name, self.is_new))
            seconds = cost[self.name] + 3 * (self.name == "jitted" and self.is_new)
            self.is_new = False
            return timing.Run(seconds, self.name) if seconds <= limit else None

    monkeypatch.setattr(measure, "Worker", PretendWorker)
    return log


def test_first_calls_take_turns_in_new_processes_without_the_hopeless_peers(pretend):
    contest, cache = Pretend(("quick", "close", "slow", "wrong")), Cache()
    first = contest.run(DataOptions(), 2, cache)
    assert (first[0]["Fastest peer"], first[0]["Ratio"]) == ("quick (tol 1)", "4")
    assert pretend.count(("slow", True)) == 1
    pretend.clear()
    assert contest.run(DataOptions(), 2, cache) == first
    assert pretend == [("jaxreg", True), ("quick", True), ("close", True)] * 2


def test_a_peer_pays_for_compiling_on_a_first_call_only(pretend):
    contest = Pretend(("quick", "jitted"), compiled_goal=2)
    [first], [later] = (contest.run(DataOptions(), 1, compiled=flag) for flag in (False, True))
    assert (first["Ratio"], later["Ratio"]) == ("4", "2")


def test_a_peer_that_is_not_installed_is_named_and_not_run(pretend, monkeypatch):
    monkeypatch.setenv("PATH", "")
    absent = r.peer("missing::fit", dict, "fit()")
    peers = Pretend.peers
    monkeypatch.setattr(Pretend, "peers", lambda self, data: [absent, *peers(self, data)])
    [row] = Pretend(("quick",)).run(DataOptions(), 1)
    assert row["Fastest peer"] == "quick (tol 1); R's missing::fit is not installed"


def test_slow_sides_get_fewer_rounds(pretend):
    assert Pretend(("slow",)).run(DataOptions(), 3)[0]["Runs"] == "3, 1"


def test_a_peer_that_is_given_up_bounds_the_ratio(pretend, monkeypatch):
    monkeypatch.setattr(Pretend, "patience", 2)
    assert Pretend(("slow",)).run(DataOptions(), 1)[0]["Ratio"] == ">8"


def test_the_report_puts_headlines_first_and_misses_first_within_them():
    def row(ratio, is_headline, gap=1e-14):
        contest = Pretend((), required=2, goal=4, is_headline=is_headline)
        ours = Side("jaxreg", 0.25, 3, Accuracy(gap, 0), 7_000_000)
        return report.cells(contest, "W", (ours, Side("P", ratio / 4, 2, Accuracy(2e-9, 0))), False)

    rows = {"a": row(3, False), "b": row(8, True), "c": row(1, False), "d": row(1.5, True)}
    rows |= {"e": row(9, False, gap=1e-3)}
    header, tables = report.parse(report.markdown("Header", {report.FIRST_CALLS: rows}))
    assert (header, tables) == ("Header", {report.FIRST_CALLS: rows})
    assert [(name, row["Verdict"]) for name, row in tables[report.FIRST_CALLS].items()] == [
        ("d", "**MISS**"),
        ("b", "goal met"),
        ("c", "**MISS**"),
        ("e", "**INACCURATE**"),
        ("a", "below goal"),
    ]
    shown = [
        "**W**",
        "8",
        "2",
        "4",
        "goal met",
        "0.25 s",
        "2 s",
        "P",
        "1e-14, 2e-09",
        "7 MB",
        "3, 2",
    ]
    assert list(rows["b"].values()) == shown


def test_rows_are_merged_into_a_report_of_the_same_data_only(local, tmp_path, capsys):
    output = tmp_path / "speed.md"
    common = ["--rounds", "1", "--cache", str(tmp_path), "--output", str(output)]
    main(["r2_small", *common])
    capsys.readouterr()
    main(["f1_s*", *common])
    assert capsys.readouterr().out == (text := output.read_text())
    assert report.parse(text)[1][report.FIRST_CALLS].keys() == {"r2_small", "f1_small"}
    with pytest.raises(SystemExit, match="other data"):
        main(["r2_small", "--seed", "1", *common])
    assert output.read_text() == text


def test_a_failure_is_reported_and_the_rest_go_on(local, tmp_path, capsys, monkeypatch):
    def refuse(*_):
        raise NoOptimumError

    monkeypatch.setattr(Problem, "solve", refuse)
    with pytest.raises(SystemExit, match="Failed: three_classes"):
        main(["three_classes", "r2_small", "--only", "first", "--cache", str(tmp_path)])
    rows = report.parse(capsys.readouterr().out)[1][report.FIRST_CALLS]
    assert rows["three_classes"]["Verdict"] == "**FAILED**"
    assert rows["r2_small"]["Ratio"]


def small_version(name):
    contest = WORKLOADS[name]
    if name in ("lasso", "lasso_quick", "logistic_lasso", "cv"):
        return replace(contest, data=replace(contest.data, rows=300, features=4))
    if name.startswith(("probe", "head")):
        return replace(contest, width=16 if name.startswith("probe") else 4)
    return replace(contest, rows=300) if name.startswith("formula") else contest


_AGREEING = [
    *(name for name in WORKLOADS if name.endswith("_small") and WORKLOADS[name].goal),
    *("groups", "formulas", "formula_ols", "lasso", "cv", "stream", "ols_growth"),
    *("probe_broad", "ordinal", "conditional"),
]
_SLOW = ["logistic_lasso", "script", "stream_ols", "absorbed"]
_SLOW += ["formula_ordinal", "formula_conditional"]


@pytest.mark.parametrize(
    "name", [*_AGREEING, *(pytest.param(name, marks=pytest.mark.slow) for name in _SLOW)]
)
def test_both_sides_of_a_workload_agree(name, local, monkeypatch):
    contest = small_version(name)
    peers = type(contest).peers

    def first_in_python(self, data):
        return [peer for peer in peers(self, data) if not peer.name.startswith("R's")][:1]

    monkeypatch.setattr(type(contest), "peers", first_in_python)
    [row] = contest.run(DataOptions(scale=0.001), 1)
    limit = 1e-4 if contest.shown == "difference" else REQUIRED_GAP
    assert row["Runs"] == "1, 1"
    assert row["Verdict"] != "**INACCURATE**"
    assert not contest.shown or max(map(float, row[ACCURACY].split(","))) <= limit


def test_the_sparse_judge_measures_both_sides_coefficients(local, monkeypatch):
    monkeypatch.setattr(sparse, "SOLVERS", {"newton-cg": {"solver": "newton-cg"}})
    monkeypatch.setattr(sparse.SparseFit, "shown", "error")
    [row] = WORKLOADS["sparse_zipf"].run(DataOptions(scale=0.001), 1)
    ours, theirs = map(float, row[ACCURACY].split(","))
    assert ours <= 1e-6
    assert 0 < theirs < 1e-2
    assert row["Fastest peer"].startswith("scikit-learn")
    assert row["Verdict"] != "**INACCURATE**"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["grad_small", "infer_jit_small", "compile", "lasso", "head_ridge", "head_softmax"]
)
def test_both_sides_of_a_compiled_workload_agree(name, local):
    [row] = small_version(name).run(DataOptions(), 1, compiled=True)
    assert max(map(float, row[ACCURACY].split(","))) < (1e-8 if name == "lasso" else 1e-4)


def test_a_checkout_that_looks_slower_gets_more_rounds():
    class Steady(LocalWorker):
        def __init__(self, seconds):
            self.time = lambda repeat=False: timing.Run(seconds, None)

    rows = [against.compare(Pretend(()), [Steady(t), Steady(1)], DataOptions(), 2) for t in (1, 2)]
    summary = [(row["Here / there"], row["Rounds"], row["Verdict"]) for row in rows]
    assert summary == [("1.00", "2", ""), ("2.00", "6", "SLOWER")]


def _state(seconds):
    from jax._src.xla_bridge import backends_are_initialized

    time.sleep(seconds)
    return os.getpid(), backends_are_initialized()


def _prepare_state(data):
    return _state


@pytest.mark.slow
def test_a_worker_is_new_and_ends_at_its_limit():
    with measure.stored(None) as file, Worker() as worker:
        worker.load(_prepare_state, file, x64=False)
        process, has_backend = worker.time(0).answer
        assert process != os.getpid()
        assert not has_backend
        with pytest.raises(WorkerError, match="ValueError"):
            worker.time(-1)
        assert worker.time(600, limit=0.1) is None
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)


@pytest.mark.slow
def test_the_command_runs_from_data_to_report(tmp_path, capsys):
    main(["diabetes", "--rounds", "1", "--cache", str(tmp_path)])
    first, compiled = report.parse(capsys.readouterr().out)[1].values()
    for row in first["diabetes"], compiled["diabetes"]:
        assert max(map(float, row[ACCURACY].split(","))) <= REQUIRED_GAP


@pytest.mark.slow
def test_the_other_checkout_is_the_one_that_runs(tmp_path, capsys):
    shutil.copytree(ROOT / "jaxreg", tmp_path / "jaxreg")
    with (tmp_path / "jaxreg" / "__init__.py").open("a") as file:
        file.write("del fit_logistic\n")
    with pytest.raises(SystemExit, match=r"Failed: small$"):
        main(["diabetes", "small", "--against", str(tmp_path), "--rounds", "1"])
    assert "Here / there" in capsys.readouterr().out


def test_list_names_every_workload(capsys):
    main(["--list"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(WORKLOADS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["huge"], "no workload is called 'huge'"),
        (["--balance", "1"], "must be above 0 and below 1"),
        (["--scale", "nan"], "must be above 0"),
        (["--rounds", "0"], "must be above 0"),
        (["--output", "missing/speed.md"], "there is no folder missing"),
        (["--against", "missing"], "is not a checkout"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err
