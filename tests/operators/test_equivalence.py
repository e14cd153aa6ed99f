"""Every operator in every kernel, against the oracle on its dense equivalent."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import null_space

import jaxhmm as jh
from jaxhmm.kernels import plan
from jaxhmm.kernels.rowwise import PerRow
from jaxhmm.kernels.stationary import stationary
from tests import oracles
from tests.operators.cases import CASES

pytestmark = pytest.mark.usefixtures("x64")
N_STEPS = 9

# Compiling every combination would take minutes, so the operators take turns.
LAYOUTS = [(schedule, wide) for wide in (False, True) for schedule in ("sequential", "chunked")]
EACH_IN_A_LAYOUT = [(name, *layout) for name, layout in zip(CASES, itertools.cycle(LAYOUTS))]


@pytest.fixture
def wide(request, monkeypatch):
    """On request, the plan that is meant for very many states."""
    if request.param:
        monkeypatch.setattr(plan, "CPU", plan.CPU._replace(block=8))


def close(actual, desired):
    jax.tree.map(
        lambda x, y: assert_allclose(x, y, rtol=1e-9, atol=1e-11, equal_nan=False), actual, desired
    )


def by_values(matrix, values, pairs):
    """The expected uses of each value. A matrix is linear in each, so doubling adds its part."""
    arrays, structure = jax.tree.flatten(jax.device_get(values))
    full = matrix(structure.unflatten(arrays))
    per_unit = np.divide(pairs, full, out=np.zeros_like(pairs), where=full > 0)
    counts = [np.zeros(pairs.shape[:-2] + x.shape) for x in arrays]
    for k, array in enumerate(arrays):
        for index in np.ndindex(array.shape):
            doubled = [x.copy() for x in arrays]
            doubled[k][index] *= 2
            part = matrix(structure.unflatten(doubled)) - full
            counts[k][..., *index] = (per_unit * part).sum((-2, -1))
    return structure.unflatten(counts)


def check_kernels(problem, dense, **options):
    """All but the smoother and the gradient."""
    expected = oracles.log_space(*dense)
    filtered, backward = jh.forward(*problem, **options), jh.backward(*problem, **options)
    for total in jh.log_likelihood(*problem, **options), filtered[0], backward[0]:
        close(total, expected.log_likelihood)
    close((filtered.probs, backward.log_beta), (expected.filtered, expected.log_beta))
    best = jh.viterbi(*problem, **options)
    close([best.log_prob, oracles.path_log_prob(*dense, best.states)], [expected.best] * 2)


@pytest.mark.parametrize(("name", "schedule", "wide"), EACH_IN_A_LAYOUT, indirect=["wide"])
def test_constant(rng, name, schedule, wide):
    operator, matrix = CASES[name](rng)
    initial, _, rows = oracles.random_problem(rng, N_STEPS, operator.n_states)
    problem, dense = (initial, operator, rows), (initial, matrix(operator.values), rows)
    check_kernels(problem, dense, schedule=schedule)

    expected, smoothed = oracles.log_space(*dense), jh.smooth(*problem, schedule=schedule)
    counts = by_values(matrix, operator.values, expected.pairs.sum(0))
    close((smoothed.probs, smoothed.transition_counts), (expected.smoothed, counts))
    by_initial, by_operator, by_rows = jax.grad(jh.log_likelihood, (0, 1, 2))(
        *problem, schedule=schedule
    )
    close((by_initial * initial, by_rows), (expected.smoothed[0], expected.smoothed))
    close(jax.tree.map(np.multiply, by_operator.values, operator.values), counts)


@pytest.mark.parametrize("name", CASES)
def test_drawn_paths(rng, name):
    operator, matrix = CASES[name](rng)
    initial, _, rows = oracles.random_problem(rng, 3, operator.n_states)
    expected = oracles.log_space(initial, matrix(operator.values), rows).pairs
    paths = jh.sample_states(jax.random.key(0), initial, operator, rows, n_samples=4000)
    shares = np.zeros_like(expected)
    np.add.at(shares, (np.arange(2), paths[:, :-1], paths[:, 1:]), 1 / len(paths))
    assert not shares[expected == 0].any()
    assert_allclose(shares, expected, atol=4 * 0.5 / len(paths) ** 0.5)


def varying(rng, name):
    """An operator whose logits are looked up by the hour and scaled by a covariate."""
    operator, matrix = CASES[name](rng)
    table = jax.tree.map(lambda x: jnp.array(rng.normal(size=(3, *x.shape))), operator.values)

    def of_row(table, row):
        logits = jax.tree.map(lambda x: x[row["hour"]] * jnp.log(row["x"]), table)
        return operator.with_logits(logits)

    rows = {"hour": rng.integers(3, size=N_STEPS), "x": 0.5 + rng.random(N_STEPS)}
    each = jax.device_get(jax.jit(jax.vmap(lambda row: of_row(table, row).values))(rows))
    values = [jax.tree.map(lambda x, t=t: x[t], each) for t in range(N_STEPS)]
    return PerRow(of_row, table, rows), matrix, values


def some_rows(per_row, which):
    return dataclasses.replace(per_row, rows=jax.tree.map(lambda x: x[which], per_row.rows))


@pytest.mark.parametrize(
    ("name", "schedule", "wide"),
    [("stencil", "sequential", True), ("sparse", "chunked", False)],
    indirect=["wide"],
)
def test_varying_in_time(rng, name, schedule, wide):
    moves, matrix, values = varying(rng, name)
    matrices = np.array([matrix(v) for v in values[1:]])
    initial, _, rows = oracles.random_problem(rng, N_STEPS, len(matrices[0]))
    problem = initial, some_rows(moves, slice(1, None)), rows
    check_kernels(problem, (initial, matrices, rows), schedule=schedule)

    expected = oracles.log_space(initial, matrices, rows)
    smoothed = jh.smooth(*problem, schedule=schedule, pairs=True)
    pairs = [by_values(matrix, *step) for step in zip(values[1:], expected.pairs, strict=True)]
    close(smoothed.pair_probs, jax.tree.map(lambda *x: np.stack(x), *pairs))
    close(smoothed.transition_counts, jax.tree.map(lambda *x: sum(x), *pairs))

    state = initial
    for piece in slice(0, 3), slice(3, 6), slice(6, 9):
        total, probs, state = jh.forward_online(state, some_rows(moves, piece), rows[piece])
        close(probs, expected.filtered[piece])
    close(total, expected.log_likelihood)


def normal_densities(means, x):
    return -0.5 * (jnp.log(x) - means) ** 2


@pytest.mark.parametrize(
    ("name", "wide"), [("kronecker", False), ("banded", True)], indirect=["wide"]
)
def test_a_padded_batch_of_per_row_functions(rng, name, wide):
    moves, matrix, _ = varying(rng, name)
    n = moves.function(moves.params, some_rows(moves, 0).rows).n_states
    initial, lengths = np.full(n, 1 / n), np.array([5, 0, N_STEPS, 1])
    real = np.arange(N_STEPS) < lengths[:, None]
    x = np.where(real, 0.5 + rng.random(real.shape), -1)
    covariates = {"hour": np.tile(moves.rows["hour"][1:], (4, 1)), "x": x[:, 1:]}
    params, direction = (
        (jax.tree.map(lambda x: rng.normal(size=x.shape), moves.params), rng.normal(size=n))
        for _ in range(2)
    )

    def problem(params):
        transition = PerRow(moves.function, params[0], covariates, batched=True)
        return initial, transition, PerRow(normal_densities, params[1], x, batched=True)

    step = jax.jit(lambda table, row: moves.function(table, row).values)

    def oracle(params, b):
        rows = [jax.tree.map(lambda x, t=t: x[b, t], covariates) for t in range(lengths[b] - 1)]
        matrices = [matrix(jax.device_get(step(params[0], row))) for row in rows]
        logs = -0.5 * (np.log(x[b, : lengths[b], None]) - params[1]) ** 2
        return oracles.log_space(initial, np.reshape(matrices, (-1, n, n)), logs)

    def total(nudge):
        moved = jax.tree.map(lambda p, d: p + nudge * d, params, direction)
        return sum(oracle(moved, b).log_likelihood for b in np.flatnonzero(lengths))

    gradient = jax.grad(lambda p: jh.log_likelihood(*problem(p), lengths=lengths).sum())(params)
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, direction)))
    assert_allclose(slope, oracles.central_differences(lambda x: total(x[0]), [0.0])[0], rtol=1e-7)

    def summary(probs):
        return {"mean": probs @ np.arange(n), "mode": probs.argmax()}

    smoothed = jh.smooth(*problem(params), lengths=lengths)
    summarised = jh.smooth(*problem(params), lengths=lengths, summary=summary)
    probs = np.concatenate([oracle(params, b).smoothed for b in np.flatnonzero(lengths)])
    close((smoothed.probs[real], summarised.summary["mean"][real]), (probs, probs @ np.arange(n)))
    assert (summarised.summary["mode"][real] == probs.argmax(1)).all()
    assert summarised.probs is None
    assert not smoothed.probs[~real].any()


@pytest.mark.parametrize(("name", "wide"), [("sparse", False), ("banded", True)], indirect=["wide"])
def test_vmap_over_values_and_second_derivatives(rng, name, wide):
    operator, matrix = CASES[name](rng)
    initial, _, rows = oracles.random_problem(rng, N_STEPS, operator.n_states)

    def tilted(power):
        return operator.with_logits(jax.tree.map(lambda x: power * x, operator.logits()))

    def total(power):
        return jh.log_likelihood(initial, tilted(power), rows)

    def expected(power):
        return oracles.log_space(initial, matrix(tilted(power).values), rows)

    def curvature(function, h=1e-3):
        return (function(1 + h) - 2 * function(1.0) + function(1 - h)) / h**2

    powers = np.array([0.5, 1, 2])
    smoothed = jax.vmap(lambda power: jh.smooth(initial, tilted(power), rows))(powers)
    close(smoothed.probs, np.array([expected(power).smoothed for power in powers]))
    second = jax.grad(jax.grad(total))(1.0)
    assert_allclose(second, curvature(lambda power: expected(power).log_likelihood), rtol=1e-4)


@pytest.mark.parametrize("name", ["sparse", "banded", "stencil", "separable", "kronecker"])
def test_stationary(rng, name):
    operator, matrix = CASES[name](rng)
    scores = rng.normal(size=operator.n_states)

    def tilted(power):
        return operator.with_logits(jax.tree.map(lambda x: power * x, operator.logits()))

    def expected(power):
        (probs,) = null_space(matrix(tilted(power).values).T - np.eye(len(scores)), 1e-12).T
        return probs / probs.sum()

    close(stationary(operator), expected(1))
    slope = jax.grad(lambda power: stationary(tilted(power)) @ scores)
    assert_allclose(slope(1.0), oracles.central_differences(expected, 1.0) @ scores, rtol=1e-6)
    if name == "banded":
        second = oracles.central_differences(lambda x: slope(x[0]), [1.0])[0]
        assert_allclose(jax.jacfwd(slope)(1.0), second, rtol=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_any_logits_give_a_valid_operator(rng, name):
    operator, matrix = CASES[name](rng)
    close(operator.with_logits(operator.logits()).values, operator.values)
    wild = jax.tree.map(lambda x: 10 * rng.normal(size=x.shape), operator.values)
    new, old = matrix(operator.with_logits(wild).values), matrix(operator.values)
    assert ((new > 0) == (old > 0)).all()
    assert (new.sum(1) < 1 + 1e-12).all()
    close(new.sum(1)[np.isclose(old.sum(1), 1)], 1)
