"""The sparse workloads of the benchmark."""

import numpy as np

from benchmarks.data import DataOptions
from benchmarks.sparse import SUITE, simulate_text


def test_zipf_text_is_uneven_in_its_rows_and_its_columns():
    X, _ = simulate_text(2000, 50_000, True, DataOptions())
    lengths, counts = np.diff(X.indptr), np.bincount(X.indices)
    assert 45 < lengths.mean() < 55
    assert lengths.max() > 5 * lengths.mean()
    assert counts.max() > 0.8 * 2000


def test_the_workload_reports_both_sides_accuracy():
    default, matched = SUITE.contests["sparse_zipf"].run(DataOptions(scale=0.001), rounds=1)
    ours, theirs = map(float, default["Accuracy: jaxreg, peer"].split(","))
    assert ours <= 1e-6
    assert 0 < theirs < 1e-2
    assert matched["Fastest peer"].startswith("scikit-learn")
