"""Fits to real data, against momentuHMM and HiddenMarkov."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxhmm as jh

CASES = [f"caracara_gamma{n}" for n in (2, 3, 4)] + [
    f"earthquakes_{n}state_{initial}" for n in (2, 3) for initial in ("free", "stationary")
]


@pytest.mark.parametrize("name", CASES)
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
    fitted = [getattr(fit.model.emissions, name) for name in fit.model.emissions.names]
    assert_allclose(fitted, list(values.values()), rtol=1e-3)
    assert_allclose(fit.model.transition, estimates["transition_matrix"], atol=1e-3)


def test_the_caracara_tutorial_from_any_seed(reference):
    x = reference.table("caracara")["vdba"]
    for seed in range(20):
        fit = jh.fit(jh.HMM(n_states=4, emissions=jh.Gamma(), initial="stationary"), x, seed=seed)
        assert_allclose(fit.log_likelihood, 11731.306, rtol=0, atol=0.01)
        assert fit.n_params == 20
        states = fit.viterbi()
        assert_array_equal(np.round(100 * np.bincount(states) / len(x)), [31, 27, 27, 14])
        assert np.mean(fit.state_probs().argmax(1) == states) > 0.95
