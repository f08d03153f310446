"""The report's numbers and its four renderings."""

import math
import re

import numpy as np
import pytest
import statsmodels.formula.api as smf
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt
from wcwidth import wcswidth

from jaxreg import CollinearityWarning, formula
from jaxreg.formula.report import number, p_value

AWKWARD = r"<b>a|b</b> & $x_1$ 5% #{c} \end *d* [e](f) `g` ~h~"


@pytest.fixture
def awkward(survey):
    survey["mode"] = survey["mode"].replace("car", f"z{AWKWARD}")
    survey["region"] = survey.region.replace("west", f"z{AWKWARD}\n")
    return formula.logistic("mode ~ age + income + region", survey).summary()


def cells(html):
    rows = BeautifulSoup(html, "html.parser").find_all("tr")
    texts = ([cell.get_text().strip() for cell in row.find_all(["th", "td"])] for row in rows)
    return [[text for text in row if text] for row in texts if any(row)]


def test_text_shows_the_right_numbers(survey):
    text = "drives ~ age + income + region"
    r = smf.logit(text, survey).fit(disp=0)
    lines = [re.split(" {2,}", line) for line in str(formula.logistic(text, survey)).splitlines()]
    shown = {line[0]: line[1:] for line in lines}
    term = "region[T.west]"
    expected = [r.params[term], r.bse[term], r.tvalues[term], r.pvalues[term]]
    expected += [math.exp(x) for x in (r.params[term], *r.conf_int().loc[term])]
    assert [float(x) for x in shown[term]] == pytest.approx(expected, abs=0.005)
    assert shown["AIC"] == [f"{r.aic:.2f}"]
    assert shown["Likelihood-ratio chi-squared on 4 df"] == [f"{r.llr:.2f}"]
    assert shown["1"][:2] == [f"{count:.0f}" for count in r.pred_table()[1]]


def test_chinese_and_accents_line_up(survey):
    frame = survey.rename(columns={"age": "年龄", "income": "月 收入", "mode": "出行方式"})
    frame["region"] = frame.region.replace({"north": "北京", "west": "Orle\u0301ans"})
    frame["出行方式"] = frame["出行方式"].replace({"bus": "公交地铁", "car": "私家车"})
    blocks = str(formula.logistic("出行方式 ~ 年龄 + `月 收入` + region", frame)).split("\n\n")
    for block in (blocks[1], blocks[3]):
        rows = [row for row in block.splitlines()[3:] if not row.endswith(":")]
        assert (
            len({wcswidth(row[: row.index(".", 16)]) for row in rows if "T." not in row[16:]}) == 1
        )


def test_html_and_markdown_keep_labels_as_text(awkward):
    html = awkward.to_html()
    assert not BeautifulSoup(html, "html.parser").find("b")
    assert f"region[T.z{AWKWARD}\\n]" in [row[0] for row in cells(html)]
    markdown = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    assert cells(markdown.render(awkward.to_markdown())) == cells(html)


def test_latex_keeps_labels_as_text(awkward):
    latex = awkward.to_latex()
    assert (
        r"\textless{}b\textgreater{}a\textbar{}b\textless{}/b\textgreater{} \& \$x\_1\$ 5\% "
        r"\#\{c\} \textbackslash{}end {*}d{*} {[}e{]}(f)"
    ) in latex
    rows = [line for line in latex.splitlines() if line.startswith("region")]
    assert {len(re.findall(r"(?<!\\)&", row)) for row in rows} == {7}


def test_report_says_when_its_errors_mean_little(survey):
    text = "minutes ~ age + income + region"
    assert "fit is exact" not in str(formula.linear(text, survey))
    assert "fit is exact" in str(formula.linear(text, survey.assign(minutes=survey.age / 3)))
    assert "fewer than 20 clusters" in str(formula.linear(text, survey, clusters="household"))


def test_tiny_effects_stay_visible(survey):
    survey["income"] *= 10_000
    text = str(formula.logistic("drives ~ age + income + region", survey))
    row = next(line for line in text.splitlines() if line.startswith("income")).split()
    assert 1 < float(row[-2]) < float(row[-3]) < float(row[-1]) < 1.001


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ((1.23456, 0.5), "1.235"),
        ((0.000123456, 0.00004), "0.000123"),
        ((-0.00001, 0.5), "0.000"),
        ((1.23456e-9, 1e-11), "1.235e-09"),
        ((3.2e12, 1e12), "3.20e+12"),
        ((0.0, 0.0), "0.000"),
        ((math.nan, 1), "n/a"),
    ],
)
def test_rounding(arguments, text):
    assert number(*arguments) == text


@pytest.mark.parametrize(
    ("log_p", "text"),
    [
        (math.log(0.0321), "0.032"),
        (math.log(9.99e-5), "1.0e-04"),
        (-1000, "5.1e-435"),
        (0, "1.000"),
    ],
)
def test_p_values_print_below_the_smallest_float(log_p, text):
    assert p_value(log_p) == text


def marked(model):
    return [row[0] for row in model.summary().tables[0].rows if row[0].endswith("†")]


@pytest.mark.parametrize("terms", ["age + rent + region", "age + region + rent"])
def test_collinear_terms_are_named_and_their_estimates_marked(survey, terms):
    survey["rent"] = survey.region.map({"east": 3, "north": 3, "west": 7})
    tie = "The terms {!r}, {!r} are collinear".format(*terms.split(" + ")[1:])
    with pytest.warns(CollinearityWarning, match=tie):
        model = formula.linear(f"minutes ~ {terms}", survey)
    assert tie in " ".join(model.summary().notes)
    kept = "rent" if terms.endswith("region") else "region[T.west]"
    assert marked(model) == ["Intercept †", f"{kept} †"]
    assert r"Intercept \dag{}" in model.summary().to_latex()


def test_a_column_of_zeros_marks_no_other(survey):
    with pytest.warns(CollinearityWarning, match=r"'wave'\. Drop a term"):
        model = formula.linear("minutes ~ age + wave + region", survey.assign(wave=0))
    assert marked(model) == []


def test_a_baseline_fit_is_marked_for_its_own_dependence(survey):
    survey["gross"] = survey.income + np.where(survey["mode"] == "car", survey.precision - 1.2, 0)
    with pytest.warns(CollinearityWarning, match="The terms 'income', 'gross' are"):
        model = formula.logistic(
            "mode ~ age + income + gross + household", survey, scheme="baseline"
        )
    labels = [row[0] for row in model.summary().tables[0].rows]
    assert marked(model) == ["income †"]
    assert labels.index("income †") < labels.index("mode = car against bicycle")
