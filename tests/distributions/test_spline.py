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


@pytest.mark.usefixtures("optimised")
def test_a_skewed_density_with_two_peaks_is_recovered(rng):
    states = np.cumsum(rng.random(2000) < 0.05) % 2
    near, far = stats.gamma(4, 1.5, 0.45), stats.norm(7.5, 0.8)
    peaks = np.where(rng.random(2000) < 0.6, near.rvs(2000, rng), far.rvs(2000, rng))
    x = np.where(states, peaks, rng.normal(size=2000))
    fit = jh.fit(jh.HMM(2, jh.Spline(k=20)), x, starts=1)

    grid = np.linspace(-3, 10, 500)
    wanted = np.c_[stats.norm.pdf(grid), 0.6 * near.pdf(grid) + 0.4 * far.pdf(grid)]
    found = np.exp(fit.model.emissions.log_prob(grid[:, None]))
    assert fit.converged
    assert (np.trapezoid(abs(found - wanted), grid, axis=0) / 2 < 0.05).all()
    normal, shaped = fit.effective_df.values()
    assert 2 <= normal < 3.5 < 5 < shaped < 12
    assert_allclose(fit.n_params, 3 + normal + shaped)
    assert (fit.viterbi() == states).mean() > 0.98
    assert stats.kstest(fit.pseudo_residuals().x, "norm").pvalue > 0.05

    # The states are all but known, so their means have about the errors of plain averages.
    means = fit.estimates(lambda model: model.emissions.means())
    assert_allclose(means.estimate, [x[states == k].mean() for k in (0, 1)], atol=0.03)
    assert_allclose(means.se, [stats.sem(x[states == k]) for k in (0, 1)], rtol=0.1)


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
