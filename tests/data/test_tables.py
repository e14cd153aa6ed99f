"""Tables as people have them."""

import io
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxhmm as jh

CLEAN = pd.DataFrame(
    {
        "ID": ["ID1"] * 4 + ["ID10"] + ["ID2"] * 3,
        "when": pd.Timestamp("2020-01-01 08:00")
        + pd.to_timedelta([0, 15, 30, 45, 0, 0, 15, 30], "min"),
        "count": [1, 0, np.nan, 4, 2, 7, 3, 1],
        "call": ["low", "high", "low", None, "low", "high", "high", "low"],
        "wet": [True, False, True, True, False, False, True, False],
        "temp": [0.5, 1.5, 2.5, 3.0, 1.0, 0.0, 2.0, 4.0],
        "soil": ["b", "a", "b", "a", "a", "b", "a", "b"],
    }
)
BLANK = jh.HMM(
    2,
    {"count": jh.Poisson("~ temp"), "call": jh.Categorical(), "wet": jh.Bernoulli()},
    "~ soil + temp",
)
MODEL = jh.initialize(BLANK, CLEAN, sequence="ID")
MODEL = MODEL.with_coefficients(dict(zip(MODEL.coefficients, np.sin(np.arange(99)), strict=False)))
EXPECTED = np.concatenate([MODEL.smooth(rows).probs for _, rows in CLEAN.groupby("ID", sort=False)])


def probs(table, **options):
    return MODEL.smooth(table, **{"sequence": "ID", "time": "when"} | options).probs


def as_text(table):
    return pd.read_csv(
        io.StringIO(table.drop(columns="wet").to_csv()), dtype=str, keep_default_na=False
    ).assign(wet=table["wet"])


@pytest.mark.parametrize(
    "table",
    [
        CLEAN,
        CLEAN.set_axis([3, 3, 9, 1, 0, 7, 7, 2]),
        CLEAN.convert_dtypes(),
        CLEAN.astype({"ID": "category", "call": "category", "soil": "category", "wet": int}),
        CLEAN.assign(when=CLEAN["when"].dt.tz_localize("Europe/Oslo")),
        CLEAN.assign(ID=CLEAN["ID"] + ["", " "] * 4, soil=[" ", ""] * 4 + CLEAN["soil"]),
        as_text(CLEAN),
        CLEAN.to_dict("list"),
        pl.DataFrame(CLEAN.astype(object).where(CLEAN.notna(), None).to_dict("list")),
        pl.DataFrame(CLEAN.astype(object).where(CLEAN.notna(), None).to_dict("list")).cast(
            {"soil": pl.Enum(["b", "a"]), "call": pl.Categorical, "count": pl.Int32}
        ),
    ],
)
def test_any_table_gives_what_each_animal_gives_alone(table):
    assert_allclose(probs(table), EXPECTED)


def test_interleaved_rows_come_back_in_their_own_order(rng):
    order = rng.permutation(8)
    assert_allclose(probs(CLEAN.iloc[order]), EXPECTED[order])
    by_time = CLEAN.sort_values("when", kind="stable")
    assert_allclose(probs(by_time, time=None), EXPECTED[by_time.index])
    trips = CLEAN.assign(ID="one", trip=CLEAN["ID"])
    assert_allclose(probs(trips, sequence=["ID", "trip"]), EXPECTED)


def test_a_skipped_fix_is_inserted_and_not_returned():
    blank = CLEAN.astype({"wet": float})
    blank.loc[1, ["count", "call", "wet", "soil", "temp"]] = np.nan, None, np.nan, "b", 1.5
    gappy = probs(CLEAN.drop(1), interval="15min", missing_covariates="interpolate")
    assert_allclose(gappy, np.delete(probs(blank), 1, 0))


@pytest.mark.parametrize(("how", "filled"), [("previous", 0.0), ("interpolate", 2.0)])
def test_missing_covariates_are_filled_when_asked(how, filled):
    def with_temp(value):
        return CLEAN.assign(temp=CLEAN["temp"].mask(CLEAN.index == 6, value))

    assert_allclose(probs(with_temp(np.nan), missing_covariates=how), probs(with_temp(filled)))


def test_an_observation_can_be_skipped_for_want_of_its_covariate():
    model = jh.initialize(jh.HMM(2, {"count": jh.Poisson("~ temp")}), CLEAN, sequence="ID")
    skipped = model.log_likelihood(
        CLEAN.assign(temp=CLEAN["temp"].shift()),
        sequence="ID",
        missing_covariates="skip_observation",
    )
    same = CLEAN.assign(temp=CLEAN["temp"].shift(), count=CLEAN["count"].mask(CLEAN.index == 0))
    assert_allclose(skipped, model.log_likelihood(same, sequence="ID"))


def test_labels_keep_a_categorical_columns_order():
    assert MODEL.emissions["call"].labels == ("high", "low")
    ordered = CLEAN.astype({"call": pd.CategoricalDtype(["low", "high"])})
    assert jh.initialize(BLANK, ordered, sequence="ID").emissions["call"].labels == ("low", "high")


