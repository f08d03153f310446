"""What a family says of each row, given its logits and its response.

Logits have shape (n, K), where K is 1 except for softmax. The methods that run on every pass over
the data take them transposed: both libraries are fast along the last axis only. There is one
response for each row, except that softmax also takes a row of probabilities.
"""

from abc import ABC, abstractmethod
from typing import ClassVar, Self

from jaxtyping import Array, Bool, Float

from jaxreg.backend import xp

Logits = Float[Array, "n K"]
Transposed = Float[Array, "K n"]
PerRow = Float[Array, " n"]


class Family(ABC):
    """A convex loss of each row's logits. An instance must be hashable, as it is static."""

    # Whether the loss is quadratic, so that its Hessian is the same everywhere.
    has_constant_curvature: ClassVar[bool] = False
    # Whether a row's curvature changes by at most a factor of about e when its logit moves by 1.
    # If not, the solvers measure their steps by `curvature_change`.
    has_steady_curvature: ClassVar[bool] = True
    # Whether the loss is the user's, so that its convexity, sign and logits' scale are unknown.
    is_opaque: ClassVar[bool] = False
    # Whether y is in the logits' own units, so that both can be shifted and scaled together.
    has_identity_link: ClassVar[bool] = False
    # Whether the responses' variance is estimated from the residuals, which makes tests t and F.
    has_dispersion: ClassVar[bool] = False
    # Whether y counts events, so that the model's variance does not hold in other units.
    has_counts: ClassVar[bool] = False
    # Whether the loss can fall for ever, as `margins` describes.
    can_separate: ClassVar[bool] = True
    # Whether an offset of minus infinity rules a logit's class out of a row.
    can_mask: ClassVar[bool] = False
    # Whether there are `curvature_slopes`, which Firth's method needs.
    allows_firth: ClassVar[bool] = False
    # Whether an observation is several rows, whose logits its loss couples. See `Grouped`.
    is_grouped: ClassVar[bool] = False
    # Whether some logits are impossible, so that a step can meet a wall.
    has_bounds: ClassVar[bool] = False
    # Whether the loss is a negative log-likelihood, as classical errors assume.
    is_likelihood: bool = True

    @property
    def num_logits(self) -> int:
        return 1

    @property
    def num_free(self) -> int:
        """How many directions of a row's logits the parameters span."""
        return self.num_logits

    @property
    def group_size(self) -> int:
        """How many rows an observation has, or 0 if that varies."""
        return 1

    def count(self, length: int) -> int:
        """How many observations a call has, whose y is so long."""
        return length

    @property
    def num_classes(self) -> int | None:
        """How many labels y can be, or None if it is an amount."""
        return None

    @property
    def rule(self) -> str:
        """What `accepts` asks of y, as the end of an error message."""
        return "values must be finite."

    @abstractmethod
    def accepts(self, y: PerRow) -> Bool[Array, " n"]: ...

    def accepts_offset(self, offset: Logits, y: PerRow) -> Bool[Array, " n"]:
        return xp.isfinite(offset).all(1)

    @abstractmethod
    def mean(self, z: Logits) -> Logits:
        """The inverse link."""

    @abstractmethod
    def best_constant(self, y: PerRow, weights: PerRow) -> Float[Array, " K"]:
        """The logits that fit best with no features, for weights that sum to 1."""

    @abstractmethod
    def loss_and_gradient(self, z: Transposed, y: PerRow) -> tuple[PerRow, Transposed]: ...

    @abstractmethod
    def gradient_and_hessians(
        self, z: Transposed, y: PerRow
    ) -> tuple[Transposed, Float[Array, "entries n"]]:
        """The second is the upper triangle of each row's Hessian, in the free directions."""

    @abstractmethod
    def hessian_times(self, z: Transposed, y: PerRow, change: Transposed) -> Transposed: ...

    @abstractmethod
    def curvature(self, z: Logits, y: PerRow) -> Logits:
        """The diagonal of each row's Hessian."""

    def coupling(self, z: Logits) -> Logits:
        """With several logits, the vector c for which the Hessian off its diagonal is -c c'."""
        return xp.zeros(z.shape, z)

    def hessians(self, z: Logits, y: PerRow) -> Float[Array, "n K K"]:
        c = self.coupling(z)
        return with_diagonal(-c[:, :, None] * c[:, None], self.curvature(z, y))

    def row_losses(self, z: Transposed, y: PerRow) -> PerRow:
        return self.loss_and_gradient(z, y)[0]

    def gradient(self, z: Logits, y: PerRow) -> Logits:
        return self.loss_and_gradient(z.T, y)[1].T

    def margins(self, change: Logits, y: PerRow) -> Logits:
        """How far a change of the logits helps each row.

        Repeating the change for ever must lower a row's loss where all are positive, leave it as
        it is where they are zero, and in the end raise it where any is negative.
        """
        raise NotImplementedError

    def curvature_change(self, z: Logits, y: PerRow, change: Logits) -> Logits:
        """A bound on how far the logarithm of each row's curvature moves, as z changes so."""
        raise NotImplementedError

    def is_convex(self, y: PerRow, weights: PerRow | None) -> Bool[Array, ""]:
        """Whether a loss that `is_opaque` seems convex for the responses that have weight."""
        raise NotImplementedError

    def for_inference(self) -> "Family":
        """The same loss, whose curvature is the expected information, as in R's `glm`."""
        return self

    def saturated_log_likelihood(self, y: PerRow) -> PerRow:
        """Each row's log-likelihood is this less its loss, unless there is a dispersion."""
        return xp.zeros_like(y)

    def curvature_slopes(self, z: Logits) -> tuple[Logits, Logits]:
        """The first and second derivatives of the curvature."""
        raise NotImplementedError

    def expand(self, free: Array) -> Array:
        """From the free directions, on the last axis, to all the logits."""
        return free

    def contract(self, full: Array) -> Array:
        """The transpose of `expand`."""
        return full

    def in_directions(self, reduced: bool) -> Self:
        """The same loss, with or without the directions of the logits that leave it unchanged."""
        return self


class OneLogit(Family):
    """A family with one logit for each row. Its own methods are elementwise."""

    @abstractmethod
    def loss(self, z: Array, y: Array) -> Array: ...

    @abstractmethod
    def derivatives(self, z: Array, y: Array) -> tuple[Array, Array]:
        """The loss's first and second derivatives by the logit."""

    def loss_and_gradient(self, z: Transposed, y: PerRow) -> tuple[PerRow, Transposed]:
        return self.loss(z[0], y), self.derivatives(z[0], y)[0][None]

    def gradient_and_hessians(self, z: Transposed, y: PerRow) -> tuple[Transposed, Transposed]:
        gradient, curvature = self.derivatives(z[0], y)
        return gradient[None], curvature[None]

    def hessian_times(self, z: Transposed, y: PerRow, change: Transposed) -> Transposed:
        return (self.derivatives(z[0], y)[1] * change[0])[None]

    def row_losses(self, z: Transposed, y: PerRow) -> PerRow:
        return self.loss(z[0], y)

    def gradient(self, z: Logits, y: PerRow) -> Logits:
        return self.derivatives(z[:, 0], y)[0][:, None]

    def curvature(self, z: Logits, y: PerRow) -> Logits:
        return self.derivatives(z[:, 0], y)[1][:, None]


def with_diagonal(matrices: Array, diagonals: Array) -> Array:
    on_diagonal = xp.broadcast_to(xp.eye(diagonals.shape[-1], matrices, bool), matrices.shape)
    return xp.where(on_diagonal, diagonals[..., None], matrices)
