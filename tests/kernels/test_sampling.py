import jax
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxhmm as jh
from tests import oracles


def test_paths_follow_the_posterior(rng, schedule):
    initial, transition, rows = oracles.random_problem(rng, 4, 3, varying=True)
    transition[1, 0] = [0.5, 0.5, 0]
    problem, n_samples = (initial, transition, rows / 4), 40_000
    paths = jh.sample_states(jax.random.key(1), *problem, n_samples=n_samples, schedule=schedule)
    counts = np.bincount(np.ravel_multi_index(paths.T, (3,) * 4), minlength=81)
    expected = n_samples * oracles.enumerate_paths(*problem).weights
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_the_schedule_does_not_change_the_path(rng):
    problem, key = oracles.random_problem(rng, 5000, 4), jax.random.key(2)
    sequential = jh.sample_states(key, *problem, schedule="sequential")
    assert_array_equal(jh.sample_states(key, *problem, schedule="chunked"), sequential)
    assert_array_equal(jh.sample_states(key, *problem, schedule="associative"), sequential)


def test_each_sequence_of_a_batch_has_its_own_draws(rng):
    initial, transition, rows = oracles.random_problem(rng, 30, 2)
    batch, lengths = np.stack([rows / 4] * 3), [30, 30, 10]
    paths = jh.sample_states(
        jax.random.key(3), initial, transition, batch, lengths=lengths, n_samples=2000
    )
    assert paths.shape == (2000, 3, 30)
    assert (paths[:, 0] != paths[:, 1]).any(axis=1).mean() > 0.99
    assert (paths[:, 2, 10:] == -1).all()
    expected = oracles.log_space(initial, transition, rows[:10] / 4).smoothed[:, 1]
    assert_allclose(paths[:, 2, :10].mean(0), expected, atol=0.04)
