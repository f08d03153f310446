"""maketables reads our models, and summaries hide terms."""

import maketables
import pytest
import statsmodels.formula.api as smf

from jaxreg import CollinearityWarning, formula


def test_maketables_prints_our_model_as_it_does_statsmodels(survey):
    text = "minutes ~ age * gender + region"
    models = [formula.linear(text, survey), smf.ols(text, survey).fit()]
    keys = ["N", "r2", "adj_r2", "ll", "fvalue", "df_resid"]
    table = maketables.ETable(models, coef_fmt="b* (se) t p [ci95l, ci95u]", model_stats=keys).df
    assert len(table) == 6 + len(keys)
    assert table.iloc[:, 0].tolist() == table.iloc[:, 1].tolist()
    assert table.columns[0][0] == "minutes"


def test_maketables_shows_outcomes_and_clusters_and_no_aliased_zero(survey):
    with pytest.warns(CollinearityWarning):
        model = formula.logistic("mode ~ age + I(2 * age) + gender", survey, clusters="street")
    table = maketables.ETable([model], model_stats=["se_type", "n_clusters"]).df
    assert table.loc["stats"].iloc[:, 0].tolist() == ["by: street", "30"]
    labels = table.loc["coef"].index
    assert len(set(labels)) == 6
    assert all("bus" in label or "car" in label for label in labels)


def test_maketables_shows_absorbed_effects(survey):
    model = formula.linear("minutes ~ age | street + region", survey)
    table = maketables.ETable([model]).df.iloc[:, 0]
    assert table["fe"].to_dict() == {"region": "x", "street": "x"}
    assert table["stats"]["Within R²"] == f"{model.statistics()['within_r2']:.3f}"


def test_a_summary_hides_terms_of_every_outcome(survey):
    model = formula.logistic("mode ~ age + income + C(household)", survey)
    whole, short = model.summary(), model.summary(drop=["household", "Intercept"])
    wanted = [row for row in whole.tables[0].rows if not row[0].startswith(("C(", "Intercept"))]
    assert list(short.tables[0].rows) == wanted
    assert short.tables[1:] == whole.tables[1:]
    assert short.notes == ("Not shown: 'Intercept', 'C(household)'.", *whole.notes)
    assert model.summary(keep=iter(["age", "income"])) == short
