"""Fits inside research code: probes of a network's layers, and heads that gradients pass through.

Both are in float32 with JAX's 64-bit mode off, as a network's code runs.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Float, Int
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

import jaxreg
from benchmarks.contest import Call, Contest, Judge, Peer, Place, Solve
from benchmarks.data import DataOptions
from benchmarks.peers import sklearn_logistic
from benchmarks.problem import Problem

IMAGES, LAYERS, EPOCHS = 1_200, 8, 15
TASKS, WAYS, SHOTS, QUERIES, HEAD_L2 = 8, 5, 5, 15, 0.01

# From the features and the labels of a task's examples, to coefficients and intercepts.
Head = Callable[[Any, Any], tuple[Any, Any]]


def _digits() -> tuple[Float[np.ndarray, "n 64"], Int[np.ndarray, " n"]]:
    pixels, labels = load_digits(return_X_y=True)
    return pixels[:IMAGES].astype(np.float32) / 16, labels[:IMAGES].astype(np.int32)


def _in_float32(function: Callable[..., Any], *args: Any) -> Any:
    with jax.enable_x64(False):
        return function(*args)


@cache
def _activations(width: int, seed: int) -> Float[np.ndarray, "layers n width"]:
    """Of a ReLU network trained on these images. Some units are dead, and the classes separate."""
    (hidden, labels), layers = _digits(), []
    network = MLPClassifier((width,) * LAYERS, max_iter=EPOCHS, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        network.fit(hidden, labels)
    for weights, bias in zip(network.coefs_[:-1], network.intercepts_[:-1], strict=True):
        layers.append(hidden := np.maximum(hidden @ weights + bias, 0))
    return np.stack(layers)


@dataclass(frozen=True)
class Probe(Contest):
    """Softmax on the last hidden layer, or on every layer under `vmap`."""

    l2: float
    rows: int = IMAGES
    width: int = 256
    every_layer: bool = False

    def describe(self, options: DataOptions) -> str:
        what = f"probes of {LAYERS} layers under `vmap`" if self.every_layer else "probe"
        return f"Softmax {what}, {self.rows:,} x {self.width}, float32, l2 {self.l2:g}"

    def draw(self, options: DataOptions) -> Problem:
        X = _activations(self.width, options.seed)[:, : self.rows]
        X = np.ascontiguousarray(X if self.every_layer else X[-1])
        return Problem("softmax", X, _digits()[1][: self.rows], self.l2, 10)

    def ours(self, problem: Problem, place: Place) -> Call:
        def probe(X: Any, y: Any) -> Any:
            return tuple(jaxreg.fit_multiclass(X, y, num_classes=10, l2=self.l2).params)

        call = jax.jit(jax.vmap(probe, (0, None))) if self.every_layer else probe
        return partial(_in_float32, call, *place((problem.X, problem.y)))

    def peers(self, data: Any) -> Sequence[Peer]:
        # In float32, lbfgs stalls short of the optimum, and so does newton-cg if `l2` is small.
        settings = [("newton-cg", "float64"), ("newton-cg", "float32"), ("lbfgs", "float64")]
        loop = ", looped" * self.every_layer
        return [
            Peer(f"scikit-learn {solver}, {dtype}{loop}", partial(_probe_each, solver, dtype))
            for solver, dtype in settings
        ]

    def judge(self, problem: Problem, ours: Any) -> Judge:
        # `Problem.solve` asks for steps of 1e-10, which rounding forbids at the weakest penalty.
        optimum = problem.pack(*_probe_each("newton-cg", "float64", problem)(1e-12))
        return lambda answer: problem.accuracy(problem.pack(*answer), optimum)


def _probe_each(solver: str, dtype: str, problem: Problem) -> Solve:
    layers = problem.X.astype(dtype).reshape(-1, *problem.X.shape[-2:])
    solvers = [sklearn_logistic(solver).prepare(replace(problem, X=X)) for X in layers]
    return lambda tol: tuple(map(np.stack, zip(*(solve(tol) for solve in solvers), strict=True)))


class Episode(NamedTuple):
    """A network's two matrices, and tasks whose rows take the classes in turn."""

    network: tuple[Float[np.ndarray, "64 width"], Float[np.ndarray, "width width"]]
    images: Float[np.ndarray, "tasks n 64"]
    labels: Int[np.ndarray, "tasks n"]


