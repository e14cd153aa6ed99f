"""Known parameters of the ecological models are recovered from simulated data."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxhmm as jh
from jaxhmm.ecology import (
    CormackJollySeber,
    Geolocation,
    Joint,
    JollySeber,
    Leslie,
    MultiSpeciesOccupancy,
    OpenSCR,
)
from tests.ecology.surveys import assert_recovers, design, simulated
from tests.ecology.test_leslie import SHARED, STAGES


def test_density_survival_and_recruitment_are_recovered():
    traps = pd.DataFrame(itertools.product(range(0, 500, 100), repeat=2), columns=["x", "y"])
    design = {"spacing": 70, "buffer": 260, "effort": 5}
    truth = {
        "density": 4e-4,
        "survival": 0.75,
        "entry": 0.3,
        "encounter_rate": 0.4,
        "scale": 65,
        "movement": 60,
    }
    counts = OpenSCR(traps, 4, **design, **truth).simulate().observations
    fit = jh.fit(OpenSCR(traps, 4, **design), counts, starts=1)
    table = fit.estimates()
    truth["alive_density | time=2"] = 4e-4 * (0.75 + 0.3) / 1.9
    rows = table.loc[list(truth)]
    assert (abs(rows.estimate - list(truth.values())) < 3 * rows.se).all()
    assert (rows.se < 0.3 * rows.estimate).all()
    for change, cause in ({"spacing": 100}, "too coarse"), ({"buffer": 150}, "beyond the buffer"):
        truth.pop("alive_density | time=2", None)
        assert cause in jh.initialize(OpenSCR(traps, 4, **design | change, **truth), counts).doubt(
            None
        )


def test_a_track_in_continuous_space_is_recovered(rng, tmp_path):
    def is_land(x, y):
        return np.hypot(x - 22, y - 22) < 6

    def measured(x, y):
        return {"warmth": 0.5 * y + np.sin(x / 6), "noon": x / 5}

    track = [np.array([15.0, 20.0])]
    for step in rng.normal(0, np.sqrt(2 * 0.4), (299, 2)):
        place = track[-1] + step
        is_refused = is_land(*place) or not ((place > -0.5) & (place < 39.5)).all()
        track.append(track[-1] if is_refused else place)
    track, sds = np.array(track), {"warmth": 0.6, "noon": 0.5}
    table = pd.DataFrame({k: rng.normal(x, sds[k]) for k, x in measured(*track.T).items()})
    table.loc[[0, 299], ["x", "y"]] = track[[0, -1]]

    axis = np.arange(40.0)
    grid = np.meshgrid(axis, axis)
    model = Geolocation(axis, axis, measured(*grid), max_step=4, land=is_land(*grid))
    fit = jh.fit(model, table, starts=1)
    assert fit.converged
    assert_recovers(fit.estimates(), {"diffusion": 0.4, "warmth.sd": 0.6, "noon.sd": 0.5})
    positions = fit.model.positions(table)
    errors = (positions[["x", "y"]] - track)[1:-1].to_numpy()
    assert np.hypot(*errors.T).mean() < 1.8
    assert_allclose((errors / positions[["sd_x", "sd_y"]][1:-1]).std(), 1, atol=0.25)

    faster = fit.model.with_coefficients({"diffusion": np.log(5)})
    assert "max_step cuts short" in faster.doubt(faster.prepare(table))
    drawn = fit.model.simulate(table).observations
    assert (drawn["x"][0], drawn["y"][0]) == (15, 20)
    assert not is_land(drawn["x"], drawn["y"]).any()
    assert_allclose(np.std(drawn["noon"] - drawn["x"] / 5), 0.5, rtol=0.2)
    fit.save(tmp_path / "fit")
    assert_allclose(jh.load(tmp_path / "fit").model.positions(table), positions)


def test_the_bootstrap_draws_new_animals_and_agrees_with_the_delta_method():
    states, data = JollySeber(0.8, 0.5, 0.3, intervals=[1] * 4).simulate({"freq": [500, 300]})
    assert (states[np.array([list(x) for x in data["ch"]]) == "1"] == 1).all()
    data["freq"] = np.where(np.arange(len(states)) % 20, 1, -1)
    fit = jh.fit(JollySeber(), data, starts=1)
    table, replicates = fit.estimates(), fit.bootstrap(40)
    assert abs(table.estimate["superpopulation"] - 800) < 3 * table.se["superpopulation"]
    assert replicates.estimates().se.tolist() == pytest.approx(table.se.tolist(), rel=0.45)
    assert (abs(replicates.values().mean() - table.estimate) < 0.7 * table.se).all()


def test_a_communitys_richness_and_diversity_are_recovered(x64):
    shares, occupancy = np.array([0.6, 0.4]), np.array([0.1, 0.6])
    truth = MultiSpeciesOccupancy(
        2, occupancy, [0.05, 0.3], [0.45, 0.2], [0.2, 0.5], shares, 1.0, season="year"
    )
    everything = simulated(truth, design(species=300, site=12, year=2, visit=3))
    table = everything[everything.groupby("species")["detected"].transform("any")]
    assert table["species"].nunique() < 260
    fit = jh.fit(MultiSpeciesOccupancy(season="year"), table, starts=1)

    relative = np.repeat(occupancy, [180, 120]) / 90
    present = everything.query("visit == 0").pivot(index=["species", "site"], columns="year")[
        "state"
    ]
    expected = {
        "richness": 300,
        "alpha_diversity[0]": 90,
        "beta_diversity[0, 1]": 300 / 90,
        "gamma_diversity[1, 0]": np.exp(stats.entropy(relative)),
        "gamma_diversity[2, 1]": 1 / np.sum(relative**2),
        "turnover[1]": np.sum(present[0] != present[1]) / np.sum(present[0] | present[1]),
    }
    estimates = fit.estimates()
    assert_recovers(estimates, expected)
    assert np.mean(fit.viterbi() == table["state"]) > 0.85

    replicates = fit.model.replicate(jax.random.key(0), fit.model.prepare(table), 20)
    assert_allclose(np.diff(replicates.ends).mean(), table["species"].nunique(), rtol=0.03)


def test_counts_and_histories_are_recovered_together():
    sites = pd.DataFrame({"site": np.repeat(range(4), 8)})
    counts = Leslie(STAGES, [0.4, 0.65], 0.8, [3, 4]).simulate(sites, sequence="site").observations
    marked = CormackJollySeber(0.65, 0.6, first_survival=0.4).simulate(["10000"] * 400)
    data = {"counts": sites.assign(**counts), "marks": marked.observations}
    models = {
        "counts": Leslie(STAGES, counted="adult", bounds=[36, 30]),
        "marks": CormackJollySeber(first_survival="~ 1"),
    }
    fit = jh.fit(Joint(models, SHARED), data, sequence={"counts": "site"}, starts=1)
    assert fit.converged
    assert fit.n_params == 6

    truth = {
        "survival[young]": 0.4,
        "survival[adult]": 0.65,
        "fecundity[adult]": 0.8,
        "growth_rate": 0.97,
    }
    rows = fit.estimates().loc[[f"counts.{name}" for name in truth]]
    assert (abs(rows.estimate - list(truth.values())) < 3 * rows.se).all()
    assert (rows.se < 0.4 * rows.estimate).all()

    values = {name.split(".")[1]: p.value for name, p in fit.model.parameters.items()}
    young, adult, fecundity, *sizes, detection = values.values()
    wide = Leslie(STAGES, [young, adult], fecundity, sizes, counted="adult", bounds=60)
    total = wide.log_likelihood(data["counts"], sequence="site")
    total = total + CormackJollySeber(adult, detection, first_survival=young).log_likelihood(
        data["marks"]
    )
    assert fit.log_likelihood == pytest.approx(total, abs=1e-4)
    for decode in fit.viterbi, fit.sample_states:
        with pytest.raises(ValueError, match=r"fit\.model\.part"):
            decode()
