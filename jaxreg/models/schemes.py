"""How a model's outputs split into fits and combine into predictions; and the models by name."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar, Literal, NamedTuple, Self, cast

import numpy as np
from jaxtyping import Array, Float

from jaxreg.backend import xp
from jaxreg.errors import InputError
from jaxreg.maths.families import (
    Bernoulli,
    Binomial,
    Categorical,
    Cloglog,
    Custom,
    Family,
    Gaussian,
    Grouped,
    Poisson,
    Probit,
)
from jaxreg.maths.links import plain_log_sigmoid

SchemeName = Literal["softmax", "one_vs_rest", "baseline"]
ModelName = Literal["linear", "logistic", "probit", "cloglog", "poisson", SchemeName]
# What a user may ask for; and what a fit records, which is the model's name if it has one.
ModelLike = ModelName | Binomial | Poisson | Custom
GroupedName = Literal["ordinal", "conditional"]
ModelKey = ModelName | GroupedName | Family

# These have no scheme, as their families depend on the data. Whatever asks for one refuses them.
GROUPED = ("ordinal", "conditional")


class Targets(NamedTuple):
    """What a fit needs of each row, beside its features."""

    y: Array
    weights: Float[Array, " n"] | None
    offset: Float[Array, "n K"] | None


@dataclass(frozen=True)
class Scheme:
    """One fit, of one response."""

    # That of each fit.
    family: Family
    # The shape of one row's logits: () or (K,).
    outputs: tuple[int, ...] = ()

    # Whether y is a label from 0 to K - 1 or K probabilities; and whether it may instead have a
    # column for each of several fits.
    is_multiclass: ClassVar[bool] = False
    takes_columns: ClassVar[bool] = False
    # Whether only differences of the logits matter, so that tables show contrasts with class 0.
    is_relative: ClassVar[bool] = False
    # Whether each fit has rows of its own.
    has_own_rows: ClassVar[bool] = False

    def sized(self, outputs: tuple[int, ...]) -> Self:
        return replace(self, outputs=outputs)

    @property
    def responses(self) -> Family:
        """The family that says what y may be, and scores predictions of it."""
        return Categorical(self.outputs[0]) if self.is_multiclass else self.family

    @property
    def num_classes(self) -> int | None:
        return self.responses.num_classes

    @property
    def has_log_odds(self) -> bool:
        """Whether the coefficients are the logarithms of odds ratios."""
        return isinstance(self.family, Bernoulli | Categorical)

    @property
    def has_separate_fits(self) -> bool:
        return bool(self.outputs)

    @property
    def fit_numbers(self) -> np.ndarray:
        """The k of each separate fit, or a lone 0."""
        return np.arange(self.outputs[0] if self.has_separate_fits else 1, dtype=np.int32)

    def share(self, y: Array, k: Any) -> Array:
        """How much of each row belongs to class or label k, or in a binary model to class 1."""
        if y.ndim > 1:
            return y[:, k]
        return (y == xp.constant(k, y)).astype(y.dtype) if self.is_multiclass else y

    def class_weights(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The total weight of each class. With several labels, each has a column."""
        weights = weights.astype(float)
        if not self.is_multiclass:
            return np.stack([weights @ (1 - y), weights @ y])
        return weights @ y if y.ndim > 1 else np.bincount(y.astype(int), weights, self.outputs[0])

    def targets(self, k: Array, targets: Targets) -> Targets:
        """The rows as fit k sees them."""
        return targets

    def column(self, k: Array, values: Array) -> Array:
        """Fit k's part of something that has a column for each output."""
        return values[:, k, None] if self.has_separate_fits else values

    def join(self, columns: Float[Array, "d fits"]) -> Float[Array, "d K"]:
        """A column for each output, from a column for each fit."""
        return columns

    def joint_logits(self, z: Float[Array, "n K"]) -> Float[Array, "n K"]:
        """The fits' logits, as `responses` takes them."""
        return z

    def mean(self, z: Float[Array, "n K"]) -> Float[Array, "n K"]:
        """The expected responses, or the probabilities."""
        return self.responses.mean(self.joint_logits(z))

    def _offset(self, k: Array, offset: Array | None) -> Array | None:
        return None if offset is None else self.column(k, offset)


