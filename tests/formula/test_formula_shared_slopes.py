"""Ordinal and conditional formula models, against likelihoods that are written out in full."""

import itertools
import pickle
import warnings
import zipfile

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import special, stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import jaxreg
from jaxreg import CollinearityWarning, InputError, SeparationError, formula, plot

LEVELS = ["low", "mid", "high", "top"]
KEY = jax.random.key(0)


def simulate():
    rng = np.random.default_rng(0)
    sets = rng.permutation(np.repeat(np.arange(70), rng.integers(1, 7, 70)))
    n = len(sets)
    frame = pd.DataFrame({"set": sets, "x": rng.normal(size=n), "g": rng.choice(list("abc"), n)})
    latent = frame.x + (frame.g == "b") + rng.logistic(size=n)
    return frame.assign(
        rating=pd.Categorical.from_codes(np.digitize(latent, [-1, 0.3, 1.5]), LEVELS, True),
        case=latent > 0.5,
        z=rng.normal(size=n),
        w=1 + sets % 3,
        town=sets // 2,
        year=sets % 11,
    )


EVERY = simulate()
FRAME = EVERY[EVERY.groupby("set").case.transform("nunique") == 2].reset_index(drop=True)
KINDS = pytest.mark.parametrize("kind", ["ordinal", "conditional"])


def fit(kind, terms="x + g", frame=FRAME, **options):
    if kind == "ordinal":
        return formula.ordinal(f"rating ~ {terms}", frame, **options)
    return formula.conditional(f"case ~ {terms}", frame, groups="set", **options)


def design(frame):
    return np.c_[frame.x, frame.g == "b", frame.g == "c"]


def classes(theta, frame=FRAME, offset=0):
    below = special.expit(theta[:3] - (design(frame) @ theta[3:] + offset)[:, None])
    return np.diff(below, prepend=0, append=1)


MEMBERS = list(FRAME.groupby("set").indices.values())
CASES, X = FRAME.case.to_numpy(), design(FRAME)
SUBSETS = [np.array([*itertools.combinations(own, CASES[own].sum())]) for own in MEMBERS]


def logliks(kind, theta, offset=0):
    """One for each observation."""
    if kind == "ordinal":
        return np.log(classes(theta, offset=offset)[np.arange(len(X)), FRAME.rating.cat.codes])
    z = X @ theta + offset
    totals = [np.logaddexp.reduce(z[subsets].sum(1)) for subsets in SUBSETS]
    return np.array([z[own] @ CASES[own] for own in MEMBERS]) - totals


def per_observation(kind, name):
    return (FRAME[name] if kind == "ordinal" else FRAME.groupby("set")[name].first()).to_numpy()


def estimates(model):
    return model.coefficients().estimate.to_numpy()


@KINDS
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"freq_weights": "w", "offset": "z"},
        {"cov": "HC0", "freq_weights": "w"},
        {"clusters": "town"},
        {"sampling_weights": "w"},
        {"sampling_weights": "w", "clusters": "town"},
    ],
    ids=str,
)
def test_estimates_and_errors_are_those_of_the_likelihood(kind, options):
    model = fit(kind, **options)
    theta, offset = estimates(model), FRAME.z.to_numpy() * ("offset" in options)
    w = per_observation(kind, "w") ** ("w" in options.values())
    scores = approx_fprime(theta, lambda t: logliks(kind, t, offset), centered=True)
    assert_allclose(w @ scores, 0, atol=1e-4)
    covariance = np.linalg.inv(-approx_hess(theta, lambda t: w @ logliks(kind, t, offset)))
    if "cov" in options:
        covariance = covariance @ (scores.T * w @ scores) @ covariance
    elif options.keys() & {"clusters", "sampling_weights"}:
        units = per_observation(kind, "town") if "clusters" in options else np.arange(len(w))
        totals = pd.DataFrame(scores * w[:, None]).groupby(units).sum().to_numpy()
        covariance = covariance @ totals.T @ totals @ covariance * len(totals) / (len(totals) - 1)
    else:
        loglik, figures = w @ logliks(kind, theta, offset), model.statistics()
        assert_allclose([figures["loglik"], figures["nobs"]], [loglik, w.sum()])
        assert_allclose(figures["aic"], 2 * len(theta) - 2 * loglik)
        null = fit(kind, "1", **options)
        assert_allclose(figures["null_deviance"], null.statistics()["deviance"])
        assert_allclose(formula.compare(null, model).statistic[1], figures["lr"])
    assert_allclose(model.coefficients().std_error, np.sqrt(covariance.diagonal()), rtol=1e-4)
    assert_allclose(model.test("x = 0").p_value[0], model.term_tests().p_value[0])


