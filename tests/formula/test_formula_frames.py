"""Frames as people really have them."""

import io
import pickle
import subprocess
import sys
from decimal import Decimal

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from ways import compilations

import jaxreg
from jaxreg import CollinearityWarning, InputError, SeparationError, formula
from jaxreg.formula.arguments import specify

LINEAR, BINARY, MULTI = (f"{y} ~ age + income + region" for y in ("minutes", "drives", "mode"))
both_kinds = pytest.mark.parametrize(
    "kind", [pd.DataFrame, pl.from_pandas], ids=["pandas", "polars"]
)


both_readers = pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv], ids=["pandas", "polars"])
arrow_frames = pytest.mark.parametrize(
    "kind",
    [pa.table, lambda c: pd.DataFrame({k: pd.arrays.ArrowExtensionArray(c[k]) for k in c})],
    ids=["pyarrow", "pandas"],
)


def design(text, frame):
    """The design matrix, without the cost of a fit."""
    specification, rows = specify(text, frame, "linear", None, None)
    encoding = specification.encoding
    return pd.DataFrame(encoding.matrix(rows.columns, len(rows)), columns=encoding.names)


def cycle(values, n=300):
    return [values[i % len(values)] for i in range(n)]


@pytest.mark.parametrize(("fit", "text"), [(formula.linear, LINEAR), (formula.logistic, MULTI)])
def test_polars_gives_the_same_answers_in_polars(survey, fit, text):
    frame = pl.from_pandas(survey)
    ours, theirs = fit(text, survey), fit(text, frame)
    assert str(ours) == str(theirs)
    for method in (
        "coefficients",
        "marginal_effects",
        "term_tests",
        "vif",
        "influence",
        "intervals",
    ):
        expected = pl.from_pandas(getattr(ours, method)())
        assert getattr(theirs, method)().equals(expected), method
    assert isinstance(ours.predict(frame), pl.Series)
    assert ours.predict(frame).to_list() == theirs.predict(survey).to_list()


def test_polars_gets_nulls_under_any_label(survey):
    frame = pl.from_pandas(survey.assign(mode=survey["mode"].replace({"bus": "*", "car": "^c$"})))
    new = frame[:2].with_columns(pl.Series("age", [None, 30]))
    chances = formula.logistic(MULTI, frame).predict_proba(new)
    assert chances.row(0, named=True) == {"*": None, "^c$": None, "bicycle": None}
    assert sum(chances.row(1)) == pytest.approx(1)


def test_polars_enum_sets_the_order(survey):
    frame = pl.from_pandas(survey).cast({"mode": pl.Enum(["car", "tram", "bus", "bicycle"])})
    assert formula.logistic(MULTI, frame).classes == ("car", "bus", "bicycle")


@both_kinds
def test_incomplete_rows_are_left_out_and_counted(survey, kind):
    gappy = survey.astype({"age": float})
    gappy.loc[[0, 1, 2], "age"], gappy.loc[[2, 3], "region"] = np.nan, [None, " "]
    gappy.loc[9, "gender"] = None
    message = r"Left out 4 of 300 rows with missing values: age \(3\), region \(2\)\."
    with pytest.warns(formula.IncompleteRowsWarning, match=message) as caught:
        model = formula.linear("minutes ~ scale(age) + income + region", kind(gappy))
    assert caught[0].filename == __file__
    assert str(caught[0].message) in str(model)
    clean = formula.linear("minutes ~ scale(age) + income + region", survey[4:])
    assert model.statistics() == clean.statistics()


def test_polars_nan_is_missing(survey):
    frame = pl.from_pandas(survey).with_columns(pl.Series("income", [np.nan, *survey.income[1:]]))
    with pytest.warns(formula.IncompleteRowsWarning, match=r"income \(1\)"):
        formula.linear(LINEAR, frame)