class Responses(Scheme):
    """A fit for each column of y, if it has columns."""

    takes_columns = True

    def targets(self, k: Array, targets: Targets) -> Targets:
        y, weights, offset = targets
        return Targets(y[:, k], weights, self._offset(k, offset)) if self.outputs else targets


class Softmax(Scheme):
    """One fit, with a logit for each class."""

    is_multiclass = is_relative = True

    def sized(self, outputs: tuple[int, ...]) -> Self:
        return replace(self, family=Categorical(outputs[0]), outputs=outputs)

    @property
    def has_separate_fits(self) -> bool:
        return False


class OneVsRest(Scheme):
    """A binary fit of each class against all the others."""

    is_multiclass = True

    def targets(self, k: Array, targets: Targets) -> Targets:
        y, weights, offset = targets
        is_valid, own = self.responses.accepts(y), self.share(y, k)
        # Probabilities may sum to a little over 1.
        own = own if y.ndim == 1 else xp.where(own > 1, 1, own)
        # A stray label becomes NaN, and keeps its weight, so that the binary fit refuses it.
        stray = xp.nan if weights is None else xp.where(weights == 0, xp.zeros((), y), xp.nan)
        return Targets(xp.where(is_valid, own, stray), weights, self._offset(k, offset))

    def joint_logits(self, z: Float[Array, "n K"]) -> Float[Array, "n K"]:
        return plain_log_sigmoid(z)


class Baseline(OneVsRest):
    """A binary fit of each class against class 0, on those two classes' rows."""

    is_relative = has_own_rows = True

    @property
    def fit_numbers(self) -> np.ndarray:
        return super().fit_numbers[1:]

    def targets(self, k: Array, targets: Targets) -> Targets:
        own, weights, offset = super().targets(k, targets)
        is_valid = self.responses.accepts(targets.y)
        pair = xp.where(is_valid, own + self.share(targets.y, 0), 1)
        y = xp.where(is_valid, xp.where(is_valid, own, 0) / xp.where(pair > 0, pair, 1), own)
        return Targets(y, pair if weights is None else weights * pair, offset)

    def column(self, k: Array, values: Array) -> Array:
        return values[:, k, None] - values[:, :1]

    def join(self, columns: Float[Array, "d fits"]) -> Float[Array, "d K"]:
        return xp.prepend(0, columns, axis=1)

    def joint_logits(self, z: Float[Array, "n K"]) -> Float[Array, "n K"]:
        return z


class _Models(dict[Any, Scheme]):
    def __missing__(self, family: object) -> Scheme:
        """A family with no name stands for itself."""
        if family in GROUPED:
            raise _unsupported(family)
        if not isinstance(family, Family):
            raise KeyError(family)
        return Responses(family) if family.num_classes else Scheme(family)


# A family needs only its line here, to be fitted, predicted, tested, tuned, resampled and streamed.
MODELS = _Models(
    linear=Responses(Gaussian()),
    logistic=Responses(Bernoulli()),
    probit=Responses(Probit()),
    cloglog=Responses(Cloglog()),
    poisson=Scheme(Poisson()),
    softmax=Softmax(Categorical(2)),
    one_vs_rest=OneVsRest(Bernoulli()),
    baseline=Baseline(Bernoulli()),
)


def _unsupported(model: object) -> InputError:
    return InputError(
        f"This does not support {model} models. fit_{model}, predict, predict_proba, infer, "
        "profile_likelihood, bootstrap and save do; for several penalties, use jax.vmap or a loop."
    )


def is_grouped(model: object) -> bool:
    return isinstance(model, str) and model in GROUPED


def read_model(model: object) -> ModelKey:
    if is_grouped(model):
        raise _unsupported(model)
    if isinstance(model, Binomial):
        return "logistic" if model.link == "logit" else model.link
    if isinstance(model, Poisson):
        return "poisson"
    if isinstance(model, Custom | Grouped) or (isinstance(model, str) and model in MODELS):
        return cast(ModelKey, model)
    raise InputError(
        f"model must be one of {tuple(MODELS)}, or a family such as jaxreg.families.Poisson(), "
        f"but is {model!r}."
    )


@lru_cache(64)
def scheme_for(model: ModelKey, outputs: tuple[int, ...]) -> Scheme:
    return MODELS[model].sized(outputs)
