"""Binary responses, and what their links other than the logit have in common."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import jax
from jaxtyping import Array, Bool

from jaxreg.backend import xp
from jaxreg.errors import InputError
from jaxreg.maths.families.bernoulli import Bernoulli
from jaxreg.maths.families.family import Family, Logits, OneLogit, PerRow, Transposed

LinkName = Literal["logit", "probit", "cloglog"]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Binomial:
    r"""Labels 0 and 1, or shares of them, where 1 has the probability :math:`F(z)`.

    Parameters
    ----------
    link
        ``"logit"`` for the sigmoid, as in :func:`~jaxreg.fit_logistic`; ``"probit"`` for the normal
        distribution function; or ``"cloglog"`` for :math:`1 - \exp(-e^z)`.

    Examples
    --------
    >>> import jaxreg
    >>> probit = jaxreg.families.Binomial(link="probit")
    >>> fit = jaxreg.fit_glm([[1.0], [2.0], [3.0], [4.0]], [0, 1, 0, 1], probit)
    >>> fit.model, jaxreg.predict_proba(fit, [[2.5]]).round(6).tolist()
    ('probit', [0.5])
    """

    link: LinkName = "logit"

    def __post_init__(self) -> None:
        if not isinstance(self.link, str) or self.link not in get_args(LinkName):
            raise InputError(f"link must be one of {get_args(LinkName)}, but is {self.link!r}.")


class Terms(NamedTuple):
    """A loss, and its first two derivatives by the logit."""

    loss: Array
    slope: Array
    curvature: Array


@dataclass(frozen=True)
class Link(OneLogit):
    """The loss is linear in y, between that of a 0 and that of a 1."""

    has_steady_curvature = False

    @abstractmethod
    def outcomes(self, z: Array) -> tuple[Terms, Terms]:
        """For y = 0 and for y = 1. All must be finite."""

    @abstractmethod
    def steepness(self, z: Array, y: Array, reach: Array) -> Array:
        """A bound on curvature / |slope|, and on the log-curvature's slope, within reach of z.

        By the first, the optimum is finite if a Newton step moves no logit by 1 / steepness.
        A y between 0 and 1 is a row of each class, and the bound must hold for both.
        """

    @property
    def num_classes(self) -> int:
        return 2

    @property
    def rule(self) -> str:
        return Bernoulli().rule

    def accepts(self, y: PerRow) -> Bool[Array, " n"]:
        return Bernoulli().accepts(y)

    def margins(self, change: Logits, y: PerRow) -> Logits:
        return Bernoulli().margins(change, y)

    def terms(self, z: Array, y: Array) -> Terms:
        return Terms(*((1 - y) * a + y * b for a, b in zip(*self.outcomes(z), strict=True)))

    def loss(self, z: Array, y: Array) -> Array:
        return self.terms(z, y).loss

    def derivatives(self, z: Array, y: Array) -> tuple[Array, Array]:
        return self.terms(z, y)[1:]

    def loss_and_gradient(self, z: Transposed, y: PerRow) -> tuple[PerRow, Transposed]:
        loss, slope, _ = self.terms(z[0], y)
        return loss, slope[None]

    def curvature_change(self, z: Logits, y: PerRow, change: Logits) -> Logits:
        counts = self.curvature(z, y) + self.curvature(z + change, y) > 0
        return xp.where(counts, abs(change) * self.steepness(z, y[:, None], abs(change)), 0)

    def for_inference(self) -> Family:
        return _Expected(self)


@dataclass(frozen=True)
class _Expected(OneLogit):
    """A link's loss and slope, with its curvature averaged over y."""

    link: Link

    @property
    def num_classes(self) -> int:
        return 2

    @property
    def rule(self) -> str:
        return self.link.rule

    def accepts(self, y: PerRow) -> Bool[Array, " n"]:
        return self.link.accepts(y)

    def mean(self, z: Logits) -> Logits:
        return self.link.mean(z)

    def best_constant(self, y: PerRow, weights: PerRow) -> Array:
        return self.link.best_constant(y, weights)

    def loss(self, z: Array, y: Array) -> Array:
        return self.link.loss(z, y)

    def derivatives(self, z: Array, y: Array) -> tuple[Array, Array]:
        zero, one = self.link.outcomes(z)
        return (1 - y) * zero.slope + y * one.slope, -zero.slope * one.slope