@both_readers
def test_empty_rows_change_nothing(survey, read):
    survey["drives"], survey["owner"] = survey.drives + 1, survey.age > 30
    lines, empty = survey.to_csv(index=False).splitlines(), "," * (survey.shape[1] - 1)
    text = "drives ~ age + owner + C(household)"
    clean, gappy = (
        formula.logistic(text, read(io.StringIO("\n".join(rows))))
        for rows in (lines, [*lines[:9], empty, *lines[9:], empty, empty])
    )
    assert str(gappy) == str(clean)


@both_kinds
def test_predict_keeps_every_row_and_matches_columns_by_name(survey, kind):
    model = formula.logistic(MULTI, survey)
    new = survey.loc[[7, 3, 3, 5], ["region", "count", "income", "age"]]
    expected = model.predict_proba().loc[new.index].to_numpy(copy=True)
    new.iloc[1, 0], expected[1] = None, np.nan
    np.testing.assert_allclose(model.predict_proba(kind(new)).to_numpy(), expected, rtol=1e-12)
    assert pd.isna(model.predict(kind(new)).to_list()).tolist() == [False, True, False, False]
    assert model.predict(new).index.equals(new.index)
    assert len(model.predict(kind(new[:0]))) == len(model.intervals(kind(new[:0]))) == 0
    assert len(model.predict(kind(new[1:2]))) == 1


@pytest.mark.parametrize(
    "labels", [("no", "yes"), (False, True), (1, 2), (-1.0, 1.0), ("否", "是")]
)
def test_any_labels(survey, labels):
    expected = formula.logistic(BINARY, survey)
    survey["drives"] = [labels[k] for k in survey.drives]
    model = formula.logistic(BINARY, survey)
    pd.testing.assert_frame_equal(model.coefficients(), expected.coefficients())
    assert list(model.predict_proba(survey)) == list(labels)
    assert model.predict(survey).tolist() == [labels[k] for k in expected.predict()]


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.astype(object),
        lambda frame: frame.assign(income=[Decimal(str(x)) for x in frame.income]),
        lambda frame: frame.astype({"age": "uint8", "region": "category"}),
        lambda frame: frame.to_dict("list"),
    ],
)
def test_storage_type_changes_nothing(survey, convert):
    text = "minutes ~ I(age * age) + income + region"
    assert (
        formula.linear(text, convert(survey)).statistics()
        == formula.linear(text, survey).statistics()
    )


@both_kinds
@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1,5", "2,25"], "numbers stored as text, such as '1,5'"),
        (["950", "1,200"], "numbers stored as text, such as '1,200'"),
        ([" 12", "7"], "numbers stored as text, such as ' 12'"),
        (["3.5", "n/a", "n/a", "4"], "numbers stored as text, such as 'n/a'"),
        (["3.5", "4", "refused"], "numbers stored as text, such as 'refused'"),
        (["$5", "$7"], "numbers stored as text"),
        (["5 %", "7 %"], "numbers stored as text"),
        (["\uff11", "\uff12"], "numbers stored as text"),
        ([f"{k} kg" for k in range(15)], "numbers stored as text"),
        (["Male", "male", "female"], "differ only in case.*'Male', 'male'"),
        (["male ", "male", "female"], "differ only in case.*'male', 'male '"),
        (["caf\u00e9", "cafe\u0301", "bar"], "differ only in case"),
        (["male", "female", "NA"], "'NA', which may stand for a missing value"),
        ([f"id{k}" for k in range(101)], "101 different values.*identifier"),
        (["2024-01-05", "2024-01-06"], "dates"),
        (["5/1/2024", "6/1/2024"], "dates"),
        (["5 Jan 2024", "Jan 6, 2024"], "dates"),
        (["05jan2024", "06jan2024"], "dates"),
        (["2024-Jan-05", "2024-Jan-06"], "dates"),
        (["5-Jan", "6-Jan"], "dates"),
        (["January 5", "January 6"], "dates"),
        (["1月5日", "1月6日"], "dates"),
        ([f"USD {k}" for k in range(15)], "numbers stored as text"),
        (["male", "female", "#REF!"], "'#REF!', which may stand for a missing value"),
        (["2024年1月5日", "2024年1月6日"], "dates"),
        (list(pd.date_range("2024-01-01", periods=3)), "dates"),
        (list(pd.date_range("2024-01-01", periods=3, tz="UTC")), "dates"),
        (list(pd.date_range("2024-01-01", periods=3).date), "dates"),
        (list(pd.to_timedelta([1, 2], unit="D")), "dates or times"),
        ([1.0, -np.inf], r"-inf in row 1"),
        ([*range(299), sum(range(299))], "row 299.*row of totals"),
        (["only"], "'only' in every row"),
        ([[1], [2]], "lists"),
    ],
)
def test_suspect_column_is_refused_by_name(survey, kind, values, message):
    survey["suspect"] = cycle(values)
    with pytest.raises(InputError, match=f"'suspect'.*{message}"):
        formula.linear("minutes ~ suspect", kind(survey))


