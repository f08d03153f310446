"""The score test of an ordinal model's proportional odds."""

from collections.abc import Iterator

import numpy as np

from jaxreg.formula import response
from jaxreg.formula.fitted import Fitted
from jaxreg.formula.rows import CompleteRows
from jaxreg.formula.schemes import Cumulative

_NEGLIGIBLE = 1e-10


def proportional_odds(model: Fitted, rows: CompleteRows) -> Iterator[tuple[str, float, int, str]]:
    """Would a slope for each cut point fit better? For all the terms together, then for each.

    A score test needs no such fit, which often has no finite estimate. Each result is a name, a
    statistic, its degrees of freedom, and any reason why it has no p-value.
    """
    specification, kept = model.specification, ~np.asarray(model.fit.aliased)
    scheme, encoding, arrays = (
        specification.scheme,
        specification.encoding,
        specification.arrays(rows),
    )
    assert isinstance(scheme, Cumulative)
    z, weights = response.logits(model.fit, arrays.X, arrays.offset), specification.counts(rows)
    (m, n), p, slopes = z.shape, int(kept.sum()), scheme.log_slopes(z)
    if m == 1 or not p:
        return
    X = arrays.X[:, kept] - np.average(arrays.X[:, kept], axis=0, weights=weights)
    X = np.insert(X, 0, 1, axis=1)
    # Orthonormal columns keep the digits. `basis` has the model's own columns in their terms.
    X, basis = np.linalg.qr(X / np.linalg.norm(X, axis=0))
    by_row = np.einsum("kan,kbn,kn->abn", slopes, slopes, response.means(scheme, z) * weights)
    information = np.block([[X.T * own @ X for own in row] for row in by_row])
    scores = slopes[arrays.y, :, np.arange(n)] * weights[:, None]
    total, meat, note = (scores.T @ X).ravel(), None, ""
    if specification.second_clusters:
        note = "needs clusters of one kind"
    elif model.require_inference("tests").cov != "classical":
        meat = (scores[:, :, None] * X[:, None]).reshape(n, -1)
        if (codes := specification.cluster_codes(rows)) is None:
            meat /= np.sqrt(rows.weights(specification.freq_weights))[:, None]
        else:
            meat = np.column_stack([np.bincount(codes, column) for column in meat.T])

    fitted = np.hstack(
        [np.kron(np.eye(m), basis[:, :1]), np.kron(np.ones((m, 1)), np.eye(p + 1, p, -1))]
    )
    projection = fitted @ np.linalg.solve(fitted.T @ information @ fitted, fitted.T @ information)
    term_of_column = encoding.term_of_column[kept]
    tests = {"proportional_odds": np.ones(p, bool)}
    if len(terms := np.unique(term_of_column)) > 1:
        tests |= {
            f"proportional_odds: {encoding.terms[k].name}": term_of_column == k for k in terms
        }
    for name, columns in tests.items():
        added = np.kron(np.eye(m)[:, 1:], np.linalg.qr(basis[:, 1:][:, columns]).Q)
        added -= projection @ added
        root = None if meat is None else meat @ added
        variance = added.T @ information @ added if root is None else root.T @ root
        sizes, axes = np.linalg.eigh(variance)
        known = sizes > _NEGLIGIBLE * sizes[-1]
        statistic = float((total @ added @ axes[:, known]) ** 2 @ (1 / sizes[known]))
        # A robust statistic cannot exceed the number of clusters, so it needs many of them.
        units = (
            np.inf
            if root is None
            else len(root)
            if specification.clusters
            else model.figures["nobs"]
        )
        few = "too few rows or clusters" * bool(units <= 2 * len(sizes))
        yield name, statistic, int(known.sum()), note or few
