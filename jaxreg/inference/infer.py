"""Standard errors, tests and intervals for a fit's parameters."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxreg.backend.programs import holds_tracer
from jaxreg.distributions.functions import t_isf, two_sided_log_p
from jaxreg.errors import InputError
from jaxreg.inference.clusters import Clusters, read_clusters
from jaxreg.inference.information import Information, Sample
from jaxreg.inference.result import (
    UNCORRECTED,
    Covariance,
    Inference,
    has_error,
    norm,
    stacked,
    uncentred,
)
from jaxreg.inference.sample import read, require_room, run
from jaxreg.inference.sandwich import robust_root, small_sample_factor
from jaxreg.inference.saturation import bread_of, missed_variance
from jaxreg.labels import check_rows
from jaxreg.maths.losses import Params
from jaxreg.models.arrays import cast
from jaxreg.models.host import Values, namespace, on_host
from jaxreg.models.inputs import read_scalar
from jaxreg.models.program import Spec
from jaxreg.models.result import Fit
from jaxreg.models.values import require

_COLUMNS = ("se", "statistic", "p_value", "log_p_value", "conf_low", "conf_high")


class Spread(NamedTuple):
    """The fields of an `Inference` that need the data."""

    estimate: Params
    nobs: Float[Values, ""]
    rank: Float[Values, "..."]
    df_residual: Float[Values, "..."]
    df_test: Float[Values, ""]
    dispersion: Float[Values, "..."]
    num_clusters: Float[Values, ""]
    estimated: Bool[Values, "m q"]
    centre: Float[Values, " p"]
    root: Float[Values, "m q r"]
    bread: Float[Values, "2 m q s"] | None


class _Obstacles(NamedTuple):
    """Why a robust covariance may not exist."""

    saturated_row: Int[Array, ""]
    unlabelled_row: Int[Array, ""]
    fewest_clusters: Float[Array, ""]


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
    as contrasts with class 0. At most 4,096 parameters may share one covariance matrix. It
    works under ``jit``, ``vmap`` and forward-mode differentiation (``jvp``, ``jacfwd``).
    Reverse mode fails inside JAX, so in place of ``jax.grad`` use ``jax.jacfwd``.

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
    level = read_scalar("level", level)
    traced_labels = clusters if isinstance(clusters, jax.Array) else None
    check_rows(X=X, y=y, weights=weights, offset=offset, var_weights=var_weights, clusters=clusters)
    given = read(fit, X, y, weights, offset, var_weights, level, traced_labels)
    n, spec = len(given.sample.inputs.X), given.spec
    joint = check_options(spec, cov, clusters, level, joint)
    require_room(given, joint)
    ordered = None if clusters is None else read_clusters(clusters, n)

    spread, obstacles = run(_spread, given, ordered, cov=cov, joint=joint)
    if not given.traced and cov != "classical":
        _refuse(obstacles, n, cov)
    level = (
        level.astype(spec.dtype) if given.traced else cast("level", np.asarray(level), spec.dtype)
    )
    return replace(tabulate(spread, level), cov=cov, joint=joint, column_hashes=fit.column_hashes)


def check_options(spec: Spec, cov: Covariance, clusters: Any, level: Any, joint: bool) -> bool:
    """Refuse a bad option. Returns whether the covariance between outcomes will be known."""
    is_separate = spec.model != "softmax" and np.prod(spec.outputs) > 1 + (spec.model == "baseline")
    if not isinstance(cov, str) or cov not in get_args(Covariance):
        raise InputError(f"cov must be one of {get_args(Covariance)}, but is {cov!r}.")
    if (cov == "cluster") != (clusters is not None):
        raise InputError("cov='cluster' and clusters go together: pass both or neither.")
    if spec.firth and cov != "classical":
        raise InputError(f"A Firth fit has only the classical covariance, but cov is {cov!r}.")
    if not isinstance(joint, bool | np.bool_):
        raise InputError(f"joint must be True or False, and not traced, but is {joint!r}.")
    if joint and is_separate and cov == "classical":
        raise InputError(
            "joint=True needs a robust cov, such as 'HC0': separate fits have no common "
            "likelihood to give the covariance between them."
        )
    if not isinstance(level, jax.core.Tracer):
        level = np.asarray(level)
        require("level", level, 0 < level < 1, "it must lie between 0 and 1, as 0.95 does.")
    return bool(joint or not is_separate)


def _refuse(obstacles: _Obstacles, n: int, cov: Covariance) -> None:
    saturated, unlabelled, fewest = map(int, obstacles)
    if unlabelled < n:
        raise InputError(f"clusters[{unlabelled}] is missing. Label it, or give the row weight 0.")
    if cov == "cluster" and fewest < 2:
        raise InputError("The rows of a fit lie in one cluster, but at least 2 are needed.")
    if cov in ("HC2", "HC3") and saturated < n:
        raise InputError(
            f"Row {saturated} has a leverage of 1 or more, so {cov} is undefined: it alone "
            "determines a parameter, as the only row of a category does. Drop the row or merge "
            "the category, or use HC1, which gives the other parameters their errors."
        )


def _spread(
    sample: Sample,
    information: Information,
    applies: Bool[Array, ""],
    clusters: Clusters | None,
    spec: Spec,
    cov: Covariance,
    joint: bool,
) -> tuple[Spread, _Obstacles]:
    n, weights, dtype = sample.inputs.X.shape[0], sample.inputs.weights, spec.dtype
    counted = jnp.ones(n, bool) if weights is None else weights > 0
    saturated = unlabelled = jnp.int32(n)
    num_clusters = own_clusters = jnp.zeros((), dtype)
    if clusters is not None:
        num_clusters = own_clusters = clusters.number(counted, dtype)
        if spec.model == "baseline":
            own_clusters = jax.vmap(lambda w: clusters.number(w > 0, dtype))(information.shares)
        unlabelled = jnp.where(counted & ~clusters.labelled, jnp.arange(n), n).min()
        applies &= (unlabelled == n) & (own_clusters.min() > 1)

    root, variance, bread = information.root, information.variance, None
    if cov in UNCORRECTED:
        bread = bread_of(root, missed_variance(sample, information, spec, clusters), joint)
    if cov != "classical":
        root, saturated = robust_root(sample, information, spec, cov, clusters, joint)
        variance = small_sample_factor(information, spec, cov, own_clusters)
        applies &= saturated == n
    frequencies = 1 if sample.frequencies is None else sample.frequencies
    nobs = jnp.where(counted, frequencies, 0).astype(dtype).sum()
    information = information._replace(root=root)
    spread = summarise(sample.fit, information, variance, bread, nobs, applies, spec)
    if clusters is not None:
        df_test = num_clusters - 1 if spec.family.has_constant_curvature else spread.df_test
        spread = spread._replace(num_clusters=num_clusters, df_test=df_test)
    return spread, _Obstacles(saturated, unlabelled, own_clusters.min())


def summarise(
    fit: Fit,
    information: Information,
    variance: Float[Array, " g"],
    bread: Float[Array, "2 g d k s"] | None,
    nobs: Float[Array, ""],
    applies: Bool[Array, ""] | bool,
    spec: Spec,
) -> Spread:
    """The spread, without clusters, for a covariance of `variance` times the root's square."""
    p, dtype = len(fit.coef), spec.dtype
    scale = jnp.where(applies, jnp.sqrt(variance) * information.unit, jnp.nan)
    root = _by_outcome(information.root * scale[:, None, None, None], spec)
    estimated = jnp.pad(information.estimated, ((0, 0), (1 - spec.intercept, 0)))
    own = slice(None) if spec.model == "baseline" else 0
    dispersion, df_test = jnp.ones((), dtype), jnp.asarray(jnp.inf, dtype)
    if spec.family.has_constant_curvature:
        dispersion = information.variance * information.total_weight * information.unit**2
        dispersion = dispersion.reshape(spec.outputs)
        df_test = information.df_residual[0]
    return Spread(
        estimate=_contrasts(fit.params, spec),
        nobs=nobs,
        rank=estimated.sum(1, dtype=dtype)[own],
        df_residual=information.df_residual[own],
        df_test=df_test,
        dispersion=jnp.where(applies, dispersion, jnp.nan),
        num_clusters=jnp.zeros((), dtype),
        estimated=jnp.broadcast_to(estimated, (len(root), p + 1)),
        centre=jnp.zeros(p, dtype) if information.centre is None else information.centre[0],
        root=root,
        bread=None if bread is None else jnp.stack([_by_outcome(part, spec) for part in bread]),
    )


