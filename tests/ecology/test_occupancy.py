import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxhmm as jh
from jaxhmm.ecology import DynamicOccupancy, Occupancy
from tests.conftest import REFERENCE
from tests.ecology.surveys import assert_matches_peer, assert_recovers, design, renaming, simulated

NAMES = {"psi": "occupancy", "gamma": "colonisation", "epsilon": "extinction", "p": "detection"}
YEARS = {f"year{year}": f"time[{year}]" for year in range(1999, 2008)}
SKIP = {"missing_covariates": "skip_observation"}


@pytest.fixture(scope="module")
def crossbill(reference):
    table = reference.table("crossbill")
    return table.assign(
        ele_km=table["ele"] / 1000,
        forest_frac=table["forest"] / 100,
        date_c=(table["date"] - 50) / 25,
        date_c2=((table["date"] - 50) / 25) ** 2,
        trend=(table["year"] - 2003) / 4,
    )


def test_one_season_matches_the_peer(reference, crossbill):
    model, table = Occupancy("~ ele_km + forest_frac", "~ date_c"), crossbill.query("year == 1999")
    case = reference.case("crossbill_occu_1999")
    fit, _ = assert_matches_peer(model, table, case, renaming(**NAMES), **SKIP)
    by_site = fit.model.predict("occupancy", table)
    assert_allclose(fit.estimates().loc["mean_occupancy", "estimate"], by_site.mean())


@pytest.mark.parametrize(
    ("name", "formulas"),
    [
        ("constant", ()),
        ("year", (None, *["~ 0 + time"] * 3)),
        (
            "covariates",
            (
                "~ ele_km + forest_frac",
                "~ forest_frac + trend",
                "~ forest_frac",
                "~ date_c + date_c2",
            ),
        ),
    ],
)
def test_several_seasons_match_the_peer(reference, crossbill, name, formulas):
    case, model = reference.case(f"crossbill_colext_{name}"), DynamicOccupancy(*formulas)
    name_of, is_fullest = renaming(**NAMES, **YEARS), name == "covariates"
    fit, peer = assert_matches_peer(model, crossbill, case, name_of, is_fullest, **SKIP)
    if not is_fullest:
        return
    expected = pd.read_csv(REFERENCE / "expected" / case["derived"]["smoothed_file"])
    by_visit = crossbill.merge(expected, on=["site", "year"], how="left")["prob_occupied"]
    assert_allclose(peer.smooth(crossbill, **SKIP).probs[:, 1], by_visit, atol=1e-7)
    projected = fit.estimates()["estimate"].filter(like="mean_occupancy[")
    assert_allclose(projected, case["derived"]["mean_projected_occupancy"], atol=1e-4)


TRUTH = {"occupancy": 0.4, "colonisation": 0.2, "extinction": 0.3, "detection": 0.5}
ERRORS = {"false_positive": 0.08, "certainty": 0.3}


@pytest.fixture(scope="module")
def doubtful():
    table = simulated(DynamicOccupancy(**TRUTH, **ERRORS), design(site=300, year=4, visit=4))
    table = table.assign(detected=table["detected"].mask(table.index % 7 == 0))[::-1]
    return table, jh.fit(DynamicOccupancy(false_positive=None, certainty=None), table, starts=1)


def test_false_positives_are_told_from_detections(doubtful):
    table, fit = doubtful
    assert_allclose(table.query("state == 0")["detected"].mean(), 0.08, atol=0.02)
    assert_recovers(fit.estimates(), TRUTH | ERRORS)
    assert fit.viterbi()[table["detected"] == 2].all()


def test_turnover_and_forecasts_follow_from_the_rates(doubtful):
    table, fit = doubtful
    estimates, gain, loss = (
        fit.estimates()["estimate"],
        fit.model.colonisation,
        fit.model.extinction,
    )
    means = estimates.filter(like="mean_occupancy[").to_numpy()
    assert_allclose(estimates.filter(like="turnover["), (1 - means[:-1]) * gain / means[1:])
    last = fit.state_probs()[(table["year"] == 3) & (table["visit"] == 0), 1]
    assert_allclose(fit.forecast(steps=1).states["occupied"], last * (1 - loss) + (1 - last) * gain)


