"""jaxreg on a GPU, beside L-BFGS in PyTorch and optax: ``python -m benchmarks.gpu [NAME ...]``.

PyTorch has to be installed by hand. gpu.md has the method.
"""

import argparse
import os
import statistics
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from torch.nn import functional

from benchmarks import report
from benchmarks.contest import Call, Judge, Solve
from benchmarks.data import DataOptions
from benchmarks.many import Resampled
from benchmarks.peers import MAX_STEPS, _lbfgs
from benchmarks.timing import measure
from benchmarks.tuning import REQUIRED_GAP, TooSlowError, loosest_tolerance
from benchmarks.workloads import WORKLOADS
from jaxreg.backend.random import fold_in
from jaxreg.resampling.draws import RowSampler, read_key

NAMES = ["tall", "wide", "softmax", "one_vs_rest", "ols", "small", "vmap", "bootstrap", "lasso"]
# A line search in float32 cannot see its objective to 1e-8.
GAPS = {"float64": REQUIRED_GAP, "float32": 1e-6}
PATIENCE_SECONDS = 2


class Task(NamedTuple):
    """For a peer. Classes or resamples are columns of one problem, and so share each pass."""

    model: str
    l2: float
    arrays: tuple[np.ndarray, ...]
    """X, the targets, and for resamples the weights."""
    as_answer: Callable[[Any], Any] = tuple
    """From the coefficients and the intercepts to what the workload's judge takes."""


def task_for(contest: Any, data: Any) -> Task:
    if not isinstance(data, Resampled):
        return Task(data.model, data.l2, (data.X, data.targets))
    keys = fold_in(read_key(jax.random.key(data.seed)), np.arange(contest.replicates))
    weights = RowSampler().draw(keys, data.problem.rows, np.int32).T
    arrays = data.problem.X, np.broadcast_to(data.problem.targets, weights.shape), weights
    return Task("logistic", 0, arrays, lambda found: np.vstack(found).T[: len(data.counts)])


def by_optax(task: Task, dtype: str) -> Solve:
    softmax = task.model == "softmax"
    loss = optax.softmax_cross_entropy if softmax else optax.sigmoid_binary_cross_entropy

    def fit(arrays: Any, tol: Any) -> Any:
        X, targets, *weights = arrays

        def objective(params: Any) -> Any:
            losses = loss(X @ params[0] + params[1], targets) * (weights[0] if weights else 1)
            return losses.sum() / len(X) + task.l2 / 2 * (params[0] ** 2).sum()

        p, k = X.shape[1], targets.shape[1]
        return _lbfgs(objective, (jnp.zeros((p, k)), jnp.zeros(k)), tol)

    arrays = jax.block_until_ready([jnp.asarray(array, dtype) for array in task.arrays])
    return partial(jax.jit(jax.vmap(fit, (0, None)) if arrays[0].ndim == 3 else fit), arrays)


def by_torch(task: Task, dtype: str) -> Solve:
    X, targets, *weights = _tensors(task, dtype)
    *fits, n, p = X.shape

    def loss(z: Any) -> Any:
        if task.model == "softmax":
            return functional.cross_entropy(z, targets, reduction="sum")
        return functional.binary_cross_entropy_with_logits(z, targets, *weights, reduction="sum")

    def solve(tol: float) -> Call:
        shapes = [(*fits, rows, targets.shape[-1]) for rows in (p, 1)]
        coef, intercept = params = [X.new_zeros(shape, requires_grad=True) for shape in shapes]
        stop = {"max_iter": MAX_STEPS, "tolerance_grad": tol, "tolerance_change": 0}
        lbfgs = torch.optim.LBFGS(params, history_size=10, line_search_fn="strong_wolfe", **stop)

        def objective() -> Any:
            lbfgs.zero_grad()
            value = loss(X @ coef + intercept) / n + task.l2 / 2 * coef.square().sum()
            value.backward()
            return value.detach()

        lbfgs.step(objective)
        return _finished(*params)

    return solve


