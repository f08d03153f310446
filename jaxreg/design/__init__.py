"""The design matrix: the one place that touches X, and how its work is batched."""