def test_a_survey_is_replicated_and_saved(doubtful, tmp_path):
    table, fit = doubtful
    assert_array_equal(np.isnan(fit.simulate().observations["detected"]), table["detected"].isna())
    assert_allclose(fit.bootstrap(60).estimates()["se"], fit.estimates()["se"], rtol=0.35)
    fit.save(tmp_path / "fit")
    assert_array_equal(jh.load(tmp_path / "fit").viterbi(table), fit.viterbi())


def test_false_positives_without_certain_detections():
    table = {"site": [0, 0, 0, 1], "detected": [1, 0, np.nan, 1]}
    report = 0.5 + 0.5 * 0.1
    each = [0.4 * report * (1 - report) + 0.6 * 0.1 * 0.9, 0.4 * report + 0.6 * 0.1]
    model = Occupancy(0.4, 0.5, false_positive=0.1)
    assert_allclose(model.log_likelihood(table), np.log(each).sum())


@pytest.fixture(scope="module")
def survey():
    rng, table = np.random.default_rng(0), design(site=12, year=4, visit=3)
    table = table.assign(
        year=table["year"] + 2001,
        forest=rng.normal(size=12)[table["site"]],
        wind=rng.normal(size=len(table)),
        detected=rng.choice([0, 1, np.nan], len(table)),
    )
    table.loc[(table["site"] < 3) & (table["year"] != 2002), "detected"] = np.nan
    table.loc[table["year"] == 2002, "detected"] = rng.integers(2, size=36)
    model = jh.initialize(DynamicOccupancy("~ forest", "~ forest + Time", 0.3, "~ wind"), table)
    values = dict(zip(model.coefficients, rng.normal(size=8), strict=True))
    return model.with_coefficients(values), table


def test_absent_and_shuffled_rows_are_missed_visits(survey):
    model, table = survey
    made = table.dropna().sample(frac=1, random_state=0)
    assert_allclose(model.log_likelihood(made), model.log_likelihood(table))
    assert_allclose(model.smooth(made).probs, model.smooth(table).probs[made.index])
    named = made.assign(site="s" + made["site"].astype(str))
    assert_allclose(model.log_likelihood(named), model.log_likelihood(table))


def test_seasons_may_be_categories_or_have_a_gap(survey):
    model, table = DynamicOccupancy(0.4, 0.2, 0.3, 0.5), survey[1]
    without = table[table["year"] != 2003]
    expected = model.log_likelihood(table.assign(detected=without["detected"]))
    assert_allclose(model.log_likelihood(without, interval=1), expected)
    names = pd.Categorical.from_codes(
        without["year"] - 2001, ["spring", "summer", "fall", "winter"], ordered=True
    )
    assert_allclose(model.log_likelihood(without.assign(year=names)), expected)


def test_weights_and_known_states_belong_to_sites_and_seasons(survey):
    model, table = survey
    twice = pd.concat([table, table[table["site"] == 5].assign(site=99)])
    weighted = table.assign(n=1 + (table["site"] == 5))
    assert_allclose(model.log_likelihood(weighted, weights="n"), model.log_likelihood(twice))
    known = table.assign(truth=np.where(table.index == 1, "occupied", None))
    assert_allclose(model.smooth(known, known_states="truth").probs[:3, 1], 1)
    with pytest.raises(TypeError, match="name of a column"):
        model.smooth(known, known_states=known["truth"].to_numpy())


def test_the_occasions_of_one_season_are_its_visits():
    table = {"site": [0, 0, 1], "visit": ["b", "a", "b"], "detected": [1, 0, 1]}
    model = Occupancy(0.5, "~ 0 + time")
    model = jh.initialize(model, table).with_coefficients({"detection: time[b]": np.log(3)})
    assert_allclose(model.log_likelihood(table), np.log(0.5 * 0.5 * 0.75 * 0.5 * 0.75))


