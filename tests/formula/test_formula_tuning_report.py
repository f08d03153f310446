"""A tuning result as a report."""

import re

import jax
import pytest

from jaxreg import formula


def cells(report, label):
    return [float(cell) for cell in re.search(rf"^{label}  (.*)", report, re.M)[1].split()]


def test_the_report_holds_both_choices(survey):
    text = "minutes ~ age + income + precision + region"
    tuning = formula.cross_validate(jax.random.key(0), text, survey, length=12)
    report, chosen = repr(tuning), [int(tuning.validation.best), int(tuning.validation.one_se)]
    scores = tuning.scores().iloc[chosen]
    assert cells(report, "Penalty l1") == pytest.approx(scores.l1.tolist(), rel=1e-3)
    assert cells(report, "Held-out mean squared error") == pytest.approx([*scores.score], abs=1e-3)
    assert cells(report, "Nonzero coefficients") == scores.nonzero.tolist()
    income = [model.fit.coef[1] for model in (tuning.model, tuning.model_one_se)]
    assert cells(report, "income") == pytest.approx(income, abs=1e-3)
    assert "tried: 12, by 5 folds" in report
    assert tuning._repr_html_() == tuning.summary().to_html()


def test_notes(survey):
    options = {"l2": [9.0, 5.0], "folds": "loo", "standardise": False}
    ridge = formula.cross_validate(None, "minutes ~ income", survey, **options)
    assert "weakest that was scored" in " ".join(ridge.summary().notes)
    assert "leaving out each row" in repr(ridge)
    options = {"l1": [9.0], "folds": "household", "score": "error"}
    report = repr(formula.cross_validate(None, "mode ~ income", survey, "logistic", **options))
    assert "Held-out error rate" in report
    assert "car against bicycle:" in report
    assert "not shown (2)" in report
