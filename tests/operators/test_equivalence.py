"""Every operator in every kernel, against the oracle on its dense equivalent."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxhmm as jh
from jaxhmm.kernels.rowwise import PerRow
from tests import oracles
from tests.operators.cases import CASES

pytestmark = pytest.mark.usefixtures("x64")
N_STEPS = 9


def close(actual, desired):
    assert_allclose(actual, desired, rtol=1e-9, atol=1e-11, equal_nan=False)


def by_values(matrix, values, pairs):
    """The expected uses of each value. A matrix is linear in each, so doubling one adds its part."""
    arrays, structure = jax.tree.flatten(values)
    full = matrix(values)
    per_unit = np.divide(pairs, full, out=np.zeros_like(pairs), where=full > 0)
    counts = [np.zeros(x.shape) for x in arrays]
    for k, array in enumerate(arrays):
        for index in np.ndindex(array.shape):
            doubled = [x.copy() for x in arrays]
            doubled[k][index] *= 2
            counts[k][index] = (per_unit * (matrix(structure.unflatten(doubled)) - full)).sum()
    return structure.unflatten(counts)


def check_forward_kernels(problem, dense, **options):
    expected = oracles.log_space(*dense)
    filtered, backward = jh.forward(*problem, **options), jh.backward(*problem, **options)
    for total in jh.log_likelihood(*problem, **options), filtered[0], backward[0]:
        close(total, expected.log_likelihood)
    close(filtered.probs, expected.filtered)
    close(backward.log_beta, expected.log_beta)
    best = jh.viterbi(*problem, **options)
    close([best.log_prob, oracles.path_log_prob(*dense, best.states)], expected.best)


@pytest.mark.parametrize("schedule", ["sequential", "chunked"])
@pytest.mark.parametrize("name", CASES)
def test_constant(rng, name, schedule):
    operator, matrix = CASES[name](rng)
    initial, _, rows = oracles.random_problem(rng, N_STEPS, operator.n_states)
    problem, dense = (initial, operator, rows), (initial, matrix(operator.values), rows)
    check_forward_kernels(problem, dense, schedule=schedule)
    expected, smoothed = oracles.log_space(*dense), jh.smooth(*problem, schedule=schedule)
    close(smoothed.probs, expected.smoothed)
    counts = by_values(matrix, operator.values, expected.pairs.sum(0))
    jax.tree.map(close, smoothed.transition_counts, counts)
    g = jax.grad(lambda op: jh.log_likelihood(initial, op, rows, schedule=schedule))(operator)
    jax.tree.map(lambda g, v, c: close(g * v, c), g.values, operator.values, counts)
