import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxhmm as jh
from tests import oracles


@pytest.mark.parametrize("size", [1, 11])
def test_a_state_lost_in_one_piece_returns_in_a_later_one(schedule, size):
    state, transition = [1, 0], [[0.9, 0.1], [0, 1]]
    rows = np.array([[0, -1]] + 10 * [[-100, 0]] + 22 * [[0, -100]], float)
    expected = oracles.log_space(state, transition, rows)
    for start in range(0, len(rows), size):
        total, probs, state = jh.forward_online(
            state, transition, rows[start : start + size], schedule=schedule
        )
        assert_allclose(probs, expected.filtered[start : start + size], atol=1e-12)
    assert_allclose(total, expected.log_likelihood)


def test_ragged_streams_with_varying_transitions(rng):
    problems = [oracles.random_problem(rng, 9, 3, varying=True) for _ in range(2)]
    state, done = np.stack([initial for initial, _, _ in problems]), np.zeros(2, int)
    for lengths in ([4, 0], [0, 3], [1, 4], [4, 2]):
        moves, rows = np.full((2, 4, 3, 3), np.nan), np.full((2, 4, 3), np.nan)
        for b, (_, transition, log_emissions) in enumerate(problems):
            piece, into = slice(done[b], done[b] + lengths[b]), np.insert(transition, 0, np.nan, 0)
            moves[b, : lengths[b]], rows[b, : lengths[b]] = into[piece], log_emissions[piece]
        total, probs, state = jh.forward_online(state, moves, rows, lengths=lengths)
        done += lengths
    for b, problem in enumerate(problems):
        expected = oracles.log_space(*problem)
        assert_allclose(total[b], expected.log_likelihood)
        assert_allclose(probs[b, : lengths[b]], expected.filtered[-lengths[b] :])


def test_float32_total_does_not_drift_inside_a_scan():
    half, rows, n_pieces = jnp.full((2, 2), 0.5), jnp.full((2, 2), -0.1), 200_000

    def step(state, _):
        return jh.forward_online(state, half, rows).state, None

    state, _ = jax.lax.scan(step, jh.forward_online(half[0], half, rows).state, length=n_pieces - 1)
    assert_allclose(state.log_likelihood, -0.2 * n_pieces, rtol=1e-6)


@pytest.mark.usefixtures("x64")
def test_gradient_flows_through_the_state(rng):
    initial, transition, rows = oracles.random_problem(rng, 8, 2)

    def total(rows):
        state = jh.forward_online(initial, transition, rows[:4]).state
        return jh.forward_online(state, transition, rows[4:]).log_likelihood

    assert_allclose(jax.grad(total)(rows), oracles.log_space(initial, transition, rows).smoothed)


def test_a_state_of_another_shape_is_refused(rng):
    state = jh.forward_online(*oracles.random_problem(rng, 4, 2)).state
    with pytest.raises(ValueError, match=r"state is for streams of the shape \[2\].*\[3\]"):
        jh.forward_online(state, np.eye(3), np.zeros((4, 3)))
