"""What a GPU or a TPU would compute, forced on the CPU."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_allclose
from scipy.linalg import null_space

import jaxhmm as jh
from jaxhmm.fitting import stage
from jaxhmm.kernels import arrays, mixing, plan, platforms, solve, stationary
from tests import oracles
from tests.devices.data import MODEL, observations
from tests.kernels.checks import check_kernels
from tests.kernels.test_exactness import PITFALLS, extreme_problems
from tests.operators.cases import CASES

LONGEST = 67  # just enough for chunks


def schedules(n_steps, n):
    rows = np.zeros((n_steps, n))
    densities = arrays.describe_densities(rows, rows)
    chain = arrays.make_chain(None, arrays.transition_term(np.eye(n), densities), densities, None)
    return [x.schedule for x in plan.make_plans(chain, "accelerator", platforms.CPU)]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_few_states(dtype):
    assert schedules(LONGEST, 2) == ["associative", "associative"]

    @settings(max_examples=50)
    @given(extreme_problems(2, varying=False, longest=LONGEST))
    def check(problem):
        check_kernels(problem, "accelerator", dtype, pad_to=LONGEST)

    check()
    for *problem, _ in PITFALLS.values():
        check_kernels(problem, "accelerator", dtype, pad_to=LONGEST)


def test_more_states_that_forget_slowly_or_never_or_underflow(rng):
    n, n_steps = 17, 1601
    assert schedules(n_steps, n) == ["chunked", "associative"]
    initial, forgetful, rows = oracles.random_problem(rng, n_steps, n)
    slow, one_way = 0.99 * np.eye(n) + 0.01 / n, 0.9 * np.eye(n) + 0.1 * np.eye(n, k=1)
    for transition, scale in (forgetful, 1), (slow, 0.1), (np.eye(n), 0.01), (one_way, 300):
        expected = oracles.log_space(initial, transition, scale * rows)
        result = jh.smooth(initial, transition, scale * rows, schedule="accelerator")
        assert_allclose(result.log_likelihood, expected.log_likelihood, rtol=1e-12)
        assert_allclose(result.probs, expected.smoothed, atol=1e-8)


@pytest.fixture
def forced(monkeypatch):
    def on_accelerator(function, inputs):
        return function(platforms.ACCELERATOR, inputs)

    for module in solve, stationary:
        monkeypatch.setattr(module, "for_platform", on_accelerator)
    for module in plan, solve, stage:
        monkeypatch.setattr(module, "expected_budget", lambda *_: platforms.ACCELERATOR)
    jax.clear_caches()
    yield
    jax.clear_caches()


def test_a_fit(rng, request):
    x = observations(rng, 100)
    on_cpu = jh.fit(MODEL, x, starts=1)
    request.getfixturevalue("forced")
    fit = jh.fit(MODEL, x, starts=2)
    assert fit.converged
    assert_allclose(fit.log_likelihood, on_cpu.log_likelihood, rtol=0, atol=1e-6)


@pytest.mark.usefixtures("forced", "x64")
class TestStationary:
    @pytest.mark.parametrize(("name", "most_squared"), [("sparse", 0), ("separable", 2048)])
    def test_values_and_slopes(self, rng, monkeypatch, name, most_squared):
        monkeypatch.setattr(mixing, "MOST_SQUARED_STATES", most_squared)
        operator, matrix = CASES[name](rng)

        def tilted(power):
            return operator.with_logits(jax.tree.map(lambda x: power * x, operator.logits()))

        def expected(power):
            balance = matrix(tilted(power).values).T - np.eye(operator.n_states)
            (probs,) = null_space(balance, 1e-12).T
            return probs / probs.sum()

        assert_allclose(jh.stationary(operator), expected(1), atol=1e-12)
        slopes = oracles.central_differences(expected, 1.0)
        for jacobian in jax.jacfwd, jax.jacrev:
            ours = jax.jit(jacobian(lambda power: jh.stationary(tilted(power))))(1.0)
            assert_allclose(ours, slopes, atol=1e-8)

    def test_rare_states_and_refusals(self):
        expected = 0.1 ** np.arange(200)
        probs = jh.stationary(jh.Banded(np.tile([0.2, 0.78, 0.02], (200, 1)), [-1, 0, 1]))
        assert_allclose(probs, expected / expected.sum(), rtol=1e-9)
        to_the_ends = np.where(np.arange(200)[:, None] < 100, [0.8, 0, 0.2], [0.2, 0, 0.8])
        for values in to_the_ends, np.tile([0, 1.0, 0], (200, 1)), np.full((200, 3), 0.3):
            with pytest.raises(ValueError, match="no single stationary distribution"):
                jh.stationary(jh.Banded(values, [-1, 0, 1]))


class TestFloat32:
    def test_the_caracara_maximum(self, reference):
        x = reference.table("caracara")["vdba"]
        fit = jh.fit(jh.HMM(4, jh.Gamma(), initial="stationary"), x, dtype="float32")
        assert fit.converged
        maximum = reference.case("caracara_gamma4")["loglik"]
        assert_allclose([fit.log_likelihood, fit.model.log_likelihood(x)], maximum, 0, atol=0.05)

    @pytest.mark.usefixtures("optimised")
    def test_ten_million_rows(self, rng):
        n_rows = 10**7
        states = np.cumsum(rng.random(n_rows) < 0.1) % 2
        x = 3.0 * states + rng.normal(size=n_rows)
        fit = jh.fit(jh.HMM(2, jh.Normal()), x, dtype="float32", starts=1)
        assert fit.converged
        truth = jh.HMM(2, jh.Normal([0, 3], [1, 1]), [[0.9, 0.1], [0.1, 0.9]], [0.5, 0.5])
        reached = fit.model.log_likelihood(x)
        # The maximum is above the truth by half a χ² on seven parameters.
        assert 0 < reached - truth.log_likelihood(x) < 15
        assert_allclose(fit.log_likelihood, reached, rtol=1e-6)