@dataclass(frozen=True)
class MetaStep(Contest):
    """The gradient, by a network's weights, of the loss of heads fitted to its features."""

    head: str
    our_head: Head
    peer: str
    their_head: Head
    compiles: bool = False
    """Whether each call traces and compiles the step anew."""
    width: int = 64

    shown = "difference"

    def describe(self, options: DataOptions) -> str:
        what = "Tracing and compiling a" if self.compiles else "A"
        heads = f"{TASKS} {self.head} heads of {WAYS * SHOTS} x {self.width}"
        return f"{what} meta-learning step, {heads}, float32"

    def draw(self, options: DataOptions) -> Episode:
        rng, (pixels, digits) = np.random.default_rng(options.seed), _digits()

        def task() -> Int[np.ndarray, " n"]:
            classes = [np.flatnonzero(digits == k) for k in rng.permutation(10)[:WAYS]]
            return np.ravel([rng.permutation(rows)[: SHOTS + QUERIES] for rows in classes], "F")

        def matrix(inputs: int) -> Float[np.ndarray, "inputs width"]:
            return rng.normal(0, (2 / inputs) ** 0.5, (inputs, self.width)).astype(np.float32)

        rows = np.array([task() for _ in range(TASKS)])
        labels = np.tile(np.arange(WAYS, dtype=np.int32), (TASKS, SHOTS + QUERIES))
        return Episode((matrix(64), matrix(self.width)), pixels[rows], labels)

    def ours(self, episode: Episode, place: Place) -> Call:
        return self._step(self.our_head, place(episode))

    def peers(self, data: Any) -> Sequence[Peer]:
        return [Peer(self.peer, self._theirs, False, ["all threads"], compiles=True)]

    def _theirs(self, episode: Episode) -> Solve:
        step = self._step(self.their_head, jax.device_put(episode))
        return lambda _: step()

    def _step(self, head: Head, episode: Episode) -> Call:
        gradient = jax.jit(partial(_meta_gradient, head))

        def step() -> Any:
            if self.compiles:
                jax.clear_caches()
            return _in_float32(gradient, episode)

        return step


def _meta_gradient(head: Head, episode: Episode) -> Any:
    def loss(network: Any) -> Any:
        features, n = jax.nn.relu(episode.images @ network[0]) @ network[1], WAYS * SHOTS
        coef, intercept = jax.vmap(head)(features[:, :n], episode.labels[:, :n])
        logits = features[:, n:] @ coef + intercept[:, None]
        return optax.softmax_cross_entropy_with_integer_labels(logits, episode.labels[:, n:]).mean()

    return jnp.concatenate(jax.grad(loss)(episode.network))


def _our_ridge(X: Any, y: Any) -> tuple[Any, Any]:
    return tuple(jaxreg.fit_linear(X, jax.nn.one_hot(y, WAYS), l2=HEAD_L2).params)


def _our_softmax(X: Any, y: Any) -> tuple[Any, Any]:
    return tuple(jaxreg.fit_multiclass(X, y, num_classes=WAYS, l2=HEAD_L2).params)


def _woodbury(X: Any, y: Any) -> tuple[Any, Any]:
    Z, Y, n = X - X.mean(0), jax.nn.one_hot(y, WAYS), len(X)
    coef = Z.T @ jnp.linalg.solve(Z @ Z.T + n * HEAD_L2 * jnp.eye(n), Y - Y.mean(0))
    return coef, Y.mean(0) - X.mean(0) @ coef


def _softmax_newton(X: Any, y: Any) -> tuple[Any, Any]:
    """As one would write it by hand, with no safeguards."""
    Z, Y = jnp.column_stack([X, jnp.ones(len(X))]), jax.nn.one_hot(y, WAYS)

    def gradient(flat: Any) -> Any:
        theta = flat.reshape(-1, WAYS)
        # Only the intercepts' differences matter, so their sum is held at 0.
        penalty = (HEAD_L2 * theta).at[-1].set(theta[-1].sum())
        return (Z.T @ (jax.nn.softmax(Z @ theta) - Y) / len(Z) + penalty).ravel()

    def newton_step(state: Any) -> Any:
        step = jnp.linalg.solve(jax.jacfwd(gradient)(state[0]), gradient(state[0]))
        return state[0] - step, jnp.abs(step).max()

    def solve(_: Any, start: Any) -> Any:
        return jax.lax.while_loop(lambda state: state[1] > 1e-3, newton_step, (start, jnp.inf))[0]

    def tangent_solve(linear: Any, right: Any) -> Any:
        return jnp.linalg.solve(jax.jacfwd(linear)(right), right)

    flat = jax.lax.custom_root(gradient, jnp.zeros(Z.shape[1] * WAYS), solve, tangent_solve)
    theta = flat.reshape(-1, WAYS)
    return theta[:-1], theta[-1]


_HEADS = {
    "ridge": (_our_ridge, "Woodbury in JAX", _woodbury),
    "softmax": (_our_softmax, "Newton in JAX", _softmax_newton),
}
WORKLOADS: dict[str, Contest] = {
    "probe_strong": Probe(1e-1, compiled_goal=2),
    "probe_weak": Probe(1e-4, compiled_goal=2),
    "probe_weakest": Probe(1e-6, compiled_goal=2),
    "probe_broad": Probe(1e-4, rows=200, compiled_goal=2),
    "probe_layers": Probe(1e-4, every_layer=True, goal=None, compiled_goal=2),
    **{
        f"head_{head}{suffix}": MetaStep(head, *sides, compiles, goal=None, compiled_goal=goal)
        for head, sides in _HEADS.items()
        for suffix, compiles, goal in [("", False, 1), ("_compile", True, 0.33)]
    },
}
