"""A seeded differential sweep of awkward, simulated problems against extended precision.

`python tests/sweep.py 20000` counts the fits that are OK but outside `tol`, and the well-posed
problems that are refused. Each problem is a function of its seed.
"""

import sys
from collections import Counter
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from data import fitter, stacked

from jaxreg import Status
from jaxreg.solvers import plan

ROWS, COLUMNS, CLASSES = 200, 5, 3
TOL = {np.float64: 1e-6, np.float32: 1e-3}
WIDE = np.longdouble
HAS_EXTENDED_PRECISION = np.finfo(WIDE).eps < 1e-18


class Case(NamedTuple):
    model: str
    penalty: str
    dtype: type
    shape: str
    # What to change in the plan, so that methods meant for other shapes are tried too.
    forced: dict
    data: dict


def awkward(seed):
    """Uneven weights, heavy tails, shifted dummies, close columns and raw units."""
    rng = np.random.default_rng(seed)
    model = rng.choice(["linear", "logistic", "logistic", "softmax"]).item()
    penalty = rng.choice(["none", "ridge", "lasso", "lasso", "elastic"]).item()
    dtype = rng.choice([np.float64, np.float32])
    kinds = [
        lambda: rng.normal(size=ROWS),
        lambda: rng.standard_t(rng.choice([1.2, 2, 4]), ROWS),
        lambda: np.exp(rng.normal(size=ROWS) * rng.choice([1, 2])),
        lambda: 1.0 * (rng.permutation(ROWS) < rng.choice([3, 10, 60])),
    ]
    X = np.column_stack([kinds[kind]() for kind in rng.integers(4, size=COLUMNS)])
    shape = "plain"
    if penalty in ("lasso", "elastic"):
        shape, X = _hard_for_a_lasso(np.random.default_rng([seed, 1]), X)
    n, p = X.shape
    if rng.random() < 0.3:
        X[:, 1] = X[:, 0] + X[:, 1] * 10 ** rng.uniform(-2.5, 0)
    width = CLASSES if model == "softmax" else 1
    z = (X - np.median(X, 0))[:, :COLUMNS] @ rng.normal(size=(COLUMNS, width))
    z = z * rng.choice([0, 0.3, 1, 3])
    offset = rng.normal(size=z.shape) * rng.choice([0, 0, 1])
    if model == "linear":
        y = (z + offset)[:, 0] + rng.normal(size=n) * 10 ** rng.uniform(-3, 1) + rng.choice([0, 50])
    else:
        z = np.column_stack([np.zeros(n), z + offset])[:, -max(width, 2) :]
        y = (z + rng.gumbel(size=z.shape)).argmax(1)
    units = 10 ** (rng.uniform(-3, 3, p) * rng.choice([0, 1]))
    data = {
        "X": (X + rng.choice([0, 0, 1, 30, 1000], p)) * units,
        "y": y,
        "weights": np.exp(rng.normal(size=n) * rng.choice([0, 1, 2, 4])) * (rng.random(n) > 0.03),
        "offset": offset if width > 1 else offset[:, 0],
        "l1": units * 10 ** rng.uniform(-6, -0.5) * (penalty in ("lasso", "elastic")),
        "l2": units**2 * 10 ** rng.uniform(-7, 0) * (penalty in ("ridge", "elastic")),
    }
    methods = [{"working_set": 1}] if data["l1"].any() else [{"method": "matrix_free"}]
    if not data["l1"].any():
        rough = {"is_rough": dtype is np.float64}
        sampled = {"method": "lbfgs", "hessian_rows": ROWS // 2}
        methods += [rough | {"is_refined": False}] if model == "linear" else [sampled]
        methods += [rough | {"method": "lbfgs", "is_joint": False}] * (model != "linear")
        methods += [{"method": "dual" if width == 1 else "row_space"}] * (penalty == "ridge")
    forced = methods[rng.integers(len(methods))] if rng.random() < 0.25 else {}
    data = {k: v.astype(dtype) for k, v in data.items()}
    return Case(model, penalty, dtype, shape, forced, data)


def _hard_for_a_lasso(rng, X):
    """Half of the time: far more columns than rows, columns all but equal, or one huge row."""
    shape = rng.choice(["plain", "wide", "collinear", "outlier"], p=[0.5, 0.2, 0.2, 0.1]).item()
    if shape == "wide":
        X = rng.normal(size=(12, 80))
    elif shape == "collinear":
        copies = rng.integers(1, 4)
        blends = X[:, :2] @ rng.choice([[1, 0], [-1, 0], [0.5, 0.5], [1, 1]], copies).T
        X[:, -copies:] = blends + X[:, -copies:] * 10 ** rng.uniform(-6, -2)
    elif shape == "outlier":
        X[0] *= 1000
    return shape, X


def at_once(case):
    choose = plan.choose

    def forced(problem):
        # The row-space method poses a problem of its own.
        is_own = problem.X.shape[1] == case.data["X"].shape[1]
        return choose(problem)._replace(**case.forced if is_own else {})

    with mock.patch.object(plan, "choose", forced):
        return fitter(case.model, CLASSES)(**case.data, check=False)


def compiled(case):
    with jax.enable_x64(case.dtype is np.float64):
        arrays = {"X": jax.numpy.asarray(case.data["X"])}
        return jax.device_get(fitter(case.model, CLASSES)(**case.data | arrays, check=False))


def _solve(matrix, vector):
    """Gaussian elimination, which LAPACK does not offer in extended precision."""
    system = np.column_stack([matrix, vector])
    for j in range(len(system)):
        pivot = system[j] / system[j, j]
        system = system - np.outer(system[:, j], pivot)
        system[j] = pivot
    return system[:, len(system) :]


class Reference:
    """The problem on standardised columns, in extended precision."""

    def __init__(self, model, X, y, weights, offset, l1, l2):
        X, y, w, offset, l1, l2 = (np.asarray(a, WIDE) for a in (X, y, weights, offset, l1, l2))
        self.model, self.w, self.offset = model, w / w.sum(), offset.reshape(len(y), -1)
        self.centre = self.w @ X
        self.spread = np.sqrt(self.w @ (X - self.centre) ** 2)
        self.spread[np.ptp(X[w > 0], axis=0) == 0] = 1
        self.Z = np.column_stack([np.ones(len(y)), (X - self.centre) / self.spread])
        self.l1 = np.append(0, l1 / self.spread)[:, None]
        self.l2 = np.append(0, l2 / self.spread**2)[:, None]
        self.target = y[:, None] == np.arange(CLASSES) if model == "softmax" else y[:, None]

    def standardised(self, fit):
        theta = stacked(fit).reshape(len(self.l1), -1).astype(WIDE)
        return np.vstack([theta[0] + self.centre @ theta[1:], theta[1:] * self.spread[:, None]])

    def has_ties(self, dtype):
        weighted = (np.sqrt(self.w)[:, None] * self.Z)[self.w > 0].astype(float)
        return np.linalg.svd(weighted, compute_uv=False)[-1] < np.finfo(dtype).eps ** 0.85

    def _rows(self, theta):
        """Each row's loss, residuals and Hessian."""
        z = self.Z @ theta + self.offset
        if self.model == "linear":
            return (z - self.target)[:, 0] ** 2 / 2, z - self.target, np.ones((len(z), 1, 1))
        target, width = self.target, z.shape[1]
        if width == 1:
            z, target = np.column_stack([0 * z, z]), np.column_stack([1 - target, target])
        z = z - z.max(1, keepdims=True)
        p = np.exp(z) / np.exp(z).sum(1, keepdims=True)
        others, identity = p @ (1 - np.eye(z.shape[1])), np.eye(z.shape[1], dtype=bool)
        hessians = np.where(identity, (p * others)[:, None], -p[:, None] * p[:, :, None])
        loss = np.log(np.exp(z).sum(1)) - (z * target).sum(1)
        return loss, np.where(target, -others, p)[:, -width:], hessians[:, -width:, -width:]

    def objective(self, theta):
        return self.w @ self._rows(theta)[0] + (self.l1 * abs(theta) + self.l2 * theta**2 / 2).sum()

    def optimum(self, theta):
        """The optimum and its standard errors, by Newton's method within orthants; or None."""
        (d, k), theta = theta.shape, theta.copy()
        for steps in range(150):
            _, residuals, hessians = self._rows(theta)
            weighted = self.w[:, None] * residuals
            gradient = self.Z.T @ weighted + self.l2 * theta
            free, sign = (theta != 0) | (self.l1 == 0), np.sign(theta)
            if k > 1:  # A row that can shift as a whole holds one entry still.
                free[free.all(1) & (self.l2[:, 0] == 0) & (self.l1[:, 0] == 0), 0] = False
            scaled = (self.w[:, None, None] * hessians)[:, None] * self.Z[:, :, None, None]
            hessian = (self.Z.T @ scaled.reshape(len(scaled), -1)).reshape(d, d, k, k)
            hessian = hessian.transpose(0, 2, 1, 3).reshape(d * k, -1) + np.diag(self.l2.repeat(k))
            hessian += np.diag(hessian.diagonal() * 1e-17)

            def newton_step(free, sign, hessian=hessian, gradient=gradient):
                step, chosen = np.zeros((d, k), WIDE), free.ravel()
                slope = (gradient + self.l1 * sign)[free]
                step[free] = -_solve(hessian[chosen][:, chosen], slope)[:, 0]
                return step

            step = newton_step(free, sign)
            # Columns that are all but equal leave even this precision no more digits.
            if abs(step).max() <= (1e-10 if steps < 100 else 1e-8) * max(
                abs(theta[1:]).max(), 1e-4
            ):
                after = gradient + (hessian @ step.ravel()).reshape(d, k)
                entering = ~free * (self.l1 > 0) * np.maximum(abs(after) - self.l1 * (1 + 1e-13), 0)
                if not entering.any():
                    scores = (self.Z[:, :, None] * weighted[:, None])[:, free]
                    moves = _solve(hessian[free.ravel()][:, free.ravel()], scores.T)
                    errors = np.zeros((d, k))
                    errors[free] = np.sqrt((moves**2).sum(1))
                    return theta + step, errors
                worst = entering == entering.max()
                sign[worst] = -np.sign(gradient[worst])
                step = newton_step(free | worst, sign)
            if not np.isfinite(step).all():
                return None
            room = np.where((self.l1 > 0) & (theta * step < 0), -theta / step, np.inf)
            length, before = min(room.min(), 1), self.objective(theta)
            while length > 1e-30 and self.objective(theta + length * step) > before + 1e-17:
                length /= 4
            theta = np.where(room <= length, 0, theta + length * step)
        return None

    def distance(self, theta, best, errors):
        """The promise: relative to the largest coefficient, or to a tenth of its standard error."""
        if theta.shape[1] > 1:
            shifts = (self.l1 == 0) & (self.l2 == 0)
            theta, best = (x - shifts * x.mean(1, keepdims=True) for x in (theta, best))
        at = abs(best[1:]).argmax()
        largest = max(abs(best[1:]).max(), 0.1 * (errors[1:].flat[at] or errors.max()))
        return float(abs(theta - best)[1:].max() / largest)


def judge(case, fit):
    """What became of a problem, and by how many times `tol` an OK fit is off."""
    reference, tol = Reference(case.model, **case.data), TOL[case.dtype]
    theta = reference.standardised(fit)
    if fit.status == Status.OK and not np.any(fit.aliased):
        if (found := reference.optimum(theta) or reference.optimum(0 * theta)) is None:
            return "OK with no optimum", np.inf
        error = reference.distance(theta, *found) / tol
        if error > 1 and reference.has_ties(case.dtype):
            # Any split between columns that agree to within rounding is a minimiser.
            moves = reference.Z[:, 1:] @ (theta - found[0])[1:]
            error = float(np.sqrt(reference.w @ moves**2).max() / abs(found[0][1:]).max() / tol)
        return "right" if error <= 1 else "OK but wrong", error
    if (found := reference.optimum(np.zeros_like(theta))) is None:
        return "ill-posed", 0
    # Well-posed: a thousand times the rounding of the data leaves the optimum within `tol`, and
    # no row has so large a logit that its precision loses the other classes.
    noise, shake = np.random.default_rng(0), 1000 * np.finfo(case.dtype).eps
    data = {k: v * (1 + shake * noise.normal(size=v.shape)) for k, v in case.data.items()}
    shaken = Reference(
        case.model, **data | ({} if case.model == "linear" else {"y": case.data["y"]})
    )
    moved = shaken.optimum(found[0])
    is_stable = moved is not None and reference.distance(moved[0], *found) <= tol
    return "refused" if is_stable else "ill-posed", 0


def sweep(seeds, run=at_once):
    """The seeds of each outcome."""
    outcomes = {}
    for seed in seeds:
        case = awkward(seed)
        fit = run(case)
        with np.errstate(all="ignore"):
            outcome, error = judge(case, fit)
        outcomes.setdefault(outcome, {})[seed] = error
    return outcomes


if __name__ == "__main__":
    outcomes = sweep(range(*map(int, sys.argv[1:])))
    for outcome, errors in outcomes.items():
        cases = map(awkward, errors)
        kinds = Counter(f"{c.shape} {c.model} {c.penalty} {c.dtype.__name__}" for c in cases)
        print(f"{outcome}: {len(errors)}, at worst {max(errors.values()):.2g} times tol")
        if outcome not in ("right", "ill-posed"):
            print(f"  {dict(kinds)}\n  seeds {list(errors)[:20]}")
    sys.exit(bool(outcomes.keys() & {"OK but wrong", "OK with no optimum"}))
