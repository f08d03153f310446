"""The workloads of many fits, in miniature: both sides must reach the independent optimum."""

import pytest
from data import N, P

from benchmarks import many, timing
from benchmarks.data import DataOptions, Simulation


@pytest.mark.parametrize(
    ("contest", "limits"),
    [
        (many.Bootstrap(Simulation("logistic", N, P), 40, goal=1), (1e-12, 1e-8)),
        (many.Screening(N, P, 12, goal=1), (1e-6, 1e-2)),
    ],
)
def test_both_sides_are_accurate(contest, limits, monkeypatch):
    monkeypatch.setattr(timing, "SETTLE_SECONDS", 0)
    rows = list(contest.run(DataOptions(signal=0.5), rounds=1))
    assert rows
    for row in rows:
        errors = map(float, row["Accuracy: jaxreg, peer"].split(","))
        assert all(error <= limit for error, limit in zip(errors, limits, strict=True))
