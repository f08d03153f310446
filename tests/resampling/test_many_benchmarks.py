"""The workloads of many fits, in miniature: both sides must reach the independent optimum."""

import pytest
from data import N, P

from benchmarks import many
from benchmarks.data import DataOptions, Simulation


@pytest.mark.parametrize(
    ("contest", "limits"),
    [
        (many.Bootstrap(Simulation("logistic", N, P), 40), (1e-12, 1e-8)),
        (many.Screening(N, P, 12, "linear"), (1e-6, 1e-2)),
        (many.Screening(N, P, 12, "logistic"), (1e-6, 1e-2)),
    ],
)
def test_both_sides_are_accurate(contest, limits):
    data = contest.draw(DataOptions(signal=0.5))
    ours = contest.ours(data, lambda arrays: arrays)()()
    theirs = contest.peers(data)[0].prepare(data)(1e-8)
    for answer, limit in zip((ours, theirs), limits, strict=True):
        assert getattr(contest.judge(data, ours)(answer), contest.shown) <= limit