@pytest.mark.parametrize(
    ("values", "term"),
    [
        (["1", "2", "3", "4", "5+"], "C(g)"),
        (["AF", "AS", "EU", "NA", "SA"], "C(g)"),
        (["AA", "Aa", "aa", "b", "c"], "C(g, levels=['AA', 'Aa', 'aa', 'b', 'c'])"),
        (["18-24", "25-34", "35-44", "45-54", "55+"], "g"),
        (["1st", "2nd", "3rd", "None", "Other"], "g"),
        ([2**60 + k for k in range(5)], "C(g)"),
    ],
)
def test_intended_factor_is_accepted(survey, values, term):
    survey["g"] = cycle(values)
    assert formula.linear(f"minutes ~ {term}", survey).levels("g") == tuple(values)


@pytest.mark.parametrize("pattern", ["{}th", "Day {}", "{}月", "market {}"])
def test_numbered_levels_are_not_taken_for_numbers_or_dates(survey, pattern):
    survey["g"] = cycle([pattern.format(k) for k in range(1, 13)])
    assert len(formula.linear("minutes ~ g", survey).levels("g")) == 12


def test_totals_are_found_despite_gaps_and_in_held_out_rows(survey):
    text, frame = "minutes ~ age + income", survey[["minutes", "age", "income"]].astype(float)
    model = formula.linear(text, frame)
    frame.loc[0, "minutes"] = frame.loc[1, "age"] = frame.loc[2, "income"] = np.nan
    frame.loc[300] = frame.sum()
    for use in (lambda f: formula.linear(text, f), model.evaluate, model.marginal_effects):
        with pytest.raises(InputError, match=r"row 300.*row of totals"):
            use(frame)
    assert len(model.predict(frame)) == 301


@both_kinds
@pytest.mark.parametrize("row", [0, 120, 300])
@pytest.mark.parametrize(
    ("summed", "label"),
    [(["age", "income", "minutes"], None), (["income"], "Grand Total"), (["age"], "合计")],
)
def test_totals_are_found_in_any_row(survey, kind, row, summed, label):
    frame = survey[["age", "income", "minutes"]].assign(name="someone")
    total = {**frame.mean(numeric_only=True), **frame[summed].sum(), "name": label}
    frame = pd.concat([frame[:row], pd.DataFrame([total]), frame[row:]]).astype({"name": "string"})
    with pytest.raises(InputError, match=f"row {row} .*row of totals"):
        design("minutes ~ age + income", kind(frame))


@pytest.mark.parametrize("grand", [False, True])
@pytest.mark.parametrize("above", [False, True])
def test_subtotals_are_found(survey, grand, above):
    frame, parts = survey[["minutes", "income"]], []
    for region, rows in frame.groupby(survey.region):
        parts += [rows, rows.sum().to_frame(f"{region} total").T][:: -1 if above else 1]
    parts += [frame.sum().to_frame("All").T] * grand
    with pytest.raises(InputError, match="row of totals"):
        design("minutes ~ income", pd.concat(parts))


