"""What matters with many states: underflow, hubs, memory and slow mixing."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import jaxhmm as jh
from jaxhmm.arithmetic import Bracketed, Leaky
from jaxhmm.kernels import api, memory
from jaxhmm.kernels.jobs import LogLikelihood, Smooth
from jaxhmm.kernels.plan import make_plan
from jaxhmm.kernels.rowwise import PerRow
from jaxhmm.kernels.solve import attempt
from jaxhmm.kernels.stationary import stationary
from jaxhmm.operators import Banded, Sparse, Stencil
from tests import oracles
from tests.operators.cases import grid_matrix

pytestmark = pytest.mark.usefixtures("x64")
SHAPE, KERNEL = (18, 30), np.outer([1, 2, 1], [1, 2, 1]) / 16
LAND = np.indices(SHAPE).sum(0) < 5


def position_densities(places, fix):
    return -8 * ((places - fix) ** 2).sum(1)


def tracking(rng, outlier):
    """Fixes so sharp that most cells underflow. An outlier lies where the chain cannot be."""
    fixes = rng.normal(np.linspace([5, 3], [12, 12], 14), 0.25)
    fixes[9, 1] += 18 * outlier
    places = np.indices(SHAPE).reshape(2, -1).T
    rows = np.array([position_densities(places, fix) for fix in fixes])
    return ~LAND.ravel() / (~LAND).sum(), Stencil(KERNEL, SHAPE, forbidden=LAND), rows


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_underflow_on_a_grid(rng, dtype):
    matrix = grid_matrix(KERNEL, SHAPE, ["reflect"] * 2, LAND)
    for outlier in False, True:
        initial, operator, rows = tracking(rng, outlier)
        problem = initial, operator, rows.astype(dtype)
        expected = oracles.log_space(initial, matrix, problem[2])
        # Logarithms are good to their rounding, and an outlier's are about 3,000.
        tolerance = 1e-9 if dtype == np.float64 else 1e-5 + 1e-3 * outlier
        close = functools.partial(assert_allclose, rtol=tolerance, atol=tolerance)
        close(jh.log_likelihood(*problem), expected.log_likelihood)
        close(jh.smooth(*problem).probs, expected.smoothed)
        close(jh.viterbi(*problem).log_prob, expected.best)

        def in_doubt(job, arithmetic, chain):
            return attempt(job, make_plan(chain, "auto"), arithmetic, chain).in_doubt

        for fast in (LogLikelihood(), Bracketed()), (Smooth(), Leaky()):
            assert api._on_arrays(functools.partial(in_doubt, *fast), *problem, None) == outlier


def test_nan_and_impossible_data(rng):
    initial, operator, rows = tracking(rng, False)
    rows[4] = np.where(LAND.ravel(), 0, -np.inf)
    result = jh.smooth(initial, operator, rows)
    assert result.log_likelihood == -np.inf
    assert not result.probs.any()
    assert not result.transition_counts.any()
    assert (jh.viterbi(initial, operator, rows).states == -1).all()

    broken = operator.with_values(np.where(KERNEL > 0.2, np.nan, KERNEL))
    assert np.isnan(jh.log_likelihood(initial, broken, np.zeros_like(rows)))
    assert np.isnan(jh.viterbi(initial, broken, np.zeros_like(rows)).log_prob)


def test_a_probability_too_small_for_float32_is_no_false_zero():
    rows = np.float32([[0, 0], [-500, 0]])
    total = jh.log_likelihood([1.0, 0], Banded([1, 1e-50], [0, 1], 2), rows)
    assert_allclose(total, np.log(1e-50), rtol=1e-6)


def test_hubs_do_not_widen_the_other_states():
    n = 10_000
    ordinary = np.arange(1, n)
    sources = np.concatenate([ordinary, ordinary, 0 * ordinary])
    targets = np.concatenate([ordinary, 0 * ordinary, ordinary])
    tables = Sparse(np.full(len(sources), 1 / n), sources, targets, n).tables
    for direction in tables.incoming, tables.outgoing:
        assert sum(table.sources.host.size for table in direction) < 1.25 * len(sources)


def huge(kernel, side, n_steps):
    def run(values, places, fixes):
        initial, operator = jnp.full(side**2, side**-2.0), Stencil(values, (side, side))
        return kernel(initial, operator, PerRow(position_densities, places, fixes))

    shapes = (jax.ShapeDtypeStruct(s, np.float64) for s in [(3, 3), (side**2, 2), (n_steps, 2)])
    return run, *shapes


@pytest.mark.parametrize("job", ["gradient", "viterbi", "summary"])
def test_a_quarter_of_a_million_states_need_a_fraction_of_their_rows(job):
    summarise = functools.partial(jh.smooth, summary=jnp.argmax)
    kernel = {"gradient": jh.log_likelihood, "viterbi": jh.viterbi, "summary": summarise}[job]
    run, *shapes = huge(kernel, 500, 2000)
    compiled = jax.jit(jax.grad(run) if job == "gradient" else run).lower(*shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.5e9


def test_what_cannot_fit_is_refused_with_its_size(monkeypatch):
    assert 1e8 < memory.capacity() < np.inf
    monkeypatch.setattr(memory, "capacity", lambda: 16e9)
    with pytest.raises(MemoryError, match=r"80\.0 for its results.*There are 16\.0 GB"):
        jax.eval_shape(*huge(jh.smooth, 1000, 10_000))
    assert jax.eval_shape(*huge(jh.viterbi, 1000, 10_000)).states.shape == (10_000,)


@pytest.mark.parametrize(("n", "ratio"), [(500, 3.0), (20_000, 1.001)])
def test_stationary_keeps_the_digits_of_rare_states(n, ratio):
    probs = stationary(Banded([0.2, 0.8 - 0.2 * ratio, 0.2 * ratio], [-1, 0, 1], n))
    expected = ratio ** (np.arange(n) - n)
    assert_allclose(probs, expected / expected.sum(), rtol=1e-9)


def test_stationary_of_a_graph_whose_factors_would_be_dense(rng):
    n = 20_000
    targets = np.column_stack([np.roll(np.arange(n), 1), rng.integers(n, size=(n, 3))]).ravel()
    matrix = scipy.sparse.csr_array((np.full(4 * n, 0.25), (np.arange(n).repeat(4), targets)))
    probs = stationary(Sparse.from_scipy(matrix))
    assert_allclose(probs @ matrix, probs, rtol=1e-11)
    assert_allclose(probs.sum(), 1)


def test_stationary_gives_no_answer_that_it_cannot_vouch_for():
    towards_the_ends = np.where(np.arange(200)[:, None] < 100, [0.8, 0.2], [0.2, 0.8])
    for transition in (
        Banded(towards_the_ends, [-1, 1]),
        Banded([0.5, 0.5], [-2, 2], 6),
        Banded([0.5, 0.5], [-1, 1], 6, edges="absorb"),
        [[0.5, 0.4], [0.5, 0.5]],
    ):
        with pytest.raises(ValueError, match="no single stationary distribution"):
            stationary(transition)
    assert_allclose(stationary([[0.9, 0.1], [0.3, 0.7]]), [0.75, 0.25])
