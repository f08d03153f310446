"""One workload's comparison, from the search for tolerances to the interleaved rounds."""

import math
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import joblib

from benchmarks import timing
from benchmarks.problem import Accuracy
from benchmarks.processes import Worker
from benchmarks.tuning import REQUIRED_GAP, Cache, TooSlowError, Tuned, best_time, loosest_tolerance

if TYPE_CHECKING:
    from benchmarks.contest import Contest

Solve = Callable[[float], Any]

# Multiples of the fastest peer's time: a slower peer is given up in the search, is not started in
# the first round, and sits out the later rounds.
HOPELESS, NOT_STARTED, OUT_OF_ROUNDS = 2.0, 1.3, 1.1
# For a short call, a limit must also cover a process's first use of a library, and its reply.
SLACK_SECONDS = 0.3
# A side gets no further round once it has been timed for this long.
ENOUGH_SECONDS = 6.0


@dataclass(frozen=True)
class Peer:
    name: str
    prepare: Callable[[Any], Solve]
    """Not timed. From the data to the timed call, which takes a tolerance."""
    iterative: bool = True
    threads: Sequence[str] = ("all threads", "1 BLAS thread", "1 OpenMP thread")
    """The settings to choose from."""
    compiles: bool = False
    scale: float = 1
    """Multiplies its time, if it does only a part of the work."""
    is_absent: bool = False
    """Whether it is not installed, which the report then says."""


class Side(NamedTuple):
    name: str
    seconds: float
    runs: int = 0
    """0 for a peer that was given up, whose time is then a lower bound."""
    accuracy: Accuracy | None = None
    memory: int | None = None


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def stored(data: Any) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        joblib.dump(data, file := Path(folder, "data"))
        yield file


def prepare_ours(contest: "Contest", compiled: bool, data: Any) -> timing.Call:
    def place(arrays: Any) -> Any:
        return jax.block_until_ready(jax.device_put(arrays)) if compiled else arrays

    return contest.ours(data, place)