@KINDS
def test_two_way_clusters_and_the_unit_of_sampling_weights(kind):
    both = fit(kind, clusters=["town", "set"]).coefficients()
    assert_allclose(both.std_error, fit(kind, clusters="town").coefficients().std_error)
    tiny = fit(kind, frame=FRAME.assign(w=FRAME.w / 1000), sampling_weights="w")
    assert str(tiny) == str(fit(kind, sampling_weights="w"))


@KINDS
def test_profiles_term_tests_selection_and_screens_agree_with_refits(kind):
    model = fit(kind)
    table, deviance = model.coefficients(interval="profile"), model.statistics()["deviance"]
    for end in table.set_index("term").loc["x", ["conf_low", "conf_high"]]:
        held = fit(kind, "g", offset=f"I({end} * x)").statistics()["deviance"]
        assert_allclose(held - deviance, stats.chi2.isf(0.05, 1), rtol=1e-5)
    drops = [fit(kind, other).statistics()["deviance"] - deviance for other in "gx"]
    assert_allclose(model.term_tests(test="lr").statistic, drops)
    assert_allclose(model.odds_ratios().odds_ratio, np.exp(estimates(model)[-3:]))

    text = model.specification.formula
    options = {} if kind == "ordinal" else {"groups": "set"}
    chosen = formula.select(f"{text} + z", FRAME, model=kind, criterion="bic", **options)
    assert_allclose(chosen.steps.bic[0], fit(kind, "x + g + z").statistics()["bic"])
    forward = formula.select(text, FRAME, model=kind, direction="forward", **options)
    assert_allclose(forward.steps.aic[0], fit(kind, "1").statistics()["aic"])
    screened = fit(kind, "x").screen(FRAME, ["z", "g"])
    wanted = [fit(kind, f"x + {name}").term_tests().p_value[1] for name in "zg"]
    assert_allclose(screened.p_value, wanted)


@pytest.mark.slow
@KINDS
def test_the_bootstrap_draws_whole_observations(kind):
    options = {"freq_weights": "w", "clusters": "town"}
    table = fit(kind, "x", **options).bootstrap(KEY, 100)
    assert_allclose(table.std_error, fit(kind, "x", **options).coefficients().std_error, rtol=0.35)


@KINDS
def test_a_penalty_and_separation(kind):
    theta, n = estimates(fit(kind, l2=0.1)), len(per_observation(kind, "w"))
    gradient = approx_fprime(theta, lambda t: logliks(kind, t).sum() / n, centered=True)
    assert_allclose(gradient[-3:], 0.1 * theta[-3:], atol=1e-6)
    frame = FRAME.assign(tell=FRAME.rating == "top" if kind == "ordinal" else FRAME.case)
    with pytest.raises(SeparationError, match=r"separated by .*'tell'.*Use a penalty"):
        fit(kind, "x + tell", frame)
    assert fit(kind, "x + tell", frame, l2=0.01).inference is None


def test_ordinal_predictions_and_their_errors_follow_the_delta_method():
    model = fit("ordinal", offset="z")
    theta, covariance = estimates(model), np.asarray(model.inference.covariance)

    def at(theta, **values):
        return classes(theta, FRAME.assign(**values), FRAME.z.to_numpy())

    def check(table, function):
        gradient = approx_fprime(theta, function, centered=True)
        assert_allclose(table.estimate, function(theta), atol=1e-7)
        assert_allclose(table.std_error**2, (gradient @ covariance * gradient).sum(1), rtol=1e-4)

    assert_allclose(model.predict_proba(), at(theta))
    assert list(model.predict_proba()) == LEVELS
    check(model.margins(at={"g": "b"}), lambda t: at(t, g="b").mean(0))
    check(
        model.contrasts("g", at={"g": ["a", "c"]}), lambda t: (at(t, g="c") - at(t, g="a")).mean(0)
    )
    check(
        model.marginal_effects(variables="x"),
        lambda t: (at(t, x=FRAME.x + 1e-4) - at(t, x=FRAME.x - 1e-4)).mean(0) / 2e-4,
    )
    ends = special.logit(model.intervals(FRAME[:1])[["estimate", "conf_high"]].to_numpy()).T
    table = pd.DataFrame({"estimate": ends[0], "std_error": (ends[1] - ends[0]) / 1.959964})
    check(table, lambda t: special.logit(at(t)[0]))
    assert_allclose(model.test("mid|high - `low|mid` = 0").estimate, theta[1] - theta[0])


