"""Known parameters of the extensions are recovered from simulated data."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, stats

import jaxhmm as jh
from tests.models.test_extensions import (
    GROUPS,
    RATES,
    assert_recovers,
    generator,
    works_after_the_fit,
)


def test_membership_with_a_covariate_is_recovered(rng, tmp_path):
    table = pd.DataFrame({"id": np.arange(9000) // 30, "x": 0.0, "y": 0})
    table["size"] = rng.normal(size=300)[table["id"]]
    emissions = {"x": jh.Normal([0, 4], 1), "y": jh.Poisson([1, 3])}
    model = jh.MixedHMM(
        2, emissions, 2, GROUPS, "stationary", jh.param([0.5, 0.5], formula="~ size")
    )
    truth = jh.initialize(model, table, sequence="id").with_coefficients({"membership[1]: size": 2})
    table = table.assign(**truth.simulate(table, sequence="id").observations)
    model = jh.MixedHMM(2, {"x": jh.Normal(), "y": jh.Poisson()}, 2, None, "stationary", "~ size")
    fit = jh.fit(model, table, sequence="id", starts=2)
    restless = np.argmin(fit.model.transition[:, 0, 0])
    slope = {"membership[1]: size": 2 if restless else -2}
    assert_recovers(fit, slope | {f"group{restless}.transition[0, 1]": 0.6})
    works_after_the_fit(fit, tmp_path)


def test_two_scales_are_recovered_without_start_values(tmp_path):
    truth = jh.HierarchicalHMM(
        2,
        2,
        "day",
        {"depth": jh.Normal([0, 3, 1, 6], 1)},
        {"step": jh.Gamma([1, 4], 1)},
        coarse_transition=[[0.8, 0.2], [0.3, 0.7]],
        coarse_initial="stationary",
        fine_transition=GROUPS,
        fine_initial="stationary",
    )
    table = {"day": np.arange(4000) // 20}
    states, columns = truth.simulate(table)
    assert not np.ptp(truth.split(states)["coarse"].reshape(-1, 20), axis=1).any()
    model = jh.HierarchicalHMM(2, 2, "day", {"depth": jh.Normal()}, {"step": jh.Gamma()})
    fit = jh.fit(model, table | columns, starts=4)
    assert fit.log_likelihood > truth.log_likelihood(table | columns)
    assert_allclose(np.sort(fit.model.emissions["depth"].mean), [0, 1, 3, 6], atol=0.15)
    assert fit.pseudo_residuals()["step"].count() == 200
    works_after_the_fit(fit, tmp_path)


def test_exactly_timed_deaths_are_simulated_with_their_times(rng, tmp_path):
    table = pd.DataFrame({"id": np.arange(6000) // 4, "t": np.cumsum(rng.uniform(0.5, 2, 6000))})
    emissions = {
        "seen": jh.Categorical([[0.9, 0.1, 0], [0.2, 0.8, 0], [0, 0, 1]], ["a", "b", "dead"])
    }
    truth = jh.ContinuousTimeHMM(3, emissions, RATES, "observed", exact=2)
    options = {"sequence": "id", "time": "t"}
    drawn = truth.simulate(table.assign(seen="a"), **options).observations
    table = table.assign(seen=drawn["seen"], t=table["t"] - drawn["entered_earlier"])
    ends = table[table["seen"] == "dead"].groupby("id")["t"].min() - table.groupby("id")["t"].min()
    survival = linalg.expm(generator(RATES) * 0.4)[0, :2].sum()
    assert abs((ends < 0.4).mean() - (1 - survival)) < 0.02

    fit = jh.fit(truth, table, starts=1, **options)
    assert_recovers(fit, {"rates[0, 1]": 0.5, "rates[1, 2]": 0.4, "seen.probs[1, 0]": 0.2})
    values = fit.bootstrap(8).values()["rates[1, 2]"]
    assert abs(values.mean() - fit.model.rates[1, 2]) < 1.5 * fit.estimates()["se"]["rates[1, 2]"]
    assert fit.pseudo_residuals()["seen"][table["seen"] == "dead"].isna().all()
    fit.save(tmp_path / "fit")
    assert_array_equal(jh.load(tmp_path / "fit").viterbi(table), fit.viterbi())


@pytest.mark.usefixtures("optimised")
def test_a_skewed_density_with_two_peaks_is_recovered(rng):
    states = np.cumsum(rng.random(2000) < 0.05) % 2
    near, far = stats.gamma(4, 1.5, 0.45), stats.norm(7.5, 0.8)
    peaks = np.where(rng.random(2000) < 0.6, near.rvs(2000, rng), far.rvs(2000, rng))
    x = np.where(states, peaks, rng.normal(size=2000))
    fit = jh.fit(jh.HMM(2, jh.Spline(k=20)), x, starts=1)

    grid = np.linspace(-3, 10, 500)
    wanted = np.c_[stats.norm.pdf(grid), 0.6 * near.pdf(grid) + 0.4 * far.pdf(grid)]
    found = np.exp(fit.model.emissions.log_prob(grid[:, None]))
    assert fit.converged
    assert (np.trapezoid(abs(found - wanted), grid, axis=0) / 2 < 0.05).all()
    normal, shaped = fit.effective_df.values()
    assert 2 <= normal < 3.5 < 5 < shaped < 12
    assert_allclose(fit.n_params, 3 + normal + shaped)
    assert (fit.viterbi() == states).mean() > 0.98
    assert stats.kstest(fit.pseudo_residuals().x, "norm").pvalue > 0.05

    # The states are all but known, so their means have about the errors of plain averages.
    means = fit.estimates(lambda model: model.emissions.means())
    assert_allclose(means.estimate, [x[states == k].mean() for k in (0, 1)], atol=0.03)
    assert_allclose(means.se, [stats.sem(x[states == k]) for k in (0, 1)], rtol=0.1)
