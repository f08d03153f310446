"""What each plot draws, read back from its axes."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats
from sklearn import metrics
from ways import compilations

import jaxreg
from jaxreg import InputError, formula, plot

LINEAR, BINARY, MULTI = (f"{y} ~ age + income + region" for y in ("minutes", "drives", "mode"))


@pytest.fixture
def ax():
    return Figure().subplots()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_odds_ratios_with_intervals(survey, ax):
    model = formula.logistic(MULTI, pl.from_pandas(survey))
    assert plot.coefficients(model, odds_ratios=True, ax=ax) is ax
    table = model.coefficients().filter(pl.col("outcome") == "car")[1:]
    assert_allclose(ax.lines[1].get_xdata(), np.exp(table["estimate"]))
    assert_allclose(
        np.array(ax.collections[1].get_segments())[..., 0],
        np.exp(table["conf_low", "conf_high"].to_numpy()),
    )
    assert [label.get_text() for label in ax.get_yticklabels()] == table["term"].to_list()
    assert (legend(ax), ax.get_xscale()) == (["bus", "car"], "log")
    assert ax.get_legend().get_window_extent().x0 >= ax.get_window_extent().x1


def test_plots_compile_nothing(survey, ax):
    frame = survey[:213]
    X, y = frame[["age", "income"]].to_numpy(), frame["drives"].to_numpy()
    with compilations() as compiled:
        model = formula.logistic(MULTI, frame)
        for draw in (plot.coefficients, plot.roc, plot.calibration, plot.confusion_matrix):
            draw(model, ax=ax)
        plot.prediction(model, "age", ax=ax)
        plot.residuals(formula.linear(LINEAR, frame), "qq", ax=ax)
        plot.decision_regions(model, "age", "income", ax=ax)
        for dtype in (np.float32, np.float64):
            fit = jaxreg.fit_logistic(X.astype(dtype), y)
            plot.decision_regions(fit, X, y, ax=ax)
            plot.calibration(y, jaxreg.predict_proba(fit, X.astype(dtype)), ax=ax)
            plot.roc(y, jaxreg.predict_proba(fit, X.astype(dtype)), ax=ax)
            options = {"length": 5, "folds": np.arange(len(y)) % 3}
            tuning = jaxreg.cross_validate(None, X.astype(dtype), y, "logistic", **options)
            plot.path(tuning, ax=Figure().subplots())
            plot.cross_validation(tuning, ax=Figure().subplots())
    assert compiled == []


def test_prediction_and_band(survey, ax):
    model = formula.logistic(BINARY, survey)
    plot.prediction(model, "income", at={"age": 30, "region": "west"}, ax=ax)
    x, y = ax.lines[0].get_data()
    expected = model.intervals({"income": x, "age": 30, "region": "west"})
    assert_allclose(y, expected.estimate)
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert_allclose([band.min(), band.max()], [expected.conf_low.min(), expected.conf_high.max()])


def test_prediction_for_a_factor(survey, ax):
    plot.prediction(formula.logistic(MULTI, survey), "region", ax=ax)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["east", "north", "west"]
    assert_allclose(sum(line.get_ydata() for line in ax.lines), 1)


def test_residuals(survey):
    survey.loc[0, "count"], survey.loc[1:, "count"], survey.loc[17, "minutes"] = 0, 1, 500
    model = formula.linear(LINEAR, survey, freq_weights="count")
    fitted, qq, leverage = (
        plot.residuals(model, kind, ax=Figure().subplots()) for kind in ("fitted", "qq", "leverage")
    )
    predicted = model.predict(survey[1:])
    assert_allclose(
        fitted.collections[0].get_offsets().T, [predicted, survey.minutes[1:] - predicted]
    )
    assert_allclose(
        qq.collections[0].get_offsets()[:, 0],
        stats.norm.ppf((np.arange(299) + 0.5) / 299),
        atol=1e-12,
    )
    assert leverage.texts[-1].get_text() == "17"


@pytest.mark.parametrize(("scheme", "points"), [("softmax", 300), ("one_vs_rest", 900)])
def test_multiclass_leverage(survey, ax, scheme, points):
    plot.residuals(formula.logistic(MULTI, survey, scheme=scheme), "leverage", ax=ax)
    assert len(ax.collections[0].get_offsets()) == points


def test_roc_of_held_out_rows(survey, ax):
    model, test = formula.logistic(MULTI, survey[:200]), survey[200:]
    plot.roc(model, test, ax=ax)
    area = metrics.roc_auc_score(test["mode"] == "car", model.predict_proba(test)["car"])
    assert_allclose(metrics.auc(*ax.lines[2].get_data()), area)
    assert legend(ax)[2] == f"car: AUC {area:.3f}"
    assert "in-sample" not in ax.get_xlabel()


def test_calibration_of_arrays(ax):
    plot.calibration([0, 1, 0, 1], [0.2, 0.2, 0.7, 0.7], weights=[3, 1, 2, 2], bins=2, ax=ax)
    assert_allclose(ax.lines[0].get_xydata(), [[0.2, 0.25], [0.7, 0.5]])


def test_confusion_matrix(survey, ax):
    model = formula.logistic(MULTI, survey)
    plot.confusion_matrix(model, ax=ax)
    counts = metrics.confusion_matrix(survey["mode"], model.predict(survey))
    shown = {text.get_position()[::-1]: int(text.get_text()) for text in ax.texts}
    assert shown == dict(np.ndenumerate(counts))
    assert "in-sample" in ax.get_xlabel()


def assert_regions_hold(ax, points, predicted):
    """Each point lies in its predicted class's region, but for a few on an edge."""
    regions = [c.get_paths()[0] for c in ax.collections if getattr(c, "filled", False)]
    inside = np.array([region.contains_points(points) for region in regions])
    assert np.mean(inside[predicted, np.arange(len(points))]) > 0.9
    assert inside.sum(axis=0).max() == 1