@pytest.mark.parametrize("options", [{}, {"clusters": "town"}], ids=str)
def test_the_test_of_proportional_odds_is_a_score_test(options):
    model = fit("ordinal", **options)
    table = model.goodness_of_fit().set_index("test")
    for name, columns in {"": [0, 1, 2], ": x": [0], ": g": [1, 2]}.items():

        def chances(t, columns=columns):
            extra = X[:, columns] @ np.c_[t[6:].reshape(-1, 2), np.zeros(len(columns))]
            return np.diff(
                special.expit(t[:3] - (X @ t[3:6])[:, None] - extra), prepend=0, append=1
            )

        theta = np.r_[estimates(model), np.zeros(2 * len(columns))]
        p = chances(theta)
        slopes = approx_fprime(theta, lambda t, f=chances: f(t).ravel(), centered=True)
        inverse = np.linalg.inv(slopes.T / p.ravel() @ slopes)
        scores = (slopes.reshape(*p.shape, -1) / p[..., None])[
            range(len(p)), FRAME.rating.cat.codes
        ]
        steps = pd.DataFrame(scores @ inverse[:, 6:]).groupby(FRAME.town).sum().to_numpy()
        variance = steps.T @ steps if options else inverse[6:, 6:]
        wanted = steps.sum(0) @ np.linalg.solve(variance, steps.sum(0))
        row = table.loc[f"proportional_odds{name}"]
        assert_allclose([row.statistic, row.df], [wanted, 2 * len(columns)], rtol=1e-5)


def test_a_term_that_spreads_the_classes_fails_that_test():
    rng = np.random.default_rng(1)
    x, wide = rng.normal(size=1000), rng.random(1000) < 0.5
    y = np.digitize(x + rng.logistic(size=1000) * (1 + wide), [-1, 1])
    table = formula.ordinal("y ~ x + wide", {"y": y, "x": x, "wide": wide}).goodness_of_fit()
    p = table.set_index("test").p_value
    assert p["proportional_odds: wide"] < 1e-6 < 0.01 < p["proportional_odds: x"]


def test_the_order_of_classes_must_be_stated():
    text, wanted = FRAME.rating.astype(str).tolist(), estimates(fit("ordinal", "x"))
    codes, x = FRAME.rating.cat.codes.to_numpy(), FRAME.x.to_numpy()
    for frame in (
        pl.DataFrame({"x": x, "rating": pl.Series(text, dtype=pl.Enum(LEVELS))}),
        pa.table({"x": x, "rating": pa.DictionaryArray.from_arrays(codes, LEVELS, ordered=True)}),
        {"x": x, "rating": 5 * codes},
    ):
        assert_allclose(np.asarray(fit("ordinal", "x", frame).coefficients()["estimate"]), wanted)
    for column in text, pd.Categorical(text):
        frame = FRAME.assign(rating=column)
        with pytest.raises(InputError, match=r"no stated order.*C\(rating, levels="):
            fit("ordinal", frame=frame)
        assert_allclose(
            estimates(formula.ordinal(f"C(rating, levels={LEVELS}) ~ 0 + x", frame)), wanted
        )
    with pytest.raises(InputError, match="no reference"):
        fit("ordinal", reference="mid")


def test_two_ordered_classes_are_a_logistic_regression():
    ours, theirs = (f("case ~ x", FRAME) for f in (formula.ordinal, formula.logistic))
    assert_allclose(estimates(ours), estimates(theirs) * [-1, 1], rtol=1e-6)
    assert_allclose(ours.predict_proba(), theirs.predict_proba(), rtol=1e-6)
    assert "proportional_odds" not in ours.goodness_of_fit().test.tolist()


def test_logistic_points_to_both_models():
    with pytest.warns(UserWarning, match="formula.ordinal"):
        assert "formula.ordinal" in str(formula.logistic("rating ~ x", FRAME))
    formula.logistic("C(rating) ~ x", FRAME)
    with pytest.warns(UserWarning, match="formula.conditional with groups='set'"):
        assert "formula.conditional" in str(formula.logistic("case ~ x + C(set)", FRAME))


