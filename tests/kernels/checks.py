"""Holding every kernel against an oracle at once."""

import jax
import numpy as np
from numpy.testing import assert_allclose

import jaxhmm as jh
from tests import oracles


def padded(problem, n_steps):
    """The problem with NaN after its rows, so that problems of any length share a compilation."""
    initial, transition, log_emissions = map(np.asarray, problem)

    def pad(rows, size):
        return np.concatenate([rows, np.full((size - len(rows), *rows.shape[1:]), np.nan)])

    transition = pad(transition, n_steps - 1) if transition.ndim == 3 else transition
    return initial, transition, pad(log_emissions, n_steps)


def check_kernels(problem, schedule, dtype=np.float64, pad_to=None):
    problem = [np.asarray(x, dtype) for x in problem]
    expected, n_steps = oracles.log_space(*problem), len(problem[2])
    arguments = [x.astype(dtype) for x in padded(problem, pad_to)] if pad_to else problem
    options = {"schedule": schedule, "lengths": n_steps if pad_to else None}

    # Logarithms are good to their rounding, and so, in relative terms, are the probabilities.
    largest = np.abs(problem[2][np.isfinite(problem[2])]).max(initial=1)
    tolerance = 1e-9 if dtype == np.float64 else 1e-5 + 4e-7 * largest

    def close(actual, desired):
        assert actual.dtype == dtype
        assert_allclose(actual, desired, rtol=tolerance, atol=tolerance, equal_nan=False)

    filtered = jh.forward(*arguments, **options)
    backward = jh.backward(*arguments, **options)
    smoothed = jh.smooth(*arguments, **options, pairs=True)
    close(jh.log_likelihood(*arguments, **options), expected.log_likelihood)
    for result in (filtered, backward, smoothed):
        close(result.log_likelihood, expected.log_likelihood)
    close(filtered.probs[:n_steps], expected.filtered)
    close(backward.log_beta[:n_steps], expected.log_beta)
    close(smoothed.probs[:n_steps], expected.smoothed)
    close(smoothed.pair_probs[: n_steps - 1], expected.pairs)
    close(smoothed.transition_counts, expected.pairs.sum(0))

    best = jh.viterbi(*arguments, **options)
    drawn = jh.sample_states(jax.random.key(0), *arguments, **options)
    close(best.log_prob, expected.best)
    if expected.best == -np.inf:
        n_steps = 0
    else:
        close(dtype(oracles.path_log_prob(*problem, best.states[:n_steps])), expected.best)
        assert oracles.path_log_prob(*problem, drawn[:n_steps]) > expected.best - 50 - 2 * n_steps
    assert (best.states[n_steps:] == -1).all()
    assert (drawn[n_steps:] == -1).all()
    assert not filtered.probs[len(problem[2]) :].any()
    assert not smoothed.probs[n_steps:].any()
    assert not smoothed.probs[: len(problem[2])][np.isneginf(expected.log_joint)].any()
