import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import jaxhmm as jh
from jaxhmm import ecology, plot
from jaxhmm.plot.style import STATE_COLOURS

NAN, QUARTER = np.nan, np.pi / 2


def test_the_elk_track_gives_the_peers_steps_in_any_row_order(reference):
    track, expected = reference.table("elk_track"), reference.table("elk_steps")
    track["day"] = track.groupby("id").cumcount()
    shuffled = track.sample(frac=1, random_state=0)
    steps = ecology.steps_and_turns(
        shuffled, "easting", "northing", unit=1000, sequence="id", time="day"
    )
    assert_array_equal(steps.index, shuffled.index)
    steps = steps.sort_index()
    assert_allclose(steps["step"], expected["step"], atol=1e-9)
    assert_allclose(np.exp(1j * steps["angle"]), np.exp(1j * expected["angle"]), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "formula"), [("elk_2state", None), ("elk_2state_water", "~ dist_water")]
)
def test_the_ready_model_reaches_the_elk_maxima(reference, name, formula):
    track, case = reference.table("elk_track"), reference.case(name)
    steps = ecology.steps_and_turns(track, "easting", "northing", unit=1000, sequence="id")
    fit = jh.fit(ecology.StepAndTurn(transition=formula), steps, sequence="id")
    assert fit.converged
    assert fit.n_params == case["n_parameters"]
    assert fit.log_likelihood > case["loglik"] - 1e-4
    assert "step.zero_mass" in fit.model.parameters
    assert "step.mean" in fit.model.parameters


def test_missed_fixes_and_zero_steps_leave_out_what_needs_them():
    hours = [0, 1, 2, 3, 4, 5, 7, 8, 9, 10]
    x = [0, 3, 3, 3, 1, 1, 5, 6, NAN, 8]
    y = [0, 0, 4, 4, 4, 5, 5, 5, NAN, 5]
    steps = ecology.steps_and_turns({"t": hours, "x": x, "y": y}, time="t", interval=1)
    assert_allclose(steps["step"], [3, 4, 0, 2, 1, NAN, 1, NAN, NAN, NAN])
    assert_allclose(steps["angle"], [NAN, QUARTER, NAN, NAN, -QUARTER, *[NAN] * 5])
    assert_allclose(steps["heading"], [NAN, 0, QUARTER, NAN, np.pi, QUARTER, NAN, 0, NAN, NAN])


def test_longitude_and_latitude_follow_the_ellipsoid_across_the_date_line():
    track = {"lon": [179.5, -179.5, -179.5, NAN], "lat": [0, 0, 1, NAN]}
    steps = ecology.steps_and_turns(track, "lon", "lat", degrees=True)
    # A degree of WGS 84's equator, and the first of its meridian.
    assert_allclose(steps["step"], [6378137 * np.pi / 180, 110574.389, NAN, NAN], atol=1e-3)
    assert_allclose(steps["angle"], [NAN, QUARTER, NAN, NAN])
    over_the_pole = {"x": [0, 180, 180], "y": [80, 85, 70]}
    assert_allclose(ecology.steps_and_turns(over_the_pole, degrees=True)["angle"][1], 0, atol=1e-9)


@pytest.mark.parametrize(
    ("track", "keywords", "message"),
    [
        ({"location-long": [1], "y": [1]}, {"x": "location-long"}, "degrees=True or False"),
        ({"x": [1, 2], "y": [3, 120]}, {"degrees": True}, "120 at row 1, which is no latitude"),
        ({"x": [1, np.inf], "y": [3, 4]}, {}, "inf at row 1"),
        ({"x": [1, 2], "y": [3, 4], "ID": ["a", "b"]}, {}, "sequence='ID'"),
        ({"x": [1], "y": [3]}, {"unit": 0}, "unit must be"),
    ],
)
def test_doubtful_tracks_are_refused(track, keywords, message):
    with pytest.raises(ValueError, match=message):
        ecology.steps_and_turns(track, **keywords)


def test_simulated_tracks_have_the_steps_and_turns_that_were_drawn():
    model = ecology.StepAndTurn(
        step=jh.Gamma([0.5, 4], [0.3, 2]),
        angle=jh.VonMises([3, 0], [1, 6]),
        transition=[[0.9, 0.1], [0.2, 0.8]],
        initial="stationary",
    )
    fixes = pd.DataFrame({"id": np.tile(["a", "b"], 50)})
    tracks = ecology.simulate_tracks(model, fixes, start=(10, 20), sequence="id")
    states, drawn = model.simulate(fixes, sequence="id")
    assert_array_equal(tracks["state"], states)
    assert_allclose(tracks[["x", "y"]][:2], [[10, 20], [10, 20]])
    assert_allclose(tracks["step"], [*drawn["step"][:-2], NAN, NAN])
    assert_allclose(tracks["angle"], [NAN, NAN, *drawn["angle"][2:-2], NAN, NAN], atol=1e-9)
    assert "step.zero_mass" not in jh.initialize(ecology.StepAndTurn(), tracks[::2]).parameters


def test_the_map_joins_neither_two_animals_nor_across_a_missed_fix():
    x, y = [0, 10, 1, 11, NAN, 3], [0, 10, 0, 12, NAN, 0]
    ax = Figure().subplots()
    plot.decoded_track(x, y, [0, 1, 0, 0, 0, 0], ax, animals=list("ababaa"))
    first, second = ax.collections
    assert_allclose(first.get_segments(), [[[0, 0], [1, 0]]])
    assert_allclose(second.get_segments(), [[[10, 10], [11, 12]]])
    assert_allclose(second.get_color()[0], to_rgba(STATE_COLOURS[1]))
