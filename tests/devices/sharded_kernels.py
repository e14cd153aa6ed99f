"""Kernels on four devices. `test_processes.py` runs this file in a process that has them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxhmm as jh
from tests import oracles
from tests.kernels.checks import check_kernels
from tests.operators.cases import banded

STEPS = 4099  # a prime
FROZEN = np.eye(2)
ABSORBING = np.array([[0.9, 0.1], [0, 1]])


def assert_same(ours, theirs):
    for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert_allclose(x, y, rtol=1e-9, atol=1e-11, strict=True)


def test_one_sequence_in_time(rng):
    initial, forgetful, rows = oracles.random_problem(rng, STEPS, 2)
    # A state that underflows on the first device explains the rows of the last.
    returning = np.repeat([[0, -1], [-100, 0], [0, -100]], [1000, 10, 3000], axis=0)
    for transition, own in (forgetful, rows), (FROZEN, rows[:1500] / 50), (ABSORBING, returning):
        check_kernels((initial, transition, own), jh.Sharded(jax.devices()), pad_to=STEPS)


@pytest.mark.parametrize("schedule", ["sequential", "accelerator"])
@pytest.mark.usefixtures("x64")
def test_gradients_in_time_with_varying_transitions(rng, schedule):
    initial, transition, rows = oracles.random_problem(rng, 301, 2, varying=True)
    transition = 0.99 * np.eye(2) + 0.01 * transition
    gradient = jax.value_and_grad(jh.log_likelihood, (0, 1, 2))
    value, slopes = gradient(
        initial, transition, rows, schedule=jh.Sharded(jax.devices(), schedule)
    )
    expected = oracles.log_space(initial, transition, rows)
    counts = expected.smoothed[0] / initial, expected.pairs / transition, expected.smoothed
    assert_same((value, slopes), (expected.log_likelihood, counts))


def test_an_operator_in_time_for_fewer_sequences_than_devices(rng):
    operator, matrix = banded(rng)
    initial, rows, lengths = np.full(7, 1 / 7), rng.normal(size=(2, 50, 7)), [50, 21]
    result = jh.smooth(initial, operator, rows, lengths=lengths, schedule=jh.Sharded(jax.devices()))
    for k, length in enumerate(lengths):
        expected = oracles.log_space(initial, matrix(operator.values), rows[k, :length])
        assert_allclose(result.probs[k, :length], expected.smoothed, atol=1e-11)
        assert_allclose(result.transition_counts[k].sum(), length - 1)


@pytest.mark.usefixtures("x64")
def test_only_boundary_messages_travel():
    mesh = jax.sharding.Mesh(jax.devices(), "time")
    by_rows = jax.sharding.NamedSharding(mesh, jax.P("time"))
    rows = jax.ShapeDtypeStruct((100_000, 3), float, sharding=by_rows)

    def decode(rows):
        return jh.viterbi(jnp.ones(3), jnp.eye(3), rows, schedule=jh.Sharded(mesh))

    program = jax.jit(decode).lower(rows).compile().as_text()
    sent = re.findall(r"= (.*) (?:all-|collective-|reduce-scatter)[a-z-]*\(", program)
    sizes = [
        np.prod(np.int64(re.findall(r"\d+", x))) for x in re.findall(r"\[.*?\]", str(sent)[1:])
    ]
    assert max(sizes) == 3


@pytest.mark.usefixtures("x64")
def test_a_batch_that_does_not_divide_on_a_mesh(rng):
    mesh, lengths = jax.make_mesh((2, 2), ("x", "y")), np.array([9, 0, 4, 1, 9, 7])
    initial, transition = rng.dirichlet(np.ones(3), 6), rng.dirichlet(np.ones(3), 3)
    rows = np.where(
        np.arange(9)[:, None] < lengths[:, None, None], rng.normal(size=(6, 9, 3)), np.nan
    )

    def run(schedule):
        def total(*problem):
            return jh.log_likelihood(*problem, lengths=lengths, schedule=schedule) @ np.arange(6.0)

        gradient = jax.jit(jax.value_and_grad(total, (0, 1, 2)))(initial, transition, rows)
        return gradient, jh.viterbi(initial, transition, rows, lengths=lengths, schedule=schedule)

    assert_same(run(jh.Sharded(mesh)), run("auto"))


def test_arrays_on_a_mesh_with_explicit_axes(rng):
    mesh = jax.make_mesh((4,), ("time",), (jax.sharding.AxisType.Explicit,))
    initial, transition, rows = oracles.random_problem(rng, 28, 2)

    def ours(rows):
        return jh.log_likelihood(initial, transition, rows, schedule=jh.Sharded(mesh, "sequential"))

    with jax.set_mesh(mesh):
        spread = jax.device_put(np.float32(rows), jax.P("time"))
        expected = oracles.log_space(initial, transition, rows).log_likelihood
        assert_allclose(ours(spread), expected, rtol=1e-5)
        with pytest.raises(TypeError, match="explicit axes"):
            jax.jit(ours)(spread)


def test_a_model_on_a_list_of_sequences(rng):
    model = jh.HMM(2, jh.Normal([-1, 1], [1, 1]), ABSORBING, [0.7, 0.3])
    data, sharded = [rng.normal(size=n) for n in (5, 40, 1, 17, 8)], jh.Sharded(jax.devices()[:3])
    assert_same(model.smooth(data, schedule=sharded), model.smooth(data))
    paths = [model.viterbi(data, schedule=schedule).states for schedule in (sharded, "auto")]
    assert_array_equal(*(np.concatenate(jax.tree.leaves(x)) for x in paths))


@pytest.mark.parametrize(
    ("devices", "error"), [(4, TypeError), (["cpu"], TypeError), ([], ValueError)]
)
def test_what_is_not_devices(devices, error):
    with pytest.raises(error, match="devices must be"):
        jh.Sharded(devices)
