"""Absorbed effects and two-way clusters, against regressions with a column for each level."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from jaxreg import CollinearityWarning, InputError, ReplicateWarning, formula, plot
from jaxreg.solvers.absorption import Absorption
from jaxreg.solvers.redundancy import null_space, singletons

DUMMIES = "C(firm) + C(year)"


@pytest.fixture(scope="module")
def panel():
    rng = np.random.default_rng(0)
    firm, year = np.divmod(np.flatnonzero(rng.random(30 * 12) < 0.8), 12)
    x, z, noise = rng.normal(size=(3, len(firm)))
    x += rng.normal(size=30)[firm]
    columns = {"firm": firm, "year": 2000 + year, "x": x, "z": z, "region": firm // 5}
    columns |= {"y": x - z + np.sin(firm) + year / 5 + noise, "size": np.cos(firm)}
    columns |= {"w": rng.uniform(0.5, 3, len(x)), "n": rng.integers(1, 4, len(x))}
    return pd.DataFrame(columns | {"kind": rng.choice(["a", "b", "c"], len(x))})


def slopes(model, terms=("x", "z")):
    return model.coefficients().set_index("term").loc[list(terms)]


def meat(scores, *labels):
    totals = pd.DataFrame(scores).groupby([np.asarray(x) for x in labels]).sum().to_numpy()
    return totals.T @ totals


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cov": "HC0"},
        {"cov": "HC1", "var_weights": "w"},
        {"freq_weights": "n", "var_weights": "w", "offset": "log(w)"},
        {"clusters": "kind", "freq_weights": "n"},
    ],
)
def test_it_is_the_regression_on_indicators(panel, options):
    model = formula.linear("y ~ x + z | firm + year", panel, **options)
    whole = formula.linear(f"y ~ x + z + {DUMMIES}", panel, **options)
    pd.testing.assert_frame_equal(slopes(model), slopes(whole), rtol=1e-8, atol=0)
    for name in ("nobs", "r2", "adj_r2", "residual_sd", "df_residual", "loglik", "aic", "bic"):
        assert model.statistics()[name] == pytest.approx(whole.statistics()[name], rel=1e-10)
    alone = formula.linear(f"y ~ {DUMMIES}", panel, **options).statistics()["deviance"]
    assert model.statistics()["within_r2"] == pytest.approx(1 - whole.figures["deviance"] / alone)
    new = panel.assign(x=panel.z, year=panel.year.to_numpy()[::-1].astype(float))
    np.testing.assert_allclose(model.predict(new), whole.predict(new), atol=1e-10)
    assert model.evaluate().statistics() == pytest.approx(whole.evaluate().statistics())


def test_terms_are_coded_and_tested_as_beside_an_intercept(panel):
    model = formula.linear("y ~ 0 + x * kind | C(region)^year + firm", panel)
    cells = panel.assign(cell=panel.region * 10_000 + panel.year)
    with pytest.warns(CollinearityWarning):
        whole = formula.linear("y ~ x * kind + C(cell) + C(firm)", cells)
    wanted = whole.term_tests().set_index("term").loc[["x", "kind", "x:kind"]].reset_index()
    pd.testing.assert_frame_equal(model.term_tests(), wanted, rtol=1e-8, atol=0)
    np.testing.assert_allclose(model.predict(panel[::-1]), whole.predict(cells[::-1]), atol=1e-10)
    dotted = formula.linear("y ~ . | firm", panel[["y", "x", "firm"]])
    assert dotted.coefficients().term.tolist() == ["x"]


@pytest.mark.parametrize("options", [{}, {"clusters": "firm"}])
def test_effects_alone(panel, options):
    model = formula.linear("y ~ 1 | firm + year", panel, **options)
    wanted = smf.ols(f"y ~ {DUMMIES}", panel).fit()
    np.testing.assert_allclose(model.predict(panel), wanted.fittedvalues)
    assert model.statistics()["adj_r2"] == pytest.approx(wanted.rsquared_adj)
    assert not len(model.coefficients())


@pytest.mark.parametrize(
    ("clusters", "k"), [(["firm"], 14), (["region"], 14), (["year"], 32), (["firm", "year"], 3)]
)
def test_effects_that_lie_within_clusters_cost_no_freedom(panel, clusters, k):
    model = formula.linear("y ~ x + z | firm + year", panel, clusters=clusters)
    X = np.column_stack([smf.ols(f"{c} ~ {DUMMIES}", panel).fit().resid for c in "xz"])
    residual = smf.ols(f"y ~ x + z + {DUMMIES}", panel).fit().resid.to_numpy()
    scores, labels = X @ np.linalg.inv(X.T @ X) * residual[:, None], [panel[c] for c in clusters]
    wanted = sum(meat(scores, x) for x in labels) - (len(labels) - 1) * meat(scores, *labels)
    n, groups = len(panel), min(x.nunique() for x in labels)
    wanted *= groups / (groups - 1) * (n - 1) / (n - k)
    np.testing.assert_allclose(model.inference.covariance[1:, 1:], wanted, rtol=1e-9)
    assert model.inference.df_test == groups - 1


@pytest.mark.parametrize("options", [{"cov": "HC1"}, {"clusters": "firm"}])
def test_sampling_weights_have_robust_errors_in_any_unit(panel, options):
    wanted = formula.linear("y ~ x + z | firm + year", panel, var_weights="w", **options)
    options = {"clusters": options.get("clusters"), "sampling_weights": "w"}
    model = formula.linear("y ~ x + z | firm + year", panel.assign(w=panel.w * 1e6), **options)
    pd.testing.assert_frame_equal(slopes(model), slopes(wanted), rtol=1e-9, atol=0)
    assert "aic" not in model.statistics()


def test_a_penalty_spares_the_effects(panel):
    model = formula.linear("y ~ x + z | firm + year", panel, l2=0.5)
    y, *X = (smf.ols(f"{c} ~ {DUMMIES}", panel).fit().resid.to_numpy() for c in "yxz")
    X = np.column_stack(X)
    wanted = np.linalg.solve(X.T @ X + 0.5 * len(y) * np.eye(2), X.T @ y)
    np.testing.assert_allclose(model.fit.coef, wanted)
    np.testing.assert_allclose(panel.y - model.predict(), y - X @ wanted, atol=1e-10)


def test_absorbed_slopes_are_dropped_and_named(panel):
    frame = panel.assign(age=panel.year - 1e3 * panel["size"], big=panel.z + 1e7 * panel["size"])
    with pytest.warns(CollinearityWarning, match=r"absorbed.*'size', 'age', 'z'"):
        model = formula.linear("y ~ size + x + age + big + z | firm + year", frame)
    wanted = formula.linear("y ~ x + z | firm + year", frame)
    np.testing.assert_allclose(slopes(model, ["x", "big"]), slopes(wanted), rtol=1e-6)
    assert "'big', 'z' are collinear" in " ".join(model.summary().notes)
    np.testing.assert_allclose(model.predict(frame), wanted.predict(), atol=1e-6)
    with pytest.warns(UserWarning, match="change an aliased term"):
        assert model.predict(
            frame[:2].assign(age=frame.age[:2] + np.eye(2)[1])
        ).isna().tolist() == [
            0,
            1,
        ]
    with pytest.warns(CollinearityWarning):
        assert formula.linear("y ~ size | firm", frame).statistics()["within_r2"] == 0


@pytest.mark.parametrize("effects", ["firm + year", "firm + year + kind"])
def test_what_training_does_not_determine_is_not_predicted(panel, effects):
    apart = panel[(panel.firm < 15) == (panel.year < 2006)]
    model = formula.linear(f"y ~ x | {effects}", apart)
    with pytest.warns(UserWarning, match="does not link"):
        assert model.predict(panel).notna().equals((panel.firm < 15) == (panel.year < 2006))
    new = apart[:2].assign(firm=[0, 99])
    with pytest.warns(UserWarning, match="row 1.*a level of 'firm'"):
        assert model.predict(new).isna().tolist() == [False, True]
    with pytest.warns(UserWarning, match="a level"), pytest.raises(InputError, match="Leave out"):
        model.evaluate(new)


@pytest.mark.parametrize("options", [{}, {"cov": "HC1"}, {"clusters": "firm"}])
def test_singletons_change_no_error(panel, options):
    # The second of these rows is alone only once the first is set aside.
    more = panel[:3].assign(firm=[50, 50, 51], year=[1990, 2000, 2001])
    frame = pd.concat([panel, more])
    model, wanted = (
        formula.linear("y ~ x + z | firm + year", f, **options) for f in (frame, panel)
    )
    pd.testing.assert_frame_equal(slopes(model), slopes(wanted), rtol=1e-9, atol=0)
    np.testing.assert_allclose(model.predict(more), more.y)
    assert "Singletons: 3." in str(model)


@pytest.mark.parametrize("options", [{}, {"var_weights": "heavy"}])
@pytest.mark.parametrize(
    ("policy", "is_missing"),
    [
        ("(firm == 3) * post", True),
        ("(firm != 3) * post", True),
        ("(firm == 3) * post + 1", True),
        ("(firm > 1) * post", False),
    ],
)
def test_a_policy_that_rests_on_one_cluster_has_no_error(panel, policy, is_missing, options):
    frame = panel.assign(post=1 * (panel.year > 2005), heavy=1 + 500 * (panel.firm == 3))
    text = f"y ~ x + I({policy}) | firm + year"
    model = formula.linear(text, frame, clusters="firm", **options)
    assert model.coefficients().std_error.isna().tolist() == [False, is_missing]


def test_one_control_in_two_periods_has_no_robust_error():
    (unit, post), (x, y) = (
        np.divmod(np.arange(60), 2),
        np.random.default_rng(0).normal(size=(2, 60)),
    )
    frame = {"unit": unit, "post": post, "x": x, "y": y, "policy": post * (unit != 7)}
    model = formula.linear("y ~ x + policy | unit + post", frame, cov="HC1")
    whole = formula.linear("y ~ x + policy + C(unit) + post", frame, cov="HC1")
    pd.testing.assert_frame_equal(slopes(model, ["x", "policy"]), slopes(whole, ["x", "policy"]))
    assert model.coefficients().std_error.isna().tolist() == [False, True]


def test_huge_effects_do_not_hide_the_slopes(panel):
    frame = panel.assign(y=panel.y + 1e10 * panel["size"])
    model, wanted = (formula.linear("y ~ x + z | firm + year", f) for f in (frame, panel))
    np.testing.assert_allclose(model.fit.coef, wanted.fit.coef, rtol=1e-5)
    np.testing.assert_allclose(model.residuals(), wanted.residuals(), atol=1e-4)
    exact = panel.assign(y=panel["size"] + np.sin(panel.year))
    assert formula.linear("y ~ x | firm + year", exact).fit.coef[0] == 0


def test_slopes_and_effects_are_compared_as_indicators_are(panel):
    def fit(text):
        return formula.linear(text, panel, var_weights="w", offset="n")

    texts = ["y ~ 0 + x", "y ~ x", "y ~ x | region", "y ~ x + size | region", "y ~ x | firm"]
    texts += ["y ~ x + C(year) | firm", "y ~ x + z | year + firm"]
    whole = (
        fit(t.replace("| year + ", "+ C(year) | ").replace("| ", "+ C(") + ")" * ("|" in t))
        for t in texts
    )
    found, wanted = formula.compare(*map(fit, texts)), formula.compare(*whole)
    pd.testing.assert_frame_equal(found.iloc[:, 1:], wanted.iloc[:, 1:], rtol=1e-8, atol=0)
    assert formula.compare(fit("y ~ 1 | region"), fit("y ~ C(firm)")).df[1] == 24
    for smaller in ("y ~ x | year", "y ~ z | region", "y ~ z", "y ~ 1 | kind"):
        for larger in ("y ~ x | firm", "y ~ x + C(firm)"):
            with pytest.raises(InputError, match="not nested"):
                formula.compare(fit(smaller), fit(larger))


def test_variance_inflation_is_within_the_effects(panel):
    frame = panel.assign(z=panel.z + panel.x + 9 * panel["size"])
    with pytest.warns(CollinearityWarning):
        model = formula.linear("y ~ x + z + size | firm + year", frame, var_weights="w")
    x, z = (smf.wls(f"{c} ~ {DUMMIES}", frame, weights=frame.w).fit().wresid for c in "xz")
    wanted = 1 / (1 - (x @ z) ** 2 / (x @ x) / (z @ z))
    np.testing.assert_allclose(model.vif().vif, [wanted, wanted, np.inf])
    assert not len(formula.linear("y ~ 1 | firm", frame).vif())


def test_the_bootstrap_estimates_the_effects_in_each_resample(panel, monkeypatch):
    key, options = jax.random.key(0), {"clusters": "firm", "var_weights": "w", "offset": "n"}
    model = formula.linear("y ~ x + z | firm + year", panel, **options)
    # Taking out each firm's means commutes with drawing whole firms.
    columns = panel[["y", "n", "x", "z"]].join(pd.get_dummies(panel.year, prefix="d").iloc[:, 1:])
    totals = columns.mul(panel.w, axis=0).groupby(panel.firm).transform("sum")
    frame = columns - totals.div(panel.w.groupby(panel.firm).transform("sum"), axis=0)
    whole = formula.linear("y ~ 0 + .", frame.join(panel[["firm", "w"]]), **options)
    wanted = whole.bootstrap(key, 59)[:2]
    pd.testing.assert_frame_equal(model.bootstrap(key, 59), wanted, rtol=1e-7, atol=0)
    with monkeypatch.context() as patch:
        patch.setattr("jaxreg.formula.reabsorption._MOST_LEVELS", 0)
        pd.testing.assert_frame_equal(model.bootstrap(key, 59), wanted, rtol=1e-7, atol=0)
    text = "y ~ x + I((firm != 3) * (year > 2005)) | firm + year"
    with pytest.warns(ReplicateWarning, match="lack the clusters"):
        found = formula.linear(text, panel, clusters="firm").bootstrap(key, 59)
    assert found.std_error.isna().tolist() == [False, True]


@pytest.mark.parametrize("options", [{"clusters": "firm"}, {"cov": "HC1"}])
def test_errors_are_missing_where_those_with_indicators_are(panel, options):
    frame = panel.assign(
        outlier=np.arange(len(panel)) == 7, twin=panel.x + (panel.firm == 5) * panel.z
    )
    terms = ["x", "twin", "outlier", "w"]
    model = formula.linear(f"y ~ {'+'.join(terms)} | firm", frame, **options)
    whole = formula.linear(f"y ~ {'+'.join(terms)} + C(firm)", frame, **options)
    assert slopes(model, terms).std_error.isna().equals(slopes(whole, terms).std_error.isna())
    assert slopes(model, terms).std_error.isna().tolist()[2:] == [True, False]


def test_marginal_effects_hold_the_effects_fixed(panel):
    terms, frame = "x * kind + I(x**2) + z:year", panel.assign(odd=panel.firm % 2)
    whole = formula.linear(f"y ~ {terms} + {DUMMIES}", frame)
    with pytest.warns(CollinearityWarning):
        model = formula.linear(f"y ~ {terms} + odd + size | firm + year", frame)
    with pytest.warns(UserWarning, match="left missing"):
        found = model.marginal_effects()
    assert found.term[found.estimate.isna()].tolist() == ["odd", "size"]
    wanted = whole.marginal_effects(variables=["x", "kind", "z"])
    pd.testing.assert_frame_equal(found.dropna().reset_index(drop=True), wanted)
    with pytest.raises(InputError, match="effect of 'year'"):
        model.marginal_effects(variables="year")


def test_the_rank_is_that_of_the_indicators():
    rng = np.random.default_rng(1)
    a, b, t = rng.integers(8, size=(3, 400))
    designs = [[a + t, a, t], [a * 8 + b, a * 8 + t, b * 8 + t], [a * 8 + b, t, a, a // 2]]
    designs += [rng.integers(size, size=(k, 60)) for size in (15, 25, 60) for k in (2, 3, 4)]
    for design in designs:
        factors = [np.unique(x, return_inverse=True)[1] for x in design]
        D = np.hstack([np.eye(codes.max() + 1)[codes] for codes in factors])
        rank, null = null_space(Absorption(factors, rng.uniform(0.1, 10, len(D))))
        assert rank == np.linalg.matrix_rank(D)
        np.testing.assert_allclose(D @ null, 0, atol=1e-9)
        leverage = np.diagonal(D @ np.linalg.pinv(D))
        np.testing.assert_allclose(leverage[singletons(factors, None)], 1)


@pytest.mark.parametrize("effects", ["worker + firm", "worker + firm + shift"])
def test_a_long_chain_is_solved_to_the_end(effects):
    # Each worker has two rows in one firm and two in the next, so residuals can be made exactly.
    rng, workers = np.random.default_rng(2), 10_000
    worker = np.arange(workers).repeat(4)
    firm, shift = worker + np.tile([0, 0, 1, 1], workers), rng.integers(5, size=2 * workers)
    own, noise = rng.normal(size=(2, 2 * workers)).repeat(2, axis=1) * np.tile([1, -1], 2 * workers)
    drift = 100 * np.sin(worker / 3000) - firm / 10
    frame = {"worker": worker, "firm": firm, "shift": shift.repeat(2), "drift": drift}
    frame |= {"x": own + drift, "y": 2 * own + noise + np.cos(firm / 2000) * 1000}
    with pytest.warns(CollinearityWarning, match="'drift'"):
        model = formula.linear(f"y ~ x + drift | {effects}", frame)
    slope = 2 + own @ noise / (own @ own)
    assert model.fit.coef[0] == pytest.approx(slope, rel=1e-10)
    np.testing.assert_allclose(
        frame["y"] - model.predict(frame), noise + (2 - slope) * own, atol=1e-7
    )
    assert model.absorbed.rank == 2 * workers  # The links form a tree, which spans the shifts.


@pytest.mark.parametrize(
    "ask",
    [
        lambda model, _: model.intervals(),
        lambda model, _: model.influence(),
        lambda model, _: model.profile("x"),
        lambda model, _: plot.prediction(model, "x"),
        lambda model, _: model.bootstrap(jax.random.key(0)),
        lambda model, _: model.permutation_test(jax.random.key(0)),
        lambda model, frame: model.screen(frame, "w"),
        lambda model, _: plot.residuals(model, "qq"),
        lambda _, frame: formula.linear("y ~ x | firm", frame, cov="HC3"),
        lambda _, frame: formula.cross_validate(None, "y ~ x | firm", frame, folds="kind"),
    ],
)
def test_what_needs_the_indicators_is_refused(panel, ask):
    with pytest.raises(InputError, match="with absorbed effects has no"):
        ask(formula.linear("y ~ x | firm", panel), panel)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("y ~ x | z", {}, "holds fractions.*no instrumental"),
        ("y ~ x | firm:year", {}, "leave nothing to estimate"),
        ("y ~ x | firm | z", {}, "one part after"),
        ("y ~ x | firm[x]", {}, "A slope for each group"),
        ("y ~ x |", {}, "come the columns"),
        ("n ~ x | n", {}, "also a predictor"),
        ("y ~ x", {"clusters": ["firm", "year", "kind"]}, "list two"),
        ("y ~ x | firm", {"freq_weights": "w"}, "counts observations"),
    ],
)
def test_bad_input(panel, text, options, message):
    with pytest.raises(InputError, match=message):
        formula.linear(text, panel, **options)


def test_two_way_clusters_in_a_logistic_model(panel):
    frame = panel.assign(up=1 * (panel.y > 1))
    model = formula.logistic("up ~ x + z", frame, clusters=["firm", "year"])
    peer = smf.logit("up ~ x + z", frame).fit(disp=False)
    scores = peer.model.score_obs(peer.params) @ peer.cov_params().to_numpy()
    wanted = meat(scores, frame.firm) + meat(scores, frame.year) - scores.T @ scores
    np.testing.assert_allclose(model.inference.covariance, wanted * 12 / 11, rtol=1e-5)
    assert "by firm and by year" in str(model)
    with pytest.raises(InputError, match="clusters of one kind"):
        model.bootstrap(jax.random.key(0))


def test_a_negative_two_way_variance_gives_way_to_a_large_one():
    a, b = np.divmod(np.arange(16), 4)
    frame = {"a": a, "b": b, "y": (-1.0) ** (a + b) + a / 10 + b / 20}
    with pytest.warns(UserWarning, match="is negative"):
        model = formula.linear("y ~ 1", frame, clusters=["a", "b"])
    each = [formula.linear("y ~ 1", frame, clusters=c).inference.covariance for c in "ab"]
    np.testing.assert_allclose(model.inference.covariance, sum(each))


@pytest.mark.parametrize("column", ["x", "y"])
def test_a_column_whose_squares_leave_the_range_of_floats_is_refused(column):
    rng = np.random.default_rng(0)
    frame = {"x": rng.normal(size=30), "y": rng.normal(size=30), "g": np.arange(30) % 5}

    def slope(scale):
        model = formula.linear("y ~ x | g", frame | {column: frame[column] * scale})
        return model.fit.coef[0] * (scale if column == "x" else 1 / scale)

    assert [slope(1e-115), slope(1e115)] == pytest.approx([slope(1)] * 2, rel=1e-9)
    for scale in (1e-170, 1e160):
        with pytest.raises(InputError, match="Rescale"):
            slope(scale)