def test_a_model_without_its_rows_does_not_name_the_groups_that_were_left_out(tmp_path):
    frame = EVERY.assign(set="patient " + EVERY.set.astype(str))
    with pytest.warns(UserWarning, match="They are: 'patient"):
        model = fit("conditional", "x", frame)
    jaxreg.save(path := tmp_path / "model.jaxreg", model)
    with zipfile.ZipFile(path) as archive:
        assert not any(b"patient" in archive.read(name) for name in archive.namelist())
    assert b"patient" not in pickle.dumps(model.without_data())
    assert str(jaxreg.load(path)) == str(model)


def test_what_carries_no_information_is_left_out_and_named():
    idle = sorted(set(EVERY.set) - set(FRAME.set))
    with (
        pytest.warns(
            UserWarning, match=f"Left out {len(idle)} of the groups.*They are: {idle[0]}, "
        ),
        pytest.warns(CollinearityWarning, match="never vary within a group.*'year'"),
    ):
        model = fit("conditional", "x + year + g", EVERY.sample(frac=1, random_state=0))
    assert list(model.specification.uninformative) == idle
    assert_allclose(estimates(model)[[0, 2, 3]], estimates(fit("conditional")))
    assert model.statistics() == pytest.approx(fit("conditional").statistics())
    assert "Left out" in str(model)
    assert_allclose(model.predict(EVERY).groupby(EVERY.set).sum(), 1)


def test_a_penalised_fit_names_what_cancels_too():
    with pytest.warns(CollinearityWarning, match="never vary within a group.*'year'"):
        fit("conditional", "x + year", l2=0.1)


def test_a_model_of_no_terms_has_nothing_to_test():
    with pytest.raises(InputError, match="has no coefficients"):
        fit("conditional", "1").test("x = 0")


def test_an_aliased_column_beside_cut_points():
    with pytest.warns(CollinearityWarning, match=r"'low\|mid', 'mid\|high', 'high\|top', 'x'"):
        model = fit("ordinal", "x + I(2 * x + 1) + g")
    plain = fit("ordinal")
    assert_allclose(model.term_tests().statistic[2], plain.term_tests().statistic[1])
    found = model.test("low|mid - `I(2 * x + 1)` = 0").std_error
    assert_allclose(found, plain.coefficients().std_error[0])
    with pytest.raises(InputError, match="cannot test"):
        model.test("low|mid = 0")


def test_predictions_are_within_the_group():
    model = fit("conditional")
    theta, z = estimates(model), X @ estimates(model)

    def shares(theta):
        powers = np.exp(X @ theta)
        return powers / np.bincount(FRAME.set, powers)[FRAME.set]

    assert_allclose(model.predict(FRAME.drop(columns="case")), shares(theta))
    assert_allclose(model.predict_proba()[True], shares(theta))
    gradient = approx_fprime(theta, lambda t: special.logit(shares(t)), centered=True)
    se = np.sqrt((gradient @ model.inference.covariance[1:, 1:] * gradient).sum(1))
    high = special.expit(special.logit(shares(theta)) + 1.959964 * se)
    assert_allclose(model.intervals().conf_high, high, rtol=1e-6)

    chance, hits = np.zeros(len(X)), 0
    for subsets in SUBSETS:
        np.add.at(chance, subsets, special.softmax(z[subsets].sum(1))[:, None])
        hits += CASES[subsets[z[subsets].sum(1).argmax()]].sum()
    assert_allclose(model.residuals(), CASES - chance, atol=1e-12)
    scores = model.evaluate(FRAME).statistics()
    assert_allclose(scores["log_loss"], -logliks("conditional", theta).mean())
    assert_allclose(scores["accuracy"], hits / CASES.sum())
    with pytest.warns(formula.IncompleteRowsWarning, match="share its chances"):
        assert np.isnan(model.predict(FRAME.assign(x=FRAME.x.where(FRAME.index > 0)))[0])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("case ~ x", {"groups": None}, "needs groups"),
        ("case ~ x + strata(set)", {}, "groups option"),
        ("case ~ x", {"sampling_weights": "size"}, "weights apply to whole groups.*'size'"),
        ("case ~ x", {"clusters": "g"}, "clusters apply to whole groups"),
        ("case ~ x", {"groups": "x"}, "never varies within a group"),
        ("g ~ x", {}, "needs two classes"),
        ("cbind(w, year) ~ x", {}, "one response"),
        ("case ~ x", {"cov": "HC3"}, "no HC3"),
    ],
)
def test_bad_groups_are_refused(text, options, message):
    with pytest.raises(InputError, match=message):
        formula.conditional(text, FRAME.assign(size=abs(FRAME.z)), **{"groups": "set"} | options)