def test_simulations_answer_in_the_rows_of_the_input(survey):
    model, table = survey
    table = table.sample(frac=0.8, random_state=0)
    states, drawn = model.simulate(table, replicates=20)
    assert drawn["detected"].shape == states.shape == (20, len(table))
    assert drawn["detected"][states == 0].max() == 0 < drawn["detected"].max()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.assign(detected=t["visit"]), "0 or 1, but has 2 at row 2"),
        (lambda t: t.assign(forest=t["wind"]), "'forest' changes between the visits"),
        (lambda t: t.assign(wind=t["wind"].mask(t.index == 4)), "'wind' is missing at row 4"),
        (lambda t: t.assign(forest=t["year"])[3:], "0 in season 2001, which has no row"),
        (lambda t: t.assign(visit=t["visit"].clip(0, 1)), "Rows 1 and 2 are the same visit"),
        (lambda t: t.assign(year="y" + t["year"].astype(str)), "in what order"),
        (lambda t: t.assign(year=t["year"].replace(2004, 2010)), "2010. If a season was left out"),
        (lambda t: t.assign(year=t["year"].mask(t.index == 7)), "'year' is empty at row 7"),
        (lambda t: t.assign(year=2001, visit=t.index), "has one season"),
        (lambda t: t.assign(time=t["wind"]), "Rename the column 'time'"),
        (lambda t: t.drop(columns="detected"), "no column 'detected'"),
    ],
)
def test_doubtful_tables_are_refused(survey, change, message):
    model = DynamicOccupancy("~ forest", "~ time", detection="~ wind")
    with pytest.raises(ValueError, match=message):
        jh.fit(model, change(survey[1]))


def test_a_fitted_model_keeps_its_first_season(survey):
    model, table = survey
    later = table[table["year"] > 2001]
    blank = table.assign(detected=later["detected"])
    assert_allclose(model.log_likelihood(later), model.log_likelihood(blank))
    with pytest.raises(ValueError, match="has 2000, but the model's seasons start"):
        model.log_likelihood(table.assign(year=table["year"] - 1))


def test_categories_hide_neither_a_gap_nor_a_wrong_order():
    model, table = DynamicOccupancy(), pd.DataFrame({"site": "a", "detected": [1, 1, 0]})
    for ordered in False, True:
        years = table.assign(year=pd.Categorical([2001, 2002, 2005], ordered=ordered))
        assert model.read(years, {"interval": 1}).seasons == (2001, 2002, 2003, 2004, 2005)
        with pytest.raises(ValueError, match="pass interval="):
            model.read(years, {})
    months = pd.Categorical([1, 11, 12], [11, 12, 1], ordered=True)
    assert model.read(table.assign(year=months), {}).seasons == (11, 12, 1)
    with pytest.raises(ValueError, match="ordered=True"):
        model.read(table.assign(year=pd.Categorical(["S1", "S2", "S10"])), {})


def test_a_known_state_says_nothing_of_a_season_without_a_row():
    table = pd.DataFrame({"site": [*"aaabb"], "year": [1, 2, 3, 1, 3], "detected": 0})
    table["truth"] = ["occupied", "occupied", None, "occupied", None]
    known = DynamicOccupancy().read(table, {"known_states": "truth"}).cells("truth")
    assert_array_equal(pd.notna(known), [True, True, False, True, False, False])


def test_visits_keep_their_numbers_in_other_data():
    table = pd.DataFrame({"site": [*"aaabbb"], "visit": [1, 2, 3] * 2, "detected": 1})
    model = Occupancy(detection="~ Time")
    model = model.encode(model.read(table, {}))[0]
    later = model.read(table[1:3].assign(visit=[2, 5]), {})
    assert_array_equal(later.visits.cells("Time"), [1, 4])
    with pytest.raises(ValueError, match="Time has no value at 'x'"):
        model.read(table[:1].assign(visit="x"), {})
    with pytest.raises(ValueError, match="'Time' is missing at row 2"):
        Occupancy(detection="~ Time").prepare(table.assign(visit=[1, 2, np.nan, 1, 2, 3]))


def test_sites_without_a_visit_in_the_first_season_are_doubted():
    table = {"site": [*"aaabb"], "year": [1, 2, 3, 2, 3], "detected": [1, 0, 1, 1, 0]}
    model = DynamicOccupancy()
    model, data = model.encode(model.read(table, {}))
    assert model.doubt(data) is None
    assert "no site was visited in the first season, 1" in model.doubt(data.run_of_sequences(1, 2))
