"""Standard errors, tests and intervals for a fit's parameters."""

from typing import Any, get_args

import jax
import numpy as np
from jaxtyping import ArrayLike, Float

from jaxreg.backend import xp
from jaxreg.backend.programs import holds_tracer, run_at_once
from jaxreg.distributions.functions import two_sided_critical_value, two_sided_log_p
from jaxreg.errors import InputError
from jaxreg.inference.call import Given, read, require_room, run
from jaxreg.inference.clusters import read_clusters
from jaxreg.inference.hessian import is_all
from jaxreg.inference.result import Covariance, Inference, has_error, norm, uncentred
from jaxreg.inference.sandwich import NO_ROW
from jaxreg.inference.spread import Obstacles, Spread, spread_of
from jaxreg.labels import check_rows
from jaxreg.maths.losses import Params
from jaxreg.models.host import Values, on_host
from jaxreg.models.inputs import read_scalar
from jaxreg.models.program import Spec
from jaxreg.models.result import Fit
from jaxreg.models.values import require

_COVARIANCES = get_args(Covariance)


def infer(
    fit: Fit,
    X: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    cov: Covariance = "classical",
    *,
    var_weights: ArrayLike | None = None,
    clusters: Any = None,
    level: ArrayLike = 0.95,
    joint: bool = False,
) -> Inference:
    """Standard errors, tests and confidence intervals for an unpenalised fit.

    Linear models get t tests, and classifiers normal ones. Softmax and baseline fits are reported
    as contrasts with class 0. At most 4,096 parameters may share one covariance matrix.

    Like the fitters, it runs at once on NumPy arrays and is compiled for JAX's. It works under
    ``jit``, ``vmap`` and forward-mode differentiation (``jvp``, ``jacfwd``). Reverse mode fails
    inside JAX, so in place of ``jax.grad`` use ``jax.jacfwd``.

    Parameters
    ----------
    fit
        One fit. For a batch, use ``jax.vmap``.
    X, y, offset
        The data that were fitted.
    weights
        Frequencies: 3 equals three copies of the row, and 0 equals deleting it.
    cov
        ``"classical"`` trusts the model's variances. ``"HC0"`` to ``"HC3"`` allow any variances,
        and ``"cluster"`` also any dependence within clusters. A Firth fit takes only the first.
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
    given = read(fit, X, y, weights, offset, var_weights, level, traced_labels)
    joint = check_options(given.spec, cov, clusters, level, joint)
    require_room(given, joint)
    ordered = None if clusters is None else read_clusters(clusters, len(given.sample.X))

    spread, obstacles = run(spread_of, given, ordered, cov=cov, joint=joint)
    if not given.traced and cov != "classical":
        _refuse(obstacles, cov)
    return tabulate(spread, level, given, cov, joint)


def check_options(spec: Spec, cov: Covariance, clusters: Any, level: Any, joint: bool) -> bool:
    """Refuse a bad option. Returns whether the covariance between outcomes will be known."""
    is_separate = bool(spec.outputs) and len(spec.scheme.fit_numbers) > 1
    if not isinstance(cov, str) or cov not in _COVARIANCES:
        raise InputError(f"cov must be one of {_COVARIANCES}, but is {cov!r}.")
    if (cov == "cluster") != (clusters is not None):
        raise InputError("cov='cluster' and clusters go together: pass both or neither.")
    if spec.firth and cov != "classical":
        raise InputError(f"A Firth fit has only the classical covariance, but cov is {cov!r}.")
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
    if not (isinstance(level, jax.core.Tracer) or 0 < float(level) < 1):
        require("level", np.asarray(level), False, "it must lie between 0 and 1, as 0.95 does.")
    return bool(joint or not is_separate)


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


def tabulate(
    spread: Spread, level: Values, given: Given, cov: Covariance, joint: bool
) -> Inference:
    """Add the tests and intervals, which a concrete call finds in NumPy's float64."""
    spec, dtype = given.spec, given.spec.dtype
    if spec.at_once and dtype == np.float64:
        level = np.float64(level)
        fields = *_split(run_at_once(_table, spread, level), level, spec), spread
        fields = spec.returned(fields) if jax.enable_x64.value else fields
    elif given.traced or holds_tracer(spread.root):
        level = level.astype(dtype)
        fields = *_split(_traced_table(spread, level), level, spec), spread
    else:
        level, wide = np.asarray(level, dtype), jax.tree.map(_widened, spread)
        table = np.asarray(run_at_once(_table, wide, np.float64(level)), dtype)
        if xp.is_jax(spread.root):
            # One program hands all of them over to JAX.
            fields = *spec.run(_split, table, level), spread
        else:
            fields = spec.returned((*_split(table, level, spec), spread))
    columns, level, (estimate, *others, bread) = fields
    arguments: Any = estimate, *columns, level, *others, cov, joint, bread, given.fit.column_hashes
    return Inference(*arguments)


def _widened(x: Values) -> np.ndarray:
    return np.asarray(x, None if x.dtype == bool else np.float64)


def _table(spread: Spread, level: Values) -> list[Float[Values, "q ..."]]:
    """The columns of an `Inference`, from `se` to `conf_high`, each with the intercept first."""
    (coef, intercept), df = spread.estimate, spread.df_test
    estimate = xp.concatenate([intercept[None], coef])
    se = norm(uncentred(spread.root, spread.centre))
    if not is_all(known := has_error(spread.estimated, spread.centre, spread.bread)):
        se = xp.where(known, se, xp.nan)
    se = se.T.reshape(estimate.shape)
    t, margin = estimate / se, se * two_sided_critical_value(level, df)
    log_p = two_sided_log_p(t, df)
    return [se, t, xp.exp(log_p), log_p, estimate - margin, estimate + margin]


_traced_table = on_host(_table)


def _split(table: Values, level: Values, spec: Spec) -> tuple[list[Params], Values]:
    return [Params(column[1:], column[0]) for column in table], level[()]
