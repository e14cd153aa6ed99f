"""Every kernel on every schedule, against enumeration and a log-space oracle."""

import hypothesis.extra.numpy as hnp
import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_allclose

import jaxhmm as jh
from tests import oracles
from tests.kernels.checks import check_kernels, padded

INF = np.inf
LONGEST = 37  # divides into no number of chunks
ABSORBING = [[0.9, 0.1], [0, 1]]

PITFALLS = {
    "unlikely but certain": ([1, 0], np.eye(2), [[-50, 0]], -50),
    "underflow at once": ([1, 0], ABSORBING, [[-800, 0], [0, -1]], -800.0652983359988),
    "a lost state returns": (
        [1, 0],
        ABSORBING,
        [[0, -1]] + 10 * [[-100, 0]] + 20 * [[0, -100]],
        -1003.1608154697346,
    ),
    "impossible row": ([0.5, 0.5], ABSORBING, [[0, -1], [-INF, -INF], [0, 0]], -INF),
    "impossible move": ([0, 1], ABSORBING, [[0, 0], [0, -INF]], -INF),
    "never mixing": ([0.5, 0.5], np.eye(2), [[0, 0], [0, -200]], np.log(0.5)),
    "first row overrules": (
        [0.7, 0.3],
        np.full((2, 2), 0.5),
        [[-9, 0]],
        np.log(0.3 + 0.7 / np.e**9),
    ),
    "rows that lose mass": ([1, 0], [[0.5, 0], [0, 0.5]], np.zeros((30, 2)), 29 * np.log(0.5)),
    "all paths tie": ([0.5, 0.5], [[0, 1], [1, 0]], np.zeros((LONGEST, 2)), 0),
}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_inputs_that_break_other_libraries(schedule, dtype):
    for name, (*problem, answer) in PITFALLS.items():
        assert_allclose(
            oracles.log_space(*problem).log_likelihood, answer, atol=1e-12, err_msg=name
        )
        check_kernels(problem, schedule, dtype, pad_to=LONGEST)


def distributions(shape):
    weights = st.sampled_from([0.0, 0.0, 1.0, 1.0, 3.0, 1e-3, 1e-20, 1e-36])
    rows = hnp.arrays(float, shape, elements=weights, fill=st.nothing())
    return rows.map(lambda x: x / np.maximum(x.sum(-1, keepdims=True), 1))


@st.composite
def extreme_problems(draw, n, varying, longest=LONGEST):
    n_steps = draw(st.integers(1, longest))
    scale = draw(st.sampled_from([0, 1, 30, 90, 400, 750]))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    # Runs of like rows drive a state far down and bring it back.
    runs = np.repeat(rng.integers(-1, 1, (n_steps, n)), rng.integers(1, 9, n_steps), axis=0)
    log_emissions = scale * runs[:n_steps] + draw(st.sampled_from([0, 1])) * rng.normal(
        size=(n_steps, n)
    )
    log_emissions[rng.random((n_steps, n)) < draw(st.sampled_from([0, 0, 0.1]))] = -INF
    matrices = draw(distributions((2, n, n)))
    transition = matrices[rng.integers(2, size=n_steps - 1)] if varying else matrices[0]
    return draw(distributions(n)), transition, log_emissions


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_extreme_values(schedule, dtype):
    @given(extreme_problems(2, varying=False))
    def check(problem):
        check_kernels(problem, schedule, dtype, pad_to=LONGEST)

    check()


def test_extreme_values_with_varying_transitions(schedule):
    @given(extreme_problems(3, varying=True))
    def check(problem):
        check_kernels(problem, schedule, pad_to=LONGEST)

    check()


def test_enumeration_of_all_paths(schedule):
    @settings(max_examples=50)
    @given(extreme_problems(3, varying=True, longest=6))
    def check(problem):
        expected, n_steps = oracles.enumerate_paths(*problem), len(problem[2])
        arguments, options = padded(problem, LONGEST), {"schedule": schedule, "lengths": n_steps}
        result = jh.smooth(*arguments, **options, pairs=True)
        assert_allclose(result.log_likelihood, expected.log_likelihood, rtol=1e-12, atol=1e-12)
        assert_allclose(result.probs[:n_steps], expected.smoothed, atol=1e-11)
        assert_allclose(result.pair_probs[: n_steps - 1], expected.pairs, atol=1e-11)
        assert_allclose(jh.viterbi(*arguments, **options).log_prob, expected.best, atol=1e-10)

    check()


@pytest.mark.parametrize(("n_steps", "n", "varying"), [(1, 2, True), (5, 1, False)])
def test_smallest_shapes(rng, schedule, n_steps, n, varying):
    check_kernels(oracles.random_problem(rng, n_steps, n, varying), schedule)
