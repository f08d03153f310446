"""Dealing rows into folds."""

import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from jaxreg.backend import xp
from jaxreg.backend.programs import holds_tracer, is_traced
from jaxreg.backend.random import random_bits
from jaxreg.errors import InputError
from jaxreg.inference.clusters import Clusters, read_clusters
from jaxreg.models.call import Call
from jaxreg.models.program import Spec
from jaxreg.models.schemes import Scheme
from jaxreg.models.values import require
from jaxreg.resampling.calls import one_key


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
        assigned, count = xp.constant(codes, inputs.y, np.int32), int(codes.max()) + 1
    else:
        if not isinstance(folds, int | np.integer) or not 2 <= folds <= n:
            raise InputError(
                "folds must be a whole number from 2 to the number of rows, a fold for each row, "
                f"or 'loo', but is {folds!r}."
            )
        clusters = None if groups is None else _labelled("groups", groups, call)
        classes = inputs.y if call.spec.scheme.num_classes else None
        arrays = random_bits(one_key(key), n, call.spec.at_once), classes, inputs.weights, clusters
        assigned, count = call.spec.run(_deal, *arrays, count=int(folds)), int(folds)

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


def _deal(
    bits: Array, classes: Any, weights: Any, groups: Clusters | None, count: int, spec: Spec
) -> Int[Array, " n"]:
    """Sort the groups by class and size, at random within those, and deal them out like cards.

    Without groups, each row is one. Rows of weight 0 come last and change nothing for the others.
    """
    n = len(bits)
    zeros = xp.zeros(n, bits, np.int32)
    counted = zeros + 1 if weights is None else (weights > 0).astype(np.int32)
    unit = xp.arange(n, zeros) if groups is None else groups.codes()
    size = xp.add_at(zeros, unit, counted)
    # Groups of about one size are interchangeable.
    keys = [bits[xp.cumsum(size > 0) - 1], -xp.frexp(size.astype(np.float32) ** 2)[1]]
    if classes is not None:
        stratum = _strata(xp.astype(classes, spec.dtype), counted > 0, spec.scheme)
        if groups is not None:
            # A group counts for its rarest class, which every fold's fit must still see.
            members = xp.add_at(xp.zeros(math.prod(spec.outputs) + 1, zeros), stratum, counted)
            stratum = counted * xp.argsort(xp.argsort(-members, stable=True))[stratum].astype(
                np.int32
            )
        keys.append(xp.max_at(zeros, unit, stratum))
    order = xp.lexsort([*keys, size == 0])
    return xp.set_at(zeros, order, xp.arange(n, zeros) % count)[unit]


def _strata(y: Array, counted: Array, scheme: Scheme) -> Int[Array, " n"]:
    """Each row's likeliest class. With several labels, 1 + the rarest that it has, or else 0."""
    if scheme.is_multiclass:
        classes = y.argmax(1) if y.ndim > 1 else y
        return xp.where(counted & scheme.responses.accepts(y), classes, 0).astype(np.int32)
    has = counted[:, None] & (y.reshape(len(y), -1) > 0.5)
    rarest = xp.where(has, has.sum(0, keepdims=True), len(y) + 1).argmin(1)
    return xp.where(has.any(1), rarest + 1, 0).astype(np.int32)
