"""One workload's comparison, from the tolerance search to the interleaved rounds."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import jax.numpy as jnp
from threadpoolctl import ThreadpoolController

from benchmarks import timing
from benchmarks.peers import Peer, Solve
from benchmarks.problem import Accuracy, Problem
from benchmarks.tuning import Cache, Tuned, loosest_tolerance
from benchmarks.workloads import Fitter

# Multiples of the fastest peer's time beyond which a peer sits out the interleaved rounds,
# and beyond which a rerun reports its recorded time without running it.
OUT_OF_ROUNDS = 1.5
NOT_RERUN = 3.0

# A library that alternates between BLAS and OpenMP can be faster with one pool switched off.
THREAD_LIMITS = {"1 BLAS": {"blas": 1}, "1 OpenMP": {"openmp": 1}}


@dataclass(frozen=True)
class PeerResult:
    name: str
    tuned: Tuned
    seconds: float
    interleaved: bool


@dataclass(frozen=True)
class Result:
    seconds: float
    from_numpy: float
    first_call: float
    memory: int
    data_bytes: int
    accuracy: Accuracy
    peers: Sequence[PeerResult]

    @property
    def fastest_peer(self) -> PeerResult | None:
        rivals = [peer for peer in self.peers if peer.interleaved]
        return min(rivals, key=lambda peer: peer.seconds, default=None)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class Comparison:
    """The peers of one problem. Each is prepared only when it has to run."""

    def __init__(self, problem: Problem, peers: Sequence[Peer], store: Cache) -> None:
        self.problem, self.peers, self.store = problem, peers, store
        self._solver: Callable[[Peer], Solve] = cache(lambda peer: peer.prepare(problem))

    def tune(self, forget_times: bool = False) -> dict[Peer, Tuned]:
        """Find each peer's tolerance. This needs no quiet machine."""
        tuned = {}
        for peer in self.peers:
            tuned[peer] = self.store.load(peer.name) or self._search(peer)
            if forget_times:
                tuned[peer] = replace(tuned[peer], seconds=None, threads=None)
            self.store.save(peer.name, tuned[peer])
        return tuned

    def screen(self) -> dict[Peer, Tuned]:
        """Time each peer once, unless an earlier run found it far slower than the fastest."""
        tuned = self.tune()
        limit = NOT_RERUN * _best_time(tuned)
        for peer, found in tuned.items():
            if (found.seconds or 0) <= limit:
                found.seconds = timing.sample(self._call(peer, found))
                self.store.save(peer.name, found)
            say(f"  {peer.name}: {found.seconds:.3g} s")
        limit = NOT_RERUN * _best_time(tuned)
        for peer, found in tuned.items():
            if peer.threaded and found.threads is None and (found.seconds or 0) <= limit:
                tuned[peer] = self._best_threads(peer, found)
                self.store.save(peer.name, tuned[peer])
        return tuned

    def run(self, fitter: Fitter, rounds: int) -> Result:
        def fit(X: Any, y: Any) -> Any:
            return timing.wait_for(fitter(X, y))

        X, y = self.problem.X, self.problem.y
        native = partial(fit, *timing.wait_for((jnp.asarray(X), jnp.asarray(y))))
        from_numpy = partial(fit, X, y)
        first_call = timing.once(native)
        accuracy = self._judge(*native().params)
        say(f"  jaxreg: first call {first_call:.3g} s, gap {accuracy.gap:.0e}")
        memory = timing.peak_memory(native)
        from_numpy()  # It may compile a program of its own.

        tuned = self.screen()
        limit = OUT_OF_ROUNDS * _best_time(tuned)
        calls: dict[str, timing.Call] = {"jaxreg": native, "from NumPy": from_numpy}
        for peer, found in tuned.items():
            if found.accurate and (found.seconds or 0) <= limit:
                calls[peer.name] = self._call(peer, found)
        medians = timing.interleave(calls, rounds, say_round)
        peers = [
            PeerResult(p.name, t, medians.get(p.name, t.seconds or math.nan), p.name in medians)
            for p, t in tuned.items()
        ]
        seconds = medians["jaxreg"], medians["from NumPy"], first_call
        return Result(*seconds, memory, X.nbytes, accuracy, peers)

    def _call(self, peer: Peer, tuned: Tuned) -> timing.Call:
        solve = partial(self._solver(peer), tuned.tol or 1.0)
        if tuned.threads not in THREAD_LIMITS:
            return solve
        pools, limits = ThreadpoolController(), THREAD_LIMITS[tuned.threads]

        def limited() -> object:
            with pools.limit(limits=limits):
                return solve()

        return limited

    def _best_threads(self, peer: Peer, tuned: Tuned) -> Tuned:
        trials = [replace(tuned, threads=setting) for setting in THREAD_LIMITS]
        for trial in trials:
            trial.seconds = timing.sample(self._call(peer, trial))
            say(f"  {peer.name}, {trial.threads} thread: {trial.seconds:.3g} s")
        return min(replace(tuned, threads="all"), *trials, key=lambda t: t.seconds or math.inf)

    def _judge(self, coef: Any, intercept: Any) -> Accuracy:
        return self.problem.accuracy(self.problem.pack(coef, intercept), self.store.optimum)

    def _search(self, peer: Peer) -> Tuned:
        def accuracy_at(tol: float) -> Accuracy:
            accuracy = self._judge(*self._solver(peer)(tol))
            say(f"  {peer.name}: tolerance {tol:g} leaves a gap of {accuracy.gap:.1e}")
            return accuracy

        return loosest_tolerance(accuracy_at) if peer.iterative else Tuned(None, *accuracy_at(1.0))


def _best_time(tuned: dict[Peer, Tuned]) -> float:
    return min((t.seconds for t in tuned.values() if t.accurate and t.seconds), default=math.inf)


def say_round(number: int, times: dict[str, float]) -> None:
    say(f"  round {number}: " + "; ".join(f"{name} {t:.3g} s" for name, t in times.items()))