def test_columns_of_a_vector_and_the_only_column_left():
    model = jh.HMM(2, jh.MultivariateNormal(columns=["temp", "count"]))
    data = model.prepare(CLEAN, sequence=None)
    assert_array_equal(data.observations[0], CLEAN[["temp", "count"]])
    data = jh.HMM(2, jh.Poisson("~ temp")).prepare(CLEAN[["ID", "temp", "count"]], sequence="ID")
    assert_array_equal(data.observations[0], CLEAN["count"])


def test_weights_go_by_name_and_an_id_is_no_observation():
    weights = CLEAN.iloc[::-1].groupby("ID").size()
    assert_array_equal(
        MODEL.prepare(CLEAN.iloc[::-1], sequence="ID", weights=weights).weights, [3, 1, 4]
    )
    table = {"id": [1, 1], "u": [2, 3], "v": [4, 5]}
    assert jh.HMM(2, jh.MultivariateNormal()).prepare(table).observations[0].shape == (2, 2)


@pytest.mark.parametrize(("unit", "interval"), [("MS", 1), ("ME", 1), ("D", "1D")])
def test_calendar_times(unit, interval):
    times = pd.date_range("2020-03-27", periods=6, freq=unit, tz="Europe/Oslo")
    table, model = pd.DataFrame({"t": times, "x": np.arange(6)}), jh.HMM(2, jh.Normal())
    assert_array_equal(model.prepare(table[::-1], time="t").observations[0], np.arange(6))
    gappy = model.prepare(table.drop(3), time="t", interval=interval)
    assert_array_equal(gappy.observations[0], [0, 1, 2, np.nan, 4, 5])


def changed(row, **cells):
    table = CLEAN.astype(dict.fromkeys(cells.keys() - {"when"}, object))
    for name, cell in cells.items():
        table.loc[row, name] = cell
    return table


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (CLEAN.rename(columns={"temp": "Temp"}), {}, "no column 'temp'. Did you mean 'Temp'?"),
        (CLEAN.iloc[:0], {}, "no rows"),
        (changed(3, count=1.5).iloc[::-1], {}, "column 'count' has 1.5 at row 4"),
        (changed(3, temp="1,5"), {}, "Column 'temp' has '1,5' at row 3"),
        (changed(3, count="n/a"), {}, "Column 'count' has 'n/a' at row 3"),
        (changed(3, call="mid"), {}, "has 'mid' at row 3, but the labels are ['high', 'low']"),
        (changed(3, soil="c"), {}, "Column 'soil' has the level 'c' at row 3"),
        (changed(3, temp=np.nan), {}, "Covariate 'temp' is missing at row 3"),
        (changed(3, temp=np.inf), {}, "Covariate 'temp' is infinite at row 3"),
        (
            changed(5, temp=np.nan),
            {"missing_covariates": "previous"},
            "row 5. Its sequence has no earlier",
        ),
        (
            changed(3, temp=np.nan),
            {"missing_covariates": "interpolate"},
            "row 3. Its sequence lacks a value",
        ),
        (changed(3, soil=None), {"missing_covariates": "skip_observation"}, "does not help"),
        (changed(2, ID=None), {}, "Column 'ID' is empty at row 2"),
        (changed(2, when=CLEAN["when"][1]), {}, "rows 1 and 2 of one sequence have the same time"),
        (
            CLEAN.drop(2),
            {},
            "rows 1 and 2 of one sequence are 1800 seconds apart, but others 900. Pass interval=",
        ),
        (CLEAN, {"interval": "10min"}, "no multiple of '10min'"),
        (CLEAN, {"interval": "1us"}, "the limit is 1,000,000"),
        (CLEAN, {"interval": 15}, 'a duration such as "15min"'),
        (CLEAN.drop(2), {"interval": "15min"}, "missing at a row inserted after row 1"),
        (CLEAN.assign(when="01/02/2020 08:00"), {}, "neither a number nor an ISO 8601 time"),
        (CLEAN, {"weights": "temp"}, "changes within a sequence, at row 1"),
        (CLEAN, {"weights": [1, -1, 1]}, "sequence 'ID10' has -1"),
        (CLEAN, {"sequnce": "ID"}, "'sequnce' is not an option"),
    ],
)
def test_refusals_name_the_cause(table, options, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        MODEL.prepare(table, **{"sequence": "ID", "time": "when"} | options)


def test_what_is_ambiguous_is_asked():
    with pytest.raises(ValueError, match="Pass sequence='ID'"):
        MODEL.prepare(CLEAN)
    with pytest.raises(ValueError, match="Say which holds the observations"):
        jh.HMM(2, jh.Normal()).prepare(CLEAN, sequence="ID")
    with pytest.raises(ValueError, match="Column 'temp' has 'n/a' at row 3"):
        BLANK.prepare(changed(3, temp="n/a"), sequence="ID")


def test_many_rows_with_few_text_ids_are_read_alike_from_polars(rng):
    columns = {"id": rng.choice(["b", " a", "01", "é"], 200).tolist(), "x": rng.normal(size=200)}
    model = jh.HMM(2, jh.Normal([0, 1], 1), [[0.9, 0.1], [0.2, 0.8]], [0.5, 0.5])
    ours, plain = (model.smooth(x, sequence="id").probs for x in (pl.DataFrame(columns), columns))
    assert_array_equal(ours, plain)
