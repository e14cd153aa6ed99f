"""Batches, given as such or made by `vmap`, against their sequences one by one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxhmm as jh
from tests import oracles


def ragged(rng, lengths, n, kind):
    """A batch padded with NaN, and each of its sequences on its own."""
    size, n_steps = len(lengths), max(lengths)
    shape = {
        "shared": (),
        "shared, varying": (n_steps - 1,),
        "own": (size, 1),
        "own, varying": (size, n_steps - 1),
    }[kind]
    transition = rng.dirichlet(np.ones(n), (*shape, n))
    initial = rng.dirichlet(np.ones(n), size if "own" in kind else None)
    log_emissions, each = 2 * rng.normal(size=(size, n_steps, n)), []
    for b, length in enumerate(lengths):
        log_emissions[b, length:], n_moves = np.nan, max(length - 1, 0)
        if kind == "own, varying":
            transition[b, n_moves:] = np.nan
        moves = np.broadcast_to(transition, (size, n_steps - 1, n, n))[b, :n_moves]
        each.append((np.broadcast_to(initial, (size, n))[b], moves, log_emissions[b, :length]))
    return (initial, transition, log_emissions), each


def check_batch(batch, each, schedule="auto"):
    options = {"lengths": [len(rows) for *_, rows in each], "schedule": schedule}
    totals, filtered = jh.log_likelihood(*batch, **options), jh.forward(*batch, **options)
    smoothed, best = jh.smooth(*batch, **options), jh.viterbi(*batch, **options)
    backward = jh.backward(*batch, **options)
    with jax.enable_x64(True):
        weights = 1.0 + np.arange(len(each))
        gradient = jax.grad(lambda *x: jh.log_likelihood(*x, **options) @ weights, (0, 1, 2))(
            *batch
        )
    first = np.zeros(batch[2][:, 0].shape)
    pairs = np.zeros((*batch[2][:, 1:].shape, batch[2].shape[-1]))
    for b, length in enumerate(options["lengths"]):
        assert (best.states[b, length:] == -1).all()
        for rows in (filtered.probs, smoothed.probs, np.asarray(gradient[2])):
            assert not rows[b, length:].any()
        assert np.isneginf(backward.log_beta[b, length:]).all()
        if not length:
            assert totals[b] == best.log_prob[b] == backward.log_likelihood[b] == 0
            continue
        expected = oracles.log_space(*each[b])
        assert_allclose([totals[b], backward.log_likelihood[b]], expected.log_likelihood)
        assert_allclose(filtered.probs[b, :length], expected.filtered)
        assert_allclose(backward.log_beta[b, :length], expected.log_beta, atol=1e-12)
        assert_allclose(smoothed.probs[b, :length], expected.smoothed)
        assert_allclose(smoothed.transition_counts[b], expected.pairs.sum(0))
        assert_allclose(oracles.path_log_prob(*each[b], best.states[b, :length]), expected.best)
        assert_allclose(np.asarray(gradient[2])[b, :length], weights[b] * expected.smoothed)
        first[b] = weights[b] * expected.smoothed[0] / each[b][0]
        pairs[b, : length - 1] = weights[b] * expected.pairs / each[b][1]
    assert_allclose(gradient[0], first if batch[0].ndim == 2 else first.sum(0))
    pairs = pairs.sum(tuple(range(4 - batch[1].ndim)))
    assert_allclose(
        gradient[1], pairs.sum(1, keepdims=True) if pairs.shape != batch[1].shape else pairs
    )


def test_padding_reaches_no_value_or_gradient(rng, schedule):
    check_batch(*ragged(rng, [3, 0, 23, 1, 5], 3, "own, varying"), schedule)


@pytest.mark.parametrize(
    ("kind", "n"), [("shared", 3), ("shared", 18), ("shared, varying", 2), ("own", 10)]
)
def test_many_ragged_sequences(rng, kind, n):
    check_batch(*ragged(rng, [0, 150, *rng.integers(0, 150, 129)], n, kind))


def test_a_few_long_sequences(rng):
    check_batch(*ragged(rng, [2500, 700, 1], 10, "shared"))


def test_a_bad_sequence_spoils_no_other(rng, schedule):
    initial, transition, rows = oracles.random_problem(rng, 20, 3)
    batch = np.stack([rows, rows, rows])
    batch[0, 7, 1], batch[1, 7] = np.nan, -np.inf
    expected = oracles.log_space(initial, transition, rows)
    result = jh.smooth(initial, transition, batch, schedule=schedule)
    assert_allclose(result.log_likelihood, [np.nan, -np.inf, expected.log_likelihood])
    assert_allclose(result.probs[1:], [0 * expected.smoothed, expected.smoothed])
    best = jh.viterbi(initial, transition, batch, schedule=schedule)
    assert_allclose(best.log_prob, [np.nan, -np.inf, expected.best])
    assert_array_equal(best.states[:2], -1)


@pytest.mark.usefixtures("x64")
class TestVmap:
    def test_with_one_member_that_needs_the_fallback(self, rng, schedule):
        initial, transition = np.array([1.0, 0]), np.array([[0.9, 0.1], [0, 1]])
        rows = rng.normal(size=(3, 31, 2))
        rows[1] = [[0, -1]] + 10 * [[-100, 0]] + 20 * [[0, -100]]

        def one(rows):
            return jh.log_likelihood(initial, transition, rows, schedule=schedule)

        values, gradients = jax.jit(jax.vmap(jax.value_and_grad(one)))(rows)
        for b in range(3):
            expected = oracles.log_space(initial, transition, rows[b])
            assert_allclose(values[b], expected.log_likelihood)
            assert_allclose(gradients[b], expected.smoothed, atol=1e-12)

    def test_keeps_the_fallback_behind_a_branch(self, rng):
        initial, transition, rows = oracles.random_problem(rng, 20, 2)
        mapped = jax.vmap(lambda rows: jh.log_likelihood(initial, transition, rows))
        lowered = jax.jit(mapped).lower(np.stack([rows, rows])).as_text()
        # One branch each for the bracket and for logarithms; a plain `vmap` would run both always.
        assert lowered.count("stablehlo.case") >= 2

    def test_nested_over_parameters_and_lengths(self, rng):
        initial, _, rows = oracles.random_problem(rng, 9, 3)
        transitions, lengths = rng.dirichlet(np.ones(3), (2, 3)), jnp.array([9, 4, 1])

        def one(transition, length):
            return jax.value_and_grad(jh.log_likelihood, 1)(
                initial, transition, rows, lengths=length
            )

        values, gradients = jax.vmap(jax.vmap(one, (None, 0)), (0, None))(transitions, lengths)
        for i, j in np.ndindex(2, 3):
            expected = oracles.log_space(initial, transitions[i], rows[: lengths[j]])
            assert_allclose(values[i, j], expected.log_likelihood)
            assert_allclose(gradients[i, j], expected.pairs.sum(0) / transitions[i])

    def test_inside_a_gradient(self, rng):
        initial, transition, _ = oracles.random_problem(rng, 9, 3)
        rows = rng.normal(size=(4, 9, 3))
        mapped = jax.vmap(jh.log_likelihood, (None, None, 0))
        gradient = jax.grad(lambda matrix: mapped(initial, matrix, rows).sum())(transition)
        counts = sum(oracles.log_space(initial, transition, x).pairs.sum(0) for x in rows)
        assert_allclose(gradient, counts / transition)
