import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats
from scipy.special import expit

import jaxhmm as jh
from jaxhmm.fitting import stage
from tests import oracles

TRANSITION = np.array([[0.9, 0.1], [0.2, 0.8]])
MODEL = jh.HMM(2, jh.Normal())


def simulate(n_steps, seed=0):
    rng = np.random.default_rng(seed)
    states = oracles.simulate_states(rng, TRANSITION, n_steps)
    return states, rng.normal(np.array([0, 3.0])[states], np.array([1, 0.5])[states])


X = simulate(120)[1]


def test_reaches_the_maximum_that_scipy_finds():
    x = np.where(np.arange(120) % 9 == 4, np.nan, X)

    def cost(theta):
        a, b = expit(theta[4:])
        rows = np.nan_to_num(stats.norm.logpdf(x[:, None], theta[:2], np.exp(theta[2:4])))
        return -oracles.log_space(
            np.array([b, a]) / (a + b), [[1 - a, a], [b, 1 - b]], rows
        ).log_likelihood

    expected = optimize.minimize(cost, [0, 3, 0, -0.7, -2, -1.4])
    fit = jh.fit(jh.HMM(2, jh.Normal(), initial="stationary"), x)
    assert_allclose(fit.log_likelihood, -expected.fun, rtol=0, atol=1e-6)
    assert_allclose(fit.model.emissions.mean, expected.x[:2], atol=1e-3)
    assert (fit.converged, fit.n_params, fit.n_observations) == (True, 6, 107)
    assert_allclose(fit.bic, 2 * expected.fun + 6 * np.log(107))
    assert f"{fit.n_agreeing} of 10 starts" in repr(fit)
    assert fit.n_agreeing == np.isclose(fit.start_log_likelihoods, -expected.fun, 0, 0.01).sum() > 1


@pytest.mark.parametrize(
    ("family", "draw", "truth"),
    [
        (jh.Gamma, lambda rng, mean: rng.gamma(4, mean / 4), {"mean": [2, 9], "sd": [1, 4.5]}),
        (jh.Poisson, lambda rng, mean: rng.poisson(mean), {"rate": [2, 9]}),
    ],
)
def test_recovers_simulated_parameters(rng, family, draw, truth):
    states = oracles.simulate_states(rng, TRANSITION, 20_000)
    fit = jh.fit(jh.HMM(2, family()), draw(rng, np.array([2, 9])[states]), starts=3)
    for name, values in truth.items():
        assert_allclose(getattr(fit.model.emissions, name), values, rtol=0.04)
    assert_allclose(fit.model.transition, TRANSITION, atol=0.02)
    assert np.mean(fit.viterbi() == states) > 0.95


@pytest.mark.parametrize("pieces", [1, 5000])
def test_long_data_are_screened_without_losing_a_rare_state(pieces):
    x = simulate(150_000)[1]
    x[70_000:70_020] = 40 + X[:20]
    data = np.split(x, pieces)
    fit = jh.fit(jh.HMM(3, jh.Normal()), data)
    assert fit.converged
    assert_allclose(fit.model.emissions.mean, [0, 3, 40 + X[:20].mean()], atol=0.02)
    assert_allclose(fit.log_likelihood, fit.model.log_likelihood(data), rtol=1e-12)


def test_several_sequences_in_either_form():
    parts = [X[:50], X[50:51], X[51:]]
    padded = np.stack([np.pad(x, (0, 69 - len(x)), constant_values=np.inf) for x in parts])
    listed, fit = jh.fit(MODEL, parts), jh.fit(MODEL, padded, lengths=[50, 1, 69])
    assert_allclose([listed.log_likelihood, fit.log_likelihood], fit.model.log_likelihood(parts))
    states = fit.viterbi()
    assert_array_equal(states[states >= 0], listed.viterbi())
    assert_array_equal(listed.viterbi(parts[2]), states[2])


@pytest.mark.parametrize(("scale", "shift"), [(1e6, 0), (1e-6, 0), (1, 1e6)])
def test_units_do_not_matter(scale, shift):
    plain, scaled = jh.fit(MODEL, X), jh.fit(MODEL, scale * X + shift)
    assert scaled.converged
    assert_allclose(scaled.log_likelihood + len(X) * np.log(scale), plain.log_likelihood, atol=1e-5)
    assert_allclose(
        (scaled.model.emissions.mean - shift) / scale, plain.model.emissions.mean, atol=1e-4
    )


def test_seeds_and_numbering():
    first, again = jh.fit(MODEL, X, seed=1), jh.fit(MODEL, X, seed=1)
    assert_array_equal(first.start_log_likelihoods, again.start_log_likelihoods)
    for other in (jh.fit(MODEL, X, seed=2), jh.fit(jh.HMM(2, jh.Normal([3, 0], 1)), X, starts=1)):
        assert_allclose(other.model.emissions.mean, np.sort(first.model.emissions.mean), atol=1e-4)
        assert_allclose(other.model.transition, first.model.transition, atol=1e-4)


def test_states_that_are_exchangeable_with_each_other_are_sorted(rng):
    x = rng.normal(np.repeat([5, 0, 10, 0, 10, 5], 20))
    for seed in range(5):
        fit = jh.fit(jh.HMM(3, jh.Normal(), initial=[1, 0, 0]), x, seed=seed)
        assert_allclose(fit.model.emissions.mean, [5, 0, 10], atol=0.5)


