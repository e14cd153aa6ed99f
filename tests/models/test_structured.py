"""Operators as a model's transitions, against their dense equivalents."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jaxhmm as jh
from tests import oracles

RING = 0.8 * np.eye(4) + 0.2 * np.roll(np.eye(4), 1, 1)
MEANS = 2.0 * np.arange(4)


@pytest.mark.parametrize(("method", "initial"), [("lbfgs", "stationary"), ("em", None)])
def test_a_sparse_fit_is_the_dense_one(rng, method, initial):
    x = rng.normal(MEANS[oracles.simulate_states(rng, RING, 300)])
    ours, dense = (
        jh.fit(jh.HMM(4, jh.Normal(MEANS, 1), transition, initial), x, starts=1, method=own)
        for transition, own in (
            (jh.Sparse.from_scipy(sparse.csr_array(RING)), method),
            (RING, "lbfgs"),
        )
    )
    assert ours.converged
    assert ours.n_params == dense.n_params
    assert_allclose(ours.log_likelihood, dense.log_likelihood, rtol=0, atol=1e-5)
    assert_allclose(ours.model.transition.values, dense.model.transition[RING > 0], atol=1e-3)
    assert_allclose(ours.state_probs(), dense.state_probs(), atol=1e-3)


@pytest.mark.usefixtures("x64")
def test_fixed_and_traced_operators(rng):
    x = rng.normal(3, 2, 6)

    def model(stay, wrap=lambda operator: operator):
        ring = jh.Banded(jnp.array([stay, 1 - stay]), [0, 1], 4, edges="wrap")
        return jh.HMM(4, jh.Normal(MEANS, 1), wrap(ring), [1, 0, 0, 0])

    def expected(stay):
        matrix = stay * np.eye(4) + (1 - stay) * np.roll(np.eye(4), 1, 1)
        logs = model(0.5).emissions.log_prob(x[:, None])
        return oracles.enumerate_paths([1, 0, 0, 0], matrix, logs).log_likelihood

    assert_allclose(
        jax.grad(lambda stay: model(stay).log_likelihood(x))(0.8),
        oracles.central_differences(expected, 0.8),
    )
    assert not any("transition" in name for name in model(0.8, jh.fixed).coefficients)
    assert_allclose(model(0.8, jh.fixed).log_likelihood(x), expected(0.8))
