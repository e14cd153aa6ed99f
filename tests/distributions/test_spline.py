"""Spline densities, against SciPy's B-splines and a known density."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.interpolate import BSpline

import jaxhmm as jh


def test_density_tails_mean_and_draws_are_those_of_a_b_spline(rng):
    model = jh.initialize(jh.HMM(2, jh.Spline(8, -1, 4)), rng.uniform(0, 3, 50))
    model = model.with_coefficients({name: rng.normal() for name in model.coefficients})
    family, x = model.emissions, np.r_[-1, 0, 3, 4, rng.uniform(-1, 4, 20)]
    draws = family.sample(jax.random.key(0), (4000,))
    for state, heights in enumerate(np.exp(family.constants)):
        density = BSpline(np.arange(-4.0, 8), heights, 3)
        once, twice = density.antiderivative(), density.antiderivative(2)

        def cdf(x, once=once):
            return once(x) - once(-1)

        assert_allclose(cdf(4), 1)
        assert_allclose(family.log_prob(x[:, None])[:, state], np.log(density(x)), atol=1e-12)
        assert_allclose(family.cdf(x[:, None])[:, state], cdf(x), atol=1e-12)
        with jax.enable_x64(True):
            upper = np.exp(family.tails(x[:, None])[1])[:, state]
        assert_allclose(upper, 1 - cdf(x), atol=1e-12)
        assert_allclose(family.means()[state], 4 * once(4) + once(-1) - twice(4) + twice(-1))
        assert stats.kstest(draws[:, state], cdf).pvalue > 0.01
    assert (family.log_prob(4.1) == -np.inf).all()


def test_a_state_that_is_narrower_than_the_splines_is_reported(rng):
    x = rng.normal(60.0 * (np.arange(2000) // 50 % 2))
    with pytest.warns(RuntimeWarning, match="too narrow for B-splines"):
        assert not jh.fit(jh.HMM(2, jh.Spline(k=20)), x, starts=1).converged


def test_limits():
    def limits(x):
        return jh.initialize(jh.HMM(1, jh.Spline()), x).emissions.limits

    assert limits([-5.0, 0, 5]) == (-6, 6)
    assert limits([0.5, 3, 10.5]) == (0, 11.5)
    with pytest.raises(ValueError, match=r"lower=0 and upper=2, but the data have 3\.0 at row 1"):
        jh.fit(jh.HMM(1, jh.Spline(lower=0, upper=2)), [1.0, 3.0])
    with pytest.raises(ValueError, match="must vary"):
        limits([1.0, 1.0])
    with pytest.raises(ValueError, match="lower under upper"):
        jh.Spline(lower=2, upper=1)
    with pytest.raises(ValueError, match="from 6 to 100, not 1000"):
        jh.Spline(k=1000)
