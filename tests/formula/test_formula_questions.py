"""Margins, contrasts and hypotheses, against predictions made by hand, statsmodels and SciPy."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from statsmodels.stats.multitest import multipletests
from ways import compilations

from jaxreg import CollinearityWarning, InputError, formula
from jaxreg.formula.multiplicity import largest_pair_sf

RIGHT, REGIONS = "age + region * gender", ["east", "north", "west"]
ENDS = ["conf_low", "conf_high"]
FIGURES = ["estimate", "std_error", "statistic", "p_value", *ENDS]


def softmax(z):
    return special.softmax(np.column_stack([0 * z[:, 0], z]), axis=1)


def against_the_rest(z):
    return special.expit(z) / special.expit(z).sum(axis=1, keepdims=True)


# The fitter, the response, its options, the inverse link and how much each row counts.
MODELS = {
    "linear": ("linear", "minutes", {"clusters": "street"}, lambda z: z, None),
    "precisions": ("linear", "minutes", {"var_weights": "precision"}, lambda z: z, None),
    "logit": ("logistic", "drives", {"freq_weights": "count"}, special.expit, "count"),
    "probit": ("logistic", "drives", {"link": "probit", "cov": "HC1"}, special.ndtr, None),
    "cloglog": ("logistic", "drives", {"link": "cloglog"}, lambda z: -np.expm1(-np.exp(z)), None),
    "firth": ("logistic", "drives", {"firth": True}, special.expit, None),
    "trials": ("logistic", "cbind(drives, count - drives)", {}, special.expit, "count"),
    "survey": ("logistic", "drives", {"sampling_weights": "precision"}, special.expit, "precision"),
    "poisson": ("poisson", "household", {"offset": "log(income)"}, np.exp, None),
    "softmax": ("logistic", "mode", {}, softmax, None),
    "baseline": ("logistic", "mode", {"scheme": "baseline"}, softmax, None),
    "one_vs_rest": ("logistic", "mode", {"scheme": "one_vs_rest"}, against_the_rest, None),
}


def design(frame):
    north, west, male = frame.region == "north", frame.region == "west", frame.gender == "male"
    return np.column_stack([frame.age**0, frame.age, north, west, male, north & male, west & male])


def delta(function, theta, covariance):
    steps = 1e-6 * np.eye(len(theta))
    slopes = np.array([function(theta + h) - function(theta - h) for h in steps]).T / 2e-6
    return function(theta), np.sqrt(np.diag(slopes @ covariance @ slopes.T))


@pytest.mark.parametrize("name", MODELS)
def test_every_model_against_numerical_derivatives(survey, name):
    fitter, response, options, inverse, weights = MODELS[name]
    model = getattr(formula, fitter)(f"{response} ~ {RIGHT}", survey, **options)
    theta, inference = model.coefficients().estimate.to_numpy(), model.joint_inference("a test")

    def averager(rows):
        X, offset = design(rows), np.log(rows[["income"]].to_numpy()) * ("offset" in options)
        w = rows[weights].to_numpy() if weights else np.ones(len(rows))
        return lambda theta: w @ inverse(X @ theta.reshape(-1, 7).T + offset) / w.sum()

    def means(theta):
        return np.array([cell(theta) for cell in cells]).T.reshape(-1, 3, 2)

    cells = [averager(g.assign(region=r)) for r in REGIONS for _, g in survey.groupby("gender")]
    with compilations() as compiled:
        table = model.margins("region", by="gender")
    assert compiled == []
    assert list(table)[-8:] == ["region", "gender", *FIGURES]
    assert table.region[:6].tolist() == np.repeat(REGIONS, 2).tolist()
    expected = delta(lambda t: means(t).ravel(), theta, inference.covariance)
    assert_allclose(table[FIGURES[:2]].T, expected, rtol=1e-6)

    kind, scale = ("odds_ratio", special.logit) if model.classes else ("ratio", np.log)
    for how, link, back in (("difference", np.asarray, np.asarray), (kind, scale, np.exp)):

        def changes(theta, link=link):
            linked = link(means(theta))
            return (linked[:, [1, 2, 2]] - linked[:, [0, 0, 1]]).ravel()

        table = model.contrasts("region", "gender", kind=how, level=0.9)
        estimate, se = delta(changes, theta, inference.covariance)
        assert_allclose(table.estimate, back(estimate), rtol=1e-6)
        assert_allclose(table.std_error, se * (table.estimate if back is np.exp else 1), rtol=1e-6)
        if name == "firth" or (how == "difference" and fitter != "linear"):
            continue
        t = stats.t(float(inference.df_test))
        assert_allclose(table.p_value, 2 * t.sf(abs(estimate / se)), rtol=1e-4)
        assert_allclose(table.conf_high, back(estimate + t.isf(0.05) * se), rtol=1e-5)
        if fitter != "linear":
            assert_allclose(model.contrasts("region", "gender").p_value, table.p_value)
    assert table.contrast[:6:2].tolist() == ["north vs east", "west vs east", "west vs north"]

    own = model.coefficients().iloc[-1]
    prefix = f"[{own.outcome}]" if "outcome" in own else ""
    assert_allclose(model.test(prefix + own.term)[FIGURES].iloc[0], own[FIGURES].astype(float))
    prefixes = [f"[{k}]" for k in model.specification.outcomes] if response == "mode" else [""]
    joint = model.test([f"{p}region[T.{r}]:gender[T.male]" for p in prefixes for r in REGIONS[1:]])
    columns = ["df", "statistic", "p_value"]
    assert_allclose(joint[columns].iloc[-1], model.term_tests()[columns].iloc[-1])


@pytest.mark.parametrize("name", ["linear", "logit", "poisson", "softmax"])
def test_with_everything_set_a_margin_is_a_prediction(survey, name):
    fitter, response, options, *_ = MODELS[name]
    model = getattr(formula, fitter)(f"{response} ~ age + income", survey, **options)
    row, columns = {"age": 90, "income": 7.5}, ["estimate", *ENDS]
    assert_allclose(model.margins(at=row)[columns], model.intervals(row)[columns])


@pytest.mark.parametrize("kind", ["difference", "ratio"])
def test_an_interval_spans_the_plausible_pairs_of_margins(survey, kind):
    model = formula.logistic("drives ~ income", survey[:30], cov="HC1")
    row = model.contrasts("income", at={"income": [1, 9]}, kind=kind).iloc[0]
    theta, root = model.coefficients().estimate, np.linalg.cholesky(model.inference.covariance)
    angles = np.linspace(0, 2 * np.pi, 20_000)
    edge = theta.to_numpy()[:, None] + stats.norm.isf(0.025) * root @ [
        np.cos(angles),
        np.sin(angles),
    ]
    a, b = special.expit([[1, 1], [1, 9]] @ edge)
    plausible = b - a if kind == "difference" else b / a
    assert_allclose(row[ENDS].astype(float), [plausible.min(), plausible.max()], rtol=1e-6)
    assert_allclose(row.p_value, model.coefficients().p_value[1])


def test_a_level_whose_few_rows_all_have_the_event():
    frame = {"y": [1, 0, 1], "g": [0, 0, 1], "n": [60, 50, 7]}
    model = formula.logistic("y ~ g", frame, freq_weights="n", firth=True)

    # With one factor, Firth's penalty adds half a row to each cell.
    def loss(z, events, rows):
        return (rows + 1) * np.logaddexp(0, z) - (events + 0.5) * z

    floor = loss(np.log(7.5 / 0.5), 7, 7)
    ratio = 2 * (loss(np.log(68 / 51), 67.5, 118) - loss(np.log(60.5 / 50.5), 60, 110) - floor)
    for table in model.contrasts("g"), model.contrasts("g", kind="ratio"), model.marginal_effects():
        assert_allclose(table.p_value, stats.chi2.sf(ratio, 1), rtol=1e-4)
    ends = [
        optimize.brentq(lambda z: 2 * (loss(z, 7, 7) - floor) - stats.chi2.isf(0.05, 1), *bracket)
        for bracket in ((-5, 2.7), (2.7, 20))
    ]
    assert_allclose(model.margins("g")[ENDS].iloc[1], special.expit(ends), rtol=1e-4)
    assert_allclose(model.contrasts("g", kind="odds_ratio")[ENDS], model.odds_ratios()[ENDS], 1e-4)
    flipped = model.contrasts("g", at={"g": [1, 0]})[ENDS[::-1]]
    assert_allclose(-flipped, model.contrasts("g")[ENDS], rtol=1e-4)
    level = 2 * stats.norm.cdf(ratio**0.5) - 1
    assert abs(model.contrasts("g", level=level).conf_low[0]) < 1e-4
    with pytest.warns(UserWarning, match="only Wald's"):
        model.without_data().contrasts("g", frame=frame)


def test_overdispersed_counts_are_not_compared_in_silence(survey):
    model = formula.poisson("I(20 * household) ~ region", survey)
    for ask in model.margins, model.contrasts, lambda name: model.marginal_effects(variables=name):
        with pytest.warns(formula.OverdispersionWarning, match="too small"):
            ask("region")
    with pytest.warns(formula.OverdispersionWarning, match="too small"):
        model.test("region[T.west] = 0")


def test_a_slope_is_no_surer_than_its_coefficient():
    x = np.linspace(-1, 1, 20)
    model = formula.logistic("y ~ x", {"x": x, "y": x > 0}, firth=True)
    effect, own = model.marginal_effects().iloc[0], model.coefficients().iloc[1]
    assert_allclose(effect.p_value, own.p_value, rtol=1e-4)
    ends = own[ENDS].to_numpy(float)
    p = special.expit(np.outer(x, ends))
    assert_allclose(effect.conf_low, min(np.mean(p * (1 - p), axis=0) * ends), rtol=1e-4)


def test_a_slope_of_ordered_classes_is_no_surer_than_its_coefficient():
    frame = {"x": np.linspace(-1, 1, 20), "y": np.array([0] * 9 + [1, 0] + [1] * 9)}
    binary = formula.logistic("y ~ x", frame).marginal_effects()
    assert_allclose(
        formula.ordinal("y ~ x", frame).marginal_effects()[FIGURES][1:], binary[FIGURES]
    )
    frame["y"][[13, *range(15, 20)]] = 2
    model = formula.ordinal("y ~ x", frame)
    assert_allclose(model.marginal_effects().p_value[[0, 2]], model.coefficients().p_value[2])
    table = formula.logistic("y ~ x", frame).marginal_effects()
    assert np.all((table.conf_high - table.conf_low)[[0, 2]] > 5 * table.std_error[[0, 2]])
    assert np.all((table.p_value < 0.05) == (table.conf_low * table.conf_high > 0))


@pytest.mark.parametrize(
    ("fitter", "response", "options"),
    [
        ("logistic", "drives", {}),
        ("poisson", "drives", {}),
        ("ordinal", "household", {}),
        *(("logistic", "region", {"scheme": s}) for s in ("softmax", "one_vs_rest", "baseline")),
    ],
)
def test_a_large_sample_gets_the_delta_methods_intervals(survey, fitter, response, options):
    text, frame = f"{response} ~ poly(age, 2) + income * gender", survey.assign(n=10**7)
    table = getattr(formula, fitter)(text, frame, freq_weights="n", **options).marginal_effects()
    for end, side in zip(ENDS, (-1, 1), strict=True):
        assert_allclose((table[end] - table.estimate) / table.std_error, side * 1.96, rtol=1e-3)


def test_values_and_groups(survey):
    model = formula.logistic("drives ~ poly(age, 2) + C(household) + gender", survey)
    assert model.margins("age").age.tolist() == np.sort(survey.age)[[74, 149, 224]].tolist()
    assert_allclose(model.margins().estimate, survey.drives.mean())
    table = model.margins("household", at={"age": [20, 30.5], "gender": "male"})
    assert table[["household", "age"]].values.tolist()[:3] == [[1, 20], [1, 30.5], [2, 20]]
    rows = survey.assign(household=1, age=30.5, gender="male")
    assert_allclose(table.estimate[1], model.predict_proba(rows)[1].mean())
    assert model.contrasts("age", at={"age": [20, 30]}).contrast.tolist() == ["30 vs 20"]
    effect = model.marginal_effects(variables="gender")
    assert_allclose(model.contrasts("gender")[FIGURES], effect[FIGURES])

    other = survey[:100].assign(estimate=survey.region.mask(survey.index < 5))
    with pytest.warns(formula.IncompleteRowsWarning, match="5 of 100"):
        table = model.without_data().margins(by="estimate", frame=other)
    assert table.estimate_.tolist() == REGIONS
    assert_allclose(table.estimate, model.predict_proba(other)[1].groupby(other.estimate).mean())


def test_polars_and_penalties(survey):
    frame = pl.from_pandas(survey.assign(old=survey.age > 40))
    model = formula.logistic("drives ~ income + old", frame, l2=0.1)
    table = model.contrasts("old", at={"income": [1, 1.5]}, kind="ratio", adjust="tukey")
    assert table["contrast", "income"].rows() == [("True vs False", 1), ("True vs False", 1.5)]
    p = model.predict_proba({"income": 1, "old": [False, True]})[1]
    assert_allclose(table["estimate"][0], p[1] / p[0])
    assert table["std_error"].null_count() == model.margins("old")["conf_low"].null_count() == 2
    with pytest.raises(InputError, match="penalised model has no tests"):
        model.test("income")


def test_adjustments(survey):
    model = formula.linear("minutes ~ region", survey)
    table = model.contrasts("region", adjust="tukey")
    expected = stats.tukey_hsd(*(rows.minutes for _, rows in survey.groupby("region")))
    assert_allclose(table.p_value, expected.pvalue[[1, 2, 2], [0, 0, 1]], rtol=1e-7)
    assert_allclose(table.conf_low, expected.confidence_interval().low[[1, 2, 2], [0, 0, 1]], 1e-7)

    model = formula.logistic(f"drives ~ {RIGHT}", survey)
    plain = model.contrasts("region", "gender")
    for method in ("holm", "bonferroni"):
        table = model.contrasts("region", "gender", adjust=method)
        assert_allclose(table.p_value, multipletests(plain.p_value, method=method)[1])
        assert_allclose(table[ENDS], model.contrasts("region", "gender", level=1 - 0.05 / 6)[ENDS])
    single = stats.studentized_range.sf(abs(plain.statistic) * 2**0.5, 3, np.inf)
    table = model.contrasts("region", "gender", adjust="tukey")
    assert_allclose(table.p_value, np.minimum(2 * single, 1))


@pytest.mark.parametrize("df", [1, 3, 40, 5000, np.inf])
def test_studentised_range(df):
    for t in (0, 0.5, 3, 12, 30):
        assert_allclose(largest_pair_sf(t, 2, df), 2 * stats.t.sf(t, df), rtol=1e-8)
    for t, means in ((1.5, 5), (3.5, 40)):
        expected = stats.studentized_range.sf(t * 2**0.5, means, df)
        assert_allclose(largest_pair_sf(t, means, df), expected, rtol=1e-7)


@pytest.mark.parametrize("empty", [("east", "female"), ("west", "male")])
@pytest.mark.parametrize("name", ["linear", "logit", "baseline"])
def test_an_empty_cell_gets_no_number(survey, name, empty):
    fitter, response, options, *_ = MODELS[name]
    frame = survey[(survey.region != empty[0]) | (survey.gender != empty[1])]
    with pytest.warns(CollinearityWarning):
        model = getattr(formula, fitter)(f"{response} ~ {RIGHT}", frame, **options)
    with pytest.warns(CollinearityWarning, match=f"'{empty[0]}, {empty[1]}'"):
        cells = model.margins("region", "gender")
    is_empty = (cells.region == empty[0]) & (cells.gender == empty[1])
    assert cells[FIGURES].isna().eq(is_empty, axis=0).all(axis=None)
    with pytest.warns(CollinearityWarning):
        pairs = model.contrasts("region", adjust="holm")
    assert pairs[FIGURES].isna().eq(pairs.contrast.str.contains(empty[0]), axis=0).all(axis=None)
    with pytest.warns(CollinearityWarning, match="1 of these 3"):
        curve = model.profile("region", at={"gender": empty[1]})
    assert curve.estimate.isna().eq(curve.value == empty[0]).all()
    with pytest.raises(InputError, match="cannot test"):
        model.test("[car]" * (response == "mode") + "region[T.west]:gender[T.male]")


def test_what_collinear_columns_leave_estimable(survey):
    frame = survey.assign(a=stats.zscore(survey.age), b=stats.zscore(survey.income))
    frame["c"] = frame.a + frame.b
    with pytest.warns(CollinearityWarning):
        model = formula.linear("minutes ~ a + b + c + region", frame)
    plain = formula.linear("minutes ~ a + b + region", frame)
    assert_allclose(model.margins("region")[FIGURES], plain.margins("region")[FIGURES])
    # No margin is determined at this c, but their differences are.
    table = model.contrasts("region", at={"c": 5})
    assert_allclose(table[FIGURES], plain.contrasts("region")[FIGURES])
    with pytest.warns(CollinearityWarning):
        assert model.contrasts("region", at={"c": 5}, kind="ratio").estimate.isna().all()
    assert_allclose(model.test("a + c = 1, a = b")[FIGURES], plain.test("a = 1, a = b")[FIGURES])
    for text in ("a", "c = 0", "a = c"):
        with pytest.raises(InputError, match="cannot test"):
            model.test(text)


def test_hypotheses_against_statsmodels(survey):
    text = "age + income + region"
    hypotheses = "2 * age - income / 4 = 0.5, region[T.north] = region[T.west] - 1, Intercept = 3"
    ours = formula.linear(f"minutes ~ {text}", survey, cov="HC3").test(hypotheses)
    theirs = smf.ols(f"minutes ~ {text}", survey).fit(cov_type="HC3", use_t=True)
    each, joint = theirs.t_test(hypotheses), theirs.f_test(hypotheses)
    assert_allclose(ours.estimate[:3], each.effect - [0.5, -1, 3])
    assert_allclose(ours.statistic, [*each.tvalue, joint.fvalue])
    assert_allclose(ours.p_value, [*each.pvalue, joint.pvalue])
    assert ours.hypothesis.iloc[[0, -1]].tolist() == ["2 * age - income / 4 = 0.5", "jointly (F)"]

    model = formula.logistic(f"drives ~ {text}", survey)
    theirs = smf.logit(f"drives ~ {text}", survey).fit(disp=False)
    joint = theirs.wald_test("age = income, income = 0", scalar=True)
    for same in ("age = income = 0", ["age", "-(income)"], "age == income; income; 2 * age = 0"):
        last = model.test(same).iloc[-1]
        assert_allclose([last.df, last.statistic, last.p_value], [2, joint.statistic, joint.pvalue])


def test_awkward_names(survey):
    names = {"income": "a-b", "age": "a", "precision": "b", "street": "2020", "count": "人 数"}
    frame = survey.rename(columns=names).replace({"west": "x = 1, (y]"})
    terms = "`a-b` + a + b + `2020` + log(`人 数`) + poly(household, 2) + region * I(a > 40)"
    model = formula.linear(f"minutes ~ {terms}", frame)
    own = model.coefficients().set_index("term").estimate
    assert_allclose(model.test([f"`{name}`" for name in own.index]).estimate[:-1], own)
    table = model.test("a-b = 2020, poly(household, 2)[1] = 1e-2 * log(`人 数`)")
    expected = own["poly(household, 2)[1]"] - own["log(`人 数`)"] / 100
    assert_allclose(table.estimate[:2], [own.a - own.b - 2020, expected])


def test_hypotheses_across_outcomes(survey):
    model = formula.logistic("mode ~ income", survey)
    other = formula.logistic("mode ~ income", survey, reference={"mode": "bus"}).coefficients()
    expected = other[(other.outcome == "car") & (other.term == "income")]
    assert_allclose(model.test("[car]income = [bus]`income`")[FIGURES], expected[FIGURES])
    with pytest.raises(InputError, match=r"outcome first, as in \[car\]income"):
        model.test("income")


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda m: m.test("incme = 0"), "Did you mean 'income'"),
        (lambda m: m.test("region = 0"), r"Did you mean 'region\[T"),
        (lambda m: m.test("print(1)"), "names no coefficient"),
        (lambda m: m.test("age * income"), "as a linear hypothesis"),
        (lambda m: m.test("1 / age"), "as a linear hypothesis"),
        (lambda m: m.test("age ** 2"), "as a linear hypothesis"),
        (lambda m: m.test("age income"), "as a linear hypothesis"),
        (lambda m: m.test("age ="), "as a linear hypothesis"),
        (lambda m: m.test(""), "as a linear hypothesis"),
        (lambda m: m.test("age >= 0"), "is an equation"),
        (lambda m: m.test("age / 0"), "divides by 0"),
        (lambda m: m.test("age = age"), "says nothing"),
        (lambda m: m.test("age = 0, 2 * age = 1"), "contradicts"),
        (lambda m: m.test(np.eye(5)), "as text"),
        (lambda m: m.test("age", level=95), "level must be"),
        (lambda m: m.margins("regoin"), "Did you mean 'region'"),
        (lambda m: m.margins({"age": [20]}), "Values go in at"),
        (lambda m: m.margins("region", by="gender"), "pass the frame"),
        (lambda m: m.margins("region", by="region"), "both be set"),
        (lambda m: m.margins(at={"region": "wset"}), "Did you mean 'west'"),
        (lambda m: m.margins(at={"age": ["old"]}), "finite numbers"),
        (lambda m: m.margins(at={"age": np.nan}), "finite numbers"),
        (lambda m: m.margins(at={"age": []}), "no values"),
        (lambda m: m.margins(at=["age"]), "at must map"),
        (lambda m: m.without_data().margins(), "no training rows"),
        (lambda m: m.contrasts(["age", "region"]), "one variable"),
        (lambda m: m.contrasts("age", at={"age": 1}), "two values"),
        (lambda m: m.contrasts("region", kind="odds_ratio"), "predicts no odds"),
        (lambda m: m.contrasts("region", kind="ratio", at={"age": -1e4}), "no ratio"),
        (lambda m: m.contrasts("region", adjust="Tukey"), "Did you mean 'tukey'"),
    ],
)
def test_refusals(survey, ask, message):
    with pytest.raises(InputError, match=message):
        ask(formula.linear("minutes ~ age + income + region", survey))


def test_frequencies_equal_repeated_rows(survey):
    weighted = formula.logistic(f"drives ~ {RIGHT}", survey, freq_weights="count")
    repeated = formula.logistic(
        f"drives ~ {RIGHT}", survey.loc[survey.index.repeat(survey["count"])]
    )
    pd.testing.assert_frame_equal(
        weighted.margins("age", "region"), repeated.margins("age", "region")
    )


def test_absorbed_effects_cancel_from_differences(survey):
    absorbed = formula.linear(f"minutes ~ {RIGHT} | street", survey, cov="classical")
    dummies = formula.linear(f"minutes ~ {RIGHT} + C(street)", survey)
    for ask in (
        lambda m: m.contrasts("region", "gender", adjust="tukey"),
        lambda m: m.test("age = 0.1, region[T.west] = region[T.north]"),
    ):
        pd.testing.assert_frame_equal(ask(absorbed), ask(dummies))
    for ask in (
        lambda m: m.margins("region"),
        lambda m: m.contrasts("region", kind="ratio"),
        lambda m: m.contrasts("street"),
    ):
        with pytest.raises(InputError, match="absorbed effects"):
            ask(absorbed)
    frame = survey.assign(side=survey.street % 2)
    with pytest.warns(CollinearityWarning):
        model = formula.linear("minutes ~ age + side | street", frame)
    with pytest.warns(CollinearityWarning):
        assert model.contrasts("side").estimate.isna().all()
    with pytest.raises(InputError, match="cannot test"):
        model.test("side")


def test_firth_hypotheses_equal_those_of_a_model_that_has_them_as_terms(survey):
    frame = survey.assign(a=survey.income, b=survey.precision, rare=survey.index < 4)[:40]
    frame.loc[frame.rare, "drives"] = 1
    model = formula.logistic("drives ~ a + b + rare", frame, firth=True, level=0.9)
    text = "drives ~ I(a + b) + b + rare + offset(0.5 * b)"
    other = formula.logistic(text, frame, firth=True, level=0.9)
    table = model.test("b - a = 0.5, rare")
    assert_allclose(table[FIGURES][:2], other.coefficients()[FIGURES][2:], rtol=1e-5)
    smaller = formula.logistic("drives ~ I(a + b) + offset(0.5 * b)", frame, firth=True)
    columns = ["statistic", "p_value"]
    assert_allclose(table[columns][2:], formula.compare(smaller, other)[columns][1:], rtol=1e-5)
