"""Sequences of many blocks, where chunks are guessed, repaired or given up."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxhmm as jh
from tests import oracles
from tests.kernels.checks import check_kernels

N, STEPS = 6, 4999
ADVANCE = np.roll(np.eye(N), 1, axis=1)
LEFT_TO_RIGHT = (
    0.999 * np.eye(N) + 0.001 * np.eye(N, k=1) + np.diag(0.001 * (np.arange(N) == N - 1))
)

# The transition matrix, and how many standard deviations the means are apart.
CHAINS = {
    "forgetful": (0.9 * np.eye(N) + 0.1 / N, 2),
    "slow": (0.99 * np.eye(N) + 0.01 / N, 0.5),
    "sticky": (0.9999 * np.eye(N) + 0.0001 / N, 0.05),
    "sharp ring": (0.8 * np.eye(N) + 0.2 * ADVANCE, 40),
    "periodic": (ADVANCE, 0.1),
    "left to right": (LEFT_TO_RIGHT, 2),
    "frozen": (np.eye(N), 1),
    "uninformative": (np.full((N, N), 1 / N), 0),
}


def observed(rng, transition, spacing):
    x = spacing * oracles.simulate_states(rng, transition, STEPS) + rng.normal(size=STEPS)
    return -0.5 * (x[:, None] - spacing * np.arange(N)) ** 2


def test_chains_that_forget_slowly_or_never(rng, schedule):
    for transition, spacing in CHAINS.values():
        log_emissions = observed(rng, transition, spacing)
        check_kernels((np.full(N, 1 / N), transition, log_emissions), schedule)
    # Read backwards, the data call for states that were left thousands of nats behind.
    check_kernels((np.eye(N)[0], LEFT_TO_RIGHT, observed(rng, LEFT_TO_RIGHT, 2)[::-1]), schedule)


@pytest.mark.parametrize(("n", "varying"), [(12, True), (19, False), (70, False)])
def test_more_states(rng, n, varying):
    check_kernels(oracles.random_problem(rng, 2111, n, varying), "auto")


def test_viterbi_follows_one_path_through_ties_at_every_boundary(schedule):
    # Every path that never stays put is a best one; joining two of them would stay put somewhere.
    problem = np.full(N, 1 / N), (1 - np.eye(N)) / (N - 1), np.zeros((STEPS, N))
    states, log_prob = jh.viterbi(*problem, schedule=schedule)
    assert np.diff(states).all()
    assert_allclose(log_prob, -np.log(N) - (STEPS - 1) * np.log(N - 1))


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.usefixtures("optimised")
def test_float32_holds_its_error_over_ten_million_rows(rng, schedule, constant):
    # With equal rows in Γ the observations are independent, so the answer has a closed form.
    n_steps, weights = 10_000_000, np.float32([0.25, 0.75])
    log_emissions = -3 * rng.random((1 if constant else n_steps, 2), np.float32)
    log_emissions = np.broadcast_to(log_emissions, (n_steps, 2)).copy()
    exact = np.log(np.exp(np.float64(log_emissions)) @ weights).sum()
    result = jh.log_likelihood(weights, np.tile(weights, (2, 1)), log_emissions, schedule=schedule)
    assert result.dtype == np.float32
    assert abs(float(result) - exact) < 1e-6 * max(abs(exact), n_steps)
