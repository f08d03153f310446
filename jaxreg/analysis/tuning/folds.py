"""Dealing rows into folds."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from jaxreg.analysis.calls import one_key
from jaxreg.analysis.clusters import Clusters, read_clusters
from jaxreg.errors import InputError
from jaxreg.models.call import MAX_CLASSES, Call
from jaxreg.models.values import require
from jaxreg.precision import holds_tracer, is_traced


def read_folds(key: Any, call: Call, folds: Any, groups: Any) -> tuple[Int[Array, " n"], int]:
    """Each row's fold, and the number of folds."""
    inputs, n = call.inputs, len(call.inputs.y)
    if holds_tracer(folds):
        raise InputError("folds cannot be traced, as their number decides a shape.")
    is_given = isinstance(folds, list | tuple) or np.ndim(folds) > 0
    if is_given:
        if groups is not None:
            raise InputError("Pass groups or the folds themselves, but not both.")
        labels = jax.device_get(_labelled("folds", folds, call))
        codes = np.where(labels.labelled, labels.codes(), 0)
        assigned, count = jnp.asarray(codes), int(codes.max()) + 1
    else:
        if not isinstance(folds, int | np.integer) or not 2 <= folds <= n:
            raise InputError(
                "folds must be a whole number from 2 to the number of rows, a fold for each row, "
                f"or 'loo', but is {folds!r}."
            )
        clusters = None if groups is None else _labelled("groups", groups, call)
        classes = None if call.spec.model == "linear" else inputs.y
        arguments = one_key(key), classes, inputs.weights, clusters, n, int(folds)
        assigned, count = call.compute(partial(_deal, *arguments)), int(folds)

    if not is_traced(assigned, inputs.weights):
        counted = slice(None) if inputs.weights is None else np.asarray(inputs.weights) != 0
        filled = len(np.unique(np.asarray(assigned)[counted]))
        if filled < (2 if is_given else count):
            units = "rows" if groups is None else "groups"
            raise InputError(
                f"The {units} with weight fill only {filled} of the folds. There must be at least "
                f"2 folds, and no more than there are {units}."
            )
    return assigned, count


def _labelled(name: str, labels: Any, call: Call) -> Clusters:
    weights, n = call.inputs.weights, len(call.inputs.y)
    if isinstance(labels, list | tuple):
        # Numbers keep their order, and anything else is read as it stands.
        is_numeric = all(isinstance(label, int | np.integer) for label in labels)
        labels = np.array(labels) if is_numeric else np.fromiter(labels, object)
    if np.shape(labels) != (n,):
        raise InputError(f"{name} has shape {np.shape(labels)}, but needs a label for {n} rows.")
    clusters = read_clusters(labels, n)
    if not holds_tracer(clusters):
        is_idle = False if weights is None or holds_tracer(weights) else np.asarray(weights) == 0
        good = np.asarray(clusters.labelled) | is_idle
        require(name, np.full(n, np.nan), good, "every row with weight needs a label.")
    return clusters


@partial(jax.jit, static_argnums=(4, 5))
def _deal(
    key: PRNGKeyArray, classes: Any, weights: Any, groups: Clusters | None, n: int, count: int
) -> Int[Array, " n"]:
    """Sort the groups by class and size, at random within those, and deal them out like cards.

    Without groups, each row is one. Rows of weight 0 come last and change nothing for the others.
    """
    counted = jnp.ones(n, bool) if weights is None else weights > 0
    unit = jnp.arange(n) if groups is None else groups.codes()
    size = jax.ops.segment_sum(counted.astype(jnp.float32), unit, n)
    chance = jax.random.bits(key, (n,), jnp.uint32)[jnp.cumsum(size > 0) - 1]
    # Groups of about one size are interchangeable.
    keys = [chance, -jnp.floor(2 * jnp.log2(jnp.maximum(size, 1)))]
    if classes is not None:
        stratum = jnp.where(counted, classes, 0).astype(jnp.int32)
        if groups is not None:
            # A group counts for its rarest class, which every fold's fit must still see.
            members = jax.ops.segment_sum(counted.astype(jnp.int32), stratum, MAX_CLASSES)
            stratum = jnp.where(counted, jnp.argsort(jnp.argsort(-members))[stratum], 0)
        keys.append(jax.ops.segment_max(stratum, unit, n))
    order = jnp.lexsort([*keys, size == 0])
    return jnp.zeros(n, jnp.int32).at[order].set(jnp.arange(n, dtype=jnp.int32) % count)[unit]
