"""A linear model with absorbed effects, as the regression of what they leave of each column."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxreg.errors import InputError
from jaxreg.formula import absent
from jaxreg.formula.absorbed import Absorbed, Effect, cells_of
from jaxreg.formula.aliasing import dependences
from jaxreg.formula.fitted import infer_rows
from jaxreg.formula.rows import CompleteRows
from jaxreg.formula.specification import Arrays, Specification
from jaxreg.inference.result import Inference
from jaxreg.inference.table import restated
from jaxreg.models.result import Fit
from jaxreg.solvers.absorption import Absorption, Codes
from jaxreg.solvers.redundancy import is_nested, null_space, singletons

# A combination of columns is aliased if the effects leave less than this share of its spread,
# or less than the rounding of its values.
_ALIASED, _ROUNDING = 1e-9, 1e-14
_SAMPLE = 64


class Within:
    """The training rows, with the effects taken out of the response and of each column."""

    def __init__(
        self,
        specification: Specification,
        rows: CompleteRows,
        penalised: bool,
        arrays: Arrays | None = None,
    ) -> None:
        """`arrays` stand for those of the rows, and their X is overwritten."""
        self.specification, self.rows = specification, rows
        found = [cells_of(rows.columns, names) for names in specification.effects]
        self.order = sorted(range(len(found)), key=lambda k: -len(found[k][2]))
        self.factors, self.cells = [found[k][0] for k in self.order], [f[1:] for f in found]
        arrays = arrays or specification.without_effects().arrays(rows)
        X, self.weights = arrays.X, arrays.total_weights
        self.is_single = singletons(self.factors, arrays.weights)
        self.absorption = Absorption(self.factors, self.weights)
        self.rank, self.null = null_space(self.absorption)
        if self.rank >= rows.weights(specification.freq_weights).sum():
            raise InputError(
                "The effects after | have as many levels as there are observations, so they fit "
                f"each exactly and leave nothing to estimate. {absent.INSTRUMENTS}"
            )
        self.target = arrays.y if arrays.offset is None else arrays.y - arrays.offset
        # Which rows a column is not 0 in matters only if they might all lie in one cluster.
        step = max(1, len(X) // _SAMPLE)
        self.support = {j: x != 0 for j, x in enumerate(X.T) if not x[::step].all()}
        columns = [y := self.target.copy(), *X.T]
        means, spreads = np.array([self._centre(x) for x in columns]).T
        self.effects = self.absorption.remove(columns)
        self.effects[: self.absorption.starts[1]] += means
        noise = _ALIASED * spreads + _ROUNDING * np.abs(means) + np.finfo(float).tiny
        if self._spread(y) <= noise[0]:
            y[:] = 0
        self.aliased, self.combinations = self._alias(X, noise[1:], penalised)
        X[:, self.aliased] = 0
        # A fit needs a column, so one of zeros stands for none.
        X = X if X.shape[1] else np.zeros((len(y), 1))
        self.arrays = arrays._replace(X=X, y=y, offset=None)

    def _spread(self, x: np.ndarray) -> float:
        return float(self.absorption.sizes([x])[0] / np.sqrt(len(x)))

    def _centre(self, x: np.ndarray) -> tuple[float, float]:
        x -= (mean := np.average(x, weights=self.absorption.weights))
        return mean, self._spread(x)

    def _alias(
        self, X: Float[np.ndarray, "n p"], noise: np.ndarray, penalised: bool
    ) -> tuple[Bool[np.ndarray, " p"], Float[np.ndarray, "p p"]]:
        """The columns of which earlier ones leave only `noise`, and the combinations that show it.

        The fitter cannot tell, as it does not know how large the columns were.
        """
        weights, p = self.absorption.weights, X.shape[1]
        X = X if weights is None else X * np.sqrt(weights)[:, None]
        self.gram = X.T @ X / len(X)
        aliased, combinations = np.zeros(p, bool), -np.eye(p)
        least = np.sqrt(np.diagonal(self.gram)) * 1e-6 + noise * np.sqrt(p) + 1e-150
        if not p or np.linalg.eigvalsh(self.gram / least / least[:, None])[0] > 1:
            return aliased, combinations
        root = np.linalg.qr(X, mode="r") / np.sqrt(len(X))
        # Orthonormal combinations of the columns that are kept, and their values.
        recipes, basis = np.zeros((p, 0)), np.zeros((len(root), 0))
        for j in range(p):
            left, recipe = root[:, j], np.eye(1, p, j)[0]
            for _ in range(2):
                shares = basis.T @ left
                left, recipe = left - basis @ shares, recipe - recipes @ shares
            size = np.linalg.norm(left)
            if size <= np.abs(recipe) @ noise:
                is_used = np.abs(recipe) * np.sqrt(np.diagonal(self.gram)) > 100 * noise[j]
                aliased[j], combinations[:j, j] = True, -(recipe * is_used)[:j]
            elif not penalised:  # A penalty shares an effect among collinear columns.
                recipes, basis = np.c_[recipes, recipe / size], np.c_[basis, left / size]
        return aliased, combinations

    def infer(self, fit: Fit, cov: str, level: float) -> Inference:
        """The errors of the slopes, which allow for the parameters that the effects use up."""
        specification, arrays, alone = self.specification, self.arrays, int(self.is_single.sum())
        if alone:
            counts = self.rows.weights(specification.freq_weights)
            arrays = arrays._replace(weights=counts * ~self.is_single)
        plain = replace(specification.without_effects(), sampling_weights=None)
        clusterings = specification.clusterings(self.rows)[:2]
        inference = infer_rows(plain, fit, self.rows, arrays, cov=cov, level=level)
        before = float(inference.df_residual)
        df = before - (self.rank - alone)
        ratio = before / df if df > 0 else np.nan
        factor, df_test = ratio, df if df > 0 else np.nan
        if clusterings:
            free = before - self._not_nested(clusterings, self.rank - alone)
            factor, df_test = before / free if df > 0 else np.nan, float(inference.df_test)
        elif cov == "HC0":
            # A survey gets HC1, as a short panel's residuals are much smaller than its noise.
            factor = (float(inference.nobs) if specification.sampling_weights else df) / df_test
        changed: dict[str, Any] = {
            "nobs": inference.nobs + alone,
            "rank": inference.rank + self.rank,
            "df_residual": np.float64(df),
            "dispersion": inference.dispersion * ratio,
        }
        if cov != "classical":
            changed["bread"] = self._bread(inference, fit, clusterings)
        return restated(replace(inference, **changed), factor, df_test)

    def _not_nested(self, clusterings: Sequence[Codes], rank: int) -> int:
        """The intercept, and the parameters that the effects nested in clusters do not span."""
        kept = ~self.is_single if self.is_single.any() else slice(None)
        factors = [codes[kept] for codes in self.factors]
        nested = [f for f in factors if any(is_nested(f, c[kept]) for c in clusterings)]
        if len(nested) in (0, len(factors)):
            return 1 if nested else rank
        nested = [(np.cumsum(np.bincount(codes) > 0) - 1)[codes] for codes in nested]
        return 1 + rank - null_space(Absorption(nested, None))[0]

    def _bread(self, inference: Inference, fit: Fit, clusterings: Sequence[Codes]) -> Any:
        """Add the columns that are 0 outside one cluster, which the effects spread over all."""
        kept = np.flatnonzero(~np.asarray(fit.aliased)[: len(self.gram)])

        def is_confined(rows: np.ndarray) -> bool:
            rows = np.flatnonzero(rows & ~self.is_single)
            return len(rows) < 2 or any(np.ptp(codes[rows]) == 0 for codes in clusterings)

        own = np.flatnonzero(np.isin(kept, [j for j, x in self.support.items() if is_confined(x)]))
        if not len(own):
            return inference.bread
        size = np.sqrt(np.diagonal(self.gram)[kept])
        gram = self.gram[np.ix_(kept, kept)] / size / size[:, None]
        shares, axes = np.linalg.eigh(gram)
        root = axes / np.sqrt(np.maximum(shares, np.finfo(float).eps))
        bread = np.zeros((2, 1, len(self.gram) + 1, len(kept)))
        bread[0, 0, 1 + kept] = root / size[:, None]
        part = np.linalg.solve(gram[np.ix_(own, own)], gram[own] @ root)
        bread[1, 0, 1 + kept[own]] = part / size[own, None]
        if inference.bread is None:
            return bread
        bread *= np.linalg.norm(inference.bread[0]) / np.linalg.norm(bread[0])
        return np.concatenate([inference.bread, bread], axis=-1)

    def dependences(self, aliased: Bool[np.ndarray, " p"]) -> Float[np.ndarray, "p1 a"]:
        """For each column that the fit dropped, a combination that the effects account for."""
        combinations = np.pad(self.combinations, ((1, 0), (0, 0)))
        if (further := aliased & ~self.aliased).any():
            combinations[:, further] = dependences(self.arrays.X, further, intercept=False)
        return combinations[:, aliased]

    def absorbed(self, fit: Fit, combinations: Float[np.ndarray, "p1 a"]) -> Absorbed:
        of_y, of_X = self.effects[:, 0], self.effects[:, 1:]
        tables = of_y - of_X @ fit.coef, self.null, of_X @ combinations[1:]
        parts = list(zip(*map(self.absorption.by_factor, tables), strict=True))
        effects = (
            Effect(names, *self.cells[k], *parts[self.order.index(k)])
            for k, names in enumerate(self.specification.effects)
        )
        return Absorbed(tuple(effects), self.rank, int(self.is_single.sum()))
