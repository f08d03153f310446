import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Lasso
from sklearn.model_selection import PredefinedSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxreg
from jaxreg import formula, plot

GRID = [0.5, 0.1, 0.01]


@pytest.fixture(scope="module")
def frame():
    """Simulated."""
    rng = np.random.default_rng(0)
    x, noise, group = rng.normal(50, 10, 90), rng.normal(size=90), rng.choice(["a", "b"], 90)
    y = x / 10 + (group == "b") + rng.normal(size=90)
    columns = {"x": x, "$noise$": noise, "group": group, "site": np.resize(list("pqr"), 90)}
    return pd.DataFrame({"y": y, **columns})


@pytest.fixture(scope="module")
def tuning(frame):
    incomplete = pd.concat([frame, frame[:1].assign(x=np.nan)])
    with pytest.warns(formula.IncompleteRowsWarning):
        return formula.cross_validate(None, "y ~ .", incomplete, l1=GRID, folds="site")


def test_scores_and_models_equal_a_scikit_learn_pipeline(frame, tuning):
    X = np.column_stack([frame.x, frame["$noise$"], frame.group == "b"])
    pipelines = [make_pipeline(StandardScaler(), Lasso(l1, tol=1e-12)) for l1 in GRID]
    options = {"cv": PredefinedSplit(np.arange(90) % 3), "scoring": "neg_mean_squared_error"}
    scores = [-cross_val_score(each, X, frame.y, **options).mean() for each in pipelines]
    np.testing.assert_allclose(tuning.scores().score, scores, rtol=1e-8)
    best = pipelines[np.argmin(scores)].fit(X, frame.y)
    np.testing.assert_allclose(tuning.model.predict(frame), best.predict(X), rtol=1e-8)
    assert tuning.validation.folds.tolist() == [0, 1, 2] * 30 + [-1]
    assert "on standardised columns" in " ".join(str(tuning.model.summary()).split())


def test_folds_are_not_taken_for_clusters(frame):
    text = "y ~ x + `$noise$` + group"
    model = formula.cross_validate(None, text, frame, l1=[9.0, 5.0, 0.0], folds="site").model
    plain = formula.linear(text, frame).coefficients()
    np.testing.assert_allclose(model.coefficients().std_error, plain.std_error)
    with pytest.raises(jaxreg.InputError, match="name a column"):
        formula.cross_validate(None, text, frame, folds=frame.site)


def test_a_formula_takes_l1(frame):
    model = formula.linear("y ~ x + `$noise$` + group", frame, l1=0.3)
    X = np.column_stack([frame.x, frame["$noise$"], frame.group == "b"])
    peer = Lasso(0.3, tol=1e-12).fit(X, frame.y)
    np.testing.assert_allclose(model.coefficients().estimate, [peer.intercept_, *peer.coef_])
    assert "Penalty: l1 = 0.3." in str(model.summary())


@pytest.mark.parametrize("term", ["scale(x)", "poly(x, 2)", "exp(center(x) / 9)", "bs(x, df=4)"])
def test_transforms_that_would_leak_are_refused(frame, term):
    with pytest.raises(jaxreg.InputError, match="learns from all the rows"):
        formula.cross_validate(jax.random.key(0), f"y ~ {term}", frame)


def test_plots_show_the_path_and_the_scores(tuning):
    ax, path = plot.path(tuning), tuning.validation.path
    names = [text.get_text() for text in ax.get_legend().get_texts()]
    assert names[0] == "x"
    for name, line in zip(names, ax.lines[1:], strict=False):
        np.testing.assert_array_equal(
            line.get_xydata().T, [GRID, path.coef[:, tuning.terms.index(name)]]
        )
    curve = plot.cross_validation(tuning).lines[0]
    np.testing.assert_array_equal(curve.get_ydata(), tuning.validation.mean)
    with pytest.raises(jaxreg.InputError, match="2 names for 3 columns"):
        plot.path(path, ["a", "b"])
    with pytest.raises(jaxreg.InputError, match="needs one path"):
        plot.path(jax.tree.map(lambda x: np.stack([x, x]), path))
    plt.close("all")


def counted(scale=1):
    yes = np.array([134, 177, 225, 275, 323, 366])
    columns = {"dose": np.tile(np.arange(6), 2), "y": np.repeat([1, 0], 6)}
    return pd.DataFrame(columns | {"n": scale * np.r_[yes, 500 - yes], "site": [0, 1, 2] * 4})


def tune_counts(table, seed=0, **options):
    key, options = jax.random.key(seed), {"l1": GRID, "freq_weights": "n", "folds": 3} | options
    return formula.cross_validate(key, "y ~ dose", table, "logistic", **options)


def test_frequencies_are_observations_that_spread_over_the_folds():
    table = counted()
    tuning = tune_counts(table)
    dealt = tuning.validation.folds
    np.testing.assert_array_equal(dealt.sum(1), table.n)
    np.testing.assert_array_equal([dealt[:6].sum(0), dealt[6:].sum(0)], 500)
    rows = table.loc[table.index.repeat(table.n)]
    rows["fold"] = np.concatenate([np.repeat(range(3), counts) for counts in dealt])
    expected = tune_counts(rows, freq_weights=None, folds="fold")
    pd.testing.assert_frame_equal(tuning.scores(), expected.scores())
    assert tuning.model.statistics() == pytest.approx(expected.model.statistics())
    assert tuning.validation.best == 2


@pytest.mark.parametrize("scale", [1, 10**7])
def test_observations_are_dealt_at_random(scale):
    """Equal shares of each row would make each fold a copy of the rows that were fitted."""
    table = counted(scale)
    dealt = np.array([tune_counts(table, seed).validation.folds[:, 0] for seed in range(20)])
    z = (dealt - table.n.to_numpy() / 3) / np.sqrt(table.n.to_numpy() * 2 / 9)
    assert 0.75 < z.std() < 1.2


def test_groups_and_survey_weights_keep_a_row_in_one_fold():
    assert tune_counts(counted(), groups="site").validation.folds.shape == (12,)
    assert tune_counts(counted(0.01)).validation.folds.shape == (12,)
    with pytest.raises(jaxreg.InputError, match="from 2 to the 3,000 observations"):
        tune_counts(counted(), folds=1)
