"""The schemes of the ordinal and conditional logits, as a formula's tables and plots need them."""

from functools import lru_cache
from typing import Any

import numpy as np
from jaxtyping import Inexact

from jaxreg.maths.families import Conditional, Ordinal
from jaxreg.maths.families.grouped import Run
from jaxreg.models.schemes import MODELS, GroupedName, ModelName, Scheme, scheme_for

type Kind = ModelName | GroupedName


class _SharedSlopes(Scheme):
    @property
    def has_log_odds(self) -> bool:
        return True

    @property
    def has_separate_fits(self) -> bool:
        return False


class Cumulative(_SharedSlopes):
    """A logit for each cut point: the log-odds of lying above it. A complex step can pass."""

    is_multiclass = True

    def joint_logits(self, z: Any) -> Any:
        """Log-probabilities. A difference of sigmoids is a product, which keeps its digits."""
        logs = np.zeros((len(z), z.shape[1] + 1), z.dtype)
        logs[:, 1:] = above = _log_sigmoid(z)
        logs[:, :-1] += above - z
        logs[:, 1:-1] += np.log(-np.expm1(np.diff(z.real)))
        return logs

    def log_slopes(self, z: Inexact[np.ndarray, "m n"]) -> Inexact[np.ndarray, "K m n"]:
        """The derivative of each log-probability in each logit."""
        cuts, gaps = np.arange(len(z)), 1 / np.expm1(-np.diff(z.real, axis=0))
        slopes, above = np.zeros((len(z) + 1, *z.shape), z.dtype), _log_sigmoid(z)
        slopes[cuts, cuts], slopes[cuts + 1, cuts] = -np.exp(above), np.exp(above - z)
        slopes[cuts[1:], cuts[:-1]] += gaps
        slopes[cuts[1:], cuts[1:]] -= gaps
        return slopes


class WithinGroups(_SharedSlopes):
    """A logit for each row, which counts only against the others of its group."""

    @property
    def num_classes(self) -> int:
        return 2


def _log_sigmoid(z: np.ndarray) -> np.ndarray:
    is_negative = z.real < 0
    return np.asarray(z * is_negative - np.log1p(np.exp(np.where(is_negative, z, -z))))


@lru_cache(64)
def scheme_named(kind: Kind, classes: int = 2) -> Scheme:
    if kind == Ordinal.name:
        return Cumulative(Ordinal(classes), (classes,))
    if kind == Conditional.name:
        return WithinGroups(Conditional((Run(2),)))
    return scheme_for(kind, (classes,) if MODELS[kind].is_multiclass else ())
