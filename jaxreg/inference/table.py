"""From a covariance to an `Inference`, with its tests and intervals."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxreg.backend import xp
from jaxreg.backend.programs import run_at_once
from jaxreg.distributions.functions import two_sided_critical_value, two_sided_log_p
from jaxreg.inference.call import Given, run
from jaxreg.inference.clusters import Clusters
from jaxreg.inference.grouped import cuts_as_intercepts
from jaxreg.inference.hessian import is_all
from jaxreg.inference.result import Covariance, Inference, has_error, norm, uncentred
from jaxreg.inference.spread import Obstacles, Spread, spread_of
from jaxreg.maths.losses import Params
from jaxreg.models.host import Values, on_host
from jaxreg.models.program import Spec


def summarise(
    given: Given, clusters: Clusters | None, level: Values, cov: Covariance, joint: bool
) -> tuple[Inference, Obstacles | None]:
    """The result, and in a concrete call what may stand in its way."""
    if not given.traced:
        spread, obstacles = run(spread_of, given, clusters, cov=cov, joint=joint)
        return tabulate(spread, level, given, cov, joint), obstacles
    extra = clusters, level.astype(given.spec.dtype)
    columns, level, spread = run(_traced_fields, given, extra, cov=cov, joint=joint)
    if not given.spec.family.has_dispersion or given.l2 is not None:
        spread = spread._replace(df_test=xp.stop_gradient(spread.df_test))  # It is infinite.
    return _assemble((columns, level, spread), given, cov, joint), None


def _traced_fields(*arguments: Any, cov: Covariance, joint: bool) -> tuple[Any, ...]:
    *measured, (clusters, level), spec = arguments
    spread, _ = spread_of(*measured, clusters, spec, cov, joint)  # type: ignore[call-arg]
    return *_split(_traced_table(spread, level), level, spec), spread


def tabulate(
    spread: Spread, level: Values, given: Given, cov: Covariance, joint: bool
) -> Inference:
    """Add the tests and intervals, which a concrete call finds in NumPy's float64."""
    spec, dtype = given.spec, given.spec.dtype
    if spec.at_once and dtype == np.float64:
        level = np.float64(level)
        fields = *_split(run_at_once(_table, spread, level), level, spec), spread
        fields = spec.returned(fields) if jax.enable_x64.value else fields
    else:
        level, wide = np.asarray(level, dtype), jax.tree.map(_widened, spread)
        table = np.asarray(run_at_once(_table, wide, np.float64(level)), dtype)
        if xp.is_jax(spread.root):
            # One program hands all of them over to JAX.
            fields = *spec.run(_split, table, level), spread
        else:
            fields = spec.returned((*_split(table, level, spec), spread))
    return _assemble(fields, given, cov, joint)


def restated(inference: Inference, factor: float, df: float) -> Inference:
    """A result of NumPy arrays, with its covariance times `factor` and `df` for its t tests."""
    changed: dict[str, Any] = {"root": inference.root * factor**0.5, "df_test": np.float64(df)}
    coef, intercept = inference.estimate
    # Of several cut points, the first stands as the intercept.
    cuts, flat = len(intercept) if intercept.ndim == coef.ndim else 0, np.append(intercept, coef)
    estimate: Any = Params(flat[1:], flat[0]) if cuts else inference.estimate  # type: ignore[arg-type]
    table = run_at_once(_table, replace(inference, **changed, estimate=estimate), inference.level)
    names = "se", "statistic", "p_value", "log_p_value", "conf_low", "conf_high"
    changed |= {name: Params(x[1:], x[0]) for name, x in zip(names, table, strict=True)}
    inference = replace(inference, **changed, estimate=estimate)
    return cuts_as_intercepts(inference, cuts) if cuts else inference


def _assemble(fields: tuple[Any, ...], given: Given, cov: Covariance, joint: bool) -> Inference:
    columns, level, (estimate, *others, bread) = fields
    labels = given.fit.column_hashes, given.spec.scheme.is_relative
    arguments: Any = estimate, *columns, level, *others, cov, joint, bread, *labels
    inference, cuts = Inference(*arguments), getattr(given.spec.model, "num_cuts", 0)
    return cuts_as_intercepts(inference, cuts) if cuts else inference


def _widened(x: Values) -> np.ndarray:
    return np.asarray(x, None if x.dtype == bool else np.float64)


def _table(spread: Spread | Inference, level: Values) -> list[Float[Values, "q ..."]]:
    """The columns of an `Inference`, from `se` to `conf_high`, each with the intercept first."""
    (coef, intercept), df = spread.estimate, spread.df_test
    estimate, root = xp.concatenate([intercept[None], coef]), uncentred(spread.root, spread.centre)
    known = has_error(spread.estimated, spread.centre, spread.bread)
    if not (is_whole := is_all(known)):
        # NaN goes in last, or it would spread backwards to the other entries' derivatives.
        root, known = xp.where(known[..., None], root, 1), known.T.reshape(estimate.shape)
        estimate = xp.where(known, estimate, 1)
    se = norm(root).T.reshape(estimate.shape)
    t, margin = estimate / se, se * two_sided_critical_value(level, df)
    log_p = two_sided_log_p(t, df)
    columns = [se, t, xp.exp(log_p), log_p, estimate - margin, estimate + margin]
    return columns if is_whole else [xp.where(known, column, xp.nan) for column in columns]


_traced_table = on_host(_table)


def _split(table: Values, level: Values, spec: Spec) -> tuple[list[Params], Values]:
    return [Params(column[1:], column[0]) for column in table], level[()]