def test_decision_regions_of_a_formula(survey, ax):
    model = formula.logistic(BINARY, survey)
    plot.decision_regions(model, "age", "income", at={"region": "west"}, ax=ax)
    assert_regions_hold(
        ax, survey[["age", "income"]].to_numpy(), model.predict(survey.assign(region="west"))
    )


def test_decision_regions_of_a_fit(survey, ax):
    X = survey[["age", "income"]].to_numpy()
    fit = jaxreg.fit_logistic(X, survey.drives)
    plot.decision_regions(fit, X, survey.drives, ax=ax)
    assert_regions_hold(ax, X, jaxreg.predict(fit, X))


def test_labels_are_not_read_as_mathematics(survey):
    label = r"_$\oops$"
    survey["mode"] = survey["mode"].replace("car", label)
    survey = survey.rename(columns={"age": label})
    model = formula.logistic(f"mode ~ `{label}` + income + region", survey)
    for ax in (
        plot.coefficients(model),
        plot.confusion_matrix(model),
        plot.prediction(model, label),
    ):
        ax.figure.canvas.draw()
        plt.close(ax.figure)
    assert label in legend(ax)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: plot.roc(m), "needs a classifier"),
        (lambda m: plot.coefficients(m, odds_ratios=True), "no odds ratios"),
        (lambda m: plot.coefficients(m.fit), "needs a model from jaxreg.formula"),
        (lambda m: plot.prediction(m, "incme"), "Did you mean 'income'"),
        (lambda m: plot.residuals(m, "normal"), "kind must be"),
        (lambda m: plot.decision_regions(m, "age", "income"), "need a classifier"),
        (lambda m: plot.confusion_matrix([0, 1, 1], [0, 2, 1]), "not labels"),
    ],
)
def test_bad_call_is_explained(survey, call, message):
    with pytest.raises(InputError, match=message):
        call(formula.linear(LINEAR, survey))


def test_plots_say_what_was_held(survey):
    model = formula.logistic(BINARY, survey)
    curve = plot.prediction(model, "income", at={"region": "west"}, ax=Figure().subplots())
    assert curve.get_title("left") == f"held at age = {survey.age.mean():.2f}, region = west"
    regions = plot.decision_regions(model, "age", "income", ax=Figure().subplots())
    assert regions.get_title("left") == f"held at region = {survey.region.mode()[0]}"


def test_leverage_labels_are_those_of_the_influence_table(survey, ax):
    survey.loc[3, "income"] = np.nan
    with pytest.warns(formula.IncompleteRowsWarning):
        model = formula.linear(LINEAR, survey.rename(index=r"$\row{}$".format))
    plot.residuals(model, "leverage", ax=ax).figure.draw_without_rendering()
    largest = model.influence().cooks_distance.nlargest(3).index[::-1]
    assert [text.get_text() for text in ax.texts] == list(largest)


def test_binned_residuals_of_grouped_data_have_a_point_for_each_group(ax):
    yes = np.array([134, 177, 225, 275, 323, 466])
    table = {"dose": [*range(6)] * 2, "y": [1] * 6 + [0] * 6, "n": [*yes, *(500 - yes)]}
    model = formula.logistic("y ~ dose", table, freq_weights="n")
    fitted = model.predict_proba()[1][:6]
    assert_allclose(plot.residuals(model, ax=ax).lines[0].get_data(), [fitted, yes / 500 - fitted])


def test_coefficients_that_depend_on_a_dropped_column_are_marked(survey, ax):
    with pytest.warns(jaxreg.CollinearityWarning):
        model = formula.linear("minutes ~ age + I(2 * age) + region", survey)
    labels = [label.get_text() for label in plot.coefficients(model, ax=ax).get_yticklabels()]
    assert labels == ["age †", "I(2 * age)", "region[T.north]", "region[T.west]"]


