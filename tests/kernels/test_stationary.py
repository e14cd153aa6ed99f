import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import null_space

from jaxhmm.kernels.stationary import log_stationary

pytestmark = pytest.mark.usefixtures("x64")


def stationary(matrix):
    with np.errstate(divide="ignore"):
        return np.exp(log_stationary(np.log(matrix)))


@pytest.mark.parametrize("n", [1, 2, 7])
def test_against_the_null_space(rng, n):
    matrix = rng.dirichlet(np.ones(n), n)
    expected = null_space(matrix.T - np.eye(n), rcond=1e-12)[:, 0]
    assert_allclose(stationary(matrix), expected / expected.sum())


def test_rare_states_keep_their_relative_accuracy():
    assert_allclose(stationary(np.array([[1, 1e-200], [1e-30, 1]])), [1, 1e-170], rtol=1e-12)


def test_transient_states_and_a_period():
    matrix = np.array([[0.5, 0.5, 0], [0, 0, 1], [0, 1, 0]])
    assert_allclose(stationary(matrix), [0, 0.5, 0.5])


def test_two_closed_groups_have_no_unique_distribution():
    assert np.isnan(stationary(np.array([[1, 0, 0], [0.3, 0.3, 0.4], [0, 0, 1]]))).all()
