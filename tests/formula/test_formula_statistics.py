"""The numbers, against statsmodels, scikit-learn, autodiff and identities."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from sklearn import metrics
from statsmodels.stats.outliers_influence import variance_inflation_factor

import jaxreg
from jaxreg import CollinearityWarning, InputError, formula

LINEAR, BINARY, MULTI = (f"{y} ~ age + income + region" for y in ("minutes", "drives", "mode"))
SCHEMES = ["softmax", "one_vs_rest", "baseline"]


def close(actual, expected, rtol=1e-6):
    assert_allclose(np.asarray(actual, float), np.asarray(expected, float), rtol=rtol, atol=1e-12)


def assert_same_table(model, result):
    expected = [result.params, result.bse, result.tvalues, result.pvalues, result.conf_int()]
    table = model.coefficients().set_index("term")
    close(table, pd.concat(expected, axis=1).loc[table.index], rtol=1e-5)


def pick(model, names):
    return [model.statistics()[name] for name in names.split()]


def design(frame):
    return np.column_stack(
        [frame.age, frame.income, frame.region == "north", frame.region == "west"]
    )


def test_linear_with_variance_weights_and_offset(survey):
    model = formula.linear(LINEAR, survey, var_weights="precision", offset="2 * household")
    shifted = survey.assign(minutes=survey.minutes - 2 * survey.household)
    r = smf.wls(LINEAR, shifted, weights=survey.precision).fit()
    assert_same_table(model, r)
    close(
        pick(model, "r2 adj_r2 f f_p_value loglik aic bic residual_sd"),
        [
            r.rsquared,
            r.rsquared_adj,
            r.fvalue,
            r.f_pvalue,
            r.llf,
            r.aic + 2,
            r.bic + np.log(300),
            r.scale**0.5,
        ],
    )
    expected = r.get_prediction().summary_frame(0.1)[:5]
    for kind, prefix in [("confidence", "mean"), ("prediction", "obs")]:
        got = model.intervals(survey[:5], kind=kind, level=0.9).sub(
            2 * survey.household[:5], axis=0
        )
        close(got, expected[["mean", f"{prefix}_ci_lower", f"{prefix}_ci_upper"]])


@pytest.mark.parametrize("cov", ["HC3", "cluster"])
def test_robust_errors_reach_the_table_and_the_f_test(survey, cov):
    clustered = cov == "cluster"
    keywords = {"groups": survey.street} if clustered else {}
    result = smf.ols(LINEAR, survey).fit(cov_type=cov, cov_kwds=keywords, use_t=True)
    survey["street"] = "street " + survey.street.astype(str)
    model = formula.linear(
        LINEAR, survey, **({"clusters": "street"} if clustered else {"cov": cov})
    )
    assert_same_table(model, result)
    close(pick(model, "f f_p_value"), [result.fvalue, result.f_pvalue])


def test_without_an_intercept_and_with_nothing_else(survey):
    text = "minutes ~ 0 + age + income + household + precision"
    model, result = formula.linear(text, survey), smf.ols(text, survey).fit()
    assert_same_table(model, result)
    close(pick(model, "r2 adj_r2 f"), [result.rsquared, result.rsquared_adj, result.fvalue])
    assert_same_table(formula.linear("minutes ~ 1", survey), smf.ols("minutes ~ 1", survey).fit())


def test_binary(survey):
    model, r = formula.logistic(BINARY, survey), smf.logit(BINARY, survey).fit(disp=0)
    assert_same_table(model, r)
    close(
        pick(model, "loglik null_deviance pseudo_r2 aic bic lr lr_p_value"),
        [r.llf, -2 * r.llnull, r.prsquared, r.aic, r.bic, r.llr, r.llr_pvalue],
    )
    ratios = model.odds_ratios().set_index("term")
    assert ratios.outcome.tolist() == model.marginal_effects().outcome.tolist() == [1] * 4
    close(ratios[["conf_low", "conf_high"]], np.exp(r.conf_int().loc[ratios.index]), 1e-5)
    glm = smf.glm(BINARY, survey, family=sm.families.Binomial()).fit(tol=1e-14)
    close(model.intervals(), glm.get_prediction().summary_frame().drop(columns="mean_se"), 1e-5)
    close(model.influence().cooks_distance, glm.get_influence().cooks_distance[0], 1e-5)


def test_offset_is_in_the_null_model_and_the_predictions(survey):
    model = formula.logistic(f"{BINARY} + offset(log(precision))", survey)
    options = {"family": sm.families.Binomial(), "offset": np.log(survey.precision)}
    result = smf.glm(BINARY, survey, **options).fit(tol=1e-14)
    assert_same_table(model, result)
    close(pick(model, "null_deviance"), [smf.glm("drives ~ 1", survey, **options).fit().deviance])
    close(model.predict_proba(survey)[1], result.fittedvalues)


def test_softmax_with_chosen_references(survey):
    model = formula.logistic(MULTI, survey, reference={"mode": "bus", "region": "west"})
    assert model.classes == ("bus", "bicycle", "car")
    X = np.c_[
        np.ones(300), survey.age, survey.income, survey.region == "east", survey.region == "north"
    ]
    r = sm.MNLogit([model.classes.index(m) for m in survey["mode"]], X).fit(disp=0)
    table = model.coefficients()
    assert table.outcome.tolist() == ["bicycle"] * 5 + ["car"] * 5
    close(table[["estimate", "std_error"]].T, [r.params.T.ravel(), r.bse.T.ravel()], 1e-5)
    close(pick(model, "loglik aic bic lr df_model"), [r.llf, r.aic, r.bic, r.llr, r.df_model])
    slopes = model.marginal_effects(variables=["age", "income"])
    margins = r.get_margeff()
    close(slopes.estimate, margins.margeff[:2].T.ravel(), 1e-5)
    close(slopes.std_error, margins.margeff_se[:2].T.ravel(), 1e-5)
    close(
        model.term_tests().statistic[2],
        r.wald_test(np.eye(10)[[3, 4, 8, 9]], scalar=True).statistic,
    )


@pytest.mark.parametrize("scheme", SCHEMES)
def test_schemes_and_class_offsets_predict_as_the_arrays_do(survey, scheme):
    model = formula.logistic(MULTI, survey, scheme=scheme, offset={"bicycle": "precision"})
    offset = np.outer(survey.precision, [1, 0, 0])
    close(model.predict_proba(survey), jaxreg.predict_proba(model.fit, design(survey), offset))
    assert ("aic" in model.statistics()) == (scheme == "softmax")


@pytest.mark.parametrize("scheme", SCHEMES[1:])
def test_separate_schemes_are_binary_fits(survey, scheme):
    table = formula.logistic(MULTI, survey, scheme=scheme).coefficients()
    rows = survey if scheme == "one_vs_rest" else survey[survey["mode"] != "bus"]
    binary = formula.logistic("I(mode == 'car') ~ age + income + region", rows).coefficients()
    close(table[table.outcome == "car"].iloc[:, 2:], binary.iloc[:, 1:], 1e-5)


@pytest.mark.parametrize(
    ("fit", "text"),
    [(formula.linear, LINEAR), (formula.logistic, BINARY), (formula.logistic, MULTI)],
)
def test_frequencies_are_repeated_rows_and_zero_deletes(survey, fit, text):
    survey.loc[:2, "count"] = 0
    survey.loc[0, "income"], survey.loc[1, "income"], survey.loc[2, "region"] = (
        np.nan,
        np.inf,
        "EAST",
    )
    weighted = fit(text, survey, freq_weights="count")
    repeated = fit(text, survey.loc[survey.index.repeat(survey["count"])])
    assert weighted.statistics() == pytest.approx(repeated.statistics(), rel=1e-6)
    assert weighted.evaluate().statistics() == pytest.approx(repeated.evaluate().statistics())
    for method in ("coefficients", "marginal_effects", "term_tests", "vif"):
        pd.testing.assert_frame_equal(getattr(weighted, method)(), getattr(repeated, method)())
    pd.testing.assert_frame_equal(weighted.profile("age"), repeated.profile("age"))


def test_penalised_model_has_estimates_and_no_errors(survey):
    model = formula.linear(LINEAR, survey, l2=0.5)
    X = design(survey) - design(survey).mean(axis=0)
    table = model.coefficients()
    close(table.estimate[1:], np.linalg.solve(X.T @ X + 150 * np.eye(4), X.T @ survey.minutes))
    assert table.iloc[:, 2:].isna().all(axis=None)
    assert model.marginal_effects().std_error.isna().all()
    assert not {"aic", "f", "adj_r2"} & set(model.statistics())
    assert "Penalty: l2 = 0.5. A penalty biases" in str(model)
    assert "Std. error" not in str(model)
    for method in (model.term_tests, model.intervals, model.influence):
        with pytest.raises(InputError, match="penalised"):
            method()


def test_held_out_evaluation(survey):
    train, test = survey[:200], survey[200:]
    model = formula.logistic(MULTI, train)
    evaluation, p, predicted = model.evaluate(test), model.predict_proba(test), model.predict(test)
    close(evaluation.confusion, metrics.confusion_matrix(test["mode"], predicted))
    scores = metrics.precision_recall_fscore_support(
        test["mode"], predicted, average=None, zero_division=np.nan
    )
    close(evaluation.by_class()[["precision", "recall", "f1"]].T, scores[:3])
    close(
        pick(evaluation, "nobs log_loss auc"),
        [
            100,
            metrics.log_loss(test["mode"], p),
            metrics.roc_auc_score(test["mode"], p, multi_class="ovr"),
        ],
    )
    assert "in-sample" in str(model)
    assert "in-sample" not in str(evaluation)

    model = formula.logistic(BINARY, train)
    cautious = model.predict_proba(test)[1] > 0.7
    close(model.predict(test, threshold=0.7), cautious)
    close(
        model.evaluate(test, threshold=0.7).confusion,
        metrics.confusion_matrix(test.drives, cautious),
    )

    model = formula.linear(LINEAR, train)
    close(pick(model.evaluate(test), "r2"), [metrics.r2_score(test.minutes, model.predict(test))])


def test_term_tests_are_type_two(survey):
    text = "minutes ~ age + income * gender"
    table = formula.linear(text, survey).term_tests().set_index("term")
    expected = sm.stats.anova_lm(smf.ols(text, survey).fit(), typ=2)
    close(table, expected.loc[table.index, ["df", "F", "PR(>F)"]])


@pytest.mark.parametrize("terms", ["district + region", "region + district", "age + born + region"])
def test_aliased_terms_are_tested_for_what_the_others_lack(survey, terms):
    survey["district"] = survey.region + np.where(survey.gender == "male", " A", " B")
    survey["born"] = 1e6 * (2020 - survey.age) + 5e6 * (survey.region == "west")
    with pytest.warns(CollinearityWarning):
        model = formula.linear(f"minutes ~ {terms}", survey)

    def rss_and_rank(names):
        X = np.c_[np.ones(300), pd.get_dummies(survey[names]).astype(float)]
        X /= np.linalg.norm(X, axis=0)
        coef, _, rank, _ = np.linalg.lstsq(X, survey.minutes, rcond=1e-10)
        return np.array([((survey.minutes - X @ coef) ** 2).sum(), rank])

    names = terms.split(" + ")
    rss, rank = full = rss_and_rank(names)
    for row in model.term_tests().itertuples():
        rise, lost = rss_and_rank([name for name in names if name != row.term]) - full
        assert row.df == -lost
        close(row.statistic, rise / -lost / (rss / (300 - rank)) if lost else np.nan)
    assert np.isinf(model.vif().vif).all()


def test_log_loss_of_a_confident_mistake_is_finite(survey):
    model, row = formula.logistic(BINARY, survey), survey[:1].assign(income=200, drives=0)
    logit = model.fit.intercept + design(row)[0] @ model.fit.coef
    assert logit > 40
    close(pick(model.evaluate(row), "log_loss"), [logit])


def test_sampling_weights_give_the_sandwich(survey):
    model = formula.logistic(BINARY, survey, sampling_weights="precision")
    X, w = sm.add_constant(design(survey)), survey.precision.to_numpy()
    p = sm.GLM(survey.drives, X, sm.families.Binomial(), var_weights=w).fit().mu
    scores = X * (w * (survey.drives.to_numpy() - p))[:, None]
    influence = scores @ np.linalg.inv(X.T * (w * p * (1 - p)) @ X)
    close(model.coefficients().std_error, np.sqrt(300 / 299 * (influence**2).sum(axis=0)))


def test_same_rows_compare_wherever_they_lie_in_the_frame(survey):
    survey.loc[3, "income"] = np.nan
    with pytest.warns(formula.IncompleteRowsWarning):
        large = formula.linear(LINEAR, survey)
    table = formula.compare(formula.linear("minutes ~ 1", survey.dropna()), large)
    close(table.statistic[1], large.statistics()["f"])


def test_comparison_of_nested_models(survey):
    small, large = "minutes ~ age + income + region", "minutes ~ poly(age, 2) + income + region"
    table = formula.compare(formula.linear(large, survey), formula.linear(small, survey))
    expected = sm.stats.anova_lm(
        smf.ols(small, survey).fit(), smf.ols(f"{small} + I(age**2)", survey).fit()
    )
    assert table.formula.tolist() == [small, large]
    close(table[["df", "statistic", "p_value"]][1:], expected[["df_diff", "F", "Pr(>F)"]][1:])
    table = formula.compare(
        formula.logistic("drives ~ 1", survey), formula.logistic(BINARY, survey)
    )
    result = smf.logit(BINARY, survey).fit(disp=0)
    close(table[["statistic", "p_value"]][1:], [[result.llr, result.llr_pvalue]])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda f: formula.linear("minutes ~ poly(age, 3) + region", f), "not nested"),
        (lambda f: formula.linear(LINEAR, f[1:]), "different rows"),
        (
            lambda f: formula.linear("precision ~ age + income + region", f),
            "differ in their response",
        ),
        (lambda f: formula.linear(LINEAR, f, l2=1.0), "penalised"),
        (lambda f: formula.linear(LINEAR, f, cov="HC3"), "robust"),
    ],
)
def test_invalid_comparison_is_refused(survey, other, message):
    with pytest.raises(InputError, match=message):
        formula.compare(formula.linear(LINEAR, survey), other(survey))


def test_variance_inflation_and_influence(survey):
    survey["income"] += survey.age / 5 + 3 * (survey.region == "west")
    model = formula.linear(LINEAR, survey.set_index(survey.index + 1000))
    X = design(survey)
    close(model.vif().vif[:2], [variance_inflation_factor(sm.add_constant(X), j) for j in (1, 2)])
    R, det = np.corrcoef(X.T), np.linalg.det
    close(model.vif().vif[2], det(R[:2, :2]) * det(R[2:, 2:]) / det(R))
    expected = smf.ols(LINEAR, survey).fit().get_influence()
    close(
        model.influence().loc[1000:].iloc[:, 1:].T,
        [
            expected.resid,
            expected.resid_studentized_internal,
            expected.hat_matrix_diag,
            expected.cooks_distance[0],
        ],
    )


def test_marginal_effect_does_not_depend_on_the_basis(survey):
    raw = formula.linear("minutes ~ income + I(income**2) + region", survey)
    gradient = np.array([0, 1, 2 * survey.income.mean(), 0, 0])
    se = np.sqrt(gradient @ raw.inference.covariance @ gradient)
    for terms in ("income + I(income**2)", "poly(income, 2)", "bs(income, df=2, degree=2)"):
        effect = formula.linear(f"minutes ~ {terms} + region", survey).marginal_effects().iloc[0]
        close(effect[["estimate", "std_error"]], [gradient @ raw.coefficients().estimate, se])


@pytest.mark.parametrize(
    "term",
    [
        "sqrt(income)",
        "abs(income - 3.001)",
        "maximum(income, 3.001)",
        "clip(income, 2.001, 4.001)",
        "I(1 / income)",
        "log1p(income)",
        "log10(income)",
        "tanh(income)",
        "arcsinh(income)",
        "I((income - 3)**3)",
        "power(2, -income)",
    ],
)
def test_slope_through_each_function(survey, term):
    model = formula.linear(f"minutes ~ {term} + age + region", survey)
    up, down = (model.predict(survey.assign(income=survey.income + h)) for h in (1e-5, -1e-5))
    close(model.marginal_effects().estimate[0], (up - down).mean() / 2e-5)


@pytest.mark.parametrize("scheme", [None, *SCHEMES])
def test_effects_and_bands_against_autodiff(survey, scheme, x64):
    terms = "log(income) * gender + age"
    if scheme:
        model = formula.logistic(f"mode ~ {terms}", survey, scheme=scheme)
    else:
        model = formula.logistic(f"drives ~ {terms}", survey)
    income, male, age = (
        survey.income.to_numpy(),
        (survey.gender == "male").to_numpy(float),
        survey.age.to_numpy(float),
    )

    def probability(theta, income, male):
        z = (
            jnp.c_[jnp.ones(300), jnp.log(income), male, age, jnp.log(income) * male]
            @ theta.reshape(-1, 5).T
        )
        scores = jax.nn.log_sigmoid(z) if scheme == "one_vs_rest" else jnp.c_[jnp.zeros(300), z]
        return jax.nn.softmax(scores)[:, 0 if scheme else 1 :]

    def answers(theta):
        p, slope = jax.jvp(lambda x: probability(theta, x, male), (income,), (np.ones(300),))
        contrast = probability(theta, income, np.ones(300)) - probability(
            theta, income, np.zeros(300)
        )
        return jnp.c_[slope.mean(0), contrast.mean(0)].ravel(), jnp.log(p[0] / (1 - p[0]))

    theta, covariance = (
        model.coefficients().estimate.to_numpy(),
        model.joint_inference("").covariance,
    )
    (effects, log_odds), jacobians = jax.jit(lambda t: (answers(t), jax.jacfwd(answers)(t)))(theta)
    effect_se, log_odds_se = (np.sqrt(np.diag(J @ covariance @ J.T)) for J in jacobians)
    table = model.marginal_effects(variables=["income", "gender"])
    assert table.contrast.tolist()[:2] == ["slope", "male vs female"]
    close(table[["estimate", "std_error"]].T, [effects, effect_se])
    close(
        model.intervals(survey[:1]).conf_low, jax.nn.sigmoid(log_odds - 1.959963985 * log_odds_se)
    )


def test_interval_survives_a_probability_that_rounds_to_zero(survey):
    model = formula.logistic("drives ~ precision + income + region", survey)
    assert model.coefficients().p_value[1] > 0.05
    far = model.intervals({"precision": [-1e6, 1e6], "income": 3, "region": "east"})
    close(far[["conf_low", "conf_high"]], [[0, 1], [0, 1]])


def test_numeric_factor_and_boolean_give_contrasts(survey):
    survey["owner"] = survey.age > 40
    model = formula.linear(
        "minutes ~ income + owner + C(household)", survey, reference={"household": 2}
    )
    effects = model.marginal_effects()
    assert effects.contrast.tolist() == ["slope", "True vs False", "1 vs 2", "3 vs 2"]
    close(effects.iloc[:, 2:], model.coefficients().iloc[1:, 1:])


@pytest.mark.parametrize(
    ("term", "reason"), [("I(age > 40)", "jumps"), ("sqrt(age - 18)", "infinite")]
)
def test_effect_without_a_slope_is_left_missing(survey, term, reason):
    model = formula.linear(f"minutes ~ {term} + income + region", survey)
    with pytest.warns(UserWarning, match=f"'age'.*{reason}"):
        assert model.marginal_effects().estimate.isna().tolist() == [True, False, False, False]


def test_profile_holds_the_others_at_typical_values(survey):
    model = formula.linear(LINEAR, survey)
    held = {"age": [18, 65], "income": survey.income.mean(), "region": survey.region.mode()[0]}
    close(model.profile("age", points=2).iloc[:, 1:], model.intervals(pd.DataFrame(held)))
    held["region"] = "west"
    close(model.profile("age", points=2, at={"region": "west"}).estimate, model.predict(held))
    with pytest.raises(InputError, match="Did you mean 'region'"):
        model.profile("age", at={"regoin": "west"})


def test_a_level_of_one_row_has_no_robust_error_test_or_effect(survey):
    survey["region"] = survey.region.replace("east", "north").mask(survey.index == 7, "alone")
    model, r = (
        formula.linear(LINEAR, survey, cov="HC1"),
        smf.ols(LINEAR, survey).fit(cov_type="HC1"),
    )
    errors = [*r.bse[["age", "income"]], np.nan, np.nan]
    close(model.coefficients().std_error, [np.nan, *errors])
    close(model.marginal_effects().std_error, errors)
    close(model.term_tests().statistic, [*r.tvalues[["age", "income"]] ** 2, np.nan])
    assert np.flatnonzero(model.intervals().conf_low.isna()).tolist() == [7]
    assert np.isnan(model.statistics()["f_p_value"])
    note = "no robust error for 'Intercept', 'region[T.north]', 'region[T.west]': each rests on a"
    assert note in " ".join(model.summary().notes)


def test_fixed_effects_of_the_clusters_leave_the_slopes_their_errors(survey):
    text, groups = "minutes ~ age + income + region", pd.factorize(survey.region)[0]
    r = smf.ols(text, survey).fit(cov_type="cluster", cov_kwds={"groups": groups})
    model = formula.linear(text, survey, clusters="region")
    close(model.coefficients().std_error, [np.nan, *r.bse[["age", "income"]], np.nan, np.nan])
    assert "rests on a single cluster" in " ".join(model.summary().notes)
    assert "no robust error" not in str(formula.linear(text, survey, clusters="street"))


@pytest.mark.parametrize(
    "term", ["I(visits > 0)", "I(2 * (visits == 0))", "C(minimum(visits, 1))", "ceil(visits / 9)"]
)
def test_a_threshold_is_held_on_its_commoner_side(survey, term):
    survey["visits"] = np.where(survey.index % 6, 0, survey.household)
    text = f"minutes ~ {term} + age + region"
    model, held = formula.linear(text, survey), {"visits": 0, "region": survey.region.mode()[0]}
    close(model.profile("age", points=2).estimate, model.predict({"age": [18, 65], **held}))
    survey["count"] = np.where(survey.visits, 10, 1)
    assert (
        formula.linear(text, survey, freq_weights="count").typical({"age": [30]})["visits"][0] > 0
    )


def test_a_mean_on_the_commoner_side_of_a_threshold_is_kept(survey):
    model = formula.linear("minutes ~ age + I(age > 60) + region", survey)
    close(model.typical({"region": ["east"]})["age"], [survey.age.mean()])
    model = formula.linear("minutes ~ income + I((age < 35) | (age > 45)) + region", survey)
    outside = np.sort(survey.age[(survey.age < 35) | (survey.age > 45)])
    assert model.typical({"region": ["east"]})["age"] == [outside[(len(outside) - 1) // 2]]


def test_a_column_of_zeros_and_ones_is_treated_as_a_boolean(survey):
    survey["owner"] = survey.age > 50
    text = "drives ~ owner * income + household"
    boolean, numeric = (formula.logistic(text, f) for f in (survey, survey.astype({"owner": int})))
    effects = numeric.without_data().marginal_effects(survey)
    assert effects.contrast.tolist() == ["1 vs 0", "slope", "slope"]
    close(effects.iloc[:, 3:], boolean.marginal_effects().iloc[:, 3:])
    for variable in ("owner", "income"):
        close(numeric.profile(variable), boolean.profile(variable))
    # A count has a slope, even among rows where it happens to be 0 or 1.
    few = survey.assign(household=survey.household % 2)
    assert numeric.marginal_effects(few, variables="household").contrast[0] == "slope"