def test_large_observations_are_not_totals(survey):
    frame = survey[["minutes", "income"]].assign(claims=cycle([0, 0, 0, 1]), firm="other")
    frame.loc[120, "claims"] = frame.claims.sum()
    frame.loc[0, ["income", "firm"]] = 5000, "Total"
    assert len(design("minutes ~ income + claims", frame)) == 300
    assert len(design("y ~ x", {"y": [36, 9, 8, 7, 6, 6], "x": range(6)})) == 6
    rng = np.random.default_rng(0)
    for n in [3, 6, 12, 50] * 50:
        counts = {name: rng.negative_binomial(1, 0.2, n) for name in "yxu"}
        assert len(design("y ~ x + u", counts)) == n


@both_readers
@pytest.mark.parametrize("label", [None, "index", "level_0", "ID", "rownames", "X", "...1"])
def test_dot_refuses_a_saved_index_until_it_is_named(survey, read, label):
    frame = survey[["minutes", "age"]].set_axis(range(1, 301))
    frame = read(io.StringIO(frame.to_csv(index_label=label)))
    name = frame.columns[0]
    with pytest.raises(InputError, match=f"{name!r}.*saved index"):
        design("minutes ~ .", frame)
    assert list(design(f"minutes ~ . - `{name}`", frame)) == ["age"]
    assert list(design(f"minutes ~ . + `{name}`", frame)) == [name, "age"]
    assert list(design("minutes ~ age", frame)) == ["age"]


def test_dot_keeps_predictors_that_only_resemble_an_index(survey):
    frame = {"year": range(300), "X": range(1, 301), "index": survey.income, "row": survey.street}
    assert list(design("y ~ .", frame | {"y": survey.minutes})) == list(frame)


@both_readers
def test_separator_at_the_end_of_each_line_changes_nothing(survey, read):
    text = survey[["minutes", "age"]].to_csv(index=False, lineterminator="\n").replace("\n", ",\n")
    assert list(design("minutes ~ .", read(io.StringIO(text)))) == ["age"]


@pytest.mark.parametrize("first", ["income", "region"])
def test_columns_shifted_by_a_last_separator_are_refused(survey, first):
    frame = survey[[first, "minutes", "age", "street"]]
    text = frame.to_csv(index=False, lineterminator="\n")
    text = text.replace("\n", ",\n").replace(",\n", "\n", 1)
    with pytest.raises(InputError, match="index_col=False"):
        design("minutes ~ age", pd.read_csv(io.StringIO(text)))
    for other in (frame.set_index(first), frame.sample(300, replace=True, random_state=0)):
        assert len(design("minutes ~ age", other.assign(notes=np.nan))) == 300


@both_readers
@pytest.mark.parametrize(
    ("write", "message"),
    [
        *((lambda f, s=s: f.to_csv(index=False, sep=s), "right separator") for s in ";\t| "),
        (lambda f: "Survey,,\n,,\n" + f.to_csv(index=False), "row 1 .*header read as data"),
        (lambda f: "Survey\n" + f.to_csv(index=False, sep=";"), "row 0 .*header read as data"),
        (lambda f: f.to_csv(index=False, header=False), "right header"),
    ],
)
def test_misread_file_is_explained(survey, read, write, message):
    frame = read(io.StringIO(write(survey[["age", "minutes", "region"]])))
    with pytest.raises(InputError, match=message):
        design("minutes ~ .", frame)


def test_header_option_that_does_not_suit_the_file_is_explained(survey):
    for header, message in [(None, "header read as data"), ([0, 1], "several rows")]:
        with pytest.raises(InputError, match=message):
            design(LINEAR, pd.read_csv(io.StringIO(survey.to_csv(index=False)), header=header))
    with pytest.raises(InputError, match=r"no column 'west'\. The choices"):
        design("minutes ~ west", survey)


