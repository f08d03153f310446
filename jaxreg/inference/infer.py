"""Standard errors, tests and intervals for a fit's parameters."""

from typing import Any, get_args

import jax
import numpy as np
from jaxtyping import ArrayLike

from jaxreg.backend import xp
from jaxreg.errors import InputError
from jaxreg.inference.call import needing_copies, needing_proportions, read, require_room
from jaxreg.inference.clusters import read_clusters
from jaxreg.inference.result import Covariance, Inference
from jaxreg.inference.sandwich import NO_ROW
from jaxreg.inference.spread import Obstacles
from jaxreg.inference.table import summarise
from jaxreg.labels import check_rows
from jaxreg.models.inputs import read_scalar
from jaxreg.models.program import Spec
from jaxreg.models.result import Fit
from jaxreg.models.sparse import Matrix
from jaxreg.models.values import require

_COVARIANCES = get_args(Covariance)


def infer(
    fit: Fit,
    X: Matrix,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    cov: Covariance = "classical",
    *,
    var_weights: ArrayLike | None = None,
    clusters: Any = None,
    level: ArrayLike = 0.95,
    joint: bool = False,
    available: ArrayLike | None = None,
) -> Inference:
    """Standard errors, tests and confidence intervals for an unpenalised fit.

    Linear models get t tests, and the others normal ones. Softmax and baseline fits are reported
    as contrasts with class 0. At most 4,096 parameters may share one covariance matrix.

    Like the fitters, it runs at once on NumPy arrays and is compiled for JAX's. It works under
    ``jit``, ``vmap`` and ``grad``. A robust covariance has first derivatives only.

    Parameters
    ----------
    fit
        One fit. For a batch, use ``jax.vmap``.
    X, y, offset
        The data that were fitted. ``X`` may be sparse.
    weights
        Frequencies: 3 equals three copies of the row, and 0 equals deleting it.
    cov
        ``"classical"`` trusts the model's variances. ``"HC0"`` to ``"HC3"`` allow any variances,
        and ``"cluster"`` also any dependence within clusters. A Firth fit takes only the first.
        Probabilities in ``y`` need a sandwich, unless their weights make them whole counts.
        A row or cluster with a parameter to itself leaves no residual to judge it by. HC2 and HC3
        then refuse, and the others give NaN for the errors and tests that rest on it.
    var_weights
        Each row's precision relative to the others'. These add no observations. The fit must have
        been made with ``weights * var_weights``.
    clusters
        For ``cov="cluster"``, a label for each row: numbers, or in a concrete call any objects.
    level
        The coverage of the intervals.
    joint
        Whether to find the covariance between separate fits too: several responses, one-vs-rest or
        baseline. It needs a robust ``cov``.
    available
        For a conditional fit, as in :func:`fit_conditional`. Its weights and clusters have an entry
        for each choice. Neither it nor an ordinal fit takes HC2 or HC3.

    Raises
    ------
    InputError
        If the fit is penalised or failed, the data are plainly not those that were fitted, HC2 or
        HC3 meets a leverage of 1, or there is only one cluster. A trace gives NaN instead.

    Examples
    --------
    >>> import jaxreg
    >>> X, y = [[1.0], [2.0], [3.0], [4.0]], [1.0, 3.0, 2.0, 4.0]
    >>> inference = jaxreg.infer(jaxreg.fit_linear(X, y), X, y)
    >>> inference.se.coef.round(4).tolist(), inference.p_value.coef.round(4).tolist()
    ([0.4243], [0.2])
    """
    level = np.float64(level) if type(level) is float else read_scalar("level", level)
    traced_labels = clusters if xp.is_jax(clusters) else None
    if clusters is not None:
        per_row = {"weights": weights, "offset": offset, "var_weights": var_weights}
        check_rows(X=X, y=y, **per_row, clusters=clusters)
    given = read(
        fit,
        X,
        y,
        weights,
        offset,
        var_weights,
        level,
        traced_labels,
        takes_groups=True,
        available=available,
    )
    joint = check_options(given.spec, cov, clusters, level, joint)
    require_room(given, joint)
    if cov == "classical":
        given = needing_proportions(given)
    elif clusters is None and var_weights is None:
        given = needing_copies(given)
    n = given.spec.family.count(len(given.sample.X))
    ordered = None if clusters is None else read_clusters(clusters, n)

    inference, obstacles = summarise(given, ordered, level, cov, joint)
    if obstacles is not None and cov != "classical":
        _refuse(obstacles, cov)
    return inference


def check_options(spec: Spec, cov: Covariance, clusters: Any, level: Any, joint: bool) -> bool:
    """Refuse a bad option. Returns whether the covariance between outcomes will be known."""
    is_separate = bool(spec.outputs) and len(spec.scheme.fit_numbers) > 1
    if not isinstance(cov, str) or cov not in _COVARIANCES:
        raise InputError(f"cov must be one of {_COVARIANCES}, but is {cov!r}.")
    if (cov == "cluster") != (clusters is not None):
        raise InputError("cov='cluster' and clusters go together: pass both or neither.")
    if spec.firth and cov != "classical":
        raise InputError(f"A Firth fit has only the classical covariance, but cov is {cov!r}.")
    if spec.family.is_grouped and cov in ("HC2", "HC3"):
        raise InputError(f"Ordinal and conditional fits have no {cov}. Use HC0, HC1 or clusters.")
    if cov == "classical" and not spec.family.is_likelihood:
        raise InputError(
            "Classical errors need a negative log-likelihood. Use the sandwich, such as cov='HC0', "
            "or if the loss is one, say so: Custom(loss, is_likelihood=True)."
        )
    if not isinstance(joint, (bool, np.bool_)):
        raise InputError(f"joint must be True or False, and not traced, but is {joint!r}.")
    if joint and is_separate and cov == "classical":
        raise InputError(
            "joint=True needs a robust cov, such as 'HC0': separate fits have no common "
            "likelihood to give the covariance between them."
        )
    check_level(level)
    return bool(joint or not is_separate)


def check_level(level: Any) -> None:
    if not (isinstance(level, jax.core.Tracer) or 0 < float(level) < 1):
        require("level", np.asarray(level), False, "it must lie between 0 and 1, as 0.95 does.")


def _refuse(obstacles: Obstacles, cov: Covariance) -> None:
    saturated, unlabelled, fewest = map(int, obstacles)
    if unlabelled < NO_ROW:
        raise InputError(f"clusters[{unlabelled}] is missing. Label it, or give the row weight 0.")
    if cov == "cluster" and fewest < 2:
        raise InputError("The rows of a fit lie in one cluster, but at least 2 are needed.")
    if cov in ("HC2", "HC3") and saturated < NO_ROW:
        raise InputError(
            f"Row {saturated} has a leverage of 1 or more, so {cov} is undefined: it alone "
            "determines a parameter, as the only row of a category does. Drop the row or merge "
            "the category, or use HC1, which gives the other parameters their errors."
        )