class Comparison(ExitStack):
    """jaxreg and its peers on one data set. Below, a `peer` of None is jaxreg."""

    def __init__(self, contest: "Contest", data: Any, compiled: bool) -> None:
        super().__init__()
        self.contest, self.data, self.compiled = contest, data, compiled
        self.tuned: dict[str, Tuned] = {}
        peers = contest.peers(data)
        self._peers = [peer for peer in peers if not peer.is_absent]
        self.absent = [peer.name for peer in peers if peer.is_absent]
        self._warm: dict[str | None, Worker] = {}

    def __enter__(self) -> "Comparison":
        self._file = self.enter_context(stored(self.data))
        try:
            self._ours = [self._time(None)]
            self._judge = self.contest.judge(self.data, self._ours[0].answer)
        except BaseException:
            self.close()
            raise
        timing.settle()
        return self

    def tune(self, cache: Cache, label: str) -> None:
        """Find what the cache lacks of the peers' tolerances, and of the faster ones' threads."""
        peers, known = self._peers, cache.load(label)
        if len(peers) == 1 and not peers[0].iterative and len(peers[0].threads) == 1:
            known = {peers[0].name: Tuned(1.0, 0.0, peers[0].threads[0])}  # Nothing to choose.
        self.tuned = {peer.name: known[peer.name] for peer in peers if peer.name in known}
        for peer in peers:
            if peer.name not in self.tuned:
                self.tuned[peer.name] = self._search(peer)
                cache.save(label, self.tuned)
        for peer in self._contenders(HOPELESS * best_time(self.tuned)):
            if self.tuned[peer.name].threads is None:
                self.tuned[peer.name] = self._best_threads(peer)
                cache.save(label, self.tuned)

    def race(self, rounds: int) -> tuple[Side, Side]:
        """jaxreg and the fastest peer. They take turns, so that a slow spell falls on both."""
        entries: list[tuple[Peer, list[timing.Run]]] = []
        best = math.inf
        for peer in self._contenders():
            # The recorded times may come from a slower spell than this one.
            to_beat = max(best, self.tuned[entries[0][0].name].seconds) if entries else best
            is_close = self.tuned[peer.name].seconds <= NOT_STARTED * to_beat
            if is_close and (run := self._time(peer, OUT_OF_ROUNDS * best)):
                entries.append((peer, [run]))
                best = min(best, run.seconds)
        entries = [entry for entry in entries if entry[1][0].seconds <= OUT_OF_ROUNDS * best + 1e-3]
        for _ in range(rounds - 1):
            for peer, runs in [(None, self._ours), *entries]:
                if sum(run.seconds for run in runs) < ENOUGH_SECONDS * (peer.scale if peer else 1):
                    runs.append(self._time(peer))
        ours = self._side("jaxreg", self._ours)
        if not entries:
            return ours, Side("none accurate", min(t.seconds for t in self.tuned.values()))
        peer, runs = min(entries, key=lambda entry: _median(entry[1]))
        tuned = self.tuned[peer.name]
        settings = [f"tol {tuned.tol:g}"] if peer.iterative else []
        settings += [tuned.threads] if tuned.threads not in (None, "all threads") else []
        return ours, self._side(peer.name + f" ({', '.join(settings)})" * bool(settings), runs)

    def _contenders(self, limit: float = math.inf) -> list[Peer]:
        """The accurate peers, with those likeliest to win first."""
        peers = [p for p in self._peers if self.tuned[p.name].tol]
        return sorted(
            (peer for peer in peers if self.tuned[peer.name].seconds <= limit),
            key=lambda peer: (peer.compiles and not self.compiled, self.tuned[peer.name].seconds),
        )

    def _side(self, name: str, runs: list[timing.Run]) -> Side:
        return Side(name, _median(runs), len(runs), self._judge(runs[0].answer), runs[0].memory)

    def _time(self, peer: Peer | None, limit: float = math.inf) -> Any:
        """A run for the report, or None if it passes the limit."""
        tuned = peer and self.tuned[peer.name]
        if self.compiled:
            run = self._later_call(peer, tuned)
        else:
            with self._start(peer) as worker:
                run = _call(worker, peer, tuned, limit)
        say(f"  {peer.name if peer else 'jaxreg'}: " + (f"{run.seconds:.3g} s" if run else "slow"))
        return run

    def _start(self, peer: Peer | None) -> Worker:
        worker = self.enter_context(Worker())
        prepare = peer.prepare if peer else partial(prepare_ours, self.contest, self.compiled)
        worker.load(prepare, self._file, x64=peer.compiles if peer else self.compiled)
        return worker

    def _later_call(self, peer: Peer | None, tuned: Tuned | None, limit: float = math.inf) -> Any:
        """A run in a process that is kept, and that has compiled whatever it needs."""
        if (name := peer and peer.name) not in self._warm:
            self._warm[name] = self._start(peer)
            if peer is None or peer.compiles:
                self._warm[name].time(*([1.0] if peer else []))
            limit += SLACK_SECONDS * (peer.scale if peer else 1)
        run = _call(self._warm[name], peer, tuned, limit, repeat=True)
        if run is None:
            del self._warm[name]
        if self.compiled:
            timing.settle()
        return run

    def _search(self, peer: Peer) -> Tuned:
        patience = max(self.contest.patience * peer.scale, HOPELESS * self._ours[0].seconds)
        limit = min(HOPELESS * best_time(self.tuned), patience)
        seconds = {}

        def gap_at(tol: float) -> float:
            if not (run := self._later_call(peer, Tuned(tol, 0), limit)):
                say(f"  {peer.name}: given up at tolerance {tol:g}")
                raise TooSlowError
            seconds[tol], gap = run.seconds, self._judge(run.answer).gap
            say(f"  {peer.name}: tolerance {tol:g} leaves {gap:.0e} in {run.seconds:.3g} s")
            return gap

        try:
            if peer.iterative:
                tol = loosest_tolerance(gap_at)
            else:
                tol = 1.0 if gap_at(1.0) <= REQUIRED_GAP else None
        except TooSlowError:
            return Tuned(None, limit)
        return Tuned(tol, seconds[tol] if tol else max(seconds.values()))

    def _best_threads(self, peer: Peer) -> Tuned:
        tuned = self.tuned[peer.name]
        trials = [replace(tuned, threads=peer.threads[0])]
        for threads in peer.threads[1:]:
            trial = replace(tuned, threads=threads)
            if run := self._later_call(peer, trial, tuned.seconds):
                trials.append(replace(trial, seconds=run.seconds))
        timing.settle()
        return min(trials, key=lambda trial: trial.seconds)


def _call(
    worker: Worker, peer: Peer | None, tuned: Any, limit: float, repeat: bool = False
) -> timing.Run | None:
    if peer is None:
        return worker.time(repeat=repeat)
    limit = limit / peer.scale + SLACK_SECONDS
    threads = tuned.threads or peer.threads[0]
    run = worker.time(tuned.tol, threads=threads, repeat=repeat, limit=limit)
    return run and run._replace(seconds=run.seconds * peer.scale)


def _median(runs: list[timing.Run]) -> float:
    return statistics.median(run.seconds for run in runs)