def _by_outcome(root: Float[Array, "g d k r"], spec: Spec) -> Float[Array, "m q r"]:
    root = jnp.pad(root, ((0, 0), (1 - spec.intercept, 0), (0, 0), (0, 0)))
    if spec.model != "softmax":
        return root[:, :, 0]
    classes = jnp.moveaxis(spec.family.expand(root[0].mT), 2, 0)
    return classes[1:] - classes[:1]


def _contrasts(params: Params, spec: Spec) -> Params:
    coef, intercept = (x.astype(spec.dtype) for x in params)
    if spec.model in ("softmax", "baseline"):
        return Params(coef[:, 1:] - coef[:, :1], intercept[1:] - intercept[:1])
    return Params(coef, intercept)


@lru_cache
def _critical_value(alpha: float, df: float) -> float:
    """Kept, as finding it takes longer than a small fit, and most calls ask for the same one."""
    return float(t_isf(alpha / 2, df))


def tabulate(spread: Spread, level: Values) -> Inference:
    parts = spread, level
    table = _table(*(parts if holds_tracer(parts) else jax.tree.map(np.asarray, parts)))
    split = _compiled_split if isinstance(spread.root, jax.Array) else _split
    return Inference(**split(table, level), **spread._asdict(), cov="classical", joint=True)


@on_host
def _table(spread: Spread, level: Values) -> Float[Values, "6 q ..."]:
    """The `_COLUMNS`, each with the intercept first."""
    xp, params, df = namespace(level), spread.estimate, spread.df_test
    known = has_error(spread.estimated, spread.centre, spread.bread)
    se = xp.where(known, norm(uncentred(spread.root, spread.centre)), xp.nan)
    estimate = stacked(params)
    log_p = two_sided_log_p(estimate / se, df)
    alpha = xp.where((level > 0) & (level < 1), 1 - level, xp.nan)
    if xp is np and alpha.ndim == df.ndim == 0:
        margin = se * _critical_value(float(alpha), float(df))
    else:
        margin = se * t_isf(alpha / 2, df)
    t, ends = estimate / se, (estimate - margin, estimate + margin)
    table = xp.asarray([se, t, xp.exp(log_p), log_p, *ends])
    return table.mT.reshape(len(table), -1, *params.intercept.shape)


def _split(table: Values, level: Values) -> dict[str, Any]:
    columns = (Params(column[1:], column[0]) for column in table)
    return dict(zip(_COLUMNS, columns, strict=True), level=level[()])


# One call hands all of the pieces over to JAX.
_compiled_split = jax.jit(_split)