@arrow_frames
@pytest.mark.parametrize("storage", [pa.string(), pa.string_view()])
@pytest.mark.parametrize(("ordered", "names"), [(True, ["mid", "high"]), (False, ["low", "mid"])])
def test_arrow_dictionary_keeps_its_order_and_its_gaps(kind, storage, ordered, names):
    levels = pa.array(["low", "mid", "high"], storage)
    dose = pa.DictionaryArray.from_arrays(pa.array([2, None, 0, 1]), levels, ordered=ordered)
    with pytest.warns(formula.IncompleteRowsWarning, match=r"dose \(1\)"):
        got = design("y ~ dose", kind({"y": pa.array([1, 2, 4, 9]), "dose": dose}))
    assert got.to_dict("list") == {
        f"dose[T.{name}]": [dose == name for dose in ("high", "low", "mid")] for name in names
    }


@arrow_frames
@pytest.mark.parametrize(
    ("values", "convert"),
    [
        (["b", "a", None, "b"], lambda a: a.cast(pa.string_view())),
        (["b", "a", None, "b"], pc.run_end_encode),
        ([3, 1, None, 3], pc.run_end_encode),
        ([3, 1, None, 3], lambda a: a.cast(pa.decimal128(21, 2))),
        ([2**60 + 1, 2**60, None, 2**60 + 1], lambda a: a),
    ],
)
def test_arrow_layout_changes_nothing(kind, values, convert):
    frame = kind({"y": pa.array([1, 2, None, 9]), "v": convert(pa.array(values))})
    assert design("y ~ C(v)", frame).to_dict("list") == {f"C(v)[T.{values[0]}]": [1, 0, 1]}


def test_polars_wide_integers_are_numbers_and_its_records_are_named():
    frame = pl.DataFrame({"y": [1, 2, 4], "x": pl.Series([3, 1, 2], dtype=pl.UInt128)})
    frame = frame.with_columns(pair=pl.struct("y", "x"))
    assert design("y ~ x", frame).x.tolist() == [3, 1, 2]
    with pytest.raises(InputError, match="'pair' holds lists or records"):
        design("y ~ pair", frame)


def test_count_that_happens_to_be_a_sum_is_not_a_total():
    trial = {"arm": list("aabbcc"), "cured": [True, False] * 3, "n": [8, 12, 10, 10, 10, 50]}
    assert formula.logistic("cured ~ arm", trial, freq_weights="n").statistics()["nobs"] == 100


@pytest.mark.parametrize(
    ("start", "build"),
    [
        (2**60, lambda f, ids: f.assign(id=pd.array(ids, "Int64"))),
        (2**60, lambda f, ids: pl.from_pandas(f).with_columns(id=pl.Series(ids))),
        (2**70, lambda f, ids: f.assign(id=pd.Series(ids, dtype=object))),
        (2**70, lambda f, ids: pl.from_pandas(f).with_columns(id=pl.Series(ids, dtype=pl.Int128))),
    ],
)
def test_long_identifiers_with_a_gap_stay_distinct(survey, start, build):
    frame = build(survey, [None, *(start + k for k in survey.street[1:].tolist())])
    with pytest.warns(formula.IncompleteRowsWarning):
        model = formula.linear(LINEAR, frame, clusters="id")
    assert model.inference.num_clusters == survey.street[1:].nunique()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"region": "West"}, "'region' holds 'West'.*Did you mean 'west'"),
        ({"income": "1,5"}, "'income' holds numbers stored as text"),
        ({"income": np.inf}, "'income' holds inf"),
    ],
)
def test_bad_new_rows_are_refused(survey, change, message):
    with pytest.raises(InputError, match=message):
        formula.linear(LINEAR, survey).predict(survey.assign(**change))


