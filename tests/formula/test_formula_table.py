"""Models side by side, in the four renderings."""

import re

import numpy as np
import pytest
import statsmodels.formula.api as smf
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt

from jaxreg import CollinearityWarning, InputError, formula

SHORT, LONG = "minutes ~ age + income", "minutes ~ age * gender + region + C(household)"


@pytest.fixture
def models(survey):
    return [formula.linear(SHORT, survey), formula.linear(LONG, survey, clusters="street")]


def rows(report):
    """By label. The line under an estimate is 'label, below'."""
    found, last = {}, None
    for label, *cells in report.tables[0].rows:
        found[label or f"{last}, below"], last = cells, label
    return found


def test_cells_are_each_models_own(survey, models):
    clustered = {"cov_type": "cluster", "cov_kwds": {"groups": survey.street}, "use_t": True}
    theirs = [smf.ols(SHORT, survey).fit(), smf.ols(LONG, survey).fit(**clustered)]
    shown = rows(formula.table(models))
    for k, fit in enumerate(theirs):
        for term, estimate in fit.params.items():
            stars = "*" * sum(fit.pvalues[term] < p for p in (0.05, 0.01, 0.001))
            assert shown[term][k] == f"{estimate:.3f}{stars}"
            assert shown[f"{term}, below"][k] == f"({fit.bse[term]:.3f})"
    assert shown["income"][1] == shown["gender[T.male]"][0] == ""
    assert shown["R²"] == [f"{fit.rsquared:.3f}" for fit in theirs]
    assert shown["Standard errors"] == ["classical", "clustered"]
    assert shown["Clusters of street"] == ["", "30"]


def test_terms_are_kept_dropped_and_renamed(models):
    rename = {"age": "Age", "gender": "Sex", "region[T.west]": "West", "minutes": "Journey"}
    options = {"keep": ["region", "age:gender", "age"], "drop": "region[T.north]"}
    report = formula.table(dict(zip("AB", models, strict=True)), rename=rename, **options)
    labels = [row[0] for row in report.tables[0].rows if row[0]]
    assert labels[:5] == ["Response", "West", "Age \u00d7 Sex: male", "Age", "Standard errors"]
    assert rows(report)["Response"] == ["Journey"] * 2
    assert report.tables[0].header == ("", "A", "B")
    assert "B: Not shown: 'Intercept', 'gender', 'region[T.north]', 'C(household)'." in report.notes


def test_rows_for_absorbed_effects_and_two_kinds_of_cluster(survey, models):
    panel = formula.linear(f"{SHORT} | street + region", survey, clusters=["street", "age"])
    shown = rows(formula.table([models[0], panel, panel.without_data()], rename={"street": "road"}))
    assert shown["Effects of road"] == shown["Effects of region"] == ["no", "yes", "yes"]
    assert shown["Clusters of age"] == ["", str(survey.age.nunique()), "30 or more"]
    assert shown["Within R²"][:2] == ["", f"{panel.statistics()['within_r2']:.3f}"]
    assert shown["Intercept"][1] == ""


def test_one_label_joins_the_rows_of_two_models(survey):
    models = [formula.linear(f"minutes ~ {x}", survey) for x in ("income", "log(income)")]
    shown = rows(formula.table(models, rename={"income": "Pay", "log(income)": "Pay"}))
    assert all(shown["Pay"])


def test_ratios_and_a_column_for_each_outcome(survey):
    survey["code"] = survey["mode"].factorize(sort=True)[0]
    theirs = smf.mnlogit("code ~ income", survey).fit(disp=0)
    report = formula.table(formula.logistic("mode ~ income", survey), ratios=True, stars=())
    shown = rows(report)
    assert shown["Outcome"] == ["bus", "car"]
    assert shown["income"] == [f"{x:.3f}" for x in np.exp(theirs.params.loc["income"])]
    ends = np.exp(np.asarray(theirs.conf_int()))[1::2]
    assert shown["income, below"] == [f"[{low:.3f}, {high:.3f}]" for low, high in ends]
    assert "Intercept" not in shown
    assert report.notes == (
        "Estimates are odds ratios.",
        "Each outcome is modelled against bicycle.",
        "95% intervals are in brackets.",
    )


def test_a_models_caveats_reach_the_table(survey):
    survey["rent"] = 3 * survey.income
    with pytest.warns(CollinearityWarning):
        collinear = formula.linear("minutes ~ income + rent", survey, clusters="household")
    penalised = formula.logistic("drives ~ income", survey, l2=0.1).without_data()
    report = formula.table([collinear, penalised], statistics=["f", "f_p_value", "df_residual"])
    shown, notes = rows(report), " ".join(report.notes)
    assert shown["rent"] == ["aliased", ""]
    assert shown["income"][0].endswith("†")
    assert "*" not in shown["income"][1]
    assert shown["income, below"][1] == shown["p of F"][1] == ""
    assert shown["Model"] == ["Linear", "Logistic"]
    assert all(text in notes for text in ("(1): With fewer than 20", "(2): Penalty", "collinear"))


def test_the_users_text_stays_text(models):
    text = r"<b>a|b</b> & $x_1$ 5% #{c} \end *d* [e](f)"
    report = formula.table(models, names=[text, "B"], rename={"age": text}, title=text)
    markdown = MarkdownIt("commonmark").enable("table").render(report.to_markdown())
    wanted = [list(row) for row in (report.tables[0].header, *report.tables[0].rows)]
    for page in (BeautifulSoup(html, "html.parser") for html in (report.to_html(), markdown)):
        assert not page.find("b")
        cells = [[c.get_text().strip() for c in r.find_all(["th", "td"])] for r in page("tr")]
        assert cells == wanted
    latex = report.to_latex()
    assert not re.search(r"(?<!\\)[%#_]|<b>|\\end ", latex)
    lines = [line for line in latex.splitlines() if line.endswith(r" \\")]
    assert [len(re.findall(r"(?<!\\)&", line)) for line in lines] == [2] * len(wanted)


def test_decimal_points_line_up_under_stars(models):
    lines = str(formula.table(models[0], keep=["Intercept", "age"])).split("\n\n")[1].splitlines()
    assert len({line.index(".") for line in lines if "." in line}) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": "regoin"}, "Did you mean 'region'"),
        ({"rename": {"agee": "Age"}}, "Did you mean 'age'"),
        ({"rename": {"age": "income"}}, "several coefficients of one model"),
        ({"names": ["A", "A"]}, "2 different names"),
        ({"ratios": True}, "linear model has no odds ratios"),
        ({"statistics": ["r22"]}, "Did you mean 'r2'"),
        ({"stars": [5]}, "must be p-values"),
        ({"below": "t"}, "below is 't'"),
        ({"digits": -1}, "digits is -1"),
        ({"models": []}, "takes formula models"),
    ],
)
def test_refusals(models, options, message):
    with pytest.raises(InputError, match=message):
        formula.table(**{"models": models} | options)


def test_latex_spells_out_what_pdflatex_cannot_read():
    model = formula.linear("y ~ x", {"x": [1, 2, 3, 4], "y": [1, 3, 2, 5]})
    text = formula.table(model, rename={"x": "β₂ ≥ Ω"}).to_latex()
    assert r"\ensuremath{\beta}\ensuremath{{}_2} \ensuremath{\geq} \ensuremath{\Omega} &" in text
