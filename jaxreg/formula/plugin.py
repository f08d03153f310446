"""What a table says of a model besides its numbers, and the attributes that maketables reads."""

import itertools
from typing import Any

import numpy as np
import pandas as pd

from jaxreg.formula import report
from jaxreg.formula.columns import as_categories
from jaxreg.formula.encoding import subject
from jaxreg.formula.fitted import Fitted

# maketables' names, and ours.
_COLUMNS = {"b": "estimate", "se": "std_error", "t": "statistic", "p": "p_value"}
_STATISTICS = {
    "N": "nobs",
    "ll": "loglik",
    "r2_within": "within_r2",
    "df_resid": "df_residual",
    "fvalue": "f",
    "f_pvalue": "f_p_value",
    "rmse": "residual_sd",
}


def response_name(model: Fitted) -> str:
    specification = model.specification
    if specification.failures:
        return " against ".join(map(str, specification.classes[::-1]))
    return subject(specification.response)


def absorbed_effects(model: Fitted) -> list[str]:
    return [":".join(columns) for columns in model.specification.effects]


def cluster_counts(model: Fitted) -> dict[str, str]:
    """The number of clusters in each column that the errors are clustered by."""
    specification, rows = model.specification, model.training
    names = list(filter(None, (specification.clusters, specification.second_clusters)))
    if model.inference is None:
        return {}
    if len(names) > 1 and rows is not None:
        return {name: f"{len(as_categories(rows.columns[name]).levels):,}" for name in names}
    # Of two counts, only the smaller is kept without the rows.
    fewest = f"{int(model.inference.num_clusters):,}" + " or more" * (len(names) > 1)
    return dict.fromkeys(names, fewest)


def kind_of_errors(model: Fitted) -> str:
    if model.inference is None:
        return "none"
    if model.specification.sampling_weights:
        return "survey"
    return "clustered" if model.inference.cov == "cluster" else model.inference.cov


class Tabulated(Fitted):
    """A model that the maketables package can put in its tables."""

    @property
    def __maketables_coef_table__(self) -> pd.DataFrame:
        columns, names = report.coefficient_columns(self), dict(_COLUMNS)
        if self.inference is not None:
            level = f"{100 * float(self.inference.level):.6g}"
            names |= {f"ci{level}l": "conf_low", f"ci{level}u": "conf_high"}
        terms = columns["term"]
        if "outcome" in columns:
            # A colon would be read as an interaction.
            terms = [f"{term} ({k})" for term, k in zip(terms, columns["outcome"], strict=True)]
        table = pd.DataFrame({theirs: columns[ours] for theirs, ours in names.items()}, terms)
        # An aliased coefficient's 0 is no estimate.
        aliased = itertools.compress(self.specification.encoding.names, self.fit.aliased)
        is_aliased = np.isin(columns["term"], list(aliased)) & (columns["estimate"] == 0)
        return table[~is_aliased].rename_axis("Coefficient")

    def __maketables_stat__(self, key: str) -> Any:
        if key == "se_type":
            clusters = "+".join(cluster_counts(self))
            return f"by: {clusters}" if clusters else kind_of_errors(self)
        if key == "n_clusters":
            return " and ".join(cluster_counts(self).values()) or None
        return self.figures.get(_STATISTICS.get(key, key))

    @property
    def __maketables_depvar__(self) -> str:
        return response_name(self)

    @property
    def __maketables_fixef_string__(self) -> str | None:
        return "+".join(absorbed_effects(self)) or None

    @property
    def __maketables_vcov_info__(self) -> dict[str, Any]:
        return {"vcov_type": kind_of_errors(self), "clustervar": list(cluster_counts(self)) or None}

    @property
    def __maketables_default_stat_keys__(self) -> list[str]:
        keys = ("N", "r2", "r2_within", "pseudo_r2")
        return [key for key in keys if self.__maketables_stat__(key) is not None]