def test_unseen_number_or_class_is_refused(survey):
    model = formula.logistic("mode ~ age + income + C(household)", survey)
    with pytest.raises(InputError, match="'household' holds 9"):
        model.predict(survey.assign(household=9))
    with pytest.raises(InputError, match="'mode' holds 'tram'"):
        model.evaluate(survey.assign(mode="tram"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda f: formula.linear("minutes ~ incme", f),
            "no column 'incme'. Did you mean 'income'",
        ),
        (lambda f: formula.linear("minutes ~ net pay", f.assign(**{"net pay": 1})), "backticks"),
        (
            lambda f: formula.linear(LINEAR, pd.read_csv(io.StringIO(f.to_csv(sep=";")))),
            "separator",
        ),
        (lambda f: formula.linear(LINEAR, pd.concat([f, f.age], axis=1)), "2 columns named 'age'"),
        (lambda f: formula.linear("age ~ I(g == 'a')", f.assign(g=cycle("aAb"))), "'A', 'a'"),
        (lambda f: formula.linear(f, LINEAR), "formula comes first"),
        (lambda f: formula.linear(LINEAR, f.to_numpy()), "pandas or polars"),
        (lambda f: formula.linear(LINEAR, pl.from_pandas(f).lazy()), "Collect"),
        (lambda f: formula.linear(LINEAR, f[:0]), "no rows"),
        (lambda f: formula.linear(LINEAR, f.assign(age=None)), r"no rows.*age \(300\)"),
        (lambda f: formula.linear(MULTI, f), "'mode' is used as a number"),
        (lambda f: formula.logistic(LINEAR, f), "not class labels.*formula.linear"),
        (
            lambda f: formula.logistic(BINARY, f.assign(drives=cycle(["no", "No", "yes"]))),
            "'No', 'no'",
        ),
        (lambda f: formula.linear(LINEAR, f, freq_weights=f.age), "must name a column"),
        (lambda f: formula.linear(LINEAR, f.assign(n=-1), freq_weights="n"), "'n' holds -1"),
        (lambda f: formula.linear(LINEAR, f, weights="count"), "Use freq_weights"),
        (lambda f: formula.linear(LINEAR, f, cov="hc3"), "Did you mean 'HC3'"),
        (lambda f: formula.linear(LINEAR, f, cov="cluster"), "goes with clusters"),
        (lambda f: formula.linear(LINEAR, f, level=95), "such as 0.95"),
        (lambda f: formula.linear(LINEAR, f, level="95%"), "such as 0.95"),
        (lambda f: formula.linear(LINEAR, f).intervals(level="95%"), "such as 0.95"),
        (lambda f: formula.logistic(BINARY, f).predict(threshold="half"), "from 0 to 1"),
        (lambda f: formula.linear(LINEAR, f).typical({"age": 30}), "lists of values"),
        (lambda f: formula.linear(LINEAR, f, alpha=0.1), "no option 'alpha'"),
        (lambda f: formula.linear(LINEAR, f, freq_weights="precision"), "For survey weights"),
        (lambda f: formula.linear(LINEAR, f.assign(c=cycle(["a", "NA"])), clusters="c"), "'NA'"),
        (lambda f: formula.linear("age ~ I(g == 'a')", f.assign(g=cycle(["a", "NA"]))), "'NA'"),
        (
            lambda f: formula.linear(LINEAR, f, reference={"age": 30}),
            "'age', which is not a factor",
        ),
        (lambda f: formula.logistic(MULTI, f, reference="Car"), "Did you mean 'car'"),
        (lambda f: formula.logistic(MULTI, f, firth=True), "firth needs two classes"),
        (lambda f: formula.logistic(MULTI, f, offset="age"), "maps classes"),
        (lambda f: formula.logistic(MULTI, f, scheme="ovr"), "no scheme"),
    ],
)
def test_bad_call_is_explained(survey, call, message):
    with pytest.raises(InputError, match=message):
        call(survey)