def by_least_squares(task: Task, dtype: str, normal: bool) -> Solve:
    """Its column of ones is added before the clock starts."""
    X, y = _tensors(task, dtype)
    Z = torch.cat([X, torch.ones_like(y)], dim=1)

    def solve(_: float) -> Call:
        theta = torch.linalg.solve(Z.T @ Z, Z.T @ y) if normal else torch.linalg.lstsq(Z, y)[0]
        return _finished(theta[:-1], theta[-1])

    return solve


def _tensors(task: Task, dtype: str) -> list[Any]:
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    return [torch.tensor(np.array(x, dtype, order="C"), device=device) for x in task.arrays]


def _finished(*tensors: Any) -> Call:
    if tensors[0].is_cuda:
        torch.cuda.synchronize()
    return lambda: [tensor.detach().cpu().numpy() for tensor in tensors]


LBFGS = {"optax L-BFGS": by_optax, "PyTorch L-BFGS": by_torch}
PEERS = {
    "ols": {
        "PyTorch normal equations": partial(by_least_squares, normal=True),
        "PyTorch lstsq": partial(by_least_squares, normal=False),
    },
    "lasso": {},  # Neither library has a solver for it.
}


def tuned(solve: Solve, gap_of: Callable[[Any], float], required: float) -> Call | None:
    """The call at the loosest tolerance that leaves this gap, if there is one."""

    def scaled_gap(tol: float) -> float:
        run = measure(partial(solve, tol))
        gap = gap_of(run.answer)
        if not gap <= required and run.seconds > PATIENCE_SECONDS:
            raise TooSlowError
        return gap * REQUIRED_GAP / required

    try:
        tol = loosest_tolerance(scaled_gap)
    except TooSlowError:
        return None
    return partial(solve, tol) if tol else None


def race(name: str, contest: Any, data: Any, judge: Judge, dtype: str) -> list[report.Cells]:
    """jaxreg's row, then each peer's. The later calls take turns."""
    ours = contest.ours(data, lambda arrays: jax.block_until_ready(jax.device_put(arrays)))
    sides = {"jaxreg": (measure(ours).seconds, ours, lambda answer: judge(answer).gap)}
    for peer, prepare in PEERS.get(name, LBFGS).items():
        solve = prepare(task := task_for(contest, data), dtype)

        def gap_of(answer: Any, task: Task = task) -> float:
            return judge(task.as_answer(answer)).gap

        overhead = measure(partial(solve, 1.0)).seconds - measure(partial(solve, 1.0)).seconds
        if call := tuned(solve, gap_of, GAPS[dtype]):
            sides[peer] = max(overhead, 0) + measure(call).seconds, call, gap_of
    rounds = [{side: measure(sides[side][1], repeat=True) for side in sides} for _ in range(3)]
    later = {side: statistics.median(runs[side].seconds for runs in rounds) for side in sides}
    rows = [
        {
            "Solver": side,
            "First call": report.duration(first),
            "Later calls": report.duration(later[side]),
            "Ratio": f"{later[side] / later['jaxreg']:.3g}" if side != "jaxreg" else "",
            "Gap": f"{gap_of(rounds[0][side].answer):.0e}",
        }
        for side, (first, _, gap_of) in sides.items()
    ]
    missing = [peer for peer in PEERS.get(name, LBFGS) if peer not in sides]
    return rows + [{"Solver": peer, "Gap": "not reached"} for peer in missing]


def section(name: str, options: DataOptions) -> str:
    contest = WORKLOADS[name]
    data = contest.draw(options)
    with jax.enable_x64(True):
        judge = contest.judge(data, measure(contest.ours(data, jax.device_get)).answer)
    rows = []
    for dtype in GAPS:
        with jax.enable_x64(dtype == "float64"):
            rows += [{"Type": dtype} | row for row in race(name, contest, data, judge, dtype)]
    return f"### {contest.describe(options)}\n\n{report.table(rows)}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help=", ".join(NAMES))
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the rows or the fits")
    arguments = parser.parse_args()
    # JAX would otherwise leave PyTorch little memory, and fetch what a first call should compile.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax.config.update("jax_enable_compilation_cache", False)
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "optax", "torch"))
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores; {versions}.\n")
    for name in arguments.names:
        print(section(name, DataOptions(scale=arguments.scale)), flush=True)


if __name__ == "__main__":
    main()
