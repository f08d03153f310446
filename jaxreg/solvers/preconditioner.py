"""The Hessian, or a stand-in for it, held as a square root of its inverse."""

from typing import NamedTuple, Protocol

from jaxtyping import Array, Bool, Float

from jaxreg.backend import xp
from jaxreg.backend.xp import matmul


class Root(Protocol):
    """A matrix T for which `T.T @ H @ T` is near the identity."""

    def whiten(self, gradient: Float[Array, "d k"]) -> Float[Array, "d k"]:
        """T.T @ gradient."""

    def unwhiten(self, white: Float[Array, "d k"]) -> Float[Array, "d k"]:
        """T @ white."""


class Preconditioner(NamedTuple):
    """A `Root` that is a product of factors.

    With one logit, `features` is all of T. With several, `classes` rotates them and `scale`
    balances each pair of directions: a Kronecker approximation. `joint` makes it exact, either
    altogether or for the orthonormal combinations of features in `subspace`.

    A diagonal `features` can act on columns less their `mean`, which parts them from the intercept
    without centring X. The intercept's own entry is 0.
    """

    features: Float[Array, "d d"] | Float[Array, " d"]
    classes: Float[Array, "k k"] | None = None
    scale: Float[Array, "d k"] | None = None
    joint: Float[Array, "rk rk"] | None = None
    subspace: Float[Array, "d r"] | None = None
    mean: Float[Array, " d"] | None = None

    def whiten(self, gradient: Float[Array, "d k"]) -> Float[Array, "d k"]:
        if self.mean is not None:
            gradient = gradient - self.mean[:, None] * gradient[:1]
        white = _transposed_times(self.features, gradient)
        if self.classes is not None and self.scale is not None:
            white = matmul(white, self.classes) * self.scale
        return white if self.joint is None else self._correct(self.joint.T, white)

    def unwhiten(self, white: Float[Array, "d k"]) -> Float[Array, "d k"]:
        if self.joint is not None:
            white = self._correct(self.joint, white)
        if self.classes is not None and self.scale is not None:
            white = matmul(white * self.scale, self.classes.T)
        step = multiply(self.features, white)
        return step if self.mean is None else xp.set_at(step, 0, step[0] - matmul(self.mean, step))

    def as_matrix(self) -> "Preconditioner":
        """A diagonal preconditioner, with `features` written out as a matrix."""
        identity = xp.eye(len(self.features), self.features)
        features = Preconditioner(self.features, mean=self.mean).unwhiten(identity)
        return self._replace(features=features, mean=None)

    def ridge_shares(self, ridge: Float[Array, " d"]) -> Float[Array, " d"]:
        """For each row of a diagonal one, the least whitened curvature that the ridge gives."""
        shares = ridge * self.features**2
        return shares if self.scale is None else shares * self.scale.min(1) ** 2

    def _correct(self, joint: Array, white: Float[Array, "d k"]) -> Float[Array, "d k"]:
        part = white if self.subspace is None else matmul(self.subspace.T, white)
        corrected = matmul(joint, part.ravel()).reshape(part.shape)
        if self.subspace is None:
            return corrected
        return white + matmul(self.subspace, corrected - part)

    def newton_step(self, gradient: Float[Array, "d k"]) -> Float[Array, "d k"]:
        return -self.unwhiten(self.whiten(gradient))

    def deviations(self) -> Float[Array, " d"]:
        """For each row of theta, the root of the inverse Hessian's diagonal summed over logits."""
        if self.scale is None:
            return xp.sqrt((self.features.reshape(len(self.features), -1) ** 2).sum(1))
        if self.joint is None or self.subspace is not None:
            return xp.sqrt(multiply(self.features**2, self.scale**2).sum(1))
        root = self.joint.reshape(*self.scale.shape, -1) * self.scale[..., None]
        return xp.sqrt((matmul(self.features, root.reshape(len(root), -1)) ** 2).sum(1))


class Curvature(NamedTuple):
    """The objective's shape near a point. Rows count in proportion to their curvature."""

    preconditioner: Preconditioner
    trusted: Bool[Array, ""]
    # The sum of the rows' weighted curvatures.
    total: Float[Array, ""]
    mean: Float[Array, " d"]
    mean_square: Float[Array, " d"]
    deviations: Float[Array, " d"]

    @property
    def inflation(self) -> Float[Array, " d"]:
        """How many times each coefficient's variance exceeds that of an orthogonal column."""
        return self.deviations**2 * self.mean_square * self.total


def multiply(matrix: Array, values: Float[Array, "d k"]) -> Float[Array, "d k"]:
    """A matrix product, where a vector stands for a diagonal matrix."""
    return matrix[:, None] * values if matrix.ndim == 1 else matmul(matrix, values)


def _transposed_times(matrix: Array, values: Float[Array, "d k"]) -> Float[Array, "d k"]:
    """`multiply(matrix.T, values)`, without the copy that transposing the matrix would make."""
    return multiply(matrix, values) if matrix.ndim == 1 else matmul(values.T, matrix).T
