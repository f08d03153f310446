"""The result of a fit."""

from dataclasses import dataclass, field
from typing import Literal

import jax
from jaxtyping import Array, Bool, Float, Int

from jaxreg.maths.losses import Params

Scheme = Literal["softmax", "one_vs_rest", "baseline"]
Model = Literal["linear", "logistic", Scheme]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fit:
    """A fitted model: a frozen pytree that holds none of the training data.

    Under ``vmap`` every array gains the batch's leading axes.

    Attributes
    ----------
    params
        The estimates. NaN in a traced fit that failed.
    status
        A :class:`Status` code.
    aliased
        For each column, whether it repeats earlier columns and was given a coefficient of 0.
        For baseline, whether it does so on the rows of at least one pair of classes.
    steps
        How many steps the solver tried.
    loss
        The objective at ``params``: the weighted mean loss plus the penalty. For several
        responses, one-vs-rest and baseline, the sum of the separate fits' objectives. Firth's
        method subtracts half the log-determinant of the information, over the total weight.
    penalised
        Whether the estimates were shrunk by a positive penalty.
    model
        ``"linear"``, ``"logistic"`` or the multiclass scheme.
    has_intercept
        Whether an intercept was fitted. If not, ``intercept`` is 0.
    firth
        Whether Firth's bias reduction was applied.

    Examples
    --------
    >>> import jaxreg
    >>> fit = jaxreg.fit_linear([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0])
    >>> fit.coef.round(6).tolist(), float(fit.intercept.round(6)), fit.model
    ([2.0], 1.0, 'linear')
    """

    params: Params
    status: Int[Array, "*batch"]
    aliased: Bool[Array, "*batch p"]
    steps: Int[Array, "*batch"]
    loss: Float[Array, "*batch"]
    penalised: Bool[Array, "*batch"]
    model: Model = field(metadata={"static": True})
    has_intercept: bool = field(metadata={"static": True})
    firth: bool = field(metadata={"static": True})

    @property
    def coef(self) -> Array:
        """Shape ``(p,)``, or ``(p, K)`` for K classes or responses."""
        return self.params.coef

    @property
    def intercept(self) -> Array:
        """Shape ``()``, or ``(K,)`` for K classes or responses."""
        return self.params.intercept