def test_separation_names_the_level(survey):
    survey.loc[survey.region == "west", "drives"] = 1
    with pytest.raises(SeparationError, match=r"'drives'.*'region\[T.west\]'.*firth=True"):
        formula.logistic(BINARY, survey)
    assert np.isfinite(formula.logistic(BINARY, survey, firth=True).coefficients().std_error).all()


def test_row_of_leverage_one_is_numbered_as_in_the_frame(survey):
    survey.loc[survey.region == "west", "region"], survey.loc[:9, "count"] = "east", 0
    survey.loc[50, ["region", "count"]] = "west", 1
    with pytest.raises(InputError, match="Row 50 "):
        formula.linear(LINEAR, survey, freq_weights="count", cov="HC3")


def test_aliased_column_is_named_and_spoils_only_what_depends_on_it(survey):
    survey["born"] = 2020 - survey.age
    with pytest.warns(CollinearityWarning, match="'born'"):
        model = formula.linear("minutes ~ age + born + region", survey)
    assert "aliased" in str(model)
    model.predict(survey)
    with pytest.warns(CollinearityWarning, match="cannot determine the prediction for 300"):
        model.predict(survey.assign(born=1900))
    with pytest.warns(UserWarning, match="aliased coefficient"):
        effects = model.marginal_effects()
    assert effects.estimate.isna().tolist() == [True, True, False, False]


def test_spline_warns_beyond_its_range(survey):
    model = formula.linear("minutes ~ bs(age, df=4)", survey)
    with pytest.warns(UserWarning, match="between 18 and 65"):
        assert model.predict({"age": 70}).notna().all()


def test_later_edits_to_the_frame_do_not_reach_the_model(survey):
    model = formula.linear(LINEAR, survey)
    before = model.predict()
    survey.loc[0, ["age", "income"]] = 99
    pd.testing.assert_series_equal(model.predict(), before)


def test_model_without_its_rows_survives_pickle(survey):
    survey = pd.concat([survey] * 3)
    model = formula.logistic("mode ~ poly(age, 2) + region", survey)
    stored = pickle.dumps(model.without_data())
    assert survey.age.to_numpy()[:4].tobytes() in pickle.dumps(model)
    assert survey.age.to_numpy()[:4].tobytes() not in stored
    assert len(stored) < 8 * len(survey)
    loaded = pickle.loads(stored)
    assert str(loaded) == str(model)
    assert loaded.predict_proba(survey).equals(model.predict_proba(survey))
    assert loaded.marginal_effects(survey).equals(model.marginal_effects())
    with pytest.raises(InputError, match="no training rows"):
        loaded.vif()


@pytest.mark.parametrize(
    ("fit", "text"),
    [(formula.linear, LINEAR), (formula.logistic, BINARY), (formula.logistic, MULTI)],
)
@pytest.mark.parametrize("x64", [False, True])
def test_a_formula_compiles_nothing(survey, tmp_path, fit, text, x64):
    frame = survey[: 211 + x64]
    with jax.enable_x64(x64), compilations() as compiled:
        model = fit(text, frame)
        str(model), model.predict(frame), model.evaluate(frame), model.intervals(frame)
        model.marginal_effects(), model.term_tests(), model.influence(), model.vif()
        model.profile("age"), formula.compare(fit(text.split("~")[0] + "~ 1", frame), model)
        jaxreg.save(tmp_path / "model", model)
        jaxreg.load(tmp_path / "model").predict(frame)
    assert compiled == []


def test_missing_extra_says_what_to_install():
    script = """
import importlib, sys
sys.modules.update(formulaic=None, matplotlib=None)
for name in "formula", "plot":
    try:
        importlib.import_module(f"jaxreg.{name}")
    except ImportError as error:
        print(error)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert 'pip install ".[formula]"' in output
    assert 'pip install ".[plot]"' in output
