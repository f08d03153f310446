"""Ordered responses, choices and panels, beside R's packages, xlogit and pyfixest."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import optimize, sparse, special
from statsmodels.miscmodels.ordinal_model import OrderedModel

import jaxreg
from benchmarks import r
from benchmarks.contest import Call, Contest, Judge, Peer, Place, Solve
from benchmarks.data import DataOptions, Simulation
from benchmarks.problem import Accuracy


class Data(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    # Each row's levels of the absorbed effects.
    codes: np.ndarray | None = None

    @property
    def terms(self) -> list[str]:
        return [f"x{j}" for j in range(self.X.shape[-1])]

    def frame(self) -> pd.DataFrame:
        """Choices come in long form, with a row for each alternative."""
        frame = pd.DataFrame(self.X.reshape(-1, len(self.terms)), columns=self.terms)
        if self.X.ndim == 3:
            choice, alternative = np.indices(self.X.shape[:2]).reshape(2, -1)
            return frame.assign(y=1 * (self.y[choice] == alternative), f0=choice, f1=alternative)
        codes = [] if self.codes is None else self.codes.T
        return frame.assign(y=self.y, **{f"f{k}": x for k, x in enumerate(codes)})


def _draw(rows: int, features: int, options: DataOptions) -> tuple[np.ndarray, np.ndarray, Any]:
    """Correlated features, their linear predictor, and a generator to go on with."""
    X = Simulation("linear", rows, features).draw(DataOptions(options.seed)).X
    rng = np.random.default_rng([options.seed, 1])
    z = X @ rng.normal(size=features)
    return X, options.signal * z / z.std(), rng


def _as_columns(data: Data) -> dict[str, np.ndarray]:
    return {"columns": data.frame().to_numpy(float)}


def _r_frame(data: Data) -> str:
    return f"d <- setNames(as.data.frame(columns), c{tuple(data.frame().columns)})"


@dataclass(frozen=True)
class _Likelihood(Contest):
    """An answer is the coefficients, and then any cut points."""

    rows: int
    features: int
    classes: int
    by_formula: bool = False
    with_errors: bool = True
    """R's functions always give standard errors. jaxreg and xlogit can leave them out."""

    def size(self, options: DataOptions) -> int:
        return max(round(self.rows * options.scale), 1000)

    def fitted(self, fitter: Callable[..., jaxreg.Fit], X: Any, y: Any) -> jaxreg.Params:
        fit = fitter(X, y)
        return jaxreg.infer(fit, X, y).estimate if self.with_errors else fit.params

    @abstractmethod
    def objective(self, data: Data, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """The mean loss, and its gradient."""

    def judge(self, data: Data, ours: Any) -> Judge:
        objective = partial(self.objective, data)
        best = optimize.minimize(objective, ours, jac=True, method="BFGS", tol=1e-8)
        return lambda answer: Accuracy(
            abs(objective(answer)[0] / best.fun - 1), abs(answer - best.x).max() / abs(best.x).max()
        )


@dataclass(frozen=True)
class Ordinal(_Likelihood):
    def describe(self, options: DataOptions) -> str:
        kind = "An ordinal formula" if self.by_formula else "Ordinal and its errors"
        return f"{kind}, {self.size(options):,} x {self.features}, {self.classes} levels"

    def draw(self, options: DataOptions) -> Data:
        X, z, rng = _draw(self.size(options), self.features, options)
        z += rng.logistic(size=len(z))
        y = np.digitize(z, np.quantile(z, np.arange(1, self.classes) / self.classes))
        order = y.argsort(kind="stable") if options.sort else slice(None)
        return Data(X[order], y[order])

    def ours(self, data: Data, place: Place) -> Call:
        from jaxreg import formula

        if self.by_formula:
            fit = partial(formula.ordinal, f"y ~ {' + '.join(data.terms)}", data.frame())
            return lambda: np.concatenate(fit().fit.params)
        X, y = place(data[:2])
        return lambda: np.concatenate(self.fitted(jaxreg.fit_ordinal, X, y))

    def peers(self, data: Data) -> Sequence[Peer]:
        setup = f"{_r_frame(data)}; d$y <- ordered(d$y); X <- cbind(`(Intercept)` = 1, "
        setup += "as.matrix(d[names(d) != 'y']))"
        control = "control = list(gradTol = tol * nrow(d), relTol = tol, convergence = 'silent')"
        name, given = ("clm", "y ~ ., data = d") if self.by_formula else ("clm.fit", "d$y, X")
        call = f"with({name}({given}, {control}), c(beta, alpha))"
        return [
            r.peer(f"ordinal::{name}", _as_columns, call, setup),
            Peer("statsmodels lbfgs", _statsmodels_ordinal, threads=["all threads"]),
        ]

    def objective(self, data: Data, theta: np.ndarray) -> tuple[float, np.ndarray]:
        X, y, _ = data
        cuts, z = np.r_[-np.inf, theta[self.features :], np.inf], X @ theta[: self.features]
        upper, lower = special.expit(cuts[y + 1] - z), special.expit(cuts[y] - z)
        above, below = (p * (1 - p) / (upper - lower) for p in (upper, lower))
        of_cuts = np.bincount(y, below)[1:] - np.bincount(y, above)[:-1]
        return -np.log(upper - lower).mean(), np.r_[(above - below) @ X, of_cuts] / len(y)


def _statsmodels_ordinal(data: Data) -> Solve:
    def solve(tol: float) -> np.ndarray:
        model, p = OrderedModel(data.y, data.X, distr="logit"), data.X.shape[1]
        options = {"pgtol": tol, "factr": 0, "disp": False}
        theta = model.fit(method="lbfgs", **options).params
        return np.r_[theta[:p], model.transform_threshold_params(theta)[1:-1]]

    return solve


@dataclass(frozen=True)
class Conditional(_Likelihood):
    def describe(self, options: DataOptions) -> str:
        kind = "Conditional" + " and its errors" * self.with_errors
        kind = "A conditional formula" if self.by_formula else kind
        choices = f"{self.size(options):,} choices of {self.classes}"
        return f"{kind}, {choices}, {self.features} features"

    def draw(self, options: DataOptions) -> Data:
        shape = self.size(options), self.classes
        X, z, rng = _draw(shape[0] * shape[1], self.features, options)
        return Data(X.reshape(*shape, -1), (z.reshape(shape) + rng.gumbel(size=shape)).argmax(1))

    def ours(self, data: Data, place: Place) -> Call:
        from jaxreg import formula

        if self.by_formula:
            text, frame = f"y ~ {' + '.join(data.terms)}", data.frame()
            return lambda: formula.conditional(text, frame, groups="f0").fit.coef
        X, y = place(data[:2])
        return lambda: self.fitted(jaxreg.fit_conditional, X, y).coef

    def peers(self, data: Data) -> Sequence[Peer]:
        model = f"y ~ {' + '.join(data.terms)} + strata(f0)"
        # With one event in each group, Breslow's likelihood is the exact one, and is faster.
        call = f"coef(clogit({model}, d, method = 'breslow', control = coxph.control(eps = tol)))"
        return [
            Peer("xlogit", partial(_xlogit, self.with_errors)),
            r.peer("survival::clogit", _as_columns, call, _r_frame(data)),
        ]

    def objective(self, data: Data, theta: np.ndarray) -> tuple[float, np.ndarray]:
        X, y, _ = data
        log_p, chosen = special.log_softmax(X @ theta, 1), np.eye(self.classes)[y]
        gradient = np.einsum("nk,nkp->p", np.exp(log_p) - chosen, X)
        return -(log_p * chosen).sum() / len(y), gradient / len(y)


def _xlogit(with_errors: bool, data: Data) -> Solve:
    from xlogit import MultinomialLogit

    frame = data.frame()
    X, *long = (frame[name].to_numpy() for name in (data.terms, "y", "f1", "f0"))

    def solve(tol: float) -> np.ndarray:
        options = {"tol_opts": {"ftol": tol * len(data.y)}, "skip_std_errs": not with_errors}
        model = MultinomialLogit()
        model.fit(X, long[0], data.terms, *long[1:], verbose=0, **options)
        return model.coeff_

    return solve


@dataclass(frozen=True)
class Absorbed(Contest):
    """Errors are clustered by the first effect. An answer is the slopes, then the residuals' SS."""

    rows: int
    features: int
    levels: tuple[int, ...]

    def sizes(self, options: DataOptions) -> list[int]:
        counts = (self.rows, *self.levels)
        return [max(round(count * options.scale), min(count, 20)) for count in counts]

    def describe(self, options: DataOptions) -> str:
        n, *levels = (f"{count:,}" for count in self.sizes(options))
        return f"Absorbed effects of {' + '.join(levels)} levels, {n} x {self.features}, clustered"

    def draw(self, options: DataOptions) -> Data:
        n, *levels = self.sizes(options)
        X, z, rng = _draw(n, self.features, options)
        codes = rng.integers(levels, size=(n, len(levels)))
        effects = sum(rng.normal(size=count)[x] for count, x in zip(levels, codes.T, strict=True))
        return Data(X + effects[:, None] / 2, z + effects + rng.normal(size=n), codes)

    def formula(self, data: Data) -> str:
        effects = " + ".join(f"f{k}" for k in range(len(self.levels)))
        return f"y ~ {' + '.join(data.terms)} | {effects}"

    def ours(self, data: Data, place: Place) -> Call:
        from jaxreg import formula

        text, frame = self.formula(data), data.frame()

        def fit() -> Call:
            model = formula.linear(text, frame, clusters="f0")
            slopes = model.coefficients()["estimate"]
            return lambda: np.r_[slopes, ((frame["y"] - model.predict()) ** 2).sum()]

        return fit

    def peers(self, data: Data) -> Sequence[Peer]:
        options = "cluster = ~f0, fixef.tol = tol, fixef.rm = 'none', notes = FALSE"
        call = f"with(feols({self.formula(data)}, d, {options}), c(coefficients, ssr))"
        setup = f"{_r_frame(data)}; setFixest_nthreads(0)"
        return [
            r.peer("fixest::feols", _as_columns, call, setup),
            Peer("pyfixest", partial(_pyfixest, self.formula(data))),
        ]

    def judge(self, data: Data, ours: Any) -> Judge:
        X, y, codes = data
        rows = np.arange(len(y))
        dummies = [sparse.csr_array((np.bincount(x)[x] ** -0.5, (rows, x))) for x in codes.T]
        design = sparse.hstack([X / len(y) ** 0.5, *dummies], format="csr")
        theta = sparse.linalg.lsmr(design, y, atol=1e-10, btol=1e-10)[0]
        slopes, least = theta[: self.features] / len(y) ** 0.5, ((y - design @ theta) ** 2).sum()
        return lambda answer: Accuracy(
            abs(answer[-1] / least - 1), abs(answer[:-1] - slopes).max() / abs(slopes).max()
        )


def _pyfixest(text: str, data: Data) -> Solve:
    import pyfixest

    frame = data.frame()

    def solve(tol: float) -> Call:
        demeaner = pyfixest.MapDemeaner(fixef_tol=min(tol, 0.5))
        options = {"fixef_rm": "none", "copy_data": False, "store_data": False}
        fit = pyfixest.feols(text, frame, {"CRV1": "f0"}, demeaner=demeaner, **options)
        return lambda: np.r_[fit.coef(), (fit.resid() ** 2).sum()]

    return solve