def test_a_group_of_trials_is_drawn_in_each_class_that_it_has(survey, ax):
    model = formula.logistic("cbind(count - 1, 3 - count) ~ age + income", survey)
    plot.decision_regions(model, "age", "income", ax=ax)
    scattered = [c for c in ax.collections if not hasattr(c, "filled")]
    for dots, has_class in zip(scattered, (survey["count"] < 3, survey["count"] > 1), strict=True):
        assert_allclose(dots.get_offsets(), survey.loc[has_class, ["age", "income"]])


def test_a_survey_has_residuals_with_weighted_means(ax):
    frame = {"g": ["a", "a", "b", "b"], "y": [0, 4, 5, 10], "w": [3, 1, 4, 1]}
    plot.residuals(formula.linear("y ~ g", frame, sampling_weights="w"), ax=ax)
    assert_allclose(ax.collections[0].get_offsets(), [[1, -1], [1, 3], [6, -1], [6, 4]])
    assert_allclose(ax.lines[0].get_xydata(), [[1, 0], [6, 0]], atol=1e-12)


def test_axes_say_what_other_links_estimate():
    jars = {"dose": [1, 2, 3, 4], "dead": [2, 5, 10, 15], "alive": [18, 15, 10, 5]}
    probit = formula.logistic("cbind(dead, alive) ~ dose", jars, link="probit")
    counts = formula.poisson("dead ~ dose", jars)
    a, b, c = Figure().subplots(3)
    assert plot.prediction(probit, "dose", ax=a).get_ylabel() == "probability of dead"
    assert plot.coefficients(probit, ax=b).get_xlabel() == "probit of dead, 95% interval"
    assert plot.coefficients(counts, ax=c).get_xlabel() == "log rate ratio, 95% interval"
    with pytest.raises(InputError, match="kind must be"):
        plot.residuals(counts, "qq")
    with pytest.raises(InputError, match="Use rate_ratios"):
        plot.coefficients(counts, odds_ratios=True)


def test_coefficients_kept_and_dropped_as_rate_ratios(survey, ax):
    model = formula.poisson("household ~ age + income + region", survey)
    plot.coefficients(
        model, rate_ratios=True, keep=["region", "age"], drop="region[T.north]", ax=ax
    )
    assert [label.get_text() for label in ax.get_yticklabels()] == ["region[T.west]", "age"]
    assert_allclose(ax.lines[0].get_xdata(), np.exp(model.fit.coef[[3, 0]]))
    assert (ax.get_xlabel(), ax.get_xscale()) == ("rate ratio, 95% interval", "log")
    with pytest.raises(InputError, match="no coefficient"):
        plot.coefficients(model, keep="age", drop="age")


def test_prediction_by_a_factor_shows_rates_at_the_held_exposure(survey, ax):
    model = formula.poisson("household ~ age * gender + region + offset(log(income))", survey)
    plot.prediction(model, "age", "gender", at={"income": 2, "region": "west"}, ax=ax)
    assert legend(ax) == ["female", "male"]
    assert ax.get_title("left") == "held at region = west, income = 2"
    x, y = ax.lines[1].get_data()
    assert_allclose(y, model.predict({"age": x, "gender": "male", "income": 2, "region": "west"}))
    own = survey[(survey.gender == "male") & (survey.region == "west")]
    assert_allclose(ax.collections[-1].get_offsets().T, [own.age, 2 * own.household / own.income])


def test_prediction_shows_weighted_shares(survey, ax):
    model = formula.logistic(MULTI, survey, freq_weights="count")
    plot.prediction(model, "region", "age", at={"age": [20, 60]}, ax=ax)
    assert legend(ax) == ["bicycle", "bus", "car", "age = 20", "age = 60"]
    own = survey[survey.age > 40]
    shares = pd.crosstab(own.region, own["mode"], own["count"], aggfunc="sum", normalize="index")
    assert_allclose(ax.collections[-1].get_offsets()[:, 1], shares.car)
    bare = plot.prediction(model, "region", data=False, ax=Figure().subplots())
    assert len(bare.collections) == len(model.classes)
    with pytest.raises(InputError, match="too many"):
        plot.prediction(model, "region", "age", at={"age": range(20, 60)})


def test_margins(survey, ax):
    model = formula.logistic(BINARY, pl.from_pandas(survey))
    plot.margins(model, "income", "region", at={"age": 30}, ax=ax)
    x, y = ax.lines[2].get_data()
    west = survey[survey.region == "west"].assign(age=30, income=x[-1])
    assert_allclose([x[-1], y[-1]], [survey.income.max(), model.predict_proba(west)[1].mean()])
    assert (legend(ax), ax.get_title("left")) == (["east", "north", "west"], "held at age = 30")
    at = {"region": ["west", "east"], "age": [20, 60]}
    ax = plot.margins(model, "region", at=at, ax=Figure().subplots())
    assert [label.get_text() for label in ax.get_xticklabels()] == at["region"]
    expected = model.margins("region", at=at).filter(pl.col("age") == 60)["conf_low", "conf_high"]
    assert_allclose(np.array(ax.collections[1].get_segments())[..., 1], expected)
