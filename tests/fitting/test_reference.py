"""Fits to real data, against momentuHMM and HiddenMarkov."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxhmm as jh

CASES = [f"caracara_gamma{n}" for n in (2, 3, 4)] + [
    f"earthquakes_{n}state_{initial}" for n in (2, 3) for initial in ("free", "stationary")
]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.usefixtures("optimised")
def test_matches_the_peer(reference, name):
    case, decoded = reference.case(name), reference.decoded(name)
    estimates, n = case["estimates"], case["model"]["n_states"]
    ((column, values),) = estimates["streams"].items()
    family = jh.Gamma if column == "vdba" else jh.Poisson
    x, is_free = reference.table(name.split("_")[0])[column], name.endswith("free")

    initial = estimates["initial_at_t1"] if is_free else "stationary"
    peer = jh.HMM(n, family(*values.values()), estimates["transition_matrix"], initial)
    assert_allclose(peer.log_likelihood(x), case["loglik"], rtol=0, atol=1e-6)
    assert_allclose(peer.smooth(x).probs, decoded.filter(like="prob"), atol=1e-8)
    assert_array_equal(peer.viterbi(x).states + 1, decoded["viterbi"])

    fit = jh.fit(jh.HMM(n, family(), initial=None if is_free else "stationary"), x)
    assert fit.converged
    assert fit.n_params == case["n_parameters"]
    assert_allclose([fit.log_likelihood, fit.aic], [case["loglik"], case["aic"]], rtol=0, atol=1e-3)
    fitted = [getattr(fit.model.emissions, name) for name in fit.model.emissions.declared]
    assert_allclose(fitted, list(values.values()), rtol=1e-3)
    assert_allclose(fit.model.transition, estimates["transition_matrix"], atol=1e-3)
    assert_allclose(fit.state_probs(), decoded.filter(like="prob"), atol=2e-3)

    residuals = fit.pseudo_residuals(given="others" if is_free else "earlier", ties="middle")
    assert_allclose(residuals["x"], decoded[f"res_{column}"], atol=5e-3)
    if not is_free:
        errors = case["standard_errors"]
        expected = np.r_[
            np.ravel(list(errors["streams"][column].values())),
            np.ravel(errors["transition_matrix"]),
        ]
        table = fit.estimates()
        table = pd.concat(
            [
                *(table.filter(like=f"{x}[", axis=0) for x in family().declared),
                table.filter(like="transition", axis=0),
            ]
        )
        if name == "caracara_gamma4":
            # The peer's 0.003634 is off. This is from central differences of a NumPy filter.
            expected[table.index.get_loc("transition[0, 2]")] = 0.0035599
        is_interior = (table["note"] == "").to_numpy()
        assert (table["estimate"][~is_interior] < 1e-5).all()
        assert_allclose(table["se"][is_interior], expected.astype(float)[is_interior], rtol=0.02)


@pytest.mark.usefixtures("optimised")
def test_the_caracara_tutorial_from_any_seed(reference):
    x = reference.table("caracara")["vdba"]
    for seed in range(20):
        fit = jh.fit(jh.HMM(n_states=4, emissions=jh.Gamma(), initial="stationary"), x, seed=seed)
        assert_allclose(fit.log_likelihood, 11731.306, rtol=0, atol=0.01)
        assert fit.n_params == 20
        states = fit.viterbi()
        assert_array_equal(np.round(100 * np.bincount(states) / len(x)), [31, 27, 27, 14])
        assert np.mean(fit.state_probs().argmax(1) == states) > 0.95


def with_unobserved_first_rows(table):
    firsts = table.groupby("id", sort=False).head(1).assign(step=np.nan, angle=np.nan)
    return pd.concat([firsts, table]).sort_index(kind="stable")


def peer_setting(reference, name):
    """The table in jaxhmm's conventions, its sequence column, its families and its covariate."""
    if name.startswith("speed"):
        table, covariate = reference.table("speed"), "pacc" if name.endswith("pacc") else None
        table["pacc"] = table.groupby("series")["pacc"].shift()
        return table, "series", {"rt": jh.Normal, "correct": jh.Bernoulli}, covariate
    table = reference.table("elk_steps")
    if name.endswith("hmmtmb"):
        table["dist_water_std"] = table.groupby("id")["dist_water_std"].shift()
    table = with_unobserved_first_rows(table) if name.endswith("momentuhmm") else table

    def inflated_gamma(mean=None, sd=None, zero_mass=None):
        return jh.ZeroInflated(jh.Gamma(mean, sd), zero_mass)

    return (
        table,
        "id",
        {"step": inflated_gamma, "angle": jh.VonMises},
        "dist_water_std" if "water" in name else None,
    )


@pytest.mark.parametrize(
    "name",
    [
        "elk_2state",
        "elk_2state_water",
        "elk_2state_water_hmmtmb",
        "elk_2state_water_momentuhmm",
        "speed_2state",
        "speed_2state_pacc",
    ],
)
def test_tables_match_the_peer(reference, name):
    case = reference.case(name)
    (table, sequence, families, covariate) = peer_setting(reference, name)
    estimates, formula = case["estimates"], covariate and f"~ {covariate}"
    emissions = {
        column: family(**estimates["streams"][column]) for column, family in families.items()
    }
    initial = estimates.get("initial_at_t1") or estimates["initial_one_step_before_t1"]
    peer = jh.initialize(
        jh.HMM(2, emissions, formula or estimates["transition_matrix"], initial),
        table,
        sequence=sequence,
    )
    for term, logits in estimates["transition_coefficients"].items() if covariate else ():
        suffix = "" if term == "intercept" else f": {term}"
        peer = peer.with_coefficients(
            {f"transition[{i}, {1 - i}]{suffix}": logits[i][1 - i] - logits[i][i] for i in (0, 1)}
        )
    assert_allclose(
        peer.log_likelihood(table, sequence=sequence), case["loglik"], rtol=0, atol=1e-6
    )
    probs = peer.smooth(table, sequence=sequence).probs[~table.index.duplicated("last")]
    assert_allclose(probs, reference.decoded(name).filter(like="prob"), atol=1e-7)

    fit = jh.fit(
        jh.HMM(2, {column: family() for column, family in families.items()}, formula),
        table,
        sequence=sequence,
    )
    assert fit.converged
    assert fit.n_params == case["n_parameters"]
    assert fit.log_likelihood > case["loglik"] - 1e-4
    if name == "elk_2state_water_hmmtmb":
        expected = case["standard_errors"]["transition_coefficients"]["dist_water_std"]
        errors = jh.fit(peer, table, sequence=sequence, starts=1).estimates()["se"]
        assert_allclose(
            errors.filter(like="dist_water"), [expected[0][1], expected[1][0]], rtol=0.02
        )
    elif name.startswith("elk"):
        at_peer = jh.fit(peer, table, sequence=sequence, starts=1)
        residuals = at_peer.pseudo_residuals(given="earlier", ties="upper")
        residuals, expected = residuals[~table.index.duplicated("last")], reference.decoded(name)
        assert_allclose(residuals["step"], expected["res_step"], atol=5e-3)
        is_given = expected["res_angle"].notna().to_numpy()
        assert_allclose(residuals["angle"][is_given], expected["res_angle"][is_given], atol=5e-3)
