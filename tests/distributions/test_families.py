import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxhmm as jh

pytestmark = pytest.mark.usefixtures("x64")

MEAN, SD = np.array([0.5, 3.0, 40.0]), np.array([2.0, 1.0, 0.5])
FAMILIES = {
    "normal": (jh.Normal(MEAN, SD), stats.norm(MEAN, SD), [np.inf]),
    "gamma": (
        jh.Gamma(MEAN, SD),
        stats.gamma((MEAN / SD) ** 2, scale=SD**2 / MEAN),
        [0, -1, np.inf],
    ),
    "poisson": (jh.Poisson(MEAN), stats.poisson(MEAN), [-1, 0.5, np.inf]),
}
each_family = pytest.mark.parametrize(
    ("family", "oracle", "outside"), FAMILIES.values(), ids=FAMILIES
)


def log_densities(family, x):
    constants = jax.tree.map(lambda c: c[:, None], family.constants())
    return family.log_densities(constants, np.asarray(x, float)[:, None])[..., 0]


@each_family
def test_against_scipy(rng, family, oracle, outside):
    x = oracle.rvs((20, 3), rng).ravel()
    expected = (oracle.logpdf if hasattr(oracle.dist, "pdf") else oracle.logpmf)(x[:, None])
    assert_allclose(log_densities(family, x), expected, rtol=1e-10, atol=1e-10)
    assert_allclose([family.means(), family.sds()], [oracle.mean(), oracle.std()])
    assert_array_equal(log_densities(family, outside), -np.inf)
    assert_array_equal(log_densities(family, [np.nan]), 0)


@each_family
def test_information_is_near_the_variance_of_the_score(rng, family, oracle, outside):
    for state, x in enumerate(oracle.rvs((20_000, 3), rng).T):
        scores = jax.jacfwd(log_densities)(family, x).parameters
        for name, information in family.information().items():
            variance = scores[name].coefficients[:, state, state].var()
            assert_allclose(np.broadcast_to(information, 3)[state], variance, rtol=0.2)


@pytest.mark.parametrize(
    ("family", "oracle"),
    [
        (jh.Gamma(37, 0.1), stats.gamma(370**2, scale=0.01 / 37)),
        (jh.Gamma(2, 1), stats.gamma(4, scale=0.5)),
        (jh.Poisson(1e5), stats.poisson(1e5)),
        (jh.Poisson(20), stats.poisson(20)),
    ],
)
def test_float32_keeps_its_digits_on_concentrated_data(rng, family, oracle):
    x = np.float32(oracle.rvs(1000, rng))
    expected = (oracle.logpdf if hasattr(oracle.dist, "pdf") else oracle.logpmf)(
        np.float64(x)
    ).sum()
    error = float(jh.HMM(1, family, [[1]], [1]).log_likelihood(x)) - expected
    assert abs(error) < 1e-6 * max(abs(expected), len(x))