def test_constrained_states_keep_their_meaning(rng):
    x = np.r_[rng.normal(5, 1, 60), rng.normal(0, 1, 60)]
    fit = jh.fit(jh.HMM(2, jh.Normal(sd=jh.fixed(1)), [[0.9, 0.1], [0, 1]], [1, 0]), x)
    assert_allclose(fit.model.emissions.mean, [x[:60].mean(), x[60:].mean()], atol=1e-3)
    assert_allclose(fit.model.transition, [[59 / 60, 1 / 60], [0, 1]], atol=1e-4)
    assert_array_equal(fit.model.emissions.sd, 1)
    assert fit.n_params == 3
    assert "Forbidden moves: 1 to 0" in repr(fit)


def test_a_probability_stuck_at_zero_comes_back():
    stuck = jh.HMM(2, jh.Normal([0, 3], 1), TRANSITION, [1e-40, 1])
    assert_allclose(
        jh.fit(stuck, X, starts=1).log_likelihood, jh.fit(MODEL, X).log_likelihood, atol=1e-5
    )


def test_one_state_is_a_plain_fit():
    fit = jh.fit(jh.HMM(1, jh.Normal()), X)
    assert_allclose(fit.log_likelihood, stats.norm.logpdf(X, X.mean(), X.std()).sum(), atol=1e-6)
    assert fit.n_params == 2


def test_float32():
    fit = jh.fit(MODEL, X, dtype="float32")
    assert fit.converged
    assert_allclose(fit.log_likelihood, jh.fit(MODEL, X).log_likelihood, atol=1e-3)


class TestAwkwardData:
    @pytest.mark.parametrize("rounding", [0, 1e-15])
    def test_a_collapsed_state_is_named_if_it_is_all_there_is(self, rng, rounding):
        with pytest.warns(RuntimeWarning, match="state 1 onto the value 5"):
            fit = jh.fit(MODEL, np.r_[5 + rounding * (np.arange(50) % 3), rng.normal(size=50)])
        assert not fit.converged
        assert np.isfinite(fit.state_probs()).all()

    def test_a_collapsed_state_never_beats_a_regular_maximum(self):
        x = np.r_[X[:-1], 9]
        fit = jh.fit(jh.HMM(2, jh.Normal([1, 9], [2, 1e-12])), x)
        assert fit.start_endings[0] == "collapsed"
        assert fit.converged
        assert fit.model.emissions.sd.min() > 0.1

    def test_a_bound_on_the_mean_does_not_hide_a_collapse(self, rng):
        model = jh.HMM(2, jh.VonMises(jh.param([0.7, 2], bounds=(0.01, 3)), 1))
        with pytest.warns(RuntimeWarning, match="state 1 onto the value 2"):
            fit = jh.fit(model, np.r_[np.full(50, 2), rng.uniform(0.1, 1.5, 50)], starts=4)
        assert not fit.converged

    def test_a_penalty_on_something_else_does_not_hide_a_collapse(self, rng):
        x = np.r_[np.full(50, 2), rng.uniform(0.1, 1.5, 50)]
        with pytest.warns(RuntimeWarning, match="state 1 onto the value 2"):
            jh.fit(jh.HMM(2, jh.VonMises([0.7, 2], 1)), x, starts=1, penalty=lambda m: m.initial[0])

    def test_a_bound_holds_a_state_open_on_one_value(self, rng):
        model = jh.HMM(2, jh.Normal([0, 5], jh.param(1, bounds=(1e-4, 9))))
        fit = jh.fit(model, np.r_[np.full(50, 5), rng.normal(size=50)], starts=1)
        assert fit.converged
        assert_allclose(fit.model.emissions.sd[1], 1e-4, rtol=1e-2)

    def test_a_state_that_nothing_visits(self):
        fit = jh.fit(jh.HMM(2, jh.Normal([0, 1e4], 1)), X, starts=1)
        assert_allclose(fit.model.transition.sum(1), 1)
        assert_allclose(fit.model.emissions.mean[0], X.mean(), atol=1e-4)
        assert not fit.viterbi().any()

    def test_an_impossible_start_leaves_the_others(self):
        fit = jh.fit(jh.HMM(2, jh.Normal([0, 1], 1e-300)), X)
        assert fit.start_endings[0] == "impossible"
        assert fit.converged

    def test_impossible_under_every_start(self):
        with pytest.raises(ValueError, match="impossible under every start, from row 2 on"):
            jh.fit(jh.HMM(2, jh.Normal(jh.fixed([0, 1]), jh.fixed(1e-300))), np.r_[0, 1, X[2:]])

    def test_running_out_of_evaluations_is_said(self):
        with pytest.warns(RuntimeWarning, match="Raise max_evaluations"):
            assert not jh.fit(MODEL, X, max_evaluations=2).converged


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (
            jh.HMM(2, jh.Gamma()),
            [1, 2, 0, 3],
            {},
            "0.0 at row 2. Mark a missing value as NaN. Exact zeros need jh.ZeroInflated",
        ),
        (jh.HMM(2, jh.Poisson()), [1, 2.5], {}, "whole numbers from 0 up, but the data have 2.5"),
        (MODEL, [np.nan] * 3, {}, "every row is missing"),
        (MODEL, X, {"starts": 0}, "starts must be a whole number"),
        (MODEL, X, {"dtype": "float16"}, "dtype must be"),
        (jh.HMM(1, jh.Poisson(jh.fixed(1))), [1, 2], {}, "nothing to estimate"),
    ],
)
def test_refusals_name_the_cause(model, data, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jh.fit(model, data, **options)


def test_data_of_like_size_need_no_second_compilation(caplog):
    jh.fit(MODEL, X)
    with jax.log_compiles():
        jh.fit(jh.HMM(2, jh.Normal()), 2 * X[:110])
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
        assert "Compiling" in caplog.text


def test_a_long_fit_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(stage, "PROGRESS_DELAY", 0)
    jh.fit(MODEL, X, progress=False)
    assert not capsys.readouterr().err
    jh.fit(MODEL, X)
    assert "Fitting" in capsys.readouterr().err
