"""A linear model with absorbed effects, as the regression of what they leave of each column."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxreg import infer
from jaxreg.errors import InputError
from jaxreg.formula import absent
from jaxreg.formula.absorbed import Absorbed, Effect, cells_of
from jaxreg.formula.aliasing import dependences
from jaxreg.formula.columns import numbered
from jaxreg.formula.fitted import clustered
from jaxreg.formula.rows import CompleteRows
from jaxreg.formula.specification import Arrays, Specification
from jaxreg.inference.result import Inference
from jaxreg.inference.saturation import bread_of
from jaxreg.inference.table import restated
from jaxreg.models.result import Fit
from jaxreg.solvers.absorption import Absorption, Codes
from jaxreg.solvers.redundancy import is_nested, null_space, singletons

# A combination of columns is aliased if the effects leave less than this share of its spread,
# or less than the rounding of its values.
_ALIASED, _ROUNDING = 1e-9, 1e-14
_SAMPLE, _BLOCK_ROWS = 64, 4096
_EXTREME = 1e120
# The effects spread a column that lies in one cluster over the others, which lowers its leverage.
_SUSPECT = 0.4
LOST = 1e-10  # Of the information in some direction.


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
            # So little may be the solver's error, or all that matters beside huge effects.
            self.effects[:, :1] += self.absorption.remove([y])
            y *= self._spread(y) > _ROUNDING * (spreads[0] + abs(means[0]))
        self.aliased, self.combinations = self._alias(X, noise[1:], penalised)
        X[:, self.aliased] = 0
        # A fit needs a column, so one of zeros stands for none.
        X = X if X.shape[1] else np.zeros((len(y), 1))
        self.arrays = arrays._replace(X=X, y=y, offset=None)

    def _spread(self, x: np.ndarray) -> float:
        return float(self.absorption.sizes([x])[0] / np.sqrt(len(x)))

    def _centre(self, x: np.ndarray) -> tuple[float, float]:
        x -= (mean := np.average(x, weights=self.absorption.weights))
        with np.errstate(over="ignore"):
            spread = self._spread(x)
        if not 1 / _EXTREME < spread < _EXTREME and x.any():
            raise InputError(
                f"A column varies by about {np.abs(x).max():.0e}, and absorbing effects takes its "
                f"squares. Rescale it to between {1 / _EXTREME:g} and {_EXTREME:g}."
            )
        return mean, spread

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

    def infer(self, fit: Fit, cov: Any, level: float) -> Inference:
        """The errors of the slopes, which allow for the parameters that the effects use up."""
        specification, alone = self.specification, int(self.is_single.sum())
        plain = jax.tree.map(np.asarray, infer(fit, **self.arrays._asdict(), level=level))
        n, p = float(plain.nobs) - alone, float(plain.rank)
        df = float(plain.df_residual) - self.rank
        factor = plain.df_residual / (df_test := df if df > 0 else np.nan)
        changed: dict[str, Any] = {"rank": plain.rank + self.rank, "df_residual": np.float64(df)}
        inference = replace(plain, **changed, dispersion=plain.dispersion * factor, cov=cov)
        if cov == "classical":
            return restated(inference, factor, df_test)
        root = plain.root[0, 1:] / (np.sqrt(plain.dispersion) or 1)
        clusterings = specification.clusterings(self.rows)
        residual = self.arrays.y - self.arrays.X @ fit.coef
        inference = clustered(self._sandwiches(inference, root, residual, clusterings))
        if clusterings:
            factor = (n - 1) / (n - p - self._not_nested(clusterings[:2], self.rank - alone))
            return restated(inference, factor if df > 0 else np.nan, float(inference.df_test))
        # A survey gets HC1, as a short panel's residuals are much smaller than its noise.
        is_raw = cov == "HC0" and not specification.sampling_weights
        return restated(inference, (df if is_raw else n) / df_test, df_test)

    def _sandwiches(
        self, plain: Inference, root: np.ndarray, residual: np.ndarray, clusterings: list[Codes]
    ) -> list[Inference]:
        """One for each clustering, or else for the rows, given a `root` of the inverse Hessian.

        `infer` would count singletons, and miss a column that is 0 outside one cluster, which the
        effects spread over all of them.
        """
        X, copies, results = self.arrays.X, self.arrays.weights, []
        weights = np.ones(len(X)) if self.weights is None else self.weights
        white = (block @ root for block in np.array_split(X, 1 + len(X) // _BLOCK_ROWS))
        leverage = weights * np.concatenate([np.einsum("nr,nr->n", z, z) for z in white])
        # Copies of a row are independent, unless they lie in one cluster.
        slope = weights * residual / (1 if clusterings or copies is None else np.sqrt(copies))
        for codes in clusterings or [np.arange(len(X))]:
            count = np.count_nonzero(np.bincount(codes, ~self.is_single)) if clusterings else 0
            if count == 1:
                raise InputError("The rows that are not singletons lie in one cluster, but need 2.")
            totals = np.array([np.bincount(codes, x * slope) for x in X.T]).T @ root
            sandwich = root @ np.linalg.qr(totals, mode="r").T * np.sqrt(count / (count - 1) or 1)
            missed = self._missed(root, codes, weights, leverage)
            rooted: Any = root[None, :, None], missed[None]
            bread = np.insert(bread_of(rooted[0], rooted[1], joint=False)[..., 0, :], 0, 0, axis=2)
            fields: dict[str, Any] = {"num_clusters": np.float64(count)}
            fields |= {"df_test": np.float64(count - 1), "bread": bread if bread.any() else None}
            results.append(replace(plain, root=np.insert(sandwich, 0, 0, axis=0)[None], **fields))
        return results

    def _missed(
        self, root: np.ndarray, codes: Codes, weights: np.ndarray, leverage: np.ndarray
    ) -> Float[np.ndarray, "r r"]:
        """A matrix that is 1 along the whitened directions that one cluster or row determines."""
        X, missed = self.arrays.X, np.zeros((root.shape[1],) * 2)
        used = {j: codes[rows & ~self.is_single] for j, rows in self.support.items()}
        own = [j for j, at in used.items() if root[j].any() and (at == at[:1]).all()]
        lost = [np.linalg.qr((self.gram[own] @ root).T).Q if own else missed[:, :0]]
        least = _SUSPECT * (1 - np.bincount(codes, weights) / weights.sum())
        for code in np.flatnonzero(np.bincount(codes, leverage) > least):
            z = X[is_in := codes == code] @ root * np.sqrt(weights[is_in])[:, None]
            _, sizes, axes = np.linalg.svd(z, full_matrices=False)
            missed += axes.T * sizes**4 @ axes
            if (sizes**2 > least[code]).any():
                # The only untreated cluster, say, shows only once the effects do without it.
                left = self.left_by(~is_in, X @ (root @ axes.T))
                lost.append(axes.T @ solved(left)[1])
        axes, sizes, _ = np.linalg.svd(np.hstack(lost), full_matrices=False)
        onto = axes[:, sizes > LOST**0.5] @ axes[:, sizes > LOST**0.5].T
        others = np.eye(len(onto)) - onto
        return np.asarray(onto + others @ missed @ others)

    def left_by(self, times: np.ndarray, X: Float[np.ndarray, "n q"]) -> Float[np.ndarray, "m q"]:
        """What the effects leave of X as each row counts `times`, times the weights' roots."""
        kept = np.flatnonzero(times)
        weights = times[kept] * (1.0 if self.weights is None else self.weights[kept])
        columns = X.T.take(kept, axis=1)
        Absorption([numbered(f[kept])[0] for f in self.factors], weights).remove(list(columns))
        return np.asarray((columns * np.sqrt(weights)).T)

    def _not_nested(self, clusterings: Sequence[Codes], rank: int) -> int:
        """The intercept, and the parameters that the effects nested in clusters do not span."""
        kept = ~self.is_single if self.is_single.any() else slice(None)
        factors = [codes[kept] for codes in self.factors]
        nested = [f for f in factors if any(is_nested(f, c[kept]) for c in clusterings)]
        if len(nested) in (0, len(factors)):
            return 1 if nested else rank
        if len(nested) == 1:
            return 1 + rank - int(np.count_nonzero(np.bincount(nested[0])))
        return 1 + rank - null_space(Absorption([numbered(f)[0] for f in nested], None))[0]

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


def solved(Z: Float[np.ndarray, "n r"]) -> tuple[np.ndarray, Float[np.ndarray, "r lost"]]:
    """For columns that were orthonormal, their Gram's inverse, and the axes on which it is 0."""
    sizes, axes = np.linalg.eigh(Z.T @ Z)
    return axes / np.where(sizes > LOST, sizes, np.inf) @ axes.T, axes[:, sizes <= LOST]
