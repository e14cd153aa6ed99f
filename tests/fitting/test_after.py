"""Standard errors, residuals and simulation."""

import jax
import numpy as np
import pandas as pd
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxhmm as jh
from tests import oracles
from tests.fitting.test_fit import TRANSITION, X
from tests.fitting.test_reference import peer_setting
from tests.models.test_custom import gaussian


def test_the_caracara_fit_names_its_three_boundaries(reference):
    x = reference.table("caracara")["vdba"]
    fit = jh.fit(jh.HMM(4, jh.Gamma(), initial="stationary"), x)
    table = fit.estimates()
    at_zero = ["transition[2, 0]", "transition[3, 0]", "transition[3, 1]"]
    assert table.query("note != ''")["note"].to_dict() == dict.fromkeys(at_zero, "boundary")
    assert (table.dropna().eval("0 < lower < estimate < upper < 1")).all()


def test_elk_against_momentuhmm(reference):
    name = "elk_2state_water_momentuhmm"
    (table, _, _, _), case = peer_setting(reference, name), reference.case(name)
    streams = case["estimates"]["streams"]
    families = {
        "step": jh.ZeroInflated(jh.Gamma(streams["step"]["mean"], streams["step"]["sd"])),
        "angle": jh.VonMises(**streams["angle"]),
    }
    fit = jh.fit(jh.HMM(2, families, "~ dist_water_std"), table, sequence="id", starts=1)
    errors, expected = fit.estimates()["se"], case["standard_errors"]
    slopes = np.array(expected["transition_coefficients"]["dist_water_std"])[[0, 1], [1, 0]]
    assert_allclose(errors.filter(like="dist_water_std"), slopes.astype(float), rtol=0.02)
    assert_allclose(
        errors.filter(like="angle.mean"), expected["streams"]["angle"]["mean"], rtol=0.02
    )
    assert fit.estimates().loc["step.zero_mass[1]", "note"] == "boundary"


def test_what_cannot_be_estimated_is_named_and_the_rest_keep_their_errors(rng):
    """A covariate of order 1e6, its twin, and one that separates a transition."""
    states = np.arange(400) // 20 % 2
    cue, temp = np.diff(states, prepend=0) == 1, rng.normal(size=400)
    columns = {
        "y": rng.normal(6 * states + temp),
        "a": 1e6 * (temp + 9),
        "b": temp,
        "twin": temp,
        "cue": cue,
    }
    model = jh.HMM(
        2, {"y": jh.Normal({0: "~ a", 1: "~ b + twin"})}, {(0, 1): "~ cue"}, jh.fixed([1, 0])
    )
    fit = jh.fit(model, columns, starts=1)
    table = fit.estimates()
    named = {"y.mean[1]: b", "y.mean[1]: twin", "transition[0, 1]", "transition[0, 1]: cue"}
    assert set(table.query("note != ''").index) == named
    line = stats.linregress(columns["a"][states == 0], columns["y"][states == 0])
    assert_allclose(
        table.loc["y.mean[0]: a", ["estimate", "se"]].astype(float),
        [line.slope, line.stderr],
        rtol=0.01,
    )
    both = fit.estimates(
        lambda m: {"sum": m.coefficients["y.mean[1]: b"] + m.coefficients["y.mean[1]: twin"]}
    )
    line = stats.linregress(temp[states == 1], columns["y"][states == 1])
    assert_allclose(
        both.loc["sum", ["estimate", "se"]].astype(float), [line.slope, line.stderr], rtol=0.01
    )


def test_a_custom_model_has_errors_residuals_and_simulations():
    model = gaussian(
        [0, 2.0],
        cdf=lambda p, x: jax.scipy.stats.norm.cdf(x, p.mean, p.sd),
        draw=lambda key, p, _, state: p.mean[state] + p.sd * jax.random.normal(key),
    )
    fit = jh.fit(model, X, starts=1)
    mean, sd, moves = fit.model.mean, fit.model.sd, fit.model.moves

    def log_likelihood(theta):
        a, b = theta[3:]
        logs = stats.norm.logpdf(X[:, None], theta[:2], theta[2])
        return oracles.log_space(
            np.array([b, a]) / (a + b), [[1 - a, a], [b, 1 - b]], logs
        ).log_likelihood

    theta = np.r_[mean, sd, moves[0, 1], moves[1, 0]]
    hessian = oracles.central_differences(
        lambda t: oracles.central_differences(log_likelihood, t, 1e-4), theta, 1e-4
    )
    rows = ["mean[0]", "mean[1]", "sd", "moves[0, 1]", "moves[1, 0]"]
    assert_allclose(
        fit.estimates().loc[rows, "se"], np.sqrt(np.linalg.inv(-hessian).diagonal()), rtol=1e-3
    )

    logs = stats.norm.logpdf(X[:, None], mean, sd) * (np.arange(len(X)) != 5)[:, None]
    weights = oracles.log_space(jh.stationary(moves), moves, logs).smoothed[5]
    assert_allclose(
        fit.pseudo_residuals()["x"][5], stats.norm.ppf(weights @ stats.norm.cdf(X[5], mean, sd))
    )
    states, x = fit.model.simulate(4000)
    assert stats.kstest((x - mean[states]) / sd, "norm").pvalue > 0.01


def test_simulated_data_have_normal_residuals_whatever_the_rows_order(rng):
    families = {
        "count": jh.ZeroInflated(
            jh.Poisson(jh.param([1, 9], formula="~ offset(log(effort))")), 0.2
        ),
        "call": jh.Categorical([[0.7, 0.3], [0.1, 0.9]], labels=["low", "high"]),
        "place": jh.MultivariateNormal(
            [[0, 0], [1, 2]], [[1, 0.5], [0.5, 1]], columns=["east", "north"]
        ),
    }
    table = pd.DataFrame({"id": np.arange(3000) % 2, "effort": rng.uniform(1, 2, 3000)})
    blank = {"count": 0, "call": "low", "east": 0, "north": 0}
    model = jh.initialize(
        jh.HMM(2, families, TRANSITION, [0.5, 0.5]), table.assign(**blank), sequence="id"
    )
    states, columns = model.simulate(table, sequence="id")
    assert list(columns) == list(blank)
    assert_allclose(np.mean(states[2:] != states[:-2]), 2 / 15, atol=0.02)
    table = table.assign(**columns)
    fit = jh.fit(model, table, sequence="id", starts=1)
    residuals = fit.pseudo_residuals()
    assert min(stats.kstest(residuals[name], "norm").pvalue for name in blank) > 0.01
    alone = fit.pseudo_residuals(table[1::2].assign(east=table["east"].mask(table.index == 1, 1e3)))
    assert 500 < alone["east"][0] < np.inf
    assert_allclose(alone["north"][50:], residuals["north"][1::2][50:])


def test_an_operator_is_simulated_without_a_matrix():
    ring = jh.Banded([0.3, 0.7], [0, 1], 5000, edges="wrap")
    states, x = jh.HMM(
        5000, jh.Normal(np.arange(5000), 1e-3), jh.fixed(ring), np.full(5000, 1 / 5000)
    ).simulate(400)
    assert_array_equal(np.round(x), states)
    assert_allclose(np.bincount(np.diff(states) % 5000) / 399, [0.3, 0.7], atol=0.07)