def drawn(function, *arguments):
    return lambda model: function(model, *arguments, ax=Figure().subplots())


ARGUMENTS = {
    "levels": ["g"],
    "typical": [{"x": [0, 1]}],
    "profile": ["x"],
    "margins": ["g"],
    "contrasts": ["g"],
    "test": ["x = z"],
    "bootstrap": [KEY, 4],
    "permutation_test": [KEY],
}
CALLS = {
    name: lambda model, name=name: getattr(model, name)(*ARGUMENTS.get(name, ()))
    for name, member in vars(formula.Model).items()
    if callable(member) and not name.startswith("_")
} | {
    "screen": lambda model: model.screen(FRAME.assign(square=FRAME.x**2), "square"),
    "html": lambda model: model.summary(keep="g").to_html() + model.evaluate()._repr_html_(),
    "table": lambda model: formula.table([model, model], ratios=True, rename={"x": "X"}),
    "plain table": lambda model: formula.table([model, formula.linear("z ~ x", FRAME)]),
    "maketables": lambda model: [getattr(model, n) for n in dir(model) if "maketables" in n],
    "cross_validate": lambda m: formula.cross_validate(
        KEY, m.specification.formula, FRAME, m.fit.model
    ),
    "plot.coefficients": drawn(plot.coefficients),
    "plot.prediction": drawn(plot.prediction, "x", "g"),
    "plot.margins": drawn(plot.margins, "g"),
    "plot.regions": drawn(plot.decision_regions, "x", "z"),
    "plot.roc": drawn(plot.roc),
    "plot.calibration": drawn(plot.calibration),
    "plot.confusion": drawn(plot.confusion_matrix),
    "plot.residuals": drawn(plot.residuals),
    "plot.leverage": drawn(plot.residuals, "leverage"),
}
NEITHER = {"rate_ratios", "influence", "permutation_test", "cross_validate", "plot.leverage"}
REFUSED = {
    "ordinal": NEITHER | {"residuals", "plot.residuals"},
    "conditional": NEITHER
    | {"typical", "profile", "marginal_effects", "margins", "contrasts", "goodness_of_fit"}
    | {"plot.prediction", "plot.margins", "plot.regions"},
}


@KINDS
def test_every_call_answers_or_says_why_not(kind):
    model, refused = fit(kind, "x + z + g"), {}
    for name, call in CALLS.items():
        try:
            assert call(model) is not None
        except InputError as error:
            refused[name] = str(error).lower()
    assert refused.keys() == REFUSED[kind]
    assert all(kind in text or "ordered" in text for text in refused.values()), refused


@KINDS
@pytest.mark.parametrize("options", [{}, {"l1": 0.01}, {"sampling_weights": "w", "offset": "z"}])
def test_a_saved_model_answers_as_before(kind, options, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        model = fit(
            kind,
            "x + g + year",
            pl.from_pandas(EVERY.astype({"rating": str})).cast({"rating": pl.Enum(LEVELS)}),
            **options,
        )
    jaxreg.save(tmp_path / "model", model)
    loaded = jaxreg.load(tmp_path / "model")
    assert str(loaded) == str(model)
    assert loaded.predict_proba(FRAME).equals(model.predict_proba(FRAME))
    assert str(loaded.evaluate(FRAME)) == str(model.evaluate(FRAME))


def test_the_alphabet_does_not_choose_the_event():
    frame, wanted = FRAME.assign(case=np.where(FRAME.case, "case", "control")), fit("conditional")
    with pytest.raises(InputError, match="reference='control' if 'case' does"):
        fit("conditional", frame=frame)
    assert_allclose(
        fit("conditional", frame=frame, reference="control").predict(), wanted.predict()
    )
    frame = FRAME.assign(case=np.where(FRAME.case, "Yes", "No"))
    assert_allclose(fit("conditional", frame=frame).predict(), wanted.predict())


def test_several_columns_name_the_groups_together(tmp_path):
    frame = EVERY.assign(person=EVERY.town.astype(str), task=EVERY.set % 2)
    with pytest.warns(UserWarning, match="groups in 'person:task'.*: '\\d+:[01]'"):
        model = formula.conditional("case ~ x + g", frame, groups=["person", "task"])
    assert_allclose(model.coefficients().std_error, fit("conditional").coefficients().std_error)
    jaxreg.save(tmp_path / "model.npz", model)
    for own in model, jaxreg.load(tmp_path / "model.npz"):
        assert_allclose(own.predict(frame), fit("conditional").predict(frame))
